"""The plots that show a batch beside its history, one for each violation of the batch gate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from grimp_ops.gate.records import Metric, Violation

MAX_PLOT_COUNT = 12  # keeps the page small
_WIDTH, _HEIGHT, _PADDING = 300, 110, 8  # in the units of the SVG's viewBox
_TITLE_BY_METRIC = {
    Metric.ROW_COUNT: "rows",
    Metric.MISSING_COLUMN: "the column is present",
    Metric.TYPE: "the column has its earlier type",
    Metric.NULL_FRACTION: "null fraction",
    Metric.SWAP: "unseen values",
    Metric.SCALE: "scale, relative to the expected",
    Metric.TEXT_LENGTH: "text length, relative to the expected",
    Metric.UNSEEN_FRACTION: "unseen values",
    Metric.DISTRIBUTION: "distance from the other batches",
}
_RATIO_METRICS = (Metric.SCALE, Metric.TEXT_LENGTH)  # plotted on a logarithmic axis


@dataclass(frozen=True)
class PlotPoint:
    x: float
    y: float
    label: str
    value_text: str


@dataclass(frozen=True)
class BatchPlot:
    column_name: str | None
    title: str
    detail: str
    history: list[PlotPoint]
    batch: PlotPoint
    limit_heights: list[float]
    width: int = _WIDTH
    height: int = _HEIGHT


def build_batch_plots(violations: Sequence[Violation]) -> list[BatchPlot]:
    return [_build_plot(violation) for violation in violations[:MAX_PLOT_COUNT]]


def _build_plot(violation: Violation) -> BatchPlot:
    is_ratio = violation.metric in _RATIO_METRICS
    transform = math.log if is_ratio else float
    labeled_values = [*violation.history, (violation.partition, violation.value)]
    # Only the limit that the batch exceeds is drawn, because the other one may be far away.
    lower, upper = violation.lower_limit, violation.upper_limit
    limit = lower if lower is not None and violation.value < lower else upper
    limits = [] if limit is None else [limit]
    positions = [transform(value) for value in (*(value for _, value in labeled_values), *limits)]
    bottom, top = min(positions) if is_ratio else 0, max(positions)

    def compute_height(value: float) -> float:
        fraction = (transform(value) - bottom) / (top - bottom or 1)
        return round(_HEIGHT - _PADDING - fraction * (_HEIGHT - 2 * _PADDING), 1)

    step = (_WIDTH - 2 * _PADDING) / max(len(violation.history), 1)
    *history, batch = (
        PlotPoint(
            round(_PADDING + step * index, 1), compute_height(value), label, _format_value(violation.metric, value)
        )
        for index, (label, value) in enumerate(labeled_values)
    )
    title, limit_heights = _TITLE_BY_METRIC[violation.metric], [compute_height(limit) for limit in limits]
    return BatchPlot(violation.column, title, violation.detail, history, batch, limit_heights)


def _format_value(metric: Metric, value: float) -> str:
    if metric in (Metric.MISSING_COLUMN, Metric.TYPE):
        return "yes" if value else "no"
    if metric in _RATIO_METRICS:
        return f"{value:.3g}×"
    return format(value, {Metric.ROW_COUNT: ",.0f", Metric.DISTRIBUTION: ".2f"}.get(metric, ".0%"))
