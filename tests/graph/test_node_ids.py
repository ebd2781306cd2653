import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grimp_ops.data.arrays import FIBONACCI_HASH_MULTIPLIER
from grimp_ops.graph.node_ids import combine_hashes, encode_cells, find_id_indexes
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind


@given(st.lists(st.none() | st.text("0179a ", max_size=16), max_size=20), st.sampled_from([Kind.CODE, Kind.CATEGORY]))
def test_encode_cells_gives_equal_ids_only_to_equal_texts(texts, kind):
    ids = encode_cells(pa.chunked_array([texts], pa.string()), ColumnProfile(name="c", kind=kind)).tolist()
    assert len(set(ids)) == len(set(texts)) == len(set(zip(ids, texts, strict=True)))
    assert [node_id == 0 for node_id in ids] == [text is None for text in texts]


def test_combine_hashes_equals_the_pandas_hash_of_stored_models():
    first, second = np.random.default_rng(0).integers(2**64, size=(2, 100), dtype=np.uint64)
    expected = pd.util.hash_array(pd.util.hash_array(first + np.uint64(FIBONACCI_HASH_MULTIPLIER)) + second)
    assert combine_hashes([first, second]).tolist() == expected.tolist()


@pytest.mark.parametrize(("distinct_count", "id_count"), [(0, 4), (4, 0), (10, 40), (300, 1000)])
def test_find_id_indexes_returns_the_index_or_minus_one(distinct_count, id_count):
    rng = np.random.default_rng(0)
    distinct_ids = rng.permutation(distinct_count).astype(np.uint64)
    ids = rng.integers(2 * distinct_count + 1, size=(2, id_count), dtype=np.uint64)
    index_by_id = {node_id: index for index, node_id in enumerate(distinct_ids)}
    expected = [[index_by_id.get(node_id, -1) for node_id in row] for row in ids]
    assert find_id_indexes(distinct_ids, ids).tolist() == expected
