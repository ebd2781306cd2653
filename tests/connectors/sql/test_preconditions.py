"""What a target would reject is refused before anything is written, with the column's name."""

from datetime import datetime
from decimal import Decimal
from types import SimpleNamespace

import pyarrow as pa
import pytest

from grimp_ops.errors import InputError
from tests.support.warehouses import DIALECTS, build_publication, publish_rows

SERVERS = ["postgres", "mariadb"]
# The databases, the target column's type (None for a new table), and a value that it cannot hold.
REJECTED_VALUES = [
    (["postgres"], None, ["a\0b"]),
    (["postgres", "sqlite", "mariadb"], None, pa.array([2**62], pa.timestamp("us"))),
    (["postgres", "mariadb"], None, pa.array([1], pa.timestamp("ns"))),
    (["duck"], None, pa.array([1], pa.timestamp("ns", "UTC"))),
    (["mariadb"], None, [float("inf")]),
    (["mariadb", "sqlite"], None, [float("nan")]),
    (SERVERS, "VARCHAR(3)", ["four"]),
    (SERVERS, "TIMESTAMP(0) NULL", [datetime(2027, 1, 1, microsecond=1)]),
    (SERVERS, "DECIMAL(60,1)", [Decimal("1.25")]),
    ([*SERVERS, "duck"], "SMALLINT", [2**20]),
    ([*SERVERS, "duck"], "INTEGER", ["twelve"]),
    (["mariadb"], "FLOAT", [0.1]),
    (["mariadb"], "TEXT CHARACTER SET latin1", ["Łódź"]),
    (["sqlite"], "ANY", ["01061"]),
    (["sqlite"], "REAL", [2**53 + 1]),
    (["sqlite"], "NUMERIC", [Decimal("0.12345678901234567890")]),
    (DIALECTS, "INTEGER NOT NULL", pa.array([None], pa.int64())),
]


def check_rows(database, rows, is_cleaned=True, **spec_keys):
    destination, request = build_publication(database, rows, **spec_keys)
    destination.check_target()
    destination.check_table(request.cleaned, {}, is_cleaned)


@pytest.mark.parametrize(
    ("database", "sql_type", "values"),
    [(name, *case) for names, *case in REJECTED_VALUES for name in names],
    indirect=["database"],
)
def test_check_table_names_the_column_of_a_rejected_value(database, sql_type, values):
    if sql_type:
        database.run_sql(f"CREATE TABLE clean (amount {sql_type})")
    with pytest.raises(InputError, match="'amount' holds"):
        check_rows(database, pa.table({"amount": values}))


def test_check_table_accepts_missing_values_before_cleaning(database):
    database.run_sql("CREATE TABLE clean (amount FLOAT8 NOT NULL)")
    check_rows(database, pa.table({"amount": [None, float("nan"), 1.0]}), is_cleaned=False)
    assert database.run_sql("SELECT count(*) FROM clean") == [(0,)]


def test_check_table_does_not_create_a_database_file(sqlite, duck):
    for database in (sqlite, duck):
        check_rows(database, pa.table({"id": [1]}))
        assert not database.path.exists()


def test_check_table_names_a_required_column_that_the_source_lacks(database):
    database.run_sql("CREATE TABLE clean (id INTEGER, status INTEGER NOT NULL DEFAULT 1, owner_id INTEGER NOT NULL)")
    with pytest.raises(InputError, match=r"'owner_id'.*NOT NULL"):
        check_rows(database, pa.table({"id": [1]}))


def test_check_table_applies_the_name_rules_of_each_database(postgres, mariadb, sqlite):
    long_name = "я" * 41
    publish_rows(mariadb, pa.table({long_name: [1]}))
    assert mariadb.run_sql(f"SELECT {long_name} FROM clean") == [(1,)]
    for database, names in ((postgres, [long_name]), (mariadb, ["x" * 65]), (mariadb, ["x "]), (sqlite, ["x", "X"])):
        with pytest.raises(InputError, match=repr(names[0])):
            check_rows(database, pa.table({name: [1] for name in names}))


def test_check_table_names_a_missing_privilege(postgres, mariadb):
    postgres.run_sql("CREATE USER loader PASSWORD 'secret'; GRANT ALL ON SCHEMA public TO loader")
    mariadb.run_sql(f"GRANT SELECT, INSERT, CREATE ON {mariadb.name}.* TO loader IDENTIFIED BY 'secret'")
    for database in (mariadb, postgres):
        database.run_sql("CREATE TABLE clean (id INTEGER)")
        database.run_sql("GRANT SELECT, INSERT ON clean TO loader")
        loader = SimpleNamespace(url=database.build_url("loader", "secret"))
        with pytest.raises(InputError, match="lacks the DELETE privilege"):
            check_rows(loader, pa.table({"id": [1]}))
    postgres.run_sql("GRANT ALL ON clean TO loader")
    check_rows(loader, pa.table({"id": [1]}))
    with pytest.raises(InputError, match=r"'coupon'.*ownership"):
        check_rows(loader, pa.table({"id": [1], "coupon": [1]}))


def test_check_table_refuses_a_merge_into_an_identity_column_outside_the_key(postgres):
    postgres.run_sql("CREATE TABLE clean (id int, serial_number int GENERATED ALWAYS AS IDENTITY)")
    with pytest.raises(InputError, match="'serial_number'"):
        check_rows(postgres, pa.table({"id": [1], "serial_number": [1]}), key="id", publish={"strategy": "merge"})
