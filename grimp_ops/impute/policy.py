"""The write policy: whether a value is written into a cell. Every fill and every repair is decided here."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, FloatArray, compute_null_mask, to_mask
from grimp_ops.data.schemas import Action, IssueHandling, IssueReason
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.rules import compute_valid_mask
from grimp_ops.spec import Kind, Spec
from grimp_ops.statistics.edit_model import compute_log_likelihood_ratio, count_edits

# Heuristics.
_MIN_FINAL_PROPOSAL_SUPPORT = 0.97  # a probability: the model does not compete with such a proposal
_MAX_LOG_LIKELIHOOD_RATIO = 12.0  # nats of evidence that the old value can give for one candidate
_UNLISTED_RATIO_FRACTION = 0.2  # the likelihood ratio of values that the model did not list, relative to the best


@dataclass(frozen=True)
class Decisions:
    """The ledger fields of the same names, for some cells of one column. None is null for every cell."""

    action: pa.Array
    reason: pa.Array
    new_value: pa.Array | None = None  # null unless the cell is filled or repaired
    confidence: FloatArray | None = None
    lower: FloatArray | None = None
    upper: FloatArray | None = None
    evidence: pa.Array | None = None
    suggested_value: pa.Array | None = None  # null if the cell is filled or repaired


def is_fillable(column: ColumnProfile, spec: Spec) -> bool:
    name = column.name
    is_excluded = spec.is_protected_column(name) or spec.get_null_meaning(name) == "not_applicable"
    return column.kind is not Kind.IGNORE and not is_excluded and spec.get_column_spec(name).fill


def select_values(prediction: Prediction, spec: Spec) -> Prediction:
    """Replace the best estimate with the most probable exact value, where that reaches `min_confidence`."""
    is_replaced = (prediction.confidence >= spec.min_confidence) & (prediction.confidence > prediction.value_confidence)
    if not is_replaced.any():
        return prediction
    return replace(
        prediction,
        value=pc.if_else(is_replaced, pc.list_element(prediction.candidates, 0), prediction.value),
        value_confidence=np.where(is_replaced, prediction.confidence, prediction.value_confidence),
    )


def decide_non_records(cell_count: int) -> Decisions:
    return _leave_empty(cell_count, "not_a_record")


def _leave_empty(cell_count: int, reason: str) -> Decisions:
    return Decisions(pa.repeat(Action.LEFT_EMPTY.value, cell_count), pa.repeat(reason, cell_count))


def _is_declared_result(name: str, spec: Spec) -> bool:
    return name in (*(fd.right for fd in spec.fds), *(formula.result for formula in spec.formulas))


def decide_fills(cell_count: int, prediction: Prediction | None, column: ColumnProfile, spec: Spec) -> Decisions:
    """Decide on `cell_count` nulls."""
    null_meaning = spec.get_null_meaning(column.name)
    if not is_fillable(column, spec):
        return _leave_empty(cell_count, "true_null" if null_meaning == "not_applicable" else "not_to_be_filled")
    if prediction is None:
        return _leave_empty(cell_count, "no_values")
    may_be_true, is_declared = null_meaning == "auto" and spec.fill != "all", _is_declared_result(column.name, spec)
    is_true_null = prediction.is_true_null & ~(prediction.is_determined & is_declared) & may_be_true
    is_optional = prediction.is_optional & (may_be_true and not is_declared)
    is_uncertain = ~(prediction.value_confidence >= spec.min_confidence) & (spec.fill == "confident")
    uncertain_reason = "near_unique" if column.kind is Kind.TEXT else "low_confidence"
    mask_by_reason = {  # the first reason that applies to a cell decides
        "no_valid_value": compute_null_mask(prediction.value),
        "true_null": is_true_null,
        "optional_column": is_optional,
        "wide_interval" if column.is_continuous else uncertain_reason: is_uncertain,
        "determined": prediction.is_determined,
        "predicted": np.ones(cell_count, bool),
    }
    reason_indexes = np.argmax(list(mask_by_reason.values()), 0)
    is_filled = reason_indexes >= list(mask_by_reason).index("determined")
    return Decisions(
        action=pc.if_else(is_filled, Action.FILLED.value, Action.LEFT_EMPTY.value),
        reason=pa.array(list(mask_by_reason)).take(reason_indexes),
        new_value=pc.if_else(is_filled, prediction.value, None),
        confidence=prediction.value_confidence,
        lower=prediction.lower,
        upper=prediction.upper,
        evidence=pc.if_else(is_true_null | is_optional, prediction.null_evidence, prediction.evidence),
        suggested_value=pc.if_else(is_filled, None, prediction.value),
    )


def decide_proposed_fills(issues: pa.Table, spec: Spec) -> Decisions:
    """Decide on nulls whose value a detector knows. That a value exists is then known too."""
    value, confidence = issues["proposal"], issues["confidence"].to_numpy() * issues["support"].to_numpy()
    is_filled = (confidence >= spec.min_confidence) | (spec.fill != "confident")
    return Decisions(
        action=pc.if_else(is_filled, Action.FILLED.value, Action.LEFT_EMPTY.value),
        reason=pc.if_else(is_filled, "determined", "low_confidence"),
        new_value=pc.if_else(is_filled, value, None),
        confidence=confidence,
        evidence=issues["evidence"],
        suggested_value=pc.if_else(is_filled, None, value),
    )


def decide_disguised_nulls(issues: pa.Table, fills: Decisions) -> Decisions:
    """Decide on the EMPTY `issues`, given the `fills` that nulls in the same cells would get."""
    is_filled = to_mask(pc.equal(fills.action, Action.FILLED.value))
    fill_confidence = np.nan if fills.confidence is None else fills.confidence
    return replace(
        fills,
        action=pc.if_else(is_filled, Action.FILLED.value, Action.NULLED.value),
        reason=issues["reason"],
        confidence=np.where(is_filled, fill_confidence, issues["confidence"].to_numpy()),
        evidence=pc.if_else(is_filled, fills.evidence, issues["evidence"]),
    )


def decide_repairs(
    old_texts: pa.Array,
    issues: pa.Table,
    prediction: Prediction | None,
    column: ColumnProfile,
    spec: Spec,
    find_violations: Callable[[pa.Array], BoolArray],
) -> Decisions:
    """Decide on INVALID, SUSPECT and FLAG `issues`. `old_texts`, `issues` and `prediction` have an entry for each cell.

    `find_violations` tells which of the cells' new values would disagree with their rows.
    """
    handling, reason, value, issue_evidence = (
        issues[name].combine_chunks() for name in ("treatment", "reason", "proposal", "evidence")
    )
    error_probability, evidence = issues["confidence"].to_numpy(), issue_evidence
    support = np.nan_to_num(issues["support"].to_numpy()) * to_mask(value.is_valid())
    if prediction is not None and spec.get_column_spec(column.name).fill:
        indexes = np.flatnonzero(support < _MIN_FINAL_PROPOSAL_SUPPORT)
        candidates, probabilities = _select_candidates(
            old_texts.take(indexes), prediction.select_cells(indexes), column, spec
        )
        # A proposal of another value is evidence against the candidate, and wins if it needs fewer edits.
        texts, proposals = old_texts.take(indexes), value.take(indexes)
        rival_support = support[indexes] * to_mask(pc.not_equal(candidates, proposals))
        probabilities *= (1 - rival_support) / (1 - probabilities * rival_support)
        probabilities *= (rival_support == 0) | (count_edits(texts, candidates) <= count_edits(texts, proposals))
        uses_model = np.zeros(len(old_texts), bool)
        uses_model[indexes] = probabilities > support[indexes]
        support[uses_model] = probabilities[uses_model[indexes]]
        value = pc.replace_with_mask(value, pa.array(uses_model), candidates.filter(uses_model[indexes]))
        evidence = pc.if_else(uses_model, pc.coalesce(prediction.evidence, evidence), evidence)
    confidence = error_probability * support
    has_value = (support > 0) & to_mask(pc.not_equal(value, old_texts))
    is_allowed = to_mask(pc.not_equal(handling, IssueHandling.FLAG.value)) & spec.get_column_spec(column.name).repair
    # A format repair keeps the cell's value, so it is right even where that value breaks an order.
    is_consistent = ~find_violations(value) | to_mask(pc.equal(reason, IssueReason.FORMAT.value))
    is_repaired = has_value & is_allowed & is_consistent & (confidence >= spec.min_confidence)
    is_nulled = ~is_repaired & to_mask(pc.equal(handling, IssueHandling.INVALID.value))
    fallback = pc.if_else(is_nulled, Action.NULLED.value, Action.FLAGGED.value)
    return Decisions(
        action=pc.if_else(is_repaired, Action.REPAIRED.value, fallback),
        reason=reason,
        new_value=pc.if_else(is_repaired, value, None),
        confidence=np.where(has_value & ~is_nulled, confidence, error_probability),
        evidence=pc.if_else(is_repaired, evidence, issue_evidence),
        suggested_value=pc.if_else(has_value & ~is_repaired, value, None),
    )


def _select_candidates(
    old_texts: pa.Array, prediction: Prediction, column: ColumnProfile, spec: Spec
) -> tuple[pa.Array, FloatArray]:
    """Return each cell's best candidate and its posterior probability, given the old text as a typo of it."""
    candidates = prediction.candidates.flatten()
    observed = old_texts.take(np.repeat(np.arange(len(old_texts)), CANDIDATE_COUNT))
    is_usable = to_mask(pc.not_equal(candidates, observed))
    is_usable = is_usable & compute_valid_mask(candidates, column, spec.get_column_spec(column.name))
    pairs = zip(candidates.filter(is_usable).to_pylist(), observed.filter(is_usable).to_pylist(), strict=True)
    log_ratios = np.zeros(len(candidates))
    log_ratios[is_usable] = [compute_log_likelihood_ratio(*pair) for pair in pairs]
    ratios = np.exp(np.minimum(log_ratios, _MAX_LOG_LIKELIHOOD_RATIO)).reshape(-1, CANDIDATE_COUNT)
    priors = prediction.probabilities * is_usable.reshape(ratios.shape)
    weights = priors * ratios
    unlisted_weights = (1 - priors.sum(axis=1)).clip(0) * np.maximum(1, _UNLISTED_RATIO_FRACTION * ratios.max(axis=1))
    posteriors = weights.max(axis=1) / np.maximum(weights.sum(axis=1) + unlisted_weights, 1e-12)
    return candidates.take(np.arange(len(old_texts)) * CANDIDATE_COUNT + weights.argmax(axis=1)), posteriors
