"""A marker in the cells and in the password must reach no log, exception or result."""

import logging
import sys
import traceback
from pathlib import Path

import pandas as pd
import pytest

import grimp_ops
from grimp_ops.cli import main
from grimp_ops.errors import GrimpError
from grimp_ops.pipeline import Run, run_all
from grimp_ops.spec import Spec
from grimp_ops.storage.artifacts import ArtifactWriter
from tests.support.servers import find_free_port

MARKER = "zq7marker"
SUITE = (
    '{"name": "s", "expectations": [{"type": "expect_column_values_to_be_in_set", '
    '"kwargs": {"column": "town", "value_set": ["Oslo"]}}]}'
)
CASES = {
    "success": ({"fds": ["zip -> town"], "columns": {"n": {"kind": "number"}}}, 0),
    "failed suite": ({"expectations": "suite.json"}, 1),
    "repeated key": ({"key": ["town"]}, 2),
    "ragged row": ({"source": "ragged.csv"}, 2),
    "library error": ({"detect": {"typos": False}}, 3),
    "no server": (
        {"source": {"url": f"postgresql://u:{MARKER}@127.0.0.1:{find_free_port()}/db", "table": "t"}},
        3,
    ),
    "url for a file": ({"target": f"postgresql://u:{MARKER}@127.0.0.1/db"}, 2),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("privacy")
    rows = [f"{MARKER}-id{n},{MARKER}-zip{n % 5},{MARKER}-town{n % 5},{n}" for n in range(60)]
    rows += [f"{MARKER}-a,{MARKER}-zip1,,{MARKER}", f"{MARKER}-b,{MARKER}-zip2,{MARKER}-twon2,7"]
    (directory / "in.csv").write_text("\n".join(["id,zip,town,n", *rows, ""]))
    (directory / "ragged.csv").write_text("\n".join(["id,zip,town,n", *rows, f"{rows[0]},{MARKER},1", ""]))
    (directory / "suite.json").write_text(SUITE)
    return directory


def inject_library_error(monkeypatch):
    """Make `detect` raise a ValueError whose message contains a cell value."""
    write_shard = ArtifactWriter.write_shard

    def write_shard_or_fail(writer, index, **tables):
        if "masked" in tables:
            int(tables["masked"]["town"][0].as_py())
        write_shard(writer, index, **tables)

    monkeypatch.setattr(ArtifactWriter, "write_shard", write_shard_or_fail)


@pytest.fixture(params=CASES)
def case(request, directory, monkeypatch, caplog):
    spec_keys, expected_exit_code = CASES[request.param]
    monkeypatch.chdir(directory)
    monkeypatch.delenv("GRIMP_DEBUG", raising=False)
    caplog.set_level(logging.DEBUG)
    if request.param == "library error":
        inject_library_error(monkeypatch)
    base = {"source": "in.csv", "target": "out.csv", "workdir": "work", "key": ["id"], "model": {"epochs": 1}}
    return base | spec_keys, expected_exit_code


def format_error_chain(error):
    """Return all that a logger could print of `error`, including suppressed contexts."""
    return "" if error is None else "".join(traceback.format_exception(error)) + format_error_chain(error.__context__)


def test_run_all_leaks_no_marker(case, capfd, caplog, recwarn):
    spec_keys, expected_exit_code = case
    try:
        output, actual_exit_code = run_all(Run(Spec(**spec_keys))).model_dump_json(), 0
    except GrimpError as error:
        output, actual_exit_code = format_error_chain(error) + repr(vars(error)), error.exit_code
    assert actual_exit_code == expected_exit_code
    assert MARKER not in "".join([output, *capfd.readouterr(), caplog.text, *(str(w.message) for w in recwarn)])
    records = [*Path("work").rglob("manifest.json"), *Path("work").glob("*/runs/**/*.json")]
    assert records and not any(MARKER in record.read_text() for record in records)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_main_leaks_no_marker(case, options, capfd, caplog, monkeypatch):
    spec_keys, expected_exit_code = case
    Path("spec.yaml").write_text(pd.Series(spec_keys).to_json())
    monkeypatch.setattr(sys, "argv", ["grimp-ops", "run", "spec.yaml", *options])
    with pytest.raises(SystemExit) as exit_info:
        main()
    output = "".join([*capfd.readouterr(), caplog.text])
    assert (exit_info.value.code or 0) == expected_exit_code
    assert output and MARKER not in output


def test_clean_locates_library_error_and_reraises_it_when_debugging(directory, monkeypatch):
    frame = pd.read_csv(directory / "in.csv")
    monkeypatch.delenv("GRIMP_DEBUG", raising=False)
    inject_library_error(monkeypatch)
    with pytest.raises(GrimpError, match=r"'detect' failed with ValueError at pipeline/executor\.py:\d+") as error:
        grimp_ops.clean(frame)
    assert MARKER not in format_error_chain(error.value)
    monkeypatch.setenv("GRIMP_DEBUG", "1")
    with pytest.raises(ValueError, match=MARKER):
        grimp_ops.clean(frame)
