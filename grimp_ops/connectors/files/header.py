"""The rows of a CSV file or a sheet that are not records: the title, the header and the totals."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import compute_empty_row_mask
from grimp_ops.data.schemas import UNNAMED_COLUMN_PREFIX, check_column_names
from grimp_ops.errors import InputError
from grimp_ops.profile.totals import TOTALS_LABEL_PATTERN
from grimp_ops.spec.sections import FileSpec

type Row = Sequence[str]

SAMPLE_ROW_COUNT = 200  # the rows that determine the header and the dialect; heuristic
_MIN_NAMED_FRACTION = 0.6  # of the used columns, in a header that leaves some unnamed; heuristic
_MIN_NUMERIC_FRACTION = 0.8  # of the cells of a numeric column; heuristic
_NUMERIC_CELL = re.compile(r"\W*\d[\d\W]*(?:T\d[\d\W]*Z?)?")  # a number, an amount, a date or a timestamp
_TOTALS_LABEL = re.compile(TOTALS_LABEL_PATTERN, re.I)
_HEADER_ADVICE = "Set 'file.header_row: none' if the file has no header, or else the header's row, counted from 1"


def find_header_index(rows: Sequence[Row], settings: FileSpec) -> int | None:
    """Return the header's index in `rows`, which include the blank rows, or None with `header_row: none`."""
    filled_indexes = [{index for index, cell in enumerate(row) if cell.strip()} for row in rows]
    if not any(filled_indexes):
        raise InputError("It is empty. A table needs at least a row of column names.")
    if settings.header_row == "none":
        return None
    if settings.header_row:
        if not any(filled_indexes[settings.header_row - 1 : settings.header_row]):
            raise InputError(f"Row {settings.header_row}, the 'header_row', is empty or too far down.")
        return settings.header_row - 1
    width = find_modal_width(rows)[0]
    used = sorted({index for i, row in enumerate(rows) if len(row) == width for index in filled_indexes[i]})
    first_index = header_index = next(index for index, filled in enumerate(filled_indexes) if filled)
    for index, filled in enumerate(filled_indexes):
        # An index written by pandas or R has no name, so the first column needs none.
        names_all = len(rows[index]) == width and set(used[1:] or used) <= filled
        names_most = len(filled) > max(2, _MIN_NAMED_FRACTION * len(used))
        is_title = len(rows[index]) != width and not any(filled_indexes[index + 1 : index + 2])
        if names_all or (names_most and not is_title):
            header_index = index
            break
    if _is_record(rows[header_index], rows[header_index + 1 :], skips_rows=header_index > first_index):
        raise InputError(f"Row {header_index + 1} looks like data. {_HEADER_ADVICE}, or check 'file.separator'.")
    return header_index


def find_modal_width(rows: Sequence[Row]) -> tuple[int, float]:
    """Return the most frequent cell count of the non-blank rows, and the fraction of them that have it."""
    widths = Counter(len(row) for row in rows if len(row) > 1 or "".join(row).strip())
    width = max(widths, key=lambda width: (widths[width], width > 1), default=1)
    return width, widths[width] / max(1, widths.total())


def build_column_names(header: Row, settings: FileSpec) -> list[str]:
    """Name the columns. An empty or repeated name is replaced as pandas replaces it."""
    if settings.header_row == "none":
        header = [f"column_{index + 1}" for index in range(len(header))]
    if all(cell != cell.strip() for cell in header):
        header = [cell.strip() for cell in header]
    names = [cell if cell.strip() else f"{UNNAMED_COLUMN_PREFIX}{index}" for index, cell in enumerate(header)]
    if settings.repeated_names == "number":
        counts: Counter[str] = Counter()
        for index, name in enumerate(names):
            names[index] = f"{name}.{counts[name]}" if counts[name] else name
            counts[name] += 1
    check_column_names(names, ", or set 'file.repeated_names' to 'number'")
    return names


def _is_record(row: Row, later_rows: Sequence[Row], skips_rows: bool) -> bool:
    """Return whether `row` resembles `later_rows`. Less evidence suffices if earlier rows would be skipped."""
    cells = {index: cell.strip() for index, cell in enumerate(row) if cell.strip()}
    if list(cells.values()) == list(map(str, range(len(cells)))):  # pandas' default names
        return False
    names_numeric_column = False
    numeric_margin = repeated_count = 0
    for index, cell in cells.items():
        column = _get_column([other for other in later_rows if other != row], index)
        repeated_count += cell in column
        if _is_numeric_column(column):
            if _NUMERIC_CELL.fullmatch(cell):
                numeric_margin += 1 if _get_numeric_pattern(cell) in map(_get_numeric_pattern, column) else -1
            elif cell not in column:
                names_numeric_column = True
    if skips_rows and (
        repeated_count or sum(map(bool, map(_NUMERIC_CELL.fullmatch, cells.values()))) >= len(cells) / 2
    ):
        return True
    return not names_numeric_column and (numeric_margin > 0 or repeated_count > len(cells) / 2)


def _get_column(rows: Sequence[Row], index: int) -> list[str]:
    return [row[index].strip() for row in rows if any(row[index : index + 1])]


def _is_numeric_column(cells: Sequence[str]) -> bool:
    return sum(bool(_NUMERIC_CELL.fullmatch(cell)) for cell in cells) > _MIN_NUMERIC_FRACTION * len(cells)


def _get_numeric_pattern(cell: str) -> str:
    """Distinguish years and dates, which can name a column of numbers, from the numbers."""
    return "year" if re.fullmatch(r"(19|20)\d\d", cell) else re.sub(r"[-+]?[\d.,]+", "0", cell)


def apply_totals_setting(batches: Iterator[pa.Table], settings: FileSpec) -> Iterator[pa.Table]:
    """Refuse, drop or keep a last row of totals."""
    last_batch = next(batches)
    for batch in filter(len, batches):
        yield last_batch
        last_batch = batch
    row_index = None if settings.totals_row == "keep" else _find_totals_row(last_batch)
    if row_index is not None and settings.totals_row == "refuse":
        raise InputError(
            "Its last row looks like a row of totals. Set 'file.totals_row' to 'drop' to leave it out, "
            "or to 'keep' if it is a record like the others."
        )
    yield last_batch.slice(0, row_index)


def _find_totals_row(table: pa.Table) -> int | None:
    """Return the last row's index if it has only numbers after a label such as "Total" that no other row has."""
    for row_index in np.flatnonzero(~compute_empty_row_mask(table))[-1:]:
        cells = [(column, text) for column in table.columns if (text := column[row_index].as_py())]
        if len(cells) > 1 and all(_NUMERIC_CELL.fullmatch(text) for _, text in cells[1:]):
            column, label = cells[0]
            if _TOTALS_LABEL.fullmatch(label.strip()) and pc.sum(pc.equal(column, label)).as_py() == 1:
                return int(row_index)
    return None
