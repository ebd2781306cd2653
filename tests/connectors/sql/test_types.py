"""A value that is read and published again is unchanged."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from grimp_ops.errors import InputError
from tests.support.warehouses import publish_rows, read_rows

EXACT = "123456789012345678901234.12345678901234"
POSTGRES = {
    "numeric(38,14)": [EXACT, "-0.00000000000001"],
    "numeric": ["1.50", "1.5"],
    "numeric(60,2)": ["1" * 50, "0"],
    "numeric(8,2)": ["NaN", "1.25"],
    "bigint": [2**63 - 1, 2**53 + 1],
    "smallint": [-32768, 0],
    "real": ["0.1", "-Infinity"],
    "double precision": ["NaN", "1.7976931348623157e308"],
    "boolean": ["t", "f"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"] * 2,
    "jsonb": ['{"a": [1, null, "x,\\"y"]}', "null"],
    "json": ['{"b":  1,\n"a": 2}', '""'],
    "integer[]": ["{{1,2},{3,NULL}}", "{}"],
    "text[]": ['{"a,b","","NULL",NULL}', "{x}"],
    "mood": ["sad", "ok"],
    "timestamptz": ["1850-01-01 00:00:00.000001+05:30", "2027-03-28 02:30:00+00"],
    "timestamp": ["0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"],
    "timestamp(3) with time zone": ["infinity", "2027-01-01"],
    "date": ["0044-03-15 BC", "2027-01-01"],
    "time": ["24:00:00", "01:02:03.5"],
    "interval": ["1 mon -2 days 00:00:03", "-1 year"],
    "bytea": ["\\x00ff", ""],
    "text": ["", '\\.\r\n"a",\\N'],
    "char(4)": ["a", "NULL"],
    "inet": ["10.0.0.1/8", "::1"],
    "int4range": ["[1,5)", "empty"],
}
DUCKDB = {
    "DECIMAL(38,14)": [EXACT, "0"],
    "BIGINT": [2**63 - 1, 2**53 + 1],
    "UBIGINT": [2**64 - 1, 0],
    "HUGEINT": [2**127 - 1, 0],
    "DOUBLE": ["NaN", "0.1"],
    "UUID": POSTGRES["uuid"],
    "JSON": ['{"a": 1}', "null"],
    "VARCHAR[]": ['["a,b", NULL, ""]', "[]"],
    "STRUCT(a INTEGER, b DATE)": ["{a: 1, b: 2027-01-01}", "{a: NULL, b: NULL}"],
    "MAP(VARCHAR, INTEGER)": ["{a=1}", "{}"],
    "ENUM('sad', 'ok')": ["sad", "ok"],
    "TIMESTAMPTZ": ["2027-01-01 00:00:00.000001+05:30", "2027-01-01"],
    "TIMESTAMP_NS": ["2027-01-01 00:00:00.000000001", "2027-01-01"],
    "TIMESTAMPTZ_NS": ["2027-01-01 00:00:00.000000001+00", "2027-01-01"],
    "TIME_NS": ["24:00:00", "01:02:03.123456789"],
    "DATE": ["infinity", "2027-01-01"],
    "TIME": ["01:02:03.5", "00:00"],
    "INTERVAL": ["1 month 2 days", "3 seconds"],
    "BLOB": ["\\x00\\xFF", ""],
    "VARCHAR": ["", "NULL"],
}
MARIADB = {
    "DECIMAL(38,14)": [EXACT, "0"],
    "DECIMAL(60,2)": ["1" * 50, "0"],
    "BIGINT UNSIGNED": [2**64 - 1, 2**53 + 1],
    "TINYINT(1)": [1, 7],
    "FLOAT": ["1234567.5", "0.1"],
    "DOUBLE": ["0.1", "1e308"],
    "JSON": ['{"a":  1}', "null"],
    "ENUM('sad','ok')": ["sad", "ok"],
    "SET('a','b')": ["a,b", ""],
    "DATETIME(6)": ["2027-01-01 00:00:00.000001", "9999-12-31 23:59:59"],
    "TIMESTAMP NULL": ["2027-01-01 00:00:00", "2027-06-01 12:00:00"],
    "DATE": ["0000-00-00", "2027-01-01"],
    "TIME": ["-100:00:00", "01:02:03"],
    "BLOB": ["x", ""],
    "VARCHAR(9)": ["", "%s 😀"],
    "UUID": POSTGRES["uuid"],
}
SQLITE = {
    "INTEGER": [2**63 - 1, 2**53 + 1],
    "INT": ["N/A", 5],
    "REAL": ["0.1", "1e308"],
    "NUMERIC": ["1.5", 2],
    "DECIMAL(20,0)": ["1.5", 2**53 + 1],
    "DATE": ["2027-01-01", "soon"],
    "TEXT": ["", "007"],
    "": ["x", "y"],
}


def create_raw_table(database, samples):
    """Create the table `raw`, with a column of each type: two values, then NULL."""
    database.run_sql(f"CREATE TABLE raw (id INTEGER, {', '.join(f'c{i} {t}' for i, t in enumerate(samples))})")
    for row in range(3):
        cells = [f"'{values[row]}'" if row < 2 else "NULL" for values in samples.values()]
        database.run_sql(f"INSERT INTO raw VALUES ({row}, {', '.join(cells)})")


def run_round_trip(database, tmp_path):
    """Copy through Parquet, as a run does. The first publication creates the table, and the second replaces rows."""
    rows, metadata = read_rows(database, "raw", key="id")
    pq.write_table(rows, tmp_path / "rows.parquet")
    rows = pq.read_table(tmp_path / "rows.parquet")
    publish_rows(database, rows.slice(1), metadata=metadata, key="id")
    publish_rows(database, rows, metadata=metadata, key="id")
    assert read_rows(database, "clean")[1] == metadata
    return rows


def test_round_trip_preserves_postgres_types_under_any_server_settings(postgres, tmp_path):
    postgres.run_sql("CREATE TYPE mood AS ENUM ('sad', 'ok')")
    create_raw_table(postgres, POSTGRES)
    for setting in ("TimeZone = 'Europe/Berlin'", "DateStyle = 'German'", "IntervalStyle = sql_standard"):
        postgres.run_sql(f"ALTER DATABASE {postgres.name} SET {setting}")
    rows = run_round_trip(postgres, tmp_path)
    select_text = "SELECT t::text FROM {} t ORDER BY id".format
    assert postgres.run_sql(select_text("clean")) == postgres.run_sql(select_text("raw"))
    field = dict(zip(POSTGRES, list(rows.schema)[1:], strict=True))
    assert field["numeric(38,14)"].type == pa.decimal128(38, 14)
    assert field["timestamptz"].type == pa.timestamp("us", "UTC")
    assert field["jsonb"].metadata == field["date"].metadata == {b"grimp.kind": b"ignore"}


def test_round_trip_preserves_duckdb_types(duck, tmp_path):
    create_raw_table(duck, DUCKDB)
    run_round_trip(duck, tmp_path)
    select_text = "SELECT COLUMNS(*)::VARCHAR FROM main.{} ORDER BY id".format
    assert duck.run_sql(select_text("clean")) == duck.run_sql(select_text("raw"))


def test_round_trip_preserves_mariadb_types(mariadb, tmp_path):
    create_raw_table(mariadb, MARIADB)
    rows = run_round_trip(mariadb, tmp_path)
    select_all = "SELECT *, CAST(c4 AS DOUBLE) FROM {} ORDER BY id".format
    assert mariadb.run_sql(select_all("clean")) == mariadb.run_sql(select_all("raw"))
    assert rows.schema.field("c6").metadata == {b"grimp.kind": b"ignore"}


def test_round_trip_preserves_sqlite_values_of_mixed_types(sqlite, tmp_path):
    create_raw_table(sqlite, SQLITE)
    run_round_trip(sqlite, tmp_path)
    assert repr(sqlite.run_sql("SELECT * FROM clean ORDER BY id")) == repr(sqlite.run_sql("SELECT * FROM raw"))


def test_publish_table_stores_arrow_types_in_every_database(database):
    rows = pa.table(
        {
            "big": [2**53 + 1, None],
            "exact": pa.array([Decimal(EXACT), None], pa.decimal128(38, 14)),
            "ratio": [0.1, None],
            "day": [date(2027, 1, 1), None],
            "at": pa.array([datetime(2027, 1, 1, 5, tzinfo=UTC), None], pa.timestamp("ns", "Asia/Tokyo")),
            "label": pa.array(["", None]).dictionary_encode(),
            "flag": [True, None],
            "blob": [b"\x00\xff", None],
            "tags": [["a", "b"], None],
            "clock": [time(1, 2, 3), None],
            "wait": [timedelta(seconds=90), None],
            "nothing": [None, None],
        }
    )
    publish_rows(database, rows)
    full, empty = read_rows(database, "clean")[0].to_pylist()
    assert set(empty.values()) == {None}
    assert (full["big"], str(full["exact"]), full["ratio"], full["label"]) == (2**53 + 1, EXACT, 0.1, "")
    assert (str(full["day"]), str(full["at"])[:19]) == ("2027-01-01", "2027-01-01 05:00:00")
    assert full["flag"] == 1 and full["blob"] in (b"\x00\xff", "\\x00ff")
    assert full["tags"] in (["a", "b"], '["a", "b"]')


def test_publish_table_uses_text_for_a_type_that_the_target_lacks(postgres, postgres_server):
    postgres.run_sql("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE raw AS SELECT 'ok'::mood AS mood")
    rows, metadata = read_rows(postgres, "raw")
    other_database = postgres_server.create_database()
    publish_rows(other_database, rows, metadata=metadata)
    assert other_database.run_sql("SELECT mood, pg_typeof(mood)::text FROM clean") == [("ok", "text")]


@pytest.mark.parametrize("database", ["postgres", "duck", "mariadb"], indirect=True)
@pytest.mark.parametrize(
    ("sql_type", "value"),
    [
        ("INTEGER", 1.5),
        ("DECIMAL(5,1)", Decimal("1.25")),
        ("DECIMAL(5,1)", "1.25"),
        ("DATE", datetime(2027, 1, 1, 5)),
    ],
)
def test_publish_table_never_rounds_a_value(database, sql_type, value):
    database.run_sql(f"CREATE TABLE clean (amount {sql_type})")
    with pytest.raises(InputError, match=r"'amount'.*cannot hold exactly"):
        publish_rows(database, pa.table({"amount": [value]}))


def test_publish_table_parses_text_into_the_types_of_an_existing_table(database):
    database.run_sql("CREATE TABLE clean (amount INTEGER, note VARCHAR(9))")
    publish_rows(database, pa.table({"Amount": ["12"]}))
    assert database.run_sql("SELECT * FROM clean") == [(12, None)]


_numbers = count()
_texts = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=8)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.none() | _texts | st.sampled_from(["\ufeffa", "\\.", "\r", '"', "\n"]), max_size=6))
def test_round_trip_preserves_any_text_through_copy(postgres, texts):
    table = f"t{next(_numbers)}"
    publish_rows(postgres, pa.table({"only": pa.array(texts, pa.string())}), table)
    assert read_rows(postgres, table)[0]["only"].to_pylist() == texts


def test_round_trip_preserves_a_cell_larger_than_a_chunk(postgres):
    rows = pa.table({"cell": ["a", 'x"\n' * 3_500_000, "b"]})
    publish_rows(postgres, rows)
    assert read_rows(postgres, "clean")[0].equals(rows)


def test_round_trip_preserves_postgres_domains_and_collations(postgres, postgres_server, tmp_path):
    postgres.run_sql("CREATE DOMAIN positive AS int CHECK (VALUE > 0)")
    create_raw_table(postgres, {"positive": [1, 2], 'text COLLATE "POSIX"': ["a", "b"]})
    rows = run_round_trip(postgres, tmp_path)
    metadata = read_rows(postgres, "clean")[1]
    assert metadata["sql_types"]["declaration_by_column"] == {"c0": "positive", "c1": 'text COLLATE "POSIX"'}
    other_database = postgres_server.create_database()
    publish_rows(other_database, rows, metadata=metadata)
    assert other_database.run_sql("SELECT DISTINCT pg_typeof(c0)::text FROM clean") == [("integer",)]


def test_round_trip_preserves_the_default_character_set_of_a_mariadb_table(mariadb, tmp_path):
    mariadb.run_sql("ALTER DATABASE CHARACTER SET latin1")
    mariadb.run_sql("CREATE TABLE raw (id VARCHAR(9) PRIMARY KEY) CHARSET utf8mb4 COLLATE utf8mb4_bin")
    mariadb.run_sql("INSERT INTO raw VALUES ('Łódź'), ('łódź')")
    rows, metadata = read_rows(mariadb, "raw")
    publish_rows(mariadb, rows, metadata=metadata, key="id")
    assert mariadb.run_sql("SELECT id FROM clean WHERE id = 'Łódź'") == [("Łódź",)]


def test_round_trip_preserves_text_in_a_strict_sqlite_any_column(sqlite, tmp_path):
    sqlite.run_sql("CREATE TABLE raw (id INTEGER, zip ANY) STRICT")
    sqlite.run_sql("INSERT INTO raw VALUES (1, '01061'), (2, '1.50')")
    run_round_trip(sqlite, tmp_path)
    assert sqlite.run_sql("SELECT * FROM clean") == [(1, "01061"), (2, "1.50")]


@pytest.mark.parametrize(
    ("database", "query"),
    [
        ("duck", "SELECT 42::VARIANT AS payload"),
        ("duck", "SELECT [union_value(n := 2)::UNION(s VARCHAR, n INT)] AS payload"),
        ("sqlite", "SELECT 5 AS payload UNION SELECT '5'"),
    ],
    indirect=["database"],
)
def test_open_snapshot_refuses_values_whose_type_would_be_lost(database, query):
    database.run_sql(f"CREATE TABLE raw AS {query}")
    with pytest.raises(InputError, match=r"'payload'.*cannot pass through exactly"):
        read_rows(database, "raw")
