"""Applies the proposals of a link artifact to the issues and the predictions of a shard, and guards foreign keys."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, IntArray, compute_null_mask, from_text, replace_cells, to_mask, to_text
from grimp_ops.data.schemas import CHANGING_ACTIONS, ROW_LEVEL_REASONS, Action, IssueHandling, IssueReason
from grimp_ops.detect.issues import (
    compute_repair_probability,
    concatenate_issues,
    has_handling,
    has_reason,
    merge_issues,
    replace_field,
)
from grimp_ops.detect.trusted_copies import MIN_EQUAL_FRACTION
from grimp_ops.links.copies import UNDECIDED_PROBABILITY
from grimp_ops.links.keys import find_parent_rows, format_keys, take_rows
from grimp_ops.links.records import CONTEXT_LABEL_FIELD, LinkDetails
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.rules import compute_valid_mask
from grimp_ops.spec import Spec
from grimp_ops.statistics.grouping import find_group_argmax

_SPELLING_REASONS = (IssueReason.FORMAT, IssueReason.VARIANT)


class LinkedShard:
    """`source` has the context columns, and `first_row` is the table index of its first row."""

    def __init__(
        self,
        source: pa.Table,
        first_row: int,
        proposals: pa.Table,
        details: LinkDetails,
        parent_keys: Sequence[pa.Array],
        spec: Spec,
    ) -> None:
        self._source, self._first_row, self._details, self._spec = source, first_row, details, spec
        self._proposals = replace_field(proposals, "row", proposals["row"].to_numpy() - first_row)
        self._parent_keys = dict(zip(details.foreign_keys, parent_keys, strict=True))

    def revise_issues(
        self, masked: pa.Table, issues: pa.Table, columns: Mapping[str, ColumnProfile]
    ) -> tuple[pa.Table, pa.Table]:
        """Return `masked` and `issues` with the orphans and the copies that differ from their context."""
        issues, tables = replace_field(issues, "row", issues["row"].to_numpy() - self._first_row), []
        self._proposals = self._drop_unusable_proposals(issues, columns)
        for index, name in enumerate(self._source.column_names):
            if name in self._details.context_kinds:
                continue
            cells, found = self._source[name], self._select_column(self._proposals, name)
            found = found.filter(~compute_null_mask(cells)[found["row"].to_numpy()])
            detected = self._limit_context_issues(name, self._select_column(issues, name))
            merged = self._merge_column(name, detected, found)
            tables.append(merged)
            rows = merged["row"].to_numpy()[~has_handling(merged, IssueHandling.FLAG)]
            masked = masked.set_column(index, masked.field(index), replace_cells(cells, rows, pa.nulls(len(rows))))
        issues = concatenate_issues(tables).sort_by("row")
        return masked, replace_field(issues, "row", issues["row"].to_numpy() + self._first_row)

    def revise_predictions(self, predictions: dict[str, Prediction]) -> dict[str, Prediction]:
        """Replace each prediction for which a copy has a value that is more probably right."""
        for name in self._proposals["column"].unique().to_pylist():
            found = self._select_column(self._proposals, name).filter(pc.field("proposal").is_valid())
            is_weak = has_handling(found, IssueHandling.FLAG)
            found = found.filter(is_weak | (found["support"].to_numpy() >= UNDECIDED_PROBABILITY))
            if name in predictions and len(found):
                is_strong = ~has_handling(found, IssueHandling.FLAG)
                found = found.take(find_group_argmax(found["row"].to_numpy(), is_strong, found["support"].to_numpy()))
                is_declared = name in self._details.declared_copy_names
                predictions[name] = _override_prediction(predictions[name], found, is_declared)
        return predictions

    def guard_foreign_keys(self, cleaned: pa.Table, ledger: pa.Table) -> tuple[pa.Table, pa.Table]:
        """Revert each value that was written into a foreign key which then has no parent."""
        rows = ledger["row"].to_numpy() - self._first_row
        while True:  # reverting a column can break another foreign key that shares it
            is_written = to_mask(ledger["new_value"].combine_chunks().is_valid())
            is_written &= to_mask(pc.is_in(ledger["action"].combine_chunks(), pa.array(CHANGING_ACTIONS, pa.string())))
            is_reverted = np.zeros(len(ledger), bool)
            for key, parent_keys in self._parent_keys.items():
                is_in_key = to_mask(pc.is_in(ledger["column"].combine_chunks(), pa.array(key.columns)))
                indexes = np.flatnonzero(is_written & is_in_key)
                keys = cleaned.select(key.columns).take(rows[indexes])
                is_complete = ~compute_null_mask(format_keys(keys, key.columns))
                is_reverted[indexes[is_complete & (find_parent_rows(keys, key, parent_keys) < 0)]] = True
            if not is_reverted.any():
                return cleaned, ledger
            cleaned, ledger = self._revert_entries(cleaned, ledger, rows, is_reverted)

    def _revert_entries(
        self, cleaned: pa.Table, ledger: pa.Table, rows: IntArray, is_reverted: BoolArray
    ) -> tuple[pa.Table, pa.Table]:
        was_null, is_nulled = np.zeros((2, len(ledger)), bool)
        for name in ledger["column"].filter(is_reverted).unique().to_pylist():
            indexes = np.flatnonzero(is_reverted & to_mask(pc.equal(ledger["column"].combine_chunks(), name)))
            entries, old_cells = ledger.take(indexes), self._source[name].take(rows[indexes])
            was_null[indexes] = compute_null_mask(old_cells)
            is_invalid = to_mask(pc.starts_with(entries["reason"].combine_chunks(), IssueReason.RULE.value))
            is_nulled[indexes] = ~was_null[indexes] & (is_invalid | has_reason(entries, IssueReason.DISGUISED_NULL))
            cells = replace_cells(
                cleaned[name], rows[indexes], pc.if_else(is_nulled[indexes], None, to_text(old_cells))
            )
            cleaned = cleaned.set_column(cleaned.column_names.index(name), cleaned.field(name), cells)
        actions = np.select([was_null, is_nulled], [Action.LEFT_EMPTY.value, Action.NULLED.value], Action.FLAGGED.value)
        fields = {"action": pa.array(actions), "reason": pc.if_else(was_null, "no_valid_value", ledger["reason"])}
        fields |= {"new_value": None, "confidence": None, "evidence": "the most probable key has no parent row"}
        for name, values in fields.items():
            ledger = replace_field(ledger, name, pc.if_else(is_reverted, values, ledger[name]).combine_chunks())
        return cleaned, ledger

    def _drop_unusable_proposals(self, issues: pa.Table, columns: Mapping[str, ColumnProfile]) -> pa.Table:
        """Drop the copies of a context cell that is itself an error, and the values that violate a declared rule."""
        proposals, is_kept = self._proposals, np.ones(len(self._proposals), bool)
        for label in proposals[CONTEXT_LABEL_FIELD].drop_null().unique().to_pylist():
            errors = self._select_column(issues, label)
            error_rows = errors["row"].to_numpy()[has_handling(errors, IssueHandling.EMPTY)]
            is_copy = to_mask(pc.equal(proposals[CONTEXT_LABEL_FIELD].combine_chunks(), label))
            is_kept &= ~(is_copy & np.isin(proposals["row"].to_numpy(), error_rows))
        proposals = proposals.filter(is_kept).drop_columns(CONTEXT_LABEL_FIELD)
        tables = []
        for name in proposals["column"].unique().to_pylist():
            found, rules = self._select_column(proposals, name), self._spec.get_column_spec(name)
            values = found["proposal"].combine_chunks()
            is_valid = compute_valid_mask(from_text(values, self._source[name].type), columns[name], rules)
            tables.append(replace_field(found, "proposal", pc.if_else(is_valid, values, None)))
        return concatenate_issues(tables)

    def _limit_context_issues(self, name: str, issues: pa.Table) -> pa.Table:
        """Detectors trust the context, but the other table may be the wrong side, and copies are compared here."""
        is_dropped = np.full(len(issues), name in self._details.referenced_names)
        is_dropped &= ~has_handling(issues, IssueHandling.INVALID)
        is_row_level, confidence = has_reason(issues, *ROW_LEVEL_REASONS), issues["confidence"].to_numpy()
        for label in self._details.context_kinds:
            is_cited = is_row_level & to_mask(pc.match_substring(issues["evidence"].combine_chunks(), label))
            if name in self._details.copy_names and label not in self._details.child_labels:
                is_dropped |= is_cited & has_reason(issues, IssueReason.TRUSTED_COLUMN)
            elif label in self._details.child_labels:
                is_dropped |= is_cited & ~has_reason(issues, IssueReason.FORMULA)
            if label in self._details.child_labels or label not in self._details.trusted_labels:
                is_cited &= has_reason(issues, IssueReason.FORMULA, IssueReason.ORDER)
                confidence = np.where(is_cited, confidence.clip(max=UNDECIDED_PROBABILITY), confidence)
        return replace_field(issues, "confidence", confidence).filter(~is_dropped)

    def _merge_column(self, name: str, detected: pa.Table, found: pa.Table) -> pa.Table:
        rows, keys = detected["row"].to_numpy(), [key for key in self._parent_keys if name in key.columns]
        if not (len(found) or keys):
            return detected
        if len(found):
            found = found.take(find_group_argmax(found["row"].to_numpy(), compute_repair_probability(found)))
        indexes = pc.index_in(detected["row"], found["row"].combine_chunks()).fill_null(-1).to_numpy()
        probability, is_found = compute_repair_probability(detected), indexes >= 0
        # A detector that proposes the same value is independent evidence.
        is_same = to_mask(pc.equal(detected["proposal"], take_rows(found["proposal"], indexes)).combine_chunks())
        confidence = found["confidence"].to_numpy().copy()
        confidence[indexes[is_same]] = np.maximum(confidence[indexes[is_same]], probability[is_same])
        found = replace_field(found, "confidence", confidence)
        is_final = has_handling(detected, IssueHandling.INVALID, IssueHandling.EMPTY)
        if not keys:
            is_final |= has_reason(detected, *_SPELLING_REASONS)
            found = found.filter(~np.isin(found["row"].to_numpy(), rows[is_final]))
            return merge_issues([detected.filter(is_final | ~is_found), found])
        # A key that exists is no typo and no sentinel, and a number without a parent is an orphan.
        is_linked = np.zeros(len(rows), bool)
        for key in keys:
            is_linked |= find_parent_rows(self._source.select(key.columns).take(rows), key, self._parent_keys[key]) >= 0
        has_digit = to_mask(pc.match_substring_regex(to_text(self._source[name].take(rows)), r"\d"))
        is_declared = has_handling(detected, IssueHandling.INVALID) | (
            is_final & (detected["confidence"].to_numpy() == 1)
        )
        is_final = is_declared | (is_final & ~has_digit & ~is_linked)
        is_row_level = has_reason(detected, *ROW_LEVEL_REASONS)
        # The row's other columns may name the parent. A similar spelling alone does not.
        is_adopted = is_found & is_row_level & (probability > 0)
        is_adopted[is_adopted] = probability[is_adopted] > compute_repair_probability(found)[indexes[is_adopted]]
        adopted, absence = detected.filter(is_adopted), found["evidence"].take(indexes[is_adopted])
        evidence = pc.binary_join_element_wise(absence, adopted["evidence"], "; ").combine_chunks()
        adopted = replace_field(replace_field(adopted, "evidence", evidence), "support", probability[is_adopted])
        adopted = replace_field(adopted, "reason", pa.repeat(IssueReason.ORPHAN.value, len(adopted)))
        adopted = replace_field(adopted, "confidence", np.ones(len(adopted)))
        found = found.filter(~np.isin(found["row"].to_numpy(), rows[is_final | is_adopted]))
        # An orphan that stays is not masked: the rows that share it are still evidence for each other.
        is_flag = compute_null_mask(found["proposal"]) | self._spec.is_protected_column(name)
        is_flag |= name in self._details.referenced_names
        found = replace_field(
            found, "treatment", pc.if_else(is_flag, IssueHandling.FLAG.value, found["treatment"].combine_chunks())
        )
        return merge_issues([detected.filter(is_final | (is_row_level & ~is_found)), adopted, found])

    @staticmethod
    def _select_column(issues: pa.Table, name: str) -> pa.Table:
        return issues.filter(pc.field("column") == name).combine_chunks()


def _override_prediction(prediction: Prediction, proposals: pa.Table, is_declared: bool) -> Prediction:
    indexes = pc.index_in(pa.array(prediction.rows), proposals["row"].combine_chunks()).fill_null(-1).to_numpy()
    is_replaced, proposals = indexes >= 0, take_rows(proposals, indexes)
    values, support = proposals["proposal"].combine_chunks(), proposals["support"].to_numpy()
    # The model's confidence is calibrated on the same context, so it also applies to an equal value.
    is_same = to_mask(pc.equal(values, prediction.value))
    is_weak, confidence = has_handling(proposals, IssueHandling.FLAG), np.nan_to_num(prediction.value_confidence)
    is_replaced &= np.where(is_weak, support > confidence, is_same | (support > UNDECIDED_PROBABILITY))
    support = np.where(is_same & (support > UNDECIDED_PROBABILITY), np.fmax(support, confidence), support)
    # A weak copy and the model are taken as independent evidence, of which at most one is right.
    is_contested = is_replaced & is_weak & ~is_same
    support = support * np.divide(1 - confidence, 1 - support * confidence, np.ones(len(support)), where=is_contested)
    is_first = np.arange(CANDIDATE_COUNT) == 0
    value_indexes = np.where(is_first, np.arange(len(values))[:, None], -1).ravel()
    candidates = pc.if_else(
        is_replaced.repeat(CANDIDATE_COUNT), take_rows(values, value_indexes), prediction.candidates.flatten()
    )
    return replace(
        prediction,
        value=pc.if_else(is_replaced, values, prediction.value),
        value_confidence=np.where(is_replaced, support, prediction.value_confidence),
        candidates=pa.FixedSizeListArray.from_arrays(candidates, CANDIDATE_COUNT),
        probabilities=np.where(is_replaced[:, None], support[:, None] * is_first, prediction.probabilities),
        lower=np.where(is_replaced, np.nan, prediction.lower),
        upper=np.where(is_replaced, np.nan, prediction.upper),
        is_determined=prediction.is_determined | (is_replaced & (~is_weak | (support >= MIN_EQUAL_FRACTION))),
        is_true_null=prediction.is_true_null & ~(is_replaced & ~is_weak & is_declared),
        is_optional=prediction.is_optional & ~(is_replaced & ~is_weak & is_declared),
        evidence=pc.if_else(is_replaced, proposals["evidence"].combine_chunks(), prediction.evidence),
    )
