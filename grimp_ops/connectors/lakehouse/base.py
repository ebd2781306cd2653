"""What the lakehouse connector needs from a table format."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.connectors.base import DatasetId

RECEIPT_PROPERTY = "grimp-ops.receipt"  # of a commit. Stored in users' tables: never change it.
OWNER_MARKER = "grimp-ops"  # of a table, where it outlives the commit history. Never change it.


class ColumnRange(NamedTuple):
    """The rows with `start <= column < end`, or `<= end` if `includes_end`."""

    name: str
    start: Any
    end: Any
    includes_end: bool = False


# The rows in at least one of the ranges. None selects all rows, and an empty sequence selects none.
type RowFilter = Sequence[ColumnRange] | None


class Commit(NamedTuple):
    version: int
    receipt: str | None  # None if another program committed


class CommitConflictError(Exception):
    """Another commit was made after the table was opened. Nothing was changed."""


class TableSnapshot(Protocol):
    """One version of a table, which may not exist yet. The constructor takes the endpoint and the spec."""

    schema: pa.Schema | None  # None if the table does not exist

    def list_datasets(self, is_written: bool) -> set[DatasetId]:
        """Return the ids of the table and, if `is_written`, of the directories that contain it."""

    def check_writable(self) -> None:
        """Raise InputError if the table cannot be created or written. Write nothing."""

    def has_owner_marker(self) -> bool:
        """Return whether `overwrite_rows` has ever written the table."""

    def list_commits(self) -> Iterator[Commit]:
        """Yield the retained commits that changed rows, newest first. Compaction changes no row."""

    def get_storage_type(self, data_type: pa.DataType) -> pa.DataType | None:
        """Return the type in which the format stores the primitive `data_type`, or None if it has none."""

    def supports_widening(self, is_whole_table: bool) -> bool:
        """Return whether `overwrite_rows` can widen the type of a column."""

    def read_batches(self, row_filter: RowFilter, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the selected rows in the types of `schema`, skipping the files that have none."""

    def overwrite_rows(
        self, row_filter: RowFilter, batches: Iterable[pa.Table], schema: pa.Schema, receipt: str
    ) -> None:
        """Replace the selected rows with `batches` in one commit, which also creates the table or extends its schema.

        Raise CommitConflictError unless this snapshot is still the newest.
        """


def build_filter_expression(ranges: Sequence[ColumnRange], schema: pa.Schema) -> pc.Expression:
    """Return the Arrow expression of `ranges`. It is false, not null, for a null cell."""
    expression = pc.scalar(False)
    for name, start, end, includes_end in ranges:
        field, data_type = pc.field(name), schema.field(name).type
        lower, upper = pa.scalar(start, data_type), pa.scalar(end, data_type)
        expression |= field.is_valid() & (field >= lower) & (field <= upper if includes_end else field < upper)
    return expression
