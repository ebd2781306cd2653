"""The stored profile of a partition, and the verdict on a batch."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from grimp_ops.storage.records import Record

SECONDS_PER_HOUR, SECONDS_PER_DAY = 3_600, 86_400
WHOLE_TABLE_DURATION = 0  # the `duration_seconds` of a profile of the whole table


class NumberStatistics(Record):
    quantiles: list[float]  # at equally spaced probabilities
    nonzero_count: int
    log_mean: float  # of the magnitudes of the nonzero values, as is `log_deviation`
    log_deviation: float


class ColumnStatistics(Record):
    """The statistics of a sample of one column. Only the first three fields are set if all its cells are null."""

    value_count: int  # the sampled cells that are not null
    null_fraction: float
    storage_type: str | None = None  # the family of its Arrow type
    text_format: Literal["numbers", "dates"] | None = None  # of a text column
    numeric_fraction: float | None = None  # of a text column: the values that start like a number
    log_length: float | None = None  # of a text column that holds neither numbers nor dates
    shape: str | None = None  # of a text column: the hash of the pattern of digits and marks that its values share
    is_constant: bool = False
    is_quantity: bool = False  # False for codes and serial numbers, whose magnitude has no meaning
    numbers: NumberStatistics | None = None
    frequent_values: dict[str, int] = Field(default={})  # the count of each, by the hash of its text


class BatchProfile(Record):
    """One partition, or one snapshot of the whole table."""

    start: float  # the wall-clock start of the partition in seconds since 1970, or the time of a whole-table run
    duration_seconds: int
    row_count: int
    columns: dict[str, ColumnStatistics]
    target: str | None = None  # the target's label

    @property
    def is_whole_table(self) -> bool:
        return self.duration_seconds == WHOLE_TABLE_DURATION

    @property
    def start_time(self) -> datetime:
        return datetime.fromtimestamp(self.start, UTC)

    @property
    def label(self) -> str:
        return format(self.start_time, "%Y-%m-%d" if self.duration_seconds >= SECONDS_PER_DAY else "%Y-%m-%d %H:%M")

    @property
    def phase(self) -> int:
        """The weekday, or the hour of the day for partitions shorter than a day. Equal phases are alike."""
        return self.start_time.hour if 0 < self.duration_seconds < SECONDS_PER_DAY else self.start_time.weekday()


class Metric(StrEnum):
    ROW_COUNT = "row_count"
    MISSING_COLUMN = "missing_column"
    TYPE = "type"
    NULL_FRACTION = "null_fraction"
    SWAP = "swap"
    SCALE = "scale"
    TEXT_LENGTH = "text_length"
    UNSEEN_FRACTION = "unseen_fraction"
    DISTRIBUTION = "distribution"


class Violation(Record):
    """A metric outside its limits. It holds counts, fractions and ratios, never a cell value."""

    metric: Metric
    column: str | None
    detail: str
    history: list[tuple[str, float]]  # the metric by the label of each accepted batch, oldest first
    value: float
    lower_limit: float | None = None
    upper_limit: float | None = None
    partition: str = ""  # its label


class BatchVerdict(Record):
    """The decision of the gate on the snapshot of one run."""

    profiles: list[BatchProfile] = Field(default=[])  # join the history once the run succeeds
    history_count: int = 0  # the accepted profiles that were compared
    violations: list[Violation] = Field(default=[])
    is_overridden: bool = False  # by `accept_batch`
    is_unchanged: bool = False  # the same snapshot was accepted before
    changed_columns: list[str] = Field(default=[])  # their earlier values have another scale, type or meaning

    @property
    def passed(self) -> bool:
        return self.is_overridden or not self.violations
