"""A pipeline definition imports no large library, and a missing framework gives its install command."""

import os
import subprocess
import sys

import pytest

from tests.support.specs import write_failing_suite, write_spec

DEFINITION_SCRIPTS = {
    "airflow": """
from airflow.sdk import DAG
from grimp_ops.airflow import CleaningTaskGroup
with DAG("orders"):
    CleaningTaskGroup(group_id="clean", spec=sys.argv[1], spread=4, approval=True)
""",
    "dagster": """
from grimp_ops.dagster import build_cleaning_assets
build_cleaning_assets(sys.argv[1], spread=4)
""",
}


def run_python(script, directory):
    command = [sys.executable, "-c", f"import sys\n{script}", directory / "orders.yaml"]
    env = os.environ | {"AIRFLOW_HOME": str(directory / "airflow")}
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("framework", DEFINITION_SCRIPTS)
def test_pipeline_definition_needs_no_large_library_or_data(tmp_path, framework):
    write_spec(tmp_path, expectations=write_failing_suite(tmp_path))
    (tmp_path / "orders.parquet").unlink()
    process = run_python(DEFINITION_SCRIPTS[framework] + "print(*sys.modules)", tmp_path)

    assert f"grimp_ops.{framework}" in process.stdout.split(), process.stderr
    assert not {"torch", "pandas", "great_expectations", "pyarrow", "duckdb"} & set(process.stdout.split())
    assert not (tmp_path / "work").exists()


@pytest.mark.parametrize("framework", DEFINITION_SCRIPTS)
def test_missing_extra_error_names_install_command(tmp_path, framework):
    process = run_python(f"sys.modules[{framework!r}] = None\nimport grimp_ops.{framework}", tmp_path)
    assert f'pip install ".[{framework}]"' in process.stderr.splitlines()[-1]
