"""Inference of the kind and format of text columns. It tolerates a minority of dirty cells."""

import re
from functools import cache, cached_property

import numpy as np
import pyarrow.compute as pc

from grimp_ops.data.arrays import FloatArray, ValueCounts
from grimp_ops.errors import InputError
from grimp_ops.profile import dates, numbers
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.null_tokens import INFERENCE_NULL_PATTERN, PUNCTUATION_PATTERN
from grimp_ops.spec import ColumnSpec, Kind, Spec

_NUMBER_PATTERN = rf"^{PUNCTUATION_PATTERN}*\d(\d|{PUNCTUATION_PATTERN})*([eE][-+]?\d+)?\s*$"
_QUANTITY_PATTERN = r"^\s*[-+]?\p{Sc}?\s*(?P<number>\d[\d.,]*)\s*(?:%|\p{Sc}|\pL[\pL./ ]{0,9})?\s*$"
_UNIT_PATTERN = r"^[-\d.,]+(?P<unit> ?[a-zA-Z°µ][a-zA-Z²³/]{0,3})$"
_PARSABLE_PATTERN = r"^[^a-zA-Z<>]*\d|^[a-zA-Z]{3,9} \d|^[tTfF](rue|RUE|alse|ALSE)$"
_MAX_NUMBER_BYTES = 500  # no float64 needs more, and a very long cell slows every pattern

# Heuristics. Each fraction is of a column's cells, without null tokens.
_MIN_MATCH_FRACTION = 0.85  # match the patterns of a kind
_MIN_PARSED_NUMBER_FRACTION = 0.5  # parse in the inferred number format
_MIN_PARSED_DATE_FRACTION = 0.4  # parse in the inferred date format
_MIN_UNIT_FRACTION = 0.9  # have the same unit
_MIN_DECIMAL_MARK_FRACTION = 0.05  # have an unambiguous decimal mark
_MIN_CODE_FRACTION = 0.01  # have digits that only a code has
_MAX_LABEL_COUNT = 20  # distinct values of a column whose numbers may be labels
_MIN_LABEL_CELL_COUNT, _MIN_LABEL_FRACTION = 3, 0.02  # hold the same unparsed value, if it is a label
_MIN_TEXT_CELL_COUNT, _MIN_TEXT_DISTINCT_FRACTION = 10, 0.9  # for the kind `text`


class TextProfiler:
    """Profiles the text columns of one table together, so that one column can resolve another's ambiguity."""

    def __init__(
        self, values_by_name: dict[str, ValueCounts], rules_by_name: dict[str, ColumnSpec], spec: Spec
    ) -> None:
        self._values_by_name = values_by_name
        self._rules_by_name = rules_by_name
        self._spec = spec
        self._get_values = cache(self._drop_null_tokens)

    def infer_profile(self, name: str) -> ColumnProfile:
        rules, all_values = self._rules_by_name[name], self._values_by_name[name]
        if rules.kind == Kind.NUMBER:
            return self._profile_numbers(name) or ColumnProfile(name=name, kind=Kind.NUMBER)
        if rules.kind in (Kind.DATE, Kind.TIMESTAMP) or (rules.date_format and not rules.kind):
            return self._profile_declared_dates(name)
        if rules.kind:
            return ColumnProfile(name=name, kind=rules.kind)
        if all_values.match_pattern(_PARSABLE_PATTERN).any():
            values = self._get_values(name)
            if values.match_pattern(r"(?i)^(true|false)$").all() and len(values):
                return ColumnProfile(name=name, kind=Kind.BOOLEAN)
            if values.compute_match_fraction(r"\d") >= _MIN_PARSED_NUMBER_FRACTION:
                format = self._select_date_format(name) if dates.is_date_like(values, _MIN_MATCH_FRACTION) else None
                if column := self._profile_dates(name, format, _MIN_PARSED_DATE_FRACTION) or self._profile_numbers(
                    name
                ):
                    return column
        return ColumnProfile(name=name, kind=infer_label_kind(all_values))

    def _drop_null_tokens(self, name: str) -> ValueCounts:
        values = self._values_by_name[name]
        return values.filter_values(~values.match_pattern(INFERENCE_NULL_PATTERN))

    def _profile_numbers(self, name: str) -> ColumnProfile | None:
        values, rules = self._get_values(name), self._rules_by_name[name]
        unit = "" if rules.kind else _find_shared_unit(values)
        numeric = ValueCounts(pc.replace_substring(values.texts, unit, ""), values.counts) if unit else values
        is_short = pc.binary_length(numeric.texts).to_numpy() <= _MAX_NUMBER_BYTES
        numeric = numeric.filter_values(numeric.match_pattern(_NUMBER_PATTERN) & is_short)
        is_minority = numeric.cell_count < _MIN_PARSED_NUMBER_FRACTION * values.cell_count
        if not len(numeric) or (not rules.kind and is_minority):
            return None
        number_format = numbers.infer_number_format(numeric, self._infer_decimal_mark(name, numeric))
        if unit:
            number_format = number_format.model_copy(update={"suffix": unit})
        elif is_minority:
            number_format = numbers.NumberFormat(decimal=number_format.decimal)
        floats = number_format.parse_texts(values.texts)
        parsed = values.filter_values(~np.isnan(floats))
        if not rules.kind and not _is_mostly_numeric(values, floats):
            return None
        if not rules.kind and (rules.pattern or _has_code_digits(parsed)):
            return ColumnProfile(name=name, kind=Kind.CODE)
        fraction_digits = numbers.infer_fraction_digits(parsed, number_format)
        return ColumnProfile(
            name=name,
            kind=Kind.NUMBER,
            decimals=numbers.count_decimals(floats[~np.isnan(floats)]) if len(parsed) else None,
            number_format=number_format.model_copy(update={"fraction_digits": fraction_digits}),
        )

    def _infer_decimal_mark(self, name: str, values: ValueCounts) -> str:
        if self._spec.file.decimal:
            return self._spec.file.decimal
        if not values.match_pattern(r",|\.\d{3}(\D|$)").any():
            return "."
        counts = numbers.count_decimal_marks(values)
        # A few cells, such as 12,5 among integers, do not determine the column's format.
        if sum(counts) < _MIN_DECIMAL_MARK_FRACTION * values.cell_count:
            counts = self._table_decimal_mark_counts if sum(self._table_decimal_mark_counts) > sum(counts) else (1, 0)
            if not sum(self._table_decimal_mark_counts):
                self._check_decimal_mark(name, values)
        point_count, comma_count = counts
        return "," if comma_count > point_count else "."

    def _check_decimal_mark(self, name: str, values: ValueCounts) -> None:
        """Raise InputError if the default decimal point is likely to be wrong and would change the result."""
        has_no_mark = values.match_pattern(r"^\D*\d{1,3}\D*$")
        has_point, has_comma = (values.match_pattern(rf"^\D*[1-9]\d{{0,2}}[{mark}]\d{{3}}\D*$") for mark in ".,")
        # A program that writes 1.2 as 1.200 would write 850 as 850.000.
        has_trailing_zero = (has_point & values.match_pattern(r"0\D*$")).any()
        is_point_ambiguous = (has_no_mark | has_point).all() and has_no_mark.any() and has_trailing_zero
        # Parsing every cell 1000 times too large leaves the fills right, but not the comparison with a bound.
        rules = self._rules_by_name[name]
        has_bounds = self._spec.expectations or rules.min is not None or rules.max is not None
        if is_point_ambiguous or (has_comma.all() and has_bounds):
            raise InputError(
                f"In the column {name!r}, a {'point' if is_point_ambiguous else 'comma'} may mark decimals or "
                "thousands. Set 'file.decimal' to '.' or ','."
            )

    @cached_property
    def _table_decimal_mark_counts(self) -> tuple[int, int]:
        counts = [numbers.count_decimal_marks(self._get_values(name)) for name in self._values_by_name]
        return sum(points for points, _ in counts), sum(commas for _, commas in counts)

    def _profile_declared_dates(self, name: str) -> ColumnProfile:
        rules = self._rules_by_name[name]
        format = rules.date_format or self._select_date_format(name)
        if not len(self._get_values(name)):
            format = format or (dates.ISO_TIMESTAMP_FORMAT if rules.kind == Kind.TIMESTAMP else dates.ISO_DATE_FORMAT)
        try:
            column = self._profile_dates(name, format, min_parsed_fraction=0)
        except ValueError, re.error:
            raise InputError(f"The 'date_format' of the column {name!r} is not a strftime format.") from None
        if column is None:
            expected = "its 'date_format'" if rules.date_format else "a known date format"
            raise InputError(
                f"No cell of the column {name!r} fits {expected}. Set 'date_format' for it, such as '%d/%m/%Y'."
            )
        return column

    def _profile_dates(self, name: str, format: str | None, min_parsed_fraction: float) -> ColumnProfile | None:
        if not format:
            return None
        values = self._get_values(name)
        seconds = dates.DateFormat(format=format).parse_texts(values.texts)
        is_parsed = ~np.isnan(seconds)
        if len(values) and values.compute_fraction(is_parsed) <= min_parsed_fraction:
            return None
        date_format = dates.infer_date_format(format, values.filter_values(is_parsed))
        kind = self._rules_by_name[name].kind or (Kind.TIMESTAMP if date_format.has_time else Kind.DATE)
        step_seconds = max(dates.find_step_seconds(seconds[is_parsed]), 10.0 ** -min(date_format.fraction_digits, 6))
        return ColumnProfile(name=name, kind=kind, step_seconds=step_seconds, date_format=date_format)

    def _select_date_format(self, name: str) -> str | None:
        formats = self._list_best_date_formats(name)
        if len(formats) > 1 and "%m" in formats[0]:
            other_formats = [self._list_best_date_formats(other) for other in self._values_by_name if other != name]
            field_orders = {best[0][: len("%d/%m")] for best in other_formats if len(best) == 1}
            formats = [format for format in formats if format[: len("%d/%m")] in field_orders] or formats
            if len(formats) > 1:
                raise InputError(
                    f"In the column {name!r}, the day or the month may come first. Set its 'date_format' "
                    f"under 'columns' in the spec: '{formats[1]}' or '{formats[0]}'."
                )
        return formats[0] if formats else None

    def _list_best_date_formats(self, name: str) -> list[str]:
        """Return the format that parses the most cells of column `name`, or several in a tie."""
        if declared_format := self._rules_by_name[name].date_format:
            return [declared_format]
        values = self._get_values(name)
        formats = dates.list_candidate_formats(values)
        if len(formats) < 2:
            return formats
        parsed = (dates.DateFormat(format=format).parse_texts(values.texts) for format in formats)
        fractions = [values.compute_fraction(~np.isnan(seconds)) for seconds in parsed]
        return [format for format, fraction in zip(formats, fractions, strict=True) if 0 < fraction == max(fractions)]


def infer_label_kind(values: ValueCounts) -> Kind:
    is_mostly_unique = len(values) > _MIN_TEXT_DISTINCT_FRACTION * values.cell_count
    return Kind.TEXT if values.cell_count >= _MIN_TEXT_CELL_COUNT and is_mostly_unique else Kind.CATEGORY


def _is_mostly_numeric(values: ValueCounts, floats: FloatArray) -> bool:
    is_parsed = ~np.isnan(floats)
    if is_parsed.all():
        return True
    if len(values) <= _MAX_LABEL_COUNT:
        # Among few values, a recurring "5+" or "5more" is a label. "12 oz" beside 12 is not.
        number_texts = pc.extract_regex(values.texts, _QUANTITY_PATTERN).flatten()[0]
        is_duplicate = np.isin(numbers.NumberFormat().parse_texts(number_texts), floats[is_parsed])
        is_recurring = values.counts >= max(_MIN_LABEL_CELL_COUNT, _MIN_LABEL_FRACTION * values.cell_count)
        if (~is_parsed & ~is_duplicate & is_recurring).any():
            return False
    match_fraction = values.compute_fraction(is_parsed | values.match_pattern(_QUANTITY_PATTERN))
    return values.compute_fraction(is_parsed) >= _MIN_PARSED_NUMBER_FRACTION and match_fraction >= _MIN_MATCH_FRACTION


def _has_code_digits(values: ValueCounts) -> bool:
    """Return whether `values` have leading zeros, a phone number's plus sign, or more digits than a float64."""
    if values.compute_match_fraction(r"^\s*\+?\d+\s*$") < _MIN_MATCH_FRACTION:
        return False
    is_code = values.match_pattern(r"^\s*(0\d|\+\d{7}|\d{16})")
    is_fixed_width = pc.count_distinct(pc.binary_length(values.texts)).as_py() == 1
    is_recurring = values.compute_fraction(is_code) >= _MIN_CODE_FRACTION and values.counts[is_code].sum() > 1
    return bool(is_code.any() and (is_fixed_width or is_recurring))


def _find_shared_unit(values: ValueCounts) -> str:
    """Return the unit that nearly all of many distinct numbers have, as in 4.5 kg, or ""."""
    if len(values) <= _MAX_LABEL_COUNT or values.compute_match_fraction(_UNIT_PATTERN) < _MIN_UNIT_FRACTION:
        return ""
    groups, fraction = values.find_most_frequent_match(_UNIT_PATTERN)
    return groups["unit"] if fraction >= _MIN_UNIT_FRACTION else ""
