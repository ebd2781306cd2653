"""The ids of value nodes.

An id depends on the value alone, so shards, partitions and new rows agree on it without a shared vocabulary.
A number's id is its float64 bit pattern, and any other value's id is a hash of its text.
Ids are stored in graphs and in models: a change of a hash function is a change of the stored format.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grimp_ops.data.arrays import (
    FIBONACCI_HASH_MULTIPLIER,
    FloatArray,
    IntArray,
    compute_null_mask,
    factorize_array,
    to_mask,
    to_text,
)
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind

type NodeIds = NDArray[np.uint64]

NO_NODE = np.uint64(0)  # the id of a null cell

# The finalizer of SplitMix64. `pd.util.hash_array` gives the same hashes, but its type checks dominate a short array.
_SPLITMIX_ROUNDS = tuple(map(tuple, np.array([(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], np.uint64)))
_SPLITMIX_LAST_SHIFT = np.uint64(31)
_MAX_COMPARISON_COUNT = 30_000  # heuristic: up to this many pairs of ids, comparing all is faster than a hash table


def encode_cells(array: pa.ChunkedArray, column: ColumnProfile) -> NodeIds:
    """Return the id of each cell's value node."""
    if column.kind is Kind.IGNORE:
        return np.zeros(len(array), np.uint64)
    if column.is_continuous:
        return encode_numbers(column.to_numbers(array))
    indexes, texts = factorize_array(to_text(array))
    ids = np.append((_encode_codes if column.kind is Kind.CODE else _hash_texts)(texts), NO_NODE)
    return ids[indexes] * ~compute_null_mask(array)


def _hash_texts(texts: pa.Array) -> NodeIds:
    return pd.util.hash_array(texts.to_numpy(zero_copy_only=False), categorize=False) | np.uint64(1)


def _encode_codes(texts: pa.Array) -> NodeIds:
    """Encode digit strings as numbers, which keeps their order. The low bits hold the length, so 007 is not 7."""
    is_digits = to_mask(pc.match_substring_regex(texts, r"^[0-9]{1,14}$"))
    ids = np.zeros(len(texts), np.uint64)
    codes = texts.filter(is_digits)
    ids[is_digits] = encode_numbers(codes.cast(pa.float64()).to_numpy()) | np.uint64(pc.binary_length(codes))
    ids[~is_digits] = _hash_texts(texts.filter(~is_digits))
    return ids


def encode_numbers(numbers: FloatArray) -> NodeIds:
    # Zero is stored as -0.0, because the bit pattern of +0.0 is NO_NODE.
    return np.where(numbers == 0, -0.0, np.where(np.isnan(numbers), 0.0, numbers)).view(np.uint64)


def decode_numbers(ids: NodeIds) -> FloatArray:
    with np.errstate(invalid="ignore"):  # the hash of a text code may be the bit pattern of a signaling NaN
        return np.where(ids == NO_NODE, np.nan, ids.view(np.float64) + 0.0)


def combine_node_ids(parts: Sequence[NodeIds], salt: int = 0) -> NodeIds:
    """Return an id for each combination of values, or NO_NODE where any part is NO_NODE."""
    is_complete = np.logical_and.reduce([part != NO_NODE for part in parts])
    return (combine_hashes(parts, salt) | np.uint64(1)) * is_complete


def combine_hashes(parts: Sequence[NodeIds] | NodeIds, salt: int = 0) -> NodeIds:
    """Return the element-wise hash of the arrays in `parts`."""
    hashes = np.full(np.shape(parts[0]), (salt + 1) * FIBONACCI_HASH_MULTIPLIER % 2**64, np.uint64)
    for part in parts:
        hashes = hashes + part
        for shift, multiplier in _SPLITMIX_ROUNDS:
            hashes ^= hashes >> shift
            hashes *= multiplier
        hashes ^= hashes >> _SPLITMIX_LAST_SHIFT
    return hashes


def find_id_indexes(distinct_ids: NodeIds, ids: NodeIds) -> IntArray:
    """Return the index of each of `ids` in `distinct_ids`, or -1."""
    if 0 < len(distinct_ids) * ids.size <= _MAX_COMPARISON_COUNT:
        indexes = (ids[..., None] == distinct_ids).argmax(-1)
        return np.where(distinct_ids[indexes] == ids, indexes, -1)
    return pd.Index(distinct_ids, copy=False).get_indexer(ids.ravel()).reshape(ids.shape)
