"""The interface between the runner and a step. A step imports large libraries only when it builds its artifact."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
from pydantic import Field

from grimp_ops.connectors.base import Destination, PublishReceipt, PublishRequest
from grimp_ops.connectors.history import HistoryEntry, RunStatus
from grimp_ops.data.schemas import Action
from grimp_ops.decisions.application import ActiveDecisions
from grimp_ops.errors import GrimpError
from grimp_ops.pipeline.events import RunEvent, StepProgressed
from grimp_ops.pipeline.results import Run, TableSummary
from grimp_ops.spec import Spec
from grimp_ops.state.model_registry import ColumnProfileFields, ModelPlan, is_same_type_family
from grimp_ops.storage.artifacts import Artifact, ArtifactStore, ArtifactWriter
from grimp_ops.storage.records import compute_digest

type ShardProcessor = Callable[[int], dict[str, pa.Table]]  # from a shard index to its output tables, by name
type TablePublisher = Callable[[Destination, PublishRequest], PublishReceipt]
_VERDICT_BY_STATUS = {RunStatus.REJECTED: False, RunStatus.FAILED: None, RunStatus.UNFINISHED: None}


@dataclass(frozen=True)
class StepContext:
    """Everything that a step may read. It has no access to the run history or the model registry."""

    run: Run
    run_id: str
    started_at: datetime  # when the run began to read its snapshot
    store: ArtifactStore  # opens the artifacts that `model_plan` names
    model_plan: ModelPlan | None  # None if the run trains on its own rows only
    load_input: Callable[[str], Artifact]
    emit_event: Callable[[RunEvent], None]
    decisions: ActiveDecisions
    links: Artifact | None = None  # None unless the table is an entry of `tables`
    publish_table: TablePublisher | None = None  # replaces the destination's own method, to share a transaction

    @property
    def spec(self) -> Spec:
        return self.run.spec

    @property
    def column_profiles(self) -> list[ColumnProfileFields]:
        """The profiles of the planned model, which detection must keep."""
        return self.model_plan.column_profiles if self.model_plan else []

    @property
    def column_types(self) -> Mapping[str, str]:
        """The Arrow type of each column of the snapshot."""
        column_types: Mapping[str, str] = self.get_input("extract").manifest.summary["column_types"]
        return column_types

    @property
    def window_bounds(self) -> tuple[float, float]:
        """The start and the end of the run's rows, in POSIX seconds."""
        if not (self.run.window and self.spec.partition):
            return -math.inf, math.inf
        start, end = self.spec.partition.get_utc_bounds(self.run.window)
        return start.timestamp(), end.timestamp()

    def get_input(self, step: str) -> Artifact:
        """Return the artifact of the earlier `step`."""
        return self.load_input(step)

    def report_progress(self, step: str, completed_count: int, total_count: int | None = None) -> None:
        self.emit_event(StepProgressed(step, completed_count, total_count or None))


class StepSummary(TableSummary):
    """The result fields that a step sets, and the `details` that later steps read from its manifest."""

    details: dict[str, Any] = Field(default={})

    def get_manifest_fields(self) -> dict[str, Any]:
        summary = self.model_dump(mode="json", exclude_unset=True, include=set(TableSummary.model_fields))
        return {"summary": summary, **self.model_dump(mode="json", include={"details"})}


class Step(ABC):
    @abstractmethod
    def get_cache_settings(self, context: StepContext) -> dict[str, Any]:
        """Return all that determines the output besides the inputs. It writes nothing, and includes no password."""

    @abstractmethod
    def build_artifact(self, context: StepContext, writer: ArtifactWriter) -> StepSummary:
        """Write the files of the artifact into `writer`."""

    def check_preconditions(self, context: StepContext) -> None:
        """Raise on invalid input. It runs before the cache lookup."""
        return

    def get_skip_reason(self, context: StepContext) -> str | None:
        """Return a note, which may be empty, to skip the step, or None to run it."""
        return None

    def is_cache_valid(self, context: StepContext, artifact: Artifact) -> bool:
        """Return whether the cached `artifact` is still valid, given data outside its directory."""
        return True

    def check_new_artifact(self, context: StepContext, artifact: Artifact) -> None:
        """Raise to discard the new `artifact` before it is committed."""
        return

    def check_artifact(self, context: StepContext, artifact: Artifact) -> None:
        """Raise if the run cannot continue with `artifact`, whether it is new or cached."""
        return


class ShardedStep(Step):
    """A step that prepares once, processes its shards in any number of processes, and then builds its artifact."""

    def prepare_shards(self, context: StepContext, writer: ArtifactWriter) -> None:
        """Write the files that all shard processors read."""
        return

    @abstractmethod
    def create_shard_processor(self, context: StepContext, writer: ArtifactWriter) -> ShardProcessor:
        """Return a shard processor. The runner creates one per thread."""


def get_spec_settings(context: StepContext, *keys: str) -> dict[str, Any]:
    # Defaults are excluded, so that a release that adds a key keeps the cache valid.
    # `lookback` only determines the window, so a change of it needs no new model.
    excluded = {"partition": {"lookback"}}
    return context.spec.model_dump(mode="json", include=set(keys), exclude=excluded, exclude_defaults=True)


def build_history_entry(context: StepContext, status: RunStatus, **fields: Any) -> HistoryEntry:
    """Return an entry with `fields`, and with the counts and the model of the steps that have finished."""
    known: dict[str, Any] = {"run_id": context.run_id, "status": status, "started_at": context.started_at}
    if window := context.run.window:
        known["partition_name"] = str(window)
        if context.spec.partition:
            known["partition_start"], known["partition_end"] = context.spec.partition.get_utc_bounds(window)
    with suppress(KeyError, GrimpError):  # the first step without an artifact
        known["row_count"] = context.get_input("extract").manifest.summary["rows"]
        known["model_id"] = context.get_input("train").details.get("model_id")
        counts = context.get_input("impute").manifest.summary["counts"]
        known |= {f"{action}_count": counts.get(action, 0) for action in Action}
    known |= fields
    defaults: dict[str, Any] = {"passed": _VERDICT_BY_STATUS.get(status, True), "finished_at": datetime.now(UTC)}
    return HistoryEntry(**defaults | known, entry_id=compute_digest(known))


def align_columns(table: pa.Table, schema: pa.Schema, excluded_names: Collection[str]) -> pa.Table:
    """Return `table` in `schema`. A column that is excluded, is missing or has an incompatible type is null."""

    def convert_column(field: pa.Field) -> pa.ChunkedArray | pa.Array:
        if field.name in stored_names and field.name not in excluded_names:
            cells = table[field.name]
            with suppress(pa.ArrowInvalid):
                if is_same_type_family(str(cells.type), str(field.type)):
                    return cells if cells.type == field.type else cells.cast(field.type)
        return pa.nulls(len(table), field.type)

    stored_names = set(table.column_names)
    return pa.Table.from_arrays([convert_column(field) for field in schema], schema=schema)
