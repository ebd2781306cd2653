import numpy as np
import pyarrow as pa
import pytest
from upath import UPath

import grimp_ops
from grimp_ops.data.arrays import to_text
from grimp_ops.data.shards import Shards
from grimp_ops.detect.engine import detect_issues, fit_detectors, fit_post_training_detectors, revise_issues
from grimp_ops.detect.state import DetectionState
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.spec import Spec
from grimp_ops.statistics.error_mixture import fit_channel_rates
from tests.support.detection import TOWNS, repeat_values, replace_values

ERROR_ROWS = range(5, 1000, 40)


def build_rents(is_dirty):
    """The rents span three decades, so a rent that is 100 times too large is no outlier."""
    random = np.random.default_rng(0)
    sizes = random.integers(0, 12, 1000)
    rents = (10 ** (1 + sizes / 4) * random.lognormal(0, 0.05, 1000)).round(2)
    observed = rents.copy()
    observed[ERROR_ROWS] *= 100 if is_dirty else 1
    return pa.table({"size": [f"size {'ABCDEFGHIJKL'[size] * 3}" for size in sizes], "rent": observed.round(2)}), rents


class MedianPredictor:
    """Predicts `rent` as the median for the row's `size`."""

    def __init__(self, table):
        self._medians = table.to_pandas().groupby("size")["rent"].median().round(2)

    def predict_cells(self, table, cell_masks):
        if "rent" not in cell_masks:
            return {}
        rows = np.flatnonzero(cell_masks["rent"])
        fields = dict.fromkeys(Prediction.__dataclass_fields__) | {
            "rows": rows,
            "value": to_text(pa.array(self._medians[table["size"].take(rows).to_pylist()])),
            "candidates": pa.array([[None] * CANDIDATE_COUNT] * len(rows), pa.list_(pa.string(), CANDIDATE_COUNT)),
            "probabilities": np.zeros((len(rows), CANDIDATE_COUNT)),
        }
        return {"rent": Prediction(**fields)}


class ConstantPredictor:
    """Predicts `value` for every `city`, with a probability of 0.8."""

    def __init__(self, value):
        self._candidates = [value, *[None] * (CANDIDATE_COUNT - 1)]

    def predict_cells(self, table, cell_masks):
        if "city" not in cell_masks:
            return {}
        rows = np.flatnonzero(cell_masks["city"])
        fields = dict.fromkeys(Prediction.__dataclass_fields__) | {
            "rows": rows,
            "candidates": pa.array([self._candidates] * len(rows), pa.list_(pa.string(), CANDIDATE_COUNT)),
            "probabilities": np.tile(0.8 * np.eye(CANDIDATE_COUNT)[0], (len(rows), 1)),
        }
        return {"city": Prediction(**fields)}


def run_stages(table, directory, shard_size=1000, predictor=None, **switches):
    spec, predictor = Spec(detect={"outliers": False} | switches), predictor or MedianPredictor(table)
    fit_detectors(Shards([table]), spec, UPath(directory))
    state = DetectionState.load(UPath(directory))
    shards = {start: table.slice(start, shard_size) for start in range(0, len(table), shard_size)}
    outputs = {start: detect_issues(shard, start, state, spec) for start, shard in shards.items()}
    fit_post_training_detectors(Shards([masked for masked, _ in outputs.values()]), state, spec, predictor)
    return pa.concat_tables(
        revise_issues(shard, outputs[start][1], start, state, spec, predictor)[1] for start, shard in shards.items()
    )


@pytest.mark.parametrize(("predicted", "minimum", "maximum"), [(TOWNS[0], 0.7, 0.9), (TOWNS[1], 0.05, 0.3)])
def test_revise_issues_weighs_ambiguous_fd_violation_with_model(tmp_path, predicted, minimum, maximum):
    cities = repeat_values(TOWNS, 1000)
    table = pa.table({"depot": [f"{city} depot" for city in cities], "city": replace_values(cities, {0: TOWNS[1]})})
    issues = run_stages(table, tmp_path, predictor=ConstantPredictor(predicted)).to_pandas().set_index("column")
    assert issues.proposal["city"] == TOWNS[0]
    assert minimum < issues.confidence["city"] * issues.support["city"] <= maximum


def test_revise_issues_finds_power_of_ten_in_any_sharding(tmp_path):
    table, rents = build_rents(is_dirty=True)
    issues = run_stages(table, tmp_path)
    assert issues["row"].to_pylist() == list(ERROR_ROWS)
    assert issues["proposal"].cast(pa.float64()).to_pylist() == rents[ERROR_ROWS].tolist()
    assert run_stages(table, tmp_path, shard_size=300).equals(issues)
    assert len(run_stages(table, tmp_path, unlikely_values=False)) == 0


def test_revise_issues_keeps_clean_table(tmp_path):
    assert len(run_stages(build_rents(is_dirty=False)[0], tmp_path)) == 0


@pytest.mark.parametrize("seed", range(2))
def test_clean_repairs_power_of_ten_with_trained_model(seed):
    """The errors skew the model's means, so it depends on the seed how many confidences reach `min_confidence`."""
    table, rents = build_rents(is_dirty=True)
    changes = grimp_ops.clean(table.to_pandas(), model={"seed": seed}).changes
    assert changes.row.tolist() == list(ERROR_ROWS)
    is_right = changes.new_value.fillna(changes.suggested_value).astype(float) == rents[ERROR_ROWS]
    is_repaired = changes.action == "repaired"
    assert is_right.mean() >= 0.9 and is_right[is_repaired].all() and is_repaired.sum() >= 5


@pytest.mark.parametrize(("error_count", "expected"), [(1, 0), (20, 0.02)])
def test_fit_channel_rates_needs_several_cells(error_count, expected):
    ratios = np.zeros((1000, 2))
    ratios[:error_count, 0] = 1e9
    assert fit_channel_rates(ratios) == pytest.approx([expected, 0], abs=1e-4)
