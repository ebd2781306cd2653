"""The store's copy of the rows that each publication wrote, with which hand edits are found.

A copy is named by its publication's fingerprint, and is used only while the target itself lists that fingerprint. So
rows that another workdir, an earlier release or a rollback has published are never mistaken for edits.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from upath import UPath

from grimp_ops.data.shards import Shards, connect_duckdb
from grimp_ops.decisions.cells import format_cells, join_keys
from grimp_ops.spec.partitions import subtract_intervals
from grimp_ops.storage.artifacts import MANIFEST_FILE, ArtifactStore, ArtifactWriter
from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.directories import list_directory, remove_path
from grimp_ops.storage.records import compute_digest

_DIRECTORY_NAME = "published"


class CopyName(NamedTuple):
    """It is stored as a directory name, so that one listing reads all."""

    fingerprint: str
    start: float  # the bounds of the partition, in POSIX seconds
    end: float

    def __str__(self) -> str:
        return "_".join(map(str, self))


class PublishedRows:
    """The copies for the target `label`."""

    def __init__(self, store: ArtifactStore, label: str) -> None:
        self._store, self._prefix = store, f"{_DIRECTORY_NAME}/{compute_digest(label)}"
        self._marker_path = store.root / f"{self._prefix}.merged_edits"

    def list_names(self) -> dict[str, CopyName]:
        """Return the names by fingerprint."""
        parts = (name.split("_") for name in list_directory(self._store.root / self._prefix))
        return {fingerprint: CopyName(fingerprint, float(start), float(end)) for fingerprint, start, end in parts}

    def load_copy(self, name: CopyName) -> list[Shards]:
        """Return the published rows, and then the earlier rows that a merge left. A corrupt copy has none."""
        artifact = self._store.open_verified_artifact(f"{self._prefix}/{name}")
        return [artifact.open_shards(table_name) for table_name in artifact.details["table_names"]] if artifact else []

    def save_copy(self, name: CopyName, rows: Shards, earlier_rows: Sequence[Shards], key: Sequence[str]) -> None:
        """Store `rows`, and those of `earlier_rows` that a merge on `key` leaves in the target."""
        if self.load_copy(name):
            return
        writer = ArtifactWriter(self._store.root, f"{self._prefix}/{name}")
        with writer.discard_on_failure():
            for index, part in enumerate(rows.parts):
                if isinstance(part, pa.Table):
                    writer.write_shard(index, rows=part)
                else:
                    write_bytes_atomically(writer.directory / f"rows/{index:06}.parquet", part.read_bytes())
            table_names: dict[pa.Schema, str] = {}
            for index, shard in enumerate(_exclude_keys(earlier_rows, rows, key)):
                table_name = table_names.setdefault(shard.schema, f"earlier{len(table_names)}")
                writer.write_shard(index, **{table_name: shard})
            self._store.commit_artifact(writer.build_artifact(details={"table_names": ["rows", *table_names.values()]}))

    def mark_merged_edits(self) -> None:
        """Record that a merge left edited rows, which the target's new checksum no longer reveals."""
        write_bytes_atomically(self._marker_path, b"")

    def has_merged_edits(self) -> bool:
        return self._marker_path.exists()

    def remove_copies(self, fingerprints: Collection[str]) -> None:
        for fingerprint, name in self.list_names().items():
            if fingerprint in fingerprints:
                remove_path(self._store.root / self._prefix / str(name))


def list_replaced_copies(store: ArtifactStore, cutoff_time: float) -> list[UPath]:
    """Return the copies whose partitions have all been published again before `cutoff_time`, to whichever target."""
    copies = []
    for label in list_directory(store.root / _DIRECTORY_NAME):
        directory = store.root / _DIRECTORY_NAME / label
        for name in [] if "." in label else list_directory(directory):
            with suppress(FileNotFoundError):  # it is being written or removed
                _, start, end = name.split("_")
                modified_at = (directory / name / MANIFEST_FILE).stat().st_mtime
                copies.append((modified_at, (float(start), float(end)), directory / name))
    replaced, newer_intervals = [], list[tuple[float, float]]()
    for modified_at, interval, path in sorted(copies, key=itemgetter(0), reverse=True):
        if not subtract_intervals(interval, newer_intervals):
            replaced.append(path)
        elif modified_at < cutoff_time:
            newer_intervals.append(interval)
    return replaced


def _exclude_keys(tables: Sequence[Shards], excluded: Shards, key: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the rows of `tables` whose keys are not in `excluded`."""

    def index_keys(shard: pa.Table) -> pa.Table:
        return pa.table({"key": join_keys([format_cells(shard[name]) for name in key]), "index": np.arange(len(shard))})

    tables = [table for table in tables if set(key) <= set(table.schema.names)]
    if not tables:
        return
    with connect_duckdb() as connection:
        connection.execute("CREATE TABLE excluded (key TEXT)")
        for index in range(len(excluded)):
            connection.from_arrow(index_keys(excluded.read_shard(index, key))).project("key").insert_into("excluded")
        for table in tables:
            for shard in table:
                connection.register("shard", index_keys(shard))
                query = "SELECT index FROM shard ANTI JOIN excluded USING (key) ORDER BY index"
                if len(indexes := connection.execute(query).fetchnumpy()["index"]):
                    yield shard.take(indexes)
