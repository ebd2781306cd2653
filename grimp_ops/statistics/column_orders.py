"""Discovers orders between columns, such as `ordered_at <= shipped_at`, and the signs of columns.

Each function takes `numbers`: by column name, the result of `ColumnProfile.to_numbers`, with NaN for a null.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from grimp_ops.data.arrays import SECONDS_PER_DAY, BoolArray, FloatArray
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind


@dataclass(frozen=True)
class OrderParameters:
    """The `max_` counts bound the run time. The other values are heuristics."""

    max_row_count: int = 20_000
    max_screening_row_count: int = 256
    max_order_count: int = 300
    min_strength: float = 0.98  # fraction of the rows that have both values
    min_screening_strength: float = 0.93
    min_chance_violation_count: float = 15  # rows; independent columns have no violation with probability e**-15
    max_violation_ratio: float = 0.1  # of the violations to those of independent columns
    min_sign_count: int = 20  # values


PARAMETERS = OrderParameters()


class ColumnOrder(BaseModel, frozen=True, extra="forbid"):
    """`lower <= upper` in all or nearly all rows."""

    lower: str
    upper: str
    strength: float  # the fraction of the rows with both values that obey the order
    row_count: int  # the sampled rows with both values
    slack: float = 0.0  # seconds by which `lower` may exceed `upper`: a date is not before a time on the same day

    def __str__(self) -> str:
        return f"{self.lower} <= {self.upper}"

    def find_violations(self, numbers: Mapping[str, FloatArray]) -> BoolArray:
        return numbers[self.lower] > numbers[self.upper] + self.slack


class ColumnSign(BaseModel, frozen=True, extra="forbid"):
    """`name >= 0`, or `name <= 0` if `is_negative`, in all or nearly all rows."""

    name: str
    is_negative: bool
    strength: float  # the fraction of the column's values that obey the sign
    row_count: int  # the column's values

    def __str__(self) -> str:
        return f"{self.name} {'<=' if self.is_negative else '>='} 0"

    def find_violations(self, numbers: Mapping[str, FloatArray]) -> BoolArray:
        return numbers[self.name] > 0 if self.is_negative else numbers[self.name] < 0


@np.errstate(over="ignore")  # a sum of two values near 1e308 only excludes their row
def discover_orders(numbers: Mapping[str, FloatArray], columns: Sequence[ColumnProfile]) -> list[ColumnOrder]:
    """Return the orders between two dates or two numbers that independent columns would violate often.

    Columns with disjoint ranges have no order. Orders between dates are first, and then the strongest.
    """
    orders: list[ColumnOrder] = []
    for is_temporal in (True, False):
        family = [c for c in columns if c.is_continuous and c.is_temporal == is_temporal and c.name in numbers]
        if len(family) > 1:
            orders += sorted(_discover_family_orders(numbers, family), key=lambda order: -order.strength)
    return orders[: PARAMETERS.max_order_count]


def discover_signs(numbers: Mapping[str, FloatArray], columns: Sequence[ColumnProfile]) -> list[ColumnSign]:
    """Return the sign of each number column whose non-zero values nearly all have one sign."""
    signs = []
    for name in (column.name for column in columns if column.kind == Kind.NUMBER and column.name in numbers):
        positive_count, negative_count = int((numbers[name] > 0).sum()), int((numbers[name] < 0).sum())
        minority_count, majority_count = sorted([positive_count, negative_count])
        row_count = int(np.isfinite(numbers[name]).sum())
        if row_count >= PARAMETERS.min_sign_count and majority_count > PARAMETERS.min_strength * (
            majority_count + minority_count
        ):
            is_negative, strength = negative_count > positive_count, 1 - minority_count / row_count
            signs.append(ColumnSign(name=name, is_negative=is_negative, strength=strength, row_count=row_count))
    return signs


def compute_bounds(
    name: str, numbers: Mapping[str, FloatArray], orders: Sequence[ColumnOrder], signs: Sequence[ColumnSign] = ()
) -> tuple[FloatArray, FloatArray]:
    """Return the least and the greatest value of the column `name` that each row allows. Either may be infinite."""
    lower, upper = np.full(len(numbers[name]), -np.inf), np.full(len(numbers[name]), np.inf)
    for order in orders:
        if order.upper == name:
            lower = np.fmax(lower, numbers[order.lower] - order.slack)
        if order.lower == name:
            upper = np.fmin(upper, numbers[order.upper] + order.slack)
    for sign in (sign for sign in signs if sign.name == name):
        lower, upper = (lower, np.minimum(upper, 0)) if sign.is_negative else (np.maximum(lower, 0), upper)
    return lower, upper


def _discover_family_orders(numbers: Mapping[str, FloatArray], family: list[ColumnProfile]) -> Iterator[ColumnOrder]:
    rows = np.random.default_rng(0).permutation(len(numbers[family[0].name]))[: PARAMETERS.max_row_count]
    matrix = np.stack([numbers[column.name][rows] for column in family])
    screening = matrix[:, : PARAMETERS.max_screening_row_count]
    is_date = np.array([column.kind == Kind.DATE for column in family])
    minima, maxima = np.fmin.reduce(matrix, 1, initial=np.inf), np.fmax.reduce(matrix, 1, initial=-np.inf)
    for index, lower in enumerate(family):
        slacks = is_date * (lower.kind == Kind.TIMESTAMP) * (SECONDS_PER_DAY - lower.step_seconds)
        violation_counts = (screening[index] > screening + slacks[:, None]).sum(1)
        pair_counts = np.isfinite(screening[index] + screening).sum(1)
        is_candidate = violation_counts <= 1 + (1 - PARAMETERS.min_screening_strength) * pair_counts
        for other in np.flatnonzero(is_candidate & (maxima[index] > minima)):
            is_pair = np.isfinite(matrix[index] + matrix[other])
            lows, highs = matrix[index, is_pair], matrix[other, is_pair] + slacks[other]
            violation_count, row_count = int((lows > highs).sum()), len(lows)
            chance_count = (lows > np.roll(highs, 1)).sum()  # the rows are shuffled, so neighbors are independent
            if (
                other != index
                and chance_count >= PARAMETERS.min_chance_violation_count
                and violation_count <= PARAMETERS.max_violation_ratio * chance_count
                and (strength := 1 - violation_count / row_count) >= PARAMETERS.min_strength
            ):
                names = {"lower": lower.name, "upper": family[other].name}
                yield ColumnOrder(**names, strength=strength, row_count=row_count, slack=float(slacks[other]))
