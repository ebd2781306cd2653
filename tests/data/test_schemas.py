import pytest

from grimp_ops.data.schemas import MAX_COLUMN_COUNT, check_column_names
from grimp_ops.errors import InputError


def test_check_column_names_states_limit_without_count():
    names = [f"c{index}" for index in range(MAX_COLUMN_COUNT + 1)]
    check_column_names(names[:-1])
    with pytest.raises(InputError, match="more than 2,000 columns"):
        check_column_names(names)
