from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from grimp_ops.data.arrays import replace_cells, to_text
from grimp_ops.data.frames import from_frame, to_frame
from grimp_ops.errors import InputError

SERIES = [
    pd.Series([1.5, None, 2], dtype="float32"),
    *(pd.Series([1, None, 2], dtype=dtype) for dtype in ("Int8", "Float64", "int64[pyarrow]", "Sparse[float]")),
    *(pd.Series([True, None, False], dtype=dtype) for dtype in ("boolean", object)),
    *(pd.Series(["a", None, "b"], dtype=dtype) for dtype in ("str", "string[python]", "string[pyarrow]", object)),
    pd.Series(["a", None, "b"], dtype=pd.ArrowDtype(pa.string())),
    pd.Series(pd.Categorical(["low", None, "high"], ["unused", "low", "high"], ordered=True)),
    pd.Series([3, None, 1], dtype="Int64").astype("category"),
    pd.Series([date(2024, 1, 1), None, "a"], dtype="category"),
    pd.cut(pd.Series([1, None, 9]), [0, 5, 10]),
    pd.Series(["2024-01-31 10:00", None, "2024-07-01"], dtype="datetime64[s]"),
    pd.Series(["2024-01-31 10:00", None, "2024-07-01"], dtype="datetime64[ns, Europe/Paris]"),
    pd.Series([1, None, 2], dtype="timedelta64[ms]"),
    pd.Series([Decimal("1.5"), None, Decimal("2.25")]),
    pd.Series([date(2024, 1, 1), None, date(2024, 1, 2)]),
    pd.Series([1, None, "a"], dtype=object),
    pd.Series([1, np.nan, 2.5], dtype=object),
    pd.Series([2**70, None, 1], dtype=object),
    pd.Series(["a", pd.NA, b"b"], dtype=object),
]
UNSUPPORTED_SERIES = [
    pd.Series([[1], None, [2]]),
    pd.Series([{"a": 1}, None, {}]),
    pd.Series([1j, None, 2], dtype=complex),
    pd.Series(pd.period_range("2024-01", periods=3, freq="M")),
    pd.Series([None] * 3),
    pd.Series([None] * 3, dtype="category"),
    pd.Series(["\ud800", "a", None], dtype=object),
]


def build_frame(series):
    frame = pd.DataFrame({7: series, ("a", 1): [1, 2, 3]})
    frame.index = pd.MultiIndex.from_tuples([("z", 1), ("z", 1), ("a", 0)], names=["x", "y"])
    return frame


def replace_cell(table, index, text):
    return table.set_column(0, "7", replace_cells(table[0], np.array([index]), pa.array([text], pa.string())))


@pytest.mark.parametrize("series", SERIES + UNSUPPORTED_SERIES, ids=lambda series: str(series.dtype))
def test_to_frame_restores_original(series):
    for frame in (build_frame(series), build_frame(series).head(0)):
        pd.testing.assert_frame_equal(to_frame(from_frame(frame), frame), frame)


@pytest.mark.parametrize("series", SERIES, ids=lambda series: str(series.dtype))
def test_to_frame_keeps_dtype_and_object_type_of_fill(series):
    frame = build_frame(series)
    table = from_frame(frame)
    filled = to_frame(replace_cell(table, 1, to_text(table[0])[0].as_py()), frame)
    pd.testing.assert_frame_equal(filled, build_frame(series.iloc[[0, 0, 2]].reset_index(drop=True)))
    assert [type(cell) for cell in filled[7]] == [type(cell) for cell in series.iloc[[0, 0, 2]]]
    assert frame[7].isna().sum() == 1


def test_from_frame_replaces_string_views():
    frame = pd.DataFrame({"x": pd.Series(["a", "b"], dtype=pd.ArrowDtype(pa.string_view()))})
    result = to_frame(from_frame(frame).take([1, 0]), frame)["x"]
    assert (result.dtype, result.tolist()) == (frame["x"].dtype, ["b", "a"])


def test_to_frame_shares_no_memory_with_input():
    frame = build_frame(pd.Series([1, 2, 3]))
    result = to_frame(from_frame(frame), frame)
    result.iloc[0, 0] = 9
    assert frame.iloc[0, 0] == 1


def test_to_frame_makes_nulled_integers_nullable():
    frame = build_frame(pd.Series([2**60 + 1, 2, 3]))
    result = to_frame(replace_cell(from_frame(frame), 1, None), frame)[7]
    assert (result.dtype, result.iloc[0], result.isna().sum()) == ("Int64", 2**60 + 1, 1)


def test_to_frame_adds_new_category():
    frame = build_frame(pd.Series(["a ", "b", "b"], dtype="category"))
    assert to_frame(replace_cell(from_frame(frame), 0, "a"), frame)[7].tolist() == ["a", "b", "b"]


def test_from_frame_rejects_labels_with_equal_text():
    with pytest.raises(InputError, match="columns 1 and 2 have the same name"):
        from_frame(pd.DataFrame([[1, 2]], columns=[1, "1"]))
