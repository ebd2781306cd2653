"""The stored state of each run, under `runs/`, from which any process can continue the run."""

import re
from datetime import UTC, datetime
from typing import Any, ClassVar
from uuid import uuid4

from grimp_ops.connectors.history import HistoryEntry
from grimp_ops.decisions.application import ActiveDecisions
from grimp_ops.errors import InputError
from grimp_ops.spec.partitions import LookbackWindow, Window
from grimp_ops.state.model_registry import ModelPlan
from grimp_ops.storage.artifacts import ArtifactStore
from grimp_ops.storage.directories import list_directory, remove_path
from grimp_ops.storage.records import Record, compute_digest, read_record, read_records, write_record

_RUNS_DIRECTORY = "runs"
_RUN_FILE = "run.json"
_DECISIONS_FILE = "decisions.json"
_PUBLICATION_FILE = "publication.json"
_LEASES_DIRECTORY = "claims"
_PLANS_DIRECTORY = "model_plans"
_RECORDED_STEPS = ("extract", "detect", "graph", "train", "impute", "validate", "publish")
_MAX_READABLE_ID_LENGTH = 60  # characters of the run id in its directory name


class RunRecord(Record):
    run_id: str
    window: Window | None
    started_at: datetime  # when the run began to read its snapshot
    updated_at: datetime
    is_finished: bool = False  # by its last step, or by a failed validation
    is_dry_run: bool = False
    lookback_windows: tuple[Window, ...] = ()  # the partitions before `window` that the run cleans too
    renamed_format1_keys: ClassVar = {"started": "started_at", "touched": "updated_at", "ended": "is_finished"}

    @property
    def extended_window(self) -> Window | None:
        """All that the run cleans."""
        if not (self.window and self.lookback_windows):
            return self.window
        return LookbackWindow(self.lookback_windows[0].start, self.window.end, (*self.lookback_windows, self.window))


class Publication(Record):
    """The artifacts that a run has published, by step. Its step records change if a step runs again."""

    artifacts: dict[str, str]


class StepRecord(Record):
    """A finished step. Without a `result`, `artifact` is the uncommitted artifact that shard workers write to."""

    artifact: str | None
    result: dict[str, Any] | None = None  # the `StepResult` as JSON


class ArtifactLease(Record):
    """Protects the artifacts whose names start with `prefix` from garbage collection."""

    prefix: str


class RunState:
    """The directory of one run."""

    def __init__(self, store: ArtifactStore, record: RunRecord) -> None:
        self.record = record
        self.directory = store.root / _RUNS_DIRECTORY / _get_directory_name(record.run_id, record.window)
        self._leased_prefixes: set[str] = set()

    def update_record(self, **changes: Any) -> None:
        """Store the record with `changes`. Any activity marks the run as unfinished, unless `changes` ends it."""
        self.record = self.record.model_copy(update={"updated_at": datetime.now(UTC), "is_finished": False} | changes)
        write_record(self.directory / _RUN_FILE, self.record)

    def read_step(self, step: str) -> StepRecord | None:
        return read_record(self.directory / f"{step}.json", StepRecord)

    def write_step(self, step: str, record: StepRecord) -> None:
        write_record(self.directory / f"{step}.json", record)

    def read_decisions(self) -> ActiveDecisions:
        return read_record(self.directory / _DECISIONS_FILE, ActiveDecisions) or ActiveDecisions()

    def write_decisions(self, decisions: ActiveDecisions) -> None:
        write_record(self.directory / _DECISIONS_FILE, decisions)

    def list_step_artifacts(self) -> dict[str, str]:
        """Return the artifact names of the finished steps, by step."""
        records = {step: self.read_step(step) for step in _RECORDED_STEPS}
        return {step: r.artifact for step, r in records.items() if r and r.artifact and r.result}

    def read_publication(self) -> dict[str, str]:
        """Return the names of the artifacts that the run has published, by step. Format 1 has only step records."""
        if publication := read_record(self.directory / _PUBLICATION_FILE, Publication):
            return publication.artifacts
        artifacts = self.list_step_artifacts()
        return artifacts if "publish" in artifacts else {}

    def write_publication(self, artifacts: dict[str, str]) -> None:
        write_record(self.directory / _PUBLICATION_FILE, Publication(artifacts=artifacts))

    def read_plan(self, input_digest: str) -> ModelPlan | None:
        return read_record(self.directory / _PLANS_DIRECTORY / f"{input_digest}.json", ModelPlan)

    def write_plan(self, plan: ModelPlan) -> None:
        write_record(self.directory / _PLANS_DIRECTORY / f"{plan.input_digest}.json", plan)

    def list_plans(self) -> list[ModelPlan]:
        return self._read_directory(_PLANS_DIRECTORY, ModelPlan)

    def acquire_lease(self, prefix: str) -> None:
        """Call this before looking up or writing an artifact whose name starts with `prefix`."""
        if prefix not in self._leased_prefixes:
            path = self.directory / _LEASES_DIRECTORY / f"{compute_digest(prefix)}.json"
            write_record(path, ArtifactLease(prefix=prefix))
            self._leased_prefixes.add(prefix)

    def list_leases(self) -> list[ArtifactLease]:
        return self._read_directory(_LEASES_DIRECTORY, ArtifactLease)

    def _read_directory[T: Record](self, name: str, record_type: type[T]) -> list[T]:
        directory = self.directory / name
        return list(read_records(directory, list_directory(directory), record_type).values())


class RunHistory:
    """All runs of one pipeline."""

    def __init__(self, store: ArtifactStore) -> None:
        self._store = store
        self._directory = store.root / _RUNS_DIRECTORY

    def list_runs(self) -> list[RunState]:
        """Return all runs, newest first."""
        names = [f"{name}/{_RUN_FILE}" for name in list_directory(self._directory)]
        records = read_records(self._directory, names, RunRecord).values()
        return [RunState(self._store, record) for record in sorted(records, key=lambda r: r.started_at, reverse=True)]

    def start_run(self, run_id: str | None, window: Window | None) -> RunState:
        """Return the run with exactly this `run_id` and `window`, or else a new one, which is not stored yet."""
        now = datetime.now(UTC)
        run_id = run_id or f"{now:%Y%m%dT%H%M%S}-{uuid4().hex[:6]}"
        new_record = RunRecord(run_id=run_id, window=window, started_at=now, updated_at=now)
        return RunState(self._store, self._read_run(run_id, window) or new_record)

    def find_run(self, run_id: str | None, window: Window | None) -> RunState:
        """Return the newest matching run. A `run_id` or `window` of None matches every run."""
        if run_id and (record := self._read_run(run_id, window)):
            return RunState(self._store, record)
        for run in self.list_runs():
            if run_id in (None, run.record.run_id) and window in (None, run.record.window):
                return run
        subject = f"no run {run_id!r}" if run_id else "no run to continue"
        partition = f" for the partition {window}" if window else ""
        raise InputError(f"There is {subject}{partition} in the workdir. Run the step 'extract' first.")

    def _read_run(self, run_id: str, window: Window | None) -> RunRecord | None:
        return read_record(self._directory / _get_directory_name(run_id, window) / _RUN_FILE, RunRecord)


def _get_directory_name(run_id: str, window: Window | None) -> str:
    readable_id = re.sub(r"[^A-Za-z0-9_-]+", "-", run_id)[:_MAX_READABLE_ID_LENGTH]
    return f"{readable_id}-{compute_digest([run_id, window])[:12]}"


class HistoryLog:
    """The append-only history in the workdir. Garbage collection never removes it."""

    def __init__(self, store: ArtifactStore) -> None:
        self._directory = store.root / "history"
        self._pending_directory = store.root / "pending_history"  # the entries that the target database lacks

    def append_entry(self, entry: HistoryEntry, is_pending: bool) -> None:
        name = f"{entry.entry_id}.json"
        if not (self._directory / name).exists():
            if is_pending:
                write_record(self._pending_directory / name, entry)
            write_record(self._directory / name, entry)

    def list_entries(self, only_pending: bool = False) -> list[HistoryEntry]:
        directory = self._pending_directory if only_pending else self._directory
        return list(read_records(directory, list_directory(directory), HistoryEntry).values())

    def mark_delivered(self, entry: HistoryEntry) -> None:
        remove_path(self._pending_directory / f"{entry.entry_id}.json")
