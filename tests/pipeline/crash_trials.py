"""Injects faults at the file writes of each step, and prints the outcome of every trial as JSON.

It is a script, so that it imports all libraries once and then forks one process per trial.
"""

import errno
import json
import os
import resource
import shutil
import signal
import sys
from functools import partial
from itertools import count, cycle, product
from pathlib import Path

import pyarrow.parquet as pq

from grimp_ops.demo import generate
from grimp_ops.errors import GrimpError
from grimp_ops.model import checkpoint
from grimp_ops.pipeline import STEPS, Run, run_all, run_step
from tests.support.runs import CallbackListener, build_orders_spec, read_published_files

_NOBODY_UID = 65534
# A failed write to one of these must not fail a run, which may have published already.
_BOOKKEEPING_NAMES = ("run.json", "claims", "report", "history/")


def add_write_hook(directory, callback):
    """Call `callback` before each creation or rename of a file that the step's result depends on."""

    def handle_audit_event(event, arguments):
        is_write = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        path = str(arguments[0]) if is_write else ""
        if path.startswith(str(directory)) and not any(name in path for name in _BOOKKEEPING_NAMES):
            callback(path)

    sys.addaudithook(handle_audit_event)


def inject_fault_at_write(write_index, directory, fault):
    writes = count()
    add_write_hook(directory, lambda path: next(writes) == write_index and fault(path))


def kill_process(path):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_during_write(path):
    signal.signal(signal.SIGXFSZ, lambda *_: kill_process(path))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def raise_disk_full(path):
    raise OSError(errno.ENOSPC, "full", path)


def drop_privileges():
    if os.geteuid() == 0:
        os.setuid(_NOBODY_UID)


def run_forked(prepare, function):
    """Call `function` in a child process, and return "done", "killed", or the error."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        outcome = "crashed"
        try:
            prepare()
            function()
            outcome = "done"
        except GrimpError as error:
            outcome = f"{type(error).__name__}: {error}"
        finally:
            os.write(writer, outcome.encode())
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        outcome = pipe.read()
    return "killed" if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL else outcome


def copy_directory(source_directory, directory):
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(source_directory, directory)


def plan_faults(step, writes):
    """Inject every fault at every write of `publish`. Other steps cycle through the faults, mostly near the end."""
    faults = [kill_process, kill_during_write, raise_disk_full]
    if step == "publish":
        return product(range(writes), faults)
    write_indexes = sorted({1, writes // 3, writes // 2, *range(writes - 5, writes - 1)})
    return zip(write_indexes, cycle(faults))


def run_training_kill_trial(run, digest):
    """Kill `train` halfway, with a checkpoint interval of 0, and record where the retry resumes."""

    def kill_halfway(event):
        if event.completed_count >= event.total_count // 2:
            kill_process(None)

    def record_progress(event):
        fractions.append(event.completed_count / event.total_count)

    fractions = []
    outcome = run_forked(
        partial(setattr, checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0),
        partial(run_step, run, "train", CallbackListener(kill_halfway)),
    )
    is_equal = run_step(run, "train", CallbackListener(record_progress)).digest == digest
    return {"fault": "kill_in_training", "outcome": outcome, "resumed_at": fractions[0], "equal": is_equal}


def run_trials(root):
    directory = root / "live"
    (directory / "out").mkdir(parents=True)
    table = generate(120, null_fraction=0.05).dirty.select(["line_id", "zip", "city"])
    pq.write_table(table, directory / "orders.parquet")
    spec = build_orders_spec(directory, fds=["zip -> city"], shard_rows=60)
    run, target = Run(spec, "night"), Path(spec.target)
    target.write_bytes(b"old")
    digests, writes, written = {}, {}, []
    add_write_hook(directory, written.append)
    for step in STEPS:
        copy_directory(directory, root / step)
        written.clear()
        digests[step], writes[step] = run_step(run, step).digest, len(written)
    expected = read_published_files(spec)
    states = {b"old": "old", target.read_bytes(): "new"}

    for step in STEPS:
        for write_index, fault in plan_faults(step, writes[step]):
            copy_directory(root / step, directory)
            outcome = run_forked(
                partial(inject_fault_at_write, write_index, directory, fault), partial(run_step, run, step)
            )
            target_state = states.get(target.read_bytes(), "partial")
            # Equal content makes every later step's input equal, and so the published bytes.
            is_equal = run_step(run, step).digest == digests[step]
            is_equal &= step != "publish" or read_published_files(spec) == expected
            yield {"step": step, "fault": fault.__name__, "outcome": outcome, "target": target_state, "equal": is_equal}

    copy_directory(root / "train", directory)
    yield run_training_kill_trial(run, digests["train"])

    locked = root / "locked"
    locked.mkdir(mode=0o555)
    (root / "open").mkdir()
    (root / "open").chmod(0o777)
    for locations in (
        {"workdir": locked / "work", "target": None},
        {"workdir": root / "open/w", "target": locked / "t.csv"},
    ):
        outcome = run_forked(drop_privileges, partial(run_all, Run(spec.replace(**locations))))
        yield {"fault": "unwritable", "outcome": outcome, "has_files": any(locked.iterdir()), "directory": str(locked)}


if __name__ == "__main__":
    print(json.dumps(list(run_trials(Path(sys.argv[1])))))
