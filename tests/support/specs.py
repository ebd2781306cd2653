"""Spec files for the tests of the orchestrators."""

import json
import socket
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import yaml

from grimp_ops.demo import FDS, KEY, generate

ROW_COUNT = 600
MARKER = "zq7marker"
EDITED_CITY = f"Conroe_{MARKER}"


def generate_orders():
    """Return three days of orders from 2026-01-01. Every city and status holds the marker."""
    table = generate(ROW_COUNT, day_count=3).dirty
    for name in ("city", "status"):
        marked = pc.binary_join_element_wise(table[name], pa.scalar(MARKER, table[name].type), "_")
        table = table.set_column(table.schema.get_field_index(name), name, marked)
    return table


def write_spec(directory, **spec_keys):
    """Write `orders.yaml` and its source, which has three shards."""
    Path(directory).mkdir(exist_ok=True)
    pq.write_table(generate_orders(), Path(directory, "orders.parquet"))
    locations = {"source": "orders.parquet", "target": "out/clean.parquet", "workdir": "work"}
    settings = {"key": list(KEY), "fds": list(FDS), "shard_rows": ROW_COUNT // 3, "model": {"epochs": 2}}
    path = Path(directory, "orders.yaml")
    path.write_text(yaml.safe_dump(locations | settings | spec_keys))
    return path


def write_failing_suite(directory):
    """Write a suite whose second expectation fails on cells that hold the marker."""
    expectations = [
        {"type": "expect_column_values_to_be_unique", "kwargs": {"column": "line_id"}},
        {"type": "expect_column_values_to_be_in_set", "kwargs": {"column": "status", "value_set": ["open"]}},
    ]
    Path(directory, "suite.json").write_text(json.dumps({"name": "orders", "expectations": expectations}))
    return "suite.json"


def read_published_files(directory):
    files = {path.name: path.read_bytes() for path in Path(directory, "out").glob("*")}
    assert files, "nothing was published"
    return files


def load_orders(database):
    """Create `raw_orders` in PostgreSQL, and return its row count by day."""
    table = generate_orders().select(["line_id", "ordered_at", "zip", "city", "state", "status"])
    with database.connect() as connection:
        connection.execute(
            "CREATE TABLE raw_orders (line_id bigint, ordered_at timestamp, zip text, city text, state text, "
            "status text)"
        )
        with connection.cursor().copy("COPY raw_orders FROM STDIN") as copy:
            for row in table.to_pylist():
                copy.write_row(list(row.values()))
    return dict(database.run_sql("SELECT ordered_at::date::text, count(*) FROM raw_orders GROUP BY 1"))


def write_warehouse_spec(directory, **spec_keys):
    endpoints = {
        "source": {"connection": "warehouse", "table": "raw_orders"},
        "target": {"connection": "warehouse", "table": "clean_orders"},
    }
    return write_spec(directory, **endpoints | {"fds": ["zip -> city, state"], "partition": "ordered_at"} | spec_keys)


@pytest.fixture
def closed_port():
    """A reserved loopback port with no listener, which simulates a server that is down."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def edit_target(directory):
    path = Path(directory, "out/clean.parquet")
    table = pq.read_table(path)
    cities = pa.array([EDITED_CITY, *table["city"][1:].to_pylist()], table["city"].type)
    pq.write_table(table.set_column(table.column_names.index("city"), "city", cities), path)


def read_decided_values(directory):
    ledger = pq.read_table(Path(directory, "out/clean.changes.parquet"))
    return ledger.filter(pc.field("reason") == "decision")["new_value"].to_pylist()
