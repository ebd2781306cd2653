"""Tests that start processes: the multiprocess executor, and the example project under `dg`."""

import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import duckdb
import pytest

from grimp_ops import Spec
from grimp_ops.dagster import build_cleaning_assets
from grimp_ops.pipeline import Run, run_all
from tests.support.dagster_job import FAILING_STEP_KEY
from tests.support.specs import read_published_files, write_spec

ROOT = Path(__file__).parents[2]


def test_multiprocess_executor_retries_only_failed_shard_group(tmp_path):
    run_all(Run(Spec.load(write_spec(tmp_path / "single_process"))))
    spec = write_spec(tmp_path / "spread")
    assets = build_cleaning_assets(spec)
    job = dg.build_reconstructable_job(
        "tests.support.dagster_job", "build_impute_job", (str(spec),), reconstructor_working_directory=str(ROOT)
    )
    with dg.instance_for_test() as instance:
        dg.materialize(assets[:4], instance=instance)
        with dg.execute_job(job, instance, raise_on_error=True) as result:
            retried = [event.step_key for event in result.all_events if event.is_step_up_for_retry]
            pids = [event.pid for event in result.get_step_success_events() if "[" in event.step_key]
        dg.materialize(assets, selection=assets[5:], instance=instance)

    assert retried == [FAILING_STEP_KEY]
    assert len(set(pids)) == 2
    assert read_published_files(tmp_path / "spread") == read_published_files(tmp_path / "single_process")


@pytest.fixture
def run_in_project(tmp_path):
    """Runs a command in a copy of the example."""
    shutil.copytree(ROOT / "dagster_project", tmp_path / "dagster_project", ignore=shutil.ignore_patterns("data"))
    for name in ("pyproject.toml", "dagster.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    bin_directory = Path(sys.executable).parent
    env = os.environ | {"PATH": f"{bin_directory}:{os.environ['PATH']}", "DAGSTER_DISABLE_TELEMETRY": "1"}

    def run_command(*command):
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_command


def test_example_project_passes_dg_check(run_in_project):
    assert "All definitions loaded successfully" in run_in_project("dg", "check", "defs")


def test_example_project_runs_component_and_schedule(run_in_project, tmp_path):
    script = """
from datetime import UTC, datetime
import dagster as dg
from dagster_project.definitions import defs

keys = dg.AssetSelection.groups("orders_file").resolve(defs.resolve_asset_graph())
defs.resolve_implicit_global_asset_job_def().execute_in_process(asset_selection=list(keys))
tick = dg.build_schedule_context(
    scheduled_execution_time=datetime.now(UTC).replace(hour=2), repository_def=defs.get_repository_def()
)
(request,) = defs.resolve_schedule_def("clean_orders_nightly_schedule").evaluate_tick(tick).run_requests
defs.resolve_job_def("clean_orders_nightly").execute_in_process(partition_key=request.partition_key)
"""
    run_in_project(sys.executable, "-c", script)

    data = tmp_path / "dagster_project/data"
    assert (data / "clean/orders.parquet").exists()
    with duckdb.connect(data / "warehouse.duckdb") as connection:
        days = connection.sql("SELECT DISTINCT ordered_at::DATE FROM clean_orders").fetchall()
    assert days == [(datetime.now(UTC).date() - timedelta(days=1),)]
