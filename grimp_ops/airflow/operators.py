"""One operator for each step, and two that distribute a step's shards over workers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, Context
from airflow.sdk.exceptions import AirflowFailException
from jinja2 import Environment, UndefinedError

from grimp_ops.airflow.base_operator import RUN_XCOM_KEY, CleaningOperator, load_spec
from grimp_ops.airflow.connections import get_database_url
from grimp_ops.airflow.partitions import TRIGGER_HINT, get_configured_partition, infer_window
from grimp_ops.data.paths import get_static_prefix, redact_url
from grimp_ops.errors import InputError, ValidationFailed
from grimp_ops.pipeline import Run, StepResult, plan_shards, run_shards, run_step
from grimp_ops.pipeline.orchestration import (
    STEP_DESCRIPTIONS,
    SpecSource,
    format_log_summary,
    format_markdown_summary,
    parse_accept_batch,
    resolve_connections,
)
from grimp_ops.spec import Database, Spec
from grimp_ops.spec.endpoints import DeltaEndpoint, IcebergEndpoint
from grimp_ops.spec.partitions import Window

if TYPE_CHECKING:
    from airflow.providers.openlineage.extractors import OperatorLineage

SUMMARY_XCOM_KEY = "summary"
# The other fields of a result grow with the column count, and are in the report.
_XCOM_FIELDS = {"run_id", "cached", "seconds", "artifact", "rows", "counts", "quality", "changes", "target", "report"}


def target_asset(spec: SpecSource, table: str | None = None) -> Asset:
    """Return the asset that `publish` updates, for the `schedule` of another Dag. `table` is an entry of `tables`."""
    target = Spec.load(spec).select_table(table, "the argument 'table'").target
    if target is None:
        raise InputError("The spec has no 'target', so it has no asset.")
    if isinstance(target, Database):
        # Providers validate URIs of their own schemes, such as postgres://, against details of the connection.
        scheme, _, address = target.address.rpartition("://")
        name = f"{target.connection}/{target.table}" if target.connection else target.label
        return Asset(name=name, uri=f"x-{scheme or 'database'}://{address}/{target.table}")
    if isinstance(target, IcebergEndpoint):
        return Asset(name=target.label, uri=f"x-iceberg://{target.address.rpartition('://')[2]}/{target.iceberg}")
    static_prefix = get_static_prefix(target.delta if isinstance(target, DeltaEndpoint) else target)
    return Asset(redact_url(static_prefix) if "://" in static_prefix else Path(static_prefix).absolute().as_uri())


class StepOperator(CleaningOperator):
    step: str

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.doc_md = self.doc_md or STEP_DESCRIPTIONS[self.step]
        self._executed_spec: Spec | None = None
        self._result: StepResult | None = None

    def execute_run(self, run: Run, context: Context) -> dict[str, Any]:
        self._executed_spec = run.spec
        try:
            self._result = result = run_step(run, self.step)
        except ValidationFailed as error:
            self._result = error.result
            raise
        self.log.info("%s", format_log_summary(result))
        self._record_report(run, result.report)
        self._push_metadata(run, result, context)
        return result.model_dump(mode="json", include=_XCOM_FIELDS, exclude_none=True)

    def _push_metadata(self, run: Run, result: StepResult, context: Context) -> None:
        """Write the XComs and asset events that downstream tasks and Dags read."""

    def get_openlineage_facets_on_start(self) -> OperatorLineage:
        return self._build_lineage(has_failed=False)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> OperatorLineage:
        return self._build_lineage(has_failed=False)

    def get_openlineage_facets_on_failure(self, task_instance: Any) -> OperatorLineage:
        return self._build_lineage(has_failed=True)

    def _build_lineage(self, has_failed: bool) -> OperatorLineage:
        from grimp_ops.airflow.lineage import build_lineage

        spec = self._executed_spec or resolve_connections(load_spec(self.spec, self.overrides or {}), get_database_url)
        is_skipped = self.is_dry_run or (self._result is not None and self._result.target is None)
        return build_lineage(spec, self._result, is_published=self.step == "publish" and not (has_failed or is_skipped))


class ExtractOperator(StepOperator):
    """Starts a run. With `whole_table`, it reads all partitions.

    With `accept_batch`, or in a Dag run with the configuration `{"accept_batch": true}`, a batch that fails the batch
    gate passes as a real change.
    """

    step = "extract"
    starts_run = True
    template_fields: Sequence[str] = (*CleaningOperator.template_fields, "accept_batch")

    def __init__(self, *, whole_table: bool = False, accept_batch: bool | str = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.whole_table = whole_table
        self.accept_batch = accept_batch

    def _build_run(self, context: Context) -> Run:
        accept_batch = parse_accept_batch((context["dag_run"].conf or {}).get("accept_batch", self.accept_batch))
        return replace(super()._build_run(context), accept_batch=accept_batch)

    def render_template_fields(self, context: Context, jinja_env: Environment | None = None) -> None:
        try:
            self.render_template(self.partition, context, jinja_env)
        except UndefinedError as error:  # a manually triggered run may have no `ds`
            self.partition = get_configured_partition(context)
            if not self.partition:
                raise AirflowFailException(f"This run has no partition: {error}. {TRIGGER_HINT}.") from None
        super().render_template_fields(context, jinja_env)

    def _identify_run(self, spec: Spec, context: Context) -> tuple[str | None, Window | None]:
        # Each try has its own task instance id, so a cleared `extract` reads the source again. Downstream tasks
        # read the run id from XCom, so their retries use the same snapshot.
        run_id = self.run_id or f"{context['run_id']}/{context['ti'].id}"
        if self.whole_table:
            return run_id, None
        window = self._get_explicit_window(spec, context)
        partition = spec.get_partition()
        return run_id, window or (infer_window(context, partition) if partition else None)

    def _push_metadata(self, run: Run, result: StepResult, context: Context) -> None:
        context["ti"].xcom_push(RUN_XCOM_KEY, {"run_id": run.run_id, "partition": run.window and str(run.window)})


class DetectOperator(StepOperator):
    step = "detect"


class GraphOperator(StepOperator):
    step = "graph"


class TrainOperator(StepOperator):
    step = "train"


class ImputeOperator(StepOperator):
    step = "impute"


class ValidateOperator(StepOperator):
    step = "validate"

    def _push_metadata(self, run: Run, result: StepResult, context: Context) -> None:
        context["ti"].xcom_push(SUMMARY_XCOM_KEY, format_markdown_summary(result))


class PublishOperator(StepOperator):
    """Its `outlets` default to the asset of each target. A dry run has none."""

    step = "publish"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.is_dry_run:
            self.outlets = []
        elif not self.outlets and (spec := self._load_static_spec("target", "tables")):
            self.outlets = [target_asset(table) for table in spec.get_table_specs().values() if table.target]

    def _push_metadata(self, run: Run, result: StepResult, context: Context) -> None:
        # Connections are still unresolved in the spec that the outlets came from.
        static_spec = self._load_static_spec("tables") if result.tables else None
        specs = static_spec.get_cleaned_specs() if static_spec else {}
        name_by_uri = {target_asset(spec).uri: name for name, spec in specs.items() if spec.target}
        for outlet in self.outlets:
            if isinstance(outlet, Asset):
                name = name_by_uri.get(outlet.uri)
                own, window = (
                    (result.tables[name], specs[name].partition and run.window) if name else (result, run.window)
                )
                extra = {"rows": own.rows, **own.counts, "unchanged": own.cached}
                context["outlet_events"][outlet].extra = extra | ({"partition": str(window)} if window else {})


class PlanShardsOperator(CleaningOperator):
    """Prepares `step`, and returns the indexes of its unprocessed shards in at most `max_groups` groups."""

    def __init__(self, *, step: str, max_groups: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.step = step
        self.max_groups = max_groups

    def execute_run(self, run: Run, context: Context) -> list[list[int]]:
        return plan_shards(run, self.step, self.max_groups)


class RunShardsOperator(CleaningOperator):
    """Processes one group of shards. Expand `shards` over the output of a `PlanShardsOperator`."""

    template_fields: Sequence[str] = (*CleaningOperator.template_fields, "shards")
    operator_extra_links = ()

    def __init__(self, *, step: str, shards: list[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.step = step
        self.shards = shards

    def execute_run(self, run: Run, context: Context) -> None:
        run_shards(run, self.step, self.shards)
        self.log.info("%s: processed the shards %s.", self.step, self.shards)
