"""Hides known cells of a table, and scores the model and the baselines on them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from grimp_ops.data.arrays import BoolArray, FloatArray, to_text
from grimp_ops.data.paths import create_temporary_directory
from grimp_ops.data.schemas import ISSUE_SCHEMA, Action
from grimp_ops.data.shards import Shards
from grimp_ops.data.suggestions import SuggestionCounts, count_ledger_groups, count_suggestions
from grimp_ops.detect.engine import detect_issues, fit_detectors
from grimp_ops.detect.state import DetectionState
from grimp_ops.errors import InputError
from grimp_ops.evaluate import baselines, metrics
from grimp_ops.graph.table_graph import TableGraph
from grimp_ops.impute import impute_shard
from grimp_ops.model import train_model
from grimp_ops.model.calibration import compute_max_distances
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import FD, Kind, Spec
from grimp_ops.spec.tolerance import parse_tolerance

_MODEL_METHOD = "grimp_ops"
# Smaller than MissForest's defaults, with which 20,000 rows take many minutes and gigabytes.
_FOREST = baselines.ForestParameters(tree_count=30, max_iteration_count=2, max_class_count=200, max_rows_per_tree=4000)
_WIDE_FOREST = baselines.ForestParameters(
    tree_count=10, max_iteration_count=1, max_class_count=200, max_rows_per_tree=2000
)
_MAX_NARROW_COLUMN_COUNT = 50

type FrameByMethod = Mapping[str, pd.DataFrame]


class ColumnResult(BaseModel):
    name: str
    kind: str
    hidden: int
    metric: Literal["accuracy", "nrmse"]
    scores: dict[str, float | None]  # by method; None for a constant numeric column
    filled: float  # the fraction of the hidden cells that a run with this spec would fill
    filled_right: float | None  # the fraction of those that are exactly right, or within the column's tolerance
    suggested: float  # the fraction of the hidden cells that such a run would only suggest a value for
    shape: metrics.FrequencyStatistics
    errors_by_frequency: list[metrics.FrequencyBin]


class Evaluation(BaseModel):
    """The output of `grimp-ops evaluate --json`. It holds no cell value."""

    rows: int
    sampled_rows: int
    hidden: int
    fds: list[str]
    methods: list[str]
    accuracy: dict[str, float | None]  # over all hidden categorical cells
    nrmse: dict[str, float | None]  # the mean over the columns of numbers and dates
    filled: float
    suggestions: SuggestionCounts  # for the hidden cells
    shape: metrics.FrequencyStatistics
    errors_by_frequency: list[metrics.FrequencyBin]
    columns: list[ColumnResult]


@dataclass(frozen=True)
class _HoldoutRun:
    """The frames have the model's input columns, with numbers and dates as floats and the others as text."""

    columns: list[ColumnProfile]
    fds: list[FD]
    truth: pd.DataFrame
    hidden: pd.DataFrame
    predicted: pd.DataFrame  # with `fill: all`
    ledger: pa.Table  # of the hidden cells, with the spec's own settings


def evaluate_table(shards: Shards, spec: Spec, row_count: int, hidden_fraction: float) -> Evaluation:
    """Hide `hidden_fraction` of the known cells in a sample of about `row_count` rows, and score each method."""
    run = _run_holdout(shards.sample_rows(row_count, spec.model.seed), spec, hidden_fraction)
    masked = run.truth.mask(run.hidden)
    forest_parameters = _WIDE_FOREST if len(run.columns) > _MAX_NARROW_COLUMN_COUNT else _FOREST
    predicted = {
        _MODEL_METHOD: run.predicted,
        "funforest": baselines.impute_funforest(masked, run.fds, forest_parameters),
        "fd_repair": baselines.impute_fd_repair(masked, run.fds),
        "mode": baselines.impute_mode_or_mean(masked),
    }
    results = [_score_column(column, run, predicted, spec) for column in run.columns if run.hidden[column.name].any()]
    numeric_scores = [result.scores for result in results if result.metric == "nrmse"]
    category_names = [result.name for result in results if result.metric == "accuracy"]
    frequencies, matches_by_method = _match_categories(category_names, run, predicted)
    return Evaluation(
        rows=shards.num_rows,
        sampled_rows=len(run.truth),
        hidden=sum(result.hidden for result in results),
        fds=[str(fd) for fd in run.fds],
        methods=list(predicted),
        accuracy={method: _compute_mean(matches) for method, matches in matches_by_method.items()},
        nrmse={method: _compute_mean(scores[method] for scores in numeric_scores) for method in predicted},
        filled=np.average([result.filled for result in results], weights=[result.hidden for result in results]),
        suggestions=count_suggestions(count_ledger_groups(run.ledger)),
        shape=metrics.average_frequency_statistics(result.shape for result in results),
        errors_by_frequency=metrics.bin_errors_by_frequency(frequencies, matches_by_method),
        columns=results,
    )


def _run_holdout(sample: pa.Table, spec: Spec, hidden_fraction: float) -> _HoldoutRun:
    with create_temporary_directory() as directory:
        fit_detectors(Shards([sample]), spec, directory)
        state = DetectionState.load(directory)
        masked, _ = detect_issues(sample, 0, state, spec)  # a cell with an issue is not ground truth
    columns = [column for column in state.columns if column.kind is not Kind.IGNORE and (column.name,) != spec.key]
    truth = _to_frame(masked, columns)
    hidden = metrics.sample_holdout_mask(truth, hidden_fraction, spec.model.seed)
    hidden.loc[:, [name for name in hidden if name in spec.key or not spec.get_column_spec(name).fill]] = False
    if not hidden.to_numpy().any():
        raise InputError("The table has too few known cells to hide any. Give more rows, or a higher --hide.")
    for name in hidden:
        indexes = pa.array(hidden.index.to_numpy(), pa.int64(), mask=hidden[name].to_numpy())
        masked = masked.set_column(masked.schema.get_field_index(name), name, masked[name].take(indexes))
    model = train_model(TableGraph.from_table(masked, state.columns, state.holding_fds), spec)
    predicted, _ = impute_shard(masked, masked, ISSUE_SCHEMA.empty_table(), 0, model, spec.replace(fill="all"))
    _, ledger = impute_shard(masked, masked, ISSUE_SCHEMA.empty_table(), 0, model, spec)
    is_hidden = hidden.reindex(columns=masked.column_names, fill_value=False).to_numpy()
    column_indexes = pc.index_in(ledger["column"], pa.array(masked.column_names)).to_numpy()
    ledger = ledger.filter(is_hidden[ledger["row"].to_numpy(), column_indexes])
    fds = [fd for fd in state.holding_fds if set(truth) >= {*fd.left, fd.right}]
    return _HoldoutRun(columns, fds, truth, hidden, _to_frame(predicted, columns), ledger)


def _to_frame(table: pa.Table, columns: Sequence[ColumnProfile]) -> pd.DataFrame:
    def convert_column(column: ColumnProfile) -> FloatArray | pd.Series:
        array = table[column.name]
        return column.to_numbers(array) if column.is_continuous else to_text(array).to_pandas()

    return pd.DataFrame({column.name: convert_column(column) for column in columns})


def _score_column(column: ColumnProfile, run: _HoldoutRun, predicted: FrameByMethod, spec: Spec) -> ColumnResult:
    name = column.name
    truth, hidden = run.truth[name], run.hidden[name]
    entries = run.ledger.filter(pc.field("column") == name)
    fills = entries.filter(pc.field("action") == Action.FILLED.value)
    true_values, filled_values = (frame[name][fills["row"].to_numpy()] for frame in (run.truth, run.predicted))
    if column.is_continuous:
        scores = {method: metrics.compute_nrmse(truth, frame[name], hidden) for method, frame in predicted.items()}
        tolerance = parse_tolerance(spec.get_column_spec(name).tolerance)
        is_determined = pc.equal(fills["reason"], "determined").to_numpy()
        distances = compute_max_distances(true_values.to_numpy(), is_determined, column, tolerance)
        is_right, bins = np.abs(true_values - filled_values).to_numpy() <= distances, []
    else:
        frequencies, matches_by_method = _match_categories([name], run, predicted)
        scores = {method: _compute_mean(matches) for method, matches in matches_by_method.items()}
        is_right = metrics.compute_match_mask(true_values, filled_values)
        bins = metrics.bin_errors_by_frequency(frequencies, matches_by_method)
    return ColumnResult(
        name=name,
        kind=column.kind,
        hidden=hidden.sum(),
        metric="nrmse" if column.is_continuous else "accuracy",
        scores=scores,
        filled=len(fills) / hidden.sum(),
        filled_right=_compute_mean(is_right),
        suggested=pc.count(entries["suggested_value"]).as_py() / hidden.sum(),
        shape=metrics.compute_frequency_statistics(truth),
        errors_by_frequency=bins,
    )


def _match_categories(
    names: Iterable[str], run: _HoldoutRun, predicted: FrameByMethod
) -> tuple[FloatArray, dict[str, BoolArray]]:
    """Return, for the hidden cells of the columns `names`, the true values' frequencies and each method's matches."""
    frequencies, matches = [np.empty(0)], {method: [np.empty(0, bool)] for method in predicted}
    for name in names:
        truth, hidden = run.truth[name], run.hidden[name]
        frequencies.append(truth[hidden].map(truth.value_counts(normalize=True)).to_numpy(float))
        for method, frame in predicted.items():
            matches[method].append(metrics.compute_match_mask(truth[hidden], frame[name][hidden]))
    return np.concatenate(frequencies), {method: np.concatenate(masks) for method, masks in matches.items()}


def _compute_mean(values: Iterable) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
