import numpy as np

from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind
from grimp_ops.statistics.column_orders import compute_bounds, discover_orders, discover_signs

DAY = 86_400


def build_profiles(numbers, **kinds):
    return [ColumnProfile(name=name, kind=kinds.get(name, Kind.NUMBER), step_seconds=1) for name in numbers]


def test_discover_orders_tolerates_nulls_and_exceptions():
    random = np.random.default_rng(0)
    low = random.uniform(0, 100, 1000)
    high = np.where(np.arange(1000) < 5, -1, low + random.integers(0, 5, 1000))
    numbers = {"low": np.where(random.random(1000) < 0.2, np.nan, low), "high": high}
    (order,) = discover_orders(numbers, build_profiles(numbers))
    assert str(order) == "low <= high"
    assert set(np.flatnonzero(order.find_violations(numbers))) <= set(range(5))


def test_discover_orders_ignores_independent_and_disjoint_columns():
    random = np.random.default_rng(0)
    numbers = {f"x{index}": random.normal(index * 2, 1, 500) for index in range(12)} | {"empty": np.full(500, np.nan)}
    assert discover_orders(numbers, build_profiles(numbers)) == []


def test_discover_orders_allows_date_on_day_of_timestamp():
    random = np.random.default_rng(0)
    ordered = random.integers(0, 100 * DAY, 500).astype(float)
    numbers = {"ordered": ordered, "shipped": (ordered // DAY + random.integers(0, 3, 500)) * DAY}
    orders = discover_orders(numbers, build_profiles(numbers, ordered=Kind.TIMESTAMP, shipped=Kind.DATE))
    assert [(str(order), order.strength) for order in orders] == [("ordered <= shipped", 1)]


def test_compute_bounds_combines_orders_and_signs():
    low = np.arange(100.0)
    numbers = {"low": low, "high": low + 1, "mixed": low % 7 - 3}
    profiles = build_profiles(numbers)
    orders, signs = discover_orders(numbers, profiles), discover_signs(numbers, profiles)
    assert [str(sign) for sign in signs] == ["low >= 0", "high >= 0"]
    rows = {"low": np.full(2, np.nan), "high": np.array([4, np.nan]), "mixed": np.full(2, np.nan)}
    lower, upper = compute_bounds("low", rows, orders, signs)
    assert (lower.tolist(), upper.tolist()) == ([0, 0], [4, np.inf])
