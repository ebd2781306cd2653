"""A mixture of "the value is right" and several error channels, fitted by expectation-maximization (EM)."""

import numpy as np

from grimp_ops.data.arrays import FloatArray, IntArray

ITERATION_COUNT = 30
INITIAL_RATE = 0.01
MAX_RATE = 0.25  # of one channel
MIN_GAIN = 10.0  # nats of log likelihood for a channel to exist; chance exceeds it with a probability below 1e-5
# Edges of the bins of a residual's magnitude, in decades.
RESIDUAL_EDGES = np.concatenate([[0], np.geomspace(1e-3, 0.1, 9)[:-1], np.geomspace(0.1, 12.8, 29)])


def fit_channel_rates(likelihood_ratios: FloatArray) -> FloatArray:
    """Return the rate of each channel, or 0 if it is not significant.

    `likelihood_ratios` has, by cell and channel, P(value | an error of the channel) / P(value | no error).
    """
    cell_count, ratios = len(likelihood_ratios), likelihood_ratios[likelihood_ratios.any(1)]
    rates = np.full(ratios.shape[1], INITIAL_RATE)
    for _ in range(ITERATION_COUNT):
        rates = (rates * (ratios / (1 + ratios @ rates)[:, None]).sum(0) / max(cell_count, 1)).clip(max=MAX_RATE)
    # The largest term is omitted, so that one cell is never evidence for its own channel.
    gains = -np.log1p(-ratios * rates / (1 + ratios @ rates)[:, None] * (1 - 1e-12))
    return rates * (gains.sum(0) - gains.max(0, initial=0) - cell_count * rates >= MIN_GAIN)


def fit_residual_density(residuals: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the most likely density that falls with the distance from 0, by sign and bin (Grenander's estimator).

    Errors by a constant factor form a second mode, which such a density cannot follow.
    """
    widths, (signs, bins) = np.diff(RESIDUAL_EDGES), _find_bins(residuals)
    counts = np.tile(widths / widths.sum(), (2, 1))  # one pseudo-observation on each side
    np.add.at(counts, (signs, bins), weights)
    return np.array([_fit_decreasing_density(row, widths) for row in counts / counts.sum()])


def evaluate_residual_density(density: FloatArray, residuals: FloatArray) -> FloatArray:
    return density[_find_bins(residuals)]


def _fit_decreasing_density(masses: FloatArray, widths: FloatArray) -> FloatArray:
    """Return the isotonic regression by its min-max formula. The import of `scipy.optimize` would slow every run."""
    is_inside = np.triu(np.ones((len(widths), len(widths)), bool))
    with np.errstate(invalid="ignore"):
        means = (is_inside * masses).cumsum(1) / (is_inside * widths).cumsum(1)  # by first bin and last bin
    return np.array([means[: index + 1, index:].max(1).min() for index in range(len(widths))])


def _find_bins(residuals: FloatArray) -> tuple[IntArray, IntArray]:
    return (residuals > 0).astype(int), np.searchsorted(RESIDUAL_EDGES[1:-1], np.abs(residuals))
