"""Replace, partition overwrite and merge, each as one overwrite of a range of rows."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from grimp_ops.connectors.lakehouse.base import ColumnRange, RowFilter, TableSnapshot, build_filter_expression
from grimp_ops.connectors.lakehouse.layout import TableLayout
from grimp_ops.data.arrays import decode_array
from grimp_ops.data.paths import create_temporary_directory
from grimp_ops.data.shards import Shards, write_parquet
from grimp_ops.errors import InputError

_MAX_BATCH_BYTES = 128 << 20  # of rows that are written together, as one Iceberg data file; heuristic


class TableWriter:
    """Replaces the rows of `table` that are in `partition` or have one of `keys`. With neither, it replaces all.

    `keys` is a table of key columns. It and `partition` use the column names of `row_schema`.
    """

    def __init__(
        self, table: TableSnapshot, row_schema: pa.Schema, partition: ColumnRange | None, keys: pa.Table | None
    ) -> None:
        self._table, self._row_schema = table, row_schema
        self.layout = layout = TableLayout(table, row_schema, is_whole_table=partition is None and keys is None)
        self._partition = partition and partition._replace(name=layout.get_field(partition.name).name)
        self._keys = None if keys is None else layout.convert_columns(keys).drop_null()
        for name in [*(keys.column_names if keys else ()), *([partition.name] if partition else ())]:
            if table.schema and name in layout.added_names and any(map(len, table.read_batches(None))):
                raise InputError(
                    f"The target or its ledger lacks the column {name!r}, which the key or the partition needs. "
                    "Replace the whole table once, without a partition."
                )

    def write_rows(self, batches: Iterable[pa.Table], receipt: str) -> None:
        row_filter = self._build_row_filter()
        if self._partition:
            batches = map(self._check_partition, batches)
        elif self._keys is not None:
            batches = map(self._prepare_merged_rows, batches)
        with create_temporary_directory() as directory:
            # deltalake cannot scan a table while it writes one, so the rows that are written again are spooled.
            paths: list[UPath] = []
            for batch in self._read_kept_rows(row_filter) if row_filter != self._get_partition_filter() else ():
                paths.append(directory / f"{len(paths)}.parquet")
                write_parquet(batch, paths[-1])
            converted = _combine_batches(map(self.layout.convert_batch, chain(Shards(paths), batches)))
            self._table.overwrite_rows(row_filter, converted, self.layout.schema, receipt)

    def compute_stored_mask(self, keys: pa.Table) -> np.ndarray:
        """Return which of `keys`, a subset of the constructor's, the table has outside the partition."""
        if self._matched_rows is None:
            return np.zeros(len(keys), bool)
        keys = self.layout.convert_columns(keys)
        return _find_key_indexes(keys, self._matched_rows.select(keys.column_names)) >= 0

    def _get_partition_filter(self) -> RowFilter:
        """Return the rows that are replaced whatever their key."""
        if self._partition:
            return [self._partition]
        return None if self._keys is None else []

    def _build_row_filter(self) -> RowFilter:
        """Return a filter that covers the replaced rows and, unless it is empty, the new rows."""
        if self._keys is None or self._matched_rows is None:
            return self._get_partition_filter()
        if not self._partition:
            return _compute_key_filter(self._keys)
        key_filter = _compute_key_filter(self._matched_rows)  # these rows have moved from other partitions
        return key_filter and [self._partition, *key_filter]

    @cached_property
    def _matched_rows(self) -> pa.Table | None:
        """The key, and the columns that the source lacks, of the rows outside the partition with one of the keys."""
        keys, stored_schema = self._keys, self._table.schema
        if not keys or not stored_schema or not set(keys.column_names) <= set(stored_schema.names):
            return None
        source_names = {self.layout.get_field(name).name for name in self._row_schema.names}
        extra_names = [self._partition.name] if self._partition else set(stored_schema.names) - source_names
        batches = self._read_other_rows(
            _compute_key_filter(keys), list(dict.fromkeys([*keys.column_names, *extra_names]))
        )
        matches = [batch.filter(_find_key_indexes(batch, keys) >= 0) for batch in batches]
        return pa.concat_tables(matches) if any(map(len, matches)) else None

    def _read_other_rows(self, row_filter: RowFilter, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows in `row_filter` that are outside the partition."""
        for batch in _combine_batches(map(self.layout.convert_columns, self._table.read_batches(row_filter, names))):
            yield batch.filter(~build_filter_expression([self._partition] if self._partition else [], batch.schema))

    def _read_kept_rows(self, row_filter: RowFilter) -> Iterator[pa.Table]:
        for batch in self._read_other_rows(row_filter):
            yield batch.filter(_find_key_indexes(batch, self._keys) < 0)

    def _check_partition(self, batch: pa.Table) -> pa.Table:
        """A row outside the partition would be repeated by each rerun."""
        assert self._partition
        batch = self.layout.convert_columns(batch)
        column = batch.select([self._partition.name])
        if len(column.filter(build_filter_expression([self._partition], column.schema))) < len(batch):
            raise InputError(
                f"The target would not find every row in the partition by its column {self._partition.name!r}. "
                "Give that column the type that it has in the source."
            )
        return batch

    def _prepare_merged_rows(self, batch: pa.Table) -> pa.Table:
        """Drop blank rows, which have no key, and carry over the cells of the columns that the source lacks."""
        assert self._keys is not None
        key_names, matched = self._keys.column_names, self._matched_rows
        batch = self.layout.convert_columns(batch).filter(pc.field(key_names[0]).is_valid())
        if matched and matched.num_columns > len(key_names):
            indexes = _find_key_indexes(batch, matched.select(key_names))
            carried = matched.drop_columns(key_names).take(pa.array(indexes, mask=indexes < 0))
            return pa.table(batch.columns + carried.columns, batch.column_names + carried.column_names)
        return batch


def _compute_key_filter(keys: pa.Table) -> RowFilter:
    """Return the range of the first column of `keys`, or all rows if its type has no literal in both formats."""
    if not (pa.types.is_integer(keys[0].type) or keys[0].type in (pa.string(), pa.date32())):
        return None
    bounds = pc.min_max(keys[0]).as_py()
    return [ColumnRange(keys.column_names[0], bounds["min"], bounds["max"], includes_end=True)]


def _find_key_indexes(batch: pa.Table, keys: pa.Table) -> np.ndarray:
    """Return for each row of `batch` the index of its key in `keys`, or -1."""
    aliases = [f"part{index}" for index in range(keys.num_columns)]

    def add_row_indexes(table: pa.Table, index_name: str) -> pa.Table:
        parts = [decode_array(table[name]) for name in keys.column_names]
        parts = [part.storage if isinstance(part, pa.ExtensionArray) else part for part in parts]
        return pa.table([*parts, np.arange(len(table))], [*aliases, index_name])

    pairs = add_row_indexes(batch, "row").join(add_row_indexes(keys, "key"), aliases, join_type="inner")
    indexes = np.full(len(batch), -1)
    indexes[pairs["row"].to_numpy()] = pairs["key"].to_numpy()
    return indexes


def _combine_batches(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    pending: list[pa.Table] = []
    byte_count = 0
    for batch in batches:
        pending.append(batch)
        byte_count += batch.nbytes
        if byte_count >= _MAX_BATCH_BYTES:
            yield pa.concat_tables(pending)
            pending, byte_count = [], 0
    if pending:
        yield pa.concat_tables(pending)
