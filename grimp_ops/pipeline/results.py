"""The request and the results of a run. Results hold names and counts, never a cell value, so they can be logged."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from grimp_ops.spec import Spec, Window


@dataclass(frozen=True)
class Run:
    """Calls with the same `run_id` and `window` share one snapshot of the source.

    Without a `run_id`, `extract` starts a new run, and any other step continues the newest run.
    A `dry_run` writes neither the target nor the model registry.
    With `accept_batch`, a batch that fails the batch gate passes as a real change.
    """

    spec: Spec
    run_id: str | None = None
    window: Window | None = None
    dry_run: bool = False
    accept_batch: bool = False


class TableSummary(BaseModel):
    """The state of the table after a step. A step inherits all fields but `notes` from its inputs."""

    model_config = ConfigDict(defer_build=True)

    rows: int = 0
    column_types: dict[str, str] = {}
    counts: dict[str, int] = {}
    by_column: dict[str, dict[str, int]] = {}
    suggestions: dict[str, dict[str, int]] = {}  # by column, and then by the cause for not writing them
    quality: float | None = None
    checks: list[dict[str, Any]] = []
    passed: bool = True
    notes: list[str] = []
    changes: str | None = None
    target: str | None = None
    report: str | None = None


class StepResult(TableSummary):
    name: str
    run_id: str
    cached: bool = False
    seconds: float = 0.0
    artifact: str | None = None
    fingerprint: str = ""  # of the inputs
    digest: str = ""  # of the output
    # With `tables` in the spec, the result of each table. The other fields are then totals.
    tables: dict[str, StepResult] = Field(default={}, exclude_if=lambda tables: not tables)


class RunResult(TableSummary):
    run_id: str
    steps: list[StepResult]
    tables: dict[str, RunResult] = Field(default={}, exclude_if=lambda tables: not tables)

    @classmethod
    def from_steps(cls, steps: list[StepResult]) -> Self:
        last_fields = steps[-1].model_dump(include={*TableSummary.model_fields, "run_id"} - {"notes"})
        tables = {
            name: RunResult.from_steps([step.tables[name] for step in steps if name in step.tables])
            for name in dict.fromkeys(name for step in steps for name in step.tables)
        }
        return cls(**last_fields, steps=steps, notes=[note for step in steps for note in step.notes], tables=tables)


class RollbackResult(BaseModel):
    model_config = ConfigDict(defer_build=True)

    run_id: str  # of the rollback itself
    restored_run_id: str
    partition: str | None  # None for the whole table
    rows: int
    target: str | None
    model_id: str | None  # None if the restored run had no rows, and so left the model as it is
    withdrawn_model_ids: list[str]
    withdrawn_model_partitions: list[str]  # their rows in the target were cleaned by a withdrawn model
    notes: list[str]
    tables: dict[str, RollbackResult] = Field(default={})  # by entry of `tables`; the other fields then combine them


class GarbageCollectionResult(BaseModel):
    """The numbers of removed runs, artifacts and bytes, and of `kept` artifacts."""

    model_config = ConfigDict(defer_build=True)

    runs: int = 0
    artifacts: int = 0
    bytes: int = 0
    kept: int = 0
