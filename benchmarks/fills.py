"""Recovery, precision and calibration of the default settings. With `--rate 0`, their changes to undamaged tables."""

from pathlib import Path

import numpy as np
import pandas as pd

import grimp_ops
from benchmarks.markdown import print_table
from benchmarks.tables import add_scoring_options, build_table_parser, find_tables, list_table_fds, load_table
from grimp_ops.data.arrays import from_text, to_text
from grimp_ops.data.frames import from_frame
from grimp_ops.evaluate.metrics import sample_holdout_mask
from grimp_ops.profile.inference import infer_profiles

HEADER = (
    *("hidden", "written", "right", "stated confidence", "recovered", "one unit off", "inside the interval"),
    *("source nulls filled", "values changed"),
)


def main(argv: list[str]) -> None:
    parser = build_table_parser("fills", __doc__)
    add_scoring_options(parser)
    parser.add_argument("--rate", type=float, default=0.05, help="the fraction of cells to hide")
    parser.add_argument("--max-rows", type=int, help="use only the first rows of each table")
    parser.add_argument("--ledgers", type=Path, help="a directory for the scored ledgers, as Parquet")
    options = parser.parse_args(argv)
    ledgers = {}
    for path in sorted(find_tables(options.directory, options.tables)):
        truth = load_table(path)[: options.max_rows]
        hidden = sample_holdout_mask(truth, options.rate, options.seed)
        changes = grimp_ops.clean(truth.mask(hidden), fds=list_table_fds(path, options)).changes
        ledgers[path.stem] = score_ledger(truth, hidden, changes)
        if options.ledgers:
            options.ledgers.mkdir(parents=True, exist_ok=True)
            ledgers[path.stem].to_parquet(options.ledgers / f"{path.stem}.parquet")
    ledgers["**all**"] = pd.concat(ledgers.values())
    rows = [[name, *summarize_ledger(ledger)] for name, ledger in ledgers.items()]
    print_table(["table", *HEADER], rows, f"Default settings, {options.rate:.0%} hidden")


def score_ledger(truth: pd.DataFrame, hidden: pd.DataFrame, changes: pd.DataFrame) -> pd.DataFrame:
    """Return `changes` with the columns `is_hidden`, `is_exact`, `is_rounded` and `is_in_interval`."""
    table = from_frame(truth.mask(hidden).fillna(truth))  # has the types of the table that was cleaned
    parts = []
    for column in infer_profiles(table, grimp_ops.Spec()):
        entries = changes[changes["column"] == column.name]
        rows = entries["row"].to_numpy()
        true_cells = table[column.name].take(rows)
        is_exact = (entries["new_value"] == to_text(true_cells).to_numpy(zero_copy_only=False)).to_numpy()
        is_rounded, is_in_interval = False, np.full(len(rows), np.nan)
        if column.is_continuous:
            true_numbers = column.to_numbers(true_cells)
            written = column.to_numbers(from_text(from_frame(entries[["new_value"]])[0], true_cells.type))
            is_exact = is_exact | np.isclose(written, true_numbers, rtol=1e-12, atol=0)
            # A decimal that a formula computes may be off by one unit of rounding.
            is_computed = (entries["reason"] == "determined") & entries["evidence"].str.contains("formula|=", na=False)
            is_rounded = ~is_exact & is_computed & (column.unit < 1) & (abs(written - true_numbers) < 1.5 * column.unit)
            is_inside = (entries["lower"] <= true_numbers) & (true_numbers <= entries["upper"])
            is_in_interval = is_inside.astype(float).where(entries["lower"].notna() & np.isnan(written))
        is_hidden = hidden[column.name].to_numpy()[rows]
        parts.append(
            entries.assign(is_hidden=is_hidden, is_exact=is_exact, is_rounded=is_rounded, is_in_interval=is_in_interval)
        )
    return pd.concat(parts, ignore_index=True)


def summarize_ledger(ledger: pd.DataFrame) -> list[object]:
    hidden, others = ledger[ledger["is_hidden"]], ledger[~ledger["is_hidden"]]
    written = hidden[hidden["action"] == "filled"]
    is_right = written["is_exact"] | written["is_rounded"]
    changed = others[others["action"].isin(["filled", "repaired", "nulled"])]
    return [
        len(hidden),
        len(written),
        is_right.mean(),
        written["confidence"].mean(),
        is_right.sum() / max(len(hidden), 1),
        int(written["is_rounded"].sum()),
        hidden["is_in_interval"].mean(),
        int(changed["old_value"].isna().sum()),
        int(changed["old_value"].notna().sum()),
    ]
