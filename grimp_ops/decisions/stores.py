"""Locates the store of a pipeline's decisions, and implements it for a file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from grimp_ops.connectors.base import SourceMetadata
from grimp_ops.connectors.files.formats import check_target_name, is_parquet_name, read_file, write_file
from grimp_ops.data.arrays import ArrowArray, BoolArray, is_text_type, to_text
from grimp_ops.data.paths import redact_url, resolve_path
from grimp_ops.data.shards import Shards
from grimp_ops.decisions.base import DecisionEditor, DecisionStore
from grimp_ops.spec import Database, Spec
from grimp_ops.spec.sections import FileSpec
from grimp_ops.storage.atomic import lock_for_update

# Text that a spreadsheet evaluates as a formula, or converts to a number with a loss of digits.
_SPREADSHEET_PATTERN = r"[=+@\t\r]|-(?:$|[\d.]*[^\d.])|0\d+$|\d{16,}$"
_FILE_SETTINGS = FileSpec(header_row=1, totals_row="keep", ragged_rows="pad")


def create_store(spec: Spec) -> DecisionStore:
    """Return the store that `spec.decisions` names, or else the one beside the target."""
    location = spec.decisions or spec.target
    if isinstance(location, Database):
        from grimp_ops.decisions.sql_store import SqlStore  # imports SQLAlchemy

        return SqlStore(location, is_beside=spec.decisions is None)
    if not isinstance(location, str):
        return FileStore(resolve_path(spec.workdir, spec) / f"{spec.name}.decisions.csv")
    if spec.decisions:
        return FileStore(resolve_path(location, spec))
    if "{partition}" in location:  # readers of a directory of partitions skip names that start with an underscore
        directory = resolve_path(re.sub(r"\{partition\}.*", "partition", location), spec).parent
        return FileStore(directory / f"_{spec.name}.decisions.csv")
    target = resolve_path(location, spec)
    return FileStore(target.with_name(f"{target.name.removesuffix('.parquet')}.decisions.csv"))


@dataclass(frozen=True)
class FileStore:
    path: UPath

    @property
    def label(self) -> str:
        return redact_url(self.path)

    def read_rows(self) -> pa.Table | None:
        return self._read_file()[0]

    @contextmanager
    def open_editor(self) -> Iterator[DecisionEditor]:
        check_target_name(self.path.name)
        with lock_for_update(self.path) as replace_file:
            rows, metadata = self._read_file()
            editor = TableEditor(rows)
            yield editor
            if editor.rows is not rows:
                with replace_file() as file:
                    self._write_file(editor.rows, file, metadata)

    def _read_file(self) -> tuple[pa.Table | None, SourceMetadata]:
        if not self.path.exists() or (self.path.is_file() and not self.path.stat().st_size):
            return None, {}
        snapshot = read_file(self.path, _FILE_SETTINGS)
        rows = pa.concat_tables(snapshot.batches)
        if snapshot.metadata["dialect"]:
            rows = _replace_texts(rows, rf"^'('*(?:{_SPREADSHEET_PATTERN}))", r"\1")
        return rows, snapshot.metadata

    def _write_file(self, rows: pa.Table, file: IO[bytes], metadata: SourceMetadata) -> None:
        if not is_parquet_name(self.path.name):
            rows = _replace_texts(rows, rf"^('*(?:{_SPREADSHEET_PATTERN}))", r"'\1")
        # Without column names, the writer keeps only the separator, the encoding and the line ends.
        dialect = metadata.get("dialect")
        write_file(Shards([rows]), file, self.path.name, {"dialect": dialect and dialect | {"names": []}})


@dataclass
class TableEditor:
    rows: pa.Table | None

    def append_rows(self, rows: pa.Table) -> None:
        if self.rows is None:
            self.rows = rows
            return
        stored_types = {field.name: field.type for field in self.rows.schema}
        names = [field.name for field in rows.schema if stored_types.get(field.name, field.type) != field.type]
        tables = [_convert_to_text(table, names) for table in (self.rows, rows)]
        self.rows = pa.concat_tables(tables, promote_options="default")

    def delete_rows(self, mask: BoolArray) -> None:
        if self.rows is not None:
            self.rows = self.rows.filter(~mask)


def _convert_to_text(table: pa.Table, names: Sequence[str]) -> pa.Table:
    return pa.table({name: to_text(table[name]) if name in names else table[name] for name in table.column_names})


def _replace_texts(table: pa.Table, pattern: str, replacement: str) -> pa.Table:
    """Replace `pattern` in the column names and in every text cell."""

    def replace_pattern(array: ArrowArray) -> ArrowArray:
        return pc.replace_substring_regex(to_text(array), pattern, replacement) if is_text_type(array.type) else array

    names = replace_pattern(pa.array(table.column_names)).to_pylist()
    return pa.table(list(map(replace_pattern, table.columns)), names)
