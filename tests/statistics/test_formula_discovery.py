import numpy as np
import pandas as pd
import pytest

from grimp_ops.spec.formulas import Formula
from grimp_ops.statistics.formula_discovery import find_formulas
from tests.support.formulas import encode_frame, generate_inputs

INPUTS = generate_inputs()
REGION_INDEXES = pd.factorize(INPUTS.region)[0]


def list_equations(formulas):
    return [(formula.polynomial, formula.group_key) for formula in formulas]


def discover_formulas(frame, null_fraction=0.05):
    return find_formulas(encode_frame(frame, null_fraction), [])


@pytest.mark.parametrize(
    "text",
    [
        "y = units * price * (1 - discount)",
        "y = units * price * (1 - discount) * (1 + rate) + shipping",
        "y = (price + shipping) * (1 + rate)",
        "y = units * price + 4.95",
        "y = units * price + duration * shipping",
        "y = 0.19 * price",
        "y = price / units",
        "y = units + duration + 1",
    ],
)
@pytest.mark.parametrize("null_fraction", [0, 0.15])
def test_find_formulas_finds_rounded_formula_with_exceptions(text, null_fraction):
    frame = INPUTS.drop(columns="list_price").eval(text).round({"y": 2})
    frame.loc[::33, "y"] = frame.y[::33].to_numpy()[::-1]
    found = discover_formulas(frame, null_fraction)
    assert list_equations(fitted.formula for fitted in found) == list_equations([Formula(text=text)])
    assert 0.95 < found[0].strength < 0.99


def test_find_formulas_finds_constants_of_groups():
    frame = INPUTS[["sku", "region", "units", "discount"]].copy()
    frame["sales"] = (INPUTS.list_price * frame.units * (1 - frame.discount)).round(2)
    frame["profit"] = (frame.sales - (INPUTS.list_price * 0.6).round(2) * frame.units).round(2)
    expected = ["sales = profit + constant(sku) * units", "sales = constant(sku) * units * (1 - discount)"]
    assert [str(fitted) for fitted in discover_formulas(frame)] == expected


def test_find_formulas_finds_key_of_two_columns():
    frame = INPUTS[["sku", "region", "units"]].assign(y=(INPUTS.list_price + REGION_INDEXES) * INPUTS.units)
    assert [str(fitted) for fitted in discover_formulas(frame.round(2))] == ["y = constant(region, sku) * units"]


@pytest.mark.parametrize(
    ("durations", "expected"),
    [
        (pd.to_timedelta(INPUTS.duration, "D"), "end = start + duration (in days)"),
        (pd.to_timedelta(INPUTS.duration, "h"), "end = start + duration (in hours)"),
        (pd.Timedelta(days=30), "end = start + 30 (in days)"),
        (pd.to_timedelta(15 * REGION_INDEXES + 15, "D"), "end = start + constant(region) (in days)"),
    ],
)
def test_find_formulas_finds_date_plus_duration(durations, expected):
    frame = INPUTS[["region", "start", "duration"]].assign(end=INPUTS.start + durations)
    assert [str(fitted) for fitted in discover_formulas(frame)] == [expected]


def test_find_formulas_finds_long_sum_in_wide_table():
    frame = pd.DataFrame(np.random.default_rng(0).uniform(0, 100, (1000, 60)).round(2)).add_prefix("x")
    (fitted,) = discover_formulas(frame.assign(y=frame.iloc[:, 10:17].sum(axis=1).round(2)))
    assert set(fitted.column_names) == {"y", *frame.columns[10:17]}


@pytest.mark.parametrize("row_count", [0, 20, 60, 1000])
def test_find_formulas_finds_nothing_in_correlated_columns(row_count):
    random, frame = np.random.default_rng(row_count), INPUTS.head(row_count).copy()
    for index in range(1, 4):
        frame[f"count{index}"] = random.poisson(0.2 * index, row_count)
        frame[f"noisy{index}"] = (frame.price * random.normal(1, 0.02, row_count) + frame.shipping).round(2)
    frame["built"] = random.integers(1950, 2020, row_count)
    frame["renovated"] = frame.built + (random.random(row_count) < 0.25) * random.integers(1, 4, row_count)
    assert discover_formulas(frame) == []


def test_find_formulas_keeps_declared_formula_in_place_of_discovered():
    frame = INPUTS[["units", "price"]].eval("y = units * price").round(2)
    (fitted,) = find_formulas(encode_frame(frame), [Formula(text="price = y / units")])
    assert (str(fitted), fitted.is_declared, fitted.strength) == ("price = y / units", True, 1)


def test_find_formulas_makes_later_column_the_result_of_exact_formula():
    net = np.random.default_rng(0).integers(10, 900, 500)
    (found,) = discover_formulas(pd.DataFrame({"net": net, "tax": (net * 0.4).round(2)}))
    assert str(found) == "tax = 0.4 * net"
