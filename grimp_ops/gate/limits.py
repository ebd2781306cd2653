"""The range of a metric that the accepted batches predict for a new one.

The range covers several anchors: the nearest batch, the median of the nearest seven, and the nearest batch of the
same weekday. An accepted change therefore passes from the next batch on, and so does the return from a holiday.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from grimp_ops.data.arrays import FloatArray, IntArray
from grimp_ops.gate.records import BatchProfile, ColumnStatistics

MIN_PROFILE_COUNT = 7  # one week; fewer profiles do not show the variation, so only gross faults fail
_LEVEL_PROFILE_COUNT = 7  # their median is the current level
# Heuristics, checked by `python -m benchmarks batch_gate`. Real metrics have much heavier tails than normal ones.
_DEVIATION_COUNT = 6  # standard deviations of the history
_STANDARD_ERROR_COUNT = 4  # standard errors of the batch's own sample
_STEP_QUANTILE = 0.8  # ignores the steps into and out of a few anomalies
_STEP_QUANTILE_IN_DEVIATIONS = 1.81  # that quantile of |x - y|, for independent standard normal x and y
_MAX_GRID_POINT_COUNT = 100  # at which cumulative distributions are compared; bounds the time


@dataclass(frozen=True)
class Margins:
    """The distances below and above the anchors at which a metric fails."""

    below: float = inf
    above: float = inf


@dataclass(frozen=True)
class Tolerance:
    minimum: Margins  # applies however steady the history is
    gross: Margins  # from the extremes of a short history, and the maximum for a long one
    fixed_below: float | None = None  # from the spec; replaces the other margins
    fixed_above: float | None = None


@dataclass(frozen=True)
class Limits:
    lower: float
    expected: float
    upper: float

    def contains(self, value: float) -> bool:
        return self.lower <= value <= self.upper


@dataclass(frozen=True)
class History:
    """The accepted `profiles`, oldest first, with which `batch` is compared."""

    batch: BatchProfile
    profiles: Sequence[BatchProfile]
    margin_factor: float = 1.0  # widens the learned margins when one run compares many partitions
    is_lenient: bool = False  # only gross faults fail, however long the history is

    def __len__(self) -> int:
        return len(self.profiles)

    @property
    def is_short(self) -> bool:
        return len(self) < MIN_PROFILE_COUNT

    @property
    def shows_only_gross_faults(self) -> bool:
        return self.is_short or self.is_lenient

    def filter_profiles(self, predicate: Callable[[BatchProfile], object]) -> History:
        return replace(self, profiles=list(filter(predicate, self.profiles)))

    @cached_property
    def nearest_indexes(self) -> IntArray:
        """All indexes of `profiles`, by their distance in time from the batch."""
        return np.argsort([abs(profile.start - self.batch.start) for profile in self.profiles], kind="stable")

    @property
    def nearest(self) -> BatchProfile:
        return self.profiles[self.nearest_indexes[0]]

    @cached_property
    def phases(self) -> IntArray:
        return np.array([profile.phase for profile in self.profiles])

    @cached_property
    def peer_indexes(self) -> IntArray:
        """The indexes of the profiles with the batch's phase, nearest first."""
        return self.nearest_indexes[self.phases[self.nearest_indexes] == self.batch.phase]

    @property
    def anchor_profiles(self) -> list[BatchProfile]:
        return [self.profiles[index] for index in (self.nearest_indexes[0], *self.peer_indexes[:1])]


def compute_limits(history: History, values: FloatArray, tolerance: Tolerance, standard_error: float = 0) -> Limits:
    """Return the limits for the batch, given the metric's `values` in the profiles of `history`."""
    noise = _STANDARD_ERROR_COUNT * standard_error
    if history.shows_only_gross_faults:
        low, expected, high = float(values.min()), float(values[history.nearest_indexes[0]]), float(values.max())
        margins = [max(margin, noise) for margin in (tolerance.gross.below, tolerance.gross.above)]
    else:
        anchors, deviation = _fit_anchors(history, values)
        low, expected, high = min(anchors), anchors[0], max(anchors)
        learned = _DEVIATION_COUNT * deviation * (1 + 2 / len(history))  # a short history underestimates it
        pairs = (tolerance.minimum.below, tolerance.gross.below), (tolerance.minimum.above, tolerance.gross.above)
        margins = [
            max(min(max(learned, minimum) * history.margin_factor, max(gross, minimum)), noise)
            for minimum, gross in pairs
        ]
    below = margins[0] if tolerance.fixed_below is None else tolerance.fixed_below
    above = margins[1] if tolerance.fixed_above is None else tolerance.fixed_above
    return Limits(float(low - below), float(expected), float(high + above))


def compute_distance_limit(history: History, distances: FloatArray, minimum: float, size_ratio: float) -> float:
    """Return the upper limit of a distance, given each profile's own distance from the rest of `history`.

    `size_ratio` is the usual sample size divided by the batch's. The distances of a smaller sample are larger.
    """
    median, high = np.quantile(distances, [0.5, 0.9])
    learned = median * max(size_ratio, 1) ** 0.5 + _DEVIATION_COUNT * (high - median) / 1.28  # 1.28: the normal's
    return float(max(learned, median + minimum) * history.margin_factor)


def _fit_anchors(history: History, values: FloatArray) -> tuple[list[float], float]:
    """Return the anchors, the expected value first, and the standard deviation without the weekday effects."""
    levels = _compute_median(sliding_window_view(values, _LEVEL_PROFILE_COUNT))
    residuals = values - levels[(np.arange(len(values)) - _LEVEL_PROFILE_COUNT // 2).clip(0, len(levels) - 1)]
    typical_residual = 1.48 * _compute_median(np.abs(residuals))  # the standard deviation, if they are normal
    effects = np.zeros(len(values))
    for phase in np.unique(history.phases):
        is_member = history.phases == phase
        ordered = np.sort(residuals[is_member])
        # Of two middle values, the one nearer to 0: one anomaly in two weeks is no effect of its weekday.
        effect = np.clip(0, ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2])
        effects[is_member] = effect if abs(effect) > 3 * typical_residual / is_member.sum() ** 0.5 else 0
    adjusted, peers = values - effects, history.peer_indexes
    nearest = adjusted[history.nearest_indexes[:_LEVEL_PROFILE_COUNT]]
    level, effect = _compute_median(nearest), effects[peers[0]] if len(peers) else 0
    anchors = [level + effect, nearest[0] + effect, *values[peers[:1]]]
    # The effect of a phase that was seen once may be an anomaly, or the start of a change.
    if len(peers) < 2:
        anchors += [level] if len(peers) else [values.min(), values.max()]
    if (history.phases == history.nearest.phase).sum() < 2:
        anchors.append(values[history.nearest_indexes[0]] + effect)
    steps = np.sort(np.abs(np.diff(adjusted)))
    deviation = steps[int(_STEP_QUANTILE * len(steps))] / _STEP_QUANTILE_IN_DEVIATIONS
    return [float(anchor) for anchor in anchors], float(deviation)


def _compute_median(values: FloatArray) -> FloatArray:
    """The median along the last axis. `np.median` is ten times slower on such short arrays."""
    ordered, count = np.sort(values), values.shape[-1]
    return (ordered[..., count // 2] + ordered[..., (count - 1) // 2]) / 2


def measure_seen_fraction(column: ColumnStatistics, others: Sequence[ColumnStatistics]) -> float:
    """Return the fraction of the cells with a frequent value of `column` whose value is frequent in `others` too."""
    counts = column.frequent_values
    seen_hashes = set().union(*(counts.keys() & other.frequent_values.keys() for other in others))
    return sum(counts[value_hash] for value_hash in seen_hashes) / max(sum(counts.values()), 1)


def measure_unseen_fractions(columns: Sequence[ColumnStatistics]) -> FloatArray:
    """Return, for each of `columns`, the complement of its seen fraction in the others."""
    batch_counts = Counter(value_hash for column in columns for value_hash in column.frequent_values)
    return np.array(
        [
            sum(count for value_hash, count in column.frequent_values.items() if batch_counts[value_hash] == 1)
            / max(sum(column.frequent_values.values()), 1)
            for column in columns
        ]
    )


def measure_distribution_distances(
    batch: ColumnStatistics, history: Sequence[ColumnStatistics], anchor_indexes: Sequence[int]
) -> tuple[float, FloatArray]:
    """Return the distance of `batch`, and that of each of `history` from the mean of the others.

    The first is the least distance from the mean of `history` and from its items `anchor_indexes`. The distance is
    Kolmogorov-Smirnov for quantities, and total variation otherwise.
    """
    columns = [batch, *history]
    vectors = _evaluate_cumulative_distributions(columns) if batch.is_quantity else _tabulate_frequencies(columns)

    def measure_distances(differences: FloatArray) -> FloatArray:
        return np.abs(differences).max(axis=1) if batch.is_quantity else np.abs(differences).sum(axis=1) / 2

    own, earlier = vectors[0], vectors[1:]
    references = np.vstack([earlier.mean(axis=0), earlier[list(anchor_indexes)]])
    other_means = (earlier.sum(axis=0) - earlier) / (len(earlier) - 1) if len(earlier) > 1 else earlier
    return float(measure_distances(references - own).min()), measure_distances(earlier - other_means)


def _evaluate_cumulative_distributions(columns: Sequence[ColumnStatistics]) -> FloatArray:
    quantiles = np.array([column.numbers.quantiles for column in columns if column.numbers])
    points = np.sort(quantiles, axis=None)
    grid = np.union1d(points[:: -(-len(points) // _MAX_GRID_POINT_COUNT)], quantiles[0])
    return (quantiles[:, :, None] <= grid).mean(axis=1)


def _tabulate_frequencies(columns: Sequence[ColumnStatistics]) -> FloatArray:
    """Return one row for each of `columns`. Its last item is the fraction of cells with an infrequent value."""
    index_by_hash: dict[str, int] = {}
    indexes = [[index_by_hash.setdefault(key, len(index_by_hash)) for key in c.frequent_values] for c in columns]
    frequencies = np.zeros((len(columns), len(index_by_hash) + 1))
    for row, column, value_indexes in zip(frequencies, columns, indexes, strict=True):
        row[value_indexes] = np.array(list(column.frequent_values.values())) / column.value_count
        row[-1] = 1 - row.sum()
    return frequencies
