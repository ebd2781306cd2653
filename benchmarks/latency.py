"""How long a saved model takes to load, and to fill one row or many with a fifth of the cells hidden."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat

import pandas as pd

import grimp_ops
from benchmarks.markdown import print_table
from benchmarks.resource_usage import measure_usage
from benchmarks.tables import build_table_parser, find_tables, load_table
from grimp_ops.evaluate.metrics import sample_holdout_mask


def main(argv: list[str]) -> None:
    parser = build_table_parser("latency", __doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the large batch, drawn from the table")
    options = parser.parse_args(argv)

    def generate_rows() -> Iterator[list[object]]:
        for path in find_tables(options.directory, options.tables):
            yield [path.stem, *_time_model(load_table(path), options.rows, options.seed)]

    header = ["table", "columns", "fit, s", "load, s", "1 row, ms", f"{options.rows:,} rows, s"]
    print_table(header, generate_rows(), "A saved model")


def _time_model(table: pd.DataFrame, row_count: int, seed: int) -> list[object]:
    batch = table.sample(row_count, replace=True, random_state=seed, ignore_index=True)
    batch = batch.mask(sample_holdout_mask(batch, 0.2, seed))
    single_row = batch[batch.isna().any(axis=1)].head(1)
    grimp_ops.GrimpImputer().fit(table.head(50))  # excludes the imports from the timing
    with TemporaryDirectory() as directory:
        with measure_usage() as fit_usage:
            imputer = grimp_ops.GrimpImputer().fit(table)
        imputer.save(Path(directory) / "model")
        with measure_usage() as load_usage:
            saved = grimp_ops.GrimpImputer.load(Path(directory) / "model")
        single_row_seconds = median(repeat(lambda: saved.transform(single_row), number=1, repeat=21))
        with measure_usage() as batch_usage:
            saved.transform(batch)
    return [
        table.shape[1],
        f"{fit_usage.seconds:.1f}",
        load_usage.seconds,
        f"{single_row_seconds * 1000:.1f}",
        f"{batch_usage.seconds:.2f}",
    ]
