"""The `validate` step. A failed result is stored and cached like a passing one."""

from typing import Any

from grimp_ops.data.paths import resolve_path
from grimp_ops.pipeline.steps.base import Step, StepContext, StepSummary, get_spec_settings
from grimp_ops.pipeline.steps.detect import load_detection_state
from grimp_ops.storage.artifacts import ArtifactWriter
from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.records import compute_checksum
from grimp_ops.validate import check_suite, validate_table

RESULT_FILE_NAME = "verdict.json"


class ValidateStep(Step):
    def get_cache_settings(self, context: StepContext) -> dict[str, Any]:
        suite_path = resolve_path(context.spec.expectations, context.spec) if context.spec.expectations else None
        if suite_path and not suite_path.is_file():
            check_suite(context.spec)  # raises the error for a missing suite
        spec_settings = get_spec_settings(context, "key", "fds", "columns", "fill", "detect", "gates", "partition")
        spec_settings.get("gates", {}).pop("batch", None)  # it applies to `extract`
        return spec_settings | {"suite": suite_path and compute_checksum(suite_path)}

    def build_artifact(self, context: StepContext, writer: ArtifactWriter) -> StepSummary:
        imputed, detection_state = context.get_input("impute"), load_detection_state(context)
        result = validate_table(
            source=context.get_input("extract").open_shards("table"),
            cleaned=imputed.open_shards("cleaned"),
            ledger=imputed.open_shards("ledger"),
            columns=[column for column in detection_state.columns if column.name in context.column_types],
            fds=[fd for fd in detection_state.holding_fds if context.column_types.keys() >= {*fd.left, fd.right}],
            spec=context.spec,
            quality=context.get_input("train").manifest.summary.get("quality"),
        )
        write_bytes_atomically(writer.directory / RESULT_FILE_NAME, result.model_dump_json(indent=1).encode())
        return StepSummary(passed=result.passed, checks=[check.model_dump(mode="json") for check in result.checks])
