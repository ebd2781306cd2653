"""Directory listing and removal that behave the same on local disks and object stores."""

from contextlib import suppress
from posixpath import basename, relpath

from upath import UPath


def list_directory(directory: UPath) -> list[str]:
    """Return the sorted names in `directory`, without hidden names. A missing directory is empty."""
    try:
        paths = directory.fs.ls(directory.path, detail=False)
    except FileNotFoundError, NotADirectoryError:
        return []
    names = (basename(path.rstrip("/")) for path in paths if relpath(path, directory.path) != ".")
    return sorted(name for name in names if not name.startswith("."))


def list_file_sizes(directory: UPath) -> dict[str, int]:
    """Return the size in bytes of each file below `directory`, by relative path, without hidden files."""
    files = directory.fs.find(directory.path, detail=True)
    return {
        relpath(path, directory.path): info["size"]
        for path, info in files.items()
        if not basename(path).startswith(".")
    }


def remove_path(path: UPath) -> None:
    """Remove a file or a directory tree, if it exists."""
    with suppress(FileNotFoundError):
        path.fs.rm(path.path, recursive=True)
