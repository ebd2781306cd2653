"""A SQL table or query as a `Source`, and a SQL table as a `Destination`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from sqlglot import TokenType
from upath import UPath

from grimp_ops.connectors.base import (
    DatasetId,
    Publication,
    PublishReceipt,
    PublishRequest,
    SourceMetadata,
    SourceSnapshot,
    identify_changed_paths,
    identify_path,
)
from grimp_ops.connectors.history import HistoryEntry
from grimp_ops.connectors.sql.adapter import Selection, SqlAdapter, TableName
from grimp_ops.connectors.sql.connection import get_database_path, open_adapter
from grimp_ops.connectors.sql.history_tables import RunLog
from grimp_ops.connectors.sql.query_analysis import list_outer_clauses
from grimp_ops.connectors.sql.selections import read_sample_value, restrict_to_values, select_range
from grimp_ops.connectors.sql.target import TargetTables
from grimp_ops.connectors.sql.types import SourceTypes
from grimp_ops.connectors.sql.writer import SOURCE_TYPES_KEY, TableWriter
from grimp_ops.data.schemas import check_column_names
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError, suggest_name
from grimp_ops.profile.partition_bounds import compute_sql_bounds
from grimp_ops.spec import Database, Spec, Window


@dataclass(frozen=True)
class SqlSource:
    database: Database
    spec: Spec

    @property
    def identity(self) -> list[str | None]:
        return [self.database.address, self.database.table, self.database.query]

    @property
    def _query(self) -> str:
        return str(self.database.query).rstrip("; \t\r\n")

    def list_datasets(self) -> set[DatasetId]:
        with self._open_source() as (adapter, table):
            datasets = adapter.list_table_datasets(table) if table else adapter.list_referenced_datasets(self._query)
        path = get_database_path(self.database)
        return datasets | ({identify_path(UPath(path))} if path else set())

    @contextmanager
    def open_snapshot(self, window: Window | None) -> Iterator[SourceSnapshot]:
        """Stream the rows in the query's own order, or else in the key's order, or else in storage order."""
        spec = self.spec
        with self._open_source() as (adapter, table):
            relation = adapter.quote_table(table) if table else adapter.build_subquery(self._query)
            columns = adapter.list_table_columns(table) if table else adapter.list_query_columns(relation)
            check_column_names([column.name for column in columns], " with AS")
            spec.check_protected_columns([column.name for column in columns])
            selection = Selection(relation)
            if window and spec.partition:
                name = spec.partition.column
                column_type = next(column.arrow_type for column in columns if column.name == name)
                bounds = compute_sql_bounds(
                    spec.partition, window, column_type, lambda: read_sample_value(adapter, relation, name)
                )
                selection = select_range(adapter, relation, name, bounds)
            is_ordered = not table and TokenType.ORDER_BY in list_outer_clauses(self._query, adapter.dialect)
            key = ", ".join(f"{relation if table else 'source'}.{adapter.quote_name(name)}" for name in spec.key)
            order_clause = f"ORDER BY {key}" if key and not is_ordered else ""
            source_types = SourceTypes(
                dialect=adapter.dialect,
                by_column={c.name: c.sql_type for c in columns if c.sql_type is not None},
                declaration_by_column={
                    c.name: c.declaration for c in columns if c.declaration not in (None, c.sql_type)
                },
            )
            with closing(adapter.read_batches(selection, columns, order_clause)) as batches:
                yield SourceSnapshot(batches, {SOURCE_TYPES_KEY: source_types.model_dump()})

    @contextmanager
    def open_key_rows(self, keys: pa.Table) -> Iterator[SourceSnapshot]:
        assert self.spec.partition
        with self._open_source() as (adapter, table):
            relation = adapter.quote_table(table) if table else adapter.build_subquery(self._query)
            columns = adapter.list_table_columns(table) if table else adapter.list_query_columns(relation)
            columns = [column for column in columns if self.spec.is_protected_column(column.name)]
            first_column = next(column for column in columns if column.name == keys.column_names[0])
            selection = restrict_to_values(adapter, Selection(relation), first_column, keys[0])
            with closing(adapter.read_batches(selection, columns, "")) as batches:
                yield SourceSnapshot(batches, {})

    @contextmanager
    def _open_source(self) -> Iterator[tuple[SqlAdapter, TableName | None]]:
        """Yield the adapter, and the table unless the source is a query."""
        database, path = self.database, get_database_path(self.database)
        if path and not path.is_file():
            raise InputError(f"The database file {path} does not exist.")
        with open_adapter(database) as adapter:
            table = adapter.resolve_table(database.table) if database.table else None
            if table and not adapter.has_table(table):
                hint = suggest_name(table.name, adapter.list_tables(table.schema))
                raise InputError(f"There is no table {table} in {database.address} that this user can see.{hint}")
            yield adapter, table


@dataclass(frozen=True)
class SqlDestination:
    database: Database
    spec: Spec
    window: Window | None

    @property
    def label(self) -> str:
        return self.database.label

    def list_datasets(self) -> dict[DatasetId, str]:
        description_by_dataset: dict[DatasetId, str] = {}
        with open_adapter(self.database) as adapter:
            for table in filter(adapter.has_table, TargetTables(adapter, self.database, self.spec).list_tables()):
                description_by_dataset |= dict.fromkeys(adapter.list_table_datasets(table), f"The table {table}")
        if path := get_database_path(self.database):
            changed_paths = identify_changed_paths(UPath(path))
            if isinstance(self.spec.source, Database):  # which may be another table in the same file
                changed_paths.discard(identify_path(UPath(path)))
            description_by_dataset |= dict.fromkeys(changed_paths, f"The database file {path}")
        return description_by_dataset

    def check_target(self) -> None:
        if self.spec.publish.strategy == "merge" and not self.spec.key:
            raise InputError("'publish: {strategy: merge}' needs a 'key'.")
        if path := get_database_path(self.database):
            existing_path = next(other for other in (path, *path.parents) if other.exists())
            if existing_path.is_dir() == (existing_path == path) or not os.access(existing_path, os.W_OK):
                raise InputError(f"The database file {path} cannot be written. Check {existing_path}.")
        with open_adapter(self.database, operation="write") as adapter:
            TargetTables(adapter, self.database, self.spec).check_tables()

    def check_table(self, table: Shards, source_metadata: SourceMetadata, is_cleaned: bool = False) -> None:
        with open_adapter(self.database, operation="write") as adapter:
            writer = self._create_writer(adapter, table, source_metadata)
            writer.check_structure()
            writer.check_rows(is_cleaned)

    def check_constraints(self, request: PublishRequest) -> None:
        check_in_transaction([(self, request)])

    def _has_constraints(self) -> bool:
        with open_adapter(self.database) as adapter:
            target = TargetTables(adapter, self.database, self.spec).target
            return adapter.has_table(target) and adapter.has_constraints(target)

    def has_replaced_rows(self, request: PublishRequest) -> bool:
        with open_adapter(self.database) as adapter:
            return self._create_writer(adapter, request.cleaned, request.source_metadata).has_replaced_rows()

    def find_keys_outside(self, keys: pa.Table, source_metadata: SourceMetadata) -> pa.Table:
        assert self.spec.partition
        rows = keys.slice(0, 0).append_column(self.spec.partition.column, pa.nulls(0))
        with open_adapter(self.database) as adapter:
            return self._create_writer(adapter, Shards([rows]), source_metadata).find_keys_outside(keys)

    def is_published(self, request: PublishRequest, receipt_fields: Mapping[str, str]) -> bool:
        """The receipt table decides, because it is written in the same transaction as the rows."""
        with open_adapter(self.database) as adapter:
            writer = self._create_writer(adapter, request.cleaned, request.source_metadata)
            return writer.is_published(request.fingerprint)

    def list_publications(self, table: Shards, source_metadata: SourceMetadata) -> list[Publication]:
        with open_adapter(self.database) as adapter:
            return self._create_writer(adapter, table, source_metadata).list_publications()

    @contextmanager
    def open_rows(self, table: Shards, source_metadata: SourceMetadata) -> Iterator[Iterator[pa.Table]]:
        with (
            open_adapter(self.database) as adapter,
            closing(self._create_writer(adapter, table, source_metadata).read_target_rows()) as batches,
        ):
            yield batches

    def publish_table(self, request: PublishRequest) -> PublishReceipt:
        return publish_in_transaction([(self, request)])[0]

    def append_history(self, entries: Sequence[HistoryEntry]) -> bool:
        if (path := get_database_path(self.database)) and not path.is_file():  # the path may be mistyped
            return False
        with self._open_locked_adapter() as adapter:
            tables = TargetTables(adapter, self.database, self.spec)
            if not adapter.has_table(tables.run_log):  # a target that was refused gets no tables
                tables.check_tables()
            _commit_history(adapter, tables, entries)
        return True

    def read_history(self) -> list[HistoryEntry]:
        with open_adapter(self.database) as adapter:
            return RunLog(adapter, TargetTables(adapter, self.database, self.spec).run_log).read_entries()

    @contextmanager
    def _open_locked_adapter(self, *others: SqlDestination) -> Iterator[SqlAdapter]:
        """Resolve the tables' names after this, since the previous holder of the lock may have created them."""
        with open_adapter(self.database, is_writable=True, operation="write") as adapter:
            targets = (TargetTables(adapter, other.database, other.spec).target for other in (self, *others))
            for name in sorted(str(target).casefold() for target in targets):  # one order prevents a deadlock
                adapter.acquire_lock(name)
            yield adapter

    def _create_writer(self, adapter: SqlAdapter, rows: Shards, source_metadata: SourceMetadata) -> TableWriter:
        return TableWriter(adapter, self.database, self.spec, self.window, rows, source_metadata)


def check_in_transaction(publications: Sequence[tuple[Any, PublishRequest]]) -> None:
    """Only the database can evaluate its constraints, so write the rows in a transaction that is rolled back."""
    if constrained := [
        (destination, request) for destination, request in publications if destination._has_constraints()
    ]:
        first, *others = (destination for destination, _ in constrained)
        with first._open_locked_adapter(*others) as adapter:
            for destination, request in constrained:
                destination._create_writer(adapter, request.cleaned, request.source_metadata).try_writing_rows(request)


def publish_in_transaction(publications: Sequence[tuple[Any, PublishRequest]]) -> list[PublishReceipt]:
    """Publish to several `SqlDestination`s of one database, in order. All DDL precedes the first row change."""
    first, *others = (destination for destination, _ in publications)
    writers, changed_writers = list[TableWriter](), list[TableWriter]()
    with first._open_locked_adapter(*others) as adapter:
        for destination, request in publications:
            writer = destination._create_writer(adapter, request.cleaned, request.source_metadata)
            writers.append(writer)
            writer.tables.check_tables()
            request.claim_target()
            if request.deleted_keys is not None or not writer.is_published(request.fingerprint):
                changed_writers.append(writer)
                writer.check_structure(request.ledger.schema)
                writer.apply_ddl()
            elif request.history_entry:
                writer.tables.create_schemas()
                RunLog(adapter, writer.tables.run_log).layout.apply_ddl()
        for writer, (_, request) in zip(writers, publications, strict=True):
            if writer in changed_writers:
                writer.write_rows(request)
            elif request.history_entry:
                RunLog(adapter, writer.tables.run_log).append_entries([request.history_entry])
        adapter.commit_transaction()
        for writer in changed_writers:
            writer.finish_new_table()
    receipts = []
    for writer, (_, request) in zip(writers, publications, strict=True):
        target, notes = writer.tables.target, [f"{writer.tables.target} already holds these rows."]
        if writer in changed_writers:
            added_names = [] if writer.target_layout.is_new else writer.target_layout.added_names
            notes = [f"The column {name!r} was added to {target}." for name in added_names]
        receipts.append(PublishReceipt({"period": writer.period, "fingerprint": request.fingerprint}, notes))
    return receipts


def _commit_history(adapter: SqlAdapter, tables: TargetTables, entries: Sequence[HistoryEntry]) -> None:
    log = RunLog(adapter, tables.run_log)
    tables.create_schemas()
    log.layout.apply_ddl()
    log.append_entries(entries)
    adapter.commit_transaction()
