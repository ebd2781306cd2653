import errno
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from grimp_ops.demo import generate
from grimp_ops.errors import GrimpError, InputError, TransientError
from grimp_ops.pipeline import STEPS, Run, run_all, run_step
from grimp_ops.storage.artifacts import ArtifactWriter
from tests.support.runs import ROW_COUNT, CallbackListener, list_executed_steps, read_published_files


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def find_largest_file(step):
    files = json.loads(Path(step.artifact, "manifest.json").read_text())["files"]
    return max((Path(step.artifact, file) for file in files), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_bit, Path.unlink])
def test_run_all_rebuilds_every_corrupt_artifact(warm_spec, expected_files, corrupt_file):
    for step in run_all(Run(warm_spec)).steps:
        corrupt_file(find_largest_file(step))
    assert list_executed_steps(run_all(Run(warm_spec))) == list(STEPS)
    assert read_published_files(warm_spec) == expected_files


@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_bit, lambda manifest: shutil.rmtree(manifest.parent)])
def test_run_all_rebuilds_only_step_with_corrupt_manifest(warm_spec, corrupt_file):
    corrupt_file(Path(run_all(Run(warm_spec)).steps[1].artifact, "manifest.json"))
    assert list_executed_steps(run_all(Run(warm_spec))) == ["detect"]


def test_run_step_names_corrupt_input(warm_spec):
    imputed = run_all(Run(warm_spec, dry_run=True)).steps[4]
    flip_bit(Path(imputed.artifact, "cleaned/000001.parquet"))
    with pytest.raises(GrimpError, match=r"'impute' is corrupt: .*cleaned/000001\.parquet") as error:
        run_step(Run(warm_spec), "publish")
    assert not read_published_files(warm_spec)
    assert "is corrupt" in Path(error.value.report).read_text()


def test_run_step_does_not_mix_deleted_snapshot_with_next(warm_spec):
    run = Run(warm_spec, "night", dry_run=True)
    shutil.rmtree(run_all(run).steps[0].artifact)
    pq.write_table(generate(ROW_COUNT, seed=1).dirty, warm_spec.source)
    with pytest.raises(InputError, match="'extract' first"):
        run_step(run, "publish")
    run_step(run, "extract")
    with pytest.raises(InputError, match="'detect' first"):
        run_step(run, "publish")


def test_run_step_discards_snapshot_of_source_that_changes_during_read(warm_spec):
    listener = CallbackListener(lambda event: Path(warm_spec.source).touch())
    with pytest.raises(TransientError, match="changed while it was read"):
        run_step(Run(warm_spec, "night"), "extract", listener)
    with pytest.raises(InputError, match="'extract' first"):
        run_step(Run(warm_spec, "night"), "detect")


def test_run_all_rejects_and_keeps_artifact_of_newer_format(warm_spec):
    manifest = Path(run_all(Run(warm_spec)).steps[3].artifact, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(GrimpError, match=r"train/.*manifest\.json has format version 99"):
        run_all(Run(warm_spec))
    assert manifest.exists()


def test_run_all_removes_files_of_failed_preparation(warm_spec, monkeypatch):
    def raise_disk_full(writer):
        assert list(Path(warm_spec.workdir).glob(f"*/{writer.name}/findings/*"))
        raise OSError(errno.ENOSPC, "full")

    attempts_before = set(Path(warm_spec.workdir).glob("*/detect/*/*"))
    monkeypatch.setattr(ArtifactWriter, "mark_prepared", raise_disk_full)
    with pytest.raises(TransientError, match="No space left"):
        run_all(Run(warm_spec.replace(detect={"typos": False})))
    assert set(Path(warm_spec.workdir).glob("*/detect/*/*")) == attempts_before
