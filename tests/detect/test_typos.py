import pytest

from tests.support.detection import (
    TOWNS,
    build_addresses,
    detect_column_changes,
    repeat_values,
    replace_values,
    run_detection,
    sample_values,
)


@pytest.mark.parametrize("typo", ["Bxrmingham", "Birmingam", "Birmignham", "Birminghham"])
def test_detect_issues_repairs_near_duplicate_of_frequent_value(typo):
    assert detect_column_changes([typo, *repeat_values(TOWNS, 200)]) == {0: "Birmingham"}


@pytest.mark.parametrize(
    ("rare", "frequent"),
    [
        ("Inverness", TOWNS),
        ("Iceland", ["Ireland", "Iraq"]),
        ("Niger", ["Nigeria", "Zambia"]),
        ("hydralazine", ["hydroxyzine", "metformin"]),
        ("XS", ["S", "M", "L", "XL"]),
        ("N", ["Y"]),
        ("RH", ["RL", "RM", "FV"]),
        ("Type I", ["Type II", "Type III"]),
        ("Grade A+", ["Grade A", "Grade B"]),
        ("Printer GK420 black", ["Printer GX420 black", "Scanner"]),
        ("SKU-1044", ["SKU-1041", "SKU-2210", "SKU-3975"]),
    ],
)
def test_detect_issues_keeps_rare_valid_value(rare, frequent):
    assert detect_column_changes([rare, *repeat_values(frequent, 600)]) == {}


def test_detect_issues_keeps_repeated_near_duplicate():
    assert detect_column_changes(["GasW"] * 20 + ["GasA"] * 2000) == {}


def test_detect_issues_repairs_repeated_typos_in_large_column():
    truth = sample_values(TOWNS[:3], 30_000)
    typos = {row: truth[row][: row % 5 + 1] + "xq"[row % 2] + truth[row][row % 5 + 2 :] for row in range(0, 30_000, 33)}
    assert detect_column_changes(replace_values(truth, typos)) == {row: truth[row] for row in typos}


def test_detect_issues_keeps_near_duplicates_explained_by_other_column():
    measures = repeat_values([f"measure_{town.lower()}" for town in TOWNS], 408)
    state = ["ak"] * 8 + ["al"] * 400
    codes = [f"{one}x{measure}" for one, measure in zip(state, measures, strict=True)]
    assert run_detection({"state": state, "code": codes}).changes == {}


def test_detect_issues_keeps_near_duplicate_whose_repair_violates_fd():
    table = build_addresses(400, 16)
    extended = {"town": [*table["town"], "Hertford"], "region": [*table["region"], "West"]}
    assert run_detection(extended, fds=["town -> region"]).changes == {}


def test_detect_issues_repairs_typo_of_allowed_value_and_nulls_others():
    rules = {"x": {"allowed": ["open", "shipped", "cancelled"]}}
    values = ["shiped", "OPEN", "lost", "canceled", "open", "open", "shipped"]
    assert detect_column_changes(values, columns=rules) == {0: "shipped", 1: "open", 2: None, 3: "cancelled"}


@pytest.mark.parametrize(
    "corrupt_text",
    [lambda text: text[1:], lambda text: text[::-1], lambda text: text[:-2]],
    ids=["first_deletion", "reversal", "truncation"],
)
def test_detect_issues_repairs_recurring_typos_of_one_channel(corrupt_text):
    truth = sample_values(TOWNS, 2000)
    typos = {row: corrupt_text(truth[row]) for row in range(0, 2000, 12)}
    assert detect_column_changes(replace_values(truth, typos)) == {row: truth[row] for row in typos}


def test_detect_issues_keeps_real_word_in_column_with_typos():
    truth = ["Iceland", *sample_values(["Ireland", "Portugal", "Germany", "Belgium"], 2000)]
    typos = {row: truth[row][: row % 5 + 1] + "qz"[row % 2] + truth[row][row % 5 + 2 :] for row in range(1, 2000, 67)}
    assert detect_column_changes(replace_values(truth, typos)) == {row: truth[row] for row in typos}


@pytest.mark.parametrize(
    ("name", "corrupt_text"),
    [
        ("note", lambda text, row: text[: 1 + row % 5] + "qzjx"[row % 4] + text[1 + row % 5 :]),
        ("note", lambda text, row: text[::-1]),
        ("code", lambda text, row: text + "."),
        ("code", lambda text, row: text.lower()),
        ("amount", lambda text, row: text[:1] + "\u00d4" + text[1:]),
        ("town", lambda text, row: text[:2] + "".join("jqxzvkw"[(row + i * i) % 7] for i in range(len(text) - 2))),
    ],
    ids=["letter", "reversal", "suffix", "case", "number", "several_letters"],
)
def test_detect_issues_suggests_correction_of_rare_value_in_table_with_typos(name, corrupt_text):
    towns, rows = sample_values(TOWNS, 600), range(11, 600, 97 if name == "town" else 41)
    typos = {row: towns[row][: row % 5 + 1] + "qz"[row % 2] + towns[row][row % 5 + 1 :] for row in range(0, 600, 19)}
    table = {
        "depot": replace_values(towns, typos),
        "town": sample_values(TOWNS, 601)[1:],
        "note": [f"Parcel {row} delivered to {town}" for row, town in enumerate(towns)],
        "code": [f"KA-{1000 + 7 * row}" for row in range(600)],
        "amount": [f"{100 + row * 37 % 890}.{row % 90 + 10}" for row in range(600)],
    }
    expected = {(row, name): table[name][row] for row in rows}
    table[name] = replace_values(table[name], {row: corrupt_text(table[name][row], row) for row in rows})
    changes = run_detection(table, min_confidence=0.5).changes
    assert {cell: text for cell, text in changes.items() if cell[1] != "depot"} == expected
    assert {column_name for _, column_name in run_detection(table).changes} == {"depot"}
