"""Detects rows in which the values of two columns are exchanged.

A swap leaves two values that are each rare in their own column and common in the other. Expectation-maximization
(EM) fits the rate of swaps for each pair of columns, and removes the swapped values from the columns' counts.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import FloatArray, IntArray, factorize_array, get_value_type, to_mask
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import DetectionContext, Detector, FitTable, RowBatch
from grimp_ops.detect.fd_sources import list_reported_names
from grimp_ops.detect.issues import build_issue_table, build_row_mask, has_handling
from grimp_ops.detect.label_columns import LabelColumns
from grimp_ops.detect.state import Record
from grimp_ops.statistics.grouping import convert_to_keys, find_indexes, sum_by_group, take_or_zero
from grimp_ops.statistics.text_model import describe_shapes


@dataclass(frozen=True)
class SwapParameters:
    """The `max_` counts bound the run time. The other values are heuristics."""

    max_row_count: int = 4000
    max_column_distance: int = 12  # between the indexes of the two columns
    max_pair_count: int = 40
    min_row_count: int = 50
    min_value_count: int = 6  # distinct values of both columns; two flags that exclude each other look swapped
    min_foreign_ratio: float = 3  # a foreign value is this much more probable in the other column
    min_swap_count: int = 3  # rows with two foreign values
    min_lift: float = 5  # of that count to its expectation for independent columns
    min_swap_fraction: float = 0.3  # of each column's foreign values
    initial_rate: float = 0.01
    iteration_count: int = 8
    values_per_shape: int = 100  # the values among which a new value of a shape is drawn
    unseen_shape_count: float = 0.1  # pseudo-observations
    min_confidence: float = 0.6
    max_concentration: float = 0.5  # see LabelColumns.measure_concentration; errors occur in random rows
    valid_trust: float = 0.9  # if both values are valid in both columns: below the default min_confidence
    invalid_trust: float = 0.995  # if an earlier detector reports one of the values


PARAMETERS = SwapParameters()


class ColumnSwap(Record, frozen=True):
    names: tuple[str, str]
    rate: float  # the fraction of the rows with both values


@dataclass(frozen=True)
class EncodedValues:
    """The cells of two columns, as indexes into their common distinct values and shapes."""

    values: np.ndarray  # columns x rows, or -1 for a value that the counts lack
    shapes: np.ndarray

    def compute_likelihood_ratios(self, value_counts: FloatArray, shape_counts: FloatArray) -> FloatArray:
        """Return each cell's probability in the other column, relative to its own. All arrays have two rows."""

        def compute_probabilities(side: int, column: int) -> FloatArray:
            own_count = side == column  # leave-one-out
            shapes = (take_or_zero(shape_counts[column], self.shapes[side]) - own_count).clip(
                PARAMETERS.unseen_shape_count
            )
            new_fraction = (value_counts[column].clip(max=1).sum() + 1) / (value_counts[column].sum() + 1)
            counts = (take_or_zero(value_counts[column], self.values[side]) - own_count).clip(0)
            return counts + shapes * new_fraction / PARAMETERS.values_per_shape

        return np.array([compute_probabilities(side, 1 - side) / compute_probabilities(side, side) for side in (0, 1)])


class SwapDetector(Detector[list[ColumnSwap], RowBatch]):
    """The tables `swap-<index>-values` and `swap-<index>-shapes` have the counts of each pair of columns."""

    stage = "row"
    state_type = list[ColumnSwap]

    def fit_state(self, table: FitTable, context: DetectionContext) -> list[ColumnSwap]:
        sample = table.observed_sample
        if not context.spec.detect.swaps or len(sample) < PARAMETERS.min_row_count:
            return []
        sample = sample.take(np.arange(0, len(sample), -(-len(sample) // PARAMETERS.max_row_count)))
        names = [c.name for c in context.state.columns if context.is_checked(c) and not context.is_trusted(c.name)]
        names = [name for name in names if name not in list_reported_names(context.state.fds)]
        if not names:
            return []
        keys = {name: convert_to_keys(sample[name]) for name in names}
        shapes = {name: describe_shapes(keys[name], has_magnitude=True) for name in names}
        types = [get_value_type(context.schema.field(name).type) for name in names]
        # Encoded once for all columns, because each column is in many pairs.
        factorized = [factorize_array(pa.concat_arrays(list(texts.values()))) for texts in (keys, shapes)]
        codes = np.array([codes for codes, _ in factorized]).reshape(2, len(names), len(sample))
        swaps, labels = [], LabelColumns(sample, context)
        for first in range(len(names)):
            for second in range(first + 1, min(first + PARAMETERS.max_column_distance + 1, len(names))):
                cells = codes[:, [first, second]]
                is_complete = (cells[0] >= 0).all(0)
                cells = cells.compress(is_complete, axis=2)
                is_comparable = types[first] == types[second] and cells.shape[2] >= PARAMETERS.min_row_count
                if is_comparable and (fitted := _fit_pair(cells, [texts for _, texts in factorized])):
                    swap = ColumnSwap(names=(names[first], names[second]), rate=round(fitted[0].mean(), 6))
                    is_swapped = np.zeros(len(sample), bool)
                    is_swapped[is_complete] = fitted[0] >= PARAMETERS.min_confidence
                    if labels.measure_concentration(swap.names, is_swapped) <= PARAMETERS.max_concentration:
                        swaps.append((swap, *fitted[1:]))
        swaps = sorted(swaps, key=lambda fitted: -fitted[0].rate)[: PARAMETERS.max_pair_count]
        for index, (_, value_counts, shape_counts) in enumerate(swaps):
            context.state.set_table(f"swap-{index}-values", value_counts)
            context.state.set_table(f"swap-{index}-shapes", shape_counts)
        return [swap for swap, *_ in swaps]

    def detect_issues(self, batch: RowBatch, state: list[ColumnSwap], context: DetectionContext) -> Iterator[pa.Table]:
        row_count, names = len(batch.shard), {name for swap in state for name in swap.names}
        keys = {name: convert_to_keys(batch.shard[name]) for name in names}
        shapes = {name: describe_shapes(keys[name], has_magnitude=True) for name in names}
        odds = [_compute_odds(index, swap, keys, shapes, context) for index, swap in enumerate(state)]
        # Swaps that share a cell exclude each other.
        total_odds = {
            name: sum(one for one, swap in zip(odds, state, strict=True) if name in swap.names) for name in names
        }
        is_reported = {
            name: build_row_mask(issues, ~has_handling(issues, IssueHandling.FLAG), row_count)
            for name, issues in batch.issues.items()
            if name in names
        }
        for swap, swap_odds in zip(state, odds, strict=True):
            first, second = swap.names
            trust = np.where(is_reported[first] | is_reported[second], PARAMETERS.invalid_trust, PARAMETERS.valid_trust)
            confidence = trust * swap_odds / (1 + total_odds[first] + total_odds[second] - swap_odds)
            rows = np.flatnonzero(confidence >= PARAMETERS.min_confidence)
            for name, other in ((first, second), (second, first)):
                issues = batch.issues[name]
                is_replaced = np.isin(issues["row"].to_numpy(), rows) & ~has_handling(issues, IssueHandling.INVALID)
                batch.issues[name] = issues.filter(~is_replaced)
                evidence, proposals = f"exchanged with {other}", keys[other].take(rows)
                yield build_issue_table(
                    rows, name, IssueHandling.SUSPECT, IssueReason.SWAP, confidence[rows], evidence, proposals
                )


def _fit_pair(cells: IntArray, texts: list[pa.Array]) -> tuple[FloatArray, pa.Table, pa.Table] | None:
    """Return each row's probability of a swap, with the counts of values and of shapes.

    `cells` is (values, shapes) x columns x rows, and holds indexes into the values and the shapes in `texts`.
    """
    factorized = [pd.factorize(indexes.ravel()) for indexes in cells]
    encoded = EncodedValues(*(codes.reshape(2, -1) for codes, _ in factorized))
    is_swapped, rate = np.zeros(cells.shape[2]), PARAMETERS.initial_rate
    for iteration in range(PARAMETERS.iteration_count):
        weights = np.concatenate([1 - is_swapped, is_swapped])
        counts = [
            np.array([sum_by_group(codes, side_weights, len(distinct)) for side_weights in (weights, 1 - weights)])
            for codes, distinct in factorized
        ]
        ratios = encoded.compute_likelihood_ratios(*counts)
        if not iteration and not (len(factorized[0][1]) >= PARAMETERS.min_value_count and _has_paired_values(ratios)):
            return None
        is_swapped = 1 - 1 / (1 + _convert_to_odds(ratios, rate))
        rate = float(is_swapped.mean())
    if is_swapped.max() < PARAMETERS.min_confidence:
        return None
    value_counts, shape_counts = (
        pa.table({"text": all_texts.take(distinct), "first": first.round(6), "second": second.round(6)})
        for all_texts, (_, distinct), (first, second) in zip(texts, factorized, counts, strict=True)
    )
    return is_swapped, value_counts, shape_counts


def _compute_odds(
    index: int, swap: ColumnSwap, keys: dict[str, pa.Array], shapes: dict[str, pa.Array], context: DetectionContext
) -> FloatArray:
    codes, counts = [], []
    for texts, suffix in ((keys, "values"), (shapes, "shapes")):
        table = context.state.get_table(f"swap-{index}-{suffix}")
        codes.append(np.array([find_indexes(texts[name], table["text"].combine_chunks()) for name in swap.names]))
        counts.append(np.array([table["first"].to_numpy(), table["second"].to_numpy()]))
    is_distinct = to_mask(pc.not_equal(*(keys[name] for name in swap.names)))
    return is_distinct * _convert_to_odds(EncodedValues(*codes).compute_likelihood_ratios(*counts), swap.rate)


def _convert_to_odds(ratios: FloatArray, rate: float) -> FloatArray:
    return (ratios.min(0) > 1) * ratios.prod(0) * rate / (1 - rate)


def _has_paired_values(ratios: FloatArray) -> bool:
    """Return whether foreign values occur in pairs. In columns with a common domain, they occur independently."""
    is_foreign = ratios >= PARAMETERS.min_foreign_ratio
    counts, pair_count = is_foreign.sum(1), is_foreign.all(0).sum()
    chance_count = counts.prod() / ratios.shape[1]
    limits = PARAMETERS.min_swap_count, PARAMETERS.min_lift * chance_count, PARAMETERS.min_swap_fraction * counts.max()
    return bool(pair_count >= max(limits))
