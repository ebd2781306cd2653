"""Partitions of a file, whose columns are all text."""

from pathlib import Path

import pyarrow as pa
import pytest

from grimp_ops.errors import InputError
from tests.support.partitions import build_sales_spec, build_window, generate_sales, get_train_notes, run_partition
from tests.support.warehouses import SqliteFile


def write_csv(spec, rows, format_price="{:.2f}".format):
    lines = [
        f"{r['id']},{r['day']:%d.%m.%Y},{r['zip']},{r['city'] or ''},{r['product']},"
        + (format_price(r["price"]) if r["price"] else "")
        for r in rows.to_pylist()
    ]
    Path(spec.source).write_text("\n".join([",".join(rows.column_names), *lines]))


def test_run_step_keeps_trained_kinds_of_csv_and_publishes_to_database(tmp_path):
    database = SqliteFile(tmp_path / "shop.db")
    spec = build_sales_spec(tmp_path, source=tmp_path / "sales.csv", target={"url": database.url, "table": "clean"})
    write_csv(spec, generate_sales(20))
    run_partition(spec, None, build_window(20), "publish")
    # Without the trained profiles, 01.02.2027 is ambiguous, and the null prices have no kind.
    write_csv(spec, pa.concat_tables([generate_sales(20), generate_sales(31, 2, null_fraction=1)]))
    _, results = run_partition(spec, None, build_window(31), "publish")
    assert "Reused" in results["train"].notes[0]
    prices = [f"{price:.2f}" for price in generate_sales(31, 2, null_fraction=0)["price"].to_pylist()]
    assert database.run_sql("SELECT price FROM clean WHERE day = '2027-02-01'") == [(price,) for price in prices]
    assert run_partition(spec, None, build_window(40), "publish")[1]["publish"].rows == 0
    write_csv(spec, generate_sales(21), format_price=lambda price: "dear" if price > 5 else "cheap")
    assert "'price' has another type" in get_train_notes(spec, None, build_window(21))


def test_run_step_rejects_partition_column_without_dates(tmp_path):
    with pytest.raises(InputError, match=r"'zip'.*date_format"):
        run_partition(build_sales_spec(tmp_path, partition="zip"), generate_sales(0), build_window(0))
