import pyarrow as pa

from grimp_ops.data.arrays import ValueCounts
from grimp_ops.profile.null_tokens import INFERENCE_NULL_PATTERN, NullContext, list_null_tokens


def test_list_null_tokens_excludes_real_labels_from_any_column():
    assert {"n/a", "\\n"} <= set(list_null_tokens(NullContext.ANY_COLUMN))
    assert not {"none", "na", "-", "-1"} & set(list_null_tokens(NullContext.ANY_COLUMN))
    assert {"none", "-"} <= set(list_null_tokens(NullContext.NON_LABEL_COLUMN | NullContext.NON_PUNCTUATION_COLUMN))


def test_inference_null_pattern_ignores_case_and_punctuation():
    nulls, others = ["N/A", " (null) ", "#DIV/0!", r"\N", "-inf", "?", ""], ["nxa", "0", "nonet"]
    matches = ValueCounts.from_texts(pa.array(nulls + others)).match_pattern(INFERENCE_NULL_PATTERN)
    assert matches.tolist() == [True] * len(nulls) + [False] * len(others)
