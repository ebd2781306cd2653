"""Detects the cells that differ from a trusted column (`repair: false`) which their column nearly always equals.

An FD cannot find these if all rows of a group have the same stale value.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import get_value_type, to_mask
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import DetectionContext, Detector, FitTable, RowBatch
from grimp_ops.detect.issues import build_issue_table, has_reason
from grimp_ops.detect.state import Record
from grimp_ops.statistics.grouping import convert_to_keys

# Heuristics.
MIN_EQUAL_FRACTION = 0.8  # of the rows with both values
MAX_MISMATCH_RATIO = 0.3  # of the mismatches to those of independent columns
DECLARED_TRUST = 0.99  # if a declared FD relates the two columns
DISCOVERED_TRUST = 0.75  # a shipping city may differ from the billing city


class TrustedCopy(Record, frozen=True):
    name: str
    trusted_name: str
    equal_fraction: float
    trust: float  # the probability that a mismatch is an error


class TrustedCopyDetector(Detector[list[TrustedCopy], RowBatch]):
    stage = "row"
    state_type = list[TrustedCopy]

    def fit_state(self, table: FitTable, context: DetectionContext) -> list[TrustedCopy]:
        types = {field.name: get_value_type(field.type) for field in context.schema}
        names = [column.name for column in context.state.columns if context.is_checked(column)]
        copies = [
            _measure_copy(table.sample, name, trusted_name, context)
            for trusted_name in names
            if context.spec.detect.fds and context.is_trusted(trusted_name)
            for name in names
            if not context.is_trusted(name) and types[name] == types[trusted_name]
        ]
        return [copy for copy in copies if copy]

    def detect_issues(self, batch: RowBatch, state: list[TrustedCopy], context: DetectionContext) -> Iterator[pa.Table]:
        for copy in state:
            trusted = convert_to_keys(batch.repair_column(copy.trusted_name))
            is_equal, issues = pc.equal(convert_to_keys(batch.shard[copy.name]), trusted), batch.issues[copy.name]
            # The trusted column confirms a cell that a stale majority outvotes.
            is_confirmed = to_mask(is_equal)[issues["row"].to_numpy()]
            batch.issues[copy.name] = issues.filter(
                ~(is_confirmed & has_reason(issues, IssueReason.FD, IssueReason.TYPO))
            )
            rows = np.flatnonzero(to_mask(pc.invert(is_equal)))
            reason, evidence = (
                IssueReason.TRUSTED_COLUMN,
                f"equals {copy.trusted_name} in {copy.equal_fraction:.1%} of the rows",
            )
            yield build_issue_table(
                rows, copy.name, IssueHandling.SUSPECT, reason, copy.trust, evidence, trusted.take(rows)
            )


def _measure_copy(sample: pa.Table, name: str, trusted_name: str, context: DetectionContext) -> TrustedCopy | None:
    keys, trusted = convert_to_keys(sample[name]), convert_to_keys(sample[trusted_name])
    fraction = pc.mean(pc.equal(keys, trusted)).as_py() or 0.0
    chance = pc.mean(pc.equal(keys.take(np.random.default_rng(0).permutation(len(keys))), trusted)).as_py() or 0.0
    if fraction < MIN_EQUAL_FRACTION or 1 - fraction >= MAX_MISMATCH_RATIO * (1 - chance):
        return None
    is_declared = any({*fd.left, fd.right} == {name, trusted_name} for fd in context.spec.fds)
    trust = DECLARED_TRUST if is_declared else DISCOVERED_TRUST
    return TrustedCopy(name=name, trusted_name=trusted_name, equal_fraction=round(fraction, 4), trust=trust)
