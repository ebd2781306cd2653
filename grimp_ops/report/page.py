"""Renders the report. The size of the page does not depend on the number of rows.

The templates read only the values that this module builds, so that mypy checks each use of another package's types.
"""

import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from grimp_ops.data.schemas import LEDGER_SCHEMA, Action
from grimp_ops.data.shards import Shards
from grimp_ops.data.suggestions import ADVICE_BY_CAUSE
from grimp_ops.gate.records import Violation
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.report.batch_plots import build_batch_plots
from grimp_ops.report.summaries import (
    DistributionPlot,
    LedgerSummary,
    compare_distributions,
    read_row_contexts,
    sample_observed_rows,
)
from grimp_ops.report.totals import sum_totals
from grimp_ops.validate import ValidationResult

if TYPE_CHECKING:
    from grimp_ops.detect.state import MeasuredFD
    from grimp_ops.model.base import ColumnScore, TrainingSummary
    from grimp_ops.statistics.formulas import FittedFormula

# Limits that keep the page under a megabyte for any table.
MAX_CARD_COUNT = 60
MAX_LEDGER_ROW_COUNT = 500
MAX_FD_COUNT = 300
MAX_LIST_LENGTH = 30  # notes, and formulas
MAX_TEXT_LENGTH = 120  # characters
MAX_CURVE_POINT_COUNT = 200
MAX_NULL_REASON_COUNT = 5  # for each column
MIN_ATTENTION_WEIGHT = 0.01  # a smaller weight would be shown as 0% or 1%


@dataclass(frozen=True)
class StepStatus:
    name: str
    state: Literal["ran", "cached", "failed", "waiting"]
    seconds: float = 0


@dataclass(frozen=True)
class ReportInput:
    """The results of a run. Every field is optional, because a run may stop at any step."""

    name: str = "table"
    run_id: str = ""
    window: str = ""
    steps: Sequence[StepStatus] = ()
    notes: Sequence[str] = ()
    error: str | None = None
    published_target: str | None = None  # the target's location without a password, once it is written
    cell_values: bool = True  # the spec's report.cell_values
    source: Shards | None = None
    columns: Sequence[ColumnProfile] = ()
    fds: Sequence[MeasuredFD] = ()
    formulas: Sequence[FittedFormula] = ()
    training_summary: TrainingSummary | None = None
    ledger: Shards | None = None
    totals: Shards | None = None  # from `compute_shard_totals`
    validation_result: ValidationResult | None = None
    batch_violations: Sequence[Violation] = ()


@dataclass
class ColumnView:
    name: str
    kind: str
    count_by_action: dict[str, int]
    null_reason_counts: list[tuple[str, int]]
    score: dict[str, Any] | None
    suggestions: list[tuple[str, str, int]]  # why they were not written, the setting that writes them, and their count
    plot: DistributionPlot | None = None

    @property
    def suggested_count(self) -> int:
        return sum(count for *_, count in self.suggestions)

    @property
    def cell_count(self) -> int:
        return sum(self.count_by_action.values())


def render_report(run: ReportInput) -> str:
    ledger = LedgerSummary(run.ledger, len(run.columns))
    score_by_name = (
        {score.name: _build_score_view(score) for score in run.training_summary.columns} if run.training_summary else {}
    )
    views = [_build_column_view(column, ledger, score_by_name.get(column.name)) for column in run.columns]
    views_in_ledger = sorted((view for view in views if view.cell_count), key=lambda view: -view.cell_count)
    cards = views_in_ledger[:MAX_CARD_COUNT]
    _add_plots(cards, ledger, run)
    losses = [loss for loss in run.training_summary.loss_history if math.isfinite(loss)] if run.training_summary else []
    fds = sorted(run.fds, key=lambda measured: not measured.is_declared)
    script = files(__package__).joinpath("templates/search.js").read_text(encoding="utf-8")
    entries = ledger.sample_rows(MAX_LEDGER_ROW_COUNT)
    holding_fds = [measured.fd for measured in run.fds if measured.holds]
    contexts = read_row_contexts(run.source, entries, holding_fds) if run.source and run.cell_values else []
    values = {
        "run": run,
        "published_target": run.published_target,
        "validation": run.validation_result,
        "source_shape": run.source and (run.source.num_rows, len(run.source.schema)),
        "quality": run.training_summary.quality if run.training_summary else None,
        "count_by_action": {action.value: ledger.count_cells(action) for action in Action},
        "batch_plots": build_batch_plots(run.batch_violations),
        "columns": views,
        "cards": cards,
        "ledger_column_count": len(views_in_ledger),
        "ledger_rows": [_build_row_view(row, run.cell_values) for row in entries],
        "row_contexts": contexts,
        "totals": sum_totals(run.totals, run.columns)[:MAX_CARD_COUNT] if run.cell_values else [],
        "fds": [_build_fd_view(measured) for measured in fds[:MAX_FD_COUNT]],
        "formulas": [(str(formula), formula.strength) for formula in run.formulas[:MAX_LIST_LENGTH]],
        "notes": run.notes[:MAX_LIST_LENGTH],
        "losses": losses,
        "loss_points": _format_polyline(losses) if len(losses) > 1 else "",
        "script": script,
        "script_hash": b64encode(sha256(script.encode()).digest()).decode(),
    }
    return _get_environment().get_template("page.html").render(values)


def _build_column_view(column: ColumnProfile, ledger: LedgerSummary, score: dict[str, Any] | None) -> ColumnView:
    reason_counts = {action: ledger.reason_counts[column.name, action] for action in Action}
    null_reasons = (reason_counts[Action.LEFT_EMPTY] + reason_counts[Action.NULLED]).most_common(MAX_NULL_REASON_COUNT)
    count_by_action = {action.value: counts.total() for action, counts in reason_counts.items()}
    suggestions = [(*ADVICE_BY_CAUSE[cause], n) for cause, n in ledger.suggestions.get(column.name, {}).items()]
    return ColumnView(column.name, column.kind, count_by_action, null_reasons, score, suggestions)


def _build_score_view(score: ColumnScore) -> dict[str, Any]:
    weights = sorted(score.attention_weights.items(), key=lambda item: -item[1])
    return {
        "is_accuracy": score.metric == "accuracy",
        "model": score.score,
        "lookup": score.lookup,
        "baseline": score.baseline,
        "cell_count": score.holdout_count,
        "attention_weights": [(name, weight) for name, weight in weights if weight >= MIN_ATTENTION_WEIGHT],
    }


def _build_fd_view(measured: MeasuredFD) -> dict[str, Any]:
    return {
        "left": ", ".join(measured.fd.left),
        "right": measured.fd.right,
        "source_column": measured.source_column_name,
        "is_declared": measured.is_declared,
        "holds": measured.holds,
        "strength": measured.strength,
        "violation_count": measured.violation_count,
        "exception_count": measured.exception_count,
    }


def _build_row_view(row: dict[str, Any], include_cell_values: bool) -> dict[str, Any]:
    if not include_cell_values:
        return {name: row[name] for name in ("row", "column", "action", "reason", "confidence")}
    return row | {"key": ", ".join(str(value) for name, value in row.items() if name not in LEDGER_SCHEMA.names)}


def _add_plots(cards: Sequence[ColumnView], ledger: LedgerSummary, run: ReportInput) -> None:
    card_by_name = {card.name: card for card in cards if card.count_by_action[Action.FILLED]}
    if run.source is None or not card_by_name:
        return
    observed = sample_observed_rows(run.source, list(card_by_name))
    for column in run.columns:
        if card := card_by_name.get(column.name):
            card.plot = compare_distributions(column, observed[column.name], ledger.sample_fills(column.name))


def _format_polyline(losses: Sequence[float]) -> str:
    """Return the points of an SVG polyline in a box of 100 by 100, with a vertical margin of 4."""
    values = np.array(losses)
    indexes = np.unique(np.linspace(0, len(values) - 1, MAX_CURVE_POINT_COUNT).astype(int))
    heights = 96 - 92 * (values - values.min()) / (np.ptp(values) or 1)
    return " ".join(f"{100 * index / (len(values) - 1):.1f},{heights[index]:.1f}" for index in indexes)


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else text[:MAX_TEXT_LENGTH] + "…"


def _format_percent(fraction: float) -> str:
    """Format `fraction` so that rounding never produces 0% or 100%."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < fraction < 1 else f"{fraction:.1%}".replace(".0%", "%")


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_count="{:,}".format,
        format_percent=_format_percent,
        truncate_text=_truncate_text,
        format_code=lambda code: (code or "").replace("_", " "),
        format_width=lambda fraction: f"{100 * min(max(fraction, 0), 1):.1f}%",
    )
    return environment
