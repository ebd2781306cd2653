from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from grimp_ops.data.shards import Shards
from grimp_ops.spec import FD
from grimp_ops.statistics import table_counts
from grimp_ops.statistics.fd_counts import ContingencyTable
from grimp_ops.statistics.table_counts import TableCounter


def build_shards(seed):
    random = np.random.default_rng(seed)
    return [pa.table({name: random.integers(0, 5, 40) for name in ("group_id", "value", "weight")}) for _ in range(3)]


@pytest.mark.parametrize("seed", range(3))
def test_count_fd_pairs_equals_direct_count(seed):
    shards = build_shards(seed)
    expected = Counter((str(row["group_id"]), str(row["value"])) for shard in shards for row in shard.to_pylist())
    with TableCounter(Shards(shards)) as counter:
        (counts,) = counter.count_fd_pairs([FD(left=["group_id"], right="value")])
    assert {(row["c0"], row["c1"]): row["row_count"] for row in counts.pairs.to_pylist()} == expected
    assert counts.violation_count == ContingencyTable(counts.pairs).minority_counts.sum()


@pytest.mark.parametrize("row_count", [0, 1, 300])
def test_count_fd_pairs_and_count_text_values_give_equal_results_in_memory_and_in_duckdb(monkeypatch, row_count):
    rng = np.random.default_rng(0)
    values = {
        "text": ["b", "é", "B", "", "a a"],
        "number": [-1.5, 0.0, 2.0, float("nan")],
        "code": list(range(-40, 40)),
    }
    table = pa.table(
        {name: pa.array(rng.choice(cells, 300), mask=rng.random(300) < 0.1) for name, cells in values.items()}
    ).slice(0, row_count)
    shards = Shards([table.slice(0, 100), table.slice(min(100, row_count))])
    fds = [
        FD(left=["code"], right="text"),
        FD(left=["code"], right="number"),
        FD(left=["text", "number"], right="code"),
    ]
    monkeypatch.setattr(table_counts, "MAX_CONSISTENT_PAIR_COUNT", 2)
    monkeypatch.setattr(table_counts, "MAX_VIOLATING_PAIR_COUNT", 100)
    results = []
    for max_row_count in (-1, 300):
        monkeypatch.setattr(table_counts, "MAX_IN_MEMORY_ROW_COUNT", max_row_count)
        with TableCounter(shards) as counter:
            texts = counter.count_text_values("text")
            results.append([*counter.count_fd_pairs(fds), texts.texts, texts.counts.tolist()])
    assert results[0] == results[1]
