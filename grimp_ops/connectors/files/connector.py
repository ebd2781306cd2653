"""A file or a Parquet directory as a source, and a file with its ledger as a destination."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
from upath import UPath

from grimp_ops.connectors.base import (
    DatasetId,
    Publication,
    PublishReceipt,
    PublishRequest,
    SourceMetadata,
    SourceSnapshot,
    create_source,
    identify_changed_paths,
    identify_path,
)
from grimp_ops.connectors.files.formats import check_target_name, read_file
from grimp_ops.connectors.files.target_files import (
    PLACEHOLDER,
    TargetFile,
    find_keys_by_file,
    get_file_version,
    list_partition_files,
)
from grimp_ops.connectors.row_selection import RowPredicate, compute_key_mask, open_request_subset, select_present_keys
from grimp_ops.data.arrays import BoolArray
from grimp_ops.data.paths import is_local_path, redact_url, resolve_path
from grimp_ops.data.shards import Shards
from grimp_ops.errors import GrimpError, InputError, TransientError
from grimp_ops.profile.partition_bounds import compute_window_mask, select_window_rows
from grimp_ops.spec import Spec
from grimp_ops.spec.endpoints import DELTA_LOG_DIRECTORY, DeltaEndpoint
from grimp_ops.spec.partitions import Window
from grimp_ops.storage.atomic import check_bucket_exists
from grimp_ops.storage.records import compute_checksum


class FileSource:
    def __init__(self, location: str, spec: Spec) -> None:
        self._path, self._spec = resolve_path(location, spec), spec
        self.identity = redact_url(self._path)

    def list_datasets(self) -> list[DatasetId]:
        # A directory may contain links to files outside it.
        children = Path(self._path.path).rglob("*", recurse_symlinks=True) if is_local_path(self._path) else ()
        return [identify_path(self._path), *(identify_path(UPath(path)) for path in children if path.is_symlink())]

    @contextmanager
    def open_snapshot(self, window: Window | None) -> Iterator[SourceSnapshot]:
        if (self._path / DELTA_LOG_DIRECTORY).is_dir():
            source = create_source(self._spec.replace(source=DeltaEndpoint(delta=str(self._path))))
            with source.open_snapshot(window) as snapshot:
                yield snapshot
            return
        versions = self._read_file_versions()
        snapshot = read_file(self._path, self._spec.file)
        if window:
            batches = (select_window_rows(batch, window, self._spec) for batch in snapshot.batches)
            snapshot = SourceSnapshot(batches, snapshot.metadata)
        yield snapshot
        if self._read_file_versions() != versions:
            raise TransientError(f"The source {self.identity} changed while it was read. A retry may succeed.")

    def _read_file_versions(self) -> dict[str, str]:
        """Detect a concurrent writer. The cache does not depend on this: it hashes the rows."""
        files = self._path.fs.find(self._path.path, detail=True)
        return {name: get_file_version(info) for name, info in files.items()}


class FileDestination:
    """With partitions, no row is in two files: publishing a window removes its rows from the files of other windows."""

    def __init__(self, location: str, spec: Spec, window: Window | None) -> None:
        if bool(window) != (PLACEHOLDER in location):
            raise InputError(
                f"Each partition would overwrite the last in {redact_url(location)}. Put {PLACEHOLDER} in its name."
                if window
                else f"The target {redact_url(location)} has {PLACEHOLDER} in its name, so the run needs a partition."
            )
        self._location, self._spec, self._window = location, spec, window
        self._files = [TargetFile(location, spec, part) for part in (window.partitions if window else [None])]
        self._path, self._ledger_path = self._files[-1].path, self._files[-1].ledger_path
        self.label = redact_url(self._path)
        self._descriptions: dict[UPath, str] = {}
        for file in self._files:
            self._descriptions[file.ledger_path] = f"The target's ledger {redact_url(file.ledger_path)}"
            self._descriptions[file.path] = f"The target {redact_url(file.path)}"

    def list_datasets(self) -> dict[DatasetId, str]:
        return {dataset: text for path, text in self._descriptions.items() for dataset in identify_changed_paths(path)}

    def check_target(self) -> None:
        check_target_name(self._path.name)
        check_bucket_exists(self._path)
        for path, description in reversed(self._descriptions.items()):
            if is_local_path(path):
                _check_writable(Path(path.path).resolve(), description)

    def check_table(self, table: Shards, source_metadata: SourceMetadata, is_cleaned: bool = False) -> None:
        """Accept every table: the store keeps it as Parquet, and each type has a text form."""

    def has_replaced_rows(self, request: PublishRequest) -> bool:
        try:
            return self._has_overlapping_rows(request) or any(
                any(map(len, read_file(file.path, self._spec.file).batches))
                for file in self._files
                if file.path.is_file() and file.path.stat().st_size
            )
        except InputError:  # unreadable content may be rows
            return True

    def find_keys_outside(self, keys: pa.Table, source_metadata: SourceMetadata) -> pa.Table:
        keys_by_file = find_keys_by_file(self._list_other_files(), keys, self._spec, source_metadata)
        batches = [found for file, found in keys_by_file.items() if not self._overlaps_window(file)]
        for file in filter(self._overlaps_window, keys_by_file):
            rows = file.read_rows(source_metadata).batches
            batches += [batch.select(keys.column_names).filter(~self._select_window(batch)) for batch in rows]
        return select_present_keys(keys, batches)

    def is_published(self, request: PublishRequest, receipt_fields: Mapping[str, str]) -> bool:
        checksums = {path: compute_checksum(path) for path in self._descriptions if path.is_file()}
        return self._build_receipt_fields(checksums) == receipt_fields and not self._has_overlapping_rows(request)

    def list_publications(self, table: Shards, source_metadata: SourceMetadata) -> list[Publication]:
        """Of the other partitions, list those that may be from the same run as one of this run's files."""
        files = [*self._files, *(file for file in self._list_other_files() if self._overlaps_window(file, margin=1))]
        footers = {file: footer for file in files if (footer := file.read_footer())}
        is_modified = any(
            compute_checksum(file.path) != footer.table_checksum
            for file, footer in footers.items()
            if file in self._files or self._overlaps_window(file)
        )
        newest_first = sorted(footers, key=lambda file: file.ledger_path.stat().st_mtime, reverse=True)
        return [Publication(footers[file].fingerprint, file in self._files, is_modified) for file in newest_first]

    @contextmanager
    def open_rows(self, table: Shards, source_metadata: SourceMetadata) -> Iterator[Iterator[pa.Table]]:
        files = [*self._files, *filter(self._overlaps_window, self._list_other_files())]
        yield (
            batch if file in self._files else batch.filter(self._select_window(batch))
            for file in files
            if file.read_footer()
            for batch in file.read_rows(source_metadata).batches
        )

    def publish_table(self, request: PublishRequest) -> PublishReceipt:
        """Write the new files first: after a failure a row may be in two files until the retry, but never in none."""
        metadata, is_one_file = request.source_metadata, len(self._files) == 1
        checksums = self._files[0].write_rows(request) if is_one_file else self._write_partitions(request)
        for file in filter(self._overlaps_window, self._list_other_files()):
            file.delete_rows(self._select_window, metadata)
        if (keys := request.deleted_keys) is not None:
            for file in find_keys_by_file(self._list_other_files(), keys, self._spec, metadata):
                file.delete_rows(partial(compute_key_mask, keys=keys), metadata)
        ledger_location = redact_url(self._ledger_path) if is_one_file else None
        return PublishReceipt(self._build_receipt_fields(checksums), ledger_location=ledger_location)

    def _write_partitions(self, request: PublishRequest) -> dict[UPath, str]:
        checksums: dict[UPath, str] = {}
        with ExitStack() as stack:
            predicates = [self._build_predicate(file.window) for file in self._files]
            subsets = [stack.enter_context(open_request_subset(request, predicate)) for predicate in predicates]
            if sum(subset.cleaned.num_rows for subset in subsets) != request.cleaned.num_rows:
                raise InputError("The rows cannot be split by partition. Give the partition column's 'date_format'.")
            for file, subset in zip(self._files, subsets, strict=True):
                if subset.cleaned.num_rows or file.path == self._path or file.path.exists():
                    checksums |= file.write_rows(subset)
        return checksums

    def _build_receipt_fields(self, checksums: Mapping[UPath, str]) -> dict[str, str]:
        own_paths = self._path, self._ledger_path
        return {path.name if path in own_paths else path.path: checksum for path, checksum in checksums.items()}

    def _list_other_files(self) -> list[TargetFile]:
        """Return the files of the target that this run does not replace. The source is never one of them."""
        if not self._window:
            return []
        files = [
            file for file in list_partition_files(self._location, self._spec) if file.path not in self._descriptions
        ]
        if isinstance(self._spec.source, str):
            source_id = identify_path(resolve_path(self._spec.source, self._spec))
            files = [file for file in files if identify_path(file.path) != source_id]
        return files

    def _overlaps_window(self, file: TargetFile, margin: int = 0) -> bool:
        """Return whether the window of `file` overlaps this one, widened by `margin` times its width on each side."""
        assert self._window and self._spec.partition and file.window
        # A label has lost the time zone of whole days, so labels are compared with labels.
        own_window = Window.parse_label(self._window.label)
        (start, end), (other_start, other_end) = map(self._spec.partition.get_utc_bounds, (own_window, file.window))
        return start - margin * (end - start) < other_end and other_start < end + margin * (end - start)

    def _has_overlapping_rows(self, request: PublishRequest) -> bool:
        files = filter(self._overlaps_window, self._list_other_files())
        return any(file.has_rows(self._select_window, request.source_metadata) for file in files)

    def _build_predicate(self, window: Window | None) -> RowPredicate:
        assert window
        return partial(compute_window_mask, window=window, spec=self._spec)

    def _select_window(self, rows: pa.Table) -> BoolArray:
        return self._build_predicate(self._window)(rows)


def _check_writable(path: Path, description: str) -> None:
    directory = next(parent for parent in path.parents if os.access(parent, os.F_OK))
    if not directory.is_dir():
        raise InputError(f"{description} cannot be written: {directory} is not a directory.")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise GrimpError(f"{description} cannot be written: no permission to write in {directory}.")
    if path.is_dir():
        raise InputError(f"{description} is a directory. Name a file.")
