"""Decisions in whole runs. They share one trained model, since a decision does not retrain."""

import csv
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grimp_ops
from grimp_ops.errors import InputError
from grimp_ops.pipeline import STEPS, Run, run_all, run_step
from tests.support.runs import list_executed_steps

HEADER = ("line_id", "column", "value", "source_value", "comment")


def write_decisions(spec, *rows):
    path = Path(spec.target).with_name("clean.decisions.csv")
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([HEADER, *rows])


def read_target(spec):
    return pd.read_parquet(spec.target).set_index("line_id")


def test_run_all_applies_decisions_and_reruns_only_the_last_steps(warm_spec):
    ledger = pd.read_parquet(run_all(Run(warm_spec)).changes)
    before = read_target(warm_spec)
    repair = ledger.query("action == 'repaired' and column == 'city'").iloc[0]
    fill = ledger.query("action == 'filled' and column == 'state'").iloc[0]
    rows = [
        (repair.line_id, "city", repair.old_value),
        (fill.line_id, "state", ""),
        (before.index[-1], "quantity", "77"),
    ]
    write_decisions(warm_spec, *rows)

    result = run_all(Run(warm_spec))

    assert list_executed_steps(result) == ["impute", "validate", "publish"]
    expected = before.copy()
    expected.loc[repair.line_id, "city"], expected.loc[fill.line_id, "state"] = repair.old_value, None
    expected.loc[before.index[-1], "quantity"] = 77
    pd.testing.assert_frame_equal(read_target(warm_spec), expected)
    decided = pd.read_parquet(result.changes).query("reason == 'decision'")
    assert (
        dict(zip(decided["column"], decided["action"], strict=True)).items()
        >= {"city": "flagged", "state": "left_empty"}.items()
    )
    assert grimp_ops.undo(pq.read_table(warm_spec.target), result.changes).equals(pq.read_table(warm_spec.source))

    write_decisions(warm_spec, *((*row, "", "a comment") for row in reversed(rows)))
    assert list_executed_steps(run_all(Run(warm_spec))) == []

    write_decisions(warm_spec)
    assert list_executed_steps(run_all(Run(warm_spec))) == ["publish"]
    pd.testing.assert_frame_equal(read_target(warm_spec), before)


def test_run_step_keeps_the_decisions_of_impute_for_later_steps(warm_spec):
    line_id = pd.read_parquet(warm_spec.source)["line_id"][0]
    write_decisions(warm_spec, (line_id, "city", "First"))
    for step in STEPS[: STEPS.index("validate")]:
        run_step(Run(warm_spec, "second"), step)
    write_decisions(warm_spec, (line_id, "city", "Second"))
    for step in ("validate", "publish"):
        run_step(Run(warm_spec, "second"), step)
    assert read_target(warm_spec).loc[line_id, "city"] == "First"


def test_run_all_rejects_an_invalid_decision_before_training(warm_spec):
    write_decisions(warm_spec, (1, "quantity", "secret"))
    with pytest.raises(
        InputError, match=r"Decision 1 in .*clean\.decisions\.csv has a 'value' that does not fit"
    ) as error:
        run_all(Run(warm_spec.replace(model={"epochs": 3})))
    assert "secret" not in str(error.value)
    assert len(list(Path(warm_spec.workdir).glob("*/train/*"))) == 1


def test_clean_takes_a_frame_of_decisions_and_reports_a_lapse():
    frame = pd.DataFrame({"id": range(40), "zip": ["a", "b"] * 20, "city": ["Austin", "Boston"] * 20})
    frame["size"] = pd.Categorical(["S", "M", "L", "XL"] * 10)
    decisions = pd.DataFrame(
        [(0, "city", "Conroe", "Austin"), (1, "city", "Dallas", None), (None, "size", "XXL", "XL")],
        columns=["id", "column", "value", "source_value"],
    )
    result = grimp_ops.clean(frame, key=["id"], fds=["zip -> city"], decisions=decisions, model={"epochs": 1})
    assert result.table["city"][:2].tolist() == ["Conroe", "Boston"]
    assert result.table["size"].tolist() == ["S", "M", "L", "XXL"] * 10
    assert result.changes["reason"].tolist() == ["decision"] * 11
    assert any("lapsed" in note and "number 2 ('city')" in note for note in result.summary.notes)
    with pytest.raises(InputError, match="must be a file or a database table"):
        grimp_ops.clean(pa.table({"id": [1]}), key="id", decisions=decisions, adopt_edits=True)
