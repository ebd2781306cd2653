"""`extract`: the run's one snapshot of the source."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from grimp_ops.connectors.base import create_source
from grimp_ops.data.shards import iterate_in_threads
from grimp_ops.errors import InputError
from grimp_ops.gate.store import BatchProfileStore
from grimp_ops.pipeline.steps.base import Step, StepContext, StepSummary, get_spec_settings
from grimp_ops.pipeline.steps.preconditions import check_destination, check_key
from grimp_ops.storage.artifacts import Artifact, ArtifactWriter

logger = logging.getLogger(__name__)

_MAX_SHARD_BYTES = 128 << 20  # gives a wide table, or one with long texts, fewer rows in a shard; heuristic


class ExtractStep(Step):
    def get_cache_settings(self, context: StepContext) -> dict[str, Any]:
        settings = get_spec_settings(context, "key", "file", "partition", "shard_rows")
        return settings | {"source": create_source(context.spec).identity, "window": context.run.window}

    def check_preconditions(self, context: StepContext) -> None:
        from grimp_ops.validate import check_suite
        from grimp_ops.validate.checks import check_source_suite

        if context.run.window and context.spec.partition is None:
            raise InputError("A run of one partition needs 'partition: {column: ...}' in the spec.")
        check_destination(context)
        check_suite(context.spec)
        check_source_suite(context.spec)

    def build_artifact(self, context: StepContext, writer: ArtifactWriter) -> StepSummary:
        row_count, first_row_indexes, non_null_names = 0, [], set()
        shard = pa.table({})

        def write_shard(indexed_shard: tuple[int, pa.Table]) -> pa.Table:
            index, table = indexed_shard
            _check_columns(context, table.column_names)
            writer.write_shard(index, table=table)
            return table

        with create_source(context.spec).open_snapshot(context.run.window) as snapshot:
            shards = enumerate(split_into_shards(snapshot.batches, context.spec.shard_rows))
            for shard in iterate_in_threads(write_shard, shards):  # shards are written while the next is read
                first_row_indexes.append(row_count)
                row_count += len(shard)
                non_null_names |= {name for name in shard.column_names if shard[name].null_count < len(shard)}
                context.report_progress("extract", row_count, 0)
        if not shard.column_names:
            raise InputError("The source has no columns.")
        logger.debug("Extracted %d rows into %d shards", row_count, len(first_row_indexes))
        null_names = [name for name in shard.column_names if row_count and name not in non_null_names]
        return StepSummary(
            rows=row_count,
            column_types={field.name: str(field.type) for field in shard.schema},
            notes=[f"The column {name!r} has no value at all, and stays empty." for name in null_names],
            details={"first_rows": first_row_indexes, **snapshot.metadata},
        )

    def check_new_artifact(self, context: StepContext, artifact: Artifact) -> None:
        check_key(artifact.open_shards("table"), context.spec.key)


def _check_columns(context: StepContext, column_names: list[str]) -> None:
    """A column that the accepted batches had is no mistake in the spec, so the batch gate reports its absence."""
    spec = context.spec
    try:
        spec.check_columns(column_names)
    except InputError:
        spec.check_protected_columns(column_names)
        accepted_names = BatchProfileStore(context.store).read_latest_column_names() if spec.gates.batch else []
        spec.check_columns([*column_names, *accepted_names])


def split_into_shards(batches: Iterable[pa.Table], max_row_count: int) -> Iterator[pa.Table]:
    """Yield at least one shard. Each is one chunk, so that its bytes do not depend on the batch boundaries."""
    pending, is_first = None, True
    for batch in batches:
        pending = batch if pending is None else pa.concat_tables([pending, batch])
        while len(pending) >= max_row_count or (len(pending) and pending.nbytes >= _MAX_SHARD_BYTES):
            length = min(max_row_count, len(pending), max(1, len(pending) * _MAX_SHARD_BYTES // max(1, pending.nbytes)))
            yield pending.slice(0, length).combine_chunks()
            pending, is_first = pending.slice(length), False
    if pending is not None and (is_first or len(pending)):
        yield pending.combine_chunks()
