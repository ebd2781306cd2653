"""Reads for code that visits a table column by column.

Each read of a Parquet file parses the metadata of all its columns, so one read for each column takes quadratic time.
"""

from collections.abc import Iterator, Sequence
from itertools import batched

from grimp_ops.data.shards import Shards

MAX_LOADED_CELL_COUNT = 1_000_000  # bounds the memory


def load_small_columns(shards: Shards, column_names: Sequence[str]) -> Shards:
    """Return the columns `column_names` in memory, or `shards` itself if they have too many cells."""
    if shards.num_rows * len(column_names) > MAX_LOADED_CELL_COUNT:
        return shards
    return Shards([shards.read_shard(index, column_names) for index in range(len(shards))])


def iterate_column_shards(shards: Shards, column_names: Sequence[str]) -> Iterator[Shards]:
    """Yield, for each of `column_names`, shards that include that column. Adjacent columns share one read."""
    for names in batched(column_names, max(MAX_LOADED_CELL_COUNT // max(shards.num_rows, 1), 1), strict=False):
        yield from [load_small_columns(shards, names)] * len(names)
