"""The generic adapter on SQLite, behind a dialect that has Snowflake's name and its upper-case identifiers."""

import sqlite3
from pathlib import Path
from types import SimpleNamespace

import pytest
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite

from grimp_ops.connectors.sql.adapter import TableName
from grimp_ops.connectors.sql.connection import open_adapter
from grimp_ops.connectors.sql.connector import SqlSource
from grimp_ops.spec import Database, Spec
from tests.support.warehouses import SqliteFile, read_rows


class UpperCaseDialect(SQLiteDialect_pysqlite):
    name = "snowflake"
    requires_name_normalize = True
    supports_statement_cache = False

    def connect(self, path, **options):
        connection = sqlite3.connect(path)
        connection.create_function("current_database", 0, lambda: Path(path).stem.upper())
        return connection

    def get_table_names(self, *arguments, **options):
        return list(map(self.normalize_name, super().get_table_names(*arguments, **options)))

    def get_columns(self, *arguments, **options):
        return [c | {"name": self.normalize_name(c["name"])} for c in super().get_columns(*arguments, **options)]


@pytest.fixture
def urls(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.impls, "snowflake", lambda: UpperCaseDialect)
    for name in ("raw", "mart"):
        SqliteFile(tmp_path / name).run_sql('CREATE TABLE ORDERS AS SELECT 1 AS ID, 2 AS "Mixed"')
    return {name: f"snowflake:///{tmp_path / name}" for name in ("raw", "mart")}


def test_resolve_table_returns_denormalized_names(urls):
    with open_adapter(Database(url=urls["raw"], table="orders")) as adapter:
        assert adapter.quote_table(adapter.resolve_table("main.orders")) == '"MAIN"."ORDERS"'
        assert adapter.resolve_table("clean") == TableName("MAIN", "CLEAN")
    for source in ({"table": "orders"}, {"query": "SELECT * FROM orders"}):
        assert read_rows(SimpleNamespace(url=urls["raw"]), **source)[0].column_names == ["ID", "Mixed"]


def test_list_datasets_distinguishes_databases(urls):
    def list_datasets(name, **source):
        return SqlSource(Database(url=urls[name], **source), Spec()).list_datasets()

    assert not list_datasets("raw", table="orders") & list_datasets("mart", table="orders")
    assert list_datasets("raw", query="SELECT * FROM mart.main.orders") == list_datasets("mart", table="orders")
