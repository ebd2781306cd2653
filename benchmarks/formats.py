"""Delta Lake, Iceberg, Polars and a dbt model in DuckDB, beside the same table in Parquet.

    python -m benchmarks formats
    python -m benchmarks formats --only steps --rows 1000000

`steps` times extract and publish in this process, with no training and an empty ledger. `runs` times a whole run in
a new Python process, imports included. The table is the demo's orders, and each figure is the best of `--repeats`.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake
from pyiceberg.catalog import load_catalog
from upath import UPath

from benchmarks.markdown import print_table
from benchmarks.resource_usage import run_command
from grimp_ops.connectors.base import PublishRequest, create_destination
from grimp_ops.data.memory_tables import convert_like, convert_to_arrow
from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards, write_parquet
from grimp_ops.demo import FDS, KEY, generate
from grimp_ops.pipeline import Run, run_step
from grimp_ops.spec import Spec
from grimp_ops.storage.artifacts import ArtifactStore

_PATH_NAMES = ("Parquet", "Delta Lake", "Iceberg", "dbt, DuckDB", "Polars")
_RUN_SPEC = """
import sys, grimp_ops, grimp_ops.pipeline as pipeline
pipeline.run_all(pipeline.Run(grimp_ops.Spec.load(sys.argv[1])))
"""
_CLEAN_POLARS_FRAME = """
import sys, grimp_ops, polars
spec = grimp_ops.Spec.load(sys.argv[1])
grimp_ops.clean(polars.read_parquet(spec.source), spec).table.write_parquet(spec.target)
"""


def _get_endpoint(path_name: str, directory: Path, table_name: str) -> Any:
    catalog = {"uri": f"sqlite:///{directory}/catalog.db", "warehouse": directory.as_uri()}
    return {
        "Delta Lake": {"delta": str(directory / table_name)},
        "Iceberg": {"iceberg": f"shop.{table_name}", "catalog": catalog},
        "dbt, DuckDB": {"url": str(directory / "warehouse.duckdb"), "table": table_name},
    }.get(path_name, str(directory / f"{table_name}.parquet"))


def _write_sources(orders: pa.Table, directory: Path) -> None:
    pq.write_table(orders, directory / "orders.parquet")
    write_deltalake(directory / "orders", orders)
    catalog = load_catalog(**_get_endpoint("Iceberg", directory, "orders")["catalog"])
    catalog.create_namespace("shop")
    catalog.create_table("shop.orders", orders.schema).append(orders)
    with duckdb.connect(directory / "warehouse.duckdb") as connection:
        connection.from_arrow(orders).create("orders")


def _build_spec_keys(path_name: str, directory: Path, repeat: int, purpose: str) -> dict[str, Any]:
    name = f"{purpose}_{_PATH_NAMES.index(path_name)}_{repeat}"
    source, target = (_get_endpoint(path_name, directory, table_name) for table_name in ("orders", name))
    return {"source": source, "target": target, "workdir": str(directory / f"{name}_work"), "key": KEY, "fds": FDS}


def _measure_cpu_seconds[T](function: Callable[[], T]) -> tuple[T, float]:
    start = process_time()
    return function(), process_time() - start


def _time_steps(path_name: str, directory: Path, repeat: int) -> tuple[float, float]:
    """Return the CPU seconds of extract and of publish. A frame is staged before one, and rebuilt as the other."""
    spec = Spec(**_build_spec_keys(path_name, directory, repeat, "steps"))
    frame = pl.read_parquet(directory / "orders.parquet") if path_name == "Polars" else None

    def extract_rows() -> Any:
        if frame is None:
            return run_step(Run(spec), "extract")
        write_parquet(convert_to_arrow(frame), UPath(directory / "staged.parquet"))
        return run_step(Run(spec.replace(source=directory / "staged.parquet")), "extract")

    result, extract_seconds = _measure_cpu_seconds(extract_rows)
    artifact = next(ArtifactStore(spec).list_attempts("extract", result.fingerprint))
    rows, ledger_path = artifact.open_shards("table"), UPath(directory / "ledger.parquet")
    write_parquet(LEDGER_SCHEMA.empty_table().add_column(1, KEY[0], pa.array([], pa.int64())), ledger_path)
    request = PublishRequest(spec.name, rows, Shards([ledger_path] * len(rows)), artifact.details, "", "")

    def publish_rows() -> Any:
        if frame is None:
            return create_destination(spec, None).publish_table(request)
        return convert_like(pa.concat_tables(rows), frame)

    return extract_seconds, _measure_cpu_seconds(publish_rows)[1]


def _time_run(path_name: str, directory: Path, repeat: int) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of a whole run."""
    spec_path = directory / "orders.yaml"
    spec_path.write_text(json.dumps(_build_spec_keys(path_name, directory, repeat, "runs")))
    script = _CLEAN_POLARS_FRAME if path_name == "Polars" else _RUN_SPEC
    before = os.times()
    _, usage = run_command([sys.executable, "-c", script, str(spec_path)])
    after = os.times()
    return usage.seconds, after.children_user + after.children_system - before.children_user - before.children_system


def _compare_paths(directory: Path, repeat_count: int, is_whole_run: bool) -> Iterator[list[object]]:
    time_path, parquet_seconds = _time_run if is_whole_run else _time_steps, None
    for name in _PATH_NAMES:
        first, second = map(min, zip(*(time_path(name, directory, i) for i in range(repeat_count)), strict=True))
        seconds = [first, second] if is_whole_run else [first + second]
        parquet_seconds = parquet_seconds or seconds
        yield [name, first, second, *(own / other for own, other in zip(seconds, parquet_seconds, strict=True))]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks formats", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=["steps", "runs"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(argv)

    for row_count in options.rows:
        with TemporaryDirectory(prefix="grimp-formats-") as directory:
            _write_sources(generate(row_count).dirty, Path(directory))
            if options.only != "runs":
                rows = _compare_paths(Path(directory), options.repeats, is_whole_run=False)
                print_table(["path", "extract", "publish", "ratio"], rows, f"{row_count:,} rows, in CPU seconds")
            if options.only != "steps":
                rows = _compare_paths(Path(directory), options.repeats, is_whole_run=True)
                header = ["path", "seconds", "CPU seconds", "ratio", "CPU ratio"]
                print_table(header, rows, f"A whole run of {row_count:,} rows")
