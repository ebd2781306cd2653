"""The profile of one column, and conversion between its cells and numbers."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types
from pydantic import AliasChoices, BaseModel, Field

from grimp_ops.data.arrays import (
    SECONDS_PER_DAY,
    ArrowArray,
    BoolArray,
    FloatArray,
    compute_out_of_range_mask,
    decode_array,
    from_text,
    is_numeric_type,
    is_temporal_type,
    is_text_type,
    to_text,
)
from grimp_ops.profile.dates import MIN_STEP_SECONDS, DateFormat, to_seconds, to_ticks
from grimp_ops.profile.numbers import MAX_EXACT_INTEGER, NumberFormat, to_floats
from grimp_ops.spec import Kind

CONTINUOUS_KINDS = (Kind.NUMBER, Kind.DATE, Kind.TIMESTAMP)
# 0001-01-01 and 10000-01-01 in seconds since 1970: the range of Python's `datetime`.
_MIN_SECONDS, _END_SECONDS = -719_162 * SECONDS_PER_DAY, 2_932_897 * SECONDS_PER_DAY


class ColumnProfile(BaseModel, frozen=True, extra="forbid"):
    """A column's kind, precision and text format. The second choice of each alias is the key of format 1."""

    name: str
    kind: Kind
    decimals: int | None = None  # of a number or a code: 0 for integers, None if unrounded
    # The dates or timestamps are multiples of this duration.
    step_seconds: float = Field(default=SECONDS_PER_DAY, validation_alias=AliasChoices("step_seconds", "step"))
    number_format: NumberFormat = Field(
        default=NumberFormat(), validation_alias=AliasChoices("number_format", "number")
    )
    date_format: DateFormat = Field(default=DateFormat(), validation_alias=AliasChoices("date_format", "date"))

    @property
    def is_temporal(self) -> bool:
        return self.kind in (Kind.DATE, Kind.TIMESTAMP)

    @property
    def is_continuous(self) -> bool:
        return self.kind in CONTINUOUS_KINDS

    @property
    def unit(self) -> float:
        """The distance between neighboring numbers or dates, or 0 if the numbers are not rounded."""
        return self.step_seconds if self.is_temporal else 0 if self.decimals is None else 10.0**-self.decimals

    def round_numbers(self, values: FloatArray) -> FloatArray:
        """Round `values`, with dates as seconds since 1970, to the column's precision."""
        return self.to_numbers(self.from_numbers(values, pa.timestamp("us") if self.is_temporal else pa.float64()))

    def to_numbers(self, array: ArrowArray) -> FloatArray:
        """Convert `array`, with dates as seconds since 1970.

        A cell is NaN if it is null, infinite, in another format, or a date outside the years 0 to 9999.
        """
        array = decode_array(array)
        if self.is_temporal and is_temporal_type(array.type):
            return np.where(compute_out_of_range_mask(array), np.nan, to_seconds(array))
        if self.is_temporal:
            return self.date_format.parse_texts(to_text(array))
        if types.is_decimal(array.type) or types.is_float32(array.type):
            return to_floats(to_text(array))  # through text, 0.1 becomes the float64 nearest to 0.1
        return to_floats(array) if is_numeric_type(array.type) else self.number_format.parse_texts(to_text(array))

    def from_numbers(self, values: FloatArray, data_type: pa.DataType, seen: BoolArray | bool = False) -> pa.Array:
        """Convert `values` to `data_type`, rounded to the column's precision and clipped. NaN becomes null.

        `seen` marks values that occur in the column, which are not rounded.
        """
        if types.is_dictionary(data_type):
            return self.from_numbers(values, data_type.value_type, seen).dictionary_encode().cast(data_type)
        values = np.asarray(values, dtype=np.float64)
        if types.is_null(data_type):
            return pa.nulls(len(values))
        is_null, values = np.isnan(values), np.nan_to_num(values)
        if self.is_temporal:
            array = self._convert_seconds(values, data_type)
        else:
            array = self._convert_numbers(np.where(seen, values, _round_values(values, self.decimals)), data_type)
        if is_null.any():
            array = decode_array(array).take(pa.array(np.arange(len(values)), mask=is_null)).cast(data_type)
        return array

    def _convert_numbers(self, values: FloatArray, data_type: pa.DataType) -> pa.Array:
        if types.is_integer(data_type):
            limits = np.iinfo(data_type.to_pandas_dtype())
            maximum = limits.max if limits.max < MAX_EXACT_INTEGER else np.nextafter(float(limits.max), 0)
            return pa.array(np.rint(values).clip(limits.min, maximum).astype(limits.dtype))
        if types.is_decimal(data_type):
            decimals = data_type.scale if self.decimals is None else min(self.decimals, data_type.scale)
            limit = 10.0 ** (data_type.precision - data_type.scale)
            limit -= max(10.0**-decimals, limit * 1e-15)
            texts = pa.array(_round_values(values.clip(-limit, limit), data_type.scale)).cast(pa.string())
            return pc.cast(texts, options=pc.CastOptions(data_type, allow_decimal_truncate=True))
        if types.is_floating(data_type):
            largest = np.finfo(data_type.to_pandas_dtype()).max
            return pa.array(values.clip(-float(largest), float(largest)).astype(largest.dtype))
        return from_text(self.number_format.format_values(values, self.decimals), data_type)

    def _convert_seconds(self, seconds: FloatArray, data_type: pa.DataType) -> pa.Array:
        step = SECONDS_PER_DAY if types.is_date(data_type) else self.step_seconds
        seconds = seconds.clip(_MIN_SECONDS, _END_SECONDS - max(step, 1))
        seconds = np.rint(seconds / step) * step if step >= 1 else seconds.round(round(-np.log10(step)))
        if types.is_date(data_type):
            return pa.array((seconds // SECONDS_PER_DAY).astype(np.int32), pa.date32()).cast(data_type)
        if types.is_timestamp(data_type):
            return pa.array(to_ticks(seconds, data_type.unit), data_type)
        return from_text(self.date_format.format_values(seconds), data_type)


def parse_text_columns(table: pa.Table, columns: Sequence[ColumnProfile]) -> pa.Table:
    """Convert the text columns of `table` to the Arrow types of their kinds. An unparsable cell becomes null."""
    for column in columns:
        index = table.schema.get_field_index(column.name)
        if index >= 0 and is_text_type(table.field(index).type):
            table = table.set_column(index, column.name, _parse_text_column(table[index], column))
    return table


def _parse_text_column(texts: ArrowArray, column: ColumnProfile) -> ArrowArray:
    if column.kind == Kind.NUMBER:
        numbers = pa.array(column.to_numbers(texts), from_pandas=True)
        with suppress(pa.ArrowInvalid):
            return numbers.cast(pa.int64()) if column.decimals == 0 else numbers
        return numbers
    if column.is_temporal:
        timezone = "UTC" if "%z" in column.date_format.format else None
        data_type = pa.date32() if column.kind == Kind.DATE else pa.timestamp("us", timezone)
        unrounded = column.model_copy(update={"step_seconds": MIN_STEP_SECONDS})
        return unrounded.from_numbers(column.to_numbers(texts), data_type)
    # Convert only without loss: a suite may refer to "yes", or to the leading zero of a postcode.
    with suppress(pa.ArrowInvalid):
        if column.kind == Kind.BOOLEAN:
            return to_text(texts).cast(pa.bool_())
        if column.kind == Kind.CODE and column.decimals == 0:
            numbers = to_text(texts).cast(pa.int64())
            return numbers if to_text(numbers).equals(to_text(texts)) else texts
    return texts


def _round_values(values: FloatArray, decimals: int | None) -> FloatArray:
    if decimals is None:
        return values
    is_small = np.abs(values) < MAX_EXACT_INTEGER
    return np.where(is_small, np.where(is_small, values, 0).round(decimals), values) + 0.0  # turns -0.0 into 0.0
