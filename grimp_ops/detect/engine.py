"""Fits the registered detectors to a table, and runs them on one shard at a time."""

import logging
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import JsonValue
from upath import UPath

from grimp_ops.data.column_reads import load_small_columns
from grimp_ops.data.shards import Shards
from grimp_ops.data.threads import map_in_threads
from grimp_ops.detect.base import DetectionContext, FitTable, RowBatch
from grimp_ops.detect.issues import apply_confident_repairs, concatenate_issues, merge_issues, replace_field
from grimp_ops.detect.state import DetectionRecord, DetectionState
from grimp_ops.model.base import Predictor
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.inference import infer_profiles, sample_nonempty_rows
from grimp_ops.spec import Kind, Spec
from grimp_ops.statistics.grouping import convert_to_keys
from grimp_ops.statistics.table_counts import TableCounter

logger = logging.getLogger(__name__)


def fit_detectors(
    shards: Shards, spec: Spec, output_directory: UPath, fixed_profiles: Sequence[ColumnProfile] = ()
) -> None:
    """Write the DetectionState of `shards` to `output_directory`. `fixed_profiles` override the inferred profiles."""
    spec.check_columns(shards.schema.names)
    shards = load_small_columns(shards, shards.schema.names)
    sample = sample_nonempty_rows(shards)
    fixed_by_name = {column.name: column for column in fixed_profiles}
    columns = [fixed_by_name.get(column.name, column) for column in infer_profiles(sample, spec)]
    unique_names = [column.name for column in columns if _is_key_candidate(sample, column)]
    record = DetectionRecord(row_count=shards.num_rows, columns=columns, unique_column_names=unique_names)
    context = DetectionContext(spec, shards.schema, DetectionState(record))
    with TableCounter(shards) as counter:
        counter.load_columns([c.name for c in context.checked_text_columns if c.kind in (Kind.CATEGORY, Kind.CODE)])
        _fit_stages(FitTable(shards, sample, counter), context, ("rule", "cell"))
        names = list(context.state.column_by_name)
        issues = map_in_threads(lambda name: context.detect_cell_issues(name, sample[name]), names, len(sample))
        repaired = pa.table(
            list(map(apply_confident_repairs, sample.select(names).columns, issues, strict=True)), names
        )
        table = FitTable(shards, repaired, counter, concatenate_issues(issues), sample)
        _fit_stages(table, context, ("row",))
    context.state.save(output_directory)


def detect_issues(shard: pa.Table, first_row: int, state: DetectionState, spec: Spec) -> tuple[pa.Table, pa.Table]:
    """Return `shard` with its probable errors set to null, and its issues, sorted by row and then by column.

    `first_row` is the index of the shard's first row in the table.
    """
    context = DetectionContext(spec, shard.schema, state)
    batch = RowBatch(
        shard, {name: context.detect_cell_issues(name, shard[name]) for name in state.column_by_name}, first_row
    )
    _run_row_detectors(batch, context, "row")
    return batch.mask_errors(keeps_uncertain=True), _collect_issues(batch)


def fit_post_training_detectors(
    masked: Shards, state: DetectionState, spec: Spec, predictor: Predictor
) -> dict[str, JsonValue]:
    """Return the `detector_states` of the stage "post_training". `masked` is the output of `detect_issues`."""
    context = DetectionContext(spec, masked.schema, state, predictor)
    with TableCounter(masked) as counter:
        _fit_stages(FitTable(masked, sample_nonempty_rows(masked), counter), context, ("post_training",))
    names = [name for name, detector in context.detectors.items() if detector.stage == "post_training"]
    return {name: state.record.detector_states[name] for name in names}


def revise_issues(
    shard: pa.Table, issues: pa.Table, first_row: int, state: DetectionState, spec: Spec, predictor: Predictor
) -> tuple[pa.Table, pa.Table]:
    """Run the stage "post_training" on the `issues` of `detect_issues`. In the result, every suspect is null."""
    issues = replace_field(issues, "row", issues["row"].to_numpy() - first_row)
    batch = RowBatch(
        shard, {name: issues.filter(pc.equal(issues["column"], name)) for name in state.column_by_name}, first_row
    )
    _run_row_detectors(batch, DetectionContext(spec, shard.schema, state, predictor), "post_training")
    return batch.mask_errors(), _collect_issues(batch)


def _run_row_detectors(batch: RowBatch, context: DetectionContext, stage: str) -> None:
    for detector_name, detector in context.detectors.items():
        issues = concatenate_issues(context.run_detector(detector_name, batch) if detector.stage == stage else [])
        for name in issues["column"].unique().to_pylist():
            if context.is_checked(context.state.column_by_name[name]):
                column_issues = context.drop_invalid_proposals(name, issues.filter(pc.equal(issues["column"], name)))
                batch.issues[name] = merge_issues([batch.issues[name], column_issues])


def _collect_issues(batch: RowBatch) -> pa.Table:
    issues = concatenate_issues(batch.issues.values()).sort_by("row")
    return replace_field(issues, "row", issues["row"].to_numpy() + batch.first_row)


def _fit_stages(table: FitTable, context: DetectionContext, stages: Sequence[str]) -> None:
    for name, detector in context.detectors.items():
        if detector.stage in stages:
            logger.debug("Fitting the detector %s to %d rows", name, context.state.record.row_count)
            context.state.set_detector_state(name, detector.state_type, detector.fit_state(table, context))


def _is_key_candidate(sample: pa.Table, column: ColumnProfile) -> bool:
    is_identifier = column.kind in (Kind.CODE, Kind.TEXT) or (column.kind == Kind.NUMBER and column.decimals == 0)
    return is_identifier and len(convert_to_keys(sample[column.name]).drop_null().unique()) == len(sample) > 1
