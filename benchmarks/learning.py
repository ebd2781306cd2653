"""Repair after a review of the rows that `select_review_rows` returns, scored on the other rows.

Every cell of those rows is answered from the clean table. DIRTY and GIVEN are as in the benchmark `repair`.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import yaml

import grimp_ops
from benchmarks.error_injection import ERROR_KINDS, inject_errors
from benchmarks.markdown import print_table
from benchmarks.repair import F1_CONFIDENCE, compare_cells, read_texts
from grimp_ops.spec import Spec

_KEY_NAME = "review_row_id"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks learning", description=__doc__)
    parser.add_argument("--dirty", type=Path, help="a directory of dirty and clean pairs")
    parser.add_argument("--corrupt", type=Path, nargs="*", default=[], help="clean tables to inject all kinds into")
    parser.add_argument("--rate", type=float, default=0.05, help="the fraction of their cells that get an error")
    parser.add_argument("--max-rows", type=int, default=3000, help="the first rows of each of them")
    parser.add_argument("--given", type=Path, help="more keys of the spec, by table")
    parser.add_argument("--only", nargs="*", help="the names of the tables to run")
    parser.add_argument("--rows", type=int, default=20, help="the number of reviewed rows")
    parser.add_argument("--wrong", type=float, default=0.3, help="the fraction of answers taken from a random row")
    options = parser.parse_args(argv)
    if not options.dirty and not options.corrupt:
        parser.error("--dirty or --corrupt must name a table")
    print_table(
        (
            *("Table", "F1 before", "F1 after", "Gap closed", "F1 with wrong answers"),
            *("Wrong confident changes before", "After", "With wrong answers"),
        ),
        ((name, *_score_review(*pair, options.rows, options.wrong)) for name, *pair in _load_pairs(options)),
        "Learning from decisions",
    )


def _load_pairs(options: argparse.Namespace) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame, dict[str, Any]]]:
    """Yield each table's name, its dirty and its true cells, and the keys of its spec."""
    given = yaml.safe_load(options.given.read_bytes()) if options.given else {}
    for directory in sorted(path.parent for path in options.dirty.glob("*/dirty.csv")) if options.dirty else ():
        if not options.only or directory.name in options.only:
            dirty, keys = read_texts(directory / "dirty.csv"), given.get(directory.name, {})
            if (directory / "fds.txt").exists():
                keys = keys | {"fds": (directory / "fds.txt").read_text(encoding="utf-8").strip().splitlines()}
            yield directory.name, dirty, read_texts(directory / "clean.csv").set_axis(dirty.columns, axis=1), keys
    for path in options.corrupt:
        truth = read_texts(path).head(options.max_rows).astype("string")
        yield path.stem, inject_errors(truth, list(ERROR_KINDS), options.rate, 0)[0], truth, {}


def _score_review(
    dirty: pd.DataFrame, truth: pd.DataFrame, keys: dict[str, Any], row_count: int, wrong_fraction: float
) -> tuple[object, ...]:
    keys = keys | {"key": [_KEY_NAME], "min_confidence": F1_CONFIDENCE, "gates": {"max_changed": 1}}
    source, generator = dirty.assign(**{_KEY_NAME: dirty.index}), np.random.default_rng(0)
    with TemporaryDirectory() as workdir:  # the runs share one model
        results = [grimp_ops.clean(source, workdir=workdir, **keys)]
        rows = grimp_ops.select_review_rows(results[0], row_count)[_KEY_NAME].to_numpy(int)
        answers = truth.iloc[rows].assign(**{_KEY_NAME: rows}).melt(_KEY_NAME, var_name="column")
        random_rows = generator.integers(len(truth), size=len(answers))
        random_values = truth.to_numpy()[random_rows, truth.columns.get_indexer(answers["column"])]
        wrong_values = answers["value"].mask(generator.random(len(answers)) < wrong_fraction, random_values)
        for decisions in (answers, answers.assign(value=wrong_values)):
            results.append(grimp_ops.clean(source, workdir=workdir, decisions=decisions, **keys))
    scores = [_score_result(result, dirty.drop(rows), truth.drop(rows)) for result in results]
    (before, after, with_wrong), wrong_counts = zip(*scores, strict=True)
    return before, after, (after - before) / max(1 - before, 1e-9), with_wrong, *wrong_counts


def _score_result(result: Any, dirty: pd.DataFrame, truth: pd.DataFrame) -> tuple[float, int]:
    """Return the repair F1 in the rows of `dirty`, and the number of wrong values that reach the default confidence."""
    error_count = changed_count = correct_count = wrong_count = 0
    confident = result.changes[result.changes["new_value"].notna()]
    confident = confident[confident["confidence"] >= Spec().min_confidence]
    for name, old in dirty.items():
        new = result.table[name].loc[dirty.index]
        is_changed, is_right = old.fillna("") != new.fillna(""), compare_cells(new, truth[name])
        was_wrong = ~compare_cells(old, truth[name])
        error_count += int(was_wrong.sum())
        changed_count += int(is_changed.sum())
        correct_count += int((was_wrong & is_right).sum())
        wrong_count += int((~is_right & dirty.index.isin(confident["row"][confident["column"] == name])).sum())
    return 2 * correct_count / max(error_count + changed_count, 1), wrong_count
