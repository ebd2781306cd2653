"""Tests whether some rows are associated with the values of another column. Errors occur in random rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import BoolArray, IntArray, factorize_array, to_text
from grimp_ops.detect.base import DetectionContext
from grimp_ops.statistics.grouping import find_group_argmax

# Heuristics.
_MIN_DETERMINED_ACCURACY = 0.9  # the reduction of the errors that predicting the most frequent value makes
_MIN_COVERED_FRACTION = 0.5  # of the selected rows, whose label also occurs in another row


class LabelColumns:
    """The discrete columns of a sample. Each method ignores the columns that it is given, and takes masks of rows."""

    def __init__(self, sample: pa.Table, context: DetectionContext) -> None:
        self.sample, self.names = sample, context.label_column_names
        self._codes_by_name: dict[str, IntArray] = {}

    def get_codes(self, column_name: str) -> IntArray:
        """Return the index of each cell's value, or -1 for null."""
        if column_name not in self._codes_by_name:
            self._codes_by_name[column_name] = factorize_array(to_text(self.sample[column_name]))[0]
        return self._codes_by_name[column_name]

    def iterate_other_codes(self, *column_names: str) -> Iterator[IntArray]:
        return (self.get_codes(name) for name in self.names if name not in column_names)

    def measure_concentration(self, column_names: Sequence[str], is_selected: BoolArray) -> float:
        """Return the probability that another row with the label of a selected row is selected too.

        It is the maximum over the columns. For random rows, it is about the fraction of rows that are selected.
        """
        concentration = 0.0
        for codes in self.iterate_other_codes(*column_names) if is_selected.any() else ():
            selected_codes = codes[is_selected] + 1
            selected_counts, counts = (np.bincount(side)[selected_codes] for side in (selected_codes, codes + 1))
            concentration = max(concentration, float(((selected_counts - 1) / np.maximum(counts - 1, 1)).mean()))
        return concentration

    def is_determined(self, column_name: str, is_selected: BoolArray) -> bool:
        """Return whether another column determines the values that the selected rows would have."""
        values = self.get_codes(column_name)
        is_known = ~is_selected & (values >= 0)
        for codes in self.iterate_other_codes(column_name):
            rows = np.flatnonzero(is_known & (codes >= 0))
            if np.isin(codes[is_selected], codes[rows]).mean() < _MIN_COVERED_FRACTION:
                continue
            rows = rows[np.bincount(codes[rows])[codes[rows]] > 1]
            _, first_indexes, counts = np.unique(
                codes[rows] * (values.max() + 1) + values[rows], return_index=True, return_counts=True
            )
            error_count = len(rows) - counts[find_group_argmax(codes[rows[first_indexes]], counts)].sum()
            baseline_error_count = len(rows) - np.bincount(values[rows]).max(initial=0)
            if error_count < (1 - _MIN_DETERMINED_ACCURACY) * baseline_error_count:
                return True
        return False
