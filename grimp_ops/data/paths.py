"""Paths and fsspec URLs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from upath import UPath

from grimp_ops.errors import InputError, build_missing_extra_error
from grimp_ops.spec import Spec


def resolve_path(location: str, spec: Spec) -> UPath:
    """Return `location` as an absolute path.

    `spec.storage_options` apply to URLs with the workdir's protocol, or to every URL if the workdir is local.
    """
    if "://" not in location:
        return UPath(Path(location).expanduser().absolute())
    protocol = urlsplit(location).scheme
    uses_storage_options = "://" not in spec.workdir or urlsplit(spec.workdir).scheme == protocol
    options = spec.storage_options if uses_storage_options else {}
    try:
        # Other processes write to the same store, so a cached listing would be stale.
        path = UPath(location, **{"use_listings_cache": False, **options})
        path.fs  # noqa: B018 (imports the protocol's driver)
    except ImportError:
        if protocol == "s3":
            raise build_missing_extra_error("s3") from None
        raise InputError(f"The fsspec driver for {protocol}:// is not installed.") from None
    except ValueError:
        raise InputError(
            f"Cannot open a {protocol}:// URL as a file. A database is written as {{url: ..., table: ...}}."
        ) from None
    return UPath(path.path) if is_local_path(path) else path


def is_local_path(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def redact_url(location: str | UPath) -> str:
    """Return `location` without a URL's user, password and query string, so that it is safe to log."""
    if "://" not in str(location):
        return str(location)
    parts = urlsplit(str(location))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def get_static_prefix(location: str) -> str:
    """Return the common directory of all partitions of `location` and all renderings of its template, if it has any."""
    return re.sub(r"[^/]*\{(partition\}|[{%]).*", "", location)


@contextmanager
def create_temporary_directory() -> Iterator[UPath]:
    """Yield a private local directory, and delete it on exit."""
    with TemporaryDirectory(prefix="grimp-") as directory:
        yield UPath(directory)
