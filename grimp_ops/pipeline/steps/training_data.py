"""Builds one graph from the stored masked rows and edges of several partitions. It never reads an imputed value."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
from upath import UPath

from grimp_ops.data.arrays import IntArray
from grimp_ops.data.shards import Shards, write_parquet
from grimp_ops.detect.state import DetectionState
from grimp_ops.graph.table_graph import TableGraph, encode_edges
from grimp_ops.pipeline.steps.base import StepContext, align_columns
from grimp_ops.pipeline.steps.detect import STATE_DIRECTORY_NAME, load_detection_state
from grimp_ops.pipeline.steps.graph import read_graph_artifact
from grimp_ops.pipeline.steps.linked_rows import LinkedRows
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.inference import infer_profiles, sample_nonempty_rows
from grimp_ops.profile.partition_bounds import TimeInterval, compute_interval_mask, profile_partition_column
from grimp_ops.spec import FD, Spec
from grimp_ops.state.model_registry import ModelPlan, PartitionRecord
from grimp_ops.storage.artifacts import Artifact


@dataclass(frozen=True)
class StoredPartition:
    detect_artifact: Artifact
    graph_artifact: Artifact | None
    retyped_columns: set[str] = field(default_factory=set)  # retyped by a later partition, so read as null

    @cached_property
    def masked(self) -> Shards:
        return self.detect_artifact.open_shards("masked")

    @cached_property
    def graph(self) -> TableGraph | None:
        return read_graph_artifact(self.graph_artifact) if self.graph_artifact else None


@dataclass(frozen=True)
class RowSelection:
    """The rows `row_indexes` of one shard of `partition`. None selects all rows."""

    partition: StoredPartition
    shard_index: int
    row_indexes: IntArray | None = None

    def read_masked_rows(self, schema: pa.Schema) -> pa.Table:
        """Return the rows in `schema`. A column that is missing or has an incompatible type is null."""
        shard = self._take_rows(self.partition.masked.read_shard(self.shard_index))
        return align_columns(shard, schema, self.partition.retyped_columns)

    def read_edges(self, schema: pa.Schema, columns: Sequence[ColumnProfile]) -> pa.Table:
        """Return the stored edges, and encode only the `columns` whose profile or type has changed since."""
        graph, stored_types = self.partition.graph, {f.name: f.type for f in self.partition.masked.schema}
        unchanged_names = [
            column.name
            for column in columns
            if graph
            and column in graph.columns
            and column.name not in self.partition.retyped_columns
            and stored_types.get(column.name) == schema.field(column.name).type
        ]
        tables = []
        if graph and unchanged_names:
            tables.append(self._take_rows(graph.edges.read_shard(self.shard_index, unchanged_names)))
        if changed_columns := [column for column in columns if column.name not in unchanged_names]:
            tables.append(encode_edges(self.read_masked_rows(schema), changed_columns))
        edges_by_name = {name: table[name] for table in tables for name in table.column_names}
        return pa.table({column.name: edges_by_name[column.name] for column in columns})

    def _take_rows(self, shard: pa.Table) -> pa.Table:
        return shard if self.row_indexes is None else shard.take(self.row_indexes)


def build_history_graph(
    context: StepContext, plan: ModelPlan, directory: UPath
) -> tuple[TableGraph, list[PartitionRecord]]:
    """Return the graph of the current rows and the history, and the partitions of `plan` that were readable."""
    current, spec, store = _open_current_partition(context), context.spec, context.store
    selections = [RowSelection(current, index) for index in range(len(current.masked))]
    remaining_row_count = spec.retrain.history_rows - current.masked.num_rows
    # Where partitions overlap, the rows of the newer run are used.
    used_intervals, retyped_columns = [plan.window] if plan.window else [], set(plan.schema_change.incomparable)
    readable_records = []
    for record in plan.partitions:
        detect_artifact = store.open_verified_artifact(record.detect_artifact)
        if detect_artifact is None:
            continue
        readable_records.append(record)
        if remaining_row_count <= 0:
            continue
        partition = StoredPartition(
            detect_artifact, store.open_verified_artifact(record.graph_artifact), retyped_columns
        )
        shard_indexes = range(len(partition.masked))[::-1]
        for shard_index, row_indexes in _find_rows_outside(partition.masked, shard_indexes, used_intervals, spec):
            selections.append(RowSelection(partition, shard_index, row_indexes[-remaining_row_count:]))
            remaining_row_count -= len(row_indexes)
            if remaining_row_count <= 0:
                break
        used_intervals = used_intervals + record.intervals
        retyped_columns = retyped_columns | set(record.retyped_columns)
    masked = _write_masked_rows(selections, current.masked.schema, spec, directory)
    rows = LinkedRows(context)  # kinds inferred from one small partition may be wrong
    columns = rows.list_model_columns(infer_profiles(sample_nonempty_rows(masked), rows.spec))
    fds = _collect_fds(context, readable_records)
    return _build_graph(selections, masked, columns, fds, spec, directory), readable_records


def build_uncounted_graph(
    context: StepContext, columns: Sequence[ColumnProfile], counted_intervals: Sequence[TimeInterval], directory: UPath
) -> TableGraph | None:
    """Return the graph of the current rows outside `counted_intervals`, or None if there are none."""
    current, spec = _open_current_partition(context), context.spec
    found = _find_rows_outside(current.masked, range(len(current.masked)), counted_intervals, spec)
    selections = [RowSelection(current, shard_index, row_indexes) for shard_index, row_indexes in found]
    masked = _write_masked_rows(selections, current.masked.schema, spec, directory)
    return _build_graph(selections, masked, columns, [], spec, directory) if masked.num_rows else None


def _open_current_partition(context: StepContext) -> StoredPartition:
    return StoredPartition(context.get_input("detect"), context.get_input("graph"))


def _find_rows_outside(
    masked: Shards, shard_indexes: Sequence[int], intervals: Sequence[TimeInterval], spec: Spec
) -> Iterator[tuple[int, IntArray]]:
    """Yield each of `shard_indexes` with the indexes of its rows that are in none of `intervals`."""
    assert spec.partition
    names = [spec.partition.column]
    column = profile_partition_column(masked.read_shard(shard_indexes[0], names), spec)
    for index in shard_indexes:
        timestamps = column.to_numbers(masked.read_shard(index, names)[0])
        yield index, np.flatnonzero(~compute_interval_mask(timestamps, intervals))


def _collect_fds(context: StepContext, records: Sequence[PartitionRecord]) -> list[FD]:
    """Return the FDs of the current rows and of the largest partition, since a small partition reveals few."""
    fds = load_detection_state(context).holding_fds
    largest = max(records, key=lambda record: record.row_count, default=None)
    if largest and (artifact := context.store.open_artifact(largest.detect_artifact)):
        for measured in DetectionState.load(artifact.get_verified_path(STATE_DIRECTORY_NAME)).fds:
            is_enabled = measured.fd in context.spec.fds if measured.is_declared else context.spec.detect.discover_fds
            if measured.holds and is_enabled and measured.fd not in fds:
                fds.append(measured.fd)
    return fds


def _write_masked_rows(selections: Sequence[RowSelection], schema: pa.Schema, spec: Spec, directory: UPath) -> Shards:
    tables = (selection.read_masked_rows(schema) for selection in selections)
    return _write_shards(tables, directory / "masked", spec.shard_rows)


def _build_graph(
    selections: Sequence[RowSelection],
    masked: Shards,
    columns: Sequence[ColumnProfile],
    fds: Sequence[FD],
    spec: Spec,
    directory: UPath,
) -> TableGraph:
    tables = (selection.read_edges(masked.schema, columns) for selection in selections)
    return TableGraph.build(
        masked, _write_shards(tables, directory / "edges", spec.shard_rows), columns, fds, directory
    )


def _write_shards(tables: Iterable[pa.Table], directory: UPath, max_row_count: int) -> Shards:
    """Write `tables` to disk, and merge consecutive small ones into shards of up to `max_row_count` rows."""
    paths: list[UPath] = []
    buffered: list[pa.Table] = []

    def flush_buffer() -> None:
        paths.append(directory / f"{len(paths)}.parquet")
        write_parquet(pa.concat_tables(buffered), paths[-1])
        buffered.clear()

    for table in tables:
        if buffered and sum(map(len, buffered)) + len(table) > max_row_count:
            flush_buffer()
        buffered.append(table)
    flush_buffer()
    return Shards(paths)
