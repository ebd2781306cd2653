"""Compares the profile of one partition with its history, and describes each metric that is outside its limits."""

from collections.abc import Callable, Iterator, Sequence
from math import exp, inf, isfinite, log

import numpy as np

from grimp_ops.gate.limits import (
    History,
    Limits,
    Margins,
    Tolerance,
    compute_distance_limit,
    compute_limits,
    measure_distribution_distances,
    measure_seen_fraction,
    measure_unseen_fractions,
)
from grimp_ops.gate.records import BatchProfile, ColumnStatistics, Metric, NumberStatistics, Violation
from grimp_ops.spec.sections import BatchGateSpec

# Heuristics, checked by `python -m benchmarks batch_gate`. The margins of ratios are logarithms.
_ROW_COUNT_MARGINS = Margins(log(1.7), log(3)), Margins(log(15), inf)  # the minimum and the gross margins
_NULL_FRACTION_MARGINS = Margins(above=0.25), Margins(above=0.7)
_SCALE_MARGINS = Margins(log(3), log(3)), Margins(log(8), log(8))
_TEXT_LENGTH_MARGINS = Margins(log(2), log(2)), Margins()
_MIN_DISTRIBUTION_MARGIN = _MIN_UNSEEN_MARGIN = 0.4
_SMALL_SAMPLE_DISTANCE = 4  # divided by the root of the value count; one large order can dominate a small batch
_POOLED_VARIANCE_QUANTILE = 0.8  # of the batches; ignores a few anomalies
_CONSTANT_SCALE_MARGIN = log(60)  # a column that is constant in each batch may be the week, which falls from 53 to 1
_MIN_COMPARED_VALUE_COUNT = 10  # fewer values do not show a distribution
_MIN_FORMAT_CHANGE = 0.7  # of the fraction of texts that start like a number
_MIN_SWAP_FRACTION = 0.6  # of the values: unseen in their own column, and seen in another
_MAX_CHANCE_PROBABILITY = 1e-3  # no rows, or no values in a column, fail if the history makes that less probable
_MIN_USUAL_EMPTY_FRACTION = 0.2  # of the accepted batches, without the weekdays that are usually empty


def find_violations(history: History, limits: BatchGateSpec, allow_empty: bool) -> list[Violation]:
    """Return the violations of `history.batch`: at most one for its row count, and one for each column."""
    batch, nonempty = history.batch, history.filter_profiles(lambda profile: profile.row_count)
    if not len(nonempty):
        return []
    if not batch.row_count:
        return [] if allow_empty else list(_check_empty_batch(history))
    return [*check_row_count(nonempty, limits), *check_columns(nonempty, limits)]


def check_columns(history: History, limits: BatchGateSpec) -> list[Violation]:
    """Neither the batch nor a profile of `history` is empty."""
    names = [name for name in history.nearest.columns if name not in limits.ignore]
    return list(filter(None, (next(_ColumnCheck(history, name, limits).find_violations(), None) for name in names)))


def _build_violation(
    history: History,
    metric: Metric,
    column_name: str | None,
    detail: str,
    values: Sequence[float],
    value: float,
    limits: tuple[float, float] = (-inf, inf),
) -> Violation:
    lower, upper = (limit if isfinite(limit) else None for limit in limits)
    return Violation(
        metric=metric,
        column=column_name,
        detail=detail,
        history=[(profile.label, float(item)) for profile, item in zip(history.profiles, values, strict=True)],
        value=value,
        lower_limit=lower,
        upper_limit=upper,
        partition=history.batch.label,
    )


def _check_empty_batch(history: History) -> Iterator[Violation]:
    counts = np.array([profile.row_count for profile in history.profiles])
    if history.batch.is_whole_table or history.nearest.start == history.batch.start:  # it replaces that batch
        is_usual: bool | np.bool_ = not history.nearest.row_count
    else:
        empty_phases = [phase for phase in set(history.phases) if (counts[history.phases == phase] == 0).mean() >= 0.5]
        other_counts = counts[~np.isin(history.phases, empty_phases)]
        is_usual = (
            exp(-np.median(counts)) > _MAX_CHANCE_PROBABILITY  # the Poisson probability of no rows
            or history.batch.phase in empty_phases
            or (other_counts == 0).sum() >= max(2, _MIN_USUAL_EMPTY_FRACTION * len(other_counts))
        )
    if not is_usual:
        detail = (
            f"There are no rows, and about {np.median(counts[counts > 0]):,.0f} are expected. "
            "If that is normal, set 'publish: {allow_empty: true}'."
        )
        yield _build_violation(history, Metric.ROW_COUNT, None, detail, counts.tolist(), 0)


def check_row_count(history: History, spec: BatchGateSpec) -> Iterator[Violation]:
    counts, count = [profile.row_count for profile in history.profiles], history.batch.row_count
    fixed_below = None if spec.max_row_drop is None else inf if spec.max_row_drop == 1 else -log(1 - spec.max_row_drop)
    fixed_above = None if spec.max_row_growth is None else log(1 + spec.max_row_growth)
    tolerance = Tolerance(*_ROW_COUNT_MARGINS, fixed_below, fixed_above)
    # The standard error of the logarithm of a Poisson count.
    limits = compute_limits(
        history, np.log(counts), tolerance, min(counts[history.nearest_indexes[0]], np.median(counts)) ** -0.5
    )
    if not limits.contains(log(count)):
        lower, upper = exp(limits.lower), exp(limits.upper)
        bound = f"at least {np.ceil(lower):,.0f}" if log(count) < limits.lower else f"at most {int(upper):,}"
        detail = f"There are {count:,} rows, and about {exp(limits.expected):,.0f} are expected ({bound})."
        yield _build_violation(history, Metric.ROW_COUNT, None, detail, counts, count, (lower, upper))


class _ColumnCheck:
    """The checks of one column. `history` has no empty profile, and its nearest profile has the column."""

    def __init__(self, history: History, name: str, spec: BatchGateSpec) -> None:
        self._all_history, self._name, self._spec = history, name, spec

    def find_violations(self) -> Iterator[Violation]:
        """Yield the most specific violation first."""
        if self._name not in self._all_history.batch.columns:
            yield self._describe_missing_column()
            return
        self._batch = self._all_history.batch.columns[self._name]
        yield from self._check_nulls()
        history = self._select_history(lambda column: column.value_count)
        if not self._batch.value_count or not len(history):
            return
        yield from self._check_type(history)
        yield from self._check_swap(history)
        yield from self._check_scale()
        if not self._may_follow_calendar(history):
            yield from self._check_text_length()
            yield from self._check_distances()

    def _select_history(self, predicate: Callable[[ColumnStatistics], object]) -> History:
        name = self._name
        return self._all_history.filter_profiles(lambda p: name in p.columns and predicate(p.columns[name]))

    def _list_statistics(self, history: History) -> list[ColumnStatistics]:
        return [profile.columns[self._name] for profile in history.profiles]

    def _compare_flags(self, metric: Metric, detail: str, predicate: Callable[[BatchProfile], bool]) -> Violation:
        """Return a violation whose plot shows which batches satisfy `predicate`."""
        history = self._all_history
        values = [predicate(profile) for profile in history.profiles]
        return _build_violation(history, metric, self._name, detail, values, predicate(history.batch))

    def _describe_missing_column(self) -> Violation:
        history = self._all_history
        new_names = [name for name in history.batch.columns if name not in history.nearest.columns]
        hint = f" The column {new_names[0]!r} is new, so it may have been renamed." if len(new_names) == 1 else ""
        detail = f"The column {self._name!r} is missing.{hint}"
        return self._compare_flags(Metric.MISSING_COLUMN, detail, lambda profile: self._name in profile.columns)

    def _check_nulls(self) -> Iterator[Violation]:
        history, value = self._select_history(lambda _: True), self._batch.null_fraction
        anchor_fraction = max(profile.columns[self._name].null_fraction for profile in history.anchor_profiles)
        if value <= anchor_fraction:
            return
        values, row_count = np.array([c.null_fraction for c in self._list_statistics(history)]), history.batch.row_count
        tolerance = Tolerance(*_NULL_FRACTION_MARGINS, fixed_above=self._spec.max_null_increase)
        limits = compute_limits(history, values, tolerance, standard_error=0.4 / row_count**0.5)
        if not self._batch.value_count and self._spec.max_null_increase is None:
            # A sparse column can vanish within any margin. The floor of 0.1 allows for correlated nulls.
            high_fraction = max(float(np.quantile(values, 0.9)), 0.1)
            if high_fraction ** min(row_count, 1_000) < _MAX_CHANCE_PROBABILITY:
                limits = Limits(limits.lower, limits.expected, min(limits.upper, (1 + high_fraction) / 2))
        if not limits.contains(value):
            detail = (
                f"The column {self._name!r} is null in {value:.0%} of the rows, and about "
                f"{max(limits.expected, 0):.0%} is expected (at most {limits.upper:.0%})."
            )
            yield _build_violation(
                history, Metric.NULL_FRACTION, self._name, detail, values.tolist(), value, (-inf, limits.upper)
            )

    def _check_type(self, history: History) -> Iterator[Violation]:
        old, new = history.nearest.columns[self._name], self._batch
        if _is_retyped(old, new):
            detail = f"The column {self._name!r} holds {_describe_type(new)}, and earlier held {_describe_type(old)}."

            def has_old_type(profile: BatchProfile) -> bool:
                return self._name in profile.columns and not _is_retyped(old, profile.columns[self._name])

            yield self._compare_flags(Metric.TYPE, detail, has_old_type)
        shapes = {column.shape for column in self._list_statistics(history)}
        is_compared = min(old.value_count, new.value_count) >= _MIN_COMPARED_VALUE_COUNT
        # Two shapes in the history show that the shape is no format, or that a change was accepted.
        if is_compared and not old.is_constant and old.shape and new.shape and shapes == {old.shape} != {new.shape}:
            detail = f"The values of the column {self._name!r} have another format than before."
            yield self._compare_flags(Metric.TYPE, detail, lambda profile: profile is not history.batch)

    def _check_swap(self, history: History) -> Iterator[Violation]:
        batch, statistics = self._batch, self._list_statistics(history)
        if batch.is_quantity or batch.value_count < _MIN_COMPARED_VALUE_COUNT or not batch.frequent_values:
            return
        unseen_fraction = 1 - measure_seen_fraction(batch, statistics)
        if unseen_fraction < _MIN_SWAP_FRACTION:
            return
        for other_name, other in history.batch.columns.items():
            earlier = history.nearest.columns.get(other_name)
            if earlier is None or batch.frequent_values.keys().isdisjoint(earlier.frequent_values):
                continue
            others = [profile.columns[other_name] for profile in history.profiles if other_name in profile.columns]
            # Both directions are required, because two columns of codes may share values by chance.
            gains = (
                measure_seen_fraction(batch, others) - (1 - unseen_fraction),
                measure_seen_fraction(other, statistics) - measure_seen_fraction(other, others),
            )
            if max(gains) >= _MIN_SWAP_FRACTION and min(gains) > 0 and not other.is_quantity:
                detail = f"The columns {self._name!r} and {other_name!r} hold each other's values."
                values = measure_unseen_fractions(statistics).tolist()
                yield _build_violation(history, Metric.SWAP, self._name, detail, values, unseen_fraction)

    def _check_scale(self) -> Iterator[Violation]:
        history, numbers = self._select_history(_get_nonzero_numbers), _get_nonzero_numbers(self._batch)
        if not numbers or not len(history):
            return
        statistics = self._list_statistics(history)
        if not any(column.is_quantity for column in (self._batch, *statistics[-1:])):
            return
        earlier = [column.numbers for column in statistics if column.numbers]
        values = np.array([item.log_mean for item in earlier])
        deviation = max(numbers.log_deviation, _pool_log_deviations(earlier))
        counts = numbers.nonzero_count, sum(item.nonzero_count for item in earlier)
        fixed = self._spec.max_scale_ratio and log(self._spec.max_scale_ratio)
        minimum, gross = _SCALE_MARGINS
        if self._batch.is_constant and history.nearest.columns[self._name].is_constant:
            minimum = gross = Margins(_CONSTANT_SCALE_MARGIN, _CONSTANT_SCALE_MARGIN)
        standard_error = deviation * (1 / counts[0] + 1 / counts[1]) ** 0.5
        tolerance = Tolerance(minimum, gross, fixed, fixed)
        yield from self._check_ratio(history, Metric.SCALE, values, numbers.log_mean, tolerance, standard_error)

    def _check_text_length(self) -> Iterator[Violation]:
        history, batch = self._select_history(lambda column: column.log_length is not None), self._batch
        if (
            batch.log_length is not None
            and not history.shows_only_gross_faults
            and batch.value_count >= _MIN_COMPARED_VALUE_COUNT
        ):
            values = np.array([column.log_length for column in self._list_statistics(history)])
            tolerance = Tolerance(*_TEXT_LENGTH_MARGINS)
            yield from self._check_ratio(history, Metric.TEXT_LENGTH, values, batch.log_length, tolerance, 0)

    def _check_ratio(
        self, history: History, metric: Metric, logs: np.ndarray, value: float, tolerance: Tolerance, error: float
    ) -> Iterator[Violation]:
        """Check the logarithm `value`. The violation is relative to the expected value, which may be a cell value."""
        limits = compute_limits(history, logs, tolerance, error)
        if not limits.contains(value):
            relative = np.array([value, limits.lower, limits.upper, *logs]) - limits.expected
            ratio, lower, upper, *ratios = np.exp(relative.clip(-700, 700)).tolist()  # within the range of a float
            adjective = "large" if metric == Metric.SCALE else "long"
            detail = (
                f"The values of the column {self._name!r} are {ratio:.3g} times as {adjective} as expected "
                f"(the limits are {lower:.2g} and {upper:.3g})."
            )
            yield _build_violation(history, metric, self._name, detail, ratios, ratio, (lower, upper))

    def _may_follow_calendar(self, history: History) -> bool:
        """A column with one value in each batch, such as the month or a holiday flag, has no distribution."""
        if not (self._batch.is_constant and history.nearest.columns[self._name].is_constant):
            return False
        is_flag = self._batch.is_quantity or self._batch.storage_type == "booleans"
        return is_flag or history.nearest.start_time.month != history.batch.start_time.month

    def _check_distances(self) -> Iterator[Violation]:
        batch, spec = self._batch, self._spec
        history = self._select_history(lambda c: c.numbers if batch.is_quantity else c.frequent_values)
        if batch.value_count < _MIN_COMPARED_VALUE_COUNT or not len(history):
            return
        statistics = self._list_statistics(history)
        size_ratio = float(np.median([column.value_count for column in statistics])) / batch.value_count

        def check_distance(
            metric: Metric, value: float, values: np.ndarray, minimum: float, fixed: float | None, template: str
        ) -> Iterator[Violation]:
            minimum = max(minimum, _SMALL_SAMPLE_DISTANCE / batch.value_count**0.5)
            learned = (
                inf if history.shows_only_gross_faults else compute_distance_limit(history, values, minimum, size_ratio)
            )
            if value > (limit := learned if fixed is None else fixed):
                detail = template.format(name=self._name, value=value, usual=np.median(values), limit=limit)
                yield _build_violation(history, metric, self._name, detail, values.tolist(), value, (-inf, limit))

        if batch.frequent_values and not batch.numbers:
            value = 1 - measure_seen_fraction(batch, statistics)
            if value > min(_MIN_UNSEEN_MARGIN, spec.max_unseen or inf) or spec.max_unseen == 0:
                template = (
                    "In the column {name!r}, {value:.0%} of the values are unseen, and about {usual:.0%} is "
                    "expected (at most {limit:.0%})."
                )
                values = measure_unseen_fractions(statistics)
                yield from check_distance(
                    Metric.UNSEEN_FRACTION, value, values, _MIN_UNSEEN_MARGIN, spec.max_unseen, template
                )
        if batch.is_quantity or (batch.frequent_values and not batch.numbers):
            anchor_indexes = [history.nearest_indexes[0], *history.peer_indexes[:1]]
            value, values = measure_distribution_distances(batch, statistics, anchor_indexes)
            template = (
                "The distribution of the column {name!r} has a distance of {value:.2f} from the accepted batches, "
                "and about {usual:.2f} is expected (at most {limit:.2f})."
            )
            yield from check_distance(
                Metric.DISTRIBUTION, value, values, _MIN_DISTRIBUTION_MARGIN, spec.max_distance, template
            )


def _pool_log_deviations(batches: Sequence[NumberStatistics]) -> float:
    """Return the deviation of one value. A batch with few distinct values shows it only between the batches."""
    means = np.array([item.log_mean for item in batches])
    variances = np.square([item.log_deviation for item in batches]) + np.square(means - np.median(means))
    return float(np.sqrt(np.quantile(variances, _POOLED_VARIANCE_QUANTILE)))


def _get_nonzero_numbers(column: ColumnStatistics) -> NumberStatistics | None:
    return column.numbers if column.numbers and column.numbers.nonzero_count else None


def _is_retyped(old: ColumnStatistics, new: ColumnStatistics) -> bool:
    if old.storage_type != new.storage_type:
        return bool(old.storage_type and new.storage_type)
    if min(old.value_count, new.value_count) < _MIN_COMPARED_VALUE_COUNT or old.text_format == new.text_format:
        return False
    # The inferred format of a small or dirty batch is unreliable, so its texts must confirm that it has none.
    change = abs((old.numeric_fraction or 0) - (new.numeric_fraction or 0))
    return bool(old.text_format and new.text_format) or change >= _MIN_FORMAT_CHANGE


def _describe_type(column: ColumnStatistics) -> str:
    return f"{column.text_format} as text" if column.text_format else str(column.storage_type)
