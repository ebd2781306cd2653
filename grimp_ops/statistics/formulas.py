"""Fits the rounding of a formula to a table, and solves the formula for any one of its variables."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import BaseModel

from grimp_ops.data.arrays import SECONDS_PER_DAY, BoolArray, FloatArray, IntArray
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec.formulas import GROUP_CONSTANT, Formula, Polynomial
from grimp_ops.statistics.group_constants import (
    ConstantEstimates,
    GroupConstants,
    Ids,
    count_intervals,
    encode_intervals,
)

type Numbers = Mapping[str, FloatArray]  # by column name; dates are seconds since 1970, and a null is NaN

# The units of a number that is added to a date, in order of preference.
DURATION_UNITS = {SECONDS_PER_DAY: "days", 3600: "hours", 60: "minutes", 1: "seconds", 604_800: "weeks", 0.001: "ms"}
_FLOAT64_ERROR, _FLOAT32_ERROR = 1e-12, 2e-7  # relative to the sum of the terms' magnitudes
_DATE_ERROR = 2e-15  # the same for dates, whose magnitude is no measure of their precision
_TIE_OFFSET = 1e-6  # units of the last digit
# The center and the radius of the result minus the exact value, in units of the last digit: rounding with ties up,
# with any ties, down, and up.
_ROUNDING_MODES = ((_TIE_OFFSET, 0.5), (0, 0.5), (_TIE_OFFSET - 0.5, 0.5), (0.5 - _TIE_OFFSET, 0.5))
# Heuristics.
_MIN_HOLDING_STRENGTH = 0.5  # a fraction of rows; a weaker declared formula has no violations
_MAX_LOST_FRACTION = 0.005  # of the rows that the widest tolerance accepts, which the chosen one may reject
_MIN_RESOLUTION_FRACTION = 0.98  # of a column's values that are multiples of its resolution
_MAX_DECIMAL_COUNT = 12


@dataclass(frozen=True)
class FormulaTable:
    """Some rows, in the form that formulas read."""

    columns: Mapping[str, ColumnProfile]
    numbers: Numbers  # of the continuous columns
    value_ids: Mapping[str, Ids]  # equal for equal values

    def __len__(self) -> int:
        return len(next(iter(self.value_ids.values()), ()))

    def select_rows(self, rows: IntArray) -> Self:
        numbers = {name: values[rows] for name, values in self.numbers.items()}
        return replace(self, numbers=numbers, value_ids={name: ids[rows] for name, ids in self.value_ids.items()})

    def compute_group_ids(self, group_key: tuple[str, ...]) -> Ids:
        """Return an id for each row's values in the columns `group_key`, or 0 if one of them is null."""
        group_ids = self.value_ids[group_key[0]]
        for ids in (self.value_ids[name] for name in group_key[1:]):
            group_ids = (pd.util.hash_array(pd.util.hash_array(group_ids) + ids) | 1) * ((group_ids != 0) & (ids != 0))
        return group_ids


class Solutions(NamedTuple):
    """For each row, the value of one column that satisfies a formula."""

    value: FloatArray  # at the column's precision; NaN if an input is null, or if no such value exists
    radius: FloatArray  # the distance within which other values satisfy the formula too
    candidate_count: FloatArray  # the values at the column's precision that rounding leaves possible


class FittedFormula(BaseModel, frozen=True, extra="forbid"):
    """A formula with its tolerance, and what a table shows about it. Field names are stored keys."""

    formula: Formula
    is_declared: bool = False
    strength: float = 0.0  # the fraction of the complete rows in which the formula holds
    row_count: int = 0  # the complete rows of the sample
    date_names: tuple[str, ...] = ()
    unit_seconds: float = SECONDS_PER_DAY  # the formula reads dates in this unit
    # The result minus the exact value is within `radius` of `offset`, and the result is a multiple of `resolution`.
    offset: float = 0.0
    radius: float = 0.0
    resolution: float = 0.0
    relative_error: float = _FLOAT64_ERROR
    # By `column_names`: the fraction of the complete rows in which the detector masks that column.
    slip_rates: tuple[float, ...] = ()

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.formula.column_names

    @property
    def holds(self) -> bool:
        return self.strength >= _MIN_HOLDING_STRENGTH

    def __str__(self) -> str:
        return f"{self.formula}{f' (in {DURATION_UNITS[self.unit_seconds]})' if self.date_names else ''}"

    @np.errstate(all="ignore")
    def solve_variable(
        self, name: str, numbers: Numbers, constants: ConstantEstimates | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the center and the radius of the values of `name` that satisfy the formula, or NaN."""
        polynomial, result = self.formula.polynomial, self.formula.result
        values = {other: numbers[other] / self._get_scale(other) for other in self.column_names}
        offset, radius = self.offset / self._get_scale(result), self.radius / self._get_scale(result)
        values[result] = values[result] - offset
        if constants:
            values[GROUP_CONSTANT] = constants.value
        slope = _evaluate_derivative(polynomial, name, values)
        is_linear = all(monomial.count(name) <= 1 for monomial in polynomial)
        rest = sum(_evaluate_terms({m: c for m, c in polynomial.items() if name not in m}, values))
        center = -rest / slope + np.zeros(len(values[result]))
        values[name] = center = np.where(np.isfinite(center) & is_linear, center, np.nan)
        error: FloatArray = self.relative_error * np.asarray(sum(map(np.abs, _evaluate_terms(polynomial, values))))
        error = error + radius * np.abs(_evaluate_derivative(polynomial, result, values))
        if constants:
            error = error + constants.radius * np.abs(_evaluate_derivative(polynomial, GROUP_CONSTANT, values))
        scale = self._get_scale(name)
        return (center + offset * (name == result)) * scale, error / np.abs(slope) * scale

    @np.errstate(all="ignore")
    def solve_column(
        self, column: ColumnProfile, numbers: Numbers, constants: ConstantEstimates | None = None
    ) -> Solutions:
        """Solve for `column`. Its own entry in `numbers` has no effect."""
        center, radius = self.solve_variable(column.name, numbers, constants)
        is_result = column.name == self.formula.result
        step = (is_result and self.resolution) or column.unit
        if not step:
            return Solutions(center, radius, np.maximum(radius / (np.abs(center) * _FLOAT32_ERROR / 100 + 1e-9), 1))
        value = _round_to_step(center, step)
        if is_result:  # its rounding is known, so only the constant leaves a choice
            return Solutions(value, radius, np.maximum(2 * (radius - self.radius) / step, 1))
        count = np.floor((center + radius) / step) - np.ceil((center - radius) / step) + 1
        return Solutions(np.where(np.abs(value - center) <= radius, value, np.nan), radius, count.clip(1))

    def check_rows(self, numbers: Numbers, constants: ConstantEstimates | None = None) -> tuple[BoolArray, BoolArray]:
        """Return the rows in which the formula can be checked, and those in which it holds."""
        center, radius = self.solve_variable(self.formula.result, numbers, constants)
        distance = np.abs(numbers[self.formula.result] - center)
        return np.isfinite(distance), distance <= radius

    def encode_constants(self, table: FormulaTable) -> tuple[Ids, Ids]:
        """Return each row's group id, and the code of the interval that the row implies for the group's constant."""
        codes = encode_intervals(*self.solve_variable(GROUP_CONSTANT, table.numbers))
        return table.compute_group_ids(self.formula.group_key), codes

    def count_constants(self, table: FormulaTable) -> pa.Table:
        return count_intervals(*self.encode_constants(table))

    def estimate_own_constants(self, table: FormulaTable) -> ConstantEstimates | None:
        """Return the constant that the other rows of `table` give for each row, or None without a group key."""
        if not self.formula.group_key:
            return None
        group_ids, codes = self.encode_constants(table)
        return GroupConstants(count_intervals(group_ids, codes)).estimate_constants(group_ids, codes)

    def _get_scale(self, name: str) -> float:
        return self.unit_seconds if name in self.date_names else 1


def fit_formula(formula: Formula, table: FormulaTable, is_declared: bool = False) -> FittedFormula:
    """Choose the unit of durations and the narrowest tolerance that explain the rows of `table`, and measure them."""
    date_names = tuple(name for name in formula.column_names if table.columns[name].is_temporal)
    error = _DATE_ERROR if date_names else _FLOAT64_ERROR
    exact = FittedFormula(formula=formula, is_declared=is_declared, date_names=date_names, relative_error=error)
    pairs = find_group_pairs(table.compute_group_ids(formula.group_key)) if formula.group_key else None

    def count_matches(candidate: FittedFormula) -> int:
        if pairs is None:
            return int(candidate.check_rows(table.numbers)[1].sum())
        centers, radii = (array[pairs] for array in candidate.solve_variable(GROUP_CONSTANT, table.numbers))
        return int((np.abs(centers[0] - centers[1]) <= radii.sum(0)).sum())

    candidates = [exact, *(exact.model_copy(update=update) for update in _list_tolerances(formula, table))]
    if date_names:
        widest = [candidates[-1].model_copy(update={"unit_seconds": unit}) for unit in DURATION_UNITS]
        by_unit = [
            count_matches(c) + count_matches(exact.model_copy(update={"unit_seconds": c.unit_seconds})) for c in widest
        ]
        update = {"unit_seconds": widest[np.argmax(by_unit)].unit_seconds}
        candidates = [candidate.model_copy(update=update) for candidate in candidates]
    counts = np.array([count_matches(candidate) for candidate in candidates])
    fitted = candidates[np.argmax(counts >= (1 - _MAX_LOST_FRACTION) * counts.max())]
    is_complete, holds = fitted.check_rows(table.numbers, fitted.estimate_own_constants(table))
    row_count = int(is_complete.sum())
    return fitted.model_copy(
        update={"strength": round(int(holds.sum()) / max(row_count, 1), 4), "row_count": row_count}
    )


def find_group_pairs(group_ids: Ids) -> IntArray:
    """Return 2 x pairs: the index of each row, and that of the next row of its group."""
    rows = np.flatnonzero(group_ids)
    codes = pd.factorize(group_ids[rows], sort=True)[0]
    order = np.argsort(codes.astype(np.min_scalar_type(len(codes))), kind="stable")  # a radix sort, up to 16 bits
    return np.stack([rows[order[:-1]], rows[order[1:]]]).compress(np.diff(codes[order]) == 0, 1)


def find_resolution(column: ColumnProfile, values: FloatArray) -> float:
    """Return the step of nearly all `values`. One value with more decimals changes the profile, but not this."""
    if column.is_temporal:
        return column.unit
    return find_decimal_step(values, _MAX_DECIMAL_COUNT if column.decimals is None else column.decimals) or column.unit


def find_decimal_step(values: FloatArray, max_decimal_count: int = _MAX_DECIMAL_COUNT) -> float:
    """Return the largest power of ten, from 1 down, of which nearly all `values` are multiples, or 0."""
    values = values[np.isfinite(values) & (values != 0)]
    for decimals in range(max_decimal_count if len(values) else 0):
        if match_multiples(values, 10.0**-decimals).mean() >= _MIN_RESOLUTION_FRACTION:
            return 10.0**-decimals
    return 0.0


@np.errstate(over="ignore")  # a value near 1e308 is then no multiple
def match_multiples(values: FloatArray, step: float) -> BoolArray:
    return np.abs(_round_to_step(values, step) - values) <= _FLOAT64_ERROR * np.abs(values)


def _list_tolerances(formula: Formula, table: FormulaTable) -> Iterator[dict[str, float]]:
    """Yield values for the fields of `FittedFormula`, from the narrowest tolerance to the widest."""
    column = table.columns[formula.result]
    step = find_resolution(column, table.numbers[formula.result])
    if not step:
        yield {"relative_error": _FLOAT32_ERROR}
        return
    modes = list(_ROUNDING_MODES)
    if step < 1:  # Each term of a decimal may have been rounded on its own.
        modes += [(0, count / 2) for count in range(2, min(len(formula.column_names), 5) + 1)]
    for offset, radius in modes:
        yield {"offset": offset * step, "radius": radius * step, "resolution": step}


def _round_to_step(values: FloatArray, step: float) -> FloatArray:
    return (np.rint(values / step) * step if step >= 1 else values.round(round(-math.log10(step)))) + 0.0


def _evaluate_terms(polynomial: Polynomial, values: Numbers) -> Iterator[FloatArray | float]:
    for monomial, coefficient in polynomial.items():
        yield math.prod((values[name] for name in monomial), start=coefficient)


def _evaluate_derivative(polynomial: Polynomial, name: str, values: Numbers) -> FloatArray | float:
    """`polynomial` must be linear in `name`."""
    derivative = {tuple(other for other in m if other != name): c for m, c in polynomial.items() if name in m}
    return sum(_evaluate_terms(derivative, values))
