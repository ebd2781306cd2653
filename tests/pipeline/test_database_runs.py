"""Whole runs against real databases."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from grimp_ops.errors import InputError, TransientError
from grimp_ops.pipeline import Run, collect_garbage, run_all, run_step
from grimp_ops.spec import Spec
from tests.support.partitions import ROW_COUNT, build_sales_spec, build_window, generate_sales, run_partition
from tests.support.runs import list_executed_steps
from tests.support.servers import wait_until
from tests.support.warehouses import DuckFile, publish_rows, read_rows


def build_database_spec(directory, database, **spec_keys):
    tables = {"source": "raw.sales", "target": "clean.sales"}
    return build_sales_spec(
        directory, **{endpoint: {"url": database.url, "table": name} for endpoint, name in tables.items()} | spec_keys
    )


def load_partition(database, day_index, rows):
    publish_rows(
        database,
        rows,
        "raw.sales",
        day=str(build_window(day_index)),
        partition="day",
        publish={"allow_overwrite": True},
    )


def test_run_all_handles_thirty_partitions_with_drift_and_schema_changes(postgres, tmp_path):
    spec, training_notes, expected_cities = build_database_spec(tmp_path, postgres, retrain={"max_age_days": 9}), {}, {}
    for day_index in range(30):
        region = int(day_index >= 5)
        rows = generate_sales(day_index, region=region)
        expected_cities |= dict(
            zip(
                *generate_sales(day_index, region=region, null_fraction=0).select(["id", "city"]).to_pydict().values(),
                strict=True,
            )
        )
        if day_index >= 8:
            rows = rows.append_column("channel", [["web", "shop"] * (ROW_COUNT // 2)])
        if day_index == 22:
            postgres.run_sql("ALTER TABLE raw.sales DROP COLUMN channel")
        load_partition(postgres, day_index, rows.drop_columns("channel") if day_index >= 22 else rows)
        result = run_all(Run(spec, window=build_window(day_index)))
        notes = " ".join(result.notes)
        training_notes |= {day_index: notes} if "Trained" in notes else {}
        assert ("'channel' is new" in notes) == (8 <= day_index <= 15)
        if day_index % 10 == 9:
            collect_garbage(spec, keep_days=0)
    reasons = {0: "none yet", 5: "unseen values", 15: "max_age_days", 22: "'channel' was removed"}
    assert list(training_notes) == list(reasons)
    assert all(
        reasons[day_index] in training_notes[day_index]
        and f"{(day_index + 1) * ROW_COUNT:,} rows" in training_notes[day_index]
        for day_index in reasons
    )
    assert dict(postgres.run_sql("SELECT id, city FROM clean.sales")) == expected_cities
    filled_query = """SELECT count(*) FROM clean.sales_changes l JOIN clean.sales c USING (id)
                WHERE l."column" = 'city' AND l.action = 'filled' AND l.new_value = c.city"""
    assert postgres.run_sql(filled_query) == postgres.run_sql("SELECT count(*) FROM raw.sales WHERE city IS NULL")
    backfill = run_all(Run(spec, window=build_window(27)))
    assert "train" not in list_executed_steps(backfill) and "already holds" in backfill.notes[-1]
    assert not [
        file for file in tmp_path.rglob("*") if file.is_file() and postgres.password.encode() in file.read_bytes()
    ]


def test_run_step_loses_no_rows_when_server_stops_during_publish(postgres_server, postgres, tmp_path):
    spec = build_database_spec(tmp_path, postgres)
    load_partition(postgres, 0, generate_sales(0))
    run_all(Run(spec))
    before = [postgres.run_sql(f"SELECT * FROM clean.{table} ORDER BY id") for table in ("sales", "sales_changes")]
    load_partition(postgres, 1, generate_sales(1))
    run, _ = run_partition(spec, None, None, "validate")

    def is_blocked_on_ledger():
        return postgres.run_sql(
            "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'relation' AND query LIKE 'DELETE%%'"
        )

    # The target's rows are deleted before the ledger's, which this lock blocks.
    blocker = postgres.connect(autocommit=False)
    blocker.execute("LOCK clean.sales_changes IN SHARE MODE")
    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(run_step, run, "publish")
        try:
            wait_until(is_blocked_on_ledger)
        finally:
            postgres_server.stop()
            blocker.close()
            postgres_server.start()
    assert isinstance(publishing.exception(), TransientError)
    assert [
        postgres.run_sql(f"SELECT * FROM clean.{table} ORDER BY id") for table in ("sales", "sales_changes")
    ] == before
    run_step(run, "publish")
    assert postgres.run_sql("SELECT count(*), count(city) FROM clean.sales") == [(2 * ROW_COUNT, 2 * ROW_COUNT)]


def test_run_all_caches_reordered_rows_and_preserves_opaque_columns(postgres, tmp_path):
    load_partition(postgres, 0, generate_sales(0))
    postgres.run_sql(
        """ALTER TABLE raw.sales ADD extra jsonb, ADD tags text[], ADD until timestamptz DEFAULT 'infinity';
           UPDATE raw.sales SET extra = '{"a": "N/A"}', tags = ARRAY[zip] WHERE id > 9"""
    )
    spec = build_database_spec(tmp_path, postgres, fill="all")
    run_all(Run(spec))
    format_opaque_query = "SELECT id, extra::text, tags, until::text FROM {}.sales ORDER BY id".format
    assert postgres.run_sql(format_opaque_query("clean")) == postgres.run_sql(format_opaque_query("raw"))
    postgres.run_sql("UPDATE raw.sales SET id = id WHERE id < 50")
    assert not list_executed_steps(run_all(Run(spec)))
    postgres.run_sql("DELETE FROM clean.sales WHERE id = 3")
    assert list_executed_steps(run_all(Run(spec))) == ["publish"]
    with pytest.raises(InputError, match="is the source"):
        run_all(Run(build_database_spec(tmp_path, postgres, target=spec.source)))


def test_run_all_uses_default_database_and_file_target(tmp_path):
    load_partition(DuckFile(tmp_path / "warehouse.duckdb"), 0, generate_sales(0))
    (tmp_path / "sales.yaml").write_text(
        "{source: {table: raw.sales}, target: {table: clean.sales}, model: {epochs: 2}}"
    )
    spec = Spec.load(tmp_path / "sales.yaml")
    assert run_all(Run(spec)).counts["filled"] > 20
    assert list_executed_steps(run_all(Run(spec.replace(target=tmp_path / "out.parquet")))) == ["publish"]
    assert pq.read_table(tmp_path / "out.parquet").equals(
        read_rows(DuckFile(tmp_path / "warehouse.duckdb"), "clean.sales")[0]
    )
