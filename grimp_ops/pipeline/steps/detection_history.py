"""What detection takes from earlier runs. It is independent of the detectors.

The detectors are fitted to the batch together with a bounded sample of the accepted rows, as they were in the source.
A row that an earlier run cleaned, and that has not changed since, also keeps that run's confident issues.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import IntArray, decode_array, is_supported_type, is_temporal_type, replace_cells, to_text
from grimp_ops.data.schemas import IssueHandling
from grimp_ops.data.shards import Shards
from grimp_ops.detect.issues import MIN_CONFIDENT_PROBABILITY, compute_repair_probability, has_handling
from grimp_ops.pipeline.steps.base import StepContext, align_columns
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.partition_bounds import compute_interval_mask, profile_partition_column
from grimp_ops.state.model_registry import ModelPlan, PartitionRecord
from grimp_ops.storage.artifacts import CorruptArtifactError

# Heuristics, checked by `python -m benchmarks nightly`. They bound the time of a run, however long its history is.
_MAX_POOL_ROW_COUNT, _MAX_POOL_CELL_COUNT = 100_000, 2_000_000  # the newest rows, from which the sample is drawn
_MIN_SAMPLE_ROW_COUNT = 6_000
_SAMPLE_ROWS_PER_BATCH_ROW = 4
_RELATED_FRACTION = 2 / 3  # of the sample: rows that share a rare value with the batch; the others are the newest

_ROW_TEXT = "row_text"


def sample_history_rows(context: StepContext, plan: ModelPlan, batch: Shards) -> pa.Table:
    """Return accepted rows outside the run's window, oldest first, in the schema of `batch`."""
    max_row_count = min(_MAX_POOL_ROW_COUNT, _MAX_POOL_CELL_COUNT // len(batch.schema))
    tables, row_count = [batch.schema.empty_table()], 0
    for table in _read_history(context, plan, batch):
        tables.append(table.slice(max(0, row_count + len(table) - max_row_count)))
        row_count += len(tables[-1])
        if row_count >= max_row_count:
            break
    pool = pa.concat_tables(reversed(tables))
    sample_size = max(_MIN_SAMPLE_ROW_COUNT, _SAMPLE_ROWS_PER_BATCH_ROW * batch.num_rows)
    if len(pool) > sample_size:
        ranks = _rank_related_rows(pool, pa.concat_tables(batch), context.spec.key)
        related = np.argsort(ranks, kind="stable")[: int(_RELATED_FRACTION * sample_size)]
        is_selected = np.zeros(len(pool), bool)
        is_selected[related[ranks[related] < len(pool)]] = True
        is_selected[np.flatnonzero(~is_selected)[is_selected.sum() - sample_size :]] = True
        pool = pool.filter(is_selected)
    return pool.combine_chunks()


def _read_history(context: StepContext, plan: ModelPlan, batch: Shards) -> Iterator[pa.Table]:
    """Yield the rows of `plan.partitions`, newest first. Where partitions overlap, the newer run's rows are used."""
    used_intervals, excluded_names = [plan.window] if plan.window else [], set(plan.schema_change.incomparable)
    for record in plan.partitions:
        for shard in _read_shards_backwards(context, record):
            if any(record.overlaps(interval) for interval in used_intervals):
                column = profile_partition_column(shard, context.spec)
                shard = shard.filter(~compute_interval_mask(column.to_numbers(shard[column.name]), used_intervals))
            yield align_columns(shard, batch.schema, excluded_names)
        used_intervals = used_intervals + record.intervals
        excluded_names |= set(record.retyped_columns)


def _read_shards_backwards(context: StepContext, record: PartitionRecord) -> Iterator[pa.Table]:
    """Only the shards that are read are verified. A missing or corrupt artifact only makes the history shorter."""
    # A record of format 1 has only the masked rows.
    name, table_name = (
        (record.extract_artifact, "table") if record.extract_artifact else (record.detect_artifact, "masked")
    )
    if artifact := context.store.open_artifact(name):
        with suppress(CorruptArtifactError):
            for index in reversed(range(len(artifact.list_files(table_name)))):
                yield artifact.read_shard(table_name, index)


def _rank_related_rows(pool: pa.Table, batch: pa.Table, key: Sequence[str]) -> IntArray:
    """Return for each row of `pool` how many newer rows have the rarest value that it shares with `batch`.

    The rows with the lowest ranks then give every value of the batch, such as each postcode, some evidence.
    """
    ranks = np.full(len(pool), len(pool))
    for field in batch.schema:
        is_continuous = pa.types.is_floating(field.type) or is_temporal_type(field.type)
        if field.name in key or is_continuous or pa.types.is_null(field.type) or not is_supported_type(field.type):
            continue
        values = decode_array(batch[field.name]).drop_null().unique()
        codes = pc.index_in(decode_array(pool[field.name]), values).fill_null(-1).to_numpy()
        rows = np.flatnonzero(codes >= 0)[::-1]
        rows = rows[np.argsort(codes[rows], kind="stable")]
        ranks[rows] = np.minimum(ranks[rows], np.arange(len(rows)) - np.searchsorted(codes[rows], codes[rows]))
    return ranks


def collect_earlier_issues(context: StepContext, plan: ModelPlan, batch: Shards) -> pa.Table | None:
    """Return the confident issues that the runs of `plan.overlapping_partitions` found in the rows of the window.

    Each has the text of its whole row instead of the row's index.
    """
    assert plan.window
    column = profile_partition_column(batch.sample_rows(_MIN_SAMPLE_ROW_COUNT), context.spec)
    tables: list[pa.Table] = []
    for record in plan.overlapping_partitions:
        with suppress(CorruptArtifactError):
            tables += _read_issues(context, plan, record, column)
    return pa.concat_tables(tables) if tables else None


def _read_issues(
    context: StepContext, plan: ModelPlan, record: PartitionRecord, column: ColumnProfile
) -> Iterator[pa.Table]:
    snapshot = context.store.open_artifact(record.extract_artifact) if record.extract_artifact else None
    detected = context.store.open_artifact(record.detect_artifact)
    if not (snapshot and detected and plan.window) or snapshot.manifest.summary["column_types"] != context.column_types:
        return
    for index, first_row in enumerate(snapshot.details["first_rows"][: len(detected.list_files("suspects"))]):
        issues = detected.read_shard("suspects", index)
        is_confident = issues["confidence"].to_numpy() >= MIN_CONFIDENT_PROBABILITY
        if len(issues := issues.filter(is_confident & ~has_handling(issues, IssueHandling.FLAG))):
            rows = snapshot.read_shard("table", index).take(issues["row"].to_numpy() - first_row)
            is_in_window = compute_interval_mask(column.to_numbers(rows[column.name]), [plan.window])
            yield issues.drop_columns("row").append_column(_ROW_TEXT, _join_cell_texts(rows)).filter(is_in_window)


def restore_earlier_issues(
    shard: pa.Table,
    first_row: int,
    masked: pa.Table,
    issues: pa.Table,
    earlier_issues: pa.Table,
    own_names: Sequence[str],
) -> tuple[pa.Table, pa.Table]:
    """Add `earlier_issues` to the `masked` rows and the `issues` of `shard`. A cell keeps its most probable repair.

    `own_names` are the columns of `shard` that are not context columns.
    """
    earlier_issues = earlier_issues.filter(pc.field("column").isin(own_names))
    rows = pa.table({_ROW_TEXT: _join_cell_texts(shard.select(own_names)), "row": first_row + np.arange(len(shard))})
    indexes = pa.table({_ROW_TEXT: earlier_issues[_ROW_TEXT], "index": np.arange(len(earlier_issues))})
    matches = indexes.join(rows, _ROW_TEXT, join_type="inner").sort_by("index")
    restored = earlier_issues.take(matches["index"]).append_column("row", matches["row"])
    candidates = pa.concat_tables([issues, restored.select(issues.column_names).cast(issues.schema)]).combine_chunks()
    row_indexes = candidates["row"].to_numpy()
    column_indexes = pc.index_in(candidates["column"], pa.array(shard.column_names)).to_numpy()
    is_flag, probability = has_handling(candidates, IssueHandling.FLAG), compute_repair_probability(candidates)
    order = np.lexsort((-probability, is_flag, column_indexes, row_indexes))
    cell_indexes = (row_indexes * shard.num_columns + column_indexes)[order]
    selected = order[np.diff(cell_indexes, prepend=-1) > 0]
    added = selected[selected >= len(issues)]
    for index in np.unique(column_indexes[added]).tolist():
        error_rows = row_indexes[added[column_indexes[added] == index]] - first_row
        cells = replace_cells(masked[index], error_rows, pa.nulls(len(error_rows), pa.string()))
        masked = masked.set_column(index, masked.field(index), cells)
    return masked, candidates.take(selected)


def _join_cell_texts(table: pa.Table) -> pa.Array:
    """Return a text for each row that is equal only for rows with equal cells."""
    names = sorted(field.name for field in table.schema if is_supported_type(field.type))
    texts = (to_text(table[name]).cast(pa.large_string()) for name in names)
    separator = pa.scalar("\x1f", pa.large_string())
    return pc.binary_join_element_wise(*texts, separator, null_handling="replace", null_replacement="\x1e")
