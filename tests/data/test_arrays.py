from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grimp_ops.data.arrays import compute_null_mask, from_text, replace_cells, to_text
from grimp_ops.errors import InputError

TIMESTAMPS = st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1))
STRATEGY_BY_TYPE = {
    pa.string(): st.text(),
    pa.large_string(): st.text(),
    pa.dictionary(pa.int8(), pa.string()): st.text(),
    pa.dictionary(pa.int32(), pa.int64(), ordered=True): st.integers(-5, 5),
    pa.bool_(): st.booleans(),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float16(): st.floats(width=16, allow_nan=False),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.float64(): st.floats(allow_nan=False),
    pa.decimal64(10, 2): st.decimals(-1000, 1000, places=2),
    pa.decimal128(38, 14): st.decimals(-(10**20), 10**20, places=14),
    pa.date32(): st.dates(),
    pa.date64(): st.dates(),
    pa.timestamp("ns"): st.integers(-(2**62), 2**62),
    pa.timestamp("s", "Europe/Amsterdam"): TIMESTAMPS,
    pa.timestamp("us", "+05:30"): TIMESTAMPS,
    pa.time32("ms"): st.times(),
    pa.time64("us"): st.times(),
    pa.duration("us"): st.timedeltas(timedelta(-999), timedelta(999)),
    pa.null(): st.none(),
}


@pytest.mark.parametrize("data_type", STRATEGY_BY_TYPE, ids=str)
@settings(max_examples=15)
@given(data=st.data())
def test_to_text_round_trips_and_replace_cells_keeps_other_cells(data_type, data):
    old, new = (data.draw(st.lists(st.none() | STRATEGY_BY_TYPE[data_type], min_size=3, max_size=3)) for _ in range(2))
    array = pa.array(old, data_type)
    restored = from_text(to_text(array), data_type)
    assert (restored.type, restored.to_pylist()) == (data_type, array.to_pylist())
    assert compute_null_mask(array).tolist() == [cell is None for cell in old]

    chunked = pa.chunked_array([array[:1], array[1:]])
    replaced = replace_cells(chunked, np.array([2, 0]), to_text(pa.array(new[:2], data_type)))
    assert (replaced.type, replaced.to_pylist()) == (
        data_type,
        pa.array([new[1], old[1], new[0]], data_type).to_pylist(),
    )


def test_compute_null_mask_includes_nan():
    array = pa.array([float("nan"), None, float("inf")])
    assert compute_null_mask(array).tolist() == [True, True, False]
    assert to_text(from_text(to_text(array), array.type)).to_pylist() == ["nan", None, "inf"]


def test_from_text_error_omits_value():
    with pytest.raises(InputError, match="int64") as error:
        from_text(pa.array(["secret"]), pa.int64())
    assert "secret" not in str(error.value) and error.value.__suppress_context__


@pytest.mark.parametrize("data_type", [pa.timestamp("s"), pa.timestamp("us", "UTC"), pa.date32()], ids=str)
@settings(max_examples=40)
@given(data=st.data())
def test_to_text_round_trips_dates_outside_the_iso_range(data_type, data):
    limit = 2 ** (data_type.bit_width - 1)
    array = pa.array([*data.draw(st.lists(st.integers(-limit, limit - 1))), 0, None, limit - 1], data_type)
    assert from_text(to_text(array), data_type).equals(array)
    assert to_text(array)[-3].as_py().startswith("1970-01-01")
