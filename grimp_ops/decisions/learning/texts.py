"""Comparisons of cell texts, which the rules, the calibration and the selection of rows share."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from rapidfuzz.distance import OSA

from grimp_ops.data.arrays import BoolArray
from grimp_ops.decisions.cells import format_cells
from grimp_ops.statistics.lexicon import has_misspelling, is_word

# Heuristics.
MIN_SIMILARITY = 0.5  # normalized edit similarity, from which one text may be a misspelling of another
MAX_TEXT_LENGTH = 200  # characters; bounds the run time
MAX_RARE_COUNT = 2  # cells of a rare value
MIN_FREQUENT_COUNT = 10  # cells of a frequent value
_MAX_RARE_FRACTION = 0.1  # of a column's cells; above it, the column's set of values is open
_TOKEN_PATTERN = re.compile(r"\w+|\s+|[^\w\s]+")


class Edit(NamedTuple):
    """A replacement of whole tokens: words, runs of whitespace, and runs of punctuation."""

    removed: str
    inserted: str
    is_prefix: bool
    is_suffix: bool

    @property
    def is_punctuation(self) -> bool:
        return not re.search(r"\w", self.removed + self.inserted)

    def apply(self, texts: pd.Series) -> pd.Series:
        """Return the edited `texts` that differ from their originals."""
        texts = texts[texts.str.contains(self.removed, regex=False, na=False)]
        boundaries = [r"\b" if re.match(r"\w", self.removed[index]) else "" for index in (0, -1)]
        start, end = "^" if self.is_prefix else boundaries[0], "$" if self.is_suffix else boundaries[1]
        pattern = re.compile(start + re.escape(self.removed) + end)
        edited = texts.map({text: pattern.sub(lambda _: self.inserted, text) for text in texts.unique()}).astype("str")
        return edited[(edited != texts) & (edited != "")]


def list_edits(old_text: str, new_text: str) -> Iterator[Edit]:
    """Yield the edits from `old_text` to `new_text`, or none if the texts are unrelated."""
    if max(len(old_text), len(new_text)) > MAX_TEXT_LENGTH or not is_similar(old_text, new_text):
        return
    old, new = _TOKEN_PATTERN.findall(old_text), _TOKEN_PATTERN.findall(new_text)
    for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag != "equal":
            yield Edit("".join(old[start:end]), "".join(new[new_start:new_end]), start == 0, end == len(old))


def is_similar(left: str, right: str) -> bool:
    return OSA.normalized_similarity(left.casefold(), right.casefold()) >= MIN_SIMILARITY


def match_texts(left: pd.Series, right: pd.Series) -> BoolArray:
    """Return where the aligned series hold equal texts or equal numbers. A null matches nothing."""
    left_numbers, right_numbers = (pd.to_numeric(side, errors="coerce") for side in (left, right))
    return ((left == right) | (left_numbers == right_numbers)).to_numpy(bool)


def convert_to_texts(table: pa.Table, names: list[str], first_row: int = 0) -> pd.DataFrame:
    """Return the canonical text of the columns `names`, indexed by table row."""
    index = pd.RangeIndex(first_row, first_row + len(table))
    return pd.DataFrame({name: pd.array(format_cells(table[name]), "str") for name in names}, index)


def list_stray_values(counts: pd.Series) -> list[str]:
    """Return the rare non-words of a column with a closed set of values. `counts` are its value counts."""
    rare = counts[counts <= MAX_RARE_COUNT]
    if rare.sum() > _MAX_RARE_FRACTION * counts.sum():
        return []
    return [text for text in rare.index if is_non_word(text)]


def is_non_word(text: str) -> bool:
    """A text with a digit may be a valid code."""
    return len(text) <= MAX_TEXT_LENGTH and not re.search(r"\d", text) and (not is_word(text) or has_misspelling(text))
