import numpy as np
import pyarrow as pa
import pytest

from grimp_ops.errors import InputError
from tests.support.detection import TOWNS, build_addresses, repeat_values, replace_values, run_detection, sample_values

SIZES = [(20, 4), (1100, 4), (1100, 220)]


def build_violation(row_count, postcode_count):
    table = build_addresses(row_count, postcode_count)
    return {"zip": table["zip"], "town": replace_values(table["town"], {0: "Carlisle"})}


@pytest.mark.parametrize(("row_count", "postcode_count"), SIZES)
def test_attribute_violations_divides_ambiguous_violation(row_count, postcode_count):
    result = run_detection(build_violation(row_count, postcode_count), fds=["zip -> town"])
    assert result.changes == {}
    assert set(result.flagged) == {(0, "zip"), (0, "town")}
    assert result.issues["confidence"].to_pylist() == pytest.approx([0.5, 0.5], abs=0.15)
    assert result.masked["town"].null_count == 0


@pytest.mark.parametrize(("row_count", "postcode_count"), SIZES)
def test_attribute_violations_repairs_other_side_of_trusted_column(row_count, postcode_count):
    table = build_violation(row_count, postcode_count)
    result = run_detection(table, fds=["zip -> town"], columns={"zip": {"repair": False}})
    assert result.changes == {(0, "town"): "Ashford"}
    others = row_count // postcode_count - 1
    assert result.issues["evidence"][0].as_py() == f"{others} of {others} other rows with this zip"


def test_attribute_violations_repairs_discovered_fd_if_third_column_settles_it():
    table = build_addresses(1100, 40)
    result = run_detection(table | {"town": replace_values(table["town"], {0: "Carlisle"})}, min_confidence=0.8)
    assert result.changes == {(0, "town"): "Ashford"}


def build_prices(price_by_row):
    products = sample_values(range(30), 900)
    prices = [round(11.37 + 3.11 * product, 2) for product in products]
    return {
        "product": [f"P{p}" for p in products],
        "price": [price_by_row(*pair) for pair in enumerate(prices)],
    }, prices


def test_score_violations_repairs_scaled_number():
    table, prices = build_prices(lambda row, price: round(price * 100, 2) if row % 100 == 7 else price)
    changes = run_detection(table, fds=["product -> price"]).changes
    assert changes == {(row, "price"): f"{prices[row]:g}" for row in range(7, 900, 100)}


def test_discount_changes_keeps_new_price():
    table, _ = build_prices(lambda row, price: round(price + 0.5 * (row >= 870), 2))
    assert run_detection(table, fds=["product -> price"]).changes == {}


def test_discover_noisy_fds_survives_errors_in_third_of_cells():
    random, towns = np.random.default_rng(0), np.array(build_addresses(1200, 40)["town"])
    is_wrong = random.random(1200) < 0.38
    table = {"zip": build_addresses(1200, 40)["zip"], "town": np.where(is_wrong, random.choice(TOWNS, 1200), towns)}
    result = run_detection(table, min_confidence=0.5, columns={"zip": {"repair": False}})
    assert [(str(one.fd), one.is_noisy) for one in result.state.fds] == [("zip -> town", True)]
    assert result.changes == {(row, "town"): towns[row] for row in np.flatnonzero(table["town"] != towns)}
    assert result.state.holding_fds == []


def test_discover_noisy_fds_ignores_correlation():
    groups, random = np.arange(1200) % 40, np.random.default_rng(0)
    table = {"store": [f"S{group}" for group in groups], "size": groups + random.choice([-2, -1, 1, 2, *[0] * 6], 1200)}
    assert len(run_detection(table).issues) == 0


def test_fit_rules_suggests_repair_for_conditional_rule():
    has_child, states = sample_values(["Y", "N"], 4000), sample_values(range(20), 4000, seed=1)
    exemptions = [
        (100 + 50 * state) * (flag == "Y" and state < 14) for flag, state in zip(has_child, states, strict=True)
    ]
    row = int(np.flatnonzero(exemptions)[0])
    table = {"has_child": replace_values(has_child, {row: "N"}), "exemption": exemptions}
    result = run_detection(table, min_confidence=0.8, columns={"exemption": {"repair": False}})
    assert result.changes == {(row, "has_child"): "Y"}
    assert result.issues["reason"].to_pylist() == ["conditional_rule"] and result.state.fds == []
    assert len(run_detection(table, detect={"conditional_rules": False}).issues) == 0


def test_attribute_violations_selects_left_side_if_all_right_sides_conflict():
    table = build_addresses(400, 8)
    result = run_detection(
        table | {"zip": replace_values(table["zip"], {0: table["zip"][1]})}, fds=["zip -> town, region"]
    )
    assert result.changes == {(0, "zip"): table["zip"][0]}


def test_attribute_violations_flags_mutually_dependent_columns():
    towns = repeat_values(TOWNS, 800)
    result = run_detection({"town": replace_values(towns, {0: "Dundee"}), "code": [town[0] for town in towns]})
    assert result.changes == {}
    assert {row for row, _ in result.flagged} == {0}


def test_score_violations_keeps_repeated_exception():
    table = build_addresses(800, 20)
    towns = replace_values(table["town"], dict.fromkeys(range(0, 120, 20), "Inverness"))
    result = run_detection({"zip": table["zip"], "town": towns}, fds=["zip -> town"])
    assert result.changes == {}
    assert (result.state.fds[0].violation_count, result.state.fds[0].exception_count) == (6, 6)


@pytest.mark.parametrize("probabilities", [[0.5, 0.5], [0.98, 0.02]], ids=["even", "dominated"])
def test_fit_fd_rejects_false_declared_fd(probabilities):
    table = {
        "zip": build_addresses(1000, 20)["zip"],
        "paved": sample_values(["yes", "no"], 1000, probabilities=probabilities),
    }
    result = run_detection(table, fds=["zip -> paved"])
    assert result.changes == {}
    assert not result.state.fds[0].holds and result.state.fds[0].strength < 0.1


def test_clear_explained_errors_keeps_explained_violations():
    product = repeat_values([f"P{index}" for index in range(30)], 900)
    shop = ["airport"] * 30 + sample_values(["north", "south", "east"], 870)
    price = [int(name[1:]) + 10 + (row < 30) for row, name in enumerate(product)]
    assert run_detection({"product": product, "shop": shop, "price": price}, fds=["product -> price"]).changes == {}


def test_fit_sources_prefers_accurate_sources_to_majority():
    """Three inaccurate sources share some wrong times, and their other errors lower their weights."""
    random, rows = np.random.default_rng(0), []
    for flight in range(60):
        for source in ("a", "b", "x", "y", "z"):
            is_inaccurate = source in "xyz"
            offset = 500 if flight < 6 else random.integers(1, 300) * (random.random() < 0.6)
            rows.append({"source": source, "flight": f"F{flight}", "time": 1000 + flight + is_inaccurate * offset})
    result = run_detection(pa.Table.from_pylist(rows), fds=["flight -> time"], min_confidence=0.5)
    assert result.state.fds[0].source_column_name == "source"
    assert result.changes[2, "time"] == "1000"
    assert all(new == str(1000 + row // 5) for (row, _), new in result.changes.items())


def test_fit_sources_discovers_sources_and_fills_their_nulls():
    random, rows = np.random.default_rng(0), []
    for item in range(60):
        for source, error_rate in {"alpha": 0, "bravo": 0, "delta": 0.1, "echo": 0.7, "golf": 0.7, "kilo": 0.7}.items():
            offsets = random.integers(1, 900, 3) * (random.random(3) < error_rate)
            values = {name: f"{name}{1000 * item + offset}" for name, offset in zip("xyz", offsets, strict=True)}
            rows.append({"source": source, "item": f"F{item}"} | values | ({"x": None} if source == "kilo" else {}))
    result = run_detection(pa.Table.from_pylist(rows), detect={"typos": False})
    accuracies = result.state.fds[0].source_accuracies
    assert accuracies["alpha"] > accuracies["delta"] > 0.5 > accuracies["echo"]
    issues = result.issues.to_pylist()
    assert all(issue["proposal"] == f"{issue['column']}{issue['row'] // 6 * 1000}" for issue in issues)
    assert sum(issue["column"] == "x" and issue["row"] % 6 == 5 for issue in issues) == 60
    assert result.changes == {}


def test_fit_detectors_rejects_unknown_source_column():
    with pytest.raises(InputError, match="Did you mean 'region'"):
        run_detection(build_addresses(20, 4), detect={"source": "regoin"})


@pytest.mark.parametrize(("empty", "is_found"), [(range(0, 800, 21), True), (range(0, 480, 16), False)])
def test_fit_detectors_omits_fd_that_would_fill_meaningful_nulls(empty, is_found):
    table = build_addresses(800, 16)
    result = run_detection({"zip": table["zip"], "town": replace_values(table["town"], dict.fromkeys(empty))})
    assert bool(result.state.fds) == is_found
