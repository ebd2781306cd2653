from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from grimp_ops import InputError
from grimp_ops.pipeline import StepResult
from grimp_ops.pipeline.orchestration import format_markdown_summary, merge_partition_keys
from grimp_ops.spec.partitions import Window


def format_summary(by_column):
    return format_markdown_summary(StepResult(name="impute", run_id="run", rows=1200, by_column=by_column))


@given(st.text("a*_`|<>[]()!\\&;#~ \n", min_size=1).filter(str.strip))
def test_format_markdown_summary_escapes_column_name(name):
    tokens = MarkdownIt("js-default").parse(format_summary({name: {"filled": 3}}))
    cell, count = [token.children for token in tokens if token.type == "inline"][-2:]
    assert [(part.type, part.content) for part in cell] == [("text", " ".join(name.split()))]
    assert count[0].content == "3"


def test_format_markdown_summary_lists_most_changed_columns():
    text = format_summary({f"c{index}": {"filled": index} for index in range(500)})
    assert "| c499 | 499 |" in text
    assert "479 more columns" in text
    assert len(text) < 1000


@given(st.lists(st.integers(1, 6), min_size=1))
def test_merge_partition_keys_covers_exactly_the_keys_or_raises(days):
    keys = [f"2027-01-0{day}" for day in days]
    if set(days) == set(range(min(days), max(days) + 1)):
        assert merge_partition_keys(keys, "") == Window(date(2027, 1, min(days)), date(2027, 1, max(days) + 1))
    else:
        with pytest.raises(InputError, match="not contiguous"):
            merge_partition_keys(keys, "")
