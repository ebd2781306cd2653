"""The SQL and Arrow types of a column, and lossless conversion between them."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict

from grimp_ops.data.schemas import set_field_kind
from grimp_ops.errors import InputError
from grimp_ops.spec import Kind

TIMESTAMP = pa.timestamp("us")
INSTANT = pa.timestamp("us", "UTC")
MAX_DECIMAL_DIGITS = 38  # of decimal128, the widest decimal type that a run cleans
TEMPORAL_FAMILIES = ("date", "timestamp", "instant")

_MAX_DECIMAL256_DIGITS = 76
_FRACTION_DIGITS_BY_UNIT = {"s": 0, "ms": 3, "us": 6, "ns": 9}


@dataclass(frozen=True)
class SqlColumn:
    name: str
    sql_type: str | None = None
    arrow_type: pa.DataType | None = None  # None if it must be inferred from the values
    kind: Kind | None = None  # what `sql_type` implies for a column that Arrow holds as text
    declaration: str | None = None  # `sql_type` with its domain, character set or collation
    storage_type: pa.DataType | None = None  # the type whose values the column holds, if not `arrow_type`
    max_length: int | None = None  # in characters
    fraction_digits: int | None = None  # of a second
    is_nullable: bool = True
    has_default: bool = False
    is_generated: bool = False  # computed by the database, so never written
    is_updatable: bool = True

    @property
    def field(self) -> pa.Field:
        return set_field_kind(pa.field(self.name, self.arrow_type), self.kind)

    def to_opaque(self) -> SqlColumn:
        """Return the column as the database's text representation, which a run does not change."""
        return replace(self, arrow_type=pa.string(), kind=Kind.IGNORE)


class SourceTypes(BaseModel):
    """The source's SQL types, for a target of the same dialect. Stored in the manifest of `extract`."""

    model_config = ConfigDict(extra="forbid")

    dialect: str
    by_column: dict[str, str]
    declaration_by_column: dict[str, str] = {}  # absent in format 1


def parse_decimal_type(sql_type: str, max_digits: int = MAX_DECIMAL_DIGITS) -> pa.DataType | None:
    """Return the Arrow type of NUMERIC(p, s) or DECIMAL(p, s), or None if p exceeds `max_digits`."""
    match = re.match(r"(?:numeric|decimal)\((\d+), ?(\d+)\)(?!\[)", sql_type.lower())
    if not match or not int(match[2]) <= int(match[1]) <= max_digits:
        return None
    return (pa.decimal128 if int(match[1]) <= MAX_DECIMAL_DIGITS else pa.decimal256)(int(match[1]), int(match[2]))


def add_type_limits(column: SqlColumn, default_fraction_digits: int) -> SqlColumn:
    """Return `column` with the length, fraction digits or decimal digits that its `sql_type` declares."""
    sql_type = str(column.sql_type).lower()
    if "[" in sql_type:  # an array
        return column
    if match := re.match(r"n?(?:var)?char(?:acter)?(?: varying)?\((\d+)\)", sql_type):
        return replace(column, max_length=int(match[1]))
    if match := re.match(r"(?:timestamp|datetime|time|interval)\b(?:\((\d)\))?", sql_type):
        return replace(column, fraction_digits=int(match[1] or default_fraction_digits))
    return replace(column, storage_type=parse_decimal_type(sql_type, _MAX_DECIMAL256_DIGITS) or column.storage_type)


def get_type_family(arrow_type: pa.DataType) -> str:
    """Return the key of `arrow_type` in an adapter's `sql_type_by_family`."""
    if pa.types.is_dictionary(arrow_type):
        return get_type_family(arrow_type.value_type)
    if pa.types.is_integer(arrow_type):
        bit_count = arrow_type.bit_width * (2 if pa.types.is_unsigned_integer(arrow_type) else 1)
        return "uint64" if bit_count > 64 else f"int{max(bit_count, 16)}"
    if pa.types.is_floating(arrow_type):
        return f"float{max(arrow_type.bit_width, 32)}"
    if pa.types.is_timestamp(arrow_type):
        return "instant" if arrow_type.tz else "timestamp"
    if pa.types.is_nested(arrow_type) or isinstance(arrow_type, pa.JsonType):
        return "json"
    if isinstance(arrow_type, pa.UuidType):
        return "uuid"
    families = ("bool", "decimal", "date", "time", "duration", "binary")
    return next((family for family in families if family in str(arrow_type)), "text")


def convert_values(values: pa.ChunkedArray, column: SqlColumn) -> pa.ChunkedArray:
    """Return `values` in the type of `column`. Raise InputError where the database would round or truncate one."""
    if pa.types.is_null(values.type):
        return values
    if column.max_length is not None and is_text(values):
        is_too_long = pc.greater(pc.utf8_length(values), column.max_length)
        check_values(is_too_long, column, f"text of more than {column.max_length} characters")
    target_type = column.storage_type or column.arrow_type
    converted = values
    if target_type not in (None, values.type) and get_type_family(target_type) not in ("text", "json", "binary"):
        converted = _cast_exactly(values, target_type)
    if converted is None or _has_excess_fraction(converted, column.fraction_digits):
        raise _build_value_error(column, f"{values.type} values")
    return converted


def check_values(is_rejected: pa.ChunkedArray, column: SqlColumn, description: str) -> None:
    """Raise InputError if any of `is_rejected` is true. `description` names those values without quoting one."""
    if pc.any(is_rejected).as_py():
        raise _build_value_error(column, description)


def check_year_range(values: pa.ChunkedArray, column: SqlColumn) -> None:
    """Raise InputError for a date or timestamp that neither Python nor ISO 8601 text can represent."""
    if get_type_family(values.type) in TEMPORAL_FAMILIES and getattr(values.type, "unit", None) != "ns":
        unit = getattr(values.type, "unit", "s")
        timestamps = values.cast(pa.timestamp(unit))
        is_early = pc.less(timestamps, pa.scalar(datetime.min, timestamps.type))
        is_late = pc.greater(timestamps, pa.scalar(datetime.max, timestamps.type))
        check_values(pc.or_(is_early, is_late), column, "a year outside 1 to 9999")


def is_text(values: pa.ChunkedArray) -> bool:
    return values.type in (pa.string(), pa.large_string())


def format_nested_values(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return lists, structs, JSON and UUIDs as text, which every driver accepts, and other values unchanged."""
    if isinstance(values.type, pa.JsonType):
        return values.cast(pa.string())
    family = get_type_family(values.type)
    if family not in ("json", "uuid"):
        return values
    format_value = str if family == "uuid" else partial(json.dumps, default=str, ensure_ascii=False)
    return pa.chunked_array([[None if v is None else format_value(v) for v in values.to_pylist()]], pa.string())


def _cast_exactly(values: pa.ChunkedArray, target_type: pa.DataType) -> pa.ChunkedArray | None:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if pa.types.is_floating(values.type) and pa.types.is_decimal(target_type):
            values = values.cast(pa.string())
        converted = values.cast(target_type)
        if get_type_family(values.type) == "text":
            return converted
        is_not_nan = pc.equal(values, values)
        if not pc.any(pc.and_(pc.not_equal(converted.cast(values.type), values), is_not_nan)).as_py():
            return converted
    return None


def _has_excess_fraction(values: pa.ChunkedArray, max_digits: int | None) -> bool:
    digit_count = _FRACTION_DIGITS_BY_UNIT[getattr(values.type, "unit", "s")]
    if max_digits is None or digit_count <= max_digits:
        return False
    ticks, divisor = values.cast(f"int{values.type.bit_width}"), 10 ** (digit_count - max_digits)
    return bool(pc.any(pc.not_equal(pc.multiply(pc.divide(ticks, divisor), divisor), ticks)).as_py())


def _build_value_error(column: SqlColumn, description: str) -> InputError:
    return InputError(
        f"The column {column.name!r} holds {description}, which the target's type, {column.sql_type}, cannot hold "
        "exactly. Change the target's column with ALTER TABLE, or convert the values in the source."
    )
