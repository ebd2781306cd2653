import re

import pytest

from grimp_ops.errors import InputError
from grimp_ops.spec import Spec
from grimp_ops.spec.formulas import Formula, quote_name


def test_formula_expands_products_and_quotients():
    formula = Formula(text="net = -gross * (1 - 2e-1) / (1 + rate)")
    assert formula.column_names == ("net", "gross", "rate")
    assert formula.polynomial == {("net",): 1, ("net", "rate"): 1, ("gross",): 0.8}


def test_formula_reads_names_with_spaces_and_group_key():
    formula = Formula(text="Net Sales = constant(Product ID, `Sub-Region`) * 1st class")
    assert (formula.column_names, formula.group_key) == (("Net Sales", "1st class"), ("Product ID", "Sub-Region"))


@pytest.mark.parametrize(
    "name", ["a-b", "price ($)", "2024", " x", "a`b", "größe", "constant", "a\nb", "1e5", "", "a.b"]
)
def test_quote_name_round_trips(name):
    assert Formula(text=f"total = 2 * {quote_name(name)}").column_names == ("total", name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a + b", "has '+' where '=' is expected"),
        ("a = b *", "ends where a column name is expected"),
        ("a = (b + c", "ends where ')' is expected"),
        ("a = b ** 2", "has '*' where a column name is expected"),
        ("a = b = c", "has '=' where an operator is expected"),
        ("a = print('b')", "the only function is 'constant'"),
        ("a = a + b", "has its result 'a' on the right side"),
        ("a = 3", "has no input column"),
        ("a = b / 0", "divides by zero"),
        ("a = b * 1e999", "too large"),
        ("a = constant(k) * b + constant(m)", "more than one 'constant'"),
        ("a = " + "(" * 500 + "b", "more than 200 tokens"),
        ("a = " + " * ".join(f"(1 + x{index})" for index in range(12)), "expands to more than"),
    ],
)
def test_spec_rejects_invalid_formula(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Spec(formulas=[text])


def test_spec_round_trips_formulas():
    spec = Spec(formulas="a = b * c")
    assert spec.model_dump(mode="json")["formulas"] == ["a = b * c"]
    assert spec.replace(name="other").formulas == spec.formulas


def test_check_columns_names_unknown_formula_column():
    with pytest.raises(InputError, match="Unknown column 'prise' in the formula"):
        Spec(formulas=["amount = units * prise"]).check_columns(["amount", "units", "price"])
