import numpy as np
import pytest

from tests.support.detection import detect_column_changes, replace_values, run_detection

RENTS = np.random.default_rng(0).lognormal(7.2, 0.4, 2000).round().tolist()
YEARS = np.random.default_rng(0).normal(1978, 11, 2000).clip(1940, 2004).astype(int).tolist()
ERROR_ROWS = range(0, 2000, 20)


@pytest.mark.parametrize("factor", [0.001, 100])
def test_detect_issues_repairs_recurring_power_of_ten(factor):
    errors = {row: round(RENTS[row] * factor, 3) for row in ERROR_ROWS}
    changes = detect_column_changes(replace_values(RENTS, errors))
    assert {row: float(text) for row, text in changes.items()} == {row: RENTS[row] for row in errors}


def test_detect_issues_repairs_years_without_first_digit():
    errors = {row: YEARS[row] - 1000 for row in ERROR_ROWS if YEARS[row] < 2000}
    assert detect_column_changes(replace_values(YEARS, errors)) == {row: str(YEARS[row]) for row in errors}


def test_detect_issues_repairs_recurring_power_of_ten_of_either_sign():
    amounts = [-rent if row % 3 else rent for row, rent in enumerate(RENTS)]
    changes = detect_column_changes(replace_values(amounts, {row: amounts[row] * 100 for row in ERROR_ROWS}))
    assert {row: float(text) for row, text in changes.items()} == {row: amounts[row] for row in ERROR_ROWS}


@pytest.mark.parametrize(("factor", "is_invertible"), [(2.54, True), (1 / 2.54, False)])
def test_detect_issues_repairs_recurring_unit_only_if_invertible(factor, is_invertible):
    lengths = np.random.default_rng(0).normal(67, 4, 2000).round(1).tolist()
    errors = {row: round(lengths[row] * factor, 1) for row in ERROR_ROWS}
    result = run_detection({"x": replace_values(lengths, errors)})
    assert set(result.issues["row"].to_pylist()) >= set(ERROR_ROWS)
    expected = {(row, "x"): lengths[row] for row in ERROR_ROWS if is_invertible}
    assert {cell: float(text) for cell, text in result.changes.items()} == expected


def test_detect_issues_only_suggests_power_of_ten_of_unrounded_numbers():
    scores = np.random.default_rng(0).normal(700, 90, 2000).tolist()
    result = run_detection({"x": replace_values(scores, {row: scores[row] * 100 for row in ERROR_ROWS})})
    assert (result.changes, len(result.flagged)) == ({}, len(ERROR_ROWS))


def test_detect_issues_repairs_recurring_century():
    changes = detect_column_changes(replace_values(YEARS, {row: YEARS[row] - 100 for row in ERROR_ROWS}))
    assert len(changes) > 0.9 * len(ERROR_ROWS) and changes == {row: str(YEARS[row]) for row in changes}


@pytest.mark.parametrize(("values", "observed", "expected"), [(RENTS, 125_300.0, "1253"), (YEARS, 1893, "1993")])
def test_detect_issues_only_suggests_repair_of_single_value(values, observed, expected):
    result = run_detection({"x": [observed, *values]})
    assert (result.changes, result.issues["proposal"].to_pylist()) == ({}, [expected])


def test_detect_issues_keeps_cluster_that_other_column_explains():
    prices = replace_values(RENTS, {row: RENTS[row] * 100 for row in ERROR_ROWS})
    offers = replace_values(["rent"] * 2000, dict.fromkeys(ERROR_ROWS, "sale"))
    assert run_detection({"price": prices, "offer": offers}).changes == {}


def test_detect_issues_keeps_round_numbers():
    quantities = [1 + row % 9 for row in range(500)]
    assert detect_column_changes(quantities + [100 * quantity for quantity in quantities[:30]]) == {}


@pytest.mark.parametrize("seed", range(3))
def test_detect_issues_keeps_heavy_tails(seed):
    random = np.random.default_rng(seed)
    columns = {"pareto": random.pareto(0.8, 1000), "gamma": random.gamma(0.3, 50, 1000)}
    columns["lognormal"] = np.exp(random.standard_t(2, 1000).clip(-15, 15))
    assert run_detection({name: values.round(2) for name, values in columns.items()}).changes == {}
