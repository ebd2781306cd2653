from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grimp_ops.profile.column import ColumnProfile, parse_text_columns
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.profile.numbers import NumberFormat
from grimp_ops.spec import Kind, Spec

TIMESTAMP_SECONDS = datetime(2024, 3, 5, 7, 8, 9, 250000, UTC).timestamp()


def infer_column_profile(cells, **rules):
    return infer_profiles(pa.table({"x": cells}), Spec(columns={"x": rules}))[0]


@pytest.mark.parametrize(
    ("cells", "first", "expected_text"),
    [
        (["12", "7"], 12, "-1235"),
        (["12.0", "7.0"], 12, "-1235.0"),
        (["12.25", "7.0"], 12.25, "-1234.6"),
        (["12.25", "7.10"], 12.25, "-1234.60"),
        (["12,25", "7,10"], 12.25, "-1234,60"),
        (["1.200,5", "7,5"], 1200.5, "-1.234,6"),
        (["1\u00a0200,5", "7,5"], 1200.5, "-1\u00a0234,6"),
        (["1,200", "45,000", "850"], 1200, "-1,235"),
        (["1'200.50", "7.25"], 1200.5, "-1'234.60"),
        (["-$1,200.50", "$7.25"], -1200.5, "-$1,234.60"),
        (["($1,200.50)", "$7.25"], -1200.5, "($1,234.60)"),
        (["12,50 €", "7,25 €"], 12.5, "-1234,60 €"),
        (["12%", "7%"], 12, "-1235%"),
        ([f"{number}.5 kg" for number in range(30)], 0.5, "-1234.6 kg"),
        (["12.5-", "7.5"], -12.5, "1234.6-"),
        (["−12.5", "7.5"], -12.5, "−1234.6"),
        (["1.5E+03", "7"], 1500, "-1235"),
    ],
)
def test_from_numbers_uses_inferred_number_format(cells, first, expected_text):
    column = infer_column_profile(cells)
    assert column.to_numbers(pa.array(cells))[0] == first
    assert column.from_numbers(np.array([-1234.6, np.nan]), pa.string()).to_pylist() == [expected_text, None]


@pytest.mark.parametrize(
    ("cell", "expected_text"),
    [
        ("2023-01-31", "2024-03-05"),
        ("2023/01/31", "2024/03/05"),
        ("31/01/2023", "05/03/2024"),
        ("1/31/2023", "3/5/2024"),
        ("1/31/23 9:05 PM", "3/5/24 7:08 AM"),
        ("31.01.2023", "05.03.2024"),
        ("1 Jan 2023", "5 Mar 2024"),
        ("01-Jan-23", "05-Mar-24"),
        ("January 1, 2023", "March 5, 2024"),
        ("2023-01-31 10:11:12", "2024-03-05 07:08:09"),
        ("2023-01-31 10:11:12 UTC", "2024-03-05 07:08:09 UTC"),
        ("2023-01-31 00:00:00", "2024-03-05 00:00:00"),
        ("2023-01-31T10:11:12.123Z", "2024-03-05T07:08:09.250Z"),
        ("2023-01-31T10:11:12+05:30", "2024-03-05T12:38:09+05:30"),
        ("2023-01-31 10:11:12.123456-05", "2024-03-05 02:08:09.250000-05"),
    ],
)
def test_from_numbers_uses_inferred_date_format(cell, expected_text):
    column = infer_column_profile([cell])
    assert column.from_numbers(column.to_numbers(pa.array([cell])), pa.string()).to_pylist() == [cell]
    assert column.from_numbers(np.array([TIMESTAMP_SECONDS]), pa.string()).to_pylist() == [expected_text]


def test_to_numbers_returns_nan_for_other_formats():
    numbers = infer_column_profile(["1", "2"]).to_numbers(
        pa.array(["3", " 4 ", "1,200", "12 oz", "inf", "nan", "", None])
    )
    np.testing.assert_array_equal(numbers, [3, 4] + [np.nan] * 6)
    days = infer_column_profile(["2024-01-31"]).to_numbers(
        pa.array(["1970-01-02", "2023-02-30", "31/01/2024", "now", None])
    )
    np.testing.assert_array_equal(days, [86400] + [np.nan] * 4)


def test_from_numbers_keeps_digits_of_observed_values():
    values, seen = np.array([7.348684299999999, 2.5, 2.567]), np.array([True, True, False])
    column = infer_column_profile(["1,50", "2,25"])
    assert column.from_numbers(values, pa.string(), seen).to_pylist() == ["7,348684299999999", "2,50", "2,57"]
    assert column.from_numbers(values, pa.float64(), seen).to_pylist() == [7.348684299999999, 2.5, 2.57]


def test_from_numbers_writes_integer_dates():
    column = infer_column_profile([20240131], date_format="%Y%m%d")
    assert column.from_numbers(column.to_numbers(pa.array([20240131])) + 86400, pa.int64()).to_pylist() == [20240201]


@pytest.mark.parametrize(
    ("data_type", "expected"),
    [
        (pa.uint8(), [3, 0, 255]),
        (pa.int64(), [3, -(2**63), 2**63 - 1024]),
        (pa.float64(), [2.57, -1e308, np.finfo(float).max]),
        (pa.decimal128(5, 3), [Decimal("2.570"), Decimal("-99.990"), Decimal("99.990")]),
        (pa.dictionary(pa.int8(), pa.int16()), [3, -32768, 32767]),
    ],
)
def test_from_numbers_rounds_and_clips_to_type(data_type, expected):
    cells = ColumnProfile(name="x", kind=Kind.NUMBER, decimals=2).from_numbers(
        np.array([2.567, -1e308, np.inf, np.nan]), data_type
    )
    assert (cells.type, cells.to_pylist()) == (data_type, [*expected, None])


@pytest.mark.parametrize(
    "data_type",
    [pa.timestamp("s"), pa.timestamp("ms", "America/New_York"), pa.timestamp("ns", "UTC"), pa.date64()],
)
def test_from_numbers_keeps_timezone_and_unit(data_type):
    cells = pa.array([datetime(2024, 1, 31, 10, 11, 12), None, datetime(1961, 1, 1)], data_type)
    column = infer_column_profile(cells)
    assert column.from_numbers(column.to_numbers(cells) + 0.2, data_type).equals(cells)
    assert column.from_numbers(np.array([np.inf, -np.inf]), data_type).null_count == 0


def test_parse_text_columns_converts_each_kind():
    table = pa.table(
        {
            "n": ["1", None],
            "price": ["1,5", "?"],
            "day": ["31.01.2024", None],
            "at": ["2024-01-31T10:00:00+01:00", None],
            "ok": ["TRUE", "false"],
            "id": ["7", "8"],
            "zip": ["02134", "10001"],
        }
    )
    first = parse_text_columns(table, infer_profiles(table, Spec())).to_pylist()[0]
    assert list(first.values()) == [
        1,
        1.5,
        date(2024, 1, 31),
        datetime(2024, 1, 31, 9, tzinfo=UTC),
        True,
        7,
        "02134",
    ]


@settings(max_examples=60)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8),
    st.sampled_from([(".", ""), (".", ","), (",", "."), (",", " ")]),
    st.sampled_from(["-{}", "({})", "{}-", "−{}"]),
    st.sampled_from([None, 0, 2, 10]),
)
def test_number_format_round_trips(values, marks, negative, decimals):
    number_format = NumberFormat(decimal=marks[0], thousands=marks[1], negative=negative, prefix="$", fraction_digits=1)
    column = ColumnProfile(name="x", kind=Kind.NUMBER, decimals=decimals, number_format=number_format)
    rounded = column.from_numbers(np.array(values), pa.float64()).to_numpy()
    np.testing.assert_allclose(column.to_numbers(column.from_numbers(rounded, pa.string())), rounded, rtol=1e-15)


def test_column_profile_reads_format1_keys():
    number = {"decimal": ",", "thousands": ".", "prefix": "", "suffix": " €", "negative": "({})"}
    day = {"format": "%d.%m.%Y %H:%M:%S.%f%z", "zone": "+01:00"}
    common = {"name": "x", "kind": "timestamp", "decimals": 2}
    format1 = common | {"step": 60, "number": number | {"places": 2}, "date": day | {"places": 3}}
    assert ColumnProfile.model_validate(format1).model_dump(mode="json") == common | {
        "step_seconds": 60,
        "number_format": number | {"fraction_digits": 2},
        "date_format": day | {"fraction_digits": 3},
    }
    with pytest.raises(ValueError, match="unknown_key"):
        ColumnProfile.model_validate(format1 | {"unknown_key": 1})
