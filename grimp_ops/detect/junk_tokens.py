"""Detects junk tokens, such as "see notes", which overwrite random cells of unrelated columns.

A token is *foreign* in a column whose other values have other character classes, and *recurring* if it occurs in
another column that shares no other values. Both together identify junk. If a table has several such tokens, their
rate identifies the tokens that have only one of the two properties.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from types import NoneType
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, ValueCounts, to_mask, to_text
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.data.threads import map_in_threads
from grimp_ops.detect.base import ColumnBatch, DetectionContext, Detector, FitTable, build_corrections
from grimp_ops.detect.issues import build_issue_table
from grimp_ops.detect.label_columns import LabelColumns
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.null_tokens import NullContext, list_null_tokens

# Valid in unrelated columns, and of another character class than their other values.
CATCH_ALL_PATTERN = r"(?i)^\s*(others?|misc\w*|various|all|any|total|no|not \w+|refused|declined|varies|multiple)\s*$"
CHARACTER_CLASS_PATTERNS = (r"\pL", r"\d", r"[^\pL\pN\s.,'&/()-]")


@dataclass(frozen=True)
class JunkParameters:
    """All values are heuristics. A fraction is of a column's cells."""

    foreign_confidence: float = 0.99
    recurring_confidence: float = 0.9
    min_count: int = 3  # cells
    max_fraction: float = 0.15
    max_foreign_fraction: float = 0.02  # with the character classes of a foreign token
    max_shared_fraction: float = 0.2  # with values that an unrelated column has too
    max_lift: float = 2.0  # of the token's frequency given a label, in random rows
    concentration_margin: float = 0.03  # a probability, for the sampling error
    min_certain_count: int = 3  # foreign and recurring tokens, by column, that establish a rate
    max_rate_ratio: float = 1.6  # between the frequency of a token and the established rate


PARAMETERS = JunkParameters()


class Token(NamedTuple):
    column: ColumnProfile
    text: str
    fraction: float  # of the column's cells
    is_foreign: bool


class JunkTokenDetector(Detector[None, ColumnBatch]):
    """The table `junk_tokens` has the tokens."""

    stage = "cell"
    state_type = NoneType

    def fit_state(self, table: FitTable, context: DetectionContext) -> None:
        columns = context.checked_text_columns if context.spec.detect.disguised_nulls else []
        values = {column.name: table.count_unresolved_values(column, context)[0] for column in columns}
        by_column = map_in_threads(lambda c: _list_tokens(c, values[c.name]), columns, len(table.sample))
        tokens = list(chain.from_iterable(by_column))
        junk = _select_junk(tokens, values, LabelColumns(table.sample, context))
        context.store_corrections("junk_tokens", map(_build_correction, junk))

    def detect_issues(self, batch: ColumnBatch, state: None, context: DetectionContext) -> Iterator[pa.Table]:
        yield from context.look_up_corrections("junk_tokens", batch)


def _list_tokens(column: ColumnProfile, values: ValueCounts) -> list[Token]:
    fractions = values.counts / max(values.cell_count, 1)
    is_token = (values.counts >= PARAMETERS.min_count) & (fractions <= PARAMETERS.max_fraction)
    if not is_token.any():
        return []
    is_token &= ~values.match_pattern(CATCH_ALL_PATTERN)
    is_token &= ~to_mask(pc.is_in(pc.utf8_lower(values.texts), pa.array(list_null_tokens(~NullContext(0)))))
    if column.is_continuous:
        is_token &= ~values.match_pattern(r"\d")
    is_foreign = np.full(len(values), True) if column.is_continuous else _match_foreign_values(values)
    indexes = np.flatnonzero(is_token)
    fields = (values.texts.take(indexes).to_pylist(), fractions[indexes].tolist(), is_foreign[indexes].tolist())
    return [Token(column, *token) for token in zip(*fields, strict=True)]


def _match_foreign_values(values: ValueCounts) -> BoolArray:
    classes = sum(values.match_pattern(pattern) << bit for bit, pattern in enumerate(CHARACTER_CLASS_PATTERNS))
    other_counts = np.bincount(classes, values.counts)[classes] - values.counts
    return other_counts <= PARAMETERS.max_foreign_fraction * values.cell_count


def _select_junk(tokens: list[Token], values: dict[str, ValueCounts], labels: LabelColumns) -> list[Token]:
    tokens_by_text = defaultdict(list)
    for token in tokens:
        tokens_by_text[token.text].append(token)

    def is_recurring(token: Token) -> bool:
        # A word in two numeric columns, such as "trace" for rain and snow, is a measurement.
        others = [other for other in tokens_by_text[token.text] if other.column.name != token.column.name]
        return any(
            not (token.column.is_continuous and other.column.is_continuous)
            and _are_unrelated(values[token.column.name], values[other.column.name], token.text)
            for other in others
        )

    def is_random(token: Token) -> bool:
        is_selected = to_mask(pc.equal(to_text(labels.sample[token.column.name]), token.text))
        max_concentration = PARAMETERS.max_lift * token.fraction + PARAMETERS.concentration_margin
        return labels.measure_concentration([token.column.name], is_selected) <= max_concentration

    certain = [token for token in tokens if token.is_foreign and is_recurring(token) and is_random(token)]
    if len(certain) < PARAMETERS.min_certain_count:
        return [token for token in certain if token.column.is_continuous]
    rate, certain_texts = np.median([token.fraction for token in certain]), {token.text for token in certain}
    return certain + [
        token
        for token in tokens
        if abs(np.log(token.fraction / rate)) <= np.log(PARAMETERS.max_rate_ratio * (1 + (token.text in certain_texts)))
        and token not in certain
        and (token.is_foreign or is_recurring(token))
        and is_random(token)
    ]


def _are_unrelated(first: ValueCounts, second: ValueCounts, token_text: str) -> bool:
    for values, others in ((first, second), (second, first)):
        is_shared = to_mask(pc.is_in(values.texts, others.texts)) & to_mask(pc.not_equal(values.texts, token_text))
        if values.compute_fraction(is_shared) > PARAMETERS.max_shared_fraction:
            return False
    return True


def _build_correction(token: Token) -> pa.Table:
    """Junk among numbers is a missing cell. Among labels it may be one, so it is replaced only with confidence."""
    handling = IssueHandling.EMPTY if token.column.is_continuous else IssueHandling.SUSPECT
    confidence = PARAMETERS.foreign_confidence if token.is_foreign else PARAMETERS.recurring_confidence
    evidence = "a junk token, like those in random rows of unrelated columns"
    issues = build_issue_table(
        np.array([0]), token.column.name, handling, IssueReason.DISGUISED_NULL, confidence, evidence
    )
    return build_corrections(issues, pa.array([token.text]))
