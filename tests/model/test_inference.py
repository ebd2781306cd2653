import numpy as np
import pandas as pd

import grimp_ops


def test_predict_cells_uses_the_value_of_a_homogeneous_group_as_a_lookup_key():
    """Only `order` gives the customer, and only the customer gives the city of an order whose cities are all null."""
    rng = np.random.default_rng(0)
    orders = np.arange(1800) // 3
    customers = rng.integers(150, size=600)[orders]
    cities = rng.integers(60, size=150)[customers]
    truth = pd.DataFrame({"order": orders, "customer": customers, "city": cities}).astype(str).radd("id-")
    is_target = truth.index % 30 == 0
    incomplete = truth.assign(customer=truth.customer.mask(is_target), city=truth.city.mask(orders % 10 == 0))
    changes = grimp_ops.clean(incomplete, detect={"discover_fds": False}, fill="all").changes
    fills = changes[(changes["column"] == "city") & is_target[changes["row"]]]
    assert len(fills) == is_target.sum()
    assert (fills.new_value.to_numpy() == truth.city[fills["row"]].to_numpy()).mean() > 0.9
    assert "determined" not in set(changes.reason)


def test_transform_keeps_an_estimate_that_is_far_outside_an_order_with_exceptions():
    rng = np.random.default_rng(0)
    departures = rng.uniform(6, 21, 3000)
    is_overnight = np.arange(3000) % 70 == 0
    departures[is_overnight] = rng.uniform(22.5, 23.5, is_overnight.sum())
    table = pd.DataFrame({"departure": departures, "arrival": (departures + rng.uniform(2, 2.5, 3000)) % 24}).round(2)
    table["service"] = np.where(is_overnight, "night", "day")
    imputer = grimp_ops.GrimpImputer().fit(table)
    assert [str(order) for order in imputer.model_.orders] == ["departure <= arrival"]
    filled = imputer.transform(table[is_overnight].assign(arrival=np.nan))
    assert filled.arrival.max() < 6


def test_transform_prefers_an_estimate_to_the_center_of_a_wide_range_of_solutions():
    rng = np.random.default_rng(0)
    prices = rng.integers(0, 1000, 3000)
    table = pd.DataFrame(
        {"price": prices, "hundreds": (prices / 100).round(), "quote": prices + rng.normal(0, 5, 3000)}
    )
    imputer = grimp_ops.GrimpImputer(formulas=["hundreds = price / 100"]).fit(table)
    errors = imputer.transform(table.assign(price=np.nan)).price - table.price
    assert errors.abs().mean() < 10  # the centers are off by 25
