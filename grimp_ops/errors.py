"""Exception types, by what the caller can do about them. A message names rows and columns, never a cell value."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class GrimpError(Exception):
    """An error with a message for the user. A retry cannot succeed, unless it is a `TransientError`."""

    exit_code = 3
    report: str | None = None  # the location of the failed run's report


class InputError(GrimpError, ValueError):
    """The spec or the input is invalid."""

    exit_code = 2


class ValidationFailed(GrimpError):
    """The table failed a check, so nothing is published."""

    exit_code = 1
    result: Any = None  # the value that the call would have returned


class TransientError(GrimpError):
    """A disk, a store or a server failed. A retry may succeed."""


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that names the entry of `known_names` closest to `name`, or "" if none is close."""
    name_by_folded_name = {candidate.casefold(): candidate for candidate in known_names}
    matches = get_close_matches(name.casefold(), name_by_folded_name, n=1, cutoff=0.5)
    return f" Did you mean {name_by_folded_name[matches[0]]!r}?" if matches else ""


def build_missing_extra_error(extra: str) -> InputError:
    return InputError(f'This needs the {extra!r} extra. In the checkout, run: pip install ".[{extra}]"')
