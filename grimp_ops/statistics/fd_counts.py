"""Row counts by group and value, and the strength of a functional dependency (FD).

A group is the set of rows with one left side. A pair is a group with one value of the right side.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import (
    FloatArray,
    IntArray,
    factorize_array,
)
from grimp_ops.statistics.grouping import find_group_argmax, find_indexes, join_keys

# Heuristics for random errors.
MIN_VOTE_SIZE = 4  # rows of a group
MAX_ERROR_RATE = 0.6  # a third of the cells on both sides gives 0.56
MAX_DISPERSION = 3  # the variance of the groups' error counts, relative to the binomial
MAX_ERROR_AGREEMENT = 0.1  # the excess probability that two errors of one group are equal


def sum_counts(tables: Iterable[pa.Table], key_names: Sequence[str]) -> pa.Table:
    """Group the rows of `tables` by `key_names`, in order of first occurrence, and sum every other column."""
    table = pa.concat_tables(tables)
    count_names = [name for name in table.column_names if name not in key_names]
    sums = table.group_by(key_names, use_threads=False).aggregate([(name, "sum") for name in count_names])
    return sums.rename_columns([*key_names, *count_names])


class Agreement(NamedTuple):
    """How often rows agree on an FD's right side. Groups of one row are excluded."""

    within_group: float = 0.0  # probability that two rows of one group agree
    baseline: float = 1.0  # probability that any two rows agree
    supporting_row_count: int = 0  # rows, minus one for each group

    @property
    def strength(self) -> float:
        """The measure mu+: 0 for independent sides, and 1 for an exact FD."""
        return 1.0 if self.baseline >= 1 else max(0.0, (self.within_group - self.baseline) / (1 - self.baseline))

    @property
    def negative_log_p_bound(self) -> float:
        """The negative log of the Chernoff bound on the p-value of `within_group` for independent sides."""
        if self.within_group <= self.baseline:
            return 0.0
        observed = np.array([self.within_group, 1 - self.within_group]).clip(1e-12)
        divergence = (observed * np.log(observed / [self.baseline, 1 - self.baseline])).sum()
        return float(self.supporting_row_count * divergence)


def measure_agreement(groups: IntArray, values: IntArray, row_counts: IntArray) -> Agreement:
    """Each argument has one entry for each pair."""
    sizes = np.bincount(groups, row_counts)[groups]
    is_repeated = sizes > 1
    if not is_repeated.any():
        return Agreement()
    row_counts, sizes = row_counts[is_repeated], sizes[is_repeated]
    total, value_counts = row_counts.sum(), np.bincount(values[is_repeated], row_counts)
    return Agreement(
        within_group=float((row_counts * (row_counts - 1) / (sizes - 1)).sum() / total),
        baseline=float((value_counts * (value_counts - 1)).sum() / (total * (total - 1))),
        supporting_row_count=round(float(total - (row_counts / sizes).sum())),
    )


def has_scattered_violations(groups: IntArray, values: IntArray, row_counts: IntArray) -> bool:
    """Return whether the rows outside each group's majority look like random errors, and not like a correlation.

    Random errors take the same fraction of every group, and their values do not depend on the group.
    """
    if not len(groups):
        return False
    majority = find_group_argmax(groups, row_counts)
    sizes = np.bincount(groups, row_counts)[groups[majority]]
    is_large = sizes >= MIN_VOTE_SIZE
    sizes, error_counts = sizes[is_large], (sizes - row_counts[majority])[is_large]
    if sizes.sum() < row_counts.sum() / 3 or not 0 < (rate := error_counts.sum() / sizes.sum()) <= MAX_ERROR_RATE:
        return False
    dispersion = ((error_counts - rate * sizes) ** 2).sum() / (rate * (1 - rate) * sizes.sum())
    minority = measure_agreement(*(np.delete(array, majority) for array in (groups, values, row_counts)))
    return bool(dispersion <= MAX_DISPERSION and minority.within_group - minority.baseline <= MAX_ERROR_AGREEMENT)


class ContingencyTable:
    """Indexes `table`, which has a row for each pair: the left side's keys, the right side's key, then `row_count`."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        key_count = table.column_names.index("row_count")
        *self.left_keys, self.right_keys = (table[index].combine_chunks() for index in range(key_count))
        self.row_counts: IntArray = table["row_count"].to_numpy()
        self.groups, self.distinct_groups = factorize_array(join_keys(self.left_keys))
        self.values, self.distinct_values = factorize_array(self.right_keys)
        self.group_sizes = np.bincount(self.groups, self.row_counts)
        self.value_counts = np.bincount(self.values, self.row_counts)
        self.total_count = max(int(self.row_counts.sum()), 1)

    def __len__(self) -> int:
        return len(self.row_counts)

    @cached_property
    def minority_counts(self) -> IntArray:
        """`row_counts`, with 0 for the most frequent pair of each group."""
        counts = self.row_counts.copy()
        counts[find_group_argmax(self.groups, counts)] = 0
        return counts

    def count_rows_in_groups(self, min_size: int) -> float:
        return float(self.group_sizes[self.group_sizes >= min_size].sum())

    def locate_rows(self, keys: Sequence[pa.Array]) -> tuple[IntArray, IntArray, IntArray]:
        """Return each row's group, value and pair index, or -1. `keys` has the left side, then the right side."""
        groups = find_indexes(join_keys(keys[:-1]), self.distinct_groups)
        values = find_indexes(keys[-1], self.distinct_values)
        if not len(self):
            return groups, values, groups
        pair_codes, order = self._sorted_pair_codes
        requested = groups * len(self.distinct_values) + values
        indexes = np.searchsorted(pair_codes, requested).clip(max=len(pair_codes) - 1)
        is_found = (pair_codes[indexes] == requested) & (groups >= 0) & (values >= 0)
        return groups, values, np.where(is_found, order[indexes], -1)

    def find_replacements(self, weights: FloatArray | IntArray) -> IntArray:
        """Return, for each pair, the other pair of its group with the largest weight, or -1."""
        first = find_group_argmax(self.groups, weights)[self.groups]
        is_first = first == np.arange(len(self))
        second = find_group_argmax(self.groups, ~is_first, weights)[self.groups]
        return np.where(is_first, np.where(second == first, -1, second), first)

    @cached_property
    def _sorted_pair_codes(self) -> tuple[IntArray, IntArray]:
        pair_codes = self.groups * len(self.distinct_values) + self.values
        order = np.argsort(pair_codes)
        return pair_codes[order], order
