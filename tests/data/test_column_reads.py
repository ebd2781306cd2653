import pyarrow as pa
import pytest
from upath import UPath

from grimp_ops.data import column_reads
from grimp_ops.data.shards import Shards, write_parquet


@pytest.mark.parametrize(("max_cell_count", "loaded_column_count"), [(3, None), (8, 2), (100, 4)])
def test_iterate_column_shards_loads_at_most_the_cell_limit(tmp_path, monkeypatch, max_cell_count, loaded_column_count):
    monkeypatch.setattr(column_reads, "MAX_LOADED_CELL_COUNT", max_cell_count)
    table = pa.table({name: [f"{name}{row}" for row in range(4)] for name in "abcd"})
    paths = [UPath(tmp_path / f"{index}.parquet") for index in range(2)]
    for index, path in enumerate(paths):
        write_parquet(table.slice(2 * index, 2), path)
    for name, shards in zip("dcba", column_reads.iterate_column_shards(Shards(paths), list("dcba")), strict=True):
        assert pa.concat_tables(shards)[name] == table[name]
        if loaded_column_count is None:
            assert shards.parts == paths
        else:
            assert [part.num_columns for part in shards.parts] == [loaded_column_count] * 2
