"""Selects the context columns that improve held-out predictions of a table's incomplete columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import FloatArray, IntArray, factorize_array, is_numeric_type
from grimp_ops.data.shards import iterate_in_threads
from grimp_ops.links.keys import format_values
from grimp_ops.links.messages import Message
from grimp_ops.profile.column import ColumnProfile

# Heuristics. Each context column slows training, and a useless one adds noise.
_MIN_OBSERVED_COUNT = 40  # cells of a target or of a feature
_MAX_TARGET_COUNT = 24
_MAX_SELECTED_COUNT = 10
_MAX_CONTEXT_CATEGORY_COUNT = 60  # more values only restate the foreign key
_MIN_GAIN = 0.05  # the relative decrease of the held-out squared error
_MIN_T_STATISTIC = 1.5  # of that decrease
_MIN_IMPORTANCE_RATIO = 0.25  # to the most important context column of the same target
_HOLDOUT_FRACTION = 0.3
_TREE_COUNT = 25
_TREE_PARAMETERS = {
    "learning_rate": 0.25,
    "num_leaves": 12,
    "min_data_in_leaf": 8,
    "max_bin": 63,
    "num_threads": 1,
    "force_col_wise": True,
    "deterministic": True,
    "verbose": -1,
}


def select_context_columns(
    sample: pa.Table, profiles: Mapping[str, ColumnProfile], context: Message, target_names: Sequence[str]
) -> list[str]:
    """Compare boosted trees with and without `context` for each of `target_names`, and return the useful labels."""
    own = {name: _encode_column(sample[name], profile) for name, profile in profiles.items()}
    candidates = {}
    for label, column in context.columns.items():
        numbers = _encode_column(context.arrays[label], column.profile)
        observed = numbers[~np.isnan(numbers)]
        is_informative = len(observed) >= _MIN_OBSERVED_COUNT and observed.min() < observed.max()
        if (
            is_informative
            and column.filled_name is None
            and (column.profile.is_continuous or observed.max() < _MAX_CONTEXT_CATEGORY_COUNT)
        ):
            candidates[label] = numbers
    is_discrete = {name: not profile.is_continuous for name, profile in profiles.items()}
    is_discrete |= {label: not context.columns[label].profile.is_continuous for label in candidates}

    def compute_gains(name: str) -> dict[str, float]:
        rows = np.flatnonzero(~np.isnan(own[name]))
        if len(rows) < _MIN_OBSERVED_COUNT or (target := _encode_target(sample[name], profiles[name], rows)) is None:
            return {}
        features = {other: numbers[rows] for other, numbers in own.items() if other != name}
        errors, _ = _compute_holdout_errors(features, is_discrete, target)
        labels = [n for n in candidates if not n.startswith("interpolated(") or n == f"interpolated({name})"]
        if not labels or errors.mean() < _MIN_GAIN**2:  # the table's own columns may determine it
            return {}
        features |= {label: candidates[label][rows] for label in labels}
        linked_errors, importances = _compute_holdout_errors(features, is_discrete, target)
        decreases, best_importance = errors - linked_errors, max(importances[label] for label in labels)
        noise = _MIN_T_STATISTIC * decreases.std() / np.sqrt(len(decreases))
        if not (decreases.mean() > max(noise, _MIN_GAIN * errors.mean()) and best_importance):
            return {}
        gain = np.sqrt(errors.mean()) - np.sqrt(linked_errors.mean())
        ratios = {label: importances[label] / best_importance for label in labels}
        return {label: gain * ratio for label, ratio in ratios.items() if ratio >= _MIN_IMPORTANCE_RATIO}

    gains: dict[str, float] = defaultdict(float)
    for target_gains in iterate_in_threads(compute_gains, target_names[:_MAX_TARGET_COUNT] if candidates else []):
        for label, gain in target_gains.items():
            gains[label] += gain
    return sorted(gains, key=lambda label: -gains[label])[:_MAX_SELECTED_COUNT]


def _encode_target(cells: pa.ChunkedArray, profile: ColumnProfile, rows: IntArray) -> FloatArray | None:
    """Return the standardized target of a regression, or None if the cells are constant or nearly all distinct."""
    if profile.is_continuous or is_numeric_type(cells.type):  # neighboring codes are often related
        target = profile.to_numbers(cells)[rows]
    else:  # the most frequent values, up to half of the cells, against the others
        codes = _encode_column(cells, profile)[rows].astype(int)
        counts = np.bincount(codes)
        if len(counts) > len(rows) / 4:
            return None
        order = np.argsort(-counts, kind="stable")
        target = np.isin(codes, order[: max(1, (counts[order].cumsum() <= len(rows) / 2).sum())]).astype(float)
    return (target - target.mean()) / target.std() if target.std() > 0 else None


def _encode_column(array: pa.Array | pa.ChunkedArray, profile: ColumnProfile) -> FloatArray:
    if profile.is_continuous:
        return profile.to_numbers(array)
    codes, _ = factorize_array(format_values(array))
    return np.where(codes < 0, np.nan, codes)


def _compute_holdout_errors(
    features: dict[str, FloatArray], is_discrete: Mapping[str, bool], target: FloatArray
) -> tuple[FloatArray, dict[str, float]]:
    """Return the squared error of each held-out row, and the importance of each feature."""
    import lightgbm

    is_holdout = np.random.default_rng(0).random(len(target)) < _HOLDOUT_FRACTION
    if not features:
        return (target[is_holdout] - target[~is_holdout].mean()) ** 2, {}
    matrix = np.column_stack(list(features.values()))
    categorical_indexes = [index for index, name in enumerate(features) if is_discrete[name]]
    dataset = lightgbm.Dataset(matrix[~is_holdout], target[~is_holdout], categorical_feature=categorical_indexes)
    booster = lightgbm.train(_TREE_PARAMETERS, dataset, _TREE_COUNT)
    errors = (np.asarray(booster.predict(matrix[is_holdout], num_threads=1)) - target[is_holdout]) ** 2
    return errors, dict(zip(features, booster.feature_importance("gain").tolist(), strict=True))
