"""Fills the gaps of a column that changes by one constant step in every row, as a row number or a calendar does."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from grimp_ops.data.arrays import compute_null_mask, to_text
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.data.shards import Shards
from grimp_ops.detect.base import DetectionContext, Detector, FitTable, RowBatch
from grimp_ops.detect.issues import build_issue_table
from grimp_ops.profile.column import ColumnProfile

MIN_VALUE_COUNT = 20  # from which the rule of succession exceeds the default `min_confidence`


class Sequence(BaseModel):
    """Every non-null cell is `first_value + step * (row - first_row)`. A row outside the range may be no record."""

    first_row: int
    last_row: int
    first_value: float
    step: float
    value_count: int = 0

    def compute_texts(self, rows: np.ndarray, column: ColumnProfile, data_type: pa.DataType) -> pa.Array:
        return to_text(column.from_numbers(self.first_value + self.step * (rows - self.first_row), data_type))


class SequenceDetector(Detector[dict[str, Sequence], RowBatch]):
    """Only in this stage is the fitted table the batch alone, without rows of its history."""

    stage = "post_training"
    state_type = dict[str, Sequence]

    def fit_state(self, table: FitTable, context: DetectionContext) -> dict[str, Sequence]:
        sequences = {}
        for column in filter(context.is_checked, context.state.columns if context.spec.detect.formulas else ()):
            if column.is_temporal or column.decimals == 0:
                numbers = column.to_numbers(table.sample[column.name])
                steps = np.sign(np.diff(numbers[np.isfinite(numbers)]))
                if abs(steps.sum()) == len(steps) >= MIN_VALUE_COUNT - 1 and (
                    fitted := _fit_sequence(table.shards, column)
                ):
                    sequences[column.name] = fitted
        return sequences

    def detect_issues(
        self, batch: RowBatch, state: dict[str, Sequence], context: DetectionContext
    ) -> Iterator[pa.Table]:
        for name, sequence in state.items():
            rows = batch.first_row + np.flatnonzero(compute_null_mask(batch.shard[name]))
            rows = rows[(sequence.first_row < rows) & (rows < sequence.last_row)]
            texts = sequence.compute_texts(rows, context.state.column_by_name[name], batch.shard[name].type)
            evidence = f"{name} changes by the same step from each row to the next"
            support = (sequence.value_count - 1) / sequence.value_count
            yield build_issue_table(
                rows - batch.first_row, name, IssueHandling.SUSPECT, IssueReason.FORMULA, 1.0, evidence, texts, support
            )


def _fit_sequence(shards: Shards, column: ColumnProfile) -> Sequence | None:
    """Return None unless the line through the first two values reproduces the text of every other value."""
    sequence, first_points = None, list[tuple[int, float]]()
    for index, first_row in enumerate(shards.row_offsets[:-1]):
        array = shards.read_shard(index, [column.name])[0]
        rows = np.flatnonzero(~compute_null_mask(array))
        if not sequence:
            first_points += zip((rows[:2] + first_row).tolist(), column.to_numbers(array.take(rows[:2])), strict=True)
            if len(first_points) < 2:
                continue
            (row, value), (next_row, next_value) = first_points[:2]
            step, earlier_count = (next_value - value) / (next_row - row), int(row < first_row)
            if not step or step % column.unit:  # which includes NaN
                return None
            sequence = Sequence(first_row=row, last_row=row, first_value=value, step=step, value_count=earlier_count)
        if not sequence.compute_texts(rows + first_row, column, array.type).equals(to_text(array.take(rows))):
            return None
        sequence.last_row = int((rows + first_row).max(initial=sequence.last_row))
        sequence.value_count += len(rows)
    return sequence
