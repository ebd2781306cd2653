import pyarrow as pa
import pytest

from grimp_ops.data.shards import Shards
from grimp_ops.demo import generate
from grimp_ops.errors import InputError
from grimp_ops.evaluate.holdout import evaluate_table
from grimp_ops.spec import Spec


@pytest.fixture(scope="module")
def evaluation():
    names = ["line_id", "zip", "city", "state", "gift", "quantity", "unit_price", "amount"]
    table = generate(1500).dirty.select(names)
    spec = Spec(key="line_id", fds="zip -> city", columns={"state": {"fill": False}})
    return evaluate_table(Shards([table.slice(0, 700), table.slice(700)]), spec, 800, 0.1)


def test_evaluate_table_samples_large_table(evaluation):
    assert evaluation.rows == 1500
    assert 750 <= evaluation.sampled_rows <= 800


def test_evaluate_table_skips_key_and_unfillable_columns(evaluation):
    assert [column.name for column in evaluation.columns] == [
        "zip",
        "city",
        "gift",
        "quantity",
        "unit_price",
        "amount",
    ]


def test_evaluate_table_scores_each_method_by_column(evaluation):
    city, amount = evaluation.columns[1], evaluation.columns[-1]
    assert min(city.scores["grimp_ops"], city.scores["funforest"], city.scores["fd_repair"]) > 0.75
    assert city.scores["mode"] < 0.3
    assert city.filled > 0.7
    assert city.filled_right > 0.95
    assert sum(frequency_bin.cells for frequency_bin in city.errors_by_frequency) == city.hidden
    assert (amount.metric, amount.errors_by_frequency) == ("nrmse", [])
    assert amount.scores["grimp_ops"] < amount.scores["mode"]


def test_evaluate_table_does_not_leak_hidden_cells(evaluation):
    assert evaluation.columns[2].scores["grimp_ops"] < 0.97  # whether an order is a gift is random


def test_evaluate_table_result_holds_no_cell_value(evaluation):
    assert "York" not in evaluation.model_dump_json()


def test_evaluate_table_rejects_table_without_known_cells():
    with pytest.raises(InputError, match="too few known cells"):
        evaluate_table(Shards([pa.table({"a": pa.array([None], pa.string())})]), Spec(), 100, 0.1)


@pytest.mark.parametrize(
    "cells",
    [
        {"only": ["a", "b"] * 20},
        {"a": ["x", "y", "x"], "b": [1, 2, None]},
        {
            "huge": [1e308, 1.5, float("inf"), 2.5] * 10,
            "same": [1] * 40,
            "none": [None] * 40,
            "list": [[1]] * 40,
        },
    ],
)
def test_evaluate_table_handles_degenerate_tables(cells):
    assert evaluate_table(Shards([pa.table(cells)]), Spec(), 100, 0.5).hidden > 0
