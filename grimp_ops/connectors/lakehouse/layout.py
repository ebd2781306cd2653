"""The schema of a lakehouse table after a write, and the exact conversion of rows to it."""

from collections import Counter
from contextlib import suppress

import pyarrow as pa
from pyarrow import types

from grimp_ops.connectors.lakehouse.base import TableSnapshot
from grimp_ops.data.arrays import decode_array, is_text_type, to_text
from grimp_ops.errors import InputError

_SIGNED_TYPE_BY_BIT_WIDTH = {8: pa.int16(), 16: pa.int32(), 32: pa.int64(), 64: pa.decimal128(20, 0)}
_MAX_DECIMAL_DIGITS = 38  # in both table formats


class TableLayout:
    """Maps the columns of `row_schema` to those of `table`, by case-insensitive name.

    The table keeps its columns and their types, except that a numeric type is widened where the format allows it.
    """

    def __init__(self, table: TableSnapshot, row_schema: pa.Schema, is_whole_table: bool) -> None:
        name_counts = Counter(name.lower() for name in row_schema.names)
        if names := [name for name in row_schema.names if name_counts[name.lower()] > 1]:
            raise InputError(f"The columns {names} differ only in letter case, which the target ignores. Rename one.")
        self._field_by_folded_name = {field.name.lower(): field for field in table.schema or ()}
        for field in self._field_by_folded_name.values():
            if not field.nullable and field.name.lower() not in name_counts:
                raise InputError(f"The column {field.name!r} of the target is NOT NULL, and the source lacks it.")
        self.added_names = [name for name in row_schema.names if name.lower() not in self._field_by_folded_name]
        for field in row_schema:
            storage_type = _get_storage_type(field.type, field.name, table)
            stored = self._field_by_folded_name.setdefault(field.name.lower(), pa.field(field.name, storage_type))
            if _is_wider(storage_type, stored.type) and table.supports_widening(is_whole_table):
                self._field_by_folded_name[field.name.lower()] = stored.with_type(storage_type)
        self.schema = pa.schema(self._field_by_folded_name.values())

    def get_field(self, name: str) -> pa.Field:
        return self._field_by_folded_name[name.lower()]

    def convert_columns(self, batch: pa.Table) -> pa.Table:
        """Return the columns of `batch` with the table's names and types. Raise InputError if a value would change."""
        fields = list(map(self.get_field, batch.column_names))
        return pa.table(list(map(_cast_exactly, batch.columns, fields, strict=True)), [field.name for field in fields])

    def convert_batch(self, batch: pa.Table) -> pa.Table:
        """Return `batch` in the table's schema, with nulls in the columns that it lacks."""
        batch = self.convert_columns(batch)
        values_by_name = dict(zip(batch.column_names, batch.columns, strict=True))
        arrays = []
        for field in self.schema:
            arrays.append(
                values_by_name[field.name] if field.name in values_by_name else pa.nulls(len(batch), field.type)
            )
            if arrays[-1].null_count and not field.nullable:
                raise InputError(f"The column {field.name!r} holds nulls, and it is NOT NULL in the target.")
        return pa.Table.from_arrays(arrays, schema=self.schema)


def _get_storage_type(data_type: pa.DataType, name: str, table: TableSnapshot) -> pa.DataType:
    def convert_type(inner_type: pa.DataType) -> pa.DataType:
        return _get_storage_type(inner_type, name, table)

    if types.is_dictionary(data_type):
        return convert_type(data_type.value_type)
    if types.is_struct(data_type):
        return pa.struct([(field.name, convert_type(field.type)) for field in data_type])
    if types.is_map(data_type):
        return pa.map_(convert_type(data_type.key_type), convert_type(data_type.item_type))
    if types.is_list(data_type) or types.is_large_list(data_type) or types.is_fixed_size_list(data_type):
        return pa.list_(pa.field("element", convert_type(data_type.value_type)))
    primitive_type = _normalize_primitive_type(data_type)
    if storage_type := primitive_type and table.get_storage_type(primitive_type):
        return storage_type
    raise InputError(f"The column {name!r} has the type {data_type}, which the target lacks. Convert it in the source.")


def _normalize_primitive_type(data_type: pa.DataType) -> pa.DataType | None:
    if is_text_type(data_type) or types.is_null(data_type) or isinstance(data_type, pa.JsonType):
        return pa.string()
    if types.is_large_binary(data_type) or types.is_fixed_size_binary(data_type):
        return pa.binary()
    if types.is_unsigned_integer(data_type):
        return _SIGNED_TYPE_BY_BIT_WIDTH[data_type.bit_width]
    if types.is_decimal(data_type):
        is_supported = 0 <= data_type.scale <= data_type.precision <= _MAX_DECIMAL_DIGITS
        return pa.decimal128(data_type.precision, data_type.scale) if is_supported else None
    if types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz and "UTC")
    if types.is_time(data_type):
        return pa.time64("us")
    if types.is_date(data_type):
        return pa.date32()
    if types.is_float16(data_type):
        return pa.float32()
    is_stored_as_is = types.is_integer(data_type) or types.is_floating(data_type)
    return data_type if is_stored_as_is or data_type in (pa.bool_(), pa.binary(), pa.uuid()) else None


def _is_wider(data_type: pa.DataType, other: pa.DataType) -> bool:
    """Return whether `data_type` is a type promotion of `other`, as the Iceberg specification defines it."""
    if types.is_decimal(data_type) and types.is_decimal(other):
        return bool(data_type.scale == other.scale and data_type.precision > other.precision)
    is_same_family = any(is_type(data_type) and is_type(other) for is_type in (types.is_integer, types.is_floating))
    return is_same_family and data_type.bit_width > other.bit_width


def _cast_exactly(values: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray | pa.Array:
    if values.type == field.type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), field.type)
    array = decode_array(values)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        if types.is_time(array.type) and is_text_type(field.type):
            return to_text(array)
        converted = array.cast(field.type)
        # Arrow's cast raises on overflow and truncation, but not when it rounds a float or parses "007".
        is_checked = types.is_nested(array.type) or isinstance(array.type, pa.BaseExtensionType)
        is_checked |= _normalize_primitive_type(array.type) == field.type
        if is_checked or to_text(converted.cast(array.type)).equals(to_text(array)):
            return converted
    raise InputError(
        f"The column {field.name!r} holds {array.type} values, which the target's type, {field.type}, cannot hold "
        "exactly. Change the target's column, or convert the values in the source."
    )
