"""The runner's two uses of the model registry: resolving the plan of a run, and registering its partition."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import is_text_type
from grimp_ops.errors import InputError
from grimp_ops.pipeline.steps import get_code_version
from grimp_ops.pipeline.steps.base import StepContext, get_spec_settings
from grimp_ops.pipeline.steps.detect import get_detection_settings
from grimp_ops.pipeline.steps.retraining import compute_settings_digest, get_training_settings
from grimp_ops.pipeline.steps.train import (
    MODEL_PLAN_FILE,
    TrainDetails,
    verify_dependencies,
)
from grimp_ops.spec import Spec
from grimp_ops.state.model_registry import (
    ModelMetadata,
    ModelPlan,
    ModelRegistry,
    PartitionRecord,
    PartitionStatus,
    SchemaChange,
    derive_model_id,
    find_latest_model,
    is_retraining_disabled,
    is_same_type_family,
    open_planned_model,
    open_upstream_store,
    select_history,
    select_usable_records,
)
from grimp_ops.storage.artifacts import ArtifactStore
from grimp_ops.storage.records import compute_digest, read_record

if TYPE_CHECKING:
    from grimp_ops.profile.column import ColumnProfile

# Heuristic limits of the schema comparison.
_SAMPLE_ROW_COUNT = 10_000
_MIN_RETYPED_VALUE_COUNT = 20
_MIN_PARSED_FRACTION = 0.5  # of the distinct values of a text column that the model reads as numbers or dates


def compute_input_digest(context: StepContext) -> str:
    """Hash the snapshot and the settings that a model plan depends on."""
    settings = get_training_settings(context), get_spec_settings(context, "columns", "detect", "file", "retrain")
    return compute_digest(
        [context.get_input("extract").digest, context.run.window, settings, get_code_version("train")]
    )


def resolve_model_plan(context: StepContext, input_digest: str, changed_columns: list[str]) -> ModelPlan:
    """Select the model and the history partitions for the snapshot of `context`.

    `changed_columns` have another scale or meaning than in the history.
    """
    spec = context.spec
    records = ModelRegistry(context.store).list_current_records(spec.retrain, input_digest)
    records = select_usable_records(records, include_candidates=not spec.target)
    upstream_model = _find_upstream_model(spec)
    # A rerun on unchanged rows uses the plan of the first run, and so gives the same result.
    earlier_plan = _find_earlier_plan(context.store, records, input_digest)
    if earlier_plan and earlier_plan.upstream_model_artifact == upstream_model:
        return earlier_plan

    from grimp_ops.profile.partition_bounds import compute_time_interval, profile_partition_column

    sample, window = (
        context.get_input("extract").open_shards("table").sample_rows(_SAMPLE_ROW_COUNT),
        context.run.window,
    )
    interval = compute_time_interval(window, profile_partition_column(sample, spec), spec) if window else None
    partitions = [
        record
        for record in select_history(records, spec.retrain)
        if record.partition_column == _get_partition_column(spec) and not record.is_replaced_by(interval)
    ]
    plan = ModelPlan(
        input_digest=input_digest, window=interval, partitions=partitions, upstream_model_artifact=upstream_model
    )
    plan.schema_change = SchemaChange(changed=changed_columns)
    plan.overlapping_partitions = [
        record
        for record in select_history(records, spec.retrain)
        if interval and record.overlaps(interval) and record.detect_settings_digest == _hash_detect_settings(context)
    ]
    if record := _select_model_record(records, spec.retrain.pinned, upstream_model):
        plan.model_artifact, plan.model_created_at = record.model_artifact, record.model_created_at
    if artifact := open_planned_model(plan, context.store, spec):
        metadata = ModelMetadata.load_from_artifact(artifact)
        plan.schema_change = change = _compare_schema(context, metadata, sample)
        change.changed = changed_columns
        if is_retraining_disabled(spec.retrain):
            _check_schema_compatible(metadata, change)
        if is_retraining_disabled(spec.retrain) or metadata.settings_digest == compute_settings_digest(context):
            outdated_names = change.retyped if is_retraining_disabled(spec.retrain) else change.incomparable
            plan.column_profiles = [
                fields for fields in metadata.column_profiles if fields["name"] not in outdated_names
            ]
    return plan


def register_partition(context: StepContext, status: PartitionStatus) -> None:
    """Append `status` for the snapshot of `context`. A rerun of a partition in the history appends nothing."""
    new_record = _build_record(context, status)
    if not new_record.row_count:
        return
    registry = ModelRegistry(context.store)
    records = registry.list_current_records(context.spec.retrain, new_record.input_digest)
    equal_records = [record for record in records if _get_identity(record) == _get_identity(new_record)]
    # A run that trains a withdrawn model again makes it the current one.
    equal_records = [record for record in equal_records if not record.is_model_withdrawn]
    candidates = [record for record in equal_records if record.status == PartitionStatus.CANDIDATE]
    if candidates and status != PartitionStatus.CANDIDATE:
        for record in candidates:
            registry.append_status(record, status)
    elif not equal_records or not any(r in equal_records for r in select_history(records, context.spec.retrain)):
        registry.append_record(new_record)


def reject_run_records(context: StepContext) -> None:
    """Reject the records that the run of `context` added, so that no later run uses them."""
    registry, identity = ModelRegistry(context.store), _get_identity(_build_record(context, PartitionStatus.REJECTED))
    for record in select_usable_records(registry.list_records(), include_candidates=True):
        if record.run_id == context.run_id and _get_identity(record) == identity:
            registry.append_status(record, PartitionStatus.REJECTED)


def _build_record(context: StepContext, status: PartitionStatus) -> PartitionRecord:
    now, train_artifact = datetime.now(UTC), context.get_input("train")
    plan = context.model_plan or ModelPlan(input_digest=compute_input_digest(context))
    details = TrainDetails(**train_artifact.details)
    return PartitionRecord(
        record_id=uuid4().hex,
        status=status,
        input_digest=plan.input_digest,
        run_id=context.run_id,
        recorded_at=now,
        partition_column=_get_partition_column(context.spec),
        window=plan.window,
        intervals=details.intervals,
        row_count=context.get_input("extract").manifest.summary["rows"],
        retyped_columns=plan.schema_change.incomparable,
        extract_artifact=context.get_input("extract").name,
        detect_settings_digest=_hash_detect_settings(context),
        detect_artifact=context.get_input("detect").name,
        graph_artifact=context.get_input("graph").name,
        train_artifact=train_artifact.name,
        counted_row_count=details.counted_row_count,
        quality=details.quality,
        model_artifact=details.model_artifact or train_artifact.name,
        model_id=details.model_id,
        model_created_at=plan.model_created_at if details.model_artifact and plan.model_created_at else now,
    )


def _hash_detect_settings(context: StepContext) -> str:
    return compute_digest([get_detection_settings(context), get_code_version("detect")])


def _get_identity(record: PartitionRecord) -> tuple[str, ...]:
    return record.input_digest, record.detect_artifact, record.train_artifact


def _get_partition_column(spec: Spec) -> str | None:
    return spec.partition.column if spec.partition else None


def _find_upstream_model(spec: Spec) -> str | None:
    if spec.retrain.use is None:
        return None
    records = ModelRegistry(open_upstream_store(spec)).list_current_records(spec.retrain)
    record = find_latest_model(select_usable_records(records, include_candidates=True))
    if record is None:
        raise InputError(
            f"The pipeline {spec.retrain.use!r}, named in 'retrain.use', has no model in this workdir. "
            "Run it first, at least up to its step 'train'."
        )
    return record.model_artifact


def _find_earlier_plan(store: ArtifactStore, records: list[PartitionRecord], input_digest: str) -> ModelPlan | None:
    name = next(
        (r.train_artifact for r in records if r.input_digest == input_digest and not r.is_model_withdrawn), None
    )
    artifact = store.open_verified_artifact(name)
    if artifact is None or not verify_dependencies(store, artifact):
        return None
    return read_record(artifact.directory / MODEL_PLAN_FILE, ModelPlan)


def _select_model_record(
    records: list[PartitionRecord], pinned: bool | str, upstream_model: str | None
) -> PartitionRecord | None:
    record_by_model_id = {record.model_id: record for record in reversed(records)}
    if upstream_model:  # the local copy, if an earlier run has made one
        return record_by_model_id.get(derive_model_id(upstream_model))
    if not isinstance(pinned, str):
        return find_latest_model(records)
    if pinned not in record_by_model_id:
        model_ids = ", ".join(record_by_model_id) or "none"
        raise InputError(f"There is no model {pinned!r} to pin. This pipeline has: {model_ids}.")
    return record_by_model_id[pinned]


def _compare_schema(context: StepContext, metadata: ModelMetadata, sample: pa.Table) -> SchemaChange:
    from grimp_ops.profile.column import ColumnProfile

    old_types, new_types = metadata.column_types, context.column_types
    columns = [
        ColumnProfile.model_validate(fields) for fields in metadata.column_profiles if fields["name"] in new_types
    ]
    return SchemaChange(
        added=[name for name in new_types if name not in old_types],
        removed=[name for name in old_types if name not in new_types],
        retyped=[c.name for c in columns if _is_retyped(c, old_types[c.name], new_types[c.name], sample[c.name])],
    )


def _is_retyped(column: ColumnProfile, old_type: str, new_type: str, cells: pa.ChunkedArray) -> bool:
    values = cells.drop_null()
    if not is_same_type_family(old_type, new_type):
        return len(values) > 0  # a source that infers types cannot infer one for an all-null column
    if not (is_text_type(cells.type) and column.is_continuous):
        return False
    # Every column of a CSV file is text, so only its values show that it no longer holds numbers or dates.
    is_parsed = ~np.isnan(column.to_numbers(values.unique()))
    has_enough_values = len(values) >= _MIN_RETYPED_VALUE_COUNT and len(is_parsed) > 1
    return has_enough_values and bool(is_parsed.mean() < _MIN_PARSED_FRACTION)


def _check_schema_compatible(metadata: ModelMetadata, change: SchemaChange) -> None:
    problems = [f"{name!r} was removed" for name in change.removed]
    problems += [f"{name!r} has another type" for name in change.retyped]
    if problems:
        raise InputError(
            f"The model {metadata.model_id} was trained on other columns: {', '.join(problems)}. 'retrain.pinned' or "
            "'retrain.use' disables training in this pipeline. Restore the column, or train a new model."
        )
