"""Converts between the rows of a store and validated decisions. Messages name rows and columns, never a value."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    BoolArray,
    compute_empty_row_mask,
    compute_null_mask,
    is_supported_type,
    is_text_type,
    to_mask,
)
from grimp_ops.decisions.base import REQUIRED_NAMES
from grimp_ops.decisions.cells import NULL_MARKER, format_cells, join_keys, normalize_cells
from grimp_ops.errors import InputError, suggest_name
from grimp_ops.spec import Spec

FIELD_NAMES = (*REQUIRED_NAMES, "source_value", "author", "comment", "decided_at")


def get_key_field_name(name: str) -> str:
    """Return the store's name for the key column `name`, which is prefixed if it collides with a field."""
    return f"key_{name}" if name.casefold() in FIELD_NAMES else name


def build_rows(keys: pa.Table, cells: pa.Table, author: str | None, comment: str | None = None) -> pa.Table:
    """Return store rows with one `decided_at`. `cells` has `column`, `value` and `source_value`, which may be null."""
    constants = {"author": author, "comment": comment, "decided_at": datetime.now(UTC).isoformat("T", "microseconds")}
    return pa.table(
        {get_key_field_name(name): keys[name] for name in keys.column_names}
        | {name: cells[name].cast(pa.string()) for name in REQUIRED_NAMES}
        | {"source_value": cells["source_value"].cast(pa.string()).fill_null(NULL_MARKER)}
        | {name: pa.repeat(pa.scalar(text, pa.string()), len(cells)) for name, text in constants.items()}
    )


def mark_null_source_values(rows: pa.Table, key: Sequence[str]) -> pa.Table:
    """Return `rows` with NULL_MARKER for each null `source_value` of a decision on a cell."""
    if not key or not {"source_value", get_key_field_name(key[0])} <= set(rows.column_names):
        return rows
    texts, is_by_value = format_cells(rows["source_value"]), compute_null_mask(rows[get_key_field_name(key[0])])
    texts = pc.if_else(is_by_value, texts, texts.fill_null(NULL_MARKER))
    return rows.set_column(rows.column_names.index("source_value"), "source_value", texts)


@dataclass(frozen=True)
class DecisionParser:
    """Validates decisions against the source's `schema`. `label` names their location in messages."""

    spec: Spec
    schema: pa.Schema
    label: str

    def parse_rows(self, rows: pa.Table | None) -> pd.DataFrame:
        """Return `key` and FIELD_NAMES, by index in `rows`, with canonical text.

        `key` is null in a decision by value, which covers each cell of `column` that holds `source_value`.
        """
        if rows is None:
            rows = pa.schema(dict.fromkeys(FIELD_NAMES, pa.string())).empty_table()
        for name in REQUIRED_NAMES:
            if self._find_name(rows, name) is None:
                raise InputError(f"The decisions in {self.label} need a column named {name!r}.")
        fields = {name: format_cells(self._get_column(rows, name)) for name in FIELD_NAMES}
        is_present = ~compute_empty_row_mask(rows)
        self.check_rows(is_present & to_mask(fields["column"].is_null()), "names no 'column'")
        keys = self._parse_keys(rows)
        self.check_rows(
            is_present & to_mask(pc.and_(keys.is_null(), fields["source_value"].is_null())),
            f"needs {self._describe_key()} to name a cell, or a 'source_value' to cover a value",
        )
        for name in fields["column"].drop_null().unique().to_pylist():
            is_selected = to_mask(pc.equal(fields["column"], name))
            data_type = self._get_data_type(name, is_selected)
            for field_name in ("value", "source_value"):
                texts = self._parse_values(fields[field_name], is_selected, field_name, data_type)
                fields[field_name] = pc.replace_with_mask(fields[field_name], pa.array(is_selected), texts)
        decisions = pa.table({"key": keys} | fields).to_pandas()
        decisions["decided_at"] = pd.to_datetime(decisions["decided_at"], utc=True, format="ISO8601", errors="coerce")
        return decisions[is_present]

    def check_rows(self, is_invalid: BoolArray, cause: str, indexes: Sequence[int] | None = None) -> None:
        """Raise InputError for the first invalid decision. `indexes` are the store indexes of `is_invalid`."""
        if is_invalid.any():
            index = int(is_invalid.argmax())
            number = 1 + (index if indexes is None else indexes[index])
            raise InputError(f"Decision {number:,} in {self.label} {cause}.")

    def _get_data_type(self, name: str, is_selected: BoolArray) -> pa.DataType:
        if name not in self.schema.names:
            number, hint = is_selected.argmax() + 1, suggest_name(name, self.schema.names)
            raise InputError(f"Decision {number:,} in {self.label} names the unknown column {name!r}.{hint}")
        data_type = self.schema.field(name).type
        if not is_supported_type(data_type):
            self.check_rows(is_selected, f"is about the column {name!r}, whose type {data_type} cannot be decided")
        return data_type

    def _parse_values(
        self, texts: pa.Array, is_selected: BoolArray, field_name: str, data_type: pa.DataType
    ) -> pa.Array:
        texts = texts.filter(is_selected)
        if is_text_type(data_type):
            return texts
        is_marker = to_mask(pc.equal(texts, NULL_MARKER)) & (field_name == "source_value")
        texts = pc.if_else(pc.or_(is_marker, pc.is_in(texts, pa.array(["", "nan", "NaN"]))), None, texts)
        values = normalize_cells(texts, data_type)
        is_invalid = to_mask(pc.and_(texts.is_valid(), values.is_null()))
        if field_name == "source_value":  # the source's type may have changed, and then the decision lapses
            return pc.if_else(is_marker, NULL_MARKER, pc.coalesce(values, texts))
        cause = f"has a 'value' that does not fit its column's type, {data_type}"
        self.check_rows(is_invalid, cause, np.flatnonzero(is_selected).tolist())
        return values

    def _parse_keys(self, rows: pa.Table) -> pa.Array:
        if not self.spec.key:
            other_names = [name for name in rows.column_names if name.casefold() not in FIELD_NAMES]
            if key := [name for name in other_names if name in self.schema.names and rows[name].null_count < len(rows)]:
                raise InputError(f"The decisions in {self.label} name cells by {key}, so the spec needs that 'key'.")
            return pa.nulls(len(rows), pa.string())
        arrays = [self._get_column(rows, get_key_field_name(name)) for name in self.spec.key]
        is_blank = [to_mask(pc.equal(format_cells(array).fill_null(""), "")) for array in arrays]
        is_by_value = np.logical_and.reduce(is_blank)
        parts = zip(arrays, self.spec.key, strict=True)
        keys = join_keys([normalize_cells(array, self.schema.field(name).type) for array, name in parts])
        self.check_rows(
            to_mask(keys.is_null()) & ~is_by_value, f"has a missing or invalid value in {self._describe_key()}"
        )
        return pc.if_else(is_by_value, None, keys)

    def _describe_key(self) -> str:
        return f"the key ({', '.join(map(repr, self.spec.key))})" if self.spec.key else "a 'key' in the spec"

    def _get_column(self, rows: pa.Table, name: str) -> pa.Array | pa.ChunkedArray:
        stored_name = self._find_name(rows, name)
        return pa.nulls(len(rows), pa.string()) if stored_name is None else rows[stored_name]

    @staticmethod
    def _find_name(rows: pa.Table, name: str) -> str | None:
        """Letter case only breaks ties, because a database may fold names."""
        matches = [other for other in rows.column_names if other.casefold() == name.casefold()]
        return name if name in matches else next(iter(matches), None)
