import pyarrow as pa
import pyarrow.compute as pc
import pytest

from grimp_ops.data.patterns import simplify_pattern

ASCII_TEXTS = [*map(chr, range(128)), "ab c", "12 kg", "[a]", "--", r"\pL", None]


@pytest.mark.parametrize("pattern", [r"\pL[\pL ]*", r"^[^\pL\pN\s.,-]{1,3}$", r"\[\pL\]", r"\\pL", r"\pN+ \pL|\p{Sc}"])
@pytest.mark.parametrize("texts", [ASCII_TEXTS, [*ASCII_TEXTS, "é", "٣ é"]])
def test_simplify_pattern_keeps_the_matches(pattern, texts):
    array = pa.array(texts)
    expected = pc.replace_substring_regex(array, pattern, "#")
    assert pc.replace_substring_regex(array, simplify_pattern(pattern, array), "#") == expected


def test_simplify_pattern_replaces_unicode_classes_for_ascii_texts():
    assert simplify_pattern(r"\pL[^\pN]", pa.array(["a"])) == "[A-Za-z][^0-9]"
