"""Rules that predict where null is the right value: a house without a garage has no garage type.

Holdout cells cannot show this, because they all have a value.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
import pandas as pd
from scipy.special import rel_entr

from grimp_ops.data.arrays import BoolArray, IntArray
from grimp_ops.graph.neighbor_counts import NeighborStatistics
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, find_id_indexes
from grimp_ops.model.base import Record, StoredArray
from grimp_ops.model.encoding import RARE_VALUE_TOKEN, ColumnEncoder
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind

type Conditions = tuple[tuple[int, int], ...]  # pairs of a column index and a key


@dataclass(frozen=True)
class MissingnessParameters:
    """Limits on counts bound the run time. The other values are heuristics, tuned on the benchmark tables."""

    round_count: int = 5
    max_precondition_count: int = 2
    significance_margin: float = 4  # nats of log-likelihood ratio, above the Bonferroni correction
    min_null_rate: float = 0.5  # of the rows that meet a condition on the best column
    min_rare_null_rate: float = 0.2  # the same, if the following holds too
    min_null_rate_ratio: float = 4  # to the null rate of the other rows: three of four such nulls are then true
    certain_null_rate: float = 0.9  # for a condition on any column
    min_explained_fraction: float = 0.5  # of a column's nulls, for its rules to have predictors
    min_predictor_coverage_ratio: float = 0.9  # of the nulls that a predictor explains, to those of the best one
    min_regular_coverage_ratio: float = 0.98  # of the nulls that one column explains, to those that all rules do
    # A column looks optional from these fractions of nulls that no rule explains.
    optional_null_fraction: float = 0.25
    optional_identifier_null_fraction: float = 0.05
    gappy_table_ratio: float = 1 / 3  # unless the median of the other columns has this ratio of its null fraction
    # Beside true nulls, the nulls that meet no rule look lost from these fractions in the column or the median column.
    min_lost_fraction: float = 0.05
    min_median_lost_fraction: float = 0.005
    min_one_to_one_fraction: float = 0.98  # of the rows with both values, that agree with their value's first row
    min_one_to_one_rows_per_value: float = 2
    # The count of all-null groups is significant above: ratio x expected + sigmas x sqrt(expected) + margin.
    cluster_ratio: float = 1.2
    cluster_sigmas: float = 5
    cluster_margin: float = 3


PARAMETERS = MissingnessParameters()
_MAX_ONE_TO_ONE_ROW_COUNT = 5000  # bounds the run time
_IDENTIFIER_NAME = re.compile(r"(?:^|[\W_])(?i:id|key|fk|ref|code|no|nr|uuid|guid|by)$|[a-z](?:Id|ID|Key|Code|By)$")


class NullRule(Record):
    """The target is null where the column `column_index` has one of `keys`, and all `preconditions` hold."""

    column_index: int
    keys: StoredArray
    preconditions: Conditions
    has_exceptions: bool = False  # the target has a value in a good part of these rows

    @property
    def tests_observed_values(self) -> bool:
        """False for a rule that needs another null."""
        return bool(self.keys.any()) and all(key for _, key in self.preconditions)


class MissingnessModel(Record):
    """The pattern of one column's nulls."""

    null_fraction: float = 0.0  # of the rows whose observed values predict no null; in format 1, of all rows
    unexplained_fraction: float = 1.0  # of nulls in the rows that meet no rule; unknown in format 1
    rules: tuple[NullRule, ...] = ()
    is_irregular: bool = False  # observed values predict nulls, but no single column predicts them without exceptions
    is_clustered: bool = False  # the groups of a homogeneous lookup tend to be null as a whole
    # The columns whose rules explain most of the nulls. A null is also kept where all of them are null.
    predictor_indexes: tuple[int, ...] = ()
    one_to_one_indexes: tuple[int, ...] = ()  # columns that hold the same information, as a code and its label do

    @property
    def has_true_nulls(self) -> bool:
        return any(rule.tests_observed_values for rule in self.rules)

    def find_causes(self, matrix: NodeIds, encoders: Sequence[ColumnEncoder]) -> tuple[IntArray, BoolArray]:
        """Return for each row the index of a column that predicts a null, or -1, and whether that is certain.

        It is certain if the cause is observed values, and no FD or formula was observed in rows with those values.
        """
        causes, is_certain = np.full(matrix.shape[1], -1), np.zeros(matrix.shape[1], bool)
        has_certain_rule = False
        for rule in reversed(self.rules):
            keys = _compute_keys(matrix[rule.column_index], encoders[rule.column_index])
            is_match = find_id_indexes(rule.keys, keys) >= 0
            for index, key in rule.preconditions:
                is_match &= _compute_keys(matrix[index], encoders[index]) == np.uint64(key)
            causes[is_match] = rule.column_index
            if not rule.has_exceptions and rule.tests_observed_values:
                is_certain |= is_match & (keys != NO_NODE)
                has_certain_rule = True
        if self.predictor_indexes:
            is_unchecked = ~matrix[list(self.predictor_indexes)].any(0)
            causes[is_unchecked & (causes < 0)] = self.predictor_indexes[0]
            is_certain |= is_unchecked & has_certain_rule
        return causes, is_certain


def describe_optional_column(
    index: int, column: ColumnProfile, encoders: Sequence[ColumnEncoder], models: Sequence[MissingnessModel]
) -> str | None:
    """Return why the column `index` looks optional, or None if its nulls look like lost values."""
    if encoders[index].distinct_count == 1:
        return "the column has only one value, like a tick box"
    is_identifier = column.kind is Kind.CODE or _IDENTIFIER_NAME.search(column.name)
    limit = PARAMETERS.optional_identifier_null_fraction if is_identifier else PARAMETERS.optional_null_fraction
    others = [model.null_fraction for i, model in enumerate(models) if i != index and encoders[i].distinct_count]
    fraction = models[index].null_fraction
    if fraction <= limit or median_low(others or [0]) >= PARAMETERS.gappy_table_ratio * fraction:
        return None
    return f"{fraction:.0%} of the {'identifier' if is_identifier else 'column'} is empty"


def has_only_true_nulls(index: int, encoders: Sequence[ColumnEncoder], models: Sequence[MissingnessModel]) -> bool:
    """Return whether the column `index` has irregular true nulls, and no evidence of lost values, nor has the table.

    Its few other nulls are then probably true too, in groups that are too small for a significant rule.
    """
    fractions = [m.unexplained_fraction for m, e in zip(models, encoders, strict=True) if e.distinct_count > 1]
    return (
        models[index].is_irregular
        and models[index].unexplained_fraction < PARAMETERS.min_lost_fraction
        and median_low(fractions or [0]) < PARAMETERS.min_median_lost_fraction
    )


def has_clustered_nulls(
    neighbors: NeighborStatistics, is_null_evidence: BoolArray, is_null: BoolArray, copy_counts: IntArray
) -> bool:
    """Return whether the groups of null cells are all null significantly more often than at random."""
    if not is_null_evidence.any():
        return False
    other_counts = ((neighbors.support + neighbors.null_count) / copy_counts - 1)[is_null_evidence][:, is_null]
    observed = ((neighbors.support == 0)[is_null_evidence][:, is_null] & (other_counts > 0)).sum(1)
    expected = (is_null.mean() ** other_counts.clip(1) * (other_counts > 0)).sum(1)
    threshold = PARAMETERS.cluster_ratio * expected + PARAMETERS.cluster_sigmas * np.sqrt(expected)
    return bool((observed > threshold + PARAMETERS.cluster_margin).any())


def fit_missingness(
    matrix: NodeIds, encoders: Sequence[ColumnEncoder], is_clustered: Sequence[bool]
) -> list[MissingnessModel]:
    matrix = matrix[:, matrix.any(0)]
    search = NullRuleSearch(matrix, encoders)
    models = []
    for index, encoder in enumerate(encoders):
        is_null = matrix[index] == NO_NODE
        is_partly_null = encoder.distinct_count and is_null.any()
        model = MissingnessModel(is_clustered=is_clustered[index], unexplained_fraction=0)
        if is_partly_null:
            rules = tuple(search.find_rules(index, np.arange(len(is_null)), ()))
            predictor_indexes = _select_predictors(rules, matrix[:, is_null], encoders) if rules else ()
            model = model.model_copy(update={"rules": rules, "predictor_indexes": predictor_indexes})
            causes, is_certain = model.find_causes(matrix, encoders)
            # Only observed values explain a null: columns that are null together may all be optional.
            null_fraction = float(is_null[~is_certain].sum() / max((~is_certain).sum(), 1))
            is_sparse = null_fraction > PARAMETERS.optional_identifier_null_fraction
            one_to_one_indexes = _find_one_to_one_columns(matrix, encoders, index) if is_sparse else ()
            update = {
                "null_fraction": null_fraction,
                "unexplained_fraction": float(is_null[causes < 0].sum() / max((causes < 0).sum(), 1)),
                "is_irregular": model.has_true_nulls and _is_irregular(rules, matrix[:, is_null], encoders),
                "one_to_one_indexes": one_to_one_indexes,
            }
            model = model.model_copy(update=update)
        models.append(model)
    return models


def _select_predictors(
    rules: Sequence[NullRule], null_rows: NodeIds, encoders: Sequence[ColumnEncoder]
) -> tuple[int, ...]:
    """Return the columns that alone explain nearly as many of `null_rows` as the best one, if `rules` explain most."""
    if _compute_coverage(rules, null_rows, encoders) <= PARAMETERS.min_explained_fraction:
        return ()
    coverages = _compute_column_coverages(rules, null_rows, encoders)
    min_coverage = PARAMETERS.min_predictor_coverage_ratio * max(coverages.values())
    return tuple(index for index, coverage in coverages.items() if coverage >= min_coverage)


def _is_irregular(rules: Sequence[NullRule], null_rows: NodeIds, encoders: Sequence[ColumnEncoder]) -> bool:
    """Return whether no column's rules without exceptions explain nearly all that `rules` explain of `null_rows`."""
    exact_rules = [rule for rule in rules if rule.tests_observed_values and not rule.has_exceptions]
    coverage = max(_compute_column_coverages(exact_rules, null_rows, encoders).values(), default=0)
    return coverage < PARAMETERS.min_regular_coverage_ratio * _compute_coverage(rules, null_rows, encoders)


def _compute_coverage(rules: Iterable[NullRule], null_rows: NodeIds, encoders: Sequence[ColumnEncoder]) -> float:
    return float((MissingnessModel(rules=tuple(rules)).find_causes(null_rows, encoders)[0] >= 0).mean())


def _compute_column_coverages(
    rules: Sequence[NullRule], null_rows: NodeIds, encoders: Sequence[ColumnEncoder]
) -> dict[int, float]:
    """Return by column index the fraction of `null_rows` that the rules on that column explain."""
    return {
        index: _compute_coverage((rule for rule in rules if rule.column_index == index), null_rows, encoders)
        for index in dict.fromkeys(rule.column_index for rule in rules)
    }


def _find_one_to_one_columns(matrix: NodeIds, encoders: Sequence[ColumnEncoder], target: int) -> tuple[int, ...]:
    distinct_count, indexes = encoders[target].distinct_count, []
    if not 1 < distinct_count <= encoders[target].observed_count / PARAMETERS.min_one_to_one_rows_per_value:
        return ()
    for index, encoder in enumerate(encoders):
        if index != target and distinct_count / 2 < encoder.distinct_count < distinct_count * 2:
            pair = matrix[[target, index]]
            left, right = pair[:, pair.all(0)][:, :_MAX_ONE_TO_ONE_ROW_COUNT]
            if len(left) and _is_determined(left, right) and _is_determined(right, left):
                indexes.append(index)
    return tuple(indexes)


def _is_determined(left: NodeIds, right: NodeIds) -> bool:
    """Return whether nearly all rows that repeat a value of `left` repeat its first row's value of `right`."""
    _, first_rows, indexes = np.unique(left, return_index=True, return_inverse=True)
    repeat_count, violation_count = len(left) - len(first_rows), (right != right[first_rows][indexes]).sum()
    return bool(violation_count < (1 - PARAMETERS.min_one_to_one_fraction) * repeat_count)


def _compute_keys(ids: NodeIds, encoder: ColumnEncoder) -> NodeIds:
    """A cell's key is its id, or its class plus one if it is a rare number. NO_NODE is a key too."""
    if not encoder.scaler:
        return ids
    class_keys = encoder.encode_labels(ids)[0].astype(np.uint64) + np.uint64(1)
    return np.where(encoder.encode_tokens(ids) == RARE_VALUE_TOKEN, class_keys, ids)


class NullRuleSearch:
    """Sequential covering: take the conditions that predict a null, remove their rows, and repeat."""

    def __init__(self, matrix: NodeIds, encoders: Sequence[ColumnEncoder]) -> None:
        self._is_null = matrix == NO_NODE
        factorized = (pd.factorize(_compute_keys(ids, encoder)) for ids, encoder in zip(matrix, encoders, strict=True))
        codes, keys = zip(*factorized, strict=True)
        sizes = [len(column_keys) for column_keys in keys]
        self._conditions = np.stack(codes, 1) + (np.cumsum(sizes) - sizes)  # rows x columns
        self._columns, self._keys = np.repeat(np.arange(len(keys)), sizes), np.concatenate(keys)  # by condition
        self._row_counts = self._count_conditions(slice(None))
        self._min_evidence = np.log(1 + (self._row_counts > 2).sum()) + PARAMETERS.significance_margin

    def find_rules(self, target: int, rows: IntArray, preconditions: Conditions) -> Iterator[NullRule]:
        """Yield the rules for the column `target` within `rows`, which are the rows that meet `preconditions`."""
        row_counts = self._count_conditions(rows) if preconditions else self._row_counts.copy()
        null_counts = self._count_conditions(rows[self._is_null[target, rows]])
        for _ in range(PARAMETERS.round_count):
            base_rate = self._is_null[target, rows].mean() if len(rows) else 0
            found = np.flatnonzero((null_counts > np.maximum(base_rate * row_counts, 1)) & (self._columns != target))
            rates = null_counts[found] / row_counts[found]
            evidence = row_counts[found] * (rel_entr(rates, base_rate) + rel_entr(1 - rates, 1 - base_rate))
            is_significant = evidence > self._min_evidence
            if not is_significant.any():
                return
            found, rates, evidence = found[is_significant], rates[is_significant], evidence[is_significant]
            other_rates = (base_rate * len(rows) - null_counts[found]) / (len(rows) - row_counts[found]).clip(1)
            min_rates = np.maximum(PARAMETERS.min_rare_null_rate, PARAMETERS.min_null_rate_ratio * other_rates)
            is_predictive = rates > np.minimum(PARAMETERS.min_null_rate, min_rates)
            if is_predictive.any():
                best_column = np.bincount(self._columns[found], evidence * is_predictive).argmax()
                is_best = is_predictive & (self._columns[found] == best_column)
                selected = found[(rates > PARAMETERS.certain_null_rate) | is_best]
                has_exceptions = null_counts[selected] <= PARAMETERS.certain_null_rate * row_counts[selected]
                groups = set(zip(self._columns[selected].tolist(), has_exceptions.tolist(), strict=True))
                for index, is_partial in sorted(groups, key=lambda group: (group[0] != best_column, group)):
                    keys = self._keys[selected[(self._columns[selected] == index) & (has_exceptions == is_partial)]]
                    yield NullRule(
                        column_index=index, keys=keys, preconditions=preconditions, has_exceptions=is_partial
                    )
                is_covered = self._match_rows(rows, selected)
            else:
                selected = found[[evidence.argmax()]]
                is_covered = self._match_rows(rows, selected)
                if len(preconditions) < PARAMETERS.max_precondition_count:
                    condition = (int(self._columns[selected[0]]), int(self._keys[selected[0]]))
                    yield from self.find_rules(target, rows[is_covered], (*preconditions, condition))
            covered_rows, rows = rows[is_covered], rows[~is_covered]
            row_counts -= self._count_conditions(covered_rows)
            null_counts -= self._count_conditions(covered_rows[self._is_null[target, covered_rows]])

    def _count_conditions(self, rows: IntArray | slice) -> IntArray:
        return np.bincount(self._conditions[rows].ravel(), minlength=len(self._keys))

    def _match_rows(self, rows: IntArray, conditions: IntArray) -> BoolArray:
        """Return which of `rows` meet any of `conditions`."""
        is_selected = np.zeros(len(self._keys), bool)
        is_selected[conditions] = True
        return is_selected[self._conditions[np.ix_(rows, np.unique(self._columns[conditions]))]].any(1)
