"""Rows whose partition changes, and keys that are unique only within a partition, for each kind of target."""

from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grimp_ops.connectors.base import PublishRequest, create_destination
from grimp_ops.connectors.moved_rows import resolve_moved_rows
from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards
from grimp_ops.profile.partition_bounds import select_window_rows
from grimp_ops.spec import Spec, Window
from grimp_ops.storage.records import compute_digest
from tests.support.warehouses import DIALECTS, DuckFile, SqliteFile


class Pipeline:
    """Publishes windows of a Parquet source without cleaning them. The ledger has an entry for every row."""

    def __init__(self, directory, target, database=None):
        self.directory, self.database = directory, database
        source, workdir = directory / "raw.parquet", directory / "work"
        self.spec = Spec(source=source, target=target, workdir=workdir, key="id", partition="day")
        (workdir / "table.store").mkdir(parents=True)

    def write_source(self, pairs):
        ids, days = [row_id for row_id, _ in pairs], [day and date(2027, 1, day) for _, day in pairs]
        pq.write_table(
            pa.table({"id": pa.array(ids, pa.int64()), "day": pa.array(days, pa.date32())}), self.spec.source
        )

    def publish_days(self, first_day, day_count=1, rows=None):
        window = Window(date(2027, 1, first_day), date(2027, 1, first_day + day_count))
        rows = select_window_rows(pq.read_table(self.spec.source) if rows is None else rows, window, self.spec)
        ledger = pa.Table.from_pylist([{"row": i, "action": "filled"} for i in range(len(rows))], LEDGER_SCHEMA)
        ledger = ledger.add_column(1, "id", rows["id"])
        fingerprint = compute_digest([rows.to_pylist(), window])
        request = PublishRequest("table", Shards([rows]), Shards([ledger]), {}, fingerprint, "run")
        destination = create_destination(self.spec, window)
        with resolve_moved_rows(destination, request, self.spec, window, is_rollback=False) as (request, _):
            destination.publish_table(request)

    def read_target(self):
        """Return the sorted pairs of id and day, after checking that the ledger lists exactly these rows."""
        if self.database:
            pairs, ledger_ids = (
                self.database.run_sql("SELECT id, day FROM clean"),
                self.database.run_sql("SELECT id FROM clean_changes"),
            )
            assert sorted(ledger_ids) == sorted((row_id,) for row_id, _ in pairs)
            return sorted((row_id, int(str(day)[-2:])) for row_id, day in pairs)
        pairs = []
        for path in Path(self.directory, "out").glob("2027*"):
            rows = arrow_csv.read_csv(path) if path.suffix == ".csv" else pq.read_table(path)
            ledger = pq.read_table(path.parent / "_changes" / f"{path.name.removesuffix('.parquet')}.parquet")
            assert ledger.select(["row", "id"]).to_pylist() == [
                {"row": i, "id": v} for i, v in enumerate(rows["id"].to_pylist())
            ]
            pairs += [(row["id"], row["day"].day) for row in rows.to_pylist()]
        return sorted(pairs)


@pytest.fixture(params=[*DIALECTS, "csv", "parquet"])
def pipeline(request, tmp_path):
    if request.param not in DIALECTS:
        return Pipeline(tmp_path, tmp_path / f"out/{{partition}}.{request.param}")
    files = {"sqlite": SqliteFile(tmp_path / "shop.db"), "duck": DuckFile(tmp_path / "shop.duckdb")}
    database = files.get(request.param) or request.getfixturevalue(request.param)
    return Pipeline(tmp_path, {"url": database.url, "table": "clean"}, database)


def test_resolve_moved_rows_keeps_only_copies_that_the_source_has(pipeline):
    pipeline.write_source([(1, 1), (2, 1), (3, 2), (4, 2)])
    pipeline.publish_days(1, 2)
    old_rows = pq.read_table(pipeline.spec.source)
    expected = [(1, 3), (2, 1), (3, 2), (3, 3), (4, 2), (5, 3)]  # 1 has moved, and 3 is in two partitions
    pipeline.write_source(expected)
    pipeline.publish_days(3)
    assert pipeline.read_target() == expected
    pipeline.publish_days(1, rows=old_rows)  # a snapshot from before the move
    assert pipeline.read_target() == expected


@pytest.mark.parametrize("retained_day_count", [1, 2, 3])
@pytest.mark.parametrize("pipeline", ["sqlite", "parquet"], indirect=True)
def test_resolve_moved_rows_keeps_daily_snapshots(pipeline, retained_day_count):
    pairs = [(row_id, day) for row_id in range(12) for day in (1, 2, 3)]
    for last_day in (1, 2, 3):
        pipeline.write_source([(row_id, day) for row_id, day in pairs if 0 <= last_day - day < retained_day_count])
        pipeline.publish_days(last_day)
    assert pipeline.read_target() == pairs


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 9)), min_size=2, max_size=4))
def test_publish_table_never_leaves_a_row_in_two_files(tmp_path_factory, publications):
    directory = tmp_path_factory.mktemp("files")
    pipeline = Pipeline(directory, directory / "out/{partition}.csv")
    day_by_id, expected = {row_id: 1 + row_id % 7 for row_id in range(21)}, {}
    for first_day, day_count, moved_id in publications:
        day_by_id[moved_id] = first_day
        pipeline.write_source(day_by_id.items())
        pipeline.publish_days(first_day, day_count)
        expected |= {row_id: day for row_id, day in day_by_id.items() if 0 <= day - first_day < day_count}
        assert pipeline.read_target() == sorted(expected.items())
