"""Rollback: publishes the stored rows of an earlier run again, and then makes its model the current one."""

import math
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from uuid import uuid4
from zoneinfo import ZoneInfo

from grimp_ops.connectors.base import check_source_location
from grimp_ops.connectors.history import HistoryEntry
from grimp_ops.data.schemas import get_ledger_key_name
from grimp_ops.errors import GrimpError, InputError
from grimp_ops.gate.store import BatchProfileStore
from grimp_ops.pipeline.batch_gate import read_gate_result, update_batch_history
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.pipeline.executor import StepExecutor
from grimp_ops.pipeline.history import create_stored_context, list_history_entries, record_entry, record_error
from grimp_ops.pipeline.results import RollbackResult, Run, StepResult
from grimp_ops.pipeline.steps.base import StepContext, TablePublisher
from grimp_ops.pipeline.steps.publish import PublishStep
from grimp_ops.pipeline.steps.restoration import Restoration
from grimp_ops.spec import Spec, Window
from grimp_ops.spec.partitions import subtract_intervals
from grimp_ops.state.model_registry import ModelRegistry, TimeInterval
from grimp_ops.state.run_history import RunHistory, RunState
from grimp_ops.storage.artifacts import ArtifactStore

_STEP_NAME = "rollback"  # in messages and in the history
_REQUIRED_STEPS = ("extract", "train", "impute", "validate")
_WHOLE_TABLE_NAME = "all"


def create_rollback_id() -> str:
    return f"rollback-{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid4().hex[:6]}"


def restore_run(run: Run, rollback_id: str, publish_table: TablePublisher | None = None) -> RollbackResult:
    """Restore the run `run.run_id`. After a failure at any point, the same call completes the rollback."""
    spec = run.spec
    check_source_location(spec)
    if run.dry_run:
        raise InputError("A rollback has no dry run.")
    if spec.target is None:
        raise InputError("A rollback needs a 'target' in the spec.")
    store = ArtifactStore(spec)
    history = RunHistory(store)
    restored, names = _find_published_run(run, history)
    # The rollback is a run of its own, so that it outranks older snapshots and keeps its artifacts from `gc`.
    state = history.start_run(rollback_id, restored.record.window)
    state.update_record(lookback_windows=restored.record.lookback_windows)
    for name in names.values():
        state.acquire_lease(name)
    # The restored rows may be none at all.
    publish = spec.publish.model_copy(update={"allow_empty": True})
    context = replace(create_stored_context(spec, store, state, names), publish_table=publish_table)
    context = replace(
        context, run=replace(run, spec=spec.replace(publish=publish), run_id=context.run_id, window=context.run.window)
    )
    try:
        return call_with_error_translation(
            _STEP_NAME, spec, partial(_restore_artifacts, context, state, restored, names)
        )
    except GrimpError as error:
        record_error(context, _STEP_NAME, error)
        raise


def _find_published_run(run: Run, history: RunHistory) -> tuple[RunState, dict[str, str]]:
    """Return the run and its artifacts. An orchestrator's own run id matches the ids that it is a prefix of."""
    states = [state for state in history.list_runs() if run.window in (None, state.record.window)]
    matches = [state for state in states if state.record.run_id == run.run_id]
    matches = matches or [state for state in states if state.record.run_id.startswith(f"{run.run_id}/")]
    if not matches:
        raise InputError(
            f"There is no run {run.run_id!r}{f' of {run.window}' if run.window else ''} in the workdir, or `grimp-ops "
            "gc` has removed its rows. `grimp-ops history` lists the runs."
        )
    published = [(state, names) for state in matches if (names := state.read_publication())]
    if not published:
        raise InputError(f"The run {run.run_id!r} has published nothing, so it cannot be restored.")
    if len(published) > 1:
        choices = ", ".join(f"{state.record.run_id!r} ({state.record.window or 'all rows'})" for state, _ in published)
        raise InputError(f"{run.run_id!r} names several runs: {choices}. Give the whole id, or --partition.")
    return published[0]


def _restore_artifacts(
    context: StepContext, state: RunState, restored: RunState, names: dict[str, str]
) -> RollbackResult:
    store, restored_run_id = context.store, restored.record.run_id
    _check_artifacts(context, restored_run_id, names)
    registry = ModelRegistry(store)
    record = next((r for r in registry.list_records() if r.train_artifact == names["train"]), None)
    publications = list(filter(None, (run.read_publication() for run in RunHistory(store).list_runs())))
    step = PublishStep(Restoration(restored_run_id, names["publish"], publications))
    step.check_preconditions(context)
    writer = StepExecutor("publish", store, state).create_writer(context)
    with writer.discard_on_failure():
        summary = step.build_artifact(context, writer)
    store.commit_artifact(writer.build_artifact(**summary.get_manifest_fields()))
    state.write_publication(names | {"publish": writer.name})
    record_entry(context, step.build_history_entry(context), is_in_target=True)

    _restore_batch_profiles(context, restored)
    withdrawn_ids = registry.restore_record(record) if record else set()
    state.update_record(is_finished=True)
    retrain, notes = context.spec.retrain, list(summary.notes)
    if record and (retrain.use or (isinstance(retrain.pinned, str) and retrain.pinned != record.model_id)):
        notes.append(
            f"The spec's 'retrain' selects the model, so set 'retrain: {{pinned: {record.model_id}}}' to use it."
        )
    return RollbackResult(
        run_id=context.run_id,
        restored_run_id=restored_run_id,
        partition=str(context.run.window) if context.run.window else None,
        rows=context.get_input("extract").manifest.summary["rows"],
        target=summary.target,
        model_id=record.model_id if record else None,
        withdrawn_model_ids=sorted(withdrawn_ids),
        withdrawn_model_partitions=_list_cleaned_partitions(context.spec, withdrawn_ids),
        notes=notes,
    )


def _check_artifacts(context: StepContext, run_id: str, names: dict[str, str]) -> None:
    spec, store = context.spec, context.store
    if not all(step in names and store.open_artifact(names[step]) for step in _REQUIRED_STEPS):
        raise InputError(f"The rows of the run {run_id!r} are no longer in the workdir, so it cannot be restored.")
    if context.run.window and not spec.partition:
        raise InputError(f"The run {run_id!r} cleaned one partition, so the spec needs its 'partition'.")
    ledger_names = context.get_input("impute").open_shards("ledger").schema.names
    if not set(map(get_ledger_key_name, spec.key)) <= set(ledger_names):
        raise InputError(f"The run {run_id!r} had another 'key'. Restore it with the spec that it ran with.")
    if spec.partition and spec.partition.column not in context.column_types:
        raise InputError(f"The run {run_id!r} has no column {spec.partition.column!r} for 'partition'.")


def _restore_batch_profiles(context: StepContext, restored: RunState) -> None:
    """The gate must compare the next batch with the restored rows, and not with those that they replace."""
    window = restored.record.extended_window
    for state in RunHistory(context.store).list_runs():
        record, other = state.record, state.record.extended_window
        is_later = record.started_at > restored.record.started_at and record.run_id != restored.record.run_id
        if is_later and (window is None or (other and set(other.partitions) <= set(window.partitions))):
            BatchProfileStore(context.store).delete_run_profiles(record.run_id)
    if gate_result := read_gate_result(restored):
        update_batch_history(context, gate_result, StepResult(name="publish", run_id=context.run_id), is_dry_run=False)


def _list_cleaned_partitions(spec: Spec, model_ids: set[str]) -> list[str]:
    """Return the partitions whose rows in the target were cleaned by one of `model_ids`."""
    if not model_ids:
        return []
    covered: list[TimeInterval] = []
    intervals: list[TimeInterval] = []
    for entry in list_history_entries(spec):
        if entry.has_published:
            interval = _get_interval(entry)
            intervals += subtract_intervals(interval, covered) if entry.model_id in model_ids else []
            covered.append(interval)
    return list(dict.fromkeys(_format_interval(interval, spec) for interval in sorted(intervals)))


def _get_interval(entry: HistoryEntry) -> TimeInterval:
    start, end = entry.partition_start, entry.partition_end
    return (start.timestamp(), end.timestamp()) if start and end else (-math.inf, math.inf)


def _format_interval(interval: TimeInterval, spec: Spec) -> str:
    if not (spec.partition and all(map(math.isfinite, interval))):
        return _WHOLE_TABLE_NAME
    zone = ZoneInfo(spec.partition.timezone or "UTC")
    return str(Window(*(datetime.fromtimestamp(bound, zone).replace(tzinfo=None) for bound in interval)))
