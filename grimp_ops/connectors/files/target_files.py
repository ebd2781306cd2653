"""The files of a file target: one for the whole table, or one for each published window, each with its ledger."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from upath import UPath

from grimp_ops.connectors.base import PublishRequest, SourceMetadata, SourceSnapshot
from grimp_ops.connectors.files.formats import is_parquet_name, read_target_file, write_file
from grimp_ops.connectors.row_selection import RowPredicate, format_key_column, select_present_keys, write_row_subset
from grimp_ops.data.paths import create_temporary_directory, resolve_path
from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards, open_binary, read_parquet
from grimp_ops.errors import InputError
from grimp_ops.spec import Spec, Window
from grimp_ops.storage.artifacts import ArtifactStore
from grimp_ops.storage.atomic import replace_table_and_ledger, write_bytes_atomically
from grimp_ops.storage.directories import remove_path
from grimp_ops.storage.records import compute_checksum

PLACEHOLDER = "{partition}"

_LABEL_PATTERN = r"\d{4}-\d\d-\d\d[\dT_+.-]*"  # see `Window.label`
_KEY_RANGES_FILE = "key_ranges.json"
_KEY_WIDTH = 20  # characters; the digits of a 64-bit integer, so that padded integers sort by value


class LedgerFooter(NamedTuple):
    """The fields are stored in the footer of a published ledger, with the prefix `grimp.`."""

    fingerprint: str
    table_checksum: str


def get_file_version(info: dict[str, Any]) -> str:
    """Return a text that changes when the file that fsspec's `info` describes is written."""
    return str([info.get(key) for key in ("size", "mtime", "ETag")])


class TargetFile:
    def __init__(self, location: str, spec: Spec, window: Window | None, version: str = "") -> None:
        self.window, self.version, self._spec = window, version, spec
        self.path = resolve_path(location.replace(PLACEHOLDER, window.label) if window else location, spec)
        # Only the Parquet suffix is removed, so that out.csv and out.parquet do not share a ledger.
        stem = self.path.name.removesuffix(".parquet")
        # Partitions are read as one directory, whose readers skip names that start with an underscore.
        self.ledger_path = self.path.parent / (f"_changes/{stem}.parquet" if window else f"{stem}.changes.parquet")

    def read_rows(self, source_metadata: SourceMetadata) -> SourceSnapshot:
        column_names = (source_metadata.get("dialect") or {}).get("names", ())
        return read_target_file(self.path, self._spec.file, column_names, source_metadata)

    def read_footer(self) -> LedgerFooter | None:
        """Return None if a file is missing, empty or damaged, or if the ledger is of format 1."""
        with suppress(FileNotFoundError, pa.ArrowInvalid, KeyError), open_binary(self.ledger_path) as file:
            metadata = pq.read_metadata(file).metadata or {}
            if is_parquet_name(self.path.name):
                with open_binary(self.path) as table_file:
                    pq.read_metadata(table_file)  # a damaged file is not a hand edit, and is written again
            if self.path.stat().st_size:
                return LedgerFooter(*(metadata[f"grimp.{name}".encode()].decode() for name in LedgerFooter._fields))
        return None

    def write_rows(self, request: PublishRequest) -> dict[UPath, str]:
        """Replace the file and its ledger, and return the checksum of each."""
        with replace_table_and_ledger(self.path, self.ledger_path) as (table_file, ledger_file):
            write_file(request.cleaned, table_file, self.path.name, request.source_metadata)
            footer = LedgerFooter(request.fingerprint, _compute_written_checksum(table_file))
            _write_ledger(request.ledger, ledger_file, footer)
            checksums = {self.ledger_path: _compute_written_checksum(ledger_file), self.path: footer.table_checksum}
            request.claim_target()
        return checksums

    def has_rows(self, predicate: RowPredicate, source_metadata: SourceMetadata) -> bool:
        return any(predicate(batch).any() for batch in self.read_rows(source_metadata).batches)

    def delete_rows(self, predicate: RowPredicate, source_metadata: SourceMetadata) -> None:
        """Delete the rows that satisfy `predicate` from the file and its ledger, and the file if none remains."""
        if not self.has_rows(predicate, source_metadata):
            return
        with create_temporary_directory() as directory:
            with replace_table_and_ledger(self.path, self.ledger_path) as (table_file, ledger_file):
                snapshot = self.read_rows(source_metadata)  # under the lock, since another run may rewrite it too
                rows, ledger = write_row_subset(self._attach_ledger(snapshot), lambda b: ~predicate(b), directory)
                write_file(rows, table_file, self.path.name, snapshot.metadata)
                footer = self.read_footer()
                if footer and footer.table_checksum == compute_checksum(self.path):  # a hand edit stays detectable
                    footer = footer._replace(table_checksum=_compute_written_checksum(table_file))
                _write_ledger(ledger, ledger_file, footer)
            if not rows.num_rows:
                self.delete_file()

    def delete_file(self) -> None:
        remove_path(self.ledger_path)  # first, so that a ledger never exists without its table
        remove_path(self.path)

    def _attach_ledger(self, snapshot: SourceSnapshot) -> Iterator[tuple[pa.Table, pa.Table]]:
        ledger = read_parquet(self.ledger_path) if self.ledger_path.exists() else LEDGER_SCHEMA.empty_table()
        offset = 0
        for batch in snapshot.batches:
            yield batch, ledger.filter((pc.field("row") >= offset) & (pc.field("row") < offset + len(batch)))
            offset += len(batch)


def list_partition_files(location: str, spec: Spec) -> list[TargetFile]:
    """Return the existing files whose names are `location` with a window's label."""
    template = resolve_path(location, spec)
    prefix, *suffixes = template.path.split(PLACEHOLDER)
    pattern = re.escape(prefix) + f"({_LABEL_PATTERN})" + r"(?:\1)".join(map(re.escape, suffixes))
    depth = 1 + "".join(suffixes).count("/")
    files = []
    for name, info in template.fs.find(prefix.rpartition("/")[0], maxdepth=depth, detail=True).items():
        if match := re.fullmatch(pattern, name):
            with suppress(InputError):
                if (window := Window.parse_label(match[1])).label == match[1]:
                    files.append(TargetFile(location, spec, window, get_file_version(info)))
    return files


def find_keys_by_file(
    files: list[TargetFile], keys: pa.Table, spec: Spec, source_metadata: SourceMetadata
) -> dict[TargetFile, pa.Table]:
    """Return the rows of `keys` that each of `files` has, for the files that have any.

    The workdir caches each file's range of the first key column, so that ascending keys need no old file.
    """
    cache_path, name = ArtifactStore(spec).root / _KEY_RANGES_FILE, keys.column_names[0]
    old_ranges: dict[str, list[str]] = {}
    with suppress(FileNotFoundError, ValueError):
        old_ranges = json.loads(cache_path.read_bytes())
    new_ranges, keys_by_file, sort_keys = {}, {}, _pad_keys(keys[name])
    lowest, highest = pc.min_max(sort_keys).as_py().values()
    for file in files:
        cache_key = f"{name} {file.path.path} {file.version}"
        bounds = old_ranges.get(cache_key)
        if bounds is None or (bounds and bounds[0] <= highest and lowest <= bounds[1]):
            batches = file.read_rows(source_metadata).batches
            stored = [b.select(keys.column_names) for b in batches if set(keys.column_names) <= set(b.column_names)]
            extremes = [bound for b in stored for bound in pc.min_max(_pad_keys(b[name])).as_py().values() if bound]
            bounds = [min(extremes), max(extremes)] if extremes else []
            if len(present := select_present_keys(keys, stored)):
                keys_by_file[file] = present
        new_ranges[cache_key] = bounds
    if new_ranges != old_ranges and cache_path.parent.exists():
        write_bytes_atomically(cache_path, json.dumps(new_ranges).encode())
    return keys_by_file


def _write_ledger(ledger: Shards, file: IO[bytes], footer: LedgerFooter | None) -> None:
    with pq.ParquetWriter(file, ledger.schema.remove_metadata()) as writer:
        for shard in ledger:
            writer.write_table(shard)
        if footer:
            writer.add_key_value_metadata({f"grimp.{name}": value for name, value in footer._asdict().items()})


def _compute_written_checksum(file: IO[bytes]) -> str:
    file.flush()
    return compute_checksum(UPath(file.name))


def _pad_keys(values: pa.ChunkedArray) -> pa.Array:
    return pc.utf8_lpad(format_key_column(values), _KEY_WIDTH)
