"""The adapter for DuckDB, which reads and writes Arrow directly."""

import glob
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType
from sqlalchemy import URL
from upath import UPath

from grimp_ops.connectors.base import DatasetId, identify_path
from grimp_ops.connectors.sql.adapter import (
    PARAMETER,
    Batches,
    DriverErrorInfo,
    Selection,
    SqlAdapter,
    TableName,
    get_file_database_id,
    group_definitions,
    replace_placeholders,
)
from grimp_ops.connectors.sql.query_analysis import TableReference
from grimp_ops.connectors.sql.types import SqlColumn, get_type_family
from grimp_ops.errors import InputError
from grimp_ops.spec import Kind

_BATCH_ROW_COUNT = 100_000
_FILE_LOCK_TIMEOUT_SECONDS = 60
_FILE_LOCK_POLL_SECONDS = 0.1
_DISK_FULL_MESSAGE = "No space left on device"
_NESTED_TYPES = {"list", "array", "struct", "tuple", "map"}
# Arrow or Parquet would change these types, but their text representation is exact.
_OPAQUE_TYPES = {"enum", "hugeint", "uhugeint", "interval", "bit", "bignum", "json", "geometry", "time with time zone"}
_UNSUPPORTED_TYPES = {"variant", "union"}  # their text representation loses each value's type
# The messages of these errors contain no cell value.
_SAFE_ERRORS = (duckdb.CatalogException, duckdb.BinderException, duckdb.ParserException, duckdb.IOException)
# DuckDB lets one process write to a file, but does not serialize that process's threads.
_CONNECTION_LOCK = threading.RLock()
_IN_SCHEMA = f"database_name = current_database() AND schema_name = {PARAMETER}"


class DuckDBAdapter(SqlAdapter):
    dialect = "duckdb"
    default_schema = "main"
    marks_created_tables = True

    def __init__(self, url: URL, is_writable: bool) -> None:
        self._path = Path(str(url.database)).absolute()
        self._tables_by_schema: dict[str, list[str]] = {}  # a catalog query takes several milliseconds
        self._column_by_type: dict[str, SqlColumn] = {}
        with ExitStack() as stack:
            stack.enter_context(_CONNECTION_LOCK)
            self._connection = stack.enter_context(_open_connection(self._path, is_writable))
            self.execute_sql("SET enable_progress_bar = false")
            self.execute_sql("BEGIN" if is_writable else "BEGIN TRANSACTION READ ONLY")
            self._catalog = self.execute_sql("SELECT current_database()")[0][0]
            self._resources = stack.pop_all()

    @classmethod
    def describe_error(cls, error: Exception) -> DriverErrorInfo | None:
        if not isinstance(error, duckdb.Error):
            return None
        if isinstance(error, duckdb.OperationalError) and _DISK_FULL_MESSAGE in str(error):
            return DriverErrorInfo(_DISK_FULL_MESSAGE, is_transient=True)
        if not isinstance(error, _SAFE_ERRORS):
            return DriverErrorInfo(type(error).__name__, isinstance(error, duckdb.TransactionException))
        return DriverErrorInfo(str(error).splitlines()[0], is_transient=_is_lock_error(error))

    def execute_sql(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        if not sql.lstrip().startswith("SELECT"):
            self._tables_by_schema.clear()
        return self._connection.execute(replace_placeholders(sql, "?"), parameters or None).fetchall()

    def commit_transaction(self) -> None:
        self._connection.commit()

    def close(self) -> None:
        self._resources.close()

    def get_database_id(self) -> str:
        return get_file_database_id(self._path)

    def identify_tables(self, reference: TableReference, tables: set[TableName]) -> set[DatasetId]:
        """A name that matches no table may be a file path or a glob, as in `FROM 'orders/*.csv'`."""
        pattern = ".".join(filter(None, reference)).removeprefix("file://")
        if tables or not ("." in pattern.strip(".") or "/" in pattern.strip("/")):
            return super().identify_tables(reference, tables)
        path = UPath(pattern) if "://" in pattern else UPath(Path(pattern).expanduser().absolute())
        # A file that a run writes into the directory of a glob could match it in the next run.
        root = next(parent for parent in (path, *path.parents) if not glob.has_magic(str(parent)))
        return {identify_path(root)}

    def list_function_definitions(self) -> dict[str, list[str]]:
        sql = "SELECT function_name, macro_definition FROM duckdb_functions() WHERE NOT internal"
        return group_definitions(self.execute_sql(sql))

    def quote_table(self, table: TableName) -> str:
        return f"{self.quote_name(self._catalog)}.{super().quote_table(table)}"  # a schema may have the file's name

    def list_schemas(self) -> list[str]:
        sql = "SELECT schema_name FROM duckdb_schemas() WHERE database_name = current_database()"
        return [name for (name,) in self.execute_sql(sql)]

    def list_tables(self, schema: str) -> list[str]:
        if schema not in self._tables_by_schema:
            sql = f"""
                SELECT table_name FROM duckdb_tables() WHERE {_IN_SCHEMA}
                UNION ALL SELECT view_name FROM duckdb_views() WHERE {_IN_SCHEMA} AND NOT internal"""
            self._tables_by_schema[schema] = [name for (name,) in self.execute_sql(sql, [schema, schema])]
        return self._tables_by_schema[schema]

    def get_view_definition(self, table: TableName) -> str | None:
        rows = self.execute_sql(f"SELECT sql FROM duckdb_views() WHERE {_IN_SCHEMA} AND view_name = {PARAMETER}", table)
        return rows[0][0] if rows else None

    def get_table_comment(self, table: TableName) -> str:
        sql = f"SELECT comment FROM duckdb_tables() WHERE {_IN_SCHEMA} AND table_name = {PARAMETER}"
        return "".join(comment or "" for (comment,) in self.execute_sql(sql, table))

    def set_table_comment(self, table: TableName, comment: str) -> None:
        self.execute_sql(f"COMMENT ON TABLE {self.quote_table(table)} IS {duckdb.ConstantExpression(comment)}")

    def list_checks(self, table: TableName) -> list[str]:
        sql = f"SELECT constraint_text FROM duckdb_constraints() WHERE {_IN_SCHEMA} AND table_name = {PARAMETER}"
        sql += " AND constraint_type <> 'NOT NULL'"
        return [text for (text,) in self.execute_sql(sql, table)]

    def get_sql_type(self, arrow_type: pa.DataType, is_indexed: bool) -> str:
        if pa.types.is_null(arrow_type) or pa.types.is_decimal256(arrow_type):
            return "VARCHAR"
        if get_type_family(arrow_type) == "instant":  # older releases and other tools cannot read TIMESTAMPTZ_NS
            return "TIMESTAMPTZ"
        return str(self._connection.from_arrow(pa.table({"column": pa.nulls(0, arrow_type)})).types[0])

    def create_schema(self, schema: str) -> None:
        self.execute_sql(f"CREATE SCHEMA {self.quote_name(self._catalog)}.{self.quote_name(schema)}")

    def build_exact_text(self, expression: str) -> str:
        return f"encode({expression}::VARCHAR)"

    def list_query_columns(self, relation: str) -> list[SqlColumn]:
        result = self._connection.sql(f"SELECT * FROM {relation} LIMIT 0")
        names, duckdb_types = result.columns, result.types
        return list(map(_build_column, names, duckdb_types, result.to_arrow_table().schema.types, strict=True))

    def list_table_columns(self, table: TableName) -> list[SqlColumn]:
        sql = f"""
            SELECT is_nullable, column_default IS NOT NULL, is_generated FROM duckdb_columns()
            WHERE {_IN_SCHEMA} AND table_name = {PARAMETER} ORDER BY column_index"""
        columns = zip(self.list_query_columns(self.quote_table(table)), self.execute_sql(sql, table), strict=True)
        return [
            replace(column, is_nullable=is_nullable, has_default=has_default, is_generated=bool(is_generated))
            for column, (is_nullable, has_default, is_generated) in columns
        ]

    def describe_column(self, name: str, sql_type: str) -> SqlColumn:
        if sql_type not in self._column_by_type:
            (self._column_by_type[sql_type],) = self.list_query_columns(f"(SELECT NULL::{sql_type})")
        return replace(self._column_by_type[sql_type], name=name)

    def build_unrepresentable_condition(self, column: SqlColumn) -> str | None:
        if column.arrow_type is not None and pa.types.is_time(column.arrow_type):
            return f"{self.quote_name(column.name)} = '24:00:00'"
        if getattr(column.arrow_type, "unit", None) == "ns":  # this type has neither the year 1 nor 9999
            return f"{self.quote_name(column.name)}::VARCHAR LIKE '%infinity'"
        return super().build_unrepresentable_condition(column)

    def read_batches(self, selection: Selection, columns: Sequence[SqlColumn], order_clause: str) -> Batches:
        for column in columns:
            if column.arrow_type is None:
                raise InputError(
                    f"The column {column.name!r} has the type {column.sql_type}, which cannot pass through exactly. "
                    "Cast it or omit it in a query."
                )
        columns = self.mark_unrepresentable_columns(selection, columns)
        schema = pa.schema([column.field for column in columns])
        items = ", ".join(self.quote_name(c.name) + "::VARCHAR" * (c.arrow_type == pa.string()) for c in columns)
        query = replace_placeholders(f"SELECT {items} {selection.sql} {order_clause}", "?")
        yield schema.empty_table()
        # With several threads, the row order of a join or a GROUP BY is not repeatable.
        thread_count = self.execute_sql("SELECT current_setting('threads')")[0][0]
        self.execute_sql(f"SET threads = {thread_count if order_clause else 1}")
        try:
            result = self._connection.sql(query, params=selection.parameters or None)
            for batch in result.to_arrow_reader(_BATCH_ROW_COUNT):
                yield pa.table(batch).rename_columns(schema.names).cast(schema)
        except OSError:  # Arrow's reader wraps DuckDB's errors in OSError
            raise duckdb.DataError from None
        self.execute_sql(f"SET threads = {thread_count}")

    def load_batches(self, relation: str, batches: Iterator[pa.Table], names: Sequence[str]) -> None:
        for table in batches:
            columns = [c.cast(pa.string()) if pa.types.is_decimal256(c.type) else c for c in table.columns]
            self._connection.register("grimp_batch", pa.table({str(index): c for index, c in enumerate(columns)}))
            self.execute_sql(f"INSERT INTO {relation} ({self.quote_names(names)}) SELECT * FROM grimp_batch")

    def compute_checksum(self, selection: Selection) -> str:
        return str(self.execute_sql(f"SELECT count(*), sum(hash(*COLUMNS(*))) {selection.sql}", selection.parameters))


def _open_connection(path: Path, is_writable: bool) -> duckdb.DuckDBPyConnection:
    if not is_writable and not path.exists():
        return duckdb.connect()
    deadline = time.monotonic() + _FILE_LOCK_TIMEOUT_SECONDS
    while True:
        try:
            return duckdb.connect(path, read_only=not is_writable)
        except duckdb.ConnectionException:  # the caller has the file open, and a process opens it in only one mode
            return duckdb.connect(path)
        except duckdb.IOException as error:
            if not _is_lock_error(error) or time.monotonic() > deadline:
                raise
        time.sleep(_FILE_LOCK_POLL_SECONDS)


def _is_lock_error(error: Exception) -> bool:
    return "Could not set lock" in str(error)


def _list_leaf_types(duckdb_type: DuckDBPyType) -> set[str]:
    if duckdb_type.id not in _NESTED_TYPES:
        return {"json" if str(duckdb_type) == "JSON" else duckdb_type.id}
    children = [child for _, child in duckdb_type.children if isinstance(child, DuckDBPyType)]
    return {leaf for child in children for leaf in _list_leaf_types(child)}


def _build_column(name: str, duckdb_type: DuckDBPyType, arrow_type: pa.DataType) -> SqlColumn:
    column, leaf_types = SqlColumn(name, str(duckdb_type)), _list_leaf_types(duckdb_type)
    kind_by_text_type = {"enum": Kind.CATEGORY, "uuid": Kind.CODE, "hugeint": None, "uhugeint": None}
    if leaf_types & _UNSUPPORTED_TYPES:
        return column
    if duckdb_type.id in kind_by_text_type:
        return replace(column, arrow_type=pa.string(), kind=kind_by_text_type[duckdb_type.id])
    if leaf_types & _OPAQUE_TYPES:
        return column.to_opaque()
    is_instant = get_type_family(arrow_type) == "instant"
    return replace(column, arrow_type=pa.timestamp(arrow_type.unit, "UTC") if is_instant else arrow_type)
