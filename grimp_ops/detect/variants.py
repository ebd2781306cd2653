"""Detects variants of one value: in whitespace, Unicode form, invisible characters, case or final punctuation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import FloatArray, IntArray, ValueCounts, factorize_array, to_mask, to_text
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.base import ColumnBatch, DetectionContext, Detector, FitTable, build_corrections
from grimp_ops.detect.issues import build_issue_table, format_evidence
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind
from grimp_ops.statistics.edit_model import INVISIBLE_PATTERN, normalize_rendering
from grimp_ops.statistics.grouping import find_group_argmax, sum_by_group

PADDING_PATTERN = r"^\s|\s$"
FINAL_PUNCTUATION_PATTERN = r"([^\d[:punct:]\s]{3})[.,;]$"


@dataclass(frozen=True)
class VariantParameters:
    """All values are heuristics."""

    confidence: float = 0.98
    frequent_confidence: float = 0.85  # for a visible variant that is neither rare nor one of many
    significant_case_confidence: float = 0.45  # for a short code in a column of mixed case, such as "MW" and "mW"
    flagged_confidence: float = 0.5
    max_padded_fraction: float = 0.05  # of a free-text column, below which padding is flagged
    unpadded_weight: int = 9  # a padded variant is canonical only if it is this many times as frequent
    max_short_length: int = 3  # characters
    min_uniform_case_fraction: float = 0.9  # of the cells, in the most frequent case style
    min_common_style_fraction: float = 0.1  # of the canonical values; a variant in their case style is not rare
    rare_count_ratio: int = 9  # of a canonical value to its rare variant
    min_systematic_fraction: float = 0.25  # of the canonical values, which have a visible variant
    # Variants are repaired if the column meets one of these limits: (cells for each value, distinct values).
    cardinality_limits: tuple[tuple[int, int], ...] = ((2, 50), (10, 1000))


PARAMETERS = VariantParameters()


class VariantDetector(Detector[list[str], ColumnBatch]):
    """The state names the free-text columns in which padding is rare. The table `variants` has the corrections."""

    stage = "cell"
    state_type = list[str]

    def fit_state(self, table: FitTable, context: DetectionContext) -> list[str]:
        corrections, unpadded_names = [], []
        for column in context.checked_text_columns if context.spec.detect.formats else ():
            if not column.is_continuous:
                values, _ = table.count_unresolved_values(column, context)
                corrections.append(build_corrections(_find_variants(values, column), values.texts))
            if column.kind == Kind.TEXT:
                values = ValueCounts.from_texts(to_text(table.get_sample_batch(column, context.spec).array))
                if values.compute_match_fraction(PADDING_PATTERN) < PARAMETERS.max_padded_fraction:
                    unpadded_names.append(column.name)
        context.store_corrections("variants", corrections)
        return unpadded_names

    def detect_issues(self, batch: ColumnBatch, state: list[str], context: DetectionContext) -> Iterator[pa.Table]:
        if batch.column.name in state:
            rows = np.flatnonzero(to_mask(pc.not_equal(pc.utf8_trim_whitespace(batch.array), batch.array)))
            confidence, evidence = PARAMETERS.flagged_confidence, "leading or trailing whitespace"
            yield build_issue_table(
                rows, batch.column.name, IssueHandling.FLAG, IssueReason.VARIANT, confidence, evidence
            )
        yield from context.look_up_corrections("variants", batch)


def _find_variants(values: ValueCounts, column: ColumnProfile) -> pa.Table:
    """Return issues whose `row` is an index into `values`. Only a column of low cardinality gets repairs."""
    rendered = normalize_rendering(values.texts)
    lower_case = pc.utf8_lower(rendered)
    groups = factorize_array(pc.replace_substring_regex(lower_case, FINAL_PUNCTUATION_PATTERN, r"\1"))[0]
    rendered_codes = factorize_array(rendered)[0]
    is_padded = values.match_pattern(f"{PADDING_PATTERN}|{INVISIBLE_PATTERN}")
    weights = values.counts * np.where(is_padded, 1, PARAMETERS.unpadded_weight)
    rendered_counts = sum_by_group(rendered_codes, values.counts)[rendered_codes]
    canonical_by_group = find_group_argmax(groups, rendered_counts, weights)
    rows = np.flatnonzero(canonical_by_group[groups] != np.arange(len(values)))
    canonical = canonical_by_group[groups[rows]]
    evidence = format_evidence(
        "a variant in case, spacing or encoding of a value in ", values.counts[canonical], " rows"
    )
    max_cardinality = max(min(values.cell_count / cells, distinct) for cells, distinct in PARAMETERS.cardinality_limits)
    handling, confidence = IssueHandling.FLAG, np.full(len(rows), PARAMETERS.flagged_confidence)
    if len(rows) and len(canonical_by_group) <= max_cardinality and column.kind != Kind.TEXT:
        handling, confidence[:] = IssueHandling.SUSPECT, PARAMETERS.confidence
        is_visible = rendered_codes[rows] != rendered_codes[canonical]
        confidence[is_visible] = _score_visible_variants(
            ValueCounts(rendered, values.counts), rows[is_visible], canonical[is_visible], canonical_by_group[groups]
        )
    proposals = values.texts.take(canonical)
    issues = build_issue_table(rows, column.name, handling, IssueReason.VARIANT, confidence, evidence, proposals)
    # In sentences, final punctuation is optional.
    is_punctuated = to_mask(pc.not_equal(lower_case.take(rows), lower_case.take(canonical)))
    return issues.filter(~is_punctuated) if handling == IssueHandling.FLAG else issues


def _score_visible_variants(
    values: ValueCounts, rows: IntArray, canonical: IntArray, canonical_by_value: IntArray
) -> FloatArray:
    """Return the probability that each of `rows` means its `canonical` value. All three are indexes into `values`."""
    is_rare = values.counts[rows] * PARAMETERS.rare_count_ratio <= values.counts[canonical]
    is_systematic = len(np.unique(canonical)) >= PARAMETERS.min_systematic_fraction * len(np.unique(canonical_by_value))
    styles = np.array([to_mask(test(values.texts)) for test in (pc.utf8_is_lower, pc.utf8_is_upper, pc.utf8_is_title)])
    uniformity = max(values.compute_fraction(has_style[canonical_by_value]) for has_style in styles)
    styles = np.vstack([styles, values.match_pattern(r"^\p{Lu}")])
    is_common_style = styles[:, np.unique(canonical_by_value)].mean(axis=1) >= PARAMETERS.min_common_style_fraction
    is_rare &= ~(styles[:, rows] & ~styles[:, canonical])[is_common_style].any(axis=0)
    is_short = pc.utf8_length(values.texts.take(rows)).to_numpy() <= PARAMETERS.max_short_length
    # Two frequent codes such as "a" and "A" are two values.
    is_frequent = (values.counts[rows] > 1) & (values.counts[rows] > values.counts[canonical] / 4)
    is_significant = is_short & (is_frequent | (uniformity < PARAMETERS.min_uniform_case_fraction))
    confidence = np.where(is_rare | is_systematic, PARAMETERS.confidence, PARAMETERS.frequent_confidence)
    return np.where(is_significant, PARAMETERS.significant_case_confidence, confidence)
