import numpy as np
import pandas as pd
import pytest

from grimp_ops.graph.table_graph import convert_to_matrix
from grimp_ops.model.encoding import ColumnEncoder
from grimp_ops.model.networks.mixture import MixtureOfExpertsNetwork
from grimp_ops.model.networks.ridge import PARAMETERS, RidgeEnsemble
from tests.support.graphs import build_graph


def encode_frame(frame):
    graph, limits = build_graph(frame), MixtureOfExpertsNetwork.encoder_limits
    matrix = convert_to_matrix(graph.edges.read_shard(0))
    return matrix, [ColumnEncoder.fit_column(*pair, limits) for pair in zip(matrix, graph.columns, strict=True)]


@pytest.mark.parametrize("seed", range(3))
def test_fit_ensemble_equals_a_separate_regression(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"size": rng.choice(["S", "M", "L"], 300), "weight": rng.normal(size=300)})
    frame["fee"] = np.where(frame["weight"] + (frame["size"] == "L") + rng.normal(size=300) > 0, "high", "low")
    frame.loc[rng.random(300) < 0.2, "size"] = None
    matrix, encoders = encode_frame(frame)
    ridge = RidgeEnsemble.fit_ensemble(matrix, encoders)
    features = ridge.encode_rows(matrix, encoders)

    is_known = np.repeat(frame.notna().to_numpy(), np.diff(ridge.feature_offsets), axis=1)
    x, y = np.split((features.toarray() - ridge.feature_means) * is_known, [ridge.feature_offsets[2]], axis=1)
    weights = np.linalg.solve(x.T @ x + PARAMETERS.penalty * np.eye(x.shape[1]), x.T @ y)
    expected = (ridge.feature_means[-2:] + x @ weights).clip(0)
    expected /= expected.sum(1, keepdims=True)
    assert ridge.predict_probabilities(features, 2) == pytest.approx(expected, abs=1e-5)


def test_fit_ensemble_skips_a_table_with_a_high_cardinality_column():
    frame = pd.DataFrame({"name": [f"Name {n}" for n in range(200)], "sex": ["f", "m"] * 100})
    assert RidgeEnsemble.fit_ensemble(*encode_frame(frame)) is None
