import pyarrow as pa
import pytest

import grimp_ops


def test_clean_fills_column_with_empty_name():
    table = pa.table({"": [None, "b", *"ab" * 49], "v": list("xy") * 50})
    result = grimp_ops.clean(table)
    assert result.table[""].to_pylist() == list("ab") * 50
    assert result.changes.select(["row", "column"]).to_pylist() == [{"row": 0, "column": ""}]


@pytest.mark.parametrize("data_type", [pa.timestamp("us"), pa.timestamp("us", "UTC")], ids=str)
def test_clean_keeps_out_of_range_timestamps_and_writes_no_substitute(data_type):
    truth = pa.array([2**63 - 1, 10**15, -(2**62), 10**14] * 25, data_type)
    is_hidden = [index < 4 for index in range(100)]
    table = pa.table({"k": list("abcd") * 25, "valid_to": truth.take(pa.array(range(100), mask=is_hidden))})
    cleaned = grimp_ops.clean(table).table["valid_to"].combine_chunks().view(pa.int64()).to_pylist()
    expected = truth.view(pa.int64()).to_pylist()
    assert cleaned[4:] == expected[4:]
    assert (cleaned[1], cleaned[3]) == (expected[1], expected[3])
    assert cleaned[0] in (None, expected[0]) and cleaned[2] in (None, expected[2])
