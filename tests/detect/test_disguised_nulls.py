from datetime import date, timedelta

import pytest

from tests.support.detection import (
    TOWNS,
    build_addresses,
    detect_column_changes,
    repeat_values,
    replace_values,
    run_detection,
)

AGES = [20 + row % 50 for row in range(100)]


@pytest.mark.parametrize("token", ["N/A", "n/a", "?", " ", "NULL", "-"])
def test_detect_issues_nulls_tokens_in_category_column(token):
    assert detect_column_changes([token, *repeat_values(TOWNS, 80)]) == {0: None}


@pytest.mark.parametrize("token", ["N/A", "NA", "None", "unknown", "-999", "9999"])
def test_detect_issues_nulls_tokens_in_numeric_column(token):
    assert detect_column_changes([token, *map(str, AGES)]) == {0: None}


@pytest.mark.parametrize(
    ("token", "others"),
    [
        ("NA", ["DE", "FR", "US", "ZA"]),
        ("NA", ["EMEA", "APAC", "LATAM"]),
        ("None", ["Brick", "Stone"]),
        ("unknown", ["female", "male"]),
        ("-", ["+"]),
        ("Null", ["Smith", "Jones", "Garcia"]),
    ],
)
def test_detect_issues_keeps_token_that_may_be_valid(token, others):
    assert detect_column_changes([token, token, *repeat_values(others, 80)]) == {}


def test_detect_issues_nulls_sentinels_in_typed_columns():
    days = [date(2024, 1, 1) + timedelta(row) for row in range(100)]
    result = run_detection({"age": [-999, *AGES], "day": [*days, date(9999, 12, 31)], "store_id": [-999, *range(100)]})
    assert result.changes == {(0, "age"): None, (100, "day"): None, (0, "store_id"): None}
    assert result.masked["age"].null_count == 1


@pytest.mark.parametrize(
    "values",
    [[-999, *range(-1500, 1500, 30)], [999, *range(100, 900, 7)], [-99, 99, 99, *range(50, 150)]],
    ids=["balance", "price", "refund"],
)
def test_detect_issues_keeps_sentinel_near_other_values(values):
    assert detect_column_changes(values) == {}


def test_detect_issues_applies_null_values_when_detector_is_disabled():
    settings = {"columns": {"x": {"null_values": [0]}}, "detect": {"disguised_nulls": False}}
    assert detect_column_changes(["0", "N/A", "0.0", *map(str, AGES)], **settings) == {0: None, 2: None}


def test_detect_issues_keeps_allowed_token():
    assert (
        detect_column_changes(
            ["N/A", *repeat_values(["yes", "no"], 40)], columns={"x": {"allowed": ["yes", "no", "N/A"]}}
        )
        == {}
    )


@pytest.mark.parametrize("value", [date(9999, 12, 31), "9999-12-31"])
def test_detect_issues_keeps_sentinel_date_without_other_dates(value):
    assert detect_column_changes([value] * 20) == {}


@pytest.mark.parametrize(("column_name", "open_count"), [("valid_to", 1), ("x", 30)])
def test_detect_issues_keeps_open_end_of_period(column_name, open_count):
    days = [date(9999, 12, 31)] * open_count + [date(2024, 1, 1) + timedelta(row) for row in range(100)]
    result = run_detection({column_name: days})
    assert (result.changes, result.masked[column_name].null_count) == ({}, 0)


def test_detect_issues_keeps_not_applicable_as_frequent_answer():
    assert detect_column_changes(repeat_values(["Yes", "Yes", "Yes", "No", "N/A"], 100)) == {}


def test_detect_issues_nulls_frequent_token_where_other_column_determines_value():
    table = build_addresses(400, 16)
    rows = range(0, 400, 11)
    changes = run_detection(table | {"town": replace_values(table["town"], dict.fromkeys(rows, "N/A"))}).changes
    assert changes == {(row, "town"): None for row in rows}


def test_detect_issues_keeps_numeric_kind_with_frequent_token():
    assert detect_column_changes(["tbd"] * 40 + [*map(str, AGES)]) == dict.fromkeys(range(40))
