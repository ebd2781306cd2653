"""The run history, lookback and rollback, in whole runs."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import yaml
from typer.testing import CliRunner

from grimp_ops.cli.commands import app
from grimp_ops.errors import InputError, TransientError, ValidationFailed
from grimp_ops.pipeline import Run, collect_garbage, list_history, roll_back, run_all
from grimp_ops.state.model_registry import ModelRegistry
from grimp_ops.state.run_history import RunHistory
from grimp_ops.storage.artifacts import ArtifactStore
from tests.support.partitions import (
    build_sales_spec,
    build_window,
    generate_sales,
    get_date,
    get_train_notes,
    replace_column,
)
from tests.support.warehouses import SqliteFile

ROW_COUNT = 100


def generate_days(*day_indexes):
    return pa.concat_tables(generate_sales(index, ROW_COUNT) for index in day_indexes)


def run_day(spec, run_id, day_index, rows=None, day_count=1):
    if rows is not None:
        pq.write_table(rows, spec.source)
    return run_all(Run(spec, run_id, build_window(day_index, day_count)))


def get_model_id(spec, run_id):
    return next(entry.model_id for entry in list_history(spec) if entry.run_id == run_id)


def read_day(database, day_index):
    condition = f"WHERE day = '{get_date(day_index)}'"
    return [
        database.run_sql(f"SELECT * FROM {name} {condition} ORDER BY 1, 2, 3") for name in ("clean", "clean_changes")
    ]


def test_run_all_appends_runs_and_changes_to_postgres(postgres, tmp_path):
    spec = build_sales_spec(tmp_path, target={"url": postgres.url, "table": "clean"}, gates={"batch": True})
    first = run_day(spec, "first", 0, generate_days(0, 1))
    run_day(spec, "unchanged", 0)
    run_day(spec, "unchanged", 0)  # a retry adds no entry
    with pytest.raises(ValidationFailed):
        run_day(spec, "broken", 1, generate_days(1).drop_columns("product"))
    Path(spec.source).unlink()
    with pytest.raises(InputError):
        run_day(spec, "no source", 1)
    columns = "run_id, status, passed, row_count, model_id IS NOT NULL, finished_at - started_at > interval '0'"
    assert postgres.run_sql(f"SELECT {columns} FROM clean_grimp_log ORDER BY finished_at") == [
        ("first", "published", True, ROW_COUNT, True, True),
        ("unchanged", "published", True, ROW_COUNT, True, True),
        ("broken", "rejected", False, ROW_COUNT, False, True),
        ("no source", "failed", None, None, False, True),
    ]
    change_count = sum(first.counts[action] for action in ("filled", "repaired", "nulled"))
    last_week = "FROM clean_grimp_diff JOIN clean USING (id) WHERE changed_at > now() - interval '7 days'"
    assert postgres.run_sql(f"SELECT run_id, count(*) {last_week} GROUP BY 1") == [("first", change_count)]
    entries = list_history(spec)
    assert list_history(spec.replace(workdir=tmp_path / "other")) == entries
    assert [entry.run_id for entry in entries] == ["no source", "broken", "unchanged", "first"]


@pytest.mark.parametrize("strategy", ["replace", "merge"])
def test_roll_back_restores_rows_ledger_and_model(postgres, tmp_path, monkeypatch, strategy):
    target = {"url": postgres.url, "table": "clean"}
    spec = build_sales_spec(tmp_path, target=target, publish={"strategy": strategy})
    run_day(spec, "backfill", 0, generate_days(0, 1, 2), day_count=2)
    run_day(spec, "good", 2)
    expected, good_model_id = read_day(postgres, 2), get_model_id(spec, "good")
    bad_rows = pa.concat_tables([generate_days(0, 1, 3), generate_sales(2, ROW_COUNT + 20, region=1)])
    run_day(spec.replace(retrain={"max_age_days": 0.5}), "bad", 2, bad_rows)
    run_day(spec, "after", 3)
    other_day, bad_model_id = read_day(postgres, 3), get_model_id(spec, "after")
    assert bad_model_id != good_model_id and read_day(postgres, 2) != expected

    with monkeypatch.context() as patch:
        patch.setattr(ModelRegistry, "append_record", lambda *_: Path("/dev/full").write_text("x"))
        with pytest.raises(TransientError):
            roll_back(Run(spec, "good"))
    assert read_day(postgres, 2) == expected
    result = roll_back(Run(spec, "good"))
    assert (read_day(postgres, 2), read_day(postgres, 3)) == (expected, other_day)
    assert (result.model_id, result.withdrawn_model_ids) == (good_model_id, [bad_model_id])
    assert result.withdrawn_model_partitions == [str(get_date(3))]
    last_entry = "SELECT status, restored_run_id FROM clean_grimp_log ORDER BY finished_at DESC LIMIT 1"
    assert postgres.run_sql(last_entry) == [("rollback", "good")]

    run_day(spec, "again", 3)
    assert get_model_id(spec, "again") == good_model_id
    assert roll_back(Run(spec, "bad")).model_id == bad_model_id
    assert len(read_day(postgres, 2)[0]) == ROW_COUNT + 20


def test_roll_back_leaves_moved_row_in_its_new_partition(tmp_path):
    database = SqliteFile(tmp_path / "shop.db")
    spec, rows = build_sales_spec(tmp_path, target={"url": database.url, "table": "clean"}), generate_days(0, 1)
    run_day(spec, "first", 0, rows)
    run_day(
        spec, "second", 1, replace_column(rows, "day", pc.if_else(pc.equal(rows["id"], 5), get_date(1), rows["day"]))
    )
    assert "1 row(s) have since moved" in roll_back(Run(spec, "first")).notes[0]
    assert database.run_sql("SELECT day FROM clean WHERE id = 5") == [(str(get_date(1)),)]
    assert database.run_sql("SELECT count(*) FROM clean") == [(2 * ROW_COUNT,)]


@pytest.mark.parametrize("is_file", [False, True])
def test_roll_back_keeps_row_that_has_moved_into_the_partition(tmp_path, is_file):
    database, rows = SqliteFile(tmp_path / "shop.db"), generate_days(0, 1)
    target = tmp_path / "out/{partition}.parquet" if is_file else {"url": database.url, "table": "clean"}
    spec, moved_id = build_sales_spec(tmp_path, target=target), rows.filter(rows["city"].is_null())["id"][0].as_py()
    run_day(spec, "first", 0, rows)
    run_day(spec, "second", 1)
    days = pc.if_else(pc.equal(rows["id"], moved_id), get_date(1), rows["day"])
    run_day(spec, "moved", 1, replace_column(rows, "day", days))
    for _ in range(2):
        assert "1 row(s) have since moved here" in roll_back(Run(spec, "second")).notes[0]
        if is_file:
            ids, ledger_ids = (pq.read_table(tmp_path / name)["id"].to_pylist() for name in ("out", "out/_changes"))
        else:
            ids, ledger_ids = (
                [id_ for (id_,) in database.run_sql(f"SELECT id FROM {t}")] for t in ("clean", "clean_changes")
            )
        assert sorted(ids) == rows["id"].to_pylist() and moved_id in ledger_ids


def test_run_all_with_lookback_picks_up_late_rows_in_daily_files(tmp_path):
    spec = build_sales_spec(tmp_path, target=tmp_path / "out/{partition}.parquet")
    rows = generate_days(0, 1, 2, 3)
    run_day(spec, "backfill", 0, rows.filter(pc.field("id") != 20_007), day_count=3)
    spec = spec.replace(partition={"column": "day", "lookback": 1})
    assert run_day(spec, "night", 3, rows).rows == 2 * ROW_COUNT
    assert get_model_id(spec, "night") == get_model_id(spec, "backfill")
    names = sorted(path.stem for path in Path(tmp_path, "out").glob("*.parquet"))
    assert names == ["2027-01-01_2027-01-04", "2027-01-03", "2027-01-04"]
    assert sorted(pq.read_table(tmp_path / "out")["id"].to_pylist()) == rows["id"].to_pylist()
    assert run_day(spec, "rerun", 3).steps[-1].cached
    with pytest.raises(InputError, match="no rows for 2027-01-03"):
        run_day(spec, "purged", 3, generate_days(3))
    roll_back(Run(spec, "backfill"))
    assert len(pq.read_table(tmp_path / "out")) == len(rows) - 1


def test_run_all_with_lookback_retrains_on_drift_in_the_requested_partition(tmp_path):
    spec = build_sales_spec(tmp_path, partition={"column": "day", "lookback": 3}, retrain={"max_unseen": 0.5})
    rows = pa.concat_tables(generate_sales(index, region=index // 4) for index in range(5))
    get_train_notes(spec, rows, build_window(3))
    assert "unseen values" in get_train_notes(spec, None, build_window(4))


def test_rollback_command_restores_file_after_garbage_collection(warm_spec, expected_files, tmp_path):
    run_all(Run(warm_spec, "good"))
    store = ArtifactStore(warm_spec)
    RunHistory(store).find_run("first", None).update_record(
        updated_at=datetime.now(UTC) - timedelta(8), is_finished=True
    )
    rows = pq.read_table(warm_spec.source)
    pq.write_table(rows.slice(0, len(rows) - 20), warm_spec.source)
    run_all(Run(warm_spec, "bad"))
    assert collect_garbage(warm_spec, keep_days=7).runs == 1
    path = tmp_path / "orders.yaml"
    path.write_text(
        yaml.safe_dump(warm_spec.model_dump(mode="json", include={"name", "source", "target", "workdir", "key"}))
    )

    def invoke_command(name, *options):
        return json.loads(CliRunner().invoke(app, [name, str(path), *options, "--json"]).stdout)

    assert invoke_command("rollback", "--to", "first")["exit_code"] == InputError.exit_code
    assert invoke_command("rollback", "--to", "good")["withdrawn_model_ids"] == [get_model_id(warm_spec, "bad")]
    assert {file.name: file.read_bytes() for file in Path(warm_spec.target).parent.iterdir()} == expected_files
    runs = invoke_command("history")["runs"]
    assert [run["restored_run_id"] or run["run_id"] for run in runs] == ["good", "bad", "good", "first"]
    assert "rollback to good" in CliRunner().invoke(app, ["history", str(path)]).stdout
