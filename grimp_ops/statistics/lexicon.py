"""Separates real words, such as "Iceland" beside "Ireland", from misspellings, by their frequency in English text."""

import gzip
import re
from functools import cache
from importlib.metadata import distribution
from itertools import repeat
from math import prod
from string import ascii_lowercase

import msgpack

_WORD_PATTERN = re.compile(r"[^\W_]+")
_MAX_WORD_LENGTH = 30  # letters; bounds the time of the search for edits
# Heuristics.
_MIN_REAL_FREQUENCY = 2e-7  # a fraction of the words of English text
_MIN_SPELLING_RATIO = 50  # of a word's frequency to that of its misspelling
_MIN_MISSPELLING_LENGTH = 5  # letters; most shorter abbreviations are one edit from a word


def compute_word_ratio(observed_text: str, intended_text: str) -> float:
    """Return the frequency of the words that only `observed_text` has, relative to those that it lacks, at most 1.

    It is 0 if `observed_text` has a new word that is not in the lexicon, or if the words that differ are none or have
    digits, as sizes and codes do.
    """
    observed_words, intended_words = (
        set(_WORD_PATTERN.findall(text.casefold())) for text in (observed_text, intended_text)
    )
    added, removed = sorted(observed_words - intended_words), sorted(intended_words - observed_words)
    if not "".join(added + removed).isalpha():
        return 0.0
    frequencies = load_frequencies()
    added_frequency = prod(frequencies.get(word, 0.0) for word in added)
    removed_frequency = prod(frequencies.get(word, 0.0) for word in removed)
    if not added_frequency:
        return 0.0
    return min(1.0, added_frequency / removed_frequency) if removed and removed_frequency else 1.0


def is_word(text: str) -> bool:
    """Return whether `text` has letters, and all its words are in the lexicon."""
    words = [word for word in _WORD_PATTERN.findall(text.casefold()) if not word.isdigit()]
    return bool(words) and all(word in load_frequencies() for word in words)


def is_real_word(word: str) -> bool:
    """Return whether the lower-case `word` is too frequent in the lexicon to be a common misspelling."""
    return load_frequencies().get(word, 0) >= _MIN_REAL_FREQUENCY


def has_misspelling(text: str) -> bool:
    """Return whether a long word of `text` is one edit from a word that is far more frequent in the lexicon."""
    frequencies = load_frequencies()
    words = [word for word in _WORD_PATTERN.findall(text.casefold()) if len(word) >= _MIN_MISSPELLING_LENGTH]
    return any(
        frequencies.get(other, 0) >= max(_MIN_SPELLING_RATIO * frequencies.get(word, 0), _MIN_REAL_FREQUENCY)
        for word in words
        if word.isalpha() and not is_real_word(word)
        for other in list_edited_words(word)
    )


def list_edited_words(word: str) -> set[str]:
    """Return the other words at an edit distance of one."""
    splits = [(word[:index], word[index:]) for index in range((len(word) + 1) * (len(word) <= _MAX_WORD_LENGTH))]
    rests = [(head, tail[skip:]) for head, tail in splits for skip in (0, 1)]
    words = {head + letter + tail for head, tail in rests for letter in ("", *ascii_lowercase)}
    return (words | {head + tail[1::-1] + tail[2:] for head, tail in splits}) - {word, ""}


@cache
def load_frequencies() -> dict[str, float]:
    """Return the large English list of `wordfreq`, most frequent first. Importing that package would take 0.5 s."""
    path = str(distribution("wordfreq").locate_file("wordfreq/data/large_en.msgpack.gz"))
    with gzip.open(path) as file:
        _header, *words_by_centibel = msgpack.unpackb(file.read())
    frequencies: dict[str, float] = {}
    for centibel, words in enumerate(words_by_centibel):
        frequencies.update(zip(words, repeat(10 ** (-centibel / 100))))
    return frequencies
