import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from grimp_ops.cli.commands import app
from grimp_ops.cli.options import apply_settings
from grimp_ops.errors import InputError
from grimp_ops.pipeline import STEPS
from grimp_ops.spec import Spec

MARKUP_COLUMN_NAME = "[/bold]note\x1b[2J"


def invoke_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRIMP_DEBUG", raising=False)
    rows = [(row, f"Z{row % 4}", ["Ash", "Elm", "Oak", "Marker"][row % 4], None) for row in range(120)]
    table = pd.DataFrame(rows, columns=["id", "zip", "city", MARKUP_COLUMN_NAME])
    table.loc[5, "city"] = None
    table.to_csv("in.csv", index=False)
    Path("spec.yaml").write_text("source: in.csv\ntarget: out.csv\nkey: id\nfds: [zip -> city]\n")


def test_clean_writes_table_and_prints_counts_by_column():
    result = invoke_cli("clean", "in.csv", "-o", "out.csv", "--key", "id", "--fd", "zip -> city", "--workdir", "work")
    assert pd.read_csv("out.csv")["city"][5] == "Elm"
    assert ["city", "1", "0", "0", "0", "0", "0"] in [line.split() for line in result.stdout.splitlines()]
    assert r"'[/bold]note\x1b[2J' has no value at all" in result.stdout
    assert "\x1b" not in result.stdout
    assert "train" in result.stderr
    assert "Marker" not in result.output
    assert Path("work").is_dir()


def test_clean_prints_one_json_object_and_caches_second_run():
    first, second = (json.loads(invoke_cli("clean", "in.csv", "-o", "out.parquet", "--json").stdout) for _ in range(2))
    assert [step["name"] for step in first["steps"]] == list(STEPS)
    assert all({"cached", "seconds", "artifact"} <= set(step) for step in first["steps"])
    assert [step["cached"] for step in second["steps"]][1:] == [True] * 6
    assert "filled" in set(pd.read_parquet(first["changes"])["action"])
    assert "<html" in Path(first["report"]).read_text()


def test_run_executes_single_steps_and_gc_removes_run():
    assert "extract" in invoke_cli("run", "spec.yaml", "--step", "train", "--run-id", "one", exit_code=2).stderr
    for step in STEPS:
        output = json.loads(invoke_cli("run", "spec.yaml", "--step", step, "--run-id", "two", "--json").stdout)
        assert ([step["name"] for step in output["steps"]], output["run_id"]) == ([step], "two")
    assert Path("out.csv").exists()
    invoke_cli("run", "spec.yaml", "--set", "min_confidence=0.9")
    assert "Would remove" in invoke_cli("gc", "spec.yaml", "--keep-days", "0", "--dry-run").stdout
    assert json.loads(invoke_cli("gc", "spec.yaml", "--keep-days", "0", "--json").stdout)["runs"] >= 1


def test_run_dry_run_publishes_nothing():
    assert "checks passed" in invoke_cli("run", "spec.yaml", "--dry-run").stdout
    assert not Path("out.csv").exists()


def test_run_cleans_one_partition():
    pd.read_csv("in.csv").assign(day=["2027-01-01", "2027-01-02", "2027-01-02"] * 40).to_csv("in.csv", index=False)
    Path("spec.yaml").write_text("source: in.csv\ntarget: out-{partition}.csv\npartition: day\n")
    invoke_cli("run", "spec.yaml", "--partition", "2027-01-01")
    assert len(pd.read_csv("out-2027-01-01.csv")) == 40


def test_run_exits_with_1_and_names_failed_check():
    expectation = {
        "type": "expect_column_values_to_be_in_set",
        "kwargs": {"column": "city", "value_set": ["Ash"]},
    }
    Path("suite.json").write_text(json.dumps({"expectations": [expectation]}))
    command = "run", "spec.yaml", "--set", "expectations=suite.json"
    result = invoke_cli(*command, exit_code=1)
    assert "expect_column_values_to_be_in_set__city. 90 of 120 values" in result.stdout
    assert "Marker" not in result.output
    output = json.loads(invoke_cli(*command, "--json", exit_code=1).stdout)
    assert (output["passed"], output["steps"][-1]["name"], output["exit_code"]) == (False, "validate", 1)
    assert Path(output["report"]).exists()
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("clean absent.csv -o out.csv", "absent.csv"),
        ("clean in.csv -o in.csv", "is the source"),
        ("clean in.csv -o out.csv --fd zip->cty", "Did you mean 'city'?"),
        ("clean in.csv -o out.csv --fd zip", "not of the form"),
        ("clean in.csv -o out.csv --key city", "key"),
        ("clean in.csv -o out.csv --set fil=all", "Did you mean 'fill'?"),
        ("clean in.csv -o out.csv --set expectations=absent.json", "Cannot read the suite"),
        ("run absent.yaml", "Cannot read the spec"),
        ("run spec.yaml --step trian", "'train'"),
        ("run spec.yaml --partition soon", "2027-01-01"),
        ("init absent.csv", "absent.csv"),
        ("evaluate absent.csv", "absent.csv"),
    ],
)
def test_commands_exit_with_2_and_one_message_on_invalid_input(arguments, message):
    source = Path("in.csv").read_bytes()
    result = invoke_cli(*arguments.split(), exit_code=2)
    (error,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert message in error
    assert "Marker" not in result.output
    assert Path("in.csv").read_bytes() == source
    assert not Path("out.csv").exists()


def test_run_exits_with_3_and_withholds_unexpected_error_message(monkeypatch):
    def raise_key_error(*arguments):
        raise KeyError("Marker")

    monkeypatch.setattr("grimp_ops.cli.handlers.run_all", raise_key_error)
    result = invoke_cli("run", "spec.yaml", "--json", exit_code=3)
    assert "KeyError" in json.loads(result.stdout)["error"]
    assert "Marker" not in result.output


def test_clean_accepts_date_format_for_ambiguous_dates():
    Path("days.csv").write_text(
        "day,n\n" + "".join(f"0{n % 5 + 1}/0{n % 3 + 1}/2026,{n}\n" for n in range(30)) + ",1\n"
    )
    assert "date_format" in invoke_cli("clean", "days.csv", "-o", "out.csv", exit_code=2).stderr
    invoke_cli("clean", "days.csv", "-o", "out.csv", "--set", "columns.day.date_format=%d/%m/%Y")


@pytest.mark.parametrize(
    "arguments", ["clean in.csv -o out.csv", "run spec.yaml --step extract", "init in.csv", "evaluate in.csv"]
)
def test_encoding_option_sets_file_encoding(arguments):
    Path("in.csv").write_bytes(
        Path("in.csv").read_text().replace("city", "Łódź").replace(MARKUP_COLUMN_NAME, "Łódź_note").encode("cp1250")
    )
    Path("spec.yaml").write_text("source: in.csv")
    assert "file.encoding" in invoke_cli(*arguments.split(), "--encoding", "utf-8", exit_code=2).stderr
    assert "Łódź" in invoke_cli(*arguments.split(), "--encoding", "cp1250").output


def test_init_prints_runnable_spec_and_writes_no_file():
    output = invoke_cli("init", "in.csv").stdout
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "spec.yaml"]
    Path("found.yaml").write_text(output)
    assert Spec.load("found.yaml").key == ("id",)
    assert "zip -> city" in output
    assert json.loads(invoke_cli("run", "found.yaml", "--json").stdout)["counts"]["filled"] == 1


def test_evaluate_prints_tables_or_json():
    assert "funforest" in invoke_cli("evaluate", "spec.yaml").stdout
    found = json.loads(invoke_cli("evaluate", "in.csv", "--key", "id", "--json").stdout)
    assert found["accuracy"]["grimp_ops"] > found["accuracy"]["mode"]


def test_demo_meets_precision_and_preserves_foreign_files():
    scores = json.loads(invoke_cli("demo", "--rows", "1000", "--json").stdout)["scores"]
    for cells in (scores["empty"], scores["wrong"]):
        assert cells["right"] > 0.8 * cells["written"] > 0.4 * cells["cells"]
    assert scores["right already"]["written"] < scores["right already"]["cells"] / 2000
    assert "ground truth" in invoke_cli("demo", "--rows", "1000").stdout
    Path("grimp-demo/orders.yaml").write_text("# mine")
    assert "did not write" in invoke_cli("demo", exit_code=2).stderr


def test_display_progress_draws_bars_on_terminal(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    assert "━" in invoke_cli("run", "spec.yaml", "--step", "extract").stderr


def test_apply_settings_sets_nested_keys():
    settings = [
        "file.separator=|",
        "columns.a.b.allowed=[x, 2]",
        "columns.a.b.pattern=[a-z]",
        "detect.typos=false",
    ]
    spec = apply_settings(Spec(file={"encoding": "cp1252"}), settings)
    assert (spec.file.separator, spec.file.encoding, spec.detect.typos) == ("|", "cp1252", False)
    assert (spec.columns["a.b"].allowed, spec.columns["a.b"].pattern) == (("x", 2), "[a-z]")
    with pytest.raises(InputError, match="KEY=VALUE"):
        apply_settings(spec, ["fill"])


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "grimp_ops", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "evaluate" in result.stdout
    assert "typer" in imported
    assert not imported & {"pydantic", "pyarrow", "numpy", "rich"}
