"""Combines the outputs of the network and of the experts into the most probable values of a column's cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.graph.neighbor_counts import NeighborCountIndex, NeighborStatistics
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, decode_numbers, encode_numbers
from grimp_ops.model.base import CANDIDATE_COUNT
from grimp_ops.model.encoding import NumericScaler
from grimp_ops.model.experts.base import ExpertOutput
from grimp_ops.model.experts.group_lookup import get_fd_mask, get_null_evidence_mask
from grimp_ops.model.formula_solver import SolvedCells
from grimp_ops.model.networks.base import ModelStructure, NetworkOutputs

_FORCED_WEIGHT = 2.0  # exceeds any probability, so the value of a unanimous FD group ranks first


@dataclass(frozen=True)
class DecodingParameters:
    """Heuristics, tuned on the benchmark tables."""

    min_fd_purity: float = 0.8  # for an FD group to determine a value
    min_determined_probability: float = 0.5
    min_values_per_null: int = 2  # in a populated group
    min_relative_class_probability: float = 0.02  # of the most probable class; other classes are skipped for speed
    ridge_exponent: int = 4  # the ridge's weight falls with this power of the head's largest probability
    # An observed value is preferred to the mean from these probabilities. For a date, an exact match matters more.
    min_date_probability: float = 0.1
    min_number_probability: float = 0.6
    min_formula_probability: float = 0.2  # for an unambiguous solution to replace the network's estimate
    min_exact_probability: float = 0.9  # for a solution to have no expected error
    min_wide_radius: float = 0.03  # standard deviations, of ambiguous solutions
    max_number_distance: float = 0.1  # standard deviations from the mean


PARAMETERS = DecodingParameters()


@dataclass(frozen=True)
class RawPrediction:
    """Uncalibrated predictions for some cells of one column."""

    candidates: NodeIds  # cells x CANDIDATE_COUNT
    probabilities: FloatArray
    value: NodeIds
    mean: FloatArray  # standardized
    error: FloatArray  # the expected error of `mean`: zero for an exact formula, and NaN where it is unknown
    is_unbounded: BoolArray  # the number may be outside the training range
    attention_weights: FloatArray  # cells x (the head, then the experts)
    expert_index: IntArray  # of the expert that gave `value`, or -1 for the head
    support: FloatArray  # the neighbors of that expert, if it is a lookup
    matching_count: FloatArray  # those of them that have `value`
    is_determined: BoolArray  # by an FD or by an exact formula
    overrides_missingness: BoolArray  # the same, but not by a regression or an FD without `overrides_missingness`
    is_group_populated: BoolArray  # a homogeneous group is unanimous, and few of its cells are null
    is_group_all_null: BoolArray  # the other cells of a homogeneous group are all null
    formula_probability: FloatArray  # the calibrated probability that a formula's solution is exact, or 0 without one
    formula_index: IntArray


@dataclass(frozen=True)
class Neighborhood:
    """The neighbors of some cells of one column, by each of its lookups."""

    count_index: NeighborCountIndex
    statistics: NeighborStatistics
    own_ids: NodeIds  # each cell's value in the counts, which is left out

    def rank_values(
        self, weights: FloatArray, head: FloatArray, candidate_count: int = CANDIDATE_COUNT
    ) -> tuple[NodeIds, FloatArray]:
        """Return the top candidates of a mixture, and their probabilities.

        The mixture is each lookup's distribution times `weights`, plus the probabilities `head` of the classes.
        """
        top, statistics = self.count_index.top_values, self.statistics
        row_weights = weights / np.maximum(statistics.support, 1) * (statistics.support > 0)
        head = head * (head >= PARAMETERS.min_relative_class_probability * head.max(1, keepdims=True, initial=0))
        own_weights, own_indexes = (row_weights * statistics.own_count).sum(0), np.zeros(len(head), np.int64)
        if own_weights.any():
            own_indexes = top.values.get_indexer(self.own_ids)
        entries = np.column_stack([row_weights.T, head, -own_weights * (own_indexes >= 0)])
        class_rows = np.broadcast_to(top.group_count + top.class_indexes[: head.shape[1]], head.shape)
        rows, is_stored = (
            np.column_stack([statistics.group_index.T, class_rows, top.group_count + own_indexes]),
            entries != 0,
        )
        parts = entries[is_stored], rows[is_stored], np.append(0, is_stored.sum(1).cumsum())
        mixture = sp.csr_array(parts, (len(entries), top.matrix.shape[0])) @ top.matrix
        return _select_top_values(mixture, top.values.to_numpy(), candidate_count)

    def count_supporting_rows(self, expert_index: IntArray, value: NodeIds) -> tuple[FloatArray, FloatArray]:
        """Return the count of each cell's neighbors by the lookup `expert_index`, and of those that have `value`."""
        support, matching_count = np.zeros((2, len(expert_index)))
        cells = np.flatnonzero((expert_index >= 0) & (expert_index < len(self.statistics.support)))
        support[cells] = self.statistics.support[expert_index[cells], cells]
        if not support.any():
            return support, matching_count
        top = self.count_index.top_values
        value_indexes = top.values.get_indexer(value[cells])
        is_found = (value_indexes >= 0) & (support[cells] > 0)
        if is_found.any():
            group_indexes = self.statistics.group_index[expert_index[cells], cells]
            matching_count[cells[is_found]] = top.matrix[group_indexes[is_found], value_indexes[is_found]]
        own_count = self.statistics.own_count[expert_index[cells], cells]
        matching_count[cells] = np.maximum(matching_count[cells] - own_count * (self.own_ids == value)[cells], 0)
        return support, matching_count


def decode_column(
    structure: ModelStructure,
    column_index: int,
    matrix: NodeIds,
    neighborhood: Neighborhood,
    network_outputs: NetworkOutputs,
    expert_outputs: Sequence[ExpertOutput],
    ridge_probabilities: FloatArray | None,
) -> RawPrediction:
    encoder, lookups = structure.encoders[column_index], structure.lookups[column_index]
    neighbors, cell_count = neighborhood.statistics, matrix.shape[1]
    classes, value_weights, mean_weights, mean, log_error = (tensor[0].cpu().numpy().T for tensor in network_outputs)
    is_fd = get_fd_mask(lookups)[:, None]
    is_overriding = np.array([lookup.overrides_missingness for lookup in lookups], bool)[:, None]
    is_null_evidence = get_null_evidence_mask(lookups)[:, None]
    is_group_unanimous = (neighbors.support > 1) & (neighbors.purity == 1)
    is_unanimous = is_fd & is_group_unanimous
    is_forced = is_unanimous.any(0)
    head = classes[:, : len(encoder.class_ids)] * value_weights[:, :1]
    weights = value_weights[:, 1 : 1 + len(lookups)].T
    if structure.ridge and ridge_probabilities is not None:
        head, weights = _blend_ridge(head, weights, ridge_probabilities, structure.ridge.blend_weight, is_fd)
    head = head * encoder.within_class_probabilities[:, 0]
    weights = weights + _FORCED_WEIGHT * (is_unanimous & (is_unanimous.cumsum(0) == 1))
    candidates, probabilities = neighborhood.rank_values(weights, head)
    probabilities[:, 0] -= _FORCED_WEIGHT * is_forced
    is_pure = is_fd & ((neighbors.support == 1) | (neighbors.purity > PARAMETERS.min_fd_purity))
    is_determined = is_forced | (is_pure.any(0) & (probabilities[:, 0] > PARAMETERS.min_determined_probability))
    expert_index = np.column_stack([value_weights[:, 0], weights.T]).argmax(1) - 1
    cells, first_candidates = np.flatnonzero(~is_determined), candidates[:, 0].copy()
    for effects in structure.additive_effects:
        if column_index in effects.input_indexes and len(cells):
            candidates[cells], probabilities[cells] = effects.update_candidates(
                candidates[cells], probabilities[cells], column_index, matrix[:, cells], structure.encoders
            )
    is_populated = neighbors.support >= PARAMETERS.min_values_per_null * neighbors.null_count
    prediction = RawPrediction(
        candidates=candidates,
        probabilities=probabilities,
        value=candidates[:, 0],
        # Rounded, because the last digits depend on the batch size.
        mean=mean.round(6),
        error=np.exp(log_error.round(4)),
        is_unbounded=np.zeros(cell_count, bool),
        attention_weights=mean_weights if encoder.scaler else value_weights,
        expert_index=np.where(candidates[:, 0] == first_candidates, expert_index, -1),
        support=np.zeros(cell_count),
        matching_count=np.zeros(cell_count),
        is_determined=is_determined,
        formula_probability=np.zeros(cell_count),
        formula_index=np.zeros(cell_count, np.int64),
        overrides_missingness=is_determined & (is_overriding & (is_unanimous | (neighbors.support == 1))).any(0),
        is_group_populated=(is_null_evidence & is_group_unanimous & is_populated).any(0),
        is_group_all_null=(is_null_evidence & (neighbors.support == 0) & (neighbors.null_count > 1)).any(0),
    )
    if encoder.scaler:
        prediction = _select_numbers(prediction, structure, column_index, matrix, expert_outputs, is_forced)
    support, matching_count = neighborhood.count_supporting_rows(prediction.expert_index, prediction.value)
    return replace(prediction, support=support, matching_count=matching_count)


def apply_solutions(prediction: RawPrediction, solved: SolvedCells, scaler: NumericScaler) -> RawPrediction:
    """Replace the values that formulas give. Where rounding leaves a choice, a more probable candidate may remain."""
    is_ambiguous = solved.radius > 0
    is_allowed = np.abs(decode_numbers(prediction.value) - decode_numbers(solved.ids)) <= 2 * solved.radius
    is_preferred = is_ambiguous & is_allowed & (prediction.probabilities[:, 0] > solved.probability)
    is_preferred &= prediction.value == prediction.candidates[:, 0]
    # Within a wide range of solutions, the network's estimate is better than the center.
    is_wide = is_ambiguous & (solved.probability < PARAMETERS.min_formula_probability) & (prediction.error > 0)
    is_wide &= solved.radius / scaler.std > np.maximum(prediction.error / 2, PARAMETERS.min_wide_radius)
    centers = decode_numbers(solved.ids)
    clipped = encode_numbers(decode_numbers(prediction.value).clip(centers - solved.radius, centers + solved.radius))
    is_preferred |= is_wide
    # An inexact solution beyond the observed range has amplified an outlier among its inputs.
    z_scores = (centers - scaler.mean) / scaler.std
    is_exact = solved.probability >= PARAMETERS.min_exact_probability
    is_used = is_ambiguous | (solved.probability >= PARAMETERS.min_formula_probability)
    is_used &= is_exact | (scaler.clip_z_scores(z_scores) == z_scores)
    # A regression that is exact in other rows knows no more about an exception than the formula does.
    is_used = (is_used | (prediction.error == 0)) & (solved.ids != NO_NODE) & ~is_preferred
    is_determined = is_used & (is_exact | ~is_ambiguous & (solved.probability > PARAMETERS.min_determined_probability))
    is_other = prediction.candidates != solved.ids[:, None]
    candidates = np.column_stack([solved.ids, prediction.candidates * is_other])[:, :-1]
    others = prediction.probabilities * is_other * (1 - solved.probability[:, None])
    probabilities = np.column_stack([solved.probability, np.minimum(others, solved.probability[:, None])])[:, :-1]
    errors = np.select(
        [is_exact, is_ambiguous],
        [0, solved.radius / scaler.std / 2],
        np.where(prediction.error == 0, np.nan, prediction.error),
    )
    return replace(
        prediction,
        candidates=np.where(is_used[:, None], candidates, prediction.candidates),
        probabilities=np.where(is_used[:, None], probabilities, prediction.probabilities),
        value=np.select([is_used, is_wide], [solved.ids, clipped], prediction.value),
        mean=np.where(is_used, z_scores, prediction.mean),
        error=np.where(is_used, errors, prediction.error),
        is_unbounded=prediction.is_unbounded | is_used,
        is_determined=np.where(is_used, is_determined, prediction.is_determined),
        overrides_missingness=prediction.overrides_missingness | is_determined,
        formula_probability=solved.probability * is_used,
        formula_index=solved.formula_index,
    )


def _blend_ridge(
    head: FloatArray, weights: FloatArray, ridge: FloatArray, max_weight: float, is_fd: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Move probability mass to `ridge` from `head` and from the lookups that are no FD. Return both, updated."""
    blend_weights = max_weight * (1 - (head.max(1) / head.sum(1).clip(1e-300)) ** PARAMETERS.ridge_exponent)
    lookup_mass = blend_weights * weights * ~is_fd
    ridge_mass = blend_weights * head.sum(1) + lookup_mass.sum(0)
    return (1 - blend_weights[:, None]) * head + ridge_mass[:, None] * ridge, weights - lookup_mass


def _select_numbers(
    prediction: RawPrediction,
    structure: ModelStructure,
    column_index: int,
    matrix: NodeIds,
    expert_outputs: Sequence[ExpertOutput],
    is_forced: BoolArray,
) -> RawPrediction:
    """Choose for each cell between its best candidate, its best formula and the network's mean."""
    scaler, is_dated = structure.encoders[column_index].scaler, structure.columns[column_index].is_temporal
    assert scaler
    cells, no_formula = np.arange(matrix.shape[1]), np.full((2, matrix.shape[1]), np.inf)
    estimates, errors = np.stack([*(output.formula or no_formula for output in expert_outputs), no_formula], 1)
    formula_index = errors.argmin(0)
    formula_mean, formula_error = estimates[formula_index, cells], errors[formula_index, cells]
    is_exact = (formula_error < scaler.exact_error) & ~is_forced
    # The network cannot predict a date outside its training range, but a formula can.
    is_extrapolated = ~prediction.is_determined & (is_dated and _find_rows_outside_date_range(matrix, structure))
    uses_formula = is_exact | (is_extrapolated & np.isfinite(formula_error))
    mean = np.where(uses_formula, formula_mean, prediction.mean)

    probability = prediction.probabilities[:, 0]
    is_probable = probability > (PARAMETERS.min_date_probability if is_dated else PARAMETERS.min_number_probability)
    is_close = np.abs(scaler.standardize_ids(prediction.value) - prediction.mean) < PARAMETERS.max_number_distance
    is_preferred = (prediction.value != NO_NODE) & is_probable & (is_close | is_dated)
    uses_candidate = (prediction.is_determined | (is_preferred & ~is_extrapolated)) & ~is_exact
    mean_index = prediction.attention_weights.argmax(1) - 1
    return replace(
        prediction,
        value=np.where(uses_candidate, prediction.value, encode_numbers(scaler.restore_numbers(mean, uses_formula))),
        mean=mean,
        error=np.select([is_exact, uses_formula, is_extrapolated], [0, formula_error, np.nan], prediction.error),
        is_unbounded=uses_formula,
        expert_index=np.select([uses_formula, uses_candidate], [formula_index, prediction.expert_index], mean_index),
        is_determined=prediction.is_determined | is_exact,
    )


def _find_rows_outside_date_range(matrix: NodeIds, structure: ModelStructure) -> BoolArray:
    is_outside = np.zeros(matrix.shape[1], bool)
    for ids, column, encoder in zip(matrix, structure.columns, structure.encoders, strict=True):
        if column.is_temporal and encoder.scaler:
            seconds = decode_numbers(ids)
            is_outside |= (seconds < encoder.scaler.minimum) | (seconds > encoder.scaler.maximum)
    return is_outside


def _select_top_values(mixture: sp.csr_array, values: NodeIds, count: int) -> tuple[NodeIds, FloatArray]:
    """Ties go to the larger id, so the result does not depend on which other counts were read."""
    shape = (mixture.shape[0], count)
    candidates, probabilities = np.zeros(shape, np.uint64), np.zeros(shape)
    rows = np.flatnonzero(np.diff(mixture.indptr))
    if not len(rows):
        return candidates, probabilities
    starts, sizes = mixture.indptr[rows], np.diff(mixture.indptr)[rows]
    ids, scores = values[mixture.indices], mixture.data.round(12).clip(0)
    for rank in range(min(count, sizes.max())):
        best_scores = np.maximum.reduceat(scores, starts)
        best_ids = np.maximum.reduceat(ids * (scores == best_scores.repeat(sizes)), starts)
        candidates[rows, rank] = best_ids * ((best_scores > 0) | (rank == 0))
        probabilities[rows, rank] = best_scores.clip(0)
        scores[ids == best_ids.repeat(sizes)] = -1
    return candidates, probabilities
