"""Statistics of a row's neighbors, which are the other rows with an equal group key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp
from numpy.typing import NDArray

from grimp_ops.data.arrays import FloatArray, IntArray
from grimp_ops.graph.node_ids import (
    NO_NODE,
    NodeIds,
    combine_hashes,
    combine_node_ids,
    decode_numbers,
    encode_numbers,
    find_id_indexes,
)

type IdsByColumn = NodeIds | Mapping[int, NodeIds]
type GroupKey = tuple[GroupKeyColumn, ...]

_ANY_VALUE = np.uint64(1)  # the id that is counted for every non-null cell where only the mean is needed
_FIXED_POINT_SCALE = 2.0**20  # integer sums do not depend on their order, and so not on sharding
_MAX_VALUES_PER_GROUP = 16  # candidates for a prediction; bounds the time of ranking


@dataclass(frozen=True)
class GroupKeyColumn:
    """Groups rows by a column's values, or by bins of `bin_width` if that is not zero."""

    column_index: int
    bin_width: float

    def compute_ids(self, matrix: IdsByColumn) -> NodeIds:
        ids = matrix[self.column_index]
        with np.errstate(all="ignore"):
            return encode_numbers(np.floor(decode_numbers(ids) / self.bin_width)) if self.bin_width else ids


def compute_group_ids(group_keys: Sequence[GroupKey], matrix: IdsByColumn, row_count: int) -> NodeIds:
    """Return group keys x rows. A key's index salts its ids, so one table holds the counts of all keys.

    An empty key has no groups.
    """
    compute_part_ids, ids = (
        cache(lambda part: part.compute_ids(matrix)),
        np.zeros((len(group_keys), row_count), np.uint64),
    )
    for salt, key in enumerate(group_keys):
        if key:
            ids[salt] = combine_node_ids(list(map(compute_part_ids, key)), salt)
    return ids


def create_empty_counts(has_moments: bool) -> pa.Table:
    """Return a table with the schema of `GroupCounter.count_groups`."""
    sum_names = ["count", "total", "squares"] if has_moments else ["count"]
    return pa.schema({"node": pa.uint64(), "value": pa.uint64()} | dict.fromkeys(sum_names, pa.int64())).empty_table()


class GroupCounter:
    """Counts the values of one target column by group, in the rows of one shard."""

    def __init__(self, matrix: IdsByColumn, target: NodeIds, z_scores: FloatArray | None) -> None:
        """`z_scores` is a standardized numeric target."""
        self._values = pd.factorize(target)
        self._presence = (target != NO_NODE).astype(np.int64), np.array([NO_NODE, _ANY_VALUE])
        moments = {} if z_scores is None else {"total": z_scores, "squares": z_scores * z_scores}
        self._moments = {name: _convert_to_fixed_point(moment) for name, moment in moments.items()}
        self._factorize_part = cache(lambda part: pd.factorize(part.compute_ids(matrix)))

    def count_groups(self, group_key: GroupKey, salt: int, counts_values: bool) -> pa.Table:
        """Return the sums by node and value. Without `counts_values`, only null and non-null cells are told apart."""
        parts = [*map(self._factorize_part, group_key), self._values if counts_values else self._presence]
        entries, entry_count = parts[0][0], len(parts[0][1])
        for codes, ids in parts[1:]:
            entries, entry_count = entries * len(ids) + codes, entry_count * len(ids)
            if entry_count > len(entries):
                entries, distinct_entries = pd.factorize(entries)
                entry_count = len(distinct_entries)
        rows = np.full(entry_count, -1)
        rows[entries] = np.arange(len(entries))
        used = np.flatnonzero(rows >= 0)
        *key_ids, values = (ids[codes[rows[used]]] for codes, ids in parts)
        nodes = combine_node_ids(key_ids, salt)
        used = used[has_group := nodes != NO_NODE]
        fields = {"node": nodes[has_group], "value": values[has_group], "count": np.bincount(entries)[used]}
        for name, moment in self._moments.items():
            np.add.at(sums := np.zeros(entry_count, np.int64), entries, moment)
            fields[name] = sums[used]
        return pa.table(fields)


@dataclass(frozen=True)
class NeighborStatistics:
    """Leave-one-out statistics of the target column. Each array is group keys x cells."""

    group_index: IntArray  # in the `NeighborCountIndex`, or -1
    own_count: IntArray  # how often the counts include the cell's own value: once for each copy of its row
    support: FloatArray  # neighbors with a non-null target
    matching_count: FloatArray  # neighbors with the cell's own value
    purity: FloatArray  # the probability that two neighbors have the same value
    null_count: FloatArray  # rows of the group with a null target
    mean: FloatArray
    std: FloatArray


class TopValues(NamedTuple):
    """Each group's largest counts, as a matrix whose rows one product combines into a mixture of values."""

    values: pd.Index  # of the matrix's columns
    class_indexes: IntArray  # in `values`
    group_count: int
    matrix: sp.csr_array  # a row for each group, and then the identity matrix


class NeighborCountIndex:
    """The summed counts of one target column, indexed by group id."""

    def __init__(self, counts: pa.Table, class_ids: NodeIds) -> None:
        """`class_ids` are values that a mixture may have although no group does."""
        self._class_ids = class_ids
        self._values = counts["value"].to_numpy()
        group_indexes, group_ids = pd.factorize(counts["node"].to_numpy())
        self._group_indexes, self._group_ids = group_indexes.astype(np.int32), pd.Index(group_ids)
        row_counts = counts["count"].to_numpy()
        self._value_counts = row_counts * (self._values > _ANY_VALUE)
        self._null_counts = self._sum_by_group(row_counts * (self._values == NO_NODE))
        self._support = self._sum_by_group(row_counts) - self._null_counts
        self._equal_pair_counts = self._sum_by_group(self._value_counts * (self._value_counts - 1.0))
        self._moments = [self._sum_by_group(field.to_numpy()) for field in counts.columns[3:]]

    def compute_statistics(
        self, group_ids: NodeIds, own_counts: IntArray, target: NodeIds, z_scores: FloatArray | None
    ) -> NeighborStatistics:
        """Subtract each cell's own value, given by `target` and `z_scores`, `own_counts` times."""
        indexes = self._group_ids.get_indexer(group_ids.ravel()).reshape(group_ids.shape)
        own_counts = own_counts * ((indexes >= 0) & (target != NO_NODE)).astype(np.int64)
        is_counted = own_counts > 0
        support = np.maximum(self._support[indexes] - own_counts, 0)
        matching = np.zeros(group_ids.shape)
        if is_counted.any():
            cells = combine_hashes([group_ids[is_counted], np.broadcast_to(target, group_ids.shape)[is_counted]])
            value_counts = self._get_value_counts(cells)
            matching[is_counted] = np.maximum(value_counts - own_counts[is_counted], 0)
        own_pair_counts = own_counts * (2 * matching + own_counts - 1)
        purity = (self._equal_pair_counts[indexes] - own_pair_counts) / np.maximum(support * (support - 1), 1)
        mean = std = np.zeros(group_ids.shape)
        if z_scores is not None:
            divisor = np.maximum(support, 1) * _FIXED_POINT_SCALE
            mean = (self._moments[0][indexes] - own_counts * _convert_to_fixed_point(z_scores)) / divisor
            squares = (self._moments[1][indexes] - own_counts * _convert_to_fixed_point(z_scores * z_scores)) / divisor
            std = np.sqrt(np.maximum(squares - mean * mean, 0))
        return NeighborStatistics(indexes, own_counts, support, matching, purity, self._null_counts[indexes], mean, std)

    @cached_property
    def top_values(self) -> TopValues:
        entries = np.flatnonzero(self._value_counts)
        value_indexes, values = pd.factorize(np.concatenate([self._values[entries], self._class_ids]), sort=True)
        value_indexes, class_indexes = np.split(value_indexes, [len(entries)])
        groups, counts = self._group_indexes[entries], self._value_counts[entries]
        overflow = np.flatnonzero(np.bincount(groups)[groups] > _MAX_VALUES_PER_GROUP)
        overflow = overflow[np.lexsort((value_indexes[overflow], -counts[overflow], groups[overflow]))]
        ranks = np.arange(len(overflow)) - np.searchsorted(groups[overflow], groups[overflow])
        is_top = np.ones(len(entries), bool)
        is_top[overflow[ranks >= _MAX_VALUES_PER_GROUP]] = False
        shape = (len(self._group_ids), len(values))
        matrix = sp.csr_array((counts[is_top].astype(float), (groups[is_top], value_indexes[is_top])), shape)
        matrix = sp.vstack([matrix, sp.eye_array(len(values), format="csr")], format="csr")
        return TopValues(pd.Index(values), class_indexes, len(self._group_ids), matrix)

    def _get_value_counts(self, entry_hashes: NodeIds) -> IntArray:
        entries = combine_hashes([self._group_ids.to_numpy()[self._group_indexes], self._values])
        indexes = find_id_indexes(entries, entry_hashes)
        return self._value_counts[indexes] * (indexes >= 0)

    def _sum_by_group(self, weights: NDArray) -> NDArray:
        """The extra last entry is zero, so the index -1 of an unknown group reads zero."""
        return np.bincount(self._group_indexes, weights, len(self._group_ids) + 1)


def _convert_to_fixed_point(values: FloatArray) -> IntArray:
    return np.rint(values * _FIXED_POINT_SCALE).astype(np.int64)
