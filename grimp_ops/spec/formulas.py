"""Parses a formula, such as `amount = quantity * unit_price`, into a polynomial equation. No text is run as code."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_serializer, model_validator

from grimp_ops.spec.sections import Section

type Polynomial = dict[tuple[str, ...], float]  # coefficients, by the sorted variables of a monomial
type _Fraction = tuple[Polynomial, Polynomial]  # the numerator and the denominator

GROUP_CONSTANT = "\0"  # the variable that stands for `constant(...)`
_CONSTANT_FUNCTION = "constant"
_OPERATORS = r"-+*/=(),"
_NUMBER_PATTERN = rf"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?=\s*(?:[{_OPERATORS}]|$))"
_PLAIN_NAME_PATTERN = rf"[^{_OPERATORS}`\s](?:[^{_OPERATORS}`]*[^{_OPERATORS}`\s])?"
_TOKEN_PATTERN = re.compile(
    rf"(?P<number>{_NUMBER_PATTERN})|`(?P<quoted>(?:[^`]|``)*)`|(?P<name>{_PLAIN_NAME_PATTERN})|(?P<operator>\S)"
)
# These limits bound the time of parsing, and the depth of its recursion.
_MAX_TOKEN_COUNT = 200
_MAX_MONOMIAL_COUNT = 256
_ONE: Polynomial = {(): 1.0}


@dataclass(frozen=True)
class Equation:
    """`polynomial` is zero in a row that satisfies the formula."""

    polynomial: Polynomial
    column_names: tuple[str, ...]  # the result, then the inputs in order of occurrence
    group_key: tuple[str, ...]  # the arguments of `constant`


class Formula(Section):
    """A column as sums, products and quotients of numbers, other columns and one constant for each group of rows."""

    text: str

    @model_validator(mode="before")
    @classmethod
    def _wrap_text(cls, data: Any) -> Any:
        return {"text": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_syntax(self) -> Self:
        parse_equation(self.text)
        return self

    @model_serializer
    def _serialize_text(self) -> str:
        return self.text

    @property
    def polynomial(self) -> Polynomial:
        return parse_equation(self.text).polynomial

    @property
    def column_names(self) -> tuple[str, ...]:
        """The result, then the inputs. The columns of `group_key` are not included."""
        return parse_equation(self.text).column_names

    @property
    def result(self) -> str:
        return self.column_names[0]

    @property
    def group_key(self) -> tuple[str, ...]:
        return parse_equation(self.text).group_key

    def __str__(self) -> str:
        return self.text


Formulas = Annotated[tuple[Formula, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def quote_name(name: str) -> str:
    """Return the column `name` as it is written in a formula."""
    is_plain = re.fullmatch(_PLAIN_NAME_PATTERN, name) and not re.match(r"[0-9.]", name) and name.isprintable()
    return name if is_plain else f"`{name.replace('`', '``')}`"


def rename_columns(text: str, new_names: Mapping[str, str]) -> str:
    """Return the formula `text` with each column name replaced by its entry in `new_names`, if it has one."""

    def rename_token(match: re.Match[str]) -> str:
        name = match["name"] or (match["quoted"] or "").replace("``", "`")
        return quote_name(new_names[name]) if new_names.get(name, name) != name else match[0]

    return _TOKEN_PATTERN.sub(rename_token, text)


def format_group_constant(group_key: tuple[str, ...]) -> str:
    return f"{_CONSTANT_FUNCTION}({', '.join(map(quote_name, group_key))})"


@lru_cache(maxsize=1024)
def parse_equation(text: str) -> Equation:
    try:
        return _Parser(text).parse_equation()
    except ValueError as error:
        raise ValueError(f"the formula '{text}' {error}") from None


class _Parser:
    """A recursive-descent parser. The value of an expression is a fraction of polynomials."""

    def __init__(self, text: str) -> None:
        matches = list(_TOKEN_PATTERN.finditer(text))
        if len(matches) > _MAX_TOKEN_COUNT:
            raise ValueError(f"has more than {_MAX_TOKEN_COUNT} tokens")
        self._tokens = [("end", ""), *((str(m.lastgroup), m[str(m.lastgroup)]) for m in reversed(matches))]
        self._input_names: list[str] = []
        self._group_key: tuple[str, ...] = ()

    def parse_equation(self) -> Equation:
        result = self._parse_name()
        self._expect_operator("=")
        numerator, denominator = self._parse_sum()
        if len(self._tokens) > 1:
            raise self._build_error("an operator")
        if result in (*self._input_names, *self._group_key):
            raise ValueError(f"has its result {result!r} on the right side")
        if not self._input_names:
            raise ValueError("has no input column")
        if not denominator:
            raise ValueError("divides by zero")
        polynomial = _add_polynomials(_multiply_polynomials({(result,): 1.0}, denominator), numerator, -1)
        if not all(map(math.isfinite, polynomial.values())):
            raise ValueError("has a number that is too large")
        return Equation(polynomial, (result, *dict.fromkeys(self._input_names)), self._group_key)

    def _parse_sum(self) -> _Fraction:
        numerator, denominator = self._parse_product()
        while operator := self._accept_operator("+", "-"):
            term, divisor = self._parse_product()
            if divisor != denominator:
                numerator, term = _multiply_polynomials(numerator, divisor), _multiply_polynomials(term, denominator)
                denominator = _multiply_polynomials(denominator, divisor)
            numerator = _add_polynomials(numerator, term, 1 if operator == "+" else -1)
        return numerator, denominator

    def _parse_product(self) -> _Fraction:
        numerator, denominator = self._parse_factor()
        while operator := self._accept_operator("*", "/"):
            factor, divisor = self._parse_factor()[:: 1 if operator == "*" else -1]
            numerator = _multiply_polynomials(numerator, factor)
            denominator = _multiply_polynomials(denominator, divisor)
        return numerator, denominator

    def _parse_factor(self) -> _Fraction:
        if self._accept_operator("-"):
            numerator, denominator = self._parse_factor()
            return _add_polynomials({}, numerator, -1), denominator
        if self._accept_operator("("):
            fraction = self._parse_sum()
            self._expect_operator(")")
            return fraction
        if self._tokens[-1][0] == "number":
            return _add_polynomials({}, {(): float(self._tokens.pop()[1])}, 1), _ONE
        name = self._parse_name()
        if self._accept_operator("("):
            self._parse_group_key(name)
            return {(GROUP_CONSTANT,): 1.0}, _ONE
        self._input_names.append(name)
        return {(name,): 1.0}, _ONE

    def _parse_group_key(self, function_name: str) -> None:
        if function_name != _CONSTANT_FUNCTION:
            raise ValueError(
                f"calls {function_name!r}, but the only function is '{_CONSTANT_FUNCTION}'. "
                "Put a column name that has parentheses in backticks"
            )
        if self._group_key:
            raise ValueError(f"has more than one '{_CONSTANT_FUNCTION}'")
        self._group_key = (self._parse_name(),)
        while self._accept_operator(","):
            self._group_key += (self._parse_name(),)
        self._expect_operator(")")

    def _parse_name(self) -> str:
        if self._tokens[-1][0] not in ("name", "quoted"):
            raise self._build_error("a column name")
        return self._tokens.pop()[1].replace("``", "`")

    def _accept_operator(self, *operators: str) -> str | None:
        token_type, text = self._tokens[-1]
        return self._tokens.pop()[1] if token_type == "operator" and text in operators else None

    def _expect_operator(self, operator: str) -> None:
        if not self._accept_operator(operator):
            raise self._build_error(repr(operator))

    def _build_error(self, expected: str) -> ValueError:
        token_type, text = self._tokens[-1]
        return ValueError(f"{'ends' if token_type == 'end' else f'has {text!r}'} where {expected} is expected")


def _add_polynomials(first: Polynomial, second: Polynomial, sign: int) -> Polynomial:
    sums = {monomial: first.get(monomial, 0) + sign * second.get(monomial, 0) for monomial in first | second}
    return {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}


def _multiply_polynomials(first: Polynomial, second: Polynomial) -> Polynomial:
    if len(first) * len(second) > _MAX_MONOMIAL_COUNT:
        raise ValueError(f"expands to more than {_MAX_MONOMIAL_COUNT} terms")
    products: Polynomial = defaultdict(float)
    for monomial, coefficient in first.items():
        for other, other_coefficient in second.items():
            products[tuple(sorted(monomial + other))] += coefficient * other_coefficient
    return _add_polynomials({}, products, 1)
