"""Builds a first Great Expectations suite from a table's valid cells. The suite holds cell values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import compute_empty_row_mask, compute_null_mask, decode_array, is_numeric_type, is_text_type
from grimp_ops.profile.column import ColumnProfile, parse_text_columns
from grimp_ops.spec import Kind
from grimp_ops.validate.suite_file import Expectation

# The tolerances are heuristics. They let a later batch from the same source pass.
_TOLERATED_FRACTION = 0.01  # of cells that may violate an expectation, beyond those that do now
_TOLERATED_STANDARD_ERRORS = 3  # of the violation rate, in a batch of `_BATCH_ROW_COUNT` rows or the table if smaller
_BATCH_ROW_COUNT = 250
_MIN_MOSTLY = 0.5  # a weaker expectation says too little
_MAX_SET_SIZE = 20  # distinct values; a larger set is likely to grow
_MIN_CELLS_PER_VALUE = 10  # on average, for a set of values to count as complete
_RANGE_MARGIN = 1.0  # on each side, in multiples of the observed range


def build_suite(
    name: str, table: pa.Table, masked: pa.Table, columns: Sequence[ColumnProfile], key: Sequence[str]
) -> dict[str, Any]:
    """Return the suite as JSON values. `masked` is `table` with nulls in place of the cells that have an issue."""
    is_record = ~compute_empty_row_mask(table)
    table, masked = table.filter(is_record), parse_text_columns(masked.filter(is_record), columns)
    expectations = [_build_expectation("table_columns_to_match_set", column_set=table.column_names, exact_match=False)]
    if len(key) > 1:
        expectations.append(_build_expectation("compound_columns_to_be_unique", column_list=list(key)))
    elif key:
        expectations.append(_build_expectation("column_values_to_be_unique", column=key[0]))
    expectations += [_build_expectation("column_values_to_not_be_null", column=name) for name in key]
    for column in columns:
        if column.name not in key and column.kind != Kind.IGNORE and len(table):
            observed_count = int((~compute_null_mask(table[column.name])).sum())
            expectations += _build_column_expectations(column, masked[column.name], observed_count)
    return {"name": name, "expectations": [expectation.model_dump() for expectation in expectations]}


def _build_column_expectations(
    column: ColumnProfile, cells: pa.ChunkedArray, observed_count: int
) -> Iterator[Expectation]:
    """Each passes whether cleaning repairs a masked cell, nulls it or leaves it unchanged."""
    values = decode_array(cells).filter(~compute_null_mask(cells))
    if mostly := _compute_mostly(len(values), len(cells)):
        yield _build_expectation("column_values_to_not_be_null", column=column.name, mostly=mostly)
    if not (mostly := _compute_mostly(len(values), observed_count)):
        return
    if column.kind == Kind.NUMBER and is_numeric_type(values.type):
        numbers = values.cast(pa.float64(), safe=False)
        low, high = pc.min_max(numbers.filter(pc.is_finite(numbers))).as_py().values()
        if low is not None and low < high:
            margin = _RANGE_MARGIN * (high - low)
            bounds = {"min_value": max(low - margin, 0) if low >= 0 else low - margin, "max_value": high + margin}
            decimals = 1 - math.floor(math.log10(margin))  # rounds by at most 5% of the margin
            bounds = {side: round(bound, decimals) for side, bound in bounds.items()}
            yield _build_expectation("column_values_to_be_between", column=column.name, **bounds, mostly=mostly)
    elif column.kind in (Kind.CATEGORY, Kind.BOOLEAN) and (
        is_text_type(values.type) or pa.types.is_integer(values.type)
    ):
        value_set = sorted(values.unique().to_pylist())
        # The values that occur once estimate the fraction of cells with an unseen value (Good-Turing).
        singleton_count = values.value_counts().field("counts").to_pylist().count(1)
        mostly = _compute_mostly(len(values) - singleton_count, observed_count)
        if mostly and len(value_set) <= min(_MAX_SET_SIZE, len(values) // _MIN_CELLS_PER_VALUE):
            yield _build_expectation(
                "column_values_to_be_in_set", column=column.name, value_set=value_set, mostly=mostly
            )


def _compute_mostly(valid_count: int, total_count: int) -> float | None:
    """Return the fraction of cells that must pass, or None if it is too low to be useful."""
    if not valid_count:
        return None
    fraction = valid_count / total_count
    standard_error = math.sqrt(fraction * (1 - fraction) / min(total_count, _BATCH_ROW_COUNT))
    mostly = math.floor((fraction - _TOLERATED_FRACTION - _TOLERATED_STANDARD_ERRORS * standard_error) * 100) / 100
    return mostly if mostly >= _MIN_MOSTLY else None


def _build_expectation(suffix: str, **kwargs: Any) -> Expectation:
    return Expectation(type=f"expect_{suffix}", kwargs=kwargs)
