"""The adapter for MariaDB and MySQL."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import exc
from sqlglot import TokenType

from grimp_ops.connectors.sql.adapter import (
    LOCK_TIMEOUT_SECONDS,
    PARAMETER,
    ColumnPairs,
    DriverErrorInfo,
    TableName,
    group_definitions,
)
from grimp_ops.connectors.sql.generic import GenericAdapter
from grimp_ops.connectors.sql.query_analysis import list_outer_clauses
from grimp_ops.connectors.sql.types import SqlColumn, check_values, get_type_family, is_text
from grimp_ops.errors import InputError, TransientError

# Server error numbers. The safe ones contain no cell value, unlike 1062 (duplicate entry) or 1292 (incorrect value).
_TRANSIENT_CODES = {1021, 1040, 1053, 1114, 1205, 1213, 1317, 1927, 2002, 2003, 2006, 2013}
_ACCESS_DENIED_CODES = {1044, 1142, 1143}
_SAFE_CODES = _ACCESS_DENIED_CODES | {1045, 1048, 1049, 1054, 1060, 1064, 1146, 1166, 1264, 1265, 1290, 1364, 1406}
_BINARY_COLLATION = "CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"  # by default, 'a' would equal 'A'
_MAX_LIMIT = 2**63 - 1
_MAX_NAME_LENGTH = 64  # characters
# An InnoDB index has at most 3,072 bytes: three columns of VARCHAR(255) at four bytes for each character.
_MAX_INDEX_COLUMN_COUNT = 3
_MAX_INDEXED_LENGTH = 255
_STORAGE_TYPES = {"TINYINT": "int8", "SMALLINT": "int16", "INTEGER": "int32", "FLOAT": "float32"}
# For each narrow character set, a pattern of the characters that it lacks.
_UNSUPPORTED_CHARACTERS = {
    "ascii": r"[^\x00-\x7f]",
    "latin1": rf"[^\x00-\x7f\x81\x8d\x8f\x90\x9d{bytes(range(128, 256)).decode('cp1252', 'ignore')}]",
    "utf8mb3": r"[\x{10000}-\x{10ffff}]",
}


class MySQLAdapter(GenericAdapter):
    max_column_count = 1017  # InnoDB's limit
    marks_created_tables = True
    default_fraction_digits = 0
    sql_type_overrides: ClassVar = {
        "uint64": "BIGINT UNSIGNED",
        "timestamp": "DATETIME(6)",
        "instant": "DATETIME(6)",
        "time": "TIME(6)",
        "duration": "TIME(6)",
        "binary": "LONGBLOB",
        "text": f"LONGTEXT {_BINARY_COLLATION}",
    }

    def begin_transaction(self, is_writable: bool) -> None:
        if not self.default_schema:
            raise InputError("The url names no database: add /NAME after the host.")
        if is_writable:  # keep zero dates and zero ids, and reject a value that does not fit
            self.execute_sql("SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION'")
        self.execute_sql("SET time_zone = '+00:00'")
        self.execute_sql("START TRANSACTION" + ("" if is_writable else " WITH CONSISTENT SNAPSHOT, READ ONLY"))
        self._is_writable = is_writable

    def convert_parameter(self, value: Any) -> Any:
        is_instant = isinstance(value, datetime) and value.tzinfo
        return value.astimezone(UTC).replace(tzinfo=None) if is_instant else value

    @staticmethod
    def describe_dbapi_error(error: Any) -> DriverErrorInfo | None:
        if len(error.args) < 2 or not error.args[0]:
            return None
        code, message = error.args[:2]
        is_safe = code in _TRANSIENT_CODES | _SAFE_CODES
        return DriverErrorInfo(message if is_safe else f"{type(error).__name__} {code}", code in _TRANSIENT_CODES)

    def acquire_lock(self, name: str) -> None:
        digest = sha256(f"grimp-ops {name}".encode()).hexdigest()
        if self.execute_sql(f"SELECT GET_LOCK({PARAMETER}, {LOCK_TIMEOUT_SECONDS})", [digest]) != [(1,)]:
            raise TransientError(f"Another run has been publishing to {name} for {LOCK_TIMEOUT_SECONDS} seconds.")

    def get_database_id(self) -> str:
        return str(self.execute_sql("SELECT @@hostname, @@port, @@datadir"))

    def build_subquery(self, query: str) -> str:
        clauses = list_outer_clauses(query, self.dialect)
        # The server ignores a subquery's ORDER BY unless it has a limit.
        needs_limit = TokenType.ORDER_BY in clauses and not clauses & {TokenType.LIMIT, TokenType.FETCH}
        return super().build_subquery(f"{query}\nLIMIT {_MAX_LIMIT}" if needs_limit else query)

    def list_function_definitions(self) -> dict[str, list[str]]:
        sql = "SELECT routine_name, routine_definition FROM information_schema.routines WHERE routine_schema <> 'sys'"
        return group_definitions(self.execute_sql(sql))

    def list_cascading_tables(self, table: TableName) -> set[TableName]:
        sql = f"""
            SELECT constraint_schema, table_name FROM information_schema.referential_constraints
            WHERE delete_rule IN ('CASCADE', 'SET NULL')
            AND unique_constraint_schema = {PARAMETER} AND referenced_table_name = {PARAMETER}"""
        return {TableName(*row) for row in self.execute_sql(sql, table)}

    def supports_transactions(self, table: TableName) -> bool:
        sql = f"""
            SELECT 1 FROM information_schema.tables JOIN information_schema.engines USING (engine)
            WHERE table_schema = {PARAMETER} AND table_name = {PARAMETER} AND transactions = 'NO'"""
        return not self.execute_sql(sql, table)

    def get_table_comment(self, table: TableName) -> str:
        sql = f"""
            SELECT table_comment FROM information_schema.tables
            WHERE table_schema = {PARAMETER} AND table_name = {PARAMETER}"""
        return "".join(comment for (comment,) in self.execute_sql(sql, table))

    def set_table_comment(self, table: TableName, comment: str) -> None:
        try:
            self.execute_sql(f"ALTER TABLE {self.quote_table(table)} COMMENT = {PARAMETER}", [comment])
        except exc.DBAPIError as error:  # publishing does not require the privilege ALTER
            if not (error.orig and error.orig.args[0] in _ACCESS_DENIED_CODES):
                raise

    def list_checks(self, table: TableName) -> list[str]:
        if not getattr(self._driver, "is_mariadb", False):
            return []
        sql = f"""
            SELECT check_clause FROM information_schema.check_constraints
            WHERE constraint_schema = {PARAMETER} AND table_name = {PARAMETER}"""
        return [check for (check,) in self.execute_sql(sql, table)]

    def check_name(self, name: str) -> None:
        super().check_name(name)
        if len(name) > _MAX_NAME_LENGTH or name[-1].isspace() or re.search("[\U00010000-\U0010ffff]", name):
            raise InputError(
                f"The name {name!r} is not valid in this database, where a name has at most {_MAX_NAME_LENGTH} "
                "characters, none above U+FFFF, and no trailing space."
            )

    def find_missing_privilege(self, table: TableName, statements: Sequence[str]) -> str | None:
        """PREPARE checks privileges, also those of roles, and runs nothing. It does not check ALTER TABLE."""
        relation = self.quote_table(table)
        name = self.quote_name(self.list_table_columns(table)[0].name if self.has_table(table) else "")
        sql_by_statement = {
            "CREATE": f"CREATE TABLE {relation} (id INTEGER)",
            "INSERT": f"INSERT INTO {relation} () VALUES ()",
            "UPDATE": f"UPDATE {relation} SET {name} = DEFAULT",
            "DELETE": f"DELETE FROM {relation}",
        }
        if not self._is_writable:  # a read-only transaction refuses to prepare these
            self.execute_sql("START TRANSACTION")
        for statement in filter(sql_by_statement.__contains__, statements):
            try:
                self.execute_sql(f"PREPARE grimp_probe FROM {PARAMETER}", [sql_by_statement[statement]])
            except exc.DBAPIError as error:
                if error.orig and error.orig.args[0] in _ACCESS_DENIED_CODES:
                    return f"the {statement} privilege"
        return None

    def check_column_values(self, values: pa.ChunkedArray, column: SqlColumn) -> None:
        super().check_column_values(values, column)
        character_set = re.search(r"CHARACTER SET (\w+) COLLATE \w+$", column.declaration or "")
        if pa.types.is_floating(values.type):
            check_values(pc.invert(pc.is_finite(values)), column, "NaN or infinity")
        elif is_text(values) and character_set and character_set[1] in _UNSUPPORTED_CHARACTERS:
            is_unsupported = pc.match_substring_regex(values, _UNSUPPORTED_CHARACTERS[character_set[1]])
            check_values(is_unsupported, column, f"characters outside {character_set[1]}")

    def get_sql_type(self, arrow_type: pa.DataType, is_indexed: bool) -> str:
        if is_indexed and get_type_family(arrow_type) in ("text", "uuid"):  # a join cannot use an index on LONGTEXT
            return f"VARCHAR({_MAX_INDEXED_LENGTH}) {_BINARY_COLLATION}"
        return super().get_sql_type(arrow_type, is_indexed)

    def describe_column(self, name: str, sql_type: str) -> SqlColumn:
        column = super().describe_column(name, sql_type)
        if alias := _STORAGE_TYPES.get(re.split(r"\W", sql_type)[0]):
            is_unsigned = "UNSIGNED" in sql_type and alias.startswith("int")
            return replace(column, storage_type=pa.type_for_alias("u" * is_unsigned + alias))
        return column

    def list_table_columns(self, table: TableName) -> list[SqlColumn]:
        # SQLAlchemy omits a collation that is the table's default, and leaves a backtick in a name doubled.
        sql = f"""
            SELECT column_name, CONCAT(column_type, ' CHARACTER SET ', character_set_name, ' COLLATE ', collation_name)
            FROM information_schema.columns WHERE table_schema = {PARAMETER} AND table_name = {PARAMETER}"""
        declaration_by_name, checks, columns = dict(self.execute_sql(sql, table)), self.list_checks(table), []
        for column in super().list_table_columns(table):
            name = column.name.replace("``", "`")
            column = replace(column, name=name, declaration=declaration_by_name.get(name))
            is_json = f"json_valid({self.quote_name(name)})" in checks  # MariaDB's JSON is LONGTEXT with this check
            columns.append(column.to_opaque() if is_json or str(column.sql_type).startswith("SET(") else column)
        return columns

    def build_select_item(self, column: SqlColumn) -> str:
        name = self.quote_name(column.name)
        # The server prints a FLOAT with six digits, which is fewer than it holds.
        return f"CAST({name} AS DOUBLE)" if str(column.sql_type).startswith("FLOAT") else name

    def create_index(self, table: TableName, index_name: str, names: Sequence[str]) -> None:
        column_by_name, parts = {column.name: column for column in self.list_table_columns(table)}, []
        for column in map(column_by_name.__getitem__, names[:_MAX_INDEX_COLUMN_COUNT]):
            is_long = (
                re.match(r"\w*(TEXT|BLOB)", str(column.sql_type)) or (column.max_length or 0) > _MAX_INDEXED_LENGTH
            )
            parts.append(self.quote_name(column.name) + (f"({_MAX_INDEXED_LENGTH})" if is_long else ""))
        self.execute_sql(
            f"CREATE INDEX {self.quote_name(index_name)} ON {self.quote_table(table)} ({', '.join(parts)})"
        )

    def build_exact_text(self, expression: str) -> str:
        return f"CAST(CONVERT({expression} USING utf8mb4) AS BINARY)"

    def update_matching_rows(self, relation: str, source: str, key: ColumnPairs, assignments: ColumnPairs) -> None:
        clause = ", ".join(f"t.{self.quote_name(t.name)} = s.{self.quote_name(s.name)}" for t, s in assignments)
        self.execute_sql(f"UPDATE {relation} AS t JOIN {source} AS s ON {self.build_join_condition(key)} SET {clause}")

    def delete_matching_rows(self, relation: str, source: str, key: ColumnPairs) -> None:
        self.execute_sql(f"DELETE t FROM {relation} AS t JOIN {source} AS s ON {self.build_join_condition(key)}")
