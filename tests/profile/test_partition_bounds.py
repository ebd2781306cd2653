from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grimp_ops.profile.partition_bounds import compute_interval_mask, compute_sql_bounds, select_window_rows
from grimp_ops.spec import Spec, Window

SPEC = Spec(partition={"column": "at", "timezone": "Europe/Berlin"})
WINDOW = Window.parse("2027-01-31")


@pytest.mark.parametrize(
    ("column_type", "value", "expected"),
    [
        (pa.date32(), None, (date(2027, 1, 31), date(2027, 2, 1))),
        (pa.timestamp("s"), None, (datetime(2027, 1, 31), datetime(2027, 2, 1))),
        (
            pa.timestamp("s", "UTC"),
            None,
            (datetime(2027, 1, 30, 23, tzinfo=UTC), datetime(2027, 1, 31, 23, tzinfo=UTC)),
        ),
        (None, date(2020, 1, 1), (date(2027, 1, 31), date(2027, 2, 1))),
        (pa.int64(), 20200101, (20270131, 20270201)),
        (pa.string(), "2020-01-01T10:00:00", ("2027-01-31", "2027-02-01")),
        (pa.string(), None, (None, None)),
    ],
)
def test_compute_sql_bounds_matches_column_format(column_type, value, expected):
    assert compute_sql_bounds(SPEC.partition, WINDOW, column_type, lambda: value) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["30.01.2027", "31.01.2027", "01.02.2027"],
        [20270130, 20270131, 20270201],
        ["2027-01-30T22:59:59Z", "2027-01-30T23:00:00Z", "2027-01-31T23:00:00Z"],
    ],
)
def test_select_window_rows_includes_start_and_excludes_end(cells):
    assert select_window_rows(pa.table({"at": [*cells, None]}), WINDOW, SPEC)["at"].to_pylist() == [cells[1]]


def test_select_window_rows_selects_hour_without_leading_zero():
    table = pa.table({"at": ["1/31/2027 8:59", "1/31/2027 9:00", "1/31/2027 10:00"]})
    assert select_window_rows(table, Window.parse("2027-01-31T09"), SPEC)["at"].to_pylist() == ["1/31/2027 9:00"]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 5))))
def test_compute_interval_mask_equals_union_of_intervals(starts_and_widths):
    intervals = [(start, start + width) for start, width in starts_and_widths]
    expected = [any(start <= timestamp < end for start, end in intervals) for timestamp in range(26)]
    assert compute_interval_mask(np.arange(26.0), intervals).tolist() == expected
