"""Regular expressions for Arrow, which compiles a pattern in every call."""

import re
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

_ASCII_RANGE_BY_CLASS = {r"\pL": "A-Za-z", r"\pN": "0-9"}
_ESCAPE_PATTERN = re.compile(r"\\p[LN]|\\.")
_TOKEN_PATTERN = re.compile(rf"{_ESCAPE_PATTERN.pattern}|\[(?:\\.|[^]\\])*]")  # an escape, or a set in brackets


def simplify_pattern(pattern: str, texts: pa.Array) -> str:
    """Return a pattern with the same matches in `texts`. A Unicode class takes milliseconds to compile."""
    return _restrict_to_ascii(pattern) if r"\p" in pattern and not pc.string_is_ascii(texts).false_count else pattern


@cache
def _restrict_to_ascii(pattern: str) -> str:
    def replace_token(token: re.Match[str]) -> str:
        replaced = _ESCAPE_PATTERN.sub(lambda escape: _ASCII_RANGE_BY_CLASS.get(escape[0], escape[0]), token[0])
        return f"[{replaced}]" if token[0] in _ASCII_RANGE_BY_CLASS else replaced

    return _TOKEN_PATTERN.sub(replace_token, pattern)
