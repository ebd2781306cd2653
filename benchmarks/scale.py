"""Time a whole run through the command line, by step, with its peak memory.

    python -m benchmarks scale 1000000 10000000
    python -m benchmarks scale 1000000 --source csv
    python -m benchmarks scale 1000000 --source postgres --url postgresql://localhost/scratch

The table is the demo's orders: 17 columns, with 2% of cells empty. The target is of the source's kind.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.markdown import print_table
from benchmarks.resource_usage import run_cli
from grimp_ops.demo import FDS, KEY, generate

_SLICE_ROW_COUNT = 250_000
_TABLES = {"source": "orders", "target": "clean"}
_NARROW_COLUMNS = [*KEY, "ordered_at", "customer_id", "zip", "city", "state", "sku", "unit_price", "quantity", "amount"]
_NARROW_FDS = ["zip -> city, state", "sku -> unit_price"]
_POSTGRES_TYPES = {
    "bool": "boolean",
    "date32": "date",
    "double": "double precision",
    "int64": "bigint",
    "string": "text",
    "timestamp": "timestamp",
}


def _generate_slices(row_count: int, wrong: float, is_narrow: bool = False) -> Iterator[pa.Table]:
    for start in range(0, row_count, _SLICE_ROW_COUNT):
        table = generate(row_count, error_fraction=wrong, start=start, stop=start + _SLICE_ROW_COUNT).dirty
        yield table.select(_NARROW_COLUMNS) if is_narrow else table


def _write_file(slices: Iterator[pa.Table], path: Path) -> None:
    first = next(slices)
    open_writer = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with open_writer(path, first.schema) as writer:
        writer.write_table(first)
        for table in slices:
            writer.write_table(table)


def _load_postgres(slices: Iterator[pa.Table], connection: Any, name: str) -> None:
    for table in slices:
        columns = ", ".join(f"{f.name} {_POSTGRES_TYPES[str(f.type).split('[')[0]]}" for f in table.schema)
        connection.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(table, text)
        with connection.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv, HEADER)") as copy:
            copy.write(text.getvalue().to_pybytes())
    connection.execute(f"VACUUM ANALYZE {name}")


@contextmanager
def _create_endpoints(options: argparse.Namespace, row_count: int, directory: Path) -> Iterator[dict[str, object]]:
    slices = _generate_slices(row_count, options.wrong, options.narrow)
    if options.source != "postgres":
        _write_file(slices, directory / f"orders.{options.source}")
        yield {"source": f"orders.{options.source}", "target": f"clean.{options.source}"}
        return
    import psycopg

    schema = f"grimp_scale_{uuid4().hex[:8]}"
    with psycopg.connect(options.url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        try:
            _load_postgres(slices, connection, f"{schema}.orders")
            yield {end: {"url": options.url, "table": f"{schema}.{name}"} for end, name in _TABLES.items()}
        finally:
            connection.execute(f"DROP SCHEMA {schema} CASCADE")


def _time_run(options: argparse.Namespace, row_count: int) -> dict[str, float]:
    with (
        TemporaryDirectory(prefix="grimp-scale-", dir=options.directory) as directory,
        _create_endpoints(options, row_count, Path(directory)) as endpoints,
    ):
        spec = Path(directory, "orders.yaml")
        spec.write_text(json.dumps(endpoints | {"key": KEY, "fds": _NARROW_FDS if options.narrow else FDS}))
        output, first = run_cli("run", spec, "--json")
        _, cached = run_cli("run", spec, "--json")
    steps = {step["name"]: step["seconds"] for step in json.loads(output)["steps"]}
    return steps | {"total": first.seconds, "peak MB": round(first.peak_mb), "cached": cached.seconds}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks scale", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--source", choices=["parquet", "csv", "postgres"], default="parquet")
    parser.add_argument("--url", help="a PostgreSQL database in which a schema may be created and dropped")
    parser.add_argument("--wrong", type=float, default=0.01, help="the fraction corrupted in each of eight columns")
    parser.add_argument("--narrow", action="store_true", help="use ten of the columns")
    parser.add_argument("--directory", help="holds the table and the workdir during the run")
    options = parser.parse_args(argv)
    if options.source == "postgres" and not options.url:
        parser.error("--source postgres needs --url")

    results = [{"rows": row_count} | _time_run(options, row_count) for row_count in options.rows]
    print_table(list(results[0]), [list(r.values()) for r in results], f"From {options.source}, in seconds")
    if len(results) > 1:
        time, memory = (results[-1][metric] / results[0][metric] for metric in ("total", "peak MB"))
        print(f"From the first size to the last, time grows {time:.1f} times and memory {memory:.2f} times.")
