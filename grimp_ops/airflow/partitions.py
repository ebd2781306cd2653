"""Determines the partition of a Dag run."""

from contextlib import suppress
from datetime import datetime

import pendulum
from airflow.sdk import Context, CronPartitionTimetable
from croniter import croniter

from grimp_ops.errors import InputError
from grimp_ops.pipeline.orchestration import merge_partition_keys
from grimp_ops.spec.partitions import PartitionSpec, Window

TRIGGER_HINT = 'Trigger it with the configuration {"partition": "2027-01-01"}'


def get_configured_partition(context: Context) -> str | None:
    partition = (context["dag_run"].conf or {}).get("partition")
    return str(partition) if partition else None


def infer_window(context: Context, partition_spec: PartitionSpec) -> Window:
    """Return the window of the run's partition key, else of its asset events, else of its data interval."""
    timetable = context["dag"].timetable
    if key := context.get("partition_key"):
        if isinstance(timetable, CronPartitionTimetable):
            return _parse_cron_key(key, timetable, partition_spec)
        return Window.parse(key)
    # Airflow creates one run for all queued events, so they may name several partitions.
    events = [event for events in context["triggering_asset_events"].values() for event in events]
    if keys := {str(event.extra["partition"]) for event in events if event.extra.get("partition")}:
        return merge_partition_keys(keys, f"{TRIGGER_HINT}, once for each partition.")
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    if start is None or end is None:
        raise InputError(
            f"The spec sets 'partition', but this run has no data interval. {TRIGGER_HINT}, pass `partition` to "
            "the task, or set 'partition' in the extra of the triggering asset event."
        )
    if start == end:
        raise InputError(
            "The spec sets 'partition', but this run's data interval is empty, which is the default for a cron "
            "schedule. Schedule the Dag with CronDataIntervalTimetable, or pass "
            f'partition="{{{{ macros.ds_add(ds, -1) }}}}" to the task. {TRIGGER_HINT} to clean one day.'
        )
    # Airflow gives the interval in UTC, where a local midnight may have another date.
    timezone = getattr(timetable, "timezone", None) or context["dag"].timezone
    return Window(start.in_timezone(timezone), end.in_timezone(timezone))


def _parse_cron_key(key: str, timetable: CronPartitionTimetable, partition_spec: PartitionSpec) -> Window:
    """Return the window from the time that `key` names to the time that the timetable's next key names."""
    key_format, start = timetable.key_format, None
    with suppress(ValueError):
        start = datetime.strptime(key, key_format)
    if start is None or start.strftime(key_format) != key:
        raise InputError(f"The partition key {key!r} gives no start time under the key_format {key_format!r}.")
    # A key may be coarser than the schedule: under "%Y-%m-%d", the tick at 02:00 names the day from 00:00.
    ticks = croniter(timetable.expression, start).all_next(datetime)
    next_key = next(text for tick in ticks if (text := tick.strftime(key_format)) != key)
    end = datetime.strptime(next_key, key_format)
    # A window without a time zone is in `partition.timezone`, which defaults to UTC.
    zone = pendulum.timezone(timetable.timezone) if isinstance(timetable.timezone, str) else timetable.timezone
    if start.tzinfo or partition_spec.timezone or zone.name == "UTC":
        return Window(start, end)
    return Window(start.replace(tzinfo=zone), end.replace(tzinfo=zone))
