"""One asset for each step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import dagster as dg

from grimp_ops.dagster.execution import StepExecutor, convert_errors, format_check_name, make_identifier
from grimp_ops.errors import InputError
from grimp_ops.pipeline import SHARDED_STEPS, plan_shards, run_shards
from grimp_ops.pipeline.events import LoggingListener
from grimp_ops.pipeline.orchestration import STEP_DESCRIPTIONS, SpecSource, select_steps
from grimp_ops.pipeline.steps import get_code_version
from grimp_ops.spec import Spec
from grimp_ops.validate import describe_checks
from grimp_ops.validate.checks import describe_source_checks

_OP_ARGUMENT_BY_ASSET_ARGUMENT = {"retry_policy": "retry_policy", "pool": "pool", "op_tags": "tags"}


def build_cleaning_assets(
    spec: SpecSource,
    *,
    key_prefix: str | Sequence[str] = (),
    deps: Iterable[Any] = (),
    store: str | None = None,
    until: str = "publish",
    step_args: Mapping[str, Mapping[str, Any]] | None = None,
    spread: int = 0,
    dry_run: bool = False,
    **asset_args: Any,
) -> list[dg.AssetsDefinition]:
    """Return the assets `<key_prefix>/<spec name>/<step>`, in step order.

    A spec with `tables` also gets the asset `<key_prefix>/<spec name>/tables/<table>` for each target.

    Args:
        spec: a `Spec`, or the path of its YAML file.
        deps: the assets that the source depends on.
        store: the resource key of a `StoreResource`.
        until: the last step.
        step_args: arguments of `dagster.asset` by step, such as `{"train": {"pool": "gpu"}}`.
        spread: the maximum number of dynamic outputs for each sharded step.
        dry_run: write neither the target nor the partition history.
        asset_args: arguments of `dagster.asset` for every step, such as `partitions_def` or `retry_policy`.
    """
    spec, step_args, partitions_def = Spec.load(spec), step_args or {}, asset_args.get("partitions_def")
    if isinstance(partitions_def, dg.MultiPartitionsDefinition):
        raise InputError("A partition is a time window, so partitions_def must have one dimension.")
    if partitions_def and not spec.get_partition():
        raise InputError("With a partitions_def, the spec needs 'partition': the name of the date column.")
    if spread:
        spec.require_one_table("'spread'")
    prefix = [key_prefix] if isinstance(key_prefix, str) else key_prefix or ()
    executor = StepExecutor(spec, (*prefix, make_identifier(spec.name)), store, dry_run)
    assets, upstream = [], list(deps or ())
    for step in select_steps(until, step_args):
        arguments = {
            "description": STEP_DESCRIPTIONS[step],
            "code_version": get_code_version(step),
            "group_name": make_identifier(spec.name),
            **asset_args,
            **step_args.get(step, {}),
            "key": executor.get_asset_key(step),
            "deps": upstream,
        }
        if spread and step in SHARDED_STEPS:
            assets.append(_build_sharded_asset(executor, step, spread, arguments))
        else:
            assets.append(_build_asset(executor, step, arguments))
        upstream = [executor.get_asset_key(step)]
    for name, table in spec.get_table_specs().items() if spec.tables and until == "publish" else ():
        if table.target is not None:
            key = dg.AssetKey([*executor.key_prefix, "tables", make_identifier(name)])
            arguments = {"description": f"The cleaned table {name}.", "group_name": make_identifier(spec.name)}
            assets.append(_build_target_asset(executor, name, arguments | asset_args | {"key": key, "deps": upstream}))
    return assets


def _build_target_asset(executor: StepExecutor, table_name: str, arguments: dict[str, Any]) -> dg.AssetsDefinition:
    def report_target(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult]:
        yield from executor.report_target(context.op_execution_context, table_name)

    resource_keys = executor.resource_keys
    return dg.asset(
        report_target, dagster_type=dg.Nothing, output_required=False, required_resource_keys=resource_keys, **arguments
    )


def _describe_checks(spec: Spec, step: str) -> dict[str, str]:
    describe = {"extract": describe_source_checks, "validate": describe_checks}.get(step)
    specs = spec.get_table_specs() if step == "extract" else spec.get_cleaned_specs()
    return {
        format_check_name(f"{table_name}.{name}") if spec.tables else name: description
        for table_name, table in specs.items()
        for name, description in (describe(table) if describe else {}).items()
    }


def _build_asset(executor: StepExecutor, step: str, arguments: dict[str, Any]) -> dg.AssetsDefinition:
    check_descriptions = _describe_checks(executor.spec, step)
    if step == "extract":
        field = dg.Field(bool, False, description="The difference from the earlier batches is a real change.")
        arguments = arguments | {"config_schema": {"accept_batch": field}}

    def materialize_asset(context: dg.AssetExecutionContext) -> Iterator[dg.MaterializeResult]:
        yield from executor.materialize_step(context.op_execution_context, step, check_descriptions)

    return dg.asset(
        materialize_asset,
        dagster_type=dg.Nothing,
        output_required=step != "publish",  # a dry run does not materialize `publish`
        check_specs=[
            dg.AssetCheckSpec(name, asset=arguments["key"], description=description, blocking=True)
            for name, description in check_descriptions.items()
        ],
        required_resource_keys=executor.resource_keys,
        **arguments,
    )


def _build_sharded_asset(
    executor: StepExecutor, step: str, max_groups: int, arguments: dict[str, Any]
) -> dg.AssetsDefinition:
    """Return a graph asset. Each mapping key holds a range of shards, so no value passes through an I/O manager."""
    name, arguments = executor.get_asset_key(step).to_python_identifier(), dict(arguments)
    op_arguments = {
        op_key: arguments.pop(key) for key, op_key in _OP_ARGUMENT_BY_ASSET_ARGUMENT.items() if key in arguments
    }
    op_arguments |= {"required_resource_keys": executor.resource_keys, "ins": {"after": dg.In(dg.Nothing)}}

    @dg.op(name=f"{name}_plan", out=dg.DynamicOut(dg.Nothing), **op_arguments)
    def plan_groups(context: dg.OpExecutionContext) -> Iterator[dg.DynamicOutput]:
        with convert_errors():
            run = executor.build_run(context, step)
            executor.prepare_inputs(context, step, run)
            groups = plan_shards(run, step, max_groups)
        for group in groups:
            yield dg.DynamicOutput(None, mapping_key=f"{group[0]}_to_{group[-1]}")

    @dg.op(name=f"{name}_shards", out=dg.Out(dg.Nothing), **op_arguments)
    def process_group(context: dg.OpExecutionContext) -> None:
        first_index, last_index = map(int, str(context.get_mapping_key()).split("_to_"))
        with convert_errors():
            indexes = list(range(first_index, last_index + 1))
            run_shards(executor.build_run(context, step), step, indexes, LoggingListener(context.log))

    @dg.op(name=f"{name}_finish", out=dg.Out(dg.Nothing), **op_arguments)
    def finish_step(context: dg.OpExecutionContext) -> Iterator[dg.MaterializeResult]:
        yield from executor.materialize_step(context, step)

    def compose_ops(previous: Any) -> Any:
        return finish_step(plan_groups(previous).map(process_group).collect())

    (previous_key,) = arguments.pop("deps")
    return dg.graph_asset(ins={"previous": dg.AssetIn(previous_key, dagster_type=dg.Nothing)}, **arguments)(compose_ops)
