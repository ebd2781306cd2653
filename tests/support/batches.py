"""Daily batches of orders, and the faults that the batch gate must stop."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tests.support.partitions import get_date, replace_column

CITIES = np.array(["Houston", "Dallas", "Chicago", "Seattle", "Denver", "Boston", "Atlanta", "Phoenix"])
STATES = np.array(["TX", "TX", "IL", "WA", "CO", "MA", "GA", "AZ"])


def generate_batch(day_index, row_count=270):
    generator = np.random.default_rng(day_index)
    city_indexes = generator.integers(0, len(CITIES), row_count)
    columns = {
        "id": day_index * 100_000 + np.arange(row_count),
        "day": pa.array([get_date(day_index)] * row_count, pa.date32()),
        "city": pa.array(CITIES[city_indexes], pa.string()),
        "state": pa.array(STATES[city_indexes], pa.string()),
        "amount": pa.array(generator.lognormal(4, 1, row_count).round(2), mask=generator.random(row_count) < 0.03),
    }
    return pa.table(columns)


def convert_to_cents(table):
    return replace_column(table, "amount", pc.round(pc.multiply(table["amount"], 100)))


# Each fault, with a part of the message that it must give.
FAULTS = {
    "cents": (convert_to_cents, "'amount' are"),
    "nulls": (lambda table: replace_column(table, "amount", pa.nulls(len(table), pa.float64())), "'amount' is null"),
    "truncated": (lambda table: table.slice(0, 5), "There are 5 rows"),
    "empty": (lambda table: table.slice(0, 0), "There are no rows"),
    "swapped": (
        lambda table: table.rename_columns({"city": "state", "state": "city"}).select(table.column_names),
        "'city' and 'state' hold each other's values",
    ),
    "renamed": (lambda table: table.rename_columns({"city": "town"}), "'city' is missing. The column 'town' is new"),
}
