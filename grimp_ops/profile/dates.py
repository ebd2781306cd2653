"""The format of dates in a text column: inference, parsing and formatting.

Formats are those of `strftime`. `%-d`, `%-m`, `%-H` and `%-I` are numbers without a leading zero.
"""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AliasChoices, BaseModel, Field

from grimp_ops.data.arrays import (
    SECONDS_PER_DAY,
    TICKS_PER_SECOND,
    FloatArray,
    IntArray,
    ValueCounts,
    factorize_array,
    get_ticks,
    get_ticks_per_day,
)

ISO_DATE_FORMAT = "%Y-%m-%d"
ISO_TIMESTAMP_FORMAT = "%Y-%m-%d %H:%M:%S"
MIN_STEP_SECONDS = 1e-6  # a float64 holds a timestamp to the microsecond
_STEPS_SECONDS = (SECONDS_PER_DAY, 3600, 60, 1, 1e-3)
_FORMAT_SAMPLE_SIZE = 30  # cells; heuristic
_UNPADDED_MARKER = "\x01"  # precedes a field whose leading zero is removed after `strftime`

_MONTH_PATTERN = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}"
_FORMATS_BY_DATE_PATTERN = {
    **{rf"\d{{4}}[{mark}]\d\d?[{mark}]\d\d?": [f"%Y{mark}%m{mark}%d"] for mark in "-/."},
    r"\d\d?\.\d\d?\.\d{4}": ["%d.%m.%Y"],
    r"\d\d\.\d\d\.\d\d": ["%d.%m.%y"],
    r"\d\d?/\d\d?/\d{4}": ["%m/%d/%Y", "%d/%m/%Y"],
    r"\d\d?/\d\d?/\d\d": ["%m/%d/%y", "%d/%m/%y"],
    r"\d\d?-\d\d?-\d{4}": ["%m-%d-%Y", "%d-%m-%Y"],
    rf"\d\d?-{_MONTH_PATTERN}-\d{{4}}": ["%d-%b-%Y"],
    rf"\d\d?-{_MONTH_PATTERN}-\d\d": ["%d-%b-%y"],
    rf"\d\d? {_MONTH_PATTERN} \d{{4}}": ["%d %b %Y", "%d %B %Y"],
    rf"{_MONTH_PATTERN} \d\d?, \d{{4}}": ["%b %d, %Y", "%B %d, %Y"],
    rf"{_MONTH_PATTERN} \d\d? \d{{4}}": ["%b %d %Y", "%B %d %Y"],
}
_ZONE_PATTERN = r"(?P<zone>Z|[-+]\d\d(?::?\d\d)?)"
_TIME_PATTERN = (
    r"(?:(?P<separator>T|,? )\d\d?:\d\d(?P<seconds>:\d\d(?:\.\d{1,9})?)?(?P<am_pm> ?[AaPp][Mm])?"
    rf"(?:(?P<space> ?){_ZONE_PATTERN}|(?P<utc> UTC))?)?"
)
_DATE_PATTERN = rf"^\s*(?:{'|'.join(_FORMATS_BY_DATE_PATTERN)}){_TIME_PATTERN}\s*$"
_DATE_PREFILTER_PATTERN = r"\w[-/. ]\w+,?[-/. ]\d"  # much faster than _DATE_PATTERN, and excludes most columns


class DateFormat(BaseModel, frozen=True, extra="forbid"):
    format: str = ISO_DATE_FORMAT
    # The digits of fractional seconds. Format 1 stores them as `places`.
    fraction_digits: int = Field(default=0, validation_alias=AliasChoices("fraction_digits", "places"))
    zone: str = "Z"  # the UTC offset that is written for `%z`

    @property
    def has_time(self) -> bool:
        return bool(re.search("%-?[HIT]", self.format))

    @property
    def has_zone(self) -> bool:
        return "%z" in self.format or self.format.endswith("UTC")

    @property
    def has_two_digit_year(self) -> bool:
        return "%y" in self.format

    @property
    def offset_seconds(self) -> int:
        digits = self.zone[1:].replace(":", "").ljust(4, "0")
        return (-1 if self.zone[0] == "-" else 1) * (int(digits[:2]) * 3600 + int(digits[2:]) * 60)

    def parse_texts(self, texts: pa.Array) -> FloatArray:
        """Return `texts` as seconds since 1970, with NaN for a text that is not in this format."""
        indexes, distinct = factorize_array(texts)
        distinct = pc.utf8_trim_whitespace(distinct)
        format = self.format.replace("%-", "%")
        # Many programs omit fractional seconds that are zero, so they are optional in every format.
        base_format = format.replace(".%f", "")
        seconds = _parse_iso(distinct) if base_format == ISO_TIMESTAMP_FORMAT else np.full(len(distinct), np.nan)
        if len(unparsed := np.flatnonzero(np.isnan(seconds))):
            seconds[unparsed] = _parse_format(distinct.take(unparsed), base_format)
        if len(unparsed := np.flatnonzero(np.isnan(seconds))) and ("%S" in base_format or base_format != format):
            fractional_format = format if base_format != format else format.replace("%S", "%S.%f")
            seconds[unparsed] = _parse_format(distinct.take(unparsed), fractional_format)
        return np.append(seconds, np.nan)[indexes]

    def format_values(self, seconds: FloatArray) -> pa.Array:
        """Format the finite `seconds` since 1970."""
        distinct, indexes = np.unique(seconds + self.offset_seconds, return_inverse=True)
        whole_seconds, microseconds = np.divmod(to_ticks(distinct, "us"), 10**6)
        timestamps = pa.array(whole_seconds, pa.timestamp("s"))
        format = self.format.replace("%z", self.zone).replace("%-", _UNPADDED_MARKER + "%")
        parts = [
            timestamps.cast(pa.string()) if part == ISO_TIMESTAMP_FORMAT else pc.strftime(timestamps, part)
            for part in format.split("%f")  # the cast is ten times faster than `strftime`
        ]
        digits = pc.ascii_rpad(
            pc.ascii_lpad(pa.array(microseconds).cast(pa.string()), 6, "0"), self.fraction_digits, "0"
        )
        texts = pc.binary_join_element_wise(*parts, pc.utf8_slice_codeunits(digits, 0, self.fraction_digits or 6))
        if _UNPADDED_MARKER in format:
            texts = pc.replace_substring_regex(texts, _UNPADDED_MARKER + "0?", "")
        return texts.take(indexes)


def to_seconds(array: pa.Array) -> FloatArray:
    """Return the dates or timestamps in `array` as seconds since 1970, with NaN for null."""
    if pa.types.is_date32(array.type):
        return np.where(array.is_valid(), get_ticks(array) * SECONDS_PER_DAY, np.nan)
    ticks_per_second = get_ticks_per_day(array.type) // SECONDS_PER_DAY
    whole_seconds, remainders = np.divmod(get_ticks(array), ticks_per_second)
    return np.where(array.is_valid(), whole_seconds + remainders / ticks_per_second, np.nan)


def to_ticks(seconds: FloatArray, unit: str) -> IntArray:
    """Convert the finite `seconds` to `unit`, rounded to microseconds and clipped to the range of int64."""
    ticks_per_second = TICKS_PER_SECOND[unit]
    limit = 2**63 // ticks_per_second - 2048  # the margin exceeds the spacing of float64 near 2**63
    seconds = seconds.clip(-limit, limit)
    whole_seconds, resolution = np.floor(seconds), min(ticks_per_second, 10**6)
    fractions = np.rint((seconds - whole_seconds) * resolution).astype(np.int64) * (ticks_per_second // resolution)
    return whole_seconds.astype(np.int64) * ticks_per_second + fractions


def shift_years(seconds: FloatArray, year_count: int) -> FloatArray:
    """Return the same month, day and time `year_count` years later. NaN stays NaN."""
    months = np.floor(np.nan_to_num(seconds)).astype("datetime64[s]").astype("datetime64[M]")
    shifted_months = months + np.timedelta64(12 * year_count, "M")
    return seconds + (shifted_months.astype("datetime64[s]") - months.astype("datetime64[s]")).astype(float)


def find_step_seconds(seconds: FloatArray) -> float:
    """Return the largest standard unit of time of which all the finite `seconds` are multiples."""
    microseconds = to_ticks(seconds, "us")
    return next((step for step in _STEPS_SECONDS if not (microseconds % round(step * 10**6)).any()), MIN_STEP_SECONDS)


def is_date_like(values: ValueCounts, min_fraction: float) -> bool:
    """Return whether at least `min_fraction` of the cells match a known date pattern."""
    patterns = (_DATE_PREFILTER_PATTERN, _DATE_PATTERN)
    return all(values.compute_match_fraction(pattern) >= min_fraction for pattern in patterns)


def list_candidate_formats(values: ValueCounts) -> list[str]:
    """Return the formats of the most frequent date pattern: two if the order of day and month is ambiguous."""
    dates = values.filter_values(values.match_pattern(_DATE_PATTERN))
    if not len(dates):
        return []
    indexes = np.searchsorted(dates.counts.cumsum(), np.linspace(1, dates.cell_count, _FORMAT_SAMPLE_SIZE))
    return list(Counter(map(_match_formats, dates.texts.take(indexes).to_pylist())).most_common(1)[0][0])


def infer_date_format(format: str, dates: ValueCounts) -> DateFormat:
    """Return `format` with the zero padding, fractional seconds and UTC offset that `dates` have."""
    if not re.search(r"%-?[YymdHIMS]%", format):
        unpadded, observed = set(), set()
        for index, directive in enumerate(re.findall("%-?([YymdHIMS])", format)):
            prefix = rf"^\D*(\d+\D+){{{index}}}"
            short_fraction, padded_fraction = (
                dates.compute_match_fraction(prefix + end) for end in (r"\d(\D|$)", r"0\d")
            )
            observed |= {directive} if short_fraction or padded_fraction else set()
            unpadded |= {directive} if short_fraction > padded_fraction else set()
        # If no day, or no month, is below 10, it follows the padding of the other field.
        unpadded |= {"d", "m"} - observed if unpadded & {"d", "m"} else set()
        for directive in unpadded & set("dmHI"):
            format = format.replace(f"%{directive}", f"%-{directive}")
    if dates.compute_match_fraction(r":\d\d:\d\d\.") > 0.5 and "%f" not in format:
        format = format.replace("%S", "%S.%f")
    digits = pc.extract_regex(dates.texts, r":\d\d\.(?P<digits>\d+)").flatten()[0]
    fraction_digits = (pc.max(pc.binary_length(digits)).as_py() or 0) if "%f" in format else 0
    zone = dates.find_most_frequent_match(_ZONE_PATTERN + r"\s*$")[0]["zone"] if "%z" in format else ""
    return DateFormat(format=format, fraction_digits=fraction_digits, zone=zone or "Z")


def _match_formats(text: str) -> tuple[str, ...]:
    for date_pattern, formats in _FORMATS_BY_DATE_PATTERN.items():
        if match := re.fullmatch(date_pattern + _TIME_PATTERN, text.strip()):
            time_format = ""
            if match["separator"]:
                time_format = match["separator"] + ("%I:%M" if match["am_pm"] else "%H:%M")
                time_format += ":%S" if match["seconds"] else ""
                time_format += match["am_pm"][:-2] + "%p" if match["am_pm"] else ""
                time_format += match["space"] + "%z" if match["zone"] else match["utc"] or ""
            return tuple(format + time_format for format in formats)
    return ()


def _parse_iso(texts: pa.Array) -> FloatArray:
    """Parse several times faster than `_parse_format`, but return only NaN if one date does not exist."""
    is_iso = pc.match_substring_regex(texts, r"^[1-9]\d{3}-\d\d-\d\d \d\d:\d\d:\d\d$")
    try:
        return to_seconds(pc.if_else(is_iso, texts, None).cast(pa.timestamp("s")))
    except pa.ArrowInvalid:
        return np.full(len(texts), np.nan)


def _parse_format(texts: pa.Array, format: str) -> FloatArray:
    import pandas as pd  # Arrow's `strptime` accepts 30 February, and rejects fractional seconds

    texts = pc.if_else(pc.match_substring_regex(texts, r"\d"), texts, None)  # pandas would accept "now"
    if "%z" in format:
        texts = pc.replace_substring_regex(texts, r"(:\d\d(?:\.\d+)? ?[-+]\d\d)$", r"\1:00")
    objects = texts.to_numpy(zero_copy_only=False)
    return to_seconds(pa.array(pd.to_datetime(objects, format=format, errors="coerce", utc=True, cache=False)))
