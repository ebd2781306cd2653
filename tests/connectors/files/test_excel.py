import io
from datetime import date, datetime

import pytest
from openpyxl import Workbook

from grimp_ops.errors import InputError

ROWS = [
    ["zip", "n", "day", "at", "ok", 2027],
    ["01234", 1, date(2027, 1, 31), datetime(2027, 1, 31), True, 0.1 + 0.2],
    ["98765", "late text", None, datetime(2027, 1, 31, 9, 30), False, 12345678901234],
]
CELLS = {
    "zip": ["01234", "98765"],
    "n": ["1", "late text"],
    "day": ["2027-01-31", None],
    "at": ["2027-01-31 00:00:00", "2027-01-31 09:30:00"],
    "ok": ["TRUE", "FALSE"],
    "2027": ["0.3", "12345678901234"],
}


def build_workbook(**sheets):
    book, file = Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    "sheets",
    [
        {"data": ROWS},
        {"data": [[], ["Sales"], [], *([None, *row] for row in ROWS)]},
        {"notes": [["Exported today"], ["by someone"]], "data": ROWS, "lookup": [["a", "b"], [1, 2]]},
    ],
)
def test_read_xlsx_finds_table_and_reads_strings(sheets, read_content):
    assert read_content(build_workbook(**sheets), "in.xlsx")[0].to_pydict() == CELLS


def test_read_xlsx_requires_sheet_when_ambiguous(read_content):
    content = build_workbook(summary=[["a", "b"], [1, 2]], data=ROWS)
    with pytest.raises(InputError, match=r"'summary' or 'data'.*file\.sheet"):
        read_content(content, "in.xlsx")
    assert read_content(content, "in.xlsx", sheet="data")[0].to_pydict() == CELLS
    with pytest.raises(InputError, match="Did you mean 'data'"):
        read_content(content, "in.xlsx", sheet="dta")


def test_read_xlsx_refuses_empty_or_damaged_workbook(read_content):
    with pytest.raises(InputError, match="empty"):
        read_content(build_workbook(data=[]), "in.xlsx")
    with pytest.raises(InputError, match="not a workbook"):
        read_content("a,b\n", "in.xlsx")


def test_read_xlsx_applies_zero_padding_formats(read_content):
    cases = [
        (1067, "00000", "01067"),
        (123456, "00000", "123456"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (1067, r"\D\-00000;@", "D-01067"),
        (1.5, "00000", "1.5"),
        (7, "0.00", "7"),
    ]
    workbook, file = Workbook(), io.BytesIO()
    workbook.active.cell(2, 3, "code")
    for row_number, (value, number_format, _) in enumerate(cases, 3):
        workbook.active.cell(row_number, 3, value).number_format = number_format
    workbook.save(file)
    assert read_content(file.getvalue(), "in.xlsx")[0].to_pydict() == {"code": [text for _, _, text in cases]}


def test_read_xlsx_reads_sheet_without_header(read_content):
    content = build_workbook(data=[[], [1, "a"], [2, "b"]])
    with pytest.raises(InputError, match="header_row: none"):
        read_content(content, "in.xlsx")
    table = read_content(content, "in.xlsx", header_row="none")[0]
    assert table.to_pydict() == {"column_1": ["1", "2"], "column_2": ["a", "b"]}
