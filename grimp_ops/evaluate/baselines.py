"""The baseline imputers of the GRIMP paper: mode and mean, FD-Repair, MissForest and FunForest."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from grimp_ops.data.arrays import BoolArray, FloatArray
from grimp_ops.evaluate.metrics import is_numeric_series
from grimp_ops.spec import FD

_MAX_FEATURE_VALUE = 1e30  # scikit-learn's trees convert their input to float32

type TreeGroup = tuple[list[int], int]  # the indexes of the input columns, and the number of trees


@dataclass(frozen=True)
class ForestParameters:
    tree_count: int = 100  # MissForest's default
    max_iteration_count: int = 5
    max_class_count: int = 500  # the most frequent values of a column; each tree node stores a count for each
    max_rows_per_tree: int | None = None


class EncodedTable:
    """A table as the float matrix `cells`, with NaN for null. Categories are numbered by descending frequency."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._table = table
        self.levels = {
            index: table[name].value_counts().index
            for index, name in enumerate(table)
            if not is_numeric_series(table[name])
        }
        self.cells = np.full(table.shape, np.nan)
        for index, name in enumerate(table):
            is_known = table[name].notna().to_numpy()
            values = table[name][is_known]
            self.cells[is_known, index] = self.levels[index].get_indexer(values) if index in self.levels else values

    def to_table(self, cells: FloatArray) -> pd.DataFrame:
        columns = {}
        for index, name in enumerate(self._table):
            values = cells[:, index]
            if index in self.levels:
                values = np.array([*self.levels[index], None], object)[np.nan_to_num(values, nan=-1).astype(int)]
            columns[name] = values
        return pd.DataFrame(columns, index=self._table.index)


@np.errstate(over="ignore")  # the mean of values near 1e308 overflows, and gets no score
def impute_mode_or_mean(table: pd.DataFrame) -> pd.DataFrame:
    columns = {name: column for name, column in table.items() if column.notna().any()}
    return table.fillna(
        {name: column.mean() if is_numeric_series(column) else column.mode()[0] for name, column in columns.items()}
    )


def impute_fd_repair(table: pd.DataFrame, fds: Sequence[FD]) -> pd.DataFrame:
    """Fill each null on the right side of one of `fds` with the mode of the rows that have the same left side."""
    filled = table.copy()
    for fd in fds:
        left = list(fd.left)
        modes = table.value_counts([*left, fd.right]).index.to_frame(index=False).drop_duplicates(left)
        values = table[left].merge(modes, how="left", on=left)[fd.right].set_axis(table.index)
        filled[fd.right] = filled[fd.right].fillna(values)
    return filled


def impute_funforest(
    table: pd.DataFrame, fds: Sequence[FD] = (), parameters: ForestParameters = ForestParameters()
) -> pd.DataFrame:
    """Run MissForest (Stekhoven and Bühlmann), with half of each column's trees restricted to its `fds`."""
    encoded = EncodedTable(table)
    is_null = np.isnan(encoded.cells)
    is_category = np.isin(np.arange(table.shape[1]), list(encoded.levels))
    usable = [int(column) for column in np.argsort(is_null.sum(0)) if not is_null[:, column].all()]
    fd_columns = [{table.columns.get_loc(name) for name in (*fd.left, fd.right)} for fd in fds]
    cells = encoded.cells.clip(-_MAX_FEATURE_VALUE, _MAX_FEATURE_VALUE)
    for column in usable:
        cells[is_null[:, column], column] = 0 if is_category[column] else np.nanmean(cells[:, column])
    targets = [column for column in usable if is_null[:, column].any() and len(usable) > 1]
    previous_change = np.full(2, np.inf)
    for _ in range(parameters.max_iteration_count):
        previous_cells = cells.copy()
        for column in targets:
            groups, rows = _plan_tree_groups(column, set(usable), fd_columns, parameters.tree_count), is_null[:, column]
            cells[rows, column] = _predict_column(cells, column, rows, column in encoded.levels, groups, parameters)
        delta = np.nan_to_num(cells - previous_cells)
        change = np.array([np.count_nonzero(delta[:, is_category]), np.square(delta[:, ~is_category]).sum()])
        if (change >= previous_change).all():  # MissForest's stopping criterion
            cells = previous_cells
            break
        previous_change = change
    return encoded.to_table(np.where(is_null, cells, encoded.cells))


def _plan_tree_groups(
    column: int, usable: set[int], fd_columns: Sequence[set[int]], tree_count: int
) -> list[TreeGroup]:
    fd_inputs = [sorted(columns - {column}) for columns in fd_columns if column in columns and columns <= usable]
    groups = [(inputs, max(tree_count // 2 // len(fd_inputs), 1)) for inputs in fd_inputs]
    return [*groups, (sorted(usable - {column}), tree_count - tree_count // 2 if fd_inputs else tree_count)]


def _predict_column(
    cells: FloatArray,
    column: int,
    is_null: BoolArray,
    is_category: bool,
    groups: Sequence[TreeGroup],
    parameters: ForestParameters,
) -> FloatArray:
    is_training = ~is_null & (cells[:, column] < parameters.max_class_count) if is_category else ~is_null
    forest_class = RandomForestClassifier if is_category else RandomForestRegressor
    row_count = parameters.max_rows_per_tree and min(parameters.max_rows_per_tree, int(is_training.sum()))
    predictions = []
    for inputs, tree_count in groups:
        forest = forest_class(tree_count, max_features="sqrt", max_samples=row_count, n_jobs=-1, random_state=0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")  # normal for an identifier
            forest.fit(cells[is_training][:, inputs], cells[is_training, column])
        predictions.append((forest.predict_proba if is_category else forest.predict)(cells[is_null][:, inputs]))
    mean = np.average(predictions, axis=0, weights=[tree_count for _, tree_count in groups])
    return forest.classes_[mean.argmax(1)] if is_category else mean
