"""Hide cells, have a method fill them, and compare with what was hidden."""

import sys
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.methods import impute_table
from benchmarks.missingness import PATTERNS, add_typos
from benchmarks.resource_usage import measure_usage
from benchmarks.tables import load_table
from grimp_ops.demo import generate
from grimp_ops.evaluate.metrics import compute_match_mask, compute_nrmse, is_numeric_series

SCORE_HEADER = ("accuracy", "NRMSE", "seconds", "peak MB")


class Task(NamedTuple):
    path: Path
    rate: float
    seed: int = 0
    fds: tuple[str, ...] = ()
    pattern: str = "at random"
    typos: float = 0.0


class Score(NamedTuple):
    accuracy: float  # over all the hidden cells that are not numbers
    nrmse: float  # the mean over the numeric columns
    seconds: float
    peak_mb: float

    def format_cells(self) -> list[object]:
        return [self.accuracy, self.nrmse, f"{self.seconds:.1f}", round(self.peak_mb)]


def aggregate_scores(scores: Sequence[Score]) -> Score:
    """Return the mean quality, the total time and the highest peak memory."""
    frame = pd.DataFrame(scores)
    return Score(frame["accuracy"].mean(), frame["nrmse"].mean(), frame["seconds"].sum(), frame["peak_mb"].max())


def run_method(method: str, tasks: Sequence[Task], codes: Collection[str]) -> dict[Task, Score]:
    """Score `method` in a new process, so that it shares no memory or thread pool with another."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_run_tasks, method, tasks, codes).result()


def _run_tasks(method: str, tasks: Sequence[Task], codes: Collection[str]) -> dict[Task, Score]:
    warnings.simplefilter("ignore")
    # The first call excludes the imports from the timing.
    impute_table(method, generate(200, null_fraction=0.1).dirty.select(["category", "status", "amount"]).to_pandas())
    scores = {}
    for task in tasks:
        scores[task] = score_task(method, task, codes)
        print(
            method,
            task.path.stem,
            task.rate,
            *(f"{x:.3f}" for x in scores[task]),
            file=sys.stderr,
            flush=True,
        )
    return scores


def score_task(method: str, task: Task, codes: Collection[str]) -> Score:
    truth = load_table(task.path)
    hidden = PATTERNS[task.pattern](truth, task.rate, task.seed)
    masked = (add_typos(truth, task.typos, task.seed + 1) if task.typos else truth).mask(hidden)
    with measure_usage() as usage:
        filled = impute_table(method, masked, task.fds)
    return Score(*score_fills(truth, filled, hidden, codes), usage.seconds, usage.peak_mb)


def score_fills(
    truth: pd.DataFrame, filled: pd.DataFrame, hidden: pd.DataFrame, codes: Collection[str]
) -> tuple[float, float]:
    """Return the accuracy and the NRMSE of the `hidden` cells, as in `Score`."""
    is_correct, errors = [np.empty(0, bool)], []
    for name, column in truth.items():
        if not is_numeric_series(column):
            is_correct.append(compute_match_mask(column[hidden[name]], filled[name][hidden[name]]))
        elif name not in codes:
            errors.append(compute_nrmse(column, filled[name], hidden[name]))
    accuracy, error = pd.Series(np.concatenate(is_correct)).mean(), pd.Series(errors, dtype=float).mean()
    return float(accuracy), float(error)
