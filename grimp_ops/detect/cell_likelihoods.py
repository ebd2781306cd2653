"""The probability of present cells if they are right, and if they are errors of each channel.

Both come from the model's prediction for the hidden cell. An error's probability is that of the intended value, times
the probability that the channel turns it into the observed value.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, FloatArray, factorize_array, from_text, get_value_type, to_mask, to_text
from grimp_ops.detect.state import Record
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind
from grimp_ops.statistics.edit_model import EditType, match_letter_edits
from grimp_ops.statistics.error_channels import NUMBER_CHANNELS, compute_channel_probabilities
from grimp_ops.statistics.error_mixture import evaluate_residual_density
from grimp_ops.statistics.grouping import convert_to_keys, find_indexes

# The channels, in the order of every array. The last one writes another valid value of the column.
CHANNEL_NAMES = (
    *(edit_type.name.lower() for edit_type in EditType),
    *(f"factor {channel.factor:.6g}" for channel in NUMBER_CHANNELS),
    "replacement",
)
FACTOR_CHANNELS = slice(len(EditType), -1)
FACTORS = np.array([channel.factor for channel in NUMBER_CHANNELS])


@dataclass(frozen=True)
class LikelihoodParameters:
    """All values are heuristics."""

    max_value_count: int = 300  # whose frequencies are stored
    min_miss_probability: float = 0.005  # that a right value is not the model's best candidate
    min_candidate_probability: float = 0.05  # of an intended value
    max_probability_ratio: float = 0.25  # of a suspect value to the best candidate
    distance_log_range: float = 10  # nats: the distance of a right number from its estimate is log-uniform
    max_rare_frequency: float = 0.002  # of a number that may be scaled; a frequent one is a size or a limit
    max_roundness_ratio: float = 10  # the evidence of the trailing zeros that a factor leaves
    rounded_support: float = 0.3  # that the inverse of a rounded conversion is exact
    rival_rate_ratio: float = 0.3  # the minimum rate of each power of ten, relative to the most frequent factor
    relative_tolerance: float = 1e-7
    max_decimals: int = 6


PARAMETERS = LikelihoodParameters()


class ColumnMarginal(Record, frozen=True):
    """The distribution of a column's values, without the row."""

    frequencies: dict[str, float]  # of the most frequent keys
    rare_frequency: float  # of any other key
    round_fractions: list[float]  # by NUMBER_CHANNELS: the numbers that stay exact when they are made smaller by it

    @classmethod
    def from_cells(cls, cells: pa.Array, column: ColumnProfile) -> Self:
        codes, keys = factorize_array(convert_to_keys(cells).drop_null())
        frequencies = np.bincount(codes) / len(codes)
        order = np.argsort(-frequencies, kind="stable")[: PARAMETERS.max_value_count]
        order = order[frequencies[order] > 1 / len(codes)]
        round_fractions = []
        if column.kind == Kind.NUMBER:
            numbers = column.to_numbers(cells.drop_null())[:, None]
            round_fractions = _match_precision(numbers / np.maximum(FACTORS, 1 / FACTORS), column).mean(0).tolist()
        return cls(
            frequencies=dict(zip(keys.take(order).to_pylist(), frequencies[order].tolist(), strict=True)),
            rare_frequency=np.delete(frequencies, order).max(initial=1 / len(codes)),
            round_fractions=round_fractions,
        )

    def get_frequencies(self, keys: pa.Array) -> FloatArray:
        indexes = find_indexes(keys, pa.array(list(self.frequencies), pa.string()))
        return np.array([*self.frequencies.values(), self.rare_frequency])[indexes]


class Repairs(NamedTuple):
    error_odds: FloatArray
    proposals: pa.Array
    support: FloatArray
    channel_indexes: np.ndarray  # the most probable channel


class CellLikelihoods:
    """`cells` are non-null cells of one column, and `prediction` has an entry for each."""

    def __init__(
        self, cells: pa.Array, prediction: Prediction, column: ColumnProfile, marginal: ColumnMarginal
    ) -> None:
        self._column, self._marginal, self._data_type = column, marginal, get_value_type(cells.type)
        self._candidates, self._probabilities = prediction.candidates.flatten(), prediction.probabilities
        keys, shape = convert_to_keys(cells), self._probabilities.shape
        repeated_keys = keys.take(np.repeat(np.arange(len(keys)), CANDIDATE_COUNT))
        is_equal = to_mask(pc.equal(repeated_keys, self._candidates)).reshape(shape)
        self._frequencies = marginal.get_frequencies(keys)
        listed = marginal.get_frequencies(self._candidates).reshape(shape) * (self._probabilities > 0)
        unlisted_fraction = self._frequencies / np.maximum(1 - (listed * ~is_equal).sum(1), self._frequencies)
        self._numbers = self.residuals = np.full(len(keys), np.nan)
        if column.is_continuous:
            self._numbers, estimates = column.to_numbers(cells), self._parse_numbers(prediction.value)
            self._candidate_numbers = self._parse_numbers(self._candidates).reshape(shape)
            # A decimal that a formula computes is right within one unit of rounding, or within a float's precision.
            radius = np.fmax(1.5 * column.unit, PARAMETERS.relative_tolerance * np.abs(self._numbers[:, None]))
            radius *= column.unit < 1 and not column.is_temporal
            is_equal = is_equal | (np.abs(self._candidate_numbers - self._numbers[:, None]) <= radius)
            unlisted_fraction = np.fmax(unlisted_fraction, self._compute_near_miss_fractions(estimates))
            if column.kind == Kind.NUMBER:
                with np.errstate(all="ignore"):
                    self.residuals = np.nan_to_num(np.log10(self._numbers / estimates), False, np.nan, np.nan, np.nan)
        remainder = (1 - self._probabilities.sum(1)).clip(PARAMETERS.min_miss_probability)
        self._right = np.maximum((self._probabilities * is_equal).sum(1), remainder * unlisted_fraction)
        is_intended = ~is_equal & (self._probabilities >= PARAMETERS.min_candidate_probability)
        is_intended &= (self._right <= PARAMETERS.max_probability_ratio * self._probabilities[:, 0])[:, None]
        self._cells, self._slots = np.nonzero(is_intended)
        indexes = self._cells * CANDIDATE_COUNT + self._slots
        # By intended value and channel: P(observed | intended, channel).
        self._transitions = np.zeros((len(indexes), len(CHANNEL_NAMES)))
        self._transitions[:, : len(EditType)] = compute_channel_probabilities(
            keys.take(self._cells), self._candidates.take(indexes)
        )
        if (
            len(indexes) and not column.is_continuous
        ):  # valid codes, such as the postcodes of one town, differ in a digit
            self._transitions[~match_letter_edits(keys.take(self._cells), self._candidates.take(indexes))] = 0
        self._transitions[:, -1] = self._frequencies[self._cells] * (not column.is_continuous)
        if column.kind == Kind.NUMBER:
            scaled = self._candidate_numbers[self._cells, self._slots, None] * FACTORS
            self._transitions[:, FACTOR_CHANNELS] = (
                np.abs(scaled - self._numbers[self._cells, None]) <= _get_step(column) / 2
            )
        self._intended_ratios = self._probabilities[self._cells, self._slots] / self._right[self._cells]

    def compute_ratios(self, residual_density: FloatArray | None) -> FloatArray:
        """Return P(value | an error of the channel) / P(value | no error), by cell and channel."""
        ratios = np.zeros((len(self._right), len(CHANNEL_NAMES)))
        np.add.at(ratios, self._cells, self._transitions * self._intended_ratios[:, None])
        if residual_density is not None:
            ratios[:, FACTOR_CHANNELS] = np.maximum(
                ratios[:, FACTOR_CHANNELS], self._compute_factor_ratios(residual_density)
            )
        return ratios

    def find_repairs(self, rates: FloatArray, residual_density: FloatArray | None) -> Repairs:
        """Return the most probable intended value of each cell. `rates` has the rate of each channel."""
        ratios, rows = self.compute_ratios(residual_density), np.arange(len(self._right))
        channel_odds = ratios * rates
        candidate_odds = np.zeros(self._probabilities.shape)
        candidate_odds[self._cells, self._slots] = self._transitions @ rates * self._intended_ratios
        proposals = self._candidates.take(rows * CANDIDATE_COUNT + candidate_odds.argmax(1))
        repair_odds, error_odds = candidate_odds.max(1), channel_odds.sum(1)
        # The value that a replacement overwrote may be none of the candidates.
        listed_fraction = np.where(channel_odds.argmax(1) == len(rates) - 1, self._probabilities[:, 0], 1)
        repair_odds = np.minimum(repair_odds, error_odds * listed_fraction)
        if residual_density is not None:
            best = channel_odds[:, FACTOR_CHANNELS].argmax(1)
            is_exact = np.array([channel.is_exact for channel in NUMBER_CHANNELS])
            exactness = np.where(FACTORS > 1, 1, self._marginal.round_fractions)
            exactness = np.where(is_exact, exactness, PARAMETERS.rounded_support)
            # A vague estimate does not tell neighboring powers of ten apart, and the fit then keeps only one of them.
            factor_rates = rates[FACTOR_CHANNELS]
            rival_rates = (PARAMETERS.rival_rate_ratio * factor_rates.max() - factor_rates).clip(0) * is_exact
            factor_odds = channel_odds[:, FACTOR_CHANNELS][rows, best]
            rival_odds = (
                ratios[:, FACTOR_CHANNELS] @ rival_rates - ratios[:, FACTOR_CHANNELS][rows, best] * rival_rates[best]
            )
            factor_odds *= exactness[best] * factor_odds / (factor_odds + rival_odds).clip(1e-300)
            restored = to_text(self._column.from_numbers(self._numbers / FACTORS[best], self._data_type))
            proposals = pc.if_else(factor_odds > repair_odds, restored, proposals)
            repair_odds = np.maximum(repair_odds, factor_odds)
        return Repairs(error_odds, proposals, repair_odds / error_odds.clip(1e-300), channel_odds.argmax(1))

    def _parse_numbers(self, texts: pa.Array) -> FloatArray:
        return self._column.to_numbers(from_text(texts, self._data_type))

    def _compute_near_miss_fractions(self, estimates: FloatArray) -> FloatArray:
        """Return the fraction of the model's misses that fall on each number. A round number is more probable."""
        steps = np.full(len(estimates), _get_step(self._column))
        for _ in range(0 if self._column.is_temporal else PARAMETERS.max_decimals):
            steps = np.where(_match_multiples(self._numbers, 10 * steps), 10 * steps, steps)
        return steps / np.maximum(PARAMETERS.distance_log_range * np.abs(self._numbers - estimates), steps)

    def _compute_factor_ratios(self, density: FloatArray) -> FloatArray:
        """Compare each number's distance from its estimate with that of the number divided by each factor."""
        residuals = np.nan_to_num(self.residuals)[:, None]
        ratios = evaluate_residual_density(density, residuals - np.log10(FACTORS))
        ratios /= evaluate_residual_density(density, residuals)
        is_power = np.array([channel.is_exact for channel in NUMBER_CHANNELS]) & (FACTORS > 1)
        roundness = 1 / np.maximum(self._marginal.round_fractions, 1 / PARAMETERS.max_roundness_ratio)
        ratios *= np.where(is_power, _match_precision(self._numbers[:, None] / FACTORS, self._column) * roundness, 1)
        is_rare = self._frequencies <= max(PARAMETERS.max_rare_frequency, self._marginal.rare_frequency)
        is_nearer = np.abs(residuals - np.log10(FACTORS)) < np.abs(residuals)
        return ratios * is_nearer * is_rare[:, None]


def _get_step(column: ColumnProfile) -> float:
    if column.is_temporal:
        return column.step_seconds
    return 10.0 ** -(PARAMETERS.max_decimals if column.decimals is None else column.decimals)


def _match_multiples(numbers: FloatArray, steps: FloatArray | float) -> BoolArray:
    with np.errstate(all="ignore"):
        return np.abs(numbers / steps - np.rint(numbers / steps)) < 1e-7


def _match_precision(numbers: FloatArray, column: ColumnProfile) -> BoolArray:
    return _match_multiples(numbers, _get_step(column)) | (column.decimals is None)
