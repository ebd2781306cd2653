"""Dag definitions, and the example Dags."""

import json
import runpy
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import pytest

from grimp_ops import InputError
from grimp_ops.airflow import target_asset
from grimp_ops.pipeline import STEPS
from tests.support.specs import MARKER, write_spec

EXAMPLES = Path(__file__).parents[2] / "dags"
SERIALIZE_DAG_EXPRESSION = (
    "__import__('airflow.serialization.serialized_objects', fromlist='_').DagSerialization.to_json(dag)"
)


def test_provider_is_listed_by_airflow(dags):
    providers = json.loads(dags.airflow.run_cli("providers", "list", "--output", "json").splitlines()[-1])
    assert "grimp-ops" in [provider["package_name"] for provider in providers]


def test_task_group_applies_step_args_to_each_step(tmp_path, dags):
    gpu = {"queue": "gpu", "pool": "gpus", "retries": 5, "executor_config": {"gpus": 1}}
    arguments = f"step_args={{'train': {gpu}, 'impute': {{'pool': 'big'}}}}, default_args={{'retries': 2}}"
    file = dags.write_dag(f"CleaningTaskGroup('clean', spec={str(write_spec(tmp_path))!r}, {arguments}, spread=2)")
    fields = "{name: getattr(task, name) for name in ('queue', 'pool', 'retries', 'executor_config')}"
    tasks = dags.evaluate_expression(file, f"{{task.label: {fields} for task in dag.task_group}}")

    assert [name for name in tasks if name in STEPS] == list(STEPS)
    assert tasks["train"] == gpu
    assert [name for name, task in tasks.items() if task["pool"] == "big"] == [
        "impute_plan",
        "impute_shards",
        "impute",
    ]
    assert {task["retries"] for name, task in tasks.items() if name != "train"} == {2}


def test_task_group_keeps_execution_timeout_out_of_approval(tmp_path, dags):
    file = dags.write_dag(
        f"CleaningTaskGroup(spec={str(write_spec(tmp_path))!r}, approval=True)",
        default_args="{'execution_timeout': timedelta(minutes=30)}",
    )
    expression = "dag.get_task('clean.approve').response_timeout, dag.get_task('clean.train').execution_timeout"
    assert dags.evaluate_expression(file, expression) == (None, timedelta(minutes=30))


def test_task_group_gives_trigger_rule_to_first_task_and_outlets_to_last(tmp_path, dags):
    step_args = "{'impute': {'outlets': [Asset('imputed')], 'trigger_rule': 'all_done', 'on_success_callback': print}}"
    file = dags.write_dag(f"CleaningTaskGroup(spec={str(write_spec(tmp_path))!r}, spread=2, step_args={step_args})")
    fields = "task.trigger_rule.value, len(task.outlets), bool(task.on_success_callback)"
    assert dags.evaluate_expression(file, f"[({fields}) for task in dag.task_group if 'impute' in task.task_id]") == [
        ("all_done", 0, False),
        ("all_success", 0, False),
        ("none_failed_min_one_success", 1, True),
    ]


def test_task_group_rejects_unknown_step(tmp_path, dags):
    file = dags.write_dag(f"CleaningTaskGroup(spec={str(write_spec(tmp_path))!r}, step_args={{'trian': {{}}}})")
    with pytest.raises(InputError, match="Did you mean 'train'"):
        dags.evaluate_expression(file, "None")


def test_task_group_omits_secrets_from_serialized_dag(dags):
    database = {"url": f"postgresql://user:{MARKER}@127.0.0.1/shop", "table": "orders"}
    spec = f"Spec(source={database}, target={database}, storage_options={{'secret': {MARKER!r}}})"
    serialized = dags.evaluate_expression(
        dags.write_dag(f"CleaningTaskGroup(spec={spec}, spread=2)"), SERIALIZE_DAG_EXPRESSION
    )
    assert "127.0.0.1/shop" in serialized
    assert MARKER not in serialized


@pytest.mark.parametrize(
    ("target", "uri"),
    [
        ("/data/clean.csv", "file:///data/clean.csv"),
        ("/data/clean/day={partition}.parquet", "file:///data/clean"),
        ("s3://lake/clean/{{ ds }}/orders.parquet", "s3://lake/clean"),
        (
            {"url": "postgresql://me:pw@db/shop", "table": "clean.orders"},
            "x-postgresql://db/shop/clean.orders",
        ),
    ],
)
def test_target_asset_builds_uri(dags, target, uri):
    file = dags.write_dag(f"spec = Spec(target={target!r})\npublish = PublishOperator(task_id='p', spec=spec)")
    assert dags.evaluate_expression(file, "(target_asset(spec).uri, publish.outlets == [target_asset(spec)])") == (
        uri,
        True,
    )


@pytest.fixture
def examples(dags):
    directory = dags.airflow.dags / "examples"
    shutil.copytree(EXAMPLES, directory, ignore=shutil.ignore_patterns("data"))
    yield directory
    shutil.rmtree(directory)


def count_cleaned_days(database):
    with duckdb.connect(database) as connection:
        return len(connection.sql("SELECT DISTINCT ordered_at::DATE FROM clean_orders").fetchall())


def test_clean_file_example_publishes(dags, examples):
    assert dags.run_dag(examples / "clean_file.py").state == "success"
    assert (examples / "data/clean/orders.parquet").exists()


def test_star_schema_example_publishes_with_outlet_for_each_target(dags, examples):
    path, spec_path = examples / "clean_star_schema.py", examples / "specs/shop.yaml"
    assert dags.run_dag(path).state == "success"
    assert (examples / "data/clean/shop_orders.parquet").exists()
    outlets = runpy.run_path(str(path))["dag"].get_task("clean.publish").outlets
    assert outlets == [target_asset(spec_path, name) for name in ("orders", "customers")]


def test_nightly_example_publishes_one_day(dags, examples):
    assert dags.run_dag(examples / "clean_warehouse_nightly.py").state == "success"
    assert count_cleaned_days(examples / "data/nightly.duckdb") == 1


def test_weekly_example_trains_once_and_then_only_imputes(dags, examples):
    file, today = examples / "train_weekly_impute_daily.py", datetime.now(UTC)
    first = dags.run_dag(file, logical_date=today - timedelta(days=1))
    not_monday = today if today.weekday() else today - timedelta(days=1)
    second = dags.run_dag(file, logical_date=today, run_after=not_monday)

    assert (first.states["weekly.train"], second.states["weekly.train"]) == ("success", "skipped")
    assert first.states["daily.publish"] == second.states["daily.publish"] == "success"
    assert count_cleaned_days(examples / "data/weekly.duckdb") == 2
