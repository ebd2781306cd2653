"""Flags numbers and dates that a wide gap separates from all others. A heavy tail has no such gap."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import FloatArray
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import ColumnBatch, DetectionContext, Detector, FitTable
from grimp_ops.detect.disguised_nulls import match_present_cells
from grimp_ops.detect.issues import build_issue_table
from grimp_ops.detect.state import Record

type Interval = tuple[float, float]


@dataclass(frozen=True)
class OutlierParameters:
    """All values are heuristics."""

    confidence: float = 0.5
    min_value_count: int = 12
    tail_one_in: int = 30  # each tail has one value in this many; the other values are the central range
    min_gap_ratio: float = 4  # between the distances of consecutive values from the median
    min_distance: float = 8  # from the median, in widths of the central range


PARAMETERS = OutlierParameters()


class Bounds(Record, frozen=True):
    fences: Interval | None  # a value outside them is an outlier
    inlier_range: Interval | None  # the minimum and the maximum of the other values


class OutlierDetector(Detector[dict[str, Bounds], ColumnBatch]):
    stage = "cell"
    state_type = dict[str, Bounds]

    def fit_state(self, table: FitTable, context: DetectionContext) -> dict[str, Bounds]:
        batches = [table.get_sample_batch(c, context.spec) for c in context.state.columns if c.is_continuous]
        return {batch.column.name: _fit_bounds(batch.numbers[match_present_cells(batch, context)]) for batch in batches}

    def detect_issues(
        self, batch: ColumnBatch, state: dict[str, Bounds], context: DetectionContext
    ) -> Iterator[pa.Table]:
        name, evidence = batch.column.name, "far from all other values of the column"
        if context.spec.detect.outliers and name in state and (fences := state[name].fences):
            rows = np.flatnonzero((batch.numbers < fences[0]) | (batch.numbers > fences[1]))
            yield build_issue_table(
                rows, name, IssueHandling.FLAG, IssueReason.OUTLIER, PARAMETERS.confidence, evidence
            )


def get_inlier_range(column_name: str, context: DetectionContext) -> Interval | None:
    return context.state.get_detector_state("outliers", dict[str, Bounds])[column_name].inlier_range


def _fit_bounds(numbers: FloatArray) -> Bounds:
    numbers = numbers[~np.isnan(numbers)]
    fences = _find_fences(np.sort(numbers).clip(-1e300, 1e300)) if len(numbers) >= PARAMETERS.min_value_count else None
    inliers = numbers[(numbers >= fences[0]) & (numbers <= fences[1])] if fences else numbers
    return Bounds(fences=fences, inlier_range=(inliers.min(), inliers.max()) if len(inliers) else None)


def _find_fences(ascending: FloatArray) -> Interval | None:
    tail_count = max(1, len(ascending) // PARAMETERS.tail_one_in)
    median, width = np.median(ascending), ascending[-1 - tail_count] - ascending[tail_count]

    def find_first_gap(distances: FloatArray) -> float:
        limits = np.maximum(distances * PARAMETERS.min_gap_ratio, width * PARAMETERS.min_distance)
        return float(limits[np.argmax(np.append(distances[1:] > limits[:-1], True))])

    low, high = median - ascending[tail_count::-1], ascending[-1 - tail_count :] - median
    return (median - find_first_gap(low), median + find_first_gap(high)) if width else None
