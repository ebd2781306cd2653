"""The format of numbers in a text column: inference, parsing and formatting."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AliasChoices, BaseModel, Field

from grimp_ops.data.arrays import FloatArray, ValueCounts

MAX_EXACT_INTEGER = 2.0**53  # of a float64
_MAX_DECIMAL_COUNT = 10  # heuristic: values that need more decimals count as unrounded
_RELATIVE_TOLERANCE = 1e-15  # the rounding error of a few float64 operations
# Heuristics, as fractions of a column's cells.
_MIN_AFFIX_FRACTION = 0.9
_MIN_GROUPED_FRACTION = 0.5  # of the cells with four or more integer digits
_FRACTION_DIGITS_QUANTILE = 0.05

_SPACES = " \t\u00a0\u202f"
_AFFIX_CHARACTERS = r"\p{Sc}%" + _SPACES
_SEPARATORS_BY_DECIMAL_MARK = {".": ",'’ \u00a0\u202f", ",": ".'’ \u00a0\u202f"}
_AFFIX_PATTERN = (
    f"^[-−(]?(?P<prefix>[{_AFFIX_CHARACTERS}]*)[-−(+]?[\\d.,](?:.*\\d)?\\)?(?P<suffix>[{_AFFIX_CHARACTERS}]*)[-)]?$"
)
_PATTERN_BY_NEGATIVE_TEMPLATE = {"-{}": r"^[^\d]*-", "−{}": r"^[^\d]*−", "({})": r"^[^\d]*\(.*\)", "{}-": r"-\s*$"}
_CANONICAL_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


class NumberFormat(BaseModel, frozen=True, extra="forbid"):
    decimal: str = "."
    thousands: str = ""
    prefix: str = ""  # a currency sign or padding
    suffix: str = ""
    negative: str = "-{}"  # the template of a negative number
    # The decimals that are written even if they are zeros. Format 1 stores them as `places`.
    fraction_digits: int = Field(default=0, validation_alias=AliasChoices("fraction_digits", "places"))

    def parse_texts(self, texts: pa.Array) -> FloatArray:
        """Return the numbers in `texts`, with NaN for a text that is not in this format."""
        texts = self.normalize_texts(texts)
        if self.negative == "-{}":
            with suppress(pa.ArrowInvalid):
                return to_floats(texts)
        return to_floats(_keep_matches(texts, _CANONICAL_PATTERN))

    def normalize_texts(self, texts: pa.Array) -> pa.Array:
        """Return `texts` without affixes and thousands separators, with a leading minus and a decimal point."""
        for affix in {self.prefix.strip(_SPACES), self.suffix.strip(_SPACES)} - {""}:
            texts = pc.replace_substring(texts, affix, "", max_replacements=1)
        texts = pc.utf8_trim(texts, _SPACES)
        if self.negative != "-{}":
            before, after = (f"[{mark}]" if mark else "" for mark in self.negative.split("{}"))
            texts = pc.replace_substring_regex(texts, f"^{before}\\s*(.*?)\\s*{after}$", r"-\1")
        if self.thousands:
            grouped_pattern = rf"^[-+]?[1-9]\d{{0,2}}([{self.thousands}]\d{{3}})+([{self.decimal}]\d*)?$"
            texts = _keep_matches(texts, f"{grouped_pattern}|^[^{self.thousands}]*$")
            texts = pc.replace_substring(texts, self.thousands, "")
        if self.decimal != ".":
            texts = pc.replace_substring(_keep_matches(texts, r"^[^.]*$"), self.decimal, ".")
        return texts

    def format_values(self, values: FloatArray, decimals: int | None) -> pa.Array:
        """Format the finite `values`. A value that needs more than `decimals` decimals keeps all its digits."""
        texts = self._format_magnitudes(np.abs(values), decimals)
        if self.prefix or self.suffix:
            texts = _join_texts(self.prefix.lstrip(_SPACES), texts, self.suffix.rstrip(_SPACES))
        if (values < 0).any():
            before, after = self.negative.split("{}")
            texts = pc.if_else(values < 0, _join_texts(before, texts, after), texts)
        left_padding = self.prefix.removesuffix(self.prefix.lstrip(_SPACES))
        right_padding = self.suffix.removeprefix(self.suffix.rstrip(_SPACES))
        return _join_texts(left_padding, texts, right_padding) if left_padding or right_padding else texts

    def _format_magnitudes(self, magnitudes: FloatArray, decimals: int | None) -> pa.Array:
        is_fixed_point = magnitudes < (0 if decimals is None else MAX_EXACT_INTEGER / 10**decimals)
        scale = 10 ** (decimals or 0)
        scaled = np.rint(np.where(is_fixed_point, magnitudes, 0) * scale)
        is_fixed_point &= scaled / scale == magnitudes
        integer_parts, fractions = np.divmod(scaled.astype(np.int64), scale)
        texts = pa.array(integer_parts).cast(pa.string())
        if self.thousands:
            reversed_texts = pc.replace_substring_regex(pc.utf8_reverse(texts), r"(\d{3})", r"\1" + self.thousands)
            texts = pc.utf8_reverse(pc.utf8_rtrim(reversed_texts, self.thousands))
        if decimals or self.fraction_digits:
            digits = pc.ascii_lpad(pa.array(fractions).cast(pa.string()), decimals or 0, "0")
            digits = pc.ascii_rpad(pc.ascii_rtrim(digits, "0"), self.fraction_digits, "0")
            texts = pc.ascii_rtrim(_join_texts(texts, self.decimal, digits), self.decimal)
        if is_fixed_point.all():
            return texts
        shortest_texts = pc.replace_substring(pa.array(magnitudes).cast(pa.string()), ".", self.decimal)
        return pc.if_else(is_fixed_point, texts, shortest_texts)


def to_floats(array: pa.Array) -> FloatArray:
    """Return a writable copy of `array`, with NaN for nulls and infinities."""
    values = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def count_decimals(values: FloatArray) -> int | None:
    """Return the number of decimals that the finite `values` are rounded to, or None if they are unrounded."""
    if np.abs(values).max(initial=0) >= MAX_EXACT_INTEGER * 1000:
        return None
    for decimals in range(_MAX_DECIMAL_COUNT + 1):
        values = values[np.abs(values.round(decimals) - values) > _RELATIVE_TOLERANCE * np.abs(values)]
        if not len(values):
            return decimals
    return None


def count_decimal_marks(values: ValueCounts) -> tuple[int, int]:
    """Return the number of cells that parse only with a decimal point, and only with a decimal comma."""
    counts = []
    for mark, other in ((".", ","), (",", ".")):
        separators = _SEPARATORS_BY_DECIMAL_MARK[mark]
        ungrouped = rf"\d+[{mark}](\d{{1,2}}|\d{{4,}})|(0|\d{{4,}})[{mark}]\d{{3}}"
        grouped = rf"\d{{1,3}}([{separators}]\d{{3}})+[{mark}]\d+|\d{{1,3}}([{other}]\d{{3}}){{2,}}"
        pattern = rf"^[-−(+{_AFFIX_CHARACTERS}]*({ungrouped}|{grouped})([eE][-+]?\d+)?[-){_AFFIX_CHARACTERS}]*$"
        counts.append(int(values.counts[values.match_pattern(pattern)].sum()))
    return counts[0], counts[1]


def infer_number_format(values: ValueCounts, decimal: str) -> NumberFormat:
    """Return the most frequent format in `values`, except for `fraction_digits`. `decimal` is the decimal mark."""
    if decimal == "." and values.match_pattern(_CANONICAL_PATTERN).all():
        return NumberFormat()
    patterns, separators = _PATTERN_BY_NEGATIVE_TEMPLATE, _SEPARATORS_BY_DECIMAL_MARK[decimal]
    negative = max(patterns, key=lambda template: values.compute_match_fraction(patterns[template]))
    affixes, affix_fraction = values.find_most_frequent_match(_AFFIX_PATTERN)
    large = values.filter_values(values.match_pattern(rf"^[^\d{decimal}]*\d[{separators}]?(\d[{separators}]?){{3}}"))
    grouping, fraction = large.find_most_frequent_match(
        rf"^\D*[1-9]\d{{0,2}}(?P<thousands>[{separators}])\d{{3}}(?:\D|$)"
    )
    fields = affixes if affix_fraction >= _MIN_AFFIX_FRACTION else {}
    fields |= grouping if fraction > _MIN_GROUPED_FRACTION else {}
    return NumberFormat(decimal=decimal, negative=negative).model_copy(update=fields)


def infer_fraction_digits(values: ValueCounts, number_format: NumberFormat) -> int:
    """Return the number of decimals to which `values` are padded with zeros: 0 for 7, and 2 for 7.00."""
    values = ValueCounts(number_format.normalize_texts(values.texts), values.counts)
    values = values.filter_values(~values.match_pattern("[eE]"))
    point_indexes = pc.find_substring(values.texts, ".").to_numpy()
    digit_counts = np.where(point_indexes < 0, 0, pc.binary_length(values.texts).to_numpy() - point_indexes - 1)
    if not digit_counts.any():
        return 0
    cumulative_counts = np.bincount(digit_counts, values.counts).cumsum()
    minimum = int(np.searchsorted(cumulative_counts, _FRACTION_DIGITS_QUANTILE * values.cell_count, side="right"))
    max_padded = int(digit_counts[values.match_pattern(r"\.\d*0$")].max(initial=0))
    return minimum if minimum == digit_counts.max() else min(minimum, max_padded)


def _keep_matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def _join_texts(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
