"""Selects the reader or the writer by a file's suffix."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import PurePosixPath
from typing import IO, cast

import pyarrow as pa
from upath import UPath

from grimp_ops.connectors.base import SourceMetadata, SourceSnapshot
from grimp_ops.connectors.files.csv_dialect import SAMPLE_CHARACTER_COUNT, Dialect, get_encoding, infer_dialect
from grimp_ops.connectors.files.csv_io import count_line_ends, read_csv, write_csv
from grimp_ops.connectors.files.excel import read_xlsx
from grimp_ops.connectors.files.header import apply_totals_setting
from grimp_ops.connectors.files.parquet import read_parquet_dataset, write_parquet_file
from grimp_ops.data.paths import redact_url
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError
from grimp_ops.spec.sections import FileSpec

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_FORMAT_BY_SIGNATURE = {b"PK\x03\x04": "a zip archive or a workbook", b"\x1f\x8b": "gzipped", b"PAR1\x15": "Parquet"}
_GZIP_LEVEL = 3  # favors speed; heuristic


def read_file(path: UPath, settings: FileSpec) -> SourceSnapshot:
    suffix, is_gzipped = _parse_suffix(path.name)
    dialect = None
    with _translate_read_errors(path):
        if path.is_dir() or (suffix in _PARQUET_SUFFIXES and not is_gzipped):
            batches = read_parquet_dataset(path)
        elif not path.exists():
            raise FileNotFoundError
        elif suffix in _WORKBOOK_SUFFIXES and not is_gzipped:
            batches = apply_totals_setting(read_xlsx(path, settings), settings)
        elif suffix in (*_TEXT_SUFFIXES, ""):
            dialect = _read_dialect(path, settings)
            batches = apply_totals_setting(_read_text_batches(path, dialect, settings), settings)
        else:
            raise InputError("Its name must end in .csv, .tsv or .txt (each also with .gz), .parquet or .xlsx.")

    def iterate_batches() -> Iterator[pa.Table]:
        with _translate_read_errors(path):
            yield from batches

    return SourceSnapshot(iterate_batches(), {"dialect": dialect and dialect.model_dump(mode="json", by_alias=True)})


def check_target_name(name: str) -> None:
    suffix, is_gzipped = _parse_suffix(name)
    if suffix not in _TEXT_SUFFIXES and (suffix not in _PARQUET_SUFFIXES or is_gzipped):
        raise InputError(
            f"Cannot write {redact_url(name)}: its name must end in .csv, .tsv or .txt (each also with .gz), "
            "or in .parquet."
        )


def is_parquet_name(name: str) -> bool:
    return _parse_suffix(name)[0] in _PARQUET_SUFFIXES


def read_target_file(
    path: UPath, settings: FileSpec, column_names: Sequence[str], source_metadata: SourceMetadata
) -> SourceSnapshot:
    """Read a file that `write_file` wrote, from a source that was read with `settings`."""
    source_dialect = Dialect.model_validate(source_metadata.get("dialect") or {})
    dialect = source_dialect.adapt_to_target(_parse_suffix(path.name)[0], column_names)
    if not dialect.column_names:  # the header was written anew
        settings = FileSpec(header_row=1, separator=dialect.separator, encoding=dialect.encoding)
    return read_file(path, settings.model_copy(update={"totals_row": "keep"}))


def write_file(shards: Shards, file: IO[bytes], name: str, source_metadata: SourceMetadata) -> None:
    """Write `shards` in the format of `name`. The bytes do not depend on the shard boundaries."""
    suffix, is_gzipped = _parse_suffix(name)
    if suffix in _PARQUET_SUFFIXES:
        return write_parquet_file(shards, file)
    dialect = Dialect.model_validate(source_metadata.get("dialect") or {}).adapt_to_target(suffix, shards.schema.names)
    with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) if is_gzipped else nullcontext(file) as stream:
        return write_csv(shards, cast(IO[bytes], stream), dialect)


def _parse_suffix(name: str) -> tuple[str, bool]:
    """Return the suffix before any ".gz", and whether there is one."""
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix, name.lower().endswith(".gz")


def _read_dialect(path: UPath, settings: FileSpec) -> Dialect:
    with _open_bytes(path) as file:
        first_bytes = file.read(max(map(len, _FORMAT_BY_SIGNATURE)))
    for signature, format_name in _FORMAT_BY_SIGNATURE.items():
        if first_bytes.startswith(signature):
            raise InputError(f"It is {format_name}, but its name does not say so.")
    encoding = get_encoding(first_bytes, settings)
    with _open_text(path, encoding) as text:
        return infer_dialect(text.read(SAMPLE_CHARACTER_COUNT), encoding, _parse_suffix(path.name)[0], settings)


def _read_text_batches(path: UPath, dialect: Dialect, settings: FileSpec) -> Iterator[pa.Table]:
    with _open_text(path, dialect.encoding) as text:
        yield from read_csv(text, dialect, pad_rows=settings.ragged_rows == "pad")


@contextmanager
def _open_bytes(path: UPath) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file) if _parse_suffix(path.name)[1] else file)


@contextmanager
def _open_text(path: UPath, encoding: str) -> Iterator[IO[str]]:
    try:
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding, newline="")
    except UnicodeDecodeError:
        raise InputError(
            f"Line {_find_undecodable_line(path, encoding):,} is not valid {codecs.lookup(encoding).name}. Set "
            "'file.encoding' (or --encoding) to the file's encoding. Excel on Western Windows writes cp1252."
        ) from None


def _find_undecodable_line(path: UPath, encoding: str) -> int:
    line_number = 1
    with _open_bytes(path) as file:
        chunks = iter(lambda: file.read(SAMPLE_CHARACTER_COUNT), b"")
        decoder = io.IncrementalNewlineDecoder(None, translate=False)  # keeps a CRLF in one piece
        try:
            for text in codecs.iterdecode(chunks, encoding):
                line_number += count_line_ends(decoder.decode(text))
        except UnicodeDecodeError as error:
            text = error.object[: error.start].decode(encoding, "ignore")
            line_number += count_line_ends(decoder.decode(text, final=True))
    return line_number


@contextmanager
def _translate_read_errors(path: UPath) -> Iterator[None]:
    """Name `path` in every error, and drop library messages, which may quote cells."""
    try:
        yield
        return
    except InputError as error:
        cause = str(error)
    except FileNotFoundError:
        cause = "it does not exist."
    except PermissionError:
        cause = "permission is denied."
    except gzip.BadGzipFile, zlib.error, EOFError:
        cause = "it is not a complete gzip file."
    raise InputError(f"Cannot read {redact_url(path)}: {cause[0].lower()}{cause[1:]}") from None
