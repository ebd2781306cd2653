"""Merges the copies of a row in the training sample.

A holdout cell can be read from a copy of its row, but a null cannot if the copy has the same null. Calibration on
such cells would overstate every confidence. Where rows lost their cells independently, an equal row is valid evidence.
"""

import numpy as np
import pandas as pd

from grimp_ops.data.arrays import IntArray
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, combine_hashes

# Heuristics.
_ROWS_PER_DISTINCT_ROW_RANGE = (1.02, 6)  # fewer copies do not matter, and more mean that the columns have few values
_MIN_EXPECTED_COUNT = 3  # of a column's nulls that an equal row would fill, if they were lost independently
_MAX_OBSERVED_RATIO = 0.5  # of the count of such nulls to the expected count


def merge_copied_rows(matrix: NodeIds) -> tuple[NodeIds, IntArray]:
    """Return `matrix`, with only the first of equal rows if nulls are copied too, and each row's count of copies."""
    cell_hashes = np.stack([combine_hashes([ids], index) for index, ids in enumerate(matrix)])
    row_hashes = cell_hashes.sum(0)
    _, first_rows, indexes, counts = np.unique(row_hashes, return_index=True, return_inverse=True, return_counts=True)
    min_ratio, max_ratio = _ROWS_PER_DISTINCT_ROW_RANGE
    is_copied_by_column = []
    if min_ratio * len(counts) < len(row_hashes) <= max_ratio * len(counts):
        for is_null, hashes in zip(matrix == NO_NODE, cell_hashes, strict=True):
            expected_count = is_null.sum() * (counts[indexes][~is_null] > 1).sum() / max((~is_null).sum(), 1)
            if expected_count >= _MIN_EXPECTED_COUNT:
                other_cells = pd.Index(row_hashes - hashes)
                observed_count = other_cells[is_null].isin(other_cells[~is_null]).sum()
                is_copied_by_column.append(observed_count < _MAX_OBSERVED_RATIO * expected_count)
    if not is_copied_by_column or not all(is_copied_by_column):
        return matrix, np.ones(matrix.shape[1], np.int64)
    order = np.argsort(first_rows)
    return matrix[:, first_rows[order]], counts[order]
