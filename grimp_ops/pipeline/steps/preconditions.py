"""Checks of the target and the key, which run before training. Messages name rows, never their values."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.connectors.base import check_target_is_not_source, create_destination, create_source
from grimp_ops.data.arrays import BoolArray, IntArray, compute_empty_row_mask, compute_null_mask
from grimp_ops.data.shards import SelectedShards, Shards
from grimp_ops.errors import InputError
from grimp_ops.pipeline.steps.base import StepContext

_MAX_LISTED_ROWS = 5  # keeps a message short


def check_destination(context: StepContext) -> None:
    if context.spec.target is not None:
        destination = create_destination(context.spec, context.run.window)
        check_target_is_not_source(create_source(context.spec), destination)
        destination.check_target()


def check_destination_rows(context: StepContext, is_cleaned: bool) -> None:
    """Check that the target can store the cleaned rows or, before training, the rows without their invalid cells."""
    if context.spec.target is not None:
        rows = (
            context.get_input("impute").open_shards("cleaned")
            if is_cleaned
            else context.get_input("detect").open_shards("masked")
        )
        rows = SelectedShards(rows, list(context.column_types)) if context.links else rows
        create_destination(context.spec, context.run.window).check_table(
            rows, context.get_input("extract").details, is_cleaned
        )


def check_key(table: Shards, key: Sequence[str]) -> None:
    """A row whose cells are all null is not a record, so it needs no key."""
    if not key:
        return
    label = ", ".join(map(repr, key))
    null_rows = np.concatenate([_find_null_key_rows(table, index, key) for index in range(len(table))])
    if len(null_rows):
        listed = ", ".join(map(str, null_rows[:_MAX_LISTED_ROWS])) + ", ..." * (len(null_rows) > _MAX_LISTED_ROWS)
        raise InputError(f"The key ({label}) is null in {len(null_rows):,} row(s): {listed} (counted from 0).")
    if not _is_strictly_increasing(table, key[0]) and (duplicates := _find_duplicates(table, key)):
        listed, count = "; ".join(f"rows {first} and {last}" for first, last, _ in duplicates), duplicates[0][2]
        raise InputError(
            f"The key ({label}) must be unique, but {count:,} value(s) are repeated: "
            f"{listed}{'; ...' if count > len(duplicates) else ''} (counted from 0)."
        )


def _find_null_key_rows(table: Shards, shard_index: int, key: Sequence[str]) -> IntArray:
    row_indexes = np.flatnonzero(_compute_null_mask(table.read_shard(shard_index, key)))
    if len(row_indexes):
        row_indexes = row_indexes[~compute_empty_row_mask(table.read_shard(shard_index).take(row_indexes))]
    return row_indexes + table.row_offsets[shard_index]


def _is_strictly_increasing(table: Shards, name: str) -> bool:
    """Most keys are, which proves uniqueness at a fraction of the cost of grouping."""
    data_type = table.schema.field(name).type
    if not (pa.types.is_integer(data_type) or pa.types.is_string(data_type) or pa.types.is_timestamp(data_type)):
        return False
    cells = pa.chunked_array([], data_type)
    for index in range(len(table)):
        cells = pa.chunked_array(
            [*cells[-1:].chunks, *table.read_shard(index, [name])[0].drop_null().chunks], data_type
        )
        if len(cells) > 1 and not pc.all(pc.less(cells[:-1], cells[1:])).as_py():
            return False
    return True


def _find_duplicates(table: Shards, key: Sequence[str]) -> list[tuple[int, int, int]]:
    """Return the first and last row index of the first repeated values, each with the count of repeated values."""
    from grimp_ops.data.shards import connect_duckdb

    type_by_alias = {f"part{index}": table.schema.field(name).type for index, name in enumerate(key)}
    schema = pa.schema(type_by_alias | {"row_index": pa.int64()})

    def read_batches() -> Iterator[pa.RecordBatch]:
        for index, start in enumerate(table.row_offsets[:-1]):
            keys = table.read_shard(index, key)
            indexed_keys = pa.table([*keys.columns, np.arange(start, start + len(keys))], schema=schema)
            yield from indexed_keys.filter(~_compute_null_mask(keys)).to_batches()

    with connect_duckdb() as database:
        database.register("keys", pa.RecordBatchReader.from_batches(schema, read_batches()))
        return database.sql(
            f"SELECT min(row_index), max(row_index), count(*) OVER () FROM keys GROUP BY {', '.join(type_by_alias)} "
            f"HAVING count(*) > 1 ORDER BY 1 LIMIT {_MAX_LISTED_ROWS}"
        ).fetchall()


def _compute_null_mask(keys: pa.Table) -> BoolArray:
    return np.logical_or.reduce([compute_null_mask(column) for column in keys.columns])
