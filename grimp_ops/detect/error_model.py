"""Weighs, for each present cell, "it is right" against "it is a corruption of another value", with the trained model.

The rate of each error channel is learned for each column from a sample. Only a column with a significant channel is
scanned, so a clean table costs no more than the sample. The model's evidence also enters the probability of each
uncertain repair of the other detectors.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, compute_null_mask, decode_array, to_mask
from grimp_ops.data.schemas import ROW_LEVEL_REASONS, IssueHandling, IssueReason
from grimp_ops.detect.base import DetectionContext, Detector, FitTable, RowBatch
from grimp_ops.detect.cell_likelihoods import CHANNEL_NAMES, FACTOR_CHANNELS, CellLikelihoods, ColumnMarginal
from grimp_ops.detect.fd_sources import list_reported_names
from grimp_ops.detect.fd_violations import estimate_replacement_rate
from grimp_ops.detect.issues import (
    build_issue_table,
    build_row_mask,
    compute_repair_probability,
    has_handling,
    has_reason,
    multiply_odds,
    replace_field,
)
from grimp_ops.detect.state import Record
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind
from grimp_ops.statistics.edit_model import EditType
from grimp_ops.statistics.error_channels import NUMBER_CHANNELS
from grimp_ops.statistics.error_mixture import fit_channel_rates, fit_residual_density
from grimp_ops.statistics.grouping import convert_to_keys

CHANNEL_EVIDENCE = (
    *(f"the row suggests a value from which this differs by {e.name.lower().replace('_', ' ')}" for e in EditType),
    *(f"the row suggests that this is {channel.description}" for channel in NUMBER_CHANNELS),
    "the row suggests another value",
)


@dataclass(frozen=True)
class ErrorModelParameters:
    """The counts bound the run time. The other values are heuristics."""

    row_count_range: tuple[int, int] = (200, 3000)  # of the sample
    max_input_count: int = 250_000  # cells that the model reads for the sample
    max_copy_count: int = 8  # of a row; in a wider table, one copy hides several columns
    min_scan_count: int = 150_000  # cells that may be predicted; in a larger table, one for each row
    refit_count: int = 2  # of the density of the residuals, without the errors
    min_replacement_rate: float = 0.002
    min_right_fraction: float = 0.25  # of a value's probability, which the model did not learn from errors
    min_confidence: float = 0.5
    factor_trust: float = 0.995  # that the model's probabilities apply to a row
    edit_trust: float = 0.9  # below the default min_confidence: `149` and `C149` may both be valid codes
    # The model's evidence on the repairs of other detectors.
    max_pooled_probability: float = 0.95  # from which a repair is not weighed again
    max_raised_probability: float = 0.9  # of a row-level repair, whose evidence the model has too
    lift_exponent: float = 0.7
    odds_range: tuple[float, float] = (0.25, 5)  # by which the model changes the odds of a repair


PARAMETERS = ErrorModelParameters()
CHANNEL_TRUSTS = np.full(len(CHANNEL_NAMES), PARAMETERS.edit_trust)
CHANNEL_TRUSTS[FACTOR_CHANNELS] = PARAMETERS.factor_trust


class ColumnErrors(Record, frozen=True):
    marginal: ColumnMarginal
    rates: dict[str, float]  # by CHANNEL_NAMES: the fraction of the cells with such an error; empty: not scanned
    residual_density: list[list[float]] | None  # if a factor has a rate


class ErrorModelDetector(Detector[dict[str, ColumnErrors], RowBatch]):
    stage = "post_training"
    state_type = dict[str, ColumnErrors]

    def fit_state(self, table: FitTable, context: DetectionContext) -> dict[str, ColumnErrors]:
        sample, (min_count, max_count) = table.sample, PARAMETERS.row_count_range
        columns = [c for c in context.state.columns if _is_weighed(c, context)]
        if not context.spec.detect.unlikely_values or not columns or len(sample) < min_count:
            return {}
        copy_count = min(len(columns), PARAMETERS.max_copy_count)
        row_count = np.clip(PARAMETERS.max_input_count // (copy_count * sample.num_columns), min_count, max_count)
        subset = sample.take(np.sort(np.random.default_rng(0).permutation(len(sample))[:row_count]))
        masks = {column.name: ~compute_null_mask(subset[column.name]) for column in columns}
        # Replacements are only suggested, which does not justify the scan of a large table.
        is_small = context.state.record.row_count <= PARAMETERS.min_scan_count
        replacement_rate, errors = estimate_replacement_rate(context.state.fds) * is_small, {}
        for name, (rows, prediction) in _predict_hidden_cells(subset, masks, context).items():
            column = context.state.column_by_name[name]
            marginal = ColumnMarginal.from_cells(decode_array(sample[name]), column)
            likelihoods = CellLikelihoods(decode_array(subset[name].take(rows)), prediction, column, marginal)
            errors[name] = _fit_column(likelihoods, marginal, column, replacement_rate)
        scan_count = max(PARAMETERS.min_scan_count // context.state.record.row_count, 1)
        for name in sorted(errors, key=lambda name: -sum(errors[name].rates.values()))[scan_count:]:
            errors[name] = errors[name].model_copy(update={"rates": {}, "residual_density": None})
        return errors

    def detect_issues(
        self, batch: RowBatch, state: dict[str, ColumnErrors], context: DetectionContext
    ) -> Iterator[pa.Table]:
        if not state:
            return
        masked, row_count = batch.mask_errors(), len(batch.shard)
        masks = {
            n: build_row_mask(batch.issues[n], _match_uncertain_repairs(batch.issues[n]), row_count) for n in state
        }
        for name, (rows, prediction) in _predict_hidden_cells(masked, masks, context).items():
            observed = convert_to_keys(batch.shard[name].take(rows))
            batch.issues[name] = _pool_evidence(batch.issues[name], observed, prediction, state[name].marginal)
        masks = {name: ~compute_null_mask(masked[name]) for name, errors in state.items() if errors.rates}
        found, total_odds = [], np.ones(row_count)
        for name, mask in masks.items():
            for rows, prediction in _predict_hidden_cells(masked, {name: mask}, context).values():
                errors, column = state[name], context.state.column_by_name[name]
                likelihoods = CellLikelihoods(
                    decode_array(masked[name].take(rows)), prediction, column, errors.marginal
                )
                rates = np.array([errors.rates.get(channel_name, 0.0) for channel_name in CHANNEL_NAMES])
                repairs = likelihoods.find_repairs(
                    rates, np.array(errors.residual_density) if errors.residual_density else None
                )
                # The model has learned the errors in valid values, so their probability is a part of the model's.
                is_replacement = repairs.channel_indexes == len(CHANNEL_NAMES) - 1
                right_fraction = (1 - repairs.error_odds * is_replacement).clip(PARAMETERS.min_right_fraction)
                odds = repairs.error_odds / right_fraction
                total_odds[rows] += odds
                found.append((name, rows, odds * CHANNEL_TRUSTS[repairs.channel_indexes], repairs))
        # One error makes the row's other cells unlikely too, so the cells of a row compete.
        for name, rows, odds, (_, proposals, support, channel_indexes) in found:
            confidence, evidence = (odds / total_odds[rows]).round(6), pa.array(CHANNEL_EVIDENCE).take(channel_indexes)
            issues = build_issue_table(
                rows,
                name,
                IssueHandling.SUSPECT,
                IssueReason.UNLIKELY_VALUE,
                confidence,
                evidence,
                proposals,
                support.round(6),
            )
            yield issues.filter(confidence >= PARAMETERS.min_confidence)


def _is_weighed(column: ColumnProfile, context: DetectionContext) -> bool:
    """A vote of sources already decides on the columns that they report."""
    is_reported = column.name in list_reported_names(context.state.fds)
    return column.kind not in (Kind.TEXT, Kind.IGNORE) and not context.is_trusted(column.name) and not is_reported


def _predict_hidden_cells(
    table: pa.Table, masks: Mapping[str, BoolArray], context: DetectionContext
) -> dict[str, tuple[IntArray, Prediction]]:
    """Predict each marked cell in a copy of its row, in which few other cells are hidden or none."""
    names, step = [name for name, mask in masks.items() if mask.any()], PARAMETERS.max_copy_count
    if not names or context.predictor is None:
        return {}
    copied_rows = [np.flatnonzero(np.any([masks[n] for n in names[i::step]], 0)) for i in range(min(step, len(names)))]
    rows, copies = np.concatenate(copied_rows), np.repeat(np.arange(len(copied_rows)), list(map(len, copied_rows)))
    copy_masks = {name: masks[name][rows] & (copies == index % step) for index, name in enumerate(names)}
    predictions = context.predictor.predict_cells(table.take(rows), copy_masks)
    return {name: (np.flatnonzero(masks[name]), predictions[name]) for name in names if name in predictions}


def _fit_column(
    likelihoods: CellLikelihoods, marginal: ColumnMarginal, column: ColumnProfile, replacement_rate: float
) -> ColumnErrors:
    """The model cannot tell the rate of replacements from its own uncertainty, so the FDs give `replacement_rate`."""
    residuals, density = likelihoods.residuals, None
    has_residual, weights = ~np.isnan(residuals), np.ones(len(residuals))
    is_possible = np.array(CHANNEL_NAMES) != "replacement"
    for _ in range(1 + PARAMETERS.refit_count):
        if column.kind == Kind.NUMBER:
            density = fit_residual_density(residuals[has_residual], weights[has_residual])
        ratios = likelihoods.compute_ratios(density) * is_possible
        rates: FloatArray = fit_channel_rates(ratios)
        is_possible, weights = rates > 0, 1 / (1 + ratios @ rates)
        if not (has_factor := rates[FACTOR_CHANNELS].any()):
            break
    if replacement_rate >= PARAMETERS.min_replacement_rate and not column.is_continuous:
        rates[-1] = replacement_rate
    return ColumnErrors(
        marginal=marginal,
        rates={name: round(rate, 6) for name, rate in zip(CHANNEL_NAMES, rates.tolist(), strict=True) if rate},
        residual_density=density.tolist() if has_factor and density is not None else None,
    )


def _match_uncertain_repairs(issues: pa.Table) -> BoolArray:
    """A format repair is parsed, and so is as probable whatever the row has."""
    probabilities = compute_repair_probability(issues)
    is_uncertain = (probabilities > 0) & (probabilities < PARAMETERS.max_pooled_probability)
    is_weighed = has_reason(issues, IssueReason.TYPO, IssueReason.OUTLIER, IssueReason.FD, IssueReason.CONDITIONAL_RULE)
    return is_uncertain & is_weighed & has_handling(issues, IssueHandling.SUSPECT)


def _pool_evidence(issues: pa.Table, observed: pa.Array, prediction: Prediction, marginal: ColumnMarginal) -> pa.Table:
    """Multiply the odds of each uncertain repair by how much the row favors it. `observed` has those cells' keys."""
    indexes, probabilities = np.flatnonzero(_match_uncertain_repairs(issues)), prediction.probabilities

    def compute_lift(keys: pa.Array) -> FloatArray:
        is_equal = pc.equal(prediction.candidates.flatten(), keys.take(np.arange(len(keys)).repeat(CANDIDATE_COUNT)))
        listed = (probabilities * to_mask(is_equal).reshape(probabilities.shape)).sum(1)
        return np.maximum(listed / marginal.get_frequencies(keys), 1 - probabilities.sum(1)).clip(1e-6)

    # The model knows the observed value only if that is valid in other rows.
    is_row_level = has_reason(issues, *ROW_LEVEL_REASONS)[indexes]
    lift = compute_lift(issues["proposal"].combine_chunks().take(indexes))
    lift /= np.where(is_row_level, compute_lift(observed), 1)
    factors = (lift**PARAMETERS.lift_exponent).clip(*PARAMETERS.odds_range).round(6)
    issues = multiply_odds(issues, "confidence", indexes[~is_row_level], factors[~is_row_level])
    # A row-level issue is uncertain of the cell and of the value, and the model is evidence on both.
    indexes, factors = indexes[is_row_level], factors[is_row_level]
    confidence, support = (issues[name].to_numpy().copy() for name in ("confidence", "support"))
    prior, limit = (confidence * support)[indexes], PARAMETERS.max_raised_probability
    posterior = np.minimum(prior * factors / (1 + prior * (factors - 1)), np.maximum(prior, limit))
    confidence[indexes] = np.minimum(posterior / support[indexes], np.maximum(confidence[indexes], limit))
    support[indexes] = posterior / confidence[indexes]
    return replace_field(replace_field(issues, "confidence", confidence), "support", support)
