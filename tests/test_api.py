import tempfile

import fsspec
import numpy as np
import pandas as pd
import pytest

import grimp_ops
from grimp_ops import InputError, undo

FAST_SETTINGS = {"model": {"epochs": 2}}


@pytest.fixture
def frame():
    zips = np.arange(200) % 10
    table = pd.DataFrame(
        {"id": range(200), "zip": [f"0{index}500" for index in zips], "city": [f"Town {index}" for index in zips]}
    )
    table.loc[7, "city"] = None
    return table.set_axis([f"label {index}" for index in range(200)])


@pytest.fixture(autouse=True)
def list_new_files(tmp_path, monkeypatch):
    """A function that lists the new files of the working directory, the temporary directory and `memory://`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    memory = fsspec.filesystem("memory")
    before = {*memory.store, *memory.pseudo_dirs}
    return lambda: {path.name for path in tmp_path.iterdir()} | ({*memory.store, *memory.pseudo_dirs} - before)


def test_clean_fills_a_frame_and_leaves_no_file(frame, list_new_files):
    original = frame.copy()
    result = grimp_ops.clean(frame, key=["id"], fds=["zip -> city"], **FAST_SETTINGS)
    pd.testing.assert_frame_equal(frame, original)
    pd.testing.assert_frame_equal(result.table, frame.fillna({"city": "Town 7"}))
    assert result.changes[["row", "id", "column", "new_value", "action"]].values.tolist() == [
        [7, 7, "city", "Town 7", "filled"]
    ]
    assert "<html" in result.report and "Town" not in repr(result)
    assert "memory://" not in result.summary.model_dump_json()
    assert list_new_files() == set()


def test_clean_preserves_the_text_of_a_file_and_writes_only_the_target(frame, list_new_files, tmp_path):
    frame.to_csv("in.csv", index=False)
    result = grimp_ops.clean(tmp_path / "in.csv", target="out.csv", **FAST_SETTINGS)
    assert result.table.loc[7].tolist() == ["7", "07500", "Town 7"]
    assert list_new_files() == {"in.csv", "out.csv", "out.csv.changes.parquet"}
    restored = grimp_ops.undo("out.csv", result.summary.changes)
    pd.testing.assert_frame_equal(restored, pd.read_csv("in.csv", dtype=str))


def test_clean_caches_a_frame_in_a_workdir(frame):
    first, second = (grimp_ops.clean(frame, workdir="work", **FAST_SETTINGS) for _ in range(2))
    assert [result.summary.steps[3].cached for result in (first, second)] == [False, True]


def test_clean_raises_validation_failed_with_the_result(frame, list_new_files):
    frame.loc["label 3", "city"] = "Atlantis"
    rules = {"city": {"pattern": r"Town \d"}}
    with pytest.raises(grimp_ops.ValidationFailed) as failure:
        grimp_ops.clean(frame, columns=rules, gates={"max_changed": 0}, target="out.csv", **FAST_SETTINGS)
    assert "Atlantis" in failure.value.result.changes["old_value"].tolist()
    assert list_new_files() == set()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"key": "zip"}, "must be unique"),
        ({"keys": "id"}, "Did you mean 'key'"),
        ({"source": "a"}, "first argument"),
    ],
)
def test_clean_rejects_invalid_input_and_leaves_no_file(frame, list_new_files, settings, message):
    with pytest.raises(grimp_ops.InputError, match=message):
        grimp_ops.clean(frame, **settings)
    assert list_new_files() == set()


@pytest.mark.parametrize("row_count", [0, 1, 2])
def test_clean_returns_a_tiny_frame_unchanged(frame, row_count):
    tiny = frame.iloc[7 : 7 + row_count]
    pd.testing.assert_frame_equal(grimp_ops.clean(tiny, key="id").table, tiny)


CLEANED = pd.DataFrame({"n": pd.array([1, 2, None], "Int64"), "town": ["Oslo", "Bern", "Rome"]}, index=[9, 8, 7])
CHANGES = pd.DataFrame(
    [
        (1, "n", None, "2", "filled"),
        (2, "n", "-999", None, "nulled"),
        (0, "town", "Osl0", "Oslo", "repaired"),
        (2, "town", "Rome", None, "flagged"),
    ],
    columns=["row", "column", "old_value", "new_value", "action"],
)


def test_undo_reverts_every_change():
    source = CLEANED.assign(n=pd.array([1, None, -999], "Int64"), town=["Osl0", "Bern", "Rome"])
    pd.testing.assert_frame_equal(undo(CLEANED, CHANGES), source)


def test_undo_reverts_only_the_given_part_of_a_ledger():
    restored = undo(CLEANED, CHANGES[CHANGES["action"] == "repaired"])
    pd.testing.assert_frame_equal(restored, CLEANED.assign(town=["Osl0", "Bern", "Rome"]))


@pytest.mark.parametrize("table", [CLEANED[::-1], CLEANED[:2], CLEANED[["n"]]])
def test_undo_rejects_another_table(table):
    with pytest.raises(InputError, match="not this table's"):
        undo(table, CHANGES)


def test_undo_rejects_changes_that_are_not_a_ledger():
    with pytest.raises(InputError, match="not a ledger"):
        undo(CHANGES, CLEANED)


@pytest.mark.parametrize("seed", range(5))
def test_undo_locates_rows_by_key_in_a_shuffled_table(seed):
    generator = np.random.default_rng(seed)
    source = pd.DataFrame(
        {"row": np.arange(60) % 6, "day": [f"day {index // 6}" for index in range(60)], "mode": "Air"}
    )
    rows = generator.choice(60, 5, replace=False)
    source.loc[rows, "mode"] = [f"Ai{index}" for index in range(5)]
    changes = pd.DataFrame(
        {
            "row": rows,
            "key_row": source["row"][rows].astype(str),
            "day": source["day"][rows],
            "column": "mode",
            "old_value": source["mode"][rows],
            "new_value": "Air",
            "action": "repaired",
        }
    )
    shuffled = source.sample(frac=1, random_state=seed)
    pd.testing.assert_frame_equal(undo(shuffled.assign(mode="Air"), changes), shuffled)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"id": [1, 3], "town": "Oslo"}, "does not match exactly one row"),
        ({"id": [1, 2, 2], "town": "Oslo"}, "does not match exactly one row"),
        ({"id": [1, 2], "town": ["Oslo", "Bern"]}, "row 1 of 'town' does not hold"),
        ({"town": ["Oslo", "Oslo"]}, "lacks the key column 'id'"),
    ],
)
def test_undo_rejects_a_missing_duplicated_or_edited_row(table, message):
    change = {"row": 0, "id": 2, "column": "town", "old_value": "Osl0", "new_value": "Oslo", "action": "repaired"}
    with pytest.raises(InputError, match=message):
        undo(pd.DataFrame(table), pd.DataFrame([change]))
