"""The error channels: the ways in which an intended value becomes the observed one.

The channels of text are the members of `edit_model.EditType`. A caller learns the rate of each channel from its table.
"""

from functools import cache
from math import exp
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import BoolArray, FloatArray
from grimp_ops.statistics.edit_model import TEXT_EDITS, EditType, describe_edit

# Heuristics: the prior odds that a distant cluster of numbers is an error by the factor, and not valid.
_PRIOR_BY_POWER_OF_TEN = {10: 0.1, 100: 0.2, 1000: 0.2, 10_000: 0.01, 1_000_000: 0.05}
_UNIT_PRIOR, _LOST_DIGITS_PRIOR, _CENTURY_PRIOR = 0.02, 0.2, 2.0
_OFF_GRID_PROBABILITY = 0.1  # of a conversion with a rounded factor
_MIN_YEAR, _MAX_YEAR = 1000, 2100
_FACTOR_BY_UNITS = {
    "miles and kilometers": 1.609344,
    "kilograms and pounds": 2.20462262,
    "inches and centimeters": 2.54,
    "meters and feet": 3.2808399,
    "ounces and grams": 28.3495231,
    "minutes and seconds": 60.0,
}


class NumberChannel(NamedTuple):
    """An error that turns the intended number `x` into `x * factor + offset`."""

    description: str
    prior_odds: float
    factor: float = 1.0
    offset: float = 0.0
    is_exact: bool = True  # false if the error was rounded, so that its inverse is only an estimate
    domain: tuple[float, float] | None = None  # the intended numbers to which it applies, without the upper limit

    def match_domain(self, intended: FloatArray) -> BoolArray:
        low, high = self.domain or (-np.inf, np.inf)
        return (intended >= low) & (intended < high)

    def corrupt_values(self, intended: FloatArray) -> FloatArray:
        return intended * self.factor + self.offset

    def compute_grid_ratios(self, observed: FloatArray, step: float, observed_step: float) -> FloatArray:
        """Return the likelihood ratio of each number's last digits, for a conversion of a multiple of `step`.

        A conversion that is rounded to `observed_step` leaves gaps between its results if it is fine enough. A result
        then has one origin, and a number in a gap has none.
        """
        chance = observed_step / (self.factor * step)
        if chance > 1 - 1e-9:
            return np.ones(len(observed))
        converted = self.corrupt_values(np.rint(self.restore_values(observed) / step) * step)
        is_on_grid = np.abs(converted - observed) <= observed_step * (0.5 + 1e-6)
        return _OFF_GRID_PROBABILITY + (1 - _OFF_GRID_PROBABILITY) * is_on_grid / chance

    def restore_values(self, observed: FloatArray) -> FloatArray:
        """Return the intended numbers, or NaN for those outside the domain."""
        intended = (observed - self.offset) / self.factor
        return np.where(self.match_domain(intended), intended, np.nan)


NUMBER_CHANNELS = (
    *(
        NumberChannel(f"{power:,} times too {size}", prior_odds, float(power) ** exponent)
        for power, prior_odds in _PRIOR_BY_POWER_OF_TEN.items()
        for size, exponent in (("large", 1), ("small", -1))
    ),
    *(
        NumberChannel(f"in another unit, such as {units}", _UNIT_PRIOR, factor**exponent, is_exact=False)
        for units, factor in _FACTOR_BY_UNITS.items()
        for exponent in (1, -1)
    ),
)


def list_number_channels(valid_numbers: FloatArray, is_quantity: bool) -> list[NumberChannel]:
    """Return the channels of a column with the positive `valid_numbers`. A code has channels only if it is a year."""
    if (valid_numbers % 1).any() or valid_numbers.min() < _MIN_YEAR or valid_numbers.max() > _MAX_YEAR:
        return list(NUMBER_CHANNELS) if is_quantity else []
    size_by_prefix = {
        prefix: size for size in (100, 1000) for prefix in np.unique(valid_numbers // size * size).tolist()
    }
    return [
        *(NUMBER_CHANNELS if is_quantity else ()),
        *(
            NumberChannel(
                "without their first digits", _LOST_DIGITS_PRIOR, offset=-prefix, domain=(prefix, prefix + size)
            )
            for prefix, size in size_by_prefix.items()
        ),
        *(NumberChannel("in another century", _CENTURY_PRIOR, offset=offset, is_exact=False) for offset in (-100, 100)),
    ]


def compute_channel_probabilities(observed: pa.Array, intended: pa.Array) -> FloatArray:
    """Return P(observed | intended, channel), with a row for each pair of texts and a column for each EditType.

    The row of a pair is 0 if a text is null or exceeds TEXT_EDITS.max_length, or if the texts are equal.
    """
    probabilities, describe_pair = np.zeros((len(observed), len(EditType))), cache(describe_edit)
    for index, pair in enumerate(zip(intended.to_pylist(), observed.to_pylist(), strict=True)):
        if None not in pair and pair[0] != pair[1] and max(map(len, pair)) <= TEXT_EDITS.max_length:
            edit = describe_pair(*pair)
            probabilities[index, edit.edit_type] = exp(edit.log_probability)
    return probabilities
