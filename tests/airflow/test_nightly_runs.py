"""Lookback, the history tables and rollback, through Airflow and Dagster on PostgreSQL."""

import json

import dagster as dg
import pytest
from typer.testing import CliRunner

from grimp_ops.cli.commands import app
from grimp_ops.dagster import WarehouseResource, build_cleaning_assets
from tests.support.specs import load_orders, write_warehouse_spec

DAY = "2026-01-03"


@pytest.fixture(params=["airflow", "dagster"])
def run_night(request, tmp_path, postgres):
    """Cleans `DAY` with a lookback of one day."""
    spec = write_warehouse_spec(tmp_path, partition={"column": "ordered_at", "lookback": 1})
    if request.param == "dagster":
        assets = build_cleaning_assets(spec, partitions_def=dg.DailyPartitionsDefinition(start_date="2026-01-01"))
        resources = {"warehouse": WarehouseResource(url=postgres.url)}
        return lambda: dg.materialize(assets, resources=resources, partition_key=DAY, raise_on_error=False)
    dags = request.getfixturevalue("dags")
    dag = dags.write_dag(f"CleaningTaskGroup(group_id='clean', spec={str(spec)!r}, partition={DAY!r})")
    return lambda: dags.run_dag(dag, connections={"warehouse": postgres.url})


def test_orchestrator_run_looks_back_is_logged_and_can_be_restored(run_night, tmp_path, postgres):
    row_counts = load_orders(postgres)
    run_night()
    count_by_day = "SELECT ordered_at::date::text, count(*) FROM clean_orders GROUP BY 1"
    expected = {day: row_counts[day] for day in ("2026-01-02", DAY)}
    assert dict(postgres.run_sql(count_by_day)) == expected
    postgres.run_sql(f"DELETE FROM raw_orders WHERE ordered_at >= '{DAY}'")
    run_night()
    log = postgres.run_sql("SELECT run_id, status FROM clean_orders_grimp_log ORDER BY finished_at")
    assert [status for _, status in log] == ["published", "rejected"]

    postgres.run_sql("DELETE FROM clean_orders")
    settings = [
        f"--set={side}.{value}" for side in ("source", "target") for value in ("connection=null", f"url={postgres.url}")
    ]
    orchestrator_run_id = log[0][0].partition("/")[0]
    arguments = ["rollback", str(tmp_path / "orders.yaml"), "--to", orchestrator_run_id, "--json", *settings]
    assert json.loads(CliRunner().invoke(app, arguments).stdout).get("rows") == sum(expected.values())
    assert dict(postgres.run_sql(count_by_day)) == expected
