import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from upath import UPath

from grimp_ops.storage import atomic
from grimp_ops.storage.atomic import replace_table_and_ledger

KILLED_PUBLISHER = """
import itertools, os, signal, sys
from upath import UPath
from grimp_ops.storage.atomic import replace_table_and_ledger

operation_indexes = itertools.count()

def kill_at_operation(event, arguments):
    if event in ("os.rename", "os.remove") and next(operation_indexes) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

with replace_table_and_ledger(UPath(sys.argv[1], "table"), UPath(sys.argv[1], "ledger")) as files:
    for file in files:
        file.write(b"new")
    sys.addaudithook(kill_at_operation)
"""


def publish_pair(directory, content):
    with replace_table_and_ledger(UPath(directory) / "table", UPath(directory) / "ledger") as files:
        for file in files:
            file.write(content)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    if request.param == "disk":
        return UPath(tmp_path)
    s3 = request.getfixturevalue("s3")
    return UPath(f"{s3.create_bucket()}/out", use_listings_cache=False, **s3.storage_options)


def test_replace_table_and_ledger_keeps_old_files_when_writer_fails(directory):
    publish_pair(directory, b"older")
    publish_pair(directory, b"old")
    with pytest.raises(OSError), replace_table_and_ledger(directory / "table", directory / "ledger") as files:
        files[1].write(b"new")
        raise OSError
    assert read_directory(directory) == {"table": b"old", "ledger": b"old"}


def test_replace_table_and_ledger_restores_ledger_when_table_cannot_be_replaced(directory, monkeypatch):
    def fail_on_table(source, destination, move_file=atomic._move_file):
        if destination.name == "table":
            raise OSError
        move_file(source, destination)

    publish_pair(directory, b"old")
    monkeypatch.setattr(atomic, "_move_file", fail_on_table)
    with pytest.raises(OSError):
        publish_pair(directory, b"new")
    assert read_directory(directory) == {"table": b"old", "ledger": b"old"}


def test_replace_table_and_ledger_leaves_no_mismatched_pair_after_sigkill(tmp_path):
    states = set()
    for operation_index in count():
        publish_pair(tmp_path, b"old")  # also removes what the previous kill left
        assert read_directory(tmp_path) == {"table": b"old", "ledger": b"old"}
        process = subprocess.run([sys.executable, "-c", KILLED_PUBLISHER, tmp_path, str(operation_index)], check=False)
        assert process.returncode == -signal.SIGKILL
        files = read_directory(tmp_path)
        states.add((files["table"], files.get("ledger")))
        if files.get("ledger") == b"new":
            break
    assert states == {(b"old", b"old"), (b"old", None), (b"new", None), (b"new", b"new")}


def test_replace_table_and_ledger_follows_link_and_keeps_mode(tmp_path):
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "table").symlink_to("real")
    publish_pair(tmp_path, b"new")
    assert (tmp_path / "table").is_symlink() and (tmp_path / "real").read_bytes() == b"new"
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("real", "ledger")} == {0o600}


def test_replace_table_and_ledger_serializes_concurrent_publishers(tmp_path):
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda index: publish_pair(tmp_path, bytes([index]) * 9999), range(32)))
    table_content, ledger_content = read_directory(tmp_path).values()
    assert table_content == ledger_content
