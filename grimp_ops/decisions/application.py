"""The decisions that a run applies, and their effect on a cleaned shard and its ledger."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from grimp_ops.data.arrays import BoolArray, IntArray, replace_cells, to_mask, to_text
from grimp_ops.data.schemas import DECISION_REASON, Action, get_ledger_key_name
from grimp_ops.decisions.cells import NULL_MARKER, format_cells
from grimp_ops.storage.records import Record, compute_digest


class ColumnDecisions(Record):
    """Canonical text. A decision on a cell overrides a decision on its value."""

    rows: list[int] = Field(default=[])
    row_values: list[str | None] = Field(default=[])
    source_values: list[str] = Field(default=[])
    replacements: list[str | None] = Field(default=[])


class ActiveDecisions(Record):
    """The decisions that hold for one snapshot. They are stored with the run, so that all its steps agree."""

    by_column: dict[str, ColumnDecisions] = Field(default={})
    notes: list[str] = Field(default=[])
    adoption_note: str | None = None

    @property
    def cache_settings(self) -> dict[str, str]:
        return {"decisions": compute_digest(self.by_column)} if self.by_column else {}

    @property
    def has_labels(self) -> bool:
        return bool(self.by_column)

    def list_notes(self) -> list[str]:
        return [*filter(None, [self.adoption_note]), *self.notes]


def apply_decisions(
    source: pa.Table,
    cleaned: pa.Table,
    ledger: pa.Table,
    first_row: int,
    decisions: ActiveDecisions,
    key: Sequence[str],
) -> tuple[pa.Table, pa.Table]:
    """Return `cleaned` and `ledger` with the decided cells. `first_row` is the table index of the shard's first row."""
    if not decisions.by_column:
        return cleaned, ledger
    is_kept, entries = np.ones(len(ledger), bool), []
    ledger_rows = ledger["row"].to_numpy() - first_row
    for name, column_decisions in decisions.by_column.items():
        is_in_column = to_mask(pc.equal(ledger["column"], name).combine_chunks())
        old_values = format_cells(source[name])
        rows, values = select_decided_cells(old_values, ledger_rows[is_in_column], first_row, column_decisions)
        is_kept &= ~(is_in_column & np.isin(ledger_rows, rows))
        is_changed = ~_compare_texts(old_values.take(rows), values)
        cleaned = rewrite_cells(source, cleaned, name, rows, values, is_changed)
        fields = _build_entry_fields(old_values.take(rows), values, is_changed)
        fields |= {
            "row": rows + first_row,
            "column": pa.repeat(name, len(rows)),
            "old_value": to_text(source[name].take(rows)),
        }
        fields |= {get_ledger_key_name(key_name): source[key_name].take(rows) for key_name in key}
        arrays = [fields.get(field.name, pa.nulls(len(rows), field.type)) for field in ledger.schema]
        entries.append(pa.table(arrays, schema=ledger.schema))
    return cleaned, sort_ledger(pa.concat_tables([ledger.filter(is_kept), *entries]), source.column_names)


def rewrite_cells(
    source: pa.Table, cleaned: pa.Table, name: str, rows: IntArray, values: pa.Array, is_changed: BoolArray
) -> pa.Table:
    """Return `cleaned` with `values` in the `rows` of the column `name` where `is_changed`, else the source's cells."""
    # Unchanged cells are taken from the source, because a round trip through text would turn NaN into null.
    indexes = np.arange(len(source))
    indexes[rows] += len(source)
    array = pa.chunked_array([*cleaned[name].chunks, *source[name].chunks], source[name].type).take(indexes)
    array = replace_cells(array, rows[is_changed], values.filter(is_changed))
    return cleaned.set_column(cleaned.column_names.index(name), cleaned.field(name), array)


def sort_ledger(ledger: pa.Table, column_names: Sequence[str]) -> pa.Table:
    column_indexes = pc.index_in(ledger["column"], pa.array(column_names)).to_numpy()
    return ledger.take(np.lexsort((column_indexes, ledger["row"].to_numpy()))).combine_chunks()


def select_decided_cells(
    old_values: pa.Array, listed_rows: IntArray, first_row: int, decisions: ColumnDecisions
) -> tuple[IntArray, pa.Array]:
    """Return the decided rows and their values. A valid value is listed only where the ledger had listed it."""
    values = pa.array([*decisions.replacements, *decisions.row_values], pa.string())
    source_values = pa.array(decisions.source_values, pa.string())
    matches = pc.index_in(old_values.fill_null(NULL_MARKER), source_values)
    is_needed = ~_compare_texts(old_values, values.take(matches))
    is_needed[listed_rows] = True
    indexes = np.where(is_needed, matches.fill_null(-1).to_numpy(), -1)
    rows = np.array(decisions.rows, np.int64) - first_row
    is_in_shard = (rows >= 0) & (rows < len(old_values))
    indexes[rows[is_in_shard]] = len(source_values) + np.flatnonzero(is_in_shard)
    rows = np.flatnonzero(indexes >= 0)
    return rows, values.take(indexes[rows])


def _compare_texts(left: pa.Array, right: pa.Array) -> BoolArray:
    return to_mask(pc.coalesce(pc.equal(left, right), pc.and_(left.is_null(), right.is_null())))


def _build_entry_fields(old_values: pa.Array, values: pa.Array, is_changed: BoolArray) -> dict[str, pa.Array]:
    was_null, is_null = to_mask(old_values.is_null()), to_mask(values.is_null())
    mask_by_action = {
        Action.LEFT_EMPTY: was_null & is_null,
        Action.FLAGGED: ~is_changed,
        Action.FILLED: was_null,
        Action.NULLED: is_null,
        Action.REPAIRED: is_changed,
    }
    return {
        "new_value": pc.if_else(is_changed, values, None),
        "action": pa.array([action.value for action in mask_by_action]).take(
            np.argmax(list(mask_by_action.values()), 0)
        ),
        "reason": pa.repeat(DECISION_REASON, len(values)),
        "confidence": pa.repeat(1.0, len(values)),
        "evidence": pc.if_else(is_changed, "decided by a person", "confirmed by a person"),
    }
