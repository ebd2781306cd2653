"""A column's `tolerance`: the largest distance from the true value at which a number or a date counts as right."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

_SECONDS_BY_UNIT = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_PATTERN = re.compile(rf"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*(%|(?:{'|'.join(_SECONDS_BY_UNIT)})s?)?")


class Tolerance(NamedTuple):
    absolute: float = 0.0  # in the column's unit, or in seconds if `is_duration`
    relative: float = 0.0  # a fraction of the true value
    is_duration: bool = False


def parse_tolerance(text: str | None) -> Tolerance:
    """Parse "0.5", "5%" or "2 days". None requires an exact match."""
    if text is None:
        return Tolerance()
    if not (match := _PATTERN.fullmatch(text.strip().lower())):
        raise ValueError(f"{text!r} is not a non-negative number, a percentage or a duration: write 0.5, 5% or 2 days")
    amount, unit = float(match[1] + (match[2] or "")), match[3]
    if unit == "%":
        return Tolerance(relative=amount / 100)
    if unit:
        return Tolerance(amount * _SECONDS_BY_UNIT[unit.removesuffix("s")], is_duration=True)
    return Tolerance(amount)


def _check_tolerance(text: str) -> str:
    parse_tolerance(text)
    return text


ToleranceText = Annotated[str, AfterValidator(_check_tolerance)]
