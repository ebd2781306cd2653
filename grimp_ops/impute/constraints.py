"""Makes predictions agree with their rows: with the declared rules, and with the discovered orders and signs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, compute_null_mask, from_text, to_text
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.rules import compute_valid_mask
from grimp_ops.spec import ColumnSpec, Spec
from grimp_ops.statistics.column_orders import compute_bounds

if TYPE_CHECKING:
    from grimp_ops.model import Model

# Heuristics. A probable value, or an estimate far outside its bounds, is an exception to an order that has exceptions.
_MIN_PROBABLE_CONFIDENCE = 0.5
_MAX_SHIFT = 0.25  # standard deviations of the column


class RowConstraints:
    """The bounds that the other cells of a row of `table` put on a cell."""

    def __init__(self, table: pa.Table, model: Model, spec: Spec) -> None:
        self._table, self._spec, self._orders, self._signs = table, spec, model.orders, model.signs
        self._column_by_name = {column.name: column for column in model.columns}
        encoders = zip(model.columns, model.structure.encoders, strict=True)
        self._stds = {column.name: encoder.scaler.std for column, encoder in encoders if encoder.scaler}
        self._numbers: dict[str, FloatArray] = {}

    def constrain_predictions(self, predictions: Mapping[str, Prediction]) -> dict[str, Prediction]:
        """Move each value into its bounds. It then bounds the row's other predictions, the probable values first."""
        predictions = dict(predictions)
        bounded_names = {sign.name for sign in self._signs} | {n for o in self._orders for n in (o.lower, o.upper)}
        for is_probable in (True, False):
            for name in filter(bounded_names.__contains__, predictions):
                prediction = predictions[name]
                is_selected = (prediction.value_confidence >= _MIN_PROBABLE_CONFIDENCE) == is_probable
                if is_selected.any():
                    predictions[name] = self._clip_values(name, prediction, is_selected, is_probable)
        return {name: self._apply_rules(name, prediction) for name, prediction in predictions.items()}

    def find_violations(self, name: str, rows: IntArray, texts: pa.Array) -> BoolArray:
        """Return which of `texts`, as values of the column `name`, break what all observed rows obey."""
        if not self._column_by_name[name].is_continuous:
            return np.zeros(len(rows), bool)
        numbers, (lower, upper) = self._parse_texts(name, texts), self._compute_bounds(name, rows, is_strict=True)
        return (numbers < lower) | (numbers > upper)

    def _get_numbers(self, name: str) -> FloatArray:
        if name not in self._numbers:
            self._numbers[name] = self._column_by_name[name].to_numbers(self._table[name]).copy()
        return self._numbers[name]

    def _get_arrow_type(self, name: str) -> pa.DataType:
        data_type = self._table.schema.field(name).type
        return pa.string() if pa.types.is_null(data_type) else data_type

    def _parse_texts(self, name: str, texts: pa.Array) -> FloatArray:
        return self._column_by_name[name].to_numbers(from_text(texts, self._get_arrow_type(name)))

    def _compute_bounds(self, name: str, rows: IntArray, is_strict: bool) -> tuple[FloatArray, FloatArray]:
        """With `is_strict`, only the orders and signs without an observed exception count."""
        min_strength = 1 if is_strict else 0
        orders = [o for o in self._orders if name in (o.lower, o.upper) and o.strength >= min_strength]
        names = {name, *(other for order in orders for other in (order.lower, order.upper))}
        numbers = {other: self._get_numbers(other)[rows] for other in names}
        lower, upper = compute_bounds(name, numbers, orders, [s for s in self._signs if s.strength >= min_strength])
        if unit := self._column_by_name[name].unit:  # inwards, so that rounding cannot cross a bound
            lower, upper = np.ceil((lower / unit).round(6)) * unit, np.floor((upper / unit).round(6)) * unit
            lower, upper = lower - unit / 4, upper + unit / 4
        is_contradictory = lower > upper
        return np.where(is_contradictory, -np.inf, lower), np.where(is_contradictory, np.inf, upper)

    def _clip_values(self, name: str, prediction: Prediction, is_selected: BoolArray, is_probable: bool) -> Prediction:
        column, numbers = self._column_by_name[name], self._parse_texts(name, prediction.value)
        lower, upper = self._compute_bounds(name, prediction.rows, is_strict=True)
        if not is_probable:
            loose_lower, loose_upper = self._compute_bounds(name, prediction.rows, is_strict=False)
            is_near = np.abs(numbers.clip(loose_lower, loose_upper) - numbers) <= _MAX_SHIFT * self._stds[name]
            lower, upper = np.where(is_near, [loose_lower, loose_upper], [lower, upper])
        is_moved = is_selected & ((numbers < lower) | (numbers > upper))
        if is_moved.any():
            values = column.from_numbers(numbers.clip(lower, upper), self._get_arrow_type(name))
            numbers = np.where(is_moved, column.to_numbers(values), numbers)
            prediction = replace(
                prediction,
                value=pc.if_else(is_moved, to_text(values), prediction.value),
                value_confidence=np.where(is_moved & is_probable, 0, prediction.value_confidence),
                lower=np.minimum(prediction.lower, numbers),
                upper=np.maximum(prediction.upper, numbers),
                is_determined=prediction.is_determined & ~is_moved,
            )
        self._get_numbers(name)[prediction.rows[is_selected]] = numbers[is_selected]
        return prediction

    def _apply_rules(self, name: str, prediction: Prediction) -> Prediction:
        rules = self._spec.get_column_spec(name)
        if rules == ColumnSpec():
            return prediction
        return _replace_invalid_values(prediction, self._column_by_name[name], self._table[name].type, rules)


def _replace_invalid_values(
    prediction: Prediction, column: ColumnProfile, data_type: pa.DataType, rules: ColumnSpec
) -> Prediction:
    """Replace each value that violates `rules` with the most probable valid candidate, or with null."""

    def compute_valid_text_mask(texts: pa.Array) -> BoolArray:
        return compute_valid_mask(from_text(texts, data_type), column, rules) & ~compute_null_mask(texts)

    is_kept = compute_valid_text_mask(prediction.value)
    if is_kept.all():
        return prediction
    candidates = prediction.candidates.flatten()
    is_valid = compute_valid_text_mask(candidates).reshape(-1, CANDIDATE_COUNT)
    order = np.argsort(~is_valid, axis=1, kind="stable")
    is_valid = np.take_along_axis(is_valid, order, 1)
    indexes = order + np.arange(len(order))[:, None] * CANDIDATE_COUNT
    candidates = candidates.take(pa.array(indexes.ravel(), mask=~is_valid.ravel()))
    probabilities = np.take_along_axis(prediction.probabilities, order, 1) * is_valid
    return replace(
        prediction,
        value=pc.if_else(is_kept, prediction.value, candidates[::CANDIDATE_COUNT]),
        value_confidence=np.where(is_kept, prediction.value_confidence, probabilities[:, 0]),
        candidates=pa.FixedSizeListArray.from_arrays(candidates, CANDIDATE_COUNT),
        probabilities=probabilities,
        lower=np.where(is_kept, prediction.lower, np.nan),
        upper=np.where(is_kept, prediction.upper, np.nan),
        is_determined=prediction.is_determined & is_kept,
    )
