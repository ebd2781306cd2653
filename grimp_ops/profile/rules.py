"""Evaluation of the rules that a spec declares for a column."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    ArrowArray,
    BoolArray,
    FloatArray,
    compute_null_mask,
    decode_array,
    is_temporal_type,
    is_text_type,
    to_mask,
    to_text,
)
from grimp_ops.errors import InputError
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.dates import to_seconds
from grimp_ops.spec.sections import ColumnSpec, Kind, ScalarValue
from grimp_ops.spec.tolerance import parse_tolerance

# YAML parses an unquoted `yes` or `off` as a boolean, so a declared boolean matches each of these texts.
_TEXTS_BY_BOOLEAN = {True: ("true", "t", "yes", "y", "on", "1"), False: ("false", "f", "no", "n", "off", "0")}


def check_tolerance(column: ColumnProfile, rules: ColumnSpec) -> None:
    """Raise InputError unless the declared tolerance suits the kind of `column`."""
    tolerance = parse_tolerance(rules.tolerance)
    if rules.tolerance is None or (column.is_continuous and tolerance.is_duration == column.is_temporal):
        return
    advice = "Only a number, a date or a timestamp takes one: set its 'kind', or remove 'tolerance'"
    if column.is_continuous:
        advice = "Write a duration, such as '2 days'" if column.is_temporal else "Write a number or a percentage"
    raise InputError(
        f"The tolerance {rules.tolerance!r} does not suit the {column.kind} column {column.name!r}. {advice}."
    )


def find_rule_violations(array: ArrowArray, column: ColumnProfile, rules: ColumnSpec) -> dict[str, BoolArray]:
    """Return a mask of the violating cells for each rule that `rules` declares. A null violates no rule."""
    violations = {}
    if rules.kind is not None and column.is_continuous and is_text_type(array.type):
        violations["kind"] = np.isnan(column.to_numbers(array))
    if rules.kind is Kind.BOOLEAN:
        violations["kind"] = ~match_values(array, column, (True, False))
    if rules.min is not None or rules.max is not None:
        numbers = to_comparable_numbers(array, column)
        if rules.min is not None:
            violations["min"] = numbers < convert_bound(rules.min, column, time.min)
        if rules.max is not None:
            violations["max"] = numbers > convert_bound(rules.max, column, time.max)
    if rules.allowed is not None:
        violations["allowed"] = ~match_values(array, column, rules.allowed)
    if rules.pattern is not None:
        pattern = re.compile(rules.pattern)
        violations["pattern"] = _match_texts(array, lambda text: not pattern.fullmatch(text))
    return {name: mask & ~compute_null_mask(array) for name, mask in violations.items()}


def compute_valid_mask(array: ArrowArray, column: ColumnProfile, rules: ColumnSpec) -> BoolArray:
    return ~np.logical_or.reduce([np.zeros(len(array), bool), *find_rule_violations(array, column, rules).values()])


def match_values(array: ArrowArray, column: ColumnProfile, values: Iterable[ScalarValue]) -> BoolArray:
    """Return which cells equal one of the declared `values`, whichever type YAML gave those."""
    values = list(values)
    texts = pa.array([str(value) for value in values if not isinstance(value, bool)], pa.string())
    matches = to_mask(pc.is_in(to_text(array), texts)) if len(texts) else np.zeros(len(array), bool)
    if booleans := {text for value in values if isinstance(value, bool) for text in _TEXTS_BY_BOOLEAN[value]}:
        matches |= _match_texts(array, lambda text: text.lower().removesuffix(".0") in booleans)
    if numbers := [_to_number(value, column, time.min) for value in values if isinstance(value, int | float | date)]:
        matches |= np.isin(to_comparable_numbers(array, column), numbers)
    return matches


def mask_declared_nulls(array: pa.Array, name: str, rules: ColumnSpec) -> pa.Array:
    """Return `array` with null in place of `rules.null_values`, for a column that has no profile yet."""
    if not rules.null_values:
        return array
    # A declared date may be the midnight of a text timestamp, whose format is not inferred yet.
    midnights = [f"{value} 00:00:00{zone}" for value in rules.null_values for zone in ("", "Z")]
    column = ColumnProfile(name=name, kind=Kind.TIMESTAMP if is_temporal_type(array.type) else Kind.CATEGORY)
    return pc.if_else(match_values(array, column, [*rules.null_values, *midnights]), None, array)


def _match_texts(array: ArrowArray, predicate: Callable[[str], bool]) -> BoolArray:
    texts = to_text(array)
    matches = [text for text in pc.unique(texts).drop_null().to_pylist() if predicate(text)]
    return to_mask(pc.is_in(texts, pa.array(matches, pa.string())))


def to_comparable_numbers(array: ArrowArray, column: ColumnProfile) -> FloatArray:
    """Convert like `column.to_numbers`, but keep infinities and out-of-range dates, which can violate a bound."""
    array = decode_array(array)
    if column.is_temporal and is_temporal_type(array.type):
        return to_seconds(array)
    numbers = column.to_numbers(array)
    if pa.types.is_floating(array.type):
        floats = array.to_numpy(zero_copy_only=False)
        return np.where(np.isinf(floats), floats, numbers)
    return numbers


def convert_bound(value: float | date, column: ColumnProfile, time_of_day: time) -> float:
    if isinstance(value, date) and column.kind in (Kind.NUMBER, Kind.CODE):
        raise InputError(f"Column {column.name!r} holds numbers, so its min and max cannot be dates.")
    if column.is_temporal and not isinstance(value, date):
        raise InputError(f"Column {column.name!r} holds dates, so its min and max must be dates.")
    return _to_number(value, column, time_of_day)


def _to_number(value: float | date, column: ColumnProfile, time_of_day: time) -> float:
    if not isinstance(value, date):
        return float(value)
    if not isinstance(value, datetime):
        value = datetime.combine(value, time_of_day if column.kind is Kind.TIMESTAMP else time.min)
    return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
