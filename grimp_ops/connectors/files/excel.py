"""Reads one sheet of a workbook as string columns."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from typing import Any
from zipfile import ZipFile, is_zipfile

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum
from upath import UPath

from grimp_ops.connectors.files.header import SAMPLE_ROW_COUNT, build_column_names, find_header_index
from grimp_ops.errors import InputError, suggest_name
from grimp_ops.spec.sections import FileSpec

_PADDED_FORMAT = r"(?:\\[^0]|[- ])*0(?:\\[^0]|[- ])*0(?:0|\\[^0]|[- ])*"  # such as 00000 or 000\-00\-0000
_MAX_EXACT_INTEGER = 1e18  # the largest power of ten in an int64


def read_xlsx(path: UPath, settings: FileSpec) -> Iterator[pa.Table]:
    content = path.read_bytes()
    try:
        sheet = _select_sheet(CalamineWorkbook.from_filelike(io.BytesIO(content)), settings.sheet)
    except CalamineError:
        raise InputError("It is damaged, locked with a password, or not a workbook.") from None
    first_row, first_column = sheet.start or (0, 0)
    rows: list[list[Any]] = sheet.to_python()
    for row_index, column_index, text in _read_padded_numbers(content, sheet.name):
        rows[row_index - first_row][column_index - first_column] = text
    sample: list[list[str]] = [[]] * first_row
    sample += [[_format_cell(cell) or "" for cell in row] for row in rows[:SAMPLE_ROW_COUNT]]
    header_index = find_header_index(sample, settings)
    header = [""] * sheet.width if header_index is None else sample[header_index]
    body = rows if header_index is None else rows[header_index - first_row + 1 :]
    columns = [_format_column([row[index] for row in body]) for index in range(sheet.width)]
    # A title may be wider than the table.
    indexes = [index for index, cells in enumerate(columns) if header[index] or cells.null_count < len(cells)]
    yield pa.table([columns[i] for i in indexes], build_column_names([header[i] for i in indexes], settings))


def _select_sheet(workbook: CalamineWorkbook, name: str | None) -> CalamineSheet:
    """Return the sheet `name`, or else the first that contains a table, unless a later one is larger."""
    if name:
        if name not in workbook.sheet_names:
            raise InputError(f"It has no sheet {name!r}.{suggest_name(name, workbook.sheet_names)}")
        return workbook.get_sheet_by_name(name, load_merged_cells=False)
    sheets = [
        workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
        for sheet in workbook.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]
    if not sheets:
        raise InputError("It has no visible sheet. Set 'file.sheet'.")
    largest = max(sheets, key=lambda sheet: sheet.width * sheet.height)
    first = next((sheet for sheet in sheets if sheet.width > 1 and sheet.height > 1), largest)
    if first is not largest:
        raise InputError(f"The table may be on the sheet {first.name!r} or {largest.name!r}. Set 'file.sheet'.")
    return first


def _read_padded_numbers(content: bytes, sheet_name: str) -> Iterator[tuple[int, int, str]]:
    """Yield the row index, column index and displayed text of each integer whose format adds leading zeros.

    calamine exposes no formats. openpyxl is ten times slower, so it reads only workbooks that have such a format.
    """
    if not is_zipfile(io.BytesIO(content)):
        return
    with ZipFile(io.BytesIO(content)) as archive:
        styles = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("styles.xml"))
    if not re.search(f'formatCode="{_PADDED_FORMAT}[;"]'.encode(), styles):
        return
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore"):  # about features that openpyxl could not write back
        sheet = load_workbook(io.BytesIO(content), read_only=True, data_only=True)[sheet_name]
        sheet.reset_dimensions()
        for cell in (cell for row in sheet.iter_rows() for cell in row if type(cell.value) in (int, float)):
            number_format = cell.number_format.partition(";")[0]
            if cell.value >= 0 and cell.value % 1 == 0 and re.fullmatch(_PADDED_FORMAT, number_format):
                literals = re.sub(r"\\(.)", r"\1", number_format).split("0")
                digits = f"{int(cell.value):0{len(literals) - 1}}"
                split = len(digits) - len(literals) + 2  # surplus digits go to the first placeholder
                groups = [digits[:split], *digits[split:], ""]
                yield cell.row - 1, cell.column - 1, "".join(map(str.__add__, literals, groups, strict=True))


def _format_column(cells: Sequence[object]) -> pa.Array:
    if any(isinstance(cell, datetime) for cell in cells):  # calamine reads midnight as a date
        cells = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
    return pa.array([_format_cell(cell) for cell in cells], pa.string())


def _format_cell(cell: object) -> str | None:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        # A spreadsheet displays 15 significant digits. The rest is rounding error.
        return f"{cell:.0f}" if cell.is_integer() and abs(cell) < _MAX_EXACT_INTEGER else f"{cell:.15g}"
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(abs(cell).total_seconds()), 60)
        return f"{'-' if cell.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(cell) or None
