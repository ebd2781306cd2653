"""Keys that the published partition shares with another one: has the row moved, or is the key not global?

In daily snapshots a key is unique only within its partition, and every copy is a row of its own. The source tells
the two cases apart: after a move it has the row in one partition only.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from grimp_ops.connectors.base import MAX_LOOKUP_KEY_COUNT, Destination, PublishRequest, SourceSnapshot, create_source
from grimp_ops.connectors.row_selection import compute_key_mask, open_request_subset
from grimp_ops.data.arrays import BoolArray
from grimp_ops.data.shards import Shards
from grimp_ops.profile.partition_bounds import compute_window_mask
from grimp_ops.spec import Spec, Window

_MIN_SNAPSHOT_KEY_COUNT = 10  # heuristic: fewer keys that the source repeats may be errors, not snapshots


@runtime_checkable
class IndexedSource(Protocol):
    """A `Source` that finds rows by key without reading all rows."""

    def open_key_rows(self, keys: pa.Table) -> AbstractContextManager[SourceSnapshot]:
        """Stream the rows that have one of `keys`, and possibly others."""


class _MovedKeys(NamedTuple):
    arrived: pa.Table  # the copy in the other partition is outdated
    departed: pa.Table  # the copy in the request is outdated


def read_keys(shards: Shards, spec: Spec) -> pa.Table:
    return pa.concat_tables(shards.read_shard(index, spec.key) for index in range(len(shards))).drop_null()


@contextmanager
def resolve_moved_rows(
    destination: Destination, request: PublishRequest, spec: Spec, window: Window | None, is_rollback: bool
) -> Iterator[tuple[PublishRequest, list[str]]]:
    """Yield a request that leaves one copy of each row that has moved between partitions, and notes on those rows."""
    moved, notes = _find_moved_keys(destination, request, spec, window, is_rollback), []
    if moved and len(moved.arrived):
        request = replace(request, deleted_keys=moved.arrived)
        notes.append(f"{len(moved.arrived):,} row(s) have moved here, and were deleted from their old partitions.")
    if moved and len(moved.departed):
        notes.append(f"{len(moved.departed):,} row(s) have since moved to other partitions, and stay there.")
        with open_request_subset(request, lambda rows: ~compute_key_mask(rows, moved.departed)) as subset:
            yield subset, notes
    else:
        yield request, notes


def _find_moved_keys(
    destination: Destination, request: PublishRequest, spec: Spec, window: Window | None, is_rollback: bool
) -> _MovedKeys | None:
    """Return the keys that publishing `request` would duplicate, if any. A rollback changes no other partition."""
    if not (window and spec.partition and spec.key) or spec.partition.column in spec.key:
        return None
    is_merge = spec.publish.strategy == "merge"
    if is_merge and not is_rollback:  # it updates a moved row in place
        return None
    keys = read_keys(request.cleaned, spec)
    arrived, departed = [], []
    # Snapshots show in the first lookup, which spares them the scan of all earlier partitions.
    for chunk in filter(len, (keys.slice(0, MAX_LOOKUP_KEY_COUNT), keys.slice(MAX_LOOKUP_KEY_COUNT))):
        shared = destination.find_keys_outside(chunk, request.source_metadata)
        if not len(shared):
            continue
        if is_merge:
            is_inside = is_outside = np.zeros(len(shared), bool)
        else:
            is_inside, is_outside = _locate_in_source(shared, spec, window)
            repeated_count = int((is_inside & is_outside).sum())
            if repeated_count >= _MIN_SNAPSHOT_KEY_COUNT and 2 * repeated_count > len(shared):
                return None
            if 2 * len(shared) > len(chunk) and not _has_rows_on_both_sides(spec, window):
                return None  # snapshots, of which the source keeps only the latest
        is_moved, is_outdated = ~(is_inside & is_outside), is_outside | is_rollback
        arrived.append(shared.filter(is_moved & ~is_outdated))
        departed.append(shared.filter(is_moved & is_outdated))
    return _MovedKeys(pa.concat_tables(arrived), pa.concat_tables(departed)) if arrived else None


def _locate_in_source(keys: pa.Table, spec: Spec, window: Window) -> tuple[BoolArray, BoolArray]:
    """Return which of `keys` the source has inside `window`, and which it has outside."""
    source = create_source(spec)
    is_inside, is_outside = np.zeros((2, len(keys)), bool)
    with source.open_key_rows(keys) if isinstance(source, IndexedSource) else source.open_snapshot(None) as snapshot:
        for batch in snapshot.batches:
            mask = compute_window_mask(batch, window, spec)
            batch_keys = batch.select(spec.key)
            is_inside |= compute_key_mask(keys, batch_keys.filter(mask))
            is_outside |= compute_key_mask(keys, batch_keys.filter(~mask))
    return is_inside, is_outside


def _has_rows_on_both_sides(spec: Spec, window: Window) -> bool:
    """Return whether the source has rows both inside and outside `window`."""
    has_inside = has_outside = False
    with create_source(spec).open_snapshot(None) as snapshot:
        for batch in snapshot.batches:
            mask = compute_window_mask(batch, window, spec)
            has_inside, has_outside = has_inside or bool(mask.any()), has_outside or not mask.all()
            if has_inside and has_outside:
                break
    return has_inside and has_outside
