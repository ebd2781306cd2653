"""`detect`: fit the detectors to the snapshot and a sample of its history, then mask the errors of each shard."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from grimp_ops.data.shards import Shards, read_parquet, write_parquet
from grimp_ops.pipeline.steps.base import ShardedStep, ShardProcessor, StepContext, StepSummary, get_spec_settings
from grimp_ops.pipeline.steps.linked_rows import LinkedRows
from grimp_ops.state.model_registry import ModelPlan
from grimp_ops.storage.artifacts import ArtifactWriter

if TYPE_CHECKING:
    from grimp_ops.detect.state import DetectionState

STATE_DIRECTORY_NAME = "findings"
_EARLIER_ISSUES_FILE = "earlier_issues.parquet"
_MAX_HISTORY_BATCH_ROW_COUNT = 250_000  # heuristic: a larger batch is evidence enough on its own


class DetectStep(ShardedStep):
    def get_cache_settings(self, context: StepContext) -> dict[str, Any]:
        settings = get_detection_settings(context) | LinkedRows(context).get_detection_settings()
        if plan := _get_history_plan(context):
            records = [*plan.partitions, *plan.overlapping_partitions]
            settings["history"] = [plan.window, plan.schema_change.incomparable, [r.detect_artifact for r in records]]
        return settings | {"column_profiles": context.column_profiles}

    def check_preconditions(self, context: StepContext) -> None:
        context.spec.check_columns(list(context.get_input("extract").manifest.summary["column_types"]))

    def prepare_shards(self, context: StepContext, writer: ArtifactWriter) -> None:
        from grimp_ops.detect.engine import fit_detectors
        from grimp_ops.profile.column import ColumnProfile

        profiles = [ColumnProfile.model_validate(fields) for fields in context.column_profiles]
        rows = LinkedRows(context)
        batch = fitted_rows = rows.open_shards()
        if plan := _get_history_plan(context):
            from grimp_ops.pipeline.steps.detection_history import collect_earlier_issues, sample_history_rows

            if len(history_rows := sample_history_rows(context, plan, batch)):
                fitted_rows = Shards([history_rows, *batch])
            if earlier_issues := collect_earlier_issues(context, plan, batch):
                write_parquet(earlier_issues, writer.directory / _EARLIER_ISSUES_FILE)
        fit_detectors(fitted_rows, rows.spec, writer.directory / STATE_DIRECTORY_NAME, profiles)

    def create_shard_processor(self, context: StepContext, writer: ArtifactWriter) -> ShardProcessor:
        from grimp_ops.detect.engine import detect_issues
        from grimp_ops.detect.state import DetectionState
        from grimp_ops.pipeline.steps.detection_history import restore_earlier_issues

        issues_path = writer.directory / _EARLIER_ISSUES_FILE
        earlier_issues = read_parquet(issues_path) if _get_history_plan(context) and issues_path.exists() else None
        source, state = context.get_input("extract"), DetectionState.load(writer.directory / STATE_DIRECTORY_NAME)
        rows = LinkedRows(context)

        def process_shard(index: int) -> dict[str, pa.Table]:
            first_row = source.details["first_rows"][index]
            shard = rows.read_shard(index)
            masked, issues = detect_issues(shard, first_row, state, rows.spec)
            if earlier_issues:
                own_names = list(context.column_types)
                masked, issues = restore_earlier_issues(shard, first_row, masked, issues, earlier_issues, own_names)
            return {"masked": masked, "suspects": issues}

        return process_shard

    def build_artifact(self, context: StepContext, writer: ArtifactWriter) -> StepSummary:
        from grimp_ops.detect.state import DetectionState

        state, notes = DetectionState.load(writer.directory / STATE_DIRECTORY_NAME), []
        for measured in (measured for measured in state.fds if measured.is_declared):
            subject = f"The declared FD '{measured.fd}'"
            if not measured.holds:
                notes.append(f"{subject} does not hold in this table (strength {measured.strength:.2f}).")
            elif measured.exception_count:
                notes.append(
                    f"{subject} is not exact: {measured.exception_count:,} row(s) are kept as valid exceptions."
                )
        for formula in (f for f in state.formulas if f.is_declared and f.row_count and not f.holds):
            notes.append(f"The declared formula '{formula}' holds in only {formula.strength:.0%} of the rows.")
        counts = {"suspects": writer.open_shards("suspects").num_rows, "fds": len(state.holding_fds)}
        return StepSummary(counts=counts, notes=notes)


def get_detection_settings(context: StepContext) -> dict[str, Any]:
    return get_spec_settings(context, "key", "fds", "formulas", "columns", "detect", "file", "partition")


def _get_history_plan(context: StepContext) -> ModelPlan | None:
    """Return the model plan if detection uses the history that it names."""
    plan, row_count = context.model_plan, context.get_input("extract").manifest.summary["rows"]
    has_history = plan and plan.window and (plan.partitions or plan.overlapping_partitions)
    return plan if has_history and 0 < row_count <= _MAX_HISTORY_BATCH_ROW_COUNT else None


def load_detection_state(context: StepContext) -> DetectionState:
    from grimp_ops.detect.state import DetectionState

    return DetectionState.load(context.get_input("detect").get_verified_path(STATE_DIRECTORY_NAME))
