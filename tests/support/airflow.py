"""A temporary Airflow installation, with its servers on loopback."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.servers import find_free_port

PASSWORD = "password-of-the-test-users"
_DAG_FILE_HEADER = """
from datetime import datetime, timedelta
from airflow.sdk import *
from grimp_ops import Spec
from grimp_ops.airflow import *
"""


class Airflow:
    def __init__(self, home, **settings):
        """The names in `settings` are Airflow configuration keys of the form `SECTION__KEY`."""
        self.home, self.dags, self.port = Path(home), Path(home, "dags"), find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.dags.mkdir(parents=True)
        passwords = self.home / "passwords.json"
        passwords.write_text(json.dumps({"admin": PASSWORD, "viewer": PASSWORD}))
        settings = {
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "CORE__DAGBAG_IMPORT_TIMEOUT": "300",
            "CORE__PARALLELISM": "2",
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,viewer:viewer",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(passwords),
            "API__HOST": "127.0.0.1",
            "API__PORT": str(self.port),
            "API__BASE_URL": self.url,
            "API__WORKERS": "1",
            "API_AUTH__JWT_SECRET": "a-secret-for-tests-" * 4,
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.3",
            "WORKERS__MIN_HEARTBEAT_INTERVAL": "3",
            "WORKERS__EXECUTION_API_TIMEOUT": "120",  # the first request is slow on a busy machine
        } | settings
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        self.env |= {f"AIRFLOW__{name}": value for name, value in settings.items()}
        self.env |= {"AIRFLOW_HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def write_dags(self, name, source):
        path = self.dags / f"{name}.py"
        path.write_text(_DAG_FILE_HEADER + textwrap.dedent(source))
        return path

    def run_cli(self, *arguments):
        process = subprocess.run(self._build_command(arguments), env=self.env, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    @contextmanager
    def start_process(self, name, *arguments, env=None, cwd=None):
        """Run an Airflow command in the background, and write its output to `<name>.log`."""
        with (self.home / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                self._build_command(arguments),
                env=self.env | (env or {}),
                cwd=cwd,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            kill_process_tree(process)

    @contextmanager
    def start_services(self):
        """Start the API server and the scheduler for the existing Dag files. Yield the admin's client."""
        with self.start_process("api", "api-server"):
            self.run_cli("dags", "reserialize")
            poll_until(self._is_api_ready)
            with (
                self.start_process("scheduler", "scheduler", "--skip-serve-logs"),
                self.create_client("admin") as client,
            ):
                yield client

    def create_client(self, user):
        login = {"username": user, "password": PASSWORD}
        token = httpx.post(f"{self.url}/auth/token", json=login, timeout=120, trust_env=False).json()
        return ApiClient(
            base_url=f"{self.url}/api/v2",
            headers={"Authorization": f"Bearer {token['access_token']}"},
            timeout=120,
            trust_env=False,
        )

    def read_task_log(self, dag_id, task_id):
        logs = sorted(self.home.glob(f"logs/dag_id={dag_id}/*/task_id={task_id}/**/*.log"))
        return "".join(log.read_text() for log in logs)

    def _is_api_ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/api/v2/version", timeout=120, trust_env=False).is_success

    def _build_command(self, arguments):
        return [sys.executable, "-m", "airflow", *arguments]


class ApiClient(httpx.Client):
    def request_json(self, method, path, **body):
        response = self.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json()

    def trigger_dag(self, dag_id, **conf):
        return self.request_json("POST", f"/dags/{dag_id}/dagRuns", logical_date=None, conf=conf)["dag_run_id"]

    def list_runs(self, dag_id):
        return self.request_json("GET", f"/dags/{dag_id}/dagRuns?order_by=id")["dag_runs"]

    def wait_for_finished_runs(self, dag_id, count=1):
        def get_finished_runs():
            runs = [run for run in self.list_runs(dag_id) if run["state"] in ("success", "failed")]
            return len(runs) >= count and runs

        return poll_until(get_finished_runs)

    def list_tasks(self, dag_id):
        return self.request_json("GET", f"/dags/{dag_id}/dagRuns/~/taskInstances")["task_instances"]

    def wait_for_task(self, dag_id, task_id, state):
        def find_task():
            tasks = [task for task in self.list_tasks(dag_id) if task["task_id"] == task_id]
            assert not any(task["state"] in ("failed", "upstream_failed") for task in tasks), tasks
            return next((task for task in tasks if task["state"] == state), None)

        return poll_until(find_task)


def get_task_path(run, task_id):
    return f"/dags/{run['dag_id']}/dagRuns/{run['dag_run_id']}/taskInstances/{task_id}"


def poll_until(condition, timeout_seconds=600):
    """Return the first true value of `condition`. Poll once a second, to limit the load on the API server."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition.__name__} is false after {timeout_seconds} s"
        time.sleep(1)
    return value


def kill_process_tree(process):
    """Send SIGKILL to `process` and to each descendant, because tasks leave their worker's process group."""
    import psutil

    if process.poll() is None:
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        process.wait()
