"""Writes a shape that the search found as formulas."""

from collections.abc import Iterable, Iterator

import numpy as np

from grimp_ops.data.arrays import SECONDS_PER_DAY, FloatArray
from grimp_ops.spec.formulas import Formula, format_group_constant, quote_name
from grimp_ops.statistics.formula_search import Shape, ShapeSearch
from grimp_ops.statistics.formulas import DURATION_UNITS
from grimp_ops.statistics.group_constants import GroupConstants, count_intervals, encode_intervals

type _Entries = list[tuple[str, int]]  # texts, each with its sign as a term or its exponent as a factor

_MIN_STEP = 1e-9  # of a number that is added to an unrounded column
_LITERAL_DIGIT_COUNTS = (3, 12)  # significant digits; rounded inputs can shift the estimate from a short literal


def list_formulas(search: ShapeSearch, shape: Shape, group_key: tuple[str, ...], is_date: bool) -> Iterator[Formula]:
    """Yield ways to write `shape`. They differ in the constant, and in which column is the rounded result."""
    result = search.result.text
    terms = [(search.terms.features[index].text, sign) for index, sign in sorted(shape.terms)]
    factors = [(search.factors.features[index].text, exponent) for index, exponent in sorted(shape.factors)]
    remainder, product = search.split_result(shape, np.arange(len(search.result.values)))
    sign = -1 if (np.sign(remainder) * np.sign(product) < 0).sum() > np.isfinite(remainder + product).sum() / 2 else 1
    if group_key:
        yield _join_formula(result, [*terms, (_join_factors([(format_group_constant(group_key), 1), *factors]), sign)])
        return
    if not factors:
        yield _join_formula(result, terms)
        for index, term_sign in sorted(shape.terms):  # a difference may be a sum with another result
            feature = search.terms.features[index]
            if term_sign > 0 and len(search.terms.find_users(feature.column_names).nonzero()[0]) == 1:
                yield _join_formula(feature.text, [(result, 1), *((t, -s) for t, s in terms if t != feature.text)])
        step = search.resolution or _MIN_STEP
        literal = sign * round(np.nanmedian(remainder) / step) * step
        for unit in (DURATION_UNITS if is_date else [SECONDS_PER_DAY]) if literal else ():
            yield _join_formula(result, [*terms, (_format_number(literal * SECONDS_PER_DAY / unit), sign)])
        return
    literal = _estimate_literal(sign * remainder, product, search.resolution)
    if not np.isfinite(literal) or not literal:
        return
    difference = [(result, sign), *((text, -term_sign * sign) for text, term_sign in terms)]
    term_names = {name for index, _ in shape.terms for name in search.terms.features[index].column_names}
    for feature in (search.factors.features[index] for index, exponent in sorted(shape.factors) if exponent > 0):
        if term_names.intersection(feature.column_names):
            continue
        others = [(text, -exponent) for text, exponent in factors if text != feature.text]
        names = [quote_name(name) for name in feature.column_names]
        if len(names) == 2 and not others:  # the difference of two dates
            yield _join_formula(names[0], [(names[1], 1), *difference])
            yield _join_formula(result, [(names[0], sign), (names[1], -sign), *terms])
        elif names == [feature.text] and not others and literal == 1:
            yield _join_formula(feature.text, difference)
        elif names == [feature.text]:  # the factor may be the result, as in total = (net + shipping) * (1 + rate)
            base = f"({_join_terms(difference)})" if terms or sign < 0 else result
            yield from _list_products(feature.text, [(base, 1), *others], (literal, -1), 1, [])
    yield from _list_products(result, factors, (literal, 1), sign, terms)


def _list_products(
    result: str, factors: _Entries, literal: tuple[float, int], sign: int, terms: _Entries
) -> Iterator[Formula]:
    """Yield the product without the `literal`, whose value may be the unit of a duration, and then with it."""
    yield _join_formula(result, [(_join_factors(factors), sign), *terms])
    for text in dict.fromkeys(_format_number(literal[0], count) for count in _LITERAL_DIGIT_COUNTS):
        if text != "1":
            yield _join_formula(result, [(_join_factors([(text, literal[1]), *factors]), sign), *terms])


@np.errstate(all="ignore")
def _estimate_literal(remainder: FloatArray, product: FloatArray, resolution: float) -> float:
    """Return the shortest decimal that is the quotient of the arrays in most rows, or NaN."""
    group_ids = np.ones(len(product), np.uint64)
    codes = encode_intervals(remainder / product, (resolution / 2 + 1e-9 * np.abs(remainder)) / np.abs(product))
    return float(GroupConstants(count_intervals(group_ids, codes)).estimate_constants(group_ids[:1]).value[0])


def _format_number(number: float, digit_count: int = _LITERAL_DIGIT_COUNTS[-1]) -> str:
    return f"{number:.{digit_count}g}"


def _join_formula(result: str, terms: _Entries) -> Formula:
    return Formula(text=f"{result} = {_join_terms(terms)}")


def _join_terms(terms: Iterable[tuple[str, int]]) -> str:
    ordered = sorted(terms, key=lambda term: -term[1])
    return " ".join(f"{'+' if sign > 0 else '-'} {text}" for text, sign in ordered).removeprefix("+ ")


def _join_factors(factors: _Entries) -> str:
    numerator = " * ".join(text for text, exponent in factors if exponent > 0) or "1"
    return " / ".join([numerator, *(text for text, exponent in factors if exponent < 0)])
