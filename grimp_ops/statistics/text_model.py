"""A language model of one column's values: the probability of a text that no other row has.

A text is a sequence of tokens: words, runs of digits, and other characters. An n-gram model gives the class of each
token. A word then comes from the column's other values, from the lexicon, or from an n-gram model of letters.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import islice, pairwise
from math import exp, log, sqrt

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import factorize_array
from grimp_ops.data.patterns import simplify_pattern
from grimp_ops.statistics.lexicon import is_real_word, list_edited_words, load_frequencies

START, END = "\x02", "\x03"
_WORD_PATTERN = re.compile(r"[^\W\d_]+")
TOKEN_PATTERN = re.compile(rf"{_WORD_PATTERN.pattern}|\d+|.", re.DOTALL)
UNSEEN_PROBABILITY = 1e-3  # of one symbol before any count
# Heuristics.
_SPELLING_WORD_COUNT = 3000  # the most frequent words of the lexicon, which the model of letters is trained on too
_ROOT_FREQUENCY_SUM = 130  # of the lexicon. Rare words of a column follow the root of their frequency in English.
_MAX_TYPO_COUNT = 8  # values with one misspelled word
_MIN_CORRECTION_RATIO = 10  # of a word's count to that of its recurring misspelling
_MIN_PART_COUNT = 3  # values with each of two words that may have lost their space
_MAX_SHAPE_LENGTH = 30  # characters; bounds the run time


class TrigramModel:
    """Interpolated absolute discounting by a whole count, so that a training sequence does not support itself."""

    def __init__(self, counts: Counter[Sequence[str]]) -> None:
        """`counts` are from `count_ngrams`."""
        self._counts = counts
        self._context_counts: Counter[Sequence[str]] = Counter()
        self._successor_counts = Counter(ngram[:-1] for ngram in self._counts)
        for ngram, count in self._counts.items():
            self._context_counts[ngram[:-1]] += count
        self.get_log_probability = cache(lambda ngram: log(self._compute_probability(ngram)))

    def score_symbols(self, sequence: Sequence[str]) -> list[float]:
        """Return the log probability of each symbol after the first."""
        return [self.get_log_probability(sequence[max(end - 3, 0) : end]) for end in range(2, len(sequence) + 1)]

    def _compute_probability(self, ngram: Sequence[str]) -> float:
        lower = self._compute_probability(ngram[1:]) if len(ngram) > 1 else UNSEEN_PROBABILITY
        if not (total := self._context_counts[ngram[:-1]]):
            return lower
        return (max(self._counts[ngram] - 1, 0) + self._successor_counts[ngram[:-1]] * lower) / total


class TextModel:
    """`texts` are a column's distinct values. `shapes` are results of `classify_tokens`, for valid values."""

    def __init__(self, texts: Sequence[str], shapes: Iterable[Sequence[str]]) -> None:
        self._classes = TrigramModel(count_ngrams(shapes))
        self._frequencies = load_frequencies()
        counts = Counter(word for text in texts for word in list_words(text))
        self._counts, self._total = counts, counts.total() + 1
        self._word_pairs = {pair for text in texts for pair in pairwise(text.lower().split(" "))}
        self.separators = [text for text, _ in Counter(re.findall(r"[^\w]", "".join(texts))).most_common(2)]
        self.get_neighbors = cache(self._find_neighbors)
        for word in [word for word, count in counts.items() if 1 < count <= _MAX_TYPO_COUNT]:
            min_count = _MIN_CORRECTION_RATIO * counts[word]
            if not is_real_word(word) and any(
                counts[other] >= min_count for other in list_edited_words(word) & counts.keys()
            ):
                counts[word] = 1
        unique_words = [word for word, count in counts.items() if count == 1]
        listed_count = sum(word in self._frequencies for word in unique_words)
        self._lexicon_weight = (listed_count + 0.5) / self._total / _ROOT_FREQUENCY_SUM
        self._spelling_weight = (len(unique_words) - listed_count + 0.5) / self._total
        letter_counts = count_ngrams(START + word + END for word in counts)
        self._letters = TrigramModel(letter_counts + _count_lexicon_ngrams() if counts else letter_counts)
        self._get_token_score = cache(self._score_token)

    def is_known(self, word: str) -> bool:
        return self._counts[word] > 1 or is_real_word(word)

    def are_separate_words(self, first: str, second: str) -> bool:
        """Return whether other values have the pair, or have each word often. Many valid words are compounds."""
        is_frequent = min(self._counts[first], self._counts[second]) >= _MIN_PART_COUNT
        return (first, second) in self._word_pairs or (is_frequent and min(len(first), len(second)) > 2)

    def score_classes(self, tokens: Sequence[str]) -> list[float]:
        """Return the log probability of the class of each token after the first."""
        return self._classes.score_symbols(classify_tokens(tokens))

    def score_tokens(self, tokens: Sequence[str], own_words: Collection[str]) -> float:
        """Return the log probability of `tokens`, without the counts of the value that has `own_words`."""
        scores = [self._get_token_score(token, token.lower() in own_words) for token in tokens]
        return sum(self.score_classes(tokens)) + sum(scores)

    def _find_neighbors(self, word: str) -> list[str]:
        """Return the words that another value or the lexicon has, and that one lost or wrong letter makes `word`."""
        edited = list_edited_words(word)
        return sorted({*(edited & self._counts.keys()), *filter(is_real_word, edited & self._frequencies.keys())})

    def _score_token(self, token: str, is_own: bool) -> float:
        if not token.isalpha():
            return -len(token) * log(10) * token.isdigit()
        word = token.lower()
        probability = max(self._counts[word] - is_own, 0) / self._total
        probability += self._lexicon_weight * sqrt(self._frequencies.get(word, 0))
        probability += self._spelling_weight * exp(sum(self._letters.score_symbols(START + word + END)))
        return log(max(probability, 1e-300)) - len(token) * log(2) * (_classify_token(token) == "aA")


def describe_shapes(texts: pa.Array, *, has_magnitude: bool) -> pa.Array:
    """Return the shape of each text. With `has_magnitude`, each digit before a decimal point has its own symbol."""
    codes, shapes = factorize_array(texts)
    shapes = pc.utf8_slice_codeunits(shapes, 0, _MAX_SHAPE_LENGTH)
    for pattern, replacement in ((r"\pL[\pL ]*", "a"), (r"\.\d+", "."), (r"\d" if has_magnitude else r"\d+", "9")):
        shapes = pc.replace_substring_regex(shapes, simplify_pattern(pattern, shapes), replacement)
    return shapes.take(pa.array(codes, mask=codes < 0))


def count_ngrams(sequences: Iterable[Sequence[str]]) -> Counter[Sequence[str]]:
    """Count the slices of up to three symbols. The sequences are strings or tuples."""
    return Counter(
        [one[start : start + size] for one in sequences for size in (1, 2, 3) for start in range(len(one) - size + 1)]
    )


@cache
def _count_lexicon_ngrams() -> Counter[Sequence[str]]:
    return count_ngrams(START + word + END for word in islice(load_frequencies(), _SPELLING_WORD_COUNT))


def split_tokens(text: str) -> list[str]:
    return TOKEN_PATTERN.findall(START + text + END)


def list_words(text: str) -> set[str]:
    return set(_WORD_PATTERN.findall(text.lower()))


def classify_tokens(tokens: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(_classify_token, tokens))


def _classify_token(token: str) -> str:
    if token.isalpha():
        return "a" if token.islower() else "A" if token.isupper() else "Aa" if token.istitle() else "aA"
    return f"9 x {len(token)}" if token.isdigit() else token
