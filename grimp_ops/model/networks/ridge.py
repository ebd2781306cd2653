"""A ridge regression of each categorical column on the other columns, which a small table's heads are blended with.

Its errors differ from the network's, so the blend is more accurate than either. One inverse fits all columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp

from grimp_ops.data.arrays import FloatArray, IntArray
from grimp_ops.graph.node_ids import NO_NODE, NodeIds
from grimp_ops.model.base import Record, StoredArray
from grimp_ops.model.encoding import ColumnEncoder


@dataclass(frozen=True)
class RidgeParameters:
    """Limits on counts bound the run time. The other values are heuristics, tuned on the benchmark tables."""

    penalty: float = 15.0  # rows
    max_blend_weight: float = 0.7
    half_weight_row_count: int = 10_000  # the network gains more from further rows than a linear model does
    max_row_count: int = 20_000
    max_feature_count: int = 800
    max_values_per_class: int = 2  # distinct values of a categorical column, over its class count


PARAMETERS = RidgeParameters()
# A saved model depends on these two.
_MAX_ONE_HOT_NUMBER_COUNT = 6  # distinct values; a numeric column with more is interpolated between knots
_KNOT_COUNT = 4


class RidgeEnsemble(Record):
    feature_offsets: StoredArray  # the index of each column's first feature, then the feature count
    weights: StoredArray  # features x features: the contribution of each feature to the probability of each class
    feature_means: StoredArray  # over the non-null cells of the feature's column
    blend_weight: float

    @classmethod
    def fit_ensemble(cls, matrix: NodeIds, encoders: Sequence[ColumnEncoder]) -> Self | None:
        """Return None for a large table, or for one with a high-cardinality column, which only the network reads."""
        if any(
            not e.scaler and e.distinct_count > PARAMETERS.max_values_per_class * len(e.class_ids) for e in encoders
        ):
            return None
        widths = np.array([_count_features(encoder) for encoder in encoders]) * matrix.any(1)
        offsets, row_count = np.append(0, widths.cumsum()), matrix.shape[1]
        targets = [index for index in np.flatnonzero(widths).tolist() if not encoders[index].scaler]
        if not targets or row_count > PARAMETERS.max_row_count or offsets[-1] > PARAMETERS.max_feature_count:
            return None
        features, feature_columns = _encode_rows(matrix, encoders, offsets), np.repeat(np.arange(len(widths)), widths)
        known_counts = (matrix != NO_NODE).sum(1)
        means, identity = features.sum(0) / known_counts[feature_columns], np.eye(offsets[-1])
        # The features of a non-null cell sum to one, so this centers them and leaves a null cell at zero.
        centering = identity - (feature_columns[:, None] == feature_columns) * means
        precision = np.linalg.inv(centering.T @ ((features.T @ features) @ centering) + PARAMETERS.penalty * identity)
        weights = np.zeros_like(identity)
        for index in targets:
            is_target = feature_columns == index
            solution = np.linalg.solve(precision[np.ix_(is_target, is_target)], precision[is_target])
            weights[:, is_target] = -solution.T * ~is_target[:, None] * row_count / known_counts[index]
        return cls(
            feature_offsets=offsets,
            weights=(centering @ weights).astype(np.float32),
            feature_means=means,
            blend_weight=PARAMETERS.max_blend_weight / (1 + row_count / PARAMETERS.half_weight_row_count),
        )

    def encode_rows(self, matrix: NodeIds, encoders: Sequence[ColumnEncoder]) -> sp.csr_array:
        return _encode_rows(matrix, encoders, self.feature_offsets)

    def predict_probabilities(self, features: sp.csr_array, column_index: int) -> FloatArray | None:
        """Return rows x classes for a categorical column, or None if the column has no features."""
        classes = slice(*self.feature_offsets[column_index : column_index + 2])
        if classes.start == classes.stop:
            return None
        scores = (self.feature_means[classes] + features @ self.weights[:, classes]).clip(0)
        return scores / scores.sum(1, keepdims=True)


def _count_features(encoder: ColumnEncoder) -> int:
    if encoder.scaler and encoder.distinct_count > _MAX_ONE_HOT_NUMBER_COUNT:
        return _KNOT_COUNT
    return len(encoder.class_ids) if encoder.distinct_count > 1 else 0


def _encode_rows(matrix: NodeIds, encoders: Sequence[ColumnEncoder], offsets: IntArray) -> sp.csr_array:
    """Return rows x features. A cell is one-hot by class, or a number is split between its two nearest knots."""
    indexes = np.flatnonzero(np.diff(offsets)).tolist()
    positions = np.stack([offsets[i] + _compute_feature_positions(matrix[i], encoders[i]) for i in indexes], 1)
    lower, is_known = positions.astype(np.int32), (matrix[indexes] != NO_NODE).T
    entries = np.hstack([1 - positions + lower, positions - lower]) * np.hstack([is_known, is_known])
    is_stored = entries > 0
    parts = entries[is_stored], np.hstack([lower, lower + 1])[is_stored], np.append(0, is_stored.sum(1).cumsum())
    return sp.csr_array(parts, (len(positions), offsets[-1]))


def _compute_feature_positions(ids: NodeIds, encoder: ColumnEncoder) -> FloatArray:
    if not encoder.scaler or encoder.distinct_count <= _MAX_ONE_HOT_NUMBER_COUNT:
        return encoder.encode_labels(ids)[0].astype(float)
    knots = encoder.scaler.knots
    return np.interp(encoder.scaler.standardize_ids(ids), knots, np.linspace(0, _KNOT_COUNT - 1, len(knots)))
