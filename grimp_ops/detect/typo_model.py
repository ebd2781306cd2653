"""The mixture model of typos: a rare near-duplicate is either a typo of a frequent value, or a valid value.

Typos occur in proportion to the count of their correction, and seldom repeat. Valid values follow the column's own
distribution of counts and similarities. Expectation-maximization (EM) fits both components to the whole table,
with a rate for each error channel. A real word is valid unless the table has other typos.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, ValueCounts
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import build_corrections
from grimp_ops.detect.issues import (
    MIN_ISSUE_PROBABILITY,
    build_issue_table,
    format_evidence,
)
from grimp_ops.detect.typo_candidates import SimilarityClass, find_candidate_pairs
from grimp_ops.statistics.edit_model import TEXT_EDITS, EditType, compute_log_repeat_probability
from grimp_ops.statistics.grouping import find_group_argmax, sum_by_group
from grimp_ops.statistics.lexicon import compute_word_ratio, is_word

MIN_LOG_PROBABILITY = -600  # its exponential does not underflow

type ModelInputs = tuple[ValueCounts, BoolArray, BoolArray]  # the values, the known errors, the known valid values


@dataclass(frozen=True)
class TypoParameters:
    """All values are heuristics, tuned on the benchmark tables. A prior weight is a number of pseudo-observations."""

    iteration_count: int = 12
    pooled_iteration_count: int = 6  # in which no column's typo rate is below the table's
    initial_typo_rate: float = 0.002  # for each cell
    rare_count_ratio: int = 20  # of a correction to a value that is initialized as a typo
    frequent_fraction: float = 0.02  # of the cells, for a frequent value in a small column
    similar_value_rates: tuple[float, ...] = (
        0.5,
        0.03,
        0.01,
    )  # similar valid values for each value, by SimilarityClass
    similar_value_prior_weight: int = 10
    edit_type_prior_weight: int = 20
    non_ascii_prior_weight: float = 0.2  # of an inserted character; that of an ASCII character is 1
    conclusive_typo_count: int = 15  # non-minor typos that show that the table has typos
    max_counted_copies: int = 4  # cells of one non-word that count toward conclusive_typo_count
    min_typo_presence: float = 0.002  # probability that the table has typos
    dispersion: float = 10.0  # of the count of one typo
    copied_fraction: float = 0.1  # of the typos, which are copied to further rows
    copy_exponents: tuple[int, int] = (3, 2)  # of the power law of a typo's copies: in general, and for a non-word
    max_confidence: float = 0.999
    unseen_weights: tuple[int, int] = (2, 15)  # of a correction that is not in the table: without, with a digit change
    real_word_rate: float = 0.5  # valid values that are similar to one value, and as frequent in the lexicon
    min_real_word_ratio: float = 0.005  # see compute_word_ratio; a rarer word may be a common misspelling
    min_scored_log_odds: float = -4.0  # of a typo, from which the lexicon is consulted
    min_misspelling_count: int = 3  # distinct non-words in a column, from which recurring ones start as typos


PARAMETERS = TypoParameters()


class ErrorChannel(NamedTuple):
    """The estimates that all columns of a table share."""

    edit_type_counts: FloatArray  # cells by EditType, with the prior's pseudo-counts
    code_points: IntArray  # of the inserted characters, ascending
    character_probabilities: FloatArray  # by code_points
    typo_presence: float  # the probability that the table has typos


class ColumnTypoModel:
    """The EM state of one column. `is_error` and `is_valid` mark the `values` whose status is known."""

    def __init__(
        self,
        column_name: str,
        values: ValueCounts,
        is_error: BoolArray,
        is_valid: BoolArray,
        budget_fraction: float,
    ) -> None:
        self.name, self.values, self.is_error = column_name, values, is_error
        self.pairs = pairs = find_candidate_pairs(values, is_error, is_valid, budget_fraction)
        self.typos, self.corrections, counts = pairs.typo_indexes, pairs.correction_indexes, values.counts
        self.edit_types = np.array([edit.edit_type for edit in pairs.edits], int)
        self.log_position_counts = np.array([edit.log_position_count for edit in pairs.edits])
        insertions = [(index, ord(c)) for index, edit in enumerate(pairs.edits) for c in edit.inserted_characters]
        self.insertion_pairs, self.code_points = np.array(insertions, int).reshape(-1, 2).T
        # Rare single edits start as typos. Otherwise many typos would support each other as similar valid values.
        is_rare = counts[self.typos] * PARAMETERS.rare_count_ratio <= counts[self.corrections]
        self._texts: list[str] = values.texts.to_pylist()
        self.word_ratios = np.full(len(self.typos), np.nan)  # NaN until the lexicon is consulted
        is_single = self.edit_types < EditType.MULTIPLE_SUBSTITUTIONS
        is_simple = is_single | (self.edit_types == EditType.TRUNCATION)
        self._score_words(is_simple)
        self.is_misspelling = self._match_misspellings(is_simple & ~self.is_real_word & ~pairs.is_minor_edit)
        self.copy_exponents = np.take(PARAMETERS.copy_exponents, self._sum_by_typo(1.0 * self.is_misspelling) > 0)
        is_initial = (is_rare & is_single & ~self.is_real_word) | self.is_misspelling
        self.pair_weights = 1.0 * is_initial  # P(pair | typo)
        self.typo_probabilities = 1.0 * (self._sum_by_typo(self.pair_weights) > 0)
        self.expected_counts = np.zeros(len(values))
        min_frequent_count = min(PARAMETERS.rare_count_ratio, max(PARAMETERS.frequent_fraction * values.cell_count, 5))
        self.is_frequent = counts >= min_frequent_count
        self.frequent_cell_count = float(counts[self.is_frequent & ~is_error].sum())
        self.may_be_copied = self._sum_by_typo(1.0 * (is_rare | self.is_misspelling)) > 0
        self.may_be_copied[self.typos[pairs.similarity_classes == SimilarityClass.DIGITS_DIFFER]] = False

    @property
    def responsibilities(self) -> FloatArray:
        return self.typo_probabilities[self.typos] * self.pair_weights

    @property
    def is_real_word(self) -> BoolArray:
        return self.word_ratios >= PARAMETERS.min_real_word_ratio

    def count_typo_cells(self) -> float:
        """Count the typos of frequent values only: near a rare value, counts do not separate the two components."""
        return float((self.responsibilities * self.is_frequent[self.corrections]) @ self.values.counts[self.typos])

    def update_posteriors(self, typo_rate: float, channel: ErrorChannel) -> None:
        pairs, counts, valid = self.pairs, self.values.counts, 1 - self.typo_probabilities
        if not len(self.typos):
            return
        log_edit = np.log(self._estimate_edit_types(channel)) - self.log_position_counts
        # The first character is also lost by a deletion at a random index.
        log_deletion = np.log(channel.edit_type_counts[EditType.DELETION] / channel.edit_type_counts.sum())
        log_deletion -= np.log(pc.utf8_length(self.values.texts).to_numpy()[self.corrections])
        log_edit = np.where(self.edit_types == EditType.FIRST_DELETION, np.maximum(log_edit, log_deletion), log_edit)
        log_edit += np.bincount(self.insertion_pairs, np.log(self._estimate_insertions(channel)), len(self.typos))
        expected = _exponentiate(log_edit) * typo_rate * (counts * valid.clip(0.01))[self.corrections]
        expected *= np.where(pairs.is_minor_edit & ~self.is_error[self.typos], channel.typo_presence, 1)
        self.expected_counts = self._sum_by_typo(expected)
        self.pair_weights = expected / self.expected_counts[self.typos]
        similar_rates = self._estimate_similar_value_rates(valid) * ~self.is_error[self.typos]
        as_derived = self._sum_by_typo(similar_rates * _exponentiate(pairs.log_derived_probability))
        typos, first_pairs = np.unique(self.typos, return_index=True)
        as_new = valid.sum() * _exponentiate(pairs.log_new_probability[first_pairs])
        as_valid = as_derived[typos] + as_new
        copied_rates = self.may_be_copied[typos] * PARAMETERS.copied_fraction * channel.typo_presence**2
        log_typo = _score_typo_counts(
            counts[typos], self.expected_counts[typos], copied_rates, self.copy_exponents[typos]
        )
        log_odds = log_typo - self._score_valid_counts(valid, typos)
        self._score_words(np.isin(self.typos, typos[log_odds - np.log(as_valid) > PARAMETERS.min_scored_log_odds]))
        word_rates = np.nan_to_num(self.word_ratios) / np.where(self.is_real_word, channel.typo_presence, 1)
        as_word = PARAMETERS.real_word_rate * self._sum_by_typo(word_rates * self.pair_weights)
        self.typo_probabilities[typos] = expit(log_odds - np.log(as_valid + as_word[typos]))

    def list_corrections(self) -> pa.Table:
        counts, valid = self.values.counts, 1 - self.typo_probabilities
        best = find_group_argmax(self.typos, self.pair_weights)
        typos, corrections = self.typos[best], self.corrections[best]
        # A value that is far more frequent than its expected typo count is valid in some of its rows.
        typo_fraction = np.where(self.may_be_copied[typos], 1, (1.5 * self.expected_counts[typos] + 5) / counts[typos])
        confidence = self.typo_probabilities[typos] * np.minimum(PARAMETERS.max_confidence, typo_fraction)
        # The more values occur once, the more probable it is that the correct value is not in the table.
        unseen_count = valid[(counts == 1) & ~self.is_error].sum() / max(valid.sum(), 1)
        unseen_count *= np.take(PARAMETERS.unseen_weights, self.pairs.changes_digits[best].astype(int))
        support = self.pair_weights[best] * counts[corrections] / (counts[corrections] + unseen_count)
        evidence = format_evidence("a near-duplicate of a value in ", counts[corrections], " rows")
        fixes = self.values.texts.take(corrections)
        issues = build_issue_table(
            typos, self.name, IssueHandling.SUSPECT, IssueReason.TYPO, confidence, evidence, fixes, support
        )
        return build_corrections(issues.filter(confidence >= MIN_ISSUE_PROBABILITY), self.values.texts)

    def _sum_by_typo(self, weights: FloatArray) -> FloatArray:
        return sum_by_group(self.typos, weights, len(self.values))

    def _score_words(self, is_selected: BoolArray) -> None:
        for index in np.flatnonzero(is_selected & np.isnan(self.word_ratios) & ~self.is_error[self.typos]):
            typo, correction = self._texts[self.typos[index]], self._texts[self.corrections[index]]
            self.word_ratios[index] = compute_word_ratio(typo, correction)

    def _match_misspellings(self, is_non_word: BoolArray) -> BoolArray:
        """Return the pairs of a non-word and a word, if the column has several."""
        is_match = is_non_word.copy()
        is_match[is_non_word] = [is_word(self._texts[index]) for index in self.corrections[is_non_word]]
        return is_match & (len(np.unique(self.typos[is_match])) >= PARAMETERS.min_misspelling_count)

    def _estimate_edit_types(self, channel: ErrorChannel) -> FloatArray:
        """Return the leave-one-out probability of each pair's edit type in the column, with the table's as the prior.

        Pairs that differ only in digits have the table's, because many valid codes would support each other.
        """
        weights, weight = self.responsibilities * self.values.counts[self.typos], PARAMETERS.edit_type_prior_weight
        table_counts = channel.edit_type_counts[self.edit_types] - weights
        prior = table_counts.clip(1e-3) / (channel.edit_type_counts.sum() - weights).clip(weight)
        digits_differ = self.pairs.similarity_classes == SimilarityClass.DIGITS_DIFFER
        counts = np.bincount(self.edit_types, weights)[self.edit_types] - weights
        return np.where(digits_differ, prior, (counts.clip(0) + weight * prior) / (weights.sum() - weights + weight))

    def _estimate_insertions(self, channel: ErrorChannel) -> FloatArray:
        """Return the leave-one-out probability of each inserted character, with the table's as the prior."""
        prior = channel.character_probabilities[np.searchsorted(channel.code_points, self.code_points)]
        weights = (self.responsibilities * np.minimum(self.values.counts[self.typos], 3))[self.insertion_pairs]
        _, characters = np.unique(self.code_points, return_inverse=True)
        _, by_typo = np.unique(self.typos[self.insertion_pairs] * 2**21 + self.code_points, return_inverse=True)
        others = np.bincount(characters, weights)[characters] - np.bincount(by_typo, weights)[by_typo]
        return (others.clip(0) + TEXT_EDITS.alphabet_size * prior) / (weights.sum() + TEXT_EDITS.alphabet_size)

    def _estimate_similar_value_rates(self, valid: FloatArray) -> FloatArray:
        """Return, for each pair, the leave-one-out number of similar valid values of its class for each value."""
        weights, classes = valid[self.typos] * self.pair_weights, self.pairs.similarity_classes
        strata = classes + len(SimilarityClass) * (self.edit_types >= EditType.MULTIPLE_SUBSTITUTIONS)
        others = np.bincount(strata, weights)[strata] - weights
        # The search covers the frequent values fully, and the rare ones in part.
        searched_count = (valid * (self.values.counts / 10).clip(max=1))[self.values.counts >= 3].sum()
        weight = PARAMETERS.similar_value_prior_weight
        return (others + weight * np.take(PARAMETERS.similar_value_rates, classes)) / (searched_count + weight)

    def _score_valid_counts(self, valid: FloatArray, typos: IntArray) -> FloatArray:
        """Return the leave-one-out log probability that a valid value has the count of each of `typos`."""
        log2_bins = np.log2(self.values.counts).astype(int)
        histogram = np.bincount(log2_bins, valid)
        others = histogram[log2_bins[typos]] - valid[typos] + 2 / len(histogram)
        return np.log(others / (histogram.sum() - valid[typos] + 2)) - log2_bins[typos] * np.log(2)


def fit_typo_models(models: Sequence[ColumnTypoModel]) -> None:
    """Fit the `models` of one table together."""
    if not models:
        return
    code_points = np.unique(np.concatenate([model.code_points for model in models]))
    row_count = max(10, *(model.values.cell_count for model in models))
    cell_count = max(sum(model.frequent_cell_count for model in models), row_count)
    for iteration in range(PARAMETERS.iteration_count):
        channel = _estimate_channel(models, code_points)
        pooled_rate = sum(model.count_typo_cells() for model in models) / cell_count
        pooled_rate = max(pooled_rate, 0.5 / row_count, 0 if iteration else PARAMETERS.initial_typo_rate)
        min_rate = pooled_rate if iteration < PARAMETERS.pooled_iteration_count else 0
        for model in models:
            rate = (model.count_typo_cells() + 2) / (model.frequent_cell_count + 2 / pooled_rate)  # a gamma prior
            model.update_posteriors(max(rate, min_rate), channel)


def _estimate_channel(models: Sequence[ColumnTypoModel], code_points: IntArray) -> ErrorChannel:
    edit_counts = PARAMETERS.edit_type_prior_weight * np.array(TEXT_EDITS.edit_type_priors)
    character_counts, typo_count = np.zeros(len(code_points)), 0.0
    for model in models:
        weights, characters = model.responsibilities, np.searchsorted(code_points, model.code_points)
        edit_counts += np.bincount(model.edit_types, weights * model.values.counts[model.typos], len(EditType))
        character_counts += np.bincount(characters, weights[model.insertion_pairs], len(code_points))
        is_clear = (~model.pairs.is_minor_edit & ~model.is_real_word) | model.is_error[model.typos]
        copy_counts = np.minimum(model.values.counts[model.typos], PARAMETERS.max_counted_copies)
        typo_count += (weights * np.where(model.is_misspelling, copy_counts, 1))[is_clear].sum()
    prior = np.where(code_points < 128, 1, PARAMETERS.non_ascii_prior_weight)
    character_probabilities = (character_counts + prior) / (character_counts.sum() + TEXT_EDITS.alphabet_size)
    presence = np.clip((typo_count - 1) / PARAMETERS.conclusive_typo_count, PARAMETERS.min_typo_presence, 1)
    return ErrorChannel(edit_counts, code_points, character_probabilities, float(presence))


def _score_typo_counts(
    counts: IntArray, expected_counts: FloatArray, copied_rates: FloatArray, copy_exponents: IntArray
) -> FloatArray:
    """Return the log probability that a typo occurs `counts` times: independently, or once and then copied."""
    log_independent = compute_log_repeat_probability(counts, expected_counts, PARAMETERS.dispersion)
    log_copied = np.log(np.minimum(expected_counts, 1) * copied_rates + 1e-300) - copy_exponents * np.log(counts)
    return np.where(copied_rates > 0, np.logaddexp(log_independent, log_copied), log_independent)


def _exponentiate(log_probabilities: FloatArray) -> FloatArray:
    return np.exp(np.maximum(log_probabilities, MIN_LOG_PROBABILITY))
