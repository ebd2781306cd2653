"""Discovers the formulas of a table: it runs the shape search on a sample, and keeps what the rows confirm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from grimp_ops.data.arrays import SECONDS_PER_DAY, BoolArray, FloatArray, IntArray
from grimp_ops.errors import InputError
from grimp_ops.spec.formulas import Formula, quote_name
from grimp_ops.statistics.formula_search import MIN_PAIR_COUNT, Feature, FeatureSet, Shape, ShapeSearch
from grimp_ops.statistics.formula_text import list_formulas
from grimp_ops.statistics.formulas import FittedFormula, FormulaTable, find_group_pairs, find_resolution, fit_formula

type GroupKey = tuple[str, ...]  # empty for one constant in the whole table


@dataclass(frozen=True)
class DiscoveryParameters:
    """The `max_` counts bound the run time. The other values are heuristics."""

    max_row_count: int = 20_000
    max_column_count: int = 150  # numbers
    max_date_count: int = 6
    max_key_count: int = 60
    max_integer_key_range: int = 50  # for a number to be a group key, such as a year or a size
    max_formula_count: int = 40
    max_pool_size: int = 3000  # pairs for each group key
    search_pair_count: int = 192  # with nulls, up to four times as many
    screening_pair_count: int = 96  # for each group key
    max_narrow_column_count: int = 24  # a wider table gets one descent for each column and one group key
    max_product_column_count: int = 12  # up to this width, a product of two columns is a candidate term
    narrow_start_count: int = 3  # descents, and group keys, for each column
    max_magnitude: float = 1e15  # larger floats lose integer precision
    min_rate_fraction: float = 0.98  # of the values that are from 0 to 1, or to 100, in a rate
    min_key_gain: float = 0.25  # nats by which pairs within groups are closer than random pairs
    min_pair_strength: float = 0.7  # the fraction of informative pairs that confirm a shape
    min_partial_strength: float = 0.08  # the same, for a shape that a further group key may complete
    min_strength: float = 0.9  # the fraction of rows in which a formula holds
    min_affected_strength: float = 0.8  # the same, of the rows in which one variable affects the result
    min_affected_count: int = 5  # such rows
    min_row_count: int = 15
    max_key_length: int = 2  # columns
    min_distinct_count: int = 6  # results
    min_result_distance: float = 20  # radii between the results of an informative pair
    max_keys_per_formula: int = 2  # such as a product's id and its name


PARAMETERS = DiscoveryParameters()


def find_formulas(table: FormulaTable, declared: Sequence[Formula]) -> list[FittedFormula]:
    """Return the `declared` formulas, fitted to a sample of `table`, and then those that the sample reveals."""
    table = table.select_rows(np.random.default_rng(0).permutation(len(table))[: PARAMETERS.max_row_count])
    formulas = _fit_declared_formulas(declared, table)
    if len(table.numbers) > 1 and len(table) >= PARAMETERS.min_row_count:
        discovery = _Discovery(table)
        candidates = sorted(dict.fromkeys(discovery.find_candidates()), key=discovery.rank_formula)
        for candidate in candidates:
            if any(_is_special_case(candidate, other) for other in (*formulas, *candidates)):
                continue
            if len(formulas) < PARAMETERS.max_formula_count and not _is_redundant(candidate, formulas, table):
                formulas.append(candidate)
    return formulas


def _fit_declared_formulas(declared: Sequence[Formula], table: FormulaTable) -> list[FittedFormula]:
    """A formula with an empty column is skipped, because the kind of that column is unknown."""
    formulas = []
    for formula in declared:
        if not all(table.value_ids[name].any() for name in (*formula.column_names, *formula.group_key)):
            continue
        for name in formula.column_names:
            if name not in table.numbers:
                raise InputError(
                    f"The formula '{formula}' needs numbers or dates, but the column {name!r} has the kind "
                    f"'{table.columns[name].kind}'. Declare its `kind` under `columns`."
                )
        formulas.append(fit_formula(formula, table, is_declared=True))
    return formulas


class _Discovery:
    def __init__(self, table: FormulaTable) -> None:
        self._table = table
        features = [
            Feature(quote_name(name), (name,), np.where(np.abs(values) < PARAMETERS.max_magnitude, values, np.nan))
            for name, values in table.numbers.items()
        ]
        features = [f for f in features if (f.values > np.fmin.reduce(f.values)).sum() >= PARAMETERS.min_affected_count]
        self._numbers = [f for f in features if not self._is_date(f)][: PARAMETERS.max_column_count]
        dates = [feature for feature in features if self._is_date(feature)][: PARAMETERS.max_date_count]
        self._dates = [date._replace(values=date.values / SECONDS_PER_DAY) for date in dates]
        self._row_count = len(table)
        is_null = np.isnan(np.array([feature.values for feature in self._numbers + self._dates]))
        is_null = is_null.reshape(-1, self._row_count)
        self._null_counts = is_null.sum(0)
        # A pair must have about three columns in both of its rows.
        complete_fraction = (1 - np.median(is_null.mean(1))) ** 6 if len(is_null) else 1
        self._pair_count = int(PARAMETERS.search_pair_count / max(complete_fraction, 0.25))
        self._is_narrow = len(self._numbers) <= PARAMETERS.max_narrow_column_count
        self._start_count = PARAMETERS.narrow_start_count if self._is_narrow else 1
        self._rows = self._null_counts.argsort(kind="stable")  # the most complete first
        self._screening_table = table.select_rows(self._rows[: 4 * self._pair_count])
        self._pools: dict[GroupKey, IntArray] = {}
        self._fitted: dict[Formula, FittedFormula | None] = {}
        self._key_names = self._list_key_names()

    def find_candidates(self) -> Iterator[FittedFormula]:
        if len(self._numbers) + len(self._dates) < 2:
            return
        durations = list(self._build_durations())
        terms = FeatureSet(self._numbers, self._row_count)
        factors = FeatureSet([*self._numbers, *durations, *self._build_rates()], self._row_count)
        products = FeatureSet([*self._numbers, *self._build_products()], self._row_count)
        dates, no_features = FeatureSet(self._dates, self._row_count), FeatureSet([], self._row_count)
        for result in self._numbers + self._dates:
            name, is_date = result.column_names[0], self._is_date(result)
            resolution = find_resolution(
                self._table.columns[name], self._table.numbers[name][: PARAMETERS.max_pool_size]
            )
            search = ShapeSearch(result, resolution, resolution == 1, terms, factors)
            if is_date:
                search = ShapeSearch(result, resolution / SECONDS_PER_DAY, True, dates, no_features)
            formulas = list(self._search_column(search))
            if not formulas and not is_date and len(products.features) > len(terms.features):
                formulas = list(self._search_column(replace(search, terms=products)))
            yield from formulas

    def _search_column(self, search: ShapeSearch) -> Iterator[FittedFormula]:
        """Search with one constant, and then with a constant for each value of the most promising keys."""
        shapes = list(search.search_shapes(self._select_pairs(search, ()), self._start_count, ()))
        yield from self._confirm_shapes(search, shapes, ())
        for name in self._rank_keys(search, shapes[:1])[: self._start_count]:
            shapes = list(search.search_shapes(self._select_pairs(search, (name,)), self._start_count, (name,)))
            yield from self._confirm_shapes(search, shapes, (name,))

    def _confirm_shapes(self, search: ShapeSearch, shapes: list[Shape], group_key: GroupKey) -> list[FittedFormula]:
        """One formula attracts all descents, so search again without each of its inputs, to find the others."""
        formulas = [fitted for shape in shapes for fitted in self._confirm_shape(search, shape, group_key)]
        for name in formulas[0].column_names if formulas and self._is_narrow else ():
            if name not in search.result.column_names:
                for shape in search.search_shapes(self._select_pairs(search, group_key), 1, (*group_key, name)):
                    formulas += self._confirm_shape(search, shape, group_key)
        return formulas

    def _confirm_shape(self, search: ShapeSearch, shape: Shape, group_key: GroupKey) -> list[FittedFormula]:
        pool = self._get_pool(group_key)
        if not _has_strength(*search.match_pairs(shape, pool), PARAMETERS.min_partial_strength):
            return []
        shape = search.refine_shape(shape, pool, self._pair_count, group_key)
        if not any(shape):
            return []
        is_confirmed, is_violated = search.match_pairs(shape, pool)
        if _has_strength(is_confirmed, is_violated, PARAMETERS.min_pair_strength):
            # The groups may all have the same constant.
            for key in dict.fromkeys([(), group_key]):
                if _has_strength(*search.match_pairs(shape, self._get_pool(key)), PARAMETERS.min_pair_strength):
                    formulas = list_formulas(search, shape, key, self._is_date(search.result))
                    if confirmed := [fitted for formula in formulas if (fitted := self._confirm_formula(formula))]:
                        return [
                            min(confirmed, key=lambda fitted: (-round(fitted.strength, 2), self.rank_formula(fitted)))
                        ]
        # The constant may depend on a further column.
        strength_by_name = {}
        for name in self._list_other_keys(search, group_key) if len(group_key) < PARAMETERS.max_key_length else ():
            ids = self._table.value_ids[name][pool]
            is_same = (ids[0] == ids[1]) & (ids[0] != 0)
            if _has_strength(is_confirmed & is_same, is_violated & is_same, PARAMETERS.min_strength):
                strength_by_name[name] = (is_confirmed & is_same).sum()
        if not strength_by_name:
            return []
        return self._confirm_shape(
            search, shape, tuple(sorted([*group_key, max(strength_by_name, key=strength_by_name.__getitem__)]))
        )

    def _list_other_keys(self, search: ShapeSearch, group_key: GroupKey) -> list[str]:
        return [name for name in self._key_names if name not in (*group_key, *search.result.column_names)]

    def rank_formula(self, fitted: FittedFormula) -> tuple[float, ...]:
        """Simple formulas are first. Among equals, the best holds in the most rows with the least rounding.

        If a formula and its inverse are both exact, the result is the later column, as `tax` follows `net`.
        """
        formula = fitted.formula
        literals = [abs(c) for monomial, c in formula.polynomial.items() if not monomial or abs(c) not in (1, 0.01)]
        has_long_literal = any(float(f"{literal:.4g}") != literal for literal in literals)
        complexity = len(formula.group_key), has_long_literal, bool(literals), len(fitted.column_names)
        rounding = fitted.radius and fitted.radius / np.nanstd(self._table.numbers[formula.result])
        inverse_count = formula.text.count(" / ") + formula.text.count(" - ")
        result_index = list(self._table.columns).index(formula.result)
        return *complexity, -round(fitted.strength, 2), float(rounding), inverse_count, -fitted.strength, -result_index

    def _confirm_formula(self, formula: Formula) -> FittedFormula | None:
        if formula not in self._fitted and set(formula.column_names).isdisjoint(formula.group_key):
            is_plausible = (
                formula.group_key
                or fit_formula(formula, self._screening_table).strength >= PARAMETERS.min_pair_strength
            )
            fitted = fit_formula(formula, self._table) if is_plausible else None
            self._fitted[formula] = fitted if fitted and self._is_significant(fitted) else None
        return self._fitted.get(formula)

    def _is_significant(self, fitted: FittedFormula) -> bool:
        """A formula must also hold where its result varies, and where each variable affects the result."""
        if fitted.strength < PARAMETERS.min_strength or fitted.row_count < PARAMETERS.min_row_count:
            return False
        result, numbers, pairs = fitted.formula.result, self._table.numbers, self._get_pool(fitted.formula.group_key)
        constants = fitted.estimate_own_constants(self._table)
        is_complete, holds = fitted.check_rows(numbers, constants)
        distances = np.abs(np.subtract(*numbers[result][pairs]))
        is_informative = is_complete[pairs].all(0) & (distances > PARAMETERS.min_result_distance * fitted.radius)
        is_confirmed = is_informative & holds[pairs].all(0)
        if len(np.unique(numbers[result][holds])) < PARAMETERS.min_distinct_count or not _has_strength(
            is_confirmed, is_informative & ~is_confirmed, PARAMETERS.min_pair_strength
        ):
            return False

        def replace_with_median(values: FloatArray) -> FloatArray:
            return np.full(len(values), np.quantile(values[is_complete], 0.5, method="lower"))

        center, radius = fitted.solve_variable(result, numbers, constants)
        variants = [
            ({**numbers, name: replace_with_median(numbers[name])}, constants) for name in fitted.column_names[1:]
        ]
        variants += (
            [(dict(numbers), constants._replace(value=replace_with_median(constants.value)))] if constants else []
        )
        for variant in variants:
            is_affected = is_complete & ~(np.abs(fitted.solve_variable(result, *variant)[0] - center) <= 2 * radius)
            if not _has_strength(
                is_affected & holds,
                is_affected & ~holds,
                PARAMETERS.min_affected_strength,
                PARAMETERS.min_affected_count,
            ):
                return False
        return True

    def _rank_keys(self, search: ShapeSearch, shapes: list[Shape]) -> list[str]:
        """Return the keys within whose groups the result is more predictable than in the table, the best first."""
        size, key_names = PARAMETERS.screening_pair_count, self._list_other_keys(search, ())
        pools = [self._get_pool(key)[:, :size] for key in [(), *((name,) for name in key_names)]]
        pairs, owners = np.concatenate(pools, 1), np.repeat(np.arange(len(pools)), [pool.shape[1] for pool in pools])
        gains, is_distinct = np.zeros(len(pools)), np.not_equal(*search.result.values[pairs])
        for shape in (Shape(), *shapes):
            residuals, tolerances = search.compute_residuals(shape, pairs)
            is_usable = np.isfinite(residuals) & is_distinct
            losses = np.log((residuals + tolerances + search.resolution)[is_usable])
            counts = np.bincount(owners[is_usable], minlength=len(pools))
            means = np.bincount(owners[is_usable], losses, len(pools)) / counts.clip(1)
            gains = np.maximum(gains, (means[0] - means) * (counts >= MIN_PAIR_COUNT / 2))
        return [key_names[i] for i in np.argsort(-gains[1:], kind="stable") if gains[i + 1] > PARAMETERS.min_key_gain]

    def _select_pairs(self, search: ShapeSearch, group_key: GroupKey) -> IntArray:
        """Pairs with equal results are left out: they favor the empty shape, and many columns are mostly 0."""
        pool = self._get_pool(group_key)
        return pool.take(np.flatnonzero(np.abs(np.subtract(*search.result.values[pool])) > 0)[: self._pair_count], 1)

    def _get_pool(self, group_key: GroupKey) -> IntArray:
        """Return random pairs of rows with an equal `group_key`, those with the fewest nulls first."""
        if group_key not in self._pools:
            group_ids = self._table.compute_group_ids(group_key) if group_key else np.ones(self._row_count, np.uint64)
            pairs = self._rows[find_group_pairs(group_ids[self._rows])]
            order = np.argsort(self._null_counts[pairs].sum(0) * self._row_count + pairs[0])
            self._pools[group_key] = pairs.take(order[: PARAMETERS.max_pool_size], 1)
        return self._pools[group_key]

    def _list_key_names(self) -> list[str]:
        """Return the discrete columns, dates and integers that have several values, some of which repeat."""
        names: list[str] = []
        for name, column in sorted(self._table.columns.items(), key=lambda item: item[1].is_continuous):
            ids = self._table.value_ids[name]
            is_discrete = not column.is_continuous or (column.is_temporal and column.step_seconds >= SECONDS_PER_DAY)
            if not is_discrete and column.decimals == 0 and self._is_narrow:
                values = self._table.numbers[name]
                is_discrete = bool(np.fmax.reduce(values) - np.fmin.reduce(values) <= PARAMETERS.max_integer_key_range)
            if is_discrete and len(names) < PARAMETERS.max_key_count and ((ids != 0) & (ids != ids.max())).any():
                names += [name] * (self._get_pool((name,)).shape[1] >= MIN_PAIR_COUNT)
        return names

    def _build_rates(self) -> Iterator[Feature]:
        for text, names, values in self._numbers:
            known = values[np.isfinite(values)]
            for scale in (1, 100) if self._is_narrow else (1,):
                if (np.abs(known) <= scale).mean() >= PARAMETERS.min_rate_fraction:
                    rate = text if scale == 1 else f"{text} / {scale}"
                    yield Feature(f"(1 - {rate})", names, 1 - values / scale)
                    yield Feature(f"(1 + {rate})", names, 1 + values / scale)
                    break

    def _build_durations(self) -> Iterator[Feature]:
        for start, end in combinations(self._dates, 2):
            if (start.values > end.values).sum() > (start.values < end.values).sum():
                start, end = end, start
            yield Feature(
                f"({end.text} - {start.text})", end.column_names + start.column_names, end.values - start.values
            )

    def _build_products(self) -> Iterator[Feature]:
        for first, second in combinations(self._numbers, 2):
            if len(self._numbers) <= PARAMETERS.max_product_column_count:
                names = first.column_names + second.column_names
                yield Feature(f"{first.text} * {second.text}", names, first.values * second.values)

    def _is_date(self, feature: Feature) -> bool:
        return self._table.columns[feature.column_names[0]].is_temporal


def _has_strength(
    is_confirmed: BoolArray, is_violated: BoolArray, min_strength: float, min_count: int = MIN_PAIR_COUNT
) -> bool:
    count = is_confirmed.sum()
    return bool(count >= min_count and count >= min_strength * (count + is_violated.sum()))


def _is_special_case(candidate: FittedFormula, other: FittedFormula) -> bool:
    """Return whether `candidate` is `other` without a column that is mostly 0."""
    monomials, other_monomials = candidate.formula.polynomial.keys(), other.formula.polynomial.keys()
    is_subset = monomials < other_monomials and candidate.formula.group_key == other.formula.group_key
    return (
        is_subset
        and candidate.strength < other.strength
        and all(
            abs(coefficient) == abs(other.formula.polynomial[m])
            for m, coefficient in candidate.formula.polynomial.items()
        )
    )


def _is_redundant(candidate: FittedFormula, formulas: Sequence[FittedFormula], table: FormulaTable) -> bool:
    """Return whether `formulas` give each column of `candidate` from its other columns."""
    names, group_key = set(candidate.column_names), candidate.formula.group_key
    if sum(set(fitted.column_names) == names for fitted in formulas) >= PARAMETERS.max_keys_per_formula:
        return True
    if any(names <= set(f.column_names) and 0 < len(f.formula.group_key) < len(group_key) for f in formulas):
        return True
    known = set(group_key)
    if group_key:  # a column that is constant in each group may be the constant itself
        pairs = find_group_pairs(table.compute_group_ids(group_key))
        for name in {name for fitted in formulas for name in fitted.column_names} - names:
            distances = np.abs(np.subtract(*table.numbers[name][pairs]))
            known |= {name} if _has_strength(distances == 0, distances > 0, PARAMETERS.min_strength) else set()
    return all(name in _compute_closure(known | names - {name}, formulas) for name in names)


def _compute_closure(known: set[str], formulas: Sequence[FittedFormula]) -> set[str]:
    for fitted in formulas:
        unknown = set(fitted.column_names) - known
        if len(unknown) == 1 and known.issuperset(fitted.formula.group_key):
            return _compute_closure(known | unknown, formulas)
    return known
