"""Splits a snapshot into partitions, and computes the profile of each from a bounded sample."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh32_hexdigest

from grimp_ops.data.arrays import (
    FloatArray,
    IntArray,
    ValueCounts,
    compute_null_mask,
    decode_array,
    factorize_array,
    get_value_type,
    is_numeric_type,
    is_supported_type,
    is_temporal_type,
    is_text_type,
    to_mask,
    to_text,
)
from grimp_ops.data.shards import Shards
from grimp_ops.gate.records import (
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    WHOLE_TABLE_DURATION,
    BatchProfile,
    ColumnStatistics,
    NumberStatistics,
)
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.inference import infer_profiles_leniently
from grimp_ops.profile.null_tokens import NullContext, list_null_tokens
from grimp_ops.profile.partition_bounds import compute_time_interval, profile_partition_column
from grimp_ops.profile.rules import mask_declared_nulls
from grimp_ops.spec import Kind, Spec, Window

# Heuristic bounds on time and memory.
MAX_PARTITION_COUNT = 400  # a longer backfill is profiled in its latest partitions
_MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_ROW_COUNT = 200, 5_000  # of each partition
_MAX_SAMPLE_CELL_COUNT = 3_000_000  # of all partitions
_MAX_FREQUENT_VALUE_COUNT = 48
_MAX_HASHED_TEXT_LENGTH = 200  # characters
_QUANTILE_PROBABILITIES = np.arange(0.025, 1, 0.05)

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples are evenly spread, and do not alias with periodic rows
_MAX_SERIAL_RANGE_RATIO = 3  # heuristic: distinct integers in a range of this many times their count are serial
_MIN_SHAPE_FRACTION = 0.9  # heuristic: of the values, so that some may be dirty
_NUMBER_START_PATTERN = r"^[-+(\s$€£¥]*\.?\d"
_NULL_TOKENS = list_null_tokens(NullContext.ANY_COLUMN | NullContext.NON_NAME_COLUMN)


def split_window(window: Window, duration_seconds: int) -> list[Window]:
    """Split `window` into partitions of `duration_seconds`. It stays whole unless it is a multiple of that."""
    total_seconds = (window.end - window.start).total_seconds()
    count = round(total_seconds / duration_seconds)
    if count < 2 or abs(total_seconds - count * duration_seconds) > _get_tolerance_seconds(duration_seconds):
        return [window]
    indexes = range(max(0, count - MAX_PARTITION_COUNT), count)
    edges = [window.start + timedelta(seconds=duration_seconds * index) for index in indexes]
    return [Window(start, end) for start, end in pairwise([*edges, window.end])]


def profile_window(shards: Shards, spec: Spec, window: Window, duration_seconds: int) -> list[BatchProfile]:
    """Return a profile for each partition of `duration_seconds` in `window`, whose rows `shards` holds."""
    windows = split_window(window, duration_seconds)
    if len(windows) == 1 or not shards.num_rows:
        return [_profile_all_rows(shards, spec, _get_start(part), _get_duration_seconds(part)) for part in windows]
    return _profile_partitions(shards, spec, windows, _profile_time_column(shards, spec))


def profile_whole_table(shards: Shards, spec: Spec, started_at: datetime) -> BatchProfile:
    return _profile_all_rows(shards, spec, started_at.timestamp(), WHOLE_TABLE_DURATION)


def profile_latest_days(shards: Shards, spec: Spec, day_count: int) -> list[BatchProfile]:
    """Return a profile for each of the latest `day_count` days on which the whole table `shards` has rows."""
    column, days = _profile_time_column(shards, spec), np.empty(0)
    for index in range(len(shards)):
        seconds = column.to_numbers(shards.read_shard(index, [column.name])[0])
        days = np.union1d(days, seconds[(seconds > 0) & (seconds < 2**32)] // SECONDS_PER_DAY)
    # The last day is omitted, because it may be incomplete.
    starts = [datetime(1970, 1, 1) + timedelta(days=day) for day in days[-day_count - 1 : -1]]
    windows = [Window(start, start + timedelta(days=1)) for start in starts]
    return _profile_partitions(shards, spec, windows, column) if windows else []


def _get_tolerance_seconds(duration_seconds: int) -> int:
    """A change to or from daylight saving time lengthens or shortens a day by one hour."""
    return SECONDS_PER_HOUR if duration_seconds == SECONDS_PER_DAY else 0


def _get_start(window: Window) -> float:
    return window.start.replace(tzinfo=UTC).timestamp()


def _get_duration_seconds(window: Window) -> int:
    seconds = max(1, round((window.end - window.start).total_seconds()))
    return SECONDS_PER_DAY if abs(seconds - SECONDS_PER_DAY) <= _get_tolerance_seconds(SECONDS_PER_DAY) else seconds


def _profile_time_column(shards: Shards, spec: Spec) -> ColumnProfile:
    assert spec.partition
    return profile_partition_column(shards.sample_rows(_MAX_SAMPLE_ROW_COUNT), spec)


def _compute_sample_size(shards: Shards, partition_count: int) -> int:
    row_count = _MAX_SAMPLE_CELL_COUNT // (len(shards.schema) * partition_count)
    return min(max(row_count, _MIN_SAMPLE_ROW_COUNT), _MAX_SAMPLE_ROW_COUNT)


def _profile_all_rows(shards: Shards, spec: Spec, start: float, duration_seconds: int) -> BatchProfile:
    row_count = shards.num_rows
    sample_size = min(row_count, _compute_sample_size(shards, 1))
    positions = (np.arange(sample_size) + np.arange(sample_size) * _GOLDEN_RATIO % 1) * row_count / max(sample_size, 1)
    sample = shards.take_rows(np.unique(positions.astype(np.int64)))
    (columns,) = _compute_statistics(sample, [np.arange(len(sample))], spec)
    return BatchProfile(start=start, duration_seconds=duration_seconds, row_count=row_count, columns=columns)


def _profile_partitions(
    shards: Shards, spec: Spec, windows: Sequence[Window], column: ColumnProfile
) -> list[BatchProfile]:
    """Count the rows of each of `windows` in one pass, and sample them in a second."""
    edges = np.ravel([compute_time_interval(window, column, spec) for window in windows])

    def read_partition_indexes(shard_index: int) -> IntArray:
        """Return each row's index in `windows`, or `len(windows)` if it is in none."""
        positions = np.searchsorted(edges, column.to_numbers(shards.read_shard(shard_index, [column.name])[0]), "right")
        return np.where(positions % 2 == 1, positions // 2, len(windows))

    row_counts = np.zeros(len(windows) + 1, np.int64)
    for shard_index in range(len(shards)):
        row_counts += np.bincount(read_partition_indexes(shard_index), minlength=len(row_counts))
    sample_fractions = np.append(_compute_sample_size(shards, len(windows)) / np.maximum(row_counts[:-1], 1), 0)
    sampled_rows, sampled_partitions = [], []
    for shard_index, first_row in enumerate(shards.row_offsets[:-1]):
        indexes = read_partition_indexes(shard_index)
        rows = first_row + np.arange(len(indexes))
        is_sampled = rows * _GOLDEN_RATIO % 1 < sample_fractions[indexes]
        sampled_rows.append(rows[is_sampled])
        sampled_partitions.append(indexes[is_sampled])
    sample, partitions = shards.take_rows(np.concatenate(sampled_rows)), np.concatenate(sampled_partitions)
    statistics = _compute_statistics(sample, [np.flatnonzero(partitions == i) for i in range(len(windows))], spec)
    return [
        BatchProfile(
            start=_get_start(window), duration_seconds=_get_duration_seconds(window), row_count=count, columns=columns
        )
        for window, count, columns in zip(windows, row_counts.tolist(), statistics, strict=False)
    ]


def _compute_statistics(sample: pa.Table, groups: Sequence[IntArray], spec: Spec) -> list[dict[str, ColumnStatistics]]:
    """Return the statistics of every column for each of `groups`, which hold row indexes of `sample`."""
    results: list[dict[str, ColumnStatistics]] = [{} for _ in groups]
    if not len(sample):
        return results
    for column in infer_profiles_leniently(sample.take(np.arange(0, len(sample), -(-len(sample) // 10_000))), spec):
        summarizer = _ColumnSummarizer(sample[column.name], column, spec)
        for result, rows in zip(results, groups, strict=True):
            if len(rows):
                result[column.name] = summarizer.summarize_rows(rows)
    return results


class _ColumnSummarizer:
    """Converts the sample of one column once, and then summarizes any subset of its rows."""

    def __init__(self, cells: pa.ChunkedArray, column: ColumnProfile, spec: Spec) -> None:
        self._column, self._storage_type = column, _get_type_family(cells.type)
        self._is_text, self._is_null = is_text_type(cells.type), compute_null_mask(cells)
        self._texts: pa.Array | None = None
        self._numbers: FloatArray | None = None
        if column.kind == Kind.IGNORE or not is_supported_type(cells.type) or self._is_null.all():
            return
        array = mask_declared_nulls(decode_array(cells), column.name, spec.get_column_spec(column.name))
        self._is_null = compute_null_mask(array)
        if self._is_text:
            texts = pc.utf8_slice_codeunits(to_text(array), 0, _MAX_HASHED_TEXT_LENGTH)
            tokens = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
            self._is_null = self._is_null | to_mask(pc.is_in(tokens, pa.array(_NULL_TOKENS, pa.string())))
            self._starts_like_number = to_mask(pc.match_substring_regex(texts, _NUMBER_START_PATTERN))
            shapes = pc.replace_substring_regex(pc.replace_substring_regex(texts, r"\d+", "9"), r"[a-zA-Z]+", "a")
            self._shape_indexes, self._shapes = factorize_array(shapes)
            self._log_lengths = np.log(np.maximum(pc.utf8_length(texts).fill_null(1).to_numpy(), 1))
        if column.is_temporal or spec.is_protected_column(column.name):  # their values are new in every batch
            return
        if column.kind == Kind.NUMBER:
            self._numbers = column.to_numbers(array)
        if column.kind != Kind.NUMBER or column.decimals == 0:
            self._texts = texts if self._is_text else to_text(array)

    def summarize_rows(self, rows: IntArray) -> ColumnStatistics:
        value_rows = rows[~self._is_null[rows]]
        result = ColumnStatistics(value_count=len(value_rows), null_fraction=round(1 - len(value_rows) / len(rows), 4))
        if not len(value_rows):
            return result
        result.storage_type = self._storage_type
        if self._is_text and self._column.kind != Kind.IGNORE:
            result.numeric_fraction = round(float(self._starts_like_number[value_rows].mean()), 4)
            result.shape = None if self._column.kind == Kind.NUMBER else self._find_shared_shape(value_rows)
            if self._column.is_continuous:
                result.text_format = "dates" if self._column.is_temporal else "numbers"
            elif self._texts is not None:
                result.log_length = round(float(self._log_lengths[value_rows].mean()), 4)
        if self._texts is not None:
            result.frequent_values = _count_frequent_values(self._texts.take(value_rows))
            result.is_constant = len(result.frequent_values) == 1
        if self._numbers is not None and len(
            numbers := self._numbers[value_rows][~np.isnan(self._numbers[value_rows])]
        ):
            result.numbers = _summarize_numbers(numbers)
            result.is_constant = bool(numbers.min() == numbers.max())
            result.is_quantity = not (self._column.decimals == 0 and _is_serial(numbers))
        return result

    def _find_shared_shape(self, rows: IntArray) -> str | None:
        """Only a shape with digits, as of a code or a time, is a format. Words have no fixed shape."""
        indexes, counts = np.unique(self._shape_indexes[rows], return_counts=True)
        shape = self._shapes[int(indexes[counts.argmax()])].as_py()
        is_format = "9" in shape and counts.max() >= _MIN_SHAPE_FRACTION * len(rows)
        return xxh32_hexdigest(shape.encode()) if is_format else None


def _get_type_family(data_type: pa.DataType) -> str:
    """Integers and floats are one family, because a null turns an integer column of a DataFrame into floats."""
    data_type = get_value_type(data_type)
    predicates = {"text": is_text_type, "numbers": is_numeric_type, "dates": is_temporal_type}
    predicates |= {"booleans": pa.types.is_boolean}
    return next((family for family, predicate in predicates.items() if predicate(data_type)), "another type")


def _count_frequent_values(texts: pa.Array) -> dict[str, int]:
    values = ValueCounts.from_texts(texts)
    min_count = np.sort(values.counts)[-_MAX_FREQUENT_VALUE_COUNT:][0]
    values = values.filter_values(values.counts >= min_count)
    # Ties are broken by the hash, so that batches of one population keep the same values.
    hashes = (xxh32_hexdigest(text.encode()) for text in values.texts.to_pylist())
    pairs = sorted(zip((-values.counts).tolist(), hashes, strict=True))[:_MAX_FREQUENT_VALUE_COUNT]
    return {value_hash: -negated_count for negated_count, value_hash in pairs}


def _summarize_numbers(numbers: FloatArray) -> NumberStatistics:
    logs = np.log(np.abs(numbers[numbers != 0]))
    quantiles = np.sort(numbers)[(_QUANTILE_PROBABILITIES * len(numbers)).astype(np.int64)]
    log_mean, log_deviation = (round(float(logs.mean()), 4), round(float(logs.std()), 4)) if len(logs) else (0, 0)
    return NumberStatistics(
        quantiles=quantiles.tolist(), nonzero_count=len(logs), log_mean=log_mean, log_deviation=log_deviation
    )


def _is_serial(integers: FloatArray) -> bool:
    is_dense = float(integers.max()) - float(integers.min()) < _MAX_SERIAL_RANGE_RATIO * len(integers)
    is_increasing = bool((integers[1:] > integers[:-1]).all())
    return len(integers) > 2 and (is_increasing or (is_dense and len(np.unique(integers)) == len(integers)))
