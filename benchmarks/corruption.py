"""Repair of errors that are injected into clean tables, with the held-out tables and kinds reported apart.

Each table is corrupted once for each rate with the tuning kinds of errors, and once with the held-out kinds.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import pandas as pd

import grimp_ops
from benchmarks.error_injection import ERROR_KINDS, inject_errors
from benchmarks.markdown import print_table
from benchmarks.repair import F1_CONFIDENCE, compare_cells, read_texts
from benchmarks.tables import parse_names, parse_rates
from grimp_ops.data.schemas import Action

_DEFAULT_CONFIDENCE = grimp_ops.Spec().min_confidence
_SPLITS = ("tuning", "held out")
_SCORE_NAMES = ("Errors", "Detected", f"F1 at {F1_CONFIDENCE}", "Precision", "Recall", "Default repairs", "Right")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks corruption", description=__doc__)
    parser.add_argument("--tuning", type=Path, nargs="*", default=[], help="clean tables that were used for tuning")
    parser.add_argument("--holdout", type=Path, nargs="*", default=[], help="clean tables that were not")
    parser.add_argument("--rates", type=parse_rates, default=[0.01, 0.05, 0.2], help="fractions of the cells")
    parser.add_argument("--kinds", type=parse_names, default=list(ERROR_KINDS), help=", ".join(ERROR_KINDS))
    parser.add_argument("--rows", type=int, default=3000, help="the first rows of each table")
    parser.add_argument("--seed", type=int, default=0, help="selects the errors")
    options = parser.parse_args(argv)
    if unknown := set(options.kinds) - set(ERROR_KINDS):
        parser.error(f"unknown --kinds: {', '.join(sorted(unknown))}")
    if not options.tuning and not options.holdout:
        parser.error("--tuning or --holdout must name a table")
    cells = pd.concat(_run_trials(options), ignore_index=True)
    for title, keys in {
        "By split": ["Tables", "Kinds", "Rate"],
        "By table": ["Tables", "Table"],
        "By kind": ["Tables", "Kinds", "Kind"],
    }.items():
        rows = ((*key, *_score_cells(group)) for key, group in cells.groupby(keys, sort=True))
        print_table((*keys, *_SCORE_NAMES), rows, title)


def _run_trials(options: argparse.Namespace) -> Iterator[pd.DataFrame]:
    for table_split, paths in zip(_SPLITS, (options.tuning, options.holdout), strict=True):
        for path, rate, is_holdout in product(paths, options.rates, (False, True)):
            if kind_names := [name for name in options.kinds if ERROR_KINDS[name].is_holdout == is_holdout]:
                clean = read_texts(path).head(options.rows).astype("string")
                cells = _list_outcomes(clean, *inject_errors(clean, kind_names, rate, options.seed))
                yield cells.assign(Tables=table_split, Table=path.stem, Kinds=_SPLITS[is_holdout], Rate=f"{rate:.0%}")


def _list_outcomes(clean: pd.DataFrame, dirty: pd.DataFrame, kinds: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each non-null cell that has an error or a ledger entry.

    One run gives both thresholds, because `min_confidence` only selects among the same values.
    """
    ledger = grimp_ops.clean(dirty, min_confidence=F1_CONFIDENCE, gates={"max_changed": 1}).changes
    frames = {"truth": clean, "observed": dirty, "Kind": kinds}
    cells = pd.DataFrame({name: frame.stack() for name, frame in frames.items()}).dropna(subset="truth")
    cells = cells.rename_axis(["row", "column"]).join(
        ledger.set_index(["row", "column"])[["action", "new_value", "confidence"]]
    )
    is_error = ~compare_cells(cells["observed"], cells["truth"])
    is_written = cells["action"].isin([Action.REPAIRED, Action.FILLED])
    outcomes = pd.DataFrame(
        {
            "Kind": cells["Kind"].where(is_error, "none"),
            "is_error": is_error,
            "is_reported": cells["action"].notna(),
            "is_written": is_written,
            "is_default": is_written & (cells["confidence"].astype(float) >= _DEFAULT_CONFIDENCE),
            "is_right": is_written & compare_cells(cells["new_value"].astype("string"), cells["truth"]),
        }
    )
    return outcomes[is_error | outcomes["is_reported"]]


def _score_cells(cells: pd.DataFrame) -> tuple[object, ...]:
    error_count, written_count = int(cells["is_error"].sum()), int(cells["is_written"].sum())
    correct_count, defaults = int((cells["is_right"] & cells["is_error"]).sum()), cells[cells["is_default"]]
    return (
        error_count,
        (cells["is_error"] & cells["is_reported"]).sum() / max(error_count, 1),
        2 * correct_count / max(error_count + written_count, 1),
        correct_count / max(written_count, 1),
        correct_count / max(error_count, 1),
        len(defaults),
        defaults["is_right"].astype(float).mean(),
    )
