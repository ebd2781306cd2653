import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from grimp_ops.evaluate.baselines import ForestParameters, impute_fd_repair, impute_funforest, impute_mode_or_mean
from grimp_ops.evaluate.metrics import (
    compute_match_mask,
)
from grimp_ops.spec import Spec

SMALL_FOREST = ForestParameters(tree_count=10, max_iteration_count=2)


def parse_fds(*texts):
    return Spec(fds=texts).fds


def test_impute_mode_or_mean_fills_by_column_type():
    table = pd.DataFrame({"word": ["a", "b", "b", None], "number": [1, 2, 6, None], "nothing": [None] * 4})
    assert impute_mode_or_mean(table).iloc[3].tolist() == ["b", 3, None]


def test_impute_fd_repair_uses_group_mode():
    table = pd.DataFrame(
        {
            "a": list("xxxxxy") + [None] * 2,
            "b": [1, 1, 1, 1, 2, 1, 1, 1],
            "c": ["p", "q", "q", *[None] * 3, "r", None],
        },
        index=range(10, 18),
    )
    assert impute_fd_repair(table, parse_fds("a, b -> c"))["c"].fillna("-").tolist() == list("pqqq--r-")


def test_impute_funforest_beats_missforest_with_noise_columns():
    random = np.random.default_rng(0)
    truth = pd.DataFrame(random.random((400, 30))).add_prefix("noise")
    truth["zip"] = random.integers(40, size=400)
    truth["city"] = random.permutation(list("abcdefgh") * 5)[truth["zip"]]
    masked = truth.assign(city=truth["city"].mask(truth.index < 80))
    with_fd, without = (
        impute_funforest(masked, given, SMALL_FOREST)["city"][:80] for given in (parse_fds("zip -> city"), ())
    )
    assert (
        compute_match_mask(truth["city"][:80], with_fd).mean()
        > 0.9
        > 0.6
        > compute_match_mask(truth["city"][:80], without).mean()
    )


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.sampled_from([1.0, 1e308, None])), min_size=1))
def test_impute_funforest_keeps_known_cells_and_fills_the_rest(rows):
    table = pd.DataFrame(rows, columns=["word", "number"]).astype({"number": float})
    filled = impute_funforest(table, parse_fds("word -> number"), ForestParameters(tree_count=2, max_iteration_count=1))
    for name, column in table.items():
        assert compute_match_mask(column.dropna(), filled[name][column.notna()]).all()
        assert filled[name].notna().all() == column.notna().any()
