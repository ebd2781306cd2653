import csv
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from upath import UPath

from grimp_ops.data.shards import Shards
from grimp_ops.decisions.service import ConflictError, DecisionService
from grimp_ops.decisions.stores import FileStore, create_store
from grimp_ops.errors import InputError
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Spec
from tests.support.warehouses import SqliteFile

SOURCE = pa.table(
    {
        "id": [1, 2, 3, 4],
        "city": ["Housten", None, "N.Y.", "Conroe"],
        "age": [30, None, 41, 52],
        "day": [date(2027, 1, 1)] * 4,
    }
)


def create_service(directory, source=SOURCE, **spec_keys):
    spec = Spec(**{"key": "id", "workdir": directory / "work", "target": directory / "out.csv"} | spec_keys)
    return DecisionService(
        spec, Shards([source[:2], source[2:]]), lambda: {"age": ColumnProfile(name="age", kind="number")}
    )


def build_rows(*rows):
    names = ("id", "column", "value", "source_value", "decided_at")
    return pa.Table.from_pylist(
        [dict(zip(names, row, strict=False)) for row in rows], pa.schema(dict.fromkeys(names, pa.string()))
    )


def build_cells(*cells):
    schema = pa.schema({"row": pa.int64()} | dict.fromkeys(("column", "value", "source_value"), pa.string()))
    return pa.Table.from_pylist([dict(zip(schema.names, cell, strict=True)) for cell in cells], schema)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("1", "city", "Houston", "Housten"), ("2", "city", "Austin", "<null>")], ["active", "active"]),
        ([("1", "city", "Houston", "Huston"), ("3", "city", "NY", "<null>")], ["lapsed", "lapsed"]),
        ([("4", "city", "Conroe", "Conro"), ("1.0", "age", "31", "30.0")], ["active", "active"]),
        ([("9", "city", "Houston")], ["unmatched"]),
        (
            [("1", "city", "A"), ("1", "city", "B"), ("2", "city", "A"), ("2", "city", "A")],
            ["conflicting"] * 2 + ["active"] * 2,
        ),
        (
            [("1", "city", "A", None, "2027-01-02"), ("1", "city", None, None, "2027-01-01T05:00Z")],
            ["active", "superseded"],
        ),
        ([("1", "city", "A", None, "2027-01-02"), ("1", "city", "B")], ["conflicting"] * 2),
        ([("1", "city", "A", "old"), ("1", "city", "B", "Housten")], ["superseded", "active"]),
        (
            [(None, "city", "NY", "N.Y."), (None, "city", "NYC", "N.Y."), (None, "city", "X", "Y")],
            ["conflicting"] * 2 + ["active"],
        ),
    ],
)
def test_resolve_rows_assigns_statuses(tmp_path, rows, expected):
    assert create_service(tmp_path).resolve_rows(build_rows(*rows))["status"].tolist() == expected


def test_resolve_rows_recalls_the_first_source_value_until_withdrawal(tmp_path):
    rows = build_rows(("2", "city", "Austin"))
    changed = create_service(tmp_path, SOURCE.set_column(1, "city", pa.array(["Housten", "Waco", "N.Y.", "Conroe"])))
    assert create_service(tmp_path).resolve_rows(rows, is_read_only=False)["status"].tolist() == ["active"]
    assert changed.resolve_rows(rows, is_read_only=False)["status"].tolist() == ["lapsed"]
    changed.resolve_rows(rows[:0], is_read_only=False)
    assert changed.resolve_rows(rows, is_read_only=False)["status"].tolist() == ["active"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("1", "cty", "x"), "unknown column 'cty'. Did you mean 'city'"),
        (("one", "city", "x"), "invalid value in the key"),
        ((None, "city", "x"), "needs the key"),
        (("1", None, "x"), "names no 'column'"),
        (("1", "day", "soon"), "does not fit"),
        (("2", "id", "7"), "never changed"),
        (("1", "age", "-1"), "violates the rule 'columns.age.min'"),
    ],
)
def test_select_active_rejects_an_invalid_decision(tmp_path, row, message):
    service = create_service(tmp_path, columns={"age": {"min": 0}})
    with pytest.raises(InputError, match=f"Decision 2 in .*{message}"):
        service.select_active(service.resolve_rows(build_rows(("1", "id", "1"), row)), is_whole_table=True)


def check_round_trip(service):
    def list_values():
        decisions = service.resolve_rows(service.store.read_rows()).query("status == 'active'")
        return sorted(decisions["value"].fillna("null"))

    decided_at = service.add_decisions(build_cells((0, "city", "=Houston", "Housten"), (1, "city", None, None)), "a")
    service.add_decisions(build_cells((None, "city", "NY", "N.Y.")), "b")
    service.add_decisions(build_cells((1, "age", "5", None), (2, "age", "6", "41")), None)
    with pytest.raises(ConflictError):
        service.add_decisions(build_cells((0, "city", "Dallas", "Housten")), "b")
    assert list_values() == ["5", "6", "=Houston", "NY", "null"]
    assert service.withdraw_decisions(lambda rows: rows.index[rows["decided_at"] == decided_at]) == 2
    assert service.withdraw_decisions(lambda rows: rows.index[rows["value"] == "5"]) == 1
    assert list_values() == ["6", "NY"]


@pytest.mark.parametrize("name", ["decisions.csv", "decisions.parquet"])
def test_add_decisions_round_trips_through_a_file(tmp_path, name):
    check_round_trip(create_service(tmp_path, decisions=tmp_path / name))


def test_add_decisions_round_trips_through_a_table_beside_the_target(tmp_path, database):
    check_round_trip(create_service(tmp_path, target={"url": database.url, "table": "clean"}))
    assert database.run_sql("SELECT value FROM clean_decisions WHERE id = 3") == [("6",)]


def test_add_decisions_keeps_concurrent_writes_and_unknown_columns(tmp_path):
    (tmp_path / "out.csv.decisions.csv").write_text("id;column;value;ticket\n1;age;9;T-1\n")
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda row: create_service(tmp_path).add_decisions(build_cells((row, "city", "X", None)), None),
                range(4),
            )
        )
    rows = create_service(tmp_path).store.read_rows()
    assert rows["ticket"].to_pylist() == ["T-1", *[None] * 4]
    assert sorted(rows["id"].to_pylist()) == ["1", "1", "2", "3", "4"]


@settings(max_examples=40)
@given(st.lists(st.none() | st.text("='+-@\t\r\n\",;01. a", min_size=1, max_size=5), min_size=1, max_size=5))
def test_file_store_writes_no_formula_and_reads_back_each_value(tmp_path_factory, values):
    store = FileStore(UPath(tmp_path_factory.mktemp("store") / "decisions.csv"))
    with store.open_editor() as editor:
        editor.append_rows(pa.table({"column": ["c"] * len(values), "value": pa.array(values, pa.string())}))
    assert store.read_rows()["value"].to_pylist() == values
    with store.path.open(newline="") as file:
        for _, text in csv.reader(file):
            assert not text.startswith(("=", "+", "@", "\t", "\r"))
            assert not text.startswith("-") or set(text[1:]) <= set("01.")


def test_create_store_ignores_an_unrelated_table_beside_the_target(tmp_path):
    database = SqliteFile(tmp_path / "db.sqlite")
    database.run_sql("CREATE TABLE loan_decisions AS SELECT 1 AS approved")
    service = create_service(tmp_path, target={"url": database.url, "table": "loan"})
    assert service.store.read_rows() is None
    with pytest.raises(InputError, match="need a column named 'column'"):
        service.add_decisions(build_cells((0, "city", "Houston", "Housten")), None)


def test_create_store_hides_the_file_from_readers_of_partitions():
    assert (
        create_store(Spec(name="orders", target="/out/day={partition}/a.parquet")).label == "/out/_orders.decisions.csv"
    )
