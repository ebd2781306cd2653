"""A Delta Lake or Iceberg table as a `Source`, and as a `Destination` with a ledger table beside it."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from grimp_ops.connectors.base import (
    DatasetId,
    Publication,
    PublishReceipt,
    PublishRequest,
    SourceMetadata,
    SourceSnapshot,
)
from grimp_ops.connectors.lakehouse.base import ColumnRange, Commit, CommitConflictError, TableSnapshot
from grimp_ops.connectors.lakehouse.layout import TableLayout
from grimp_ops.connectors.lakehouse.writer import TableWriter
from grimp_ops.connectors.moved_rows import read_keys
from grimp_ops.data.arrays import get_value_type
from grimp_ops.data.schemas import check_column_names, get_ledger_key_name
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError, TransientError, build_missing_extra_error
from grimp_ops.profile.partition_bounds import compute_sql_bounds, parse_partition_dates
from grimp_ops.registry import Registry
from grimp_ops.spec import Spec, Window
from grimp_ops.spec.endpoints import LakehouseEndpoint

logger = logging.getLogger(__name__)

# The keys are the endpoints' `connector_name`, and the names of the extras.
_SNAPSHOT_REGISTRY = Registry[Callable[[Any, Spec], TableSnapshot]](
    {
        "delta": "grimp_ops.connectors.lakehouse.delta:DeltaSnapshot",
        "iceberg": "grimp_ops.connectors.lakehouse.iceberg:IcebergSnapshot",
    }
)
_MAX_COMMIT_ATTEMPTS = 8  # heuristic: enough for the parallel runs of a backfill
_MIN_BACKOFF_SECONDS = 0.05  # doubles with each attempt
_MAX_SEARCHED_COMMITS = 100  # bounds the cost of `is_published`; an older partition is written again


class _Receipt(BaseModel):
    """Stored as JSON in each commit: never rename a field."""

    fingerprint: str
    run_id: str
    partition: str  # its label, or "" for the whole table
    interval: tuple[float, float] | None  # of the replaced partition, in POSIX seconds; None: any row may have changed


def open_table(endpoint: LakehouseEndpoint, spec: Spec) -> TableSnapshot:
    try:
        create_snapshot = _SNAPSHOT_REGISTRY.load_factory(endpoint.connector_name)
    except ModuleNotFoundError:
        raise build_missing_extra_error(endpoint.connector_name) from None
    return create_snapshot(endpoint, spec)


@dataclass(frozen=True)
class LakehouseSource:
    endpoint: LakehouseEndpoint
    spec: Spec

    @property
    def identity(self) -> str:
        return self.endpoint.label

    def list_datasets(self) -> set[DatasetId]:
        return open_table(self.endpoint, self.spec).list_datasets(is_written=False)

    @contextmanager
    def open_snapshot(self, window: Window | None) -> Iterator[SourceSnapshot]:
        table = open_table(self.endpoint, self.spec)
        if table.schema is None:
            raise InputError(f"There is no table {self.endpoint.label}.{self.endpoint.missing_table_hint}")
        check_column_names(table.schema.names)
        self.spec.check_protected_columns(table.schema.names)
        row_filter = None
        if window and self.spec.partition:
            field = table.schema.field(self.spec.partition.column)
            partition = _compute_partition_range(self.spec, window, field, table.read_batches(None, [field.name]))
            row_filter = [partition] if partition else []
        schema = pa.schema(zip(table.schema.names, table.schema.types, strict=True))  # cleaning may null a cell
        batches = (pa.Table.from_arrays(batch.columns, schema=schema) for batch in table.read_batches(row_filter))
        yield SourceSnapshot(chain([schema.empty_table()], batches), {})


class LakehouseDestination:
    """The formats have no transaction across tables, so the ledger is a second commit, which a retry completes."""

    def __init__(self, endpoint: LakehouseEndpoint, spec: Spec, window: Window | None) -> None:
        self._target, self._ledger = endpoint, endpoint.get_ledger_endpoint(spec.publish.ledger)
        self._spec, self._window = spec, window
        self._is_merge = spec.publish.strategy == "merge"
        self._partition_label = window.label if window else ""
        self.label = endpoint.label

    def list_datasets(self) -> dict[DatasetId, str]:
        return {
            dataset: f"The table {endpoint.label}"
            for endpoint in (self._ledger, self._target)
            for dataset in open_table(endpoint, self._spec).list_datasets(is_written=True)
        }

    def check_target(self) -> None:
        if self._is_merge and not self._spec.key:
            raise InputError("'publish: {strategy: merge}' needs a 'key'.")
        if self._ledger.label == self._target.label:
            raise InputError(f"The ledger needs a table of its own, and {self.label} is the target.")
        for endpoint in (self._target, self._ledger):
            table = open_table(endpoint, self._spec)
            table.check_writable()
            if _find_foreign_version(table) is not None and not self._may_overwrite(table):
                raise _build_foreign_write_error(endpoint, table)

    def check_table(self, table: Shards, source_metadata: SourceMetadata, is_cleaned: bool = False) -> None:
        rows, is_whole_table = self._parse_partition_dates(table), not (self._window or self._is_merge)
        layout = TableLayout(open_table(self._target, self._spec), rows.schema, is_whole_table)
        names = [field.name for field in rows.schema if layout.get_field(field.name).type != field.type]
        for index in range(len(rows)):
            if is_cleaned:
                layout.convert_batch(rows.read_shard(index))
            elif names:
                layout.convert_columns(rows.read_shard(index, names))

    def has_replaced_rows(self, request: PublishRequest) -> bool:
        table = open_table(self._target, self._spec)
        if self._is_merge or table.schema is None:
            return False
        partition = self._compute_replaced_range(table, self._parse_partition_dates(request.cleaned))
        return any(map(len, table.read_batches(partition and [partition], table.schema.names[:1])))

    def is_published(self, request: PublishRequest, receipt_fields: Mapping[str, str]) -> bool:
        """The receipts in the commits decide."""
        tables = (open_table(endpoint, self._spec) for endpoint in (self._target, self._ledger))
        return all(self._has_current_receipt(table, request) for table in tables)

    def find_keys_outside(self, keys: pa.Table, source_metadata: SourceMetadata) -> pa.Table:
        table, partition = open_table(self._target, self._spec), self._spec.partition
        if not (table.schema and self._window and partition and partition.column in table.schema.names):
            return keys.slice(0, 0)
        field = table.schema.field(partition.column)
        window_range = _compute_partition_range(self._spec, self._window, field, table.read_batches(None, [field.name]))
        return keys.filter(TableWriter(table, keys.schema, window_range, keys).compute_stored_mask(keys))

    def list_publications(self, table: Shards, source_metadata: SourceMetadata) -> list[Publication]:
        publication_by_label: dict[str, Publication] = {}
        is_modified = False
        for commit in islice(open_table(self._target, self._spec).list_commits(), _MAX_SEARCHED_COMMITS):
            if commit.receipt is None:
                is_modified = True
                continue
            receipt = _Receipt.model_validate_json(commit.receipt)
            is_same_partition = receipt.partition == self._partition_label
            publication_by_label.setdefault(
                receipt.partition, Publication(receipt.fingerprint, is_same_partition, is_modified)
            )
            if not receipt.partition and not (self._is_merge and self._spec.partition):
                break  # it covers all earlier commits
        return list(publication_by_label.values())

    @contextmanager
    def open_rows(self, table: Shards, source_metadata: SourceMetadata) -> Iterator[Iterator[pa.Table]]:
        target, name_by_folded_name = open_table(self._target, self._spec), {n.lower(): n for n in table.schema.names}
        partition = self._compute_replaced_range(target, self._parse_partition_dates(table))
        yield (
            batch.rename_columns([name_by_folded_name.get(name.lower(), name) for name in batch.column_names])
            for batch in target.read_batches(partition and [partition])
        )

    def publish_table(self, request: PublishRequest) -> PublishReceipt:
        rows = self._parse_partition_dates(request.cleaned)
        target = open_table(self._target, self._spec)
        keys = request.deleted_keys  # of the rows that are replaced wherever they are
        if self._is_merge:
            merged_keys = read_keys(rows, self._spec)
            is_stored = TableWriter(target, merged_keys.schema, None, merged_keys).compute_stored_mask(merged_keys)
            request.record_inserted_keys([merged_keys.filter(~is_stored)])
            keys = merged_keys if keys is None else pa.concat_tables([merged_keys, keys.cast(merged_keys.schema)])
        partition = self._compute_replaced_range(target, rows)
        if self._window and not (partition or self._is_merge):  # neither the batch nor the target has a row
            keys = rows.schema.empty_table().select([0])
        added_names = self._commit_rows(self._target, target, request, lambda: iter(rows), partition, keys)
        self._commit_rows(
            self._ledger,
            open_table(self._ledger, self._spec),
            request,
            lambda: self._read_ledger_batches(request.ledger, rows),
            partition and partition._replace(name=get_ledger_key_name(partition.name)),
            keys if keys is None else keys.rename_columns(list(map(get_ledger_key_name, keys.column_names))),
        )
        notes = [f"The column {name!r} was added to {self.label}." for name in added_names if target.schema]
        return PublishReceipt({"fingerprint": request.fingerprint}, notes)

    def _commit_rows(
        self,
        endpoint: LakehouseEndpoint,
        table: TableSnapshot,
        request: PublishRequest,
        read_batches: Callable[[], Iterator[pa.Table]],
        partition: ColumnRange | None,
        keys: pa.Table | None,
    ) -> list[str]:
        """Commit, and retry after a concurrent commit of our own or a compaction. Return the added columns' names."""
        receipt = _Receipt(
            fingerprint=request.fingerprint,
            run_id=request.run_id,
            partition=self._partition_label,
            interval=self._get_interval(),
        )
        # The settings cover what another program wrote before this step, and not what it writes meanwhile.
        allowed_version = _find_foreign_version(table) if self._may_overwrite(table) else None
        for attempt in range(_MAX_COMMIT_ATTEMPTS):
            if _find_foreign_version(table) not in (None, allowed_version):
                raise _build_foreign_write_error(endpoint, table)
            # The commit fails if another follows the opening of `table`, so no lock is needed.
            request.claim_target()
            if request.deleted_keys is None and self._has_current_receipt(table, request):
                return []
            batches = read_batches()
            first_batch = next(batches)
            writer = TableWriter(table, first_batch.schema, partition, keys)
            try:
                writer.write_rows(chain([first_batch], batches), receipt.model_dump_json())
                return writer.layout.added_names
            except CommitConflictError:
                logger.info("Another commit to %s came first, in attempt %d", endpoint.label, attempt + 1)
            time.sleep(random.uniform(0, _MIN_BACKOFF_SECONDS * 2**attempt))
            table = open_table(endpoint, self._spec)
        raise TransientError(f"Other commits to {endpoint.label} kept coming first. A retry may succeed.")

    def _may_overwrite(self, table: TableSnapshot) -> bool:
        settings = self._spec.publish
        return settings.allow_overwrite or (settings.hand_edits in ("adopt", "discard") and table.has_owner_marker())

    def _has_current_receipt(self, table: TableSnapshot, request: PublishRequest) -> bool:
        """Return whether the newest commit that could have changed this run's rows has its fingerprint."""
        start, end = self._get_interval() or (-math.inf, math.inf)
        for commit in islice(table.list_commits(), _MAX_SEARCHED_COMMITS):
            if commit.receipt is None:
                return False
            receipt = _Receipt.model_validate_json(commit.receipt)
            if receipt.interval is None or (receipt.interval[0] < end and start < receipt.interval[1]):
                return receipt.fingerprint == request.fingerprint
        return False

    def _get_interval(self) -> tuple[float, float] | None:
        if self._is_merge or not (self._window and self._spec.partition):
            return None
        start, end = self._spec.partition.get_utc_bounds(self._window)
        return start.timestamp(), end.timestamp()

    def _parse_partition_dates(self, rows: Shards) -> Shards:
        """A filter cannot find a partition among a file's dates such as 31.01.2027."""
        return parse_partition_dates(rows, self._spec) if self._spec.partition else rows

    def _compute_replaced_range(self, table: TableSnapshot, rows: Shards) -> ColumnRange | None:
        if self._is_merge or not (self._window and self._spec.partition):
            return None
        name = self._spec.partition.column
        layout = TableLayout(table, rows.schema, is_whole_table=False)
        field = layout.get_field(name)
        samples = chain(
            (layout.convert_columns(rows.read_shard(index, [name])) for index in range(len(rows))),
            () if name in layout.added_names else table.read_batches(None, [field.name]),
        )
        partition = _compute_partition_range(self._spec, self._window, field, samples)
        return partition and partition._replace(name=name)

    def _read_ledger_batches(self, ledger: Shards, rows: Shards) -> Iterator[pa.Table]:
        """The ledger gets the partition column, so that its rows are replaced with the target's."""
        name = self._spec.partition and self._spec.partition.column
        for index, changes in enumerate(ledger):
            if name and get_ledger_key_name(name) not in changes.column_names:
                row_indexes = changes["row"].to_numpy() - rows.row_offsets[index]
                changes = changes.append_column(
                    get_ledger_key_name(name), rows.read_shard(index, [name])[0].take(row_indexes)
                )
            yield changes


def _compute_partition_range(
    spec: Spec, window: Window, field: pa.Field, samples: Iterator[pa.Table]
) -> ColumnRange | None:
    """Return None if the column has no temporal type, and `samples` has no value that shows its format."""
    assert spec.partition

    def get_sample_value() -> Any:
        values = next(filter(len, (batch[0].drop_null() for batch in samples)), None)
        # Prefer a value that starts with a year, because dirty text may hold anything.
        return values and next((v for v in values if str(v)[:4].isdigit()), values[0]).as_py()

    start, end = compute_sql_bounds(spec.partition, window, get_value_type(field.type), get_sample_value)
    return None if start is None else ColumnRange(field.name, start, end)


def _find_foreign_version(table: TableSnapshot) -> int | None:
    """Return the version of the last change of rows, if another program made it. An empty table may be adopted."""
    commit = next(table.list_commits(), Commit(version=-1, receipt="" if table.has_owner_marker() else None))
    if commit.receipt is not None or table.schema is None:
        return None
    return commit.version if any(map(len, table.read_batches(None, table.schema.names[:1]))) else None


def _build_foreign_write_error(endpoint: LakehouseEndpoint, table: TableSnapshot) -> InputError:
    advice = (
        "Run with --adopt-edits to keep edited cells as decisions, or with --discard-edits to overwrite them."
        if table.has_owner_marker()
        else "Choose another target, or set 'publish: {allow_overwrite: true}'."
    )
    return InputError(f"The last write to {endpoint.label} was not by grimp-ops, so it is left as it is. {advice}")
