"""Solves formulas for null cells, with the probability of an exact result, which is measured leave-one-out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.graph.formula_table import build_formula_table
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, decode_numbers, encode_numbers
from grimp_ops.graph.table_graph import TableGraph
from grimp_ops.model.base import Record
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Spec
from grimp_ops.statistics.formula_discovery import find_formulas
from grimp_ops.statistics.formulas import FittedFormula, FormulaTable, Solutions, find_decimal_step, match_multiples
from grimp_ops.statistics.group_constants import ConstantEstimates, GroupConstants

type ConstantLookup = Callable[[int, NodeIds], GroupConstants]  # by the index of a formula, for at least some groups


@dataclass(frozen=True)
class SolverParameters:
    """`max_row_count` bounds the run time. The other values are heuristics."""

    max_row_count: int = 30_000  # for the measurement of a formula without a group key
    # A stratum has the solutions with similar ambiguity, support from their group, and risk of an exception.
    candidate_count_bounds: tuple[float, ...] = (1.5, 4)
    prior_exact_fractions: tuple[float, ...] = (1, 0.35, 0.1)  # for each range of candidate counts
    min_unanimous_agreement: float = 0.9
    max_unique_radius: float = 0.7  # steps; a constant in a narrower interval is taken as exact
    prior_weight: float = 2  # rows by which a stratum is shrunk to its prior
    declared_prior_count: int = 30  # rows that a declaration is worth
    min_exception_count: int = 4  # rows of one value of a column, for it to mark exceptions
    min_exception_rate: float = 0.5  # in those rows
    min_explained_fraction: float = 0.3  # of all exceptions that are in those rows
    min_computed_count: int = 100  # ambiguous solutions, to tell that a column is computed
    min_computed_exact_fraction: float = 0.85  # of those; for an input, at most 1 / `candidate_count_bounds[0]`
    min_sign_count: int = 50  # values of a column, for a solution to need their sign
    min_chained_probability: float = 0.7  # for a solution to be an input of the next formula
    fd_probability: float = 0.99  # of an input that an FD gives
    exact_error: float = 1e-9  # relative, in an unrounded column


PARAMETERS = SolverParameters()
_SUPPORT_CLASS_COUNT = 4  # many unanimous rows (or no group), one row, two rows, and rows that disagree
_RISK_CLASS_COUNT = 3  # a usual row, one that is marked as an exception, and one whose marker is null
_STRATA_SHAPE = (len(PARAMETERS.prior_exact_fractions), _SUPPORT_CLASS_COUNT, _RISK_CLASS_COUNT)


@dataclass(frozen=True)
class SolvedCells:
    """Each array has one entry for each cell."""

    ids: NodeIds  # NO_NODE where no formula has a solution
    probability: FloatArray  # that the solution is exact
    radius: FloatArray  # the distance within which rounding allows other values, or 0 if it allows none
    formula_index: IntArray

    @classmethod
    def create_empty(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros(shape, np.uint64), np.zeros(shape), np.zeros(shape), np.zeros(shape, np.int64))

    def clear_cells(self, mask: BoolArray) -> None:
        for array in vars(self).values():
            array[mask] = 0

    def select_cells(self, *indexes: int | IntArray) -> Self:
        return type(self)(*(array[indexes] for array in vars(self).values()))


class CalibratedFormula(Record):
    fitted: FittedFormula
    exact_fractions: dict[str, list[float]]  # by unknown column and by stratum
    minima: dict[str, float]  # of the inputs that are never negative
    constant_step: float  # the group constants are multiples of it, as prices are of a cent; or 0
    # A column whose values `exception_ids` mark rows in which the formula mostly fails, such as a status of "refunded".
    exception_name: str | None
    exception_ids: list[int]

    @classmethod
    def calibrate_formula(cls, fitted: FittedFormula, table: FormulaTable) -> Self:
        """Solve for each cell of `table` without its own value, and count the exact results in each stratum."""
        if not fitted.formula.group_key:
            table = table.select_rows(np.arange(0, len(table), len(table) // PARAMETERS.max_row_count + 1))
        constants, minima = fitted.estimate_own_constants(table), {}
        for name in set(fitted.column_names[1:]) - set(fitted.date_names):
            values = table.numbers[name][np.isfinite(table.numbers[name])]
            if len(values) >= PARAMETERS.min_sign_count and values.min() >= 0:
                minima[name] = float(np.finfo(float).tiny * (values.min() > 0))
        exception_name, exception_ids = _find_exception_marker(table, *fitted.check_rows(table.numbers, constants))
        formula = cls(
            fitted=fitted,
            exact_fractions={},
            constant_step=find_decimal_step(constants.value) if constants else 0,
            minima=dict(sorted(minima.items())),
            exception_name=exception_name,
            exception_ids=exception_ids,
        )
        fractions = {name: formula._measure_strata(name, table, constants) for name in fitted.column_names}
        return formula.model_copy(update={"exact_fractions": fractions})

    def solve_column(
        self, name: str, table: FormulaTable, constants: ConstantEstimates | None
    ) -> tuple[Solutions, FloatArray]:
        """Return the solutions for the column `name`, and the probability that each is exact."""
        solutions, strata, weights = self._stratify_solutions(name, table, constants)
        # The model learns from rows whose slips are masked, but a slip in an input is invisible beside a null.
        slip_rate = sum(
            rate for other, rate in zip(self.fitted.column_names, self.fitted.slip_rates, strict=False) if other != name
        )
        return solutions, np.array(self.exact_fractions[name])[strata] * weights * (1 - slip_rate)

    def _stratify_solutions(
        self, name: str, table: FormulaTable, constants: ConstantEstimates | None
    ) -> tuple[Solutions, IntArray, FloatArray]:
        """The weight of a solution is its group's agreement. It is 0 where there is no solution."""
        if constants and self.constant_step:
            is_unique = constants.radius < PARAMETERS.max_unique_radius * self.constant_step
            is_unique &= match_multiples(constants.value, self.constant_step)
            constants = constants._replace(radius=np.where(is_unique, 0, constants.radius))
        solutions = self.fitted.solve_column(table.columns[name], table.numbers, constants)
        weights = (solutions.value >= self.minima.get(name, -np.inf)).astype(float)
        support_classes = risk_classes = np.zeros(len(table), int)
        if constants:
            weights *= constants.agreement
            is_divided = constants.agreement < PARAMETERS.min_unanimous_agreement
            support_classes = np.select([is_divided, constants.support == 1, constants.support == 2], [3, 1, 2])
        if self.exception_name:
            ids = table.value_ids[self.exception_name]
            risk_classes = np.select([np.isin(ids, np.array(self.exception_ids, np.uint64)), ids == NO_NODE], [1, 2])
        ambiguity_classes = np.searchsorted(PARAMETERS.candidate_count_bounds, solutions.candidate_count)
        return (
            solutions,
            np.ravel_multi_index((ambiguity_classes, support_classes, risk_classes), _STRATA_SHAPE),
            weights,
        )

    def _measure_strata(self, name: str, table: FormulaTable, constants: ConstantEstimates | None) -> list[float]:
        solutions, strata, weights = self._stratify_solutions(name, table, constants)
        truth = table.numbers[name]
        weights = weights * np.isfinite(truth)
        excess = np.abs(solutions.value - truth) - PARAMETERS.exact_error * np.abs(truth) * (
            name not in self.fitted.date_names
        )
        is_ambiguous = (solutions.candidate_count > PARAMETERS.candidate_count_bounds[0]) & (weights > 0)
        is_exact = (excess <= self._get_allowance(table.columns[name], excess[is_ambiguous] <= 0)) & (weights > 0)
        exact_counts, totals = (
            np.bincount(strata, counts, np.prod(_STRATA_SHAPE)).reshape(_STRATA_SHAPE) for counts in (is_exact, weights)
        )
        # The prior of every stratum follows from the unambiguous solutions in usual rows, by Laplace's rule.
        prior_count = 1 + PARAMETERS.declared_prior_count * self.fitted.is_declared * (
            self.fitted.strength if self.fitted.row_count else 1
        )
        prior_total = 2 + PARAMETERS.declared_prior_count * self.fitted.is_declared
        base = min((exact_counts[0, :, 0].sum() + prior_count) / (totals[0, :, 0].sum() + prior_total), 1)
        priors = base * np.array(PARAMETERS.prior_exact_fractions)[:, None, None] * np.ones(_STRATA_SHAPE)
        priors[..., 1] *= 1 - PARAMETERS.min_exception_rate
        priors[..., 2] *= self.fitted.strength
        fractions = (exact_counts + PARAMETERS.prior_weight * priors) / (totals + PARAMETERS.prior_weight)
        return fractions.clip(max=1 - 1 / (totals.sum() + prior_total)).ravel().round(6).tolist()

    def _get_allowance(self, column: ColumnProfile, is_ambiguous_exact: BoolArray) -> float:
        """A rounded decimal result may be off by one unit of its last digit.

        Discovery may name an input as the result. The computed column is then the one whose ambiguous solutions are
        exact, as `is_ambiguous_exact` marks, more often than rounding allows for an input.
        """
        if (
            column.name != self.fitted.formula.result
            and not (self.fitted.is_declared or column.is_temporal)
            and column.unit < 1
            and len(is_ambiguous_exact) >= PARAMETERS.min_computed_count
            and is_ambiguous_exact.mean() > PARAMETERS.min_computed_exact_fraction
        ):
            return column.unit
        is_rounded_result = (
            column.name == self.fitted.formula.result and self.fitted.radius and self.fitted.resolution < 1
        )
        return self.fitted.resolution if is_rounded_result and not column.is_temporal else 0.0


def calibrate_formulas(graph: TableGraph, matrix: NodeIds, spec: Spec) -> tuple[CalibratedFormula, ...]:
    """Measure the formulas of `graph` on its sample `matrix`. If no step has searched for them, do that first."""
    table = build_formula_table(graph.columns, matrix)
    formulas = find_formulas(table, spec.formulas) if graph.formulas is None else graph.formulas
    return tuple(CalibratedFormula.calibrate_formula(fitted, table) for fitted in formulas)


def _find_exception_marker(
    table: FormulaTable, is_complete: BoolArray, holds: BoolArray
) -> tuple[str | None, list[int]]:
    """Return the discrete column, and its values, that explain the most exceptions with the fewest values."""
    is_exception = ~holds[is_complete]
    best_score = PARAMETERS.min_explained_fraction * is_exception.sum()
    best: tuple[str | None, list[int]] = (None, [])
    for name, column in table.columns.items() if is_exception.sum() >= PARAMETERS.min_exception_count else ():
        if not column.is_continuous:
            codes, ids = pd.factorize(table.value_ids[name][is_complete])
            counts = np.bincount(codes, is_exception)
            is_marker = (
                (counts >= PARAMETERS.min_exception_count)
                & (counts >= PARAMETERS.min_exception_rate * np.bincount(codes))
                & (ids != NO_NODE)
            )
            if (score := (counts[is_marker] - 1).sum()) > best_score:
                best_score, best = score, (name, ids[is_marker].tolist())
    return best


@dataclass(frozen=True)
class FormulaSolver:
    formulas: Sequence[CalibratedFormula]
    columns: Sequence[ColumnProfile]
    get_constants: ConstantLookup

    def solve_cells(self, matrix: NodeIds, fd_closure: NodeIds, counted: NodeIds) -> SolvedCells:
        """Solve for the null cells of `matrix`, in rounds: a probable solution is an input of the next round.

        `fd_closure` is `matrix` with the values that FDs give, which are inputs from the second round. `counted` is
        `matrix` with the values of the hidden cells that the counts of the constants include.
        """
        shape, index_by_name = matrix.shape, {column.name: index for index, column in enumerate(self.columns)}
        solved = SolvedCells.create_empty(shape)
        known, certainties, rows = matrix.copy(), np.ones(shape), np.arange(shape[1] * bool(self.formulas))
        while len(rows):
            solved.clear_cells((known == NO_NODE) & np.isin(np.arange(shape[1]), rows))
            for index, formula in enumerate(self.formulas):
                indexes = [index_by_name[name] for name in formula.fitted.column_names]
                key_indexes = [index_by_name[name] for name in formula.fitted.formula.group_key]
                is_null = known[np.ix_(indexes, rows)] == NO_NODE
                for column_index, is_unknown in zip(indexes, is_null & (is_null.sum(0) == 1), strict=True):
                    if len(cells := rows[is_unknown]):
                        solutions, probability = self._solve_formula(
                            index, column_index, known[:, cells], counted[:, cells]
                        )
                        probability *= certainties[np.ix_(indexes + key_indexes, cells)].prod(0)
                        _merge_solutions(solved, (column_index, cells), solutions, probability, index)
            is_contested = (known == NO_NODE) & (fd_closure != NO_NODE) & (fd_closure != solved.ids)
            solved.probability[is_contested] = _resolve_conflict(
                solved.probability[is_contested], PARAMETERS.fd_probability
            )
            is_solved = (known == NO_NODE) & (solved.probability >= PARAMETERS.min_chained_probability)
            is_determined = (known == NO_NODE) & (fd_closure != NO_NODE) & ~is_solved
            known[is_solved], certainties[is_solved] = solved.ids[is_solved], solved.probability[is_solved]
            known[is_determined], certainties[is_determined] = fd_closure[is_determined], PARAMETERS.fd_probability
            solved.clear_cells(is_determined)
            rows = np.flatnonzero((is_solved | is_determined).any(0) & (known == NO_NODE).any(0))
        return solved

    def _solve_formula(
        self, formula_index: int, column_index: int, matrix: NodeIds, counted: NodeIds
    ) -> tuple[Solutions, FloatArray]:
        formula, table, constants = self.formulas[formula_index], build_formula_table(self.columns, matrix), None
        if group_key := formula.fitted.formula.group_key:
            group_ids = table.compute_group_ids(group_key)
            own_group_ids, own_codes = formula.fitted.encode_constants(build_formula_table(self.columns, counted))
            index = self.get_constants(formula_index, group_ids)
            constants = index.estimate_constants(group_ids, own_codes * (own_group_ids == group_ids))
        return formula.solve_column(self.columns[column_index].name, table, constants)


def _resolve_conflict(probability: FloatArray, rival_probability: FloatArray | float) -> FloatArray:
    """Return the probability of a value, given that it and a different value cannot both be exact."""
    return probability * (1 - rival_probability) / (1 - probability * rival_probability)


def _merge_solutions(
    solved: SolvedCells, cells: tuple[int, IntArray], solutions: Solutions, probability: FloatArray, formula_index: int
) -> None:
    """Keep the more probable solution of each cell."""
    radius = solutions.radius * (solutions.candidate_count > PARAMETERS.candidate_count_bounds[0])
    old_probability = solved.probability[cells]
    distance = np.abs(decode_numbers(solved.ids[cells]) - solutions.value)
    is_conflict = distance > 2 * solutions.radius + solved.radius[cells]
    best, rival = np.maximum(probability, old_probability), np.minimum(probability, old_probability) * is_conflict
    is_better = probability > old_probability
    solved.probability[cells] = _resolve_conflict(best, rival)
    for array, values in (
        (solved.ids, encode_numbers(solutions.value)),
        (solved.radius, radius),
        (solved.formula_index, formula_index),
    ):
        array[cells] = np.where(is_better, values, array[cells])
