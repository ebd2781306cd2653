"""The artifact store: one directory per attempt at a step, named `step/fingerprint/attempt`.

An artifact exists once its manifest does, and is immutable from then on. Concurrent runs therefore need no locks.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field
from upath import UPath

from grimp_ops.data.paths import is_local_path, redact_url, resolve_path
from grimp_ops.data.shards import Shards, iterate_in_threads
from grimp_ops.errors import GrimpError
from grimp_ops.spec import Spec
from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.directories import list_directory, list_file_sizes, remove_path
from grimp_ops.storage.records import Record, compute_checksum, compute_digest, read_record, write_record

logger = logging.getLogger(__name__)

MANIFEST_FILE = "manifest.json"
_PARTS_DIRECTORY = "parts"  # one partial manifest per finished shard
_MIN_PARALLEL_FILE_COUNT = 8  # heuristic: fewer files do not repay starting threads
_PREPARATION_PART = "preparation"


class Manifest(Record):
    files: dict[str, str]  # checksum by relative path
    summary: dict[str, Any] = Field(default={})  # fields of the step's result, never a cell value
    details: dict[str, Any] = Field(default={})  # for later steps
    renamed_format1_keys: ClassVar = {"facts": "summary"}


class CorruptArtifactError(GrimpError):
    """A file of an artifact is missing, or does not match its checksum."""


class Artifact:
    """The output of a step. Every accessor verifies the files that it returns against the manifest."""

    def __init__(self, root: UPath, name: str, manifest: Manifest, verified_files: Iterable[str] = ()) -> None:
        self.name = name
        self.step, self.fingerprint, _ = name.split("/")
        self.directory = root / name
        self.manifest = manifest
        self.details = manifest.details
        self._verified_files = set(verified_files)

    @property
    def digest(self) -> str:
        """The hash of the content, which enters the fingerprints of later steps."""
        return compute_digest([self.manifest.files, self.details])

    def get_verified_path(self, relative_path: str = "") -> UPath:
        """Return the path of a file or subdirectory, or by default of the whole artifact."""
        files = [file for file in self.list_files(relative_path) if file not in self._verified_files]
        paths = [self.directory / file for file in files]
        map_paths = iterate_in_threads if len(files) >= _MIN_PARALLEL_FILE_COUNT else map
        for file, checksum in zip(files, map_paths(_compute_checksum_if_exists, paths), strict=True):
            self._verify_checksum(file, checksum)
        return self.directory / relative_path

    def open_shards(self, table_name: str) -> Shards:
        self.get_verified_path(table_name)
        return Shards([self.directory / file for file in self.list_files(table_name)])

    def read_shard(self, table_name: str, index: int) -> pa.Table:
        """Read one shard. It is fetched once, for both verification and parsing."""
        file = _get_shard_file(table_name, index)
        try:
            content = self.directory.fs.cat_file((self.directory / file).path)
        except FileNotFoundError:
            content = b""
        self._verify_checksum(file, compute_checksum(content))
        return pq.ParquetFile(pa.BufferReader(content)).read()

    def list_files(self, relative_path: str) -> list[str]:
        prefix = f"{relative_path}/" if relative_path else ""
        return [file for file in self.manifest.files if file == relative_path or file.startswith(prefix)]

    def _verify_checksum(self, file: str, actual_checksum: str | None) -> None:
        if actual_checksum != self.manifest.files[file]:
            raise CorruptArtifactError(
                f"The artifact of {self.step!r} is corrupt: {redact_url(self.directory / file)} is missing or "
                f"was modified. Run {self.step!r} again, or the whole pipeline, to rebuild it."
            )
        self._verified_files.add(file)


class ArtifactWriter:
    """The directory of an uncommitted artifact. Threads and processes may write different shards concurrently."""

    def __init__(self, root: UPath, name: str) -> None:
        self._root = root
        self.name = name
        self.directory = root / name
        self._checksums: dict[str, str] = {}

    def write_shard(self, index: int, **tables: pa.Table) -> None:
        """Write shard `index` of each of `tables`, and then the partial manifest that marks it as finished."""
        checksums = {}
        for table_name, table in tables.items():
            buffer = pa.BufferOutputStream()
            pq.write_table(table, buffer, write_statistics=False)
            content, file = memoryview(buffer.getvalue()), _get_shard_file(table_name, index)
            write_bytes_atomically(self.directory / file, content)
            checksums[file] = compute_checksum(content)
        self._write_part(str(index), checksums)

    def mark_prepared(self) -> None:
        """Record the files written so far, which all shard workers read."""
        self._write_part(_PREPARATION_PART, self._compute_checksums())

    def is_prepared(self) -> bool:
        return self._verify_part(_PREPARATION_PART)

    def find_missing_shards(self, indexes: Iterable[int]) -> list[int]:
        parts = set(list_directory(self.directory / _PARTS_DIRECTORY))
        return [index for index in indexes if f"{index}.json" not in parts or not self._verify_part(str(index))]

    def open_shards(self, table_name: str) -> Shards:
        """Return the shards of `table_name` that this writer has written or verified."""
        return Shards([self.directory / file for file in sorted(self._checksums) if file.startswith(f"{table_name}/")])

    def build_artifact(self, **manifest_fields: Any) -> Artifact:
        """Return the artifact of the files written so far, without committing it."""
        files = self._compute_checksums()
        return Artifact(self._root, self.name, Manifest(files=files, **manifest_fields), verified_files=files)

    @contextmanager
    def discard_on_failure(self) -> Iterator[None]:
        """Remove the directory on an exception, so that retries do not fill the disk."""
        try:
            yield
        except BaseException:
            with suppress(Exception):  # the store itself may have failed
                remove_path(self.directory)
            raise

    def _compute_checksums(self) -> dict[str, str]:
        for file in list_file_sizes(self.directory):
            if file not in self._checksums and file != MANIFEST_FILE and not file.startswith(f"{_PARTS_DIRECTORY}/"):
                self._checksums[file] = compute_checksum(self.directory / file)
        return dict(sorted(self._checksums.items()))

    def _write_part(self, part_name: str, checksums: dict[str, str]) -> None:
        write_record(self.directory / _PARTS_DIRECTORY / f"{part_name}.json", Manifest(files=checksums))
        self._checksums |= checksums

    def _verify_part(self, part_name: str) -> bool:
        part = read_record(self.directory / _PARTS_DIRECTORY / f"{part_name}.json", Manifest)
        if part is None:
            return False
        for file, expected in part.files.items():
            if (self._checksums.get(file) or _compute_checksum_if_exists(self.directory / file)) != expected:
                return False
        self._checksums |= part.files
        return True


class ArtifactStore:
    """The directory of one pipeline in the workdir."""

    def __init__(self, spec: Spec) -> None:
        # The suffix avoids a collision with a user's directory when the workdir is ".".
        self.root = resolve_path(spec.workdir, spec) / f"{spec.name}.store"

    def create_root(self) -> None:
        """Create a local store as private and ignored by git. An empty workdir gets the same protection."""
        if not is_local_path(self.root):
            return
        root = Path(self.root.path)
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(root.parent.iterdir()):
            with suppress(PermissionError):  # a mounted volume may have another owner
                _make_private(root.parent)
        if not (root / ".gitignore").exists():
            root.mkdir(mode=0o700, exist_ok=True)
            _make_private(root)

    def create_writer(self, step: str, fingerprint: str) -> ArtifactWriter:
        attempt = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid4().hex[:6]}"
        return ArtifactWriter(self.root, f"{step}/{fingerprint}/{attempt}")

    def open_artifact(self, name: str) -> Artifact | None:
        """Return the artifact `name` if it has a valid manifest. Its files are verified on access."""
        manifest = read_record(self.root / name / MANIFEST_FILE, Manifest)
        return Artifact(self.root, name, manifest) if manifest else None

    def open_verified_artifact(self, name: str | None) -> Artifact | None:
        artifact = self.open_artifact(name) if name else None
        return artifact if artifact and self.verify_artifact(artifact) else None

    def list_attempts(self, step: str, fingerprint: str) -> Iterator[Artifact]:
        """Return the committed artifacts of `step` with `fingerprint`, newest first."""
        attempts = reversed(list_directory(self.root / step / fingerprint))
        return filter(None, (self.open_artifact(f"{step}/{fingerprint}/{attempt}") for attempt in attempts))

    def verify_artifact(self, artifact: Artifact) -> bool:
        """Verify every file of `artifact`, and remove it if it is corrupt."""
        try:
            artifact.get_verified_path()
        except CorruptArtifactError:
            logger.warning("Removing the corrupt artifact %s", artifact.name)
            self.delete_manifest(artifact.name)
            remove_path(artifact.directory)
            return False
        return True

    def commit_artifact(self, artifact: Artifact) -> None:
        write_record(artifact.directory / MANIFEST_FILE, artifact.manifest)

    def delete_manifest(self, name: str) -> None:
        """Invalidate the artifact `name` in one operation, and leave its files."""
        remove_path(self.root / name / MANIFEST_FILE)


def _get_shard_file(table_name: str, index: int) -> str:
    return f"{table_name}/{index:06}.parquet"


def _compute_checksum_if_exists(path: UPath) -> str | None:
    try:
        return compute_checksum(path)
    except FileNotFoundError:
        return None


def _make_private(directory: Path) -> None:
    directory.chmod(0o700)
    (directory / ".gitignore").write_text("*\n")
