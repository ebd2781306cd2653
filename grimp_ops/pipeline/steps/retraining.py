"""The retraining policy: the reasons for which a stored model is replaced."""

from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from grimp_ops.data.paths import redact_url, resolve_path
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError
from grimp_ops.pipeline.steps.base import StepContext, get_spec_settings
from grimp_ops.spec.sections import RetrainSpec
from grimp_ops.state.model_registry import (
    ModelMetadata,
    ModelPlan,
    PartitionRecord,
    contains_intervals,
)
from grimp_ops.storage.records import compute_checksum, compute_digest

if TYPE_CHECKING:
    from grimp_ops.model import Model

_SECONDS_PER_DAY = 86_400

# Heuristic limits of the retraining policy.
MIN_SCORED_ROW_COUNT = 200  # a smaller partition is too noisy to show drift
_MAX_SCORED_ROW_COUNT = 5_000
_BASELINE_PARTITION_COUNT = 3  # partitions whose quality is the baseline after a retraining for quality


@dataclass(frozen=True)
class RetrainCause:
    reason: str
    is_quality_drop: bool = False


def get_training_settings(context: StepContext) -> dict[str, Any]:
    vectors = context.spec.model.vectors
    try:
        vectors_checksum = vectors and compute_checksum(resolve_path(vectors, context.spec))
    except FileNotFoundError:
        raise InputError(f"The word vectors {redact_url(str(vectors))} do not exist.") from None
    # Stored models hold a hash of these settings, so a key that format 1 lacks is present only when it is set.
    keys = ["model", "key", "fds", "partition", *["formulas"] * bool(context.spec.formulas)]
    return get_spec_settings(context, *keys) | {"vectors": vectors_checksum}


def compute_settings_digest(context: StepContext) -> str:
    """Hash the settings whose change requires a new model. Stored models hold this hash, so keep it stable."""
    columns = context.spec.columns.items()
    declared = {name: [rules.kind, rules.date_format] for name, rules in columns if rules.kind or rules.date_format}
    return compute_digest([get_training_settings(context), declared])


def sample_requested_rows(context: StepContext, masked: Shards) -> tuple[pa.Table, int]:
    """Return a sample of the rows outside `partition.lookback`, and their count. Only they can show drift."""
    from grimp_ops.profile.partition_bounds import compute_window_mask, select_window_rows

    spec, window, sample = context.spec, context.run.window, masked.sample_rows(_MAX_SCORED_ROW_COUNT)
    if not (window and spec.partition and len(window.partitions) > 1):
        return sample, masked.num_rows
    requested = window.partitions[-1]
    columns = (masked.read_shard(index, [spec.partition.column]) for index in range(len(masked)))
    row_count = sum(int(compute_window_mask(column, requested, spec).sum()) for column in columns)
    return select_window_rows(sample, requested, spec), row_count


def find_metadata_reason(
    context: StepContext, plan: ModelPlan, metadata: ModelMetadata, model_records: list[PartitionRecord], row_count: int
) -> str | None:
    """Return a reason to retrain that can be found without loading the model."""
    retrain, change = context.spec.retrain, plan.schema_change
    if change.removed:
        return f"the column {change.removed[0]!r} was removed"
    if change.retyped:
        return f"the column {change.retyped[0]!r} has another type"
    if change.changed:
        return f"the values of the column {change.changed[0]!r} have changed"
    if metadata.settings_digest != compute_settings_digest(context):
        return "the spec's model, key, FDs, formulas, kinds or partition have changed"
    assert plan.window
    if contains_intervals(plan.window, metadata.intervals):
        return "this partition replaces all the rows that the last one was trained on"
    window_start, window_end = plan.window
    training_end = max((end for start, end in metadata.intervals if start <= window_start), default=window_end)
    age_days = (window_end - training_end) / _SECONDS_PER_DAY
    if retrain.max_age_days is not None and age_days > retrain.max_age_days:
        return f"the last one is {age_days:.0f} days behind these rows, and max_age_days is {retrain.max_age_days:g}"
    added_row_count = row_count + sum(record.counted_row_count for record in model_records)
    if retrain.max_growth is not None and added_row_count > retrain.max_growth * metadata.row_count:
        return f"{added_row_count:,} rows were added since the last one was trained on {metadata.row_count:,}"
    return None


def _compute_baseline_quality(metadata: ModelMetadata, model_records: list[PartitionRecord]) -> float:
    """Retraining cannot fix every drop, so after one attempt the first partitions of the new model set the baseline."""
    if not metadata.follows_quality_drop:
        return metadata.quality
    qualities = [record.quality for record in model_records if record.quality is not None]
    return min(metadata.quality, median(qualities[-_BASELINE_PARTITION_COUNT:])) if qualities else 0.0


def check_unseen_fraction(retrain: RetrainSpec, model: Model, sample: pa.Table) -> RetrainCause | None:
    if (limit := retrain.max_unseen) is not None and (fraction := model.compute_unseen_fraction(sample)) > limit:
        return RetrainCause(f"{fraction:.0%} of category cells hold unseen values, and max_unseen is {limit:.0%}")
    return None


def check_quality(
    retrain: RetrainSpec, metadata: ModelMetadata, model_records: list[PartitionRecord], quality: float, row_count: int
) -> RetrainCause | None:
    """`quality` is that of the model on a sample of `row_count` new rows."""
    baseline, noise = _compute_baseline_quality(metadata, model_records), row_count**-0.5
    if (limit := retrain.max_quality_drop) is not None and baseline - quality > limit + noise:
        reason = f"held-out quality on the new rows is {quality:.2f}, down from {baseline:.2f}"
        return RetrainCause(reason, is_quality_drop=True)
    return None
