"""Runs a step inside a Dagster op, and converts its result and errors to Dagster's types."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dagster as dg

from grimp_ops.errors import GrimpError, TransientError, ValidationFailed
from grimp_ops.pipeline import STEPS, Run, StepResult, read_table_result, run_step
from grimp_ops.pipeline.events import LoggingListener
from grimp_ops.pipeline.orchestration import (
    format_log_summary,
    format_markdown_summary,
    get_connection_ids,
    merge_partition_keys,
    parse_accept_batch,
    resolve_connections,
)
from grimp_ops.spec import Spec
from grimp_ops.spec.partitions import Window

HAND_EDITS_TAG = "grimp_ops/hand_edits"  # of a run: "adopt" or "discard"
_WINDOW_METADATA_KEY = "window"
ACCEPT_BATCH_TAG = "accept_batch"


def make_identifier(name: str) -> str:
    return re.sub("[^A-Za-z0-9_]", "_", name)


def format_check_name(name: str) -> str:
    """The checks of a spec with `tables` are named `table.check`, and Dagster allows no dot."""
    return make_identifier(name) if "." in name else name


@dataclass(frozen=True)
class StepExecutor:
    """Executes the steps for the assets of one `build_cleaning_assets` call."""

    spec: Spec
    key_prefix: tuple[str, ...]
    store_resource_key: str | None
    is_dry_run: bool

    @property
    def resource_keys(self) -> set[str]:
        connection_keys = map(make_identifier, get_connection_ids(self.spec).values())
        return {*connection_keys, *filter(None, [self.store_resource_key])}

    def get_asset_key(self, step: str) -> dg.AssetKey:
        return dg.AssetKey([*self.key_prefix, step])

    def build_run(self, context: dg.OpExecutionContext, step: str) -> Run:
        resources = context.resources.original_resource_dict
        spec = resolve_connections(self.spec, lambda name: resources[make_identifier(name)].url)
        spec = spec.replace_hand_edits(context.run.tags.get(HAND_EDITS_TAG))
        if self.store_resource_key:
            spec = resources[self.store_resource_key].configure_spec(spec)
        extract_run_id = context.run_id if step == "extract" else self._find_extract_run_id(context)
        run_id = extract_run_id and "/".join([extract_run_id, *self.key_prefix])
        is_configured = step == "extract" and context.op_config["accept_batch"]
        accept_batch = is_configured or parse_accept_batch(context.run.tags.get(ACCEPT_BATCH_TAG, False))
        return Run(spec, run_id, _get_window(context), self.is_dry_run, accept_batch)

    def prepare_inputs(self, context: dg.OpExecutionContext, step: str, run: Run) -> None:
        """Run the steps before `step` if they were materialized for another range of partitions.

        Artifacts belong to one window, whereas Dagster treats a range as equivalent to its single partitions.
        """
        earlier_steps = STEPS[: STEPS.index(step)]
        record = self._fetch_latest_record(context, earlier_steps[-1]) if run.window and earlier_steps else None
        if record is None or record.asset_materialization is None:
            return
        if record.asset_materialization.metadata.get(_WINDOW_METADATA_KEY) != dg.MetadataValue.text(str(run.window)):
            context.log.info(f"The inputs of {step!r} cover another window. Building them for {run.window}.")
            for earlier_step in earlier_steps:
                context.log.info(format_log_summary(run_step(run, earlier_step, LoggingListener(context.log))))

    def materialize_step(
        self, context: dg.OpExecutionContext, step: str, check_names: Collection[str] = ()
    ) -> Iterator[dg.MaterializeResult]:
        """Run `step`. A failed validation is materialized before the op fails, so that its checks are recorded."""
        with convert_errors():
            run, validation_error = self.build_run(context, step), None
            self.prepare_inputs(context, step, run)
            try:
                result = run_step(run, step, LoggingListener(context.log))
            except ValidationFailed as error:
                result, validation_error = error.result, error
            context.log.info(format_log_summary(result))
            if result.artifact:
                yield dg.MaterializeResult(
                    metadata=_build_metadata(result, run.window),
                    data_version=dg.DataVersion(result.digest),
                    check_results=_build_check_results(result, self.get_asset_key(step), check_names),
                )
            if validation_error:
                raise validation_error

    def report_target(self, context: dg.OpExecutionContext, table_name: str) -> Iterator[dg.MaterializeResult]:
        """Report what `publish` has written for the entry `table_name` of `tables`."""
        with convert_errors():
            run = self.build_run(context, "publish")
            result = read_table_result(run, table_name, "publish")
        if result.artifact:
            window = run.window if run.spec.get_table_specs()[table_name].partition else None
            yield dg.MaterializeResult(
                metadata=_build_metadata(result, window), data_version=dg.DataVersion(result.digest)
            )

    def _find_extract_run_id(self, context: dg.OpExecutionContext) -> str | None:
        """Return the Dagster run that materialized `extract`: this one, an ancestor, or else the latest."""
        instance, extract_key = context.instance, self.get_asset_key("extract")
        run: dg.DagsterRun | None = context.run
        while run:
            events = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION)
            if any(event.dagster_event and event.dagster_event.asset_key == extract_key for event in events):
                return run.run_id
            run = instance.get_run_by_id(run.parent_run_id) if run.parent_run_id else None
        record = self._fetch_latest_record(context, "extract")
        return record.run_id if record else None

    def _fetch_latest_record(self, context: dg.OpExecutionContext, step: str) -> dg.EventLogRecord | None:
        """Return the latest materialization of `step` for any of the run's partitions."""
        partition_keys = context.partition_keys if _is_partitioned(context) else None
        records_filter = dg.AssetRecordsFilter(self.get_asset_key(step), partition_keys)
        return next(iter(context.instance.fetch_materializations(records_filter, limit=1).records), None)


@contextmanager
def convert_errors() -> Iterator[None]:
    """Raise a `GrimpError` as a `dagster.Failure`, which allows retries only for a `TransientError`."""
    try:
        yield
    except GrimpError as error:
        metadata = {"report": dg.MetadataValue.path(error.report)} if error.report else {}
        raise dg.Failure(str(error), metadata, allow_retries=isinstance(error, TransientError)) from None


def _is_partitioned(context: dg.OpExecutionContext) -> bool:
    has_keys = context.has_partition_key or context.has_partition_key_range
    return has_keys and context.assets_def.partitions_def is not None


def _get_window(context: dg.OpExecutionContext) -> Window | None:
    if not _is_partitioned(context):
        return None
    if isinstance(context.assets_def.partitions_def, dg.TimeWindowPartitionsDefinition):
        return Window(*context.partition_time_window)
    return merge_partition_keys(context.partition_keys, "Materialize each in its own run.")


def _build_metadata(result: StepResult, window: Window | None) -> dict[str, Any]:
    columns = [dg.TableColumn(name, type=column_type) for name, column_type in result.column_types.items()]
    paths = {"report": result.report, "artifact": result.artifact, "changes": result.changes}
    metadata = {
        "dagster/partition_row_count" if window else "dagster/row_count": result.rows,
        "dagster/column_schema": dg.TableSchema(columns),
        "summary": dg.MetadataValue.md(format_markdown_summary(result)),
        **result.counts,
        "quality": result.quality,
        "cached": result.cached,
        "target": result.target,
        _WINDOW_METADATA_KEY: window and str(window),
        **{name: dg.MetadataValue.path(path) for name, path in paths.items() if path},
    }
    return {name: value for name, value in metadata.items() if value is not None}


def _build_check_results(
    result: StepResult, asset_key: dg.AssetKey, check_names: Collection[str]
) -> list[dg.AssetCheckResult]:
    """Return the results of `check_names`. A check added since the definitions loaded can still fail the step."""
    return [
        dg.AssetCheckResult(
            asset_key=asset_key,
            check_name=format_check_name(check["name"]),
            passed=check["passed"],
            description=check["detail"] or None,
            metadata={name: check[name] for name in ("column", "unexpected") if check[name] is not None},
        )
        for check in result.checks
        if format_check_name(check["name"]) in check_names
    ]
