"""Finds the rows that are not records: subtotals, units and repeated headers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    BoolArray,
    IntArray,
    compute_null_mask,
    factorize_array,
    is_text_type,
    to_mask,
    to_text,
)
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.null_tokens import NullContext, list_null_tokens
from grimp_ops.profile.totals import SUBTOTAL_PATTERN, TOTALS_PATTERN
from grimp_ops.spec import Kind

if TYPE_CHECKING:
    from grimp_ops.model import Model

# Heuristics.
_MIN_TOTALS_NULL_FRACTION = 1 / 3  # of the row's cells; "Total" is also the name of a company
_MIN_TOTALS_Z_SCORE = 1.5  # of a number in a row without a label; subtotals of five rows each reach about 2
_MIN_MARKER_COUNT = 2  # cells of a row: nulls beside a totals label, column names, or units beside a label


def find_non_records(table: pa.Table, columns: Sequence[ColumnProfile], first_row: int) -> BoolArray:
    """Return which rows of `table` are not records. `first_row` is the table index of its first row."""
    null_counts = _count_nulls(table)
    name_counts = np.zeros(len(table), int)
    has_totals_label, has_subtotal_label = np.zeros((2, len(table)), bool)
    is_sparse = _find_sparse_rows(null_counts, table.num_columns)
    gapped_rows = np.flatnonzero(null_counts)
    for name in (field.name for field in table.schema if is_text_type(field.type)):
        texts = to_text(table[name])
        name_counts += to_mask(pc.equal(texts, name))
        codes, labels = factorize_array(texts.take(gapped_rows))
        for pattern, mask in ((TOTALS_PATTERN, has_totals_label), (SUBTOTAL_PATTERN, has_subtotal_label)):
            is_label = to_mask(pc.match_substring_regex(labels, pattern, ignore_case=True))
            mask[gapped_rows] |= np.append(is_label, False)[codes]
    is_header = (name_counts >= _MIN_MARKER_COUNT) & (name_counts > (table.num_columns - null_counts) / 2)
    is_totals = has_subtotal_label | (has_totals_label & is_sparse)
    totals_rows = np.flatnonzero(is_totals)
    numbers = [c.to_numbers(table[c.name].take(totals_rows)) for c in columns if c.kind is Kind.NUMBER]
    is_totals[totals_rows] = np.isfinite(np.array(numbers)).any(0)
    is_non_record = is_header | is_totals
    if first_row == 0 and len(table):
        is_non_record[0] |= _is_units_row(table.slice(0, 1), columns)
    return is_non_record


def find_unlabeled_totals(table: pa.Table, model: Model) -> BoolArray:
    """Return which rows of `table` are sparse, have no label, and have an unusually large number."""
    pairs = [pair for pair in zip(model.columns, model.structure.encoders, strict=True) if pair[1].distinct_count]
    pairs = [pair for pair in pairs if pair[0].name in table.column_names]  # without the context columns
    has_label = [~compute_null_mask(table[column.name]) for column, _ in pairs if column.kind is not Kind.NUMBER]
    is_totals = np.zeros(len(table), bool)
    if has_label:
        rows = np.flatnonzero(~np.any(has_label, 0) & _find_sparse_rows(_count_nulls(table), table.num_columns))
        for column, encoder in pairs:
            if column.kind is Kind.NUMBER and (scaler := encoder.scaler):
                z_scores = (column.to_numbers(table[column.name].take(rows)) - scaler.mean) / scaler.std
                is_totals[rows] |= z_scores > _MIN_TOTALS_Z_SCORE
    return is_totals


def _count_nulls(table: pa.Table) -> IntArray:
    return np.sum([compute_null_mask(array) for array in table.columns], 0)


def _find_sparse_rows(null_counts: IntArray, column_count: int) -> BoolArray:
    return null_counts >= max(_MIN_MARKER_COUNT, _MIN_TOTALS_NULL_FRACTION * column_count)


def _is_units_row(row: pa.Table, columns: Sequence[ColumnProfile]) -> bool:
    """Return whether `row` has words or symbols, and no value, in the columns of numbers and dates."""
    present_columns = [column for column in columns if not compute_null_mask(row[column.name])[0]]
    quantities = [column for column in present_columns if column.is_continuous]
    if any(np.isfinite(column.to_numbers(row[column.name]))[0] for column in quantities):
        return False
    texts = [to_text(row[column.name])[0].as_py().strip().lower() for column in quantities]
    unit_count = sum(text not in list_null_tokens(~NullContext(0)) and not text[0].isdigit() for text in texts)
    return unit_count >= (1 if len(quantities) == len(present_columns) else _MIN_MARKER_COUNT)
