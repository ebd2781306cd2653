"""Imputation metrics, and the frequency statistics of section 5 of the GRIMP paper.

Tables are DataFrames. A numeric column is a quantity, and every other column is categorical.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy import stats

from grimp_ops.data.arrays import BoolArray, FloatArray

_FREQUENT_VALUE_QUANTILE = 0.9  # of the value counts; from the paper
_FREQUENCY_BIN_EDGES = (1.0, 0.3, 0.1, 0.01, 0.0)  # fractions of the rows


class FrequencyStatistics(BaseModel):
    """Statistics of a column's value counts. `skew` and `kurtosis` are None if all counts are equal."""

    skew: float | None
    kurtosis: float | None
    f_plus: float | None  # the fraction of rows that hold a frequent value
    n_plus: float | None  # the number of frequent values


class FrequencyBin(BaseModel):
    """The hidden cells whose true value has a relative frequency in the interval (`above`, `up_to`]."""

    above: float
    up_to: float
    cells: int
    expected: float  # the paper's expected error rate: 1 minus the value's frequency
    errors: dict[str, float]  # the error rate by method


def is_numeric_series(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def sample_holdout_mask(table: pd.DataFrame, fraction: float, seed: int = 0) -> pd.DataFrame:
    """Select each non-null cell of `table` with the probability `fraction`."""
    return table.notna() & (np.random.default_rng(seed).random(table.shape) < fraction)


def compute_match_mask(truth: pd.Series, predicted: pd.Series) -> BoolArray:
    """Return which values of `predicted` equal those of `truth`. A null prediction does not match."""
    return truth.to_numpy(object) == predicted.to_numpy(object, na_value=None)


@np.errstate(over="ignore", invalid="ignore")  # values near 1e308 overflow, and give None
def compute_nrmse(truth: pd.Series, predicted: pd.Series, hidden: pd.Series) -> float | None:
    """Return the RMSE on the `hidden` cells, divided by the standard deviation of `truth`.

    A null prediction counts as the mean of the other cells.
    """
    deviation = truth.std()
    if not hidden.any() or not deviation > 0:
        return None
    values = predicted[hidden].to_numpy(float, na_value=truth[~hidden].mean())
    if (truth.dropna() % 1 == 0).all():
        values = values.round()  # no method gains from a fractional prediction of an integer
    error = np.sqrt(np.mean(np.square((truth[hidden].to_numpy(float) - values) / deviation)))
    return float(error) if np.isfinite(error) else None


def compute_frequency_statistics(column: pd.Series) -> FrequencyStatistics:
    counts = column.value_counts().to_numpy(float)
    if not len(counts):
        return FrequencyStatistics(skew=None, kurtosis=None, f_plus=None, n_plus=None)
    frequent_counts, has_variance = counts[counts > np.quantile(counts, _FREQUENT_VALUE_QUANTILE)], np.ptp(counts) > 0
    return FrequencyStatistics(
        skew=stats.skew(counts) if has_variance else None,
        kurtosis=stats.kurtosis(counts) if has_variance else None,
        f_plus=frequent_counts.sum() / counts.sum(),
        n_plus=len(frequent_counts),
    )


def average_frequency_statistics(statistics: Iterable[FrequencyStatistics]) -> FrequencyStatistics:
    means = pd.DataFrame(map(dict, statistics), columns=list(FrequencyStatistics.model_fields), dtype=float).mean()
    return FrequencyStatistics(**{name: None if np.isnan(mean) else mean for name, mean in means.items()})


def bin_errors_by_frequency(frequencies: FloatArray, matches_by_method: Mapping[str, BoolArray]) -> list[FrequencyBin]:
    """Return error rates by bin. `frequencies` holds the relative frequency of each hidden cell's true value."""
    bins = []
    for up_to, above in pairwise(_FREQUENCY_BIN_EDGES):
        in_bin = (frequencies > above) & (frequencies <= up_to)
        if in_bin.any():
            errors = {method: float(1 - matches[in_bin].mean()) for method, matches in matches_by_method.items()}
            expected, cell_count = 1 - frequencies[in_bin].mean(), int(in_bin.sum())
            bins.append(FrequencyBin(above=above, up_to=up_to, cells=cell_count, expected=expected, errors=errors))
    return bins
