"""Time and memory of the parts of a run that use no model, on ten of the demo's columns.

One small run gives the cleaned rows and the ledger, which are repeated. Each part runs in a new process.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from upath import UPath

from benchmarks.markdown import print_table
from benchmarks.resource_usage import run_command
from grimp_ops.connectors.base import PublishRequest, create_destination
from grimp_ops.data.shards import Shards, write_parquet
from grimp_ops.decisions.service import DecisionService
from grimp_ops.demo import generate
from grimp_ops.pipeline import Run, run_all, run_step
from grimp_ops.pipeline.runner import load_run_context
from grimp_ops.pipeline.steps.detect import load_detection_state
from grimp_ops.report import ReportInput, render_report
from grimp_ops.spec import Spec
from grimp_ops.validate import suite_runner, validate_table

_BLOCK_ROW_COUNT, _SHARD_ROW_COUNT, _DECISION_COUNT = 10_000, 250_000, 1_000
_NAMES = ["line_id", "ordered_at", "zip", "city", "state", "sku", "unit_price", "quantity", "amount", "status"]
_QUARTILES = {"quantiles": [0.25, 0.75], "value_ranges": [[0, None], [0, None]]}
_EXPECTATIONS = {
    "expect_column_median_to_be_between": {"column": "amount", "min_value": 0},
    "expect_column_quantile_values_to_be_between": {"column": "line_id", "quantile_ranges": _QUARTILES},
    "expect_column_values_to_be_unique": {"column": "line_id"},
    "expect_column_values_to_not_be_null": {"column": "city", "mostly": 0.5},
}


def _build_spec(directory: Path) -> Spec:
    keys = {"key": "line_id", "fds": "zip -> city, state", "model": {"epochs": 1}}
    return Spec(source=directory / "block.parquet", workdir=directory / "block", **keys)


def _write_tables(directory: Path, shard_count: int) -> None:
    imputed = load_run_context(Run(_build_spec(directory))).get_input("impute")
    blocks = {name: imputed.open_shards(name).read_shard(0) for name in ("cleaned", "ledger")}
    blocks["source"] = pq.read_table(directory / "block.parquet")

    def shift_rows(block: pa.Table, offset: int) -> pa.Table:
        for name in {"row", "line_id"} & set(block.column_names):
            block = block.set_column(block.column_names.index(name), name, pc.add(block[name], offset))
        return block

    for name, block in blocks.items():
        shutil.rmtree(directory / name, ignore_errors=True)
        for index in range(shard_count):
            offsets = range(index * _SHARD_ROW_COUNT, (index + 1) * _SHARD_ROW_COUNT, _BLOCK_ROW_COUNT)
            shard = pa.concat_tables(shift_rows(block, offset) for offset in offsets)
            write_parquet(shard.combine_chunks(), UPath(directory, name, f"{index:06}.parquet"))


def _list_parts(directory: Path) -> dict[str, Callable[[], object]]:
    spec = _build_spec(directory)
    state = load_detection_state(load_run_context(Run(spec)))
    source, cleaned, ledger = (Shards(sorted(UPath(directory, n).iterdir())) for n in ("source", "cleaned", "ledger"))
    spec = spec.replace(source=directory / "source", target=directory / "out.parquet", workdir=directory / "work")
    ids = pa.array(range(1, source.num_rows, source.num_rows // _DECISION_COUNT))
    decisions = pa.table(pd.DataFrame({"line_id": ids, "column": "city", "value": "Conroe"}))
    report = ReportInput(name="orders", run_id="", steps=[], columns=state.columns, source=source, ledger=ledger)
    suite_spec = spec.replace(expectations=directory / "suite.json")
    return {
        "extract, with the batch gate": lambda: run_step(Run(spec), "extract"),
        "decisions": lambda: DecisionService(spec, source, dict).resolve_rows(decisions),
        "validate": lambda: validate_table(source, cleaned, ledger, state.columns, state.holding_fds, spec, None),
        "a suite with quantiles": lambda: suite_runner.run_suite(cleaned, state.columns, suite_spec),
        "publish": lambda: create_destination(spec, None).publish_table(
            PublishRequest("", cleaned, ledger, {}, "", "")
        ),
        "report": lambda: render_report(report),
    }


def _measure_part(directory: Path, name: str) -> list[float]:
    function = _list_parts(directory)[name]
    start_time, start_cpu_time = perf_counter(), process_time()
    function()
    return [perf_counter() - start_time, process_time() - start_cpu_time]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks steps", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.measure:
        return print(json.dumps(_measure_part(Path(options.measure[0]), options.measure[1])))
    with TemporaryDirectory(prefix="grimp-steps-") as location:
        directory = Path(location)
        pq.write_table(generate(_BLOCK_ROW_COUNT).dirty.select(_NAMES), directory / "block.parquet")
        expectations = [{"type": name, "kwargs": kwargs} for name, kwargs in _EXPECTATIONS.items()]
        (directory / "suite.json").write_text(json.dumps({"expectations": expectations}))
        run_all(Run(_build_spec(directory)))
        for row_count in options.rows:
            _write_tables(directory, row_count // _SHARD_ROW_COUNT)
            shutil.rmtree(directory / "work", ignore_errors=True)
            command = [sys.executable, "-m", "benchmarks", "steps", "--measure", location]
            results = {name: run_command([*command, name]) for name in _list_parts(directory)}
            rows = [[name, *json.loads(output), round(usage.peak_mb)] for name, (output, usage) in results.items()]
            print_table(["part", "seconds", "CPU seconds", "peak MB"], rows, f"{row_count:,} rows")
    return None
