"""Reads the keys and foreign keys that a database declares, and proposes others from its values."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy

from grimp_ops.connectors.sql.adapter import PARAMETER, SqlAdapter, TableName
from grimp_ops.connectors.sql.connection import open_adapter
from grimp_ops.errors import InputError, suggest_name
from grimp_ops.spec import Database
from grimp_ops.spec.foreign_keys import ForeignKey

# Heuristics.
_SAMPLE_VALUE_COUNT = 1000
_MIN_CONTAINED_FRACTION = 0.9  # of a column's distinct values that are keys of the parent
_MIN_UNNAMED_VALUE_COUNT = 10  # distinct texts that suggest a foreign key whatever its name
_OWN_TABLE_PATTERN = re.compile(r"_clean(_|$)|^_?grimp_", re.IGNORECASE)


class Catalog(NamedTuple):
    tables: dict[str, TableName]
    keys: dict[str, list[str]]
    declared_foreign_keys: list[ForeignKey]
    proposed_foreign_keys: list[ForeignKey]


def read_catalog(url: str, names: Sequence[str]) -> Catalog:
    """Describe the tables `names`, by default those of the default schema."""
    database = Database.model_validate({"url": url, "query": "SELECT 1"})
    with open_adapter(database) as adapter:
        default_names = sorted(adapter.list_tables(adapter.default_schema))
        selected = [adapter.resolve_table(name) for name in names]
        selected = selected or [
            TableName(adapter.default_schema, n) for n in default_names if not _OWN_TABLE_PATTERN.search(n)
        ]
        for table in selected:
            if not adapter.has_table(table):
                raise InputError(
                    f"There is no table {table} in {database.address}.{suggest_name(table.name, default_names)}"
                )
        tables = {table.name: table for table in selected}
        if not tables or len(tables) < len(set(selected)):
            raise InputError(f"Name tables of {database.address} with --select. Their names must be distinct.")
        read_constraints = _read_duckdb_constraints if adapter.dialect == "duckdb" else _inspect_constraints
        keys, declared = {}, []
        for name, table in tables.items():
            key, references = read_constraints(adapter, database, table)
            keys[name] = key or _find_key(adapter, table)
            declared += [reference for reference in references if reference.parent in tables]
        return Catalog(tables, keys, declared, list(_propose_foreign_keys(adapter, tables, keys, declared)))


def _read_duckdb_constraints(adapter: SqlAdapter, _: Database, table: TableName) -> tuple[list[str], list[ForeignKey]]:
    rows = adapter.execute_sql(
        "SELECT constraint_type, constraint_column_names, referenced_table, referenced_column_names FROM "
        f"duckdb_constraints() WHERE schema_name = {PARAMETER} AND table_name = {PARAMETER}",
        table,
    )
    return next((row[1] for row in rows if row[0] == "PRIMARY KEY"), []), [
        ForeignKey(table=table.name, columns=columns, parent=parent, parent_columns=parent_columns)
        for constraint_type, columns, parent, parent_columns in rows
        if constraint_type == "FOREIGN KEY"
    ]


def _inspect_constraints(
    adapter: SqlAdapter, database: Database, table: TableName
) -> tuple[list[str], list[ForeignKey]]:
    url = sqlalchemy.make_url(database.build_connection_url())
    url = url.set(drivername="postgresql+psycopg") if adapter.dialect.startswith("postgres") else url
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        inspector = sqlalchemy.inspect(connection)
        return inspector.get_pk_constraint(table.name, table.schema)["constrained_columns"], [
            ForeignKey(
                table=table.name,
                columns=tuple(fields["constrained_columns"]),
                parent=fields["referred_table"],
                parent_columns=tuple(fields["referred_columns"]),
            )
            for fields in inspector.get_foreign_keys(table.name, table.schema)
        ]


def _find_key(adapter: SqlAdapter, table: TableName) -> list[str]:
    """Return the first column if it is unique and complete."""
    name, key_type = next(iter(_read_key_types(adapter, table).items()))
    if key_type is None:
        return []
    sql = f"SELECT count(*), count(DISTINCT {adapter.quote_name(name)}) FROM {adapter.quote_table(table)}"
    ((row_count, distinct_count),) = adapter.execute_sql(sql)
    return [name] if row_count == distinct_count > 0 else []


def _propose_foreign_keys(
    adapter: SqlAdapter, tables: dict[str, TableName], keys: dict[str, list[str]], declared: Sequence[ForeignKey]
) -> Iterator[ForeignKey]:
    """Any small integers lie in a serial key, so an integer column must also be named after its parent."""
    families = {name: _read_key_types(adapter, table) for name, table in tables.items()}
    used = {(key.table, column) for key in declared for column in key.columns}
    for parent, (key_name,) in ((name, key) for name, key in keys.items() if len(key) == 1):
        stem = re.sub(r"^(dim|stg|raw)_|(ies|es|s|y)$", "", parent.casefold())
        for name in tables:
            for column, family in families[name].items():
                if (
                    not family
                    or family != families[parent][key_name]
                    or (name, column) in used
                    or keys[name] == [column]
                ):
                    continue
                is_named = stem in column.casefold() or column.casefold() == key_name.casefold() != "id"
                if not (is_named or family is str):
                    continue
                own, other = adapter.quote_name(column), adapter.quote_name(key_name)
                values = f"SELECT DISTINCT {own} FROM {adapter.quote_table(tables[name])} WHERE {own} IS NOT NULL"
                ((value_count, match_count),) = adapter.execute_sql(
                    f"SELECT count(*), count(p.{other}) FROM ({values} LIMIT {_SAMPLE_VALUE_COUNT}) AS c "
                    f"LEFT JOIN {adapter.quote_table(tables[parent])} AS p ON c.{own} = p.{other}"
                )
                if match_count >= max(
                    1 if is_named else _MIN_UNNAMED_VALUE_COUNT, _MIN_CONTAINED_FRACTION * value_count
                ):
                    used.add((name, column))
                    yield ForeignKey(table=name, columns=(column,), parent=parent, parent_columns=(key_name,))


def _read_key_types(adapter: SqlAdapter, table: TableName) -> dict[str, type | None]:
    """Return `int`, `str` or None for each column. The values decide, because SQLite's declared types need not hold."""
    names = [column.name for column in adapter.list_table_columns(table)]
    sql = f"SELECT {adapter.quote_names(names)} FROM {adapter.quote_table(table)} LIMIT {_SAMPLE_VALUE_COUNT}"
    rows = adapter.execute_sql(sql)
    types = [{type(row[index]) for row in rows if row[index] is not None} for index in range(len(names))]
    return {name: found.pop() if found in ({int}, {str}) else None for name, found in zip(names, types, strict=True)}
