"""Linear and log-linear regressions of a numeric column on a few others.

An expert has a least-squares fit for each subset of its inputs, so a row uses the best fit for its non-null cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import scipy.sparse as sp

from grimp_ops.data.arrays import FloatArray, IntArray
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, decode_numbers
from grimp_ops.model.base import Record, StoredArray
from grimp_ops.model.encoding import MAX_Z_SCORE, ColumnEncoder, NumericScaler
from grimp_ops.model.experts.base import EncodedRows, ExpertFeature, ExpertOutput, FitContext, build_estimate_features


@dataclass(frozen=True)
class LinearParameters:
    """Limits on counts bound the run time. The other values are heuristics, tuned on the benchmark tables."""

    max_input_count: int = 7  # columns; there is a fit for each of 2**7 subsets
    max_chain_length: int = 5  # columns of one forward selection
    max_fallback_chain_length: int = 3  # columns taken from each later forward selection
    max_row_count: int = 20_000
    min_pair_count: int = 10  # rows, for a correlation
    min_gain: float = 0.01  # fraction of the residual variance that an input must explain
    min_gain_row_count: int = 8  # in a small table, that fraction is this over the row count
    max_error: float = 0.9  # standard deviations of the target
    max_error_ratio: float = 1.2  # of the log-linear fit to the linear one
    max_comparable_error_ratio: float = 10  # of a subset's fit to the best one, for both to share one scale
    max_nonpositive_fraction: float = 0.02  # of the rows, for a column in a log-linear fit


PARAMETERS = LinearParameters()
_MAX_EXPONENT = 300  # exp() of it is finite in float64
_MIN_VARIANCE = 1e-4  # keeps the correlation matrix positive definite


class LinearExpert(Record):
    kind: Literal["linear"] = "linear"
    input_indexes: tuple[int, ...]
    is_logarithmic: bool
    weights: StoredArray  # subsets x (inputs, then the intercept); a subset's index is its bit mask
    errors: StoredArray  # the expected standardized error of each subset, or infinity

    @classmethod
    def fit_experts(cls, context: FitContext) -> dict[int, list[Self]]:
        encoders = context.encoders
        sample = context.matrix[:, :: context.matrix.shape[1] // PARAMETERS.max_row_count + 1]
        numeric = [index for index, encoder in enumerate(encoders) if encoder.scaler and encoder.distinct_count > 1]
        positive = [i for i in numeric if (decode_numbers(sample[i]) <= 0).mean() < PARAMETERS.max_nonpositive_fraction]
        experts: dict[int, list[Self]] = {index: [] for index in numeric}
        for is_logarithmic, candidates in ((False, numeric), (True, positive)):
            if len(candidates) < 2:
                continue
            values = np.stack([_transform_ids(sample[index], encoders[index], is_logarithmic) for index in candidates])
            correlations = _compute_correlations(values)
            for index, target_index in enumerate(candidates):
                if target_index >= context.target_count:
                    break
                inputs = _select_inputs(correlations, index, int(np.isfinite(values[index]).sum()))
                if not inputs:
                    continue
                weights, errors = _fit_subsets(values[inputs], values[index])
                input_indexes = tuple(candidates[i] for i in inputs)
                expert = cls(input_indexes=input_indexes, is_logarithmic=is_logarithmic, weights=weights, errors=errors)
                if is_logarithmic:
                    expert = expert._standardize_errors(sample, encoders, target_index)
                limits = [PARAMETERS.max_error_ratio * other.errors[-1] for other in experts[target_index]]
                if expert.errors[-1] < min([PARAMETERS.max_error, *limits]):
                    experts[target_index].append(expert)
        return experts

    def predict_column(self, rows: EncodedRows, expert_index: int) -> ExpertOutput:
        scaler = rows.encoders[rows.target_index].scaler
        assert scaler
        z_scores, errors = self.estimate_z_scores(rows.matrix, rows.encoders, scaler)
        features = build_estimate_features(z_scores, errors, scaler)
        return ExpertOutput(features | {ExpertFeature.CONFIDENCE: errors < scaler.exact_error}, (z_scores, errors))

    def describe_evidence(self, column_names: Sequence[str]) -> str:
        return f"a formula of {', '.join(column_names[index] for index in self.input_indexes)}"

    def estimate_z_scores(
        self, matrix: NodeIds, encoders: Sequence[ColumnEncoder], scaler: NumericScaler
    ) -> tuple[FloatArray, FloatArray]:
        """Return the estimate for each row of `matrix` and its expected error, both standardized by `scaler`."""
        inputs = np.stack([_transform_ids(matrix[i], encoders[i], self.is_logarithmic) for i in self.input_indexes])
        subsets = _encode_subsets(inputs)
        estimates = self.weights[:, -1][subsets]
        for index, values in enumerate(np.nan_to_num(inputs)):
            estimates += self.weights[:, index][subsets] * values
        if self.is_logarithmic:
            estimates = (np.exp(np.minimum(estimates, _MAX_EXPONENT)) - scaler.mean) / scaler.std
        return estimates, self.errors[subsets]

    def _standardize_errors(self, sample: NodeIds, encoders: Sequence[ColumnEncoder], target_index: int) -> Self:
        """Rescale the errors of the logarithm to standardized errors of the number."""
        scaler = encoders[target_index].scaler
        assert scaler
        estimates, errors = self.estimate_z_scores(sample, encoders, scaler)
        is_usable = np.isfinite(errors) & (sample[target_index] != NO_NODE)
        residuals = (scaler.clip_z_scores(estimates) - scaler.standardize_ids(sample[target_index]))[is_usable]
        ratio = np.sqrt(((residuals**2).sum() + 1e-18) / ((errors[is_usable] ** 2).sum() + 1e-18))
        # Most rows use the best subset. If that is exact, their ratio would make the other subsets look exact too.
        is_worse = self.errors > PARAMETERS.max_comparable_error_ratio * self.errors.min()
        ratios = np.where(is_worse, max(ratio, abs(scaler.mean) / scaler.std), ratio)
        return self.model_copy(update={"errors": self.errors * ratios})


def _transform_ids(ids: NodeIds, encoder: ColumnEncoder, is_logarithmic: bool) -> FloatArray:
    """Return logarithms or z-scores, with NaN for a cell that is null or out of range."""
    if is_logarithmic:
        numbers = decode_numbers(ids)
        return np.log(np.where(numbers > 0, numbers, np.nan))
    assert encoder.scaler
    z_scores = encoder.scaler.standardize_ids(ids)
    return np.where((ids == NO_NODE) | (np.abs(z_scores) >= MAX_Z_SCORE), np.nan, z_scores)


def _encode_subsets(inputs: FloatArray) -> IntArray:
    """Return the bit mask of each row's finite inputs."""
    return (1 << np.arange(len(inputs))) @ np.isfinite(inputs)


def _compute_correlations(values: FloatArray) -> FloatArray:
    """Return the pairwise-complete correlations, projected onto the positive definite matrices."""
    is_known = np.isfinite(values).astype(float)
    x = np.nan_to_num(values)
    x = (x - (x.sum(1) / is_known.sum(1).clip(1))[:, None]) * is_known
    pair_counts = (is_known @ is_known.T).clip(1)
    mean = x @ is_known.T / pair_counts
    std = np.sqrt(((x * x) @ is_known.T / pair_counts - mean**2).clip(1e-12))
    pairwise = ((x @ x.T / pair_counts - mean * mean.T) / (std * std.T)).clip(-1, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(pairwise * (pair_counts >= PARAMETERS.min_pair_count))
    return (eigenvectors * eigenvalues.clip(_MIN_VARIANCE)) @ eigenvectors.T


def _select_inputs(correlations: FloatArray, target: int, row_count: int) -> list[int]:
    """Repeat forward selection without its earlier first choices, for the rows in which those are null."""
    inputs: list[int] = []
    excluded = [target]
    min_gain = max(PARAMETERS.min_gain, PARAMETERS.min_gain_row_count / max(row_count, 1))
    while len(inputs) < PARAMETERS.max_input_count:
        chain = _run_forward_selection(correlations, target, excluded, min_gain)
        if not chain:
            break
        chain = chain[: PARAMETERS.max_fallback_chain_length] if inputs else chain
        inputs += [index for index in chain if index not in inputs]
        excluded.append(chain[0])
    return inputs[: PARAMETERS.max_input_count]


def _run_forward_selection(correlations: FloatArray, target: int, excluded: list[int], min_gain: float) -> list[int]:
    chain: list[int] = []
    factors = np.zeros((0, len(correlations)))  # of a pivoted Cholesky decomposition
    covariance, variance = correlations[target].copy(), correlations.diagonal().copy()
    while len(chain) < PARAMETERS.max_chain_length:
        gains = covariance**2 / variance.clip(_MIN_VARIANCE)
        gains[excluded + chain] = 0
        best = int(gains.argmax())
        if gains[best] <= min_gain * max(variance[target], 1e-3):
            break
        factor = (correlations[best] - factors[:, best] @ factors) / np.sqrt(max(variance[best], _MIN_VARIANCE))
        factors = np.vstack([factors, factor])
        covariance, variance = covariance - factor[target] * factor, variance - factor**2
        chain.append(best)
    return chain


def _fit_subsets(x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Regress `y` on each subset of `x`, over the rows that have it. A subset takes the best fit that it contains."""
    input_count, is_known = len(x), np.isfinite(y)
    design = np.vstack([np.nan_to_num(x[:, is_known]), np.ones(is_known.sum()), y[is_known]]).T
    subsets = np.arange(2**input_count)
    entries = np.ones(len(design)), _encode_subsets(x[:, is_known]), np.arange(len(design) + 1)
    membership = sp.csc_array(entries, (len(subsets), len(design)))
    grams = np.stack([membership @ (design * column[:, None]) for column in design.T], 1)
    has_input = (subsets[:, None] >> np.arange(input_count) & 1).astype(bool)
    for index in range(input_count):
        grams[~has_input[:, index]] += grams[has_input[:, index]]
    is_used = np.column_stack([has_input, np.ones(len(subsets), bool)])
    row_counts, sizes = grams[:, input_count, input_count], is_used.sum(1)
    normal_matrices = grams[:, :-1, :-1] * (is_used[:, :, None] & is_used[:, None, :])
    jitter = np.eye(input_count + 1) * (1e-11 * row_counts + 1e-9)[:, None, None]
    moments = grams[:, :-1, -1] * is_used
    weights = np.linalg.solve(normal_matrices + jitter, moments[..., None])[..., 0]
    residuals = (grams[:, -1, -1] - (weights * moments).sum(1)).clip(0)
    # Generalized cross-validation, with twice the usual penalty for each weight because the best subset is selected.
    errors = np.sqrt(residuals * row_counts.clip(1)) / (row_counts - 2 * sizes).clip(1e-9)
    errors[(row_counts < 4 * (sizes + 1)) | (sizes == 1)] = np.inf
    for index in range(input_count):
        larger, smaller = subsets[has_input[:, index]], subsets[~has_input[:, index]]
        is_better = errors[smaller] <= errors[larger]
        weights[larger[is_better]], errors[larger[is_better]] = weights[smaller[is_better]], errors[smaller[is_better]]
    return weights, errors
