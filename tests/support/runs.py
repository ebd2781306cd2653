"""A small orders table and its spec, for tests of whole runs."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from grimp_ops.demo import FDS, KEY, generate
from grimp_ops.pipeline import Run, run_all
from grimp_ops.pipeline.events import StepProgressed
from grimp_ops.spec import Spec

ROW_COUNT = 600


def build_orders_spec(directory, **spec_keys):
    """Write the source unless it exists, and return a spec that splits it into three shards."""
    source = Path(directory, "orders.parquet")
    if not source.exists():
        pq.write_table(generate(ROW_COUNT).dirty, source)
    locations = {"source": source, "target": Path(directory, "out/clean.parquet"), "workdir": Path(directory, "work")}
    settings = {"name": "orders", "key": KEY, "fds": FDS, "shard_rows": ROW_COUNT // 3, "model": {"epochs": 2}}
    return Spec(**locations | settings | spec_keys)


def write_suite(directory, column="quantity", **bounds):
    expectation = {"type": "expect_column_values_to_be_between", "kwargs": {"column": column, **bounds}}
    path = Path(directory, "suite.json")
    path.write_text(json.dumps({"name": "orders", "expectations": [expectation]}))
    return path


def list_executed_steps(result):
    return [step.name for step in result.steps if not step.cached]


def read_published_files(spec):
    """Return the content of each file in the target's directory, by name."""
    return {path.name: path.read_bytes() for path in Path(spec.target).parent.glob("*")}


class CallbackListener:
    """Calls `callback` with each event of `event_type`."""

    def __init__(self, callback, event_type=StepProgressed):
        self._callback, self._event_type = callback, event_type

    def handle_event(self, event):
        if isinstance(event, self._event_type):
            self._callback(event)


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first_run")
    spec = build_orders_spec(directory)
    return directory, run_all(Run(spec, "first"))


@pytest.fixture(scope="session")
def expected_files(first_run):
    """The files that a run without faults publishes."""
    return read_published_files(build_orders_spec(first_run[0]))


@pytest.fixture
def warm_spec(first_run, tmp_path):
    """A spec whose workdir holds a finished run of the same rows, and whose target does not exist yet."""
    shutil.copytree(first_run[0] / "work", tmp_path / "work")
    return build_orders_spec(tmp_path)
