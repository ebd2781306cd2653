"""The abstention rules, through `clean`."""

import numpy as np
import pandas as pd
import pytest

import grimp_ops
from tests.support.shops import build_parcels, mask_cells


def select_changes(result, column):
    return result.changes[result.changes["column"] == column].set_index("row")


@pytest.fixture(scope="module")
def large_run():
    truth = build_parcels(4000).assign(
        weight=lambda f: (f.net + np.random.default_rng(2).normal(0, 8, len(f))).round(1)
    )
    truth["noise"] = np.random.default_rng(3).normal(size=len(truth)).round(3)
    return truth, grimp_ops.clean(mask_cells(truth, 0.15)[0])


def test_clean_reports_calibrated_confidence(large_run):
    truth, result = large_run
    fills = select_changes(result, "size").query("action == 'filled'")
    assert len(fills) > 200
    assert fills.confidence.min() >= 0.95
    assert (fills.new_value == truth["size"][fills.index]).mean() == pytest.approx(fills.confidence.mean(), abs=0.015)


def test_clean_intervals_have_90_percent_coverage(large_run):
    truth, result = large_run
    cells = select_changes(result, "weight").query("action != 'flagged'")
    assert truth.weight[cells.index].between(cells.lower, cells.upper).mean() == pytest.approx(0.9, abs=0.04)
    assert set(cells.action) == {"left_empty"} and cells.suggested_value.notna().all()


def test_clean_records_reason_for_abstention(large_run):
    truth, result = large_run
    # A row that lost all its labels may be taken for a subtotal.
    has_label = mask_cells(truth, 0.15)[0].select_dtypes(exclude="number").notna().any(axis=1)
    for column, reason in (("luck", "low_confidence"), ("noise", "wide_interval")):
        reasons = select_changes(result, column).reason
        assert set(reasons[has_label[reasons.index]]) == {reason}


def test_clean_fills_from_group_of_two_rows():
    truth = build_parcels(1000, postcodes=500)
    masked, hidden = mask_cells(truth, 0.1, ["city"])
    result = grimp_ops.clean(masked)
    is_recoverable = hidden.city & masked.groupby("zip").city.transform("count").gt(0)
    assert result.table.city[is_recoverable].equals(truth.city[is_recoverable])
    assert set(select_changes(result, "city").evidence[is_recoverable[is_recoverable].index]) == {
        "1 of 1 other rows with this zip"
    }


def test_clean_leaves_near_unique_text_empty():
    truth = build_parcels(300).assign(note=[f"call {i * 7919 % 10007} about it" for i in range(300)])
    assert set(select_changes(grimp_ops.clean(mask_cells(truth, 0.1, ["note"])[0]), "note").reason) == {"near_unique"}


@pytest.mark.parametrize("noise", [0, 0.1])
def test_clean_fills_missing_values_but_not_true_nulls(noise):
    truth = build_parcels(1500).assign(insured=lambda f: f.luck != "red")
    truth["insurer"] = np.where(truth.insured, np.where(truth.luck == "green", "Acme", "Zenith"), None)
    truth["premium"] = (truth.net / 10 + np.random.default_rng(4).random(1500)).round(1).where(truth.insured)
    masked, hidden = mask_cells(truth, noise)
    result = grimp_ops.clean(masked).table
    has_predictor = masked[["luck", "insured"]].notna().any(axis=1)
    assert result.loc[~truth.insured & has_predictor, ["insurer", "premium"]].isna().all().all()
    assert (
        result.insurer[hidden.insurer & truth.insured & masked.luck.notna()].isna().sum() <= 0.1 * hidden.insurer.sum()
    )


def test_clean_keeps_rare_nulls_beside_irregular_true_nulls():
    truth = build_parcels(1500)
    is_null = ((truth.luck == "red") & (truth.index % 10 < 7)) | (truth.index % 300 == 0)
    changes = select_changes(
        grimp_ops.clean(truth.assign(score=np.where(is_null, None, truth.index % 499 > 0))), "score"
    )
    assert len(changes) == is_null.sum() and set(changes.reason) == {"true_null"}


def test_clean_keeps_nulls_that_rare_value_predicts_in_gappy_table():
    truth = build_parcels(3000).assign(result=lambda f: np.where(f.index % 20 == 0, "invalid", "valid"))
    is_null = truth.index % 60 == 0
    masked, _ = mask_cells(truth.assign(cycle=np.where(is_null, None, np.where(truth.index % 199, "a", "b"))), 0.05)
    changes = select_changes(grimp_ops.clean(masked), "cycle")
    assert set(changes.reason[masked.index[is_null & masked.result.notna()]]) == {"true_null"}
    assert (changes.action[masked.index[masked.cycle.isna() & (masked.result == "valid")]] == "filled").mean() > 0.9


def test_clean_fills_constant_column_only_if_declared():
    masked, _ = mask_cells(build_parcels(500).assign(currency="EUR", is_gift="x"), 0.05)
    result = grimp_ops.clean(masked, columns={"currency": {"null_means": "missing"}})
    assert set(select_changes(result, "currency").action) == {"filled"}
    assert set(select_changes(result, "is_gift").reason) == {"optional_column"}


def test_clean_infers_options_from_their_noisy_total():
    rng, prices = np.random.default_rng(5), {"tv": 10, "phone": 20, "backup": 5, "support": 5, "router": 8, "mail": 6}
    has_option = pd.DataFrame(rng.random((1000, len(prices))) < 0.5, columns=list(prices))
    bill = (has_option @ pd.Series(prices) + rng.normal(20, 0.5, 1000)).round(2)
    truth = has_option.map({True: "included", False: "declined"}.get).assign(bill=bill)
    masked, hidden = mask_cells(truth, 0.03, list(prices))
    fills = grimp_ops.clean(masked).changes.query("action == 'filled'")
    is_right = [truth.at[fill.row, fill.column] == fill.new_value for fill in fills.itertuples()]
    assert len(fills) > 0.85 * hidden.sum().sum() and np.mean(is_right) > 0.99


def test_clean_leaves_all_null_group_empty():
    truth = build_parcels(1200, postcodes=400)
    truth["tier"] = np.where(pd.factorize(truth.zip)[0] % 4 == 0, None, np.where(truth.zip < "09", "gold", "basic"))
    assert grimp_ops.clean(truth).table.tier.isna().equals(truth.tier.isna())


def test_clean_fills_sparse_column_from_group():
    truth = build_parcels(1200)
    truth["region"] = ("region " + truth.zip).where(pd.factorize(truth.zip)[0] % 4 == 0)
    result = grimp_ops.clean(mask_cells(truth, 0.1, ["region"])[0])
    assert result.table.region.equals(truth.region)


def test_clean_fills_usually_null_cell_from_declared_fd():
    truth = build_parcels()
    result = grimp_ops.clean(truth.assign(city=truth.city.mask(truth.luck == "red")), fds=["zip -> city"])
    assert result.table.city.equals(truth.city)


def test_clean_fill_all_fills_true_nulls_but_not_empty_row():
    truth = build_parcels(200)
    masked = truth.assign(size=truth["size"].mask(truth.luck == "red")).reindex(range(201))
    result = grimp_ops.clean(masked, fill="all")
    assert result.table[:200].notna().all().all()
    assert result.table[200:].isna().all().all()
    assert 200 not in set(result.changes.row)


@pytest.mark.parametrize("value", ["only", 3.5])
def test_clean_abstains_with_one_observed_cell(value):
    result = grimp_ops.clean(build_parcels(20, 10).assign(rare=[value] + [None] * 19, none=None))
    assert set(select_changes(result, "rare").action) == {"left_empty"}
    assert select_changes(result, "none").reason.tolist() == ["no_values"] * 20


def test_clean_fills_text_dates_exactly_in_their_format():
    order = np.arange(600) // 3
    days = pd.Timestamp("2026-01-01") + pd.to_timedelta(order * 7919 % 365, "D")
    truth = build_parcels().assign(order=[f"o{i}" for i in order], day=days.strftime("%d.%m.%Y"))
    result = grimp_ops.clean(truth.assign(day=truth.day.mask(truth.index % 12 == 0)))
    assert result.table.day.equals(truth.day)


def test_clean_abstains_when_predictor_of_null_is_null():
    status = pd.Series(["shipped", "shipped", "shipped", "open"] * 250)
    carrier = pd.Series(["Post", "Rail"] * 500).mask(status == "open")
    status[3], carrier[0] = None, None
    frame = pd.DataFrame({"status": status, "carrier": carrier, "boxes": status.index % 14})
    filled = grimp_ops.clean(frame, detect={"discover_fds": False}).table["carrier"]
    assert filled[0] == "Post" and pd.isna(filled[3])
