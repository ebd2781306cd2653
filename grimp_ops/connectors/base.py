"""The interfaces of sources and destinations, their registries, and the checks that apply to all of them."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import fsspec
import pyarrow as pa
from upath import UPath

from grimp_ops.connectors.history import HistoryEntry
from grimp_ops.data.paths import is_local_path, redact_url, resolve_path
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError
from grimp_ops.registry import Registry
from grimp_ops.spec import Spec
from grimp_ops.spec.endpoints import DeltaEndpoint
from grimp_ops.spec.partitions import Window

# JSON values that a source records for destinations, such as a CSV dialect. Each connector has its own key.
type SourceMetadata = Mapping[str, Any]

MAX_LOOKUP_KEY_COUNT = 10_000  # in one IN list; SQLite allows 32,766 parameters


class SourceOverlapError(InputError):
    """Writing the target would change the source."""


class DatasetId(NamedTuple):
    """A file, directory or table. Every URL and name of one dataset gives an equal id."""

    system: str  # a file system or a database
    name: str


@dataclass(frozen=True)
class SourceSnapshot:
    batches: Iterable[pa.Table]  # at least one, all of one schema
    metadata: SourceMetadata


@dataclass(frozen=True)
class PublishRequest:
    table_name: str  # the table's name in the spec, not in the destination
    cleaned: Shards
    ledger: Shards  # shard i lists the changes in shard i of `cleaned`
    source_metadata: SourceMetadata
    fingerprint: str  # equal for equal content
    run_id: str
    # Raises if a run with a newer snapshot has published, and otherwise records this run as the newest.
    claim_target: Callable[[], None] = lambda: None
    deleted_keys: pa.Table | None = None  # rows to delete with their ledger rows, in whichever partition they are
    # A merge calls this with the keys that the target did not have, which a rollback deletes again.
    record_inserted_keys: Callable[[Iterable[pa.Table]], None] = lambda batches: None
    history_entry: HistoryEntry | None = None  # for a `HistoryDestination`


@dataclass(frozen=True)
class PublishReceipt:
    fields: Mapping[str, str]  # stored as receipt.json, and passed to `is_published` later
    notes: list[str] = field(default_factory=list)
    ledger_location: str | None = None  # set if the published ledger is a Parquet file


class Source(Protocol):
    @property
    def identity(self) -> str | list[str | None]:
        """The source's part of the cache key. It contains no password, and needs no connection."""

    def list_datasets(self) -> Iterable[DatasetId]:
        """Return every file, directory and table that is read, through views and links too."""

    def open_snapshot(self, window: Window | None) -> AbstractContextManager[SourceSnapshot]:
        """Stream one consistent version of the rows, restricted to `window` if there is one."""


class Destination(Protocol):
    """The target of one run: the whole table, or the partition `window` that the constructor received."""

    @property
    def label(self) -> str:
        """The target's name in messages and cache keys. It contains no password, and needs no connection."""

    def list_datasets(self) -> Mapping[DatasetId, str]:
        """Return every dataset that publishing changes, each with a description such as "The table t"."""

    def check_target(self) -> None:
        """Raise InputError if the target cannot or must not be written. Write nothing."""

    def check_table(self, table: Shards, source_metadata: SourceMetadata, is_cleaned: bool = False) -> None:
        """Raise InputError, naming the column, if the target cannot store `table` exactly. Write nothing.

        Before training, `table` has nulls in place of the cells that will be imputed. A dry run also passes the
        cleaned rows, with `is_cleaned`.
        """

    def has_replaced_rows(self, request: PublishRequest) -> bool:
        """Return whether the target has rows that publishing `request` would delete."""

    def find_keys_outside(self, keys: pa.Table, source_metadata: SourceMetadata) -> pa.Table:
        """Return the rows of `keys`, a table of the key columns, that the target has outside the window."""

    def is_published(self, request: PublishRequest, receipt_fields: Mapping[str, str]) -> bool:
        """Return whether the target and its ledger are still as the earlier `publish_table` left them."""

    def publish_table(self, request: PublishRequest) -> PublishReceipt:
        """Write the rows and the ledger. Call `request.claim_target` first, while holding the target's lock."""


@runtime_checkable
class ConstrainedDestination(Protocol):
    """A `Destination` whose constraints can reject rows that `check_table` accepts."""

    def check_constraints(self, request: PublishRequest) -> None:
        """Raise InputError if publishing `request` would violate a constraint. Commit nothing."""


class Publication(NamedTuple):
    """What the target itself records about one `publish_table`."""

    fingerprint: str  # the request's
    is_same_partition: bool  # as this destination's
    is_modified: bool = False  # the rows were written to since; known only if `is_same_partition`


@runtime_checkable
class InspectableDestination(Destination, Protocol):
    """A destination in which hand edits can be found."""

    def list_publications(self, table: Shards, source_metadata: SourceMetadata) -> list[Publication]:
        """Return the latest publication of each partition of the target, newest first."""

    def open_rows(self, table: Shards, source_metadata: SourceMetadata) -> AbstractContextManager[Iterator[pa.Table]]:
        """Stream the target's rows in this partition, under the column names of `table`, which will replace them."""


# The keys are the endpoints' `connector_name`. A factory takes the endpoint, the spec and, for a target, the window.
SOURCE_REGISTRY = Registry[Callable[[Any, Spec], Source]](
    {
        "file": "grimp_ops.connectors.files.connector:FileSource",
        "sql": "grimp_ops.connectors.sql.connector:SqlSource",
        "delta": "grimp_ops.connectors.lakehouse.connector:LakehouseSource",
        "iceberg": "grimp_ops.connectors.lakehouse.connector:LakehouseSource",
    }
)
DESTINATION_REGISTRY = Registry[Callable[[Any, Spec, Window | None], Destination]](
    {
        "file": "grimp_ops.connectors.files.connector:FileDestination",
        "sql": "grimp_ops.connectors.sql.connector:SqlDestination",
        "delta": "grimp_ops.connectors.lakehouse.connector:LakehouseDestination",
        "iceberg": "grimp_ops.connectors.lakehouse.connector:LakehouseDestination",
    }
)


def create_source(spec: Spec) -> Source:
    return SOURCE_REGISTRY.load_factory(_get_connector_name(spec.source))(spec.source, spec)


def create_destination(spec: Spec, window: Window | None) -> Destination:
    return DESTINATION_REGISTRY.load_factory(_get_connector_name(spec.target))(spec.target, spec, window)


def _get_connector_name(endpoint: Any) -> str:
    return "file" if isinstance(endpoint, str) else str(endpoint.connector_name)


def identify_path(path: UPath) -> DatasetId:
    """Return the id of a file or directory: its inode if it is local and exists, else its normalized URL."""
    if not is_local_path(path):
        protocols = fsspec.get_filesystem_class(path.protocol).protocol  # such as ("s3", "s3a")
        protocol = protocols if isinstance(protocols, str) else protocols[0]
        host = path.storage_options.get("host", "")
        return DatasetId(f"{protocol}://{host}", posixpath.normpath(path.path).strip("/"))
    try:
        status = Path(path.path).stat()
    except OSError:
        return DatasetId("file", os.path.realpath(path.path))
    return DatasetId(f"device {status.st_dev}", str(status.st_ino))


def identify_changed_paths(path: UPath) -> set[DatasetId]:
    """Return the ids of the datasets that change when `path` is written: itself, and each directory above it."""
    paths = [path, *path.parents]
    if is_local_path(path):  # `path` may be a link, which lies in one directory and points into another
        resolved_paths = Path(path.path).resolve(), Path(path.path).parent.resolve()
        paths = [UPath(other) for resolved in resolved_paths for other in (resolved, *resolved.parents)]
    return set(map(identify_path, paths))


def check_source_location(spec: Spec) -> None:
    """Raise InputError if there is no source, or if creating the workdir would write into it."""
    if spec.source is None:
        raise InputError("The spec needs a 'source'.")
    location = spec.source.delta if isinstance(spec.source, DeltaEndpoint) else spec.source
    if isinstance(location, str):
        store_root = resolve_path(spec.workdir, spec) / f"{spec.name}.store"
        if identify_path(resolve_path(location, spec)) in identify_changed_paths(store_root):
            raise InputError(
                f"The workdir {redact_url(spec.workdir)} is inside the source directory, which is never written to. "
                "Choose another workdir."
            )


def check_target_is_not_source(source: Source, destination: Destination) -> None:
    description_by_dataset = destination.list_datasets()
    for dataset in source.list_datasets():
        if dataset in description_by_dataset:
            raise SourceOverlapError(
                f"{description_by_dataset[dataset]} is the source, lies inside it or is read by it, and the source "
                "is never written to. Choose another target."
            )


def check_empty_extract(destination: Destination, request: PublishRequest, spec: Spec, window: Window | None) -> None:
    """Raise InputError if an extract without rows would delete the target's rows."""
    if not request.cleaned.num_rows and not spec.publish.allow_empty and destination.has_replaced_rows(request):
        raise InputError(
            f"The source has no rows{f' for {window}' if window else ''}, and the target {destination.label} has "
            "some, so it is left as it is. Set 'publish: {allow_empty: true}' to empty it."
        )
