"""Reads a delimited file as string columns, and writes a table in a given dialect."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from grimp_ops.connectors.files.csv_dialect import BOM, Dialect
from grimp_ops.data.arrays import is_supported_type, to_text
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError

MAX_ROW_CHARACTERS = 64_000_000  # the documented limit, which bounds the memory that an unclosed quote takes
_READ_BLOCK_CHARACTERS = 8_000_000  # bounds memory; heuristic
_WRITE_BATCH_BYTES = 16_000_000  # bounds memory; heuristic


def read_csv(text: IO[str], dialect: Dialect, pad_rows: bool) -> Iterator[pa.Table]:
    """Yield at least one table. `text` does not translate newlines.

    This does not use `pyarrow.csv.open_csv`, whose block size would have to exceed MAX_ROW_CHARACTERS.
    """
    schema = pa.schema(dict.fromkeys(dialect.column_names, pa.string()))
    line_number = 1 + count_line_ends(text.read(len(dialect.preamble)))
    yield schema.empty_table()
    while block := _read_block(text, dialect, line_number):
        table = None
        if dialect.space_after_separator == "none":
            with suppress(pa.ArrowInvalid):  # a ragged row, which the csv module pads or locates
                table = _parse_with_arrow(block, schema, dialect)
        yield _parse_by_row(block, schema, dialect, line_number, pad_rows) if table is None else table
        line_number += block.count(dialect.newline[-1])


def count_line_ends(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _read_block(text: IO[str], dialect: Dialect, line_number: int) -> str:
    """Read whole rows, and check their quotes: Arrow silently merges the rows between two stray quotes."""
    delimiters = re.escape(dialect.separator) + "\r\n"
    space = "" if dialect.space_after_separator == "none" else " *"
    open_field = f'{space}"(?:[^"]|"")*'
    field = f'(?:{open_field}" *|{space}[^"{space[:1]}{delimiters}][^{delimiters}]*|{space})'
    fields = f"(?:{field}[{delimiters}])*"

    def ends_inside_quotes(part: str) -> bool:
        if dialect.quoting == "none" or '"' not in part:
            return False
        return not pc.match_substring_regex(part, f"^{fields}{field}$").as_py()

    def locate_last_row(part: str) -> tuple[int, int]:
        row = "[^\r\n]*" if dialect.quoting == "none" else f"(?:{field}{re.escape(dialect.separator)})*+{field}"
        match = re.match(f"(?:{row}(?:\r\n|\r|\n))*+", part)
        offset = match.end() if match else 0
        return offset, line_number + count_line_ends(part[:offset])

    start = text.read(_READ_BLOCK_CHARACTERS)
    parts = [start + text.readline(MAX_ROW_CHARACTERS + 1)]
    is_open, length = ends_inside_quotes(parts[0]), len(parts[0])
    unchecked = parts[0]
    while is_open and length - len(start) <= MAX_ROW_CHARACTERS:
        is_valid = not unchecked or pc.match_substring_regex(unchecked, f"^{fields}{open_field}$").as_py()
        if not (is_valid and (line := text.readline(MAX_ROW_CHARACTERS + 1))):
            raise InputError(
                f"A quote in the row at line {locate_last_row(''.join(parts))[1]:,} is not closed where its cell "
                "ends. If quotes are ordinary text in this file, set 'file.quotes' to false."
            )
        parts.append(line)
        length += len(line)
        unchecked = f'"{line}' if '"' in line else ""
        is_open = not unchecked or ends_inside_quotes(unchecked)
    if length > MAX_ROW_CHARACTERS:
        offset, row_line_number = locate_last_row(start)
        if length - offset > MAX_ROW_CHARACTERS:
            raise InputError(
                f"The row at line {row_line_number:,} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters, "
                "or has a quote that is never closed."
            )
    return "".join(parts)


def _parse_with_arrow(block: str, schema: pa.Schema, dialect: Dialect) -> pa.Table:
    # Arrow drops a leading byte order mark, which here is part of a cell.
    data = (BOM + block if block.startswith(BOM) else block).encode()
    return arrow_csv.read_csv(
        pa.py_buffer(data),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=schema.names),
        arrow_csv.ParseOptions(
            delimiter=dialect.separator,
            quote_char=False if dialect.quoting == "none" else '"',
            newlines_in_values=True,
            ignore_empty_lines=len(schema) > 1,
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False,
            column_types=schema,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=bool(dialect.null_field),
        ),
    )


def _parse_by_row(block: str, schema: pa.Schema, dialect: Dialect, line_number: int, pad_rows: bool) -> pa.Table:
    width = len(schema)
    keeps_empty_strings = dialect.quoting != "none" and not dialect.null_field
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(
        io.StringIO(block, newline=""),
        delimiter=dialect.separator,
        skipinitialspace=dialect.space_after_separator != "none",
        quoting=csv.QUOTE_NONE if dialect.quoting == "none" else csv.QUOTE_NOTNULL,
    )
    rows, row_line_number = [], line_number
    for row in reader:
        if width == 1 or len(row) > 1 or "".join(filter(None, row)).strip():
            if any(row[width:]) or (max(1, len(row)) != width and not pad_rows):
                cause = "A cell that holds the separator needs quotes" if row[width:] else "A separator may be missing"
                raise InputError(
                    f"The row at line {row_line_number:,} has {len(row)} cells, and the header has {width}. {cause}. "
                    "If rows only lack or add empty cells at their end, set 'file.ragged_rows' to 'pad'. "
                    "If the header was misidentified, set 'file.header_row' or 'file.separator'."
                )
            cells = row if keeps_empty_strings else [cell or None for cell in row]
            rows.append([*cells[:width], *[None] * (width - len(row))])
        row_line_number = line_number + reader.line_num
    return pa.table(list(zip(*rows, strict=True)), schema) if rows else schema.empty_table()


def write_csv(shards: Shards, file: IO[bytes], dialect: Dialect) -> None:
    preamble = dialect.preamble
    if not dialect.column_names:
        preamble += _format_rows([pa.array([name]) for name in shards.schema.names], dialect)
    elif shards.num_rows and preamble.removeprefix(BOM)[-1:] not in "\r\n":
        preamble += dialect.newline
    try:
        file.write(preamble.encode(dialect.encoding))
        for table in shards:
            row_count = max(1, table.num_rows * _WRITE_BATCH_BYTES // max(table.nbytes, _WRITE_BATCH_BYTES))
            for batch in filter(len, table.to_batches(row_count)):
                file.write(_format_rows(batch.columns, dialect).encode(dialect.encoding))
    except UnicodeError:
        raise InputError(f"A cell cannot be written in the source's encoding, {dialect.encoding}.") from None


def _format_rows(columns: list[pa.Array], dialect: Dialect) -> str:
    fields = [_format_fields(cells, dialect, i in dialect.quoted_column_indexes) for i, cells in enumerate(columns)]
    for index in range(1, len(fields)) if dialect.space_after_separator != "none" else ():
        spaced = pc.binary_join_element_wise(" ", fields[index], "")
        is_exempt = dialect.space_after_separator == "unquoted" and pc.starts_with(fields[index], '"')
        fields[index] = pc.if_else(is_exempt, fields[index], spaced)
    fields[-1] = pc.binary_join_element_wise(fields[-1], dialect.newline, "")
    return str(_get_string_data(pc.binary_join_element_wise(*fields, dialect.separator)), "utf-8")


def _format_fields(cells: pa.Array, dialect: Dialect, always_quoted: bool) -> pa.Array:
    if is_supported_type(cells.type):
        texts = to_text(cells)
    else:
        texts = pa.array([None if cell is None else _format_object(cell) for cell in cells.to_pylist()], pa.string())
    if dialect.quoting != "none":
        needs_quotes = pc.equal(pc.binary_length(texts), 0)  # distinguishes an empty string from a null
        if always_quoted:
            needs_quotes = pc.invert(pc.is_in(texts, pa.array(dialect.unquoted_tokens, pa.string())))
        elif any(mark in bytes(_get_string_data(texts)) for mark in f'"\r\n{dialect.separator}'.encode()):
            quote = '"' if dialect.quoting == "strict" else '^"'
            needs_quotes = pc.match_substring_regex(texts, f"^$|{quote}|[\r\n]|{re.escape(dialect.separator)}")
        if needs_quotes.true_count:
            quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
            texts = pc.if_else(needs_quotes, quoted, texts)
    return texts.fill_null(dialect.null_field)


def _format_object(cell: object) -> str:
    if isinstance(cell, bytes):
        return "\\x" + cell.hex()
    return json.dumps(cell, default=_format_object, ensure_ascii=False) if isinstance(cell, list | dict) else str(cell)


def _get_string_data(texts: pa.Array) -> memoryview:
    """Return the concatenated bytes of a string array, without a copy."""
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, texts.offset * 4)
    return memoryview(data or b"")[offsets[0] : offsets[-1]]
