"""Helpers that all test servers share."""

import os
import shutil
import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

# Database servers refuse to run as root.
AS_USER = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}


def require_program(program, package):
    """Return the path `program`. If it is None, skip the test, or fail it in CI."""
    if not program:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"This test needs the package {package}: run `make servers`.")
    return Path(program)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def create_server_directory():
    with tempfile.TemporaryDirectory(prefix="grimp-server-") as directory:
        if AS_USER:
            shutil.chown(directory, AS_USER["user"])
        yield Path(directory)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting for {condition.__name__} after {timeout_seconds} s")
        time.sleep(0.02)
