from dataclasses import fields

import numpy as np
import pyarrow as pa
import pytest

import grimp_ops
from grimp_ops.data.schemas import ISSUE_SCHEMA
from grimp_ops.impute.policy import decide_repairs
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind, Spec
from tests.support.detection import build_addresses, replace_values


def decide_repair(old, candidates, spec=None, **issue_fields):
    cell = {
        "treatment": "suspect",
        "reason": "typo",
        "confidence": 0.99,
        "support": 1.0,
        "evidence": "",
    } | issue_fields
    padding = CANDIDATE_COUNT - len(candidates)
    prediction = {field.name: np.zeros(1) for field in fields(Prediction)} | {
        "candidates": pa.array([[*candidates, *[None] * padding]], pa.list_(pa.string(), CANDIDATE_COUNT)),
        "probabilities": np.array([[*candidates.values(), *[0] * padding]]),
        "evidence": pa.array(["the model's"]),
    }
    issues, column = pa.Table.from_pylist([cell], ISSUE_SCHEMA), ColumnProfile(name="x", kind=Kind.CATEGORY)
    decisions = decide_repairs(
        pa.array([old]), issues, Prediction(**prediction), column, spec or Spec(), lambda _: np.array([False])
    )
    return decisions.action[0].as_py(), decisions.new_value[0].as_py()


def test_decide_repairs_uses_old_value_as_evidence():
    candidates = {"mobile": 0.55, "birmingham": 0.44}
    assert decide_repair("bxrmingham", candidates) == ("repaired", "birmingham")
    assert decide_repair("zzz", candidates) == ("flagged", None)


@pytest.mark.parametrize(("treatment", "action"), [("suspect", "flagged"), ("invalid", "nulled")])
def test_decide_repairs_flags_or_nulls_without_confident_candidate(treatment, action):
    assert decide_repair("zzz", {"a": 0.5, "b": 0.5}, treatment=treatment) == (action, None)


def test_decide_repairs_flags_in_trusted_column():
    spec = Spec(columns={"x": {"repair": False}})
    assert decide_repair("b", {}, proposal="a") == ("repaired", "a")
    assert decide_repair("b", {}, spec, proposal="a") == ("flagged", None)


def test_decide_repairs_obeys_declared_rules():
    spec = Spec(columns={"x": {"allowed": ["b"]}})
    assert decide_repair("zzz", {"a": 0.99, "b": 0.01}, spec, treatment="invalid") == ("nulled", None)


def test_decide_repairs_ignores_model_when_fill_is_false():
    assert decide_repair("zzz", {"a": 0.99}, Spec(columns={"x": {"fill": False}})) == ("flagged", None)


def test_clean_repairs_nulls_and_flags():
    table = build_addresses(200, 8) | {"amount": [float(50 + row * 37 % 91) for row in range(200)]}
    table["town"] = replace_values(table["town"], {0: "Dundee", 1: "N/A", 2: "12345"})
    table["amount"] = replace_values(table["amount"], {3: -4.0, 4: 1e9})
    rules = {"amount": {"min": 0}, "town": {"pattern": "[A-Z][a-z]+"}, "zip": {"repair": False}}
    changes = grimp_ops.clean(pa.table(table).to_pandas(), fds=["zip -> town"], columns=rules).changes
    assert changes[["row", "action", "new_value"]].fillna("").to_numpy().tolist() == [
        [0, "repaired", "Ashford"],
        [1, "filled", "Birmingham"],
        [2, "repaired", "Carlisle"],
        [3, "nulled", ""],
        [4, "flagged", ""],
    ]


@pytest.mark.parametrize(("old", "expected"), [("O.273", ("flagged", None)), ("0.27O", ("repaired", "0.272"))])
def test_decide_repairs_prefers_no_candidate_to_nearer_proposal(old, expected):
    assert decide_repair(old, {"0.272": 0.999}, proposal="0.273", support=0.1) == expected
