from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grimp_ops.pipeline import Run, collect_garbage, plan_shards, run_all, run_shards, run_step
from grimp_ops.state import garbage_collection
from grimp_ops.storage.artifacts import ArtifactStore
from tests.support.partitions import build_sales_spec, build_window, generate_sales
from tests.support.runs import list_executed_steps


@pytest.fixture
def outdated_run(warm_spec):
    """A result whose last three artifacts no later run has used, and the spec of the run after it."""
    old_result = run_all(Run(warm_spec, "old"))
    spec = warm_spec.replace(min_confidence=0.99)
    run_all(Run(spec, "new"))
    return old_result, spec


def list_existing_steps(result):
    return [step.name for step in result.steps if Path(step.artifact).exists()]


def test_collect_garbage_removes_old_artifacts_and_keeps_cache(outdated_run):
    old_result, spec = outdated_run
    assert collect_garbage(spec).artifacts == 0
    planned = collect_garbage(spec, keep_days=0, dry_run=True)
    assert len(list_existing_steps(old_result)) == 7
    assert collect_garbage(spec, keep_days=0) == planned
    assert planned.runs == 2 and planned.bytes > 0
    assert list_existing_steps(old_result) == ["extract", "detect", "graph", "train"]
    assert list_executed_steps(run_all(Run(spec))) == []


def test_collect_garbage_keeps_inputs_and_shards_of_active_run(outdated_run):
    _, spec = outdated_run
    run = Run(spec.replace(fds=[]), "working")
    run_step(run, "extract")
    plan_shards(run, "detect")
    run_shards(run, "detect", [0])
    run_all(Run(spec, "later"))
    assert collect_garbage(spec, keep_days=0).artifacts > 0
    assert plan_shards(run, "detect") == [[1], [2]]


def test_collect_garbage_removes_abandoned_run_after_retention(outdated_run, monkeypatch):
    _, spec = outdated_run
    run = Run(spec.replace(fds=[]), "abandoned")
    run_step(run, "extract")
    plan_shards(run, "detect")
    run_all(Run(spec, "later"))
    monkeypatch.setattr(garbage_collection, "MIN_UNFINISHED_RUN_RETENTION", timedelta(0))
    collect_garbage(spec, keep_days=0)
    assert len(list(Path(spec.workdir).glob("*/detect/*/*"))) == 1


def test_collect_garbage_keeps_artifact_leased_during_collection(outdated_run, warm_spec, monkeypatch):
    old_result, spec = outdated_run
    delete_manifest, concurrent_results = ArtifactStore.delete_manifest, []

    def start_run_then_delete(store, name):
        if not concurrent_results:
            concurrent_results.append(run_all(Run(warm_spec, "meanwhile")))
        delete_manifest(store, name)

    monkeypatch.setattr(ArtifactStore, "delete_manifest", start_run_then_delete)
    collect_garbage(spec, keep_days=0)
    assert "impute" in list_existing_steps(old_result)
    assert list_executed_steps(run_all(Run(warm_spec, "meanwhile"))) == []


def test_collect_garbage_does_not_create_workdir(warm_spec, tmp_path):
    assert collect_garbage(warm_spec.replace(workdir=tmp_path / "absent")).kept == 0
    assert not (tmp_path / "absent").exists()


def test_collect_garbage_removes_published_copies_that_later_runs_replaced(tmp_path):
    spec = build_sales_spec(tmp_path, target=tmp_path / "out/{partition}.parquet")
    pq.write_table(pa.concat_tables(generate_sales(index, 40) for index in range(3)), spec.source)
    for window in (build_window(0), build_window(2), build_window(0, 2)):
        run_all(Run(spec, window=window))
    copy_counts = []
    for keep_days in (7, 0):
        collect_garbage(spec, keep_days)
        copy_counts.append(len(list(ArtifactStore(spec).root.glob("published/*/*/manifest.json"))))
    assert copy_counts == [3, 2]
