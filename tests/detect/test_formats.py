import pytest

from tests.support.detection import TOWNS, detect_column_changes, repeat_values, run_detection

SIZES = [str(8 + row * 13 % 1500) for row in range(200)]
DAYS = [f"2024-{1 + row % 12:02}-{1 + row % 28:02}" for row in range(200)]


@pytest.mark.parametrize(
    ("observed", "expected"),
    [
        ("12 oz", "12"),
        ("1,200", "1200"),
        ("$45", "45"),
        ("12.5 oz.", "12.5"),
        ("-$30", "-30"),
        ("3 boxes", "3"),
    ],
)
def test_detect_issues_parses_formatted_numbers(observed, expected):
    assert detect_column_changes([observed, *SIZES]) == {0: expected}


@pytest.mark.parametrize("observed", ["<21", "21+", "21k", "2 million", "8-21", "21 or more", "inf"])
def test_detect_issues_flags_qualified_number(observed):
    result = run_detection({"x": [observed, *repeat_values(SIZES[:5], 200)]})
    assert (result.changes, result.flagged) == ({}, {(0, "x"): "format"})


def test_detect_issues_keeps_different_unit():
    values = ["2 lb", *(f"{size} oz" for size in repeat_values([12, 16], 30)), *repeat_values(["12", "16"], 400)]
    result = run_detection({"x": values})
    assert list(result.flagged) == [(0, "x")]
    assert result.changes == {(row, "x"): values[row][:2] for row in range(1, 31)}


@pytest.mark.parametrize(("observed", "expected"), [("6%", "0.06"), ("0.06%", "0.06")])
def test_detect_issues_scales_percentage_to_column_range(observed, expected):
    assert detect_column_changes([observed, *repeat_values(["0.04", "0.05", "0.07", "0.09"], 100)]) == {0: expected}


def test_detect_issues_keeps_frequent_token_in_numeric_column():
    result = run_detection({"x": ["trace"] * 4 + SIZES})
    assert (result.changes, len(result.flagged)) == ({}, 4)


def test_detect_issues_parses_secondary_date_formats():
    assert detect_column_changes(["25/03/2024", "04/05/2024", "Mar 5, 2024", *DAYS]) == {
        0: "2024-03-25",
        1: "2024-05-04",
        2: "2024-03-05",
    }


def test_detect_issues_flags_ambiguous_date():
    result = run_detection({"x": ["04/05/2024", *DAYS]})
    assert (result.changes, list(result.flagged)) == ({}, [(0, "x")])


@pytest.mark.parametrize(
    "observed", ["2024-03-01 - 2024-03-09", "04/05/2024", "March 2024", "2024-03", "Q1 2024", "2024-03-05 14:30"]
)
def test_detect_issues_does_not_mask_readable_date(observed):
    result = run_detection({"x": [observed, *DAYS]})
    assert (result.flagged, result.masked["x"].null_count) == ({(0, "x"): "format"}, 0)


@pytest.mark.parametrize(("observed", "zone"), [("2024-03-05T10:00:00", "+02:00"), ("2024-03-05T10:00:00+02:00", "")])
def test_detect_issues_does_not_convert_between_local_time_and_instant(observed, zone):
    result = run_detection({"x": [observed, *(f"{day}T08:30:00{zone}" for day in DAYS)]})
    assert (result.changes, result.flagged) == ({}, {(0, "x"): "format"})


def test_detect_issues_takes_century_from_column_range():
    births = [f"{1 + row % 12:02}/{1 + row % 28:02}/{1950 + row % 45}" for row in range(200)]
    assert detect_column_changes(["04/17/66", "04/17/76", *births]) == {0: "04/17/1966", 1: "04/17/1976"}


def test_detect_issues_only_suggests_number_without_its_annotation():
    result = run_detection({"x": ["12 oz. glass bottle", *SIZES]})
    assert (result.changes, result.issues["proposal"].to_pylist()) == ({}, ["12"])


@pytest.mark.parametrize("variant", ["New\u00a0York", "New York\u200b", "\ufeffNew York", "New York."])
def test_detect_issues_repairs_invisible_and_punctuation_variants(variant):
    values = [variant] * 5 + repeat_values(["New York", *TOWNS], 450)
    assert detect_column_changes(values) == dict.fromkeys(range(5), "New York")


def test_detect_issues_repairs_case_of_short_code_only_in_uniform_column():
    assert detect_column_changes(["MW", "Mg", *repeat_values(["mg", "ml", "mW", "Mb"], 200)]) == {}
    assert detect_column_changes(["ny", *repeat_values(["NY", "CA", "TX"], 200)]) == {0: "NY"}


def test_detect_issues_parses_values_when_fill_is_false():
    rules = {"x": {"kind": "number", "fill": False}}
    assert detect_column_changes(["12 oz", "N/A", "1x6", *repeat_values(["16", "24"], 60)], columns=rules) == {
        0: "12",
        1: None,
        2: None,
    }


def test_detect_issues_repairs_variants_at_low_cardinality():
    assert detect_column_changes(["DUNDEE", " Exeter", *repeat_values(TOWNS, 80)]) == {0: "Dundee", 1: "Exeter"}


def test_detect_issues_flags_variants_in_free_text():
    notes = [f"Note about parcel {row}" for row in range(100)]
    result = run_detection({"x": [*notes, "NOTE about parcel 7", "Left at the door "]})
    assert result.changes == {}
    assert set(result.flagged.values()) == {"variant"} and len(result.flagged) == 2


def test_detect_issues_keeps_consistent_padding():
    assert detect_column_changes(["WD", *repeat_values(["WD ", "New", "COD"], 90)]) == {0: "WD "}


def test_detect_issues_removes_inconsistent_padding():
    values = repeat_values(["FORCE   ", "FORCE   ", "FORCE", "THEFT"], 120)
    assert detect_column_changes(values) == {row: "FORCE" for row, value in enumerate(values) if value.endswith(" ")}


def test_detect_issues_repairs_decomposed_accent():
    assert detect_column_changes(["Malmo\u0308", *repeat_values(["Malmö", "Lund"], 40)]) == {0: "Malmö"}


def test_detect_issues_repairs_escaped_apostrophe():
    assert detect_column_changes(["O''Neill", "5'' disk", "Smith"]) == {0: "O'Neill"}
