"""The functions that front ends call. They import the runner on first use, so defining a DAG stays fast."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from grimp_ops.errors import InputError, ValidationFailed
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.pipeline.events import RunListener
from grimp_ops.pipeline.results import GarbageCollectionResult, RollbackResult, Run, RunResult, StepResult
from grimp_ops.pipeline.steps import LINK_ARTIFACT, SHARDED_STEPS, STEPS, check_step_name, get_code_version
from grimp_ops.spec import Spec

if TYPE_CHECKING:
    from grimp_ops.connectors.history import HistoryEntry

__all__ = [
    "SHARDED_STEPS",
    "STEPS",
    "GarbageCollectionResult",
    "RollbackResult",
    "Run",
    "RunListener",
    "RunResult",
    "StepResult",
    "collect_garbage",
    "get_code_version",
    "list_history",
    "plan_shards",
    "read_table_result",
    "roll_back",
    "run_all",
    "run_shards",
    "run_step",
]

_ENTRY_HINT = " Select one entry, with --table or with `spec.get_table_specs()`."


def run_step(run: Run, step: str, listener: RunListener | None = None) -> StepResult:
    """Run `step`, unless it is cached. A failed validation raises `ValidationFailed`, which holds the result."""
    check_step_name(step)
    (result,) = _run_steps(run, [step], listener)
    _raise_if_failed(result)
    return result


def run_all(run: Run, listener: RunListener | None = None) -> RunResult:
    """Run every step. A failed validation raises `ValidationFailed`, which holds the result so far."""
    result = RunResult.from_steps(_run_steps(run, STEPS, listener))
    _raise_if_failed(result)
    return result


def read_table_result(run: Run, table_name: str, step: str) -> StepResult:
    """Return the stored result of `step` for the entry `table_name` of `tables`."""
    from grimp_ops.state.run_history import RunHistory
    from grimp_ops.storage.artifacts import ArtifactStore

    def read_result() -> StepResult:
        spec = run.spec.get_table_specs()[table_name]
        state = RunHistory(ArtifactStore(spec)).find_run(run.run_id, run.window if spec.partition else None)
        if not ((record := state.read_step(step)) and record.result):
            raise InputError(f"The run {state.record.run_id!r} has no result of {step!r}. Run that step first.")
        return StepResult(**record.result)

    return call_with_error_translation(step, run.spec, read_result)


def plan_shards(run: Run, step: str, max_groups: int = 32) -> list[list[int]]:
    """Prepare a sharded `step`, and return its unfinished shards in at most `max_groups` groups for `run_shards`."""
    from grimp_ops.pipeline.runner import Runner

    check_step_name(step, SHARDED_STEPS)
    run.spec.require_one_table("Spreading shards over workers")
    indexes = Runner.open_run(run, step).plan_shards(step)
    group_size = math.ceil(len(indexes) / max_groups) or 1
    return [indexes[start : start + group_size] for start in range(0, len(indexes), group_size)]


def run_shards(run: Run, step: str, indexes: list[int], listener: RunListener | None = None) -> None:
    """Process the shards `indexes` of a planned `step`. `run_step` then finishes the step."""
    from grimp_ops.pipeline.runner import Runner

    check_step_name(step, SHARDED_STEPS)
    run.spec.require_one_table("Spreading shards over workers")
    Runner.open_run(run, step, listener).run_shards(step, indexes)


def collect_garbage(spec: Spec, keep_days: float = 7, dry_run: bool = False) -> GarbageCollectionResult:
    """Remove the runs that have been idle for `keep_days`, and all unreferenced artifacts."""
    from grimp_ops.state.garbage_collection import GarbageCollector

    def remove_expired_data() -> Counter[str]:
        counts = Counter[str]()
        for table_spec in spec.get_table_specs().values():
            counts.update(GarbageCollector(table_spec, keep_days).remove_expired_data((*STEPS, LINK_ARTIFACT), dry_run))
        if spec.tables and not dry_run:
            from grimp_ops.pipeline.table_group import remove_expired_reports

            remove_expired_reports(spec)
        return counts

    return GarbageCollectionResult(**call_with_error_translation("gc", spec, remove_expired_data))


def list_history(spec: Spec) -> list[HistoryEntry]:
    """Return the outcome of each run, newest first."""
    from grimp_ops.pipeline.history import list_history_entries

    spec.require_one_table("`list_history`", _ENTRY_HINT)
    return call_with_error_translation("history", spec, lambda: list_history_entries(spec))


def roll_back(run: Run) -> RollbackResult:
    """Restore the rows, the ledger and the model of the run `run.run_id`. After a failure, call it again."""
    from grimp_ops.pipeline.rollback import create_rollback_id, restore_run
    from grimp_ops.pipeline.table_group import restore_tables

    restore = restore_tables if run.spec.tables else restore_run
    return call_with_error_translation("rollback", run.spec, lambda: restore(run, create_rollback_id()))


def _run_steps(run: Run, steps: Sequence[str], listener: RunListener | None) -> list[StepResult]:
    from grimp_ops.pipeline.runner import Runner
    from grimp_ops.pipeline.table_group import TableGroupRunner

    runner = TableGroupRunner(run, listener) if run.spec.tables else Runner.open_run(run, steps[0], listener)
    return runner.run_steps(steps)


def _raise_if_failed(result: StepResult | RunResult) -> None:
    if result.passed:
        return
    from grimp_ops.validate import ValidationResult

    error = ValidationFailed(ValidationResult.model_validate({"checks": result.checks}).message)
    error.result, error.report = result, result.report
    raise error
