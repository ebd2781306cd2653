"""The adapter for any database that has a SQLAlchemy dialect. Rows pass through the driver as Python values."""

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from hashlib import blake2b
from tempfile import TemporaryFile
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from sqlalchemy import exc
from sqlalchemy.engine.interfaces import ReflectedColumn
from sqlalchemy.types import TypeEngine

from grimp_ops.connectors.base import DatasetId
from grimp_ops.connectors.sql.adapter import (
    PARAMETER,
    Batches,
    DriverErrorInfo,
    Selection,
    SqlAdapter,
    TableName,
    replace_placeholders,
)
from grimp_ops.connectors.sql.query_analysis import TableReference
from grimp_ops.connectors.sql.types import (
    INSTANT,
    MAX_DECIMAL_DIGITS,
    TIMESTAMP,
    SqlColumn,
    add_type_limits,
    check_year_range,
    format_nested_values,
    get_type_family,
    parse_decimal_type,
)
from grimp_ops.errors import InputError
from grimp_ops.spec import Kind

_BATCH_ROW_COUNT = 20_000
_MAX_EXACT_FLOAT_INTEGER = 2**53
_ARROW_NATIVE_TYPES = [{t} for t in (bool, int, float, str, bytes, Decimal, date, datetime, time, timedelta)]
_PORTABLE_TYPES: dict[str, TypeEngine] = {
    "bool": sa.Boolean(),
    "int16": sa.SmallInteger(),
    "int32": sa.Integer(),
    "int64": sa.BigInteger(),
    "uint64": sa.Numeric(20, 0),
    "float32": sa.Double(),
    "float64": sa.Double(),
    "date": sa.Date(),
    "timestamp": sa.DateTime(),
    "instant": sa.DateTime(timezone=True),
    "time": sa.Time(),
    "binary": sa.LargeBinary(),
    "text": sa.Text(),
}


class GenericAdapter(SqlAdapter):
    has_transactional_ddl = False
    sql_type_overrides: ClassVar[dict[str, str]] = {}  # where SQLAlchemy's portable type is lossy
    default_fraction_digits: ClassVar[int] = 6  # of a timestamp that declares none, as in standard SQL

    def __init__(self, url: sa.URL, is_writable: bool) -> None:
        try:
            engine = self.create_engine(url, is_writable)
        except (exc.NoSuchModuleError, ImportError) as error:
            raise InputError(f"The driver for {url.drivername!r} is not installed ({error}).") from None
        self._connection = engine.connect()
        self._driver = engine.dialect
        self.dialect = engine.dialect.name
        self.default_schema = self._denormalize_name(engine.dialect.default_schema_name or "")
        portable = {family: sa_type.compile(engine.dialect) for family, sa_type in _PORTABLE_TYPES.items()}
        self.sql_type_by_family = portable | {"decimal": "DECIMAL({precision}, {scale})"} | self.sql_type_overrides
        self.begin_transaction(is_writable)

    def create_engine(self, url: sa.URL, is_writable: bool, **options: Any) -> sa.Engine:
        return sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True, **options)

    def begin_transaction(self, is_writable: bool) -> None:
        """By default the driver begins the transaction, and one SELECT sees one snapshot."""

    def convert_parameter(self, value: Any) -> Any:
        return value

    @classmethod
    def describe_error(cls, error: Exception) -> DriverErrorInfo | None:
        if isinstance(error, exc.DBAPIError) and (info := cls.describe_dbapi_error(error.orig)):
            return info
        if not isinstance(error, exc.SQLAlchemyError):
            return None
        cause = getattr(error, "orig", None) or error
        message = f"the driver raised {type(cause).__name__}, whose message is omitted because it may quote cells"
        return DriverErrorInfo(message, isinstance(error, exc.OperationalError | exc.InterfaceError))

    @staticmethod
    def describe_dbapi_error(error: Any) -> DriverErrorInfo | None:
        return None

    def execute_sql(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        result = self._open_cursor(sql, parameters)
        return list(map(tuple, result)) if result.returns_rows else []

    def commit_transaction(self) -> None:
        self._connection.commit()

    def close(self) -> None:
        self._connection.invalidate()  # `close` would first read the rest of a streamed result

    def get_database_id(self) -> str:
        return self.dialect  # a host has too many aliases, so tables with equal names count as the same table

    @cached_property
    def _catalog(self) -> str | None:
        """The current database, where a URL selects one and a query can name another."""
        return self.execute_sql("SELECT CURRENT_DATABASE()")[0][0] if self.dialect == "snowflake" else None

    def identify_tables(self, reference: TableReference, tables: set[TableName]) -> set[DatasetId]:
        if self._catalog is None:
            return super().identify_tables(reference, tables)
        catalog = (reference.catalog or self._catalog).casefold()
        if catalog != self._catalog.casefold():
            tables = {TableName(reference.schema or "public", reference.name)}
        return {DatasetId(f"{self.dialect} {catalog}", str(table).casefold()) for table in tables}

    def quote_name(self, name: str) -> str:
        opening, closing = self._driver.identifier_preparer.initial_quote, self._driver.identifier_preparer.final_quote
        return opening + name.replace(closing, closing * 2) + closing

    def fold_name(self, name: str) -> str:
        return name.upper() if self._driver.requires_name_normalize and name.islower() else name

    def _denormalize_name(self, name: str) -> str:
        """Return the database's own name. For Snowflake and Oracle, SQLAlchemy reports ORDERS as orders."""
        return str(self._driver.denormalize_name(name)) if self._driver.requires_name_normalize and name else name

    def _normalize_name(self, name: str) -> str:
        return self._driver.normalize_name(name) if self._driver.requires_name_normalize else name

    def list_schemas(self) -> list[str]:
        return list(map(self._denormalize_name, sa.inspect(self._connection).get_schema_names()))

    def list_tables(self, schema: str) -> list[str]:
        if schema not in self.list_schemas():
            return []
        inspector, schema = sa.inspect(self._connection), self._normalize_name(schema)
        return list(map(self._denormalize_name, inspector.get_table_names(schema) + inspector.get_view_names(schema)))

    def get_view_definition(self, table: TableName) -> str | None:
        inspector, (schema, name) = sa.inspect(self._connection), map(self._normalize_name, table)
        return inspector.get_view_definition(name, schema) if name in inspector.get_view_names(schema) else None

    def has_constraints(self, table: TableName) -> bool:
        inspector, (schema, name) = sa.inspect(self._connection), map(self._normalize_name, table)
        with suppress(NotImplementedError), warnings.catch_warnings(action="ignore", category=exc.SAWarning):
            return bool(
                inspector.get_pk_constraint(name, schema)["constrained_columns"]
                or inspector.get_foreign_keys(name, schema)
                or inspector.get_unique_constraints(name, schema)
                or any(index["unique"] for index in inspector.get_indexes(name, schema))
                or super().has_constraints(table)
            )
        return False

    def list_query_columns(self, relation: str) -> list[SqlColumn]:
        with self._open_cursor(f"SELECT * FROM {relation} WHERE 1 = 0", ()) as result:
            return [SqlColumn(self._denormalize_name(name)) for name in list(result.keys())]

    def list_table_columns(self, table: TableName) -> list[SqlColumn]:
        schema, name = map(self._normalize_name, table)
        with warnings.catch_warnings(action="ignore", category=exc.SAWarning):  # about unknown types
            return list(map(self._convert_reflected_column, sa.inspect(self._connection).get_columns(name, schema)))

    def describe_column(self, name: str, sql_type: str) -> SqlColumn:
        return add_type_limits(SqlColumn(name, sql_type), self.default_fraction_digits)

    def check_column_values(self, values: pa.ChunkedArray, column: SqlColumn) -> None:
        check_year_range(values, column)

    def build_select_item(self, column: SqlColumn) -> str:
        return self.quote_name(column.name)

    def read_batches(self, selection: Selection, columns: Sequence[SqlColumn], order_clause: str) -> Batches:
        sql = f"SELECT {', '.join(map(self.build_select_item, columns))} {selection.sql} {order_clause}"
        result = self._open_cursor(sql, selection.parameters, stream_results=True)
        yield from _convert_rows(result.partitions(_BATCH_ROW_COUNT), columns)

    def load_batches(self, relation: str, batches: Iterator[pa.Table], names: Sequence[str]) -> None:
        sql = f"INSERT INTO {relation} ({self.quote_names(names)}) VALUES ({', '.join(PARAMETER * len(names))})"
        for table in batches:
            for start in range(0, len(table), _BATCH_ROW_COUNT):
                columns = [format_nested_values(c).to_pylist() for c in table.slice(start, _BATCH_ROW_COUNT).columns]
                rows = [tuple(map(self.convert_parameter, row)) for row in zip(*columns, strict=True)]
                self._connection.exec_driver_sql(self._replace_placeholders(sql), rows)

    def compute_checksum(self, selection: Selection) -> str:
        rows = self._open_cursor(f"SELECT * {selection.sql}", selection.parameters, stream_results=True)
        return str(sum(int.from_bytes(blake2b(repr(tuple(row)).encode(), digest_size=8).digest()) for row in rows))

    def _open_cursor(self, sql: str, parameters: Sequence[Any], **options: bool) -> sa.CursorResult:
        if not parameters:
            return self._connection.exec_driver_sql(sql, None, options | {"no_parameters": True})
        converted = tuple(map(self.convert_parameter, parameters))
        return self._connection.exec_driver_sql(self._replace_placeholders(sql), converted, options)

    def _replace_placeholders(self, sql: str) -> str:
        style = self._driver.paramstyle
        if style in ("qmark", "format", "pyformat"):
            return replace_placeholders(sql, "?" if style == "qmark" else "%s")
        first, *rest = sql.split(PARAMETER)
        return first + "".join(f":{number}{part}" for number, part in enumerate(rest, 1))

    def _convert_reflected_column(self, reflected: ReflectedColumn) -> SqlColumn:
        name, sa_type = self._denormalize_name(reflected["name"]), reflected["type"]
        is_known = not isinstance(sa_type, sa.types.NullType)
        column = replace(
            self.describe_column(name, sa_type.compile(self._driver))
            if is_known
            else SqlColumn(name, kind=Kind.IGNORE),
            is_nullable=reflected["nullable"],
            has_default=reflected["default"] is not None or bool(reflected.get("autoincrement")),
            is_generated="computed" in reflected,
        )
        if isinstance(sa_type, sa.JSON | sa.ARRAY):
            return column.to_opaque()
        if isinstance(sa_type, sa.Enum | sa.Uuid):
            return replace(
                column, arrow_type=pa.string(), kind=Kind.CODE if isinstance(sa_type, sa.Uuid) else Kind.CATEGORY
            )
        return replace(column, arrow_type=_get_arrow_type(sa_type))


def _get_arrow_type(sa_type: TypeEngine) -> pa.DataType | None:
    match sa_type:
        case sa.Boolean():
            return pa.bool_()
        case sa.BigInteger() if getattr(sa_type, "unsigned", False):
            return pa.uint64()
        case sa.Integer():
            return pa.int64()
        case sa.Float():
            return pa.float64()
        case sa.Numeric():
            return parse_decimal_type(f"decimal({sa_type.precision},{sa_type.scale or 0})")
        case sa.DateTime():
            return INSTANT if sa_type.timezone else TIMESTAMP
        case sa.Date():
            return pa.date32()
        case sa.String():
            return pa.string()
    return None


def _convert_rows(chunks: Iterable[Sequence[Sequence[Any]]], columns: Sequence[SqlColumn]) -> Batches:
    """Yield a driver's rows as Arrow tables.

    Not every driver reports a query's types, and SQLite enforces none. So the rows are spooled to a temporary file,
    and each column then gets the type that holds all of its values exactly.
    """
    observed_types: list[set[pa.DataType]] = [set() for _ in columns]
    has_large_integers = [False] * len(columns)
    with TemporaryFile(prefix="grimp-") as spool:
        byte_counts = []
        for rows in chunks:
            arrays = list(map(_build_array, zip(*rows, strict=True), columns, strict=True))
            for index, array in enumerate(arrays):
                observed_types[index] |= {array.type} - {pa.null()}
                has_large_integers[index] |= _has_large_integers(array)
            byte_counts.append(spool.write(_serialize_table(pa.table(arrays, [column.name for column in columns]))))
        resolved = map(_resolve_arrow_type, columns, observed_types, has_large_integers, strict=True)
        schema = pa.schema([column.field for column in resolved])
        yield schema.empty_table()
        spool.seek(0)
        for byte_count in byte_counts:
            yield pa.ipc.open_stream(spool.read(byte_count)).read_all().cast(schema)


def _build_array(values: Sequence[Any], column: SqlColumn) -> pa.Array:
    value_types = set(map(type, values)) - {type(None)}
    if not value_types or value_types in _ARROW_NATIVE_TYPES or value_types == {int, float}:
        is_unsigned = value_types == {int} and column.arrow_type == pa.uint64()
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, pa.uint64() if is_unsigned else None)
    _check_text_fallback(column, has_binary=bytes in value_types)
    return pa.array(map(_format_value, values), pa.string(), size=len(values))


def _format_value(value: Any) -> str | None:
    if isinstance(value, dict | list):
        return json.dumps(value, default=str, ensure_ascii=False)
    return None if value is None else str(value)


def _has_large_integers(array: pa.Array) -> bool:
    is_integer = pa.types.is_integer(array.type)
    return is_integer and any(abs(bound) > _MAX_EXACT_FLOAT_INTEGER for bound in pc.min_max(array).as_py().values())


def _resolve_arrow_type(column: SqlColumn, observed_types: set[pa.DataType], has_large_integers: bool) -> SqlColumn:
    families = set(map(get_type_family, observed_types))
    if column.arrow_type is not None and families <= {get_type_family(column.arrow_type)}:
        return column
    if families == {"decimal"}:
        scale = max(observed.scale for observed in observed_types)
        if max(observed.precision - observed.scale for observed in observed_types) + scale <= MAX_DECIMAL_DIGITS:
            return replace(column, arrow_type=pa.decimal128(MAX_DECIMAL_DIGITS, scale))
    elif len(observed_types) == 1:
        (observed,) = observed_types
        return replace(column, arrow_type=observed, kind=column.kind if observed == pa.string() else None)
    elif families == {"int64", "float64"} and not has_large_integers:
        return replace(column, arrow_type=pa.float64())
    elif families:
        _check_text_fallback(column, has_binary="binary" in families)
    return replace(column, arrow_type=pa.string())


def _check_text_fallback(column: SqlColumn, has_binary: bool) -> None:
    """Raise InputError unless values of mixed types can be read as text, which the column's type converts back."""
    if has_binary or column.sql_type in ("", "BLOB"):
        raise InputError(
            f"The column {column.name!r} mixes values of different types, which cannot pass through exactly. "
            "Cast it in a query."
        )


def _serialize_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()
