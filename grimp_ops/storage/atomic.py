"""Atomic file writes: a reader finds the old content or the new, never a part."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from glob import escape
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO
from uuid import uuid4

from upath import UPath
from upath.implementations.cloud import CloudPath

from grimp_ops.data.paths import is_local_path, redact_url
from grimp_ops.errors import InputError


def write_bytes_atomically(path: UPath, content: bytes | memoryview) -> None:
    """Write a file of the store. There is no fsync, because checksums detect what a power failure loses."""
    _create_parent(path)
    if not is_local_path(path):
        try:
            path.fs.pipe_file(path.path, bytes(content))
        except FileNotFoundError:
            check_bucket_exists(path)
            raise
        return
    temporary_path = _build_temporary_path(Path(path.path))
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path.path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_bucket_exists(path: UPath) -> None:
    if isinstance(path, CloudPath):
        try:
            with suppress(PermissionError):  # the credentials may be restricted to one prefix
                path.fs.info(path.path.partition("/")[0])
        except FileNotFoundError:
            raise InputError(f"The bucket of {redact_url(path)} does not exist.") from None


@contextmanager
def replace_table_and_ledger(table_path: UPath, ledger_path: UPath) -> Iterator[list[IO[bytes]]]:
    """Yield a local temporary file for each path, and replace both paths when the block succeeds.

    No file system replaces two names at once. So the old ledger is moved away first and the new one arrives last:
    after a kill at any point the table is complete, and the ledger either belongs to it or is absent.
    """
    paths = [UPath(Path(path.path).resolve()) if is_local_path(path) else path for path in (table_path, ledger_path)]
    for path in paths:
        _create_parent(path)
    with ExitStack() as stack:
        if is_local_path(paths[0]):
            sync_directory = stack.enter_context(_lock_directory(Path(paths[0].path).parent))
            files = [stack.enter_context(_open_temporary_file(Path(p.path), Path(paths[0].path))) for p in paths]
        else:  # a remote file would commit its partial content when an error closes it
            sync_directory, files = lambda: None, [stack.enter_context(NamedTemporaryFile()) for _ in paths]
        yield files
        for file in files:
            file.flush()
            os.fsync(file.fileno())
        table_path, ledger_path = paths
        backup_path = ledger_path.with_name(f".{ledger_path.name}.previous")
        with ExitStack() as rollback:
            if ledger_path.exists():
                _move_file(ledger_path, backup_path)
                rollback.callback(_move_file, backup_path, ledger_path)
                sync_directory()
            _move_file(files[0], table_path)
            rollback.pop_all()
        sync_directory()
        _move_file(files[1], ledger_path)
        with suppress(FileNotFoundError):
            backup_path.fs.rm_file(backup_path.path)


@contextmanager
def lock_for_update(path: UPath) -> Iterator[Callable[[], AbstractContextManager[IO[bytes]]]]:
    """Exclude other writers of a local `path`, and yield a function that opens the file's durable replacement."""
    path = UPath(Path(path.path).resolve()) if is_local_path(path) else path
    _create_parent(path)
    is_local, local_path = is_local_path(path), Path(path.path)

    @contextmanager
    def open_replacement() -> Iterator[IO[bytes]]:
        with _open_temporary_file(local_path, local_path) if is_local else NamedTemporaryFile() as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            _move_file(file, path)
        sync_directory()

    with _lock_directory(local_path.parent) if is_local else nullcontext(lambda: None) as sync_directory:
        yield open_replacement


def _move_file(source: UPath | IO[bytes], destination: UPath) -> None:
    if is_local_path(destination):
        if not isinstance(source, UPath):
            source.close()  # Windows cannot rename an open file
        Path(source.path if isinstance(source, UPath) else source.name).replace(destination.path)
    elif isinstance(source, UPath):
        destination.fs.cp_file(source.path, destination.path)
        destination.fs.rm_file(source.path)
    else:
        destination.fs.put_file(source.name, destination.path)


@contextmanager
def _open_temporary_file(path: Path, table_path: Path) -> Iterator[IO[bytes]]:
    for abandoned_path in path.parent.glob(f".{escape(path.name)}.{'?' * 8}.partial"):
        with suppress(OSError):
            abandoned_path.unlink()
    temporary_path = _build_temporary_path(path)
    try:
        with temporary_path.open("xb") as file:
            # A private table stays private, and its first ledger gets the table's mode.
            for existing_path in filter(Path.exists, (table_path, path)):
                shutil.copymode(existing_path, temporary_path)
            yield file
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[Callable[[], None]]:
    """Serialize the publishers to `directory`, and yield a function that makes its renames durable."""
    if sys.platform == "win32":
        yield lambda: None
        return
    import fcntl

    def sync_directory() -> None:
        with suppress(OSError):
            os.fsync(descriptor)

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # network file systems cannot lock or sync a directory
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield sync_directory
    finally:
        os.close(descriptor)


def _build_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")


def _create_parent(path: UPath) -> None:
    # An object store has no directories, and `mkdir` would create a mistyped bucket.
    if not isinstance(path, CloudPath):
        path.parent.mkdir(parents=True, exist_ok=True)
