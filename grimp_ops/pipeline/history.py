"""Records the outcome of each run in the workdir and in the target database, and lists those records."""

import logging
from functools import partial

from grimp_ops.connectors.base import SourceOverlapError, check_target_is_not_source, create_destination, create_source
from grimp_ops.connectors.history import HistoryDestination, HistoryEntry, RunStatus
from grimp_ops.errors import GrimpError, ValidationFailed
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.pipeline.results import Run, StepResult
from grimp_ops.pipeline.steps.base import StepContext, build_history_entry
from grimp_ops.spec import Database, Spec
from grimp_ops.state.run_history import HistoryLog, RunHistory, RunState
from grimp_ops.storage.artifacts import Artifact, ArtifactStore

logger = logging.getLogger(__name__)


def record_result(context: StepContext, result: StepResult) -> None:
    """Record a run that ends with `result`: a step that did not pass, or `publish`."""
    if not result.passed:
        failures = [f"{check['name']}: {check['detail']}" for check in result.checks if not check["passed"]]
        entry = build_history_entry(context, RunStatus.REJECTED, failed_step=result.name, error=" ".join(failures))
    elif context.run.dry_run:
        entry = build_history_entry(context, RunStatus.DRY_RUN)
    else:
        entry = build_history_entry(context, RunStatus.PUBLISHED if result.target else RunStatus.VALIDATED)
    record_entry(context, entry, is_in_target=entry.has_published and not result.cached)


def record_error(context: StepContext, step: str, error: GrimpError) -> None:
    status = RunStatus.REJECTED if isinstance(error, ValidationFailed) else RunStatus.FAILED
    record_entry(context, build_history_entry(context, status, failed_step=step, error=str(error)), is_in_target=False)


def record_entry(context: StepContext, entry: HistoryEntry, is_in_target: bool) -> None:
    """Never raises GrimpError. An entry that cannot reach the target database now is delivered by a later run."""
    spec, log = context.spec, HistoryLog(context.store)
    destination = None if context.run.dry_run else _create_history_destination(spec)

    def append_entry() -> None:
        log.append_entry(entry, is_pending=destination is not None and not is_in_target)
        if destination and (pending := log.list_entries(only_pending=True)):
            is_writable = entry.has_published or not _is_target_in_source(spec)
            if is_writable and destination.append_history(pending):
                for delivered in pending:
                    log.mark_delivered(delivered)

    try:
        call_with_error_translation("history", spec, append_entry)
    except (GrimpError, OSError) as error:
        logger.warning("The history of the run %r is not complete yet. %s", entry.run_id, error)


def list_history_entries(spec: Spec) -> list[HistoryEntry]:
    """Return the entries of the workdir and of the target database, newest first."""
    store, destination = ArtifactStore(spec), _create_history_destination(spec)
    stored = [*HistoryLog(store).list_entries(), *(destination.read_history() if destination else ())]
    entries = list({entry.entry_id: entry for entry in stored}.values())
    recorded_run_ids = {entry.run_id for entry in entries}
    for state in RunHistory(store).list_runs():
        if state.record.run_id not in recorded_run_ids:
            entries.append(_derive_entry(spec, store, state))
    return sorted(entries, key=lambda entry: entry.finished_at, reverse=True)


def create_stored_context(spec: Spec, store: ArtifactStore, state: RunState, names: dict[str, str]) -> StepContext:
    """Return the context of the run `state`, whose inputs are the artifacts `names`, by step."""
    record = state.record
    artifacts: dict[str, Artifact] = {step: a for step, name in names.items() if (a := store.open_artifact(name))}
    run = Run(spec, record.run_id, record.extended_window, record.is_dry_run)
    get_input, decisions = artifacts.__getitem__, state.read_decisions()
    return StepContext(run, record.run_id, record.started_at, store, None, get_input, lambda event: None, decisions)


def _derive_entry(spec: Spec, store: ArtifactStore, state: RunState) -> HistoryEntry:
    """Describe a run that has recorded no outcome: it is active, it was killed, or it is of format 1."""
    record, names, verdict = state.record, state.list_step_artifacts(), state.read_step("validate")
    build_entry = partial(
        build_history_entry, create_stored_context(spec, store, state, names), finished_at=record.updated_at
    )
    if "publish" in names:
        return build_entry(RunStatus.PUBLISHED)
    if not (record.is_finished and verdict and verdict.result):
        return build_entry(RunStatus.UNFINISHED)
    if not verdict.result["passed"]:
        return build_entry(RunStatus.REJECTED, failed_step="validate")
    return build_entry(RunStatus.DRY_RUN if spec.target else RunStatus.VALIDATED)


def _create_history_destination(spec: Spec) -> HistoryDestination | None:
    destination = create_destination(spec, None) if isinstance(spec.target, Database) else None
    return destination if isinstance(destination, HistoryDestination) else None


def _is_target_in_source(spec: Spec) -> bool:
    try:
        check_target_is_not_source(create_source(spec), create_destination(spec, None))
    except GrimpError as error:  # a missing or unreachable source is a failure to record
        return isinstance(error, SourceOverlapError)
    return False
