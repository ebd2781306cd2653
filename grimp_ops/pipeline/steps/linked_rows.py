"""Gives a step the snapshot with its context columns. A table without foreign keys has none."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from grimp_ops.data.shards import JoinedShards, Shards, read_parquet
from grimp_ops.links.records import CONTEXT_TABLE, PROPOSALS_TABLE, LinkDetails, get_parent_keys_file
from grimp_ops.pipeline.steps.base import StepContext
from grimp_ops.spec import Kind

if TYPE_CHECKING:
    from grimp_ops.links.application import LinkedShard
    from grimp_ops.profile.column import ColumnProfile


class LinkedRows:
    def __init__(self, context: StepContext) -> None:
        self._snapshot, self._links = context.get_input("extract"), context.links
        self.details = LinkDetails(**self._links.details) if self._links else LinkDetails()
        self.spec = self.details.extend_spec(context.spec) if self._links else context.spec
        self._parent_keys: Sequence[pa.Array] | None = None

    def get_detection_settings(self) -> dict[str, Any]:
        """Proposals and parent keys are left out, since only `impute` reads them."""
        if not self._links:
            return {}
        checksums = [self._links.manifest.files[file] for file in self._links.list_files(CONTEXT_TABLE)]
        return {"links": [checksums, self._links.details]}

    def list_model_columns(self, columns: Sequence[ColumnProfile]) -> list[ColumnProfile]:
        """Return the `columns` of the detection state, in which the estimates are ignored, with those as numbers."""
        labels = self.details.estimate_labels
        return [c.model_copy(update={"kind": Kind.NUMBER}) if c.name in labels else c for c in columns]

    def open_shards(self) -> Shards:
        shards = self._snapshot.open_shards("table")
        if self._links and self.details.context_kinds:
            return JoinedShards(shards, self._links.open_shards(CONTEXT_TABLE))
        return shards

    def read_shard(self, index: int) -> pa.Table:
        shard = self._snapshot.read_shard("table", index)
        if self._links and self.details.context_kinds:
            return JoinedShards(Shards([shard]), Shards([self._links.read_shard(CONTEXT_TABLE, index)])).read_shard(0)
        return shard

    def load_linked_shard(self, index: int, source: pa.Table) -> LinkedShard | None:
        """`source` is the result of `read_shard`."""
        if not self._links:
            return None
        from grimp_ops.links.application import LinkedShard

        if self._parent_keys is None:
            files = map(get_parent_keys_file, range(len(self.details.foreign_keys)))
            self._parent_keys = [read_parquet(self._links.get_verified_path(f))[0].combine_chunks() for f in files]
        first_row, proposals = (
            self._snapshot.details["first_rows"][index],
            self._links.read_shard(PROPOSALS_TABLE, index),
        )
        return LinkedShard(source, first_row, proposals, self.details, self._parent_keys, self.spec)
