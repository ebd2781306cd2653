"""One spec through each front end, and what defining a pipeline adds to each framework's import."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq
import yaml

from benchmarks.markdown import print_table
from benchmarks.resource_usage import Usage, run_command
from grimp_ops.demo import FDS, KEY, generate

_DAG = """
from airflow.sdk import DAG
from grimp_ops.airflow import CleaningTaskGroup

with DAG("orders") as dag:
    CleaningTaskGroup(group_id="clean", spec={spec!r})

if __name__ == "__main__":
    assert dag.test().state == "success"
"""
_PYTHON = """
import grimp_ops
spec = grimp_ops.Spec.load("orders.yaml")
grimp_ops.clean(spec.source, target=spec.target, workdir=spec.workdir, key=spec.key, fds=spec.fds)
"""
_DAGSTER = """
import dagster
from grimp_ops.dagster import build_cleaning_assets
dagster.materialize(build_cleaning_assets("orders.yaml"))
"""
_RUNS = {
    "Python, `grimp_ops.clean`": ["-c", _PYTHON],
    "Command line": ["-m", "grimp_ops", "run", "orders.yaml"],
    "Airflow, `dag.test()`": ["airflow_home/dags/orders.py"],
    "Dagster, `materialize`": ["-c", _DAGSTER],
}
# For each framework: a definition without this package, and one with it.
_DEFINITIONS = {
    "Airflow": (
        "from airflow.sdk import DAG, BaseOperator\nwith DAG('own'): BaseOperator(task_id='task')",
        "from grimp_ops.airflow import CleaningTaskGroup\n"
        "with DAG('orders'): CleaningTaskGroup(group_id='clean', spec='orders.yaml')",
    ),
    "Dagster": (
        "import dagster\ndagster.asset(lambda: None, name='own')",
        "from grimp_ops.dagster import build_cleaning_assets\nbuild_cleaning_assets('orders.yaml')",
    ),
}
_TIMING_SCRIPT = (
    "from time import {clock} as now\nstart = now()\n{0}\nown = now()\n{1}\nprint(own - start, now() - own)"
)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks interfaces", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000, 100_000])
    parser.add_argument("--repeats", type=int, default=5, help="of each definition; the median is shown")
    parser.add_argument("--cpu", action="store_true", help="time definitions by CPU, on a busy machine")
    arguments = parser.parse_args(argv)
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        _write_definitions(directory)
        clock = "process_time" if arguments.cpu else "perf_counter"
        header = ["Framework", "Its own import, s", "Defining a pipeline adds, s"]
        print_table(header, _time_definitions(directory, arguments.repeats, clock), "Defining a pipeline")
        if arguments.rows:
            _run_python(directory, "-m", "airflow", "db", "migrate")
            header = ["Rows", "Front end", "First run, s", "Cached, s", "Peak MB"]
            runs = (row for row_count in arguments.rows for row in _time_runs(directory, row_count))
            print_table(header, runs, "One spec through each front end, in a new process")


def _write_definitions(directory: Path) -> None:
    spec = {"source": "orders.parquet", "target": "clean.parquet", "key": list(KEY), "fds": list(FDS)}
    (directory / "orders.yaml").write_text(yaml.safe_dump(spec))
    (directory / "airflow_home/dags").mkdir(parents=True)
    (directory / "airflow_home/dags/orders.py").write_text(_DAG.format(spec=str(directory / "orders.yaml")))


def _time_definitions(directory: Path, repeats: int, clock: str) -> Iterator[list[object]]:
    for framework, parts in _DEFINITIONS.items():
        outputs = [_run_python(directory, "-c", _TIMING_SCRIPT.format(*parts, clock=clock))[0] for _ in range(repeats)]
        own, added = zip(*(map(float, output.split()[-2:]) for output in outputs), strict=True)
        yield [framework, median(own), median(added)]


def _time_runs(directory: Path, row_count: int) -> Iterator[list[object]]:
    pq.write_table(generate(row_count).dirty, directory / "orders.parquet")
    for front_end, command in _RUNS.items():
        (_, first), (_, cached) = _run_python(directory, *command), _run_python(directory, *command)
        yield [row_count, front_end, first.seconds, cached.seconds, round(first.peak_mb)]
        (directory / "clean.parquet").unlink()
        shutil.rmtree(directory / ".grimp")


def _run_python(directory: Path, *arguments: str) -> tuple[str, Usage]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "DAGSTER"))}
    env |= {
        "AIRFLOW_HOME": str(directory / "airflow_home"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "DAGSTER_DISABLE_TELEMETRY": "1",
    }
    return run_command([sys.executable, *arguments], cwd=directory, env=env, stderr=subprocess.DEVNULL)
