"""Dags under a real scheduler, API server and LocalExecutor."""

from datetime import datetime

import httpx
import pyarrow.parquet as pq
import pytest

from tests.support.airflow import Airflow, get_task_path, poll_until
from tests.support.specs import MARKER, generate_orders, write_spec

DAGS = """
DAILY = CronDataIntervalTimetable("@daily", timezone="Europe/Berlin")
FIRST = datetime(2025, 12, 31, 22)

with DAG("nightly", schedule=DAILY, start_date=FIRST, end_date=datetime(2026, 1, 1, 12), catchup=True):
    CleaningTaskGroup("clean", spec={nightly!r}, approval=True)

with DAG("downstream", schedule=[target_asset({nightly!r})]):
    ExtractOperator(task_id="extract", spec={reader!r})

with DAG("backfilled", schedule=DAILY, start_date=FIRST, end_date=datetime(2026, 1, 5), catchup=False):
    ExtractOperator(task_id="extract", spec={reader!r})

with DAG("slow", schedule=None):
    ExtractOperator(task_id="extract", spec={slow!r})
"""
SLEEPING_BACKENDS_QUERY = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


@pytest.fixture(scope="module")
def database(postgres_server):
    return postgres_server.create_database()


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, database):
    airflow = Airflow(tmp_path_factory.mktemp("scheduler"))
    home, sleep = airflow.home, {"url": database.url, "query": "SELECT pg_sleep(900)::text AS slept"}
    specs = {
        "nightly": write_spec(home / "nightly", partition="ordered_at", target="out/{partition}.parquet"),
        "reader": write_spec(home / "reader", partition="ordered_at", target=None),
        "slow": write_spec(home / "slow", source=sleep, key=[], fds=[]),
    }
    airflow.write_dags("all", DAGS.format(**{name: str(spec) for name, spec in specs.items()}))
    airflow.run_cli("db", "migrate")
    return airflow


@pytest.fixture(scope="module")
def api(airflow):
    with airflow.start_services() as client:
        yield client


def get_extracted_day(api, run):
    """Return the start date of the run's partition, and its row count."""
    assert run["state"] == "success"
    run, result = (
        api.request_json("GET", f"{get_task_path(run, 'extract')}/xcomEntries/{key}")["value"]
        for key in ("run", "return_value")
    )
    return run["partition"][:10], result["rows"]


def get_expected_day(day):
    timestamps = generate_orders()["ordered_at"].to_pylist()
    return day, sum(timestamp.date() == datetime.fromisoformat(day).date() for timestamp in timestamps)


def test_backfill_cleans_each_local_day(api):
    days = {"from_date": "2026-01-02T00:00:00+01:00", "to_date": "2026-01-03T00:00:00+01:00"}
    api.request_json("POST", "/backfills", dag_id="backfilled", **days)
    actual = sorted(get_extracted_day(api, run) for run in api.wait_for_finished_runs("backfilled", 2))
    assert actual == [get_expected_day("2026-01-02"), get_expected_day("2026-01-03")]


def test_on_kill_cancels_running_query(airflow, api, database):
    run = {"dag_id": "slow", "dag_run_id": api.trigger_dag("slow")}
    poll_until(lambda: database.run_sql(SLEEPING_BACKENDS_QUERY))
    api.request_json("PATCH", get_task_path(run, "extract"), new_state="failed")

    poll_until(lambda: not database.run_sql(SLEEPING_BACKENDS_QUERY), timeout_seconds=60)
    poll_until(lambda: "Task exited" in airflow.read_task_log("slow", "extract"), timeout_seconds=60)
    assert database.password not in airflow.read_task_log("slow", "extract")


def test_scheduled_run_publishes_after_approval_and_triggers_downstream_dag(airflow, api):
    run = api.wait_for_task("nightly", "clean.approve", "awaiting_input")
    approval_path = f"{get_task_path(run, 'clean.approve')}/-1/hitlDetails"
    assert "checks passed" in api.request_json("GET", approval_path)["body"]
    assert not (airflow.home / "nightly/out").exists()
    api.request_json("PATCH", approval_path, chosen_options=["Approve"])

    (downstream,) = api.wait_for_finished_runs("downstream")
    day, rows = get_expected_day("2026-01-01")
    assert pq.read_table(airflow.home / f"nightly/out/{day}.parquet").num_rows == rows
    assert (downstream["run_type"], get_extracted_day(api, downstream)) == ("asset_triggered", (day, rows))

    link = api.request_json("GET", f"{get_task_path(run, 'clean.validate')}/links")["extra_links"]["Cleaning report"]
    assert MARKER in api.get(link).text
    with airflow.create_client("viewer") as viewer:
        assert viewer.get(link).status_code == 403
    assert httpx.get(link, trust_env=False).status_code == 401
    assert api.get(link.replace("report.html", "run.json")).status_code == 422
    assert api.get(link.replace("/runs/", "/expired/")).status_code == 404

    records = [*airflow.home.glob("*.log"), *airflow.home.glob("airflow.db*")]
    records += airflow.home.glob("logs/**/*.log")
    assert not [record for record in records if MARKER.encode() in record.read_bytes()]
