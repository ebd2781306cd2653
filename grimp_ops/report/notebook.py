"""The summary of a run as an HTML fragment, for a notebook. It holds names and counts, and no cell value."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

_MAX_TABLE_ROW_COUNT = 50  # pandas abbreviates a longer table


def render_notebook_summary(
    row_count: int,
    by_column: Mapping[str, Mapping[str, int]],
    checks: Sequence[Mapping[str, Any]],
    notes: Sequence[str],
) -> str:
    failures = [f"Failed: {check['name']}. {check['detail']}" for check in checks if not check["passed"]]
    paragraphs = [f"{row_count:,} rows. {len(checks) - len(failures)} of {len(checks)} checks passed.", *failures]
    fragments = [f"<p>{escape(text)}</p>" for text in paragraphs]
    counts = pd.DataFrame.from_dict({name: dict(row) for name, row in by_column.items()}, orient="index")
    counts = counts.fillna(0).astype(int).loc[lambda frame: frame.any(axis=1), lambda frame: frame.any(axis=0)]
    if counts.empty:
        fragments.append("<p>No cell was changed or flagged.</p>")
    else:
        counts = pd.concat([counts, counts.sum().to_frame("(all columns)").T])
        counts.columns = [action.replace("_", " ") for action in counts.columns]
        fragments.append(counts.to_html(max_rows=_MAX_TABLE_ROW_COUNT, border=0))
    fragments += [f"<p>{escape(note)}</p>" for note in notes]
    # These classes keep MathJax from typesetting a column name with dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(fragments)}</div>'
