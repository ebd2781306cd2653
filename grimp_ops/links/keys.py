"""Matches foreign key values with the rows of their parent."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    ArrowArray,
    IntArray,
    decode_array,
    get_value_type,
    is_numeric_type,
    is_supported_type,
    is_text_type,
)
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError, suggest_name
from grimp_ops.spec.foreign_keys import ForeignKey
from grimp_ops.statistics.grouping import convert_to_keys, find_indexes, join_keys

_MAX_EXACT_FLOAT = 2.0**63


def format_values(array: ArrowArray) -> pa.Array:
    """Return a text for each cell that is equal for equal values, as of an integer, a float and a decimal."""
    array = decode_array(array)
    texts = convert_to_keys(array)
    if pa.types.is_decimal(array.type) and array.type.scale > 0:
        return pc.replace_substring_regex(texts, r"(\.\d*[1-9])0+$|\.0+$", r"\1")
    if pa.types.is_floating(array.type):  # Arrow writes a large float with an exponent
        is_integer = pc.and_(pc.equal(pc.floor(array), array), pc.less(pc.abs(array), _MAX_EXACT_FLOAT))
        return pc.coalesce(pc.if_else(is_integer, array, None).cast(pa.int64(), safe=False).cast(pa.string()), texts)
    return texts


def format_keys(table: pa.Table, names: Sequence[str]) -> pa.Array:
    """Return one text for each row, which is null if any of the columns `names` is null."""
    return join_keys([format_values(table[name]) for name in names])


def find_parent_rows(table: pa.Table, foreign_key: ForeignKey, parent_keys: pa.Array) -> IntArray:
    """Return the index of each row's parent, or -1 for an orphan or a null."""
    keys = format_keys(table, foreign_key.columns)
    return np.where(keys.is_valid().to_numpy(zero_copy_only=False), find_indexes(keys, parent_keys), -1)


def take_rows[T: (pa.Table, pa.Array)](values: T, indexes: IntArray) -> T:
    """Return the rows at `indexes`, with nulls for -1."""
    return values.take(pa.array(indexes, mask=indexes < 0))


def read_columns(shards: Shards, names: Sequence[str]) -> pa.Table:
    return pa.concat_tables(shards.read_shard(index, names) for index in range(len(shards)))


def check_foreign_key(foreign_key: ForeignKey, tables: Mapping[str, Shards]) -> None:
    """Raise InputError for an unknown column, mismatched types or a repeated parent key."""
    subject = f"the foreign key '{foreign_key}'"
    sides = (foreign_key.table, foreign_key.columns), (foreign_key.parent, foreign_key.parent_columns)
    for table_name, names in sides:
        known_names = tables[table_name].schema.names
        for name in names:
            if name not in known_names:
                raise InputError(
                    f"Unknown column {name!r} of {table_name!r} in {subject}.{suggest_name(name, known_names)}"
                )
    for name, parent_name in zip(foreign_key.columns, foreign_key.parent_columns, strict=True):
        child, parent = tables[foreign_key.table], tables[foreign_key.parent]
        types = child.schema.field(name).type, parent.schema.field(parent_name).type
        if not all(map(is_supported_type, types)):
            raise InputError(f"The types in {subject} are not supported: {types[0]} and {types[1]}.")
        is_mismatch = _get_type_family(types[0]) != _get_type_family(types[1])
        if is_mismatch and _has_values(child, name) and _has_values(parent, parent_name):
            raise InputError(
                f"The types in {subject} do not match: {name!r} is {types[0]}, and {parent_name!r} is {types[1]}."
            )
    keys = format_keys(read_columns(tables[foreign_key.parent], foreign_key.parent_columns), foreign_key.parent_columns)
    first_rows = pc.index_in(keys, keys).to_numpy(zero_copy_only=False)
    repeated_rows = np.flatnonzero(
        (first_rows != np.arange(len(keys))) & keys.is_valid().to_numpy(zero_copy_only=False)
    )
    if len(repeated_rows):
        raise InputError(
            f"The parent key of {subject} must be unique, but it is repeated in {len(repeated_rows):,} row(s), first "
            f"in rows {first_rows[repeated_rows[0]]} and {repeated_rows[0]} (counted from 0)."
        )


def _has_values(shards: Shards, name: str) -> bool:
    """A source that infers types cannot infer one for an all-null column."""
    return any(len(format_values(shards.read_shard(index, [name])[0]).drop_null()) for index in range(len(shards)))


def _get_type_family(data_type: pa.DataType) -> str:
    data_type = get_value_type(data_type)
    if pa.types.is_timestamp(data_type):
        return "instant" if data_type.tz else "timestamp"
    if pa.types.is_date(data_type):
        return "date"
    return "text" if is_text_type(data_type) else "number" if is_numeric_type(data_type) else str(data_type)
