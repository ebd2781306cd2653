from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import pyarrow as pa
import pytest

from grimp_ops.connectors.sql.connector import SqlDestination
from grimp_ops.data.shards import Shards
from grimp_ops.errors import GrimpError, InputError
from grimp_ops.pipeline import Run, run_all
from grimp_ops.spec import Spec
from tests.support.warehouses import DuckFile, build_publication, publish_rows, read_rows

BY_DAY = {"key": "id", "partition": "day"}
MERGE = {"key": "id", "publish": {"strategy": "merge"}}


def build_orders(ids, day=1, note="old"):
    schema = pa.schema({"id": pa.int64(), "day": pa.date32(), "note": pa.string()})
    return pa.Table.from_pylist([{"id": id, "day": date(2027, 1, day), "note": note} for id in ids], schema)


def read_notes(database, table="clean"):
    return dict(database.run_sql(f"SELECT id, note FROM {table}"))


def read_ledger_ids(database):
    return [
        id for (id,) in database.run_sql("SELECT l.id FROM clean_changes l LEFT JOIN clean c ON c.id = l.id ORDER BY 1")
    ]


def test_publish_table_keeps_views_and_replaces_the_ledger(database):
    publish_rows(database, build_orders([1, 2]), key="id")
    database.run_sql("CREATE VIEW report AS SELECT id, note FROM clean")
    publish_rows(database, build_orders([2, 3], note="new"), key="id")
    assert read_notes(database, "report") == {2: "new", 3: "new"}
    assert read_ledger_ids(database) == [2, 3]


def test_publish_table_keeps_grants_and_indexes(postgres):
    publish_rows(postgres, build_orders([1]), "mart.clean")
    postgres.run_sql("CREATE UNIQUE INDEX by_id ON mart.clean (id); GRANT SELECT ON mart.clean TO pg_monitor")
    publish_rows(postgres, build_orders([1, 2]), "mart.clean")
    assert postgres.run_sql("SELECT indexname FROM pg_indexes WHERE tablename = 'clean'") == [("by_id",)]
    assert postgres.run_sql("SELECT has_table_privilege('pg_monitor', 'mart.clean', 'select')") == [(True,)]


def test_publish_table_replaces_only_its_partition(database):
    publish_rows(database, build_orders([1, 2], 1), day="2027-01-01", **BY_DAY)
    publish_rows(database, build_orders([3, 4], 2), day="2027-01-02", **BY_DAY)
    publish_rows(database, build_orders([1, 5], 1, "new"), day="2027-01-01", **BY_DAY)
    assert read_notes(database) == {1: "new", 3: "old", 4: "old", 5: "new"}
    assert read_ledger_ids(database) == [1, 3, 4, 5]
    publish_rows(database, build_orders([6], 2), day="2027-01", **BY_DAY)
    assert read_ledger_ids(database) == list(read_notes(database)) == [6]


def test_publish_table_backfills_the_partition_column_of_an_older_ledger(database):
    publish_rows(database, pa.concat_tables([build_orders([1], 1), build_orders([2], 2)]), key="id")
    publish_rows(database, build_orders([2], 2, "new"), day="2027-01-02", **BY_DAY)
    assert read_ledger_ids(database) == [1, 2]


def test_publish_table_refuses_a_row_outside_its_partition(database):
    publish_rows(database, build_orders([1], 1), day="2027-01-01", **BY_DAY)
    with pytest.raises(InputError, match="every row in the partition 2027-01-01"):
        publish_rows(database, build_orders([2], 2), day="2027-01-01", **BY_DAY)
    assert read_notes(database) == {1: "old"}


def test_merge_updates_and_inserts_and_keeps_other_rows(database):
    publish_rows(database, build_orders([1, 2]), **MERGE)
    database.run_sql("ALTER TABLE clean ADD COLUMN remark VARCHAR(9)")
    database.run_sql("UPDATE clean SET remark = 'mine'")
    publish_rows(database, build_orders([2, 3], note="new"), **MERGE)
    rows = database.run_sql("SELECT id, note, remark FROM clean ORDER BY id")
    assert rows == [(1, "old", "mine"), (2, "new", "mine"), (3, "new", None)]
    assert read_ledger_ids(database) == [1, 2, 3]


def test_merge_compares_every_key_column_case_sensitively(database):
    keys = {"key": ["code", "row"], "publish": {"strategy": "merge"}}
    publish_rows(database, pa.table({"code": ["a", "a"], "row": [1, 2], "n": [0, 0]}), **keys)
    publish_rows(database, pa.table({"code": ["A", "a"], "row": [1, 2], "n": [1, 1]}), **keys)
    assert sorted(database.run_sql("SELECT * FROM clean")) == [("A", 1, 1), ("a", 1, 0), ("a", 2, 1)]
    assert database.run_sql("SELECT count(key_row) FROM clean_changes") == [(3,)]


@pytest.mark.parametrize("edit_sql", ["UPDATE clean SET note = 'x' WHERE id = 1", "DELETE FROM clean_changes"])
def test_publish_table_is_idempotent_unless_the_target_was_changed(database, edit_sql):
    destination, request = build_publication(database, build_orders([1, 2]), day="2027-01-01", **BY_DAY)
    assert not destination.is_published(request, {})
    destination.publish_table(request)
    receipts = database.run_sql("SELECT * FROM clean_grimp_runs")
    assert "already holds" in destination.publish_table(request).notes[0]
    assert database.run_sql("SELECT * FROM clean_grimp_runs") == receipts
    publish_rows(database, build_orders([3], 2), day="2027-01-02", **BY_DAY)
    assert destination.is_published(request, {})
    database.run_sql(edit_sql)
    assert not destination.is_published(request, {})
    destination.publish_table(request)
    assert read_notes(database)[1] == "old" and read_ledger_ids(database)[:2] == [1, 2]


def test_publish_table_recreates_a_dropped_target_without_its_old_ledger(database):
    publish_rows(database, build_orders([1], 1), day="2027-01-01", **BY_DAY)
    publish_rows(database, build_orders([2], 2), day="2027-01-02", **BY_DAY)
    database.run_sql("DROP TABLE clean")
    publish_rows(database, build_orders([2], 2), day="2027-01-02", **BY_DAY)
    assert read_ledger_ids(database) == list(read_notes(database)) == [2]


def test_check_empty_extract_protects_rows_unless_allowed(database):
    publish_rows(database, build_orders([1]), day="2027-01-01", **BY_DAY)
    publish_rows(database, build_orders([]), day="2027-01-02", **BY_DAY)
    for day in ("2027-01-01", None):
        with pytest.raises(InputError, match="allow_empty"):
            publish_rows(database, build_orders([]), day=day, **BY_DAY)
    assert read_notes(database) == {1: "old"}
    publish_rows(database, build_orders([]), day="2027-01-01", publish={"allow_empty": True}, **BY_DAY)
    assert read_notes(database) == {}


def test_publish_table_adds_a_new_column_and_leaves_a_removed_one_null(database):
    publish_rows(database, build_orders([1], 1), day="2027-01-01", **BY_DAY)
    changed = build_orders([2], 2).drop_columns("note").append_column("coupon", [["c"]])
    assert "'coupon' was added" in publish_rows(database, changed, day="2027-01-02", **BY_DAY)[0]
    assert database.run_sql("SELECT note, coupon FROM clean ORDER BY id") == [("old", None), (None, "c")]


def test_publish_table_quotes_special_characters_in_names(database):
    names = ['a "b"; DROP TABLE x --', "é.%s", "`c` :d ?", "100%", "select"]
    rows = pa.table([[1], ["x"], [date(2027, 1, 1)], ["y"], ["z"]], names)
    table, keys = '"o.r""d%e`r; s"', {"key": names[:2], "partition": names[2]}
    for strategy, last in (("replace", "z"), ("replace", "y"), ("merge", "x")):
        rows = rows.set_column(4, "select", [[last]])
        publish_rows(database, rows, table, day="2027-01-01", publish={"strategy": strategy}, **keys)
        actual, _ = read_rows(database, table, day="2027-01-01", **keys)
        assert (actual.column_names, actual["select"].to_pylist()) == (names, [last])


@pytest.mark.parametrize("is_first", [True, False])
def test_publish_table_serializes_concurrent_runs(database, is_first):
    if not is_first:
        publish_rows(database, build_orders([-1], 2), day="2027-01-02", **BY_DAY)
    publications = [
        build_publication(database, build_orders(range(n, 500), note=str(n)), day="2027-01-01", **BY_DAY)
        for n in range(4)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(SqlDestination.publish_table, *zip(*publications, strict=True)))
    ((winner, rows),) = database.run_sql("SELECT note, count(*) FROM clean WHERE id >= 0 GROUP BY note")
    assert rows == 500 - int(winner)
    assert read_ledger_ids(database) == sorted(read_notes(database))


@pytest.mark.parametrize("database", ["postgres", "sqlite", "mariadb"], indirect=True)
def test_publish_table_is_invisible_until_the_ledger_is_written(database):
    observed = []

    class ObservedShards(Shards):
        def __iter__(self):
            try:
                observed.append(read_notes(database))
            except Exception:
                observed.append("no table")
            return super().__iter__()

    for note in ("old", "new"):
        destination, request = build_publication(database, build_orders([1], note=note), key="id")
        destination.publish_table(replace(request, ledger=ObservedShards(request.ledger.parts)))
    assert observed == ["no table", {1: "old"}]


def test_publish_table_rolls_back_after_a_failure(database):
    class FailingShards(Shards):
        def __iter__(self):
            raise OSError

    publish_rows(database, build_orders([1]), key="id")
    destination, request = build_publication(database, build_orders([2]), key="id")
    with pytest.raises(OSError):
        destination.publish_table(replace(request, ledger=FailingShards(request.ledger.parts)))
    assert read_notes(database) == {1: "old"} and read_ledger_ids(database) == [1]


@pytest.mark.parametrize(
    ("database", "key_type"),
    [
        ("mariadb", "VARCHAR(9) COLLATE utf8mb4_general_ci"),
        ("sqlite", "TEXT COLLATE NOCASE"),
        ("duck", "VARCHAR COLLATE NOCASE"),
        ("postgres", "citext"),
    ],
    indirect=["database"],
)
def test_merge_ignores_the_collation_of_the_key(database, key_type):
    if key_type == "citext":
        database.run_sql("CREATE EXTENSION citext")
    for table in ("clean", "clean_changes"):
        database.run_sql(f"CREATE TABLE {table} (id {key_type})")
    for key in ("k1", "K1", "k1 ", "k1"):
        publish_rows(database, pa.table({"id": [key], "note": [repr(key)]}), **MERGE)
    assert read_notes(database) == {key: repr(key) for key in ("k1", "K1", "k1 ")}
    assert database.run_sql("SELECT count(*) FROM clean_changes") == [(3,)]


@pytest.mark.parametrize("strategy", ["replace", "merge"])
def test_publish_table_leaves_generated_columns_to_the_database(database, strategy):
    storage = "VIRTUAL" if isinstance(database, DuckFile) else "STORED"
    database.run_sql(f"CREATE TABLE clean (id INTEGER, n INTEGER, twice INTEGER GENERATED ALWAYS AS (n * 2) {storage})")
    for n in (1, 2):
        publish_rows(
            database, pa.table({"id": [1], "n": [n], "twice": [n * 2]}), key="id", publish={"strategy": strategy}
        )
    assert database.run_sql("SELECT * FROM clean") == [(1, 2, 4)]


@pytest.mark.parametrize("strategy", ["replace", "merge"])
def test_publish_table_supports_identity_keys_publications_and_row_level_security(postgres, strategy):
    postgres.run_sql(
        f"""CREATE USER {strategy}_user PASSWORD 'secret'; GRANT ALL ON SCHEMA public TO {strategy}_user;
            CREATE PUBLICATION cdc FOR ALL TABLES;
            CREATE TABLE clean (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, day date, note text);
            GRANT ALL ON clean TO PUBLIC;
            ALTER TABLE clean ENABLE ROW LEVEL SECURITY; CREATE POLICY all_rows ON clean USING (true)"""
    )
    user = SimpleNamespace(url=postgres.build_url(f"{strategy}_user", "secret"))
    for note in ("old", "new"):
        publish_rows(user, build_orders([7, 8], note=note), key="id", publish={"strategy": strategy})
    assert read_notes(postgres) == {7: "new", 8: "new"}


def test_run_all_refuses_an_older_run_after_a_newer_one_has_published(sqlite, tmp_path):
    endpoints = {"source": {"url": sqlite.url, "table": "raw"}, "target": {"url": sqlite.url, "table": "clean"}}
    spec = Spec(**endpoints, key="id", workdir=tmp_path, model={"epochs": 1})
    for run_id, row_count in (("monday", 5), ("tuesday", 9)):
        publish_rows(sqlite, build_orders(range(row_count)), "raw")
        run_all(Run(spec, run_id=run_id))
    with pytest.raises(GrimpError, match="newer"):
        run_all(Run(spec, run_id="monday"))
    assert len(read_notes(sqlite)) == 9


def test_run_all_checks_only_the_values_that_cleaning_keeps(duck, tmp_path):
    duck.run_sql("CREATE TABLE clean (id INTEGER, amount INTEGER, note INTEGER)")
    source = tmp_path / "orders.csv"
    source.write_text("id,amount\n" + "".join(f"{i},{i % 7 if i else 'N/A'}\n" for i in range(60)))
    spec = Spec(source=source, target={"url": duck.url, "table": "clean"}, workdir=tmp_path, model={"epochs": 1})
    run_all(Run(spec))
    assert duck.run_sql("SELECT count(*) FROM clean") == [(60,)]
    source.write_text("id,note\n" + "".join(f"{i},{'ab'[i % 2]}\n" for i in range(60)))
    with pytest.raises(InputError, match="'note' holds"):
        run_all(Run(spec.replace(name="second"), dry_run=True))
    assert not (tmp_path / "second.store/train").exists()
