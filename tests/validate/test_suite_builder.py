import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from typer.testing import CliRunner

from grimp_ops import Spec
from grimp_ops.cli.commands import app
from grimp_ops.data.shards import Shards
from grimp_ops.demo import generate
from grimp_ops.demo.samples import write_csv
from grimp_ops.pipeline import Run, run_all
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.validate.suite_builder import build_suite
from grimp_ops.validate.suite_runner import run_suite


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite")
    write_csv(generate(800).dirty.slice(0, 500), directory / "orders.csv")
    result = CliRunner().invoke(app, ["init", str(directory / "orders.csv"), "--suite", str(directory / "suite.json")])
    (directory / "orders.yaml").write_text(result.stdout)
    return Spec.load(directory / "orders.yaml")


def list_failed_checks(table, spec):
    return {check.name for check in run_suite(Shards([table]), infer_profiles(table, spec), spec) if not check.passed}


def test_init_writes_suite_that_cleaned_table_passes(spec):
    checks = run_all(Run(spec.replace(model={"epochs": 1}))).checks
    assert {
        "expect_column_values_to_be_unique__line_id",
        "expect_column_values_to_not_be_null__city",
        "expect_column_values_to_be_in_set__status",
        "expect_column_values_to_be_between__quantity",
    } <= {check["name"] for check in checks if check["passed"]}


def test_init_writes_suite_that_fails_only_broken_columns(spec):
    table = generate(800).truth.slice(500)
    assert list_failed_checks(table, spec) == set()
    broken_columns = {
        "city": pa.nulls(len(table), pa.string()),
        "quantity": pc.multiply(table["quantity"], 100),
        "status": table["city"],
    }
    table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | broken_columns)
    assert {name.rpartition("__")[2] for name in list_failed_checks(table, spec)} == set(broken_columns)


def test_build_suite_omits_masked_values_and_returns_json():
    table = pa.table(
        {"a": [1, 2] * 50, "b": range(100), "size": ["S", "M"] * 49 + ["S", "MM"], "x": [float("inf")] * 100}
    )
    masked = table.set_column(2, "size", [["S", "M"] * 49 + ["S", None]])
    suite = build_suite("sizes", table, masked, infer_profiles(table, Spec()), ["a", "b"])
    arguments_by_type = {
        item["type"]: item["kwargs"]
        for item in json.loads(json.dumps(suite, allow_nan=False))["expectations"]
        if item["kwargs"].get("column") != "x"
    }
    assert arguments_by_type["expect_column_values_to_be_in_set"]["value_set"] == ["M", "S"]
    assert arguments_by_type["expect_compound_columns_to_be_unique"] == {"column_list": ["a", "b"]}
