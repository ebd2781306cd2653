from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from upath import UPath

from grimp_ops.graph.neighbor_counts import GroupCounter, GroupKeyColumn, NeighborCountIndex, compute_group_ids
from grimp_ops.graph.node_ids import decode_numbers, encode_numbers
from grimp_ops.graph.table_graph import NodeCounts

CELLS = st.sampled_from([np.nan, 0.0, 1.0, 2.0, -3.5])
KEY_INDEXES = [[0], [0, 1]]
GROUP_KEYS = [tuple(GroupKeyColumn(index, 0.0) for index in indexes) for indexes in KEY_INDEXES]


def count_neighbors(matrix):
    group_ids = compute_group_ids(GROUP_KEYS, matrix, matrix.shape[1])
    z_scores = np.nan_to_num(decode_numbers(matrix[2]))
    counter = GroupCounter(matrix, matrix[2], z_scores)
    return group_ids, pa.concat_tables(counter.count_groups(key, salt, True) for salt, key in enumerate(GROUP_KEYS))


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=25))
def test_compute_statistics_leaves_out_the_row_itself(rows):
    table = np.array(rows)
    matrix = encode_numbers(table.T.copy())
    group_ids, counts = count_neighbors(matrix)
    count_index = NeighborCountIndex(NodeCounts.sum_tables([counts], None).read_counts(), matrix[2, :0])
    statistics = count_index.compute_statistics(group_ids, group_ids != 0, matrix[2], np.nan_to_num(table[:, 2]))
    for key_index, indexes in enumerate(KEY_INDEXES):
        for row_index, row in enumerate(table):
            is_neighbor = (table[:, indexes] == row[indexes]).all(1) & (np.arange(len(table)) != row_index)
            values, cell = table[is_neighbor & ~np.isnan(table[:, 2]), 2], (key_index, row_index)
            assert statistics.support[cell] == len(values)
            assert statistics.matching_count[cell] == (values == row[2]).sum()
            if len(values) > 1:
                pair_count = sum(n * (n - 1) for n in Counter(values).values())
                assert statistics.purity[cell] == pytest.approx(pair_count / len(values) / (len(values) - 1))
                assert statistics.mean[cell] == pytest.approx(values.mean())
                assert statistics.std[cell] == pytest.approx(values.std(), abs=1e-6)


def test_sum_tables_gives_the_same_counts_in_memory_and_out_of_core(tmp_path, monkeypatch):
    monkeypatch.setattr("grimp_ops.graph.table_graph._MAX_IN_MEMORY_SUM_COUNT", 100)
    matrix = encode_numbers(np.random.default_rng(0).integers(0, 9, (3, 500)) / 7)
    expected = NodeCounts.sum_tables([count_neighbors(matrix)[1]], None).read_counts()
    tables = (count_neighbors(shard.copy())[1] for shard in np.split(matrix, 5, axis=1))
    on_disk = NodeCounts.sum_tables(tables, UPath(tmp_path / "counts.parquet"))
    order = [("node", "ascending"), ("value", "ascending")]
    assert on_disk.read_counts().sort_by(order).equals(expected.sort_by(order))
    node_ids = expected["node"].to_numpy()[:1]
    assert set(on_disk.read_counts(node_ids)["node"].to_pylist()) == set(node_ids.tolist())
