"""Converts a column's raw predictions to calibrated predictions, with text in the column's format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, to_text
from grimp_ops.graph.node_ids import NodeIds, decode_numbers, encode_numbers
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.model.calibration import Calibration, Estimates, HoldoutOutcomes
from grimp_ops.model.decoding import RawPrediction
from grimp_ops.model.encoding import NumericScaler
from grimp_ops.model.experts.group_lookup import NeighborCountStore
from grimp_ops.model.missingness import MissingnessModel, describe_optional_column, has_only_true_nulls
from grimp_ops.model.networks.base import ModelStructure
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec.tolerance import Tolerance

# Heuristics.
_MIN_COUNT_FOR_INTERVAL = 10  # non-null cells of a column
_SKIPPED_INPUT_TOLERANCE = 1e-6  # relative
_MIN_POINT_PROBABILITY = 0.92  # for an interval of zero width; a little above the interval's coverage


def compute_holdout_outcomes(
    raw: RawPrediction, true_ids: NodeIds, column: ColumnProfile, scaler: NumericScaler | None
) -> HoldoutOutcomes:
    probabilities, is_right = raw.probabilities[:, 0], raw.candidates[:, 0] == true_ids
    distances = _compute_distances(raw, scaler)
    if not scaler:
        return HoldoutOutcomes(probabilities, is_right, distances, np.zeros(0), None)
    is_kept = raw.formula_probability == 0  # a formula's solutions have their own calibration
    is_estimate = ~raw.is_determined & (raw.error > 0) & is_kept
    residuals = (scaler.standardize_ids(true_ids) - raw.mean)[is_estimate] / raw.error[is_estimate]
    numbers = np.stack([decode_numbers(true_ids), *_build_estimates(raw, column, scaler)])
    return HoldoutOutcomes(
        probabilities[is_kept], is_right[is_kept], distances[is_kept], residuals, numbers[:, is_kept]
    )


def _compute_distances(raw: RawPrediction, scaler: NumericScaler | None) -> FloatArray:
    """Return the standardized distance of each best candidate from the mean, or 1 in a column without numbers."""
    return np.abs(scaler.standardize_ids(raw.candidates[:, 0]) - raw.mean) if scaler else np.ones(len(raw.value))


def _build_estimates(raw: RawPrediction, column: ColumnProfile, scaler: NumericScaler) -> Estimates:
    values = decode_numbers(raw.value)
    values = np.where(raw.value == raw.candidates[:, 0], values, column.round_numbers(values))
    return Estimates(values, raw.mean * scaler.std + scaler.mean, raw.error * scaler.std)


@dataclass(frozen=True)
class PredictionFormatter:
    structure: ModelStructure
    count_store: NeighborCountStore
    column_index: int
    arrow_type: pa.DataType

    @property
    def _max_probability(self) -> float:
        """A column with few values cannot prove a high probability."""
        observed_count = self.structure.encoders[self.column_index].observed_count
        return observed_count / (observed_count + 2)

    def format_values(self, rows: IntArray, raw: RawPrediction) -> Prediction:
        """Return an uncalibrated prediction, without intervals, true nulls and evidence."""
        candidates = self._format_ids(raw.candidates.ravel(), True)
        value = candidates[::CANDIDATE_COUNT]
        if self.structure.encoders[self.column_index].scaler:
            value = self._format_ids(raw.value, raw.value == raw.candidates[:, 0])
        no_bound, no_null = np.full(len(rows), np.nan), np.zeros(len(rows), bool)
        return Prediction(
            rows=rows,
            value=value,
            value_confidence=raw.is_determined.astype(float),
            candidates=pa.FixedSizeListArray.from_arrays(candidates, CANDIDATE_COUNT),
            probabilities=raw.probabilities,
            lower=no_bound,
            upper=no_bound,
            is_determined=raw.is_determined,
            is_true_null=no_null,
            is_optional=no_null,
            evidence=pa.nulls(len(rows), pa.string()),
            null_evidence=pa.nulls(len(rows), pa.string()),
        )

    def format_prediction(
        self, rows: IntArray, raw: RawPrediction, calibration: Calibration, tolerance: Tolerance
    ) -> Prediction:
        """Return a calibrated prediction with its evidence, and without true nulls."""
        encoder = self.structure.encoders[self.column_index]
        is_unanimous = (raw.support > 0) & (raw.matching_count == raw.support) & (raw.value == raw.candidates[:, 0])
        unanimous_indexes = np.where(is_unanimous, raw.expert_index, -1)
        probabilities = calibration.calibrate_candidates(
            raw.probabilities, _compute_distances(raw, encoder.scaler), self._max_probability, unanimous_indexes
        )
        confidence, (lower, upper) = probabilities[:, 0], np.full((2, len(rows)), np.nan)
        if encoder.scaler:
            raw, probabilities, confidence = self._compute_confidences(raw, probabilities, calibration, tolerance)
            lower, upper = self._compute_interval(raw, probabilities[:, 0] * (tolerance == Tolerance()), calibration)
        return replace(
            self.format_values(rows, raw),
            value_confidence=confidence.round(6),
            probabilities=probabilities.round(6),
            lower=lower,
            upper=upper,
            evidence=self._format_evidence(raw),
        )

    def mark_true_nulls(
        self, prediction: Prediction, raw: RawPrediction, matrix: NodeIds, missingness: Sequence[MissingnessModel]
    ) -> Prediction:
        """Mark the cells whose null may be the true value. `matrix` has their rows."""
        structure, index, model = self.structure, self.column_index, missingness[self.column_index]
        causes, is_certain = model.find_causes(matrix, structure.encoders)
        is_group_null = raw.is_group_all_null & model.is_clustered
        # The nulls of context columns say nothing on whether this table has lost values.
        own_encoders, own_models = structure.encoders[: structure.target_count], missingness[: structure.target_count]
        is_expected = (causes >= 0) | has_only_true_nulls(index, own_encoders, own_models)
        is_overridden = raw.overrides_missingness
        if model.has_true_nulls:
            is_overridden = is_overridden & ~self._find_skipped_inputs(raw, matrix)
        is_true_null = is_group_null | is_certain | (is_expected & ~is_overridden)
        description = describe_optional_column(index, structure.columns[index], own_encoders, own_models)
        is_required = matrix[list(model.one_to_one_indexes)].any(0)
        if structure.encoders[index].distinct_count > 1:
            is_required |= raw.is_group_populated & model.is_clustered
        phrases = [
            description,
            "the rows that would determine it are empty too",
            "the column's other empty cells follow a pattern, and the table has no random gaps",
            *(f"usually empty in rows with this {column.name}" for column in structure.columns),
        ]
        phrase_indexes = np.select([~is_true_null, causes >= 0, is_group_null], [0, causes + 3, 1], 2)
        return replace(
            prediction,
            is_true_null=is_true_null,
            is_optional=~is_required & (description is not None),
            null_evidence=pa.array(phrases).take(phrase_indexes),
        )

    def _find_skipped_inputs(self, raw: RawPrediction, matrix: NodeIds) -> BoolArray:
        """Return the cells whose solution equals their formula's result, as when a mean skips its null inputs."""
        names, cells = [column.name for column in self.structure.columns], np.flatnonzero(raw.formula_probability)
        result_indexes = np.array([names.index(f.fitted.formula.result) for f in self.structure.formulas], np.int64)
        results = decode_numbers(matrix[result_indexes[raw.formula_index[cells]], cells])
        is_skipped = np.zeros(len(raw.value), bool)
        is_skipped[cells] = np.isclose(decode_numbers(raw.value[cells]), results, rtol=_SKIPPED_INPUT_TOLERANCE, atol=0)
        return is_skipped

    def _compute_confidences(
        self, raw: RawPrediction, probabilities: FloatArray, calibration: Calibration, tolerance: Tolerance
    ) -> tuple[RawPrediction, FloatArray, FloatArray]:
        """Return `raw`, its candidates' probabilities, and the probability that its value is within `tolerance`.

        A value that is more probable than every candidate becomes the first one.
        """
        column, scaler = self.structure.columns[self.column_index], self.structure.encoders[self.column_index].scaler
        assert scaler
        estimates = _build_estimates(raw, column, scaler)
        values = encode_numbers(estimates.value)
        confidence = np.minimum(calibration.calibrate_estimates(estimates, column, tolerance), self._max_probability)
        # No holdout cell tells how often an undetermined number is right, in format 1 or beyond the training dates.
        is_unknown = ~raw.is_determined & (np.isnan(raw.error) | (calibration.holdout is None))
        is_solved = raw.formula_probability > 0
        is_unknown &= ~is_solved
        confidence *= ~is_solved | (raw.error > 0)
        probabilities = np.where(is_solved[:, None], raw.probabilities, probabilities * ~is_unknown[:, None])
        is_match = raw.candidates == values[:, None]
        listed_probability = (probabilities * is_match).sum(1)
        is_candidate = is_match[:, 0] & (raw.error != 0) & (tolerance == Tolerance())
        confidence = np.where(is_candidate, listed_probability, np.maximum(confidence, listed_probability))
        is_first = (confidence > probabilities[:, 0]) | (raw.error == 0)
        others = np.minimum(probabilities * ~is_match, 1 - confidence[:, None])
        candidates = np.column_stack([values, raw.candidates * ~is_match])[:, :-1]
        return (
            replace(raw, candidates=np.where(is_first[:, None], candidates, raw.candidates), value=values),
            np.where(is_first[:, None], np.column_stack([confidence, others])[:, :-1], probabilities),
            np.where(is_unknown, np.nan, confidence),
        )

    def _format_ids(self, ids: NodeIds, is_observed: bool | BoolArray) -> pa.Array:
        """A number is rounded to the column's format unless `is_observed`."""
        column = self.structure.columns[self.column_index]
        if not column.is_continuous:
            return self.count_store.get_texts(self.column_index, ids)
        codes, distinct_ids = pd.factorize(ids)
        is_distinct_observed = np.zeros(len(distinct_ids), bool)
        is_distinct_observed[codes[np.broadcast_to(is_observed, len(ids))]] = True
        arrow_type = pa.string() if pa.types.is_null(self.arrow_type) else self.arrow_type
        return to_text(column.from_numbers(decode_numbers(distinct_ids), arrow_type, is_distinct_observed)).take(codes)

    def _compute_interval(self, raw: RawPrediction, probability: FloatArray, calibration: Calibration) -> FloatArray:
        """Return the lower and the upper bounds. `probability` is that of the first candidate being exact."""
        value, encoder = decode_numbers(raw.value), self.structure.encoders[self.column_index]
        assert encoder.scaler
        has_enough_cells = encoder.observed_count >= _MIN_COUNT_FOR_INTERVAL
        lower, upper = np.full((2, len(value)), np.nan)
        if has_enough_cells and calibration.lower_quantile is not None and calibration.upper_quantile is not None:
            lower = encoder.scaler.restore_numbers(raw.mean - calibration.lower_quantile * raw.error, raw.is_unbounded)
            upper = encoder.scaler.restore_numbers(raw.mean + calibration.upper_quantile * raw.error, raw.is_unbounded)
        is_point = (raw.error == 0) | ((raw.value == raw.candidates[:, 0]) & (probability >= _MIN_POINT_PROBABILITY))
        bounds = np.where(is_point, value, [np.minimum(lower, value), np.maximum(upper, value)])
        return self.structure.columns[self.column_index].round_numbers(bounds.ravel()).reshape(2, -1)

    def _format_evidence(self, raw: RawPrediction) -> pa.Array:
        phrases = ["predicted from the whole row", *self.structure.describe_experts(self.column_index)]
        for index, lookup in enumerate(self.structure.lookups[self.column_index], 1):
            phrases[index] = f" other rows {'near' if lookup.is_binned else 'with'} this {phrases[index]}"
        phrase = pa.array(phrases).take(np.minimum(raw.expert_index + 1, len(phrases) - 1))
        matching, support = (pa.array(n.astype(np.int64)).cast(pa.string()) for n in (raw.matching_count, raw.support))
        if self.structure.encoders[self.column_index].scaler:
            matching = pc.if_else(raw.matching_count > 0, matching, "the mean")
        phrase = pc.if_else(raw.support > 0, pc.binary_join_element_wise(matching, " of ", support, phrase, ""), phrase)
        formulas = pa.array([str(formula.fitted) for formula in self.structure.formulas], pa.string())
        return pc.coalesce(formulas.take(pa.array(raw.formula_index, mask=raw.formula_probability == 0)), phrase)
