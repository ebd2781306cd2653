"""Operations on issue tables, which have a row for each cell that a detector reports."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import ArrowArray, BoolArray, FloatArray, IntArray, decode_array, replace_cells, to_mask
from grimp_ops.data.schemas import ISSUE_SCHEMA, ROW_LEVEL_REASONS, IssueHandling, IssueReason
from grimp_ops.statistics.grouping import find_group_argmax

MIN_ISSUE_PROBABILITY = 0.4  # heuristic: a less probable error is not reported
MIN_CONFIDENT_PROBABILITY = 0.8  # heuristic: from this probability, later detectors see a cell as repaired or null
HANDLINGS_BY_SEVERITY = (IssueHandling.FLAG, IssueHandling.SUSPECT, IssueHandling.INVALID, IssueHandling.EMPTY)
_NO_ISSUES = ISSUE_SCHEMA.empty_table()


def build_issue_table(
    rows: IntArray,
    column_name: str,
    handling: IssueHandling,
    reason: str,
    confidence: Any,
    evidence: Any,
    proposal: Any = None,
    support: Any = 1.0,
) -> pa.Table:
    """Return one issue for each of `rows`. The last four arguments are scalars, or arrays as long as `rows`.

    `confidence` is P(the cell is an error), and `support` is P(`proposal` is correct | the cell is an error).
    """
    if not len(rows):
        return _NO_ISSUES
    fields = {"row": rows, "column": column_name, "treatment": handling, "reason": reason}
    fields |= {"confidence": confidence, "proposal": proposal, "evidence": evidence, "support": support}
    arrays = [
        pa.repeat(pa.scalar(value, field.type), len(rows))
        if (value := fields[field.name]) is None or isinstance(value, str | float)
        else pa.array(value, field.type)
        for field in ISSUE_SCHEMA
    ]
    return pa.table(arrays, schema=ISSUE_SCHEMA)


def format_evidence(*parts: Any) -> pa.Array:
    """Concatenate strings and arrays of counts, element-wise."""
    arrays = [part if isinstance(part, str) else pa.array(part).cast(pa.string()) for part in parts]
    return pc.binary_join_element_wise(*arrays, "")


def concatenate_issues(tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables([table for table in tables if len(table)] or [_NO_ISSUES]).combine_chunks()


def replace_field(issues: pa.Table, field_name: str, values: Any) -> pa.Table:
    return issues.set_column(issues.column_names.index(field_name), field_name, [values])


def multiply_odds(issues: pa.Table, field_name: str, indexes: IntArray, factors: FloatArray) -> pa.Table:
    """Multiply the odds of the probability `field_name` by `factors`, for the issues at `indexes`."""
    probabilities = issues[field_name].to_numpy().copy()
    probabilities[indexes] *= factors / (1 + probabilities[indexes] * (factors - 1))
    return replace_field(issues, field_name, probabilities.clip(max=1))


def compute_repair_probability(issues: pa.Table) -> FloatArray:
    has_proposal = to_mask(issues["proposal"].combine_chunks().is_valid())
    return issues["confidence"].to_numpy() * issues["support"].to_numpy() * has_proposal


def has_handling(issues: pa.Table, *handlings: IssueHandling) -> BoolArray:
    return to_mask(pc.is_in(issues["treatment"].combine_chunks(), pa.array(handlings, pa.string())))


def has_reason(issues: pa.Table, *reasons: IssueReason) -> BoolArray:
    return to_mask(pc.is_in(issues["reason"].combine_chunks(), pa.array(reasons, pa.string())))


def build_row_mask(issues: pa.Table, is_selected: BoolArray, row_count: int) -> BoolArray:
    mask = np.zeros(row_count, bool)
    mask[issues["row"].to_numpy()[is_selected]] = True
    return mask


def merge_issues(tables: Iterable[pa.Table]) -> pa.Table:
    """Return one issue for each row of one column: the most severe handling, with the most probable repair."""
    issues = concatenate_issues(tables)
    rows, confidence = issues["row"].to_numpy(), issues["confidence"].to_numpy()
    if (np.diff(rows) > 0).all():
        return issues
    severity = pc.index_in(issues["treatment"], pa.array(HANDLINGS_BY_SEVERITY, pa.string())).to_numpy()
    probability = compute_repair_probability(issues)
    most_severe = find_group_argmax(rows, severity, probability > 0.5, np.maximum(probability, confidence / 2))
    best_repair = find_group_argmax(rows, severity == HANDLINGS_BY_SEVERITY.index(IssueHandling.EMPTY), probability)
    best_repair = np.where(probability[best_repair] > 0, best_repair, most_severe)
    # The confidence of a row-level issue applies only to its own proposal. Any other confidence applies to all.
    is_applicable = ~has_reason(issues, *ROW_LEVEL_REASONS)
    is_applicable[best_repair] = True
    indexes = dict.fromkeys(("proposal", "support", "evidence"), best_repair)
    indexes["confidence"] = find_group_argmax(rows, is_applicable, severity > 0, confidence)
    return pa.table(
        [issues[name].take(indexes.get(name, most_severe)) for name in ISSUE_SCHEMA.names], schema=ISSUE_SCHEMA
    )


def broadcast_issues(value_issues: pa.Table, codes: IntArray) -> pa.Table:
    """Convert issues of distinct values to issues of cells. `codes` has each cell's value index, or -1."""
    if not len(value_issues):
        return value_issues
    issue_indexes = np.full(codes.max(initial=0) + 2, -1)
    issue_indexes[value_issues["row"].to_numpy()] = np.arange(len(value_issues))
    rows = np.flatnonzero(issue_indexes[codes] >= 0)
    return replace_field(value_issues.take(issue_indexes[codes[rows]]), "row", rows)


def apply_confident_repairs(array: ArrowArray, issues: pa.Table) -> pa.Array:
    """Return `array` with each confident error replaced by its proposal if that is confident too, or else by null."""
    if not len(issues):
        return decode_array(array)
    is_error = ~has_handling(issues, IssueHandling.FLAG) & (
        issues["confidence"].to_numpy() >= MIN_CONFIDENT_PROBABILITY
    )
    is_repaired = compute_repair_probability(issues) >= MIN_CONFIDENT_PROBABILITY
    texts = pc.if_else(is_repaired, issues["proposal"].combine_chunks(), None)
    return replace_cells(decode_array(array), issues["row"].to_numpy()[is_error], texts.filter(is_error))
