"""Encodes a column's node ids as the network's input tokens, z-scores and output classes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, decode_numbers, find_id_indexes
from grimp_ops.model.base import Record, StoredArray
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind

MAX_MAGNITUDE = 1e150  # its square is finite in float64
MAX_Z_SCORE = 300.0  # keeps the fixed-point sums of squares within int64
RARE_VALUE_TOKEN = 1  # a value without its own embedding; the token 0 is a null cell
RESERVED_TOKEN_COUNT = 2

# Heuristics, tuned on the benchmark tables.
_WINSORIZING_DISTANCE = 1000  # central ranges; a more distant value would dominate the standard deviation
_COUNT_DISCOUNT = 0.9  # rows subtracted from each value's count, as in absolute discounting
_ROWS_PER_NUMBER_TOKEN = 100  # a number gets an embedding if it occurs once in this many rows
_MIN_BIN_COUNT = 8
_MAX_BIN_COUNT_WITHOUT_TAILS = 12  # with more bins, the lowest 0.5% and the highest 2% and 0.5% get their own
_MIN_DISTINCT_COUNT_FOR_EXACT = 20  # a formula can match fewer values by coincidence
_MAX_SKEWED_MEDIAN_DISTANCE = 0.8  # standard deviations from the minimum; 0.69 for an exponential distribution
_ROUNDING_ERROR = 0.45  # units of the last digit; uniform rounding errors have a standard deviation of 0.29
_EXACT_ERROR_RANGE = (1e-5, 1e-2)  # standard deviations


@dataclass(frozen=True)
class EncoderLimits:
    """A network's limits for each column."""

    max_token_count: int
    min_token_frequency: int  # rows
    max_class_count: int
    min_class_frequency: int  # rows
    max_bin_count: int  # of the piecewise-linear encoding


DEFAULT_ENCODER_LIMITS = EncoderLimits(
    max_token_count=500, min_token_frequency=5, max_class_count=48, min_class_frequency=3, max_bin_count=16
)


class NumericScaler(Record):
    mean: float
    std: float
    minimum: float
    maximum: float
    is_skewed: bool  # most values are close to the minimum, so the network estimates the logarithm of that distance
    exact_error: float  # a standardized error below this is explained by rounding
    knots: StoredArray  # standardized quantiles: the bin edges of the piecewise-linear encoding
    class_bounds: StoredArray  # standardized

    def standardize_ids(self, ids: NodeIds) -> FloatArray:
        """Return z-scores, with zero for a null cell."""
        z_scores = (np.clip(ids.view(np.float64), -MAX_MAGNITUDE, MAX_MAGNITUDE) - self.mean) / self.std
        return np.clip(z_scores, -MAX_Z_SCORE, MAX_Z_SCORE) * (ids != NO_NODE)

    def clip_z_scores(self, z_scores: FloatArray) -> FloatArray:
        """Clip to one standard deviation outside the training range, or to the minimum of a skewed column."""
        return z_scores.clip(self.knots[0] - (not self.is_skewed), self.knots[-1] + 1)

    def restore_numbers(self, z_scores: FloatArray, is_unbounded: BoolArray) -> FloatArray:
        """Clip to the training range. Where `is_unbounded`, only keep a non-negative column non-negative."""
        numbers = z_scores * self.std + self.mean
        floor = 0 if self.minimum >= 0 else -np.inf
        return np.where(is_unbounded, numbers.clip(floor), numbers.clip(self.minimum, self.maximum))


class ColumnEncoder(Record):
    """A class is one frequent value, all the other values together, or a range of numbers."""

    scaler: NumericScaler | None  # None unless the column is continuous and has a value
    is_ordered: bool  # the ids decode to numbers
    distinct_count: int
    token_ids: StoredArray  # the ids that have an embedding
    class_ids: StoredArray  # the most frequent id of each class
    class_sizes: StoredArray  # cells
    within_class_probabilities: StoredArray  # classes x 2: of the class id, and of each other id
    class_means: StoredArray  # standardized

    @classmethod
    def fit_column(cls, ids: NodeIds, column: ColumnProfile, limits: EncoderLimits) -> Self:
        values, counts = np.unique(ids[ids != NO_NODE], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        values, counts = values[order], counts[order]
        scaler = _fit_scaler(values, counts, column, limits) if column.is_continuous and len(values) else None
        if scaler:
            z_scores = scaler.standardize_ids(values)
            labels = np.searchsorted(scaler.class_bounds, z_scores, "right")
        else:
            z_scores = np.zeros(len(values))
            frequent_count = min(limits.max_class_count - 1, int((counts >= limits.min_class_frequency).sum()))
            labels = np.minimum(np.arange(len(values)), frequent_count)
        _, mode_indexes, member_counts = np.unique(labels, return_index=True, return_counts=True)
        sizes = np.bincount(labels, counts).astype(float)
        mode_probabilities = np.where(member_counts == 1, 1, (counts[mode_indexes] - _COUNT_DISCOUNT) / sizes)
        other_counts = np.maximum(sizes - counts[mode_indexes] - _COUNT_DISCOUNT * (member_counts - 1), 0)
        other_probabilities = other_counts / sizes / np.maximum(member_counts - 1, 1)
        min_frequency = limits.min_token_frequency
        if scaler and min_frequency > 1:
            min_frequency = max(min_frequency, len(ids) // _ROWS_PER_NUMBER_TOKEN)
        return cls(
            scaler=scaler,
            is_ordered=bool(scaler) or column.kind is Kind.CODE,
            distinct_count=len(values),
            token_ids=values[counts >= min_frequency][: limits.max_token_count],
            class_ids=values[mode_indexes],
            class_sizes=sizes,
            within_class_probabilities=np.stack([mode_probabilities, other_probabilities], 1),
            class_means=np.bincount(labels, counts * z_scores) / sizes,
        )

    @property
    def mode_id(self) -> NodeIds:
        """The most frequent value, as an array of length one."""
        return self.class_ids[[np.argmax(self.class_sizes * self.within_class_probabilities[:, 0])]]

    @property
    def observed_count(self) -> float:
        return float(self.class_sizes.sum())

    def standardize_ids(self, ids: NodeIds) -> FloatArray | None:
        return self.scaler.standardize_ids(ids) if self.scaler else None

    def encode_tokens(self, ids: NodeIds) -> IntArray:
        return (find_id_indexes(self.token_ids, ids) + RESERVED_TOKEN_COUNT) * (ids != NO_NODE)

    def encode_labels(self, ids: NodeIds) -> tuple[IntArray, FloatArray]:
        """Return each cell's class, and the probability of its value within that class."""
        if not self.distinct_count:
            return np.zeros(len(ids), np.int64), np.zeros(len(ids))
        if self.scaler:
            labels = np.searchsorted(self.scaler.class_bounds, self.scaler.standardize_ids(ids), "right")
        else:
            labels = find_id_indexes(self.class_ids, ids) % len(self.class_ids)
        return labels, self.within_class_probabilities[labels, (self.class_ids[labels] != ids).astype(int)]


def _fit_scaler(values: NodeIds, counts: IntArray, column: ColumnProfile, limits: EncoderLimits) -> NumericScaler:
    numbers = decode_numbers(values)
    order = np.argsort(numbers)
    cells = np.repeat(np.clip(numbers[order], -MAX_MAGNITUDE, MAX_MAGNITUDE), counts[order])
    cell_count = len(cells)

    def take_quantiles(sorted_values: FloatArray, bin_count: int) -> FloatArray:
        return sorted_values[np.linspace(0, cell_count - 1, bin_count + 1).round().astype(int)]

    low, high = take_quantiles(cells, 20)[[1, -2]]
    margin = _WINSORIZING_DISTANCE * (high - low)
    winsorized = np.clip(cells, low - margin, high + margin) if margin else cells
    mean, std = float(winsorized.mean()), float(winsorized.std()) or 1.0
    z_scores = np.clip((cells - mean) / std, -MAX_Z_SCORE, MAX_Z_SCORE)
    bin_count = min(limits.max_class_count, max(_MIN_BIN_COUNT, int(cell_count**0.5 / 4)))
    tail_indexes = [cell_count // 200, -(cell_count // 200) - 1, -(cell_count // 50) - 1]
    tails = z_scores[tail_indexes] if bin_count > _MAX_BIN_COUNT_WITHOUT_TAILS else z_scores[:0]
    class_starts = z_scores  # each value is a class, if there are few
    if len(values) > bin_count:
        class_starts = np.append(take_quantiles(z_scores, bin_count - len(tails))[:-1], tails)
    exact_error = float(np.clip(_ROUNDING_ERROR * column.unit / std, *_EXACT_ERROR_RANGE))
    return NumericScaler(
        mean=mean,
        std=std,
        minimum=numbers.min(),
        maximum=numbers.max(),
        is_skewed=bool(z_scores[cell_count // 2] - z_scores[0] < _MAX_SKEWED_MEDIAN_DISTANCE),
        exact_error=exact_error if len(values) >= _MIN_DISTINCT_COUNT_FOR_EXACT else 0.0,
        knots=np.unique(take_quantiles(z_scores, min(bin_count, limits.max_bin_count))),
        class_bounds=np.unique(class_starts)[1:],
    )
