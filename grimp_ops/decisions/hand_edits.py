"""Finds the cells of a target that differ from the rows that were published to it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import compute_empty_row_mask, is_supported_type, is_text_type
from grimp_ops.data.schemas import get_field_kind
from grimp_ops.data.shards import Shards, connect_duckdb
from grimp_ops.decisions.cells import format_cells, join_keys, normalize_cells
from grimp_ops.spec import Kind, Spec

_UNKNOWN_TEXT = "\0"  # a published cell that has no counterpart in the target's type, so cannot be compared


@dataclass(frozen=True)
class HandEdits:
    """Differences in rows that the next publication would replace."""

    cells: pa.Table  # `key`, `column` and `value`, the target's text
    added_row_count: int  # rows that were not published and are not in the source
    added_column_names: list[str]


def find_hand_edits(
    target: Iterable[pa.Table], published: Sequence[Shards], current: Shards, spec: Spec, is_cleaned: bool
) -> HandEdits:
    """Compare `target` by key with `published`, which is ordered newest first, in the rows that `current` has.

    If `current` `is_cleaned`, a cell that equals its counterpart there is not reported: publishing keeps it.
    """
    first_batch = next(batches := iter(target))
    schemas = [current.schema, *(rows.schema for rows in published)]
    added_names = [name for name in first_batch.column_names if all(name not in schema.names for schema in schemas)]
    key_types = {name: _choose_type(current.schema.field(name), first_batch.field(name)) for name in spec.key}
    types = {
        name: _choose_type(current.schema.field(name), first_batch.field(name))
        for name in current.schema.names
        if not spec.is_protected_column(name) and _is_comparable(name, first_batch.schema, schemas)
    }
    aliases = [f"c{index}" for index in range(len(types))]
    schema = pa.schema({"rank": pa.int64()} | dict.fromkeys(["key", "source_key", *aliases], pa.string()))

    def convert_batch(batch: pa.Table, rank: int, is_target: bool) -> pa.Table:
        batch = batch.filter(~compute_empty_row_mask(batch))
        keys = join_keys([_convert_cells(batch[name], key_types[name], True) for name in spec.key])
        source_keys = join_keys([format_cells(batch[name]) for name in spec.key])
        cells = [_convert_cells(batch[name], data_type, is_target) for name, data_type in types.items()]
        return pa.table([pa.repeat(rank, len(batch)), keys, source_keys, *cells], schema=schema)

    differences = [
        f"(t.{alias} IS DISTINCT FROM p.{alias} AND p.{alias} IS DISTINCT FROM chr(0)"
        + (f" AND t.{alias} IS DISTINCT FROM c.{alias})" if is_cleaned else ")")
        for alias in aliases
    ]
    with connect_duckdb() as connection:
        inputs: dict[str, Sequence[Iterable[pa.Table]]] = {"published": published, "current": [current]}
        for name, tables in (inputs | {"target": [chain([first_batch], batches)]}).items():
            connection.from_arrow(schema.empty_table()).create(f"{name}_rows")
            for rank, table in enumerate(tables):
                for batch in filter(len, table):
                    connection.from_arrow(convert_batch(batch, rank, name == "target")).insert_into(f"{name}_rows")
        if len(published) > 1:
            connection.execute(
                "DELETE FROM published_rows p WHERE rank > (SELECT min(rank) FROM published_rows WHERE key = p.key)"
            )
        ((added_row_count,),) = connection.execute(
            "SELECT count(*) FROM target_rows ANTI JOIN published_rows USING (key) ANTI JOIN current_rows USING (key)"
        ).fetchall()
        outputs = ["c.source_key", *(f"t.{alias}" for alias in aliases), *differences]
        edited = connection.sql(
            f"SELECT {', '.join(outputs)} FROM target_rows t JOIN published_rows p USING (key) "
            f"JOIN current_rows c USING (key) WHERE {' OR '.join(['false', *differences])} ORDER BY c.source_key"
        ).to_arrow_table()
    parts = [pa.schema(dict.fromkeys(["key", "column", "value"], pa.string())).empty_table()]
    for index, name in enumerate(types, 1):
        cells = pa.table({"key": edited[0], "column": pa.repeat(name, len(edited)), "value": edited[index]})
        parts.append(cells.filter(edited[index + len(types)]))
    return HandEdits(pa.concat_tables(parts), added_row_count, added_names)


def _choose_type(field: pa.Field, target_field: pa.Field) -> pa.DataType:
    """Return the type in which cells are compared. Text may have been published to a column of numbers."""
    return target_field.type if is_text_type(field.type) or pa.types.is_null(field.type) else field.type


def _is_comparable(name: str, target_schema: pa.Schema, schemas: Sequence[pa.Schema]) -> bool:
    """A database may reformat an opaque value, such as JSON, unless it was read from a column of that kind too."""
    if not all(
        name in other.names and is_supported_type(other.field(name).type) for other in (target_schema, *schemas)
    ):
        return False
    is_opaque = [get_field_kind(other.field(name)) is Kind.IGNORE for other in (target_schema, schemas[0])]
    return is_opaque[1] or not is_opaque[0]


def _convert_cells(array: pa.ChunkedArray, data_type: pa.DataType, keeps_invalid_text: bool) -> pa.Array:
    """Return canonical text. An empty text is a null, because some formats cannot tell them apart."""
    texts = format_cells(array)
    cells = pc.coalesce(normalize_cells(array, data_type), texts if keeps_invalid_text else _UNKNOWN_TEXT)
    return pc.if_else(pc.not_equal(texts, ""), cells, None)
