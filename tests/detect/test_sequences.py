import numpy as np
import pandas as pd
import pytest

import grimp_ops

ROW_COUNT, LOST_ROWS = 120, [1, 40, 41, 77]


@pytest.fixture(scope="module")
def truth():
    rng, rows = np.random.default_rng(0), np.arange(ROW_COUNT)
    return pd.DataFrame(
        {
            "line": pd.array(rows + 1001, "Int64"),
            "week": pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * rows, "D"),
            "with_one_jump": pd.array(rows + (rows > 90), "Int64"),
            "shop": rng.choice(["north", "south"], ROW_COUNT),
        }
    )


@pytest.mark.parametrize("shard_rows", [41, 1000])
def test_clean_fills_only_the_inner_gaps_of_an_exact_sequence(truth, shard_rows):
    damaged = truth.copy()
    damaged.loc[[*LOST_ROWS, ROW_COUNT - 1], "line"] = None
    damaged.loc[[row + 5 for row in LOST_ROWS], "week"] = None
    damaged.loc[[row + 10 for row in LOST_ROWS], "with_one_jump"] = None
    result = grimp_ops.clean(damaged, shard_rows=shard_rows)
    pd.testing.assert_frame_equal(result.table[["line", "week"]][:-1], truth[["line", "week"]][:-1])
    by_sequence = result.changes[result.changes.evidence.str.contains("same step", na=False)]
    assert sorted(by_sequence.column) == ["line"] * 4 + ["week"] * 4
    assert set(by_sequence.reason) == {"determined"}
