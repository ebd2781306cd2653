import numpy as np
import pytest

from grimp_ops.errors import InputError
from tests.support.detection import run_detection

ROWS = np.arange(500)


def build_invoices():
    random = np.random.default_rng(0)
    net, tax, fee = (random.integers(100, limit, len(ROWS)) / 100 for limit in (20_000, 2_000, 900))
    return net, tax, fee


def build_order_lines():
    price, quantity = build_invoices()[0], ROWS % 7 + 1
    price[:5], quantity[:5] = 63.66, 2
    return {"price": price, "quantity": quantity, "amount": (price * quantity).round(2)}


def test_detect_issues_repairs_violated_sum():
    net, tax, _ = build_invoices()
    total = (net + tax).round(2)
    result = run_detection({"net": net, "tax": tax, "total": np.where(ROWS == 3, (total * 10).round(2), total)})
    assert [str(formula) for formula in result.state.formulas] == ["total = net + tax"]
    assert result.changes == {(3, "total"): str(total[3])}


def test_detect_issues_attributes_error_to_term():
    net, tax, fee = build_invoices()
    total = (net + tax + fee).round(2)
    observed = np.where(ROWS == 3, (tax * 100).round(2), tax)
    result = run_detection({"net": net, "tax": observed, "fee": fee, "total": total})
    assert result.changes == {(3, "tax"): str(tax[3])}


@pytest.mark.parametrize("observed", ["157.32", "172.32", "127.82", "12732.00"])
def test_detect_issues_repairs_slip_in_text_column(observed):
    table = {name: [f"{value:.2f}" for value in values] for name, values in build_order_lines().items()}
    table["amount"][0] = observed
    assert run_detection(table).changes == {(0, "amount"): "127.32"}


@pytest.mark.parametrize("observed", [122.32, -127.32, 0, 108.22, 17.01])
def test_detect_issues_flags_adjustment_with_proposal(observed):
    table = build_order_lines()
    table["amount"][0] = observed
    result = run_detection(table)
    assert (result.changes, result.flagged) == ({}, {(0, "amount"): "formula"})
    assert result.issues["proposal"].to_pylist() == ["127.32"]
    assert result.masked["amount"][0].as_py() == observed


def test_detect_issues_repairs_cell_that_two_formulas_imply():
    table, fee = build_order_lines(), build_invoices()[2]
    table |= {"fee": fee, "total": (table["amount"] + fee).round(2)}
    table["amount"][0] = 17.01
    assert run_detection(table).changes == {(0, "amount"): "127.32"}


def test_detect_issues_keeps_trusted_column():
    table = build_order_lines()
    table["amount"][0] = 157.32
    assert not run_detection(table, columns={"amount": {"repair": False}}).changes


def test_detect_issues_ignores_frequent_ratio():
    table = build_order_lines()
    table["amount"] = (table["amount"] * np.where(ROWS % 40, 1, 0.9)).round(2)
    assert len(run_detection(table).issues) == 0


def test_detect_issues_includes_mostly_zero_term():
    net, tax, fee = build_invoices()
    fee = np.where(ROWS % 50, 0, fee)
    assert len(run_detection({"net": net, "tax": tax, "fee": fee, "total": (net + tax + fee).round(2)}).issues) == 0


def test_detect_issues_flags_repeated_zeros():
    balance, paid, _ = build_invoices()
    loan = (balance + paid).round(2)
    result = run_detection({"balance": np.where(ROWS % 120, balance, 0), "paid": paid, "loan": loan})
    assert (len(result.issues), result.changes) == (5, {})


@pytest.mark.parametrize("shard_size", [None, 64])
def test_detect_issues_repairs_slip_but_not_price_change_in_group(shard_size):
    price, quantity = build_invoices()[0][ROWS % 41], ROWS % 7 + 1
    amount = (price * quantity).round(2)
    observed = np.select([ROWS == 3, ROWS == 4], [amount * 100, amount + 1.37 * quantity], amount).round(2)
    result = run_detection(
        {"sku": [f"S{row % 41}" for row in ROWS], "quantity": quantity, "amount": observed},
        shard_size,
        detect={"fds": False},
    )
    assert (result.changes, result.flagged) == ({(3, "amount"): str(amount[3])}, {})


def test_detect_issues_ignores_declared_formula_that_does_not_hold():
    net, tax, fee = build_invoices()
    result = run_detection({"net": net, "tax": tax, "fee": fee}, formulas="net = tax + fee")
    assert ([formula.holds for formula in result.state.formulas], len(result.issues)) == ([False], 0)


def test_fit_detectors_rejects_formula_of_text_column():
    with pytest.raises(InputError, match="needs numbers or dates, but the column 'unit'"):
        run_detection(build_order_lines() | {"unit": ["kg", "box"] * 250}, formulas="amount = price * unit")


def test_detect_issues_keeps_deviations_of_rounded_inputs():
    random = np.random.default_rng(0)
    quantity, price = np.where(ROWS % 15, 1, random.integers(20, 90, len(ROWS))), random.uniform(5, 90, len(ROWS))
    total = (quantity * price).round(2)
    table = {"quantity": quantity, "price": price.round(2), "total": np.where(ROWS == 4, total * 100, total).round(2)}
    result = run_detection(table, formulas=["total = quantity * price"])
    assert "formula" not in result.flagged.values()
    assert result.changes == {(4, "total"): str(total[4])}


def test_detect_issues_takes_no_coincidence_for_power_of_ten():
    net, tax, fee = build_invoices()
    total, tax = (net + tax + fee).round(2), tax.copy()
    total[3], tax[3] = round(net[3] + fee[3] + 0.41, 2), 4.13
    assert run_detection({"net": net, "tax": tax, "fee": fee, "total": total}).changes == {}
