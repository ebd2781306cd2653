"""A generated table of order lines, with known errors and its ground truth."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandas.util import hash_array

from grimp_ops.data.arrays import FIBONACCI_HASH_MULTIPLIER, SECONDS_PER_DAY, FloatArray, IntArray

KEY = ["line_id"]
FDS = ["zip -> city, state", "sku -> category, weight_class, unit_price", "state, weight_class -> shipping_fee"]
FIRST_DAY = date(2026, 1, 1)
_NON_NULL_COLUMNS = (*KEY, "ordered_at")
# City, state and the first three digits of its postcodes.
_CITIES = (
    ("New York", "NY", 100), ("Los Angeles", "CA", 900), ("Chicago", "IL", 606), ("Houston", "TX", 770),
    ("Boston", "MA", 21), ("Phoenix", "AZ", 850), ("Philadelphia", "PA", 191), ("San Antonio", "TX", 782),
    ("San Diego", "CA", 921), ("Seattle", "WA", 981), ("Denver", "CO", 802), ("Miami", "FL", 331),
    ("Newark", "NJ", 71), ("Portland", "OR", 972), ("Atlanta", "GA", 303), ("Buffalo", "NY", 142),
    ("Sacramento", "CA", 958), ("Pittsburgh", "PA", 152), ("Tampa", "FL", 336), ("Tucson", "AZ", 857),
    ("Spokane", "WA", 992), ("Worcester", "MA", 16), ("Springfield", "IL", 627), ("Boulder", "CO", 803),
)  # fmt: skip
# Category, its SKU prefix, and a typical price in cents.
_CATEGORIES = (
    ("Kitchen", "KT", 2400), ("Garden", "GD", 3900), ("Stationery", "ST", 700), ("Electronics", "EL", 12900),
    ("Furniture", "FN", 21900), ("Clothing", "CL", 3200), ("Outdoors", "OD", 5600), ("Lighting", "LT", 4400),
)  # fmt: skip
_WEIGHT_CLASSES = ("light", "medium", "heavy")
_STATUSES = ("open", "cancelled", "returned", "shipped")
_CUMULATIVE_STATUS_PROBABILITIES = (0.10, 0.16, 0.22)
_ORDER_SIZES = (1, 3, 2, 1, 4, 2, 2, 5)
_MAX_PRODUCT_COUNT = 100_000

type Fields = dict[str, pa.Array]
# Maps true values, and one random number in [0, 1) for each, to wrong values.
type ErrorInjector = Callable[[pa.Array, FloatArray], pa.Array]


class Orders(NamedTuple):
    dirty: pa.Table
    truth: pa.Table


@dataclass(frozen=True)
class _CounterBasedRandom:
    """Random numbers that depend only on `seed`, a stream name and an index, so a slice can be generated alone."""

    seed: int

    def draw_floats(self, stream: str, indexes: IntArray) -> FloatArray:
        """Return a number in [0, 1) for each of `indexes`."""
        bits = indexes.astype(np.uint64) + np.uint64(crc32(f"{self.seed} {stream}".encode()) << 32)
        return (hash_array(bits * np.uint64(FIBONACCI_HASH_MULTIPLIER)) >> np.uint64(11)) / 2.0**53

    def draw_integers(self, stream: str, indexes: IntArray, limit: int, skew: float = 1) -> IntArray:
        """Return an integer in [0, `limit`) for each of `indexes`. A `skew` above 1 favors small integers."""
        return (self.draw_floats(stream, indexes) ** skew * limit).astype(np.int64)


def generate(
    row_count: int,
    *,
    seed: int = 0,
    null_fraction: float = 0.02,
    error_fraction: float = 0.01,
    day_count: int = 90,
    start: int = 0,
    stop: int | None = None,
) -> Orders:
    """Return order lines for `days` days from `FIRST_DAY`. `start` and `stop` select a slice of the same table.

    `empty` is the fraction of cells that are nulled, except in `line_id` and `ordered_at`. `wrong` is the fraction
    of wrong cells in each of eight columns. `shipped_on` is a true null for open and cancelled orders.
    """
    rows, random = np.arange(start, row_count if stop is None else min(stop, row_count)), _CounterBasedRandom(seed)
    truth = _generate_truth(rows, row_count, day_count, random)
    return Orders(_inject_errors(truth, rows, null_fraction, error_fraction, random), truth)


def _generate_truth(rows: IntArray, row_count: int, day_count: int, random: _CounterBasedRandom) -> pa.Table:
    """Return the lines at the indexes `rows` of a table that has `row_count` lines."""
    order = _compute_order_indexes(rows)
    order_count = int(_compute_order_indexes(np.array([row_count]))[0]) + 1
    seconds = ((order + random.draw_floats("time", order)) / order_count * day_count * SECONDS_PER_DAY).astype(np.int64)
    ordered_at = np.datetime64(FIRST_DAY, "s") + seconds.astype("timedelta64[s]")
    customer = random.draw_integers("customer", order, max(row_count // 20, 5), skew=1.5)
    address, zone = _generate_addresses(customer, min(max(row_count // 1000, 1), 90), random)
    product = random.draw_integers("product", rows, min(max(row_count // 20, 5), _MAX_PRODUCT_COUNT), skew=1.5)
    product_fields, weight, cents = _generate_products(product, random)
    quantity = 1 + random.draw_integers("quantity", rows, 6, skew=3) * np.where(cents < 1500, 2, 1)
    status = np.searchsorted(_CUMULATIVE_STATUS_PROBABILITIES, random.draw_floats("status", order))
    delay = (1 + random.draw_integers("delay", order, 4, skew=2)).astype("timedelta64[D]")
    shipped_on = ordered_at.astype("datetime64[D]") + delay
    return pa.table(
        {
            "line_id": rows + 1,
            "order_id": order + 500_001,
            "ordered_at": ordered_at.astype("datetime64[us]"),
            "customer_id": customer + 10_001,
            **address,
            **product_fields,
            "unit_price": cents / 100,
            "quantity": quantity,
            "amount": cents * quantity / 100,
            "shipping_fee": (395 + 400 * weight + 50 * zone * (1 + weight)) / 100,
            "status": pa.array(_STATUSES).take(status),
            "shipped_on": pa.array(shipped_on, mask=status < _STATUSES.index("returned")),
            "gift": random.draw_floats("gift", order) < 0.15,
        }
    )


def _compute_order_indexes(rows: IntArray) -> IntArray:
    pattern = np.repeat(np.arange(len(_ORDER_SIZES)), _ORDER_SIZES)
    return rows // len(pattern) * len(_ORDER_SIZES) + pattern[rows % len(pattern)]


def _generate_addresses(customer: IntArray, zips_per_city: int, random: _CounterBasedRandom) -> tuple[Fields, IntArray]:
    """Return the address columns, and the shipping zone of each `customer`."""
    cities, states, prefixes = zip(*_CITIES, strict=True)
    city = random.draw_integers("city", customer, len(cities), skew=1.3)
    digits = np.array(prefixes)[city] * 100 + 1 + random.draw_integers("zip", customer, zips_per_city)
    fields = {
        "zip": _pad_with_zeros(digits, 5),
        "city": pa.array(cities).take(city),
        "state": pa.array(states).take(city),
    }
    return fields, np.unique(states, return_inverse=True)[1][city] % 5


def _generate_products(product: IntArray, random: _CounterBasedRandom) -> tuple[Fields, IntArray, IntArray]:
    """Return the product columns, and the weight class and price in cents of each `product`."""
    names, sku_prefixes, prices = zip(*_CATEGORIES, strict=True)
    category = random.draw_integers("category", product, len(names))
    weight = random.draw_integers("weight", product, len(_WEIGHT_CLASSES), skew=1.4)
    dollars = np.array(prices)[category] / 100 * 2 ** (2 * random.draw_floats("price", product) - 1)
    series = pa.array(list("ABCDEFGHJK")).take(product // 10_000)
    number = _pad_with_zeros((product * 7919 + 1013) % 10_000, 4)
    fields = {
        "sku": pc.binary_join_element_wise(pa.array(sku_prefixes).take(category), series, "-", number, ""),
        "category": pa.array(names).take(category),
        "weight_class": pa.array(_WEIGHT_CLASSES).take(weight),
    }
    return fields, weight, dollars.astype(np.int64) * 100 + 99


def _pad_with_zeros(numbers: IntArray, width: int) -> pa.Array:
    return pc.utf8_lpad(pa.array(numbers).cast(pa.string()), width, "0")


def _inject_typos(values: pa.Array, draws: FloatArray) -> pa.Array:
    texts = []
    for text, draw in zip(values.to_pylist(), (draws * 1e6).astype(int), strict=True):
        index = 1 + draw % (len(text) - 1)
        texts.append(text[:index] + "qxzjv"[draw // 1000 % 5] + text[index + 1 :])
    return pa.array(texts, values.type)


def _build_replacer(*replacements: str | float) -> ErrorInjector:
    return lambda values, draws: pa.array(replacements, values.type).take((draws * len(replacements)).astype(int))


_INJECTORS_BY_COLUMN: dict[str, tuple[ErrorInjector, ...]] = {
    "city": (_inject_typos, _inject_typos, _build_replacer("N/A")),
    "state": (_build_replacer("NY", "CA", "TX", "FL", "WA"),),
    "category": (_inject_typos, _build_replacer("N/A"), _build_replacer("Kitchen", "Garden", "Clothing")),
    "weight_class": (_inject_typos,),
    "unit_price": (_build_replacer(-999.0),),
    "amount": (lambda values, _: pc.round(pc.multiply(values, 10), 2),),  # a misplaced decimal point
    "shipping_fee": (_build_replacer(3.95, 7.95, 11.95),),
    "status": (_inject_typos,),
}


def _inject_errors(
    truth: pa.Table, rows: IntArray, null_fraction: float, error_fraction: float, random: _CounterBasedRandom
) -> pa.Table:
    columns = {}
    for name in truth.column_names:
        values, injectors = truth[name].combine_chunks(), _INJECTORS_BY_COLUMN.get(name, ())
        draws = random.draw_floats(f"fault in {name}", rows)
        for index, inject_error in enumerate(injectors):
            lower, upper = (error_fraction * edge / len(injectors) for edge in (index, index + 1))
            is_wrong = (draws >= lower) & (draws < upper)
            wrong_values = inject_error(values.filter(is_wrong), random.draw_floats(f"form in {name}", rows[is_wrong]))
            values = pc.replace_with_mask(values, pa.array(is_wrong), wrong_values)
        columns[name] = values if name in _NON_NULL_COLUMNS else pc.if_else(draws >= 1 - null_fraction, None, values)
    return pa.table(columns)
