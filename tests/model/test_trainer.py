import json

import pyarrow as pa
import pytest
import safetensors.torch
from upath import UPath

from grimp_ops import Spec
from grimp_ops.model import checkpoint, train_model
from grimp_ops.storage.records import compute_checksum
from tests.support.graphs import build_graph
from tests.support.shops import build_parcels


class TrainingInterrupted(Exception):
    pass


def corrupt_checkpoint(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def remove_format_version(content):
    tensors = safetensors.torch.load(content.partition(b" ")[2])
    del tensors[json.dumps(["trainer", "format_version"])]
    content = safetensors.torch.save(tensors)
    return compute_checksum(content).encode() + b" " + content


@pytest.mark.parametrize("rewrite_checkpoint", [bytes, remove_format_version, corrupt_checkpoint])
def test_train_model_ends_with_the_same_weights_after_an_interruption(tmp_path, monkeypatch, rewrite_checkpoint):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    graph, directory = build_graph(build_parcels(200)), UPath(tmp_path)
    train_model(graph, Spec(), directory / "expected")

    def interrupt_halfway(completed_count, step_count):
        if completed_count > step_count / 2:
            raise TrainingInterrupted

    with pytest.raises(TrainingInterrupted):
        train_model(graph, Spec(), checkpoint_directory=directory / "checkpoint", report_progress=interrupt_halfway)
    (path,) = (directory / "checkpoint").iterdir()
    path.write_bytes(rewrite_checkpoint(path.read_bytes()))
    fractions = []

    def record_progress(completed_count, step_count):
        fractions.append(completed_count / step_count)

    train_model(
        graph,
        Spec(),
        directory / "resumed",
        checkpoint_directory=directory / "checkpoint",
        report_progress=record_progress,
    )
    assert (fractions[0] > 0.5) == (rewrite_checkpoint is bytes)
    expected, resumed = ((directory / name / "weights.safetensors").read_bytes() for name in ("expected", "resumed"))
    assert resumed == expected


def test_train_model_gives_the_same_weights_on_any_number_of_threads(tmp_path):
    graph, original_count, weights = build_graph(build_parcels(2500)), pa.cpu_count(), []
    try:
        for thread_count in (1, 3):
            pa.set_cpu_count(thread_count)
            train_model(graph, Spec(model={"epochs": 1}), UPath(tmp_path / str(thread_count)))
            weights.append((tmp_path / str(thread_count) / "weights.safetensors").read_bytes())
    finally:
        pa.set_cpu_count(original_count)
    assert weights[0] == weights[1]


def test_train_model_scores_predictable_columns_above_random_ones():
    scores = {score.name: score for score in train_model(build_graph(build_parcels(1500)), Spec()).summary.columns}
    assert scores["city"].score > 0.8 > 0.2 > scores["city"].baseline
    assert scores["city"].lookup > 0.8
    assert scores["luck"].score < 0.45
    assert scores["total"].score < 0.5 < scores["total"].baseline
