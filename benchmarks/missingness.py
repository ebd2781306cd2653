"""Missingness patterns and typo injection for the experiments."""

import string

import numpy as np
import pandas as pd

from grimp_ops.evaluate.metrics import is_numeric_series, sample_holdout_mask


def hide_by_previous_column(table: pd.DataFrame, rate: float, seed: int) -> pd.DataFrame:
    """Hide cells with a probability that grows with the previous column's value (MAR; that value may be hidden too)."""
    return _hide_by_rank(table, np.roll(_compute_ranks(table), 1, axis=1), rate, seed)


def hide_by_value(table: pd.DataFrame, rate: float, seed: int) -> pd.DataFrame:
    """Hide high numbers and rare categories most often (MNAR)."""
    return _hide_by_rank(table, _compute_ranks(table), rate, seed)


PATTERNS = {
    "at random": sample_holdout_mask,
    "by another column": hide_by_previous_column,
    "by own value": hide_by_value,
}


def add_typos(table: pd.DataFrame, rate: float, seed: int) -> pd.DataFrame:
    """Insert a random letter into the fraction `rate` of the text cells."""
    random, corrupted = np.random.default_rng(seed), table.copy()

    def insert_letter(text: str) -> str:
        index = random.integers(len(text) + 1)
        return text[:index] + random.choice(list(string.ascii_lowercase)) + text[index:]

    for name in table:
        if pd.api.types.infer_dtype(table[name]) == "string":
            cells = table[name].notna() & (random.random(len(table)) < rate)
            corrupted.loc[cells, name] = table[name][cells].map(insert_letter)
    return corrupted


def _compute_ranks(table: pd.DataFrame) -> np.ndarray:
    """Return each cell's rank in its column, from 0 to 1, with a mean of 0.5."""
    ranks = []
    for _, column in table.items():
        codes = column.value_counts().index.get_indexer(column)
        magnitude = column if is_numeric_series(column) else pd.Series(codes).where(codes >= 0)
        ranks.append(((magnitude.rank() - 0.5) / magnitude.count()).to_numpy(float, na_value=0.5))
    return np.column_stack(ranks)


def _hide_by_rank(table: pd.DataFrame, ranks: np.ndarray, rate: float, seed: int) -> pd.DataFrame:
    return table.notna() & (np.random.default_rng(seed).random(table.shape) < 2 * rate * ranks)
