"""The adapter for PostgreSQL, through psycopg."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import URL

from grimp_ops.connectors.base import DatasetId
from grimp_ops.connectors.sql.adapter import (
    PARAMETER,
    Batches,
    DriverErrorInfo,
    Selection,
    SqlAdapter,
    TableName,
    group_definitions,
    replace_placeholders,
)
from grimp_ops.connectors.sql.postgres_copy import read_with_copy, write_with_copy
from grimp_ops.connectors.sql.query_analysis import TableReference
from grimp_ops.connectors.sql.types import (
    INSTANT,
    TIMESTAMP,
    SqlColumn,
    add_type_limits,
    check_values,
    check_year_range,
    is_text,
    parse_decimal_type,
)
from grimp_ops.errors import InputError
from grimp_ops.spec import Kind

_ARROW_TYPES = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "date": pa.date32(),
    "timestamp": TIMESTAMP,
    "timestamptz": INSTANT,
    # In a NUMERIC without a scale, each value has its own, which only text preserves.
    **dict.fromkeys(("text", "varchar", "bpchar", "name", "citext", "numeric"), pa.string()),
}
_SQL_TYPES = {
    "bool": "boolean",
    "int16": "smallint",
    "int32": "integer",
    "int64": "bigint",
    "uint64": "numeric(20,0)",
    "float32": "real",
    "float64": "double precision",
    "decimal": "numeric({precision},{scale})",
    "date": "date",
    "timestamp": "timestamp",
    "instant": "timestamptz",
    "time": "time",
    "duration": "interval",
    "binary": "bytea",
    "json": "jsonb",
    "uuid": "uuid",
    "text": "text",
}
# Values are transferred as text, so their format must not depend on the server's or the user's settings.
_SESSION_SETTINGS = """
    SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; SET LOCAL extra_float_digits = 3;
    SET LOCAL bytea_output = hex; SET LOCAL synchronize_seqscans = off; SET LOCAL jit = off
"""
_CONNECT_TIMEOUT_SECONDS = 30
_MAX_NAME_BYTES = 63
_FRACTION_DIGITS = 6
# SQLSTATE prefixes. The safe ones contain no cell value, unlike the classes 22 and 23.
_TRANSIENT_CODES = ("08", "40", "53", "55P03", "57", "58")
_SAFE_CODES = (*_TRANSIENT_CODES, "0A", "25", "28", "2B", "3D", "3F", "42", "54")
_LOGIN_ERROR_PATTERN = re.compile(r"authentication|password|does not exist|pg_hba|not permitted|permission denied")
_RELATIONS = "pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
_TABLE_OID = f"(SELECT c.oid FROM {_RELATIONS} WHERE nspname = {PARAMETER} AND relname = {PARAMETER})"
# A table, with its partitions and inheritance children.
_WITH_TREE = f"""
    WITH RECURSIVE tree (oid) AS (
        SELECT {_TABLE_OID} UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)"""


class PostgresAdapter(SqlAdapter):
    dialect = "postgresql"
    sql_type_by_family = _SQL_TYPES
    max_column_count = 1600
    has_case_sensitive_columns = True
    insert_option = "OVERRIDING SYSTEM VALUE"  # keeps the values of an identity column, as COPY does

    def __init__(self, url: URL, is_writable: bool) -> None:
        url_options = url.translate_connect_args(username="user", database="dbname") | dict(url.query)
        defaults = {"application_name": "grimp-ops", "connect_timeout": _CONNECT_TIMEOUT_SECONDS}
        options: dict[str, Any] = defaults | url_options | {"client_encoding": "UTF8"}
        self._connection = psycopg.connect(**options, autocommit=True, cursor_factory=psycopg.ClientCursor)
        # A publisher must see what the previous one committed while it waited for the lock.
        mode = "READ COMMITTED" if is_writable else "REPEATABLE READ READ ONLY"
        self.execute_sql(f"BEGIN ISOLATION LEVEL {mode}; {_SESSION_SETTINGS}")
        self.default_schema = self._fetch_value("SELECT current_schema()") or "public"

    @classmethod
    def describe_error(cls, error: Exception) -> DriverErrorInfo | None:
        if not isinstance(error, psycopg.Error):
            return None
        if not error.sqlstate:
            if not isinstance(error, psycopg.OperationalError):
                return DriverErrorInfo(f"the driver refused the url or a value ({type(error).__name__})")
            message = " ".join(str(error).strip().splitlines()[0].split())
            return DriverErrorInfo(message, is_transient=not _LOGIN_ERROR_PATTERN.search(message))
        if error.sqlstate.startswith(_SAFE_CODES):
            return DriverErrorInfo(str(error.diag.message_primary), error.sqlstate.startswith(_TRANSIENT_CODES))
        match = re.match(r"COPY [^\n]*?, line \d+, column ([^:\n]+)(?:: |$)", error.diag.context or "")
        column, constraint = error.diag.column_name or (match and match[1]), error.diag.constraint_name
        location = f" in column {column!r}" if column else f" of {constraint!r}" if constraint else ""
        return DriverErrorInfo(f"{type(error).__name__}{location} (SQLSTATE {error.sqlstate})")

    def execute_sql(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        cursor = self._connection.execute(self._bind_parameters(sql, parameters))
        return cursor.fetchall() if cursor.description else []

    def commit_transaction(self) -> None:
        self.execute_sql("COMMIT")

    def close(self) -> None:
        self._connection.close()

    def acquire_lock(self, name: str) -> None:
        lock_id = int.from_bytes(sha256(f"grimp-ops {name}".encode()).digest()[:8], signed=True)
        self.execute_sql(f"SELECT pg_advisory_xact_lock({PARAMETER}::bigint)", [str(lock_id)])

    def get_database_id(self) -> str:
        # A replica has the system identifier of its primary.
        return str(self.execute_sql("SELECT system_identifier, current_database() FROM pg_control_system()"))

    def list_schemas(self) -> list[str]:
        return [name for (name,) in self.execute_sql("SELECT nspname FROM pg_namespace")]

    def list_tables(self, schema: str) -> list[str]:
        sql = f"SELECT relname FROM {_RELATIONS} WHERE nspname = {PARAMETER} AND relkind IN ('r', 'p', 'f', 'v', 'm')"
        return [name for (name,) in self.execute_sql(sql, [schema])]

    def find_schema(self, table_name: str) -> str:
        sql = f"""
            SELECT nspname FROM {_RELATIONS} WHERE lower(relname) = lower({PARAMETER}) AND pg_table_is_visible(c.oid)
            ORDER BY relname <> {PARAMETER}"""
        return self._fetch_value(sql, table_name, table_name) or self.default_schema

    def get_view_definition(self, table: TableName) -> str | None:
        return self._fetch_value(f"SELECT pg_get_viewdef({_TABLE_OID})", *table)

    def identify_tables(self, reference: TableReference, tables: set[TableName]) -> set[DatasetId]:
        """A table also stands for its partitions, since they hold its rows."""
        sql = f"""{_WITH_TREE}
            SELECT nspname, relname FROM {_RELATIONS} JOIN tree ON tree.oid = c.oid"""
        return super().identify_tables(reference, {TableName(*row) for t in tables for row in self.execute_sql(sql, t)})

    def list_function_definitions(self) -> dict[str, list[str]]:
        sql = """
            SELECT proname, coalesce(nullif(prosrc, ''), pg_get_functiondef(p.oid))
            FROM pg_proc p JOIN pg_language l ON l.oid = prolang
            WHERE lanname IN ('sql', 'plpgsql') AND pronamespace <> 'pg_catalog'::regnamespace"""
        return group_definitions(self.execute_sql(sql))

    def get_table_signature(self, table: TableName) -> str:
        return f"{self._fetch_value(f'SELECT {_TABLE_OID}', *table)};"

    def list_cascading_tables(self, table: TableName) -> set[TableName]:
        sql = f"""{_WITH_TREE}
            SELECT conrelid IN (TABLE tree), nspname, relname FROM {_RELATIONS} JOIN pg_constraint ON conrelid = c.oid
            WHERE confrelid IN (TABLE tree) AND confdeltype IN ('c', 'n', 'd')"""
        return {table if is_own else TableName(*name) for is_own, *name in self.execute_sql(sql, table)}

    def has_constraints(self, table: TableName) -> bool:
        sql = f"""{_WITH_TREE}
            SELECT 1 FROM pg_constraint WHERE contype <> 'n' AND (conrelid IN (TABLE tree) OR confrelid IN (TABLE tree))
            UNION SELECT 1 FROM pg_index WHERE indisunique AND indrelid IN (TABLE tree)"""
        return bool(self.execute_sql(sql, table))

    def check_deferred_constraints(self) -> None:
        self.execute_sql("SET CONSTRAINTS ALL IMMEDIATE")

    def supports_direct_load(self, table: TableName) -> bool:
        # COPY FROM does not support row-level security.
        return not self._fetch_value(f"SELECT row_security_active({_TABLE_OID})", *table)

    def check_name(self, name: str) -> None:
        super().check_name(name)
        if len(name.encode()) > _MAX_NAME_BYTES:  # the server would truncate it, so two names could become one
            raise InputError(f"The name {name!r} is too long: PostgreSQL allows {_MAX_NAME_BYTES} bytes.")

    def find_missing_privilege(self, table: TableName, statements: Sequence[str]) -> str | None:
        is_owner_sql = f"SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = {_TABLE_OID}"
        for statement in statements:
            if statement == "CREATE" and table.schema in self.list_schemas():
                if not self._fetch_value(f"SELECT has_schema_privilege({PARAMETER}, 'CREATE')", table.schema):
                    return "the CREATE privilege on the schema"
            elif statement in ("CREATE", "TEMPORARY"):
                if not self._fetch_value(f"SELECT has_database_privilege(current_database(), {PARAMETER})", statement):
                    return f"the {statement} privilege on the database"
            elif statement == "ALTER":
                if not self._fetch_value(is_owner_sql, *table):
                    return "ownership of the table"
            elif not self._fetch_value(f"SELECT has_table_privilege({_TABLE_OID}, {PARAMETER})", *table, statement):
                return f"the {statement} privilege"
        if self._list_tables_without_replica_identity(table) and not self._fetch_value(is_owner_sql, *table):
            return "ownership of the table, which is in a publication and needs REPLICA IDENTITY FULL"
        return None

    def enable_row_changes(self, table: TableName) -> None:
        for relation in self._list_tables_without_replica_identity(table):
            self.execute_sql(f"ALTER TABLE {relation} REPLICA IDENTITY FULL")

    def _list_tables_without_replica_identity(self, table: TableName) -> list[str]:
        """Return `table` or its partitions, if a publication makes the server refuse DELETE and UPDATE on them."""
        sql = f"""{_WITH_TREE}
            SELECT c.oid::regclass::text FROM pg_class c JOIN tree USING (oid)
            WHERE relkind = 'r' AND relreplident <> 'f' AND pg_get_replica_identity_index(c.oid) IS NULL AND EXISTS (
                SELECT FROM pg_publication p, pg_get_publication_tables(p.pubname::text) t
                WHERE (pubupdate OR pubdelete)
                AND t.relid IN (SELECT c.oid UNION SELECT pg_partition_ancestors(c.oid)))"""
        return [relation for (relation,) in self.execute_sql(sql, table)]

    def check_column_values(self, values: pa.ChunkedArray, column: SqlColumn) -> None:
        check_year_range(values, column)
        # Searching the data buffers is many times faster than searching each value, but they may hold unused bytes.
        if is_text(values) and any(b"\0" in bytes(chunk.buffers()[2] or b"") for chunk in values.chunks):
            check_values(pc.match_substring(values, "\0"), column, "a NUL character")

    def supports_type(self, sql_type: str) -> bool:
        try:
            with self._connection.transaction():  # a savepoint
                self.describe_column("", sql_type)
        except psycopg.ProgrammingError:
            return False
        return True

    def build_exact_text(self, expression: str) -> str:
        return f'{expression}::text COLLATE "C"'

    def create_index(self, table: TableName, index_name: str, names: Sequence[str]) -> None:
        self.execute_sql(f"CREATE INDEX ON {self.quote_table(table)} ({self.quote_names(names)})")

    def describe_column(self, name: str, sql_type: str) -> SqlColumn:
        return replace(self.list_query_columns(f"(SELECT NULL::{sql_type} WHERE false) AS source")[0], name=name)

    def list_query_columns(self, relation: str) -> list[SqlColumn]:
        cursor = self._connection.execute(self._bind_parameters(f"SELECT * FROM {relation} LIMIT 0", ()))
        result, description = cursor.pgresult, cursor.description or []
        assert result
        sql = f"""
            SELECT format_type(oid, modifier), typname, typtype
            FROM unnest({PARAMETER}::oid[], {PARAMETER}::int[]) WITH ORDINALITY AS c (oid, modifier, position)
            JOIN pg_type USING (oid) ORDER BY position"""
        types = self.execute_sql(sql, [[c.type_code for c in description], [*map(result.fmod, range(result.nfields))]])
        columns = [_build_column(c.name, *row) for c, row in zip(description, types, strict=True)]
        return [add_type_limits(column, _FRACTION_DIGITS) for column in columns]

    def list_table_columns(self, table: TableName) -> list[SqlColumn]:
        sql = f"""
            SELECT format_type(atttypid, atttypmod)
                    || CASE WHEN attcollation = typcollation THEN '' ELSE ' COLLATE ' || attcollation::regcollation END,
                NOT (attnotnull OR typnotnull), atthasdef OR attidentity <> '' OR typdefault IS NOT NULL,
                attgenerated <> '', attidentity <> 'a'
            FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
            WHERE attrelid = {_TABLE_OID} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
        names = ("declaration", "is_nullable", "has_default", "is_generated", "is_updatable")
        columns = zip(self.list_query_columns(self.quote_table(table)), self.execute_sql(sql, table), strict=True)
        return [replace(column, **dict(zip(names, row, strict=True))) for column, row in columns]

    def read_batches(self, selection: Selection, columns: Sequence[SqlColumn], order_clause: str) -> Batches:
        columns = self.mark_unrepresentable_columns(selection, columns)
        self.execute_sql("SET LOCAL max_parallel_workers_per_gather = 0")  # parallel workers reorder the rows
        items = ", ".join(self.quote_name(c.name) + " AT TIME ZONE 'UTC'" * (c.arrow_type == INSTANT) for c in columns)
        query = self._bind_parameters(f"SELECT {items} {selection.sql} {order_clause}", selection.parameters)
        yield from read_with_copy(self._connection, query, pa.schema([column.field for column in columns]))

    def build_unrepresentable_condition(self, column: SqlColumn) -> str | None:
        if pa.types.is_decimal(column.arrow_type):
            return f"{self.quote_name(column.name)} = 'NaN'"
        return super().build_unrepresentable_condition(column)

    def load_batches(self, relation: str, batches: Iterator[pa.Table], names: Sequence[str]) -> None:
        write_with_copy(self._connection, self._bind_parameters(f"{relation} ({self.quote_names(names)})", ()), batches)

    def compute_checksum(self, selection: Selection) -> str:
        # xmin is the transaction that last wrote a row, and is far cheaper to read than a hash of its cells.
        counts = f"SELECT xmin AS writer, count(*) AS n {selection.sql} GROUP BY 1"
        sql = f"SELECT sum(n), sum(n::numeric * writer::text::bigint) FROM ({counts}) w"
        return str(self.execute_sql(sql, selection.parameters))

    def _fetch_value(self, sql: str, *parameters: Any) -> Any:
        rows = self.execute_sql(sql, parameters)
        return rows[0][0] if rows else None

    def _bind_parameters(self, sql: str, parameters: Sequence[Any]) -> bytes:
        """Return `sql` with `parameters` quoted by the driver, because COPY accepts no server-side parameters."""
        return psycopg.ClientCursor(self._connection).mogrify(replace_placeholders(sql, "%s"), parameters).encode()


def _build_column(name: str, sql_type: str, type_name: str, type_category: str) -> SqlColumn:
    if arrow_type := parse_decimal_type(sql_type) or _ARROW_TYPES.get(type_name):
        return SqlColumn(name, sql_type, arrow_type)
    kind = Kind.CATEGORY if type_category == "e" else Kind.CODE if type_name in ("uuid", "time") else Kind.IGNORE
    return SqlColumn(name, sql_type, pa.string(), kind)
