"""The operators under `dag.test()`."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from urllib.parse import urlencode

import dagster as dg
import duckdb
import pyarrow.parquet as pq
import pytest

from grimp_ops import InputError, Spec
from grimp_ops.dagster import build_cleaning_assets
from grimp_ops.pipeline import STEPS, Run, run_all
from grimp_ops.spec.partitions import Window
from tests.support.specs import (
    EDITED_CITY,
    MARKER,
    ROW_COUNT,
    edit_target,
    generate_orders,
    load_orders,
    read_decided_values,
    read_published_files,
    write_failing_suite,
    write_spec,
    write_warehouse_spec,
)

RETRY = "{'retries': 1, 'retry_delay': timedelta(0)}"
DAILY = "CronDataIntervalTimetable('@daily', timezone='UTC')"
NOON = datetime(2026, 1, 3, 12, tzinfo=UTC)


@pytest.fixture
def run_dag(dags):
    """Runs a Dag, and asserts that no log, XCom or asset event contains `MARKER`."""

    def run_dag(body, dag_args=None, **arguments):
        result = dags.run_dag(dags.write_dag(body, **dag_args or {}), **arguments)
        assert "under_test" in result.log
        assert MARKER not in repr(result)
        return result

    return run_dag


def format_group(spec, **arguments):
    formatted_arguments = "".join(f", {name}={value!r}" for name, value in arguments.items())
    return f"CleaningTaskGroup(group_id='clean', spec={str(spec)!r}{formatted_arguments})"


@pytest.fixture(scope="module")
def cli_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("command_line")
    subprocess.run([sys.executable, "-m", "grimp_ops", "run", write_spec(directory)], check=True)
    return read_published_files(directory)


def test_cli_airflow_and_dagster_publish_identical_bytes(tmp_path, run_dag, cli_output):
    result = run_dag(format_group(write_spec(tmp_path / "airflow")))
    assert dg.materialize(build_cleaning_assets(write_spec(tmp_path / "dagster"))).success

    assert result.states == {f"clean.{step}": "success" for step in STEPS}
    assert read_published_files(tmp_path / "airflow") == read_published_files(tmp_path / "dagster") == cli_output

    ((uri, extra),) = result.events
    actions = pq.read_table(tmp_path / "airflow/out/clean.changes.parquet")["action"].to_pylist()
    assert uri == (tmp_path / "airflow/out/clean.parquet").as_uri()
    assert (extra["rows"], extra["filled"]) == (ROW_COUNT, actions.count("filled"))
    assert extra["filled"] > 0
    assert all(len(json.dumps(value)) < 2000 for value in result.xcoms.values())


def test_spread_on_object_store_publishes_identical_bytes(tmp_path, run_dag, cli_output, s3):
    spec, options = write_spec(tmp_path, workdir=s3.create_bucket()), s3.storage_options
    store = f"aws://{options['key']}:{options['secret']}@/?{urlencode({'endpoint_url': s3.endpoint})}"
    result = run_dag(format_group(spec, spread=2, store_conn_id="store"), connections={"store": store})

    assert set(result.states.values()) == {"success"}
    assert sum("[" in task for task in result.states) == 2 * 3
    assert read_published_files(tmp_path) == cli_output
    assert options["secret"] not in repr(result)

    generic = json.dumps({"conn_type": "generic", "extra": options})
    rerun = run_dag(format_group(spec, spread=2, store_conn_id="store", until="detect"), connections={"store": generic})
    assert (rerun.states["clean.detect_shards"], rerun.states["clean.detect"]) == ("skipped", "success")
    assert rerun.xcoms["clean.detect", "return_value"]["cached"]


def test_validate_operator_fails_without_retry_and_blocks_publish(tmp_path, run_dag):
    spec = write_spec(tmp_path, expectations=write_failing_suite(tmp_path))
    result = run_dag(format_group(spec), {"default_args": RETRY})

    assert (result.states["clean.validate"], result.tries["clean.validate"]) == ("failed", 1)
    assert result.states["clean.publish"] == "upstream_failed"
    assert "expect_column_values_to_be_in_set__status" in result.log
    assert result.xcoms["clean.validate", "_link_ReportLink"].endswith("report.html")
    assert not result.events
    assert not (tmp_path / "out").exists()


def test_dry_run_writes_no_target_and_no_asset_event(tmp_path, run_dag):
    result = run_dag(format_group(write_spec(tmp_path), dry_run=True))
    assert (result.state, result.events) == ("success", [])
    assert not (tmp_path / "out").exists()


def test_execute_retries_only_transient_errors(tmp_path, run_dag, postgres, closed_port):
    load_orders(postgres)
    tasks = {
        "repeated_key": write_spec(tmp_path / "key", key=["status"]),
        **{
            name: write_spec(tmp_path / name, source={"connection": name, "table": "raw_orders"})
            for name in ("wrong_password", "server_down", "no_database")
        },
    }
    connections = {
        "wrong_password": postgres.build_url(postgres.user, MARKER),
        "server_down": f"postgres://user:{MARKER}@127.0.0.1:{closed_port}/db",
        "no_database": json.dumps({"conn_type": "fs"}),
    }
    body = "\n".join(f"ExtractOperator(task_id={name!r}, spec={str(spec)!r})" for name, spec in tasks.items())
    result = run_dag(body, {"default_args": RETRY}, connections=connections)

    assert set(result.states.values()) == {"failed"}
    assert result.tries == {"repeated_key": 1, "wrong_password": 1, "server_down": 2, "no_database": 1}


def test_task_group_publishes_partition_through_connection(tmp_path, run_dag, postgres):
    rows = load_orders(postgres)
    body = format_group(write_warehouse_spec(tmp_path))
    result = run_dag(body, {"schedule": DAILY}, connections={"warehouse": postgres.url}, logical_date=NOON)

    days = dict(postgres.run_sql("SELECT ordered_at::date::text, count(*) FROM clean_orders GROUP BY 1"))
    assert days == {"2026-01-02": rows["2026-01-02"]}
    ((uri, extra),) = result.events
    assert (uri, extra["rows"]) == ("x-connection://warehouse/clean_orders", rows["2026-01-02"])
    assert postgres.password not in repr(result)


def test_get_database_url_passes_postgres_extras_to_driver(tmp_path, run_dag, postgres):
    postgres.run_sql("CREATE SCHEMA prod; CREATE TABLE prod.orders AS SELECT generate_series(1, 30) AS id")
    postgres.run_sql("CREATE TABLE public.orders AS SELECT 1 AS id")
    connections = {
        "ssl": f"{postgres.url}?sslmode=require",  # the test server has no SSL
        "search_path": f"{postgres.url}?{urlencode({'options': '-c search_path=prod', 'cursor': 'dictcursor'})}",
    }
    spec = "Spec(source={{'connection': {!r}, 'table': 'orders'}}, workdir={!r})"
    body = "\n".join(
        f"ExtractOperator(task_id={name!r}, spec={spec.format(name, str(tmp_path))})" for name in connections
    )
    result = run_dag(body, connections=connections)

    assert result.states == {"ssl": "failed", "search_path": "success"}
    assert result.xcoms["search_path", "return_value"]["rows"] == 30


@pytest.mark.parametrize("path_field", ["host", "schema"])
def test_get_database_url_finds_database_file(tmp_path, run_dag, path_field):
    with duckdb.connect(tmp_path / "shop.duckdb") as connection:
        connection.from_arrow(generate_orders()).create("raw_orders")
    spec = write_spec(tmp_path, source={"connection": "shop", "table": "raw_orders"})
    shop = json.dumps({"conn_type": "duckdb", path_field: str(tmp_path / "shop.duckdb")})
    result = run_dag(format_group(spec, until="extract"), connections={"shop": shop})
    assert result.xcoms["clean.extract", "return_value"]["rows"] == ROW_COUNT


def test_operators_render_templates_and_extract_again_on_rerun(tmp_path, run_dag):
    spec = write_spec(tmp_path, source="{{ ds }}.parquet")
    body = f"""
        shared = dict(spec={str(spec)!r}, overrides={{"workdir": "work-{{{{ params.team }}}}"}})
        ExtractOperator(task_id="read", **shared) >> task(lambda: None, task_id="other")() >> DetectOperator(task_id="detect", **shared)
    """  # noqa: E501
    for rows in (50, 70):
        pq.write_table(generate_orders().slice(0, rows), tmp_path / "2026-01-03.parquet")
        result = run_dag(body, {"params": "{'team': 'a'}"}, logical_date=NOON).xcoms["detect", "return_value"]
        assert result["rows"] == rows
        assert result["artifact"].startswith(str(tmp_path / "work-a"))


def test_operators_accept_yaml_template_that_renders_to_absolute_path(tmp_path, run_dag):
    spec = write_spec(tmp_path, source="{{ params.file }}")
    params = {"file": str(tmp_path / "orders.parquet")}
    result = run_dag(format_group(spec, until="extract"), {"params": repr(params)})
    assert result.xcoms["clean.extract", "return_value"]["rows"] == ROW_COUNT


def test_dry_run_registers_no_model(tmp_path, run_dag):
    spec = write_spec(tmp_path, partition="ordered_at", target=None)
    assert run_dag(format_group(spec, partition="2026-01-01/2026-01-03", dry_run=True)).state == "success"
    notes = run_all(Run(Spec.load(spec), window=Window.parse("2026-01-03"))).notes
    assert [note.split()[0] for note in notes if note.startswith(("Trained", "Reused"))] == ["Trained"]


def infer_cron_window(dags, cron, timezone, key_format, key, spec_timezone=None):
    """`dag.test()` takes no partition key, so call `infer_window` with a context that has one."""
    file = dags.write_dag(
        f"""
        from grimp_ops.airflow.partitions import infer_window
        partition = Spec(partition={{"column": "day", "timezone": {spec_timezone!r}}}).partition
        """,
        schedule=f"CronPartitionTimetable({cron!r}, timezone={timezone!r}, key_format={key_format!r})",
    )
    return dags.evaluate_expression(file, f"str(infer_window({{'dag': dag, 'partition_key': {key!r}}}, partition))")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("@daily", "UTC", "%Y-%m-%dT%H:%M:%S", "2026-12-21T00:00:00"), "2026-12-21"),
        (("0 0 * * 1", "UTC", "%Y-%m-%d", "2026-12-21"), "2026-12-21/2026-12-28"),
        (("0 2 * * *", "UTC", "%Y%m%d", "20261221"), "2026-12-21"),
        (("@monthly", "UTC", "%Y-%m", "2026-12"), "2026-12-01/2027-01-01"),
        (("@daily", "Europe/Berlin", "%Y-%m-%d", "2026-03-29"), "2026-03-29T00:00:00+01:00/2026-03-30T00:00:00+02:00"),
        (("@daily", "Europe/Berlin", "%Y-%m-%d", "2026-03-29", "Asia/Tokyo"), "2026-03-29"),
    ],
)
def test_infer_window_spans_to_next_partition_key(dags, arguments, expected):
    assert infer_cron_window(dags, *arguments) == expected


def test_infer_window_rejects_key_format_without_start_time(dags):
    with pytest.raises(InputError, match="key_format '%Y-%W'"):
        infer_cron_window(dags, "@weekly", "UTC", "%Y-%W", "2026-12")


YESTERDAY = "{{ macros.ds_add(ds, -1) }}"
TOKYO = "CronDataIntervalTimetable('@daily', timezone='Asia/Tokyo')"


@pytest.mark.parametrize(
    ("schedule", "partition", "arguments", "expected"),
    [
        (TOKYO, None, {"logical_date": NOON}, "2026-01-02T00:00:00+09:00/2026-01-03T00:00:00+09:00"),
        ("'@daily'", YESTERDAY, {"logical_date": NOON}, "2026-01-02"),
        (DAILY, YESTERDAY, {"logical_date": None, "run_conf": {"partition": "2026-01-01"}}, "2026-01-01"),
        (DAILY, None, {"logical_date": NOON, "run_conf": {"partition": "2026-01-01"}}, "2026-01-01"),
    ],
)
def test_extract_operator_selects_partition(tmp_path, run_dag, schedule, partition, arguments, expected):
    spec = write_spec(tmp_path, partition="ordered_at", target=None)
    result = run_dag(format_group(spec, until="extract", partition=partition), {"schedule": schedule}, **arguments)

    day = datetime.fromisoformat(expected[:10]).date()
    rows = sum(timestamp.date() == day for timestamp in generate_orders()["ordered_at"].to_pylist())
    assert result.xcoms["clean.extract", "run"]["partition"] == expected
    assert result.xcoms["clean.extract", "return_value"]["rows"] == rows


@pytest.mark.parametrize(
    ("schedule", "partition", "logical_date", "expected_message"),
    [
        ("'@daily'", None, NOON, "Schedule the Dag with CronDataIntervalTimetable"),
        (DAILY, None, None, "has no data interval. Trigger it with the configuration"),
        (DAILY, YESTERDAY, None, "'ds' is undefined. Trigger it with the configuration"),
    ],
)
def test_extract_operator_explains_missing_partition(
    tmp_path, run_dag, schedule, partition, logical_date, expected_message
):
    body = format_group(write_spec(tmp_path, partition="ordered_at", target=None), until="extract", partition=partition)
    result = run_dag(body, {"schedule": schedule, "default_args": RETRY}, logical_date=logical_date)
    assert (result.state, result.tries) == ("failed", {"clean.extract": 1})
    assert expected_message in result.log


def test_run_conf_adopts_hand_edits(tmp_path, run_dag):
    spec = write_spec(tmp_path)
    run_all(Run(Spec.load(spec)))
    edit_target(tmp_path)
    assert run_dag(format_group(spec), run_conf={"hand_edits": "adopt"}).state == "success"
    assert read_decided_values(tmp_path) == [EDITED_CITY]
