"""What a user of format 1 has stored: partition history, published targets and saved models."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from grimp_ops import GrimpImputer, Spec
from grimp_ops.pipeline import Run, collect_garbage, run_all
from grimp_ops.spec import Window


@pytest.fixture(autouse=True)
def unpacked_archive(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format1_history.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def read_table(name):
    with closing(sqlite3.connect("shop.db")) as connection:
        return pd.read_sql(f"SELECT * FROM {name} ORDER BY id", connection)


def find_model_id(notes):
    return re.search(r"\bm[0-9a-f]{10}\b", " ".join(notes))[0]


def read_stored_model_id(name):
    return find_model_id(json.loads(Path(f"{name}.json").read_text())["notes"])


def run_last_day(name, **overrides):
    return run_all(Run(Spec.load(f"{name}.yaml").replace(**overrides), window=Window.parse("2027-01-06")))


@pytest.mark.parametrize("name", ["small", "large", "paper"])
def test_saved_model_gives_stored_answers(name):
    rows, expected = (pd.read_parquet(f"models/{name}.{kind}.parquet") for kind in ("rows", "answers"))
    imputer = GrimpImputer.load(f"models/{name}")
    pd.testing.assert_frame_equal(imputer.transform(rows), expected, atol=0.02)

    imputer.save("migrated")
    pd.testing.assert_frame_equal(GrimpImputer.load("migrated").transform(rows), expected, atol=0.02)


def test_next_partition_reuses_model_and_keeps_published_rows():
    rows_before, ledger_before = read_table("clean_sales"), read_table("clean_sales_changes")
    collect_garbage(Spec.load("nightly.yaml"), keep_days=0)
    result = run_last_day("nightly")

    assert any(note.startswith("Reused") for note in result.notes)
    assert find_model_id(result.notes) == read_stored_model_id("nightly")
    rows, ledger = read_table("clean_sales"), read_table("clean_sales_changes")
    pd.testing.assert_frame_equal(rows.head(len(rows_before)), rows_before)
    pd.testing.assert_frame_equal(ledger.head(len(ledger_before))[ledger_before.columns], ledger_before)
    assert len(rows) == len(read_table("sales"))
    assert rows["city"].tail(240).notna().all()


def test_pinned_model_id_resolves():
    model_id = read_stored_model_id("files")
    assert find_model_id(run_last_day("files", retrain={"pinned": model_id}).notes) == model_id
    assert len(pd.read_parquet("out")) == len(pd.read_parquet("sales.parquet"))


def test_retraining_reads_stored_history():
    notes = run_last_day("nightly", model={"seed": 1}).notes
    assert any(note.startswith("Trained") and "1,440" in note for note in notes), notes
