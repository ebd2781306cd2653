"""Fits the model's probabilities and error estimates to its results on holdout cells."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logit

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.graph.neighbor_counts import NeighborStatistics
from grimp_ops.model.base import INTERVAL_COVERAGE, Record, StoredArray
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec.tolerance import Tolerance

_MIN_POOLED_RESIDUAL_COUNT = 9  # the fewest for which a conformal 90% quantile exists
_FLOAT_TOLERANCE = 1e-9  # relative; the error of arithmetic on numbers that are not rounded
# Heuristics.
_MIN_COLUMN_RESIDUAL_COUNT = 40  # with fewer, a column uses the pooled interval
_PRIOR_PRECISIONS = (20.0, 6.0, 6.0)  # of the slope, the offset and the distance's slope, for a candidate
_DISTANCE_RANGE = (0.01, 1.0)  # standard deviations; a distance outside it is no further evidence
_ESTIMATE_PRIOR_PRECISIONS = (4.0, 0.5, 1.0)  # the same for an estimate, whose raw probability is a rough approximation
_FORMULA_PRIOR_PRECISIONS = (1e6, 0.5, 1.0)  # all formulas have one raw probability, so only the offset is fitted
_RAW_FORMULA_PROBABILITY = 0.995  # of a formula whose residuals are explained by rounding
_DECLARED_FD_TEST_COUNT = 50  # cells; the evidence that a declaration is worth
_MAX_RIVAL_RATIO = 0.2  # of the second candidate's raw probability to the first's; more suggests that lookups disagree
_MIN_RIVAL_PROBABILITY = 0.9  # of an exact lookup, for it to contradict another
_MIN_SLOPE = 0.05
_MIN_PROBABILITY = 1e-4  # keeps the log-odds finite
_NEWTON_STEP_COUNT = 14


class PlattScaling(Record):
    """A linear map from raw to calibrated log-odds, with the posterior covariance of its coefficients.

    `distances` are those of candidate numbers from the network's mean, in standard deviations: agreement is evidence.
    """

    slope: float = 1.0
    offset: float = 0.0
    distance_slope: float = 0.0  # of the logarithm
    covariance: tuple[tuple[float, ...], ...] = ((0, 0, 0),) * 3

    @property
    def _coefficients(self) -> FloatArray:
        return np.array([self.slope, self.offset, self.distance_slope])

    def fit_posterior(
        self, raw: FloatArray, is_right: BoolArray, precisions: Sequence[float], distances: FloatArray | float = 1
    ) -> Self:
        """Fit a logistic regression with a Gaussian prior around this line, in damped Newton steps."""
        x, prior, precision = _build_features(raw, distances), self._coefficients, np.diag(precisions)
        line = prior.copy()
        for _ in range(_NEWTON_STEP_COUNT):
            p = expit(x @ line)
            covariance = np.linalg.inv((x.T * (p * (1 - p))) @ x + precision)
            step = covariance @ (x.T @ (is_right - p) - precision @ (line - prior))
            line += step / max(1, np.abs(step).max())
        return type(self)(
            slope=max(line[0], _MIN_SLOPE), offset=line[1], distance_slope=line[2], covariance=covariance.tolist()
        )

    def calibrate_probabilities(self, raw: FloatArray, distances: FloatArray | float = 1) -> FloatArray:
        """Average over the posterior by the probit approximation, so few holdout cells give less confidence."""
        x = _build_features(raw, distances)
        variances = (x @ np.array(self.covariance) * x).sum(1)
        return expit(x @ self._coefficients / np.sqrt(1 + np.pi * variances / 8))


def compute_max_distances(
    reference: FloatArray, is_computed: BoolArray, column: ColumnProfile, tolerance: Tolerance
) -> FloatArray:
    """Return the distances from `reference` within which a number counts as equal to it.

    A decimal that a formula computes, as `is_computed` marks, may be off by one unit of rounding.
    """
    allowed = tolerance.absolute + tolerance.relative * np.abs(reference)
    if not column.unit:
        return allowed + _FLOAT_TOLERANCE * np.abs(reference)
    is_rounded = is_computed & (not column.is_temporal) & (column.unit < 1)
    return (np.maximum(np.floor((allowed / column.unit).round(6)), is_rounded) + 0.5) * column.unit


class Estimates(NamedTuple):
    """Numbers or dates, in the column's unit."""

    value: FloatArray
    mean: FloatArray
    error: FloatArray  # the expected error of `mean`: zero for an exact formula, and NaN where it is unknown

    def compute_raw_probabilities(self, column: ColumnProfile, tolerance: Tolerance) -> FloatArray:
        """Return the mass within `tolerance` of `value`, of a t distribution with two degrees of freedom."""
        distances = compute_max_distances(self.value, self.error == 0, column, tolerance)
        with np.errstate(all="ignore"):
            bounds = (self.value - self.mean + [-distances, distances]) / self.error
            lower, upper = bounds / (2 * np.sqrt(2 + bounds**2))
        return np.where(self.error == 0, _RAW_FORMULA_PROBABILITY, np.nan_to_num(upper - lower))


class Calibration(Record):
    """Platt scaling and a conformal prediction interval for one column."""

    scaling: PlattScaling = PlattScaling()  # of the best candidate's probability
    lower_quantile: float | None = None  # in expected errors below the mean; None without enough holdout cells
    upper_quantile: float | None = None
    # The true numbers and then the fields of `Estimates`, by holdout cell, so that any tolerance can be calibrated.
    # None for a column that is not continuous or has no holdout cell, and in a format 1 model.
    holdout: StoredArray | None = None
    # By expert, the probability that the value of a unanimous group is right; see `estimate_exact_lookups`.
    exact_lookup_probabilities: tuple[float, ...] = ()

    def calibrate_candidates(
        self, raw: FloatArray, distances: FloatArray, max_probability: float, unanimous_indexes: IntArray
    ) -> FloatArray:
        """`raw` is cells x candidates. `unanimous_indexes` has the lookup whose group agrees on the best one, or -1."""
        best = np.minimum(self.scaling.calibrate_probabilities(raw[:, 0], distances), max_probability)
        if self.exact_lookup_probabilities:
            has_rival = np.count_nonzero(np.array(self.exact_lookup_probabilities) > _MIN_RIVAL_PROBABILITY) > 1
            is_uncontested = (unanimous_indexes >= 0) & ~(has_rival & (raw[:, 1] > _MAX_RIVAL_RATIO * raw[:, 0]))
            best = np.maximum(best, np.take(self.exact_lookup_probabilities, unanimous_indexes) * is_uncontested)
        best = best[:, None]
        others = raw[:, 1:] * (1 - best) / np.maximum(1 - raw[:, :1], raw[:, 1:].sum(1, keepdims=True)).clip(1e-9)
        return np.hstack([best, np.minimum(others, best)])

    def calibrate_estimates(self, estimates: Estimates, column: ColumnProfile, tolerance: Tolerance) -> FloatArray:
        """Return the probability that each of `estimates` is within `tolerance` of the true value."""
        truth, *fields = np.zeros((1 + len(Estimates._fields), 0)) if self.holdout is None else self.holdout
        holdout = Estimates(*fields)
        is_right = np.abs(holdout.value - truth) <= compute_max_distances(truth, holdout.error == 0, column, tolerance)
        holdout_raw, raw = (e.compute_raw_probabilities(column, tolerance) for e in (holdout, estimates))
        probabilities = np.zeros(len(raw))
        for is_formula, precisions in ((True, _FORMULA_PRIOR_PRECISIONS), (False, _ESTIMATE_PRIOR_PRECISIONS)):
            fitted, cells = (holdout.error == 0) == is_formula, (estimates.error == 0) == is_formula
            if cells.any() and (is_formula or fitted.any()):
                scaling = PlattScaling().fit_posterior(holdout_raw[fitted], is_right[fitted], precisions)
                probabilities[cells] = scaling.calibrate_probabilities(raw[cells])
        # The log-odds are clipped, so a negligible raw probability would otherwise be overstated.
        return probabilities * np.minimum(raw / _MIN_PROBABILITY, 1)


class HoldoutOutcomes(NamedTuple):
    """The results on one column's holdout cells."""

    raw_probabilities: FloatArray  # of the best candidates
    is_right: BoolArray
    distances: FloatArray  # see `PlattScaling`
    residuals: FloatArray  # the errors of the estimated numbers, divided by their expected errors
    numbers: FloatArray | None  # see `Calibration.holdout`


def fit_calibrations(outcomes: Mapping[int, HoldoutOutcomes], exact_lookups: Sequence[FloatArray]) -> list[Calibration]:
    """Return a calibration for each column. A column with few holdout cells stays close to the pooled fit."""
    no_outcomes = HoldoutOutcomes(np.zeros(0), np.zeros(0, bool), np.zeros(0), np.zeros(0), None)
    columns = [outcomes.get(index, no_outcomes) for index in range(len(exact_lookups))]
    raw = np.concatenate([column.raw_probabilities for column in columns])
    is_right = np.concatenate([column.is_right for column in columns])
    distances = np.concatenate([column.distances for column in columns])
    residuals = np.concatenate([column.residuals for column in columns])
    pooled_scaling = PlattScaling().fit_posterior(raw, is_right, _PRIOR_PRECISIONS, distances)
    has_interval = len(residuals) >= _MIN_POOLED_RESIDUAL_COUNT
    pooled_quantile = _compute_conformal_quantile(np.abs(residuals), INTERVAL_COVERAGE) if has_interval else None
    calibrations = []
    for column, probabilities in zip(columns, exact_lookups, strict=True):
        scaling = pooled_scaling.fit_posterior(
            column.raw_probabilities, column.is_right, _PRIOR_PRECISIONS, column.distances
        )
        lower = upper = pooled_quantile
        if len(column.residuals) >= _MIN_COLUMN_RESIDUAL_COUNT:
            level = (1 + INTERVAL_COVERAGE) / 2
            lower, upper = (_compute_conformal_quantile(sign * column.residuals, level) for sign in (-1, 1))
        calibrations.append(
            Calibration(
                scaling=scaling,
                lower_quantile=lower,
                upper_quantile=upper,
                holdout=column.numbers,
                exact_lookup_probabilities=tuple(probabilities),
            )
        )
    return calibrations


def estimate_exact_lookups(neighbors: NeighborStatistics, is_known: BoolArray, is_declared: BoolArray) -> FloatArray:
    """Return for each lookup the rule of succession over all known cells, or 0 if it fails for any of them.

    A lookup memorizes nothing, so every cell can test it. In a small table, the holdout cells alone are too few.
    """
    is_tested = (neighbors.support > 0) & is_known
    is_exact = ~(is_tested & (neighbors.matching_count < neighbors.support)).any(1)
    # The cells of a group of n rows are n - 1 independent tests.
    test_counts = (is_tested * neighbors.support / (neighbors.support + 1)).sum(1)
    test_counts += _DECLARED_FD_TEST_COUNT * is_declared
    return is_exact * (test_counts + 1) / (test_counts + 2)


def _compute_conformal_quantile(scores: FloatArray, level: float) -> float:
    return float(np.quantile(scores, min(level * (1 + 1 / len(scores)), 1)))


def _build_features(probabilities: FloatArray, distances: FloatArray | float) -> FloatArray:
    log_odds = logit(probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
    return np.column_stack(np.broadcast_arrays(log_odds, 1, np.log(np.clip(distances, *_DISTANCE_RANGE))))
