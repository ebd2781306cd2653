"""The peer methods: miceforest, and LightGBM with lookups."""

from collections.abc import Callable

import lightgbm
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from grimp_ops.evaluate.baselines import EncodedTable

_MAX_CLASS_COUNT = 50  # the most frequent classes: boosting fits a tree for each class in each round
_BOOSTING_PARAMETERS = {
    "verbose": -1,
    "feature_fraction": 0.8,
    "lambda_l2": 1,
    "min_data_per_group": 10,
    "cat_smooth": 5,
}
_MAX_ROUNDS, _EARLY_STOPPING_ROUNDS, _HOLDOUT_DIVISOR = 300, 15, 7
# A lookup overrides the trees if it predicts this many held-out cells, with less than this fraction of their loss.
_MIN_LOOKUP_CELL_COUNT, _MAX_LOOKUP_LOSS_RATIO = 10, 0.9

Rows = NDArray[np.int64]
Values = NDArray[np.float64]


def impute_with_miceforest(table: pd.DataFrame) -> pd.DataFrame:
    """Run three rounds without mean matching. miceforest rejects constant columns, so those get their one value."""
    from miceforest import ImputationKernel

    matrix = EncodedTable(table)
    cells = pd.DataFrame(matrix.cells).add_prefix("c")
    varying = cells.loc[:, cells.nunique() > 1].copy()
    for name in varying.columns.intersection([f"c{column_index}" for column_index in matrix.levels]):
        varying[name] = varying[name].clip(upper=_MAX_CLASS_COUNT).astype("category")
    kernel = ImputationKernel(varying, random_state=0, mean_match_candidates=0)
    kernel.mice(3)
    return matrix.to_table(cells.fillna(kernel.complete_data().astype(float)).fillna(cells.min()).to_numpy())


def impute_with_lightgbm(table: pd.DataFrame, use_lookups: bool) -> pd.DataFrame:
    """Fit LightGBM for each column. With `use_lookups`, a lookup with a lower held-out loss overrides it."""
    matrix, random = EncodedTable(table), np.random.default_rng(0)
    filled = matrix.cells.copy()
    for target, values in enumerate(matrix.cells.T):
        empty, known = np.flatnonzero(np.isnan(values)), np.flatnonzero(~np.isnan(values))
        if not len(empty) or len(known) < 2:
            continue
        known = random.permutation(known)
        holdout_count = max(len(known) // _HOLDOUT_DIVISOR, 1)
        holdout_rows, training_rows = known[:holdout_count], known[holdout_count:]
        predict_rows = _fit_trees(matrix, target, training_rows, holdout_rows)
        filled[empty, target] = predict_rows(empty)
        for key in (
            _select_lookup_keys(matrix, target, training_rows, holdout_rows, predict_rows(holdout_rows))
            if use_lookups
            else ()
        ):
            predictions = _predict_by_lookup(matrix, key, target, known, empty)
            filled[empty, target] = np.where(np.isnan(predictions), filled[empty, target], predictions)
    return matrix.to_table(filled)


def _fit_trees(matrix: EncodedTable, target: int, training_rows: Rows, holdout_rows: Rows) -> Callable[[Rows], Values]:
    others = [column_index for column_index in range(matrix.cells.shape[1]) if column_index != target]
    inputs, labels, objective = matrix.cells[:, others], matrix.cells[:, target], {}
    if target in matrix.levels:
        classes = min(len(matrix.levels[target]), _MAX_CLASS_COUNT)
        training_rows, holdout_rows = (rows[labels[rows] < classes] for rows in (training_rows, holdout_rows))
        if classes == 1 or not len(holdout_rows):
            return lambda rows: np.zeros(len(rows))
        objective = {"objective": "binary"} if classes == 2 else {"objective": "multiclass", "num_class": classes}
    categories = [index for index, column_index in enumerate(others) if column_index in matrix.levels]
    training = lightgbm.Dataset(inputs[training_rows], labels[training_rows], categorical_feature=categories)
    booster = lightgbm.train(
        _BOOSTING_PARAMETERS | objective,
        training,
        _MAX_ROUNDS,
        valid_sets=[training.create_valid(inputs[holdout_rows], labels[holdout_rows])],
        callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)],
    )

    def predict_rows(rows: Rows) -> Values:
        output = np.asarray(booster.predict(inputs[rows]))
        if not objective:
            return output
        return (output.argmax(1) if output.ndim == 2 else output > 0.5).astype(float)

    return predict_rows


def _select_lookup_keys(
    matrix: EncodedTable, target: int, training_rows: Rows, holdout_rows: Rows, tree_predictions: Values
) -> list[int]:
    """Return the columns whose lookup has a lower loss than the trees, the lowest last."""

    def compute_loss(predictions: Values, cells: NDArray[np.bool_]) -> float:
        residuals = (predictions - matrix.cells[holdout_rows, target])[cells]
        return float(np.mean(residuals != 0 if target in matrix.levels else residuals**2))

    losses = []
    for key in range(matrix.cells.shape[1]):
        if key != target:
            predictions = _predict_by_lookup(matrix, key, target, training_rows, holdout_rows)
            is_predicted = ~np.isnan(predictions)
            if is_predicted.sum() >= _MIN_LOOKUP_CELL_COUNT and compute_loss(
                predictions, is_predicted
            ) < _MAX_LOOKUP_LOSS_RATIO * compute_loss(tree_predictions, is_predicted):
                losses.append((compute_loss(predictions, is_predicted), key))
    return [key for _, key in sorted(losses, reverse=True)]


def _predict_by_lookup(matrix: EncodedTable, key: int, target: int, source: Rows, query_rows: Rows) -> Values:
    """Return the mode or mean of `target` over the `source` rows with each query row's `key`, or NaN."""
    pairs = pd.DataFrame(matrix.cells[np.ix_(source, [key, target])], columns=["key", "target"]).dropna()
    if target in matrix.levels:
        ranked = pairs.value_counts().index.to_frame(index=False)
        predictions = ranked.groupby("key")["target"].first()
    else:
        predictions = pairs.groupby("key")["target"].mean()
    return predictions.reindex(matrix.cells[query_rows, key]).to_numpy()
