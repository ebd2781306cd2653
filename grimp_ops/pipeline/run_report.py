"""Collects the results and artifacts of a run, and renders its report."""

from contextlib import suppress

from grimp_ops.data.paths import redact_url
from grimp_ops.errors import GrimpError
from grimp_ops.pipeline.batch_gate import read_gate_result
from grimp_ops.pipeline.results import StepResult
from grimp_ops.pipeline.steps import STEPS
from grimp_ops.pipeline.steps.base import StepContext
from grimp_ops.pipeline.steps.detect import load_detection_state
from grimp_ops.pipeline.steps.train import get_model_directory
from grimp_ops.pipeline.steps.validate import RESULT_FILE_NAME
from grimp_ops.state.run_history import RunState
from grimp_ops.storage.atomic import write_bytes_atomically


def write_report(context: StepContext, state: RunState, last_step: str, error: GrimpError | None = None) -> str:
    """Write the report of the steps up to `last_step`, which failed if `error` is given. Return its location."""
    from grimp_ops.model.base import TrainingSummary
    from grimp_ops.report import ReportInput, StepStatus, render_report
    from grimp_ops.validate import ValidationResult

    finished_steps = STEPS[: STEPS.index(last_step) + (error is None)]
    records = {step: state.read_step(step) for step in finished_steps}
    results = {step: StepResult(**record.result) for step, record in records.items() if record and record.result}
    statuses = {step: StepStatus(step, "failed" if error and step == last_step else "waiting") for step in STEPS}
    statuses |= {step: StepStatus(step, "cached" if r.cached else "ran", r.seconds) for step, r in results.items()}
    detection = training_summary = source = ledger = totals = validation_result = None
    with suppress(GrimpError):  # a missing or corrupt artifact may be the failure that is reported
        if "detect" in finished_steps:
            detection = load_detection_state(context)
        if "train" in finished_steps:
            training_summary = TrainingSummary.load(get_model_directory(context))
        if "impute" in finished_steps:
            source, ledger = (
                context.get_input("extract").open_shards("table"),
                context.get_input("impute").open_shards("ledger"),
            )
            totals = context.get_input("impute").open_shards("totals")
        if "validate" in finished_steps:
            content = context.get_input("validate").get_verified_path(RESULT_FILE_NAME).read_bytes()
            validation_result = ValidationResult.model_validate_json(content)
    gate_result = read_gate_result(state) if "extract" in finished_steps else None
    if gate_result and (validation_result or not gate_result.passed):
        later_checks = validation_result.checks if validation_result else []
        validation_result = ValidationResult(checks=[*gate_result.checks, *later_checks])
    if gate_result and not gate_result.passed:
        statuses["extract"] = StepStatus("extract", "failed")
    report_input = ReportInput(
        name=context.spec.name,
        run_id=context.run_id,
        window=str(context.run.window or ""),
        steps=list(statuses.values()),
        notes=[note for result in results.values() for note in result.notes],
        error=str(error) if error else None,
        published_target=results["publish"].target if "publish" in results else None,
        cell_values=context.spec.report.cell_values,
        columns=[c for c in detection.columns if c.name in context.column_types] if detection else (),
        fds=detection.fds if detection else (),
        formulas=detection.formulas if detection else (),
        training_summary=training_summary,
        source=source,
        ledger=ledger,
        totals=totals,
        validation_result=validation_result,
        batch_violations=gate_result.verdict.violations if gate_result else (),
    )
    path = state.directory / "report.html"
    write_bytes_atomically(path, render_report(report_input).encode())
    return redact_url(path)
