import numpy as np
import pytest

from grimp_ops.spec.formulas import Formula
from grimp_ops.statistics.formulas import fit_formula
from grimp_ops.statistics.group_constants import GroupConstants, count_intervals, encode_intervals
from tests.support.formulas import encode_frame, generate_inputs


def solve_column(frame, text, name):
    table = encode_frame(frame)
    fitted = fit_formula(Formula(text=text), table)
    return fitted.solve_column(table.columns[name], table.numbers, fitted.estimate_own_constants(table))


@pytest.mark.parametrize("name", ["units", "price", "discount", "shipping"])
@pytest.mark.parametrize("seed", [0, 1])
def test_solve_column_is_exact_unless_ambiguous(name, seed):
    text = "y = units * price * (1 - discount) + shipping"
    frame = generate_inputs(seed=seed).eval(text).round({"y": 2})
    value, radius, candidate_count = solve_column(frame, text, name)
    assert (np.abs(value - frame[name]) <= 2 * radius + 1e-9).all()
    assert (np.abs(value - frame[name])[candidate_count == 1] < 1e-9).all()
    assert (candidate_count == 1).mean() > 0.5


def test_solve_column_reports_ambiguous_rounding():
    frame = generate_inputs().eval("tax = 0.05 * price").round(2)
    assert set(solve_column(frame, "tax = 0.05 * price", "price").candidate_count) <= {20, 21}


@pytest.mark.parametrize("divide", [lambda n: (n + 5) // 10, lambda n: n // 10, lambda n: -(-n // 10)])
def test_solve_column_follows_rounding_mode(divide):
    frame = generate_inputs()
    frame["tax"] = divide((frame.price * 100).round().astype(int)) / 100
    assert (solve_column(frame, "tax = price / 10", "tax").value == frame.tax).all()


def test_solve_column_has_no_solution_off_grid_or_for_zero_factor():
    frame = generate_inputs().eval("y = units * price").round(2)
    frame.loc[0, "y"] += 0.37
    frame.loc[1, ["price", "y"]] = 0
    assert np.isnan(solve_column(frame, "y = units * price", "units").value).nonzero()[0].tolist() == [0, 1]


def test_solve_column_skips_nonlinear_variable():
    frame = generate_inputs().eval("y = units * units * price").round(2)
    assert np.isnan(solve_column(frame, "y = units * units * price", "units").value).all()
    assert np.allclose(solve_column(frame, "y = units * units * price", "price").value, frame.price)


def test_estimate_constants_leaves_own_row_out():
    group_ids = np.array([1, 1, 1, 1, 2, 0], np.uint64)
    codes = encode_intervals(np.array([-12.343, -12.339, -12.34, 99, 5, 5]), np.array([0.005, 0.002, 0, 0, 0, 0]))
    estimates = GroupConstants(count_intervals(group_ids, codes)).estimate_constants(group_ids, codes)
    np.testing.assert_array_equal(estimates.value, [-12.34] * 4 + [np.nan] * 2)
    assert estimates.support.tolist() == [3, 3, 3, 3, 0, 0]
    assert estimates.agreement[:4].tolist() == [2 / 3, 2 / 3, 2 / 3, 1]
