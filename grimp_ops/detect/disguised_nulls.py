"""Detects null tokens and sentinel values, where they cannot be valid values of their column."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    SECONDS_PER_DAY,
    BoolArray,
    FloatArray,
    ValueCounts,
    factorize_array,
    is_text_type,
    to_mask,
    to_text,
)
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import ColumnBatch, DetectionContext, Detector, FitTable
from grimp_ops.detect.issues import build_issue_table
from grimp_ops.detect.label_columns import LabelColumns
from grimp_ops.detect.state import Record
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.null_tokens import NOT_APPLICABLE_TOKENS, NullContext, list_null_tokens
from grimp_ops.spec import Kind

REPEATED_NINES = [sign * (10.0**digit_count - 1) for digit_count in range(2, 11) for sign in (-1, 1)]
NUMBER_SENTINELS = (*(n for n in REPEATED_NINES if n != 99), -999.9, -999.99, -9999.99, 2.0**31 - 1, -(2.0**31))
MIN_DATES = ("0001-01-01", "1753-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "1970-01-01")
MAX_DATES = ("2099-12-31", "2999-12-31", "9999-01-01", "9999-09-09", "9999-12-31")
DATE_SENTINELS = tuple(datetime.fromisoformat(f"{day}T00:00Z").timestamp() for day in MIN_DATES + MAX_DATES)
PERIOD_NAME_PATTERN = re.compile(r"(?i:end|until|expir|valid|effective|thru|through|due|close)|(?i:(\b|_)to)$|[a-z]To$")


@dataclass(frozen=True)
class DisguisedNullParameters:
    """All values are heuristics. A fraction is of the column's other cells."""

    confidence: float = 0.99
    max_token_length: int = 40  # characters
    min_other_count: int = 8  # cells, before a numeric token or a high sentinel is null
    punctuation_fraction: float = 0.02  # above it, "-" is a valid value, like "+"
    word_fraction: float = 0.9  # above it, a numeric token is null, unless digit_fraction is exceeded too
    digit_fraction: float = 0.05
    code_fraction: float = 0.3  # of short codes; above it, "NA" is a valid code
    min_name_count: int = 50  # distinct values of a column of names
    max_name_quantile: float = 0.9  # of the value counts; a more frequent token is not a name
    trimmed_one_in: int = 500  # one value in this many is trimmed from each end of the range
    small_date_count: int = 200  # cells
    date_margins: tuple[float, float] = (
        20 * 365 * SECONDS_PER_DAY,
        10 * 365 * SECONDS_PER_DAY,
    )  # seconds, below and from small_date_count
    low_margin: float = 2  # range widths
    high_margin: float = 5  # range widths; larger, because 999 may be a price or a cap
    min_label_count: int = 3  # cells, from which a token or a maximum date may be one of the column's own values
    min_label_fraction: float = 0.03
    max_label_count: int = 12  # distinct values of a column of answers
    min_label_concentration: float = 0.8  # see LabelColumns.measure_concentration
    min_later_fraction: float = 0.95  # of the rows, in which the end of a period is not before its start
    neighborhood_radius: float = 0.3  # relative to the sentinel


PARAMETERS = DisguisedNullParameters()


class NullValues(Record, frozen=True):
    tokens: tuple[str, ...] = ()  # in lower case
    sentinels: tuple[float, ...] = ()  # numbers, or dates in seconds since 1970
    open_ends: tuple[float, ...] = ()  # valid dates that mean "no end yet", and are not in the column's range

    def match_cells(self, batch: ColumnBatch) -> BoolArray:
        array = batch.array
        is_null = _match_tokens(array, self.tokens) if is_text_type(array.type) else np.zeros(len(array), bool)
        if self.sentinels:
            is_null |= np.isin(_truncate_to_days(batch.numbers, batch.column), self.sentinels)
        return is_null


class DisguisedNullDetector(Detector[dict[str, NullValues], ColumnBatch]):
    stage = "cell"
    state_type = dict[str, NullValues]

    def fit_state(self, table: FitTable, context: DetectionContext) -> dict[str, NullValues]:
        columns = [column for column in context.state.columns if column.kind != Kind.IGNORE]
        labels, state = LabelColumns(table.sample, context), {}
        for column in columns:
            batch = table.get_sample_batch(column, context.spec)
            null_values = _fit_null_values(batch)
            if column.is_temporal:
                null_values = _keep_open_ends(null_values, batch, table.sample, columns)
            elif column.kind == Kind.CATEGORY and is_text_type(batch.array.type):
                null_values = _keep_label_tokens(null_values, column.name, labels)
            state[column.name] = null_values
        return state

    def detect_issues(
        self, batch: ColumnBatch, state: dict[str, NullValues], context: DetectionContext
    ) -> Iterator[pa.Table]:
        if context.spec.detect.disguised_nulls:
            name, evidence = batch.column.name, "a null token or sentinel value in this column"
            rows = np.flatnonzero(state[name].match_cells(batch))
            yield build_issue_table(
                rows, name, IssueHandling.EMPTY, IssueReason.DISGUISED_NULL, PARAMETERS.confidence, evidence
            )


def match_present_cells(batch: ColumnBatch, context: DetectionContext) -> BoolArray:
    """Return the cells that are not null, a disguised null or an open end, even if the detector is switched off."""
    null_values = context.state.get_detector_state("disguised_nulls", dict[str, NullValues])[batch.column.name]
    null_values = null_values.model_copy(update={"sentinels": null_values.sentinels + null_values.open_ends})
    return to_mask(batch.array.is_valid()) & ~null_values.match_cells(batch)


def _fit_null_values(batch: ColumnBatch) -> NullValues:
    column = batch.column
    tokens = _select_tokens(batch.array, column) if is_text_type(batch.array.type) else ()
    if not (column.is_continuous or column.kind == Kind.CODE):
        return NullValues(tokens=tokens)
    numbers = batch.numbers[~np.isnan(batch.numbers)].clip(-1e300, 1e300)
    if column.is_temporal and np.isin(_truncate_to_days(numbers, column), DATE_SENTINELS).all():
        return NullValues(tokens=tokens)  # No other date exists.
    return NullValues(tokens=tokens, sentinels=_select_sentinels(numbers, column))


def _keep_open_ends(
    null_values: NullValues, batch: ColumnBatch, sample: pa.Table, columns: Sequence[ColumnProfile]
) -> NullValues:
    """Keep the maximum dates if they are frequent, or if the column is the end of a period, by name or by order."""
    column, open_ends = batch.column, np.intersect1d(null_values.sentinels, DATE_SENTINELS[len(MIN_DATES) :])
    is_open = np.isin(_truncate_to_days(batch.numbers, column), open_ends)

    def is_start(other: ColumnProfile) -> bool:
        durations = column.to_numbers(sample[column.name]) - other.to_numbers(sample[other.name])
        return bool(0 < (durations >= 0).sum() >= PARAMETERS.min_later_fraction * np.isfinite(durations).sum())

    starts = (other for other in columns if other.is_temporal and other != column)
    if (
        PERIOD_NAME_PATTERN.search(column.name)
        or _is_frequent(is_open)
        or (is_open.any() and any(map(is_start, starts)))
    ):
        sentinels = tuple(np.setdiff1d(null_values.sentinels, open_ends))
        return NullValues(tokens=null_values.tokens, sentinels=sentinels, open_ends=tuple(open_ends))
    return null_values


def _keep_label_tokens(null_values: NullValues, column_name: str, labels: LabelColumns) -> NullValues:
    """Keep "N/A" where another column explains it, or where it is a frequent answer that no other column determines."""
    codes, texts = factorize_array(to_text(labels.sample[column_name]))

    def is_label(token: str) -> bool:
        is_token = np.append(_match_tokens(texts, [token]), False)[codes]
        if is_token.sum() < PARAMETERS.min_label_count:
            return False
        if labels.measure_concentration([column_name], is_token) >= PARAMETERS.min_label_concentration:
            return True
        is_answer = _is_frequent(is_token) and len(texts) + (codes < 0).any() <= PARAMETERS.max_label_count
        return is_answer and not labels.is_determined(column_name, is_token)

    tokens = (token for token in null_values.tokens if token not in NOT_APPLICABLE_TOKENS or not is_label(token))
    return NullValues(tokens=tuple(tokens))


def _is_frequent(mask: BoolArray) -> bool:
    return bool(mask.sum() >= max(PARAMETERS.min_label_count, PARAMETERS.min_label_fraction * len(mask)))


def _select_tokens(array: pa.Array, column: ColumnProfile) -> tuple[str, ...]:
    contexts = NullContext.ANY_COLUMN | NullContext.NON_PUNCTUATION_COLUMN | NullContext.NON_NAME_COLUMN
    if column.is_continuous or column.kind in (Kind.BOOLEAN, Kind.CODE):
        contexts |= NullContext.NON_LABEL_COLUMN
        return tuple(list_null_tokens(contexts | NullContext.DATE_COLUMN if column.is_temporal else contexts))
    values = ValueCounts.from_texts(to_text(array))
    others = values.filter_values(
        ~_match_tokens(values.texts, [*list_null_tokens(contexts | NullContext.WORD_COLUMN), "0"])
    )
    if others.compute_fraction(others.match_pattern(r"^\s*[^\pL\pN]{1,3}\s*$")) > PARAMETERS.punctuation_fraction:
        contexts &= ~NullContext.NON_PUNCTUATION_COLUMN
    if (
        others.cell_count >= PARAMETERS.min_other_count
        and others.compute_fraction(others.match_pattern(r"\pL.*\pL.*\pL")) > PARAMETERS.word_fraction
        and others.compute_fraction(others.match_pattern(r"\d")) <= PARAMETERS.digit_fraction
    ):
        contexts |= NullContext.WORD_COLUMN
    names = {token for token in list_null_tokens(NullContext.NON_NAME_COLUMN) if _is_name(token, values, others)}
    return tuple(token for token in list_null_tokens(contexts) if token not in names)


def _is_name(token: str, values: ValueCounts, others: ValueCounts) -> bool:
    """Return whether `token` resembles the `others` in case and frequency, like the surname Null or the code NA."""
    matches = values.filter_values(_match_tokens(values.texts, [token]))
    if token == "na":
        is_code = others.match_pattern(
            r"^\s*[a-z]{1,2}\s*$" if matches.match_pattern("na").any() else r"^\s*[A-Z]{1,5}\s*$"
        )
        if matches.match_pattern("Na").any() or others.compute_fraction(is_code) > PARAMETERS.code_fraction:
            return True
    if not len(matches):
        return False
    text = matches.texts[int(matches.counts.argmax())].as_py().strip()
    return text.istitle() or bool(
        len(others) >= PARAMETERS.min_name_count
        and others.compute_fraction(others.match_pattern(r"^\p{Lu}+$" if text.isupper() else r"^\p{Ll}+$")) > 0.5
        and matches.cell_count <= np.quantile(others.counts, PARAMETERS.max_name_quantile)
    )


def _select_sentinels(numbers: FloatArray, column: ColumnProfile) -> tuple[float, ...]:
    """Return the conventional sentinels that are far from all other `numbers`."""
    candidates = np.array(DATE_SENTINELS if column.is_temporal else NUMBER_SENTINELS)
    others = np.sort(numbers[~np.isin(_truncate_to_days(numbers, column), candidates)])
    if len(others) < 3:
        return tuple(candidates[[0, -1]]) if column.is_temporal else ()
    trimmed_count = len(others) // PARAMETERS.trimmed_one_in
    low, high = others[trimmed_count], others[-1 - trimmed_count]
    if column.is_temporal:
        is_large = len(others) >= PARAMETERS.small_date_count
        margin = max((high - low) / (4 if is_large else 1), PARAMETERS.date_margins[is_large])
        return tuple(candidates[(candidates < low - margin) | (candidates > high + margin)])
    width = max(high - low, abs(high) / 2, abs(low) / 2)
    is_above = candidates > max(others[-1], high + PARAMETERS.high_margin * width)
    is_above &= len(others) >= PARAMETERS.min_other_count and column.kind != Kind.CODE
    # In a positive column, a negative candidate is null unless it negates a valid value, as a refund does.
    has_wrong_sign = (low >= 0) & ((others < 0).sum() < 3) & ~np.isin(-candidates, numbers[numbers <= high])
    is_below = (candidates < 0) & ((candidates < low - PARAMETERS.low_margin * width) | has_wrong_sign)
    radius = np.abs(candidates) * PARAMETERS.neighborhood_radius
    neighbor_counts = np.searchsorted(others, candidates + radius) - np.searchsorted(others, candidates - radius)
    return tuple(candidates[(is_above | is_below) & (neighbor_counts <= 1)])


def _truncate_to_days(numbers: FloatArray, column: ColumnProfile) -> FloatArray:
    return np.floor(numbers / SECONDS_PER_DAY) * SECONDS_PER_DAY if column.is_temporal else numbers


def _match_tokens(texts: pa.Array, tokens: Sequence[str]) -> BoolArray:
    prefixes = pc.utf8_slice_codeunits(pc.utf8_trim_whitespace(texts), 0, PARAMETERS.max_token_length)
    return to_mask(pc.is_in(pc.utf8_lower(prefixes), pa.array(tokens, pa.string())))
