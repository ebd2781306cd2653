"""The message passing of a format 1 model: the mean of a fixed random projection of a value's other rows.

Only its inference exists, so that such a model gives the same answers.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from grimp_ops.graph.node_ids import NO_NODE, NodeIds, combine_hashes
from grimp_ops.model.base import Record, StoredArray
from grimp_ops.model.encoding import ColumnEncoder
from grimp_ops.model.networks.value_sums import ValueSums

_MAX_Z_SCORE = 3


class FixedMessages(Record):
    value_sums: ValueSums
    projection: StoredArray  # random vectors for values and for numeric columns
    row_mean: StoredArray

    def compute_means(
        self, matrix: NodeIds, original: NodeIds, encoders: Sequence[ColumnEncoder]
    ) -> NDArray[np.float32]:
        """Return rows x key columns x features. `original` is `matrix` before any cell was hidden or filled."""

        def project_rows(rows: NDArray[np.int64]) -> NDArray[np.float32]:
            vectors, size = np.zeros((len(rows), len(self.row_mean)), np.float32), len(self.projection)
            for index, (ids, encoder) in enumerate(zip(original[:, rows], encoders, strict=True)):
                if encoder.scaler:
                    z_scores = encoder.scaler.standardize_ids(ids).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)
                    vectors += z_scores[:, None] * self.projection[index % size]
                else:
                    vectors += (
                        self.projection[combine_hashes([ids], index) % np.uint64(size)] * (ids != NO_NODE)[:, None]
                    )
            return vectors - self.row_mean

        return self.value_sums.compute_means(matrix, original, project_rows)
