"""Measures the declared and the discovered FDs on the whole table, and detects the rows that violate them."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import FloatArray, IntArray, decode_array, factorize_array, to_mask
from grimp_ops.data.schemas import IssueReason
from grimp_ops.data.threads import map_in_threads
from grimp_ops.detect import fd_scores
from grimp_ops.detect.base import DetectionContext, Detector, FitTable, RowBatch
from grimp_ops.detect.fd_attribution import (
    FittedFD,
    attribute_violations,
    learn_error_odds,
    list_violation_issues,
    list_vote_fills,
    load_fitted_fds,
    rescore_cell_repairs,
)
from grimp_ops.detect.fd_scores import PARAMETERS, ViolationPrior, ViolationScores
from grimp_ops.detect.fd_sources import (
    SourceAccuracies,
    compute_conformity,
    fit_sources,
    list_reported_names,
    normalize_votes,
)
from grimp_ops.detect.issues import MIN_ISSUE_PROBABILITY
from grimp_ops.detect.state import MeasuredFD
from grimp_ops.spec import FD, Kind
from grimp_ops.statistics.fd_conditions import discover_conditional_rules
from grimp_ops.statistics.fd_counts import (
    ContingencyTable,
    measure_agreement,
    sum_counts,
)
from grimp_ops.statistics.fd_discovery import PARAMETERS as DISCOVERY
from grimp_ops.statistics.fd_discovery import discover_fds, discover_noisy_fds, has_measurement_key
from grimp_ops.statistics.grouping import convert_to_keys, encode_keys, find_indexes, take_or_zero
from grimp_ops.statistics.table_counts import FDCounts

logger = logging.getLogger(__name__)

FIXED_POINT_SCALE = 1000  # sums of integers do not depend on the sharding


type ScoredFD = tuple[MeasuredFD, pa.Table | None]  # the table has the pairs and their ViolationScores, if the FD holds


class FDViolationDetector(Detector[list[MeasuredFD], RowBatch]):
    """The table `fd-<index>` has the pairs and the scores of each FD that holds, and of each conditional rule.

    FDs are measured even if `detect.fds` is false, because the model and validation use them.
    """

    stage = "row"
    state_type = list[MeasuredFD]

    def fit_state(self, table: FitTable, context: DetectionContext) -> list[MeasuredFD]:
        fitter = FDFitter(table, context)
        scored = fitter.fit_fds()
        if context.spec.detect.fds and context.spec.detect.conditional_rules:
            scored += fitter.fit_rules([measured for measured, _ in scored if measured.holds])
        held = {f"fd-{index}": (measured, pairs) for index, (measured, pairs) in enumerate(scored) if pairs is not None}
        for name, (_, pairs) in held.items():
            context.state.set_table(name, pairs)
        fitted = map_in_threads(lambda one: FittedFD(*one), held.values(), context.state.record.row_count)
        odds = learn_error_odds(
            fitted, {name: fitter.get_keys(name) for fd in fitted for name in fd.column_names}, context
        )
        return [_set_error_odds(measured, odds) if measured.holds else measured for measured, _ in scored]

    def detect_issues(self, batch: RowBatch, state: list[MeasuredFD], context: DetectionContext) -> Iterator[pa.Table]:
        fds = load_fitted_fds(context, has_rules=True)
        names = {name for fd in fds for name in fd.column_names}
        repaired = {name: encode_keys(batch.repair_column(name)) for name in names}
        exact_fds = load_fitted_fds(context)
        rescored = {name: rescore_cell_repairs(batch.issues[name], name, exact_fds, repaired) for name in names}
        for name in [name for name in names if rescored[name] is not batch.issues[name]]:
            batch.issues[name] = rescored[name]
            repaired[name] = encode_keys(batch.repair_column(name))
        for fd in fds:
            if attribution := attribute_violations(fd, fds, repaired, context):
                yield from list_violation_issues(fd, attribution)
            if fd.measured.source_column_name and not context.is_trusted(fd.right):
                yield list_vote_fills(fd, repaired)


def estimate_replacement_rate(fds: Sequence[MeasuredFD]) -> float:
    """Return the typical fraction of a column's cells that have another valid value, as far as `fds` show it."""
    rates = [fd.error_rate / (len(fd.fd.left) + 1) for fd in fds if fd.holds and not fd.conditions and not fd.is_noisy]
    return float(np.median(rates)) if rates else 0.0


class FDFitter:
    """Holds the inputs that all FDs of one table share."""

    def __init__(self, table: FitTable, context: DetectionContext) -> None:
        self._table, self._context, sample = table, context, table.sample
        self._names = [column.name for column in context.state.columns if column.kind != Kind.IGNORE]
        declared_fds = (fd for fd in context.spec.fds if {*fd.left, fd.right} <= set(self._names))
        self._declared_fds = list(dict.fromkeys(declared_fds))
        self.get_keys = cache(lambda name: encode_keys(decode_array(sample[name])))
        is_typo = (pc.field("reason") == IssueReason.TYPO) & (pc.field("confidence") > PARAMETERS.min_typo_confidence)
        self._typo_rate = len(table.sample_issues.filter(is_typo)) / max(sample.num_rows * sample.num_columns, 1)

    def fit_fds(self) -> list[ScoredFD]:
        """Return the declared FDs, and the discovered FDs that hold."""
        table, spec, state, declared_fds = self._table, self._context.spec, self._context.state, self._declared_fds
        strong_fds = discover_fds(table.sample, state.columns, spec, state.record.row_count)
        noisy_fds = discover_noisy_fds(table.sample, state.columns) if spec.detect.discover_fds else {}
        sources = fit_sources(declared_fds, list(noisy_fds), self.get_keys, self._context)
        determined_names = {fd.right for fd in (*declared_fds, *strong_fds)}
        scattered_fds = [fd for fd, is_kept in noisy_fds.items() if is_kept and fd.right not in determined_names]
        # A column that sources report is too unreliable for any other FD.
        reported_names = {fd.right for fd in sources}
        discovered_fds = [fd for fd in (*strong_fds, *scattered_fds) if not reported_names & {*fd.left, fd.right}]
        fds = list(dict.fromkeys([*declared_fds, *sources, *discovered_fds]))
        logger.debug("Measuring %d FDs, of which %d are declared", len(fds), len(declared_fds))
        right_counts = Counter(fd.left for fd in fds)
        scored = map_in_threads(
            lambda counts: self._fit_fd(counts, sources.get(counts.fd), right_counts[counts.fd.left]),
            table.counter.count_fd_pairs(fds),
            state.record.row_count,
        )
        return [(measured, pairs) for measured, pairs in scored if measured.is_declared or measured.holds]

    def fit_rules(self, fds: Sequence[MeasuredFD]) -> list[ScoredFD]:
        """Return the conditional rules whose violations may be errors. `fds` are the FDs that hold."""
        table, reported_names = self._table, list_reported_names(fds)
        names = [name for name in self._names if name not in reported_names]
        rules = discover_conditional_rules(table.sample, names, [one.fd for one in fds])
        # A rule's violations are errors as far as the error rate of the table's FDs explains them.
        rates = [
            one.error_rate
            for one in fds
            if not one.is_noisy and one.violation_count - one.exception_count >= PARAMETERS.bulk_error_count
        ]
        rate = PARAMETERS.rule_rate_factor * max([PARAMETERS.min_error_rate, *rates])
        rules = [rule for rule in rules if rule.violation_count]
        trusts = {rule.fd: rate * rule.chance_count / rule.violation_count for rule in rules}
        conditions = {
            rule.fd: rule.conditions
            for rule in rules
            if trusts[rule.fd] >= PARAMETERS.min_rule_trust or self._specializes_declared_fd(rule.fd)
        }
        is_large = self._context.state.record.row_count >= DISCOVERY.large_row_count
        selected = list(conditions)[: DISCOVERY.max_large_scan_count if is_large else None]
        return [
            self._fit_rule(counts, conditions[counts.fd], trusts[counts.fd], rate)
            for counts in table.counter.count_fd_pairs(selected)
        ]

    def _specializes_declared_fd(self, fd: FD) -> bool:
        return any(fd.right == other.right and set(fd.left) < set(other.left) for other in self._declared_fds)

    def _fit_fd(self, counts: FDCounts, source: SourceAccuracies | None, right_count: int) -> ScoredFD:
        """`right_count` is the number of FDs with this left side."""
        fd, pairs = counts.fd, self._repair_pairs(counts)
        is_declared, strength = fd in self._declared_fds, _measure_strength(pairs, counts)
        measured = MeasuredFD(
            fd=fd,
            is_declared=is_declared,
            holds=True,
            strength=round(strength, 4),
            violation_count=counts.violation_count,
        )
        is_weak = strength < PARAMETERS.min_strength
        right = self._context.state.column_by_name[fd.right]
        if source or (is_weak and fd_scores.has_random_errors(pairs, right)):
            trust = PARAMETERS.max_discovered_trust if right_count > 1 else PARAMETERS.single_noisy_trust
            trust = 1.0 if is_declared or (source and self._context.spec.detect.source) else trust
            fields: dict[str, object] = {"trust": trust, "is_noisy": True}
            fields["holds"] = strength >= PARAMETERS.min_weighted_strength
            if source:
                accuracies = dict(zip(source.sources.to_pylist(), source.accuracies.tolist(), strict=True))
                fields |= {"source_column_name": source.column_name, "source_accuracies": accuracies}
                probabilities = normalize_votes(pairs.groups, self._sum_votes(fd, pairs, source))
            else:
                probabilities = fd_scores.compute_noisy_posteriors(pairs)
            return _attach_scores(
                measured.model_copy(update=fields), pairs, fd_scores.score_votes(pairs, probabilities)
            )
        prior = PARAMETERS.declared_prior if is_declared else self._build_discovered_prior(fd, pairs)
        scores = fd_scores.score_violations(pairs, counts, right, prior)
        holds = not is_weak or (is_declared and _is_true_fd(pairs, scores, strength))
        row_pairs = self._clear_explained_errors(fd, pairs, scores)
        fd_scores.discount_changes(scores, pairs, row_pairs, right)
        return _attach_scores(measured.model_copy(update={"holds": holds}), pairs, scores)

    def _fit_rule(self, counts: FDCounts, conditions: tuple[str, ...], trust: float, rate: float) -> ScoredFD:
        pairs = self._repair_pairs(counts)
        is_violation = (pairs.minority_counts > 0) & to_mask(pc.is_in(pairs.left_keys[0], pa.array(conditions)))
        probabilities = 1.0 * is_violation
        if self._specializes_declared_fd(counts.fd):
            trust = 1.0
        else:
            probabilities *= fd_scores.compute_random_fractions(pairs, rate)
        scores = ViolationScores(probabilities, pairs.find_replacements(pairs.row_counts), np.ones(len(pairs)))
        self._clear_explained_errors(counts.fd, pairs, scores)
        measured = MeasuredFD(
            fd=counts.fd,
            is_declared=False,
            holds=True,
            strength=round(_measure_strength(pairs, counts), 4),
            violation_count=int(pairs.row_counts[is_violation].sum()),
            trust=round(min(trust, PARAMETERS.max_discovered_trust), 4),
            conditions=conditions,
        )
        return _attach_scores(measured, pairs, scores)

    def _clear_explained_errors(self, fd: FD, pairs: ContingencyTable, scores: ViolationScores) -> IntArray:
        """Update `scores`, and return the pair index of each sample row."""
        names = (*fd.left, fd.right)
        row_pairs = pairs.locate_rows([self.get_keys(name) for name in names])[2]
        other_columns = (
            factorize_array(self.get_keys(name))[0] for name in self._context.label_column_names if name not in names
        )
        fd_scores.clear_explained_errors(scores.error_probability, row_pairs, other_columns)
        return row_pairs

    def _repair_pairs(self, counts: FDCounts) -> ContingencyTable:
        """Apply the confident cell repairs to the pairs, and drop the confident errors that have no repair."""
        names, aliases = (*counts.fd.left, counts.fd.right), counts.pairs.column_names
        keys = [self._context.repair_keys(name, counts.pairs[i].combine_chunks()) for i, name in enumerate(names)]
        pairs = pa.table([*keys, counts.pairs["row_count"]], aliases)
        return ContingencyTable(pairs if pairs == counts.pairs else sum_counts([pairs.drop_null()], aliases[:-1]))

    def _build_discovered_prior(self, fd: FD, pairs: ContingencyTable) -> ViolationPrior:
        """A violation is more probably an error in a table that has typos."""
        is_sparse = pairs.count_rows_in_groups(3) < PARAMETERS.min_grouped_fraction * pairs.total_count
        is_weak = is_sparse or has_measurement_key(fd, self._context.state.column_by_name)
        return ViolationPrior(
            error_count=1 + PARAMETERS.errors_per_typo * self._typo_rate * pairs.total_count,
            exception_count=PARAMETERS.exceptions_per_column * len(fd.left),
            fd_probability=PARAMETERS.sparse_fd_probability if is_weak else 1.0,
        )

    def _sum_votes(self, fd: FD, pairs: ContingencyTable, source: SourceAccuracies) -> FloatArray:
        """Return the total source weight of each pair's rows. An unknown source has the median weight."""
        names, shards = [*fd.left, fd.right, source.column_name], self._table.shards
        weights, votes = np.rint(source.weights * FIXED_POINT_SCALE), np.zeros(len(pairs))
        for shard in (shards.read_shard(index, names) for index in range(len(shards))):
            *keys, source_keys = (self._context.repair_keys(name, convert_to_keys(shard[name])) for name in names)
            row_pairs, sources = pairs.locate_rows(keys)[2], find_indexes(source_keys, source.sources)
            row_weights = np.where(sources < 0, np.median(weights).round(), take_or_zero(weights, sources))
            votes += np.bincount(row_pairs[row_pairs >= 0], row_weights[row_pairs >= 0], len(pairs))
        return votes / FIXED_POINT_SCALE * compute_conformity(pairs.right_keys, pairs.row_counts)


def _attach_scores(measured: MeasuredFD, pairs: ContingencyTable, scores: ViolationScores) -> ScoredFD:
    """Multiply `scores` by the FD's trust, and complete `measured`."""
    is_exception = scores.error_probability < MIN_ISSUE_PROBABILITY
    scores = scores._replace(error_probability=scores.error_probability * measured.trust)
    fields = {
        "exception_count": min(int(pairs.minority_counts[is_exception].sum()), measured.violation_count),
        "error_rate": round(
            float(scores.error_probability @ pairs.row_counts) / max(pairs.count_rows_in_groups(2), 1), 6
        ),
    }
    columns = [*pairs.table.columns, *(values.round(6) for values in scores)]
    table = pa.table(columns, [*pairs.table.column_names, *scores._fields])
    return measured.model_copy(update=fields), table if measured.holds else None


def _set_error_odds(measured: MeasuredFD, odds: Mapping[str, float]) -> MeasuredFD:
    names = (*measured.fd.left, measured.fd.right)
    limit = PARAMETERS.max_learned_odds * min(odds[name] for name in names)
    return measured.model_copy(update={"error_odds": {name: round(min(odds[name], limit), 4) for name in names}})


def _measure_strength(pairs: ContingencyTable, counts: FDCounts) -> float:
    agreement = measure_agreement(pairs.groups, pairs.values, pairs.row_counts)
    if omitted_count := counts.omitted_row_count:
        row_count = pairs.count_rows_in_groups(2)
        within_group = (agreement.within_group * row_count + omitted_count) / (row_count + omitted_count)
        agreement = agreement._replace(within_group=within_group)
    return agreement.strength


def _is_true_fd(pairs: ContingencyTable, scores: ViolationScores, strength: float) -> bool:
    """Return whether errors explain the low `strength`, which happens in a small table or at a high error rate."""
    violation_count = pairs.minority_counts.sum()
    unexplained_count = violation_count - (scores.error_probability * scores.replacement_probability) @ pairs.row_counts
    is_explained = unexplained_count <= PARAMETERS.max_unexplained_fraction * violation_count
    is_strong = strength >= PARAMETERS.min_declared_strength or violation_count <= 1
    return bool(not violation_count or (is_explained and is_strong))
