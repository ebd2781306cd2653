import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from grimp_ops.pipeline import STEPS


@pytest.fixture(scope="module")
def trials():
    # Not pytest's own directory, which the unprivileged user of the last trials could not enter.
    with TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        process = subprocess.run(
            [sys.executable, "-m", "tests.pipeline.crash_trials", directory],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OMP_NUM_THREADS": "1"},  # a fork hangs once torch has started threads
            stdout=subprocess.PIPE,
            check=True,
            timeout=1200,
        )
    return json.loads(process.stdout)


@pytest.mark.parametrize("step", STEPS)
def test_run_step_leaves_old_or_new_target_after_sigkill_and_retry_is_equal(trials, step):
    killed_trials = [trial for trial in trials if trial.get("step") == step and trial["outcome"] == "killed"]
    assert len(killed_trials) >= 3
    assert {trial["target"] for trial in killed_trials} == ({"old", "new"} if step == "publish" else {"old"})
    assert all(trial["equal"] for trial in trials if trial.get("step") == step)


@pytest.mark.parametrize("step", STEPS)
def test_run_step_reports_full_disk_and_commits_no_partial_output(trials, step):
    disk_full_trials = [trial for trial in trials if trial.get("step") == step and trial["fault"] == "raise_disk_full"]
    assert disk_full_trials
    for trial in disk_full_trials:
        assert trial["outcome"].startswith(f"TransientError: The step {step!r}")
        assert "No space left on device" in trial["outcome"]
        assert trial["equal"] and trial["target"] != "partial"


def test_run_step_resumes_killed_training_with_equal_model(trials):
    (trial,) = (trial for trial in trials if trial["fault"] == "kill_in_training")
    assert trial["outcome"] == "killed" and trial["resumed_at"] > 0.5 and trial["equal"]


def test_run_all_names_unwritable_directory_in_permanent_error(trials):
    workdir, target = (trial for trial in trials if trial["fault"] == "unwritable")
    for trial in (workdir, target):
        assert trial["outcome"].startswith("GrimpError") and trial["directory"] in trial["outcome"]
        assert "permission" in trial["outcome"].lower() and not trial["has_files"]
