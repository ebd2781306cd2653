"""Targets that must be refused, and errors that contain no cell value and no password."""

import traceback
from contextlib import nullcontext
from datetime import date
from types import SimpleNamespace

import pyarrow as pa
import pytest

from grimp_ops.connectors.base import check_target_is_not_source, create_destination, create_source
from grimp_ops.connectors.sql.connector import SqlDestination, SqlSource
from grimp_ops.errors import InputError, TransientError
from grimp_ops.spec import Database, Spec
from tests.support.servers import find_free_port
from tests.support.warehouses import DuckFile, SqliteFile, build_publication, publish_rows, read_rows

ROWS = pa.table({"id": [1]})
MARKER = "mArKeR"


def check_endpoints(database, source, target, target_url=None, **publish):
    spec = Spec(source={"url": database.url} | source, publish={"allow_overwrite": True} | publish)
    destination = SqlDestination(Database(url=target_url or database.url, table=target), spec, None)
    check_target_is_not_source(SqlSource(spec.source, spec), destination)
    destination.check_target()


def format_error(caught):
    assert caught.value.__context__ is None and caught.value.__cause__ is None
    return "".join(traceback.format_exception_only(caught.value))


def test_list_datasets_finds_the_source_through_queries_and_views(database):
    database.run_sql("CREATE TABLE orders (id INTEGER, clean INTEGER)")
    database.run_sql("CREATE TABLE other (n INTEGER)")
    database.run_sql("CREATE VIEW recent AS SELECT id FROM other, orders")
    for source in (
        {"table": "orders"},
        {"table": "recent"},
        {"query": "SELECT id FROM /* here */ orders o"},
        {"query": "WITH r AS (SELECT * FROM recent) SELECT * FROM other JOIN r ON n = id"},
    ):
        with pytest.raises(InputError, match="is the source"):
            check_endpoints(database, source, '"ORDERS"')
    with pytest.raises(InputError, match="is the source"):
        check_endpoints(database, {"table": "orders"}, "clean", ledger="orders")
    database.run_sql("CREATE TABLE clean (id INTEGER)")
    check_endpoints(database, {"query": "SELECT id, clean FROM orders"}, "clean")


def test_list_datasets_ignores_url_aliases_and_includes_partitions(postgres, postgres_server):
    postgres.run_sql(
        "CREATE TABLE orders (id int) PARTITION BY RANGE (id); CREATE TABLE rest PARTITION OF orders DEFAULT"
    )
    alias_url = postgres.url.replace("postgresql:", "postgres+psycopg2:") + "?sslmode=disable"
    for source, target in (("orders", "public.orders"), ("orders", "rest"), ("rest", "orders")):
        with pytest.raises(InputError, match="is the source"):
            check_endpoints(postgres, {"table": source}, target, alias_url)
    other_database = postgres_server.create_database()
    other_database.run_sql("CREATE TABLE orders (id int)")
    check_endpoints(postgres, {"table": "orders"}, "orders", other_database.url)


@pytest.mark.parametrize("database", ["sqlite", "duck"], indirect=True)
def test_list_datasets_follows_a_link_to_the_database_file(database, tmp_path):
    database.run_sql("CREATE TABLE orders (id INTEGER)")
    (tmp_path / "link.db").symlink_to(database.path)
    with pytest.raises(InputError, match="is the source"):
        check_endpoints(database, {"table": "orders"}, "main.orders", type(database)(tmp_path / "link.db").url)


@pytest.mark.parametrize("table", ["clean", "clean_changes"])
def test_publish_table_keeps_foreign_rows_unless_allowed(database, table):
    database.run_sql(f"CREATE TABLE {table} (id INTEGER)")
    database.run_sql(f"INSERT INTO {table} VALUES (7)")
    with pytest.raises(InputError, match=f"{table} has rows that grimp-ops did not write"):
        publish_rows(database, ROWS, key="id")
    assert database.run_sql(f"SELECT id FROM {table}") == [(7,)]
    publish_rows(database, ROWS, key="id", publish={"allow_overwrite": True})
    publish_rows(database, pa.table({"id": [2]}), key="id")
    assert database.run_sql(f"SELECT id FROM {table}") == [(2,)]


def test_publish_table_refuses_a_recreated_table_that_the_user_made(database):
    database.run_sql("CREATE TABLE clean (id BIGINT)")
    publish_rows(database, ROWS)
    publish_rows(database, pa.table({"id": [8, 9]}))
    database.run_sql("DROP TABLE clean")
    database.run_sql("CREATE TABLE clean (id BIGINT)")
    database.run_sql("INSERT INTO clean VALUES (7)")
    with pytest.raises(InputError, match="did not write"):
        publish_rows(database, ROWS)
    assert database.run_sql("SELECT id FROM clean") == [(7,)]


@pytest.mark.parametrize("column", ["theirs", "id"])
def test_publish_table_refuses_a_recreated_table(database, column):
    publish_rows(database, ROWS)
    database.run_sql("DROP TABLE clean")
    database.run_sql(f"CREATE TABLE clean AS SELECT 7 AS {column}")
    with pytest.raises(InputError, match="did not write"):
        publish_rows(database, ROWS)


@pytest.mark.parametrize("database", ["postgres", "mariadb"], indirect=True)
def test_publish_table_refuses_a_cascading_delete_but_not_a_merge(database):
    database.run_sql("CREATE TABLE clean (id BIGINT PRIMARY KEY)")
    publish_rows(database, ROWS, key="id", publish={"strategy": "merge"})
    database.run_sql("CREATE TABLE child (id BIGINT, FOREIGN KEY (id) REFERENCES clean (id) ON DELETE CASCADE)")
    database.run_sql("INSERT INTO child VALUES (1)")
    with pytest.raises(InputError, match=r"rows of \w+\.child"):
        publish_rows(database, pa.table({"id": [1, 2]}))
    publish_rows(database, pa.table({"id": [1, 2]}), key="id", publish={"strategy": "merge"})
    assert database.run_sql("SELECT id FROM child") == [(1,)]


def test_publish_table_names_the_cause_of_an_invalid_target(postgres, mariadb, sqlite):
    postgres.run_sql("CREATE VIEW clean AS SELECT 1 AS id")
    mariadb.run_sql("CREATE TABLE clean (id INTEGER) ENGINE = MyISAM")
    for database, table, cause in (
        (postgres, "clean", "is a view"),
        (postgres, "x" * 60, "63 bytes"),
        (mariadb, "clean", "no transactions"),
        (sqlite, "mart.clean", "no schemas"),
    ):
        with pytest.raises(InputError, match=cause):
            publish_rows(database, ROWS, table)
    sqlite.run_sql("CREATE TABLE raw (id INTEGER)")
    with pytest.raises(InputError, match="needs a 'key'"):
        check_endpoints(sqlite, {"table": "raw"}, "clean", strategy="merge")


@pytest.mark.parametrize("database", ["postgres", "mariadb"], indirect=True)
def test_open_adapter_reports_a_wrong_password_without_showing_it(database):
    with pytest.raises(InputError, match=r"password authentication failed|Access denied") as caught:
        read_rows(SimpleNamespace(url=database.build_url("grimp", MARKER)), "raw")
    assert MARKER not in format_error(caught)


@pytest.mark.parametrize("scheme", ["postgresql", "mysql+pymysql"])
def test_open_adapter_reports_a_refused_connection_as_transient(scheme):
    with pytest.raises(TransientError, match="refused") as caught:
        read_rows(SimpleNamespace(url=f"{scheme}://grimp:{MARKER}@127.0.0.1:{find_free_port()}/shop"), "raw")
    assert MARKER not in format_error(caught)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"postgresql://a:b@{MARKER}@127.0.0.1/shop", "not of the form"),
        (f"postgresql://a:{MARKER}", "not of the form"),
        (f"host=127.0.0.1 password={MARKER}", "not of the form"),
        (f"nodialect://a:{MARKER}@127.0.0.1/shop", "driver for 'nodialect'"),
        ("sqlite://", "in memory"),
    ],
)
def test_open_adapter_refuses_an_invalid_url_without_showing_it(url, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read_rows(SimpleNamespace(url=url), "raw")
    assert MARKER not in str(caught.value)


def test_publish_table_refuses_a_read_only_user(postgres, mariadb):
    postgres.run_sql("CREATE USER reader PASSWORD 'p@ss/word' IN ROLE pg_read_all_data")
    mariadb.run_sql(f"GRANT SELECT ON {mariadb.name}.* TO reader IDENTIFIED BY 'p@ss/word'")
    for database in (postgres, mariadb):
        publish_rows(database, ROWS)
        reader = SimpleNamespace(url=database.build_url("reader", "${READER_PASSWORD}"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("READER_PASSWORD", "p@ss/word")
            with pytest.raises(InputError, match=r"Cannot write .*clean.*denied"):
                publish_rows(reader, pa.table({"id": [2]}))
            assert read_rows(reader, "clean")[0].equals(ROWS)


def test_publish_table_omits_cell_values_from_errors(database):
    database.run_sql("CREATE TABLE clean (code VARCHAR(9) UNIQUE)")
    with pytest.raises(InputError, match="Cannot write clean") as caught:
        publish_rows(database, pa.table({"code": [MARKER, MARKER]}))
    assert MARKER not in format_error(caught)


@pytest.mark.parametrize("database", ["postgres", "duck"], indirect=True)
def test_open_snapshot_omits_cell_values_from_errors(database):
    cell = f"CASE WHEN i < 300000 THEN '1' ELSE '{MARKER}' END"
    database.run_sql(f"CREATE TABLE raw AS SELECT {cell} AS code FROM generate_series(1, 300000) t(i)")
    with pytest.raises(InputError, match="Cannot read a query") as caught:
        read_rows(database, query="SELECT code::integer FROM raw")
    assert MARKER not in format_error(caught)


def test_list_datasets_is_not_misled_by_comment_markers_in_literals(database):
    database.run_sql("CREATE TABLE orders (code VARCHAR(9))")
    with pytest.raises(InputError, match="is the source"):
        check_endpoints(database, {"query": "SELECT replace(code, '--', '-') AS code FROM orders"}, "orders")


def test_list_datasets_follows_functions(postgres, mariadb, duck):
    for database, definition in (
        (
            postgres,
            "FUNCTION get_max() RETURNS int AS 'BEGIN RETURN (SELECT max(id) FROM clean); END' LANGUAGE plpgsql",
        ),
        (mariadb, "FUNCTION get_max() RETURNS int READS SQL DATA RETURN (SELECT max(id) FROM clean)"),
        (duck, "MACRO get_max() AS (SELECT max(id) FROM clean)"),
    ):
        database.run_sql("CREATE TABLE clean (id INTEGER)")
        database.run_sql(f"CREATE {definition}")
        with pytest.raises(InputError, match="is the source"):
            check_endpoints(database, {"query": "SELECT get_max() AS id"}, "clean")
    with pytest.raises(InputError, match="is the source"):
        check_endpoints(duck, {"query": "SELECT * FROM query_table('clean')"}, "clean")


def check_spec_endpoints(**spec_keys):
    spec = Spec(**spec_keys)
    check_target_is_not_source(create_source(spec), create_destination(spec, None))


@pytest.mark.parametrize("database_class", [SqliteFile, DuckFile])
def test_list_datasets_protects_a_database_file_from_a_file_target(database_class, tmp_path):
    database = database_class(tmp_path / "shop.db")
    database.run_sql("CREATE TABLE orders (id INTEGER)")
    (tmp_path / "out.csv").symlink_to(database.path)
    with pytest.raises(InputError, match="is the source"):
        check_spec_endpoints(source={"url": database.url, "table": "orders"}, target=tmp_path / "out.csv")
    with pytest.raises(InputError, match="is the source"):
        check_spec_endpoints(source=tmp_path, target={"url": database.url, "table": "clean"})


@pytest.mark.parametrize("relation", ["'{}/in/a.csv'", "read_csv(['{}/in/a.csv'])", "read_csv('{}/in/*.csv')"])
def test_list_datasets_protects_the_files_that_duckdb_reads(duck, tmp_path, relation):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("id\n1\n")
    duck.run_sql(f"CREATE VIEW orders AS SELECT * FROM {relation.format(tmp_path)}")
    source = {"url": duck.url, "table": "orders"}
    check_spec_endpoints(source=source, target=tmp_path / "out.csv")
    check_spec_endpoints(source=source, target={"url": duck.url, "table": "clean"})
    with pytest.raises(InputError, match="is the source"):
        check_spec_endpoints(source=source, target=tmp_path / "in/a.csv")


@pytest.mark.parametrize("database", ["postgres", "mariadb", "sqlite"], indirect=True)
def test_publish_table_never_cascades_into_another_partition(database):
    foreign_key = "FOREIGN KEY (parent) REFERENCES clean (id) ON DELETE CASCADE"
    database.run_sql(f"CREATE TABLE clean (id BIGINT PRIMARY KEY, day DATE, parent BIGINT, {foreign_key})")
    rows = pa.table({"id": [1, 2], "day": [date(2027, 1, 1), date(2027, 1, 2)], "parent": [None, 1]})
    publish_rows(database, rows, key="id", partition="day")
    with nullcontext() if isinstance(database, SqliteFile) else pytest.raises(InputError, match="ON DELETE"):
        publish_rows(database, rows.slice(0, 1), day="2027-01-01", key="id", partition="day")
    assert database.run_sql("SELECT id FROM clean ORDER BY id") == [(1,), (2,)]


def test_publish_table_refuses_a_cascade_from_a_leaf_partition_or_another_schema(postgres, mariadb):
    postgres.run_sql(
        """CREATE TABLE clean (id bigint) PARTITION BY RANGE (id);
           CREATE TABLE leaf PARTITION OF clean (PRIMARY KEY (id)) DEFAULT;
           CREATE TABLE notes (id bigint REFERENCES leaf ON DELETE CASCADE)"""
    )
    mariadb.run_sql("CREATE TABLE clean (id BIGINT PRIMARY KEY)")
    mariadb.run_sql(f"CREATE DATABASE other_{mariadb.name}")
    foreign_key = f"FOREIGN KEY (id) REFERENCES {mariadb.name}.clean (id) ON DELETE CASCADE"
    mariadb.run_sql(f"CREATE TABLE other_{mariadb.name}.clean (id BIGINT, {foreign_key})")
    for database, expected in ((postgres, "public.notes"), (mariadb, "other_")):
        publish_rows(database, ROWS)
        with pytest.raises(InputError, match=f"rows of {expected}"):
            publish_rows(database, pa.table({"id": [2]}))


@pytest.mark.parametrize("strategy", ["replace", "merge"])
@pytest.mark.parametrize("definition", ["INTEGER CHECK (quantity < 3)", "INTEGER UNIQUE"])
def test_check_constraints_reports_violation_and_writes_nothing(database, definition, strategy):
    database.run_sql(f"CREATE TABLE clean (id INTEGER, quantity {definition})")

    def check_quantities(quantities):
        rows = pa.table({"id": [1, 2], "quantity": quantities})
        destination, request = build_publication(database, rows, key="id", publish={"strategy": strategy})
        destination.check_constraints(request)

    check_quantities([1, 2])
    with pytest.raises(InputError, match="Cannot write clean"):
        check_quantities([3, 3])
    assert database.run_sql("SELECT count(*) FROM clean") == [(0,)]
