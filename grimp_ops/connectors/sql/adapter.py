"""The operations that reading and publishing need from a database, with standard SQL as their default."""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
from sqlalchemy import URL
from upath import UPath

from grimp_ops.connectors.base import DatasetId, identify_path
from grimp_ops.connectors.sql.query_analysis import TableReference, extract_view_query, find_references
from grimp_ops.connectors.sql.types import TEMPORAL_FAMILIES, SqlColumn, get_type_family
from grimp_ops.errors import InputError
from grimp_ops.spec.endpoints import split_table_name

PARAMETER = "\0"  # the placeholder of a bound value: no identifier and no query can contain it
LOCK_TIMEOUT_SECONDS = 600  # how long to wait for another publisher

type Batches = Generator[pa.Table]
type ColumnPairs = Sequence[tuple[SqlColumn, SqlColumn]]  # a column of the relation `t`, and one of `s`

# These are stored in users' databases: never change them.
_TABLE_MARKER = "made by grimp-ops"
TARGET_MARKER = "written by grimp-ops"  # on a target that the user has created


class TableName(NamedTuple):
    schema: str
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


@dataclass(frozen=True)
class Selection:
    """The rows of a table or subquery: the FROM and WHERE clauses, and their bound values."""

    relation: str
    condition: str = "1 = 1"
    parameters: tuple[Any, ...] = ()

    @property
    def sql(self) -> str:
        return f"FROM {self.relation} WHERE {self.condition}"

    def add_condition(self, condition: str) -> Selection:
        return Selection(self.relation, f"{self.condition} AND ({condition})", self.parameters)


@dataclass(frozen=True)
class DriverErrorInfo:
    message: str  # contains no cell value
    is_transient: bool = False


class SqlAdapter(ABC):
    """One connection, in one transaction."""

    dialect: str
    default_schema: str
    sql_type_by_family: Mapping[str, str]  # see `get_type_family`
    max_column_count: ClassVar[int | None] = None
    has_transactional_ddl: ClassVar[bool] = True
    has_case_sensitive_columns: ClassVar[bool] = False
    # A constant CHECK on a table that we create distinguishes it from a later one with the same name and columns.
    marks_created_tables: ClassVar[bool] = False
    insert_option: ClassVar[str] = ""  # between the column list and the SELECT of an INSERT

    @abstractmethod
    def __init__(self, url: URL, is_writable: bool) -> None:
        """Begin the transaction. Unless `is_writable`, a database file that does not exist is an empty database."""

    @classmethod
    @abstractmethod
    def describe_error(cls, error: Exception) -> DriverErrorInfo | None:
        """Return None if `error` is not the driver's."""

    @abstractmethod
    def execute_sql(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def commit_transaction(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Close the connection, and roll back what was not committed."""

    @abstractmethod
    def get_database_id(self) -> str:
        """Return a text that is equal for every URL of this database."""

    @abstractmethod
    def list_schemas(self) -> list[str]: ...

    @abstractmethod
    def list_tables(self, schema: str) -> list[str]:
        """Return the names of the tables and views in `schema`."""

    @abstractmethod
    def get_view_definition(self, table: TableName) -> str | None:
        """Return None if `table` is not a view."""

    @abstractmethod
    def list_query_columns(self, relation: str) -> list[SqlColumn]: ...

    @abstractmethod
    def list_table_columns(self, table: TableName) -> list[SqlColumn]: ...

    @abstractmethod
    def describe_column(self, name: str, sql_type: str) -> SqlColumn:
        """Return the column that CREATE TABLE would define with `sql_type`."""

    @abstractmethod
    def read_batches(self, selection: Selection, columns: Sequence[SqlColumn], order_clause: str) -> Batches:
        """Yield at least one batch, all of one schema. The row order is repeatable without `order_clause` too."""

    @abstractmethod
    def load_batches(self, relation: str, batches: Iterator[pa.Table], names: Sequence[str]) -> None: ...

    @abstractmethod
    def compute_checksum(self, selection: Selection) -> str:
        """Return a text that changes when a row of `selection` is inserted, deleted or updated."""

    # Names

    def quote_name(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def quote_names(self, names: Sequence[str]) -> str:
        return ", ".join(map(self.quote_name, names))

    def quote_table(self, table: TableName) -> str:
        return ".".join(map(self.quote_name, table))

    def fold_name(self, name: str) -> str:
        """Return the name under which to create what the user calls `name`."""
        return name

    def resolve_table(self, text: str, default_schema: str | None = None) -> TableName:
        """Return the table that `text` names, whether or not it exists. Letter case only breaks ties."""
        schema, name = split_table_name(text)
        schema = self.match_name(schema, self.list_schemas()) if schema else default_schema or self.find_schema(name)
        return TableName(schema, self.match_name(name, self.list_tables(schema)))

    def match_name(self, name: str, known_names: Sequence[str]) -> str:
        matches = [known for known in known_names if known.casefold() == name.casefold()]
        return name if name in matches else matches[0] if len(matches) == 1 else self.fold_name(name)

    def find_schema(self, table_name: str) -> str:
        """Return the schema to which the unqualified `table_name` refers."""
        return self.default_schema

    def build_subquery(self, query: str) -> str:
        return f"(\n{query}\n) AS source"  # the line break ends a trailing comment

    # Datasets

    def identify_tables(self, reference: TableReference, tables: set[TableName]) -> set[DatasetId]:
        """Return the ids of the datasets that `reference` names. `tables` are its matches in this database."""
        return {DatasetId(self.get_database_id(), str(table)) for table in tables}

    def list_referenced_datasets(self, query: str) -> set[DatasetId]:
        """Return the datasets that `query` reads, also through views and functions."""
        datasets: set[DatasetId] = set()
        schemas, list_tables = self.list_schemas(), cache(self.list_tables)
        list_definitions = cache(self.list_function_definitions)
        pending, visited = [(query, self.default_schema)], set[TableName]()
        while pending:
            sql, own_schema = pending.pop()
            references = find_references(sql, self.dialect)
            for function in references.functions:
                pending += [(definition, own_schema) for definition in list_definitions().pop(function, [])]
            for reference in references.tables:
                # A qualifier that is not a schema may be a catalog.
                candidates = [schema for schema in schemas if schema.casefold() == reference.schema.casefold()]
                tables = {
                    TableName(schema, name)
                    for schema in candidates or {own_schema, self.find_schema(reference.name)}
                    if (name := self.match_name(reference.name, list_tables(schema))) in list_tables(schema)
                }
                datasets |= self.identify_tables(reference, tables)
                for table in tables - visited:
                    visited.add(table)
                    if definition := self.get_view_definition(table):
                        pending.append((extract_view_query(definition, self.dialect), table.schema))
        return datasets

    def list_table_datasets(self, table: TableName) -> set[DatasetId]:
        return self.list_referenced_datasets(f"SELECT * FROM {self.quote_table(table)}")

    def list_function_definitions(self) -> dict[str, list[str]]:
        """Return the bodies of the user-defined functions, by their lower-case name."""
        return {}

    # Properties of tables

    def has_table(self, table: TableName) -> bool:
        return table.name in self.list_tables(table.schema)

    def has_rows(self, selection: Selection) -> bool:
        return bool(self.execute_sql(f"SELECT 1 {selection.sql} LIMIT 1", selection.parameters))

    def get_table_signature(self, table: TableName) -> str:
        """Return a text that distinguishes `table` from another of its name. A new column only appends to it."""
        is_marked = self.has_marker(table)
        names = [self.quote_name(column.name) for column in self.list_table_columns(table)]
        return "".join(f"{part};" for part in [_TABLE_MARKER] * is_marked + names)

    def matches_signature(self, table: TableName, signature: str) -> bool:
        """`table` may have got its marker and new columns since it had `signature`."""
        current = self.get_table_signature(table)
        return current.startswith(signature) or (
            TARGET_MARKER in self.get_table_comment(table) and current.partition(";")[2].startswith(signature)
        )

    def has_marker(self, table: TableName) -> bool:
        is_ours = self.marks_created_tables and any(_TABLE_MARKER in check for check in self.list_checks(table))
        return is_ours or TARGET_MARKER in self.get_table_comment(table)

    def get_table_comment(self, table: TableName) -> str:
        return ""

    def set_table_comment(self, table: TableName, comment: str) -> None:
        """Store `comment` so that it is dropped with `table`. An adapter whose tables have an id needs none."""
        return

    def list_checks(self, table: TableName) -> list[str]:
        """Return the text of the CHECK constraints of `table`. An adapter may add those of other kinds."""
        return []

    def has_constraints(self, table: TableName) -> bool:
        """Return whether `table` has a key, a unique index, a foreign key or a CHECK other than our marker."""
        return any(_TABLE_MARKER not in check for check in self.list_checks(table))

    def check_deferred_constraints(self) -> None:
        """Raise the error that a commit would raise for a deferred constraint."""
        return

    def list_cascading_tables(self, table: TableName) -> set[TableName]:
        """Return the tables, `table` included, whose rows a foreign key changes when rows of `table` are deleted."""
        return set()

    def supports_transactions(self, table: TableName) -> bool:
        return True

    def supports_direct_load(self, table: TableName) -> bool:
        """Return whether `load_batches` can write into `table` without blocking readers, so needs no staging table."""
        return False

    # Preconditions

    def check_name(self, name: str) -> None:
        """Raise InputError if `name` is not a valid identifier, or would be truncated."""
        if not name or PARAMETER in name:
            raise InputError(f"The name {name!r} is empty or contains a NUL character, so it is not valid in SQL.")

    def find_missing_privilege(self, table: TableName, statements: Sequence[str]) -> str | None:
        """Describe what the user lacks to run `statements` on `table`, such as CREATE, ALTER or INSERT."""
        return None

    def check_column_values(self, values: pa.ChunkedArray, column: SqlColumn) -> None:
        """Raise InputError if `column` would reject or change one of `values`, although their types match."""
        return

    # Types

    def supports_type(self, sql_type: str) -> bool:
        return True

    def get_sql_type(self, arrow_type: pa.DataType, is_indexed: bool) -> str:
        digits = {name: getattr(arrow_type, name, None) for name in ("precision", "scale")}
        sql_type = self.sql_type_by_family.get(get_type_family(arrow_type), self.sql_type_by_family["text"])
        return sql_type.format(**digits)

    def mark_unrepresentable_columns(self, selection: Selection, columns: Sequence[SqlColumn]) -> list[SqlColumn]:
        """Return `columns`, each made opaque if it holds a value that its Arrow type cannot represent."""
        conditions = {c.name: condition for c in columns if (condition := self.build_unrepresentable_condition(c))}
        names = set()
        if conditions and self.has_rows(selection.add_condition(" OR ".join(conditions.values()))):
            names = {name for name, sql in conditions.items() if self.has_rows(selection.add_condition(sql))}
        return [column.to_opaque() if column.name in names else column for column in columns]

    def build_unrepresentable_condition(self, column: SqlColumn) -> str | None:
        """Return the condition for 'infinity', or a year outside 1 to 9999."""
        if column.arrow_type is None or (family := get_type_family(column.arrow_type)) not in TEMPORAL_FAMILIES:
            return None
        name, zone = self.quote_name(column.name), "+00" if family == "instant" else ""
        return f"{name} < '0001-01-01 00:00:00{zone}' OR {name} > '9999-12-31 23:59:59.999999{zone}'"

    # Writing

    def acquire_lock(self, name: str) -> None:
        """Wait until no other publisher holds the lock `name`, and hold it until the connection closes."""
        return

    def create_schema(self, schema: str) -> None:
        self.execute_sql(f"CREATE SCHEMA {self.quote_name(schema)}")

    def create_table(self, table: TableName, sql_type_by_column: Mapping[str, str]) -> None:
        columns = ", ".join(f"{self.quote_name(name)} {sql_type}" for name, sql_type in sql_type_by_column.items())
        marker = f", CHECK ('{_TABLE_MARKER}' <> '')" if self.marks_created_tables else ""
        self.execute_sql(f"CREATE TABLE {self.quote_table(table)} ({columns}{marker})")

    def mark_table(self, table: TableName) -> None:
        """Make `table` distinguishable from a later one with the same name and columns."""
        if not self.has_marker(table):
            self.set_table_comment(table, f"{self.get_table_comment(table)} ({TARGET_MARKER})".lstrip())

    def create_index(self, table: TableName, index_name: str, names: Sequence[str]) -> None:
        """Create an index, if this database would otherwise scan the whole table for each partition."""
        return

    def enable_row_changes(self, table: TableName) -> None:
        """Run the DDL that `table` needs before DELETE or UPDATE can succeed."""
        return

    def create_staging_table(self, name: str, template: TableName, names: Sequence[str]) -> str:
        """Create an empty temporary table with the columns `names` of `template`, and return its quoted name."""
        query = f"SELECT {self.quote_names(names)} FROM {self.quote_table(template)} WHERE 1 = 0"
        self.execute_sql(f"CREATE TEMPORARY TABLE {self.quote_name(name)} AS {query}")
        return self.quote_name(name)

    def has_collation(self, column: SqlColumn) -> bool:
        return column.arrow_type == pa.string() and bool(re.search("(?i)char|text|name", str(column.sql_type)))

    def build_exact_text(self, expression: str) -> str:
        """Return `expression` in a form whose comparison ignores the column's collation."""
        return expression

    def list_join_operands(self, key: ColumnPairs, aliases: tuple[str, str] = ("t.", "s.")) -> list[tuple[str, str]]:
        """Return the pairs of expressions that are equal if and only if two rows have the same `key`."""
        operands = []
        for left_column, right_column in key:
            left, right = (
                a + self.quote_name(c.name) for a, c in zip(aliases, (left_column, right_column), strict=True)
            )
            operands.append((left, right))  # can use an index, but a collation may equate 'K1' and 'k1'
            if self.has_collation(left_column):
                operands.append((self.build_exact_text(left), self.build_exact_text(right)))
        return operands

    def build_join_condition(self, key: ColumnPairs) -> str:
        return " AND ".join(f"{left} = {right}" for left, right in self.list_join_operands(key))

    def update_matching_rows(self, relation: str, source: str, key: ColumnPairs, assignments: ColumnPairs) -> None:
        """Set columns of `relation` to those of the row of `source` that has the same `key`."""
        clause = ", ".join(f"{self.quote_name(t.name)} = s.{self.quote_name(s.name)}" for t, s in assignments)
        self.execute_sql(
            f"UPDATE {relation} AS t SET {clause} FROM {source} AS s WHERE {self.build_join_condition(key)}"
        )

    def delete_matching_rows(self, relation: str, source: str, key: ColumnPairs) -> None:
        """Delete the rows of `relation` for which `source` has a row with the same `key`."""
        left, right = (", ".join(side) for side in zip(*self.list_join_operands(key, ("", "s.")), strict=True))
        self.execute_sql(f"DELETE FROM {relation} WHERE ({left}) IN (SELECT {right} FROM {source} AS s)")


def get_file_database_id(path: Path) -> str:
    return str(identify_path(UPath(path)))


def replace_placeholders(sql: str, placeholder: str) -> str:
    """Replace each PARAMETER with the driver's `placeholder`. If that contains %, escape every other %."""
    return (sql.replace("%", "%%") if "%" in placeholder else sql).replace(PARAMETER, placeholder)


def group_definitions(rows: Sequence[tuple[Any, ...]]) -> dict[str, list[str]]:
    """Return the result of `list_function_definitions`, from rows of a name and a body."""
    definitions: dict[str, list[str]] = {}
    for name, body in rows:
        definitions.setdefault(name.casefold(), []).append(body or "")
    return definitions
