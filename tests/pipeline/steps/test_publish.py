import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grimp_ops.connectors.files.connector import FileDestination
from grimp_ops.errors import GrimpError, InputError
from grimp_ops.pipeline import STEPS, Run, run_all, run_step
from grimp_ops.spec import Spec, Window

SQLITE_TARGET = {"url": "sqlite:///out.db", "table": "clean"}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_run(target, run_id, row_count, partition=None):
    """Write a source with `row_count` rows, which alternate between two days."""
    days = [f"2027-01-{13 + index % 2}" for index in range(row_count)]
    pq.write_table(pa.table({"id": range(row_count), "day": days}), "in.parquet")
    spec = Spec(source="in.parquet", target=target, key="id", partition=partition and "day")
    return Run(spec, run_id=run_id, window=partition and Window.parse(partition))


def count_published_rows(target):
    if isinstance(target, str):
        return pq.read_metadata(target).num_rows
    with closing(sqlite3.connect("out.db")) as connection:
        return connection.execute("SELECT count(*) FROM clean").fetchone()[0]


@pytest.mark.parametrize("target", ["out.parquet", SQLITE_TARGET], ids=["file", "sql"])
def test_publish_keeps_rows_of_newer_run(target):
    older = create_run(target, "monday", 4)
    run_all(older)
    run_all(create_run(target, "tuesday", 8))
    with pytest.raises(GrimpError, match="newer snapshot"):
        run_all(older)
    assert count_published_rows(target) == 8


def test_publish_counts_cached_publication_as_newer():
    run_all(create_run("out.parquet", "monday", 4))
    delayed = create_run("out.parquet", "tuesday", 8)
    for step in STEPS[:-1]:
        run_step(delayed, step)
    assert run_all(create_run("out.parquet", "wednesday", 4)).steps[-1].cached
    with pytest.raises(GrimpError, match="newer snapshot"):
        run_step(delayed, "publish")
    assert count_published_rows("out.parquet") == 4


def test_publish_accepts_older_run_with_equal_rows():
    older = create_run("out.parquet", "monday", 4)
    run_all(older)
    run_all(create_run("out.parquet", "tuesday", 4))
    Path("out.changes.parquet").unlink()
    run_all(older)
    assert Path("out.changes.parquet").exists()


def test_publish_orders_only_overlapping_partitions():
    first_day = create_run(SQLITE_TARGET, "first", 4, "2027-01-13")
    for step in STEPS[:-1]:
        run_step(first_day, step)
    run_all(create_run(SQLITE_TARGET, "second", 4, "2027-01-14"))
    run_step(first_day, "publish")
    assert count_published_rows(SQLITE_TARGET) == 4
    run_all(create_run(SQLITE_TARGET, "month", 8, "2027-01"))
    with pytest.raises(GrimpError, match="newer snapshot"):
        run_step(first_day, "publish")
    assert count_published_rows(SQLITE_TARGET) == 8


def test_check_table_refuses_before_training_in_dry_run(monkeypatch):
    def refuse_table(self, table, source_metadata, is_cleaned):
        raise InputError(f"Refused {table.num_rows} rows.")

    run = create_run("out.parquet", None, 4)
    monkeypatch.setattr(FileDestination, "check_table", refuse_table)
    with pytest.raises(InputError, match="Refused 4 rows"):
        run_all(Run(run.spec, dry_run=True))
    assert not list(Path().glob(".grimp/*/train"))
