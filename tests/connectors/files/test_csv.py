import csv
import gzip
import io
import json
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from grimp_ops.connectors.files import csv_io
from grimp_ops.connectors.files.csv_dialect import SAMPLE_CHARACTER_COUNT
from grimp_ops.connectors.files.formats import check_target_name
from grimp_ops.errors import InputError

CLEAN = 'zip,city,note\n01234,Köln,"a, b; c"\n98765,Zürich,\n01234,Köln,"two\nlines, ""quoted"""\n'
CELLS = {
    "zip": ["01234", "98765", "01234"],
    "city": ["Köln", "Zürich", "Köln"],
    "note": ["a, b; c", None, 'two\nlines, "quoted"'],
}


def build_csv(encoding="utf-8", preamble="", **options):
    text = io.StringIO(newline="")
    rows = [list(CELLS), *zip(*CELLS.values(), strict=True)]
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return (preamble + text.getvalue()).encode(encoding)


VARIANTS = {
    "clean": CLEAN.encode(),
    "semicolons": build_csv(delimiter=";"),
    "tabs": build_csv(delimiter="\t"),
    "pipes": build_csv(delimiter="|"),
    "crlf": build_csv(lineterminator="\r\n"),
    "bom": build_csv("utf-8-sig"),
    "bom before a quote": build_csv("utf-8-sig", quoting=csv.QUOTE_ALL),
    "utf-16": build_csv("utf-16", delimiter="\t", lineterminator="\r\n"),
    "utf-16, big-endian": build_csv("utf-16-be", preamble="\ufeff"),
    "utf-32": build_csv("utf-32"),
    "all quoted": build_csv(quoting=csv.QUOTE_ALL),
    "title": build_csv(preamble="Sales by city\n"),
    "title with commas": build_csv(preamble="Sales, north, east, 2027\n\n"),
    "padded title": build_csv(preamble="Sales;;\n;;\n", delimiter=";"),
    "export details": build_csv(preamble="Exported,2027-01-01\nBy,someone\n\n"),
    "separator line": build_csv(preamble="sep=;\n", delimiter=";"),
    "space after commas": b'zip, city, note\n01234, K\xc3\xb6ln, "a, b; c"\n98765, Z\xc3\xbcrich, \n'
    b'01234, K\xc3\xb6ln, "two\nlines, ""quoted"""\n',
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_file_round_trips_every_dialect(variant, read_content, write_content):
    table, metadata = read_content(VARIANTS[variant])
    assert table.to_pydict() == CELLS
    assert write_content(table, json.loads(json.dumps(metadata))) == VARIANTS[variant]


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("a;b\n1,5;2,5\n3,5;4\n", {"a": ["1,5", "3,5"], "b": ["2,5", "4"]}),
        ('a, b\n1,"x, y"\n2, z\n', {"a": ["1", "2"], "b": ["x, y", "z"]}),
        ("a,b\r1,2\r", {"a": ["1"], "b": ["2"]}),
        ("a,b\n1,2\n,\n3,4\n", {"a": ["1", None, "3"], "b": ["2", None, "4"]}),
        (",a\n0,x\n1,y\n", {"Unnamed: 0": ["0", "1"], "a": ["x", "y"]}),
        ("a,b,\n1,2,\n", {"a": ["1"], "b": ["2"], "Unnamed: 2": [None]}),
        ('"a ""1""","b; c",é.x \n1,2,3\n', {'a "1"': ["1"], "b; c": ["2"], "é.x ": ["3"]}),
        ('a,b\n"",1\n,2\n', {"a": ["", None], "b": ["1", "2"]}),
        ('"a","b"\n"x",1\nNA,NA\n', {"a": ["x", "NA"], "b": ["1", "NA"]}),
        ('a\tb\n"Big" Joe\t5" nail\n"open\tx\n', {"a": ['"Big" Joe', '"open'], "b": ['5" nail', "x"]}),
        ('a,b\n5" nail,1\n', {"a": ['5" nail'], "b": ["1"]}),
        ("a,b\nx\0y,\0\n", {"a": ["x\0y"], "b": ["\0"]}),
        ("a,b\n\ufeffx,=1+1\n", {"a": ["\ufeffx"], "b": ["=1+1"]}),
        ("a\n1\n\n3\n", {"a": ["1", None, "3"]}),
        ('a\n"x, y"\n""\nz\n', {"a": ["x, y", None, "z"]}),
        ("a\nx;y\nz\nw\n", {"a": ["x;y", "z", "w"]}),
        ("a,b\n", {"a": [], "b": []}),
        ("a,b", {"a": [], "b": []}),
    ],
)
def test_read_file_round_trips_edge_cases(text, cells, read_content, write_content):
    table, metadata = read_content(text)
    assert table.to_pydict() == cells
    assert write_content(table, metadata).decode() == text


def test_read_file_skips_blank_lines(read_content):
    assert read_content("\na,b\n1,2\n\n  \n3,4\r\n\n\n5,6")[0].to_pydict() == {"a": list("135"), "b": list("246")}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("a,b\nsecret,2\n\n1,2\nsecret\n3,4\n", "line 5 has 1 cells, and the header has 2.*file.ragged_rows"),
        ("a,b\n1,2\nsecret,2,3\n4,5\n", "line 3 has 3 cells.*needs quotes"),
        ("a,b\nsecret,2,3\n", "line 2 has 3 cells"),
        ("a,b,c\nsecret,x,y,z\nk,l,m,n\no,p,q,r\n", "line 2 has 4 cells"),
        ('a,b\n1,2\n3,"secret\n4,5\n', "quote in the row at line 3"),
        ('a,b\n"x, y",2\n3,"secret\n4,"5\n', "quote in the row at line 3.*file.quotes"),
        ('a, b\n1, 2\n3, "secret\n4, 5\n', "quote in the row at line 3"),
        ("a,b,a\n1,2,secret\n", "columns 1 and 3 have the same name.*file.repeated_names"),
        ("price\n1,5\n2,5\n3,5\n", "file.header_row.*file.separator"),
        (",".join(map(str, range(2001))), "2,000"),
        (",".join(f"c{index}" for index in range(200_000)) + "\n", "more than 2,000 columns"),
        ("a,b\nsecret,Köln\n".encode() + "x,Köln\n".encode("cp1252"), "line 3 is not valid utf-8"),
        ("a,b\nsecret,Москва\n".encode("cp1251"), "line 2 is not valid utf-8"),
        ("a,b\nsecret,2\n".encode("utf-16-le"), "UTF-16.*file.encoding"),
        ("1000,secret,2026-01-01\n1001,Bob,2026-01-02\n", "file.header_row: none"),
        ("secret,north\nBob,south\nsecret,south\nBob,north\n", "file.header_row: none"),
        (gzip.compress(b"a,b\n", mtime=0), "gzipped"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_read_file_error_names_cause_and_no_value(content, cause, read_content):
    with pytest.raises(InputError, match=f"in.csv: .*{cause}") as error:
        read_content(content)
    assert "secret" not in str(error.value)


def test_read_file_applies_settings(read_content):
    assert read_content("a,b\n1\n2,3,\n", ragged_rows="pad")[0].to_pydict() == {"a": ["1", "2"], "b": [None, "3"]}
    assert read_content('a,b\n"x,2\n', quotes=False)[0].to_pydict() == {"a": ['"x'], "b": ["2"]}
    assert read_content("a,b,a\n1,2,3\n", repeated_names="number")[0].column_names == ["a", "b", "a.1"]
    assert read_content("price\n1,5\n2,5\n", separator=";")[0].to_pydict() == {"price": ["1,5", "2,5"]}
    assert read_content("x,y\na,b\n1,2\n", header_row=2)[0].to_pydict() == {"a": ["1"], "b": ["2"]}
    assert read_content("a,b\nЖук,1\n".encode("cp1251"), encoding="cp1251")[0]["a"].to_pylist() == ["Жук"]
    with pytest.raises(InputError, match="line 2 has 3 cells"):
        read_content("a,b\n1,2,3\n4,5\n", ragged_rows="pad")
    with pytest.raises(InputError, match=r"file\.encoding"):
        read_content("a,b\né,1\n".encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize("totals", ["Total,,3", 'GRAND TOTAL:,,"$3.00"\n,,', ",Summe,3\n\n"])
def test_read_file_refuses_drops_or_keeps_totals_row(read_content, totals):
    records = "shop,town,sales\nx,Ely,1\ny,Rye,2\n"
    with pytest.raises(InputError, match=r"row of totals.*file\.totals_row"):
        read_content(records + totals)
    assert read_content(records + totals, totals_row="drop")[0].equals(read_content(records)[0])
    assert read_content(records + totals, totals_row="keep")[0]["sales"].drop_null()[-1].as_py() in ("3", "$3.00")


@pytest.mark.parametrize("rows", ["Shell,Ely,1\nTotal,Rye,2\n", "Total,,1\nShell,,2\nTotal,,3\n"])
def test_read_file_keeps_record_named_total(read_content, rows):
    assert len(read_content("brand,town,sales\n" + rows)[0]) == rows.count("\n")


def test_read_file_round_trips_gzip(read_content, write_content):
    table, metadata = read_content(gzip.compress(CLEAN.encode()), "in.CSV.gz")
    compressed = write_content(table, metadata, "out.csv.gz")
    assert gzip.decompress(compressed).decode() == CLEAN
    assert compressed[4:8] == bytes(4)  # no timestamp
    with pytest.raises(InputError, match="not a complete gzip file"):
        read_content(compressed[:-12], "cut.csv.gz")


def test_read_file_names_undecodable_line_after_sample(read_content):
    row_count = SAMPLE_CHARACTER_COUNT // 10
    text = "a,b\r\n" + "plain text,1\r\n" * row_count + "Café,2\r\n"
    assert read_content(text)[0]["a"][-1].as_py() == "Café"
    with pytest.raises(InputError, match=f"line {row_count + 2:,} is not valid utf-8.*file.encoding.*cp1252"):
        read_content(text.encode("cp1252"))


def test_read_csv_reads_ten_megabyte_cell(read_content, write_content):
    text = 'a,b\n1,"' + "ten bytes\n" * 1_000_000 + '"\n2,x\n'
    table, metadata = read_content(text)
    assert [len(cell) for cell in table["b"].to_pylist()] == [10_000_000, 1]
    assert write_content(table, metadata) == text.encode()


@pytest.mark.parametrize(
    "cell", ["x" * 500, "x" * 99, '"' + "x\n" * 250 + '"'], ids=["line", "just over", "quoted lines"]
)
def test_read_csv_refuses_row_over_length_limit(cell, read_content, monkeypatch):
    monkeypatch.setattr(csv_io, "_READ_BLOCK_CHARACTERS", 20)
    monkeypatch.setattr(csv_io, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(InputError, match="line 3 is longer than the limit"):
        read_content(f"a,b\n1,2\n3,{cell}\n")


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.text('ab,;"\n\r é\0', min_size=1, max_size=6) | st.none(), min_size=2, max_size=2)),
    st.integers(1, 40),
)
def test_read_csv_preserves_cells_across_block_boundaries(read_content, write_content, monkeypatch, rows, block):
    monkeypatch.setattr(csv_io, "_READ_BLOCK_CHARACTERS", block)
    table = pa.table(list(zip(["first", "x"], *rows, strict=True)), pa.schema({"a": "string", "b": "string"}))
    content = write_content([table.slice(0, 1), table.slice(1)])
    assert read_content(content, separator=",", header_row=1)[0].equals(table)


def test_write_file_selects_separator_by_suffix(read_content, write_content):
    table, metadata = read_content("Title\r\na\tb\r\n1,5\t2\r\n", "in.tsv")
    assert write_content(table, metadata, "out.csv") == b'a,b\r\n"1,5",2\r\n'
    assert write_content(table, None, "out.tsv") == b"a\tb\n1,5\t2\n"


def test_write_csv_formats_typed_cells(write_content):
    table = pa.table(
        {
            "x": [1e308, float("-inf"), float("nan"), None],
            "at": [datetime(2027, 1, 2, 3, 4), None, None, None],
            "d": [Decimal("1.50"), None, None, None],
            "list": [[1, 2], None, None, []],
            "raw": [b"\0", None, None, None],
        }
    )
    lines = write_content(table).decode().splitlines()
    assert lines == [
        "x,at,d,list,raw",
        '1e+308,2027-01-02 03:04:00,1.50,"[1, 2]",\\x00',
        "-inf,,,,",
        "nan,,,,",
        ",,,[],",
    ]


def test_read_file_refuses_unknown_suffix_and_missing_file(read_content):
    for name in ("out.xlsx", "out.json", "out", "out.parquet.gz"):
        with pytest.raises(InputError, match="must end in"):
            check_target_name(name)
    with pytest.raises(InputError, match="must end in"):
        read_content("{}", "in.json")
    for name in ("gone.csv", "gone.parquet", "gone"):
        with pytest.raises(InputError, match="does not exist"):
            read_content(name=name)


@pytest.mark.parametrize("encoding", ["cp1252", "cp1250", "utf-16-le", "utf-16-be"])
def test_read_file_round_trips_declared_encoding(encoding, read_content, write_content):
    table, metadata = read_content(build_csv(encoding), encoding=encoding)
    assert table.to_pydict() == CELLS
    assert write_content(table, metadata) == build_csv(encoding)


def test_get_encoding_prefers_byte_order_mark(read_content):
    assert read_content(build_csv("utf-8-sig"), encoding="cp1252")[0].to_pydict() == CELLS


@pytest.mark.parametrize("text", ["1,a\n2,\n", "\ufeff1;a\r\n2;\r\n"])
def test_read_file_round_trips_file_without_header(text, read_content, write_content):
    table, metadata = read_content(text, header_row="none")
    assert table.to_pydict() == {"column_1": ["1", "2"], "column_2": ["a", None]}
    assert write_content(table, metadata).decode() == text


@pytest.mark.parametrize(
    "text",
    [
        "country,2019,2020\nPeru,1.5,2.5\nChad,3,4\n",
        "shop,2027-01-01\nEly,15\nRye,7\n",
        "0,1,2\n5,6,7\n8,9,4\n",
        "id,2027\n1,2027\n2,2026\n",
        "name,type\nx,type\nname,type\ny,z\n",
    ],
)
def test_find_header_index_accepts_names_that_resemble_values(text, read_content):
    assert read_content(text)[0].column_names == text.partition("\n")[0].split(",")


def test_read_csv_keeps_empty_string_when_padding(read_content):
    assert read_content('a,b\n"",1\n,2\nx\n', ragged_rows="pad")[0]["a"].to_pylist() == ["", None, "x"]
