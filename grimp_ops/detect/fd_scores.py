"""Scores each minority value of an FD's group as an error or a valid exception.

Errors occur in proportion to a group's size, and seldom repeat in it. An exception may take any fraction of its
group, like a postcode in two towns. Both rates are fitted to each FD. In a noisy FD, a vote decides instead.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import comb, expit

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.detect.fd_sources import compute_conformity
from grimp_ops.detect.issues import MIN_ISSUE_PROBABILITY
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind
from grimp_ops.statistics.edit_model import (
    TEXT_EDITS,
    compute_log_repeat_probability,
    match_digit_edits,
    match_letter_edits,
    match_near_duplicates,
)
from grimp_ops.statistics.fd_counts import ContingencyTable, has_scattered_violations
from grimp_ops.statistics.grouping import compute_group_softmax
from grimp_ops.statistics.table_counts import FDCounts


class ViolationPrior(NamedTuple):
    error_count: float  # pseudo-observations
    exception_count: float
    fd_probability: float = 1.0  # that the FD is a constraint, and not only a correlation


@dataclass(frozen=True)
class FDParameters:
    """All values are heuristics, tuned on the benchmark tables."""

    min_strength: float = 0.8  # mu+ from which an FD holds
    min_declared_strength: float = 0.5  # mu+, if errors explain the violations
    min_weighted_strength: float = 0.15  # mu+; conflicting sources keep the agreement of a true FD low
    max_unexplained_fraction: float = 0.2  # of the violations, for min_declared_strength
    declared_prior: ViolationPrior = ViolationPrior(2.0, 0.03)  # noqa: RUF009
    errors_per_typo: float = 0.2  # pseudo-observations for a discovered FD
    exceptions_per_column: float = 0.4  # pseudo-observations for each column on a discovered FD's left side
    min_grouped_fraction: float = 0.3  # of the rows, in groups of three or more; below it, an FD is sparse
    sparse_fd_probability: float = 0.7
    min_typo_confidence: float = 0.9  # for the table's typo rate
    prior_row_count: int = 50  # pseudo-observations without an error
    prior_group_count: int = 10  # pseudo-observations without an exception
    iteration_count: int = 20
    odds_per_row: float = 20  # for a value, for each row by which it leads
    new_value_odds: float = 0.25  # for an error, given a value that no other group has
    repeat_probabilities: tuple[float, float] = (0.005, 0.05)  # minimum for an error: unrelated, near-duplicate
    dispersion: float = 1.0  # of the count of one error; errors on the left side cluster in some groups
    max_minor_fraction: float = 0.03  # of a group's rows, for an error that repeats
    bulk_probability: float = 0.05  # that one wrong value was written to several rows
    bulk_error_count: int = 20  # errors from which bulk_probability applies in full
    min_explained_count: int = 3  # violating rows with the explanatory value
    min_explained_fraction: float = 0.6  # of the rows with the explanatory value
    min_change_odds: float = 20  # against random rows being the last of their group
    last_row_error_probability: float = 0.9  # factor for a new value in the last row of its group
    max_discovered_trust: float = 0.9  # of a noisy FD or a conditional rule: below the default min_confidence
    single_noisy_trust: float = 0.75  # of a noisy FD whose left side has no other
    min_rule_trust: float = 0.6  # below it, a conditional rule's violations are valid exceptions
    min_error_rate: float = 0.0005  # of an FD's rows, in a table whose FDs show no errors
    rule_rate_factor: float = 3  # by which the error rate of a conditional rule may exceed that of every FD
    min_distance_ratio: float = 0.85  # in ranks, of a random error from its majority, relative to a shuffled one
    max_repair_lift: float = 20  # by which agreement with a group multiplies the odds of a cell's repair
    min_conformity_ratio: float = 0.1  # of a majority's format to that of its near-duplicate
    dependent_odds: float = 1.2  # for an error in a column that is on a right side
    max_learned_odds: float = 4  # between two columns, so that a prior alone never reaches the default min_confidence
    min_settled_probability: float = 0.9  # of an attribution from which the columns' odds are learned
    prior_settled_count: int = 3  # pseudo-observations for each column
    min_side_probability: float = 0.3  # from which a side of an ambiguous violation is reported
    max_rare_count: int = 2  # rows with a value that may be a typo


PARAMETERS = FDParameters()


class ViolationScores(NamedTuple):
    """One entry for each pair of a ContingencyTable. The field names are stored column names."""

    error_probability: FloatArray  # that a row with this pair has an error, on either side
    replacement_index: IntArray  # the correct pair, if the error is on the right side
    replacement_probability: FloatArray  # that this pair has the group's correct value


def score_violations(
    pairs: ContingencyTable, counts: FDCounts, right: ColumnProfile, prior: ViolationPrior
) -> ViolationScores:
    replacements = pairs.find_replacements(pairs.row_counts)
    scores = ViolationScores(np.zeros(len(pairs)), replacements, np.zeros(len(pairs)))
    minority = np.flatnonzero((replacements >= 0) & (pairs.row_counts <= pairs.row_counts[replacements]))
    if not len(minority):
        return scores
    majority, values = replacements[minority], pairs.values[minority]
    row_counts, majority_counts = pairs.row_counts[minority], pairs.row_counts[majority]
    sizes, majority_totals = pairs.group_sizes[pairs.groups[minority]], pairs.value_counts[pairs.values[majority]]
    outside_counts = pairs.value_counts[values] - row_counts  # rows with this value in other groups
    texts = pairs.right_keys.take(minority), pairs.right_keys.take(majority)
    is_near = match_near_duplicates(*texts) & (not right.is_continuous)
    is_typo = (outside_counts == 0) & match_slips(*texts, right)
    # Of two near-duplicates with equal counts, the one that other groups have too is correct.
    log_outside_ratio = np.log((majority_totals - majority_counts + 0.05) / (outside_counts + 0.05))
    is_outvoted = expit((majority_counts - row_counts) * np.log(PARAMETERS.odds_per_row) + is_near * log_outside_ratio)
    # Another error in the group has the same value as often as other rows, or other errors, have it.
    as_other_rows = outside_counts / np.maximum(pairs.total_count - majority_totals, 1)
    as_other_errors = (np.bincount(values)[values] - 1) / (len(minority) + 5)
    min_repeats = np.take(PARAMETERS.repeat_probabilities, is_near.astype(int))
    repeats = np.maximum.reduce([as_other_rows, as_other_errors, min_repeats])
    odds = np.where(is_typo, TEXT_EDITS.typo_odds, np.where(outside_counts == 0, PARAMETERS.new_value_odds, 1))
    # Errors repeat in a large group too, which is modeled only if the prior expects errors.
    is_minor = (row_counts > 1) & (row_counts <= PARAMETERS.max_minor_fraction * sizes)
    is_minor &= prior.error_count >= PARAMETERS.declared_prior.error_count
    is_error = _fit_error_probabilities(pairs, counts, minority, is_outvoted, repeats, odds, is_minor, prior)
    # The more groups have a repeated exception, the more probable a single exception is.
    exception_count = ((1 - is_error) * is_outvoted)[(row_counts > 1) & ~is_minor].sum()
    fd_probability = prior.fd_probability / (1 + 3 * (exception_count / (pairs.group_sizes > 3).sum().clip(1)))
    scores.error_probability[minority] = is_error * is_outvoted * np.where(is_typo, 1, fd_probability)
    # A majority in a rare format, such as `Arbon-*` beside `Arbon`, may be the error.
    conformity = compute_conformity(pairs.right_keys, pairs.row_counts)
    is_doubtful = is_near & (conformity[majority] < PARAMETERS.min_conformity_ratio * conformity[minority])
    scores.error_probability[minority[is_doubtful]] *= PARAMETERS.max_discovered_trust
    squares = np.bincount(pairs.groups, pairs.row_counts**2.0)[pairs.groups[minority]]
    dominance = np.minimum(1, 1.5 * majority_counts / (sizes - row_counts))
    scores.replacement_probability[minority] = majority_counts**2 / (squares - row_counts**2) * dominance
    return scores


def _fit_error_probabilities(
    pairs: ContingencyTable,
    counts: FDCounts,
    minority: IntArray,
    weights: FloatArray,
    repeat_probabilities: FloatArray,
    value_odds: FloatArray,
    is_minor: BoolArray,
    prior: ViolationPrior,
) -> FloatArray:
    """Return the probability that each `minority` pair is an error, under leave-one-out rates fitted by EM."""
    row_counts, sizes = pairs.row_counts[minority], pairs.group_sizes[pairs.groups[minority]]
    all_sizes = pairs.group_sizes[pairs.group_sizes > 1]
    mean_omitted_size = max(counts.omitted_row_count, 1) / max(counts.omitted_group_count, 1)
    error_exposure = all_sizes.sum() + counts.omitted_row_count + PARAMETERS.prior_row_count
    exception_exposure = np.log(all_sizes).sum() + counts.omitted_group_count * np.log(mean_omitted_size)
    exception_exposure += PARAMETERS.prior_group_count
    weights = weights * (value_odds <= 1)  # Typos have a separate rate.
    is_error = 0.5 * ((row_counts == 1) | is_minor)
    for _ in range(PARAMETERS.iteration_count):
        errors, exceptions = is_error * weights * row_counts, (1 - is_error) * weights * ~is_minor
        expected = sizes * ((errors.sum() - errors + prior.error_count) / error_exposure)
        exception_rate = (exceptions.sum() - exceptions + prior.exception_count) / exception_exposure
        log_repeat = compute_log_repeat_probability(
            row_counts - 1, expected * repeat_probabilities, PARAMETERS.dispersion
        )
        bulk_probability = PARAMETERS.bulk_probability * min(1, is_error.sum() / PARAMETERS.bulk_error_count) ** 4
        log_bulk = np.log(bulk_probability / row_counts**2 + 1e-300)
        log_repeat = np.where(is_minor, np.logaddexp(log_repeat, log_bulk), log_repeat)
        is_error = expit(np.log(expected / exception_rate) + log_repeat + row_counts.clip(max=2) * np.log(value_odds))
    return is_error


def clear_explained_errors(
    error_probability: FloatArray, row_pairs: IntArray, other_columns: Iterable[IntArray]
) -> None:
    """Set `error_probability` to 0 for the pairs whose rows have a value that seldom occurs without a violation.

    `row_pairs` has the pair index of each sample row, and `other_columns` has those rows' value codes.
    """
    if not len(error_probability):
        return
    is_violation = (row_pairs >= 0) & (error_probability[row_pairs] >= MIN_ISSUE_PROBABILITY)
    if is_violation.sum() < PARAMETERS.min_explained_count:
        return
    is_explained = np.zeros(len(row_pairs), bool)
    for codes in other_columns:
        row_counts, violation_counts = np.bincount(codes + 1, row_pairs >= 0), np.bincount(codes + 1, is_violation)
        # A binomial tail bound, at the level 0.01 with the Bonferroni correction.
        negative_log_p = violation_counts * -np.log(is_violation.mean()) - row_counts * np.log(2)
        min_counts = np.maximum(PARAMETERS.min_explained_count, PARAMETERS.min_explained_fraction * row_counts)
        is_explanatory = (violation_counts >= min_counts) & (negative_log_p > np.log(100 * len(row_counts)))
        is_explained |= is_explanatory[codes + 1] & (codes >= 0)
    votes = np.bincount(row_pairs[is_violation], is_explained[is_violation] - 0.5, len(error_probability))
    error_probability[votes > 0] = 0.0


def discount_changes(
    scores: ViolationScores, pairs: ContingencyTable, row_pairs: IntArray, right: ColumnProfile
) -> None:
    """Lower the error probability of a value whose rows all follow those of its replacement, such as a new price.

    `row_pairs` has the pair index of each sample row, in table order.
    """
    rows = np.flatnonzero(row_pairs >= 0)
    first_rows, last_rows = np.full(len(pairs), len(row_pairs)), np.full(len(pairs), -1)
    np.minimum.at(first_rows, row_pairs[rows], rows)
    np.maximum.at(last_rows, row_pairs[rows], rows)
    counts, old = np.bincount(row_pairs[rows], minlength=len(pairs)), scores.replacement_index
    new = np.flatnonzero(
        (scores.error_probability > 0) & (counts > 0) & (counts[old] > 0) & (first_rows > last_rows[old])
    )
    new = new[~match_slips(pairs.right_keys.take(new), pairs.right_keys.take(old[new]), right)]
    is_repeated = (counts[new] > 1) & (comb(counts[new] + counts[old[new]], counts[new]) >= PARAMETERS.min_change_odds)
    scores.error_probability[new] *= np.where(is_repeated, 0, PARAMETERS.last_row_error_probability)


def score_votes(pairs: ContingencyTable, probabilities: FloatArray) -> ViolationScores:
    """`probabilities` has, for each pair, the probability that its value is the group's correct value."""
    replacements = pairs.find_replacements(probabilities)
    errors = np.where((replacements >= 0) & (probabilities < probabilities[replacements]), 1 - probabilities, 0)
    support = probabilities[replacements] / np.maximum(1 - probabilities, 1e-9)
    return ViolationScores(errors, replacements, support.clip(max=1))


def compute_noisy_posteriors(pairs: ContingencyTable) -> FloatArray:
    """Return the input of `score_votes`, if an error is a random draw from the column and nothing is an exception."""
    error_rate = (pairs.minority_counts.sum() + 1) / (pairs.count_rows_in_groups(2) + 2)
    marginal = pairs.value_counts[pairs.values] / pairs.total_count
    log_odds = np.log(marginal) + pairs.row_counts * np.log1p((1 - error_rate) / (error_rate * marginal))
    # The correct value may be in none of the group's rows.
    groups = np.append(pairs.groups, np.arange(len(pairs.group_sizes)))
    return compute_group_softmax(groups, np.append(log_odds, np.zeros(len(pairs.group_sizes))))[: len(pairs)]


def has_random_errors(pairs: ContingencyTable, right: ColumnProfile) -> bool:
    """Return `has_scattered_violations`, unless a number's violations are near their group's majority."""
    if not has_scattered_violations(pairs.groups, pairs.values, pairs.row_counts):
        return False
    if not right.is_continuous:
        return True
    numbers = right.to_numbers(pairs.right_keys)
    minority, ranks = np.flatnonzero(pairs.minority_counts), np.searchsorted(np.sort(numbers), numbers)
    majority_ranks = ranks[pairs.find_replacements(pairs.row_counts)[minority]]
    chance_distance = np.abs(np.random.default_rng(0).permutation(ranks[minority]) - majority_ranks).mean()
    return bool(np.abs(ranks[minority] - majority_ranks).mean() >= PARAMETERS.min_distance_ratio * chance_distance)


def compute_random_fractions(pairs: ContingencyTable, error_rate: float) -> FloatArray:
    """Return the fraction of each pair's rows that random errors explain. One row is free if its value is elsewhere."""
    outside_counts = pairs.value_counts[pairs.values] - pairs.row_counts
    expected = error_rate * pairs.group_sizes[pairs.groups] * outside_counts / pairs.total_count
    return ((expected + np.sqrt(expected) + (outside_counts > 0)) / pairs.row_counts).clip(max=1)


def match_slips(observed: pa.Array, intended: pa.Array, column: ColumnProfile) -> BoolArray:
    """Return where the key `observed` looks like a slip of `intended`: a few letters, a digit or a power of ten."""
    if column.kind == Kind.NUMBER:
        observed_numbers, intended_numbers = column.to_numbers(observed), column.to_numbers(intended)
        # A price that differs in a low digit is as probably another price.
        is_far = np.abs(observed_numbers - intended_numbers) > np.fmin(abs(observed_numbers), abs(intended_numbers))
        return match_digit_edits(observed_numbers, intended_numbers) & is_far
    return match_near_duplicates(observed, intended) & match_letter_edits(observed, intended) & (not column.is_temporal)
