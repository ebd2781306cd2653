"""Runs the examples of README.md and docs/, a page at a time, in a directory that holds a small orders table.

Python blocks run in order. A YAML block must be a spec, or a part of one. In a `sh` block, the lines that
start with `grimp-ops` run. A block with `title="name"` is first written to that file.
`<!-- not run: why -->` on the line above exempts a block.
"""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from grimp_ops.cli.commands import app
from grimp_ops.demo import generate
from grimp_ops.demo.samples import write_csv
from grimp_ops.spec import Spec

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^(<!-- not run.*-->\n+)?```(\w*)(?: title="(.+)")?\n((?:.*\n)*?)```$', re.MULTILINE)
SUITE = {"name": "orders", "expectations": [{"type": "expect_column_to_exist", "kwargs": {"column": "city"}}]}


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "airflow"))
    Path("data").mkdir()
    for name in ("orders.csv", "data/orders.csv"):
        write_csv(generate(300).dirty, Path(name))
    Path("orders.yaml").write_text("source: orders.csv\ntarget: out/orders.parquet\nkey: [line_id]\n")
    Path("suite.json").write_text(json.dumps(SUITE))


def run_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words and Path(words[0]).name == "grimp-ops":
            arguments, file = (words[1:-2], words[-1]) if ">" in words else (words[1:], None)
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            if file:
                Path(file).write_text(result.stdout)


@pytest.mark.usefixtures("example_directory")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_examples_run(page):
    namespace = {"__name__": "example", "__file__": str(Path("example.py").absolute())}
    for exempt, language, title, block in BLOCK.findall(page.read_text()):
        code = compile(block, page.name, "exec") if language == "python" else None
        if exempt:
            continue
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(block)
        if code:
            exec(code, namespace)
        elif language == "yaml":
            Spec(**yaml.safe_load(block))
        elif language == "sh":
            run_commands(block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
    links = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_spec_page_documents_every_key():
    schema = Spec.model_json_schema()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section.get("properties", ())}
    assert keys - set(re.findall(r"`(\w+)`", (ROOT / "docs/spec.md").read_text())) == set()
