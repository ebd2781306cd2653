"""The runner: runs the steps of one run in order. It alone writes the run history and the model registry."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from grimp_ops.connectors.base import check_source_location
from grimp_ops.data.paths import redact_url
from grimp_ops.decisions.application import ActiveDecisions
from grimp_ops.decisions.stores import create_store
from grimp_ops.errors import GrimpError, InputError
from grimp_ops.pipeline.batch_gate import (
    GateResult,
    add_gate_checks,
    raise_if_rejected,
    resolve_gate_result,
    update_batch_history,
)
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.pipeline.events import LoggingListener, RunEvent, RunListener, StepFinished, StepStarted
from grimp_ops.pipeline.executor import StepExecutor, list_shard_indexes
from grimp_ops.pipeline.history import record_error, record_result
from grimp_ops.pipeline.model_plan import (
    compute_input_digest,
    register_partition,
    reject_run_records,
    resolve_model_plan,
)
from grimp_ops.pipeline.results import Run, StepResult
from grimp_ops.pipeline.run_report import write_report
from grimp_ops.pipeline.steps import LINK_ARTIFACT, STEP_DEFINITIONS, STEPS
from grimp_ops.pipeline.steps.base import StepContext, TablePublisher
from grimp_ops.pipeline.steps.detect import load_detection_state
from grimp_ops.pipeline.steps.hand_edits import create_guard
from grimp_ops.pipeline.steps.impute import LEDGER_FILE
from grimp_ops.state.model_registry import ModelPlan, PartitionStatus, is_retraining_disabled
from grimp_ops.state.run_history import RunHistory, RunState, StepRecord
from grimp_ops.storage.artifacts import Artifact, ArtifactStore

logger = logging.getLogger(__name__)

# The first of these steps that a process runs reads the decisions. So an invalid one fails before training, and the
# later steps use the same decisions, whatever people decide meanwhile.
_DECISION_STEPS = ("train", "impute")


def load_run_context(run: Run) -> StepContext:
    """Return a context whose inputs are the artifacts of the existing `run`."""
    store = ArtifactStore(run.spec)
    runner = Runner(run, store, RunHistory(store).find_run(run.run_id, run.window))
    runner.load_links()
    runner.load_model_plan()
    return replace(runner.create_context(), load_input=runner.load_artifact)


class Runner:
    """One run, opened in this process."""

    def __init__(self, run: Run, store: ArtifactStore, state: RunState, listener: RunListener | None = None) -> None:
        self._run = replace(run, run_id=state.record.run_id, window=state.record.extended_window)
        self._store = store
        self._state = state
        self._listeners = [LoggingListener(logger), *([listener] if listener else [])]
        self._artifacts: dict[str, Artifact] = {}
        self._model_plan: ModelPlan | None = None
        self._decisions = state.read_decisions()
        self._has_read_decisions = False
        self._gate_result: GateResult | None = None
        self._links: Artifact | None = None
        self.publish_table: TablePublisher | None = None

    @property
    def state(self) -> RunState:
        return self._state

    @classmethod
    def open_run(cls, run: Run, first_step: str, listener: RunListener | None = None) -> Runner:
        """Open the stored run. Only `extract` as `first_step` may start a new one."""

        def create_runner() -> Runner:
            check_source_location(run.spec)
            store = ArtifactStore(run.spec)
            history = RunHistory(store)
            state = (history.start_run if first_step == "extract" else history.find_run)(run.run_id, run.window)
            store.create_root()
            # `extract` decides whether this is a dry run, for the steps that other processes run too.
            changes: dict[str, Any] = {"is_dry_run": run.dry_run} if first_step == "extract" else {}
            if first_step == "extract" and run.window and run.spec.partition:
                changes["lookback_windows"] = tuple(run.spec.partition.list_lookback_windows(run.window))
            state.update_record(**changes)
            return cls(run, store, state, listener)

        return call_with_error_translation(first_step, run.spec, create_runner)

    def run_steps(self, steps: Sequence[str]) -> list[StepResult]:
        """Run `steps` until one fails validation, and write the report."""
        results: list[StepResult] = []
        for step in steps:
            results.append(self._call_with_failure_report(step, partial(self._run_step, step)))
            if not results[-1].passed:
                break
        last, report = results[-1], None
        try:
            report = self._write_report(last.name)
        except GrimpError as error:  # the target may be published already, so the run must not fail
            last.notes.append(f"There is no report. {error}")
        if last.name == "publish" or not last.passed:
            record_result(self.create_context(), last)
            with suppress(GrimpError):  # an unfinished run is only retained longer
                mark_finished = partial(self._state.update_record, is_finished=True)
                call_with_error_translation(last.name, self._run.spec, mark_finished)
        return [result.model_copy(update={"report": report}) for result in results]

    def plan_shards(self, step: str) -> list[int]:
        """Prepare `step`, and return the indexes of its unfinished shards."""

        def find_missing_shards() -> list[int]:
            self.require_accepted_batch(step)
            self._refresh_decisions(step)
            context, executor = self._load_inputs(step), self._create_executor(step)
            executor.step.check_preconditions(context)
            if executor.find_cached_artifact(context):
                return []
            return executor.prepare_writer(context).find_missing_shards(list_shard_indexes(context))

        return self._call_with_failure_report(step, find_missing_shards)

    def run_shards(self, step: str, indexes: Sequence[int]) -> None:
        def write_planned_shards() -> None:
            context, executor = self._load_inputs(step), self._create_executor(step)
            valid_indexes = list_shard_indexes(context)
            if not all(index in valid_indexes for index in indexes):
                raise InputError(f"The table has {len(valid_indexes)} shards, indexed from 0. Plan {step!r} again.")
            if writer := executor.find_prepared_writer(context):
                executor.write_shards(context, writer, indexes)
            elif not executor.find_cached_artifact(context):
                raise InputError(f"The step {step!r} has no plan in the run {context.run_id!r}. Plan it first.")

        self._call_with_failure_report(step, write_planned_shards)

    def create_context(self) -> StepContext:
        """Return a context that holds the artifacts loaded so far. Reading from it has no side effects."""
        record = self._state.record
        get_artifact = dict(self._artifacts).__getitem__
        return StepContext(
            self._run,
            record.run_id,
            record.started_at,
            self._store,
            self._model_plan,
            get_artifact,
            self._emit_event,
            self._decisions,
            self._links,
            self.publish_table,
        )

    def finish_evidence_run(self) -> None:
        """End the run of a table that is only evidence. Its snapshot becomes the baseline of the batch gate."""
        result = StepResult(name="publish", run_id=self._state.record.run_id)
        is_dry_run = self._run.dry_run or self._state.record.is_dry_run
        update_batch_history(self.create_context(), self._load_gate_result(), result, is_dry_run)
        self._state.update_record(is_finished=True)

    def load_links(self) -> None:
        """Open the link artifact that the run has recorded, if it has one."""
        record = self._state.read_step(LINK_ARTIFACT)
        self._links = self._store.open_artifact(record.artifact) if record and record.artifact else None

    def load_artifact(self, step: str) -> Artifact:
        """Return the artifact of the earlier `step` for this run's snapshot and the current spec."""
        if step not in self._artifacts:
            artifacts = self._create_executor(step).list_matching_artifacts(self._load_inputs(step))
            if not artifacts:
                raise InputError(
                    f"The run {self._run.run_id!r} has no artifact of {step!r}: the step has not run, the spec or "
                    f"grimp-ops has changed since, or its files are missing. Run the step {step!r} first."
                )
            self._artifacts[step] = artifacts[0]
        return self._artifacts[step]

    def load_model_plan(self) -> None:
        """Read the stored plan of the snapshot, or resolve and store it. A whole-table training needs none."""
        if self._model_plan or not (self._run.window or is_retraining_disabled(self._run.spec.retrain)):
            return
        self.load_artifact("extract")
        context = self.create_context()
        input_digest = compute_input_digest(context)
        self._model_plan = self._state.read_plan(input_digest)
        if self._model_plan is None:
            changed_columns = self._gate_result.verdict.changed_columns if self._gate_result else []
            plan = resolve_model_plan(context, input_digest, changed_columns)
            self._state.write_plan(plan)
            self._model_plan = plan

    def _refresh_decisions(self, step: str) -> None:
        if step in _DECISION_STEPS and not self._has_read_decisions:
            decisions = _resolve_decisions(replace(self._load_inputs(step), load_input=self.load_artifact))
            # An adoption happens once, and a later process must still report it.
            decisions.adoption_note = decisions.adoption_note or self._decisions.adoption_note
            if decisions != self._decisions:
                self._state.write_decisions(decisions)
            self._decisions, self._has_read_decisions = decisions, True

    def _create_executor(self, step: str) -> StepExecutor:
        return StepExecutor(step, self._store, self._state)

    def _load_inputs(self, step: str) -> StepContext:
        for name in STEP_DEFINITIONS[step].input_names:
            self.load_artifact(name)
        if step != "extract":
            self.load_model_plan()
        return self.create_context()

    def _load_gate_result(self) -> GateResult:
        if self._gate_result is None:
            self.load_artifact("extract")
            self._gate_result = resolve_gate_result(self.create_context(), self._state)
        return self._gate_result

    def require_accepted_batch(self, step: str) -> None:
        if step != "extract":
            raise_if_rejected(self._load_gate_result(), self.create_context(), step)

    def _run_step(self, step: str) -> StepResult:
        start_time = perf_counter()
        self._emit_event(StepStarted(step))
        self._state.update_record()
        self.require_accepted_batch(step)
        self._refresh_decisions(step)
        context, executor = self._load_inputs(step), self._create_executor(step)
        executor.step.check_preconditions(context)
        fields: dict[str, Any] = {"name": step, "run_id": context.run_id}
        for earlier_step in STEPS[: STEPS.index(step)]:
            fields |= context.get_input(earlier_step).manifest.summary
        artifact = None
        if (skip_reason := executor.step.get_skip_reason(context)) is not None:
            fields["notes"] = [skip_reason] if skip_reason else []
        else:
            artifact = executor.find_cached_artifact(context)
            artifact, is_cached = (artifact, True) if artifact else executor.build_artifact(context)
            self._artifacts[step] = artifact
            executor.step.check_artifact(context, artifact)
            fields |= {
                "notes": [],
                **artifact.manifest.summary,
                "artifact": redact_url(artifact.directory),
                "cached": is_cached,
            }
            fields |= {"fingerprint": artifact.fingerprint, "digest": artifact.digest}
        result = StepResult(**fields)
        if step == "impute":
            result.notes += self._decisions.list_notes()
        if result.changes is None and "impute" in self._artifacts:
            result.changes = redact_url(self._artifacts["impute"].directory / LEDGER_FILE)
        add_gate_checks(result, self._load_gate_result())
        self._update_registry(result)
        is_dry_run = self._run.dry_run or self._state.record.is_dry_run
        update_batch_history(self.create_context(), self._load_gate_result(), result, is_dry_run)
        result.seconds = round(perf_counter() - start_time, 3)
        record = StepRecord(artifact=artifact.name if artifact else None, result=result.model_dump(mode="json"))
        if step == "publish" and artifact:
            self._state.write_publication({name: loaded.name for name, loaded in self._artifacts.items()})
        self._state.write_step(step, record)
        self._emit_event(StepFinished(step, result.seconds, result.cached))
        return result

    def _update_registry(self, result: StepResult) -> None:
        context, was_dry_run = self.create_context(), self._state.record.is_dry_run
        verdict = PartitionStatus.ACCEPTED if result.passed else PartitionStatus.REJECTED
        if result.name in ("train", "validate") and not (was_dry_run or self._run.dry_run):
            register_partition(context, PartitionStatus.CANDIDATE if result.name == "train" else verdict)
        elif result.name == "publish" and was_dry_run != self._run.dry_run:
            # Steps that run separately can disagree on `dry_run`. The value of `publish` then applies.
            if not self._run.dry_run:
                register_partition(context, verdict)
            elif self._state.read_step("publish") is None:
                reject_run_records(context)
            else:
                return  # the run was published earlier, so its records stay
            self._state.update_record(is_dry_run=self._run.dry_run)

    def _call_with_failure_report[T](self, step: str, function: Callable[[], T]) -> T:
        try:
            return call_with_error_translation(step, self._run.spec, function)
        except GrimpError as error:
            with suppress(GrimpError):  # the first error is the one to raise
                error.report = self._write_report(step, error)
            record_error(self.create_context(), step, error)
            raise

    def _write_report(self, last_step: str, error: GrimpError | None = None) -> str:
        context = replace(self.create_context(), load_input=self.load_artifact)
        function = partial(write_report, context, self._state, last_step, error)
        return call_with_error_translation("report", self._run.spec, function)

    def _emit_event(self, event: RunEvent) -> None:
        for listener in self._listeners:
            listener.handle_event(event)


def _resolve_decisions(context: StepContext) -> ActiveDecisions:
    """Return the decisions that hold for the snapshot. Raise InputError for an invalid one."""
    spec, source, store = context.spec, context.get_input("extract").open_shards("table"), create_store(context.spec)
    guard = create_guard(context) if spec.publish.hand_edits == "adopt" else None
    edits = guard.find_edits(source, is_cleaned=False) if guard else None
    rows = store.read_rows()
    if rows is None and not (edits and len(edits.cells)):
        return ActiveDecisions(
            notes=[f"There are no decisions yet: {store.label} does not exist."] * bool(spec.decisions)
        )
    from grimp_ops.decisions.service import DecisionService  # imports pandas

    service = DecisionService(spec, source, lambda: load_detection_state(context).column_by_name)
    note = None
    if edits and len(edits.cells):
        rows, adopted_count = service.adopt_edits(edits.cells, context.run.dry_run)
        verb = "would be adopted" if context.run.dry_run else "were adopted"
        note = f"{adopted_count:,} hand edit(s) {verb} as decisions in {store.label}." if adopted_count else None
    decisions = service.resolve_rows(rows, is_read_only=context.run.dry_run)
    active = service.select_active(decisions, is_whole_table=context.run.window is None)
    return active.model_copy(update={"adoption_note": note})
