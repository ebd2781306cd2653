"""The profiles of the accepted batches, under `batches/<duration>/`.

Each is an immutable file whose name holds all that a lookup needs, so a run reads a bounded number of them.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from time import time_ns
from typing import NamedTuple

from grimp_ops.gate.records import SECONDS_PER_DAY, WHOLE_TABLE_DURATION, BatchProfile
from grimp_ops.storage.artifacts import ArtifactStore
from grimp_ops.storage.directories import list_directory, remove_path
from grimp_ops.storage.records import compute_digest, read_records, write_record

HISTORY_PROFILE_COUNT = 35  # five weeks of days, so that the median of a weekday tolerates two holidays
_DAILY_PEER_COUNT = 14  # days from which a partition shorter than a day also takes its own hour
_MIN_SUBDAILY_PROFILE_COUNT = 7  # from this count, a backfill is split like the runs shorter than a day
_DIGEST_LENGTH = 16  # hexadecimal digits


class _Entry(NamedTuple):
    """The fields of a file name."""

    accepted_at_ns: int
    start: float
    run_digest: str
    snapshot_digest: str

    @property
    def file_name(self) -> str:
        return f"{'_'.join(map(str, self))}.json"


def select_history_starts(starts: Collection[float], start: float, duration_seconds: int) -> list[float]:
    """Return those of `starts`, in order, with which the partition at `start` is compared."""
    selected = set(sorted(starts, key=lambda other: (abs(other - start), other))[:HISTORY_PROFILE_COUNT])
    if 0 < duration_seconds < SECONDS_PER_DAY:
        selected.update(start - SECONDS_PER_DAY * days for days in range(1, _DAILY_PEER_COUNT + 1))
    return sorted(other for other in selected if other in starts)


class BatchProfileStore:
    def __init__(self, store: ArtifactStore) -> None:
        self._directory = store.root / "batches"

    def select_duration_seconds(self) -> int:
        """Return the duration of the partitions that a backfill is split into: a day, or that of shorter runs."""
        latest_times = {SECONDS_PER_DAY: 0}
        for duration in self._list_durations():
            entries = self._list_entries(duration) if 0 < duration <= SECONDS_PER_DAY else []
            if len(entries) >= _MIN_SUBDAILY_PROFILE_COUNT:
                latest_times[duration] = entries[-1].accepted_at_ns
        return max(latest_times, key=latest_times.__getitem__)

    def has_snapshot(self, snapshot_digest: str, is_whole_table: bool) -> bool:
        """Return whether the snapshot is the latest accepted version of its partition, or of the whole table."""
        for duration in self._list_durations():
            if is_whole_table == (duration == WHOLE_TABLE_DURATION):
                entries = self._list_current_entries(duration)
                candidates = entries[-1:] if is_whole_table else entries
                if any(entry.snapshot_digest == snapshot_digest[:_DIGEST_LENGTH] for entry in candidates):
                    return True
        return False

    def read_history(self, profiles: Sequence[BatchProfile]) -> list[BatchProfile]:
        """Return the accepted profiles that `profiles` are compared with, and the latest, in order of acceptance."""
        duration = profiles[0].duration_seconds
        entries = self._list_current_entries(duration)
        all_starts = {entry.start for entry in entries}
        starts = {start for p in profiles for start in select_history_starts(all_starts, p.start, duration)}
        names = [entry.file_name for entry in entries if entry.start in starts or entry == entries[-1]]
        return list(read_records(self._directory / str(duration), names, BatchProfile).values())

    def read_latest_column_names(self) -> list[str]:
        """Return the columns of the latest accepted batch of each duration."""
        names: list[str] = []
        for duration in self._list_durations():
            file_names = [entry.file_name for entry in self._list_entries(duration)[-1:]]
            for profile in read_records(self._directory / str(duration), file_names, BatchProfile).values():
                names += profile.columns
        return names

    def add_profiles(self, profiles: Iterable[BatchProfile], run_id: str, snapshot_digest: str) -> None:
        for profile in profiles:
            entry = _Entry(time_ns(), profile.start, _hash_run_id(run_id), snapshot_digest[:_DIGEST_LENGTH])
            write_record(self._directory / str(profile.duration_seconds) / entry.file_name, profile)

    def delete_run_profiles(self, run_id: str, snapshot_digest: str = "") -> None:
        """Withdraw the profiles of a run, or of one of its snapshots. The versions that they replaced apply again."""
        for duration in self._list_durations():
            for entry in self._list_entries(duration):
                is_match = entry.snapshot_digest.startswith(snapshot_digest[:_DIGEST_LENGTH])
                if is_match and entry.run_digest == _hash_run_id(run_id):
                    remove_path(self._directory / str(duration) / entry.file_name)

    def delete_replaced_profiles(self, retention: timedelta) -> None:
        """Remove the profiles that have been out of use for longer than `retention`."""
        cutoff_ns = time_ns() - retention.total_seconds() * 1e9
        for duration in self._list_durations():
            entries = [e for e in self._list_entries(duration) if e.accepted_at_ns < cutoff_ns]
            current = list({entry.start: entry for entry in entries}.values())
            retained = set(current[-HISTORY_PROFILE_COUNT:] if duration == WHOLE_TABLE_DURATION else current)
            for entry in entries:
                if entry not in retained:
                    remove_path(self._directory / str(duration) / entry.file_name)

    def _list_durations(self) -> list[int]:
        return [int(name) for name in list_directory(self._directory) if name.isdecimal()]

    def _list_entries(self, duration_seconds: int) -> list[_Entry]:
        """Return the entries in order of acceptance."""
        entries = []
        for name in list_directory(self._directory / str(duration_seconds)):
            with suppress(ValueError):  # not a profile
                accepted_at_ns, start, run_digest, snapshot_digest = name.removesuffix(".json").split("_")
                entries.append(_Entry(int(accepted_at_ns), float(start), run_digest, snapshot_digest))
        return sorted(entries)

    def _list_current_entries(self, duration_seconds: int) -> list[_Entry]:
        return sorted({entry.start: entry for entry in self._list_entries(duration_seconds)}.values())


def _hash_run_id(run_id: str) -> str:
    return compute_digest(run_id)[:_DIGEST_LENGTH]
