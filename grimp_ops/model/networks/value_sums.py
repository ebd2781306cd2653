"""The messages that value nodes have received from their rows, from which inference leaves a row's own edge out."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from grimp_ops.data.arrays import IntArray
from grimp_ops.graph.node_ids import NodeIds, combine_hashes
from grimp_ops.model.base import Record, StoredArray

type Vectors = NDArray[np.float32]


class ValueSums(Record):
    """Each list has an entry for each key column."""

    column_indexes: list[int]
    node_ids: list[StoredArray]
    sums: list[StoredArray]  # nodes x (the message, then the row count); a last row of zeros serves unknown values
    row_hashes: StoredArray  # of the rows that are in the sums, sorted

    @cached_property
    def _node_indexes(self) -> list[pd.Index]:
        return [pd.Index(ids) for ids in self.node_ids]

    def compute_means(
        self, matrix: NodeIds, original: NodeIds, compute_messages: Callable[[IntArray], Vectors]
    ) -> Vectors:
        """Return rows x key columns x features: the mean message of each value's other rows, shrunk by one row.

        `original` is `matrix` before any cell was hidden or filled. `compute_messages` takes indexes of its rows.
        """
        hashes = combine_hashes(original)
        rows = np.flatnonzero(
            self.row_hashes[np.searchsorted(self.row_hashes, hashes) % len(self.row_hashes)] == hashes
        )
        own_messages = np.column_stack([compute_messages(rows), np.ones(len(rows), np.float32)])
        means = []
        for index, node_index, node_sums in zip(self.column_indexes, self._node_indexes, self.sums, strict=True):
            node_indexes = node_index.get_indexer(matrix[index])
            sums = node_sums[node_indexes]
            sums[rows] -= own_messages * ((original[index] == matrix[index]) & (node_indexes >= 0))[rows, None]
            means.append(sums[:, :-1] / (sums[:, -1:] + 1).clip(1))
        return np.stack(means, 1)
