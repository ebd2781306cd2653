"""The tables of a target: their names, columns and receipts, and the preconditions for writing to them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import cached_property
from uuid import uuid4

import pyarrow as pa

from grimp_ops.connectors.sql.adapter import PARAMETER, Selection, SqlAdapter, TableName
from grimp_ops.connectors.sql.types import SourceTypes, SqlColumn, convert_values
from grimp_ops.data.schemas import get_field_kind
from grimp_ops.errors import GrimpError, InputError
from grimp_ops.spec import Database, Kind, Spec
from grimp_ops.spec.endpoints import LEDGER_SUFFIX

# These values, the fields of `Receipt` and the table suffixes are stored in users' databases: never change them.
WHOLE_TABLE_PERIOD = "all"
_RECEIPT_FORMAT_VERSION = "1"
RUN_LOG_SUFFIX = "_grimp_log"
CHANGE_LOG_SUFFIX = "_grimp_diff"


@dataclass(frozen=True)
class Receipt:
    """A row of the receipt table, one for each partition. All columns are text, which every dialect preserves."""

    period: str
    fingerprint: str  # of the published content
    checksum: str  # of the period's rows in the target and the ledger, computed by the adapter
    run_id: str
    birthmark: str  # see `SqlAdapter.get_table_signature`
    ledger: str
    published_at: str
    format_version: str = _RECEIPT_FORMAT_VERSION


_RECEIPT_SCHEMA = pa.schema([(field.name, pa.string()) for field in fields(Receipt)])


class TableLayout:
    """The mapping from the fields of `schema` to the columns of `table`, which may not exist yet.

    An existing table is only extended, never dropped, so its views, grants and indexes remain.
    """

    def __init__(
        self,
        adapter: SqlAdapter,
        table: TableName,
        schema: pa.Schema,
        source_types: SourceTypes | None = None,
        indexes: Sequence[Sequence[str]] = (),
    ) -> None:
        self.adapter, self.table, self.schema, self._indexes = adapter, table, schema, indexes
        is_same_dialect = source_types is not None and source_types.dialect == adapter.dialect
        self._source_type_by_name = source_types.by_column if source_types and is_same_dialect else {}
        self._declaration_by_name = source_types.declaration_by_column if source_types and is_same_dialect else {}
        self._check_names()
        self.is_new = not adapter.has_table(table)
        self._existing_columns = [] if self.is_new else adapter.list_table_columns(table)
        self._column_by_name = self._match_columns(self._existing_columns)
        self.added_names = [name for name in schema.names if name not in self._column_by_name]
        self._column_by_name |= {name: self._plan_column(name) for name in self.added_names}

    @property
    def relation(self) -> str:
        return self.adapter.quote_table(self.table)

    def get_column(self, name: str) -> SqlColumn:
        return self._column_by_name[name]

    def list_columns(self) -> list[SqlColumn]:
        return list(map(self.get_column, self.schema.names))

    def check_structure(self, statements: Sequence[str]) -> None:
        """Raise InputError unless the user can create or extend the table, and then run `statements` on it."""
        adapter, column_count = self.adapter, len(self._existing_columns) + len(self.added_names)
        if adapter.max_column_count and column_count > adapter.max_column_count:
            raise InputError(f"{self.table} needs {column_count:,} columns. The limit is {adapter.max_column_count:,}.")
        for column in self._existing_columns:
            is_optional = column.is_nullable or column.has_default or column.is_generated
            if not is_optional and column not in self._column_by_name.values():
                raise InputError(f"The column {column.name!r} of {self.table} is NOT NULL, and the source lacks it.")
        if privilege := adapter.find_missing_privilege(self.table, ["CREATE"] if self.is_new else statements):
            raise InputError(f"Cannot write {self.table}: permission denied, because the user lacks {privilege}.")
        if (
            self.added_names
            and not self.is_new
            and (privilege := adapter.find_missing_privilege(self.table, ["ALTER"]))
        ):
            raise InputError(
                f"Cannot add the column {self.added_names[0]!r} to {self.table}, because the user lacks {privilege}. "
                "Add it with ALTER TABLE."
            )

    def apply_ddl(self) -> None:
        """Create the table, or add the missing columns."""
        adapter = self.adapter
        declarations = {name: str(self.get_column(name).declaration) for name in self.added_names}
        if self.is_new:
            adapter.create_table(self.table, declarations)
            for names in self._indexes:
                adapter.create_index(self.table, f"grimp_{uuid4().hex[:12]}", names)
        else:
            for name, declaration in declarations.items():
                adapter.execute_sql(f"ALTER TABLE {self.relation} ADD COLUMN {adapter.quote_name(name)} {declaration}")
        adapter.enable_row_changes(self.table)
        if self.added_names:
            self._column_by_name = self._match_columns(adapter.list_table_columns(self.table))

    def load_batches(self, relation: str, batches: Iterable[pa.Table]) -> None:
        self.adapter.load_batches(relation, map(self.convert_batch, batches), [c.name for c in self.list_columns()])

    def convert_batch(self, batch: pa.Table) -> pa.Table:
        """Return `batch` in the types of the table's columns. Raise InputError for a value that would not be stored."""
        arrays = []
        for field, values in zip(batch.schema, batch.columns, strict=True):
            column = self.get_column(field.name)
            if pa.types.is_dictionary(values.type):
                values = values.cast(values.type.value_type)
            has_source_type = column.sql_type == self._source_type_by_name.get(field.name)
            if get_field_kind(field) is not Kind.IGNORE:
                values = convert_values(
                    values,
                    SqlColumn(column.name, column.sql_type, max_length=column.max_length)
                    if has_source_type
                    else column,
                )
            self.adapter.check_column_values(values, column)
            arrays.append(values)
        return pa.table(arrays, batch.column_names)

    def _check_names(self) -> None:
        for name in (*self.table, *self.schema.names):
            self.adapter.check_name(name)
        if not self.adapter.has_case_sensitive_columns:
            # These databases fold at least the ASCII letters.
            name_counts = Counter(name.encode().lower() for name in self.schema.names)
            if names := [name for name in self.schema.names if name_counts[name.encode().lower()] > 1]:
                raise InputError(f"The columns {names} of {self.table} differ only in letter case. Rename one.")

    def _match_columns(self, columns: Sequence[SqlColumn]) -> dict[str, SqlColumn]:
        column_by_name, names = {column.name: column for column in columns}, self.schema.names
        unmatched = list(column_by_name.keys() - set(names))
        matches = {name: name if name in column_by_name else self.adapter.match_name(name, unmatched) for name in names}
        return {name: column_by_name[match] for name, match in matches.items() if match in column_by_name}

    def _plan_column(self, name: str) -> SqlColumn:
        """Prefer the source's declaration, then its base type, then the default for the Arrow type."""
        candidates = self._declaration_by_name.get(name), self._source_type_by_name.get(name)
        declaration = next((c for c in candidates if c is not None and self.adapter.supports_type(c)), None)
        if declaration is None:
            is_indexed = any(name in names for names in self._indexes)
            declaration = self.adapter.get_sql_type(self.schema.field(name).type, is_indexed)
        return replace(self.adapter.describe_column(name, declaration), declaration=declaration)


class TargetTables:
    """The tables of a target: the rows, the ledger, the receipts, and the history of runs and of changes."""

    def __init__(self, adapter: SqlAdapter, database: Database, spec: Spec) -> None:
        if database.table is None:
            raise InputError("A target needs a 'table'. Only a source can be a 'query'.")
        self._adapter, self._options = adapter, spec.publish
        self.target = adapter.resolve_table(database.table)
        self._existing_names = adapter.list_tables(self.target.schema)
        self.receipts = self.get_suffixed_table_name("_grimp_runs")
        self.run_log, self.change_log = map(self.get_suffixed_table_name, (RUN_LOG_SUFFIX, CHANGE_LOG_SUFFIX))
        if spec.publish.ledger:
            self.ledger = adapter.resolve_table(spec.publish.ledger, self.target.schema)
        else:
            self.ledger = self.get_suffixed_table_name(LEDGER_SUFFIX)

    def list_tables(self) -> list[TableName]:
        return [self.target, self.ledger, self.receipts, self.run_log, self.change_log]

    def get_suffixed_table_name(self, suffix: str) -> TableName:
        adapter, schema = self._adapter, self.target.schema
        name = self.target.name + adapter.fold_name(suffix)
        return TableName(schema, adapter.match_name(name, self._existing_names))

    def create_schemas(self) -> None:
        adapter = self._adapter
        for schema in sorted({table.schema for table in self.list_tables()} - set(adapter.list_schemas())):
            adapter.acquire_lock(f"schema {schema}")
            if schema not in adapter.list_schemas():
                adapter.create_schema(schema)

    @cached_property
    def receipt_layout(self) -> TableLayout:
        return TableLayout(self._adapter, self.receipts, _RECEIPT_SCHEMA)

    def read_receipt(self, period: str | None = None) -> Receipt | None:
        """Return the receipt of `period`, or the latest receipt if `period` is None."""
        adapter = self._adapter
        if not adapter.has_table(self.receipts):
            return None
        selection = self._select_receipts(period)
        clauses = f"{selection.sql} ORDER BY {adapter.quote_name('published_at')} DESC LIMIT 1"
        for (version,) in adapter.execute_sql(
            f"SELECT {adapter.quote_name('format_version')} {clauses}", selection.parameters
        ):
            if version != _RECEIPT_FORMAT_VERSION:
                raise GrimpError(f"{self.receipts} has format version {version}. Upgrade grimp-ops.")
            sql = f"SELECT {adapter.quote_names(_RECEIPT_SCHEMA.names)} {clauses}"
            return Receipt(*adapter.execute_sql(sql, selection.parameters)[0])
        return None

    def list_receipts(self) -> list[tuple[str, ...]]:
        """Return the period, the fingerprint and the checksum of each receipt, newest first."""
        adapter = self._adapter
        if not adapter.has_table(self.receipts):
            return []
        names, order = adapter.quote_names(["period", "fingerprint", "checksum"]), adapter.quote_name("published_at")
        return adapter.execute_sql(f"SELECT {names} {self._select_receipts(None).sql} ORDER BY {order} DESC")

    def write_receipt(self, receipt: Receipt, replaces_all: bool) -> None:
        """Insert `receipt` in place of its period's receipt, or with `replaces_all` in place of every receipt."""
        adapter, selection = self._adapter, self._select_receipts(None if replaces_all else receipt.period)
        adapter.execute_sql(f"DELETE {selection.sql}", selection.parameters)
        names, placeholders = adapter.quote_names(_RECEIPT_SCHEMA.names), ", ".join(PARAMETER * len(_RECEIPT_SCHEMA))
        adapter.execute_sql(f"INSERT INTO {selection.relation} ({names}) VALUES ({placeholders})", astuple(receipt))

    def check_tables(self) -> None:
        """Raise InputError if a table is not ours to write, or cannot be written atomically."""
        adapter = self._adapter
        if len(set(self.list_tables())) < len(self.list_tables()):
            raise InputError(f"The ledger needs a table of its own, and {self.ledger} is in use.")
        for table in self.list_tables():
            for name in table:
                adapter.check_name(name)
        receipt = self.read_receipt()
        for table in filter(adapter.has_table, (self.target, self.ledger)):
            if adapter.get_view_definition(table) is not None:
                raise InputError(f"{table} is a view. Publish to a table, and define the view on that.")
            if not adapter.supports_transactions(table):
                raise InputError(f"The engine of {table} has no transactions, so a failure could lose its rows.")
            self._check_ownership(table, receipt)

    def _check_ownership(self, table: TableName, receipt: Receipt | None) -> None:
        adapter = self._adapter
        if table == self.target:
            is_ours = receipt and adapter.matches_signature(table, receipt.birthmark)
        else:
            is_ours = receipt and receipt.ledger == str(table)
        if not (is_ours or self._options.allow_overwrite) and adapter.has_rows(Selection(adapter.quote_table(table))):
            setting = "target" if table == self.target else "'publish.ledger'"
            raise InputError(
                f"The table {table} has rows that grimp-ops did not write, so it is left as it is. "
                f"Choose another {setting}, or set 'publish: {{allow_overwrite: true}}'."
            )

    def _select_receipts(self, period: str | None) -> Selection:
        relation = self._adapter.quote_table(self.receipts)
        if period is None:
            return Selection(relation)
        return Selection(relation, f"{self._adapter.quote_name('period')} = {PARAMETER}", (period,))


def rename_source_types(source_types: SourceTypes | None, new_name_by_name: Mapping[str, str]) -> SourceTypes | None:
    """Return the types of the columns in `new_name_by_name`, under their new names."""

    def rename_keys(by_name: Mapping[str, str]) -> dict[str, str]:
        return {new_name: by_name[name] for name, new_name in new_name_by_name.items() if name in by_name}

    return source_types and SourceTypes(
        dialect=source_types.dialect,
        by_column=rename_keys(source_types.by_column),
        declaration_by_column=rename_keys(source_types.declaration_by_column),
    )
