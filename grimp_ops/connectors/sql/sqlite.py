"""The adapter for SQLite."""

import sqlite3
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from grimp_ops.connectors.sql.adapter import (
    LOCK_TIMEOUT_SECONDS,
    PARAMETER,
    TARGET_MARKER,
    DriverErrorInfo,
    TableName,
    get_file_database_id,
)
from grimp_ops.connectors.sql.generic import GenericAdapter
from grimp_ops.connectors.sql.types import SqlColumn, check_values, convert_values, is_text
from grimp_ops.errors import InputError
from grimp_ops.spec import Kind

_TRANSIENT_CODES = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR")
# The messages of these codes contain no cell value.
_SAFE_CODES = (*_TRANSIENT_CODES, "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_NOTADB", "SQLITE_CONSTRAINT")
_MAX_INTEGER = 2**63 - 1
_NUMBER_PATTERN = r"^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"


class SQLiteAdapter(GenericAdapter):
    max_column_count = 2000  # SQLITE_MAX_COLUMN
    has_transactional_ddl = True
    marks_created_tables = True
    # SQLite would store a decimal, or an integer above 2^63, as a float.
    sql_type_overrides: ClassVar = {"decimal": "TEXT", "uint64": "TEXT"}

    def create_engine(self, url: sa.URL, is_writable: bool, **options: Any) -> sa.Engine:
        self._path = Path(str(url.database)).absolute()
        uri = f"{self._path.as_uri()}?mode={'rwc' if is_writable else 'ro' if self._path.exists() else 'memory'}"

        def open_connection() -> sqlite3.Connection:
            return sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True)

        return super().create_engine(url, is_writable, creator=open_connection)

    def begin_transaction(self, is_writable: bool) -> None:
        self.execute_sql("PRAGMA foreign_keys = OFF")  # the default of most builds, under which no delete cascades
        self.execute_sql("BEGIN IMMEDIATE" if is_writable else "BEGIN")  # IMMEDIATE serializes the publishers

    def convert_parameter(self, value: Any) -> Any:
        if isinstance(value, datetime) and value.tzinfo:
            return str(value.astimezone(UTC))
        if isinstance(value, Decimal):
            return f"{value:f}"
        is_large = isinstance(value, int) and value > _MAX_INTEGER
        return str(value) if is_large or isinstance(value, date | time | timedelta) else value

    @staticmethod
    def describe_dbapi_error(error: Any) -> DriverErrorInfo:
        code = getattr(error, "sqlite_errorname", None) or type(error).__name__
        is_safe = code.startswith(_SAFE_CODES) or str(error).startswith(("no such", "near", "duplicate"))
        return DriverErrorInfo(str(error) if is_safe else code, code.startswith(_TRANSIENT_CODES))

    def get_database_id(self) -> str:
        return get_file_database_id(self._path)

    def get_table_comment(self, table: TableName) -> str:
        sql = f"SELECT name FROM sqlite_master WHERE type = 'index' AND tbl_name = {PARAMETER}"
        return " ".join(name for (name,) in self.execute_sql(sql, table[1:]) if TARGET_MARKER in name)

    def set_table_comment(self, table: TableName, comment: str) -> None:
        """SQLite has no comments, so the name of an empty index holds it."""
        name = self.quote_name(f"{comment} {uuid4().hex[:12]}")
        self.execute_sql(f"CREATE INDEX {name} ON {self.quote_name(table.name)} (0 + 0) WHERE 0")

    def list_checks(self, table: TableName) -> list[str]:
        return [
            sql for (sql,) in self.execute_sql(f"SELECT sql FROM sqlite_master WHERE name = {PARAMETER}", table[1:])
        ]

    def find_missing_privilege(self, table: TableName, statements: Sequence[str]) -> str | None:
        if table.schema != self.default_schema:
            raise InputError(f"SQLite has no schemas. Name the table without {table.schema!r}.")
        return None

    def create_index(self, table: TableName, index_name: str, names: Sequence[str]) -> None:
        definition = f"{self.quote_name(table.name)} ({self.quote_names(names)})"
        self.execute_sql(f"CREATE INDEX {self.quote_name(index_name)} ON {definition}")

    def has_collation(self, column: SqlColumn) -> bool:
        return True

    def build_exact_text(self, expression: str) -> str:
        return f"{expression} COLLATE BINARY"

    def describe_column(self, name: str, sql_type: str) -> SqlColumn:
        return SqlColumn(name, sql_type, kind=Kind.IGNORE if "JSON" in sql_type.upper() else None)

    def list_table_columns(self, table: TableName) -> list[SqlColumn]:
        # ANY converts nothing in a STRICT table, like a column without a type, but elsewhere it is NUMERIC.
        sql = f"""
            SELECT c.name, CASE WHEN upper(c.type) = 'ANY' AND (t.strict OR t.type = 'view') THEN '' ELSE c.type END,
                c."notnull", c.dflt_value IS NOT NULL OR c.pk, c.hidden
            FROM pragma_table_list({PARAMETER}) AS t, pragma_table_xinfo(t.name) AS c
            WHERE c.hidden <> 1 ORDER BY cid"""
        return [
            replace(
                self.describe_column(name, sql_type),
                is_nullable=not is_not_null,
                has_default=bool(has_default),
                is_generated=bool(hidden),
            )
            for name, sql_type, is_not_null, has_default, hidden in self.execute_sql(sql, [table.name])
        ]

    def check_column_values(self, values: pa.ChunkedArray, column: SqlColumn) -> None:
        super().check_column_values(values, column)
        sql_type = str(column.sql_type).upper()
        is_numeric = sql_type and not any(part in sql_type for part in ("CHAR", "CLOB", "TEXT", "BLOB"))  # its affinity
        if pa.types.is_floating(values.type):
            check_values(pc.is_nan(values), column, "NaN")  # which would become NULL
        elif is_text(values) and sql_type == "ANY":
            check_values(pc.match_substring_regex(values, _NUMBER_PATTERN), column, "numbers as text")
        elif pa.types.is_integer(values.type) and is_numeric:
            is_real = "INT" not in sql_type and any(part in sql_type for part in ("REAL", "FLOA", "DOUB"))
            convert_values(values, replace(column, storage_type=pa.float64() if is_real else pa.int64()))
        elif pa.types.is_decimal(values.type) and is_numeric:
            as_float = values.cast(pa.string()).cast(pa.float64())
            is_changed = pc.not_equal(convert_values(as_float, replace(column, storage_type=values.type)), values)
            check_values(is_changed, column, f"{values.type} values")
