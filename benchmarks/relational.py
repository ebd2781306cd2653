"""Accuracy, NRMSE and time on tables with foreign keys, and the fraction of orphan keys that is reported.

A schema is a directory with a Parquet file for each table, and a `schema.json` with the arguments `keys` and
`foreign_keys` of `clean_tables`. The methods are `grimp_ops`, which is `clean_tables`, and `alone:NAME` and
`joined:NAME`, which run a method of the imputation benchmark on each table, or on its join with the related tables.
"""

import json
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import pandas as pd

import grimp_ops
from benchmarks.markdown import print_table
from benchmarks.methods import impute_table
from benchmarks.protocol import score_fills
from benchmarks.tables import parse_names
from grimp_ops.evaluate.metrics import is_numeric_series
from grimp_ops.spec.foreign_keys import ForeignKey

type Tables = dict[str, pd.DataFrame]

_HIDDEN_FRACTION = 0.2  # of the cells outside keys and foreign keys
_ORPHAN_FRACTION = 0.01  # of each foreign key's values
_MIN_SCORED_ROW_COUNT = 200
_MIN_JOINED_CELL_COUNT = 20  # non-null cells of a joined column


class Schema:
    def __init__(self, directory: Path) -> None:
        self.name, self.arguments = directory.name, json.loads((directory / "schema.json").read_text())
        self.tables = {name: pd.read_parquet(directory / f"{name}.parquet") for name in self.arguments["keys"]}
        self.foreign_keys = list(map(ForeignKey.model_validate, self.arguments["foreign_keys"]))
        self.scored_names = [name for name, table in self.tables.items() if len(table) >= _MIN_SCORED_ROW_COUNT]
        self.key_names = {name: set(key) for name, key in self.arguments["keys"].items()}
        for key in self.foreign_keys:
            self.key_names[key.table] |= set(key.columns)
            self.key_names[key.parent] |= set(key.parent_columns)

    def join_table(self, name: str, tables: Tables) -> pd.DataFrame:
        """Append the parents' columns, and the children's count, means, sums and most frequent values."""
        table, parts = tables[name], []
        for index, key in enumerate(self.foreign_keys):
            if key.table == name:
                other = tables[key.parent].drop(columns=list(self.key_names[key.parent] - set(key.parent_columns)))
                other, join_names = other.set_index(list(key.parent_columns)), list(key.columns)
            elif key.parent == name:
                other, join_names = self._aggregate_children(key, tables[key.table]), list(key.parent_columns)
            else:
                continue
            other = other.add_prefix(f"link{index}_")
            parts.append(table[join_names].join(other, on=join_names)[other.columns])
        return pd.concat([table, *(part.loc[:, part.count() >= _MIN_JOINED_CELL_COUNT] for part in parts)], axis=1)

    def _aggregate_children(self, key: ForeignKey, children: pd.DataFrame) -> pd.DataFrame:
        names = list(key.columns)
        groups = children.groupby(names)
        aggregates = {"count": groups.size()}
        for name in children.columns.difference(list(self.key_names[key.table])):
            if is_numeric_series(children[name]):
                aggregates |= {f"{name}_mean": groups[name].mean(), f"{name}_sum": groups[name].sum(min_count=1)}
            else:
                counts = children[[*names, name]].value_counts().reset_index()
                aggregates[name] = counts.drop_duplicates(names).set_index(names)[name]
        return pd.DataFrame(aggregates)


def impute_tables(method: str, schema: Schema, tables: Tables) -> Tables:
    if method == "grimp_ops":
        results = grimp_ops.clean_tables(tables, fill="all", **schema.arguments)
        return {name: result.table for name, result in results.items()}
    mode, _, table_method = method.partition(":")
    return {
        name: impute_table(table_method, schema.join_table(name, tables) if mode == "joined" else tables[name])
        for name in schema.scored_names
    }


def score_method(method: str, schema: Schema, seed: int) -> list[object]:
    hidden = {
        name: table.notna()
        & (np.random.default_rng(seed).random(table.shape) < _HIDDEN_FRACTION)
        & ~table.columns.isin(schema.key_names[name])
        for name, table in schema.tables.items()
    }
    start_times = np.array([perf_counter(), process_time()])
    filled = impute_tables(method, schema, {name: table.mask(hidden[name]) for name, table in schema.tables.items()})
    seconds = [perf_counter(), process_time()] - start_times
    scores = [score_fills(schema.tables[n], filled[n], hidden[n], schema.key_names[n]) for n in schema.scored_names]
    return [schema.name, method, *pd.DataFrame(scores).mean(), *(f"{value:.1f}" for value in seconds)]


def score_orphans(schema: Schema, seed: int) -> Iterator[list[object]]:
    """Replace the first column of some foreign key values by values that no parent has."""
    tables, random = {name: table.copy() for name, table in schema.tables.items()}, np.random.default_rng(seed)
    rows_by_key = {}
    for key in schema.foreign_keys:
        table, name = tables[key.table], key.columns[0]
        is_complete = table[list(key.columns)].notna().all(axis=1)
        rows = rows_by_key[key] = table.index[is_complete & (random.random(len(table)) < _ORPHAN_FRACTION)]
        parent_values = tables[key.parent][key.parent_columns[0]]
        table.loc[rows, name] += parent_values.max() + 1 if is_numeric_series(parent_values) else "x"
    results = grimp_ops.clean_tables(tables, **schema.arguments)
    for key, rows in rows_by_key.items():
        ledger, name = results[key.table].changes, key.columns[0]
        entries = ledger[(ledger["reason"] == "orphan") & (ledger["column"] == name) & ledger["row"].isin(rows)]
        repaired_rows = entries["row"][entries["action"] == "repaired"]
        is_right = results[key.table].table[name][repaired_rows] == schema.tables[key.table][name][repaired_rows]
        yield [str(key), len(rows), len(entries), len(repaired_rows), int(is_right.sum())]


def main(argv: list[str]) -> None:
    parser = ArgumentParser(prog="python -m benchmarks relational", description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+", metavar="SCHEMA")
    parser.add_argument("--methods", type=parse_names, default="grimp_ops,joined:lightgbm-lookups")
    parser.add_argument("--orphans", action="store_true", help="corrupt foreign keys instead of hiding cells")
    parser.add_argument("--seed", type=int, default=0, help="selects the cells")
    options = parser.parse_args(argv)
    schemas = map(Schema, options.directories)
    with warnings.catch_warnings(action="ignore"):
        if options.orphans:
            rows = (row for schema in schemas for row in score_orphans(schema, options.seed))
            print_table(["foreign key", "corrupted", "reported", "repaired", "repaired correctly"], rows)
        else:
            rows = (score_method(method, schema, options.seed) for schema in schemas for method in options.methods)
            print_table(["schema", "method", "accuracy", "NRMSE", "seconds", "CPU seconds"], rows)
