"""Counts the suggestions in a ledger, and says why they were not written and which setting writes them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from grimp_ops.data.schemas import Action

type SuggestionCounts = dict[str, dict[str, int]]  # by column name, and then by a key of `ADVICE_BY_CAUSE`

_NULL_SETTING = "`null_means: missing` treats a column's nulls as lost values, and `fill: all` writes them all"
ADVICE_BY_CAUSE = {
    "low_confidence": ("no value is likely enough to be exactly right", "`fill: estimates` writes them"),
    "wide_interval": (
        "the number or date is only an estimate",
        "`fill: estimates` writes them, or a column's `tolerance` writes those that are close enough",
    ),
    "optional_column": ("the column looks optional", _NULL_SETTING),
    "true_null": ("the row suggests that the null is the true value", _NULL_SETTING),
    "flagged": ("the repair is uncertain", "`grimp-ops review` accepts them, or a lower `min_confidence` writes more"),
}
_MAX_NAMED_COLUMN_COUNT = 12  # in one line


class LedgerGroup(NamedTuple):
    column: str
    action: str
    reason: str | None
    has_suggestion: bool


def count_ledger_groups(ledger: pa.Table) -> Counter[LedgerGroup]:
    """Count the rows of one shard of a ledger. A format 1 ledger has no suggestions."""
    suggestions = ledger["suggested_value"] if "suggested_value" in ledger.column_names else pa.nulls(len(ledger))
    fields = pa.table(
        [ledger["column"], ledger["action"], ledger["reason"], suggestions.is_valid()], LedgerGroup._fields
    )
    groups = fields.group_by(fields.column_names, use_threads=False).aggregate([([], "count_all")]).to_pylist()
    return Counter({LedgerGroup(*map(group.get, LedgerGroup._fields)): group["count_all"] for group in groups})


def count_suggestions(group_counts: Counter[LedgerGroup]) -> SuggestionCounts:
    """Count the `left_empty` and `flagged` rows that have a `suggested_value`."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for group, count in group_counts.items():
        if group.has_suggestion and group.action != Action.NULLED:
            cause = group.reason if group.reason in ADVICE_BY_CAUSE else "low_confidence"
            counts[group.column]["flagged" if group.action == Action.FLAGGED else cause] += count
    return {name: dict(sorted(counts[name].items())) for name in sorted(counts)}


def describe_suggestions(counts: Mapping[str, Mapping[str, int]]) -> list[str]:
    """Return one line for each cause, with its columns and the setting that writes them."""
    lines = []
    for cause, (explanation, setting) in ADVICE_BY_CAUSE.items():
        if by_column := +Counter({name: by_cause.get(cause, 0) for name, by_cause in counts.items()}):
            names = [f"{name} ({count:,})" for name, count in by_column.most_common(_MAX_NAMED_COLUMN_COUNT)]
            others = f" and {len(by_column) - len(names):,} more columns" if len(by_column) > len(names) else ""
            lines.append(f"Suggested, not written, because {explanation}: {', '.join(names)}{others}. {setting}.")
    return lines
