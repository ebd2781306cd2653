"""Flags the cells that violate an order between columns, such as `ordered_at <= shipped_at`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import DetectionContext, Detector, FitTable, RowBatch
from grimp_ops.detect.issues import MIN_ISSUE_PROBABILITY, build_issue_table, build_row_mask, has_handling
from grimp_ops.statistics.column_orders import ColumnOrder, discover_orders

# Heuristics. Amounts often have an order only by their typical sizes, so a violation must be rare and chance frequent.
MIN_NUMBER_STRENGTH = 0.99
MIN_NUMBER_CHANCE_RATE = 0.25  # the fraction of the rows that would violate the order if the columns were independent
ERROR_PROBABILITY = 0.9  # that a violating row has an error


class OrderDetector(Detector[list[ColumnOrder], RowBatch]):
    """An order does not tell the correct value. A later detector may repair the cell as a swap or a slip."""

    stage = "row"
    state_type = list[ColumnOrder]

    def fit_state(self, table: FitTable, context: DetectionContext) -> list[ColumnOrder]:
        if not context.spec.detect.orders:
            return []
        columns, random = [column for column in context.state.columns if column.is_continuous], np.random.default_rng(0)
        numbers = {column.name: column.to_numbers(table.sample[column.name]) for column in columns}

        def is_constraint(order: ColumnOrder) -> bool:
            if context.state.column_by_name[order.lower].is_temporal:
                return True
            is_chance_violation = numbers[order.lower] > random.permutation(numbers[order.upper])
            return order.strength >= MIN_NUMBER_STRENGTH and float(is_chance_violation.mean()) >= MIN_NUMBER_CHANCE_RATE

        return list(filter(is_constraint, discover_orders(numbers, columns)))

    def detect_issues(self, batch: RowBatch, state: list[ColumnOrder], context: DetectionContext) -> Iterator[pa.Table]:
        numbers, row_count = {}, len(batch.shard)
        for name in {name for order in state for name in (order.lower, order.upper)}:
            issues = batch.issues[name]
            is_explained = build_row_mask(issues, ~has_handling(issues, IssueHandling.FLAG), row_count)
            numbers[name] = np.where(
                is_explained, np.nan, context.state.column_by_name[name].to_numbers(batch.shard[name])
            )
        violations = [(order, np.flatnonzero(order.find_violations(numbers))) for order in state]
        # The cell that is in more violations, or that is an outlier too, is the error.
        counts = {name: np.bincount(batch.issues[name]["row"].to_numpy(), minlength=row_count) for name in numbers}
        for order, rows in violations:
            counts[order.lower][rows] += 1
            counts[order.upper][rows] += 1
        for order, rows in violations:
            names = [name for name in (order.lower, order.upper) if not context.is_trusted(name)]
            evidence = f"{order} in {order.strength:.1%} of the rows"
            for name in names:
                odds = [np.exp2(counts[other][rows] - counts[name][rows]) for other in names]
                confidence = ERROR_PROBABILITY / np.sum(odds, 0)
                issues = build_issue_table(rows, name, IssueHandling.FLAG, IssueReason.ORDER, confidence, evidence)
                yield issues.filter(confidence >= MIN_ISSUE_PROBABILITY)
