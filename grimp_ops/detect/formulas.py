"""Detects the rows that violate a formula. A slip is a suspected error, and any other violation is only flagged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import ArrowArray, BoolArray, FloatArray, IntArray, to_text
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import DetectionContext, Detector, FitTable, RowBatch
from grimp_ops.detect.fd_attribution import load_fitted_fds
from grimp_ops.detect.issues import (
    MIN_CONFIDENT_PROBABILITY,
    MIN_ISSUE_PROBABILITY,
    build_issue_table,
    compute_repair_probability,
    has_reason,
    multiply_odds,
)
from grimp_ops.detect.outliers import get_inlier_range
from grimp_ops.detect.state import MeasuredFormula
from grimp_ops.graph.formula_table import build_formula_table
from grimp_ops.graph.node_ids import encode_cells
from grimp_ops.statistics.formula_discovery import find_formulas
from grimp_ops.statistics.formulas import FittedFormula, FormulaTable, find_resolution
from grimp_ops.statistics.group_constants import ConstantEstimates, GroupConstants
from grimp_ops.statistics.slips import compute_slip_odds, match_decimal_shifts


@dataclass(frozen=True)
class FormulaParameters:
    """Heuristics. Odds are the likelihood ratio of a violation, for an error in one column over a valid exception."""

    min_two_column_strength: float = 0.98  # for a discovered formula of two columns, such as a copy, to flag rows
    min_group_support: int = 3  # rows that agree on a group's constant
    min_group_agreement: float = 0.75
    min_repeat_count: int = 6  # rows with one deviation, for it to be valid
    min_repeat_fractions: tuple[float, float] = (0.1, 0.003)  # of the violations, and of all rows
    # Pseudo-observations: of valid exceptions, of those in a group, of errors in the result, and in an input.
    prior_counts: tuple[float, float, float, float] = (1.5, 20.0, 2.0, 0.2)
    iteration_count: int = 30
    default_odds: float = 0.05  # for a deviation that does not look like a slip
    out_of_range_odds: float = 0.02  # for a true value outside its column's inlier range
    min_outlier_ratio: float = 5  # of an outlier to its expected value, for it to count as a slip
    confirmed_odds: float = 0.01  # for a cell that satisfies another formula
    corroborated_odds: float = 1000  # for a cell for which two independent formulas imply the same other value
    max_confidence: float = 0.99


PARAMETERS = FormulaParameters()


@dataclass(frozen=True)
class _Violations:
    """The rows that violate one formula. The two-dimensional arrays are `column_names` x `rows`."""

    holds: BoolArray  # for all rows of the table
    rows: IntArray
    implied: FloatArray  # the value that satisfies the formula, or NaN
    odds: FloatArray
    is_slip: BoolArray


class FormulaDetector(Detector[list[MeasuredFormula], RowBatch]):
    stage = "row"
    state_type = list[MeasuredFormula]

    def fit_state(self, table: FitTable, context: DetectionContext) -> list[MeasuredFormula]:
        is_possible = context.spec.formulas or sum(column.is_continuous for column in context.state.columns) > 1
        if not context.spec.detect.formulas or not is_possible:
            return []
        sample = _encode_table({name: table.sample[name] for name in context.state.column_by_name}, context)
        formulas = []
        for index, fitted in enumerate(find_formulas(sample, context.spec.formulas)):
            if fitted.formula.group_key:
                context.state.set_table(_get_table_name(index), fitted.count_constants(sample))
            formulas.append(_measure_deviations(fitted, sample, _estimate_constants(index, fitted, sample, context)))
        all_violations = _find_all_violations(formulas, sample, context)
        return [_fit_error_priors(*pair) for pair in zip(formulas, all_violations, strict=True)]

    def detect_issues(
        self, batch: RowBatch, state: list[MeasuredFormula], context: DetectionContext
    ) -> Iterator[pa.Table]:
        names = dict.fromkeys(name for f in state for name in (*f.column_names, *f.formula.group_key))
        table = _encode_table({name: batch.repair_column(name) for name in names}, context)
        for formula, violations in zip(state, _find_all_violations(state, table, context), strict=True):
            for name in formula.column_names:
                batch.issues[name] = _confirm_repairs(batch.issues[name], violations.holds)
            if len(violations.rows):
                yield from _report_violations(formula, violations, batch.shard, context)


def _confirm_repairs(issues: pa.Table, holds: BoolArray) -> pa.Table:
    """Raise the odds of each applied repair of a cell with which the formula holds."""
    is_applied = compute_repair_probability(issues) >= MIN_CONFIDENT_PROBABILITY
    is_confirmed = (
        is_applied & has_reason(issues, IssueReason.TYPO, IssueReason.OUTLIER) & holds[issues["row"].to_numpy()]
    )
    indexes = np.flatnonzero(is_confirmed)
    factors = np.full(len(indexes), 1 / PARAMETERS.confirmed_odds)
    return multiply_odds(multiply_odds(issues, "confidence", indexes, factors), "support", indexes, factors)


def _report_violations(
    formula: MeasuredFormula, violations: _Violations, shard: pa.Table, context: DetectionContext
) -> Iterator[pa.Table]:
    """Yield at most one issue for each violating row, in the column that most probably has the error."""
    rows, spec = violations.rows, context.spec
    weights = violations.odds * np.array(formula.error_priors)[:, None]
    for index, name in enumerate(formula.column_names):
        is_changeable = not spec.is_protected_column(name) and spec.get_column_spec(name).repair
        weights[index] *= is_changeable * _compute_fd_odds(name, rows, shard, context)
    totals = weights.sum(0).clip(1e-300)
    confidences = np.minimum(totals / (totals + formula.exception_prior), PARAMETERS.max_confidence)
    # A group's constant, such as a price, often changes, and a column is often only nearly a copy of another.
    is_reliable = len(formula.column_names) > 2 or formula.strength >= PARAMETERS.min_two_column_strength
    flags_rows = formula.is_declared or (is_reliable and not formula.formula.group_key)
    evidence = f"{formula} in {formula.strength:.1%} of rows"
    for index, name in enumerate(formula.column_names):
        is_blamed = (weights.argmax(0) == index) & (weights[index] > 0)
        is_suspect = violations.is_slip[index] & (confidences >= MIN_CONFIDENT_PROBABILITY)
        for handling, mask in (IssueHandling.SUSPECT, is_suspect), (IssueHandling.FLAG, ~is_suspect & flags_rows):
            mask = mask & is_blamed
            values = context.state.column_by_name[name].from_numbers(violations.implied[index, mask], shard[name].type)
            fields = confidences[mask].clip(MIN_ISSUE_PROBABILITY), evidence, to_text(values)
            yield build_issue_table(
                rows[mask], name, handling, IssueReason.FORMULA, *fields, (weights[index] / totals)[mask]
            )


def _compute_fd_odds(column_name: str, rows: IntArray, shard: pa.Table, context: DetectionContext) -> FloatArray:
    """Return the odds of an error in each cell, which are low if it agrees with its group in an FD."""
    odds = np.ones(len(rows))
    for fd in load_fitted_fds(context):
        if column_name == fd.right:
            odds = np.minimum(odds, np.where(fd.compute_row_log_lift(shard, rows) > 0, fd.violation_rate, 1))
    return odds


def _find_all_violations(
    formulas: Sequence[MeasuredFormula], table: FormulaTable, context: DetectionContext
) -> list[_Violations]:
    """Find the violations of each formula, and weigh each cell by the other formulas that have its column."""
    found = [
        _find_violations(f, table, _estimate_constants(i, f, table, context), context) for i, f in enumerate(formulas)
    ]
    for formula, violations in zip(formulas, found, strict=True):
        is_confirmed = np.zeros(violations.odds.shape, bool)
        for other, other_violations in zip(formulas, found, strict=True):
            shared_names = set(formula.column_names).intersection(other.column_names) if other is not formula else set()
            for name in shared_names:
                index = formula.column_names.index(name)
                is_confirmed[index] |= other_violations.holds[violations.rows]
                if len(shared_names) == 1:
                    implied = np.full(len(table), np.nan)
                    implied[other_violations.rows] = other_violations.implied[other.column_names.index(name)]
                    is_corroborated = implied[violations.rows] == violations.implied[index]
                    violations.odds[index, is_corroborated] += PARAMETERS.corroborated_odds
                    violations.is_slip[index] |= is_corroborated
        violations.odds[:] *= np.where(is_confirmed, PARAMETERS.confirmed_odds, 1) * ~is_confirmed.all(0)
    return found


def _find_violations(
    formula: MeasuredFormula, table: FormulaTable, constants: ConstantEstimates | None, context: DetectionContext
) -> _Violations:
    is_complete, holds = formula.check_rows(table.numbers, constants)
    differences, ratios = _compute_deviations(formula, table, constants)
    is_frequent = np.isin(differences, formula.frequent_differences) | np.isin(ratios, formula.frequent_ratios)
    if formula.has_rounded_inputs:
        holds = holds | _match_rounding_errors(formula, table, constants)
    rows = np.flatnonzero(is_complete & ~holds & ~is_frequent & formula.holds)
    table, constants = table.select_rows(rows), constants and ConstantEstimates(*(array[rows] for array in constants))
    implied, odds, slip_odds = np.zeros((3, len(formula.column_names), len(rows)))
    for index, name in enumerate(formula.column_names):
        column, observed = table.columns[name], table.numbers[name]
        implied[index], radius, candidate_count = formula.solve_column(column, table.numbers, constants)
        low, high = get_inlier_range(name, context) or (-np.inf, np.inf)
        is_outlier = (observed < low) | (observed > high)
        if not column.is_temporal:
            unit = formula.resolutions[index] if formula.resolutions else column.unit  # Format 1 has none.
            slip_odds[index] = compute_slip_odds(observed, implied[index], np.maximum(radius, column.unit / 2), unit)
            is_extreme = is_outlier & (
                observed * np.sign(implied[index]) > PARAMETERS.min_outlier_ratio * np.abs(implied[index])
            )
            slip_odds[index] = np.maximum(slip_odds[index], is_extreme)
        odds[index] = (
            np.maximum(slip_odds[index], PARAMETERS.default_odds)
            * np.isfinite(implied[index])
            / candidate_count.clip(1)
        )
        odds[index] *= np.where((implied[index] < low) | (implied[index] > high), PARAMETERS.out_of_range_odds, 1)
        odds[index] /= np.where(is_outlier & (slip_odds[index] > 0), PARAMETERS.out_of_range_odds, 1)
    return _Violations(holds, rows, implied, np.nan_to_num(odds), slip_odds > 0)


def _estimate_constants(
    formula_index: int, formula: FittedFormula, table: FormulaTable, context: DetectionContext
) -> ConstantEstimates | None:
    """Return the constants that the fitted sample gives for the rows of `table`, where enough of it agrees."""
    if not formula.formula.group_key:
        return None
    name = _get_table_name(formula_index)
    index = context.state.get_or_create(("index", name), lambda: GroupConstants(context.state.get_table(name)))
    constants = index.estimate_constants(table.compute_group_ids(formula.formula.group_key))
    is_reliable = constants.support * constants.agreement >= PARAMETERS.min_group_support
    is_reliable &= constants.agreement >= PARAMETERS.min_group_agreement
    return constants._replace(value=np.where(is_reliable, constants.value, np.nan))


def _measure_deviations(
    fitted: FittedFormula, table: FormulaTable, constants: ConstantEstimates | None
) -> MeasuredFormula:
    is_complete, holds = fitted.check_rows(table.numbers, constants)
    violation_fraction, row_fraction = PARAMETERS.min_repeat_fractions
    is_violated = is_complete & ~holds
    min_count = max(
        PARAMETERS.min_repeat_count, violation_fraction * is_violated.sum(), row_fraction * is_complete.sum()
    )

    def find_repeated(deviations: FloatArray) -> FloatArray:
        distinct, counts = np.unique(deviations[is_violated & np.isfinite(deviations)], return_counts=True)
        return distinct[counts >= min_count]

    differences, ratios = map(find_repeated, _compute_deviations(fitted, table, constants))
    ratios = ratios[(ratios != 1) & ~match_decimal_shifts(ratios, np.ones(len(ratios)), 1e-9)]
    rounding_count = (is_violated & _match_rounding_errors(fitted, table, constants)).sum()
    return MeasuredFormula(
        **dict(fitted),
        frequent_differences=differences.tolist(),
        frequent_ratios=ratios.tolist(),
        resolutions=tuple(find_resolution(table.columns[name], table.numbers[name]) for name in fitted.column_names),
        has_rounded_inputs=bool(rounding_count >= max(PARAMETERS.min_repeat_count, is_violated.sum() / 2)),
    )


def _match_rounding_errors(
    formula: FittedFormula, table: FormulaTable, constants: ConstantEstimates | None
) -> BoolArray:
    """Return the rows in which the formula may have held before its decimal inputs were rounded."""
    result, numbers = formula.formula.result, table.numbers
    center, radius = formula.solve_variable(result, numbers, constants)
    for name in formula.column_names:
        if name != result and 0 < (unit := table.columns[name].unit) < 1:
            shifted = formula.solve_variable(result, {**numbers, name: numbers[name] + unit / 2}, constants)[0]
            radius = radius + np.abs(shifted - center)
    return np.abs(numbers[result] - center) <= radius


def _fit_error_priors(formula: MeasuredFormula, violations: _Violations) -> MeasuredFormula:
    """Fit, by EM on the violating rows, how often a violation is valid, and how often each column has the error."""
    valid_count, valid_group_count, result_count, input_count = PARAMETERS.prior_counts
    valid_count = valid_group_count if formula.formula.group_key and not formula.is_declared else valid_count
    counts = prior_counts = np.array([valid_count, result_count, *[input_count] * (len(formula.column_names) - 1)])
    odds = np.vstack([np.ones(len(violations.rows)), violations.odds])
    for _ in range(PARAMETERS.iteration_count):
        posteriors = odds * counts[:, None] / (counts @ odds)
        counts = prior_counts + posteriors.sum(1)
    exception_prior, *error_priors = (counts / counts.sum()).round(6).tolist()
    is_masked = (
        violations.is_slip
        & (1 - posteriors[0] >= MIN_CONFIDENT_PROBABILITY)
        & (posteriors[1:] == posteriors[1:].max(0))
    )
    slip_rates = (is_masked.sum(1) / max(violations.holds.sum() + len(violations.rows), 1)).round(6).tolist()
    update = {"error_priors": tuple(error_priors), "slip_rates": tuple(slip_rates)}
    return formula.model_copy(update=update | {"exception_prior": exception_prior})


@np.errstate(all="ignore")
def _compute_deviations(
    formula: FittedFormula, table: FormulaTable, constants: ConstantEstimates | None
) -> tuple[FloatArray, FloatArray]:
    """Return the difference and the ratio of each result to its expected value."""
    column = table.columns[formula.formula.result]
    observed, expected = table.numbers[column.name], formula.solve_column(column, table.numbers, constants).value
    return (observed - expected).round(4), (observed / expected).round(2)


def _encode_table(arrays: Mapping[str, ArrowArray], context: DetectionContext) -> FormulaTable:
    columns = [context.state.column_by_name[name] for name in arrays]
    return build_formula_table(columns, [encode_cells(arrays[column.name], column) for column in columns])


def _get_table_name(formula_index: int) -> str:
    return f"formula_constants_{formula_index}"
