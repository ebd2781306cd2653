"""What a rollback publishes besides the stored rows: it deletes merged rows, and keeps rows that have moved in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.connectors.base import InspectableDestination, PublishRequest, create_destination
from grimp_ops.connectors.moved_rows import read_keys
from grimp_ops.connectors.row_selection import compute_key_mask, select_present_keys
from grimp_ops.data.shards import Shards
from grimp_ops.pipeline.steps.base import StepContext, align_columns
from grimp_ops.profile.partition_bounds import compute_window_mask
from grimp_ops.storage.records import compute_digest

# Tables of keys in a `publish` artifact.
INSERTED_KEYS_TABLE = "inserted_keys"  # by a merge
MOVED_KEYS_TABLE = "moved_keys"  # deleted from their old partitions


@dataclass(frozen=True)
class Restoration:
    run_id: str
    publish_artifact: str  # of that run
    publications: Sequence[dict[str, str]]  # the artifact names of every published run, by step

    def revise_request(self, context: StepContext, request: PublishRequest) -> tuple[PublishRequest, list[str]]:
        """Return the request that restores the run, and notes on it."""
        publications = sorted(self.publications, key=lambda names: _get_time(names["publish"]), reverse=True)
        destination, metadata = create_destination(context.spec, context.run.window), request.source_metadata
        if context.spec.publish.strategy == "merge":
            later = [names for names in publications if _get_time(names["publish"]) > _get_time(self.publish_artifact)]
            keys = _read_absent_keys(context, request, later, INSERTED_KEYS_TABLE)
            if keys and context.run.window:
                keys = keys.filter(~compute_key_mask(keys, destination.find_keys_outside(keys, metadata)))
            return replace(request, deleted_keys=keys or None), []
        keys = _read_absent_keys(context, request, publications, MOVED_KEYS_TABLE) if context.run.window else None
        if keys and isinstance(destination, InspectableDestination):
            with destination.open_rows(request.cleaned, metadata) as batches:
                keys = select_present_keys(keys, batches)
        if not keys:
            return request, []
        artifacts = filter(None, (context.store.open_artifact(names["impute"]) for names in publications))
        sources = ((artifact.open_shards("cleaned"), artifact.open_shards("ledger")) for artifact in artifacts)
        revised = _append_rows(context, request, keys, sources)
        count = revised.cleaned.num_rows - request.cleaned.num_rows
        return revised, [f"{count:,} row(s) have since moved here from other partitions, and stay."]


def _get_time(artifact_name: str) -> str:
    """The last part of an artifact's name starts with its creation time."""
    return artifact_name.rpartition("/")[2]


def _read_absent_keys(
    context: StepContext, request: PublishRequest, publications: Iterable[dict[str, str]], table_name: str
) -> pa.Table | None:
    """Return the distinct keys in the table `table_name` of `publications` that `request` does not have."""
    key = list(context.spec.key)
    artifacts = filter(None, (context.store.open_artifact(names["publish"]) for names in publications))
    tables = [t for artifact in artifacts for t in artifact.open_shards(table_name) if t.column_names == key]
    if not tables:
        return None
    keys = pa.concat_tables(tables, promote_options="permissive").group_by(key).aggregate([])
    return keys.filter(~compute_key_mask(keys, read_keys(request.cleaned, context.spec)))


def _append_rows(
    context: StepContext, request: PublishRequest, keys: pa.Table, sources: Iterable[tuple[Shards, Shards]]
) -> PublishRequest:
    """Add the rows that have `keys`, each from the first of `sources`, pairs of rows and ledger, that has it."""
    assert context.run.window
    cleaned, ledger, row_count = list(request.cleaned.parts), list(request.ledger.parts), request.cleaned.num_rows
    for source_rows, source_ledger in sources:
        for rows, entries, first_row in zip(source_rows, source_ledger, source_rows.row_offsets, strict=False):
            rows = align_columns(rows, request.cleaned.schema, ())
            is_selected = compute_key_mask(rows, keys) & compute_window_mask(rows, context.run.window, context.spec)
            if len(indexes := np.flatnonzero(is_selected)):
                entry_indexes = pc.index_in(pc.subtract(entries["row"], first_row), pa.array(indexes))
                entries = entries.set_column(0, "row", pc.add(entry_indexes.cast(pa.int64()), row_count))
                cleaned.append(rows.take(indexes))
                ledger.append(align_columns(entries.filter(entry_indexes.is_valid()), request.ledger.schema, ()))
                keys = keys.filter(~compute_key_mask(keys, rows.take(indexes).select(keys.column_names)))
                row_count += len(indexes)
        if not len(keys):
            break
    added_rows = [str(rows.to_pylist()) for rows in Shards(cleaned[len(request.cleaned) :])]
    fingerprint = compute_digest([request.fingerprint, added_rows])
    return replace(request, cleaned=Shards(cleaned), ledger=Shards(ledger), fingerprint=fingerprint)
