"""Replacing or merging the rows of a target, with its ledger and its receipt, in the caller's transaction."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.connectors.base import Publication, PublishRequest, SourceMetadata
from grimp_ops.connectors.sql.adapter import PARAMETER, Batches, ColumnPairs, Selection, SqlAdapter, TableName
from grimp_ops.connectors.sql.history_tables import ChangeLog, RunLog
from grimp_ops.connectors.sql.key_lookup import find_stored_keys
from grimp_ops.connectors.sql.target import WHOLE_TABLE_PERIOD, Receipt, TableLayout, TargetTables, rename_source_types
from grimp_ops.connectors.sql.types import TEMPORAL_FAMILIES, SourceTypes, get_type_family
from grimp_ops.data.schemas import LEDGER_SCHEMA, get_ledger_key_name
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError
from grimp_ops.profile.partition_bounds import compute_sql_bounds, parse_partition_dates
from grimp_ops.spec import Database, Spec, Window

SOURCE_TYPES_KEY = "sql_types"  # in the source's metadata

_SAMPLE_ROW_COUNT = 1000  # in which to look for a value that shows the partition column's format


class TableWriter:
    """Writes one target. It commits nothing, so several writers can share a transaction.

    The phases are `check_structure`, `apply_ddl`, `write_rows`, the caller's commit, and `finish_new_table`. All DDL
    precedes the first row change, because some databases commit at each DDL statement.
    """

    def __init__(
        self,
        adapter: SqlAdapter,
        database: Database,
        spec: Spec,
        window: Window | None,
        rows: Shards,
        source_metadata: SourceMetadata,
    ) -> None:
        self._adapter, self._spec, self._window = adapter, spec, window
        self.tables = TargetTables(adapter, database, spec)
        self.period = window.label if window else WHOLE_TABLE_PERIOD
        stored_types = source_metadata.get(SOURCE_TYPES_KEY)
        self._source_types = SourceTypes.model_validate(stored_types) if stored_types else None
        # A database cannot find a partition among a file's dates such as 31.01.2027.
        self._rows = parse_partition_dates(rows, spec) if spec.partition and not stored_types else rows
        self._partition_name = spec.partition.column if spec.partition else None
        self._is_merge = spec.publish.strategy == "merge"
        self._indexes = [[self._partition_name]] if self._partition_name else []
        if spec.key and (self._is_merge or self._partition_name):  # for a merge, and to find rows that have moved
            self._indexes.insert(0, list(spec.key))

    @cached_property
    def target_layout(self) -> TableLayout:
        return TableLayout(self._adapter, self.tables.target, self._rows.schema, self._source_types, self._indexes)

    def _plan_ledger_tables(self, ledger_schema: pa.Schema) -> None:
        """The ledger gets the key and the partition column, so that its rows are replaced with the target's."""
        ledger_names = {
            name: get_ledger_key_name(name) for name in (*self._spec.key, self._partition_name) if name is not None
        }
        for name, ledger_name in ledger_names.items():
            if ledger_name not in ledger_schema.names:
                ledger_schema = ledger_schema.append(self._rows.schema.field(name).with_name(ledger_name))
        source_types = rename_source_types(self._source_types, ledger_names)
        indexes = [list(map(get_ledger_key_name, names)) for names in self._indexes]
        self._ledger_layout = TableLayout(self._adapter, self.tables.ledger, ledger_schema, source_types, indexes)
        self._change_log = ChangeLog(self._adapter, self.tables.change_log, ledger_schema, source_types)
        self._run_log = RunLog(self._adapter, self.tables.run_log)

    def check_structure(self, ledger_schema: pa.Schema = LEDGER_SCHEMA) -> None:
        """Raise InputError if the names, columns, foreign keys or privileges do not allow publishing."""
        target, statements = self.target_layout, ["INSERT", "DELETE"]
        needs_staging = ["TEMPORARY"] * (not target.is_new and (self._is_merge or not self._supports_direct_load()))
        target.check_structure((["INSERT", "UPDATE"] if self._is_merge else statements) + needs_staging)
        self._plan_ledger_tables(ledger_schema)
        self._ledger_layout.check_structure(statements)
        self.tables.receipt_layout.check_structure(statements)
        for log in (self._run_log, self._change_log):
            log.layout.check_structure(["INSERT"])
        self._check_cascades()
        for name in target.schema.names:
            if self._is_merge and name not in self._spec.key and not target.get_column(name).is_updatable:
                raise InputError(
                    f"A merge cannot update the identity column {name!r} of {target.table}. Declare it GENERATED BY "
                    "DEFAULT, or use it as 'key'."
                )

    def check_rows(self, is_cleaned: bool) -> None:
        """Raise InputError if the target would reject a value. Unless `is_cleaned`, nulls may still be filled."""
        target = self.target_layout
        for batch in self._rows:
            for name, values in zip(batch.column_names, batch.columns, strict=True):
                column = target.get_column(name)
                is_final = is_cleaned or name in (*self._spec.key, self._partition_name)
                if is_final and values.null_count and not (column.is_nullable or column.is_generated):
                    raise InputError(f"The column {name!r} holds nulls, and it is NOT NULL in {target.table}.")
            target.convert_batch(batch if is_cleaned else _replace_nan_with_null(batch))

    def has_replaced_rows(self) -> bool:
        target = self.tables.target
        if self._is_merge or not self._adapter.has_table(target):
            return False
        return self._adapter.has_rows(self._select_partition(self._adapter.quote_table(target), target))

    def find_keys_outside(self, keys: pa.Table) -> pa.Table:
        target = self.target_layout
        if target.is_new or {*self._spec.key, self._partition_name} & set(target.added_names):
            return keys.slice(0, 0)
        inside = self._select_partition(target.relation, target.table)
        # A row without a date is outside every partition.
        outside = Selection(inside.relation, f"CASE WHEN {inside.condition} THEN 0 ELSE 1 END = 1", inside.parameters)
        return find_stored_keys(self._adapter, outside, list(map(target.get_column, self._spec.key)), keys)

    def is_published(self, fingerprint: str) -> bool:
        tables, receipt = self.tables, self.tables.read_receipt(self.period)
        if not receipt or receipt.fingerprint != fingerprint:
            return False
        has_tables = all(map(self._adapter.has_table, (tables.target, tables.ledger)))
        return has_tables and receipt.checksum == self._compute_checksum(tables.target)

    def list_publications(self) -> list[Publication]:
        adapter, target = self._adapter, self.tables.target
        if not adapter.has_table(target):
            return []
        publications = []
        for period, fingerprint, checksum in self.tables.list_receipts():
            is_modified = period == self.period and not checksum.startswith(
                adapter.compute_checksum(self._select_partition(adapter.quote_table(target), target)) + " "
            )
            publications.append(Publication(fingerprint, period == self.period, is_modified))
        return publications

    def read_target_rows(self) -> Batches:
        """Yield the partition's rows, in the stored columns that publishing writes."""
        layout = self.target_layout
        names = [name for name in layout.schema.names if name not in layout.added_names]
        names = [name for name in names if name in self._spec.key or not layout.get_column(name).is_generated]
        selection = self._select_partition(layout.relation, layout.table)
        for batch in self._adapter.read_batches(selection, list(map(layout.get_column, names)), ""):
            yield batch.rename_columns(names)

    def apply_ddl(self) -> None:
        adapter, target = self._adapter, self.target_layout
        self.tables.create_schemas()
        if target.is_new and not adapter.has_transactional_ddl:  # readers must not see it before it has its rows
            target.table = self.tables.get_suffixed_table_name("_grimp_new")
            adapter.execute_sql(f"DROP TABLE IF EXISTS {target.relation}")
        logs = self._run_log.layout, self._change_log.layout
        for layout in (target, self._ledger_layout, self.tables.receipt_layout, *logs):
            layout.apply_ddl()

    def write_rows(self, request: PublishRequest) -> None:
        target, ledger = self.target_layout, self._ledger_layout
        if target.is_new:
            self._load_rows(target.relation)
            self._delete_rows(Selection(ledger.relation))  # they describe rows of a dropped target
        else:
            self._backfill_ledger_partition()
            self._change_rows(request)
        ledger.load_batches(ledger.relation, self._read_ledger_batches(request.ledger))
        if entry := request.history_entry:
            self._change_log.append_changes(self._read_ledger_batches(request.ledger), entry.run_id, entry.finished_at)
            self._run_log.append_entries([entry])
        receipt = Receipt(
            period=self.period,
            fingerprint=request.fingerprint,
            checksum=self._compute_checksum(target.table),
            run_id=request.run_id,
            birthmark=self._adapter.get_table_signature(target.table),
            ledger=str(ledger.table),
            published_at=datetime.now(UTC).isoformat(timespec="microseconds"),
        )
        self.tables.write_receipt(receipt, replaces_all=target.is_new or not (self._window or self._is_merge))

    def try_writing_rows(self, request: PublishRequest) -> None:
        """Change the existing target as `write_rows` does, for a caller that rolls back."""
        self._plan_ledger_tables(request.ledger.schema)
        layouts = [layout for layout in (self.target_layout, self._ledger_layout) if not layout.is_new]
        if self._adapter.has_transactional_ddl:
            for layout in layouts:
                layout.apply_ddl()
        elif any(layout.added_names for layout in layouts):  # adding a column would commit
            return
        self._change_rows(request)
        self._adapter.check_deferred_constraints()

    def finish_new_table(self) -> None:
        """After the commit, give a new table its final name, if `apply_ddl` created it under a temporary one."""
        adapter, target = self._adapter, self.target_layout
        if target.table != self.tables.target:
            adapter.execute_sql(f"ALTER TABLE {target.relation} RENAME TO {adapter.quote_table(self.tables.target)}")
            adapter.commit_transaction()

    def _check_cascades(self) -> None:
        """Raise InputError if a foreign key could carry our DELETE to rows that publishing does not replace."""
        for layout in (self.target_layout, self._ledger_layout):
            affected = set() if layout.is_new else self._adapter.list_cascading_tables(layout.table)
            if not self._window:  # a reference to the table itself only reaches rows that are deleted anyway
                affected.discard(layout.table)
            is_target = layout is self.target_layout
            if affected and (self.has_replaced_rows() or not is_target):
                advice = "Use 'publish: {strategy: merge}'." if is_target else "Drop that foreign key."
                raise InputError(
                    f"Replacing rows of {layout.table} could delete or change other rows of {min(affected)}, through "
                    f"a foreign key with ON DELETE. {advice}"
                )

    def _supports_direct_load(self) -> bool:
        has_generated = any(column.is_generated for column in self.target_layout.list_columns())
        return not has_generated and self._adapter.supports_direct_load(self.target_layout.table)

    def _change_rows(self, request: PublishRequest) -> None:
        if request.deleted_keys is not None:
            self._delete_keys(request.deleted_keys)
        if self._is_merge:
            self._merge_rows(request)
        else:
            self._replace_rows()

    def _delete_ledger_keys(self, staging: str) -> None:
        if not (ledger := self._ledger_layout).is_new:
            self._adapter.delete_matching_rows(ledger.relation, staging, self._pair_ledger_columns(self._spec.key))

    def _replace_rows(self) -> None:
        target = self.target_layout
        staging = None if self._supports_direct_load() else self._stage_rows()
        self._delete_rows(self._select_partition(target.relation, target.table))
        if not self._ledger_layout.is_new:
            self._delete_rows(self._select_partition(self._ledger_layout.relation, target.table, is_ledger=True))
        if staging:
            self._insert_staged_rows(staging)
        else:
            self._load_rows(target.relation)

    def _delete_keys(self, keys: pa.Table) -> None:
        adapter, target = self._adapter, self.target_layout
        if affected := adapter.list_cascading_tables(target.table):
            raise InputError(
                f"Deleting rows of {target.table} could delete or change rows of {min(affected)}, through a foreign "
                "key with ON DELETE. Drop that foreign key first."
            )
        columns = list(map(target.get_column, self._spec.key))
        names = [column.name for column in columns]
        staging = adapter.create_staging_table(f"grimp_keys_{uuid4().hex[:12]}", target.table, names)
        adapter.load_batches(staging, iter([target.convert_batch(keys)]), names)
        adapter.delete_matching_rows(target.relation, staging, [(column, column) for column in columns])
        self._delete_ledger_keys(staging)

    def _merge_rows(self, request: PublishRequest) -> None:
        adapter, target, staging = self._adapter, self.target_layout, self._stage_rows()
        key = [(column, column) for column in map(target.get_column, self._spec.key)]
        if assignments := [(c, c) for c in target.list_columns() if (c, c) not in key and not c.is_generated]:
            adapter.update_matching_rows(target.relation, staging, key, assignments)
        matching_rows = f"SELECT 1 FROM {target.relation} AS t WHERE {adapter.build_join_condition(key)}"
        new_rows = Selection(f"{staging} AS s", f"NOT EXISTS ({matching_rows})")
        with closing(adapter.read_batches(new_rows, [column for column, _ in key], "")) as batches:
            request.record_inserted_keys(batch.rename_columns(list(self._spec.key)) for batch in batches)
        self._insert_staged_rows(staging, f"WHERE NOT EXISTS ({matching_rows})")
        self._delete_ledger_keys(staging)

    def _stage_rows(self) -> str:
        target = self.target_layout
        names = [column.name for column in target.list_columns()]
        staging = self._adapter.create_staging_table(f"grimp_staging_{uuid4().hex[:12]}", target.table, names)
        self._load_rows(staging)
        return staging

    def _insert_staged_rows(self, staging: str, where_clause: str = "") -> None:
        adapter, target = self._adapter, self.target_layout
        names = adapter.quote_names([column.name for column in target.list_columns() if not column.is_generated])
        query = f"SELECT {names} FROM {staging} AS s {where_clause}"
        adapter.execute_sql(f"INSERT INTO {target.relation} ({names}) {adapter.insert_option} {query}")

    def _load_rows(self, relation: str) -> None:
        """Load the rows into `relation`, and check that they are in the partition, or each rerun would repeat them."""
        self.target_layout.load_batches(relation, self._rows)
        if self._window:
            selection = self._select_partition(relation, self.target_layout.table, sample_relation=relation)
            ((row_count,),) = self._adapter.execute_sql(f"SELECT count(*) {selection.sql}", selection.parameters)
            if row_count != self._rows.num_rows:
                raise InputError(
                    f"The target would not find every row in the partition {self._window} by its column "
                    f"{self._partition_name!r}. Give that column the type that it has in the source."
                )

    def _delete_rows(self, selection: Selection) -> None:
        self._adapter.execute_sql(f"DELETE {selection.sql}", selection.parameters)

    def _backfill_ledger_partition(self) -> None:
        """Fill the partition column of a ledger that was written before the spec had a partition."""
        ledger, key, name = self._ledger_layout, self._spec.key, self._partition_name
        if key and name and get_ledger_key_name(name) in ledger.added_names and not ledger.is_new:
            pairs = self._pair_ledger_columns(key), self._pair_ledger_columns([name])
            self._adapter.update_matching_rows(ledger.relation, self.target_layout.relation, *pairs)

    def _pair_ledger_columns(self, names: Sequence[str]) -> ColumnPairs:
        return [
            (self._ledger_layout.get_column(get_ledger_key_name(n)), self.target_layout.get_column(n)) for n in names
        ]

    def _select_partition(
        self, relation: str, target: TableName, is_ledger: bool = False, sample_relation: str | None = None
    ) -> Selection:
        """Return the rows of `relation` in the window, with bounds that suit the partition column of `target`."""
        adapter, partition = self._adapter, self._spec.partition
        if not (self._window and partition):
            return Selection(relation)
        type_by_name = {column.name: column.arrow_type for column in adapter.list_table_columns(target)}
        name = adapter.match_name(partition.column, list(type_by_name))
        column_type = self._rows.schema.field(partition.column).type
        if get_type_family(column_type) not in TEMPORAL_FAMILIES:
            column_type = type_by_name.get(name, column_type)
        sample_relation = sample_relation or adapter.quote_table(target)
        bounds = compute_sql_bounds(
            partition, self._window, column_type, lambda: read_sample_value(adapter, sample_relation, name)
        )
        return select_range(adapter, relation, get_ledger_key_name(partition.column) if is_ledger else name, bounds)

    def _compute_checksum(self, target: TableName) -> str:
        target_rows = self._select_partition(self._adapter.quote_table(target), target)
        ledger_rows = self._select_partition(self._adapter.quote_table(self.tables.ledger), target, is_ledger=True)
        return " ".join(map(self._adapter.compute_checksum, (target_rows, ledger_rows)))

    def _read_ledger_batches(self, ledger: Shards) -> Iterator[pa.Table]:
        schema = self._ledger_layout.schema
        for index, changes in enumerate(ledger):
            if self._partition_name and changes.num_columns < len(schema):
                row_indexes = changes["row"].to_numpy() - self._rows.row_offsets[index]
                partition_values = self._rows.read_shard(index, [self._partition_name])[0].take(row_indexes)
                changes = changes.append_column(schema.field(-1), partition_values)
            yield changes


def select_range(adapter: SqlAdapter, relation: str, column_name: str, bounds: tuple[Any, Any]) -> Selection:
    name = adapter.quote_name(column_name)
    return Selection(relation, f"{name} >= {PARAMETER} AND {name} < {PARAMETER}", bounds)


def read_sample_value(adapter: SqlAdapter, relation: str, column_name: str) -> Any:
    """Return a value of the column. Prefer one that starts with a year, because dirty text may hold anything."""
    name = adapter.quote_name(column_name)
    rows = adapter.execute_sql(f"SELECT {name} FROM {relation} WHERE {name} IS NOT NULL LIMIT {_SAMPLE_ROW_COUNT}")
    return next((value for (value,) in rows if str(value)[:4].isdigit()), rows[0][0] if rows else None)


def _replace_nan_with_null(batch: pa.Table) -> pa.Table:
    """NaN is a missing value, which may still be filled."""
    arrays = [pc.if_else(pc.is_nan(c), None, c) if pa.types.is_floating(c.type) else c for c in batch.columns]
    return pa.Table.from_arrays(arrays, schema=batch.schema)
