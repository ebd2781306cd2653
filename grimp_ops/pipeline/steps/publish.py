"""`publish`: write the target and its ledger if validation passed, and store a receipt."""

import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from upath import UPath

from grimp_ops.connectors.base import (
    ConstrainedDestination,
    Destination,
    PublishRequest,
    check_empty_extract,
    create_destination,
)
from grimp_ops.connectors.history import HistoryEntry, RunStatus
from grimp_ops.connectors.moved_rows import resolve_moved_rows
from grimp_ops.data.paths import redact_url, resolve_path
from grimp_ops.data.shards import Shards
from grimp_ops.errors import GrimpError
from grimp_ops.pipeline.steps.base import Step, StepContext, StepSummary, build_history_entry, get_spec_settings
from grimp_ops.pipeline.steps.hand_edits import check_hand_edits, guard_hand_edits
from grimp_ops.pipeline.steps.preconditions import check_destination, check_destination_rows
from grimp_ops.pipeline.steps.restoration import INSERTED_KEYS_TABLE, MOVED_KEYS_TABLE, Restoration
from grimp_ops.profile.partition_bounds import compute_window_mask
from grimp_ops.storage.artifacts import Artifact, ArtifactWriter
from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.directories import list_directory, remove_path
from grimp_ops.storage.records import compute_digest

logger = logging.getLogger(__name__)

_RECEIPT_NAME = "receipt.json"


class PublishStep(Step):
    def __init__(self, restoration: Restoration | None = None) -> None:
        self._restoration = restoration

    def build_history_entry(self, context: StepContext) -> HistoryEntry:
        if self._restoration:
            return build_history_entry(context, RunStatus.ROLLBACK, restored_run_id=self._restoration.run_id)
        return build_history_entry(context, RunStatus.PUBLISHED)

    def get_cache_settings(self, context: StepContext) -> dict[str, Any]:
        settings = get_spec_settings(context, "key", "publish", "partition")
        # Two suites can give equal results, and the receipt should name the one that passed.
        verdict = context.get_input("validate").fingerprint
        return settings | {
            "target": _create_destination(context).label,
            "window": context.run.window,
            "verdict": verdict,
        }

    def check_preconditions(self, context: StepContext) -> None:
        check_destination(context)
        if context.run.dry_run:
            check_destination_rows(context, is_cleaned=True)
            check_hand_edits(context)
            _check_constraints(context)

    def get_skip_reason(self, context: StepContext) -> str | None:
        if not context.get_input("validate").manifest.summary["passed"]:
            return "Nothing is published, because validation failed."
        if context.run.dry_run:
            return "Nothing is published, because this is a dry run."
        return "" if context.spec.target is None else None

    def is_cache_valid(self, context: StepContext, artifact: Artifact) -> bool:
        receipt_fields = json.loads(artifact.get_verified_path(_RECEIPT_NAME).read_bytes())
        is_published = _create_destination(context).is_published(_build_request(context), receipt_fields)
        if is_published:  # the target's rows are now confirmed as of this run's snapshot
            _record_claim(context)
        return is_published

    def build_artifact(self, context: StepContext, writer: ArtifactWriter) -> StepSummary:
        destination, request = _create_destination(context), _build_request(context)
        check_empty_extract(destination, request, context.spec, context.run.window)
        _check_empty_partitions(context, request)
        request = replace(
            request,
            record_inserted_keys=partial(_write_inserted_keys, writer),
            history_entry=self.build_history_entry(context),
        )
        request, kept_notes = self._restoration.revise_request(context, request) if self._restoration else (request, [])
        moves = resolve_moved_rows(destination, request, context.spec, context.run.window, bool(self._restoration))
        with guard_hand_edits(context, request), moves as (request, notes):
            if request.deleted_keys and not self._restoration:
                writer.write_shard(0, **{MOVED_KEYS_TABLE: request.deleted_keys})
            publish_table = context.publish_table
            receipt = publish_table(destination, request) if publish_table else destination.publish_table(request)
        logger.debug("Published %d rows to %s", request.cleaned.num_rows, destination.label)
        write_bytes_atomically(writer.directory / _RECEIPT_NAME, json.dumps(receipt.fields, indent=1).encode())
        outcome = StepSummary(target=destination.label, notes=kept_notes + notes + receipt.notes)
        return outcome.model_copy(update={"changes": receipt.ledger_location} if receipt.ledger_location else {})


def _check_constraints(context: StepContext) -> None:
    destination = None if context.spec.target is None else _create_destination(context)
    if destination and isinstance(destination, ConstrainedDestination):
        moves = resolve_moved_rows(destination, _build_request(context), context.spec, context.run.window, False)
        with moves as (request, _):
            if context.publish_table:  # a foreign key between two targets holds only with the rows of both
                context.publish_table(destination, request)
            else:
                destination.check_constraints(request)


def _check_empty_partitions(context: StepContext, request: PublishRequest) -> None:
    """With `lookback`, the rows of other partitions must not hide that the source has none for one of them."""
    spec, window, rows = context.spec, context.run.window, request.cleaned
    if window and spec.partition and len(window.partitions) > 1:
        empty_request = replace(request, cleaned=Shards([rows.schema.empty_table()]))
        for partition in window.partitions:
            columns = (rows.read_shard(index, [spec.partition.column]) for index in range(len(rows)))
            if not any(compute_window_mask(column, partition, spec).any() for column in columns):
                check_empty_extract(create_destination(spec, partition), empty_request, spec, partition)


def _write_inserted_keys(writer: ArtifactWriter, batches: Iterable[pa.Table]) -> None:
    for index, batch in enumerate(filter(len, batches)):
        writer.write_shard(index, **{INSERTED_KEYS_TABLE: batch})


def _create_destination(context: StepContext) -> Destination:
    return create_destination(context.spec, context.run.window)


def _build_request(context: StepContext) -> PublishRequest:
    imputed = context.get_input("impute")
    return PublishRequest(
        table_name=context.spec.name,
        cleaned=imputed.open_shards("cleaned"),
        ledger=imputed.open_shards("ledger"),
        source_metadata=context.get_input("extract").details,
        fingerprint=_compute_fingerprint(context),
        run_id=context.run_id,
        claim_target=partial(_claim_target, context),
    )


def _compute_fingerprint(context: StepContext) -> str:
    settings = context.run.window, context.spec.publish.strategy, get_spec_settings(context, "key", "partition")
    return compute_digest([context.get_input("impute").digest, *settings])


class _TargetClaim(NamedTuple):
    """A run's right to an interval of a target. It is stored as a file name, so that one listing reads all."""

    snapshot_time: float  # POSIX seconds, as are the bounds
    start: float
    end: float
    fingerprint: str

    @property
    def file_name(self) -> str:
        return "_".join(map(str, self))


def _read_claims(context: StepContext) -> tuple[UPath, _TargetClaim, list[_TargetClaim]]:
    """Return the directory of the target's claims, this run's claim, and the stored claims."""
    start, end = context.window_bounds
    own = _TargetClaim(context.started_at.timestamp(), start, end, _compute_fingerprint(context))
    # All partitions of a file target share their claims, since their windows may overlap.
    target = context.spec.target
    label = (
        redact_url(resolve_path(target, context.spec))
        if isinstance(target, str)
        else _create_destination(context).label
    )
    directory = context.store.root / "publications" / compute_digest(label)
    names = (name.split("_") for name in list_directory(directory))
    return directory, own, [_TargetClaim(float(a), float(b), float(c), fingerprint) for a, b, c, fingerprint in names]


def _claim_target(context: StepContext) -> None:
    _, own, claims = _read_claims(context)
    for claim in claims:
        overlaps = claim.start < own.end and own.start < claim.end
        if overlaps and claim.snapshot_time > own.snapshot_time and claim.fingerprint != own.fingerprint:
            raise GrimpError(
                f"The run {context.run_id!r} is not published: a run with a newer snapshot of the source has "
                f"published to {_create_destination(context).label}, or has begun to. Start a new run instead."
            )
    _record_claim(context)


def _record_claim(context: StepContext) -> None:
    directory, own, claims = _read_claims(context)
    if own not in claims:
        write_bytes_atomically(directory / own.file_name, b"")
    for claim in claims:
        if own.start <= claim.start and claim.end <= own.end and claim.snapshot_time < own.snapshot_time:
            remove_path(directory / claim.file_name)
