"""The typo model: the probability that a typing error turns an intended text or number into the observed one."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from math import comb, log
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz import process
from rapidfuzz.distance import OSA, Hamming, LCSseq, Levenshtein, Postfix, Prefix
from scipy.special import gammaln

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, to_mask

# Soft hyphen, zero-width space, direction marks, word joiner, byte order mark. Joiners, which spell words, are not.
INVISIBLE_PATTERN = r"[\x{ad}\x{200b}\x{200e}\x{200f}\x{202a}-\x{202e}\x{2060}\x{feff}]"


class EditType(IntEnum):
    """The error channels of text. Those before MULTIPLE_SUBSTITUTIONS are a single operation."""

    DELETION = 0
    TRANSPOSITION = 1
    INSERTION = 2
    SUBSTITUTION = 3
    FIRST_DELETION = 4  # of the first character
    REVERSAL = 5
    MULTIPLE_SUBSTITUTIONS = 6
    MULTIPLE_EDITS = 7
    TRUNCATION = 8  # by two or more characters
    SUFFIX = 9  # of two or more characters


@dataclass(frozen=True)
class TextEditParameters:
    """All values are heuristics."""

    max_length: int = 300  # characters that are compared
    alphabet_size: int = 40  # characters that a typo is likely to insert
    # Probabilities, by EditType.
    edit_type_priors: tuple[float, ...] = (0.19, 0.18, 0.2, 0.25, 0.025, 0.003, 0.07, 0.07, 0.007, 0.005)
    min_typo_similarity: float = 0.3  # normalized Levenshtein similarity below which a text is no typo
    near_duplicate_similarity: float = 0.5  # normalized OSA similarity
    typo_odds: float = 30.0  # likelihood ratio for an error, given a rare near-duplicate of the expected text


@dataclass(frozen=True)
class DigitEditParameters:
    """All values are heuristics."""

    min_digit_count: int = 3  # significant digits; shorter numbers are one edit apart by coincidence
    fraction_digits: int = 8  # digits that are compared after the decimal point
    typo_odds: float = 30.0  # likelihood ratio for an error, given a number one edit from the expected number


TEXT_EDITS = TextEditParameters()
DIGIT_EDITS = DigitEditParameters()


class EditDescription(NamedTuple):
    edit_type: EditType
    log_position_count: float  # log of the number of ways to apply edits of this type to the intended text
    inserted_characters: str

    @property
    def log_probability(self) -> float:
        """log P(the observed text | the intended text, edit_type), if all inserted characters are equally likely."""
        return -self.log_position_count - len(self.inserted_characters) * log(TEXT_EDITS.alphabet_size)


def describe_edit(intended_text: str, observed_text: str) -> EditDescription:
    distance, length = OSA.distance(intended_text, observed_text), max(len(intended_text), 1)
    inserted = "".join((Counter(observed_text) - Counter(intended_text)).elements())
    length_change = len(observed_text) - len(intended_text)
    if length_change == -1 and intended_text[1:] == observed_text and intended_text[0] != observed_text[:1]:
        return EditDescription(EditType.FIRST_DELETION, 0.0, "")
    if distance <= 1:
        same_length_type = EditType.SUBSTITUTION if inserted else EditType.TRANSPOSITION
        edit_type = {-1: EditType.DELETION, 1: EditType.INSERTION}.get(length_change, same_length_type)
        # Each character of a run, such as "ll", can be the deleted one.
        ways = sum(
            intended_text[:i] + intended_text[i + 1 :] == observed_text for i in range(length * (length_change < 0))
        )
        position_count = length - (edit_type == EditType.TRANSPOSITION and length > 1)
        return EditDescription(edit_type, log(position_count / max(ways, 1)), inserted)
    if intended_text[::-1] == observed_text:
        return EditDescription(EditType.REVERSAL, 0.0, "")
    if intended_text.startswith(observed_text):
        return EditDescription(EditType.TRUNCATION, log(length), "")
    if observed_text.startswith(intended_text):
        return EditDescription(EditType.SUFFIX, log(length_change), "".join(dict.fromkeys(inserted)))
    log_position_count = log(comb(max(length, len(observed_text)), distance))
    if not length_change and Hamming.distance(intended_text, observed_text) == distance:
        inserted = "".join(new for old, new in zip(intended_text, observed_text, strict=True) if old != new)
        return EditDescription(EditType.MULTIPLE_SUBSTITUTIONS, log_position_count + log(length), inserted)
    # Each edit has one of the four single-edit types.
    return EditDescription(EditType.MULTIPLE_EDITS, log_position_count + distance * log(4), inserted)


def compute_log_likelihood_ratio(intended_text: str, observed_text: str) -> float:
    """Return log P(observed_text | typo of intended_text) / P(observed_text | random text), clipped at 0."""
    if len(observed_text) > TEXT_EDITS.max_length:
        return 0.0
    edit = describe_edit(intended_text, observed_text)
    is_distant = Levenshtein.normalized_similarity(intended_text, observed_text) < TEXT_EDITS.min_typo_similarity
    if is_distant and edit.edit_type != EditType.REVERSAL:
        return 0.0
    log_probability = log(TEXT_EDITS.edit_type_priors[edit.edit_type]) + edit.log_probability
    return max(0.0, log_probability + len(observed_text) * log(TEXT_EDITS.alphabet_size / 2))


def normalize_rendering(texts: pa.Array) -> pa.Array:
    """Return `texts` in Unicode NFD, trimmed, without invisible characters, and with whitespace as single spaces."""
    visible = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, INVISIBLE_PATTERN, ""))
    return pc.utf8_normalize(pc.replace_substring_regex(visible, r"[\s\p{Zs}]+", " "), "NFD")


def normalize_texts(texts: pa.Array) -> pa.Array:
    return pc.utf8_lower(normalize_rendering(texts))


def strip_common_affixes(intended_text: str, observed_text: str) -> tuple[str, str]:
    """Return both texts without their common prefix and suffix."""
    start = Prefix.similarity(intended_text, observed_text)
    end = Postfix.similarity(intended_text[start:], observed_text[start:])
    return intended_text[start : len(intended_text) - end], observed_text[start : len(observed_text) - end]


def count_edits(observed: pa.Array, intended: pa.Array) -> IntArray:
    return process.cpdist(_truncate_texts(observed), _truncate_texts(intended), scorer=OSA.distance)


def match_near_duplicates(observed: pa.Array, intended: pa.Array) -> BoolArray:
    similarity = process.cpdist(_truncate_texts(observed), _truncate_texts(intended), scorer=OSA.normalized_similarity)
    return similarity >= TEXT_EDITS.near_duplicate_similarity


def match_letter_edits(observed: pa.Array, intended: pa.Array) -> BoolArray:
    """Return where the letters differ and `observed` adds no digit. Valid model numbers differ in their digits."""
    digits = [_truncate_texts(pc.replace_substring_regex(texts, r"\D+", "")) for texts in (observed, intended)]
    adds_no_digit = process.cpdist(*digits, scorer=LCSseq.similarity) == list(map(len, digits[0]))
    letters = [pc.replace_substring_regex(texts, r"\d+", "") for texts in (observed, intended)]
    return adds_no_digit & to_mask(pc.not_equal(*letters))


def match_digit_edits(observed: FloatArray, intended: FloatArray) -> BoolArray:
    """Return where the numbers differ by at most one digit edit, ignoring the sign and the decimal point."""
    numbers = [pa.array(np.abs(values).round(DIGIT_EDITS.fraction_digits)) for values in (observed, intended)]
    digits = [pc.utf8_trim(pc.replace_substring(n.cast(pa.string()), ".", ""), "0").to_pylist() for n in numbers]
    distance = process.cpdist(*digits, scorer=OSA.distance) if len(observed) else np.empty(0)
    return distance <= (np.array([len(text) for text in digits[1]]) >= DIGIT_EDITS.min_digit_count)


def compute_log_repeat_probability(count: IntArray, expected_count: FloatArray, dispersion: float) -> FloatArray:
    """Return the negative binomial log probability that one error occurs `count` times."""
    log_coefficient = gammaln(count + dispersion) - gammaln(dispersion) - gammaln(count + 1)
    total = expected_count + dispersion
    return log_coefficient + count * np.log(expected_count / total) + dispersion * np.log(dispersion / total)


def _truncate_texts(texts: pa.Array) -> list[str]:
    return pc.utf8_slice_codeunits(texts.fill_null(""), 0, TEXT_EDITS.max_length).to_pylist()
