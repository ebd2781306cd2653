from datetime import date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from grimp_ops.errors import InputError
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.spec import Kind, Spec

INTEGER_TEXTS = [str(number) for number in range(11, 60)]


def infer_column_profile(cells, name="x", **rules):
    return infer_profiles(pa.table({name: cells}), Spec(columns={name: rules}))[0]


@pytest.mark.parametrize(
    ("cells", "kind", "decimals"),
    [
        (pa.array([1, 2, None], pa.int8()), Kind.NUMBER, 0),
        ([1.0, float("nan"), 3.0, float("inf")], Kind.NUMBER, 0),
        ([0.1 + 0.2, 1.25], Kind.NUMBER, 2),
        (pa.array([0.1, 1.25], pa.float32()), Kind.NUMBER, 2),
        ([1 / 3, 1e308], Kind.NUMBER, None),
        (pa.array([Decimal("1.50"), Decimal("2.25")], pa.decimal128(38, 14)), Kind.NUMBER, 2),
        ([Decimal("123456789.12345678901234")], Kind.CODE, None),
        ([2**53 + 1, 5], Kind.CODE, None),
        ([True, None], Kind.BOOLEAN, None),
        (["TRUE", "false", "N/A"], Kind.BOOLEAN, None),
        ([date(2024, 1, 1)], Kind.DATE, None),
        (pa.array([datetime(2024, 1, 1)], pa.timestamp("ns", "Asia/Kolkata")), Kind.TIMESTAMP, None),
        ([time(9, 30), time(9, 30)], Kind.CATEGORY, None),
        (pa.array([1, 2, 2]).dictionary_encode(), Kind.CATEGORY, None),
        (pa.nulls(3), Kind.CATEGORY, None),
        (pa.nulls(3, pa.string()), Kind.CATEGORY, None),
        (pa.array([], pa.float64()), Kind.NUMBER, None),
        ([[1], [2]], Kind.IGNORE, None),
        ([b"x"], Kind.IGNORE, None),
        ([f"Person {letter}" for letter in "abcdefghijklm"], Kind.TEXT, None),
        (["1.2.10", "1.2.11", "1.2.10"], Kind.CATEGORY, None),
        (["02134", "10001", "94110"], Kind.CODE, None),
        (["12345678901234567890", "12345678901234567891"], Kind.CODE, None),
        (["0.1234567890123456", "1e-5"], Kind.NUMBER, None),
        (["2009.0", "2012.0"], Kind.NUMBER, 0),
        (["0", "1", "2", "3+"] * 10, Kind.CATEGORY, None),
        (["0", "1", "2"] * 30 + ["5more"] * 5, Kind.CATEGORY, None),
        (["12", "16"] * 20 + ["12 oz"] * 4, Kind.NUMBER, 0),
        (INTEGER_TEXTS + ["N/A"] * 80 + ["?", " ", "#DIV/0!"], Kind.NUMBER, 0),
        ([*INTEGER_TEXTS, "12 oz", "about 7", "1,200", "012", "12,5"], Kind.NUMBER, 0),
        (["2024-01-05"] * 8 + ["13/01/2024", "N/A", "2024-02-30"], Kind.DATE, None),
    ],
)
def test_infer_profiles_finds_kind_and_decimals(cells, kind, decimals):
    column = infer_column_profile(cells)
    assert (column.kind, column.decimals) == (kind, decimals)
    assert ColumnProfile.model_validate_json(column.model_dump_json()) == column


@pytest.mark.parametrize(
    "name",
    [
        "id",
        "CustomerId",
        "storeID",
        "customerid",
        "Postal Code",
        "zipcode",
        "zip5",
        "order_no",
        "id_cliente",
        "SKU",
    ],
)
def test_infer_profiles_finds_code_by_name(name):
    assert infer_column_profile([1001, 1002, 1002, 4007], name).kind == Kind.CODE


@pytest.mark.parametrize(
    "name",
    ["paid", "amount_paid", "valid", "max_bid", "number_of_rooms", "lines_of_code", "phone_calls", "salary"],
)
def test_infer_profiles_keeps_quantities_as_numbers(name):
    assert infer_column_profile([1001, 1002, 1002, 4007], name).kind == Kind.NUMBER


def test_infer_profiles_ignores_trailing_separator_column():
    assert infer_column_profile(pa.nulls(2, pa.string()), "Unnamed: 3").kind == Kind.IGNORE
    assert infer_column_profile(["a", None], "Unnamed: 3").kind == Kind.CATEGORY


def test_infer_profiles_keeps_small_ordinals_as_numbers():
    assert infer_column_profile([1, 2, 3, 9], "education_num").kind == Kind.NUMBER


def test_infer_profiles_finds_code_that_determines_label():
    store = np.arange(300) % 40
    table = pa.table({"store": store, "town": [f"town {n}" for n in store], "age": np.arange(300) % 43})
    assert [column.kind for column in infer_profiles(table, Spec())] == [Kind.CODE, Kind.CATEGORY, Kind.NUMBER]


def test_infer_profiles_obeys_declared_kind_and_nulls():
    assert infer_column_profile([1, 2], "zip", kind="number").kind == Kind.NUMBER
    assert infer_column_profile([1.5, 2.5], kind="category").kind == Kind.CATEGORY
    assert infer_column_profile(["12 oz", "16 oz"], kind="number").kind == Kind.NUMBER
    assert infer_column_profile(["1", "2", "void", "void"], null_values=["void"]).kind == Kind.NUMBER
    assert infer_column_profile([1.0, 2.0, -99.9], null_values=[-99.9]).decimals == 0


def test_infer_profiles_reads_kind_from_field_metadata():
    table = pa.table([["1", "2"]], pa.schema([pa.field("x", pa.string(), metadata={"grimp.kind": "ignore"})]))
    assert infer_profiles(table, Spec())[0].kind == Kind.IGNORE
    assert infer_profiles(table, Spec(columns={"x": {"kind": "number"}}))[0].kind == Kind.NUMBER


@pytest.mark.parametrize(
    ("cells", "rules", "cause"),
    [
        ([True], {"kind": "number"}, "cannot be of kind"),
        ([[1]], {"kind": "category"}, "cannot be of kind"),
        ([20240131], {"kind": "date"}, "date_format"),
        (["soon"], {"kind": "date"}, "date_format"),
        (["2024-01-31"], {"date_format": "%d.%m.%Y"}, "fits its 'date_format'"),
        (["2024-01-31"], {"date_format": "%Q"}, "not a strftime format"),
        (["01/02/2024", "03/04/2024"], {}, "day or the month.*date_format"),
        (["4,596", "5,860"], {"max": 10}, "comma may mark decimals or thousands"),
        (["850", "1.200", "12.500"], {}, "decimals or thousands.*file.decimal"),
    ],
)
def test_infer_profiles_error_names_column_without_value(cells, rules, cause):
    with pytest.raises(InputError, match=f"'x'.*{cause}") as error:
        infer_column_profile(cells, **rules)
    assert str(cells[0]) not in str(error.value)


def test_infer_profiles_resolves_ambiguity_by_spec_or_other_column():
    dates, amounts = ["01/02/2024", "03/04/2024"], ["850", "1.200"]
    first_of_february = datetime.fromisoformat("2024-02-01T00:00Z").timestamp()
    assert infer_column_profile(dates, date_format="%d/%m/%Y").to_numbers(pa.array(dates))[0] == first_of_february
    declared = infer_profiles(pa.table({"x": amounts}), Spec(file={"decimal": ","}))[0]
    assert declared.to_numbers(pa.array(amounts)).tolist() == [850, 1200]

    table = pa.table({"day": dates, "amount": amounts, "due": ["25/02/2024", "01/03/2024"], "rate": ["1,5", "2"]})
    day, amount, *_ = infer_profiles(table, Spec())
    assert day.to_numbers(table["day"])[0] == first_of_february
    assert amount.to_numbers(table["amount"]).tolist() == [850, 1200]


@pytest.mark.parametrize(
    ("cells", "null_value", "expected"),
    [
        (["1", "2", "-99.90"], -99.9, {"decimals": 0}),
        ([datetime(2024, 1, 1), datetime(1900, 1, 1, 0, 0, 1)], datetime(1900, 1, 1, 0, 0, 1), {"step_seconds": 86400}),
        (
            ["31.01.2024 10:00"] + ["1900-01-01 00:00:00"] * 3,
            date(1900, 1, 1),
            {"kind": Kind.TIMESTAMP, "step_seconds": 3600},
        ),
    ],
)
def test_infer_profiles_excludes_declared_null_values(cells, null_value, expected):
    assert infer_column_profile(cells, null_values=[null_value]).model_dump(include=set(expected)) == expected
