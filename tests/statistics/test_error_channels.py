import numpy as np
import pyarrow as pa
import pytest

from grimp_ops.statistics.edit_model import EditType
from grimp_ops.statistics.error_channels import compute_channel_probabilities


def test_compute_channel_probabilities_assigns_each_pair_to_one_channel():
    observed = pa.array(["retexE", "Exter", "Exeter", None])
    expected = np.zeros((4, len(EditType)))
    expected[0, EditType.REVERSAL], expected[1, EditType.DELETION] = 1, 1 / 6
    assert compute_channel_probabilities(observed, pa.array(["Exeter"] * 4)) == pytest.approx(expected)
