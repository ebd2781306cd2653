"""PostgreSQL's COPY in CSV format. An unquoted empty field is NULL, and "" is the empty string."""

import selectors
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from psycopg import generators
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn
from psycopg.waiting import wait
from pyarrow import csv

from grimp_ops.connectors.sql.adapter import Batches
from grimp_ops.connectors.sql.types import INSTANT, TIMESTAMP, format_nested_values, get_type_family

_CHUNK_BYTES = 4 << 20
_PREFETCH_CHUNK_COUNT = 8
_CHUNK_ROW_COUNT = 20_000
# Arrow drops a byte order mark at the start of its input, even one that belongs to a cell.
_DUMMY_HEADER = b"-\n"


def read_with_copy(connection: psycopg.Connection, query: bytes, schema: pa.Schema) -> Batches:
    """Stream the result of `query`, which must return timestamps in UTC and without a time zone."""
    types = {str(i): TIMESTAMP if t == INSTANT else t for i, t in enumerate(schema.types)}
    parse_options = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
    convert_options = csv.ConvertOptions(
        column_types=types,
        null_values=[""],
        true_values=["t"],
        false_values=["f"],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
        check_utf8=False,
    )
    yield schema.empty_table()
    chunks = _receive_chunks(connection.pgconn, b"COPY (" + query + b") TO STDOUT (FORMAT csv)")
    # A thread prefetches chunks while this one is parsed and stored, so the server does not block.
    with closing(chunks), ThreadPoolExecutor(1) as pool:
        futures = deque(pool.submit(next, chunks, None) for _ in range(_PREFETCH_CHUNK_COUNT))
        try:
            while (chunk := futures.popleft().result()) is not None:
                futures.append(pool.submit(next, chunks, None))
                read_options = csv.ReadOptions(block_size=len(chunk) + 1, skip_rows=1, column_names=list(types))
                table = csv.read_csv(pa.BufferReader(chunk), read_options, parse_options, convert_options)
                yield table.rename_columns(schema.names).cast(schema)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            with suppress(psycopg.Error):
                connection.cancel_safe()
            raise


def write_with_copy(connection: psycopg.Connection, relation_sql: bytes, batches: Iterator[pa.Table]) -> None:
    failure = None
    with connection.cursor().copy(b"COPY " + relation_sql + b" FROM STDIN (FORMAT csv)") as copy:
        try:
            for text in _format_csv(batches):
                copy.write(text)
        except Exception as error:  # if it left the block, psycopg would log a message that quotes a cell
            failure = error
    if failure:
        raise failure


def _format_csv(batches: Iterator[pa.Table]) -> Iterator[memoryview]:
    for table in batches:
        for start in range(0, len(table), _CHUNK_ROW_COUNT):
            columns, text = table.slice(start, _CHUNK_ROW_COUNT).columns, pa.BufferOutputStream()
            formatted = pa.table(list(map(_format_values, columns)), table.column_names)
            csv.write_csv(formatted, text, csv.WriteOptions(include_header=False))
            yield memoryview(text.getvalue()).cast("B")


def _receive_chunks(server: PGconn, statement: bytes) -> Generator[bytearray]:
    """Yield chunks of complete rows. psycopg's own reader is slower, and logs errors that quote cells."""
    server.send_query(statement)
    wait(generators.send(server), server.socket, interval=1.0)
    _check_result_status(server, ExecStatus.COPY_OUT)
    read_row, chunk = server.get_copy_data, bytearray(_DUMMY_HEADER)
    with selectors.DefaultSelector() as selector:
        selector.register(server.socket, selectors.EVENT_READ)
        while True:
            size, row = read_row(1)
            if size > 0:
                chunk += row
                if len(chunk) > _CHUNK_BYTES:
                    yield chunk
                    chunk = bytearray(_DUMMY_HEADER)
            elif size == 0:
                selector.select()
                server.consume_input()
            else:
                break
    _check_result_status(server, ExecStatus.COMMAND_OK)
    wait(generators.fetch_many(server), server.socket, interval=1.0)  # frees the connection for the next statement
    if chunk != _DUMMY_HEADER:
        yield chunk


def _check_result_status(server: PGconn, expected: ExecStatus) -> None:
    result = wait(generators.fetch(server), server.socket, interval=1.0)
    if result and result.status != expected:
        raise psycopg.errors.error_from_result(result)


def _format_values(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `values` in a type that Arrow writes in a format that PostgreSQL parses."""
    values = format_nested_values(values)
    match get_type_family(values.type):
        case "binary":
            texts = [None if value is None else f"\\x{value.hex()}" for value in values.to_pylist()]
            return pa.chunked_array([texts], pa.string())
        case "duration":
            microseconds = values.cast(pa.duration("us")).cast(pa.int64()).cast(pa.string())
            return pc.binary_join_element_wise(microseconds, "microseconds", " ")
        case "instant":  # Arrow's own formatting of a time zone is several times slower
            return pc.binary_join_element_wise(values.cast(pa.timestamp(values.type.unit)).cast(pa.string()), "Z", "")
        case "text":
            return values.cast(pa.string())
    return values
