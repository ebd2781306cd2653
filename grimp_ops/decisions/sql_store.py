"""Decisions in a database table, which people may edit with SQL at the same time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from grimp_ops.connectors.sql.adapter import PARAMETER, Selection, SqlAdapter, TableName
from grimp_ops.connectors.sql.connection import open_adapter
from grimp_ops.connectors.sql.target import TableLayout
from grimp_ops.data.arrays import BoolArray
from grimp_ops.decisions.base import REQUIRED_NAMES, DecisionEditor
from grimp_ops.errors import InputError
from grimp_ops.spec import Database

_TABLE_SUFFIX = "_decisions"


@dataclass(frozen=True)
class SqlStore:
    database: Database
    is_beside: bool  # `database` is the target, and the store's name is derived from it

    @property
    def label(self) -> str:
        return (
            f"{self.database.table}{_TABLE_SUFFIX} in {self.database.address}"
            if self.is_beside
            else self.database.label
        )

    def read_rows(self) -> pa.Table | None:
        with open_adapter(self.database) as adapter:
            rows = _read_table(adapter, self._resolve_table(adapter))
        # The derived name may belong to an unrelated table, such as `loan_decisions` beside `loan`.
        is_unrelated = rows is not None and not set(REQUIRED_NAMES) & set(map(str.casefold, rows.column_names))
        return None if self.is_beside and is_unrelated else rows

    @contextmanager
    def open_editor(self) -> Iterator[DecisionEditor]:
        with open_adapter(self.database, is_writable=True, operation="write") as adapter:
            adapter.acquire_lock(str(self._resolve_table(adapter)).casefold())
            table = self._resolve_table(adapter)  # the previous holder of the lock may have created it
            yield _SqlEditor(adapter, table, _read_table(adapter, table))
            adapter.commit_transaction()

    def _resolve_table(self, adapter: SqlAdapter) -> TableName:
        if self.database.table is None:
            raise InputError("A target and 'decisions' need a 'table'. Only a source can be a 'query'.")
        table = adapter.resolve_table(self.database.table)
        if not self.is_beside:
            return table
        name = table.name + adapter.fold_name(_TABLE_SUFFIX)
        return TableName(table.schema, adapter.match_name(name, adapter.list_tables(table.schema)))


@dataclass
class _SqlEditor:
    adapter: SqlAdapter
    table: TableName
    rows: pa.Table | None

    def append_rows(self, rows: pa.Table) -> None:
        if self.table.schema not in self.adapter.list_schemas():
            self.adapter.create_schema(self.table.schema)
        layout = TableLayout(self.adapter, self.table, rows.schema)
        layout.check_structure(["INSERT"])
        layout.apply_ddl()
        layout.load_batches(layout.relation, [rows])

    def delete_rows(self, mask: BoolArray) -> None:
        """Delete by content. All rows with one `decided_at`, as a group on the review page has, take one statement."""
        if self.rows is None:
            return
        name = self.adapter.match_name("decided_at", self.rows.column_names)
        kept_times = Counter(self.rows[name].filter(~mask).to_pylist() if name in self.rows.column_names else ())
        conditions = {}
        for row in self.rows.filter(mask).to_pylist():
            is_whole_batch = row.get(name) is not None and not kept_times[row[name]]
            values = {name: row[name]} if is_whole_batch else row
            conditions[repr(values)] = values
        for values in conditions.values():
            selection = self._select_equal_rows(values)
            self.adapter.execute_sql(f"DELETE {selection.sql}", selection.parameters)

    def _select_equal_rows(self, values: Mapping[str, Any]) -> Selection:
        adapter, conditions = self.adapter, []
        columns = {column.name: column for column in adapter.list_table_columns(self.table)}
        for name, value in values.items():
            operand = adapter.quote_name(name)
            operand = adapter.build_exact_text(operand) if adapter.has_collation(columns[name]) else operand
            conditions.append(f"{operand} IS NULL" if value is None else f"{operand} = {PARAMETER}")
        parameters = tuple(value for value in values.values() if value is not None)
        return Selection(adapter.quote_table(self.table), " AND ".join(conditions), parameters)


def _read_table(adapter: SqlAdapter, table: TableName) -> pa.Table | None:
    if not adapter.has_table(table):
        return None
    selection = Selection(adapter.quote_table(table))
    with closing(adapter.read_batches(selection, adapter.list_table_columns(table), "")) as batches:
        return pa.concat_tables(batches)
