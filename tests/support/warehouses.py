"""The four tested databases behind one interface, and helpers that read and publish tables."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from grimp_ops.connectors.base import PublishRequest, check_empty_extract
from grimp_ops.connectors.sql.connector import SqlDestination, SqlSource
from grimp_ops.data.schemas import LEDGER_SCHEMA, get_ledger_key_name
from grimp_ops.data.shards import Shards
from grimp_ops.spec import Database, Spec, Window
from grimp_ops.storage.records import compute_digest

DIALECTS = ["postgres", "duck", "sqlite", "mariadb"]


@dataclass(frozen=True)
class SqliteFile:
    path: Path

    @property
    def url(self):
        return f"sqlite:///{self.path}"

    def run_sql(self, statement):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()


@dataclass(frozen=True)
class DuckFile:
    path: Path

    @property
    def url(self):
        return f"duckdb:///{self.path}"

    def run_sql(self, statement):
        with duckdb.connect(self.path) as connection:
            return connection.execute(statement).fetchall()


@pytest.fixture
def duck(tmp_path):
    return DuckFile(tmp_path / "raw.duckdb")


@pytest.fixture
def sqlite(tmp_path):
    return SqliteFile(tmp_path / "shop.db")


@pytest.fixture(params=DIALECTS)
def database(request):
    return request.getfixturevalue(request.param)


def read_rows(database, table=None, query=None, day=None, **spec_keys):
    """Return the rows and the source's metadata."""
    source = SqlSource(Database(url=database.url, table=table, query=query), Spec(**spec_keys))
    with source.open_snapshot(day and Window.parse(day)) as snapshot:
        return pa.concat_tables(snapshot.batches), snapshot.metadata


def build_publication(database, rows, table="clean", day=None, metadata=None, **spec_keys):
    """Return a destination, and a request of two shards whose ledger has an entry for every row."""
    spec = Spec(**spec_keys)
    entries = [{"row": row, "column": "any", "action": "flagged"} for row in range(len(rows))]
    ledger = pa.Table.from_pylist(entries, LEDGER_SCHEMA)
    for index, name in enumerate(spec.key, 1):
        ledger = ledger.add_column(index, get_ledger_key_name(name), rows[name])
    shards = [Shards([whole.slice(0, len(rows) // 2), whole.slice(len(rows) // 2)]) for whole in (rows, ledger)]
    destination = SqlDestination(Database(url=database.url, table=table), spec, day and Window.parse(day))
    fingerprint = compute_digest(
        [[column.to_string(window=len(rows) + 1, element_size_limit=999) for column in rows.columns], day]
    )
    return destination, PublishRequest(spec.name, *shards, metadata or {}, fingerprint, "run")


def publish_rows(database, rows, *arguments, **spec_keys):
    """Publish `rows` as the `publish` step does, and return the notes."""
    destination, request = build_publication(database, rows, *arguments, **spec_keys)
    check_empty_extract(destination, request, destination.spec, destination.window)
    return destination.publish_table(request).notes
