"""Attributes an FD violation to the cells of its row, any of which may be the error.

Each cell is replaced by the value that satisfies the FD, and scored by the row's likelihood under all the FDs that
have its column. The cells then divide the violation's error probability by the softmax of their scores.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import softmax

from grimp_ops.data.arrays import ArrowArray, FloatArray, IntArray, compute_null_mask, factorize_array, to_mask
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.data.threads import map_in_threads
from grimp_ops.detect.base import DetectionContext
from grimp_ops.detect.fd_scores import PARAMETERS, ViolationScores, match_slips
from grimp_ops.detect.issues import (
    MIN_CONFIDENT_PROBABILITY,
    MIN_ISSUE_PROBABILITY,
    build_issue_table,
    compute_repair_probability,
    format_evidence,
    has_reason,
    multiply_odds,
)
from grimp_ops.detect.state import MeasuredFD
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.statistics.edit_model import TEXT_EDITS, match_near_duplicates
from grimp_ops.statistics.fd_counts import ContingencyTable
from grimp_ops.statistics.grouping import (
    convert_to_keys,
    find_group_argmax,
    find_indexes,
    join_keys,
    sum_by_group,
    take_or_zero,
)

type KeysByName = Mapping[str, pa.Array]  # the keys of the same rows in several columns


class ColumnIndex(NamedTuple):
    """One column of an FD's contingency table. A pair's matches are the valid pairs equal in the other columns."""

    keys: pa.Array  # by pair
    distinct_values: pa.Array
    value_counts: FloatArray
    best_matches: IntArray  # by pair: the most frequent match
    match_counts: FloatArray  # by pair: the rows of all matches


class FittedFD:
    """An FD that holds, with its contingency table and the scores of its pairs."""

    def __init__(self, measured: MeasuredFD, table: pa.Table) -> None:
        self.measured, self.pairs = measured, ContingencyTable(table)
        self.left, self.right = measured.fd.left, measured.fd.right
        self.column_names = (*self.left, self.right)
        self.scores = ViolationScores(*(table[name].to_numpy() for name in ViolationScores._fields))
        self.has_violations = len(self.pairs) > len(self.pairs.distinct_groups)
        self.has_errors = bool((self.scores.error_probability >= MIN_ISSUE_PROBABILITY).any())
        self.get_column_index = cache(self._build_column_index)

    @cached_property
    def violation_rate(self) -> float:
        pairs = self.pairs
        is_counted = pairs.group_sizes[pairs.groups] > 1
        if self.measured.conditions:
            is_counted = to_mask(pc.is_in(pairs.left_keys[0], pa.array(self.measured.conditions)))
        row_count = pairs.row_counts[is_counted].sum() + PARAMETERS.prior_row_count
        return float((pairs.minority_counts[is_counted].sum() + 1) / row_count)

    def locate_rows(self, cells: KeysByName) -> tuple[IntArray, IntArray, IntArray]:
        return self.pairs.locate_rows([cells[name] for name in self.column_names])

    def compute_log_lift(
        self, cells: KeysByName, counted_groups: IntArray | None = None
    ) -> tuple[FloatArray, IntArray]:
        """Return log P(right side | the group's other rows) / P(right side), or 0 without such rows, and the groups.

        If `cells` differ from the rows that were counted, `counted_groups` has the groups of those rows.
        """
        pairs = self.pairs
        groups, values, row_pairs = self.locate_rows(cells)
        is_counted = groups >= 0 if counted_groups is None else (groups == counted_groups) & (groups >= 0)
        sizes = take_or_zero(pairs.group_sizes, groups) - is_counted
        equal_counts = take_or_zero(pairs.row_counts, row_pairs) - (row_pairs >= 0 if counted_groups is None else 0)
        marginal = (take_or_zero(pairs.value_counts, values) + 0.5) / (pairs.total_count + 1)
        smoothing = self.violation_rate + (1 - self.violation_rate) * 0.1 / (sizes + 0.1)
        lift = (1 - smoothing) * equal_counts / np.maximum(sizes, 1) / marginal + smoothing
        return np.where(compute_null_mask(cells[self.right]), 0.0, np.log(lift)), groups

    def compute_row_log_lift(self, cells: Mapping[str, ArrowArray], rows: IntArray) -> FloatArray:
        return self.compute_log_lift({name: convert_to_keys(cells[name].take(rows)) for name in self.column_names})[0]

    def _build_column_index(self, column_name: str) -> ColumnIndex:
        other_keys = [*self.pairs.left_keys, self.pairs.right_keys]
        keys = other_keys.pop(self.column_names.index(column_name))
        (codes, distinct_values), (groups, _) = factorize_array(keys), factorize_array(join_keys(other_keys))
        valid_counts = self.pairs.row_counts * (self.scores.error_probability < MIN_ISSUE_PROBABILITY)
        matches = find_group_argmax(groups, valid_counts)[groups], sum_by_group(groups, valid_counts)[groups]
        return ColumnIndex(keys, distinct_values, sum_by_group(codes, self.pairs.row_counts), *matches)


class RepairHypothesis(NamedTuple):
    """The values of one column that would satisfy one FD in its violating rows."""

    column_name: str
    proposals: pa.Array
    support: FloatArray
    evidence: pa.Array


def load_fitted_fds(context: DetectionContext, *, has_rules: bool = False) -> list[FittedFD]:
    """Return the FDs that hold, or none if `detect.fds` is false. `has_rules` adds the conditional rules."""
    state = context.state

    def read_fitted_fds() -> list[FittedFD]:
        return [FittedFD(fd, state.get_table(f"fd-{index}")) for index, fd in enumerate(state.dependencies) if fd.holds]

    fds = state.get_or_create(("fitted", "fds"), read_fitted_fds) if context.spec.detect.fds else []
    return [fd for fd in fds if has_rules or not fd.measured.conditions]


class Attribution(NamedTuple):
    """The violations of one FD. `log_odds` and `support` have an entry for each of `hypotheses` and each of `rows`."""

    rows: IntArray
    error_probability: FloatArray  # that the row has an error
    hypotheses: list[RepairHypothesis]
    log_odds: FloatArray  # without the columns' prior odds
    support: FloatArray

    def compute_posteriors(self, error_odds: Mapping[str, float]) -> FloatArray:
        priors = [[error_odds.get(hypothesis.column_name, 1.0)] for hypothesis in self.hypotheses]
        return softmax(self.log_odds + np.log(priors), 0)


def attribute_violations(
    fd: FittedFD, fds: Sequence[FittedFD], repaired: KeysByName, context: DetectionContext
) -> Attribution | None:
    """Return None if no cell can be the error. `repaired` has the confident repairs applied."""
    if not fd.has_errors:
        return None
    row_pairs = fd.locate_rows(repaired)[2]
    rows = np.flatnonzero(take_or_zero(fd.scores.error_probability, row_pairs) >= MIN_ISSUE_PROBABILITY)
    names = [fd.right] if fd.measured.source_column_name else [fd.right, *fd.left]
    names = [name for name in names if not context.is_trusted(name)]
    if not len(rows) or not names:
        return None
    row_pairs = row_pairs[rows]
    hypotheses = [
        _propose_right_side(fd, row_pairs) if name == fd.right else _propose_left_side(fd, name, row_pairs)
        for name in names
    ]
    if names == [fd.right]:
        scored = [(np.zeros(len(rows)), hypotheses[0].support)]
    else:
        related_names = {name for other in fds if set(other.column_names) & set(names) for name in other.column_names}
        keys = {name: convert_to_keys(repaired[name].take(rows)) for name in related_names}
        columns, compute_log_lift = context.state.column_by_name, cache(lambda other: other.compute_log_lift(keys))
        scored = [
            _score_hypothesis(one, fd, fds, keys, compute_log_lift, columns[one.column_name]) for one in hypotheses
        ]
    log_odds, support = np.array(scored).swapaxes(0, 1)
    return Attribution(rows, fd.scores.error_probability[row_pairs], hypotheses, log_odds, support)


def list_violation_issues(fd: FittedFD, attribution: Attribution) -> Iterator[pa.Table]:
    reason = IssueReason.CONDITIONAL_RULE if fd.measured.conditions else IssueReason.FD
    confidences = attribution.compute_posteriors(fd.measured.error_odds) * attribution.error_probability
    for hypothesis, confidence, support in zip(attribution.hypotheses, confidences, attribution.support, strict=True):
        name, proposals, _, evidence = hypothesis
        issues = build_issue_table(
            attribution.rows, name, IssueHandling.SUSPECT, reason, confidence, evidence, proposals, support
        )
        yield issues.filter(confidence >= PARAMETERS.min_side_probability)


def list_vote_fills(fd: FittedFD, repaired: KeysByName) -> pa.Table:
    """Return the result of the vote for each null on the right side: a source without a claim says nothing."""
    pairs, scores = fd.pairs, fd.scores
    groups = fd.locate_rows(repaired)[0]
    rows = np.flatnonzero(compute_null_mask(repaired[fd.right]) & (groups >= 0))
    # Any losing pair names the winner and its probability. A group without one is unanimous.
    losers = find_group_argmax(pairs.groups, scores.error_probability)[groups[rows]]
    is_contested = scores.error_probability[losers] > 0
    winners = np.where(is_contested, scores.replacement_index[losers], losers)
    sizes = pairs.group_sizes[groups[rows]]
    unanimous = fd.measured.trust * (pairs.row_counts[winners] / sizes) * (1 - fd.violation_rate**sizes)
    support = np.where(is_contested, (scores.error_probability * scores.replacement_probability)[losers], unanimous)
    evidence = _format_group_evidence(fd, pairs.row_counts[winners], sizes.astype(int))
    proposals = pairs.right_keys.take(winners)
    return build_issue_table(rows, fd.right, IssueHandling.SUSPECT, IssueReason.FD, 1.0, evidence, proposals, support)


def learn_error_odds(fds: Sequence[FittedFD], sample: KeysByName, context: DetectionContext) -> dict[str, float]:
    """Return each column's prior odds of an error, from the violations in `sample` that other evidence settles."""
    settled_rows: dict[str, set[int]] = {name: set() for fd in fds for name in fd.column_names}
    row_count = context.state.record.row_count
    for attribution in map_in_threads(lambda fd: attribute_violations(fd, fds, sample, context), fds, row_count):
        if attribution:
            for hypothesis, posterior in zip(attribution.hypotheses, attribution.compute_posteriors({}), strict=True):
                is_settled = posterior >= PARAMETERS.min_settled_probability
                settled_rows[hypothesis.column_name].update(attribution.rows[is_settled].tolist())
    counts = {name: len(rows) + PARAMETERS.prior_settled_count for name, rows in settled_rows.items()}
    dependent_names = {fd.right for fd in [fd for fd in fds if fd.measured.is_declared] or fds}
    return {
        name: count * (PARAMETERS.dependent_odds if name in dependent_names else 1) for name, count in counts.items()
    }


def rescore_cell_repairs(issues: pa.Table, name: str, fds: Sequence[FittedFD], repaired: KeysByName) -> pa.Table:
    """Update the repairs of the column `name` that `repaired` has applied, by whether they agree with their groups."""
    is_rescored = has_reason(issues, IssueReason.TYPO, IssueReason.VARIANT, IssueReason.OUTLIER)
    indexes = np.flatnonzero(is_rescored & (compute_repair_probability(issues) >= MIN_CONFIDENT_PROBABILITY))
    if not len(indexes):
        return issues
    rows, ones = issues["row"].to_numpy()[indexes], np.ones(len(indexes))
    left_lifts, right_lifts = [ones], [ones]
    for fd in (fd for fd in fds if name in fd.column_names):
        lift = np.exp(fd.compute_row_log_lift(repaired, rows)).clip(max=PARAMETERS.max_repair_lift)
        (right_lifts if name == fd.right else left_lifts).append(lift)
    # A conflict as a left side suggests that the observed value is valid, and as a right side a wrong repair.
    agreement, left_conflict = np.max(left_lifts + right_lifts, 0), np.min(left_lifts, 0)
    right_conflict = np.min(right_lifts, 0).clip(1 / PARAMETERS.max_repair_lift)
    issues = multiply_odds(issues, "confidence", indexes, np.where(left_conflict < 1, left_conflict, agreement))
    issues = multiply_odds(issues, "support", indexes, np.where(right_conflict < 1, right_conflict, agreement))
    return issues.filter(issues["confidence"].to_numpy() >= MIN_ISSUE_PROBABILITY)


def _format_group_evidence(fd: FittedFD, counts: IntArray, other_counts: IntArray) -> pa.Array:
    suffix = f" other rows with this {' and '.join(fd.left)}"
    suffix += f", weighted by {fd.measured.source_column_name}" if fd.measured.source_column_name else ""
    return format_evidence(counts, " of ", other_counts, suffix)


def _propose_right_side(fd: FittedFD, row_pairs: IntArray) -> RepairHypothesis:
    pairs, replacements = fd.pairs, fd.scores.replacement_index[row_pairs]
    other_counts = pairs.group_sizes[pairs.groups[row_pairs]].astype(int) - 1
    evidence = _format_group_evidence(fd, pairs.row_counts[replacements], other_counts)
    support = fd.scores.replacement_probability[row_pairs]
    return RepairHypothesis(fd.right, pairs.right_keys.take(replacements), support, evidence)


def _propose_left_side(fd: FittedFD, column_name: str, row_pairs: IntArray) -> RepairHypothesis:
    """Propose the column's most frequent value among the rows that are equal in the FD's other columns."""
    index = fd.get_column_index(column_name)
    best, match_counts = index.best_matches[row_pairs], index.match_counts[row_pairs]
    best_counts = np.where(match_counts > 0, fd.pairs.row_counts[best], 0)
    other_names = " and ".join(name for name in fd.column_names if name != column_name)
    evidence = format_evidence(best_counts, " of ", match_counts.astype(int), f" other rows with this {other_names}")
    unseen_probability = (fd.pairs.group_sizes == 1).sum() / fd.pairs.total_count  # the Good-Turing estimate
    support = best_counts / (match_counts + unseen_probability + 1e-9)
    return RepairHypothesis(column_name, pc.if_else(match_counts > 0, index.keys.take(best), None), support, evidence)


def _score_hypothesis(
    hypothesis: RepairHypothesis,
    violated_fd: FittedFD,
    fds: Sequence[FittedFD],
    keys: KeysByName,
    compute_log_lift: Callable[[FittedFD], tuple[FloatArray, IntArray]],
    column: ColumnProfile,
) -> tuple[FloatArray, FloatArray]:
    """Return the log odds that the hypothesis's column has the error, and the updated support of its proposals."""
    name, proposals, support, _ = hypothesis
    fds = [fd for fd in fds if name in fd.column_names]
    gain, unseen_gain = np.zeros(len(proposals)), np.zeros(len(proposals))
    for fd in fds:
        # An FD and its converse count once.
        duplicate_count = sum(set(other.column_names) == set(fd.column_names) for other in fds)
        log_lift, groups = compute_log_lift(fd)
        gain += (fd.compute_log_lift({**keys, name: proposals}, groups)[0] - log_lift) / duplicate_count
        unseen_gain -= log_lift / duplicate_count
    _, values, counts, *_ = violated_fd.get_column_index(name)
    total_count = violated_fd.pairs.total_count
    marginal = (take_or_zero(counts, find_indexes(proposals, values)) + 0.1) / total_count
    is_rare = take_or_zero(counts, find_indexes(keys[name], values)) <= PARAMETERS.max_rare_count
    is_typo = is_rare & (
        match_slips(keys[name], proposals, column)
        if column.is_continuous
        else match_near_duplicates(keys[name], proposals)
    )
    log_proposal = gain + np.log(marginal) + is_typo * np.log(TEXT_EDITS.typo_odds)
    log_proposal = np.where(to_mask(proposals.is_valid()), log_proposal, -np.inf)
    # The correct value may be another value that satisfies the FD, or one that is not in the table.
    log_seen = log_proposal - np.log(support.clip(1e-6, 1)) * (name != violated_fd.right)
    score = np.logaddexp(log_seen, unseen_gain + np.log(((counts == 1).sum() + 0.1) / total_count))
    return score, support * np.exp(log_seen - score)
