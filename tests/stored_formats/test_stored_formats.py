import shutil
from pathlib import Path

import pandas as pd
import pytest

from grimp_ops import GrimpImputer, Spec
from grimp_ops.detect.state import DetectionState
from grimp_ops.graph.table_graph import TableGraph
from grimp_ops.impute import impute_shard
from grimp_ops.model import Model
from grimp_ops.pipeline import STEPS, Run, collect_garbage, run_all
from grimp_ops.state.run_history import RunHistory
from grimp_ops.storage.artifacts import ArtifactStore


@pytest.fixture(params=[1], autouse=True)
def unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"format{request.param}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_stored_imputer_gives_the_answers_that_it_gave():
    answers = GrimpImputer.load("imputer").transform(pd.read_parquet("towns.parquet"))
    pd.testing.assert_frame_equal(answers, pd.read_parquet("answers.parquet"), atol=0.02)
    assert answers.loc[8, "town"] == "Town 2"


def test_every_artifact_of_a_stored_workdir_opens_and_its_model_fills():
    spec = Spec(name="towns", source="towns.parquet", workdir="work", key="id")
    store = ArtifactStore(spec)
    (run,) = RunHistory(store).list_runs()
    stored = {step: store.open_artifact(run.read_step(step).artifact) for step in STEPS[:-1]}
    assert all(map(store.verify_artifact, stored.values()))
    assert "town" in [
        column.name for column in DetectionState.load(stored["detect"].get_verified_path("findings")).columns
    ]
    TableGraph.load(stored["graph"].get_verified_path("graph"), stored["graph"].open_shards("edges"))

    marked = (stored["detect"].read_shard(kind, 0) for kind in ("masked", "suspects"))
    model = Model.load(stored["train"].get_verified_path("model"))
    cleaned, _ = impute_shard(stored["extract"].read_shard("table", 0), *marked, 0, model, spec)
    assert cleaned["town"][8].as_py() == "Town 2"
    assert run_all(Run(spec)).counts["filled"] >= 1
    assert collect_garbage(spec, keep_days=0).runs == 1
