"""The runner's uses of the batch gate: judging the snapshot of a run, and adding its profiles to the history."""

from grimp_ops.connectors.base import create_destination
from grimp_ops.data.paths import resolve_path
from grimp_ops.data.shards import Shards
from grimp_ops.errors import ValidationFailed
from grimp_ops.gate.records import BatchProfile, BatchVerdict
from grimp_ops.gate.store import HISTORY_PROFILE_COUNT, BatchProfileStore
from grimp_ops.pipeline.results import StepResult
from grimp_ops.pipeline.steps.base import StepContext, get_spec_settings
from grimp_ops.spec import Spec
from grimp_ops.state.run_history import RunState
from grimp_ops.storage.records import Record, compute_checksum, compute_digest, read_record, write_record
from grimp_ops.validate import CheckResult, ValidationResult
from grimp_ops.validate.checks import BATCH_CHECK_NAME, check_source_suite, run_source_suite

_RESULT_FILE = "batch_gate.json"
_MAX_VIOLATIONS_IN_DETAIL = 4  # keeps an error message readable; the report has the others
_ACCEPT_HINT = "If the change is real, run again with --accept-batch (accept_batch in Python, Airflow and Dagster)."


class GateResult(Record):
    """The checks of one run's snapshot. It is stored with the run, because it depends on the history at that time."""

    input_digest: str
    verdict: BatchVerdict
    checks: list[CheckResult]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def read_gate_result(state: RunState) -> GateResult | None:
    return read_record(state.directory / _RESULT_FILE, GateResult)


def resolve_gate_result(context: StepContext, state: RunState) -> GateResult:
    """Return the stored result if it passed, so that all steps of a run agree. Otherwise, judge the snapshot."""
    input_digest, result = _compute_input_digest(context), read_gate_result(state)
    if result and result.input_digest == input_digest and result.passed:
        return result
    source, spec = context.get_input("extract").open_shards("table"), context.spec
    verdict = _judge_snapshot(context, source) if spec.gates.batch else BatchVerdict()
    verdict.is_overridden = bool(verdict.violations) and context.run.accept_batch
    checks = [_build_check_result(verdict)] if spec.gates.batch else []
    result = GateResult(input_digest=input_digest, verdict=verdict, checks=checks + run_source_suite(source, spec))
    write_record(state.directory / _RESULT_FILE, result)
    return result


def raise_if_rejected(gate_result: GateResult, context: StepContext, step: str) -> None:
    """Stop a `step` that is started on its own, after `extract` has failed."""
    if not gate_result.passed:
        error = ValidationFailed(ValidationResult(checks=gate_result.checks).message)
        error.result = StepResult(name=step, run_id=context.run_id, **context.get_input("extract").manifest.summary)
        add_gate_checks(error.result, gate_result)
        raise error


def add_gate_checks(result: StepResult, gate_result: GateResult) -> None:
    result.checks = [*(check.model_dump(mode="json") for check in gate_result.checks), *result.checks]
    result.passed &= gate_result.passed
    if result.name == "extract" and not gate_result.passed:
        result.notes = []  # they describe how the rows would be cleaned
    elif result.name == "extract" and gate_result.verdict.is_overridden:
        result.notes.append(gate_result.checks[0].detail)


def update_batch_history(context: StepContext, gate_result: GateResult, result: StepResult, is_dry_run: bool) -> None:
    """Add the profiles once the batch is published. Without a target, the pipeline may end with `train`."""
    store, snapshot_digest = BatchProfileStore(context.store), _compute_snapshot_digest(context)
    is_final_step = result.name == "publish" or (result.name == "train" and context.spec.target is None)
    if result.name == "validate" and not result.passed and context.spec.target is None:
        store.delete_run_profiles(context.run_id, snapshot_digest)
    elif is_final_step and result.passed and not is_dry_run:
        is_stored = store.has_snapshot(snapshot_digest, is_whole_table=context.run.window is None)
        store.add_profiles([] if is_stored else gate_result.verdict.profiles, context.run_id, snapshot_digest)


def _compute_snapshot_digest(context: StepContext) -> str:
    return compute_digest([context.get_input("extract").digest, context.run.window])


def _compute_input_digest(context: StepContext) -> str:
    spec = context.spec
    check_source_suite(spec)
    suite_checksum = spec.source_expectations and compute_checksum(resolve_path(spec.source_expectations, spec))
    settings = get_spec_settings(context, "columns"), spec.gates.batch, spec.publish.allow_empty, suite_checksum
    return compute_digest([_compute_snapshot_digest(context), settings])


def _judge_snapshot(context: StepContext, source: Shards) -> BatchVerdict:
    store, spec, window = BatchProfileStore(context.store), context.spec, context.run.window
    if store.has_snapshot(_compute_snapshot_digest(context), is_whole_table=window is None):
        return BatchVerdict(is_unchanged=True)

    from grimp_ops.gate.judge import MIN_JUDGED_ROW_COUNT, compare_partitions, judge_profiles
    from grimp_ops.gate.profiling import MAX_PARTITION_COUNT, profile_latest_days, profile_whole_table, profile_window

    if window:
        profiles = profile_window(source, spec, window, store.select_duration_seconds())
    else:
        profiles = [profile_whole_table(source, spec, context.started_at)]
    target_label = None if spec.target is None or window else create_destination(spec, None).label
    for profile in profiles:
        profile.target = target_label
    accepted = [profile for profile in store.read_history(profiles) if _is_same_table(profile, profiles[0], spec)]
    verdict = judge_profiles(profiles, accepted, spec)
    if window is None and spec.partition and source.num_rows:
        # The latest days are the history of the partitioned runs that follow. A first run also judges earlier days.
        judged_day_count = 0 if accepted else min(source.num_rows // MIN_JUDGED_ROW_COUNT, MAX_PARTITION_COUNT)
        days = profile_latest_days(source, spec, max(judged_day_count, HISTORY_PROFILE_COUNT))
        verdict.profiles += days[-HISTORY_PROFILE_COUNT:]
        verdict.violations += [] if accepted else compare_partitions(days, spec)
    return verdict


def _is_same_table(accepted: BatchProfile, profile: BatchProfile, spec: Spec) -> bool:
    """Calls of `clean` without a `name` share one pipeline name in a workdir, even if they clean unrelated tables."""
    if spec.name != Spec.model_fields["name"].default or not profile.is_whole_table:
        return True
    if profile.target and profile.target == accepted.target:
        return True
    shared_names = accepted.columns.keys() & profile.columns.keys()
    return not profile.row_count or 2 * len(shared_names) >= len(accepted.columns)


def _build_check_result(verdict: BatchVerdict) -> CheckResult:
    column_name = next((violation.column for violation in verdict.violations if violation.column), None)
    detail = _describe_verdict(verdict)
    return CheckResult(name=BATCH_CHECK_NAME, passed=verdict.passed, built_in=True, column=column_name, detail=detail)


def _describe_verdict(verdict: BatchVerdict) -> str:
    if verdict.is_unchanged:
        return "These rows were accepted before."
    if not verdict.violations:
        count = verdict.history_count
        return f"It is within the limits from {count} accepted batch(es)." if count else "There is no earlier batch."
    is_backfill = len(verdict.profiles) > 1 and not (verdict.profiles[0].is_whole_table and verdict.history_count)
    details = [f"{item.partition}: {item.detail}" if is_backfill else item.detail for item in verdict.violations]
    if len(details) > _MAX_VIOLATIONS_IN_DETAIL:
        details[_MAX_VIOLATIONS_IN_DETAIL:] = ["The report has more."]
    text = " ".join(details)
    return f"The batch is accepted as a real change. {text}" if verdict.is_overridden else f"{text} {_ACCEPT_HINT}"
