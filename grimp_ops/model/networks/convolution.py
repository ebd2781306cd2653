"""A trained round of message passing from rows to values to rows, as it is stored. Inference needs only NumPy."""

from collections.abc import Callable

import numpy as np

from grimp_ops.data.arrays import IntArray
from grimp_ops.graph.node_ids import NodeIds
from grimp_ops.model.base import Record, StoredArray
from grimp_ops.model.networks.value_sums import ValueSums, Vectors


class ValueConvolution(Record):
    """The weights of one GraphSAGE layer for each key column, and the messages that its values have received."""

    value_sums: ValueSums
    message_weights: StoredArray  # width x width
    message_bias: StoredArray
    output_weights: StoredArray  # key columns x width x width

    def compute_updates(
        self, matrix: NodeIds, original: NodeIds, compute_states: Callable[[IntArray], Vectors]
    ) -> Vectors:
        """Return what the messages add to the state of each row. `compute_states` takes indexes of `original`."""

        def compute_messages(rows: IntArray) -> Vectors:
            states = compute_states(rows).astype(np.float64)  # so that the batch size affects no stored digit
            return np.maximum(states @ self.message_weights + self.message_bias, 0).astype(np.float32)

        means = self.value_sums.compute_means(matrix, original, compute_messages).astype(np.float64)
        return np.tensordot(means, self.output_weights).astype(np.float32)
