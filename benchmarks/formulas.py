"""Exact recovery of the columns that formulas determine, with default settings.

Each result of a discovered formula, or each of COLUMNS, is hidden alone in one run, unless --all-columns is given.
"""

import time
from collections.abc import Iterator

import numpy as np
import pandas as pd

import grimp_ops
from benchmarks.markdown import print_table
from benchmarks.tables import build_table_parser, find_tables, load_table, parse_names
from grimp_ops.data.frames import from_frame
from grimp_ops.evaluate.metrics import sample_holdout_mask
from grimp_ops.graph.formula_table import build_formula_table
from grimp_ops.graph.node_ids import encode_cells
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.statistics.formula_discovery import find_formulas

HEADER = ("table", "column", "hidden", "written", "exact, of hidden", "exact, of written", "stated confidence")
_MAX_ERROR = 0.01  # a decimal is right within one unit of its last digit, and within a cent


def main(argv: list[str]) -> None:
    parser = build_table_parser("formulas", __doc__)
    parser.add_argument("--columns", type=parse_names, help="the columns to score (default: the formulas' results)")
    parser.add_argument("--rate", type=float, default=0.05, help="the fraction of cells to hide")
    parser.add_argument("--all-columns", action="store_true", help="hide cells of every column, in one run")
    options = parser.parse_args(argv)
    formula_rows, score_rows = [], []
    for path in sorted(find_tables(options.directory, options.tables)):
        truth = load_table(path)
        table = from_frame(truth)
        columns = infer_profiles(table, grimp_ops.Spec())
        encoded, start = (
            build_formula_table(columns, [encode_cells(table[c.name], c) for c in columns]),
            time.process_time(),
        )
        formulas = find_formulas(encoded, [])
        formula_rows.append([path.stem, time.process_time() - start, "; ".join(map(str, formulas))])
        names = {*(options.columns or (fitted.formula.result for fitted in formulas))}
        scored = [column for column in columns if column.name in names]
        hidden = sample_holdout_mask(truth, options.rate, options.seed)
        for run_columns in [scored] if options.all_columns and scored else [[column] for column in scored]:
            mask = hidden & (options.all_columns | truth.columns.isin([column.name for column in run_columns]))
            score_rows += ([path.stem, *row] for row in _score_columns(truth, mask, run_columns))
    print_table(("table", "CPU seconds", "formulas"), formula_rows, "Discovery")
    print_table(HEADER, score_rows, f"Default fills, {options.rate:.0%} hidden")


def _score_columns(truth: pd.DataFrame, hidden: pd.DataFrame, columns: list[ColumnProfile]) -> Iterator[list[object]]:
    result = grimp_ops.clean(truth.mask(hidden))
    tables = from_frame(truth), from_frame(result.table)
    for column in columns:
        rows = np.flatnonzero(hidden[column.name])
        expected, actual = (column.to_numbers(table[column.name])[rows] for table in tables)
        step = column.unit
        is_exact = np.abs(actual - expected) <= min(step, _MAX_ERROR) * (step < 1) + 1e-9
        is_written = np.isfinite(actual)
        entries = result.changes[result.changes["column"] == column.name].set_index("row")
        confidence = entries["confidence"].reindex(rows[is_written]).astype(float).mean()
        precision = is_exact.sum() / max(is_written.sum(), 1)
        yield [column.name, len(rows), is_written.mean(), is_exact.mean(), precision, confidence]
