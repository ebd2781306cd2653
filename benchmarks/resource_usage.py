"""Wall time and peak memory."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from threading import Event, Thread
from time import perf_counter
from typing import Any

import psutil

_SAMPLE_SECONDS = 0.02
_SAMPLES_PER_LISTING = 25  # finding a process's children is slow


@dataclass
class Usage:
    seconds: float = 0.0
    peak_mb: float = 0.0  # resident, with libraries and child processes


@contextmanager
def measure_usage(pid: int | None = None) -> Iterator[Usage]:
    """Measure the block's time and the peak memory of process `pid`, by default this one. Read both afterwards."""
    usage, process, done = Usage(), psutil.Process(pid), Event()

    def sample_memory() -> None:
        with suppress(psutil.NoSuchProcess):
            for sample in count():
                if sample % _SAMPLES_PER_LISTING == 0:
                    processes = [process, *process.children(recursive=True)]
                usage.peak_mb = max(usage.peak_mb, sum(map(_get_resident_megabytes, processes)))
                if done.wait(_SAMPLE_SECONDS):
                    return

    sampler = Thread(target=sample_memory, daemon=True)
    sampler.start()
    started = perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = perf_counter() - started
        done.set()
        sampler.join()


def _get_resident_megabytes(process: psutil.Process) -> float:
    try:
        return process.memory_info().rss / 1e6
    except psutil.NoSuchProcess:
        return 0


def run_command(command: Sequence[str], **options: Any) -> tuple[str, Usage]:
    """Return the stdout and resource usage of a command that must succeed. `options` go to `Popen`."""
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process,
        measure_usage(process.pid) as usage,
    ):
        output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, output)
    return output, usage


def run_cli(*arguments: object, **options: Any) -> tuple[str, Usage]:
    """Run `grimp-ops ARGUMENTS` in a new process."""
    return run_command([sys.executable, "-m", "grimp_ops", *map(str, arguments)], **options)
