"""`extract` and `publish` on PostgreSQL beside psql's \\copy, and a nightly partition with a reused model.

    python -m benchmarks warehouse
    python -m benchmarks warehouse --only copy --rows 200000
    python -m benchmarks warehouse --only night --night-rows 20000 --nights 10

It starts a PostgreSQL server of its own on loopback, with fsync on. The table is the demo's orders.
"""

import argparse
import json
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.markdown import print_table
from benchmarks.resource_usage import run_cli, run_command
from grimp_ops.connectors.base import PublishRequest
from grimp_ops.connectors.sql.connector import SqlDestination
from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards
from grimp_ops.demo import FDS, KEY, generate
from grimp_ops.pipeline import Run, run_all, run_step
from grimp_ops.spec import Database, Spec
from grimp_ops.spec.partitions import Window
from tests.support.postgres import PostgresDatabase, start_postgres

_COPIED_COLUMN_COUNT = 12
_REPEATS = 3
_FIRST_DAY = date(2026, 1, 1)


def _load_orders(database: PostgresDatabase, table: pa.Table) -> None:
    spec, ledger = Spec(), Shards([LEDGER_SCHEMA.empty_table()])
    request = PublishRequest(spec.name, Shards([table]), ledger, {}, fingerprint="", run_id="")
    SqlDestination(Database(url=database.url, table="orders"), spec, None).publish_table(request)
    database.run_sql("ALTER TABLE orders ADD PRIMARY KEY (line_id); CREATE INDEX ON orders (ordered_at)")
    database.run_sql("VACUUM ANALYZE orders")


def _build_endpoints(database: PostgresDatabase) -> dict[str, dict[str, str]]:
    return {
        "source": {"url": database.url, "table": "orders"},
        "target": {"url": database.url, "table": "clean"},
    }


def _time_psql(database: PostgresDatabase, *commands: str) -> float:
    options = [part for command in commands for part in ("-c", command)]
    return run_command(["psql", "-qX1", "-v", "ON_ERROR_STOP=1", database.url, *options])[1].seconds


def _time_copy(database: PostgresDatabase, directory: Path, rows: int) -> Iterator[list[object]]:
    """Yield the best of three times for each step. psql always copies into an empty table, and writes no ledger."""
    orders = generate(rows).dirty
    _load_orders(database, orders.select(range(_COPIED_COLUMN_COUNT)))
    spec = Spec(**_build_endpoints(database), key=KEY, workdir=directory / "work")
    run = Run(spec, run_all(Run(spec)).run_id)
    copy_out, copy_in = (
        f"\\copy orders TO '{directory}/rows.csv' CSV",
        f"\\copy plain FROM '{directory}/rows.csv' CSV",
    )

    def time_extract(repeat: int) -> tuple[float, float]:
        fresh = spec.replace(workdir=directory / f"work{repeat}")
        return run_step(Run(fresh), "extract").seconds, _time_psql(database, copy_out)

    def time_create(repeat: int) -> tuple[float, float]:
        database.run_sql("DROP TABLE IF EXISTS clean, clean_changes, plain; CREATE TABLE plain (LIKE orders)")
        database.run_sql("CHECKPOINT")
        return run_step(run, "publish").seconds, _time_psql(database, copy_in)

    def time_replace(repeat: int) -> tuple[float, float]:
        database.run_sql("UPDATE clean_grimp_runs SET fingerprint = ''; TRUNCATE plain")
        database.run_sql("VACUUM ANALYZE")
        database.run_sql("CHECKPOINT")
        return run_step(run, "publish").seconds, _time_psql(database, copy_in)

    timers = {"extract": time_extract, "publish, new table": time_create, "publish, replacing every row": time_replace}
    for name, timer in timers.items():
        our_seconds, psql_seconds = map(min, zip(*map(timer, range(_REPEATS)), strict=True))
        yield [name, our_seconds, psql_seconds, our_seconds / psql_seconds]


def _compute_accuracy(result: Path, dirty: pa.Table, truth: pa.Table) -> float:
    """Return the accuracy on the hidden text cells of `dirty`, which is the last rows of the cleaned table."""
    cleaned = pq.read_table(result / "cleaned").sort_by(KEY[0])
    cleaned = cleaned.slice(len(cleaned) - len(dirty))
    correct_count = hidden_count = 0
    for field in dirty.schema:
        if pa.types.is_string(field.type):
            is_hidden = pc.and_(dirty[field.name].is_null(), truth[field.name].is_valid())
            correct_count += pc.sum(pc.equal(cleaned[field.name], truth[field.name]).filter(is_hidden)).as_py() or 0
            hidden_count += pc.sum(is_hidden).as_py()
    return correct_count / hidden_count


def _time_partition(database: PostgresDatabase, directory: Path, options: argparse.Namespace) -> Iterator[list[object]]:
    """A model is trained on the first days, later nights reuse it, and the last night is measured."""
    days = options.trained_days + options.nights
    dirty, truth = generate(options.night_rows * days, day_count=days, error_fraction=0)
    _load_orders(database, dirty)
    path = directory / "orders.yaml"
    path.write_text(
        json.dumps(_build_endpoints(database) | {"key": KEY, "fds": FDS, "partition": "ordered_at", "fill": "all"})
    )
    bounds = [_FIRST_DAY + timedelta(days=day) for day in (0, *range(options.trained_days, days + 1))]
    for window in map(Window, bounds[:-2], bounds[1:-1], strict=False):
        run_all(Run(Spec.load(path), window=window))
    is_last_partition = pc.field("ordered_at") >= Window(*bounds[-2:]).start
    last_partition = dirty.filter(is_last_partition), truth.filter(is_last_partition)
    for name, arguments in (("the last night", ["--partition", bounds[-2]]), ("all the rows", [])):
        output, usage = run_cli("run", path, "--json", *arguments)
        steps = {step["name"]: step for step in json.loads(output)["steps"]}
        accuracy = _compute_accuracy(Path(steps["impute"]["artifact"]), *last_partition)
        by_step = ", ".join(f"{step['name']} {step['seconds']:.1f}" for step in steps.values())
        yield [name, steps["train"]["rows"], usage.seconds, accuracy, by_step, steps["train"]["notes"][0]]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks warehouse",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--only", choices=["copy", "night"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the table that is copied")
    parser.add_argument("--night-rows", type=int, default=100_000)
    parser.add_argument("--trained-days", type=int, default=3)
    parser.add_argument("--nights", type=int, default=3, help="that reuse the model")
    options = parser.parse_args(argv)

    with start_postgres(is_durable=True) as server, TemporaryDirectory(prefix="grimp-warehouse-") as directory:
        if options.only != "night":
            rows = _time_copy(server.create_database(), Path(directory), options.rows)
            title = f"{options.rows:,} rows of {_COPIED_COLUMN_COUNT} columns, in seconds"
            print_table(["step", "grimp-ops", "psql \\copy", "ratio"], rows, title)
        if options.only != "copy":
            header = ["run", "rows", "seconds", "accuracy on the last night", "seconds by step", "model"]
            print_table(
                header, _time_partition(server.create_database(), Path(directory), options), "A nightly partition"
            )
