"""Corrects rare values, whose correction may be in no other row, by a noisy channel over the column's TextModel.

The odds of a correction are its probability, times that of the channel's edit, divided by the probability of the
observed text. Expectation-maximization fits the rate of each channel to each column.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from math import log
from operator import eq
from string import digits

import numpy as np
import pyarrow as pa
from rapidfuzz.distance import Prefix

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, ValueCounts, factorize_array
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import build_corrections
from grimp_ops.detect.formats import unescape_apostrophes
from grimp_ops.detect.issues import MIN_ISSUE_PROBABILITY, build_issue_table
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.statistics.error_mixture import fit_channel_rates
from grimp_ops.statistics.grouping import find_group_argmax, sum_by_group
from grimp_ops.statistics.text_model import (
    END,
    TOKEN_PATTERN,
    UNSEEN_PROBABILITY,
    TextModel,
    classify_tokens,
    list_words,
    split_tokens,
)


class Channel(IntEnum):
    AN_ADDED_LETTER = 0
    AN_ADDED_CHARACTER = 1
    A_LOST_CHARACTER = 2
    A_WRONG_CHARACTER = 3
    TWO_EXCHANGED_CHARACTERS = 4
    A_REVERSAL = 5
    ANOTHER_CASE = 6
    SEVERAL_WRONG_LETTERS = 7
    AN_ADDED_DIGIT = 8


@dataclass(frozen=True)
class RareTypoParameters:
    """The `max_` counts bound the run time. The other values are heuristics."""

    max_value_count: int = 20_000  # of a column, which train its model
    max_shape_count: int = 3000
    max_suspect_count: int = 10_000  # values of a table
    max_length: int = 150  # characters
    max_surprise_count: int = 4  # tokens of a value
    max_frequent_count: int = 100  # values of one length
    min_class_probability: float = 0.01  # of a token that is no surprise
    min_shape_fraction: float = 0.03  # of the values, with a regular sequence of token classes
    min_regular_fraction: float = 0.75  # of the values, in a column of identifiers
    kept_letter_probability: float = 0.4  # in the channel SEVERAL_WRONG_LETTERS
    log_ratio_factor: float = 0.8  # for the evidence of an error, because the language model is overconfident
    valid_rates: tuple[float, ...] = (0.01, 1e-3, 0.01, 0.01, 1e-3, 0, 1e-3, 1e-3, 0.1)  # by Channel, for each suspect
    word_end_probability: float = 0.12  # after a letter of a random word
    pooled_rate_factor: float = 0.3  # of the table's rate, for a channel that is not significant in a column
    min_known_error_rate: float = 1e-4  # of each channel, for a value that does not parse
    trust: float = 0.945  # of confidence and of support: below the default min_confidence, unless the row agrees


PARAMETERS = RareTypoParameters()
_LOG_LETTER, _LOG_DIGIT = -log(26), -log(10)
_MAX_LOG_RATIO = 100  # nats; its exponential does not overflow

type Candidate = tuple[str, Channel, float, bool]  # the correction, log P(observed | it), and whether it is exact


class RareTypoModel:
    """The candidate corrections of one column's `values`. `is_error` marks those that are known to be errors."""

    def __init__(self, column: ColumnProfile, values: ValueCounts, is_error: BoolArray) -> None:
        self._column, self.values, self.searched = column, values, find_searched_values(column, values, is_error)
        self._texts: list[str] = values.texts.to_pylist()
        self._is_error, self._cell_count = is_error, values.cell_count
        valid = np.flatnonzero(~is_error)[: PARAMETERS.max_value_count].tolist()
        self._count_by_text = {self._texts[index]: int(values.counts[index]) for index in valid}
        training_texts = [text for text in self._count_by_text if len(text) <= PARAMETERS.max_length]
        self._model = TextModel(training_texts, _list_regular_shapes(training_texts))
        self._frequent_by_length = defaultdict(list)
        for text, count in self._count_by_text.items():
            if count > 1 and not column.is_continuous:
                self._frequent_by_length[len(text)].append(text)
        self._log_rare_count = log(((values.counts == 1) & ~is_error).sum() + 1)

    def fit_candidates(self, max_suspect_count: int) -> FloatArray:
        """Return P(value | an error of the channel) / P(value | no error), by searched cell and channel."""
        candidates, suspect_count = [], 0
        for position, index in enumerate(self.searched[: PARAMETERS.max_value_count].tolist()):
            found = list(self._score_candidates(self._texts[index], self._is_error[index]))
            candidates += [(position, *candidate) for candidate in found]
            suspect_count += bool(found)
            if suspect_count >= max_suspect_count:
                break
        positions, texts, channels, log_ratios, is_exact = zip(*candidates, strict=True) if candidates else [()] * 5
        self._positions, self._channels = np.array(positions, int), np.array(channels, int)
        self._proposals, self._is_exact = pa.array(texts, pa.string()), np.array(is_exact, bool)
        tempered = np.minimum(log_ratios, PARAMETERS.log_ratio_factor * np.array(log_ratios))
        self._ratios = np.exp(tempered.clip(max=_MAX_LOG_RATIO))
        if self._column.is_continuous:
            self._ratios *= ~np.isnan(self._column.to_numbers(self._proposals))
        # The cells of frequent values count as cells without an error.
        cell_count = max(self._cell_count * (position + 1) // len(self.searched), position + 1)
        # Valid values are also derived from others, as a plural is. That part of a channel is no error.
        valid_rates = np.take(PARAMETERS.valid_rates, self._channels) * suspect_count / cell_count
        valid_rates *= ~self._is_error[self.searched[self._positions]]
        self._ratios /= 1 + sum_by_group(self._positions, valid_rates * self._ratios)[self._positions]
        ratios = np.zeros((min(cell_count, PARAMETERS.max_value_count), len(Channel)))
        np.add.at(ratios, (self._positions, self._channels), self._ratios)
        return ratios

    def list_corrections(self, rates: FloatArray) -> pa.Table:
        is_error = self._is_error[self.searched[self._positions]]
        odds = self._ratios * np.maximum(rates[self._channels], PARAMETERS.min_known_error_rate * is_error)
        totals = sum_by_group(self._positions, odds)
        codes = factorize_array(self._proposals)[0] * len(self.searched) + self._positions
        corrections = np.unique(codes, return_inverse=True)[1]
        odds = sum_by_group(corrections, odds * self._is_exact)[corrections]
        best = find_group_argmax(self._positions, odds, self._ratios)
        best = best[odds[best] > 0]
        totals = totals[self._positions[best]]
        confidence = PARAMETERS.trust * np.where(is_error[best], 1, totals / (1 + totals))
        support = PARAMETERS.trust * odds[best] / totals
        names = [channel.name.lower().replace("_", " ") for channel in Channel]
        evidence = pa.array([f"unlike the column's other values, but for {name}" for name in names])
        issues = build_issue_table(
            self.searched[self._positions[best]],
            self._column.name,
            IssueHandling.SUSPECT,
            IssueReason.TYPO,
            confidence,
            evidence.take(self._channels[best]),
            unescape_apostrophes(self._proposals.take(best)),
            support,
        )
        return build_corrections(issues.filter(confidence >= MIN_ISSUE_PROBABILITY), self.values.texts)

    def _score_candidates(self, text: str, is_error: bool) -> Iterator[Candidate]:
        """Yield the candidates with their log likelihood ratios, or none if no token of `text` is a surprise."""
        if len(text) > PARAMETERS.max_length:
            return
        model, tokens = self._model, split_tokens(text)
        surprises = [
            index
            for index, score in enumerate(model.score_classes(tokens), 1)
            if score < log(PARAMETERS.min_class_probability)
            or (tokens[index].isalpha() and not model.is_known(tokens[index].lower()))
        ]
        if not surprises:
            return
        own_words, ends = set() if is_error else list_words(text), list(accumulate(map(len, tokens)))
        observed_score, padded = model.score_tokens(tokens, own_words), "".join(tokens)

        def compute_log_ratio(correction: str, score_change: float) -> float:
            if count := self._count_by_text.get(correction):
                return max(score_change, log(count) - self._log_rare_count - observed_score)
            return score_change

        for correction, channel, log_probability in self._list_rewrites(text):
            change = model.score_tokens(split_tokens(correction), own_words) - observed_score
            yield correction, channel, log_probability + compute_log_ratio(correction, change), True
        # The random letters may have replaced those of a value that no other row has.
        random_score = sum(model.score_classes(tokens)) + sum(map(str.isalpha, text)) * _LOG_LETTER
        random_score += len(list_words(text)) * log(PARAMETERS.word_end_probability)
        random_score += sum(map(str.isdigit, text)) * _LOG_DIGIT
        yield text, Channel.SEVERAL_WRONG_LETTERS, random_score - observed_score, False
        visited = set()
        for index in surprises[: PARAMETERS.max_surprise_count]:
            # Only the tokens near an edit are scored again.
            first, last = max(index - 3, 0), min(index + 4, len(tokens))
            start, end = ends[first] - len(tokens[first]), ends[last - 1]
            window_score = model.score_tokens(tokens[first:last], own_words)
            for edit in _list_edits(padded, ends[index - 1], tokens[index], model):
                if edit not in visited:
                    visited.add(edit)
                    edit_start, edit_end, replacement, channel, log_probability, is_exact = edit
                    window = padded[start:edit_start] + replacement + padded[edit_end:end]
                    change = model.score_tokens(TOKEN_PATTERN.findall(window), own_words) - window_score
                    if correction := (padded[:start] + window + padded[end:])[1:-1]:
                        log_ratio = log_probability - log(len(text)) + compute_log_ratio(correction, change)
                        yield correction, channel, log_ratio, is_exact

    def _list_rewrites(self, text: str) -> Iterator[tuple[str, Channel, float]]:
        """Yield the corrections of the whole `text`, each with its channel and log P(`text` | the correction)."""
        if text != text[::-1]:
            yield text[::-1], Channel.A_REVERSAL, 0
        for correction in sorted({text.swapcase(), *((text.title(),) * (text.isupper() or text.islower()))} - {text}):
            yield correction, Channel.ANOTHER_CASE, 0
        kept, changed = log(PARAMETERS.kept_letter_probability), log(1 - PARAMETERS.kept_letter_probability)
        shape, letter_count = classify_tokens(split_tokens(text)), sum(map(str.isalpha, text))
        for correction in self._frequent_by_length[len(text)][: PARAMETERS.max_frequent_count]:
            changed_count = len(text) - sum(map(eq, text, correction, strict=True))
            if 0 < changed_count <= letter_count and classify_tokens(split_tokens(correction)) == shape:
                log_probability = changed_count * (changed + _LOG_LETTER) + (letter_count - changed_count) * kept
                yield correction, Channel.SEVERAL_WRONG_LETTERS, log_probability


def _list_edits(
    text: str, start: int, token: str, model: TextModel
) -> Iterator[tuple[int, int, str, Channel, float, bool]]:
    """Yield the inverses of the single errors at `token`, which is at `start` of the padded `text`.

    Each has a range of `text`, its replacement, the channel, the log probability of the error's character, and
    whether the replacement is exact. A lost digit is not: "1" stands for all ten.
    """
    for index in range(max(start - 1, 1), min(start + len(token) + 1, len(text) - 1)):
        before, character, after = text[index - 1], text[index], text[index + 1]
        is_letter = character.isascii() and character.isalpha()
        log_character = _LOG_LETTER if character.isascii() else log(UNSEEN_PROBABILITY)
        channel = Channel.AN_ADDED_DIGIT if character.isdigit() else Channel.AN_ADDED_CHARACTER
        yield index, index + 1, "", Channel.AN_ADDED_LETTER if is_letter else channel, log_character, True
        if after not in (character, END):
            yield index, index + 2, after + character, Channel.TWO_EXCHANGED_CHARACTERS, 0, True
        if character.isdigit() and not before.isdigit():
            yield index, index, "1", Channel.A_LOST_CHARACTER, -_LOG_DIGIT, False
        if character.isalpha() and index == start and len(token) == 1:
            for replacement in (*digits, *model.separators):
                yield index, index + 1, replacement, Channel.A_WRONG_CHARACTER, log_character, True
        elif character.isalpha() and (before.isdigit() or after.isdigit()):
            yield index, index + 1, "1", Channel.A_WRONG_CHARACTER, log_character - _LOG_DIGIT, False
    for index in range(1, len(token)):
        if model.are_separate_words(token[:index].lower(), token[index:].lower()):
            yield start + index, start + index, " ", Channel.A_LOST_CHARACTER, 0, True
    for word in model.get_neighbors(token.lower()) if token.isalpha() else ():
        index = Prefix.similarity(word, token.lower())
        is_lost = len(word) > len(token)
        if is_lost or (len(word) == len(token) and word[index + 1 :] == token[index + 1 :].lower() != word[index:]):
            channel = Channel.A_LOST_CHARACTER if is_lost else Channel.A_WRONG_CHARACTER
            for letter in (word[index], word[index].upper()):
                yield start + index, start + index + (not is_lost), letter, channel, _LOG_LETTER * (not is_lost), True


def _list_regular_shapes(texts: list[str]) -> list[tuple[str, ...]]:
    """Return the token classes of `texts`. Among identifiers, a rare shape is omitted as a probable error."""
    texts = texts[:: len(texts) // PARAMETERS.max_shape_count + 1]
    shapes = [classify_tokens(split_tokens(text)) for text in texts]
    counts, min_count = Counter(shapes), PARAMETERS.min_shape_fraction * len(texts)
    regular = [(text, shape) for text, shape in zip(texts, shapes, strict=True) if counts[shape] >= min_count]
    identifier_count = sum(any(map(str.isdigit, text)) for text, _ in regular)
    return (
        [shape for _, shape in regular] if identifier_count >= PARAMETERS.min_regular_fraction * len(texts) else shapes
    )


def find_searched_values(column: ColumnProfile, values: ValueCounts, is_error: BoolArray) -> IntArray:
    """A number or a date that parses is not searched, because its digits follow no pattern."""
    return np.flatnonzero(is_error | ((values.counts == 1) & (not column.is_continuous)))


def list_rare_corrections(models: Sequence[RareTypoModel]) -> Iterator[pa.Table]:
    """Yield the corrections of each of a table's `models`, which share the search budget by their sizes."""
    if not (searched_count := sum(len(model.searched) for model in models)):
        return
    limits = [PARAMETERS.max_suspect_count * len(model.searched) // searched_count + 100 for model in models]
    ratios = [model.fit_candidates(limit) for model, limit in zip(models, limits, strict=True)]
    pooled_rates = PARAMETERS.pooled_rate_factor * fit_channel_rates(np.concatenate(ratios))
    for model, model_ratios in zip(models, ratios, strict=True):
        yield model.list_corrections(np.maximum(fit_channel_rates(model_ratios), pooled_rates))
