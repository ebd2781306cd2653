from tests.support.detection import TOWNS, replace_values, run_detection, sample_values

ROW_COUNT = 1000


def build_table(token_by_name):
    """Return a table in which each column of `token_by_name` has its token in 20 rows, and those cells."""
    table = {
        "town": sample_values(TOWNS, ROW_COUNT, 1),
        "color": sample_values(["red", "green", "blue"], ROW_COUNT, 2),
        "status": sample_values(["open", "closed"], ROW_COUNT, 3),
        **{
            name: sample_values([*map(str, range(100, 400))], ROW_COUNT, len(name))
            for name in ("rank", "score", "weight")
        },
    }
    cells = set()
    for index, (name, token) in enumerate(token_by_name.items()):
        table[name] = replace_values(table[name], dict.fromkeys(range(index, ROW_COUNT, 50), token))
        cells |= {(row, name) for row in range(index, ROW_COUNT, 50)}
    return table, cells


def test_detect_issues_masks_junk_in_labels_and_nulls_it_in_numbers():
    token_by_name = dict.fromkeys(["rank", "score", "weight", "town"], "see notes")
    table, cells = build_table(token_by_name | {"color": "Afghanistan", "status": "Afghanistan"})
    result = run_detection(table)
    numeric_cells = {(row, name) for row, name in cells if name in ("rank", "score", "weight")}
    assert result.changes == dict.fromkeys(numeric_cells)
    assert result.flagged == dict.fromkeys(cells - numeric_cells, "disguised_null")


def test_detect_issues_keeps_recurring_word_in_table_without_junk():
    table, _ = build_table({"color": "mixed", "status": "mixed", "rank": "trace", "weight": "trace"})
    result = run_detection(table)
    assert result.changes == {}
    assert not any(column.null_count for column in result.masked.columns)
