"""Counts values and the pairs of FDs over all rows of a table, in NumPy or else out of core, with equal results."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grimp_ops.data.arrays import (
    ArrowArray,
    IntArray,
    ValueCounts,
    compute_null_mask,
    decode_array,
    is_temporal_type,
    to_text,
)
from grimp_ops.data.shards import Shards, connect_duckdb
from grimp_ops.data.threads import map_in_threads
from grimp_ops.spec import FD
from grimp_ops.statistics.grouping import convert_to_keys

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Memory bounds. The least frequent values and the smallest groups are omitted first.
MAX_VALUE_COUNT = 200_000
MAX_CONSISTENT_PAIR_COUNT = 150_000
MAX_VIOLATING_PAIR_COUNT = 1_000_000
MAX_IN_MEMORY_ROW_COUNT, MAX_IN_MEMORY_CELL_COUNT = 1_500_000, 30_000_000  # a cell takes 4 bytes
_DUCKDB_MEMORY_LIMIT = "2GB"  # measured: the FDs of 100 million rows exceed the default limit, although it spills


class FDCounts(NamedTuple):
    fd: FD
    pairs: pa.Table  # the input of ContingencyTable
    violation_count: int  # rows outside their group's majority
    omitted_row_count: int  # rows of the consistent groups of several rows that `pairs` omits
    omitted_group_count: int


class _EncodedColumn(NamedTuple):
    codes: NDArray[np.int32]  # indexes into `values`, or -1 for null
    values: pa.Array  # ascending, from `_encode_keys`


class TableCounter(ExitStack):
    """A context manager, because it connects to DuckDB if `shards` do not fit in memory."""

    def __init__(self, shards: Shards) -> None:
        super().__init__()
        self._shards, self._row_count = shards, shards.num_rows
        self._is_in_memory = self._row_count <= min(
            MAX_IN_MEMORY_ROW_COUNT, MAX_IN_MEMORY_CELL_COUNT // len(shards.schema)
        )
        self._get_column = cache(self._encode_column)

    def count_fd_pairs(self, fds: Sequence[FD]) -> list[FDCounts]:
        if self._is_in_memory:
            self.load_columns([name for fd in fds for name in (*fd.left, fd.right)])
            return map_in_threads(lambda fd: self._decode_pairs(fd, *self._count_pairs(fd)), fds, self._row_count)
        counts = {one.fd: one for left in dict.fromkeys(fd.left for fd in fds) for one in self._query_fds(left, fds)}
        return [counts[fd] for fd in fds]

    def count_text_values(self, column_name: str) -> ValueCounts:
        """Return the most frequent values of a text column, by descending count."""
        if self._is_in_memory:
            codes, values = self._get_column(column_name)
            counts = np.bincount(codes + 1, minlength=1)[1:]
            order = np.argsort(-counts, kind="stable")[:MAX_VALUE_COUNT]
            return ValueCounts(values.take(order), counts[order])
        self._database.register("cells", _scan_columns(self._shards, [column_name]))
        query = "SELECT c0, count(*) AS n FROM cells WHERE c0 IS NOT NULL GROUP BY c0 ORDER BY n DESC, c0 LIMIT ?"
        table = self._database.sql(query, params=[MAX_VALUE_COUNT]).to_arrow_table()
        return ValueCounts(to_text(table["c0"]), table["n"].to_numpy())

    def load_columns(self, column_names: Sequence[str]) -> None:
        """Encode the columns in threads, for the counts that follow."""
        if self._is_in_memory:
            map_in_threads(self._get_column, dict.fromkeys(column_names), self._row_count)

    @cached_property
    def _database(self) -> DuckDBPyConnection:
        return self.enter_context(connect_duckdb(_DUCKDB_MEMORY_LIMIT))

    def _encode_column(self, column_name: str) -> _EncodedColumn:
        encoded = _scan_columns(self._shards, [column_name]).read_all()[0].dictionary_encode().combine_chunks()
        order = pc.sort_indices(encoded.dictionary).to_numpy()
        ranks = np.full(len(order) + 1, -1, np.int32)
        ranks[order] = np.arange(len(order))
        return _EncodedColumn(ranks[encoded.indices.fill_null(-1).to_numpy()], encoded.dictionary.take(order))

    def _count_pairs(self, fd: FD) -> tuple[pa.Table, int, int, int]:
        """Return the result of `_query_pairs`."""
        columns = [self._get_column(name) for name in (*fd.left, fd.right)]
        rows = np.flatnonzero(np.logical_and.reduce([column.codes >= 0 for column in columns]))
        groups = np.zeros(len(rows), np.int64)
        for index, (codes, values) in enumerate(columns[:-1]):
            groups = groups * len(values) + codes[rows]
            groups = np.unique(groups, return_inverse=True)[1] if index else groups  # so that no product overflows
        group_rows, value_count = np.zeros(groups.max(initial=0) + 1, np.int64), max(len(columns[-1].values), 1)
        group_rows[groups] = rows
        pair_codes, counts = np.unique(groups * value_count + columns[-1].codes[rows], return_counts=True)
        groups, right_codes = np.divmod(pair_codes, value_count)
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        sizes, pair_counts = np.add.reduceat(counts, starts), np.diff(starts, append=len(counts))
        violation_count = int((sizes - np.maximum.reduceat(counts, starts)).sum())
        order = np.argsort(-sizes.repeat(pair_counts), kind="stable")
        is_violating = (pair_counts > 1).repeat(pair_counts)[order]
        consistent, omitted = np.split(order[~is_violating], [MAX_CONSISTENT_PAIR_COUNT])
        kept: IntArray = np.concatenate([order[is_violating][:MAX_VIOLATING_PAIR_COUNT], consistent])
        keys = [values.take(codes[group_rows[groups[kept]]]) for codes, values in columns[:-1]]
        arrays = [*keys, columns[-1].values.take(right_codes[kept]), counts[kept]]
        omitted_sizes = counts[omitted][counts[omitted] > 1]
        pairs = pa.table(arrays, [*(f"c{index}" for index in range(len(columns))), "n"])
        return pairs, violation_count, int(omitted_sizes.sum()), len(omitted_sizes)

    def _query_fds(self, left: tuple[str, ...], fds: Sequence[FD]) -> Iterator[FDCounts]:
        """Count those of `fds` that have the left side `left`, in one scan."""
        fds = [fd for fd in fds if fd.left == left]
        cells = _scan_columns(self._shards, [*left, *(fd.right for fd in fds)])
        left_aliases, right_aliases = cells.schema.names[: len(left)], cells.schema.names[len(left) :]
        self._database.register("cells", cells)
        self._database.execute(f"""
            CREATE OR REPLACE TEMP TABLE combinations AS SELECT *, count(*) AS n FROM cells
            WHERE {" AND ".join(f"{alias} IS NOT NULL" for alias in left_aliases)} GROUP BY ALL
        """)
        for fd, alias in zip(fds, right_aliases, strict=True):
            yield self._decode_pairs(fd, *_query_pairs(self._database, ", ".join(left_aliases), alias))

    def _decode_pairs(self, fd: FD, pairs: pa.Table, *totals: int) -> FDCounts:
        types = [self._shards.schema.field(name).type for name in (*fd.left, fd.right)]
        keys = {f"c{index}": _decode_keys(pairs[index], data_type) for index, data_type in enumerate(types)}
        return FDCounts(fd, pa.table(keys | {"row_count": pairs["n"]}), *totals)


def _query_pairs(database: DuckDBPyConnection, left: str, right: str) -> tuple[pa.Table, int, int, int]:
    """Return the fields of FDCounts after `fd`, for the aliases `left` and `right` of the table `combinations`."""
    database.execute(f"""
        CREATE OR REPLACE TEMP TABLE pairs AS
        SELECT {left}, {right}, sum(n)::BIGINT AS n FROM combinations WHERE {right} IS NOT NULL GROUP BY ALL;
        CREATE OR REPLACE TEMP TABLE groups AS
        SELECT {left}, min({right}) AS {right}, sum(n)::BIGINT AS size, max(n) AS majority FROM pairs GROUP BY ALL
    """)
    violating_groups = database.sql(f"""
        SELECT {left}, pairs.{right}, n FROM pairs JOIN (FROM groups WHERE majority < size) USING ({left})
        ORDER BY size DESC, {left}, pairs.{right} LIMIT {MAX_VIOLATING_PAIR_COUNT}
    """).to_arrow_table()
    consistent_groups = database.sql(f"""
        SELECT {left}, {right}, size AS n FROM groups WHERE majority = size
        ORDER BY size DESC, {left} LIMIT {MAX_CONSISTENT_PAIR_COUNT}
    """).to_arrow_table()
    violation_count, row_count, group_count = database.execute("""
        SELECT coalesce(sum(size - majority), 0), coalesce(sum(size) FILTER (majority = size AND size > 1), 0),
            count(*) FILTER (majority = size AND size > 1) FROM groups
    """).fetchall()[0]
    sizes = consistent_groups["n"].to_numpy()
    pairs = pa.concat_tables([violating_groups, consistent_groups])
    return pairs, violation_count, row_count - int(sizes[sizes > 1].sum()), group_count - int((sizes > 1).sum())


def _scan_columns(shards: Shards, column_names: Sequence[str]) -> pa.RecordBatchReader:
    """Stream the columns under the aliases c0, c1 and so on, so that no column name enters a query."""

    def encode_batch(table: pa.Table) -> pa.RecordBatch:
        return pa.record_batch(
            {f"c{i}": _encode_keys(decode_array(table[name])) for i, name in enumerate(column_names)}
        )

    batches = (encode_batch(shards.read_shard(index, column_names)) for index in range(len(shards)))
    empty_table = pa.schema(map(shards.schema.field, dict.fromkeys(column_names))).empty_table()
    return pa.RecordBatchReader.from_batches(encode_batch(empty_table).schema, batches)


def _is_encoded_as_integer(data_type: pa.DataType) -> bool:
    """Numbers and timestamps are grouped by their bit patterns, which is fast and exact in DuckDB."""
    is_number = pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
    return (is_number or is_temporal_type(data_type)) and data_type.bit_width >= 32


def _encode_keys(array: pa.Array) -> pa.Array:
    if not _is_encoded_as_integer(array.type):
        return convert_to_keys(array)
    if pa.types.is_floating(array.type):
        array = pc.if_else(compute_null_mask(array), None, array)
    return array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())


def _decode_keys(encoded: ArrowArray, data_type: pa.DataType) -> pa.Array:
    data_type = decode_array(pa.nulls(0, data_type)).type
    return to_text(decode_array(encoded).view(data_type) if _is_encoded_as_integer(data_type) else encoded)
