"""Reduces a ledger and a table of any size to the counts, samples and distributions that the report shows."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    FIBONACCI_HASH_MULTIPLIER,
    ArrowArray,
    IntArray,
    compute_null_mask,
    decode_array,
    from_text,
    is_supported_type,
    to_text,
)
from grimp_ops.data.schemas import LEDGER_SCHEMA, Action
from grimp_ops.data.shards import Shards
from grimp_ops.data.suggestions import LedgerGroup, count_ledger_groups, count_suggestions
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import FD

# Sample sizes, which bound time and memory.
SAMPLED_CELL_COUNT = 30_000  # ledger rows for each action, divided among the columns
MIN_SAMPLED_CELL_COUNT = 10  # ledger rows for each action and column
OBSERVED_ROW_COUNT = 20_000
OBSERVED_SHARD_COUNT = 4
# Plot sizes, chosen to fit a card of the page.
MAX_BIN_COUNT = 20
MAX_LABEL_COUNT = 5
MIN_RELATIVE_LABEL_WEIGHT = 0.02  # a fraction of the most frequent label's weight
HISTOGRAM_QUANTILES = (0.01, 0.99)  # the outer bins hold the tails, so that one outlier does not flatten the plot
MAX_PLOTTED_MAGNITUDE = 1e300  # keeps the difference of two float64 values finite
DATETIME_RANGE_SECONDS = (-6e10, 2.5e11)  # since 1970; within the years that `datetime` supports
# Limits on the page's size and on the time to read the rows.
MAX_CONTEXT_CELL_COUNT = 10
MAX_CONTEXT_TEXT_LENGTH = 32  # characters
MAX_CONTEXT_ROW_INDEX = 1_000_000
_MAX_READ_COLUMN_COUNT = 40


class LedgerSummary:
    """Exact counts of a ledger, and a sample that is stratified by column and action and independent of sharding."""

    def __init__(self, ledger: Shards | None, column_count: int) -> None:
        self.reason_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # by column and action
        self._sample = (LEDGER_SCHEMA if ledger is None else ledger.schema).empty_table()
        stratum_size = max(MIN_SAMPLED_CELL_COUNT, SAMPLED_CELL_COUNT // max(column_count, 1))

        def sample_strata(rows: pa.Table) -> pa.Table:
            return rows.filter(_rank_within_strata(rows) < stratum_size)

        group_counts = Counter[LedgerGroup]()
        for counts, sample in ledger.map_shards(lambda s: (count_ledger_groups(s), sample_strata(s))) if ledger else ():
            group_counts.update(counts)
            self._sample = sample_strata(pa.concat_tables([self._sample, sample]))
        self.suggestions = count_suggestions(group_counts)
        for group, count in group_counts.items():
            self.reason_counts[group.column, group.action][group.reason or ""] += count

    def count_cells(self, action: str) -> int:
        return sum(counts.total() for (_, other), counts in self.reason_counts.items() if other == action)

    def sample_fills(self, column_name: str) -> pa.ChunkedArray:
        is_fill = (pc.field("column") == column_name) & (pc.field("action") == Action.FILLED.value)
        return self._sample.filter(is_fill)["new_value"]

    def sample_rows(self, max_row_count: int) -> list[dict[str, Any]]:
        """Return ledger rows drawn evenly from each column and action, so that rare repairs are among them."""
        order = np.argsort(_rank_within_strata(self._sample), kind="stable")
        return self._sample.take(order[:max_row_count]).to_pylist()


def _rank_within_strata(ledger: pa.Table) -> IntArray:
    """Return each row's rank among the rows of its column and action, ordered by a hash of `row`."""
    columns, actions = (pc.index_in(ledger[name], ledger[name].unique()).to_numpy() for name in ("column", "action"))
    strata = columns.astype(np.int64) * len(Action) + actions
    order = np.lexsort((ledger["row"].to_numpy().astype(np.uint64) * np.uint64(FIBONACCI_HASH_MULTIPLIER), strata))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    return ranks


def sample_observed_rows(source: Shards, column_names: Sequence[str]) -> pa.Table:
    """Return rows from a few evenly spaced shards. Reading all of them would take longer than rendering the page."""
    indexes = np.unique(np.linspace(0, len(source) - 1, OBSERVED_SHARD_COUNT).astype(int))
    row_count = OBSERVED_ROW_COUNT // len(indexes)
    return pa.concat_tables(
        Shards([source.read_shard(index, column_names)]).sample_rows(row_count) for index in indexes
    )


@dataclass(frozen=True)
class Bar:
    label: str | None  # None for the sum of all rarer values
    observed: float  # the fraction of the observed cells
    filled: float  # the fraction of the filled cells


@dataclass(frozen=True)
class DistributionPlot:
    bars: list[Bar]
    axis_labels: tuple[str, str] | None = None  # the range of a histogram, or None for a bar chart

    @property
    def max_fraction(self) -> float:
        return max(max(bar.observed, bar.filled) for bar in self.bars if bar.label is not None) or 1


def compare_distributions(column: ColumnProfile, observed: ArrowArray, fills: ArrowArray) -> DistributionPlot | None:
    """Return a plot of the text values `fills` beside the cells `observed`, or None if either has no value."""
    observed = decode_array(observed).filter(~compute_null_mask(observed))
    if not len(observed) or not len(fills):
        return None
    if column.is_continuous:
        return _build_histogram(column, observed, from_text(fills, observed.type))
    return _build_bar_chart(to_text(observed), to_text(fills))


def _build_histogram(column: ColumnProfile, observed_cells: ArrowArray, fills: ArrowArray) -> DistributionPlot | None:
    observed, filled = (
        numbers[~np.isnan(numbers)].clip(-MAX_PLOTTED_MAGNITUDE, MAX_PLOTTED_MAGNITUDE)
        for numbers in map(column.to_numbers, (observed_cells, fills))
    )
    if not len(observed) or not len(filled):
        return None
    bounds = [*np.quantile(observed, HISTOGRAM_QUANTILES, method="nearest"), np.median(filled)]
    low, high = min(bounds), max(bounds)
    bin_count = int(min(MAX_BIN_COUNT, high - low + 1)) if column.decimals == 0 else MAX_BIN_COUNT
    fractions = [
        np.histogram((values.clip(low, high) - low) / (high - low or 1), bin_count, (0, 1))[0] / len(values)
        for values in (observed, filled)
    ]
    bars = [Bar("", *pair) for pair in zip(*fractions, strict=True)]
    return DistributionPlot(bars, (_format_axis_label(column, low), _format_axis_label(column, high)))


def _format_axis_label(column: ColumnProfile, value: float) -> str:
    if not column.is_temporal:
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    seconds = float(np.clip(value, *DATETIME_RANGE_SECONDS))
    return (datetime(1970, 1, 1) + timedelta(seconds=seconds)).date().isoformat()


def _build_bar_chart(observed: pa.Array, fills: pa.Array) -> DistributionPlot:
    observed_counts, fill_counts = Counter(observed.to_pylist()), Counter(fills.to_pylist())
    all_bars = sorted(
        (
            Bar(label, observed_counts[label] / len(observed), fill_counts[label] / len(fills))
            for label in observed_counts | fill_counts
        ),
        key=lambda bar: (-bar.observed - bar.filled, bar.label),
    )
    min_weight = MIN_RELATIVE_LABEL_WEIGHT * (all_bars[0].observed + all_bars[0].filled)
    bars = [bar for bar in all_bars[:MAX_LABEL_COUNT] if bar.observed + bar.filled >= min_weight]
    if other_bars := all_bars[len(bars) :]:
        bars.append(Bar(None, sum(bar.observed for bar in other_bars), sum(bar.filled for bar in other_bars)))
    return DistributionPlot(bars)


def read_row_contexts(
    source: Shards, entries: Sequence[Mapping[str, Any]], fds: Sequence[FD]
) -> list[list[tuple[str, str | None]]]:
    """Return names and source texts for each of the ledger's `entries`. Columns that determine the cell come first."""
    names = [field.name for field in source.schema if is_supported_type(field.type)][:_MAX_READ_COLUMN_COUNT]
    rows = sorted({entry["row"] for entry in entries if entry["row"] < min(source.num_rows, MAX_CONTEXT_ROW_INDEX)})
    table = source.take_rows(np.array(rows, np.int64), names)
    text_by_row = {name: dict(zip(rows, to_text(table[name]).to_pylist(), strict=True)) for name in names}
    contexts = []
    for entry in entries:
        row, column = entry["row"], entry["column"]
        left_names = {name for fd in fds if fd.right == column for name in fd.left}
        others = [name for name in names if name != column and row in text_by_row[name]]
        shown = sorted(others, key=lambda name: name not in left_names)[:MAX_CONTEXT_CELL_COUNT]
        contexts.append([(_shorten_text(name) or "", _shorten_text(text_by_row[name][row])) for name in shown])
    return contexts


def _shorten_text(text: str | None) -> str | None:
    return text if text is None or len(text) <= MAX_CONTEXT_TEXT_LENGTH else f"{text[:MAX_CONTEXT_TEXT_LENGTH]}…"
