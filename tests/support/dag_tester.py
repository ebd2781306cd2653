"""Runs `dag.test()` in one long-lived process, which keeps Airflow's global state out of pytest's."""

import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from multiprocessing import get_context

import pytest

from tests.support.airflow import Airflow


@dataclass
class DagRunResult:
    state: str
    states: dict  # by task id; a mapped task is `id[index]`
    tries: dict
    xcoms: dict  # by task id and key
    events: list  # (the asset's URI, extra)
    log: str = ""


class DagTester:
    def __init__(self, airflow, pool):
        self.airflow, self._pool, self._log = airflow, pool, airflow.home / "dag_test.log"
        self._dag_numbers = count()

    def write_dag(self, source, **dag_args):
        """Write a Dag with the body `source`, replacing the previous one."""
        arguments = "".join(f", {name}={value}" for name, value in dag_args.items())
        body = "\n".join(f"    {line.strip()}" for line in source.strip().splitlines())
        # Airflow may serve an earlier structure of the same id from its cache.
        dag_id = f"under_test{next(self._dag_numbers)}"
        for path in self.airflow.dags.glob("under_test*.py"):
            path.unlink()
        return self.airflow.write_dags(dag_id, f"with DAG({dag_id!r}{arguments}) as dag:\n{body}\n")

    def run_dag(self, file, connections=None, **arguments):
        start = self._log.stat().st_size if self._log.exists() else 0
        result = self._pool.submit(_run_dag, str(file), connections or {}, arguments).result()
        result.log = self._log.read_bytes()[start:].decode()
        return result

    def evaluate_expression(self, file, expression):
        """Evaluate `expression` in the namespace of the Dag file `file`."""
        return self._pool.submit(_evaluate_expression, str(file), expression).result()


@contextmanager
def start_dag_tester(home, **settings):
    airflow = Airflow(home, **settings)
    airflow.run_cli("db", "migrate")
    with ProcessPoolExecutor(1, get_context("spawn"), _initialize_worker, (airflow.env, home / "dag_test.log")) as pool:
        yield DagTester(airflow, pool)
        pool.kill_workers()  # an orderly exit of Airflow takes seconds


def _initialize_worker(env, log):
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _evaluate_expression(file, expression):
    return eval(expression, runpy.run_path(file))


def _run_dag(file, connections, arguments):
    from airflow.models.asset import AssetEvent
    from airflow.models.xcom import XComModel
    from airflow.utils.session import create_session
    from sqlalchemy import select

    with pytest.MonkeyPatch.context() as patch:
        for name, uri in connections.items():
            patch.setenv(f"AIRFLOW_CONN_{name.upper()}", uri)
        run = runpy.run_path(file)["dag"].test(**arguments)
    sys.stdout.flush()
    with create_session() as session:
        tasks = {
            task.task_id + (f"[{task.map_index}]" if task.map_index >= 0 else ""): task
            for task in run.get_task_instances(session=session)
        }
        xcoms = session.scalars(XComModel.get_many(run_id=run.run_id, dag_ids=run.dag_id))
        events = session.scalars(select(AssetEvent).where(AssetEvent.source_run_id == run.run_id))
        return DagRunResult(
            state=str(run.state),
            states={name: str(task.state) for name, task in tasks.items()},
            tries={name: task.try_number for name, task in tasks.items()},
            xcoms={(xcom.task_id, xcom.key): xcom.value for xcom in xcoms},
            events=[(event.asset.uri, event.extra) for event in events],
        )
