"""Learning from decisions. The whole runs share one workdir, since a decision does not retrain."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import grimp_ops
from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards
from grimp_ops.decisions.application import ActiveDecisions, ColumnDecisions
from grimp_ops.decisions.learning.learner import apply_learned_state, fit_learned_state
from grimp_ops.decisions.learning.selection import select_rows
from grimp_ops.detect.state import MeasuredFD
from grimp_ops.errors import InputError
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind, Spec
from tests.support.runs import list_executed_steps

ROW_COUNT = 300
MARKED_ROWS = list(range(0, 36, 3))


def learn_cells(cells, entries, labels, shard_row_count=1_000, fds=(), replacements=None, **settings):
    """Return the column `city` and its ledger, after learning from true values by row and by source value."""
    source, spec = pa.table(cells), Spec(**settings)
    columns = [ColumnProfile(name=name, kind=Kind.CATEGORY) for name in cells]
    entries = [{"column": "city", "old_value": cells["city"][entry["row"]]} | entry for entry in entries]
    new_values = {entry["row"]: entry.get("new_value") for entry in entries if entry["action"] != "flagged"}
    cleaned = pa.table(cells | {"city": [new_values.get(row, city) for row, city in enumerate(cells["city"])]})
    starts = range(0, len(source), shard_row_count)
    shards = Shards([source.slice(start, shard_row_count) for start in starts])
    ledgers = [
        pa.Table.from_pylist([entry for entry in entries if 0 <= entry["row"] - start < shard_row_count], LEDGER_SCHEMA)
        for start in starts
    ]
    by_value = (
        {"source_values": list(replacements), "replacements": list(replacements.values())} if replacements else {}
    )
    decided = ColumnDecisions(rows=list(labels), row_values=list(labels.values()), **by_value)
    decisions = ActiveDecisions(by_column={"city": decided})
    state = fit_learned_state(shards, ledgers.__getitem__, decisions, columns, fds)
    parts = [
        apply_learned_state(
            *(shard, cleaned.slice(start, shard_row_count), ledger, start, state, columns, spec),
            find_violations=lambda _, rows, __: np.zeros(len(rows), bool),
        )
        for shard, ledger, start in zip(shards, ledgers, starts, strict=True)
    ]
    table, ledger = map(pa.concat_tables, zip(*parts, strict=True))
    return table["city"].to_pylist(), ledger.to_pandas().set_index("row")


def build_typos(action, confidence, reason="typo"):
    field_name = "new_value" if action == "repaired" else "suggested_value"
    entry = {"action": action, "reason": reason, "confidence": confidence, field_name: "Monroe"}
    return {"city": ["Conroe"] * 8 + ["Monroe"] * 40}, [entry | {"row": row} for row in range(8)]


@pytest.mark.parametrize(("label_count", "expected"), [(1, "Conroe"), (2, "Conroe"), (4, "Monroe")])
def test_apply_learned_state_writes_a_suggestion_only_after_several_acceptances(label_count, expected):
    cities, ledger = learn_cells(*build_typos("flagged", 0.85), dict.fromkeys(range(label_count), "Monroe"))
    assert cities[7] == expected
    assert ledger.loc[7, "confidence"] > 0.85


def test_apply_learned_state_withdraws_repairs_after_a_confirmation():
    cities, ledger = learn_cells(*build_typos("repaired", 0.99), {0: "Conroe"}, min_confidence=0.5)
    assert cities[:8] == ["Conroe"] * 8
    assert ledger.loc[7, ["action", "suggested_value"]].tolist() == ["flagged", "Monroe"]


def test_apply_learned_state_writes_nothing_after_contradicting_labels():
    labels = dict.fromkeys(range(5), "Monroe") | {5: "Conroe"}
    assert learn_cells(*build_typos("flagged", 0.85), labels)[0][7] == "Conroe"


def test_apply_learned_state_learns_an_edit_from_decisions_by_value():
    cities = ["Austin", "Dallas", "Houston", "Waco"]
    cells = {"city": cities * 10 + [f"{city}-*" for city in cities]}
    replacements = {f"{city}-*": city for city in [*cities[:3], "Absent"]}
    assert learn_cells(cells, [], {}, shard_row_count=21, replacements=replacements)[0][-1] == "Waco"


@pytest.mark.parametrize(
    ("labels", "min_confidence", "expected"),
    [({0: "Waco"}, 0.5, "Waco"), (dict.fromkeys(range(5), "Waco"), 0.95, None), ({0: "Waco", 1: None}, 0.5, None)],
)
def test_apply_learned_state_fills_an_optional_column_only_below_the_default(labels, min_confidence, expected):
    entry = {"action": "left_empty", "reason": "optional_column", "confidence": 0.99, "suggested_value": "Waco"}
    cells, entries = {"city": [None] * 8 + ["Waco"] * 8}, [entry | {"row": row} for row in range(8)]
    assert learn_cells(cells, entries, labels, min_confidence=min_confidence)[0][7] == expected


def test_select_rows_selects_a_recurring_misspelling():
    table = pa.table({"origin": ["founded"] * 200 + ["aquired"] * 20 + ["merged"] * 200})
    assert 200 <= select_rows(table, LEDGER_SCHEMA.empty_table(), [], 1)[0] < 220


def test_apply_learned_state_keeps_a_repair_that_is_more_probable_than_a_group_label():
    cells = {"brewery": ["Oskar"] * 22, "city": ["Longmont"] * 20 + ["Lyons", "Lyons CO"]}
    entry = {"row": 21, "action": "repaired", "reason": "fd_violation", "confidence": 0.93, "new_value": "Lyons"}
    fd = MeasuredFD(
        fd={"left": ["brewery"], "right": "city"}, is_declared=True, holds=True, strength=0.9, violation_count=2
    )
    assert learn_cells(cells, [entry], {0: "Longmont"}, fds=[fd], min_confidence=0.5)[0][21] == "Lyons"


def test_apply_learned_state_keeps_the_repair_of_a_rule_violation():
    assert learn_cells(*build_typos("repaired", 0.96, "rule_allowed"), {0: "Katy"})[0][7] == "Monroe"


def test_apply_learned_state_keeps_a_confirmed_token():
    entries = [{"row": row, "action": "nulled", "reason": "disguised_null", "confidence": 0.99} for row in range(3)]
    assert learn_cells({"city": ["NA"] * 3 + ["EU"] * 9}, entries, {0: "NA"})[0][2] == "NA"


@pytest.mark.parametrize(("old", "new"), [("M", "S"), ("Iceland", "Ireland"), ("50ML", "750ML")])
def test_apply_learned_state_never_writes_over_a_real_value_by_default(old, new):
    cities = [old] * 30 + [new] * 30
    assert learn_cells({"city": cities}, [], dict.fromkeys(range(20), new))[0] == cities


def test_apply_learned_state_respects_a_trusted_column():
    cells, labels = {"city": ["Katy-*"] * 9}, dict.fromkeys(range(5), "Katy")
    assert learn_cells(cells, [], labels)[0][8] == "Katy"
    assert learn_cells(cells, [], labels, columns={"city": {"repair": False}})[0][8] == "Katy-*"


def test_apply_learned_state_follows_the_source_that_labels_agree_with():
    rows = [(f"i{i}", source, f"c{i}{source == 'owner'}") for i in range(12) for source in ("owner", "a", "b", "c")]
    cells = dict(zip(("item", "source", "city"), map(list, zip(*rows, strict=True)), strict=True))
    fd = Spec(fds=["item -> city"]).fds[0]
    fds = [
        MeasuredFD(fd=fd, is_declared=True, holds=True, strength=0.7, violation_count=12, source_column_name="source")
    ]
    cities, _ = learn_cells(cells, [], {4 * i + 1: f"c{i}True" for i in range(6)}, fds=fds, min_confidence=0.5)
    assert cities == [f"c{i}True" for i in range(12) for _ in range(4)]


@pytest.mark.parametrize("seed", range(5))
def test_apply_learned_state_ignores_shard_size_and_wrong_labels(seed):
    generator, names = np.random.default_rng(seed), ["Monroe", "Conroe", "Monroe-*", "Mnoroe", "Katy", "Kaly", None]
    cities = [names[index] for index in generator.integers(len(names), size=200)]
    entry = {"action": "flagged", "reason": "typo", "confidence": 0.7, "suggested_value": "Monroe"}
    entries = [entry | {"row": row} for row, city in enumerate(cities) if city == "Mnoroe"]
    labels = {row: names[generator.integers(len(names))] for row in range(0, 200, 5)}
    (whole, ledger), (sharded, sharded_ledger) = (learn_cells({"city": cities}, entries, labels, n) for n in (200, 37))
    assert whole == sharded == cities
    pd.testing.assert_frame_equal(ledger, sharded_ledger)


@pytest.fixture(scope="module")
def clean_people(tmp_path_factory):
    generator = np.random.default_rng(0)
    names = ["".join(generator.choice(list("abcdefghiklmnop"), 9)) for _ in range(ROW_COUNT)]
    people = pd.DataFrame({"id": range(ROW_COUNT), "name": names, "age": generator.integers(20, 60, ROW_COUNT) * 1.0})
    people = people.assign(team=pd.Categorical(generator.choice(["red", "blue"], ROW_COUNT)))
    people.loc[MARKED_ROWS, "name"] += "-*"
    people.loc[100:110, ["age", "team"]] = np.nan
    workdir = str(tmp_path_factory.mktemp("workdir"))
    return lambda **settings: grimp_ops.clean(people, **{"key": ["id"], "workdir": workdir} | settings)


def test_clean_learns_an_edit_without_training(clean_people):
    before = clean_people()
    expected = before.table["name"].str.removesuffix("-*")
    rows = [(row, "name", expected[row]) for row in MARKED_ROWS[:4]] + [(100, "age", "30"), (100, "team", "red")]
    result = clean_people(decisions=pd.DataFrame(rows, columns=["id", "column", "value"]))
    assert result.table["name"].tolist() == expected.tolist()
    assert result.changes.query("reason == 'learned'")["row"].tolist() == MARKED_ROWS[4:]
    assert "train" not in list_executed_steps(result.summary)
    assert grimp_ops.undo(result.table, result.changes).equals(grimp_ops.undo(before.table, before.changes))
    assert not {100, *MARKED_ROWS[:4]} & set(grimp_ops.select_review_rows(result, ROW_COUNT)["id"])


def test_select_review_rows_covers_an_undetected_pattern(clean_people):
    rows = grimp_ops.select_review_rows(clean_people(), row_count=5)
    assert list(rows) == ["id"]
    assert rows["id"].nunique() == 5
    assert set(rows["id"]) & set(MARKED_ROWS)
    assert len(grimp_ops.select_review_rows(clean_people(), 2 * ROW_COUNT)) == ROW_COUNT


def test_select_review_rows_accepts_an_empty_ledger_and_rejects_bad_arguments(clean_people):
    result = clean_people()
    table = pa.table({"id": [1, 2, 3], "size": [1, 1, 2]})
    unchanged = type(result)(table, LEDGER_SCHEMA.empty_table(), None, result.summary, ("id",))
    assert sorted(grimp_ops.select_review_rows(unchanged)["id"]) == [1, 2, 3]
    with pytest.raises(InputError, match="row_count"):
        grimp_ops.select_review_rows(result, -1)
    with pytest.raises(InputError, match="'key'"):
        grimp_ops.select_review_rows(type(result)(table, result.changes, None, result.summary))
