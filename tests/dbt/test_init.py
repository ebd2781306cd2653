"""`init --dbt` on a manifest from dbt-core, which runs from an environment of its own."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import duckdb
import pytest
import yaml
from typer.testing import CliRunner

from grimp_ops.cli.commands import app
from grimp_ops.dbt.spec_builder import build_dbt_spec
from tests.support.servers import require_program

DBT_ENV = {"DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false", "DBT_PROFILES_DIR": "."}
# Row 0 lacks its city, and row 1 has a status outside the accepted values.
CREATE_LINES = """
CREATE SCHEMA raw;
CREATE TABLE raw.lines AS SELECT
    i AS line_id,
    'Z' || (i % 3) AS zip,
    CASE WHEN i > 0 THEN ['Ashford', 'Elmhurst', 'Oakdale'][i % 3 + 1] END AS city,
    CASE WHEN i = 1 THEN 'shiped' WHEN i % 7 = 0 THEN 'open' ELSE 'shipped' END AS status,
    i % 11 AS customer_id
FROM range(200) AS numbers(i)
"""


def run_dbt(project, *arguments):
    command = [require_program(shutil.which("dbt"), "dbt-core"), *arguments]
    # A command that runs nodes does not look up dbt's latest version online, as `--version` and `debug` do.
    process = subprocess.run(command, cwd=project, env=os.environ | DBT_ENV, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def run_init(project, *arguments):
    return CliRunner().invoke(app, ["init", "--dbt", str(project / "target/manifest.json"), *map(str, arguments)])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = shutil.copytree(Path(__file__).parent / "project", tmp_path_factory.mktemp("dbt") / "shop")
    with duckdb.connect(directory / "shop.duckdb") as connection:
        connection.execute(CREATE_LINES)
    run_dbt(directory, "run")
    return directory


def test_init_translates_tests_of_model(project):
    text, url = run_init(project, "--select", "orders").stdout, str(project / "shop.duckdb")
    assert yaml.safe_load(text) == {
        "name": "orders",
        "source": {"url": url, "table": "analytics.fct_orders"},
        "target": {"url": url, "table": "analytics.fct_orders_cleaned"},
        "key": ["line_id"],
        "columns": {
            "line_id": {"null_means": "missing"},
            "city": {"null_means": "missing"},
            "status": {"allowed": ["open", "shipped", "won't ship"]},
        },
    }
    comments = [line for line in text.splitlines() if line.startswith("#")]
    for name in ("unique_expression", "unique_open_zip", "known_city", "orders(customer_id) -> customers(id)"):
        assert any(name in comment for comment in comments)


def test_init_translates_relationships_of_several_relations(project):
    result = run_init(project, "--select", "orders", "customers", "--select", "raw.order_lines", "--url", "${DB}")
    keys = yaml.safe_load(result.stdout)
    assert keys["foreign_keys"] == ["orders(customer_id) -> customers(id)", "order_lines(customer_id) -> customers(id)"]
    assert keys["tables"]["customers"]["key"] == ["id"]
    assert keys["tables"]["order_lines"]["key"] == ["line_id"]
    assert keys["tables"]["order_lines"]["source"] == {"url": "${DB}", "table": "raw.lines"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--select", "ordres"], "Did you mean 'orders'"),
        (["--select", "constants"], "ephemeral"),
        ([], "needs --select"),
        (["--select", "orders", "--key", "id"], "cannot be combined"),
        (["--select", "orders", "--sources", __file__], "replaces no file"),
        (["--select", "orders", "--dbt", __file__], "not a dbt manifest"),
    ],
)
def test_init_names_cause_of_invalid_arguments(project, arguments, expected):
    result = run_init(project, *arguments)
    assert result.exit_code == 2
    assert expected in " ".join(result.output.split())


def test_build_dbt_spec_translates_package_tests_and_folds_names(project, tmp_path):
    manifest = json.loads((project / "target/manifest.json").read_bytes())
    manifest["metadata"]["adapter_type"] = "postgres"
    template = next(node for node in manifest["nodes"].values() if node["name"] == "not_null_orders_city")
    manifest["nodes"] = {key: node for key, node in manifest["nodes"].items() if node["resource_type"] != "test"}
    tests = [
        ("not_null", {"column_name": "ZIP"}),
        ("not_null", {"column_name": '"Line"'}),
        ("unique_combination_of_columns", {"combination_of_columns": ["ZIP", '"Line"']}),
        ("accepted_range", {"column_name": "amount", "min_value": 0}),
    ]
    for index, (name, arguments) in enumerate(tests):
        manifest["nodes"][f"test.{index}"] = template | {"test_metadata": {"name": name, "kwargs": arguments}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    keys = build_dbt_spec(tmp_path / "manifest.json", ["orders"]).keys
    assert (keys["key"], keys["columns"]["amount"]) == (["zip", "Line"], {"min": 0})
    assert keys["source"]["url"] == "${WAREHOUSE_URL}"


def test_init_gives_spec_that_cleans_related_models_together(project, tmp_path):
    url = str(shutil.copy(project / "shop.duckdb", tmp_path))
    with duckdb.connect(url) as connection:
        connection.execute("CREATE OR REPLACE VIEW analytics.customers AS SELECT id FROM range(10) AS numbers(id)")
    spec_path = tmp_path / "shop.yaml"
    spec_path.write_text(run_init(project, "--select", "orders", "customers", "--url", url).stdout)
    result = CliRunner().invoke(app, ["run", str(spec_path), "--set", "model.epochs=1"])
    assert result.exit_code == 0, result.output
    with duckdb.connect(url) as connection:
        orphans = connection.sql("SELECT line_id FROM analytics.fct_orders_cleaned_changes WHERE reason = 'orphan'")
        assert sorted(orphans.fetchall()) == [(index,) for index in range(10, 200, 11)]
        assert connection.sql("SELECT count(*) FROM analytics.customers_cleaned").fetchall() == [(10,)]


def test_init_takes_model_to_fresh_cleaned_source(project):
    spec_path = project / "orders.yaml"
    spec_path.write_text(run_init(project, "--select", "orders", "--sources", project / "models/cleaned.yml").stdout)
    result = CliRunner().invoke(app, ["run", str(spec_path), "--set", "model.epochs=1"])
    assert result.exit_code == 0, result.output
    with duckdb.connect(project / "shop.duckdb") as connection:
        rows = connection.sql("SELECT city, status FROM analytics.fct_orders_cleaned ORDER BY line_id").fetchall()
    assert rows[:2] == [("Ashford", "open"), ("Elmhurst", "shipped")]
    run_dbt(project, "source", "freshness")
    results = json.loads((project / "target/sources.json").read_bytes())["results"]
    assert [result["status"] for result in results] == ["pass"] * 4
