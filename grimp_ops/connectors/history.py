"""An entry of the append-only run history, and the interface of a destination that stores such entries."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import Protocol, runtime_checkable

from grimp_ops.storage.records import Record


class RunStatus(StrEnum):
    PUBLISHED = "published"
    ROLLBACK = "rollback"  # published the rows of `restored_run_id` again
    REJECTED = "rejected"  # a gate or a check failed
    FAILED = "failed"  # any other error
    VALIDATED = "validated"  # passed, and the spec has no target
    DRY_RUN = "dry_run"
    UNFINISHED = "unfinished"  # active or killed; listed, but never stored


class HistoryEntry(Record):
    """The outcome of a run. It holds no cell value. The field names are columns in users' databases."""

    run_id: str
    status: RunStatus
    passed: bool | None = None  # None if the run ended without a verdict
    partition_name: str | None = None  # the rows that the run cleaned, as `--partition` takes them; None: all rows
    partition_start: datetime | None = None
    partition_end: datetime | None = None
    started_at: datetime
    finished_at: datetime
    row_count: int | None = None
    filled_count: int | None = None
    repaired_count: int | None = None
    nulled_count: int | None = None
    flagged_count: int | None = None
    left_empty_count: int | None = None
    model_id: str | None = None
    failed_step: str | None = None
    error: str | None = None
    restored_run_id: str | None = None
    entry_id: str  # equal for a retry with the same outcome, which is therefore stored once

    @property
    def has_published(self) -> bool:
        return self.status in (RunStatus.PUBLISHED, RunStatus.ROLLBACK)


@runtime_checkable
class HistoryDestination(Protocol):
    """A `Destination` that keeps the history. Its `publish_table` appends `PublishRequest.history_entry`."""

    def append_history(self, entries: Sequence[HistoryEntry]) -> bool:
        """Append the `entries` that are not stored yet. Return False if the database does not exist yet."""

    def read_history(self) -> list[HistoryEntry]: ...
