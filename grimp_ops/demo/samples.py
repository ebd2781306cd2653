"""The files of `grimp-ops demo`, and the sample data of the example Dags and the example Dagster project."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from grimp_ops.demo.orders import FDS, FIRST_DAY, KEY, generate
from grimp_ops.errors import InputError

_MAX_EXAMPLE_COUNT = 8
_CYCLE_DAY_COUNT, _CYCLE_ROW_COUNT = 28, 8_400  # the generated rows that `load_orders` repeats
_SPEC_TEXT = f"""# Written by `grimp-ops demo`.
source: orders.csv
target: cleaned.csv
key: [{", ".join(KEY)}]
fds:
{"\n".join(f"  - {fd}" for fd in FDS)}
columns:
  unit_price: {{min: 0, null_values: [-999]}}
  status: {{allowed: [open, shipped, cancelled, returned]}}
"""


class Score(NamedTuple):
    """Cell counts. The field names are keys in the output of `grimp-ops demo --json`."""

    cells: int
    written: int  # cells that got a new value
    right: int


def write_demo_files(directory: Path, row_count: int) -> Path:
    """Write a dirty table, its ground truth and a spec into `directory`, and return the spec's path."""
    spec_file = directory / "orders.yaml"
    is_demo_directory = spec_file.is_file() and spec_file.read_bytes() == _SPEC_TEXT.encode()
    if directory.exists() and not is_demo_directory and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} holds something that the demo did not write. Name another with --folder.")
    directory.mkdir(parents=True, exist_ok=True)
    spec_file.write_bytes(_SPEC_TEXT.encode())
    orders = generate(row_count)
    write_csv(orders.dirty, directory / "orders.csv")
    write_csv(orders.truth, directory / "truth.csv")
    return spec_file


def write_csv(orders: pa.Table, path: Path) -> None:
    """Write `orders` to `path` with whole seconds, two decimals and no quotes."""
    index = orders.schema.get_field_index("ordered_at")
    orders = orders.set_column(index, "ordered_at", orders["ordered_at"].cast(pa.timestamp("s")))
    for index, field in enumerate(orders.schema):
        if pa.types.is_floating(field.type):
            orders = orders.set_column(index, field.name, orders[index].cast(pa.decimal128(12, 2)))
    csv.write_csv(orders, path, csv.WriteOptions(quoting_style="none", quoting_header="none"))


def score_demo_output(directory: Path) -> dict[str, Score]:
    """Compare the cleaned table in `directory` with the ground truth, by the state of each input cell."""
    dirty, cleaned, truth = (
        pd.read_csv(directory / f"{name}.csv", dtype=str, keep_default_na=False).to_numpy()
        for name in ("orders", "cleaned", "truth")
    )
    written = (cleaned != dirty) & (cleaned != "")
    groups = {
        "empty": (dirty == "") & (truth != ""),
        "wrong": (dirty != "") & (dirty != truth),
        "rightly empty": (dirty == "") & (truth == ""),
        "right already": (dirty != "") & (dirty == truth),
    }
    return {
        name: Score(*(int(np.sum(mask)) for mask in (cells, cells & written, cells & written & (cleaned == truth))))
        for name, cells in groups.items()
    }


def list_example_changes(ledger: pa.Table) -> list[list[str]]:
    """Return the first change in `ledger` for each pair of action and reason."""
    changes = ledger.to_pandas().dropna(subset="new_value").fillna({"old_value": "(empty)", "evidence": ""})
    examples = changes.drop_duplicates(["action", "reason"]).head(_MAX_EXAMPLE_COUNT)
    return examples[["row", "column", "old_value", "new_value", "evidence"]].astype(str).to_numpy().tolist()


def write_orders(path: Path, row_count: int = 2_000) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_csv(generate(row_count).dirty, path)


def load_orders(database: Path) -> None:
    """Replace the table `raw_orders` in the DuckDB file `database` with the last four weeks, including today.

    The generated weeks repeat with new ids, so a day has the same rows whenever it is loaded.
    """
    database.parent.mkdir(parents=True, exist_ok=True)
    today = datetime.now(UTC).date()
    with duckdb.connect(database) as connection:
        connection.register("weeks", generate(_CYCLE_ROW_COUNT, day_count=_CYCLE_DAY_COUNT).dirty)
        connection.execute(
            """
            CREATE OR REPLACE TABLE raw_orders AS
            FROM (
                SELECT weeks.* REPLACE (
                    line_id + cycle * $rows AS line_id,
                    order_id + cycle * $rows AS order_id,
                    ordered_at + to_days(cycle * $days) AS ordered_at,
                    (shipped_on + to_days(cycle * $days))::DATE AS shipped_on
                )
                FROM weeks, (VALUES ($cycle - 1), ($cycle)) AS cycles(cycle)
            )
            WHERE ordered_at::DATE BETWEEN $first AND $today
            ORDER BY line_id
            """,
            {
                "rows": _CYCLE_ROW_COUNT,
                "days": _CYCLE_DAY_COUNT,
                "cycle": (today - FIRST_DAY).days // _CYCLE_DAY_COUNT,
                "first": today - timedelta(days=_CYCLE_DAY_COUNT - 1),
                "today": today,
            },
        )
