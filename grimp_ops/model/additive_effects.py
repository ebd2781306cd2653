"""Infers a category from a number that is nearly a sum of category effects, as a bill is of its options' prices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from grimp_ops.data.arrays import FloatArray
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, find_id_indexes
from grimp_ops.model.base import CANDIDATE_COUNT, Record, StoredArray
from grimp_ops.model.encoding import ColumnEncoder


@dataclass(frozen=True)
class AdditiveParameters:
    """Limits on counts bound the run time. The other values are heuristics."""

    max_row_count: int = 10_000
    max_column_count: int = 40
    max_class_count: int = 12  # at least CANDIDATE_COUNT
    min_rows_per_effect: int = 8
    min_input_count: int = 3  # the lookups and the network learn sums of fewer
    penalty: float = 0.01  # rows; only makes collinear inputs solvable
    # In standard deviations of the number.
    min_effect_std: float = 0.03
    max_screening_error: float = 0.8  # includes the error of the null inputs
    error_range: tuple[float, float] = (0.005, 0.15)
    outlier_likelihood: float = 0.001  # relative to that of a residual of zero
    min_class_probability: float = 0.01  # before the update, so that it can overrule the network


PARAMETERS = AdditiveParameters()


class AdditiveEffects(Record):
    """A standardized number is `intercept`, plus the effect of each input's class, plus Gaussian noise."""

    result_index: int
    input_indexes: tuple[int, ...]
    intercept: float
    error: float
    effects: StoredArray  # inputs x classes
    class_fractions: StoredArray  # inputs x classes

    @classmethod
    def fit_models(cls, matrix: NodeIds, encoders: Sequence[ColumnEncoder]) -> Iterator[Self]:
        """Select each number's inputs with null inputs at their means, and then fit on the rows that have them all."""
        matrix = matrix[:, :: matrix.shape[1] // PARAMETERS.max_row_count + 1]
        indexes = [
            index
            for index, encoder in enumerate(encoders)
            if not encoder.scaler and 1 < encoder.distinct_count <= PARAMETERS.max_class_count
        ][: PARAMETERS.max_column_count]
        if len(indexes) < PARAMETERS.min_input_count:
            return
        one_hot = np.stack([_encode_classes(matrix[index], encoders[index]) for index in indexes], 1)
        is_known = one_hot.any(2)
        fractions = one_hot.sum(0) / is_known.sum(0).clip(1)[:, None]
        is_class = fractions > 0
        features = (one_hot - fractions * is_known[..., None])[:, is_class]
        feature_inputs, gram = np.nonzero(is_class)[0], features.T @ features
        for result_index, encoder in enumerate(encoders):
            has_result, z_scores = matrix[result_index] != NO_NODE, encoder.standardize_ids(matrix[result_index])
            if z_scores is None or not has_result.any():
                continue
            effects = np.zeros(fractions.shape)
            # A null result has the z-score zero, which shrinks the effects by the fraction of nulls.
            effects[is_class] = _solve_ridge(gram, features.T @ z_scores) / has_result.mean()
            if (z_scores - features @ effects[is_class])[has_result].std() > PARAMETERS.max_screening_error:
                continue
            is_input = (fractions * effects**2).sum(1) > PARAMETERS.min_effect_std**2
            is_feature, rows = is_input[feature_inputs], has_result & is_known[:, is_input].all(1)
            if (
                is_input.sum() < PARAMETERS.min_input_count
                or rows.sum() < PARAMETERS.min_rows_per_effect * is_feature.sum()
            ):
                continue
            design = np.column_stack([features[np.ix_(rows, is_feature)], np.ones(rows.sum())])
            solution = _solve_ridge(design.T @ design, design.T @ z_scores[rows])
            error = float((z_scores[rows] - design @ solution).std())
            if error < PARAMETERS.error_range[1] * z_scores[rows].std():
                effects[is_class & is_input[:, None]] = solution[:-1]
                yield cls(
                    result_index=result_index,
                    input_indexes=tuple(np.array(indexes)[is_input].tolist()),
                    intercept=solution[-1] - (effects * fractions)[is_input].sum(),
                    error=max(error, PARAMETERS.error_range[0]),
                    effects=effects[is_input],
                    class_fractions=fractions[is_input],
                )

    def update_candidates(
        self,
        candidates: NodeIds,
        probabilities: FloatArray,
        column_index: int,
        matrix: NodeIds,
        encoders: Sequence[ColumnEncoder],
    ) -> tuple[NodeIds, FloatArray]:
        """Apply Bayes' rule to the cells of an input whose row has the result, and lacks at most one other input."""
        target, encoder = self.input_indexes.index(column_index), encoders[column_index]
        one_hot = np.stack([_encode_classes(matrix[index], encoders[index]) for index in self.input_indexes], 1)
        is_unknown = ~one_hot.any(2)
        is_unknown[:, target] = False
        z_scores = encoders[self.result_index].standardize_ids(matrix[self.result_index])
        assert z_scores is not None
        residuals = z_scores - self.intercept - (one_hot * self.effects).sum((1, 2))
        others = is_unknown.argmax(1)
        other_effects = self.effects[others] * is_unknown.any(1, keepdims=True)
        distances = (residuals[:, None, None] - self.effects[target, :, None] - other_effects[:, None]) / self.error
        likelihoods = (np.exp(-(distances**2) / 2) * self.class_fractions[others, None]).sum(2)

        class_ids = np.zeros(PARAMETERS.max_class_count, np.uint64)
        class_ids[: len(encoder.class_ids)] = encoder.class_ids
        priors = ((candidates[..., None] == class_ids) * probabilities[..., None]).sum(1)
        weights = priors.clip(PARAMETERS.min_class_probability) * (likelihoods + PARAMETERS.outlier_likelihood)
        weights *= class_ids != NO_NODE
        posteriors = (weights / weights.sum(1, keepdims=True)).round(9)
        ranks = np.argsort(-posteriors, 1, kind="stable")[:, :CANDIDATE_COUNT]
        is_used = (is_unknown.sum(1) <= 1) & (matrix[self.result_index] != NO_NODE)
        is_used &= find_id_indexes(encoder.class_ids, candidates[:, 0]) >= 0  # a rare or new value has no fitted effect
        return (
            np.where(is_used[:, None], class_ids[ranks], candidates),
            np.where(is_used[:, None], np.take_along_axis(posteriors, ranks, 1), probabilities),
        )


def _encode_classes(ids: NodeIds, encoder: ColumnEncoder) -> FloatArray:
    """Return rows x classes, one-hot. The row of a null or of a value without its own class is zero."""
    return (find_id_indexes(encoder.class_ids, ids)[:, None] == np.arange(PARAMETERS.max_class_count)).astype(
        np.float32
    )


def _solve_ridge(gram: FloatArray, moments: FloatArray) -> FloatArray:
    return np.linalg.solve(gram + PARAMETERS.penalty * np.eye(len(gram)), moments)
