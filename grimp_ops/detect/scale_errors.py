"""Detects clusters of numbers that one error channel, such as a power of ten, maps into the column's main cluster.

The odds of an error compare two explanations of a cluster's median: the channel, which predicts it more precisely the
more values it has, and a valid cluster, which may be anywhere. Numbers are compared by their logarithms.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.special import beta

from grimp_ops.data.arrays import BoolArray, FloatArray, to_text
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import ColumnBatch, DetectionContext, Detector, FitTable
from grimp_ops.detect.disguised_nulls import match_present_cells
from grimp_ops.detect.issues import MIN_CONFIDENT_PROBABILITY, MIN_ISSUE_PROBABILITY, build_issue_table, replace_field
from grimp_ops.detect.label_columns import LabelColumns
from grimp_ops.detect.state import Record
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind
from grimp_ops.statistics.error_channels import NumberChannel, list_number_channels

NORMAL_INTERQUARTILE_RANGE = 1.349  # standard deviations
MAX_DECIMALS = 12  # a number that needs as many digits is unrounded, so a division does not restore its last digits
MEDIAN_VARIANCE = np.pi / 2  # of a normal sample's median, relative to that of its mean


@dataclass(frozen=True)
class ScaleParameters:
    """All values are heuristics."""

    min_cell_count: int = 30
    min_distinct_count: int = 4  # in the main cluster
    fence_distance: float = 2  # interquartile ranges from the quartile to a distant value
    range_margin: float = 0.25  # interquartile ranges around the main cluster, for a restored value
    degrees_of_freedom: int = 5  # of the t distributions
    iteration_count: int = 10
    min_standard_error: float = 0.15  # standard deviations; errors are not quite a random sample
    gap_band: tuple[float, float] = (0.55, 0.85)  # fractions of a cluster's distance; a heavy tail has values there
    gap_weight: float = 10  # of a value in the gap, relative to one in the cluster
    precision_odds: float = 8  # if restoring the values also restores the column's number of decimals
    min_distinct_fraction: float = 0.3  # of the distinct values that as many random cells would have
    max_concentration: float = 0.5  # see LabelColumns.measure_concentration
    valid_cluster_odds: float = 0.02  # if a cluster has too few distinct values, or another column explains it
    single_value_doubt: float = 0.15  # the minimum probability that a cluster is valid, divided by its distinct values
    inexact_support: float = 0.4
    min_grid_log_ratio: float = 7  # nats of evidence that a cluster is a conversion with one origin for each value
    century_doubt: float = 0.5  # the probability that years are placeholders, divided by their distinct values


PARAMETERS = ScaleParameters()


class ScaleError(Record, frozen=True):
    minimum: float  # of the observed magnitudes
    maximum: float
    channel: NumberChannel
    decimals: int  # of the restored numbers
    cell_count: int
    confidence: float
    support: float
    observed_step: float = 0  # of a unit conversion that can be inverted exactly


class ScaleErrorDetector(Detector[dict[str, list[ScaleError]], ColumnBatch]):
    stage = "cell"
    state_type = dict[str, list[ScaleError]]

    def fit_state(self, table: FitTable, context: DetectionContext) -> dict[str, list[ScaleError]]:
        labels, errors = LabelColumns(table.sample, context), {}
        for column in context.state.columns if context.spec.detect.outliers else ():
            if column.kind in (Kind.NUMBER, Kind.CODE) and context.is_checked(column):
                present = table.get_sample_batch(column, context.spec)
                numbers = column.to_numbers(table.sample[column.name])
                numbers = np.where(np.isin(numbers, present.numbers[match_present_cells(present, context)]), numbers, 0)
                errors[column.name] = _fit_scale_errors(numbers, column, labels)
        return {name: column_errors for name, column_errors in errors.items() if column_errors}

    def detect_issues(
        self, batch: ColumnBatch, state: dict[str, list[ScaleError]], context: DetectionContext
    ) -> Iterator[pa.Table]:
        name = batch.column.name
        for error in state.get(name, ()):
            rows = np.flatnonzero((np.abs(batch.numbers) >= error.minimum) & (np.abs(batch.numbers) <= error.maximum))
            observed = batch.numbers[rows]
            restored = error.channel.restore_values(observed)
            rounded = restored.round(error.decimals)
            is_exact = np.isclose(restored, rounded, 1e-12, 0)
            if error.observed_step:
                is_exact = error.channel.compute_grid_ratios(observed, 0.1**error.decimals, error.observed_step) > 1
            support = np.where(is_exact, 1, PARAMETERS.inexact_support) * error.support
            proposals = to_text(batch.column.from_numbers(rounded, batch.array.type))
            evidence = f"one of {error.cell_count} value(s) that appear to be {error.channel.description}"
            is_confident = error.confidence * support >= MIN_CONFIDENT_PROBABILITY
            handlings = np.where(is_confident, IssueHandling.SUSPECT, IssueHandling.FLAG)
            issues = build_issue_table(
                rows, name, IssueHandling.FLAG, IssueReason.OUTLIER, error.confidence, evidence, proposals, support
            )
            yield replace_field(issues, "treatment", pa.array(handlings, pa.string()))


class MainCluster:
    """The positive `numbers` of a column that are not distant from its quartiles."""

    def __init__(self, numbers: FloatArray) -> None:
        self._lower_quartile, self.center, self._upper_quartile = np.quantile(np.log(numbers), [0.25, 0.5, 0.75])
        self.width = self._upper_quartile - self._lower_quartile
        self.numbers = numbers[~self.match_distant(numbers)]

    def match_distant(self, numbers: FloatArray) -> BoolArray:
        distance = PARAMETERS.fence_distance * self.width
        low, high = np.exp(self._lower_quartile - distance), np.exp(self._upper_quartile + distance)
        return (numbers > 0) & ((numbers < low * (1 - 1e-9)) | (numbers > high * (1 + 1e-9)))

    def compute_density(self, numbers: FloatArray) -> FloatArray:
        margin = np.exp(PARAMETERS.range_margin * self.width)
        is_inside = (numbers >= self.numbers.min() / margin) & (numbers <= self.numbers.max() * margin)
        deviations = np.log(np.where(is_inside, numbers, 1)) - self.center
        return is_inside * _compute_t_density(deviations, self.width / NORMAL_INTERQUARTILE_RANGE)


def _fit_scale_errors(numbers: FloatArray, column: ColumnProfile, labels: LabelColumns) -> list[ScaleError]:
    """`numbers` has each row of the sample. Their signs are ignored."""
    numbers = np.where((np.abs(numbers) > 1e-100) & (np.abs(numbers) < 1e100), np.abs(numbers), 0)
    if np.count_nonzero(numbers) < PARAMETERS.min_cell_count:
        return []
    main = MainCluster(numbers[numbers > 0])
    rows = np.flatnonzero(main.match_distant(numbers))
    if not len(rows) or len(np.unique(main.numbers)) < PARAMETERS.min_distinct_count:
        return []
    if not (channels := list_number_channels(main.numbers, is_quantity=column.kind == Kind.NUMBER)):
        return []
    posteriors = _assign_channels(numbers[rows], channels, main)
    assigned = np.where(posteriors.any(axis=1), posteriors.argmax(axis=1), -1)
    distances = np.log(np.where(numbers > 0, numbers, np.exp(main.center))) - main.center
    distance_by_channel = {index: np.median(distances[rows[assigned == index]]) for index in set(assigned) - {-1}}
    errors, is_error = [], np.zeros(len(numbers), bool)
    for index, distance in sorted(distance_by_channel.items(), key=lambda item: abs(item[1])):
        observed, channel = numbers[rows[assigned == index]], channels[index]
        is_member = (numbers >= observed.min()) & (numbers <= observed.max())
        near, far = PARAMETERS.gap_band
        gap_count = ((distances / distance > near) & (distances / distance < far) & ~is_member & ~is_error).sum()
        unexplained_count = (distances[rows[assigned < 0]] * distance > 0).sum()
        odds, decimals, is_exact = _score_cluster(observed, channel, main)
        distinct, step = np.unique(observed), _find_step(observed)
        log_grid_ratio = np.log(channel.compute_grid_ratios(distinct, 0.1**decimals, step)).sum()
        is_on_grid = not channel.is_exact and log_grid_ratio >= PARAMETERS.min_grid_log_ratio
        odds *= np.exp(PARAMETERS.min_grid_log_ratio * is_on_grid)
        odds *= len(observed) / (len(observed) + PARAMETERS.gap_weight * gap_count + unexplained_count)
        if odds > 0.5 and labels.measure_concentration([column.name], is_member) > PARAMETERS.max_concentration:
            odds *= PARAMETERS.valid_cluster_odds
        # Numbers with one significant digit, such as 200 and 500, resemble 2 and 5 in valid columns too.
        specific_count = (_count_decimals(distinct) + np.floor(np.log10(distinct)) > 0).sum()
        confidence = min(odds / (1 + odds), 1 - PARAMETERS.single_value_doubt / max(specific_count, 1))
        if confidence >= MIN_ISSUE_PROBABILITY:
            is_error |= is_member
            exactness = 1 - PARAMETERS.century_doubt / len(distinct) if channel.offset else 0
            exactness = 1 if is_exact or is_on_grid else max(exactness, PARAMETERS.inexact_support)
            errors.append(
                ScaleError(
                    minimum=observed.min(),
                    maximum=observed.max(),
                    channel=channel,
                    decimals=decimals,
                    cell_count=len(observed),
                    confidence=confidence,
                    support=posteriors[assigned == index, index].mean() * exactness,
                    observed_step=step * is_on_grid,
                )
            )
    return errors


def _assign_channels(observed: FloatArray, channels: list[NumberChannel], main: MainCluster) -> FloatArray:
    """Return P(channel | number) for each of `observed`, with rates that expectation-maximization fits to them."""
    densities = np.stack([main.compute_density(channel.restore_values(observed)) for channel in channels], axis=1)
    steps = _find_step(main.numbers), _find_step(observed)
    densities *= np.stack([channel.compute_grid_ratios(observed, *steps) for channel in channels], axis=1)
    rates = priors = np.array([channel.prior_odds for channel in channels])
    for _ in range(PARAMETERS.iteration_count):
        posteriors = densities * rates / np.maximum(densities @ rates, 1e-300)[:, None]
        # A number does not count toward the rate that scores it.
        rates = priors + (posteriors.sum(axis=0) - 1).clip(0)
    return posteriors


def _score_cluster(observed: FloatArray, channel: NumberChannel, main: MainCluster) -> tuple[float, int, bool]:
    """Return the odds that `channel` produced `observed`, the column's decimals, and whether no digit was lost."""
    reference = main.numbers[channel.match_domain(main.numbers)]
    reference = reference[main.match_distant(channel.corrupt_values(reference))]
    values, counts = np.unique(reference, return_counts=True)
    if len(values) < 2:
        return 0.0, 0, False
    restored, distinct_count = channel.restore_values(observed), len(np.unique(observed))
    relative_error = np.sqrt(MEDIAN_VARIANCE / distinct_count + PARAMETERS.min_standard_error**2)
    deviation = np.log(np.median(restored) / np.median(reference))
    distance = abs(np.log(np.median(observed)) - main.center)
    density = _compute_t_density(np.asarray(deviation), np.log(reference).std() * relative_error)
    odds = channel.prior_odds * density * 2 * distance
    expected_distinct_count = (1 - (1 - counts / counts.sum()) ** len(observed)).sum()
    if distinct_count < PARAMETERS.min_distinct_fraction * expected_distinct_count:
        odds *= PARAMETERS.valid_cluster_odds
    reference_decimals, restored_decimals = _count_decimals(reference), _count_decimals(restored)
    shift = restored_decimals.mean() - reference_decimals.mean()
    if channel.is_exact and channel.factor != 1:
        if (restored_decimals > reference_decimals.max()).mean() > 0.5:
            odds *= PARAMETERS.valid_cluster_odds
        elif abs(shift) < 0.5:
            odds *= PARAMETERS.precision_odds
    # Restored values with fewer digits than the others were rounded.
    digit_count = np.median(reference_decimals + np.log10(reference).clip(0))
    is_unrounded = max(reference_decimals.max(), digit_count) >= MAX_DECIMALS
    is_exact = channel.is_exact and (channel.factor >= 1 or shift > -0.5) and not is_unrounded
    return float(odds), max(int(reference_decimals.max()), 0), bool(is_exact)


def _find_step(numbers: FloatArray) -> float:
    return 0.1 ** max(_count_decimals(np.unique(numbers)).max(), 0)


def _count_decimals(numbers: FloatArray) -> FloatArray:
    """Return the decimals of each number, from -6 to MAX_DECIMALS. Trailing zeros count as negative: 1200 has -2."""
    candidates = range(-6, MAX_DECIMALS)
    rounded = np.array([numbers.round(count) for count in candidates])
    return np.asarray((~np.isclose(numbers, rounded, 1e-13, 0)).sum(0) + candidates.start, float)


def _compute_t_density(deviations: FloatArray, scale: float) -> FloatArray:
    degrees = PARAMETERS.degrees_of_freedom
    return (1 + (deviations / scale) ** 2 / degrees) ** (-(degrees + 1) / 2) / (
        np.sqrt(degrees) * beta(0.5, degrees / 2) * scale
    )
