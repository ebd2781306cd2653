"""Tells a slip, such as one wrong digit or a misplaced decimal point, from an adjustment, such as a refund."""

from dataclasses import dataclass

import numpy as np

from grimp_ops.data.arrays import BoolArray, FloatArray
from grimp_ops.statistics.edit_model import match_digit_edits


@dataclass(frozen=True)
class SlipParameters:
    """Heuristics. Odds are the likelihood ratio of a deviation, for an error over a valid adjustment."""

    max_decimal_shift: int = 3  # digits
    decimal_shift_odds: float = 1000
    max_digit_edit_odds: float = 300
    digit_edit_odds_per_tolerance: float = 2  # a small deviation changes only one digit by chance
    round_adjustment_odds: float = 1  # for a digit edit that is also a round amount or percentage
    round_amounts: tuple[float, ...] = (1, 2, 5, 10, 20, 50, 100)
    round_percentage: float = 5


PARAMETERS = SlipParameters()
_RELATIVE_TOLERANCE = 1e-9


@np.errstate(all="ignore")
def match_decimal_shifts(observed: FloatArray, expected: FloatArray, tolerance: FloatArray | float) -> BoolArray:
    """Return where `observed` is `expected` times a power of ten. `tolerance` is the rounding error of each."""
    shifts = np.rint(np.log10(observed / expected))
    is_close = np.abs(observed - expected * 10**shifts) <= tolerance * np.maximum(10**shifts, 1)
    return (
        is_close
        & (shifts != 0)
        & (np.abs(shifts) <= PARAMETERS.max_decimal_shift)
        & (np.abs(observed) > 10 * tolerance)
    )


@np.errstate(all="ignore")
def compute_slip_odds(observed: FloatArray, expected: FloatArray, tolerance: FloatArray, unit: float) -> FloatArray:
    """Return the odds of a slip for each pair of different numbers, or 0. A zero or a changed sign is no slip.

    `unit` is the column's precision, or 0.
    """
    is_candidate = observed * expected > 0
    is_edit = np.zeros(len(observed), bool)
    is_edit[is_candidate] = match_digit_edits(observed[is_candidate], expected[is_candidate])
    tolerance = tolerance + _RELATIVE_TOLERANCE * np.abs(expected)
    difference, percentage = np.abs(observed - expected), 100 * observed / expected / PARAMETERS.round_percentage
    is_round = np.isin(difference.round(6), PARAMETERS.round_amounts) & (difference < np.abs(expected))
    is_round |= (np.abs(percentage - np.rint(percentage)) < _RELATIVE_TOLERANCE) & (np.abs(observed) < np.abs(expected))
    edit_odds = np.minimum(
        PARAMETERS.digit_edit_odds_per_tolerance * difference / (2 * tolerance), PARAMETERS.max_digit_edit_odds
    )
    # A number that was shifted to the left ends in zeros. Otherwise a small `expected` matches too many numbers.
    unit_counts = observed / (unit * 10 ** np.rint(np.log10(observed / expected)).clip(0))
    is_shift = match_decimal_shifts(observed, expected, tolerance) & ~(
        np.abs(unit_counts - np.rint(unit_counts)) > 0.01
    )
    return np.select(
        [is_shift, is_edit & is_round, is_edit],
        [PARAMETERS.decimal_shift_odds, PARAMETERS.round_adjustment_odds, edit_odds],
    )
