import numpy as np
import pandas as pd
import pytest

from grimp_ops.evaluate.metrics import (
    average_frequency_statistics,
    bin_errors_by_frequency,
    compute_frequency_statistics,
    compute_nrmse,
    sample_holdout_mask,
)


def test_sample_holdout_mask_selects_only_known_cells():
    hidden = sample_holdout_mask(pd.DataFrame({"a": [1.0, None] * 5000}), 0.2)["a"]
    assert not hidden[1::2].any()
    assert hidden[::2].mean() == pytest.approx(0.2, abs=0.02)


def test_compute_nrmse_rounds_integers_and_replaces_null_with_mean():
    truth, hidden = pd.Series([0, 2, 4]), pd.Series([True, False, False])
    assert compute_nrmse(truth, pd.Series([0.4, 2, 4]), hidden) == 0
    assert compute_nrmse(truth, pd.Series([None, 2, 4]), hidden) == 3 / 2
    assert compute_nrmse(pd.Series([1, 1, 1]), truth, hidden) is None


def test_compute_frequency_statistics_describes_value_counts():
    skewed = compute_frequency_statistics(pd.Series(["a"] * 7 + ["b", "c", "d", None]))
    assert dict(skewed) == pytest.approx({"skew": 2 / 3**0.5, "kurtosis": -2 / 3, "f_plus": 0.7, "n_plus": 1})
    uniform = compute_frequency_statistics(pd.Series(["a", "b"]))
    assert (uniform.skew, uniform.n_plus) == (None, 0)
    assert (
        average_frequency_statistics([skewed, uniform]).skew,
        average_frequency_statistics([skewed, uniform]).f_plus,
    ) == (skewed.skew, 0.35)


def test_bin_errors_by_frequency_groups_by_true_value():
    bins = bin_errors_by_frequency(np.array([0.9, 0.9, 0.05]), {"mode": np.array([True, True, False])})
    assert [
        (frequency_bin.cells, round(frequency_bin.expected, 2), frequency_bin.errors) for frequency_bin in bins
    ] == [
        (2, 0.1, {"mode": 0}),
        (1, 0.95, {"mode": 1}),
    ]
