from datetime import date, timedelta

import numpy as np
import pytest

from tests.support.detection import TOWNS, repeat_values, replace_values, run_detection, sample_values


def swap_cells(table, names, rows):
    first, second = (table[name] for name in names)
    return table | {
        names[0]: replace_values(first, {row: second[row] for row in rows}),
        names[1]: replace_values(second, {row: first[row] for row in rows}),
    }


def test_swap_detector_exchanges_number_and_text():
    table, rows = (
        {"town": sample_values(TOWNS, 600), "age": sample_values(list(map(str, range(18, 80))), 600)},
        (3, 50, 99, 400),
    )
    swapped = swap_cells(table, ("town", "age"), rows)
    result = run_detection(swapped)
    assert result.changes == {(row, name): table[name][row] for row in rows for name in table}
    assert run_detection(swapped, shard_size=170).issues.equals(result.issues)


def test_swap_detector_only_suggests_valid_values():
    table = {"born": sample_values(range(1950, 1990), 600), "hired": sample_values(range(2005, 2025), 600, seed=1)}
    result = run_detection(swap_cells(table, ("born", "hired"), (3, 50, 99, 400)))
    assert result.changes == {}
    assert result.flagged == {(row, name): "swap" for row in (3, 50, 99, 400) for name in table}


def test_swap_detector_ignores_columns_with_common_domain():
    names = [f"name {index}" for index in range(300)]
    assert len(run_detection({"first": sample_values(names, 600), "second": sample_values(names, 600, 1)}).issues) == 0


def test_order_detector_flags_cell_that_violates_most_orders():
    offsets = np.random.default_rng(0).integers([0, 1, 1], [700, 20, 20], (500, 3)).cumsum(1)
    offsets[7, 2] = offsets[7, 0] - 3
    names = ("ordered", "shipped", "delivered")
    table = {name: [date(2024, 1, 1) + timedelta(int(days)) for days in offsets[:, i]] for i, name in enumerate(names)}
    result = run_detection(table)
    assert (result.changes, result.flagged) == ({}, {(7, "delivered"): "order_violation"})


@pytest.mark.parametrize("fds", [["dim_town -> town"], []], ids=["declared", "discovered"])
def test_trusted_copy_detector_finds_group_with_stale_majority(fds):
    towns = repeat_values([f"{town} {side}" for town in TOWNS for side in ("North", "South", "West")], 480)
    stale_rows = range(24, 480, 24)
    table = {"dim_town": towns, "town": replace_values(towns, dict.fromkeys(stale_rows, "Springfield"))}
    result = run_detection(table, fds=fds, columns={"dim_town": {"repair": False}})
    assert result.issues["row"].to_pylist() == list(stale_rows)
    assert result.changes == ({(row, "town"): towns[0] for row in stale_rows} if fds else {})


def test_detect_issues_keeps_exchanged_values_that_other_column_identifies():
    people = np.arange(1600) // 8
    random, is_reversed = np.random.default_rng(0), people % 25 == 0
    low, high = random.integers(1, 6, 1600), random.integers(11, 17, 1600)
    table = {"school": np.where(is_reversed, low, high), "experience": np.where(is_reversed, high, low)}
    assert set(run_detection(table).flagged.values()) == {"swap"}
    assert run_detection(table | {"person": [f"P{person}" for person in people]}).flagged == {}
