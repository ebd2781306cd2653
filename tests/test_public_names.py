"""The names that the released manual documents. Removing one needs an upgrade step in CHANGELOG.md."""

import inspect
import pkgutil
from importlib.metadata import entry_points, metadata

import pytest
import typer.main

import grimp_ops
from grimp_ops.cli.commands import app
from grimp_ops.demo import generate
from grimp_ops.pipeline import STEPS

ATTRIBUTES = {
    "grimp_ops": "clean clean_tables undo load_graph Spec GrimpImputer GrimpError InputError TransientError "
    "ValidationFailed",
    "grimp_ops:Spec": "load replace",
    "grimp_ops:GrimpImputer": "fit transform save load",
    "grimp_ops.cli": "main",
    "grimp_ops.demo": "generate",
    "grimp_ops.spec:Window": "parse",
    "grimp_ops.pipeline": "Run run_all run_step plan_shards run_shards",
    "grimp_ops.airflow": "CleaningTaskGroup target_asset",
    "grimp_ops.airflow.links": "ReportLink",
    "grimp_ops.airflow.operators": " ".join(f"{step.capitalize()}Operator" for step in STEPS),
    "grimp_ops.dagster": "build_cleaning_assets WarehouseResource StoreResource CleaningComponent",
}
PARAMETERS = {
    "grimp_ops:GrimpImputer": "fds key columns model",
    "grimp_ops.pipeline:Run": "spec run_id",
    "grimp_ops.airflow:CleaningTaskGroup": (
        "spec step_args overrides store_conn_id partition whole_table until approval spread dry_run"
    ),
    "grimp_ops.dagster:build_cleaning_assets": "key_prefix deps store step_args until spread dry_run",
}
MODEL_FIELDS = {
    "WarehouseResource": "url",
    "StoreResource": "workdir storage_options",
    "CleaningComponent": "spec key_prefix retries pools assets store until spread dry_run",
}
OPTIONS = {
    "clean": "-o --output --key --fd --fill --workdir --set --dry-run --json",
    "init": "--key --fd --set",
    "run": "--step --run-id --partition --dry-run --set --json",
    "evaluate": "--key --hide --rows --set --json",
    "demo": "--folder --rows --json",
    "gc": "--keep-days --dry-run --json",
}
SPEC = {
    "name": "orders",
    "source": {"url": "sqlite:///shop.db", "query": "SELECT 1"},
    "target": {"connection": "warehouse", "table": "clean"},
    "workdir": "work",
    "storage_options": {},
    "key": ["id"],
    "fds": ["zip -> city", {"left": ["zip"], "right": ["state"]}],
    "fill": "all",
    "min_confidence": 0.5,
    "expectations": "suite.json",
    "shard_rows": 1000,
    "columns": {
        "price": {"kind": "number", "min": 0, "max": 9, "null_values": [-999], "fill": False},
        "day": {"kind": "date", "date_format": "%d/%m/%Y"},
        "status": {"kind": "category", "allowed": ["open"], "pattern": "[a-z]+"},
        **{kind: {"kind": kind} for kind in ("timestamp", "boolean", "code", "text", "ignore")},
    },
    "file": {"separator": ";", "encoding": "cp1252", "quotes": False, "decimal": ",", "header_row": 2, "sheet": "a"}
    | {"totals_row": "drop", "ragged_rows": "pad", "repeated_names": "number"},
    "detect": dict.fromkeys(
        ["rules", "disguised_nulls", "formats", "typos", "fds", "discover_fds", "formulas", "outliers"], False
    ),
    "model": {"architecture": "paper", "seed": 1, "device": "cpu", "epochs": 2, "features": "subword"}
    | {"vectors": "words.vec", "convolution": "gcn", "head": "linear", "attention": "target", "loss": "focal"},
    "gates": {"max_changed": 0.1, "min_quality": 0.5},
    "report": {"cell_values": False},
    "publish": {"strategy": "merge", "ledger": "changes", "allow_empty": True, "allow_overwrite": True},
    "partition": {"column": "day", "timezone": "Europe/Berlin"},
    "retrain": {"pinned": False, "use": "weekly", "max_age_days": 1, "max_quality_drop": 0.1, "max_unseen": 0.1}
    | {"max_growth": 2, "history_partitions": 3, "history_rows": 1000},
}
LEDGER_COLUMNS = "row line_id column old_value new_value action reason confidence lower upper evidence"
SUMMARY_KEYS = "steps changes report target counts by_column passed checks run_id rows notes"
CHECK_NAMES = "same_rows same_keys other_cells_unchanged declared_rules_hold fds_not_worse share_changed model_quality"


def find_missing_names(expected_names, actual_names):
    return set(expected_names.split()) - set(actual_names)


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_documented_attributes_exist(owner):
    assert [name for name in ATTRIBUTES[owner].split() if not hasattr(pkgutil.resolve_name(owner), name)] == []


@pytest.mark.parametrize("function", PARAMETERS)
def test_documented_parameters_exist(function):
    assert not find_missing_names(PARAMETERS[function], inspect.signature(pkgutil.resolve_name(function)).parameters)


@pytest.mark.parametrize("class_name", MODEL_FIELDS)
def test_documented_dagster_fields_exist(class_name):
    fields = pkgutil.resolve_name(f"grimp_ops.dagster:{class_name}").model_fields
    assert not find_missing_names(MODEL_FIELDS[class_name], fields)


@pytest.mark.parametrize("command", OPTIONS)
def test_documented_options_exist(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert not find_missing_names(OPTIONS[command], (option for parameter in parameters for option in parameter.opts))


def test_spec_accepts_documented_keys():
    assert grimp_ops.Spec(**SPEC).retrain.history_rows == 1000


def test_steps_and_exit_codes_keep_their_values():
    assert list(STEPS) == ["extract", "detect", "graph", "train", "impute", "validate", "publish"]
    errors = grimp_ops.ValidationFailed, grimp_ops.InputError, grimp_ops.TransientError
    assert [error.exit_code for error in errors] == [1, 2, 3]


def test_extras_and_entry_points_exist():
    assert not find_missing_names("airflow dagster postgres s3", metadata("grimp-ops").get_all("Provides-Extra"))
    own_entry_points = [entry_point for entry_point in entry_points() if entry_point.value.startswith("grimp_ops")]
    groups = {entry_point.group for entry_point in own_entry_points if entry_point.load()}
    assert groups >= {
        "console_scripts",
        "apache_airflow_provider",
        "airflow.plugins",
        "dagster_dg_cli.registry_modules",
    }


def test_clean_result_has_documented_names():
    settings = {"key": "line_id", "fds": ["zip -> city"], "columns": {"quantity": {"min": 0}}}
    result = grimp_ops.clean(generate(300).dirty.to_pandas(), gates={"min_quality": 0.01}, **settings)
    summary = result.summary.model_dump()

    assert len(result.table) == 300
    assert "<html" in result.report
    assert not find_missing_names(LEDGER_COLUMNS, result.changes.columns)
    assert not find_missing_names(SUMMARY_KEYS, summary)
    assert not find_missing_names("name cached seconds artifact", summary["steps"][0])
    assert not find_missing_names("filled repaired nulled flagged left_empty", summary["counts"])
    assert not find_missing_names(CHECK_NAMES, (check["name"] for check in summary["checks"]))
