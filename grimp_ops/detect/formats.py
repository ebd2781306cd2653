"""Detects values in a nonstandard format. A repair is parsed, not estimated, and keeps the meaning."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    SECONDS_PER_DAY,
    FloatArray,
    ValueCounts,
    is_text_type,
    to_mask,
    to_text,
)
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import ColumnBatch, DetectionContext, Detector, FitTable
from grimp_ops.detect.disguised_nulls import match_present_cells
from grimp_ops.detect.issues import build_issue_table
from grimp_ops.detect.outliers import Interval, get_inlier_range
from grimp_ops.detect.state import Record
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.dates import ISO_DATE_FORMAT, MIN_STEP_SECONDS, DateFormat, list_candidate_formats, shift_years
from grimp_ops.spec import Kind

QUANTITY_PATTERN = re.compile(
    r"\s*(?P<open>\()?(?P<sign>[-−+])?(?P<prefix>[$€£¥₹]|[A-Z]{3} )? ?(?P<inner_sign>[-−])?"
    r"(?P<digits>\d(?:[\d.,'’\u00a0\u202f]| (?=\d{3}\b))*(?<=\d)|[.,]\d+)"
    r"(?P<suffix>[^\d()]{0,40}?)(?(open)\))\s*"
)
# A bound, a range, a multiple or another unit, such as "<5", "10+", "3-4" or "5k".
QUALIFIED_NUMBER_PATTERN = (
    r"^\s*[<>~≤≥±≈]|\d\s*([+%kKmMbB]|\pL{2,}\.?)\s*$|\d\s*[-–/]\s*\d|\d \pL|\pL \d|\p{Sc}|\d.*\pL{4}|\pL{4}.*\d"
    r"|(?i)^\s*[-+]?(inf|infinity|∞|[\d.]+e\+?\d{3,})\s*$"
)
# Suffixes that scale a number or make it inexact, and so are not units.
QUALIFIER_PATTERN = re.compile(
    r"[kmb]|mn|bn|mil|mio|hundred|thousand|[mb]illion|trillion|lakh|crore|dozen|half|cent|am|pm|cr|dr"
    r"|or|and|to|plus|max|approx|est|over|under|more|less|per"
)
ESCAPED_APOSTROPHE_PATTERN = r"(\pL)''(\pL)"
# Text that a person may read as a date: a named month, a quarter, a time, a range, a partial date or a serial number.
QUALIFIED_DATE_PATTERN = (
    r"\d.*\pL{3}|\pL{3}.*\d|\b[QHW]\d|\d:\d\d|(\d+\D+){4}\d|\d ?[-–] ?\d+[/.]|[/.]\d+ ?[-–] ?\d|^\s*[<>~]"
    r"|^\s*(\d+|\d{4}\D+\d+|\d\d?\D\d{1,4})\s*$|^\s*\d{1,4}[-/.]\d\d?[-/.](\d\d|\d{4})\s*$"
)
ANNOTATED_NUMBER_PATTERN = r"\d\s*\pL+\.?\s+\pL"
UNIT_ALIASES = (
    *("$ usd dollar", "€ eur euro", "£ gbp", "¥ jpy", "₹ inr", "chf", "cad", "aud", "% percent pct"),
    *("oz ounce", "lb pound", "kg kilo kilogram", "g", "gram gr", "mg", "ton tonne"),
    *("l", "litre liter ltr", "ml", "cl", "gal gallon"),
    *("mm", "cm", "meter metre", "km kilometer kilometre", "in inch inches", "ft foot feet", "mi mile"),
    *("ms", "sec second", "min minute", "h", "hour hr", "day", "wk week", "mo month", "yr year"),
    *("pc pcs piece", "°c", "°f", "° deg degree", "kb", "mb", "gb", "kw", "kwh", "hp", "mph", "sqft"),
)
UNIT_BY_ALIAS = {alias: aliases.split()[0] for aliases in UNIT_ALIASES for alias in aliases.split()}


@dataclass(frozen=True)
class FormatParameters:
    """All values are heuristics."""

    parsed_confidence: float = 0.99
    qualified_confidence: float = 0.9
    annotated_confidence: float = 0.9  # of a number whose repair drops words after the unit
    malformed_confidence: float = 0.99
    free_text_confidence: float = 0.5
    min_token_count: int = 3  # cells, from which a word among numbers is intentional, like "trace"
    max_unit_count: int = 8
    min_unit_fraction: float = 0.6  # of the cells with a unit, for the column's unit
    max_date_format_count: int = 6
    min_date_margin: float = 5 * 365 * SECONDS_PER_DAY  # seconds around the inlier range
    unit_margin: float = 10  # range widths; a quantity beyond them has another unit


PARAMETERS = FormatParameters()


class ColumnFormats(Record, frozen=True):
    """How to parse the cells that are not in the primary format of a numeric or date column."""

    frequent_tokens: tuple[str, ...] = ()
    unit: str | None = None  # "" if there are several units and none dominates
    percent_scale: float | None = None  # the value of 1%
    date_formats: tuple[str, ...] = ()


class Quantity(NamedTuple):
    number: float
    unit: str  # "" for none


class FormatDetector(Detector[dict[str, ColumnFormats], ColumnBatch]):
    stage = "cell"
    state_type = dict[str, ColumnFormats]

    def fit_state(self, table: FitTable, context: DetectionContext) -> dict[str, ColumnFormats]:
        batches = [table.get_sample_batch(c, context.spec) for c in context.state.columns if c.is_continuous]
        return {batch.column.name: _fit_formats(batch, context) for batch in batches if is_text_type(batch.array.type)}

    def detect_issues(
        self, batch: ColumnBatch, state: dict[str, ColumnFormats], context: DetectionContext
    ) -> Iterator[pa.Table]:
        if not (context.spec.detect.formats and is_text_type(batch.array.type)):
            return
        name = batch.column.name
        if batch.column.is_continuous:
            yield from _detect_unparsed_values(batch, state[name], get_inlier_range(name, context))
        elif batch.column.kind != Kind.CODE:
            yield _detect_escaped_apostrophes(batch.array, batch.column)


def _fit_formats(batch: ColumnBatch, context: DetectionContext) -> ColumnFormats:
    is_present, is_parsed = match_present_cells(batch, context), ~np.isnan(batch.numbers)
    unparsed = ValueCounts.from_texts(to_text(batch.array.filter(is_present & ~is_parsed)))
    frequent = unparsed.filter_values(~unparsed.match_pattern(r"\d") & (unparsed.counts >= PARAMETERS.min_token_count))
    tokens = tuple(sorted(frequent.texts.to_pylist()))
    if batch.column.is_temporal:
        return ColumnFormats(frequent_tokens=tokens, date_formats=_fit_date_formats(unparsed))
    unit, percent_scale = _fit_unit(unparsed, batch.numbers[is_present & is_parsed], batch.column)
    return ColumnFormats(frequent_tokens=tokens, unit=unit, percent_scale=percent_scale)


def _fit_unit(unparsed: ValueCounts, numbers: FloatArray, column: ColumnProfile) -> tuple[str | None, float | None]:
    """Return the unit and the percent scale under which the `unparsed` values best match the parsed `numbers`."""
    quantities = [_parse_quantity(text, column) for text in unparsed.texts.to_pylist()]
    counts: Counter[str] = Counter()
    for quantity, count in zip(quantities, unparsed.counts, strict=True):
        if quantity and quantity.unit:
            counts[quantity.unit] += int(count)
    # A single letter after a number is a typo, unless most unparsed cells have it.
    min_letter_count = max(PARAMETERS.min_token_count, unparsed.cell_count / 2)
    counts = Counter({unit: n for unit, n in counts.items() if not _is_letter(unit) or n >= min_letter_count})
    if not counts:
        return None, None
    low, high = np.quantile(numbers, [0.01, 0.99]) if len(numbers) else (-np.inf, np.inf)

    def score_overlap(unit: str, scale: float = 1.0) -> float:
        scaled = np.array([quantity.number for quantity in quantities if quantity and quantity.unit == unit]) * scale
        return float(((scaled >= low) & (scaled <= high)).mean()) + 0.01

    units = dict(counts.most_common(PARAMETERS.max_unit_count))
    unit = max(units, key=lambda unit: counts[unit] * score_overlap(unit))
    is_dominant = counts[unit] >= PARAMETERS.min_unit_fraction * counts.total() or not len(numbers)
    return unit if is_dominant else "", max((1.0, 0.01), key=partial(score_overlap, "%")) if "%" in units else None


def _fit_date_formats(unparsed: ValueCounts) -> tuple[str, ...]:
    """Select formats greedily. Formats that parse equally many cells, such as day-first and month-first, are kept."""
    formats: list[str] = []
    while len(formats) < PARAMETERS.max_date_format_count:
        candidates = [candidate for candidate in list_candidate_formats(unparsed) if candidate not in formats]
        if not candidates:
            break
        masks = [~np.isnan(DateFormat(format=candidate).parse_texts(unparsed.texts)) for candidate in candidates]
        counts = [unparsed.counts[mask].sum() for mask in masks]
        formats += [candidate for candidate, count in zip(candidates, counts, strict=True) if count == max(counts)]
        unparsed = unparsed.filter_values(~np.logical_or.reduce(masks))
    return tuple(formats)


def _detect_unparsed_values(batch: ColumnBatch, formats: ColumnFormats, bounds: Interval | None) -> Iterator[pa.Table]:
    """Repair what has one meaning, flag what may have one, and leave only the remainder to estimates."""
    column, rows = batch.column, np.flatnonzero(np.isnan(batch.numbers))
    if not len(rows):
        return
    texts, noun = batch.array.take(rows), "date" if column.is_temporal else "number"
    values = (_parse_dates if column.is_temporal else _parse_numbers)(texts, column, formats, bounds)
    proposals = _format_exactly(values, column)
    is_parsed = to_mask(proposals.is_valid())
    pattern = QUALIFIED_DATE_PATTERN if column.is_temporal else QUALIFIED_NUMBER_PATTERN
    is_readable = ~np.isnan(values) | to_mask(pc.match_substring_regex(texts, pattern))
    is_readable |= to_mask(pc.is_in(texts, pa.array(formats.frequent_tokens, pa.string())))
    is_annotated = to_mask(pc.match_substring_regex(texts, ANNOTATED_NUMBER_PATTERN)) & (not column.is_temporal)
    suspect, flag, repair_evidence = IssueHandling.SUSPECT, IssueHandling.FLAG, f"the same {noun} in another format"
    for mask, handling, confidence, evidence in (
        (is_parsed & ~is_annotated, suspect, PARAMETERS.parsed_confidence, repair_evidence),
        (is_parsed & is_annotated, suspect, PARAMETERS.annotated_confidence, "a number with a unit and further words"),
        (
            ~is_parsed & is_readable,
            flag,
            PARAMETERS.qualified_confidence,
            f"a qualified or ambiguous {noun}, or a token",
        ),
        (~is_parsed & ~is_readable, suspect, PARAMETERS.malformed_confidence, f"not a {noun}"),
    ):
        yield build_issue_table(
            rows[mask], column.name, handling, IssueReason.FORMAT, confidence, evidence, proposals.filter(mask)
        )


def unescape_apostrophes(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, ESCAPED_APOSTROPHE_PATTERN, r"\1'\2")


def _detect_escaped_apostrophes(texts: pa.Array, column: ColumnProfile) -> pa.Table:
    """Free text is only flagged, as it is for variants."""
    rows = np.flatnonzero(to_mask(pc.match_substring(texts, "''")))
    rows = rows[to_mask(pc.match_substring_regex(texts.take(rows), ESCAPED_APOSTROPHE_PATTERN))]
    handling, confidence = IssueHandling.SUSPECT, PARAMETERS.parsed_confidence
    if column.kind == Kind.TEXT:
        handling, confidence = IssueHandling.FLAG, PARAMETERS.free_text_confidence
    proposals, evidence = unescape_apostrophes(texts.take(rows)), "an SQL-escaped apostrophe"
    return build_issue_table(rows, column.name, handling, IssueReason.FORMAT, confidence, evidence, proposals)


def _format_exactly(values: FloatArray, column: ColumnProfile) -> pa.Array:
    """Return `values` in the column's format at full precision, or null where that format would lose precision."""
    if column.is_temporal:
        texts = column.model_copy(update={"step_seconds": MIN_STEP_SECONDS}).from_numbers(values, pa.string())
    else:
        texts = column.from_numbers(values, pa.string())
        exact = pa.array([np.format_float_positional(value, trim="-") for value in values], pa.string())
        exact = pc.replace_substring(exact, ".", column.number_format.decimal)
        texts = pc.if_else(column.to_numbers(texts) == values, texts, exact)
    return pc.if_else(column.to_numbers(texts) == values, texts, None)


def _parse_dates(texts: pa.Array, column: ColumnProfile, formats: ColumnFormats, bounds: Interval | None) -> FloatArray:
    """Return seconds since 1970, or NaN where the formats disagree even within the inlier range `bounds`."""
    readings = [np.full(len(texts), np.nan)]
    for date_format in (DateFormat(format=format) for format in (*formats.date_formats, ISO_DATE_FORMAT)):
        # A local time is not an instant, and a two-digit year drops the century.
        drops_century = column.date_format.has_two_digit_year and not date_format.has_two_digit_year
        if date_format.has_zone == column.date_format.has_zone and not drops_century:
            readings.append(seconds := date_format.parse_texts(texts))
            if date_format.has_two_digit_year and bounds:
                readings += [shift_years(seconds, year_count) for year_count in (-100, 100)]
    candidates = np.array(readings)
    if bounds:
        low, high = bounds
        margin = max(high - low, PARAMETERS.min_date_margin)
        candidates[(candidates < low - margin) | (candidates > high + margin)] = np.nan
        is_inlier = (candidates >= low) & (candidates <= high)
        candidates[~is_inlier & is_inlier.any(axis=0)] = np.nan
    earliest, latest = np.fmin.reduce(candidates), np.fmax.reduce(candidates)
    return np.where(earliest == latest, earliest, np.nan)


def _parse_numbers(
    texts: pa.Array, column: ColumnProfile, formats: ColumnFormats, bounds: Interval | None
) -> FloatArray:
    unit = _parse_unit(column.number_format.prefix + column.number_format.suffix) or formats.unit
    values = np.full(len(texts), np.nan)
    for index, text in enumerate(texts.to_pylist()):
        quantity = _parse_quantity(text, column)
        if quantity and (quantity.unit in ("", unit) or (unit is None and not _is_letter(quantity.unit))):
            scale = formats.percent_scale or 1.0 if quantity.unit == "%" else 1.0
            values[index] = float(f"{quantity.number * scale:.15g}")
    if bounds:
        low, high = bounds
        margin = PARAMETERS.unit_margin * max(high - low, abs(high), abs(low))
        has_unit = to_mask(pc.match_substring_regex(texts, r"[\pL%]"))
        values[has_unit & ((values < low - margin) | (values > high + margin))] = np.nan
    return values


def _parse_quantity(text: str, column: ColumnProfile) -> Quantity | None:
    """Parse with the column's decimal separator, or else with the other one."""
    match = QUANTITY_PATTERN.fullmatch(text)
    if not match or (unit := _parse_unit(match["prefix"] or "", match["suffix"])) is None:
        return None
    sign = -1 if match["open"] or match["inner_sign"] or match["sign"] in ("-", "−") else 1
    for point in (column.number_format.decimal, "," if column.number_format.decimal == "." else "."):
        pattern = rf"(\d*|[1-9]\d{{0,2}}(?P<group>[^\d{point}])\d{{3}}((?P=group)\d{{3}})*)([{point}]\d+)?"
        if re.fullmatch(pattern, match["digits"]):
            return Quantity(sign * float(re.sub(rf"[^\d{point}]", "", match["digits"]).replace(point, ".")), unit)
    return None


def _parse_unit(prefix: str, suffix: str = "") -> str | None:
    """Return the canonical unit in the text around a number: "" for none, and None if the text is not a unit."""
    words = [word for word in re.split(r"[\s.,-]+", f"{prefix} {suffix}".casefold()) if word]
    if suffix.startswith((".", ",", "-")):
        return None
    if not words:
        return None if suffix.strip() else ""
    if any(QUALIFIER_PATTERN.fullmatch(word.removesuffix("s") or word) for word in words if word != "ms"):
        return None
    unit = UNIT_BY_ALIAS.get(words[0]) or UNIT_BY_ALIAS.get(words[0].removesuffix("s"))
    if prefix.strip() and len(words) > 1 and UNIT_BY_ALIAS.get(words[1]) != unit:
        return None
    if unit:
        return unit if all(word.isalpha() for word in words[1:]) else None
    # Any other word is a unit only after a space: "3 rooms", but not "35x".
    is_noun = len(words) == 1 and words[0].isalpha() and len(words[0]) > 2 and suffix.startswith(" ")
    return words[0].removesuffix("s") if is_noun else None


def _is_letter(unit: str) -> bool:
    return len(unit) == 1 and unit.isalpha()
