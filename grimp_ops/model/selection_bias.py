"""Corrects the predictions of null cells in columns whose cells are missing because of their own value.

The model is that the log-odds of a null are linear in the value's rank: its magnitude for a number, and its rarity for
a category. The other columns are instruments for that rank. If the model holds, they differ between the rows with and
without a null in proportion to their covariance with the rank, and the factor is the slope. Any other difference means
that the nulls have another cause, and then the column gets no correction (Sargan's test).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from grimp_ops.data.arrays import BoolArray, FloatArray
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, encode_numbers
from grimp_ops.model.decoding import RawPrediction
from grimp_ops.model.encoding import ColumnEncoder, NumericScaler


@dataclass(frozen=True)
class SelectionBiasParameters:
    """Limits on counts bound the run time. The other values are heuristics."""

    max_cell_count: int = 200_000
    max_column_count: int = 100
    min_cell_count: int = 20  # of a column's nulls, and of its non-null cells
    min_z_score: float = 4.0  # standard errors, of a column's slope or of the mean slope
    min_p_value: float = 0.001  # of Sargan's test
    min_pooled_fraction: float = 0.75  # of the tested columns must pass that test, for a common slope
    min_margin: float = 4.0  # chi-squared, by which the rank must explain the nulls better than any other column does
    min_slope_std: float = 0.5  # between columns
    max_slope: float = 3.0  # log-odds, from the lowest rank to the highest
    penalty: float = 1e-3  # added to the variance of each instrument


PARAMETERS = SelectionBiasParameters()
_STD_PER_ABSOLUTE_ERROR = (np.pi / 2) ** 0.5  # in a normal distribution


def fit_null_slopes(matrix: NodeIds, encoders: Sequence[ColumnEncoder]) -> tuple[float, ...]:
    """Return each column's slope of the log-odds of a null in the rank, or () if none is significant."""
    matrix = matrix[:, :: matrix.size // PARAMETERS.max_cell_count + 1]
    is_null = matrix == NO_NODE
    is_tested = np.minimum(is_null.sum(1), (~is_null).sum(1)) >= PARAMETERS.min_cell_count
    is_tested &= np.array([encoder.distinct_count > 1 for encoder in encoders])
    if not is_tested.any() or not 1 < len(matrix) <= PARAMETERS.max_column_count:
        return ()
    ranks = np.stack([_compute_ranks(ids, encoder) for ids, encoder in zip(matrix, encoders, strict=True)]) * ~is_null
    ranks = (ranks - (ranks.sum(1) / (~is_null).sum(1).clip(1))[:, None]) * ~is_null
    instruments = np.vstack([ranks, is_null - is_null.mean(1, keepdims=True)])
    covariance = instruments @ instruments.T / matrix.shape[1]
    indexes = np.flatnonzero(is_tested)
    estimates, variances, p_values, margins = np.array(
        [_estimate_slope(instruments, covariance, index, is_null[index]) for index in indexes.tolist()], np.float64
    ).T
    is_accepted, slopes = p_values >= PARAMETERS.min_p_value, np.zeros(len(matrix))
    is_significant = (estimates**2 >= PARAMETERS.min_z_score**2 * variances) & (margins >= PARAMETERS.min_margin)
    slopes[indexes] = estimates * (is_accepted & is_significant)
    if is_accepted.mean() >= PARAMETERS.min_pooled_fraction:
        pooled = _pool_slopes(estimates[is_accepted], variances[is_accepted])
        if pooled is not None:
            slopes[indexes[is_accepted]] = pooled
    return tuple(slopes.clip(-PARAMETERS.max_slope, PARAMETERS.max_slope).tolist()) if slopes.any() else ()


def correct_prediction(raw: RawPrediction, encoder: ColumnEncoder, slope: float) -> RawPrediction:
    """Weight each possible value by its odds of being null. A determined value is kept."""
    if scaler := encoder.scaler:
        # The distribution of a number is approximated by two points, one standard deviation from the mean.
        std = np.nan_to_num(raw.error) * _STD_PER_ABSOLUTE_ERROR
        rank_range = _rank_z_scores(raw.mean + std, scaler) - _rank_z_scores(raw.mean - std, scaler)
        mean = raw.mean + std * np.tanh(slope * rank_range / 2)
        is_estimate = ~raw.is_determined & (std > 0) & (raw.value != raw.candidates[:, 0])
        numbers = encode_numbers(scaler.restore_numbers(mean, raw.is_unbounded))
        return replace(raw, value=np.where(is_estimate, numbers, raw.value))
    ranks = _compute_ranks(raw.candidates.ravel(), encoder).reshape(raw.candidates.shape)
    weights = raw.probabilities * np.exp(slope * ranks * ~raw.is_determined[:, None])
    weights *= (raw.probabilities.sum(1) / weights.sum(1).clip(1e-300))[:, None]
    order = np.argsort(-weights * ~raw.is_determined[:, None], kind="stable")
    candidates, probabilities = np.take_along_axis(raw.candidates, order, 1), np.take_along_axis(weights, order, 1)
    return replace(raw, candidates=candidates, probabilities=probabilities, value=candidates[:, 0])


def _compute_ranks(ids: NodeIds, encoder: ColumnEncoder) -> FloatArray:
    """Return the mid-rank of each id's class among the column's cells, from 0 to 1. Classes are in rank order."""
    if not encoder.distinct_count:
        return np.zeros(len(ids))
    class_ranks = (encoder.class_sizes.cumsum() - encoder.class_sizes / 2) / encoder.observed_count
    return class_ranks[encoder.encode_labels(ids)[0]]


def _rank_z_scores(z_scores: FloatArray, scaler: NumericScaler) -> FloatArray:
    return np.interp(z_scores, scaler.knots, np.linspace(0, 1, len(scaler.knots)))


def _estimate_slope(
    instruments: FloatArray, covariance: FloatArray, column_index: int, is_null: BoolArray
) -> tuple[float, float, float, float]:
    """Return the two-stage least squares slope, its variance, the p-value of Sargan's test, and the rank's margin."""
    column_count, null_count, known_count = len(instruments) // 2, is_null.sum(), (~is_null).sum()
    is_used = (np.arange(len(instruments)) % column_count != column_index) & (covariance.diagonal() > 0)
    # The instruments are centered, so their covariances give both moments.
    rank_covariances = covariance[is_used, column_index] * len(is_null) / known_count
    differences = covariance[is_used, column_count + column_index] * len(is_null) ** 2 / null_count / known_count
    regularized = covariance[np.ix_(is_used, is_used)] + PARAMETERS.penalty * np.eye(is_used.sum())
    moments = np.column_stack([rank_covariances, differences])
    (explained, shared), (_, total) = moments.T @ np.linalg.solve(regularized, moments) + 1e-12
    sampling_variance = 1 / null_count + 1 / known_count
    p_value = chdtrc(max(is_used.sum() - 1, 1), max(total - shared**2 / explained, 0) / sampling_variance)
    margin = (shared**2 / explained - (differences**2 / regularized.diagonal()).max(initial=0)) / sampling_variance
    return shared / explained, sampling_variance / explained, p_value, margin


def _pool_slopes(estimates: FloatArray, variances: FloatArray) -> FloatArray | None:
    """Shrink `estimates` toward their mean. Return None unless the mean is significant without its best column."""
    precisions = 1 / (variances + PARAMETERS.min_slope_std**2)
    mean = np.average(estimates, weights=precisions)
    evidence = np.sign(mean) * estimates * precisions
    if evidence.sum() - evidence.max() < PARAMETERS.min_z_score * precisions.sum() ** 0.5:
        return None
    spread = max(np.average((estimates - mean) ** 2 - variances, weights=precisions), PARAMETERS.min_slope_std**2)
    return mean + (estimates - mean) * spread / (spread + variances)
