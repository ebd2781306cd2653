"""Ranks the group keys that predict each column. It never declares an FD: those come from `statistics`.

A group key is scored on pairs of rows with an equal key, by how much more often than random pairs they agree on the
target. One set of pairs scores the key for all targets, and shows which further column would refine it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.data.threads import map_in_threads
from grimp_ops.graph.neighbor_counts import GroupKey, GroupKeyColumn
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, decode_numbers
from grimp_ops.model.encoding import MAX_MAGNITUDE, ColumnEncoder
from grimp_ops.model.experts.base import GOLDEN_RATIO_FRACTION, FitContext


@dataclass(frozen=True)
class SelectionParameters:
    """Limits on counts bound the run time. The other values are heuristics, tuned on the benchmark tables.

    A gain is the fraction of the target's error that a group key removes.
    """

    pair_count_range: tuple[int, int] = (200, 3000)
    max_pair_cell_count: int = 400_000  # row pairs x columns
    sampled_rows_per_pair: int = 8
    small_group_size: int = 4  # sampled rows; a smaller group is sampled as a whole
    max_group_size_count: int = 200  # rows whose group sizes enter a gain
    max_z_score: float = 3.0
    min_binned_distinct_count: int = 50  # exclusive
    bin_sizes: tuple[int, ...] = (4, 24, 200)  # rows
    min_bin_count: int = 20  # exclusive
    max_candidate_count: int = 32  # one-column keys for each target
    max_keys_per_column: int = 2  # so that one null cell does not disable every lookup
    leading_key_count: int = 2  # one-column keys that rank before the composite keys
    composite_start_count: int = 3  # one-column keys that are extended
    max_composite_count: int = 3
    min_composite_ratio: float = 1.05  # of a composite key's gain to that of its best part
    max_refined_target_count: int = 24  # for each key; otherwise the time is cubic in the column count
    min_refinement_ratio: float = 1.1  # of the association with a further column to that without
    min_refinement_margin: float = 0.03  # association
    min_value_association: float = 0.05  # for a lookup of a number to predict values as well as the mean
    min_homogeneous_purity: float = 0.98  # fraction of the row pairs that agree on the target
    min_homogeneous_gain: float = 0.5
    min_gain: float = 0.01
    min_category_gain: float = 0.002  # or the following, if that is less
    min_gain_times_distinct_count: float = 0.1
    min_learnable_gain: float = 0.15  # where the network can learn the association itself
    max_learnable_distinct_count: int = 32
    min_learnable_row_count: int = 2000  # exclusive


PARAMETERS = SelectionParameters()
_MAX_KEY_LENGTH = 3  # columns
_REFINEMENT_COUNT = 2  # further columns that are tried for each key and target


@dataclass(frozen=True)
class GroupKeyScore:
    """Each array has an entry for each target column."""

    gain: FloatArray  # in the rows that have a neighbor
    coverage: float  # the fraction of rows that have a neighbor
    predicts_values: BoolArray  # and not only the mean
    is_homogeneous: BoolArray  # the non-null cells of a group nearly always agree
    refining_columns: IntArray  # targets x _REFINEMENT_COUNT: the best further columns, or -1


def rank_group_keys(context: FitContext) -> list[dict[GroupKey, GroupKeyScore]]:
    """Return each target column's useful group keys with their scores, the best first."""
    matrix, encoders = context.matrix, context.encoders
    scorer = GroupKeyScorer(matrix, encoders, context.seed)
    keys = [(part,) for i, encoder in enumerate(encoders) for part in _list_key_columns(i, matrix[i], encoder)]
    scores = map_in_threads(lambda index: scorer.get_score(keys[index]), range(len(keys)), matrix.shape[1])
    gains = np.array([score.gain * score.coverage for score in scores]).reshape(-1, len(encoders))

    def rank_for_target(target: int) -> dict[GroupKey, GroupKeyScore]:
        order = np.argsort(-gains[:, target], kind="stable")[: PARAMETERS.max_candidate_count]
        ranked = [keys[index] for index in order if keys[index][0].column_index != target]
        ranked = [key for key in ranked if not context.is_excluded_key(key, target)]
        start_keys = ranked[: PARAMETERS.composite_start_count] if encoders[target].distinct_count > 1 else []
        column_indexes = [key[0].column_index for key in ranked]
        useful = [
            key
            for rank, (key, column_index) in enumerate(zip(ranked, column_indexes, strict=True))
            if column_indexes[:rank].count(column_index) < PARAMETERS.max_keys_per_column
            if (score := scorer.get_score(key)).gain[target] * score.coverage
            > _compute_min_gain(encoders[column_index], encoders[target])
        ]
        selected = [*useful[: PARAMETERS.leading_key_count], *_find_composite_keys(scorer, start_keys, target), *useful]
        return {key: scorer.get_score(key) for key in selected}

    return map_in_threads(rank_for_target, range(context.target_count), matrix.shape[1])


def _list_key_columns(column_index: int, ids: NodeIds, encoder: ColumnEncoder) -> list[GroupKeyColumn]:
    """Return the groupings of one column: by value, and by bins, since close codes and dates are often related."""
    parts = [GroupKeyColumn(column_index, 0.0)] if encoder.distinct_count > 1 else []
    if encoder.is_ordered and encoder.distinct_count > PARAMETERS.min_binned_distinct_count:
        numbers = decode_numbers(ids)
        ordered = np.sort(numbers[np.abs(numbers) < MAX_MAGNITUDE])
        for size in PARAMETERS.bin_sizes:
            if size * PARAMETERS.min_bin_count < len(ordered) and size > 2 * len(ordered) / encoder.distinct_count:
                bin_width = float(np.median(ordered[size::size] - ordered[:-size:size]))
                parts += [GroupKeyColumn(column_index, bin_width)] if bin_width else []
    return parts


def _compute_min_gain(source: ColumnEncoder, target: ColumnEncoder) -> float:
    is_source_learnable = source.scaler or source.distinct_count <= PARAMETERS.max_learnable_distinct_count
    is_target_learnable = target.scaler or (
        target.distinct_count <= len(target.class_ids) and target.observed_count > PARAMETERS.min_learnable_row_count
    )
    if is_source_learnable and is_target_learnable:
        return PARAMETERS.min_learnable_gain
    if target.scaler:
        return PARAMETERS.min_gain
    return min(PARAMETERS.min_category_gain, PARAMETERS.min_gain_times_distinct_count / max(target.distinct_count, 1))


def _find_composite_keys(scorer: GroupKeyScorer, start_keys: Sequence[GroupKey], target: int) -> list[GroupKey]:
    """Extend `start_keys` greedily, and return the keys of several columns that score better than their parts."""
    gain_by_key: dict[GroupKey, float] = {}
    ranked: list[GroupKey] = []
    for _ in range(_MAX_KEY_LENGTH - 1):
        for start_key in start_keys:
            for column_index in scorer.get_score(start_key).refining_columns[target]:
                if column_index < 0:
                    continue
                extension = (GroupKeyColumn(int(column_index), 0.0),)
                key = tuple(sorted(start_key + extension, key=lambda part: part.column_index))
                score = scorer.get_score(key)
                part_gain = max(scorer.get_score(start_key).gain[target], scorer.get_score(extension).gain[target])
                improvement = score.gain[target] - PARAMETERS.min_composite_ratio * part_gain
                if improvement * score.coverage > PARAMETERS.min_gain:
                    gain_by_key[key] = score.gain[target] * score.coverage**0.5
        ranked = sorted(gain_by_key, key=lambda key: -gain_by_key[key])
        start_keys = ranked[:1]
    return ranked[: PARAMETERS.max_composite_count]


class GroupKeyScorer:
    def __init__(self, matrix: NodeIds, encoders: Sequence[ColumnEncoder], seed: int) -> None:
        self._matrix = matrix[:, np.random.default_rng(seed).permutation(matrix.shape[1])]
        self._pair_count = int(np.clip(PARAMETERS.max_pair_cell_count // len(matrix), *PARAMETERS.pair_count_range))
        self._numeric_indexes = np.flatnonzero([encoder.scaler is not None for encoder in encoders])
        codes = [_factorize_ids(ids) for ids in self._matrix]
        self._codes = np.stack(codes, 1, dtype=np.int32)
        self._z_scores = np.zeros((matrix.shape[1], len(self._numeric_indexes)), np.float32)
        numeric = [(encoder.scaler, ids) for encoder, ids in zip(encoders, self._matrix, strict=True) if encoder.scaler]
        for index, (scaler, ids) in enumerate(numeric):
            z_scores = scaler.standardize_ids(ids).clip(-PARAMETERS.max_z_score, PARAMETERS.max_z_score)
            self._z_scores[:, index] = z_scores / (z_scores[ids != NO_NODE].std() + 1e-9)
        counts = [np.bincount(column_codes + 1)[1:] for column_codes in codes]
        self._random_agreement = np.array([(n * (n - 1.0)).sum() / max(n.sum() * (n.sum() - 1.0), 1) for n in counts])
        self._known_fractions = np.array([n.sum() / max(len(self._codes), 1) for n in counts])
        self._codes_by_part = {GroupKeyColumn(index, 0.0): column_codes for index, column_codes in enumerate(codes)}
        self._score_by_key: dict[GroupKey, GroupKeyScore] = {}

    def get_score(self, key: GroupKey) -> GroupKeyScore:
        if key not in self._score_by_key:
            self._score_by_key[key] = self._compute_score(key)
        return self._score_by_key[key]

    def _compute_groups(self, key: GroupKey) -> IntArray:
        """Return a number for each row's group, or -1 where a column of `key` is null."""
        groups = np.zeros(len(self._codes), np.int64)
        for part in key:
            if part not in self._codes_by_part:
                self._codes_by_part[part] = _factorize_ids(part.compute_ids(self._matrix))
            codes = self._codes_by_part[part]
            groups = np.where((codes < 0) | (groups < 0), -1, groups * len(groups) + codes)
        return groups

    def _compute_score(self, key: GroupKey) -> GroupKeyScore:
        groups = self._compute_groups(key)
        rows = np.flatnonzero(groups >= 0)
        groups = pd.factorize(groups[rows])[0]
        neighbor_counts = np.bincount(groups)[groups] - 1.0
        first, second = (rows[indexes] for indexes in _sample_pairs(groups, neighbor_counts, self._pair_count))
        first_codes, second_codes = self._codes[first], self._codes[second]
        is_known = ((first_codes >= 0) & (second_codes >= 0)).astype(np.float32)
        is_equal = (first_codes == second_codes) * is_known
        # Pairs x columns. Its mean is Cohen's kappa, and later the intraclass correlation for a numeric column.
        baseline = self._random_agreement
        similarity = (is_equal - np.float32(baseline) * is_known) / np.float32(1.001 - baseline)
        pair_counts = is_known.sum(0)
        value_association = _compute_lower_bound(similarity.sum(0), (similarity**2).sum(0), pair_counts)
        squared_distances = (self._z_scores[first] - self._z_scores[second]) ** 2
        similarity[:, self._numeric_indexes] = (1 - squared_distances / 2) * is_known[:, self._numeric_indexes]
        association = _compute_lower_bound(similarity.sum(0), (similarity**2).sum(0), pair_counts)
        association = np.maximum(association, value_association)
        # The Spearman-Brown formula gives the reliability of a group with few neighbors.
        has_neighbor = neighbor_counts > 0
        support = neighbor_counts[has_neighbor][: PARAMETERS.max_group_size_count, None] * self._known_fractions
        reliability = support * association / (support * association + 1 - association + 1e-9)
        predicts_values = np.ones(len(association), bool)
        predicts_values[self._numeric_indexes] = (
            value_association[self._numeric_indexes] > PARAMETERS.min_value_association
        )
        gain = association * reliability.sum(0) / max(len(support), 1)
        is_pure = is_equal.sum(0) / pair_counts.clip(1) >= PARAMETERS.min_homogeneous_purity
        return GroupKeyScore(
            gain=gain,
            coverage=float(has_neighbor.sum() / max(len(rows), 1)),
            predicts_values=predicts_values,
            is_homogeneous=is_pure & (gain > PARAMETERS.min_homogeneous_gain) & all(not p.bin_width for p in key),
            refining_columns=_find_refining_columns(is_equal, is_known, similarity, association, key),
        )


def _factorize_ids(ids: NodeIds) -> IntArray:
    return np.where(ids == NO_NODE, -1, pd.factorize(ids)[0])


def _sample_pairs(groups: IntArray, neighbor_counts: FloatArray, max_pair_count: int) -> tuple[NDArray, NDArray]:
    """Return up to `max_pair_count` pairs of rows of the same group. The rows must be in random order."""
    rows = np.flatnonzero(neighbor_counts > 0)
    max_row_count = PARAMETERS.sampled_rows_per_pair * max_pair_count
    if len(rows) > max_row_count:
        # Sample small groups as a whole and large groups by row, so that all rows are equally probable.
        fraction = max_row_count / len(rows)
        is_small = neighbor_counts[rows] * fraction < PARAMETERS.small_group_size
        is_group_sampled = groups[rows] * GOLDEN_RATIO_FRACTION % 1 < fraction
        rows = rows[np.where(is_small, is_group_sampled, rows < fraction * len(groups))]
    rows = rows[np.argsort(groups[rows] * len(groups) + rows)]
    starts = np.flatnonzero(groups[rows[1:]] == groups[rows[:-1]])
    starts = starts[:: -(-len(starts) // max_pair_count) or 1]
    return rows[starts], rows[starts + 1]


def _compute_lower_bound(total: FloatArray, squares: FloatArray, count: FloatArray) -> FloatArray:
    """Return the mean, shrunk for a small `count`, minus its standard error, clipped to the range from 0 to 1."""
    count = count.clip(1)
    standard_error = np.sqrt((squares - total**2 / count).clip(0)) / count
    return (total / (count + 1) - standard_error).clip(0, 1)


def _find_refining_columns(
    is_equal: NDArray, is_known: NDArray, similarity: NDArray, association: FloatArray, key: GroupKey
) -> IntArray:
    """For the targets most associated with `key`, find the columns whose equality most raises the association."""
    targets = np.argsort(-association, kind="stable")[: PARAMETERS.max_refined_target_count]
    similarity, target_range = similarity[:, targets], np.arange(len(targets))
    count, total = is_equal.T @ is_known[:, targets], is_equal.T @ similarity
    squares = 2 * (is_equal.T @ similarity**2) - total**2 / count.clip(1)
    lift = _compute_lower_bound(total, squares, count) - PARAMETERS.min_refinement_ratio * association[targets]
    lift = lift - PARAMETERS.min_refinement_margin
    lift[targets, target_range] = lift[[part.column_index for part in key]] = 0
    refining_columns = np.full((len(association), _REFINEMENT_COUNT), -1)
    for rank in range(_REFINEMENT_COUNT):
        best = lift.argmax(0)
        refining_columns[targets, rank] = np.where(lift[best, target_range] > 0, best, -1)
        lift[best, target_range] = 0
    return refining_columns
