"""Partitions: a time window, and the column that assigns each row to a window."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import NonNegativeInt, field_validator, model_validator

from grimp_ops.errors import InputError
from grimp_ops.spec.sections import Section


@dataclass(frozen=True)
class Window:
    """A partition from `start` (inclusive) to `end` (exclusive). A date means its midnight."""

    start: datetime
    end: datetime

    def __post_init__(self) -> None:
        for side in ("start", "end"):
            object.__setattr__(self, side, _to_builtin_datetime(getattr(self, side)))
        if (self.start.tzinfo is None) != (self.end.tzinfo is None):
            raise InputError("One bound of the partition has a time zone and the other has none.")
        if self.start >= self.end:
            raise InputError(
                f"The partition {self.start.isoformat()} to {self.end.isoformat()} has no width, so it holds "
                "no row. Name a day such as 2027-01-01, or use a schedule with data intervals."
            )

    @classmethod
    def parse(cls, text: str) -> Window:
        """Parse a month (2027-01), a day (2027-01-01), an hour (2027-01-01T05), or `start/end` in ISO 8601."""
        text = text.strip()
        try:
            if "/" in text:
                start, end = map(datetime.fromisoformat, text.split("/"))
            elif re.fullmatch(r"\d{4}-\d\d", text):
                start = datetime.fromisoformat(f"{text}-01")
                end = (start + timedelta(days=31)).replace(day=1)
            elif re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d", text):
                start = datetime.fromisoformat(text)
                end = start + timedelta(hours=1)
            else:
                start = datetime.combine(date.fromisoformat(text), time())
                end = start + timedelta(days=1)
        except ValueError, OverflowError:
            raise InputError(
                f"The partition {text!r} is not a day (2027-01-01), a month (2027-01), an hour "
                "(2027-01-01T05) or a range (2027-01-01/2027-01-08)."
            ) from None
        return cls(start, end)

    @classmethod
    def parse_label(cls, label: str) -> Window:
        return cls.parse(label.replace("_", "/"))

    @property
    def partitions(self) -> tuple[Window, ...]:
        """The windows that this one consists of. A file target has one file for each."""
        return (self,)

    def __str__(self) -> str:
        """Return text that `parse` accepts."""
        if self.start.tzinfo is None and self.start.time() == self.end.time() == time():
            is_day = self.end - self.start == timedelta(days=1)
            return str(self.start.date()) if is_day else f"{self.start.date()}/{self.end.date()}"
        return f"{self.start.isoformat()}/{self.end.isoformat()}"

    @property
    def label(self) -> str:
        """The window as part of a file name. Whole days have the same label with and without a time zone."""
        bounds = [bound.replace(tzinfo=None) for bound in (self.start, self.end)]
        is_whole_days = bounds[0].time() == bounds[1].time() == time()
        return str(Window(*bounds) if is_whole_days else self).replace("/", "_").replace(":", "")


@dataclass(frozen=True)
class LookbackWindow(Window):
    """A requested partition, which is the last of `parts`, with the partitions before it."""

    parts: tuple[Window, ...]

    @property
    def partitions(self) -> tuple[Window, ...]:
        return self.parts


def _to_builtin_datetime(value: date) -> datetime:
    # The round trip through text drops an orchestrator's datetime subclass and time zone class.
    return datetime.fromisoformat(value.isoformat())


def _is_one_month(start: datetime, end: datetime) -> bool:
    return start.day == 1 and start.time() == time() and end == (start + timedelta(days=31)).replace(day=1)


class PartitionSpec(Section):
    column: str
    timezone: str | None = None
    lookback: NonNegativeInt = 0  # the number of earlier partitions that a run cleans again

    @model_validator(mode="before")
    @classmethod
    def _expand_column_name(cls, data: Any) -> Any:
        return {"column": data} if isinstance(data, str) else data

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str | None) -> str | None:
        try:
            return name and ZoneInfo(name).key
        except KeyError, ValueError, OSError:
            raise ValueError(f"{name!r} is not a time zone such as 'Europe/Berlin'") from None

    def list_lookback_windows(self, window: Window) -> list[Window]:
        """Return the `lookback` partitions before `window`, oldest first.

        They are months before one month, days before whole days, hours before whole hours, and else as wide as it.
        """
        start, end = self.get_local_bounds(window)
        day, hour, counts = timedelta(days=1), timedelta(hours=1), range(self.lookback, 0, -1)
        # Calendar units follow the local clock, which daylight saving time shifts.
        zone = window.start.tzinfo and (self._get_timezone() if self.timezone else window.start.tzinfo)
        try:
            if _is_one_month(start, end):
                months = (divmod(12 * start.year + start.month - 1 - count, 12) for count in counts)
                starts = [datetime(year, month + 1, 1, tzinfo=zone) for year, month in months]
            elif end > start and not (end - start) % day:
                starts = [(start - count * day).replace(tzinfo=zone) for count in counts]
            else:
                width = window.end - window.start
                starts = [window.start - count * (width if width % hour else hour) for count in counts]
        except ValueError, OverflowError:
            raise InputError(f"'partition.lookback' is {self.lookback}, which reaches before the year 1.") from None
        return [Window(*bounds) for bounds in pairwise([*starts, window.start])]

    def _get_timezone(self) -> tzinfo:
        return ZoneInfo(self.timezone) if self.timezone else UTC

    def get_utc_bounds(self, window: Window) -> tuple[datetime, datetime]:
        """Return the bounds of `window` for a column of timestamps with a time zone."""
        start, end = (
            bound.replace(tzinfo=bound.tzinfo or self._get_timezone()) for bound in (window.start, window.end)
        )
        return start.astimezone(UTC), end.astimezone(UTC)

    def get_local_bounds(self, window: Window) -> tuple[datetime, datetime]:
        """Return the bounds of `window` for a column of timestamps without a time zone."""
        start, end = window.start, window.end
        if start.tzinfo and self.timezone:
            start, end = start.astimezone(self._get_timezone()), end.astimezone(self._get_timezone())
        return start.replace(tzinfo=None), end.replace(tzinfo=None)

    def get_date_bounds(self, window: Window) -> tuple[date, date]:
        """Return the bounds of `window` for a column of dates: Monday 02:00 to Tuesday 02:00 selects Monday."""
        start, end = (bound.date() for bound in self.get_local_bounds(window))
        if start == end:
            raise InputError(f"The partition {window} is under a day wide, but {self.column!r} holds dates.")
        return start, end


def subtract_intervals(interval: tuple[float, float], others: list[tuple[float, float]]) -> list[tuple[float, float]]:
    (start, end), remainder = interval, []
    for other_start, other_end in [*sorted(others), (end, end)]:
        if start < min(other_start, end):
            remainder.append((start, min(other_start, end)))
        start = max(start, other_end)
    return remainder
