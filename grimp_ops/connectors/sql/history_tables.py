"""The two append-only tables of a target: one row for each run, and one for each changed cell."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import get_args

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.connectors.history import HistoryEntry
from grimp_ops.connectors.sql.adapter import PARAMETER, Selection, SqlAdapter, TableName
from grimp_ops.connectors.sql.target import TableLayout, rename_source_types
from grimp_ops.connectors.sql.types import INSTANT, SourceTypes
from grimp_ops.data.schemas import CHANGING_ACTIONS

_ARROW_TYPE_BY_ANNOTATION: dict[object, pa.DataType] = {bool: pa.bool_(), int: pa.int64(), datetime: INSTANT}
_RUN_SCHEMA = pa.schema(
    (name, _ARROW_TYPE_BY_ANNOTATION.get((*get_args(field.annotation), field.annotation)[0], pa.string()))
    for name, field in HistoryEntry.model_fields.items()
)
_CHANGE_FIELDS = pa.schema({"run_id": pa.string(), "changed_at": INSTANT})  # before the ledger's fields


class RunLog:
    def __init__(self, adapter: SqlAdapter, table: TableName) -> None:
        self._adapter = adapter
        self.layout = TableLayout(adapter, table, _RUN_SCHEMA, indexes=[["entry_id"]])

    def append_entries(self, entries: Sequence[HistoryEntry]) -> None:
        """Insert the `entries` that the table lacks. The caller holds the target's lock."""
        adapter, layout = self._adapter, self.layout
        condition = f"{adapter.quote_name(layout.get_column('entry_id').name)} = {PARAMETER}"
        rows = [
            e.model_dump()
            for e in entries
            if not adapter.has_rows(Selection(layout.relation, condition, (e.entry_id,)))
        ]
        if rows:
            layout.load_batches(layout.relation, [pa.Table.from_pylist(rows, _RUN_SCHEMA)])

    def read_entries(self) -> list[HistoryEntry]:
        layout = self.layout
        if layout.is_new:
            return []
        with closing(self._adapter.read_batches(Selection(layout.relation), layout.list_columns(), "")) as batches:
            rows = pa.concat_tables(batches).rename_columns(_RUN_SCHEMA.names).to_pylist()
        return [HistoryEntry.model_validate({name: _assume_utc(value) for name, value in row.items()}) for row in rows]


class ChangeLog:
    def __init__(
        self, adapter: SqlAdapter, table: TableName, ledger_schema: pa.Schema, source_types: SourceTypes | None
    ) -> None:
        names = {
            name: f"key_{name}" if name.casefold() in _CHANGE_FIELDS.names else name for name in ledger_schema.names
        }
        schema = pa.schema([*_CHANGE_FIELDS, *(field.with_name(names[field.name]) for field in ledger_schema)])
        self.layout = TableLayout(adapter, table, schema, rename_source_types(source_types, names), [["changed_at"]])

    def append_changes(self, ledger_batches: Iterable[pa.Table], run_id: str, changed_at: datetime) -> None:
        """Insert the ledger rows that changed a cell."""

        def build_batch(ledger: pa.Table) -> pa.Table:
            changes = ledger.filter(pc.is_in(ledger["action"], pa.array(CHANGING_ACTIONS)))
            values = map(pa.scalar, (run_id, changed_at), _CHANGE_FIELDS.types, strict=True)
            return pa.table(
                [*(pa.repeat(v, len(changes)) for v in values), *changes.columns], schema=self.layout.schema
            )

        self.layout.load_batches(self.layout.relation, map(build_batch, ledger_batches))


def _assume_utc(value: object) -> object:
    """MySQL stores an instant as UTC without a time zone."""
    return value.replace(tzinfo=value.tzinfo or UTC) if isinstance(value, datetime) else value
