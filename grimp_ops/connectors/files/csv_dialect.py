"""The dialect of a delimited file: inferred from its first rows, and reused to write the cleaned file."""

import codecs
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from grimp_ops.connectors.files.header import SAMPLE_ROW_COUNT, build_column_names, find_header_index, find_modal_width
from grimp_ops.data.schemas import MAX_COLUMN_COUNT
from grimp_ops.errors import InputError
from grimp_ops.profile.null_tokens import UNQUOTED_CSV_NULL_TOKENS
from grimp_ops.spec.sections import FileSpec

BOM = "\ufeff"
SAMPLE_CHARACTER_COUNT = 1 << 20  # bounds the time of inference; heuristic
_TAB_SUFFIXES = (".tsv", ".tab")
_SEPARATORS = "\t;,|"
_QUOTED_FIELD = r'"[^"]*+(?:""[^"]*+)*+"'
_UNICODE_ENCODINGS = ("utf_8", "utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be")  # the UTF-32 mark extends UTF-16's
_STORED_KEYS = {
    "space_after_separator": "spaced",
    "preamble": "head",
    "column_names": "names",
    "quoted_column_indexes": "quoted",
    "unquoted_tokens": "never_quoted",
    "null_field": "empty",
}


class Dialect(BaseModel, frozen=True):
    model_config = ConfigDict(
        extra="forbid", alias_generator=lambda name: _STORED_KEYS.get(name, name), validate_by_name=True
    )

    suffix: str = ".csv"
    encoding: str = "utf_8"
    separator: str = ","
    space_after_separator: Literal["none", "unquoted", "all"] = "none"  # the fields that have one
    newline: str = "\n"
    preamble: str = ""  # the text before the first record: byte order mark, title and header
    column_names: tuple[str, ...] = ()  # empty if the writer must add a header
    # "loose": a quote inside a field needs no quoting. "none": a quote is an ordinary character.
    quoting: Literal["strict", "loose", "none"] = "strict"
    quoted_column_indexes: tuple[int, ...] = ()  # the columns whose fields are always quoted
    unquoted_tokens: tuple[str, ...] = ()  # the exceptions in those columns
    null_field: Literal["", '""'] = ""

    def adapt_to_target(self, suffix: str, column_names: Sequence[str]) -> Dialect:
        """Return the dialect of a target. If `suffix` implies another separator, the header is written anew."""
        separator = self.separator
        if suffix != self.suffix or not self.column_names:
            separator = "\t" if suffix in _TAB_SUFFIXES else "," if separator == "\t" else separator
        if separator == self.separator and tuple(column_names) == self.column_names:
            return self
        return Dialect(
            encoding=self.encoding,
            separator=separator,
            newline=self.newline,
            preamble=BOM if self.preamble.startswith(BOM) else "",
            null_field='""' if len(column_names) == 1 else "",
        )


class _Record(NamedTuple):
    fields: list[str]  # as written, with their quotes
    end_offset: int
    newline: str


def get_encoding(first_bytes: bytes, settings: FileSpec) -> str:
    """Return the codec that the byte order mark names, else `file.encoding`, else UTF-8. It keeps the mark as text."""
    marked = (encoding for encoding in _UNICODE_ENCODINGS if first_bytes.startswith(BOM.encode(encoding)))
    encoding = next(marked, codecs.lookup(settings.encoding or "utf_8").name.replace("-", "_").removesuffix("_sig"))
    return f"{encoding}_le" if encoding in ("utf_16", "utf_32") else encoding


def infer_dialect(sample: str, encoding: str, suffix: str, settings: FileSpec) -> Dialect:
    """Infer the dialect from `sample`, the file's first SAMPLE_CHARACTER_COUNT characters."""
    if "\0" in sample.partition("\n")[0]:
        raise InputError("Line 1 has NUL characters. For UTF-16 without a byte order mark, set 'file.encoding'.")
    candidates = {mark: _split_records(sample, mark, settings.quotes) for mark in settings.separator or _SEPARATORS}
    separator = max(candidates, key=lambda mark: _score_separator(candidates[mark], mark, suffix))
    quoting = _infer_quoting(candidates[separator], separator) if settings.quotes else "none"
    records = _split_records(sample, separator, has_quotes=False) if quoting == "none" else candidates[separator]
    if len(sample) == SAMPLE_CHARACTER_COUNT and not records[0].newline:
        raise InputError(
            f"Its first row has more than {SAMPLE_CHARACTER_COUNT:,} characters. A quote may be unclosed, or the "
            f"table may have more than {MAX_COLUMN_COUNT:,} columns, which is the limit."
        )
    spacing = _infer_spacing(records)
    fields = [[field.removeprefix("" if spacing == "none" else " ") for field in record.fields] for record in records]
    rows = fields if quoting == "none" else [[_unquote_field(field) for field in row] for row in fields]
    header_index = find_header_index(rows, settings)
    if header_index is None:
        header, preamble, body = [""] * find_modal_width(rows)[0], BOM * sample.startswith(BOM), fields
    else:
        header, preamble, body = (
            rows[header_index],
            sample[: records[header_index].end_offset],
            fields[header_index + 1 :],
        )
    body = [row for row in body if len(row) == len(header)]
    return Dialect(
        suffix=suffix,
        encoding=encoding,
        separator=separator,
        space_after_separator=spacing,
        newline=records[header_index or 0].newline or "\n",
        preamble=preamble,
        column_names=tuple(build_column_names(header, settings)),
        quoting=quoting,
        **({} if quoting == "none" else _infer_optional_quotes(body, len(header), separator)),
    )


def _split_records(sample: str, separator: str, has_quotes: bool) -> list[_Record]:
    mark = re.escape(separator)
    is_truncated = len(sample) == SAMPLE_CHARACTER_COUNT
    quoted_field = _QUOTED_FIELD[:-1] + r'(?:"|\Z)' if is_truncated else _QUOTED_FIELD
    quoted_part = f"(?:{'' if separator == ' ' else ' ?'}{quoted_field})?" if has_quotes else ""
    pattern = re.compile(f"({quoted_part}[^{mark}\r\n]*)({mark}|\r\n|\r|\n|\\Z)")
    records: list[_Record] = []
    fields: list[str] = []
    for match in pattern.finditer(sample, sample.startswith(BOM)):
        fields.append(match[1])
        if match[2] != separator:
            is_incomplete = not match[2] and is_truncated and records
            if not is_incomplete and (match[2] or fields != [""]):
                records.append(_Record(fields, match.end(), match[2]))
            fields = []
            if len(records) == SAMPLE_ROW_COUNT or not match[2]:
                break
    return records


def _score_separator(records: Sequence[_Record], separator: str, suffix: str) -> tuple[float, int, bool]:
    """Prefer the separator that gives most rows one width. If all give one column, `suffix` decides."""
    width, fraction = find_modal_width([record.fields for record in records])
    return (fraction, width, False) if width > 1 else (0, 1, separator == ("\t" if suffix in _TAB_SUFFIXES else ","))


def _infer_spacing(records: Sequence[_Record]) -> Literal["none", "unquoted", "all"]:
    width = find_modal_width([record.fields for record in records])[0]
    prefixes = {field[:2] for record in records if len(record.fields) == width for field in record.fields[1:]}
    if {prefix[0] for prefix in prefixes if prefix} - {'"'} != {" "} or "  " in prefixes:
        return "none"
    return "all" if ' "' in prefixes else "unquoted"


def _unquote_field(field: str) -> str:
    return field[1:-1].replace('""', '"') if re.fullmatch(_QUOTED_FIELD, field) else field


def _infer_quoting(records: Sequence[_Record], separator: str) -> Literal["strict", "loose", "none"]:
    fields = [field.lstrip(" ") for record in records for field in record.fields if '"' in field]
    if not fields or any(re.fullmatch(_QUOTED_FIELD, field) for field in fields):
        return "strict"
    # A quote that opens a field and never closes is an error in a CSV file, and ordinary text in a TSV file.
    opened = [field for field in fields if field.startswith('"')]
    is_text = separator == "\t" or all(field.count('"') % 2 == 0 and separator not in field for field in opened)
    return "none" if opened and is_text else "loose"


def _infer_optional_quotes(body: Sequence[Sequence[str]], width: int, separator: str) -> dict[str, Any]:
    """Return the `Dialect` fields that say which columns are always quoted, and how a null is written."""
    columns = [{row[index] for row in body} for index in range(width)]
    requires_quotes = re.compile(f'".*[{re.escape(separator)}"\r\n].*"', re.DOTALL)
    values = [column - {"", '""', *UNQUOTED_CSV_NULL_TOKENS} for column in columns]
    indexes = [index for index, fields in enumerate(values) if all(field.startswith('"') for field in fields)]
    if all(requires_quotes.fullmatch(field) for index in indexes for field in values[index]):
        indexes = []
    has_bare, has_quoted = (any(field in column for column in columns) for field in ("", '""'))
    return {
        "quoted_column_indexes": indexes,
        "unquoted_tokens": [token for token in UNQUOTED_CSV_NULL_TOKENS if any(token in columns[i] for i in indexes)],
        "null_field": '""' if not has_bare and (has_quoted or len(indexes) == width or width == 1) else "",
    }
