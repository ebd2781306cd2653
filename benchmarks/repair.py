"""Detection and repair on dirty tables, and false repairs on clean ones.

Each directory of DIRTY holds dirty.csv and clean.csv, row for row. A table with an fds.txt (one FD a line) is
run with those FDs and without. GIVEN is a YAML file that maps a directory's name to more keys of its spec.
The time ratio compares the CPU time of a default run with that of a run with every `detect` switch off.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from time import process_time
from typing import Any

import pandas as pd
import yaml

import grimp_ops
from benchmarks.markdown import print_table
from grimp_ops.data.schemas import CHANGING_ACTIONS, Action

F1_CONFIDENCE = 0.5
_NO_DETECTION = {name: False for name, is_on in grimp_ops.Spec().detect if is_on is True}
_TABLE_SUFFIXES = (".csv", ".parquet")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks repair", description=__doc__)
    parser.add_argument("--dirty", type=Path, help="a directory of dirty and clean pairs")
    parser.add_argument("--clean", type=Path, nargs="*", default=[], help="directories of clean tables")
    parser.add_argument("--given", type=Path, help="more keys of the spec, by table")
    parser.add_argument("--only", nargs="*", help="the names of the tables to run")
    parser.add_argument("--show", action="store_true", help="list the cells changed in clean tables")
    options = parser.parse_args(argv)

    def select_paths(paths: list[Path]) -> list[Path]:
        return [path for path in sorted(paths) if not options.only or path.stem in options.only]

    if options.dirty:
        given = yaml.safe_load(options.given.read_bytes()) if options.given else {}
        directories = select_paths([path.parent for path in options.dirty.glob("*/dirty.csv")])
        print_table(
            (
                *("Table", "Given", "Wrong cells", f"F1 at {F1_CONFIDENCE}", "Precision", "Recall"),
                *("Default repairs", "Right", "Detection precision", "Detection recall", "Time ratio"),
            ),
            (row for directory in directories for row in _score_dirty_table(directory, given.get(directory.name, {}))),
            "Dirty tables",
        )
    if paths := select_paths(
        [path for directory in options.clean for path in directory.iterdir() if path.suffix in _TABLE_SUFFIXES]
    ):
        changed_cells: list[tuple[object, ...]] = []
        header = ("Table", "Cells", "Repaired or nulled", "In 10,000", "Flagged")
        print_table(header, (_score_clean_table(path, changed_cells) for path in paths), "Clean tables")
        if options.show:
            print_table(("Table", "Row", "Column", "Old", "New", "Reason", "Evidence"), changed_cells, "Changed cells")


def read_texts(path: Path) -> pd.DataFrame:
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, dtype="string", keep_default_na=False, na_values=[""])


def compare_cells(left: pd.Series, right: pd.Series) -> pd.Series:
    """Return whether the cells hold equal text or equal numbers, or are both empty."""
    numbers = [pd.to_numeric(side.astype(object), errors="coerce") for side in (left, right)]
    return (left.fillna("") == right.fillna("")) | (numbers[0] == numbers[1])


def _score_dirty_table(directory: Path, keys: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    dirty, truth = read_texts(directory / "dirty.csv"), read_texts(directory / "clean.csv")
    truth.columns = dirty.columns
    error_count = sum(int((~compare_cells(dirty[name], truth[name])).sum()) for name in dirty)
    variants = [keys]
    if (directory / "fds.txt").exists():
        fds = (directory / "fds.txt").read_text(encoding="utf-8").strip().splitlines()
        variants.insert(0, keys | {"fds": fds})
    for given in variants:
        f1_ledger = _score_ledger(dirty, truth, given | {"min_confidence": F1_CONFIDENCE})
        changed = f1_ledger[f1_ledger["action"].isin(CHANGING_ACTIONS)]
        correct_count = int((changed["is_right"] & changed["was_wrong"]).sum())
        start = process_time()
        default = _score_ledger(dirty, truth, given)
        middle = process_time()
        _score_ledger(dirty, truth, given | {"detect": _NO_DETECTION})
        repairs = default[default["action"] == Action.REPAIRED]
        # An empty cell counts as detected when it is filled, and not merely for being empty.
        detected = default[default["action"] != Action.LEFT_EMPTY]
        yield (
            *(directory.name, ", ".join(given) or "nothing", error_count),
            *(
                2 * correct_count / (error_count + len(changed)),
                correct_count / max(len(changed), 1),
                correct_count / error_count,
            ),
            *(len(repairs), repairs["is_right"].astype(float).mean()),
            *(detected["was_wrong"].astype(float).mean(), detected["was_wrong"].sum() / error_count),
            (middle - start) / (process_time() - middle),
        )


def _score_ledger(dirty: pd.DataFrame, truth: pd.DataFrame, keys: dict[str, Any]) -> pd.DataFrame:
    """Return the ledger, scored against `truth`. These tables exceed the default `gates.max_changed`."""
    changes = grimp_ops.clean(dirty, gates={"max_changed": 1}, **keys).changes
    cells = truth.to_numpy()[changes["row"].to_numpy(int), truth.columns.get_indexer(changes["column"])]
    true_values = pd.Series(cells, changes.index, "string")
    old, new = (changes[name].astype("string") for name in ("old_value", "new_value"))
    return changes.assign(was_wrong=~compare_cells(old, true_values), is_right=compare_cells(new, true_values))


def _score_clean_table(path: Path, changed_cells: list[tuple[object, ...]]) -> tuple[object, ...]:
    table = read_texts(path)
    cells = sum(int((table[name].astype("string").str.strip().fillna("") != "").sum()) for name in table)
    changes = grimp_ops.clean(table).changes
    had_value = changes["old_value"].astype("string").str.strip().fillna("") != ""
    changed = changes[changes["action"].isin(CHANGING_ACTIONS) & had_value]
    shown = changed[["row", "column", "old_value", "new_value", "reason", "evidence"]]
    changed_cells += [(path.stem, *row) for row in shown.itertuples(index=False)]
    flagged = int((changes["action"] == Action.FLAGGED).sum())
    return path.stem, cells, len(changed), 10_000 * len(changed) / cells, flagged
