"""Fits a calibration and rules to a run's decisions, and applies them to a cleaned shard and its ledger."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from grimp_ops.data.arrays import BoolArray, IntArray, is_text_type, to_text
from grimp_ops.data.schemas import CHANGING_ACTIONS, LEDGER_SCHEMA, Action, IssueReason, get_ledger_key_name
from grimp_ops.data.shards import Shards
from grimp_ops.decisions.application import ActiveDecisions, ColumnDecisions, rewrite_cells, sort_ledger
from grimp_ops.decisions.cells import format_cells
from grimp_ops.decisions.learning import rules
from grimp_ops.decisions.learning.calibration import Calibration, fit_calibration
from grimp_ops.decisions.learning.texts import convert_to_texts, list_edits
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.rules import compute_valid_mask
from grimp_ops.spec import Kind, Spec
from grimp_ops.storage.records import Record

if TYPE_CHECKING:
    from grimp_ops.detect.state import MeasuredFD

type ViolationFinder = Callable[[str, IntArray, pa.Array], BoolArray]  # as `RowConstraints.find_violations`

LEARNED_REASON = "learned"  # the ledger's reason for a value that a rule proposes
_MISSING_EVIDENCE = "decisions give values to the empty cells of this column"
SAMPLE_ROW_COUNT = 100_000  # bounds the memory of value counts and lookups
# The policy's other reasons for a null say that it may be true, or must stay. Labels overrule neither them nor the
# violations of declared rules, whose reasons have a suffix.
_FILL_REASONS = ("determined", "predicted", "low_confidence", "wide_interval", "near_unique")


class LearnedState(Record):
    calibration: Calibration = Field(default_factory=Calibration)
    edit_rules: list[rules.EditRule] = Field(default=[])
    lookup_rules: list[rules.LookupRule] = Field(default=[])
    missing_probabilities: dict[str, float] = Field(default={})  # by optional column: that a null is a lost value


def fit_learned_state(
    source: Shards,
    compute_ledger: Callable[[int], pa.Table],
    decisions: ActiveDecisions,
    columns: Sequence[ColumnProfile],
    fds: Sequence[MeasuredFD],
) -> LearnedState:
    """Learn from the `decisions`. `compute_ledger` returns a shard's ledger without any decision."""
    names = [column.name for column in columns if column.kind is not Kind.IGNORE]
    cells = [
        (row, name, value)
        for name, decided in decisions.by_column.items()
        if name in names
        for row, value in _list_labels(source, name, decided).items()
    ]
    if not cells:
        return LearnedState()
    labels = pd.DataFrame(cells, columns=["row", "column", "true_value"]).astype({"true_value": "str"})
    rows = np.unique(labels["row"])
    labeled_rows = convert_to_texts(source.take_rows(rows), names).set_axis(rows)
    old_values = labeled_rows.to_numpy()[
        np.searchsorted(rows, labels["row"]), pd.Index(names).get_indexer(labels["column"])
    ]
    shard_indexes = np.unique(np.searchsorted(source.row_offsets, rows, "right") - 1).tolist()
    ledger = pa.concat_tables(compute_ledger(index).filter(pc.field("row").isin(rows)) for index in shard_indexes)
    labels = labels.assign(old_value=pd.array(old_values, "str")).merge(
        read_entries(ledger).drop(columns="old_value"), "left", ["row", "column"]
    )
    labels["is_frozen"] = labels["is_frozen"].eq(True)
    sample = convert_to_texts(source.sample_rows(SAMPLE_ROW_COUNT), names)
    text_names = [
        column.name
        for column in columns
        if column.name in names and is_text_type(source.schema.field(column.name).type) and not column.is_continuous
    ]
    fds = [one for one in fds if one.holds and (one.source_column_name or one.is_declared or not one.is_noisy)]
    fds = [one for one in fds if {*one.fd.left, one.fd.right, one.source_column_name} <= {*names, None}]
    return LearnedState(
        calibration=fit_calibration(labels),
        edit_rules=list(rules.fit_edit_rules(labels, text_names)),
        lookup_rules=[
            *rules.fit_nearest_values(labels, sample, text_names),
            *rules.fit_group_values(labels, labeled_rows, sample, fds),
            *rules.fit_valid_values(labels),
        ],
        missing_probabilities=rules.fit_missing_probabilities(labels),
    )


def _list_labels(source: Shards, name: str, decided: ColumnDecisions) -> dict[int, str | None]:
    """Return the true values of the column `name`, by row. A decision by value labels the first cell that has it."""
    labels = dict(zip(decided.rows, decided.row_values, strict=True))
    replacements = dict(zip(decided.source_values, decided.replacements, strict=True))
    for index, first_row in enumerate(source.row_offsets[:-1]):
        if not replacements:
            break
        cells = format_cells(source.read_shard(index, [name])[0])
        for value, row in zip(list(replacements), pc.index_in(list(replacements), cells).to_pylist(), strict=True):
            if row is not None:
                labels.setdefault(first_row + row, replacements.pop(value))
    return labels


def read_entries(ledger: pa.Table) -> pd.DataFrame:
    """Return the ledger with each cell's written or suggested `value`, if `confidence` is that value's."""
    entries = ledger.select(LEDGER_SCHEMA.names).to_pandas()
    has_value = (entries["action"] != Action.NULLED) & entries["confidence"].notna()
    return entries.assign(
        value=entries["new_value"].fillna(entries["suggested_value"]).where(has_value),
        is_frozen=~entries["reason"].isin([*_FILL_REASONS, *IssueReason]),
    )


def apply_learned_state(
    source: pa.Table,
    cleaned: pa.Table,
    ledger: pa.Table,
    first_row: int,
    state: LearnedState,
    columns: Sequence[ColumnProfile],
    spec: Spec,
    find_violations: ViolationFinder,
) -> tuple[pa.Table, pa.Table]:
    """Return `cleaned` and `ledger` with the cells that `state` revises. `first_row` is the shard's table index."""
    all_rules: list[rules.Rule] = [*state.lookup_rules, *state.edit_rules]
    if not (all_rules or state.calibration.effects or state.missing_probabilities):
        return cleaned, ledger
    rule_names = [rule.column for rule in all_rules] + [name for rule in state.lookup_rules for name in rule.key_names]
    table, entries = convert_to_texts(source, list(dict.fromkeys(rule_names)), first_row), read_entries(ledger)
    is_kept, parts = np.ones(len(ledger), bool), []
    for column in columns:
        if spec.is_protected_column(name := column.name):
            continue
        is_in_column = (entries["column"] == name).to_numpy()
        column_rules = [rule for rule in all_rules if rule.column == name]
        column_entries = entries[is_in_column].set_index("row")
        cells = _revise_cells(column_entries, table, state.calibration, column_rules)
        if probability := state.missing_probabilities.get(name):
            optional = column_entries[column_entries["reason"] == rules.OPTIONAL_REASON].dropna(subset="value")
            fields = {"old_confidence": 0.0, "is_kept": False, "is_proposed": True, "evidence": _MISSING_EVIDENCE}
            optional = optional.assign(confidence=(optional["confidence"] * probability).round(4), **fields)
            cells = pd.concat([cells, optional[optional["confidence"] >= spec.min_confidence]]).sort_index()
        if cells.empty:
            continue
        rows, values = cells.index.to_numpy() - first_row, _convert_to_array(cells["value"])
        is_allowed = compute_valid_mask(values, column, spec.get_column_spec(name))
        is_allowed &= ~find_violations(name, rows, values)
        cells = _decide_actions(cells.assign(column=name), is_allowed, name, spec)
        is_kept &= ~(is_in_column & entries["row"].isin(cells.index).to_numpy())
        is_changed = cells["action"].isin(CHANGING_ACTIONS).to_numpy()
        cleaned = rewrite_cells(source, cleaned, name, rows, _convert_to_array(cells["new_value"]), is_changed)
        fields = {field.name: pa.array(cells[field.name], field.type) for field in LEDGER_SCHEMA if field.name != "row"}
        fields |= {"row": rows + first_row, "old_value": to_text(source[name].take(rows))}
        fields |= {get_ledger_key_name(key_name): source[key_name].take(rows) for key_name in spec.key}
        parts.append(pa.table(fields, ledger.schema))
    return cleaned, sort_ledger(pa.concat_tables([ledger.filter(is_kept), *parts]), source.column_names)


def _convert_to_array(texts: pd.Series) -> pa.Array:
    return pa.array(texts.to_numpy(object), pa.string(), from_pandas=True)


def _revise_cells(
    entries: pd.DataFrame, table: pd.DataFrame, calibration: Calibration, column_rules: Sequence[rules.Rule]
) -> pd.DataFrame:
    """Return the cells of one column, by row, whose `value` or `confidence` differs from that in `entries`."""
    frozen_rows, entries = entries.index[entries["is_frozen"]], entries[~entries["is_frozen"]]
    has_value = entries["value"].notna()
    cells = entries.assign(old_confidence=entries["confidence"], confidence=0.0, is_kept=False, is_proposed=False)
    cells.loc[has_value, "confidence"] = calibration.adjust_confidence(entries[has_value])
    for rule in column_rules:
        proposals = rule.propose_values(table).drop(frozen_rows, errors="ignore")
        if isinstance(rule, rules.EditRule):
            cells, proposals = _edit_values(cells, proposals, rule)
        if not rule.needs_issue:
            old_values = table[rule.column].loc[proposals.index.difference(cells.index)].dropna()
            added = old_values[old_values != proposals["value"].loc[old_values.index]].to_frame("old_value")
            cells = pd.concat([cells, added.assign(confidence=0.0, is_kept=False, is_proposed=False)])
        if len(proposals := proposals[proposals.index.isin(cells.index)]):
            revised = _merge_proposals(cells.loc[proposals.index], proposals, rule)
            cells = pd.concat([cells.drop(proposals.index), revised])
    cells["confidence"] = cells["confidence"].round(4)
    is_revised = cells["value"].notna() & (cells["confidence"] != cells["old_confidence"])
    return cells[is_revised | cells["is_kept"] | cells["is_proposed"]].sort_index()


def _edit_values(
    cells: pd.DataFrame, proposals: pd.DataFrame, rule: rules.EditRule
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Apply `rule` to the values of `cells` too, and drop the `proposals` that a repair of two errors includes."""
    edited = rule.edit.apply(cells["value"].dropna())
    repairs = cells.loc[cells.index.intersection(proposals.index).difference(edited.index)].dropna(subset="value")
    inclusive_rows = [
        row
        for row, old_value, value, confidence in repairs[["old_value", "value", "confidence"]].itertuples()
        if value != proposals.at[row, "value"] and confidence > 0.5 and rule.edit in list_edits(old_value, value)
    ]
    is_edited = cells.index.isin(edited.index) & (rule.probability > 0.5)
    cells = cells.assign(
        value=cells["value"].mask(is_edited, edited),
        confidence=cells["confidence"].mask(is_edited, cells["confidence"] * rule.probability),
        is_proposed=cells["is_proposed"] | is_edited,
    )
    return cells, proposals.drop(inclusive_rows)


def _merge_proposals(cells: pd.DataFrame, proposals: pd.DataFrame, rule: rules.Rule) -> pd.DataFrame:
    """A proposal is right with the rule's probability, and the cell's earlier `value` shares the remainder."""
    probabilities, earlier_probabilities = proposals["confidence"], cells["confidence"]
    if rule.needs_issue:  # A label in another row of a group does not outweigh a more probable repair.
        is_outweighed = (earlier_probabilities > probabilities) & (proposals["value"] != cells["old_value"])
        probabilities = probabilities.mask(is_outweighed, 0)
    remainders, is_same = earlier_probabilities * (1 - probabilities), cells["value"] == proposals["value"]
    is_preferred = ~is_same & (probabilities > remainders)
    is_kept = is_preferred & (proposals["value"] == cells["old_value"])
    is_replaced = is_preferred & ~is_kept
    confidence = remainders.mask(is_same, np.maximum(probabilities, earlier_probabilities))
    return cells.assign(
        value=cells["value"].mask(is_replaced, proposals["value"]),
        confidence=confidence.mask(is_replaced, probabilities),
        lower=cells["lower"].mask(is_replaced),
        upper=cells["upper"].mask(is_replaced),
        evidence=cells["evidence"].mask(is_preferred, rule.evidence),
        is_kept=is_kept | (cells["is_kept"] & ~is_replaced),
        is_proposed=is_replaced | cells["is_proposed"],
    )


def _decide_actions(cells: pd.DataFrame, is_allowed: BoolArray, name: str, spec: Spec) -> pd.DataFrame:
    """Apply `min_confidence` and `fill` to the revised `cells`. A value that the policy has refused stays unwritten."""
    is_null, was_written, is_proposed = cells["old_value"].isna(), cells["new_value"].notna(), cells["is_proposed"]
    is_disguised = (cells["reason"] == IssueReason.DISGUISED_NULL) & cells["action"].isin(
        [Action.FILLED, Action.NULLED]
    )
    is_missing, settings = is_null | (is_disguised & ~cells["is_kept"]), spec.get_column_spec(name)
    is_refused = ~is_proposed & (cells["old_confidence"] >= spec.min_confidence)
    is_allowed = (was_written & ~is_proposed) | (
        is_allowed & ~is_refused & np.where(is_missing, settings.fill, settings.repair)
    )
    is_confident = (cells["confidence"] >= spec.min_confidence) | (
        is_missing & was_written & (spec.fill != "confident")
    )
    is_written = cells["value"].notna() & is_allowed & is_confident & ~cells["is_kept"]
    actions = np.select(
        [is_written & is_missing, is_written, is_null, is_missing],
        [action.value for action in (Action.FILLED, Action.REPAIRED, Action.LEFT_EMPTY, Action.NULLED)],
        Action.FLAGGED.value,
    )
    reasons = cells["reason"].fillna(LEARNED_REASON).mask(is_proposed & (is_null | ~is_missing), LEARNED_REASON)
    reasons = reasons.mask(is_null & ~is_proposed & is_written & ~was_written, "predicted")
    return cells.assign(
        action=actions,
        reason=reasons.mask(is_null & ~is_written & (was_written | is_proposed), "low_confidence"),
        new_value=cells["value"].where(is_written),
        suggested_value=cells["value"].mask(is_written),
        confidence=cells["confidence"].mask((actions == Action.NULLED) & ~was_written, cells["old_confidence"]),
    )
