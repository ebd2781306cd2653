"""A table as an ordered list of shards, so that the same code handles tables in memory and on disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import IO, TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from grimp_ops.data.arrays import IntArray
from grimp_ops.data.paths import create_temporary_directory

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SAMPLE_BLOCK_ROW_COUNT = 32  # heuristic: adjacent rows are often related, as the lines of one order are
MAX_THREAD_COUNT = 4  # heuristic: each thread holds a shard in memory
_DUCKDB_MEMORY_LIMIT = "600MB"


class Shards:
    """One or more `parts` with the same schema. Each is a table or the path of a Parquet file."""

    def __init__(self, parts: Sequence[pa.Table | UPath]) -> None:
        self.parts = list(parts)

    def __len__(self) -> int:
        return len(self.parts)

    def __iter__(self) -> Iterator[pa.Table]:
        return (self.read_shard(index) for index in range(len(self)))

    def read_shard(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        part = self.parts[index]
        if isinstance(part, pa.Table):
            return part if columns is None else part.select(columns)
        return read_parquet(part, columns)

    def map_shards[R](self, function: Callable[[pa.Table], R], columns: Sequence[str] | None = None) -> Iterator[R]:
        """Yield the result for each shard, in order. Threads read the next shards and call `function` on them."""
        return iterate_in_threads(lambda index: function(self.read_shard(index, columns)), range(len(self)))

    @cached_property
    def schema(self) -> pa.Schema:
        part = self.parts[0]
        if isinstance(part, pa.Table):
            return part.schema
        with open_binary(part) as file:
            return pq.read_schema(file)

    @cached_property
    def row_offsets(self) -> list[int]:
        """The index of each shard's first row, followed by the total row count."""
        return np.cumsum([0, *map(_count_rows, self.parts)]).tolist()

    @property
    def num_rows(self) -> int:
        return self.row_offsets[-1]

    def sample_rows(self, row_count: int, seed: int = 0) -> pa.Table:
        """Return about `row_count` rows in table order. The result does not depend on the shard boundaries."""
        if self.num_rows <= row_count:
            return pa.concat_tables(self)
        size = _SAMPLE_BLOCK_ROW_COUNT
        blocks = np.random.default_rng(seed).choice(-(-self.num_rows // size), -(-row_count // size), replace=False)
        indexes = (np.sort(blocks)[:, None] * size + np.arange(size)).ravel()
        return self.take_rows(indexes[indexes < self.num_rows])

    def take_rows(self, indexes: IntArray, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the rows at `indexes`, which must be ascending."""
        rows_by_shard = np.split(indexes, np.searchsorted(indexes, self.row_offsets[1:-1]))

        def take_shard_rows(index: int) -> pa.Table:
            return self.read_shard(index, columns).take(rows_by_shard[index] - self.row_offsets[index])

        tables = list(iterate_in_threads(take_shard_rows, [i for i, rows in enumerate(rows_by_shard) if len(rows)]))
        return pa.concat_tables(tables) if tables else self.schema.empty_table().select(columns or self.schema.names)


class JoinedShards(Shards):
    """The columns of several `tables` that have the same rows and shard boundaries."""

    def __init__(self, *tables: Shards) -> None:
        super().__init__(tables[0].parts)
        self._tables = tables

    def read_shard(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        arrays: dict[str, pa.ChunkedArray] = {}
        for table in self._tables:
            if names := [name for name in table.schema.names if columns is None or name in columns]:
                arrays |= dict(zip(names, table.read_shard(index, names).columns, strict=True))
        schema = self.schema if columns is None else pa.schema(map(self.schema.field, columns))
        return pa.table([arrays[name] for name in schema.names], schema=schema)

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([field for table in self._tables for field in table.schema])


class SelectedShards(JoinedShards):
    """The columns `names` of `table`."""

    def __init__(self, table: Shards, names: Sequence[str]) -> None:
        super().__init__(table)
        self.schema = pa.schema(map(table.schema.field, names))

    def read_shard(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        return super().read_shard(index, self.schema.names if columns is None else columns)


def iterate_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on several cores. It takes only a few `items` ahead, so each item and result may be a shard."""
    thread_count = min(pa.cpu_count(), MAX_THREAD_COUNT)
    if thread_count == 1 or (isinstance(items, Sized) and len(items) < 2):
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=thread_count)


def open_binary(path: UPath) -> IO[bytes]:
    """Open `path` for reading. Several threads may read the same file at once."""
    if path.protocol == "memory":  # fsspec's memory file system shares one file position among all readers
        return pa.BufferReader(path.fs.cat_file(path.path))
    if path.protocol in ("", "file"):  # reads without holding the GIL
        return pa.OSFile(path.path)
    return path.open("rb")


def read_parquet(path: UPath, columns: Sequence[str] | None = None) -> pa.Table:
    with open_binary(path) as file:
        table = pq.ParquetFile(file).read(columns)
    return table if columns is None else table.select(columns)


def write_parquet(table: pa.Table, path: UPath) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        pq.write_table(table, file)


@contextmanager
def connect_duckdb(memory_limit: str = _DUCKDB_MEMORY_LIMIT) -> Iterator[DuckDBPyConnection]:
    """Yield a connection for out-of-core aggregation, which spills to a private temporary directory."""
    import duckdb

    with create_temporary_directory() as spill_directory:
        config: dict = {
            "memory_limit": memory_limit,
            "temp_directory": str(spill_directory),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as connection:
            yield connection


def _count_rows(part: pa.Table | UPath) -> int:
    if isinstance(part, pa.Table):
        return part.num_rows
    with open_binary(part) as file:
        return pq.read_metadata(file).num_rows
