"""The graph of a whole table, and the counts by node that it and a model store."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from shutil import copyfileobj
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel
from upath import UPath

from grimp_ops.data.arrays import FIBONACCI_HASH_MULTIPLIER, IntArray, to_text
from grimp_ops.data.column_reads import iterate_column_shards
from grimp_ops.data.paths import create_temporary_directory
from grimp_ops.data.shards import Shards, open_binary
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, encode_cells
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import FD
from grimp_ops.statistics.fd_counts import sum_counts
from grimp_ops.statistics.formulas import FittedFormula
from grimp_ops.storage.migrations import FORMAT_VERSION, migrate_fields

EMPTY_VALUE_COUNTS = pa.schema({"node": pa.uint64(), "value": pa.string(), "count": pa.int64()}).empty_table()

_GRAPH_FILE, _NODES_DIRECTORY = "graph.json", "nodes"
_KEY_NAMES = ("node", "value")
_ROW_GROUP_SIZE = 250_000  # rows; bounds the memory of a scan
_MAX_CACHED_ROW_COUNT = 200_000  # for each column; bounds the memory of a loaded model
_MAX_IN_MEMORY_SUM_COUNT = 1_000_000  # rows, for each thread; bounds the memory
_PARTITION_BITS = 5  # a larger sum needs the memory of one of 32 partitions
_FILTER_EXTRA_BITS = 7  # gives a false positive rate below 2**-7
_MAX_FILTER_BITS = 26  # 64 MiB
# Large counts are scanned once for each shard, and decompression took most of that time.
_PARQUET_OPTIONS = {"compression": "none", "use_dictionary": ["count"]}


def encode_edges(table: pa.Table, columns: Sequence[ColumnProfile]) -> pa.Table:
    """Return `table` with each cell replaced by the id of its value node."""
    return pa.table({column.name: encode_cells(table[column.name], column) for column in columns})


def convert_to_matrix(edges: pa.Table) -> NodeIds:
    """Return the node ids of `edges` with the shape columns x rows."""
    return np.stack([column.to_numpy() for column in edges.columns])


def get_column_path(directory: UPath, column_index: int) -> UPath:
    return directory / f"{column_index:04}.parquet"


class NodeCounts:
    """Sums by `node` and `value`, in tables or Parquet files that are added together when they are read."""

    def __init__(self, parts: Sequence[pa.Table | UPath]) -> None:
        self._parts = list(parts)
        self._shards = Shards(parts)

    @classmethod
    def sum_tables(cls, tables: Iterable[pa.Table], path: UPath | None) -> Self:
        """Sum `tables` in memory if `path` is None, and otherwise into that file, with bounded memory."""
        if path is None:
            return cls([sum_counts(list(tables), _KEY_NAMES)])
        path.parent.mkdir(parents=True, exist_ok=True)
        sums = _sum_with_bounded_memory(iter(tables))
        first_sum = next(sums)
        with path.open("wb") as file, pq.ParquetWriter(file, first_sum.schema, **_PARQUET_OPTIONS) as writer:
            for table in chain([first_sum], sums):
                writer.write_table(table, _ROW_GROUP_SIZE)
        return cls([path])

    @property
    def fits_in_memory(self) -> bool:
        is_in_memory = all(isinstance(part, pa.Table) for part in self._parts)
        return is_in_memory or self._shards.num_rows <= _MAX_CACHED_ROW_COUNT

    def read_counts(self, node_ids: NodeIds | None = None) -> pa.Table:
        """Return the sums of all nodes, or of a small superset of `node_ids`."""
        row_groups = (table for part in self._parts for table in _read_row_groups(part))
        tables = list(row_groups if node_ids is None else map(_build_hash_filter(np.ravel(node_ids)), row_groups))
        return pa.concat_tables(tables) if len(self._parts) == 1 else sum_counts(tables, _KEY_NAMES)

    def save_counts(self, path: UPath) -> NodeCounts:
        """Write the sums to `path`, and return counts that read from there."""
        part, *other_parts = self._parts
        if other_parts or isinstance(part, pa.Table):
            return NodeCounts.sum_tables([self.read_counts()], path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_binary(part) as source, path.open("wb") as destination:
            copyfileobj(source, destination)
        return NodeCounts([path])


def _sum_with_bounded_memory(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Sum in memory, which is faster, until the sums have too many rows. Yield at least one table."""
    pending: list[pa.Table] = []
    for table in tables:
        pending.append(table)
        if sum(map(len, pending)) > 2 * _MAX_IN_MEMORY_SUM_COUNT:
            pending = [sum_counts(pending, _KEY_NAMES)]
            if len(pending[0]) > _MAX_IN_MEMORY_SUM_COUNT:
                return _sum_by_partition(chain(pending, tables), table.schema)
    return iter([sum_counts(pending, _KEY_NAMES)])


def _sum_by_partition(tables: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
    """Spill `tables` to a temporary file for each range of node hashes, and yield the sums of each file."""
    with create_temporary_directory() as directory:
        paths = [str(directory / f"{index}.arrow") for index in range(1 << _PARTITION_BITS)]
        with ExitStack() as stack:
            files = [stack.enter_context(pa.OSFile(path, "wb")) for path in paths]
            writers = [stack.enter_context(pa.ipc.new_stream(file, schema)) for file in files]
            for table in tables:
                buckets = _compute_buckets(table["node"].to_numpy(), _PARTITION_BITS).astype(np.uint8)
                ordered, sizes = table.take(np.argsort(buckets, kind="stable")), np.bincount(buckets)
                for writer, size, end in zip(writers, sizes, sizes.cumsum(), strict=False):
                    writer.write_table(ordered.slice(end - size, size))
        for path in paths:
            with pa.OSFile(path) as file:
                yield sum_counts([pa.ipc.open_stream(file).read_all()], _KEY_NAMES)


def _compute_buckets(ids: NodeIds, bit_count: int) -> IntArray:
    return (ids * np.uint64(FIBONACCI_HASH_MULTIPLIER) >> np.uint64(64 - bit_count)).view(np.int64)


def _read_row_groups(part: pa.Table | UPath) -> Iterator[pa.Table]:
    if isinstance(part, pa.Table):
        yield part
        return
    with open_binary(part) as source:
        file = pq.ParquetFile(source, pre_buffer=False)
        if not file.num_row_groups:
            yield file.schema_arrow.empty_table()
        yield from (file.read_row_group(index, use_threads=False) for index in range(file.num_row_groups))


def _build_hash_filter(node_ids: NodeIds) -> Callable[[pa.Table], pa.Table]:
    """Return a filter for the rows in the hash buckets of `node_ids`. It is three times as fast as an exact one."""
    bit_count = min(len(node_ids).bit_length() + _FILTER_EXTRA_BITS, _MAX_FILTER_BITS)

    is_requested = np.zeros(1 << bit_count, bool)
    is_requested[_compute_buckets(node_ids, bit_count)] = True
    return lambda table: table.take(
        np.flatnonzero(is_requested.take(_compute_buckets(table["node"].to_numpy(), bit_count)))
    )


class ValueTextIndex:
    """The text of a column's value nodes, by id."""

    def __init__(self, value_counts: pa.Table) -> None:
        self._node_index = pd.Index(value_counts["node"].to_numpy())
        self._texts = value_counts["value"].combine_chunks()

    def get_texts(self, node_ids: NodeIds) -> pa.Array:
        """Return the text of each of `node_ids`, or null for an unknown id."""
        indexes = self._node_index.get_indexer(node_ids)
        return self._texts.take(pa.array(indexes, mask=indexes < 0))


class GraphRecord(BaseModel, extra="forbid"):
    """The content of `graph.json`."""

    columns: list[ColumnProfile]
    fds: list[FD]
    formulas: list[FittedFormula] | None = None


@dataclass(frozen=True)
class TableGraph:
    columns: list[ColumnProfile]
    fds: list[FD]
    edges: Shards  # results of `encode_edges`
    value_counts: list[NodeCounts]  # by column; empty for a continuous column, whose ids encode its values
    formulas: list[FittedFormula] | None = None  # None if they have not been searched for

    @classmethod
    def build(
        cls,
        masked: Shards,
        edges: Shards,
        columns: Sequence[ColumnProfile],
        fds: Sequence[FD],
        directory: UPath | None,
        formulas: list[FittedFormula] | None = None,
    ) -> Self:
        """Count the value nodes of `edges`, with their text from `masked`, and save to `directory` if it is given."""
        names = [column.name for column in columns if not column.is_continuous]
        inputs = zip(iterate_column_shards(masked, names), iterate_column_shards(edges, names), strict=True)
        value_counts = [
            NodeCounts.sum_tables(
                [EMPTY_VALUE_COUNTS] if column.is_continuous else _count_value_nodes(*next(inputs), column),
                directory and get_column_path(directory / _NODES_DIRECTORY, index),
            )
            for index, column in enumerate(columns)
        ]
        if directory is not None:
            fields = GraphRecord(columns=list(columns), fds=list(fds), formulas=formulas).model_dump(mode="json")
            (directory / _GRAPH_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION} | fields), "utf-8")
        return cls(list(columns), list(fds), edges, value_counts, formulas)

    @classmethod
    def from_table(cls, table: pa.Table, columns: Sequence[ColumnProfile], fds: Sequence[FD]) -> Self:
        """Build the graph of `table` in memory."""
        return cls.build(Shards([table]), Shards([encode_edges(table, columns)]), columns, fds, None)

    @classmethod
    def load(cls, directory: UPath, edges: Shards) -> Self:
        # Format 1 differs only in that it has no version key.
        fields = {"format_version": 1} | json.loads((directory / _GRAPH_FILE).read_bytes())
        record = GraphRecord.model_validate(migrate_fields(fields, _GRAPH_FILE, dict))
        paths = [get_column_path(directory / _NODES_DIRECTORY, index) for index in range(len(record.columns))]
        return cls(record.columns, record.fds, edges, [NodeCounts([path]) for path in paths], record.formulas)

    def read_texts(self, column_index: int, node_ids: NodeIds) -> pa.Array:
        return ValueTextIndex(self.value_counts[column_index].read_counts(node_ids)).get_texts(node_ids)


def _count_value_nodes(masked: Shards, edges: Shards, column: ColumnProfile) -> Iterator[pa.Table]:
    for shard_index in range(len(masked)):
        codes, node_ids = pd.factorize(edges.read_shard(shard_index, [column.name])[0].to_numpy())
        is_value = node_ids != NO_NODE
        if not is_value.any():
            yield EMPTY_VALUE_COUNTS
            continue
        example_rows = np.zeros(len(node_ids), np.int64)
        example_rows[codes] = np.arange(len(codes))
        texts = to_text(masked.read_shard(shard_index, [column.name])[0].take(example_rows[is_value]))
        yield pa.table([node_ids[is_value], texts, np.bincount(codes)[is_value]], schema=EMPTY_VALUE_COUNTS.schema)
