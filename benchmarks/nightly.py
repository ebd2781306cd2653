"""The errors that daily runs repair, beside one backfill of the same days, and the CPU time of a daily run."""

import argparse
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.markdown import print_table
from grimp_ops.demo import KEY, generate
from grimp_ops.demo.orders import FIRST_DAY, Orders
from grimp_ops.pipeline import Run, run_all
from grimp_ops.spec import Spec, Window


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks nightly", description=__doc__)
    parser.add_argument("--rows", type=int, default=300, help="of each day")
    parser.add_argument("--history-days", type=int, default=30, help="that one backfill cleans first")
    parser.add_argument("--days", type=int, default=10, help="that are then cleaned one by one, and scored")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    day_count = options.history_days + options.days
    orders = generate(options.rows * day_count, day_count=day_count, seed=options.seed)
    with TemporaryDirectory(prefix="grimp-nightly-") as directory:
        pq.write_table(orders.dirty, Path(directory, "orders.parquet"))
        rows = _compare_runs(orders, Path(directory), options.history_days, day_count)
        header = ["run", "errors", "repaired", "recall", "wrong repairs", "CPU seconds of a run"]
        print_table(header, rows, f"{options.days} days of {options.rows} rows, after {options.history_days} days")


def _compare_runs(orders: Orders, directory: Path, first_day: int, day_count: int) -> Iterator[list[object]]:
    def clean_days(name: str, start: int, end: int) -> tuple[pa.Table, float]:
        spec = Spec(name=name, source=directory / "orders.parquet", workdir=directory, key=KEY, partition="ordered_at")
        start_seconds = process_time()
        result = run_all(Run(spec, window=Window(*(FIRST_DAY + timedelta(days=day) for day in (start, end)))))
        artifact = next(step.artifact for step in result.steps if step.name == "impute")
        return pq.read_table(Path(str(artifact), "cleaned")), process_time() - start_seconds

    def score_runs(label: str, name: str, bounds: list[tuple[int, int]]) -> list[object]:
        tables, seconds = zip(*(clean_days(name, *bound) for bound in bounds), strict=True)
        error_count, repaired_count, wrong_count = _count_repairs(orders, pa.concat_tables(tables), first_day)
        return [label, error_count, repaired_count, repaired_count / error_count, wrong_count, f"{median(seconds):.2f}"]

    days = [(day, day + 1) for day in range(first_day, day_count)]
    clean_days("daily", 0, first_day)
    yield score_runs("one backfill of all days", "backfill", [(0, day_count)])
    yield score_runs("daily runs", "daily", days)
    yield score_runs("daily reruns after the backfill", "backfill", days)


def _count_repairs(orders: Orders, cleaned: pa.Table, first_day: int) -> tuple[int, int, int]:
    """Return the counts of errors, of exact repairs and of wrong repairs in the rows from the day `first_day`."""
    is_scored = pc.field("ordered_at") >= Window(FIRST_DAY + timedelta(days=first_day), FIRST_DAY.max).start
    dirty, truth, output = (table.filter(is_scored).sort_by(KEY[0]).to_pandas() for table in (*orders, cleaned))
    is_error, is_correct = dirty.notna() & truth.notna() & (dirty != truth), output == truth
    is_repaired = dirty.notna() & output.notna() & (output != dirty)
    masks = is_error, is_error & is_correct, is_repaired & ~is_correct
    error_count, repaired_count, wrong_count = (int(mask.to_numpy().sum()) for mask in masks)
    return error_count, repaired_count, wrong_count
