"""Selection of rows by key, and of a subset of a table together with its ledger."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from grimp_ops.connectors.base import PublishRequest
from grimp_ops.data.arrays import BoolArray, is_supported_type, to_text
from grimp_ops.data.paths import create_temporary_directory
from grimp_ops.data.shards import Shards, write_parquet

type RowPredicate = Callable[[pa.Table], BoolArray]

_KEY_SEPARATOR = "\x1f"  # the ASCII unit separator


def format_key_column(values: pa.ChunkedArray) -> pa.Array:
    if is_supported_type(values.type):
        return to_text(values.combine_chunks())
    return pa.array([None if value is None else str(value) for value in values.to_pylist()], pa.string())


def format_keys(keys: pa.Table) -> pa.Array:
    """Return one text for each row, so that a key compares equal in a CSV file and in a typed table."""
    return pc.binary_join_element_wise(*map(format_key_column, keys.columns), _KEY_SEPARATOR)


def compute_key_mask(table: pa.Table, keys: pa.Table) -> BoolArray:
    """Return which rows of `table` have one of `keys`. `table` has at least the columns of `keys`."""
    is_listed = pc.is_in(format_keys(table.select(keys.column_names)), format_keys(keys), skip_nulls=True)
    return np.asarray(is_listed.to_numpy(zero_copy_only=False), bool)


def select_present_keys(keys: pa.Table, batches: Iterable[pa.Table]) -> pa.Table:
    """Return the rows of `keys` that occur in `batches`."""
    is_present = np.zeros(len(keys), bool)
    for batch in filter(len, batches):
        is_present |= compute_key_mask(keys, batch.select(keys.column_names))
    return keys.filter(is_present)


def write_row_subset(
    parts: Iterable[tuple[pa.Table, pa.Table]], predicate: RowPredicate, directory: UPath
) -> tuple[Shards, Shards]:
    """Write the rows that satisfy `predicate`, and their ledger with `row` renumbered, and return both.

    Each of `parts` is a batch of a table and the ledger of that batch.
    """
    row_paths, ledger_paths = [], []
    input_offset = output_offset = 0
    for index, (rows, ledger) in enumerate(parts):
        mask, row_indexes = predicate(rows), ledger["row"].to_numpy() - input_offset
        new_indexes = pa.array((np.cumsum(mask) - 1 + output_offset)[row_indexes], pa.int64())
        ledger = ledger.set_column(ledger.schema.get_field_index("row"), ledger.field("row"), new_indexes)
        row_paths.append(directory / f"rows-{index}.parquet")
        ledger_paths.append(directory / f"ledger-{index}.parquet")
        write_parquet(rows.filter(mask), row_paths[-1])
        write_parquet(ledger.filter(mask[row_indexes]), ledger_paths[-1])
        input_offset, output_offset = input_offset + len(rows), output_offset + int(mask.sum())
    return Shards(row_paths), Shards(ledger_paths)


@contextmanager
def open_request_subset(request: PublishRequest, predicate: RowPredicate) -> Iterator[PublishRequest]:
    """Yield `request` with only the rows that satisfy `predicate`."""
    with create_temporary_directory() as directory:
        cleaned, ledger = write_row_subset(zip(request.cleaned, request.ledger, strict=True), predicate, directory)
        yield replace(request, cleaned=cleaned, ledger=ledger)
