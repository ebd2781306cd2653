"""Reads, adds and withdraws the decisions of one pipeline, against one snapshot of its source."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa

from grimp_ops.data.arrays import IntArray, decode_array
from grimp_ops.data.shards import Shards
from grimp_ops.decisions.application import ActiveDecisions, ColumnDecisions
from grimp_ops.decisions.cells import NULL_MARKER
from grimp_ops.decisions.resolution import (
    Status,
    assign_statuses,
    build_notes,
    check_decided_values,
    locate_cells,
    recall_source_values,
)
from grimp_ops.decisions.stores import TableEditor, create_store
from grimp_ops.decisions.table import DecisionParser, build_rows
from grimp_ops.errors import GrimpError
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Spec
from grimp_ops.storage.artifacts import ArtifactStore

_SOURCE_VALUES_FILE = "decisions/source_values.parquet"


class ConflictError(GrimpError):
    """Another person has changed the decisions in a way that this request did not take into account."""


class DecisionService:
    def __init__(self, spec: Spec, source: Shards, load_profiles: Callable[[], Mapping[str, ColumnProfile]]) -> None:
        self._spec, self._source, self._load_profiles = spec, source, cache(load_profiles)
        self.store = create_store(spec)
        self._parser = DecisionParser(spec, source.schema, self.store.label)

    def resolve_rows(self, rows: pa.Table | None, is_read_only: bool = True) -> pd.DataFrame:
        """Return the decisions in the store's `rows`, each with its cell's `row` and its `status`."""
        return self._resolve_decisions(self._parser.parse_rows(rows), is_read_only)

    def _resolve_decisions(self, decisions: pd.DataFrame, is_read_only: bool = True) -> pd.DataFrame:
        decisions = locate_cells(decisions, self._source, self._spec.key)
        path = ArtifactStore(self._spec).root / _SOURCE_VALUES_FILE
        return assign_statuses(recall_source_values(decisions, path, is_read_only))

    def select_active(self, decisions: pd.DataFrame, is_whole_table: bool) -> ActiveDecisions:
        """Return the effect of the resolved `decisions`. It does not depend on their order, authors or comments."""
        active = decisions[decisions["status"] == Status.ACTIVE]
        check_decided_values(active, self._parser, self._load_profiles)
        by_column = {}
        for name, group in active.groupby("column"):
            by_cell = group[group["row"] >= 0].drop_duplicates("row").sort_values("row")
            by_value = group[group["row"] < 0].drop_duplicates("source_value").sort_values("source_value")
            if not self._spec.is_protected_column(name):
                by_column[name] = ColumnDecisions(
                    rows=by_cell["row"].tolist(),
                    row_values=pa.array(by_cell["value"]).to_pylist(),
                    source_values=by_value["source_value"].tolist(),
                    replacements=pa.array(by_value["value"]).to_pylist(),
                )
        return ActiveDecisions(by_column=by_column, notes=build_notes(decisions, self.store.label, is_whole_table))

    def add_decisions(self, cells: pa.Table, author: str | None) -> str:
        """Store `cells`, and return their `decided_at`. Raise ConflictError if one of them is decided otherwise.

        `cells` has `row`, which ascends and is null in a decision by value, `column`, `value` and `source_value`.
        """
        rows = self._build_rows(cells, author)
        new = self._validate_rows(rows, "this request")
        with self.store.open_editor() as editor:
            pairs = self._pair_with_stored(new, editor.rows)
            if (pairs["value"].fillna(NULL_MARKER) != pairs["value_stored"].fillna(NULL_MARKER)).any():
                raise ConflictError("Someone else has just decided on this, with another value. Nothing was saved.")
            editor.append_rows(rows)
        return str(rows["decided_at"][0])

    def adopt_edits(self, edits: pa.Table, dry_run: bool) -> tuple[pa.Table | None, int]:
        """Store `edits` (`key`, `column`, `value`) in place of the decisions on their cells.

        Return the store's rows, and the number of edits that were not decisions already.
        """
        located = locate_cells(edits.to_pandas(), self._source, self._spec.key).sort_values("row")
        rows = self._build_rows(pa.table(located.rename(columns={"current_value": "source_value"})), None, "hand edit")
        new = self._validate_rows(rows, "the hand edits")
        with nullcontext(TableEditor(self.store.read_rows())) if dry_run else self.store.open_editor() as editor:
            pairs = self._pair_with_stored(new, editor.rows)
            is_stored = pairs["value"].fillna(NULL_MARKER) == pairs["value_stored"].fillna(NULL_MARKER)
            rows = rows.filter(~new.index.isin(pairs["index"][is_stored]))
            # An earlier decision without `decided_at` would contradict the edit, and not yield to it.
            replaced_indexes = pairs["index_stored"][~is_stored]
            if len(replaced_indexes) and editor.rows is not None:
                editor.delete_rows(np.isin(np.arange(len(editor.rows)), replaced_indexes))
            if len(rows):
                editor.append_rows(rows)
        return editor.rows if dry_run else self.store.read_rows(), len(rows)

    def withdraw_decisions(self, select_indexes: Callable[[pd.DataFrame], IntArray]) -> int:
        """Delete the decisions whose indexes `select_indexes` returns while the store is locked. Return their count."""
        with self.store.open_editor() as editor:
            indexes = select_indexes(self._parser.parse_rows(editor.rows))
            if editor.rows is None or not len(indexes):
                raise ConflictError("That decision was already withdrawn or changed.")
            editor.delete_rows(np.isin(np.arange(len(editor.rows)), indexes))
        return len(indexes)

    def _build_rows(self, cells: pa.Table, author: str | None, comment: str | None = None) -> pa.Table:
        key = self._spec.key
        if cells["row"].null_count:
            arrays = [decode_array(pa.nulls(len(cells), self._source.schema.field(name).type)) for name in key]
        else:
            arrays = list(map(decode_array, self._source.take_rows(cells["row"].to_numpy(), key).columns))
        return build_rows(pa.table(arrays, key), cells, author, comment)

    def _validate_rows(self, rows: pa.Table, label: str) -> pd.DataFrame:
        """Raise InputError for rows that would fail the next run."""
        parser = replace(self._parser, label=label)
        decisions = locate_cells(parser.parse_rows(rows), self._source, self._spec.key)
        check_decided_values(decisions, parser, self._load_profiles)
        return decisions

    def _pair_with_stored(self, new: pd.DataFrame, rows: pa.Table | None) -> pd.DataFrame:
        """Join `new` with the active or conflicting decisions in `rows` that are on the same cell or value."""
        stored = self._parser.parse_rows(rows)
        stored = self._resolve_decisions(stored[stored["key"].isna() | stored["key"].isin(new["key"].dropna())])
        stored = stored[stored["status"].isin([Status.ACTIVE, Status.CONFLICTING])]
        left, right = (
            frame.assign(subject=frame["source_value"].where(frame["key"].isna(), "")).reset_index()
            for frame in (new, stored)
        )
        return left.merge(right, on=["column", "row", "subject"], suffixes=("", "_stored"))
