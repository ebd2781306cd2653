"""Translates any exception into a `GrimpError` whose message contains no cell value and no password."""

import errno
import os
import traceback
from collections.abc import Callable
from pathlib import PurePath
from tempfile import gettempdir

from grimp_ops.errors import GrimpError, TransientError
from grimp_ops.spec import Spec

_STORAGE_PACKAGES = ("aiobotocore", "aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "s3fs")
_PERMANENT_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


def is_debugging() -> bool:
    return os.environ.get("GRIMP_DEBUG") == "1"


def call_with_error_translation[T](step: str, spec: Spec, function: Callable[[], T]) -> T:
    try:
        return function()
    except Exception as error:
        if is_debugging():
            raise
        translated = _translate_error(error, step, spec)
    # Raised outside the handler and without a chain, because orchestrators log even a suppressed context.
    translated.__cause__ = translated.__context__ = None
    raise translated


def _translate_error(error: Exception, step: str, spec: Spec) -> GrimpError:
    if isinstance(error, GrimpError):
        return error
    type_name, package = type(error).__name__, type(error).__module__.partition(".")[0]
    if isinstance(error, ImportError):
        return GrimpError(f"The step {step!r} cannot import a dependency: {error}")
    if isinstance(error, MemoryError) or type_name == "OutOfMemoryException":
        return GrimpError(f"The step {step!r} ran out of memory. Lower 'shard_rows'.")
    if type_name == "IOException":  # from DuckDB
        return TransientError(f"The step {step!r} could not spill to {gettempdir()}. That disk may be full.")
    # DuckDB wraps a failure to fetch a shard in its own exception, whose message contains the traceback.
    markers = ("IOError:", *(f"{name}/" for name in _STORAGE_PACKAGES))
    is_wrapped_io_error = "duckdb" in package and any(marker in str(error) for marker in markers)
    if isinstance(error, OSError) or is_wrapped_io_error or package in _STORAGE_PACKAGES:
        return _translate_storage_error(error, step, spec)
    frames = traceback.extract_tb(error.__traceback__)
    frame = [frame for frame in frames if "grimp_ops" in PurePath(frame.filename).parts][-1]
    return GrimpError(
        f"The step {step!r} failed with {type_name} at {'/'.join(PurePath(frame.filename).parts[-2:])}:{frame.lineno}. "
        "The message is omitted, because it may contain cell values. Set GRIMP_DEBUG=1 to see it."
    )


def _translate_storage_error(error: Exception, step: str, spec: Spec) -> GrimpError:
    from grimp_ops.data.paths import redact_url

    error_number = getattr(error, "errno", None) or 0
    cause = os.strerror(error_number) if error_number in errno.errorcode else type(error).__name__
    file_name = getattr(error, "filename", None)
    locations = [str(file_name)] if file_name else [spec.workdir, spec.target if step == "publish" else None]
    location = " or ".join(redact_url(location) for location in dict.fromkeys(locations) if isinstance(location, str))
    is_permanent = isinstance(error, PermissionError) or error_number in _PERMANENT_ERRNOS
    if is_permanent or type(error).__name__ == "NoCredentialsError":
        return GrimpError(f"The step {step!r} may not read or write {location}: {cause}.")
    return TransientError(f"The step {step!r} could not read or write {location}: {cause}. A retry may succeed.")
