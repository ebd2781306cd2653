import pytest
from wordfreq import get_frequency_dict

from grimp_ops.statistics.lexicon import compute_word_ratio, load_frequencies


@pytest.mark.parametrize(
    ("observed", "intended", "minimum", "maximum"),
    [
        ("Iceland", "Ireland", 0.1, 1),
        ("West Virginia", "Virginia", 1, 1),
        ("recieve", "receive", 1e-4, 0.01),
        ("Standrd Class", "Standard Class", 0, 0),
        ("Room 12", "Room 13", 0, 0),
    ],
)
def test_compute_word_ratio_separates_words_from_misspellings(observed, intended, minimum, maximum):
    assert minimum <= compute_word_ratio(observed, intended) <= maximum


def test_load_frequencies_equals_list_of_wordfreq():
    assert list(load_frequencies().items()) == list(get_frequency_dict("en", wordlist="large").items())
