from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from upath import UPath

from grimp_ops import GrimpError, Spec
from grimp_ops.graph.node_ids import decode_numbers
from grimp_ops.model import Model, train_model
from grimp_ops.model.base import Record, StoredArray
from grimp_ops.model.experts.base import EXPERT_REGISTRY, ExpertOutput, build_estimate_features
from tests.support.graphs import build_graph


class SineExpert(Record):
    """Predicts column 1 as the sine of column 0, which no built-in expert can fit."""

    kind: Literal["sine"] = "sine"
    amplitude: StoredArray

    @classmethod
    def fit_experts(cls, context):
        x, y = decode_numbers(context.matrix)
        return {1: [cls(amplitude=np.nanmedian(y / np.sin(x), keepdims=True))]}

    def predict_column(self, rows, expert_index):
        scaler = rows.encoders[rows.target_index].scaler
        z_scores = (self.amplitude * np.sin(decode_numbers(rows.matrix[0])) - scaler.mean) / scaler.std
        z_scores, errors = np.nan_to_num(z_scores), np.where(np.isnan(z_scores), np.inf, 0)
        return ExpertOutput(build_estimate_features(z_scores, errors, scaler), formula=(z_scores, errors))

    def describe_evidence(self, column_names):
        return f"the sine of {column_names[0]}"


def test_register_factory_adds_an_expert_that_trains_predicts_and_reloads(tmp_path, monkeypatch):
    angles = np.random.default_rng(0).uniform(1, 500, 300).round(2)
    expected = (70 * np.sin(angles)).round(3)
    frame = pd.DataFrame({"angle": angles, "height": np.where(np.arange(300) < 10, np.nan, expected)})
    with monkeypatch.context() as patch:
        patch.setattr(EXPERT_REGISTRY, "_import_path_by_name", dict(EXPERT_REGISTRY._import_path_by_name))
        EXPERT_REGISTRY.register_factory("sine", f"{__name__}:SineExpert")
        train_model(build_graph(frame), Spec(), UPath(tmp_path))
        prediction = Model.load(UPath(tmp_path)).predict_null_cells(pa.table(frame), ["height"])["height"]
    assert prediction.value.cast(pa.float64()).to_numpy() == pytest.approx(expected[:10], abs=0.002)
    assert prediction.is_determined.all()
    assert set(prediction.evidence.to_pylist()) == {"the sine of angle"}
    with pytest.raises(GrimpError, match="'sine', which is not registered"):
        Model.load(UPath(tmp_path))
