"""Detects typos: rare near-duplicates of a frequent value and, in a table that has those, of a probable one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import NoneType

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz import process
from rapidfuzz.distance import OSA

from grimp_ops.data.arrays import BoolArray, IntArray, ValueCounts, factorize_array, to_mask, to_text
from grimp_ops.data.schemas import IssueHandling
from grimp_ops.detect.base import ColumnBatch, DetectionContext, Detector, FitTable
from grimp_ops.detect.formats import QUALIFIED_NUMBER_PATTERN
from grimp_ops.detect.issues import (
    MIN_CONFIDENT_PROBABILITY,
    build_row_mask,
    compute_repair_probability,
    has_handling,
)
from grimp_ops.detect.label_columns import LabelColumns
from grimp_ops.detect.rare_typos import PARAMETERS as RARE_TYPOS
from grimp_ops.detect.rare_typos import RareTypoModel, find_searched_values, list_rare_corrections
from grimp_ops.detect.typo_model import ColumnTypoModel, ModelInputs, fit_typo_models
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind
from grimp_ops.statistics.edit_model import strip_common_affixes
from grimp_ops.statistics.grouping import find_indexes

ERROR_HANDLINGS = (IssueHandling.SUSPECT, IssueHandling.INVALID)


@dataclass(frozen=True)
class TypoDetectorParameters:
    """All values are heuristics, tuned on the benchmark tables."""

    min_typo_count: int = 15  # distinct typos that show that a table or a column has typos
    min_dominant_fraction: float = 0.2  # of the cells, for a number or a date whose typos may parse
    min_dominant_length: int = 4  # characters
    min_allowed_count: int = 10  # the count that an allowed value is given
    large_value_count: int = 2000  # distinct values; larger columns share the budget of max_full_search_count searches
    max_full_search_count: int = 3
    max_edit_group_count: int = 300
    min_edit_group_size: int = 3  # rows
    min_explained_fraction: float = 0.8  # of an edit group's rows, with the explanatory value
    max_correction_fraction: float = 0.02  # of the corrections' rows, with the explanatory value


PARAMETERS = TypoDetectorParameters()


class TypoDetector(Detector[None, ColumnBatch]):
    """The table `typos` has the corrections. Rare values are searched only in a table that has clear typos."""

    stage = "cell"
    state_type = NoneType

    def fit_state(self, table: FitTable, context: DetectionContext) -> None:
        columns = context.checked_text_columns if context.spec.detect.typos else []
        columns = [column for column in columns if _may_have_typos(column, table, context)]
        values = {column: _count_candidate_values(column, table, context) for column in columns}
        models = _create_models(
            {c.name: _add_valid_values(c, *values[c], context) for c in columns if c.kind != Kind.TEXT}
        )
        fit_typo_models(models)
        labels = LabelColumns(table.sample, context)
        corrections = {m.name: _drop_explained(m.list_corrections(), m.name, labels) for m in models}
        # A malformed value that occurs once is a typo too, although no frequent value corrects it.
        typo_count = sum(
            (compute_repair_probability(t) >= MIN_CONFIDENT_PROBABILITY).sum() for t in corrections.values()
        )
        malformed_count = sum((is_error & (counts.counts == 1)).sum() for counts, is_error in values.values())
        has_typos = max(typo_count, malformed_count) >= PARAMETERS.min_typo_count
        rare_models = [_create_rare_model(c, corrections.get(c.name), table, context) for c in columns if has_typos]
        rare_corrections = list_rare_corrections([model for model in rare_models if model])
        context.store_corrections("typos", [*corrections.values(), *rare_corrections])

    def detect_issues(self, batch: ColumnBatch, state: None, context: DetectionContext) -> Iterator[pa.Table]:
        yield from context.look_up_corrections("typos", batch)


def _create_models(inputs_by_name: dict[str, ModelInputs]) -> list[ColumnTypoModel]:
    large_count = sum(len(inputs[0]) > PARAMETERS.large_value_count for inputs in inputs_by_name.values())
    budget_fraction = min(1, PARAMETERS.max_full_search_count / max(large_count, 1))
    return [ColumnTypoModel(name, *inputs, budget_fraction) for name, inputs in inputs_by_name.items()]


def _create_rare_model(
    column: ColumnProfile, corrections: pa.Table | None, table: FitTable, context: DetectionContext
) -> RareTypoModel | None:
    """Return None if the column has no rare value that `corrections` leave uncertain."""
    values, is_error = table.count_unresolved_values(column, context)
    is_kept = ~values.match_pattern(QUALIFIED_NUMBER_PATTERN) if column.kind == Kind.NUMBER else values.counts > 0
    if corrections:
        corrected = corrections["value"].filter(compute_repair_probability(corrections) >= RARE_TYPOS.trust**2)
        is_kept &= ~to_mask(pc.is_in(values.texts, corrected.combine_chunks()))
    values = values.filter_values(is_kept)
    is_error = np.isnan(column.to_numbers(values.texts)) if column.is_continuous else is_error[is_kept]
    return RareTypoModel(column, values, is_error) if len(find_searched_values(column, values, is_error)) else None


def _may_have_typos(column: ColumnProfile, table: FitTable, context: DetectionContext) -> bool:
    if not column.is_continuous:
        return True
    # Only cells that do not parse show that a column of numbers or dates has typos.
    return bool(
        has_handling(context.detect_cell_issues(column.name, table.sample[column.name]), *ERROR_HANDLINGS).any()
    )


def _count_candidate_values(
    column: ColumnProfile, table: FitTable, context: DetectionContext
) -> tuple[ValueCounts, BoolArray]:
    """Return `count_unresolved_values` without the variants, which may be only flagged."""
    values, is_error = table.count_unresolved_values(column, context)
    is_kept = np.ones(len(values), bool)
    for variants in context.look_up_corrections("variants", ColumnBatch(column, values.texts)):
        is_kept[variants["row"].to_numpy()] = False
    return values.filter_values(is_kept), is_error[is_kept]


def _add_valid_values(
    column: ColumnProfile, values: ValueCounts, is_error: BoolArray, context: DetectionContext
) -> ModelInputs:
    """Return `values` with the allowed values as frequent corrections, then the known errors and valid values."""
    if allowed := context.spec.get_column_spec(column.name).allowed:
        texts = pa.array([value for value in allowed if isinstance(value, str)], pa.string())
        absent = texts.filter(~to_mask(pc.is_in(texts, values.texts)))
        issues = context.detect_cell_issues(column.name, absent)
        is_error = np.append(is_error, build_row_mask(issues, has_handling(issues, *ERROR_HANDLINGS), len(absent)))
        values = ValueCounts(
            pa.concat_arrays([values.texts, absent]), np.append(values.counts, np.ones(len(absent), int))
        )
    if column.kind == Kind.NUMBER:
        is_error = is_error & ~values.match_pattern(QUALIFIED_NUMBER_PATTERN)
    if allowed:
        values = ValueCounts(
            values.texts, np.where(is_error, values.counts, values.counts.clip(PARAMETERS.min_allowed_count))
        )
    is_valid = ~is_error & (column.is_continuous or bool(allowed))
    if column.is_continuous and not allowed:
        is_valid &= ~_match_dominant_edits(values, is_error)
    return values, is_error, is_valid


def _match_dominant_edits(values: ValueCounts, is_error: BoolArray) -> BoolArray:
    """Return the values that are one edit from a dominant value, if many of those do not parse."""
    is_dominant = values.counts >= PARAMETERS.min_dominant_fraction * values.cell_count
    dominant = [t for t in values.texts.filter(is_dominant).to_pylist() if len(t) >= PARAMETERS.min_dominant_length]
    if not dominant:
        return np.zeros(len(values), bool)
    is_edit = (process.cdist(values.texts.to_pylist(), dominant, scorer=OSA.distance, score_cutoff=1) == 1).any(axis=1)
    return is_edit & ((is_edit & is_error).sum() >= PARAMETERS.min_typo_count)


def _drop_explained(corrections: pa.Table, column_name: str, labels: LabelColumns) -> pa.Table:
    """Drop each edit group (the corrections with one edit) whose rows share a value in another label column.

    Typos occur in random rows, so those values are valid.
    """
    if not len(corrections) or column_name not in labels.names:
        return corrections
    other_columns = list(labels.iterate_other_codes(column_name))
    codes, distinct = factorize_array(to_text(labels.sample[column_name]))
    counts = np.append(np.bincount(codes[codes >= 0], minlength=len(distinct)), 0)
    typos, proposals = (find_indexes(corrections[name].combine_chunks(), distinct) for name in ("value", "proposal"))
    edit_groups = defaultdict(list)
    for index, correction in enumerate(corrections.select(["proposal", "value"]).to_pylist()):
        edit_groups[strip_common_affixes(*correction.values())].append(index)
    by_size = sorted(((counts[typos[group]].sum(), group) for group in edit_groups.values()), reverse=True)
    is_explained = np.zeros(len(corrections), bool)
    for size, group in by_size[: PARAMETERS.max_edit_group_count]:
        if size >= PARAMETERS.min_edit_group_size:
            rows = [np.flatnonzero(np.isin(codes, side[group]) & (codes >= 0)) for side in (typos, proposals)]
            is_explained[group] = any(_has_explanatory_value(other, *rows) for other in other_columns)
    return corrections.filter(~is_explained)


def _has_explanatory_value(codes: IntArray, typo_rows: IntArray, correction_rows: IntArray) -> bool:
    value = np.sort(codes[typo_rows])[len(typo_rows) // 2]
    if value < 0 or (codes[typo_rows] == value).mean() < PARAMETERS.min_explained_fraction:
        return False
    is_specific = (codes[correction_rows] == value).mean() < PARAMETERS.max_correction_fraction
    return bool(is_specific and (codes == value).sum() <= 3 * len(typo_rows))
