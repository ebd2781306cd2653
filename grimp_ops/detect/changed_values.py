"""Suggests values for the nulls of a group whose value has changed over time, such as a product with a new price.

The model counts all rows of a group alike, so it would fill in the old value with confidence.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, compute_null_mask, from_text, get_value_type, to_text
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import DetectionContext, Detector, FitTable, RowBatch
from grimp_ops.detect.fd_attribution import FittedFD, load_fitted_fds
from grimp_ops.detect.issues import MIN_CONFIDENT_PROBABILITY, build_issue_table
from grimp_ops.detect.state import Record
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.statistics.formulas import FittedFormula

# Heuristic probabilities that a version is the cell's value. Both are below the default `min_confidence`.
SUPPORT_INSIDE_VERSION = 0.9  # between the first and the last row that has it
SUPPORT_BETWEEN_VERSIONS = 0.5
MIN_VERSION_ROW_COUNT = 10  # of the old or the new value; heuristic: rarer values follow each other by chance


class Versions(Record, frozen=True):
    """The pairs of one FD's changed groups, by group and then by time. Times are in seconds."""

    pair_indexes: list[int]
    first_times: list[float]
    last_times: list[float]


class ChangedValueDetector(Detector[dict[int, Versions], RowBatch]):
    """The keys of the state are indexes in `load_fitted_fds`. The partition column gives the time of a row."""

    stage = "row"
    state_type = dict[int, Versions]

    def fit_state(self, table: FitTable, context: DetectionContext) -> dict[int, Versions]:
        partition = context.spec.partition
        if partition is None or not (time_column := context.state.column_by_name[partition.column]).is_temporal:
            return {}
        times = time_column.to_numbers(table.sample[partition.column])
        fds = enumerate(load_fitted_fds(context, has_rules=True))
        versions = {i: _find_versions(fd, table.sample, times) for i, fd in fds if not fd.measured.is_noisy}
        return {index: item for index, item in versions.items() if item.pair_indexes}

    def detect_issues(
        self, batch: RowBatch, state: dict[int, Versions], context: DetectionContext
    ) -> Iterator[pa.Table]:
        for index, versions in state.items():
            assert context.spec.partition
            fd, time_name = load_fitted_fds(context, has_rules=True)[index], context.spec.partition.column
            pair_indexes, groups = np.array(versions.pair_indexes), fd.locate_rows(batch.shard)[0]
            is_affected = compute_null_mask(batch.shard[fd.right]) & np.isin(groups, fd.pairs.groups[pair_indexes])
            rows = np.flatnonzero(is_affected & ~_match_solvable_rows(batch.shard, fd.right, context))
            times = context.state.column_by_name[time_name].to_numbers(batch.shard[time_name].take(rows))
            selected = _select_versions(fd.pairs.groups[pair_indexes], versions, groups[rows], times)
            first_times, last_times = np.take(versions.first_times, selected), np.take(versions.last_times, selected)
            is_inside = (first_times < times) & (times <= last_times)
            values = fd.pairs.right_keys.take(pair_indexes[selected])
            support = np.where(is_inside, SUPPORT_INSIDE_VERSION, SUPPORT_BETWEEN_VERSIONS)
            evidence = f"the {fd.right} of this {', '.join(fd.left)} has changed over time"
            build_issues = partial(build_issue_table, handling=IssueHandling.SUSPECT, reason=IssueReason.FD)
            yield build_issues(rows, fd.right, confidence=1.0, evidence=evidence, proposal=values, support=support)
            for column, is_solved, results in _solve_formulas(batch.shard.take(rows), fd.right, values, context):
                fields = {"proposal": results.filter(is_solved), "support": support[is_solved]}
                yield build_issues(rows[is_solved], column.name, confidence=1.0, evidence=evidence, **fields)


def _find_versions(fd: FittedFD, sample: pa.Table, times: FloatArray) -> Versions:
    """A group has changed if one of its valid values first occurs no earlier than another one last occurs."""
    row_pairs = fd.locate_rows(sample)[2]
    is_used = (row_pairs >= 0) & ~np.isnan(times)
    first_times, last_times = np.full(len(fd.pairs), np.inf), np.full(len(fd.pairs), -np.inf)
    np.minimum.at(first_times, row_pairs[is_used], times[is_used])
    np.maximum.at(last_times, row_pairs[is_used], times[is_used])
    pairs = np.flatnonzero(np.isfinite(first_times) & (fd.scores.error_probability < MIN_CONFIDENT_PROBABILITY))
    pairs = pairs[np.lexsort((last_times[pairs], first_times[pairs], fd.pairs.groups[pairs]))]
    earlier, later = pairs[:-1], pairs[1:]
    is_change = (fd.pairs.groups[earlier] == fd.pairs.groups[later]) & (last_times[earlier] <= first_times[later])
    is_change &= np.maximum(fd.pairs.row_counts[earlier], fd.pairs.row_counts[later]) >= MIN_VERSION_ROW_COUNT
    pairs = pairs[np.isin(fd.pairs.groups[pairs], fd.pairs.groups[later[is_change]])]
    return Versions(
        pair_indexes=pairs.tolist(), first_times=first_times[pairs].tolist(), last_times=last_times[pairs].tolist()
    )


def _select_versions(version_groups: IntArray, versions: Versions, groups: IntArray, times: FloatArray) -> IntArray:
    """Return for each row the index of the last version of its group that has begun, or else of the first."""
    distinct_times = np.unique(versions.first_times)
    stride = len(distinct_times) + 1
    codes = version_groups * stride + np.searchsorted(distinct_times, versions.first_times, "right")
    indexes = np.searchsorted(codes, groups * stride + np.searchsorted(distinct_times, times, "right"), "right") - 1
    return np.maximum(indexes, np.searchsorted(version_groups, groups))


def _solve_formulas(
    rows: pa.Table, name: str, values: pa.Array, context: DetectionContext
) -> Iterator[tuple[ColumnProfile, BoolArray, pa.Array]]:
    """Yield each column that a formula computes from `values` of the column `name`, its solved nulls, and its texts."""
    columns = context.state.column_by_name
    for formula in _list_formulas(name, context):
        numbers = {other: columns[other].to_numbers(rows[other]) for other in formula.column_names}
        numbers[name] = columns[name].to_numbers(from_text(values, get_value_type(rows[name].type)))
        for column in (columns[other] for other in formula.column_names if other != name):
            results = formula.solve_column(column, numbers).value
            texts = to_text(column.from_numbers(results, get_value_type(rows[column.name].type)))
            yield column, compute_null_mask(rows[column.name]) & ~np.isnan(results), texts


def _list_formulas(name: str, context: DetectionContext) -> list[FittedFormula]:
    return [f for f in context.state.formulas if f.holds and name in f.column_names and not f.formula.group_key]


def _match_solvable_rows(shard: pa.Table, name: str, context: DetectionContext) -> BoolArray:
    """Return the rows in which a formula gives the column `name` from the row's own cells."""
    is_solvable = np.zeros(len(shard), bool)
    for formula in _list_formulas(name, context):
        masks = [compute_null_mask(shard[other]) for other in formula.column_names if other != name]
        is_solvable |= ~np.logical_or.reduce(masks)
    return is_solvable
