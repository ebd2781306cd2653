"""The bounds of a `Window` in the terms of a partition column, for tables in memory and for SQL conditions."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, time
from typing import Any

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import SECONDS_PER_DAY, BoolArray, FloatArray, decode_array, is_temporal_type
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError
from grimp_ops.profile.column import ColumnProfile, parse_text_columns
from grimp_ops.profile.dates import ISO_DATE_FORMAT, ISO_TIMESTAMP_FORMAT, DateFormat
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.spec import Kind, PartitionSpec, Spec, Window

type TimeInterval = tuple[float, float]  # start (inclusive) and end (exclusive), in seconds since 1970

_SAMPLE_ROW_COUNT = 10_000
_MAX_GAP_SECONDS = 31 * SECONDS_PER_DAY  # heuristic: one stray date in 2099 must not cover the years before it
_ISO_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:(?P<separator>[ T])\d\d:.*)?")
_INTEGER_DATES = range(1000_01_01, 9999_12_31 + 1)


def profile_partition_column(table: pa.Table, spec: Spec) -> ColumnProfile:
    """Return the profile that parses the partition column of `table` as dates or timestamps."""
    assert spec.partition
    name = spec.partition.column
    values = decode_array(table[name].drop_null())
    values = values.take(np.arange(0, len(values), len(values) // _SAMPLE_ROW_COUNT + 1))
    rules = spec.get_column_spec(name)
    if not is_temporal_type(values.type):
        if not len(values):
            return ColumnProfile(name=name, kind=Kind.TIMESTAMP, date_format=DateFormat(format=ISO_TIMESTAMP_FORMAT))
        date_format = rules.date_format or ("%Y%m%d" if pa.types.is_integer(values.type) else None)
        rules = rules.model_copy(update={"kind": Kind.TIMESTAMP, "date_format": date_format})
    column = infer_profiles(pa.table({name: values}), spec.replace(columns={name: rules}))[0]
    if not column.is_temporal or (len(values) and np.isnan(column.to_numbers(values)).all()):
        raise InputError(f"The partition column {name!r} holds no dates. If it does, give its 'date_format'.")
    return column.model_copy(update={"kind": Kind.TIMESTAMP if column.date_format.has_time else Kind.DATE})


def compute_time_interval(window: Window, column: ColumnProfile, spec: Spec) -> TimeInterval:
    """Return `window` on the scale of `column.to_numbers`. `column` is from `profile_partition_column`."""
    assert spec.partition
    timezone = "UTC" if "%z" in column.date_format.format else None
    column_type = pa.date32() if column.kind == Kind.DATE else pa.timestamp("s", timezone)
    start, end = (
        (bound if isinstance(bound, datetime) else datetime.combine(bound, time())).replace(tzinfo=UTC).timestamp()
        for bound in _compute_temporal_bounds(spec.partition, window, column_type)
    )
    return start, end


def compute_sql_bounds(
    partition: PartitionSpec, window: Window, column_type: pa.DataType | None, get_sample_value: Callable[[], Any]
) -> tuple[Any, Any]:
    """Return `start` and `end` for the condition `column >= start AND column < end`.

    Unless `column_type` is a date or timestamp type, `get_sample_value` is called for one value that shows the
    column's format. If it returns None, both bounds are None, and the condition selects no row.
    """
    if column_type is not None and is_temporal_type(column_type):
        return _compute_temporal_bounds(partition, window, column_type)
    value = get_sample_value()
    if value is None:
        return None, None
    if isinstance(value, date):
        return _compute_temporal_bounds(partition, window, pa.scalar(value).type)
    if isinstance(value, int) and value in _INTEGER_DATES:
        start, end = partition.get_date_bounds(window)
        return int(f"{start:%Y%m%d}"), int(f"{end:%Y%m%d}")
    if isinstance(value, str) and (match := _ISO_PATTERN.fullmatch(value)):
        if separator := match["separator"]:
            start, end = partition.get_local_bounds(window)
            return format_iso_bound(start, separator), format_iso_bound(end, separator)
        start, end = partition.get_date_bounds(window)
        return str(start), str(end)
    raise InputError(
        f"The partition column {partition.column!r} must hold dates, timestamps, text such as 2027-01-31 "
        "or numbers such as 20270131."
    )


def _compute_temporal_bounds(partition: PartitionSpec, window: Window, column_type: pa.DataType) -> tuple[date, date]:
    if pa.types.is_date(column_type):
        return partition.get_date_bounds(window)
    return partition.get_utc_bounds(window) if column_type.tz else partition.get_local_bounds(window)


def format_iso_bound(timestamp: datetime, separator: str = " ") -> str:
    """Format `timestamp` without trailing zero fields, so that it sorts before every ISO text of the same time."""
    return re.sub(r"([ T]00)?(:00){1,2}$", "", timestamp.replace(tzinfo=None).isoformat(separator))


def select_window_rows(table: pa.Table, window: Window, spec: Spec) -> pa.Table:
    """Return the rows of `table` whose partition column is in `window`."""
    spec.check_protected_columns(table.column_names)
    return table.filter(compute_window_mask(table, window, spec))


def compute_window_mask(table: pa.Table, window: Window, spec: Spec) -> BoolArray:
    """Return which rows of `table` have their partition column in `window`."""
    assert spec.partition
    name = spec.partition.column
    if name not in table.column_names or table[name].null_count == len(table):
        return np.zeros(len(table), bool)
    column = profile_partition_column(table, spec)
    return compute_interval_mask(column.to_numbers(table[name]), [compute_time_interval(window, column, spec)])


def compute_interval_mask(timestamps: FloatArray, intervals: Iterable[TimeInterval]) -> BoolArray:
    """Return which of `timestamps` are in at least one of `intervals`."""
    edges = np.array(merge_intervals(intervals), np.float64).ravel()
    return np.searchsorted(edges, timestamps, side="right") % 2 == 1


def find_covered_intervals(shards: Shards, column: ColumnProfile) -> list[TimeInterval]:
    """Return the intervals in which `shards` has rows, by the partition `column`."""
    intervals: list[TimeInterval] = []
    for index in range(len(shards)):
        timestamps = np.unique(column.to_numbers(shards.read_shard(index, [column.name])[0]))
        timestamps = timestamps[~np.isnan(timestamps)]
        runs = np.split(timestamps, np.flatnonzero(np.diff(timestamps) > _MAX_GAP_SECONDS) + 1)
        intervals += [(float(run[0]), float(np.nextafter(run[-1], np.inf))) for run in runs if len(run)]
    return merge_intervals(intervals, _MAX_GAP_SECONDS)


def merge_intervals(intervals: Iterable[TimeInterval], max_gap_seconds: float = 0) -> list[TimeInterval]:
    """Sort `intervals`, and merge those that are at most `max_gap_seconds` apart."""
    merged: list[TimeInterval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1] + max_gap_seconds:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def parse_partition_dates(shards: Shards, spec: Spec) -> Shards:
    """Return `shards` with a partition column that SQL can compare: text such as 31.01.2027 becomes dates."""
    assert spec.partition
    if not pa.types.is_string(shards.schema.field(spec.partition.column).type):
        return shards
    column = profile_partition_column(shards.read_shard(0), spec)
    sorts_as_text = column.date_format.format.startswith(ISO_DATE_FORMAT) and "%z" not in column.date_format.format
    return shards if sorts_as_text else _ParsedDateShards(shards, column)


class _ParsedDateShards(Shards):
    def __init__(self, shards: Shards, column: ColumnProfile) -> None:
        super().__init__(shards.parts)
        self._column = column
        self.schema = self.read_shard(0).schema

    def read_shard(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        table, name = super().read_shard(index, columns), self._column.name
        parsed = parse_text_columns(table, [self._column])
        if name in table.column_names and parsed[name].null_count > table[name].null_count:
            raise InputError(f"The partition column {name!r} holds text that is not a date.")
        return parsed
