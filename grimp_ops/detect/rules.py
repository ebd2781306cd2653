"""Detects cells that violate the declared column rules, or that equal a declared null value."""

from collections.abc import Iterator
from types import NoneType

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import is_text_type
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import ColumnBatch, DetectionContext, Detector, FitTable
from grimp_ops.detect.issues import build_issue_table
from grimp_ops.profile.rules import find_rule_violations, match_values
from grimp_ops.statistics.edit_model import normalize_texts

NORMALIZATION_SUPPORT = 0.98  # heuristic: the probability that a valid variant in case or whitespace is correct


class RuleDetector(Detector[None, ColumnBatch]):
    stage = "rule"
    state_type = NoneType

    def fit_state(self, table: FitTable, context: DetectionContext) -> None:
        """Declared rules need no fitting."""

    def detect_issues(self, batch: ColumnBatch, state: None, context: DetectionContext) -> Iterator[pa.Table]:
        name, rules = batch.column.name, context.spec.get_column_spec(batch.column.name)
        if rules.null_values:
            rows = np.flatnonzero(match_values(batch.array, batch.column, rules.null_values))
            yield build_issue_table(
                rows, name, IssueHandling.EMPTY, IssueReason.DISGUISED_NULL, 1.0, "listed in null_values"
            )
        if not context.spec.detect.rules:
            return
        for rule, is_violation in find_rule_violations(batch.array, batch.column, rules).items():
            rows = np.flatnonzero(is_violation)
            fixes = (
                _find_valid_variants(batch.array.take(rows), name, context) if is_text_type(batch.array.type) else None
            )
            reason, evidence = f"{IssueReason.RULE}_{rule}", f"violates the declared {rule}"
            yield build_issue_table(
                rows, name, IssueHandling.INVALID, reason, 1.0, evidence, fixes, NORMALIZATION_SUPPORT
            )


def _find_valid_variants(texts: pa.Array, column_name: str, context: DetectionContext) -> pa.Array:
    """Return, for each text, a variant in case or whitespace that satisfies the rules, or null."""
    trimmed = pc.utf8_trim_whitespace(texts)
    variants = [trimmed, pc.utf8_upper(trimmed), pc.utf8_lower(trimmed)]
    if allowed := context.spec.get_column_spec(column_name).allowed:
        allowed_texts = pa.array([value for value in allowed if isinstance(value, str)], pa.string())
        variants.append(allowed_texts.take(pc.index_in(normalize_texts(texts), normalize_texts(allowed_texts))))
    return pc.coalesce(*(pc.if_else(context.match_valid_texts(column_name, v), v, None) for v in variants))
