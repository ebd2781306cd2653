"""A star schema on PostgreSQL, from `init` to `rollback`, through the command line."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from grimp_ops.cli.commands import app
from grimp_ops.demo.shop import generate_shop

SCHEMA_SQL = """
    CREATE TABLE customers (id int PRIMARY KEY, email text, segment text);
    CREATE TABLE products (id int PRIMARY KEY, list_price numeric(8, 2));
    CREATE TABLE orders (line_id int PRIMARY KEY, ordered_at date, customer_id int REFERENCES customers, email text,
        product_id int, unit_price numeric(8, 2), quantity int)"""
CONSTRAINT_SQL = """
    ALTER TABLE customers_clean ADD PRIMARY KEY (id);
    ALTER TABLE orders_clean ADD FOREIGN KEY (customer_id) REFERENCES customers_clean"""
NEW_ROWS_SQL = """
    INSERT INTO customers VALUES (101, 'abc123@example.com', 'trade');
    INSERT INTO orders SELECT 301, '2027-02-28', 101, NULL, id, list_price, 1 FROM products WHERE id = 1"""


@pytest.fixture
def spec_path(postgres, tmp_path, monkeypatch):
    postgres.run_sql(SCHEMA_SQL)
    tables = generate_shop(300)
    with postgres.connect() as connection:
        for name in ("customers", "products", "orders"):
            with connection.cursor().copy(f"COPY {name} FROM STDIN (FORMAT csv)") as copy:
                copy.write(tables[name].to_csv(index=False, header=False))
    postgres.run_sql("UPDATE orders SET unit_price = NULL WHERE line_id % 50 = 0")
    monkeypatch.setenv("SHOP_URL", postgres.url)
    keys = yaml.safe_load(CliRunner().invoke(app, ["init", "--url", "${SHOP_URL}"], catch_exceptions=False).stdout)
    assert keys["foreign_keys"] == ["orders(customer_id) -> customers(id)", "orders(product_id) -> products(id)"]
    del keys["tables"]["products"]["target"]
    path = tmp_path / "shop.yaml"
    path.write_text(yaml.safe_dump(keys | {"model": {"epochs": 1}, "publish": {"strategy": "merge"}}))
    return path


def invoke_command(*arguments, succeeds=True):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return json.loads(result.stdout)


def test_run_and_rollback_change_all_targets_or_none(postgres, spec_path):
    def count_rows():
        counts = (f"(SELECT count(*) FROM {name}_clean)" for name in ("customers", "orders"))
        return postgres.run_sql(f"SELECT {', '.join(counts)}")[0]

    def list_statuses(run_id):
        runs = invoke_command("history", spec_path)["runs"]
        return {run["table"]: run["status"] for run in runs if run["run_id"] == run_id}

    invoke_command("run", spec_path, "--run-id", "first")
    assert postgres.run_sql(
        "SELECT count(*) FROM orders_clean JOIN products ON unit_price = list_price AND id = product_id"
    ) == [(300,)]
    postgres.run_sql(
        f"{CONSTRAINT_SQL}; {NEW_ROWS_SQL}; ALTER TABLE orders_clean ADD CONSTRAINT c CHECK (line_id < 301)"
    )
    invoke_command("run", spec_path, "--run-id", "halfway", succeeds=False)
    assert count_rows() == (100, 300)
    assert list_statuses("halfway") == {"customers": "failed", "orders": "failed"}

    postgres.run_sql("ALTER TABLE orders_clean DROP CONSTRAINT c")
    invoke_command("run", spec_path, "--dry-run")  # the new order needs the new customer
    assert count_rows() == (100, 300)
    postgres.run_sql('CREATE TABLE IF NOT EXISTS orders_clean_decisions (line_id int, "column" text, value text)')
    postgres.run_sql("INSERT INTO orders_clean_decisions (line_id, \"column\", value) VALUES (50, 'unit_price', '1.5')")
    invoke_command("run", spec_path, "--run-id", "second")
    assert count_rows() == (101, 301)
    assert postgres.run_sql("SELECT unit_price FROM orders_clean WHERE line_id = 50") == [(1.5,)]
    assert postgres.run_sql("SELECT email FROM orders_clean WHERE line_id = 301") == [("abc123@example.com",)]

    postgres.run_sql("CREATE TABLE notes (customer_id int REFERENCES customers_clean); INSERT INTO notes VALUES (101)")
    invoke_command("rollback", spec_path, "--to", "first", succeeds=False)
    assert count_rows() == (101, 301)
    postgres.run_sql("DROP TABLE notes")
    rollback = invoke_command("rollback", spec_path, "--to", "first")
    assert count_rows() == (100, 300)
    assert list_statuses(rollback["run_id"]) == {"customers": "rollback", "orders": "rollback"}

    postgres.run_sql("UPDATE products SET list_price = NULL")
    rejected = invoke_command("run", spec_path, "--run-id", "broken", succeeds=False)
    assert "products" in json.dumps(rejected)
    assert count_rows() == (100, 300)
    assert list_statuses("broken") == {"customers": "rejected", "orders": "rejected"}
