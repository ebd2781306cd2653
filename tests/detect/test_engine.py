from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grimp_ops.data.arrays import to_text
from grimp_ops.data.schemas import ROW_LEVEL_REASONS, IssueHandling
from grimp_ops.demo import FDS, KEY, generate
from grimp_ops.detect.base import DETECTOR_REGISTRY, Detector
from grimp_ops.detect.issues import MIN_CONFIDENT_PROBABILITY, build_issue_table
from tests.support.detection import TOWNS, build_addresses, repeat_values, replace_values, run_detection

ORDERS = generate(3000)


@pytest.fixture(scope="module")
def orders_result():
    return run_detection(ORDERS.dirty, key=KEY, fds=FDS)


def test_detect_issues_repairs_demo_table_correctly(orders_result):
    truth = {name: to_text(ORDERS.truth[name]).to_pylist() for name in ORDERS.truth.column_names}
    is_correct = [new == truth[name][row] for (row, name), new in orders_result.changes.items() if new is not None]
    assert len(is_correct) > 120 and np.mean(is_correct) > 0.97


def test_detect_issues_keeps_clean_table():
    assert run_detection(ORDERS.truth, key=KEY).changes == {}


def test_detect_issues_is_independent_of_sharding(orders_result):
    sharded = run_detection(ORDERS.dirty, shard_size=1100, key=KEY, fds=FDS)
    assert sharded.state.record == orders_result.state.record
    assert sharded.issues.equals(orders_result.issues) and sharded.masked.equals(orders_result.masked)


def test_fit_detectors_counts_rows_outside_sample(monkeypatch):
    monkeypatch.setattr("grimp_ops.profile.inference._MAX_SAMPLE_ROW_COUNT", 64)
    table = build_addresses(4000, 800)
    table["town"] = replace_values(table["town"], {3000: "Dundee", 2001: "Birmingam"})
    result = run_detection(table, shard_size=1500, fds=["zip -> town"], columns={"zip": {"repair": False}})
    assert result.changes == {(3000, "town"): "Ashford", (2001, "town"): "Birmingham"}


@pytest.mark.parametrize(
    ("switch", "reason"),
    [
        ("rules", "rule_min"),
        ("disguised_nulls", "disguised_null"),
        ("formats", "format"),
        ("typos", "typo"),
        ("fds", "fd_violation"),
        ("discover_fds", "fd_violation"),
        ("formulas", "formula"),
        ("outliers", "outlier"),
    ],
)
def test_detect_issues_obeys_each_switch(switch, reason):
    net, tax = (np.random.default_rng(seed).integers(10, 900, 400).tolist() for seed in (0, 1))
    addresses = build_addresses(400, 16)
    table = {
        "zip": addresses["zip"],
        "town": replace_values(addresses["town"], {0: "Dundee", 1: "N/A"}),
        "state": replace_values(repeat_values(["waiting", "shipped", "returned"], 400), {2: "shiped"}),
        "size": replace_values([str(value) for value in net[::-1]], {3: "12 oz", 4: "-5", 5: "8000000"}),
        "net": net,
        "tax": tax,
        "total": replace_values([a + b for a, b in zip(net, tax, strict=True)], {6: 77}),
    }
    result = run_detection(table, columns={"size": {"min": 0}}, detect={switch: False})
    all_reasons = {"rule_min", "disguised_null", "format", "typo", "fd_violation", "formula", "outlier"}
    assert set(result.issues["reason"].to_pylist()) == all_reasons - {reason}


def test_detect_issues_skips_key_columns():
    table = {"id": ["N/A", "Birmingam", *repeat_values(TOWNS, 200)], "line": list(range(202))}
    assert len(run_detection(table, key=["id", "line"], columns={"line": {"min": 5}}).issues) == 0


@pytest.mark.parametrize("rows", [0, 1, 2, 20])
def test_detect_issues_handles_short_and_null_columns(rows):
    table = {
        "none": pa.nulls(rows, pa.string()),
        "untyped": pa.nulls(rows),
        "one": pa.array(["x", *[None] * 19][:rows], pa.string()),
        "number": pa.array(range(rows), pa.int64()),
    }
    result = run_detection(table, fds=["one -> none", "number -> untyped"])
    assert len(result.issues) == 0 and all(fd.holds for fd in result.state.fds)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([1, 2, 3], pa.int8()),
        pa.array([2**63, 2**63 + 1, 5], pa.uint64()),
        pa.array([0.1, 2.5, 1e30], pa.float32()),
        pa.array([0.1, float("inf"), 1e308]),
        pa.array([Decimal("1.10"), Decimal("2.25"), Decimal("3.00")]),
        pa.array([date(2024, 1, day) for day in (1, 2, 3)]),
        pa.array([datetime(2024, 1, day, tzinfo=UTC) for day in (1, 2, 3)], pa.timestamp("ns", "Europe/Rome")),
        pa.array([time(1), time(2), time(3)]),
        pa.array([True, False, False]),
        pa.array(["a\0", "b" * 100_000, "c"], pa.large_string()),
        pa.array(["a", "b", "c"]).dictionary_encode(),
    ],
    ids=lambda values: str(values.type),
)
def test_detect_issues_repairs_fd_violation_in_each_type(values):
    cells = pa.concat_arrays([values.slice(1, 1), *[values] * 12])
    groups = ["p", *repeat_values("pqr", 36)]
    names = {"left": 'é "g"; --', "right": "a.b, c"}
    result = run_detection(
        {names["left"]: groups, names["right"]: cells}, fds=[names], columns={names["left"]: {"repair": False}}
    )
    assert result.changes == {(0, names["right"]): to_text(values)[0].as_py()}
    assert result.masked.schema.types == [pa.string(), values.type]


CELLS = st.sampled_from(
    [None, "", "N/A", "1", "2.5", "-999", "1,200", "3 kg", "nan", "2024-01-05", "ab", "AB ", "1e400"]
)


@settings(max_examples=20)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=30), st.sampled_from([None, "number", "boolean", "code"]))
def test_detect_issues_masks_only_reported_cells(rows, kind):
    table = pa.table([pa.array([row[side] for row in rows], pa.string()) for side in (0, 1)], ["a", "b"])
    result = run_detection(table, fds=["a -> b"], columns={"b": {"kind": kind}})
    reported = [(cell["row"], cell["column"]) for cell in result.issues.to_pylist()]
    assert len(set(reported)) == len(reported)
    expected = table.to_pydict()
    for cell in result.issues.to_pylist():
        assert 0 <= cell["confidence"] <= 1 and 0 <= cell["support"] <= 1 and cell["evidence"]
        assert expected[cell["column"]][cell["row"]] is not None
        is_uncertain = cell["reason"] in ROW_LEVEL_REASONS and cell["confidence"] < MIN_CONFIDENT_PROBABILITY
        if cell["treatment"] != "flag" and not is_uncertain:
            expected[cell["column"]][cell["row"]] = None
    assert result.masked.to_pydict() == expected


class LongTextDetector(Detector):
    stage = "cell"
    state_type = dict[str, float]

    def fit_state(self, table, context):
        return {
            name: np.median([len(text) for text in table.sample[name].to_pylist()]) for name in context.schema.names
        }

    def detect_issues(self, batch, state, context):
        rows = np.flatnonzero([len(text) > 3 * state[batch.column.name] for text in batch.array.to_pylist()])
        yield build_issue_table(
            rows, batch.column.name, IssueHandling.SUSPECT, "long_text", 0.9, "longer than the limit"
        )


def test_register_factory_adds_detector(monkeypatch):
    monkeypatch.setattr(DETECTOR_REGISTRY, "_import_path_by_name", dict(DETECTOR_REGISTRY._import_path_by_name))
    DETECTOR_REGISTRY.register_factory("long_text", f"{__name__}:LongTextDetector")
    towns = replace_values(repeat_values(TOWNS, 80), {1: "N/A", 70: "Llanfairpwllgwyngyllgogerychwyrn"})
    result = run_detection({"town": towns}, shard_size=50)
    assert result.state.record.detector_states["long_text"] == {"town": 7.5}
    assert (result.changes, result.flagged) == ({(1, "town"): None}, {(70, "town"): "long_text"})
    assert result.masked["town"].null_count == 2
