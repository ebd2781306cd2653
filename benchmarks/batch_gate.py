"""How many real days of a dated table fail the batch gate, and how many injected faults do."""

from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.markdown import print_table
from benchmarks.tables import load_table, parse_names
from grimp_ops.data.shards import Shards
from grimp_ops.gate.judge import judge_profiles
from grimp_ops.gate.profiling import profile_window
from grimp_ops.gate.records import SECONDS_PER_DAY, BatchProfile, Violation
from grimp_ops.spec import Spec, Window

BACKFILL_DAY_COUNT = 7  # before the day with the fault
TRUNCATED_FRACTION = 5 / 273
type FaultInjector = Callable[[pa.Table, np.random.Generator], tuple[pa.Table, str] | None]


def main(argv: list[str]) -> None:
    parser = ArgumentParser(prog="python -m benchmarks batch_gate", description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV or Parquet table")
    parser.add_argument("--date", type=parse_names, required=True, help="its date column, or year,month,day")
    parser.add_argument("--every", type=int, default=5, help="inject each fault on every Nth day")
    parser.add_argument("--no-accept", action="store_true", help="leave a failed real day out of the history")
    parser.add_argument("--seed", type=int, default=0, help="chooses the columns of the faults")
    options = parser.parse_args(argv)

    generator, history = np.random.default_rng(options.seed), []
    failed_days, missed_faults, backfill_results = [], [], []
    injected_counts: Counter[str] = Counter()
    day_count = 0
    for day_count, (window, rows) in enumerate(split_days(load_table(options.table), options.date), 1):
        for fault, inject in FAULTS.items() if history and len(rows) and day_count % options.every == 0 else ():
            if injected := inject(rows, generator):
                injected_counts[fault] += 1
                profile, violations = judge_day(injected[0], window, history)
                if fault in FAULTS_OF_ONE_PARTITION and len(history) >= BACKFILL_DAY_COUNT:
                    backfill = [*history[-BACKFILL_DAY_COUNT:], profile, history[-1]]  # the last day may be short
                    found = judge_profiles(backfill, [], Spec()).violations
                    backfill_results.append(any(violation.partition == profile.label for violation in found))
                if not violations:
                    missed_faults.append((fault, str(window), injected[1]))
        profile, violations = judge_day(rows, window, history)
        if violations:
            failed_days.append([str(window), " ".join(violation.detail for violation in violations[:2])])
        if not (violations and options.no_accept):
            history.append(profile)
    title = f"{options.table.stem}: {len(failed_days)} of {day_count} real days fail"
    print_table(["day", "first violations"], failed_days, f"{title} ({len(failed_days) / day_count:.1%})")
    missed_counts = Counter(fault for fault, _, _ in missed_faults)
    totals = [(fault, count, missed_counts[fault]) for fault, count in injected_counts.items()]
    totals.append(("(all)", injected_counts.total(), missed_counts.total()))
    results = [[fault, count, f"{1 - missed / count:.1%}"] for fault, count, missed in totals if count]
    print_table(["fault", "injected", "failed"], results, "Injected faults")
    print_table(["fault", "day", "columns"], missed_faults, "Faults that passed")
    details = [[item.partition, item.detail] for item in judge_profiles(history, [], Spec()).violations]
    title = f"As a first backfill, in which {sum(backfill_results)} of {len(backfill_results)} injected faults fail"
    print_table(["real day that fails", "violation"], details, title)


def split_days(frame: pd.DataFrame, date_names: list[str]) -> Iterator[tuple[Window, pa.Table]]:
    """Yield every calendar day from the first to the last, also those without rows."""
    dates = pd.to_datetime(frame[date_names] if len(date_names) > 1 else frame[date_names[0]], utc=True).dt.date
    table = pa.Table.from_pandas(frame, preserve_index=False)
    indexes_by_day = frame.groupby(dates).indices
    for day in pd.date_range(min(indexes_by_day), max(indexes_by_day)).date:
        yield Window(day, day + timedelta(days=1)), table.take(indexes_by_day.get(day, np.empty(0, np.int64)))


def judge_day(rows: pa.Table, window: Window, history: list[BatchProfile]) -> tuple[BatchProfile, list[Violation]]:
    spec = Spec()
    profiles = profile_window(Shards([rows]), spec, window, SECONDS_PER_DAY)
    return profiles[0], judge_profiles(profiles, history, spec).violations


def _replace_column(table: pa.Table, name: str, cells: pa.Array | pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, cells)


def _list_filled_columns(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if table[name].null_count < len(table)]


def multiply_column(table: pa.Table, generator: np.random.Generator) -> tuple[pa.Table, str] | None:
    types = {name: table[name].type for name in _list_filled_columns(table)}
    names = [name for name, type_ in types.items() if pa.types.is_integer(type_) or pa.types.is_floating(type_)]
    if not (names := [name for name in names if pc.any(pc.not_equal(table[name], 0)).as_py()]):
        return None
    name = str(generator.choice(names))
    return _replace_column(table, name, pc.multiply(table[name], 100)), name


def null_column(table: pa.Table, generator: np.random.Generator) -> tuple[pa.Table, str]:
    name = str(generator.choice(_list_filled_columns(table)))
    return _replace_column(table, name, pa.nulls(len(table), table[name].type)), name


def swap_columns(table: pa.Table, generator: np.random.Generator) -> tuple[pa.Table, str] | None:
    """Swap two text columns. A swap of columns with different types would only test the check of types."""
    names = [name for name in _list_filled_columns(table) if pa.types.is_large_string(table[name].type)]
    if len(names) < 2:
        return None
    first, second = map(str, generator.choice(names, 2, replace=False))
    return _replace_column(_replace_column(table, first, table[second]), second, table[first]), f"{first}, {second}"


def rename_column(table: pa.Table, generator: np.random.Generator) -> tuple[pa.Table, str]:
    name = str(generator.choice(table.column_names))
    return table.rename_columns({name: f"{name}_v2"}), name


FAULTS: dict[str, FaultInjector] = {
    "a numeric column times 100": multiply_column,
    "a column all null": null_column,
    "2% of the rows": lambda table, _: (table.slice(0, max(1, round(len(table) * TRUNCATED_FRACTION))), ""),
    "no rows": lambda table, _: (table.slice(0, 0), ""),
    "two text columns swapped": swap_columns,
    "a column renamed": rename_column,
}


FAULTS_OF_ONE_PARTITION = FAULTS.keys() - {"no rows", "a column renamed"}  # a backfill has one schema
