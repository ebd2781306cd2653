"""Sharded steps, concurrent runs, and a workdir on an object store."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grimp_ops.data.paths import resolve_path
from grimp_ops.data.shards import Shards
from grimp_ops.errors import GrimpError, InputError, TransientError
from grimp_ops.pipeline import SHARDED_STEPS, STEPS, Run, plan_shards, run_all, run_shards, run_step
from grimp_ops.storage.artifacts import ArtifactWriter
from tests.support.runs import ROW_COUNT, CallbackListener, build_orders_spec, list_executed_steps, read_published_files
from tests.support.s3 import SECRET, start_s3


def test_run_shards_on_object_store_matches_single_process(s3, tmp_path, expected_files):
    spec = build_orders_spec(tmp_path, workdir=f"{s3.create_bucket()}/work", storage_options=s3.storage_options)
    run = Run(spec, "scheduled__2026-01-01T00:00:00+00:00")
    for step in STEPS:
        if step in SHARDED_STEPS:
            groups = plan_shards(run, step, max_groups=2)
            assert groups == [[0, 1], [2]]
            for group in reversed(groups):
                run_shards(run, step, group)
            assert plan_shards(run, step) == []
        run_step(run, step)
    assert read_published_files(spec) == expected_files
    assert list_executed_steps(run_all(Run(spec))) == []

    remote = spec.replace(target=f"{s3.create_bucket()}/clean.parquet")
    result = run_all(Run(remote))
    assert resolve_path(result.target, spec).read_bytes() == expected_files["clean.parquet"]
    assert resolve_path(result.changes, spec).read_bytes() == expected_files["clean.changes.parquet"]
    assert list_executed_steps(run_all(Run(remote))) == []
    workdir = resolve_path(spec.workdir, spec)
    assert not any(SECRET.encode() in content for content in workdir.fs.cat(workdir.fs.find(workdir.path)).values())


def test_run_shards_retries_only_failed_shard(tmp_path, first_run, monkeypatch):
    run, written_indexes, write_shard = Run(build_orders_spec(tmp_path), "night"), [], ArtifactWriter.write_shard

    def write_shard_or_fail(writer, index, **tables):
        written_indexes.append(index)
        if written_indexes == [0, 1]:
            raise ConnectionResetError
        write_shard(writer, index, **tables)

    run_step(run, "extract")
    monkeypatch.setattr(ArtifactWriter, "write_shard", write_shard_or_fail)
    assert plan_shards(run, "detect") == [[0], [1], [2]]
    run_shards(run, "detect", [0])
    with pytest.raises(TransientError):
        run_shards(run, "detect", [1])
    run_shards(run, "detect", [2])
    assert plan_shards(run, "detect") == [[1]]
    run_shards(run, "detect", [1])
    assert run_step(run, "detect").digest == first_run[1].steps[1].digest
    assert written_indexes == [0, 1, 2, 1]
    run_shards(run, "detect", [1])  # a late retry finds the step finished
    assert len(written_indexes) == 4


def test_run_shards_rejects_missing_plan_and_unknown_index(tmp_path):
    run = Run(build_orders_spec(tmp_path), "night")
    run_step(run, "extract")
    with pytest.raises(InputError, match="no plan"):
        run_shards(run, "detect", [0])
    with pytest.raises(InputError, match="3 shards"):
        run_shards(run, "detect", [3])


def test_run_all_is_independent_of_shards_and_source_files(tmp_path, first_run):
    table = pq.read_table(build_orders_spec(tmp_path).source)
    (tmp_path / "parts").mkdir()
    pq.write_table(table[:77], tmp_path / "parts/0.parquet")
    pq.write_table(table[77:], tmp_path / "parts/1.parquet")
    result = run_all(Run(build_orders_spec(tmp_path, source=tmp_path / "parts", shard_rows=ROW_COUNT)))
    assert pq.read_table(result.target) == pq.read_table(first_run[1].target)
    assert pq.read_table(result.changes) == pq.read_table(first_run[1].changes)


def test_run_all_supports_concurrent_runs_in_one_workdir(tmp_path, expected_files):
    specs = [build_orders_spec(tmp_path, target=tmp_path / name / "clean.parquet") for name in "aab"]
    with ThreadPoolExecutor(len(specs)) as pool:
        list(pool.map(lambda spec: run_all(Run(spec)), specs))
    assert read_published_files(specs[0]) == read_published_files(specs[2]) == expected_files
    assert list_executed_steps(run_all(Run(specs[2]))) == []


def test_run_step_succeeds_on_retry_after_object_store_outage(tmp_path, first_run):
    with start_s3(tmp_path) as s3:
        options = s3.storage_options | {"config_kwargs": {"retries": {"max_attempts": 0}}}
        run = Run(build_orders_spec(tmp_path, workdir=f"{s3.create_bucket()}/work", storage_options=options), "night")
        resolve_path(run.spec.workdir, run.spec).fs.retries = 1
        run_step(run, "extract")
        with pytest.raises(TransientError, match=f"'detect' could not read or write {run.spec.workdir}"):
            run_step(run, "detect", CallbackListener(lambda event: event.completed_count == 1 and s3.stop()))
        s3.start()
        retried = run_step(run, "detect")
    assert not retried.cached and retried.digest == first_run[1].steps[1].digest


def test_run_all_does_not_retry_wrong_secret_or_create_bucket(s3, tmp_path):
    options = s3.storage_options | {"secret": "wrong-marker"}
    with pytest.raises(GrimpError, match="may not read or write s3://") as error:
        run_all(Run(build_orders_spec(tmp_path, workdir=f"{s3.create_bucket()}/work", storage_options=options)))
    assert not isinstance(error.value, TransientError) and "marker" not in str(error.value)
    spec = build_orders_spec(tmp_path, workdir="s3://mistyped/work", storage_options=s3.storage_options)
    with pytest.raises(GrimpError, match="s3://mistyped/work"):
        run_all(Run(spec))
    assert "mistyped" not in resolve_path(spec.workdir, spec).fs.ls("")
    assert not Path(spec.target).exists()


def test_run_all_is_independent_of_thread_count(tmp_path, expected_files, monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 3)
    run_all(Run(spec := build_orders_spec(tmp_path)))
    assert read_published_files(spec) == expected_files


def test_run_step_raises_transient_error_when_streamed_read_fails(tmp_path, monkeypatch):
    read_shard = Shards.read_shard

    def fail_when_streamed(self, index, columns=None):
        if columns:
            raise ConnectionResetError
        return read_shard(self, index)

    run = Run(build_orders_spec(tmp_path))
    run_step(run, "extract")
    monkeypatch.setattr(Shards, "read_shard", fail_when_streamed)
    with pytest.raises(TransientError):
        run_step(run, "detect")
