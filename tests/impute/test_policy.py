"""The write policy, through `clean`: what is written, what is suggested, and which setting writes the rest."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import grimp_ops
from grimp_ops.data.shards import Shards
from grimp_ops.impute.null_meanings import find_null_meanings
from grimp_ops.profile.inference import infer_profiles

ROW_COUNT = 1500
LOST_ROWS = {
    name: np.arange(offset, ROW_COUNT, 15) for offset, name in enumerate(["region", "weight", "spend", "ordered_on"])
}


def build_orders():
    """`shipped_on`, `rep_id`, `is_gift` and `coupon` have true nulls."""
    rng = np.random.default_rng(0)
    customers = rng.integers(0, 40, ROW_COUNT)
    status = rng.choice(["shipped", "open"], ROW_COUNT, p=[0.85, 0.15])
    ordered = pd.Series(pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.integers(0, 300, ROW_COUNT), "D"))
    shipped = (ordered + pd.to_timedelta(rng.integers(0, 4, ROW_COUNT), "D")).where(status == "shipped")
    volume = rng.uniform(50, 500, ROW_COUNT).round(1)
    return pd.DataFrame(
        {
            "customer": [f"customer {number}" for number in customers],
            "region": np.array(["north", "south", "east"])[customers % 3],
            "status": status,
            "channel": rng.choice(["web", "phone"], ROW_COUNT),
            "ordered_on": ordered,
            "shipped_on": shipped,
            "updated_on": shipped.fillna(ordered),
            "rep_id": pd.Series(11 + customers % 4, dtype="Int64").mask(rng.random(ROW_COUNT) < 0.1),
            "is_gift": pd.Series("X", range(ROW_COUNT)).mask(rng.random(ROW_COUNT) < 0.2),
            "coupon": pd.Series(np.where(customers % 2, "SPRING", "AUTUMN")).mask(rng.random(ROW_COUNT) < 0.4),
            "volume": volume,
            "weight": (2 * volume * rng.normal(1, 0.01, ROW_COUNT)).round(1),
            "spend": np.exp(customers % 8 * 0.6 + rng.normal(2, 1.3, ROW_COUNT)).round(2),
        }
    )


@pytest.fixture(scope="module")
def truth():
    return build_orders()


@pytest.fixture(scope="module")
def clean_orders(truth, tmp_path_factory):
    """Return a function that cleans the damaged orders. The settings of the policy reuse one model."""
    damaged, workdir = truth.copy(), tmp_path_factory.mktemp("workdir")
    for name, rows in LOST_ROWS.items():
        damaged.loc[rows, name] = None
    return lambda **settings: grimp_ops.clean(damaged, workdir=workdir, **settings)


def select_changes(result, column):
    return result.changes[result.changes["column"] == column].set_index("row")


@pytest.fixture(scope="module")
def default_result(clean_orders):
    return clean_orders()


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        ("shipped_on", "true_null"),
        ("rep_id", "optional_column"),
        ("is_gift", "optional_column"),
        ("coupon", "optional_column"),
        ("weight", "wide_interval"),
    ],
)
def test_clean_only_suggests_true_nulls_and_estimates(default_result, column, reason):
    changes = select_changes(default_result, column).query("action != 'flagged'")
    assert set(changes.action) == {"left_empty"} and set(changes.reason) == {reason}
    assert changes.suggested_value.notna().all() and changes.new_value.isna().all()
    assert default_result.summary.suggestions[column][reason] == len(changes)


def test_clean_names_setting_that_writes_suggestions(default_result):
    (note,) = (note for note in default_result.summary.notes if f"weight ({len(LOST_ROWS['weight'])})" in note)
    assert "`fill: estimates`" in note
    assert "the column looks optional" in default_result.report


def test_clean_fills_lost_values(default_result, truth):
    assert default_result.table.region.equals(truth.region)


def test_clean_fill_estimates_writes_suggestions_but_keeps_true_nulls(clean_orders, default_result, truth):
    result = clean_orders(fill="estimates")
    assert result.table.isna().equals(truth.isna())
    suggestions = select_changes(default_result, "weight").suggested_value[LOST_ROWS["weight"]]
    assert select_changes(result, "weight").new_value[LOST_ROWS["weight"]].equals(suggestions)
    assert (result.table.ordered_on <= result.table.updated_on).all()
    # An additive estimate of this log-normal column is often clipped to its minimum.
    assert (result.table.spend[LOST_ROWS["spend"]] > truth.spend.min()).all()


def test_clean_obeys_null_means_and_tolerance(clean_orders, truth):
    columns = {
        "rep_id": {"null_means": "missing"},
        "region": {"null_means": "not_applicable"},
        "weight": {"tolerance": "5%"},
        "ordered_on": {"tolerance": "4 days"},
        "spend": {"tolerance": 0.5},
    }
    result = clean_orders(columns=columns)
    table = result.table
    assert table.rep_id.notna().all() and table.region[LOST_ROWS["region"]].isna().all()
    assert table.spend[LOST_ROWS["spend"]].isna().all()
    is_close = (table.weight / truth.weight - 1).abs()[LOST_ROWS["weight"]].dropna() <= 0.05
    assert len(is_close) > 50 and is_close.mean() >= 0.97
    errors = (table.ordered_on - truth.ordered_on).abs()[LOST_ROWS["ordered_on"]].dropna()
    assert len(errors) > 50 and errors.max() <= pd.Timedelta(days=4)


def test_find_null_meanings_separates_true_nulls_from_lost_values(truth):
    table = pa.Table.from_pandas(truth.assign(region=truth.region.drop(LOST_ROWS["region"])))
    findings = find_null_meanings(Shards([table]), infer_profiles(table, grimp_ops.Spec()))
    true_nulls = dict.fromkeys(["shipped_on", "rep_id", "is_gift", "coupon"], "not_applicable")
    assert {name: finding.meaning for name, finding in findings.items()} == true_nulls | {"region": "missing"}


def test_clean_fills_sparse_label_of_present_code():
    codes = np.random.default_rng(1).integers(0, 8, 400)
    frame = pd.DataFrame({"code": [f"C{code}" for code in codes], "label": [f"label {code}" for code in codes]})
    assert grimp_ops.clean(frame.assign(label=frame.label.mask(frame.index % 5 < 2))).table.equals(frame)


def test_clean_is_not_overconfident_on_copied_rows():
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({name: rng.choice(list("abcdefghijkl"), 500) for name in "uvw"})
    frame["order"] = [f"order {number}" for number in rng.integers(0, 400, 500)]
    frame["u"] = frame.u.mask(rng.random(500) < 0.15)
    changes = select_changes(grimp_ops.clean(pd.concat([frame] * 3, ignore_index=True)), "u")
    assert set(changes.action) == {"left_empty"} and changes.confidence.mean() < 0.25


def test_clean_passes_units_subtotals_and_headers_through(tmp_path):
    prices = {"Bolt": "2.50", "Nut": "1.25", "Screw": "3.00"}
    lines = ["region,manager,product,price,boxes", ",,,$,pcs"]
    for region, manager in (("North", "Ann"), ("South", "Bob")):
        lines += [f"{region},{manager},{name},{price},{n % 7}" for n in range(20) for name, price in prices.items()]
        lines += [f"{region} Total,,,,171", lines[0]]
    lines.append("South,,Nut,1.25,1")
    (tmp_path / "in.csv").write_text("\n".join(lines) + "\n")
    result = grimp_ops.clean(tmp_path / "in.csv", target=tmp_path / "out.csv", fill="all")
    assert (tmp_path / "out.csv").read_text().splitlines() == [*lines[:-1], "South,Bob,Nut,1.25,1"]
    assert set(result.changes.query("action != 'filled'").reason) == {"not_a_record"}


def test_clean_leaves_unlabeled_subtotals_empty():
    boxes = np.arange(120) % 7 + 1.0
    frame = pd.DataFrame({"unit": ["box"] * 118 + ["crate"] * 2, "depot": ["A", "B"] * 60, "boxes": boxes})
    frame.loc[120] = [None, None, boxes.sum()]
    assert grimp_ops.clean(frame, fill="estimates").table.equals(frame)


def test_clean_fills_tiny_table_from_declared_fd():
    truth = pd.DataFrame({"zip": list("aabbccc"), "city": list("xxyyzzz"), "size": [3, 1, 4, 1, 5, 9, 2]})
    assert grimp_ops.clean(truth.assign(city=truth.city.drop([1, 4])), fds=["zip -> city"]).table.equals(truth)


@pytest.mark.parametrize(("column", "tolerance"), [("weight", "2 days"), ("ordered_on", 2), ("region", "5%")])
def test_clean_rejects_tolerance_of_wrong_kind(truth, column, tolerance):
    with pytest.raises(grimp_ops.InputError, match=f"does not suit .* column '{column}'"):
        grimp_ops.clean(truth[:50], columns={column: {"tolerance": tolerance}})


def test_undo_accepts_ledger_without_suggested_value(default_result):
    restored = grimp_ops.undo(default_result.table, default_result.changes.drop(columns="suggested_value"))
    assert restored.region[LOST_ROWS["region"]].isna().all()
