import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from grimp_ops.demo import generate
from grimp_ops.errors import InputError, ValidationFailed
from grimp_ops.pipeline import STEPS, Run, run_all, run_step
from grimp_ops.pipeline.events import StepFinished, StepProgressed, StepStarted
from grimp_ops.pipeline.executor import StepExecutor
from grimp_ops.pipeline.runner import load_run_context
from grimp_ops.pipeline.steps import STEP_DEFINITIONS
from grimp_ops.state.run_history import RunHistory
from tests.support.runs import (
    ROW_COUNT,
    CallbackListener,
    build_orders_spec,
    list_executed_steps,
    read_published_files,
    write_suite,
)


def test_run_all_executes_every_step_and_publishes_ledger(first_run):
    _, result = first_run
    assert list_executed_steps(result) == list(STEPS)
    assert all(Path(step.artifact, "manifest.json").is_file() for step in result.steps)
    assert pq.read_table(result.target).num_rows == result.rows == ROW_COUNT
    assert Path(result.changes) == Path(result.target).with_name("clean.changes.parquet")
    actions = pq.read_table(result.changes)["action"].to_pylist()
    assert result.counts["filled"] > 0
    assert result.counts == {action: actions.count(action) for action in result.counts}
    assert sum(counts["filled"] for counts in result.by_column.values()) == result.counts["filled"]
    assert "<html" in Path(result.report).read_text()
    json.dumps(result.model_dump(mode="json"), allow_nan=False)


def test_run_all_is_cached_and_stores_one_snapshot_on_rerun(warm_spec, expected_files):
    first, second = run_all(Run(warm_spec)), run_all(Run(warm_spec))
    assert list_executed_steps(second) == []
    assert len(list(Path(first.steps[0].artifact).parent.iterdir())) == 1
    assert (second.counts, second.changes) == (first.counts, first.changes)
    assert read_published_files(warm_spec) == expected_files


def test_run_all_imports_no_large_library_when_cached(warm_spec, tmp_path):
    spec = warm_spec.replace(expectations=write_suite(tmp_path, min_value=-1e9))
    run_all(Run(spec))
    script = (
        "import json, sys; from grimp_ops.pipeline import Run, run_all; from grimp_ops import Spec\n"
        "run_all(Run(Spec(**json.loads(sys.argv[1])))); print(*sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script, spec.model_dump_json()], capture_output=True, check=True)
    assert not {b"torch", b"great_expectations", b"sklearn", b"lightgbm"} & set(process.stdout.split())


def test_run_all_reruns_only_validate_and_publish_after_suite_change(warm_spec, tmp_path):
    spec = warm_spec.replace(expectations=write_suite(tmp_path, min_value=-1e9))
    run_all(Run(spec))
    write_suite(tmp_path, min_value=-2e9)
    assert list_executed_steps(run_all(Run(spec))) == ["validate", "publish"]


@pytest.mark.parametrize("change", [{"fill": "all"}, {"min_confidence": 0.99}, {"columns": {"city": {"fill": False}}}])
def test_run_all_does_not_retrain_after_fill_policy_change(warm_spec, change):
    steps = list_executed_steps(run_all(Run(warm_spec.replace(**change))))
    assert "impute" in steps and "train" not in steps


def test_run_all_reruns_only_step_with_new_code_version_if_output_is_equal(warm_spec, monkeypatch):
    run_all(Run(warm_spec))
    monkeypatch.setitem(STEP_DEFINITIONS, "detect", STEP_DEFINITIONS["detect"]._replace(code_version=-1))
    assert list_executed_steps(run_all(Run(warm_spec))) == ["detect"]


@pytest.mark.parametrize("name", ["clean.parquet", "clean.changes.parquet"])
@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(b"edited")])
def test_run_all_republishes_target_that_differs_from_receipt(warm_spec, expected_files, name, corrupt_file):
    run_all(Run(warm_spec))
    corrupt_file(Path(warm_spec.target).with_name(name))
    assert list_executed_steps(run_all(Run(warm_spec))) == ["publish"]
    assert read_published_files(warm_spec) == expected_files


def test_run_all_rereads_source_with_equal_size_and_mtime(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("id,town\n1,Oslo\n2,Bern\n")
    spec = build_orders_spec(tmp_path, source=source, target=tmp_path / "out.csv", key="id", fds=[])
    run_all(Run(spec))
    before = source.stat()
    source.write_text("id,town\n1,Rome\n2,Bern\n")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    run_all(Run(spec))
    assert (tmp_path / "out.csv").read_text() == "id,town\n1,Rome\n2,Bern\n"


def test_run_all_keeps_snapshot_when_source_changes_before_retry(warm_spec, expected_files):
    run_step(Run(warm_spec, "night"), "extract")
    pq.write_table(generate(ROW_COUNT, seed=1).dirty, warm_spec.source)
    assert not run_step(Run(warm_spec, "other"), "extract").cached
    run_all(Run(warm_spec, "night"))
    assert read_published_files(warm_spec) == expected_files


def test_run_step_continues_newest_run(warm_spec, expected_files):
    results = [run_step(Run(warm_spec), step) for step in STEPS]
    assert len({result.run_id for result in results} - {"first"}) == 1
    assert read_published_files(warm_spec) == expected_files


def test_run_step_names_missing_earlier_step(tmp_path):
    spec = build_orders_spec(tmp_path)
    with pytest.raises(InputError, match="Run the step 'extract' first"):
        run_step(Run(spec), "train")
    run_step(Run(spec), "extract")
    with pytest.raises(InputError, match="Run the step 'detect' first"):
        run_step(Run(spec), "train")
    with pytest.raises(InputError, match="Did you mean 'train'"):
        run_step(Run(spec), "trian")


def test_run_step_does_not_publish_after_failed_validation(warm_spec, tmp_path):
    spec = warm_spec.replace(expectations=write_suite(tmp_path, max_value=-1))
    with pytest.raises(ValidationFailed) as error:
        run_all(Run(spec))
    assert [step.name for step in error.value.result.steps] == list(STEPS[:-1])
    assert Path(error.value.report).is_file() and Path(error.value.result.changes).is_file()
    with pytest.raises(ValidationFailed):
        run_step(Run(spec), "publish")
    assert not read_published_files(spec)


def test_run_step_does_not_publish_on_verdict_of_another_suite(warm_spec, tmp_path):
    run_all(Run(warm_spec, dry_run=True))
    with pytest.raises(InputError, match="'validate' first"):
        run_step(Run(warm_spec.replace(expectations=write_suite(tmp_path, max_value=-1))), "publish")
    assert not read_published_files(warm_spec)


def test_run_all_does_not_publish_in_dry_run(warm_spec, first_run):
    result = run_all(Run(warm_spec, dry_run=True))
    assert not Path(warm_spec.target).parent.exists() and result.target is None
    assert "dry run" in result.steps[-1].notes[0]
    assert pq.read_table(result.changes) == pq.read_table(first_run[1].changes)


def test_run_all_emits_and_logs_events_in_step_order(warm_spec, caplog):
    events = []
    with caplog.at_level(logging.INFO, "grimp_ops"):
        run_all(Run(warm_spec), CallbackListener(events.append, object))
    boundaries = [(event.step, type(event)) for event in events if not isinstance(event, StepProgressed)]
    assert boundaries == [(step, event_type) for step in STEPS for event_type in (StepStarted, StepFinished)]
    assert StepProgressed("extract", ROW_COUNT) in events
    assert {"train: started", "train: cached"} <= set(caplog.messages)


def test_compute_fingerprint_writes_no_file(warm_spec):
    def list_files():
        return {path: path.stat().st_mtime_ns for path in Path(warm_spec.workdir).rglob("*")}

    run = Run(warm_spec.replace(retrain={"pinned": True}), "pinned")
    result, context = run_all(run), load_run_context(run)
    context.get_input("validate")
    files_before = list_files()
    state = RunHistory(context.store).find_run(result.run_id, None)
    assert [StepExecutor(step, context.store, state).compute_fingerprint(context) for step in STEPS] == [
        step.fingerprint for step in result.steps
    ]
    assert list_files() == files_before
