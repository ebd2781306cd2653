import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError
from upath import UPath

from grimp_ops import Spec
from grimp_ops.graph import TableGraph
from grimp_ops.model import Model, train_model
from tests.support.graphs import build_graph
from tests.support.shops import build_parcels


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory, spec = UPath(tmp_path_factory.mktemp("model")), Spec(fds=["zip -> city"])
    train_model(build_graph(build_parcels(), spec), spec, directory)
    return directory


@pytest.mark.parametrize("neighbor_directory", ["neighbors", "votes"], ids=["format2", "format1"])
def test_load_adds_later_counts_without_training(model_directory, tmp_path, neighbor_directory):
    model = Model.load(model_directory)
    later = pa.table(build_parcels(60).assign(zip="99999", city=["newtown"] * 59 + [None]))
    assert model.compute_unseen_fraction(later) > 0.2
    model.write_counts(TableGraph.from_table(later, model.columns, []), UPath(tmp_path))
    (tmp_path / "neighbors").rename(tmp_path / neighbor_directory)
    prediction = Model.load(model_directory, [UPath(tmp_path)]).predict_null_cells(later, ["city"])["city"]
    assert prediction.value.to_pylist() == ["newtown"]
    assert prediction.evidence.to_pylist() == ["59 of 59 other rows with this zip"]


@pytest.mark.parametrize(("is_counted", "expected_count"), [(True, 9), (False, 10)])
def test_predict_cells_leaves_a_counted_cell_out_of_its_evidence(model_directory, is_counted, expected_count):
    frame, is_hidden = build_parcels(), np.arange(600) % 100 == 0
    predictions = Model.load(model_directory).predict_cells(pa.table(frame), {"city": is_hidden}, is_counted=is_counted)
    assert list(predictions) == ["city"]
    assert predictions["city"].value.to_pylist() == frame.city[is_hidden].tolist()
    expected_evidence = f"{expected_count} of {expected_count} other rows with this zip"
    assert set(predictions["city"].evidence.to_pylist()) == {expected_evidence}


def test_load_rejects_an_unknown_key(model_directory, tmp_path):
    directory = UPath(shutil.copytree(model_directory, tmp_path / "model"))
    fields = json.loads((directory / "model.json").read_text())
    assert fields["format_version"] == 2
    fields["structure"]["experts"][1][0]["binding"] = True
    (directory / "model.json").write_text(json.dumps(fields))
    with pytest.raises(ValidationError, match="binding"):
        Model.load(directory)
