"""Canonical text of keys and cells, by which decisions and target rows are matched with source rows."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    ArrowArray,
    compute_null_mask,
    decode_array,
    from_text,
    get_value_type,
    is_text_type,
    to_text,
)
from grimp_ops.errors import InputError

KEY_SEPARATOR = "\x1f"  # the ASCII unit separator
NULL_MARKER = "<null>"  # the `source_value` of a null cell, since a null `source_value` means "not recorded"


def format_cells(array: ArrowArray) -> pa.Array:
    """Return the canonical text of each cell, with null for NaN."""
    return pc.if_else(compute_null_mask(array), None, to_text(array))


def join_keys(texts: Sequence[ArrowArray]) -> pa.Array:
    """Return one text for each row of the key columns `texts`. It is null if any part is."""
    return decode_array(pc.binary_join_element_wise(*texts, KEY_SEPARATOR))


def normalize_cells(array: ArrowArray, data_type: pa.DataType) -> pa.Array:
    """Return the canonical text of each cell as a value of `data_type`, or null if it is not such a value."""
    array, data_type = decode_array(array), get_value_type(data_type)
    if is_text_type(data_type) or array.type == data_type:
        return format_cells(array)
    if not is_text_type(array.type):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return format_cells(array.cast(data_type))
    texts = pc.utf8_trim_whitespace(format_cells(array))
    if pa.types.is_integer(data_type) or pa.types.is_date(data_type):  # pandas prints both with such a suffix
        texts = pc.replace_substring_regex(texts, r"(\.0+| 00:00:00)$", "")
    return _parse_texts(texts, data_type)


def _parse_texts(texts: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Bisect around the invalid texts, because one of them fails the cast of the whole array."""
    try:
        return format_cells(from_text(texts, data_type))
    except InputError:
        distinct = texts.drop_null().unique()
    if len(distinct) == 1:
        return pa.nulls(len(texts), pa.string())
    halves = distinct[: len(distinct) // 2], distinct[len(distinct) // 2 :]
    return pa.concat_arrays([_parse_texts(half, data_type) for half in halves]).take(pc.index_in(texts, distinct))
