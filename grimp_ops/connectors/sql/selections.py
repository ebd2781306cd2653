"""Conditions that restrict a table to a set of keys or to a range, so that an index can serve them."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.connectors.base import MAX_LOOKUP_KEY_COUNT
from grimp_ops.connectors.row_selection import format_key_column, select_present_keys
from grimp_ops.connectors.sql.adapter import PARAMETER, Selection, SqlAdapter
from grimp_ops.connectors.sql.types import SqlColumn, convert_values

_SAMPLE_ROW_COUNT = 1000  # in which to look for a value that shows the partition column's format


def restrict_to_values(
    adapter: SqlAdapter, selection: Selection, column: SqlColumn, values: pa.ChunkedArray
) -> Selection:
    """Return the rows of `selection` whose `column` has one of `values`. With many values, it has other rows too."""
    name = adapter.quote_name(column.name)
    is_text = column.arrow_type == pa.string()
    distinct = pc.unique(format_key_column(values) if is_text else convert_values(values, column))
    if len(distinct) <= MAX_LOOKUP_KEY_COUNT:
        condition, parameters = f"{name} IN ({', '.join(PARAMETER * len(distinct))})", distinct.to_pylist()
    elif pa.types.is_integer(distinct.type):  # a collation may order text differently
        condition, parameters = f"{name} BETWEEN {PARAMETER} AND {PARAMETER}", pc.min_max(distinct).as_py().values()
    else:
        return selection
    return Selection(selection.relation, f"{selection.condition} AND {condition}", (*selection.parameters, *parameters))


def find_stored_keys(
    adapter: SqlAdapter, selection: Selection, columns: Sequence[SqlColumn], keys: pa.Table
) -> pa.Table:
    """Return the rows of `keys` that `selection` has in its `columns`."""
    selection = restrict_to_values(adapter, selection, columns[0], keys[0])
    with closing(adapter.read_batches(selection, columns, "")) as batches:
        return select_present_keys(keys, (batch.rename_columns(keys.column_names) for batch in batches))


def select_range(adapter: SqlAdapter, relation: str, column_name: str, bounds: tuple[Any, Any]) -> Selection:
    name = adapter.quote_name(column_name)
    return Selection(relation, f"{name} >= {PARAMETER} AND {name} < {PARAMETER}", bounds)


def read_sample_value(adapter: SqlAdapter, relation: str, column_name: str) -> Any:
    """Return a value of the column. Prefer one that starts with a year, because dirty text may hold anything."""
    name = adapter.quote_name(column_name)
    rows = adapter.execute_sql(f"SELECT {name} FROM {relation} WHERE {name} IS NOT NULL LIMIT {_SAMPLE_ROW_COUNT}")
    return next((value for (value,) in rows if str(value)[:4].isdigit()), rows[0][0] if rows else None)
