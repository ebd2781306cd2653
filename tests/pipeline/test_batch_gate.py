"""The batch gate in whole runs."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import grimp_ops
from grimp_ops.cli.commands import app
from grimp_ops.errors import InputError, ValidationFailed
from grimp_ops.pipeline import Run, collect_garbage, plan_shards, run_all, run_step
from grimp_ops.spec import Spec
from grimp_ops.storage.artifacts import ArtifactStore
from tests.support.batches import FAULTS, convert_to_cents, generate_batch
from tests.support.partitions import build_window
from tests.support.warehouses import publish_rows

SETTINGS = {"name": "orders", "key": "id", "partition": "day", "fds": "city -> state", "model": {"epochs": 1}}
BACKFILL = pa.concat_tables(generate_batch(index, 100) for index in range(8))


def build_spec(directory, **spec_keys):
    locations = {"source": directory / "in.parquet", "target": directory / "out/{partition}.parquet"}
    return Spec(**SETTINGS | locations | {"workdir": directory / "work"} | spec_keys)


def run_day(spec, rows, day_index=8, **options):
    pq.write_table(rows, spec.source)
    return run_all(Run(spec, window=build_window(day_index), **options))


def list_learned_files(spec):
    root = Path(ArtifactStore(spec).root.path)
    return {path for name in ("batches", "registry", "detect", "train") for path in (root / name).rglob("*.*")}


@pytest.fixture(scope="module")
def backfill_directory(tmp_path_factory):
    spec = build_spec(directory := tmp_path_factory.mktemp("backfill"))
    pq.write_table(BACKFILL, spec.source)
    run_all(Run(spec, window=build_window(0, 8)))
    return directory


@pytest.fixture
def spec(backfill_directory, tmp_path):
    shutil.copytree(backfill_directory / "work", tmp_path / "work")
    return build_spec(tmp_path)


@pytest.mark.parametrize("fault", FAULTS)
def test_run_all_stops_broken_batch_and_learns_nothing(spec, tmp_path, fault):
    (inject_fault, expected), learned_files = FAULTS[fault], list_learned_files(spec)
    with pytest.raises(ValidationFailed, match=expected) as raised:
        run_day(spec, inject_fault(generate_batch(8, 100)))
    assert [step.name for step in raised.value.result.steps] == ["extract"]
    report = Path(raised.value.report).read_text()
    assert 'id="batch"' in report and report.count("<circle") >= 8 + 1 and "Houston" not in report
    for start_step in (run_step, plan_shards):
        with pytest.raises(ValidationFailed, match=expected):
            start_step(Run(spec), "detect")
    assert list_learned_files(spec) == learned_files and not (tmp_path / "out").exists()


def test_run_all_retrains_after_accepted_change_and_passes_next_batches(spec):
    cents = [convert_to_cents(generate_batch(index, 100)) for index in (8, 9)]
    run_day(spec, cents[0], accept_batch=True, dry_run=True)
    with pytest.raises(ValidationFailed):
        run_day(spec, cents[0])
    notes = " ".join(run_day(spec, cents[0], accept_batch=True).notes)
    assert "accepted as a real change" in notes and "the values of the column 'amount' have changed" in notes
    assert all(step.cached for step in run_day(spec, cents[0]).steps)
    collect_garbage(spec, keep_days=0)
    result = run_day(spec, cents[1], 9)
    ledger = pq.read_table(result.changes).to_pandas()
    suggestions = ledger["suggested_value"].fillna(ledger["new_value"]).dropna().astype(float)
    assert not result.counts["repaired"] and len(suggestions) and suggestions.min() > 500


def test_run_all_skips_disabled_gate(spec):
    result = run_day(spec.replace(gates={"batch": False}), generate_batch(8, 2))
    assert result.target and "batch" not in [check["name"] for check in result.checks]


def test_run_all_profiles_days_of_whole_table(tmp_path):
    spec = build_spec(tmp_path, target=None)
    pq.write_table(BACKFILL, spec.source)
    run_all(Run(spec))
    with pytest.raises(ValidationFailed, match="There are 30 rows, and about 100"):
        run_day(spec, generate_batch(8, 30))


def test_run_all_runs_source_suite_before_fills(spec, tmp_path):
    expectation = {"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "amount"}}
    (tmp_path / "suite.json").write_text(json.dumps({"expectations": [expectation]}))
    with pytest.raises(ValidationFailed, match="source__expect_column_values_to_not_be_null__amount") as raised:
        run_day(spec.replace(source_expectations=tmp_path / "suite.json", fill="all"), BACKFILL, 1, accept_batch=True)
    assert raised.value.result.checks[1]["unexpected"] == generate_batch(1, 100)["amount"].null_count > 0
    with pytest.raises(InputError, match="Cannot read the suite"):
        run_day(spec.replace(source_expectations=tmp_path / "absent.json"), BACKFILL, 1)


def test_clean_compares_whole_tables_in_workdir(tmp_path):
    settings = {"workdir": tmp_path, "model": {"epochs": 1}}
    grimp_ops.clean(generate_batch(0, 300), **settings)
    with pytest.raises(ValidationFailed, match="There are 3 rows") as raised:
        grimp_ops.clean(generate_batch(0, 3), **settings)
    assert raised.value.result.table == generate_batch(0, 3) and not len(raised.value.result.changes)
    assert grimp_ops.clean(generate_batch(0, 3), accept_batch=True, **settings).summary.passed
    assert grimp_ops.clean(pa.table({"unrelated": ["a", "b"]}), **settings).summary.passed


def test_run_command_exits_1_and_keeps_postgres_target(postgres, tmp_path):
    def run_command(partition, *arguments):
        outcome = CliRunner().invoke(app, ["run", str(spec_path), "--json", "--partition", str(partition), *arguments])
        return outcome.exit_code, json.loads(outcome.stdout)["passed"]

    def count_published_rows():
        return postgres.run_sql("SELECT count(*) FROM clean.orders")[0][0]

    spec_path = tmp_path / "orders.yaml"
    tables = {"source": "raw.orders", "target": "clean.orders"}
    spec_path.write_text(json.dumps(SETTINGS | {key: {"url": postgres.url, "table": tables[key]} for key in tables}))
    publish_rows(postgres, BACKFILL, "raw.orders")
    assert run_command(build_window(0, 8)) == (0, True)
    postgres.run_sql("DELETE FROM raw.orders WHERE id BETWEEN 300005 AND 399999")
    assert run_command(build_window(3)) == run_command(build_window(8)) == (1, False)
    assert count_published_rows() == 800
    assert run_command(build_window(3), "--accept-batch") == (0, True)
    postgres.run_sql("ALTER TABLE raw.orders RENAME city TO town")
    assert run_command(build_window(4)) == (1, False)
    assert count_published_rows() == 705


@pytest.mark.parametrize("window", [build_window(0, 8), None])
def test_run_step_stops_first_run_with_broken_day(tmp_path, window):
    spec = build_spec(tmp_path, target=None)
    pq.write_table(pa.concat_tables([BACKFILL[:300], convert_to_cents(BACKFILL[300:400]), BACKFILL[400:]]), spec.source)
    with pytest.raises(ValidationFailed, match="2027-01-04: The values of the column 'amount'"):
        run_step(Run(spec, window=window), "extract")
    assert run_step(Run(spec, window=window, accept_batch=True), "extract").passed
