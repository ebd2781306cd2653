"""Array operations on group indexes. The index -1 means that a cell is in no group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grimp_ops.data.arrays import ArrowArray, FloatArray, IntArray, compute_null_mask, factorize_array, to_text

KEY_SEPARATOR = "\x1f\x00"


def convert_to_keys(array: ArrowArray) -> pa.Array:
    """Return the canonical text of each cell, with null for NaN."""
    texts = to_text(array)
    return pc.if_else(compute_null_mask(array), None, texts) if pa.types.is_floating(array.type) else texts


def encode_keys(array: pa.Array) -> pa.DictionaryArray:
    """Return `convert_to_keys` with dictionary encoding, which makes repeated searches cheap."""
    if pa.types.is_floating(array.type):
        array = pc.if_else(compute_null_mask(array), None, array)
    encoded = array.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices, to_text(encoded.dictionary), safe=False)


def join_keys(keys: Sequence[pa.Array]) -> pa.Array:
    """Return one composite key for each row, which is null if any of its `keys` is null."""
    return keys[0] if len(keys) == 1 else pc.binary_join_element_wise(*map(to_text, keys), KEY_SEPARATOR)


def find_indexes(keys: pa.Array, distinct_keys: pa.Array) -> IntArray:
    """Return the index of each of `keys` in `distinct_keys`, or -1."""
    if isinstance(keys, pa.DictionaryArray):
        return np.append(find_indexes(keys.dictionary, distinct_keys), -1)[keys.indices.fill_null(-1).to_numpy()]
    if len(keys) * 4 >= len(distinct_keys):
        return pc.index_in(keys, distinct_keys).fill_null(-1).to_numpy().astype(np.int64)
    codes, requested_keys = factorize_array(keys)  # Build the hash table from the shorter array.
    indexes = np.full(len(requested_keys) + 1, -1)
    indexes[pc.index_in(distinct_keys, requested_keys).fill_null(-1).to_numpy()] = np.arange(len(distinct_keys))
    return np.where(codes < 0, -1, indexes[codes])


def take_or_zero(values: FloatArray | IntArray, indexes: IntArray) -> FloatArray:
    return np.where(indexes < 0, 0.0, values[indexes]) if len(values) else np.zeros(len(indexes))


def sum_by_group(groups: IntArray, weights: FloatArray | IntArray, group_count: int = 0) -> FloatArray:
    return np.asarray(np.bincount(groups, weights, group_count), float)


def find_group_argmax(groups: IntArray, *sort_keys: NDArray[Any]) -> IntArray:
    """Return, for each group in ascending order, the first index with the lexicographic maximum of `sort_keys`."""
    indexes = np.flatnonzero(groups >= 0)
    for sort_key in (*sort_keys, -np.arange(len(groups))):
        keys, maxima = np.fmax(sort_key[indexes], -np.inf, dtype=float), np.full(groups.max(initial=-1) + 1, -np.inf)
        np.maximum.at(maxima, groups[indexes], keys)
        indexes = indexes[keys == maxima[groups[indexes]]]
    return -maxima[maxima > -np.inf].astype(np.int64)


def compute_group_softmax(groups: IntArray, log_odds: FloatArray) -> FloatArray:
    maxima = np.full(groups.max(initial=-1) + 1, -np.inf)
    np.maximum.at(maxima, groups, log_odds)
    odds = np.exp(log_odds - maxima[groups])
    return odds / sum_by_group(groups, odds)[groups]
