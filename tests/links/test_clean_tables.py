import json
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import yaml
from typer.testing import CliRunner

import grimp_ops
from grimp_ops import InputError, Spec, ValidationFailed
from grimp_ops.cli.commands import app
from grimp_ops.data.shards import Shards
from grimp_ops.demo.shop import FOREIGN_KEYS, KEYS, generate_shop
from grimp_ops.links.builder import collect_context
from grimp_ops.links.messages import MessagePasser
from grimp_ops.pipeline import Run, run_all
from grimp_ops.spec import Window
from grimp_ops.spec.foreign_keys import ForeignKey

FAST = {"model": {"epochs": 1}}


def get_entries(result, column):
    return result.changes[result.changes["column"] == column].set_index("row")


@pytest.fixture(scope="module")
def shop():
    truth = generate_shop(400)
    orders, products = truth["orders"].astype({"customer_id": "float"}), truth["products"].copy()
    orders.loc[0, "customer_id"] = 9999  # its email names the parent
    orders.loc[1, ["customer_id", "email"]] = 9998, "new@example.com"
    orders.loc[2, "customer_id"] = np.nan
    orders.loc[3:6, "unit_price"] = np.nan
    orders.loc[7, "unit_price"] += 3
    orders.loc[8, "email"] = None
    orders.loc[10, "product_id"] = orders.loc[10, "product_id"] % 60 + 1  # it exists, but its price is another
    products.loc[products["id"] == orders.loc[9, "product_id"], "list_price"] = np.nan
    tables = truth | {"orders": orders, "products": products}
    formulas = ["orders.unit_price = products.list_price"]
    return (
        truth,
        tables,
        grimp_ops.clean_tables(tables, keys=KEYS, foreign_keys=FOREIGN_KEYS, formulas=formulas, **FAST),
    )


def test_clean_tables_repairs_orphan_only_if_one_parent_matches(shop):
    truth, _, results = shop
    entries = get_entries(results["orders"], "customer_id")
    assert entries[["action", "reason"]].to_numpy().tolist() == [
        ["repaired", "orphan"],
        ["flagged", "orphan"],
        ["filled", "determined"],
    ]
    assert entries["evidence"].str.contains("customers").all()
    expected = truth["orders"]["customer_id"]
    assert results["orders"].table["customer_id"][:3].tolist() == [expected[0], 9998, expected[2]]


def test_clean_tables_fills_and_repairs_copies_in_both_directions(shop):
    truth, tables, results = shop
    assert results["orders"].table["unit_price"].tolist() == truth["orders"]["unit_price"].tolist()
    assert get_entries(results["orders"], "unit_price").loc[10, "action"] == "flagged"
    assert get_entries(results["orders"], "unit_price")["evidence"].str.contains("products.list_price").all()
    assert "customers.email" in get_entries(results["orders"], "email").loc[8, "evidence"]
    (entry,) = get_entries(results["products"], "list_price").itertuples()
    assert (
        float(entry.new_value if entry.action == "filled" else entry.suggested_value)
        == truth["orders"].loc[9, "unit_price"]
    )
    assert "orders.unit_price" in entry.evidence
    for name, result in results.items():
        pd.testing.assert_frame_equal(grimp_ops.undo(result.table, result.changes), tables[name])


def test_clean_tables_solves_sum_for_total_or_line_and_flags_mismatch():
    amounts = np.random.default_rng(0).integers(100, 9000, 240) / 100
    lines = pl.DataFrame({"id": range(240), "invoice_id": np.arange(240) // 3, "amount": amounts})
    totals = amounts.reshape(-1, 3).sum(1).round(2).tolist()
    invoices = pa.table({"id": range(80), "total": [None, totals[1] + 7, *totals[2:]]})
    amounts_with_nulls = lines["amount"].clone().scatter([6, 9, 10], None)
    results = grimp_ops.clean_tables(
        {"invoices": invoices, "lines": lines.with_columns(amounts_with_nulls)},
        keys={"invoices": "id", "lines": "id"},
        foreign_keys="lines(invoice_id) -> invoices(id)",
        formulas=["invoices.total = sum(lines.amount)"],
        **FAST,
    )
    assert results["invoices"].table["total"].to_pylist() == [totals[0], totals[1] + 7, *totals[2:]]
    assert results["invoices"].changes["action"].to_pylist() == ["filled", "flagged"]
    assert results["lines"].table["amount"].equals(amounts_with_nulls.scatter(6, amounts[6]))


@pytest.mark.parametrize("factor", ["", " * (1 - lines.discount)"])
def test_clean_tables_fills_total_from_sum_of_products(factor):
    generator = np.random.default_rng(0)
    lines = pd.DataFrame({"invoice_id": np.arange(240) // 3, "quantity": generator.integers(1, 9, 240)})
    lines = lines.assign(price=generator.integers(100, 9000, 240) / 100, discount=generator.choice([0, 0.1, 0.15], 240))
    amounts = lines["quantity"] * lines["price"] * (1 - lines["discount"] * bool(factor))
    expected = amounts.groupby(lines["invoice_id"]).sum().round(2)
    invoices = pd.DataFrame({"id": range(80), "total": expected.mask(expected.index < 3)})
    results = grimp_ops.clean_tables(
        {"invoices": invoices, "lines": lines},
        keys={"invoices": "id"},
        foreign_keys="lines(invoice_id) -> invoices(id)",
        formulas=[f"invoices.total = sum(lines.quantity * lines.price{factor})"] if factor else [],
        **FAST,
    )
    assert results["invoices"].table["total"].tolist() == pytest.approx(expected.tolist(), abs=0.0101)
    assert results["invoices"].changes["evidence"].str.contains("lines.quantity * lines.price", regex=False).all()
    assert results["lines"].changes.empty


def test_clean_tables_fills_copy_from_named_one_of_two_parents():
    generator = np.random.default_rng(0)
    airports = pd.DataFrame({"id": range(150), "city": [f"{n:06x}" for n in generator.choice(2**24, 150, False)]})
    flights = pd.DataFrame(generator.integers(150, size=(200, 2)), columns=["origin", "destination"])
    expected = airports["city"][flights["destination"]].tolist()
    flights["city"] = [None] * 5 + expected[5:]
    # A weak copy: most crews are from the origin.
    is_local = generator.random(200) < 0.7
    flights["crew_city"] = airports["city"][flights["origin"].where(is_local, flights["origin"][::-1].array)].array
    flights.loc[:19, "crew_city"] = None
    result = grimp_ops.clean_tables(
        {"flights": flights, "airports": airports},
        foreign_keys=["flights(origin) -> airports(id)", "flights(destination) -> airports(id)"],
        formulas="flights.city = airports[destination].city",
        **FAST,
    )["flights"]
    assert result.table["city"].tolist() == expected
    entries = get_entries(result, "crew_city")
    entries = entries[entries["evidence"].str.contains("airports[origin].city", regex=False)]
    assert len(entries) >= 8 and (entries["action"] == "left_empty").all()
    assert entries["suggested_value"].tolist() == airports["city"][flights["origin"][entries.index]].tolist()


def test_clean_tables_hides_context_with_its_foreign_key():
    generator = np.random.default_rng(0)
    parents = pd.DataFrame({"id": range(20), "price": generator.integers(100, 9000, 20) / 100})
    children = pd.DataFrame({"parent_id": generator.integers(20, size=600), "noise": generator.integers(3, size=600)})
    children["amount"] = generator.random(600)
    result = grimp_ops.clean_tables(
        {"children": children, "parents": parents},
        foreign_keys="children(parent_id) -> parents(id)",
        fds="parents.price -> children.noise",  # it makes the price a context column
    )["children"]
    assert result.summary.quality < 0.15  # nothing but the price tells the key


def test_clean_tables_writes_only_existing_keys_with_composite_keys_and_cycles():
    teams = pd.DataFrame({"site": ["a", "a", "b"], "number": [1, 2, 1], "lead_id": [0, 1, 99]})
    staff = pd.DataFrame({"id": range(30), "site": ["a", "a", "b"] * 10, "number": [1.0, 2, 1] * 10})
    staff = staff.assign(manager_id=[0.0, 10, 20] * 10, mentor_id=[77.0] * 28 + [1, np.nan])
    staff.loc[2, "number"], staff.loc[5, "number"], staff.loc[4, "manager_id"] = 2, np.nan, np.nan
    foreign_keys = ["staff(site, number) -> teams(site, number)", "teams(lead_id) -> staff(id)"]
    foreign_keys += ["staff(manager_id) -> staff(id)", "staff(mentor_id) -> staff(id)"]
    keys = {"staff": "id", "teams": ["site", "number"]}
    results = grimp_ops.clean_tables(
        {"staff": staff, "teams": teams}, keys=keys, foreign_keys=foreign_keys, fill="all", **FAST
    )
    cleaned = results["staff"].table
    assert get_entries(results["teams"], "lead_id")["reason"].to_dict() == {2: "orphan"}
    assert get_entries(results["staff"], "number").loc[2, "reason"] == "orphan"
    assert (get_entries(results["staff"], "mentor_id")["reason"] == "orphan").sum() == 28
    assert cleaned.loc[4, "manager_id"] in (0, 10, 20)
    assert cleaned.loc[29, "mentor_id"] != 77 and cleaned.loc[5, "number"] != 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"foreign_keys": "a(b_id) -> c(id)"}, "Unknown table 'c'"),
        ({"foreign_keys": "a(bid) -> b(id)"}, "Unknown column 'bid'.*Did you mean 'b_id'"),
        ({"foreign_keys": "a(b_id) -> b(name)"}, "do not match"),
        ({"foreign_keys": "b(id) -> a(b_id)"}, "must be unique"),
        ({"foreign_keys": "a(id, b_id) -> b(id)"}, "equally many"),
        ({"foreign_keys": "a.b_id = b.id"}, "not of the form"),
        ({"foreign_keys": "a(b_id) -> b(id)", "partition": "id"}, "has a 'partition'"),
        ({"formulas": "a.b_id = b.id"}, "exactly one path"),
        ({"keys": {"c": "id"}}, "Unknown table 'c'"),
    ],
)
def test_clean_tables_refuses_invalid_links_before_detection(settings, message, monkeypatch):
    monkeypatch.setattr("grimp_ops.detect.engine.fit_detectors", None)
    tables = {"a": pa.table({"id": [1, 2], "b_id": [1, 1]}), "b": pa.table({"id": [1], "name": ["x"]})}
    with pytest.raises(InputError, match=message):
        grimp_ops.clean_tables(tables, **settings)


@pytest.mark.parametrize("name", ["a", "b"])
def test_collect_context_ignores_own_cells_and_shard_boundaries(name):
    generator = np.random.default_rng(0)
    arrays = {
        n: {"id": np.arange(40), "x": generator.random(40), "other": generator.integers(0, 40, 40)} for n in "abc"
    }
    texts = ["a(other) -> b(id)", "b(other) -> a(id)", "c(other) -> a(id)", "a(other) -> a(id)"]

    def collect_table(shard_row_count):
        tables = {n: pa.table(columns) for n, columns in arrays.items()}
        shards = {
            n: Shards([t.slice(i, shard_row_count) for i in range(0, 40, shard_row_count)]) for n, t in tables.items()
        }
        passer = MessagePasser(
            shards, dict.fromkeys(tables, Spec(key="id")), list(map(ForeignKey.model_validate, texts))
        )
        return pa.table(collect_context(passer, name, tables[name], np.arange(40)).arrays)

    arrays["a"]["other"][0] = arrays["b"]["other"][0] = 0
    expected = collect_table(40)
    assert "interpolated(x)" in expected.column_names
    assert any("sum(other x)" in label for label in expected.column_names)
    assert collect_table(7).equals(expected)
    arrays[name]["x"][0] = 1e6
    assert collect_table(40).slice(0, 1).equals(expected.slice(0, 1))


@pytest.fixture
def database_spec(tmp_path):
    tables = generate_shop(300)
    tables["orders"].loc[::50, "unit_price"] = np.nan
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        for name, table in tables.items():
            table.to_sql(name, connection, index=False)
    url = "sqlite:///shop.db"
    entries = {name: {"source": {"url": url, "table": name}, "key": key} for name, key in KEYS.items()}
    for name in ("orders", "customers"):
        entries[name]["target"] = {"url": url, "table": f"clean_{name}"}
    entries["orders"]["partition"] = "ordered_at"
    path = tmp_path / "shop.yaml"
    path.write_text(yaml.safe_dump({"tables": entries, "foreign_keys": FOREIGN_KEYS, **FAST}))
    return path


def execute_sql(spec_path, sql):
    with closing(sqlite3.connect(spec_path.with_suffix(".db"))) as connection, connection:
        return connection.execute(sql).fetchall()


def invoke_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_run_cleans_partitions_beside_cached_dimension(database_spec):
    first = invoke_command("run", database_spec, "--partition", "2027-01")
    second = invoke_command("run", database_spec, "--partition", "2027-02")
    assert [step["cached"] for step in second["tables"]["customers"]["steps"]] == [True] * 7
    assert [step["name"] for step in second["tables"]["products"]["steps"]] == ["extract"]
    assert execute_sql(database_spec, "SELECT count(*), count(unit_price) FROM clean_orders") == [(300, 300)]
    assert len(execute_sql(database_spec, "SELECT * FROM clean_orders")[0]) == 7
    assert {run["table"] for run in invoke_command("history", database_spec)["runs"]} == {"orders", "customers"}
    assert invoke_command("rollback", database_spec, "--table", "orders", "--to", first["run_id"])["rows"]
    invoke_command("gc", database_spec, "--keep-days", "0")


def test_run_all_publishes_all_targets_or_none(database_spec):
    spec, window = Spec.load(database_spec), Window.parse("2027-01")
    result = run_all(Run(spec, window=window))
    graph = grimp_ops.load_graph(spec)
    assert graph.validate() and graph["orders", "product_id", "products"].num_edges == result.tables["orders"].rows
    assert graph["products", "list_price", "products:value:list_price"].num_edges == 60
    assert not [node_type for node_type in graph.node_types if "." in node_type or "(" in node_type]
    execute_sql(database_spec, "UPDATE customers SET email = 'changed@example.com' WHERE id = 1")
    count_sql = "SELECT count(*) FROM clean_customers WHERE email LIKE 'changed%'"
    with pytest.raises(ValidationFailed, match=r"orders\.model_quality"):
        run_all(
            Run(
                spec.replace(tables=spec.tables | {"orders": spec.tables["orders"] | {"gates": {"min_quality": 1}}}),
                window=window,
            )
        )
    assert execute_sql(database_spec, count_sql) == [(0,)]
    execute_sql(database_spec, "UPDATE orders SET quantity = quantity + 1 WHERE line_id = 2")
    execute_sql(database_spec, "CREATE TRIGGER t BEFORE INSERT ON clean_orders BEGIN SELECT RAISE(ABORT, 'no'); END")
    with pytest.raises(grimp_ops.GrimpError):
        run_all(Run(spec, window=window))
    assert execute_sql(database_spec, count_sql) == [(0,)]
    execute_sql(database_spec, "DROP TRIGGER t")
    run_all(Run(spec, window=window))
    assert execute_sql(database_spec, count_sql) == [(1,)]


@pytest.mark.parametrize("backend", ["sqlite", "duckdb"])
def test_init_reads_declared_foreign_keys_and_proposes_others(backend, tmp_path):
    path = tmp_path / f"shop.{backend}"
    with closing({"sqlite": sqlite3, "duckdb": duckdb}[backend].connect(path)) as connection:
        for name in ("customers", "products"):
            connection.execute(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY)")
            connection.execute(f"INSERT INTO {name} VALUES (1), (2)")
        connection.execute(
            "CREATE TABLE orders (id INT, buyer INT REFERENCES customers (id), product_id INT, size INT)"
        )
        connection.execute("INSERT INTO orders VALUES (1, 1, 2, 1), (2, 1, 1, 2)")
        connection.commit()
    result = CliRunner().invoke(app, ["init", "--url", f"{backend}:///{path}"])
    assert result.exit_code == 0, result.output
    spec = Spec(**yaml.safe_load(result.stdout))
    assert list(map(str, spec.foreign_keys)) == ["orders(buyer) -> customers(id)", "orders(product_id) -> products(id)"]
    assert spec.get_table_specs()["orders"].key == ("id",)


@pytest.mark.parametrize("row_count", [0, 120])
def test_clean_tables_reads_text_and_categorical_keys(row_count):
    parents = pd.DataFrame({"code": [f"C{number:03}" for number in range(30)], "city": list("abcdefghij") * 3})
    children = parents.sample(row_count, replace=True, random_state=0).reset_index(drop=True)
    expected = children["code"].tolist()
    if row_count:
        children.loc[:2, "code"] = [f" {expected[0].lower()}", "C031", "N/A"]
    tables = {"child rows": children.astype("category"), "parents": parents}
    results = grimp_ops.clean_tables(tables, foreign_keys="child rows(code) -> parents(code)", **FAST)
    assert results["parents"].table.equals(parents)
    actual = results["child rows"].table["code"].tolist()
    assert actual[3:] == expected[3:]
    if row_count:
        assert actual[:2] == [expected[0], "C031"]
        assert get_entries(results["child rows"], "code")["reason"][:2].tolist() == ["orphan", "orphan"]


def test_clean_tables_keeps_amounts_that_contradict_wrong_parent():
    tables = generate_shop(300)
    orders = tables["orders"].assign(amount=lambda rows: (rows["unit_price"] * rows["quantity"]).round(2))
    orders, products = orders[["product_id", "quantity", "amount"]], tables["products"]
    products.loc[products["id"] == orders.loc[0, "product_id"], "list_price"] *= 10
    results = grimp_ops.clean_tables(
        {"orders": orders, "products": products},
        foreign_keys=FOREIGN_KEYS[1],
        formulas="orders.amount = orders.quantity * products.list_price",
        **FAST,
    )
    assert results["orders"].table.equals(orders)
    assert results["orders"].changes["evidence"].str.contains("products.list_price").any()
