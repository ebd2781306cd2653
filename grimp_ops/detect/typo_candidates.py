"""Pairs each rare value with the frequent values of which it may be a typo, and scores it as a valid value."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from math import log

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz import process
from rapidfuzz.distance import OSA

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, ValueCounts, factorize_array
from grimp_ops.statistics.edit_model import TEXT_EDITS, EditDescription, EditType, describe_edit, strip_common_affixes

WORD_SEPARATOR_PATTERN = re.compile("[ _]")
MODEL_NUMBER_PATTERN = re.compile(r"[A-Za-z]\d|\d[A-Za-z]")
TOKEN_PATTERN = re.compile(r"\w+|\W")
EDIT_COST = 400  # hundredths of a nat; a heuristic


@dataclass(frozen=True)
class TypoSearchParameters:
    """The `max_` counts bound time and memory. The other values are heuristics, tuned on the benchmark tables."""

    max_corrections_per_typo: int = 3
    max_comparison_count: int = 20_000_000
    max_block_comparison_count: int = 2_000_000
    max_typo_count: int = 30_000
    max_pair_count: int = 20_000
    max_language_model_value_count: int = 2000
    min_prefix_length: int = 3  # characters that a truncation keeps
    max_suffix_length: int = 6  # characters
    min_count_ratio: int = 3  # of a correction to its typo
    max_relative_distance: float = 0.75  # edits for each character of the correction
    characters_per_edit: int = 8  # of the correction, for each additional edit that is allowed
    min_distant_count: int = 10  # cells of a correction, from which more distant typos are allowed
    min_shape_fraction: float = 0.02  # of the cells, for a common character pattern
    min_identifier_count: int = 200  # distinct values, above which a well-formed identifier is no typo
    max_minor_token_length: int = 3  # characters
    # The probability of each EditType between two similar valid values.
    valid_edit_priors: tuple[float, ...] = (0.13, 0.02, 0.15, 0.3, 0.02, 0.002, 0.13, 0.15, 0.05, 0.05)
    letter_class_size: int = 15  # the effective number of letters, which are not equally likely
    new_value_prior: float = 0.2  # the probability of a new value's word structure


PARAMETERS = TypoSearchParameters()


class SimilarityClass(IntEnum):
    DIGITS_DIFFER = 0  # like two sizes or two identifiers
    COMMON_SHAPE = 1
    RARE_SHAPE = 2


@dataclass(frozen=True)
class CandidatePairs:
    """Each field has one entry for each pair of a possible typo and its correction."""

    typo_indexes: IntArray  # into the column's values
    correction_indexes: IntArray
    edits: list[EditDescription]
    similarity_classes: IntArray
    is_minor_edit: BoolArray  # valid values often differ in this way
    log_derived_probability: FloatArray  # of the typo's text, as a valid value derived from the correction
    log_new_probability: FloatArray  # of the typo's text, as an unrelated valid value
    changes_digits: BoolArray


def find_candidate_pairs(
    values: ValueCounts, is_error: BoolArray, is_valid: BoolArray, budget_fraction: float
) -> CandidatePairs:
    """`values` are sorted by descending count. `budget_fraction`, at most 1, scales the limits of the search."""
    texts: list[str] = values.texts.to_pylist()
    counts, lengths = values.counts, np.array([len(text) for text in texts], int)
    is_compared = lengths <= TEXT_EDITS.max_length
    corrections = np.flatnonzero(~is_error & (counts >= PARAMETERS.min_count_ratio) & is_compared)
    is_rare = counts * PARAMETERS.min_count_ratio <= counts[corrections].max(initial=0)
    typos = np.flatnonzero(~is_valid & is_rare & is_compared)
    shapes = _encode_shapes(values.texts, {"[A-Z]+": "A", "[a-z]+": "a", r"\d": "9"})
    shape_counts = np.bincount(shapes[corrections], counts[corrections], len(values))
    has_common_shape = (shape_counts >= PARAMETERS.min_shape_fraction * shape_counts.sum())[shapes]
    if len(corrections) > PARAMETERS.min_identifier_count:
        typos = typos[~(has_common_shape & values.match_pattern(r"\d"))[typos]]
    typos = typos[-PARAMETERS.max_typo_count :]
    corrections = corrections[: int(budget_fraction * PARAMETERS.max_comparison_count / max(len(typos), 1))]
    frequent = corrections[: PARAMETERS.max_language_model_value_count]
    language_model = LanguageModel([texts[index] for index in frequent], counts[frequent])
    nearest = _find_nearest_values(texts, counts, lengths, typos, corrections)
    found = np.concatenate([nearest, _find_rearranged_values(texts, counts, typos, frequent)], axis=1)
    typos, corrections, costs = found[:, np.sort(np.unique(found[:2], axis=1, return_index=True)[1])]
    kept = np.sort(np.argsort(costs, kind="stable")[: int(budget_fraction * PARAMETERS.max_pair_count)])
    typos, corrections = typos[kept], corrections[kept]
    pairs = [(texts[i], texts[j], describe_edit(texts[i], texts[j])) for i, j in zip(corrections, typos, strict=True)]
    digit_shapes = _encode_shapes(values.texts, {r"\d+": "9"})
    digits_differ = digit_shapes[typos] == digit_shapes[corrections]
    is_common = has_common_shape[typos] | (shapes[typos] == shapes[corrections])
    shape_classes = np.where(is_common, SimilarityClass.COMMON_SHAPE, SimilarityClass.RARE_SHAPE)
    return CandidatePairs(
        typo_indexes=typos,
        correction_indexes=corrections,
        edits=[edit for _, _, edit in pairs],
        similarity_classes=np.where(digits_differ, SimilarityClass.DIGITS_DIFFER, shape_classes),
        is_minor_edit=np.array([_is_minor_edit(*pair[:2]) for pair in pairs], bool) | digits_differ,
        log_derived_probability=np.array([language_model.score_derived_value(*pair) for pair in pairs]),
        log_new_probability=np.array([language_model.score_new_value(typo) for _, typo, _ in pairs]),
        changes_digits=np.array([_has_digit_change(*pair) for pair in pairs], bool),
    )


class LanguageModel:
    """Log probabilities from the words and the character classes of a column's frequent values."""

    def __init__(self, texts: list[str], counts: IntArray) -> None:
        self._class_counts: Counter[str] = Counter()
        for text, count in zip(texts, counts.tolist(), strict=True):
            for character in text:
                self._class_counts[_classify_character(character)] += count
        self._word_counts = Counter(word for text in texts for word in WORD_SEPARATOR_PATTERN.split(text))
        self._character_total, self._word_total = self._class_counts.total() or 1, self._word_counts.total() + 10
        self._get_character_score = cache(self._score_character)

    def score_new_value(self, text: str) -> float:
        return log(PARAMETERS.new_value_prior) + sum(
            max(self._score_characters(word), log(max(self._word_counts[word] - 1, 1e-200) / self._word_total))
            for word in WORD_SEPARATOR_PATTERN.split(text)
        )

    def score_derived_value(self, original: str, text: str, edit: EditDescription) -> float:
        score = log(PARAMETERS.valid_edit_priors[edit.edit_type]) - edit.log_position_count
        score += self._score_characters(edit.inserted_characters)
        if edit.edit_type < EditType.MULTIPLE_SUBSTITUTIONS:
            return score
        # Similar valid values mostly differ in one substring, such as a suffix or a word.
        return max(score, self.score_new_value(strip_common_affixes(original, text)[1]) - log(len(original)))

    def _score_characters(self, text: str) -> float:
        return sum(map(self._get_character_score, text))

    def _score_character(self, character: str) -> float:
        name = _classify_character(character)
        class_probability = min(1.0, 3 * self._class_counts[name] / self._character_total + 0.02)  # smoothed
        is_letter = name in ("a", "A") or len(name) > 1
        return log(class_probability / (PARAMETERS.letter_class_size if is_letter else 10 if name == "9" else 3))


def _find_nearest_values(
    texts: list[str], counts: IntArray, lengths: IntArray, typos: IntArray, corrections: IntArray
) -> IntArray:
    """Return three rows: the typo index, the correction index and the cost of each typo's cheapest corrections."""
    blocks = [np.empty((3, 0), int)]
    correction_texts = [texts[index] for index in corrections]
    max_distances = np.maximum(lengths[corrections] * PARAMETERS.max_relative_distance, 1).astype(np.int16)
    block_size = max(1, PARAMETERS.max_block_comparison_count // max(len(corrections), 1))
    for start in range(0, len(typos) if correction_texts else 0, block_size):
        block = typos[start : start + block_size]
        distances = process.cdist([texts[i] for i in block], correction_texts, scorer=OSA.distance, dtype=np.int16)
        rows, columns = np.nonzero(distances <= max_distances)
        typo, correction, distance = block[rows], corrections[columns], distances[rows, columns]
        limit = 1 + lengths[correction] // PARAMETERS.characters_per_edit
        distant_limit = np.where(lengths[typo] == lengths[correction], lengths[correction], limit + 1)
        is_near = distance <= np.where(counts[correction] >= PARAMETERS.min_distant_count, distant_limit, limit)
        is_near &= (counts[correction] >= PARAMETERS.min_count_ratio * counts[typo]) & (lengths[correction] > 1)
        typo, correction, distance = typo[is_near], correction[is_near], distance[is_near]
        cost = (EDIT_COST * distance.astype(int) - 100 * np.log(counts[correction])).astype(int)
        order = np.lexsort((cost, typo))
        rank = np.arange(len(order)) - np.searchsorted(typo[order], typo[order])
        blocks.append(np.stack([typo, correction, cost])[:, order[rank < PARAMETERS.max_corrections_per_typo]])
    return np.concatenate(blocks, axis=1)


def _find_rearranged_values(texts: list[str], counts: IntArray, typos: IntArray, corrections: IntArray) -> IntArray:
    """Return the rows of `_find_nearest_values` for the channels of many edits: reversal, truncation and a suffix."""
    index_by_text = {texts[index]: index for index in corrections.tolist()}
    indexes_by_typo = defaultdict(list)
    for text, index in index_by_text.items():
        for typo in (text[::-1], *(text[:end] for end in range(PARAMETERS.min_prefix_length, len(text) - 1))):
            indexes_by_typo[typo].append(index)
    rows = []
    for typo in typos.tolist():
        text = texts[typo]
        ends = range(max(len(text) - PARAMETERS.max_suffix_length, PARAMETERS.min_prefix_length), len(text) - 1)
        indexes = indexes_by_typo.get(text, [])[: PARAMETERS.max_corrections_per_typo]
        indexes += [index_by_text[text[:end]] for end in ends if text[:end] in index_by_text]
        rows += [
            (typo, index, int(2 * EDIT_COST - 100 * log(counts[index])))
            for index in indexes
            if counts[index] >= PARAMETERS.min_count_ratio * counts[typo]
        ]
    return np.array(rows, int).reshape(-1, 3).T


@cache
def _classify_character(character: str) -> str:
    if not character.isalnum():
        return character
    if character.isdigit():
        return "9"
    return ("A" if character.isupper() else "a") if character.isascii() else f"script {ord(character) >> 8}"


def _encode_shapes(texts: pa.Array, replacement_by_pattern: dict[str, str]) -> IntArray:
    for pattern, replacement in replacement_by_pattern.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return factorize_array(texts)[0]


def _has_digit_change(correction: str, typo: str, edit: EditDescription) -> bool:
    deletes_digit = sum(map(str.isdigit, correction)) > sum(map(str.isdigit, typo))
    # A letter in a number may also have replaced a digit.
    may_replace_digit = edit.edit_type == EditType.INSERTION and not any(map(str.isalpha, correction))
    return deletes_digit or may_replace_digit or bool(re.search(r"\d", edit.inserted_characters))


def _is_minor_edit(correction: str, typo: str) -> bool:
    """Return whether the texts differ only in short tokens or model numbers, like "Type I" and "Type II"."""
    tokens = set(TOKEN_PATTERN.findall(correction)) ^ set(TOKEN_PATTERN.findall(typo))
    return all(
        len(token) <= PARAMETERS.max_minor_token_length or MODEL_NUMBER_PATTERN.search(token) for token in tokens
    )
