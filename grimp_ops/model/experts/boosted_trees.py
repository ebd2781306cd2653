"""Gradient-boosted trees for a numeric column. They fit the sharp thresholds that the network smooths."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import NDArray

from grimp_ops.data.arrays import BoolArray
from grimp_ops.data.threads import map_in_threads
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, decode_numbers
from grimp_ops.model.base import Record
from grimp_ops.model.encoding import ColumnEncoder, NumericScaler
from grimp_ops.model.experts.base import (
    GOLDEN_RATIO_FRACTION,
    EncodedRows,
    ExpertOutput,
    FitContext,
    build_estimate_features,
)
from grimp_ops.model.experts.linear import LinearExpert

if TYPE_CHECKING:
    import lightgbm


@dataclass(frozen=True)
class BoostedTreesParameters:
    """Limits on counts bound the run time. The other values are heuristics, tuned on the benchmark tables."""

    min_row_count: int = 10_000
    max_row_count: int = 50_000
    max_cell_count: int = 30_000_000  # summed over the trees of all columns
    validation_fraction: float = 0.2  # of the rows
    max_scored_row_count: int = 2000
    min_linear_error: float = 0.02  # standard deviations; a column with a better linear expert gets no trees
    max_error: float = 0.99  # standard deviations
    round_count: int = 32
    lightgbm_options: tuple[tuple[str, float], ...] = (
        ("learning_rate", 0.2),
        ("feature_fraction", 0.5),
        ("min_data_in_leaf", 10),
        ("lambda_l2", 3),
        ("max_bin", 127),
        ("bin_construct_sample_cnt", 5000),
        ("enable_bundle", False),
        ("force_col_wise", True),
        ("num_threads", 1),
        ("verbose", -1),
    )


PARAMETERS = BoostedTreesParameters()
_MAX_CODE = 1e15  # codes have up to 14 digits; the id of any other code is a hash


class BoostedTreesExpert(Record):
    kind: Literal["boosted_trees"] = "boosted_trees"
    input_indexes: tuple[int, ...]
    linear_experts: list[LinearExpert]  # their estimates are features too, because trees approximate sums poorly
    booster_text: str  # LightGBM's text format
    error: float  # standardized, on the validation rows

    @classmethod
    def fit_experts(cls, context: FitContext) -> dict[int, list[Self]]:
        encoders, (column_count, row_count) = context.encoders, context.matrix.shape
        if sum(encoder.distinct_count > 1 for encoder in encoders) < 2:
            return {}
        is_labeled = (context.matrix != NO_NODE) & ~context.is_holdout
        linear = [[e for e in experts if isinstance(e, LinearExpert)] for experts in context.earlier_experts]
        errors = [min((expert.errors[-1] for expert in experts), default=PARAMETERS.max_error) for experts in linear]
        targets = [
            index
            for index, encoder in enumerate(encoders[: context.target_count])
            if encoder.scaler and encoder.distinct_count > 1
            if is_labeled[index].sum() >= PARAMETERS.min_row_count and errors[index] > PARAMETERS.min_linear_error
        ]
        max_target_count = PARAMETERS.max_cell_count // (min(row_count, PARAMETERS.max_row_count) * column_count + 1)
        targets = sorted(targets, key=lambda index: errors[index])[:max_target_count]
        experts = map_in_threads(lambda i: cls._fit_column(context, i, is_labeled[i], linear[i]), targets, row_count)
        return {i: [expert] for i, expert in zip(targets, experts, strict=True) if expert.error < PARAMETERS.max_error}

    @classmethod
    def _fit_column(
        cls, context: FitContext, target_index: int, is_labeled: BoolArray, linear: list[LinearExpert]
    ) -> Self:
        import lightgbm

        encoders, scaler = context.encoders, context.encoders[target_index].scaler
        assert scaler
        inputs = tuple(i for i, encoder in enumerate(encoders) if i != target_index and encoder.distinct_count > 1)
        is_validation = _select_validation_rows(len(is_labeled))
        training, validation = np.flatnonzero(is_labeled & ~is_validation), np.flatnonzero(is_labeled & is_validation)
        rows = np.concatenate([training, validation[:: len(validation) // PARAMETERS.max_scored_row_count + 1]])
        x = _build_features(context.matrix[:, rows], encoders, inputs, linear, scaler)
        y = scaler.standardize_ids(context.matrix[target_index, rows])
        options = dict(PARAMETERS.lightgbm_options) | {"seed": context.seed % 2**31}
        dataset = lightgbm.Dataset(x[: len(training)], y[: len(training)], params=options)
        booster = lightgbm.train(options, dataset, PARAMETERS.round_count)
        residuals = booster.predict(x[len(training) :], num_threads=1) - y[len(training) :]
        error = float(np.sqrt(np.mean(residuals**2)))
        return cls(input_indexes=inputs, linear_experts=linear, booster_text=booster.model_to_string(), error=error)

    def predict_column(self, rows: EncodedRows, expert_index: int) -> ExpertOutput:
        scaler, row_count = rows.encoders[rows.target_index].scaler, rows.matrix.shape[1]
        assert scaler
        selection = _select_validation_rows(row_count) if rows.is_training_sample else slice(None)
        x = _build_features(rows.matrix[:, selection], rows.encoders, self.input_indexes, self.linear_experts, scaler)
        z_scores, errors = np.zeros(row_count), np.full(row_count, np.inf)
        z_scores[selection], errors[selection] = self._booster.predict(x, num_threads=1), self.error
        features = build_estimate_features(z_scores, errors, scaler)
        return ExpertOutput({feature: values * np.isfinite(errors) for feature, values in features.items()})

    def describe_evidence(self, column_names: Sequence[str]) -> str:
        return "boosted trees on the whole row"

    @cached_property
    def _booster(self) -> lightgbm.Booster:
        import lightgbm

        return lightgbm.Booster(model_str=self.booster_text)


def _select_validation_rows(row_count: int) -> BoolArray:
    """Select the rows that no tree is fitted on. Only on these can the attention learn the trees' weight."""
    training_fraction = min(1 - PARAMETERS.validation_fraction, PARAMETERS.max_row_count / max(row_count, 1))
    return np.arange(row_count) * GOLDEN_RATIO_FRACTION % 1 > training_fraction


def _build_features(
    matrix: NodeIds,
    encoders: Sequence[ColumnEncoder],
    input_indexes: Sequence[int],
    linear_experts: Sequence[LinearExpert],
    scaler: NumericScaler,
) -> NDArray[np.float32]:
    features = np.empty((matrix.shape[1], len(input_indexes) + len(linear_experts)), np.float32, order="F")
    for feature_index, column_index in enumerate(input_indexes):
        ids, encoder = matrix[column_index], encoders[column_index]
        values: NDArray
        if encoder.scaler:
            values = encoder.scaler.standardize_ids(ids)
        else:
            values = decode_numbers(ids).clip(0, _MAX_CODE) if encoder.is_ordered else encoder.encode_labels(ids)[0]
        features[:, feature_index] = np.where(ids == NO_NODE, np.nan, values)
    for feature_index, expert in enumerate(linear_experts, len(input_indexes)):
        z_scores, errors = expert.estimate_z_scores(matrix, encoders, scaler)
        features[:, feature_index] = np.where(np.isfinite(errors), scaler.clip_z_scores(z_scores), np.nan)
    return features
