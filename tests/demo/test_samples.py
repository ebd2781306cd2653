import duckdb

from grimp_ops.demo.samples import load_orders


def test_load_orders_writes_four_weeks_with_unique_keys(tmp_path):
    load_orders(tmp_path / "orders.duckdb")
    with duckdb.connect(tmp_path / "orders.duckdb") as connection:
        query = "SELECT count(DISTINCT ordered_at::DATE), count(*) = count(DISTINCT line_id) FROM raw_orders"
        assert connection.execute(query).fetchone() == (28, True)
