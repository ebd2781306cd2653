"""Two Celery workers that share only an object store: the recovery from a killed worker, and the speed-up.

It is slow, so pytest runs it only when it is named: pytest -s tests/airflow/celery_trial.py
"""

import json
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from operator import itemgetter

import pyarrow.parquet as pq
import yaml
from upath import UPath

from grimp_ops import Spec
from grimp_ops.demo import generate
from grimp_ops.pipeline import STEPS, Run, run_all, run_step
from tests.support.airflow import Airflow, get_task_path, kill_process_tree, poll_until
from tests.support.servers import find_free_port, require_program
from tests.support.specs import read_published_files, write_spec

ROW_COUNT, SHARD_COUNT = 2_000, 4
DAG = """
with DAG("spread", schedule=None, default_args={{"retries": 1, "retry_delay": timedelta(0)}}):
    CleaningTaskGroup("clean", spec=Spec(**{keys}), store_conn_id="store", spread=2)
"""
TIMED_ROW_COUNT, TIMED_SHARD_COUNT = 1_000_000, 8
# Each Dag has another `min_confidence`, so that only `impute` runs again.
TIMED_DAGS = """
spec = Spec(**{keys})
with DAG("one_task", schedule=None):
    ImputeOperator(task_id="impute", spec=spec.replace(min_confidence=0.96))
with DAG("two_workers", schedule=None):
    arguments = {{"spec": spec.replace(min_confidence=0.97)}}
    plan = PlanShardsOperator(task_id="plan", step="impute", max_groups=2, **arguments)
    shards = RunShardsOperator.partial(task_id="shards", step="impute", **arguments).expand(shards=plan.output)
    shards >> ImputeOperator(task_id="impute", **arguments)
"""


@contextmanager
def start_redis(directory):
    port, program = find_free_port(), require_program(shutil.which("redis-server"), "redis-server")
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", directory]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            process.kill()


def start_worker(airflow, name):
    """Start a worker of one thread, with its own home and other directories. It shares only the Dag file."""
    home = airflow.home / name
    home.mkdir()
    env = {
        "AIRFLOW_HOME": str(home),
        "TMPDIR": str(home),
        "OMP_NUM_THREADS": "1",
        "AIRFLOW__CORE__DAGS_FOLDER": str(airflow.dags),
    }
    options = ["--skip-serve-logs", "--concurrency", "1", "--celery-hostname", name, "--without-gossip"]
    return airflow.start_process(name, "celery", "worker", *options, "--without-mingle", env=env, cwd=home)


@contextmanager
def start_cluster(tmp_path, s3, postgres, dag_source):
    """Yield the installation, its API client and its two workers."""
    with ExitStack() as stack:
        airflow = Airflow(
            tmp_path / "airflow",
            CORE__EXECUTOR="CeleryExecutor",
            DATABASE__SQL_ALCHEMY_CONN=postgres.url.replace("://", "+psycopg://"),
            CELERY__BROKER_URL=stack.enter_context(start_redis(tmp_path)),
            CELERY__RESULT_BACKEND="db+" + postgres.url.replace("://", "+psycopg://"),
            CELERY__SYNC_PARALLELISM="1",
            CELERY__OPERATION_TIMEOUT="60",
            SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT="40",
            WORKERS__MIN_HEARTBEAT_INTERVAL="5",
            SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME="0.5",
            SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL="2",
        )
        airflow.write_dags("spread", dag_source)
        airflow.run_cli("db", "migrate")
        api = stack.enter_context(airflow.start_services())
        store = {"conn_type": "generic", "extra": json.dumps(s3.storage_options)}
        api.request_json("POST", "/connections", connection_id="store", **store)
        workers = {name: stack.enter_context(start_worker(airflow, name)) for name in ("first", "second")}
        yield airflow, api, workers


def test_celery_executor_retries_only_the_shards_of_a_killed_worker(tmp_path, s3, postgres):
    spec_file = write_spec(tmp_path / "single_process", shard_rows=ROW_COUNT // SHARD_COUNT)
    pq.write_table(generate(ROW_COUNT).dirty, tmp_path / "single_process/orders.parquet")
    run_all(Run(Spec.load(spec_file)))

    bucket = UPath(s3.create_bucket(), use_listings_cache=False, **s3.storage_options)
    (bucket / "orders.parquet").write_bytes((tmp_path / "single_process/orders.parquet").read_bytes())
    keys = yaml.safe_load(spec_file.read_text()) | {"name": "orders"}
    keys |= {key: str(bucket / keys[key]) for key in ("source", "target", "workdir")}

    with start_cluster(tmp_path, s3, postgres, DAG.format(keys=keys)) as (airflow, api, workers):
        api.trigger_dag("spread")

        def find_active_shard_log():
            assert api.list_runs("spread")[0]["state"] != "failed"
            logs = airflow.home.glob("*/logs/dag_id=spread/*/task_id=clean.impute_shards/**/*.log")
            return next((log for log in logs if "processed the shards" not in log.read_text()), None)

        api.wait_for_task("spread", "clean.impute_shards", "running")
        killed_worker_name = poll_until(find_active_shard_log).relative_to(airflow.home).parts[0]
        kill_process_tree(workers[killed_worker_name])
        (run,) = api.wait_for_finished_runs("spread")
        tasks = api.list_tasks("spread")
        links = api.request_json("GET", f"{get_task_path(run, 'clean.publish')}/links")["extra_links"]
        report = api.get(links["Cleaning report"])

    assert run["state"] == "success"
    assert [task["task_id"] for task in tasks if task["try_number"] > 1] == ["clean.impute_shards"]
    assert all(any((airflow.home / name).glob("logs/*/*/*_shards")) for name in workers)
    assert {file.name: file.read_bytes() for file in (bucket / "out").iterdir()} == read_published_files(
        tmp_path / "single_process"
    )
    assert "unit_price" in report.text


def test_celery_executor_runs_shard_groups_at_once(tmp_path, s3, postgres):
    bucket = UPath(s3.create_bucket(), use_listings_cache=False, **s3.storage_options)
    pq.write_table(generate(TIMED_ROW_COUNT).dirty, tmp_path / "orders.parquet")
    keys = {"source": str(tmp_path / "orders.parquet"), "workdir": str(bucket / "work"), "key": "line_id"}
    keys |= {"storage_options": s3.storage_options, "shard_rows": TIMED_ROW_COUNT // TIMED_SHARD_COUNT}
    keys |= {"model": {"epochs": 1}}
    for step in STEPS[: STEPS.index("impute")]:
        run_step(Run(Spec(**keys)), step)

    with start_cluster(tmp_path, s3, postgres, TIMED_DAGS.format(keys=keys)) as (_, api, _):
        for dag_id in ("one_task", "two_workers"):
            api.trigger_dag(dag_id)
            (run,) = api.wait_for_finished_runs(dag_id)
            tasks = sorted(api.list_tasks(dag_id), key=itemgetter("start_date"))
            assert run["state"] == "success"
            print(
                f"{dag_id}: {run['duration']:.1f} s;", *(f"{task['task_id']} {task['duration']:.1f}" for task in tasks)
            )
    first, second = (task for task in tasks if task["task_id"] == "shards")
    assert second["start_date"] < first["end_date"]
