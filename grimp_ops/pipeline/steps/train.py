"""The `train` step: trains a model, or reuses the planned model and adds the counts of the current rows."""

from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from pydantic import Field
from upath import UPath

from grimp_ops.data.paths import create_temporary_directory
from grimp_ops.errors import GrimpError
from grimp_ops.pipeline.steps.base import Step, StepContext, StepSummary
from grimp_ops.pipeline.steps.graph import load_graph
from grimp_ops.pipeline.steps.linked_rows import LinkedRows
from grimp_ops.pipeline.steps.preconditions import check_destination_rows
from grimp_ops.pipeline.steps.retraining import (
    MIN_SCORED_ROW_COUNT,
    RetrainCause,
    check_quality,
    check_unseen_fraction,
    compute_settings_digest,
    find_metadata_reason,
    get_training_settings,
    sample_requested_rows,
)
from grimp_ops.state.model_registry import (
    ModelMetadata,
    ModelPlan,
    PartitionRecord,
    TimeInterval,
    derive_model_id,
    is_retraining_disabled,
    open_planned_model,
)
from grimp_ops.storage.artifacts import Artifact, ArtifactStore, ArtifactWriter
from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.directories import remove_path
from grimp_ops.storage.records import Record, compute_digest, write_record

if TYPE_CHECKING:
    import pyarrow as pa

    from grimp_ops.graph.table_graph import TableGraph
    from grimp_ops.model import Model

MODEL_PLAN_FILE = "model_plan.json"
_MODEL_DIRECTORY = "model"
_COUNTS_DIRECTORY = "counts"
_MAX_RECENT_COUNT_ROWS = 50_000  # heuristic: earlier counts used in scoring; bounds the time of a run


class TrainDetails(Record):
    """The `details` in the manifest of a `train` artifact."""

    model_id: str
    intervals: list[TimeInterval]  # where the current rows are
    model_artifact: str | None = None  # None if the model is in this artifact
    count_artifacts: list[str] = Field(default=[])  # earlier artifacts whose counts extend the model
    counted_row_count: int = 0  # of the counts in this artifact
    quality: float | None = None  # of a reused model on the current rows


class TrainStep(Step):
    def get_cache_settings(self, context: StepContext) -> dict[str, Any]:
        plan_digest = compute_digest(context.model_plan)
        return get_training_settings(context) | {"column_types": context.column_types, "model_plan": plan_digest}

    def check_preconditions(self, context: StepContext) -> None:
        check_destination_rows(context, is_cleaned=False)

    def is_cache_valid(self, context: StepContext, artifact: Artifact) -> bool:
        return verify_dependencies(context.store, artifact)

    def build_artifact(self, context: StepContext, writer: ArtifactWriter) -> StepSummary:
        from grimp_ops.validate import check_suite

        check_suite(context.spec, check_arguments=True)
        plan = context.model_plan
        if plan is None:
            metadata = _train_model(context, writer, load_graph(context), _find_current_intervals(context))
            notes = [f"Trained the model {metadata.model_id} on the whole table."] if context.spec.partition else []
            return _build_summary(context, metadata, notes)
        write_record(writer.directory / MODEL_PLAN_FILE, plan)
        if artifact := open_planned_model(plan, context.store, context.spec):
            outcome = _reuse_model(context, writer, plan, artifact)
        else:
            outcome = RetrainCause(
                "the last one is corrupt or missing" if plan.model_artifact else "there was none yet"
            )
        return _retrain_model(context, writer, plan, outcome) if isinstance(outcome, RetrainCause) else outcome


def verify_dependencies(store: ArtifactStore, artifact: Artifact) -> bool:
    """Return whether the model and the counts that the `train` `artifact` refers to exist and are intact."""
    details = TrainDetails(**artifact.details)
    return all(map(store.open_verified_artifact, filter(None, [details.model_artifact, *details.count_artifacts])))


def get_model_directory(context: StepContext) -> UPath:
    artifact = context.get_input("train")
    name = TrainDetails(**artifact.details).model_artifact
    return (_open_dependency(context, name) if name else artifact).get_verified_path(_MODEL_DIRECTORY)


def load_model(context: StepContext) -> Model:
    from grimp_ops.model import Model

    details = TrainDetails(**context.get_input("train").details)
    artifacts = [_open_dependency(context, name) for name in details.count_artifacts]
    artifacts += [context.get_input("train")] if details.counted_row_count else []
    return Model.load(
        get_model_directory(context), [artifact.get_verified_path(_COUNTS_DIRECTORY) for artifact in artifacts]
    )


def _open_dependency(context: StepContext, name: str) -> Artifact:
    artifact = context.store.open_artifact(name)
    if artifact is None:
        raise GrimpError(f"The artifact {name}, on which 'train' depends, is missing. Run 'train' again.")
    return artifact


def _train_model(
    context: StepContext,
    writer: ArtifactWriter,
    graph: TableGraph,
    intervals: list[TimeInterval],
    follows_quality_drop: bool = False,
) -> ModelMetadata:
    from grimp_ops.model import train_model
    from grimp_ops.profile.partition_bounds import merge_intervals

    checkpoint = writer.directory.parent / "checkpoint"  # shared by all attempts, so that a retry resumes from it
    rows, report_progress = LinkedRows(context), partial(context.report_progress, "train")
    spec, details = rows.spec, rows.details
    model = train_model(
        graph,
        spec,
        writer.directory / _MODEL_DIRECTORY,
        checkpoint_directory=checkpoint,
        report_progress=report_progress,
        context_sources={label: details.key_names.get(label, []) for label in details.context_kinds},
        regressor_names=details.interpolated_labels,
    )
    predicted_names = {score.name for score in model.summary.columns}
    metadata = ModelMetadata(
        model_id=derive_model_id(writer.name),
        settings_digest=compute_settings_digest(context),
        partition_column=spec.partition.column if spec.partition else None,
        intervals=merge_intervals(intervals),
        row_count=graph.edges.num_rows,
        quality=model.summary.quality,
        column_profiles=[column.model_dump(mode="json") for column in model.columns if column.name in predicted_names],
        column_types=dict(context.column_types),
        follows_quality_drop=follows_quality_drop,
    )
    metadata.save_to_artifact(writer)
    return metadata


def _retrain_model(context: StepContext, writer: ArtifactWriter, plan: ModelPlan, cause: RetrainCause) -> StepSummary:
    from grimp_ops.pipeline.steps.training_data import build_history_graph

    remove_path(writer.directory / _COUNTS_DIRECTORY)  # written for the rejected model
    with create_temporary_directory() as directory:
        graph, records = build_history_graph(context, plan, directory)
        intervals = _find_current_intervals(context) + _list_intervals(records)
        metadata = _train_model(context, writer, graph, intervals, cause.is_quality_drop)
    notes = [f"Trained the model {metadata.model_id} on {metadata.row_count:,} rows, because {cause.reason}."]
    notes += [f"The column {name!r} is new." for name in plan.schema_change.added]
    if unreadable_count := len(plan.partitions) - len(records):
        notes.append(f"{unreadable_count} of the history's partitions are corrupt or missing, and were skipped.")
    return _build_summary(context, metadata, notes)


def _reuse_model(
    context: StepContext, writer: ArtifactWriter, plan: ModelPlan, artifact: Artifact
) -> StepSummary | RetrainCause:
    from grimp_ops.model import Model

    retrain, metadata = context.spec.retrain, ModelMetadata.load_from_artifact(artifact)
    masked = context.get_input("detect").open_shards("masked")
    row_count = masked.num_rows
    sample, requested_row_count = sample_requested_rows(context, masked)
    model_records = [record for record in plan.partitions if record.model_id == metadata.model_id]
    # An empty partition must not replace a model.
    may_retrain = not is_retraining_disabled(retrain) and bool(row_count or plan.schema_change.removed)
    if may_retrain and (reason := find_metadata_reason(context, plan, metadata, model_records, requested_row_count)):
        return RetrainCause(reason)

    counted_records = [
        record
        for record in model_records
        if record.counted_row_count and context.store.open_verified_artifact(record.train_artifact)
    ]
    count_directories = [context.store.root / record.train_artifact / _COUNTS_DIRECTORY for record in counted_records]
    model_directory, own_counts = artifact.get_verified_path(_MODEL_DIRECTORY), writer.directory / _COUNTS_DIRECTORY
    model = Model.load(model_directory, count_directories)
    is_scored = len(sample) >= MIN_SCORED_ROW_COUNT
    if may_retrain and is_scored and (cause := check_unseen_fraction(retrain, model, sample)):
        return cause

    counted_row_count = _count_new_rows(context, model, metadata, counted_records, own_counts)
    quality = None
    if is_scored and counted_row_count >= requested_row_count:
        # Scored with the current counts, because imputation uses them too.
        totals = accumulate(record.counted_row_count for record in counted_records)
        recent_directories = count_directories[: sum(total <= _MAX_RECENT_COUNT_ROWS for total in totals)]
        quality = _score_model(context, Model.load(model_directory, [*recent_directories, own_counts]), sample)
        if may_retrain and (cause := check_quality(retrain, metadata, model_records, quality, len(sample))):
            return cause

    is_upstream_model = artifact.name != plan.model_artifact
    if is_upstream_model:  # copied, because garbage collection in the upstream pipeline may remove it
        for file in artifact.list_files(_MODEL_DIRECTORY):
            write_bytes_atomically(writer.directory / file, artifact.get_verified_path(file).read_bytes())
        metadata.save_to_artifact(writer)
    reason = "it is pinned" if retrain.pinned else "no limit under 'retrain' is exceeded"
    reason = f"it is the latest of {retrain.use!r}" if retrain.use else reason
    notes = [
        f"Reused the model {metadata.model_id}, since {reason}.",
        f"{counted_row_count:,} of these {row_count:,} rows were added to its counts.",
        *(f"The column {name!r} is new, and is filled after the next training." for name in plan.schema_change.added),
    ]
    return _build_summary(
        context,
        metadata,
        notes,
        model_artifact=None if is_upstream_model else artifact.name,
        count_artifacts=[record.train_artifact for record in counted_records],
        counted_row_count=counted_row_count,
        quality=quality,
    )


def _count_new_rows(
    context: StepContext, model: Model, metadata: ModelMetadata, records: list[PartitionRecord], output_directory: UPath
) -> int:
    """Write the counts of the rows that neither the model nor `records` cover, and return the number of rows."""
    from grimp_ops.pipeline.steps.training_data import build_uncounted_graph

    partition = context.spec.partition
    if partition is None or metadata.partition_column != partition.column:  # new rows cannot be identified
        return 0
    with create_temporary_directory() as directory:
        graph = build_uncounted_graph(context, model.columns, metadata.intervals + _list_intervals(records), directory)
        if graph is None:
            return 0
        model.write_counts(graph, output_directory)
        return graph.edges.num_rows


def _score_model(context: StepContext, model: Model, sample: pa.Table) -> float:
    """Date columns keep their training score: new dates are always outside the trained range, which is not drift."""
    from grimp_ops.model.base import compute_mean_quality

    date_names = {column.name for column in model.columns if column.is_temporal}
    scores = {
        score.name: score for score in model.score_holdout(sample, is_counted=True) if score.name not in date_names
    }
    return compute_mean_quality([scores.get(score.name, score) for score in model.summary.columns])


def _list_intervals(records: list[PartitionRecord]) -> list[TimeInterval]:
    return [interval for record in records for interval in record.intervals]


def _find_current_intervals(context: StepContext) -> list[TimeInterval]:
    from grimp_ops.profile.partition_bounds import find_covered_intervals, profile_partition_column

    if context.model_plan and context.model_plan.window:
        return [context.model_plan.window]
    if context.spec.partition is None:
        return []
    masked = context.get_input("detect").open_shards("masked")
    return find_covered_intervals(masked, profile_partition_column(masked.read_shard(0), context.spec))


def _build_summary(context: StepContext, metadata: ModelMetadata, notes: list[str], **overrides: Any) -> StepSummary:
    details = TrainDetails(model_id=metadata.model_id, intervals=_find_current_intervals(context), **overrides)
    quality = metadata.quality if details.quality is None else details.quality
    return StepSummary(quality=quality, notes=notes, details=details.model_dump(mode="json"))
