"""Stops a publication that would overwrite hand edits in the target, or turns them into decisions."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from grimp_ops.connectors.base import InspectableDestination, PublishRequest, create_destination
from grimp_ops.data.shards import Shards
from grimp_ops.decisions.published_rows import CopyName, PublishedRows
from grimp_ops.errors import GrimpError, InputError
from grimp_ops.pipeline.steps.base import StepContext

if TYPE_CHECKING:
    from grimp_ops.decisions.hand_edits import HandEdits

_MAX_LISTED_COLUMNS = 5  # keeps a message short
_ADOPT_OPTION = "--adopt-edits (publish.hand_edits: adopt)"
_DISCARD_OPTION = "--discard-edits (publish.hand_edits: discard)"


class HandEditGuard:
    """Compares the target of one run with the copies of what was published to it. The spec needs a key."""

    def __init__(self, context: StepContext, destination: InspectableDestination) -> None:
        self._context, self._destination = context, destination
        self._copies = PublishedRows(context.store, destination.label)
        snapshot = context.get_input("extract")
        self._list_publications = partial(
            destination.list_publications, snapshot.open_shards("table"), snapshot.details
        )
        self.publications = self._list_publications()

    def find_edits(self, current: Shards, is_cleaned: bool) -> HandEdits | None:
        """Return the edits in the rows that `current` will replace, or None if there can be none.

        Raise InputError if the target was modified, and cannot be compared cell by cell.
        """
        own = next((publication for publication in self.publications if publication.is_same_partition), None)
        if own and not own.is_modified and not self._copies.has_merged_edits():
            return None
        spec, published = self._context.spec, self._load_overlapping_copies()
        # A later publication of another partition may have altered this one, as by adding a column.
        if not published and not (own and own.is_modified and own is self.publications[0]):
            return None
        from grimp_ops.decisions.hand_edits import find_hand_edits

        try:
            with self._destination.open_rows(current, self._context.get_input("extract").details) as batches:
                first_batch = next(filter(len, batches), None)
                if first_batch is None:  # an emptied target is written again
                    return None
                if not published:
                    raise InputError("This workdir has no copy of the rows that were published.")
                if missing_names := [name for name in spec.key if name not in first_batch.column_names]:
                    raise InputError(f"It lacks the key column {missing_names[0]!r}.")
                edits = find_hand_edits(chain([first_batch], batches), published, current, spec, is_cleaned)
        except InputError as error:
            raise self._build_error(
                f"it was modified after it was published, and the edits cannot be listed. {error} So "
                f"{_ADOPT_OPTION} cannot keep them. Write them as decisions, and run with {_DISCARD_OPTION}"
            ) from None
        # A merge deletes nothing. In a partition with other bounds, a row may be from a publication without a copy.
        is_replaced = spec.publish.strategy == "replace" and own is not None
        return replace(
            edits,
            added_row_count=edits.added_row_count * is_replaced,
            added_column_names=edits.added_column_names * isinstance(spec.target, str),  # a table keeps its columns
        )

    def check_target(self, cleaned: Shards) -> None:
        """Raise InputError if publishing `cleaned` would overwrite a hand edit."""
        if self._context.spec.publish.hand_edits == "discard" or not (
            edits := self.find_edits(cleaned, is_cleaned=True)
        ):
            return
        if len(edits.cells):
            counts = Counter(edits.cells["column"].to_pylist()).most_common(_MAX_LISTED_COLUMNS)
            listed = ", ".join(f"{count:,} in {name!r}" for name, count in counts)
            raise self._build_error(
                f"{len(edits.cells):,} cell(s) were edited by hand ({listed}). Run all steps again with "
                f"{_ADOPT_OPTION} to keep the edits as decisions, or with {_DISCARD_OPTION} to overwrite them"
            )
        if edits.added_row_count or edits.added_column_names:
            raise self._build_error(
                f"{edits.added_row_count:,} row(s) and {len(edits.added_column_names):,} column(s) were added by "
                f"hand, and {_ADOPT_OPTION} keeps only cells. Add them to the source, or run with {_DISCARD_OPTION}"
            )

    @contextmanager
    def record_publication(self, request: PublishRequest) -> Iterator[None]:
        """Store the copy of `request` before the block publishes it, and then remove the copies that it replaced."""
        spec, names = self._context.spec, self._copies.list_names()
        earlier_rows = [
            rows
            for publication in self.publications
            if spec.publish.strategy == "merge" and publication.is_same_partition and publication.fingerprint in names
            for rows in self._copies.load_copy(names[publication.fingerprint])
        ]
        name = CopyName(request.fingerprint, *self._context.window_bounds)
        self._copies.save_copy(name, request.cleaned, earlier_rows, spec.key)
        if spec.publish.strategy == "merge" and any(publication.is_modified for publication in self.publications):
            self._copies.mark_merged_edits()
        fingerprints = {name.fingerprint, *(publication.fingerprint for publication in self.publications)}
        try:
            yield
        finally:
            with suppress(GrimpError, OSError):  # a copy that remains is never used
                fingerprints -= {publication.fingerprint for publication in self._list_publications()}
                self._copies.remove_copies(fingerprints)

    def _load_overlapping_copies(self) -> list[Shards]:
        names, (start, end), copies = self._copies.list_names(), self._context.window_bounds, []
        for publication in self.publications:
            name = names.get(publication.fingerprint)
            if name and not (name.start < end and start < name.end):
                continue
            tables = self._copies.load_copy(name) if name else []
            if not tables and (name or publication.is_same_partition or not self._context.run.window):
                break  # it may have replaced rows of the older copies
            copies += [rows for rows in tables if set(self._context.spec.key) <= set(rows.schema.names)]
        return copies

    def _build_error(self, cause: str) -> InputError:
        return InputError(f"The target {self._destination.label} is left as it is: {cause}.")


def create_guard(context: StepContext) -> HandEditGuard | None:
    """Return None for a run without a target or a key, which does not look for hand edits."""
    if context.spec.target is None or not context.spec.key:
        return None
    destination = create_destination(context.spec, context.run.window)
    return HandEditGuard(context, destination) if isinstance(destination, InspectableDestination) else None


def check_hand_edits(context: StepContext) -> None:
    """Raise the error that publishing would raise for a hand edit. Write nothing."""
    if guard := create_guard(context):
        guard.check_target(context.get_input("impute").open_shards("cleaned"))


@contextmanager
def guard_hand_edits(context: StepContext, request: PublishRequest) -> Iterator[None]:
    """Enclose the publication of `request`. Raise InputError first if it would overwrite a hand edit."""
    guard = create_guard(context)
    with guard.record_publication(request) if guard else nullcontext():
        if guard:
            guard.check_target(request.cleaned)
        yield
