import pyarrow as pa
import pytest

from grimp_ops.connectors.sql.connector import SqlSource
from grimp_ops.errors import InputError
from grimp_ops.spec import Database, Spec
from tests.support.servers import wait_until
from tests.support.warehouses import read_rows


def read_ids(*arguments, **keys):
    return read_rows(*arguments, **keys)[0]["id"].to_pylist()


@pytest.fixture
def raw_database(database):
    database.run_sql("CREATE TABLE raw (id INTEGER, name VARCHAR(9), day DATE)")
    database.run_sql("INSERT INTO raw VALUES (10, 'a%', '2027-01-01'), (2, ':b', '2027-01-02'), (3, '?', NULL)")
    return database


def test_open_snapshot_orders_by_query_then_key_then_storage(raw_database):
    assert read_ids(raw_database, "raw") == [10, 2, 3]
    assert read_ids(raw_database, "RAW", key="id") == [2, 3, 10]
    assert read_ids(raw_database, query="SELECT * FROM raw ORDER BY id DESC;", key="id") == [10, 3, 2]


def test_open_snapshot_keeps_placeholder_characters_in_a_query(raw_database):
    query = "SELECT * FROM raw WHERE name LIKE 'a%' OR name IN (':b', '?') -- all of them"
    assert read_ids(raw_database, query=query) == [10, 2, 3]
    assert read_ids(raw_database, query=query, day="2027-01-02", partition="day") == [2]


def test_open_snapshot_returns_the_schema_of_an_empty_partition(raw_database):
    rows, _ = read_rows(raw_database, "raw", day="2030-01-01", partition="day")
    assert (len(rows), rows.column_names) == (0, ["id", "name", "day"])


def test_open_snapshot_refuses_unknown_names_with_a_suggestion(raw_database):
    with pytest.raises(InputError, match=r"no table .*raws.*Did you mean 'raw'"):
        read_rows(raw_database, "raws")
    with pytest.raises(InputError, match="Did you mean 'day'"):
        read_rows(raw_database, "raw", day="2027-01-01", partition="days")
    with pytest.raises(InputError, match="nope"):
        read_rows(raw_database, query="SELECT nope FROM raw")
    with pytest.raises(InputError, match="'name' must hold dates"):
        read_rows(raw_database, "raw", day="2027-01-01", partition="name")


@pytest.mark.parametrize(
    ("sql_type", "values"),
    [
        (
            "TIMESTAMP",
            "'2027-01-01 23:59:59'; '2027-01-02 00:00:00'; '2027-01-02 23:59:59'; '2027-01-03 00:00'",
        ),
        ("VARCHAR(20)", "'2027-01-01T23:59:59'; '2027-01-02'; '2027-01-02T23:59'; '2027-01-03T00:00:00'"),
        ("INTEGER", "20270101; 20270102; 20270102; 20270103"),
    ],
)
def test_open_snapshot_includes_the_window_start_and_excludes_its_end(database, sql_type, values):
    database.run_sql(f"CREATE TABLE raw (id INTEGER, created_at {sql_type})")
    database.run_sql(f"INSERT INTO raw VALUES {', '.join(f'({i}, {v})' for i, v in enumerate(values.split(';')))}")
    assert read_ids(database, "raw", day="2027-01-02", partition="created_at") == [1, 2]


@pytest.mark.parametrize("database", ["postgres", "duck"], indirect=True)
def test_open_snapshot_uses_utc_unless_the_spec_names_a_time_zone(database):
    database.run_sql("CREATE TABLE raw AS SELECT 1 AS id, '2027-01-01 23:30+00'::timestamptz AS created_at")
    assert read_ids(database, "raw", day="2027-01-01", partition="created_at") == [1]
    berlin = {"column": "created_at", "timezone": "Europe/Berlin"}
    assert read_ids(database, "raw", day="2027-01-01", partition=berlin) == []
    assert read_ids(database, "raw", day="2027-01-02", partition=berlin) == [1]


def test_open_snapshot_ignores_concurrent_writes(postgres):
    postgres.run_sql("CREATE TABLE raw AS SELECT i AS id, repeat('x', 500) AS note FROM generate_series(1, 40000) i")
    with SqlSource(Database(url=postgres.url, table="raw"), Spec()).open_snapshot(None) as source:
        first = next(batch for batch in source.batches if len(batch))
        postgres.run_sql("DELETE FROM raw WHERE id > 30000; INSERT INTO raw VALUES (0, 'late')")
        rows = pa.concat_tables([first, *source.batches])
    assert len(first) < 20_000
    assert rows["id"].to_pylist() == list(range(1, 40_001))


def test_open_snapshot_cancels_the_query_when_closed_early(postgres):
    endless = "SELECT generate_series(1, 2000000000) AS id, repeat('x', 500) AS note"
    with SqlSource(Database(url=postgres.url, query=endless), Spec()).open_snapshot(None) as source:
        next(batch for batch in source.batches if len(batch))

    def is_idle():
        return not postgres.run_sql(
            "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'COPY%%' AND datname = current_database()"
        )

    wait_until(is_idle, 10)


def test_open_snapshot_refuses_duplicate_names_and_too_many_columns(postgres, duck):
    with pytest.raises(InputError, match="same name"):
        read_rows(postgres, query="SELECT 1 AS a, 2 AS a")
    duck.run_sql(f"CREATE TABLE raw ({', '.join(f'c{i} INTEGER' for i in range(2001))})")
    with pytest.raises(InputError, match="more than 2,000 columns"):
        read_rows(duck, "raw")


def test_open_snapshot_is_read_only(postgres):
    postgres.run_sql("CREATE SEQUENCE tickets")
    with pytest.raises(InputError, match="read-only"):
        read_rows(postgres, query="SELECT nextval('tickets')")


def test_open_snapshot_does_not_create_a_missing_file(sqlite, duck):
    for database in (sqlite, duck):
        with pytest.raises(InputError, match="does not exist"):
            read_rows(database, "raw")
        assert not database.path.exists()
