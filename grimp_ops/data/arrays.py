"""Operations on Arrow arrays of any supported type, including lossless conversion to text and back."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from grimp_ops.data.patterns import simplify_pattern
from grimp_ops.errors import InputError

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
type ArrowArray = pa.Array | pa.ChunkedArray

FIBONACCI_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
SECONDS_PER_DAY = 86_400
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO_DAY_RANGE = (-719_528, 2_932_897)  # 0000-01-01 and 10000-01-01, in days since 1970: what Arrow can parse
_OUT_OF_RANGE_PREFIX = "<value out of range: "  # Arrow's own notation, followed by the stored integer and ">"


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if types.is_dictionary(data_type) else data_type


def replace_view_type(data_type: pa.DataType) -> pa.DataType:
    """Return a substitute for a view type, which Polars produces and Arrow's `take` and `filter` reject."""
    if types.is_string_view(data_type):
        return pa.large_string()
    return pa.large_binary() if types.is_binary_view(data_type) else data_type


def is_text_type(data_type: pa.DataType) -> bool:
    data_type = get_value_type(data_type)
    return types.is_string(data_type) or types.is_large_string(data_type)


def is_numeric_type(data_type: pa.DataType) -> bool:
    return types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type)


def is_temporal_type(data_type: pa.DataType) -> bool:
    return types.is_date(data_type) or types.is_timestamp(data_type)


def is_supported_type(data_type: pa.DataType) -> bool:
    """Return whether a column of `data_type` can be cleaned. Other columns pass through unchanged."""
    predicates = (is_text_type, is_numeric_type, is_temporal_type, types.is_boolean, types.is_time, types.is_duration)
    return any(predicate(get_value_type(data_type)) for predicate in (*predicates, types.is_null))


def decode_array(array: ArrowArray) -> pa.Array:
    """Return `array` as one chunk, without dictionary encoding, in a type that Arrow's kernels accept."""
    if types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if types.is_float16(array.type):
        array = array.cast(pa.float32())
    elif types.is_decimal(array.type) and array.type.bit_width < 128:
        array = array.cast(pa.decimal128(array.type.precision, array.type.scale))
    return _combine_chunks(array)


def get_ticks_per_day(data_type: pa.DataType) -> int:
    if types.is_date32(data_type):
        return 1
    return SECONDS_PER_DAY * TICKS_PER_SECOND["ms" if types.is_date64(data_type) else data_type.unit]


def get_ticks(array: pa.Array) -> IntArray:
    """Return the integers that the dates or timestamps in `array` are stored as, with 0 for null."""
    return array.view(_get_storage_type(array.type)).fill_null(0).to_numpy().astype(np.int64, copy=False)


def compute_out_of_range_mask(array: pa.Array) -> BoolArray:
    """Return which dates or timestamps are outside the years 0 to 9999, as a database's 'infinity' is."""
    start, end = (day * get_ticks_per_day(array.type) for day in _ISO_DAY_RANGE)
    ticks = get_ticks(array)
    return (ticks < start) | (ticks >= end)


def to_text(array: ArrowArray) -> pa.Array:
    """Return the canonical text of each cell. A timestamp with a time zone is written in UTC."""
    array = decode_array(array)
    data_type = array.type
    if is_temporal_type(data_type) and (out_of_range := compute_out_of_range_mask(array)).any():
        ticks = pc.binary_join_element_wise(_OUT_OF_RANGE_PREFIX, pa.array(get_ticks(array)).cast(pa.string()), ">", "")
        return pc.if_else(out_of_range, ticks, to_text(pc.if_else(out_of_range, None, array)))
    if types.is_timestamp(data_type) and data_type.tz:
        return pc.binary_join_element_wise(to_text(array.cast(pa.timestamp(data_type.unit))), "Z", "")
    texts = array.cast(pa.string())
    if (types.is_timestamp(data_type) or types.is_time(data_type)) and data_type.unit != "s":
        return pc.replace_substring(texts, "." + str(TICKS_PER_SECOND[data_type.unit])[1:], "")
    return texts


def from_text(texts: ArrowArray, data_type: pa.DataType) -> pa.Array:
    """Invert `to_text`. Raise InputError if a text is not a value of `data_type`."""
    texts = _combine_chunks(texts).cast(pa.string())
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), data_type)
    if types.is_dictionary(data_type):
        return from_text(texts, data_type.value_type).dictionary_encode().cast(data_type)
    try:
        if is_temporal_type(data_type) and (out_of_range := pc.starts_with(texts, _OUT_OF_RANGE_PREFIX)).true_count:
            ticks = pc.utf8_trim(pc.if_else(out_of_range, texts, None), _OUT_OF_RANGE_PREFIX + ">Z")
            in_range = pc.if_else(out_of_range, None, texts).cast(data_type)
            return pc.coalesce(in_range, ticks.cast(_get_storage_type(data_type)).view(data_type))
        if types.is_time(data_type):
            timestamps = pc.binary_join_element_wise("1970-01-01 ", texts, "")
            return timestamps.cast(pa.timestamp(data_type.unit)).cast(data_type)
        return (texts.cast(pa.int64()) if types.is_duration(data_type) else texts).cast(data_type)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        # Arrow's own message quotes the value.
        raise InputError(f"A value does not fit the type {data_type}.") from None


def to_mask(booleans: pa.Array) -> BoolArray:
    """Convert Arrow booleans to NumPy, with False for null."""
    return (booleans.fill_null(False) if booleans.null_count else booleans).to_numpy(zero_copy_only=False)


def compute_null_mask(array: ArrowArray) -> BoolArray:
    """Return which cells are null or NaN."""
    if is_supported_type(array.type) and not is_text_type(array.type):
        array = decode_array(array)
    return to_mask(_combine_chunks(pc.is_null(array, nan_is_null=True)))


def compute_empty_row_mask(table: pa.Table) -> BoolArray:
    return np.logical_and.reduce([compute_null_mask(array) for array in table.columns])


def factorize_array(array: pa.Array) -> tuple[IntArray, pa.Array]:
    """Return each cell's index among the distinct values (-1 for null), and the distinct values."""
    encoded = array.dictionary_encode()
    indexes = encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices
    return indexes.to_numpy().astype(np.int64), encoded.dictionary


def replace_cells(array: ArrowArray, indexes: IntArray, texts: ArrowArray) -> pa.Array:
    """Return `array` with the values of `texts` at `indexes`. A dictionary gets new values appended."""
    array = _combine_chunks(array)
    if not len(indexes):
        return array
    values = from_text(texts, get_value_type(array.type))
    if not types.is_dictionary(array.type):
        return _scatter_values(array, indexes, values)
    distinct = values.drop_null().unique()
    dictionary = pa.concat_arrays([array.dictionary, distinct.filter(pc.invert(pc.is_in(distinct, array.dictionary)))])
    if len(dictionary) - 1 > np.iinfo(array.type.index_type.to_pandas_dtype()).max:
        raise InputError(f"The index type of {array.type} is too small for another distinct value.")
    codes = _scatter_values(array.indices, indexes, pc.index_in(values, dictionary).cast(array.type.index_type))
    return pa.DictionaryArray.from_arrays(codes, dictionary, ordered=array.type.ordered)


def _scatter_values(array: pa.Array, indexes: IntArray, values: pa.Array) -> pa.Array:
    source_indexes = np.arange(len(array))
    source_indexes[indexes] = np.arange(len(array), len(array) + len(values))
    return pa.concat_arrays([array, values]).take(source_indexes)


def _get_storage_type(data_type: pa.DataType) -> pa.DataType:
    return pa.int32() if types.is_date32(data_type) else pa.int64()


def _combine_chunks(array: ArrowArray) -> pa.Array:
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


@dataclass(frozen=True)
class ValueCounts:
    """The distinct texts of a column, and the number of cells that hold each one."""

    texts: pa.Array
    counts: IntArray

    @classmethod
    def from_texts(cls, texts: pa.Array) -> Self:
        value_counts = pc.value_counts(texts.drop_null())
        return cls(value_counts.field("values"), value_counts.field("counts").to_numpy())

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def cell_count(self) -> int:
        return int(self.counts.sum())

    def match_pattern(self, pattern: str) -> BoolArray:
        return to_mask(pc.match_substring_regex(self.texts, simplify_pattern(pattern, self.texts)))

    def compute_fraction(self, mask: BoolArray) -> float:
        """Return the fraction of cells that hold a value selected by `mask`."""
        return float(self.counts[mask].sum() / max(self.cell_count, 1))

    def compute_match_fraction(self, pattern: str) -> float:
        return self.compute_fraction(self.match_pattern(pattern))

    def filter_values(self, mask: BoolArray) -> ValueCounts:
        return self if mask.all() else ValueCounts(self.texts.filter(mask), self.counts[mask])

    def find_most_frequent_match(self, pattern: str) -> tuple[dict[str, str], float]:
        """Return the most frequent values of the named groups in `pattern`, and the fraction of cells with them."""
        groups = pc.extract_regex(self.texts, simplify_pattern(pattern, self.texts))
        names = [field.name for field in groups.type]
        indexes, matches = factorize_array(pc.binary_join_element_wise(*groups.flatten(), "\0"))
        if not len(matches):
            return dict.fromkeys(names, ""), 0.0
        cell_counts = np.bincount(indexes + 1, self.counts)[1:]
        parts = matches[int(cell_counts.argmax())].as_py().split("\0")
        return dict(zip(names, parts, strict=False)), float(cell_counts.max() / self.cell_count)
