import sys
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import uuid4

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from grimp_ops import InputError, Spec
from grimp_ops.connectors.base import PublishRequest, check_target_is_not_source, create_destination, create_source
from grimp_ops.connectors.lakehouse.writer import TableWriter
from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards
from grimp_ops.spec import Window

SCHEMA = pa.schema({"id": pa.int64(), "day": pa.date32(), "city": pa.string()})
PARTITIONED = {"partition": "day"}
MERGE = {"publish": {"strategy": "merge"}}


def build_rows(*rows):
    """Each row is an id, a day of January 2027 and a city."""
    return pa.Table.from_pylist([{"id": i, "day": date(2027, 1, d), "city": city} for i, d, city in rows], SCHEMA)


def list_rows(table):
    return sorted((row["id"], row["day"].day, row["city"]) for row in table.to_pylist())


def build_window(day):
    return day and Window.parse(f"2027-01-{day:02}")


def extract_rows(tables, day=None, **spec_keys):
    spec = Spec(source=tables.get_source("raw"), **tables.spec_keys, **spec_keys)
    with create_source(spec).open_snapshot(build_window(day)) as snapshot:
        return pa.concat_tables(snapshot.batches)


def build_destination(tables, day=None, **spec_keys):
    spec = Spec(target=tables.get_endpoint("clean"), key="id", **tables.spec_keys | spec_keys)
    return create_destination(spec, build_window(day))


def build_request(rows):
    """The ledger has one row for each of `rows`."""
    ledger = pa.Table.from_pylist([{"row": index} for index in range(len(rows))], LEDGER_SCHEMA)
    ledger = ledger.add_column(1, "id", rows["id"])
    return PublishRequest("orders", Shards([rows]), Shards([ledger]), {}, uuid4().hex, run_id="run")


def publish_rows(tables, rows, day=None, **spec_keys):
    destination, request = build_destination(tables, day, **spec_keys), build_request(rows)
    destination.check_target()
    destination.check_table(request.cleaned, {})
    return destination.publish_table(request)


def run_before_first_write(monkeypatch, callback):
    """Call `callback` after a destination has opened its table, and before it commits."""
    write_rows = TableWriter.write_rows

    def write_after_callback(*arguments):
        monkeypatch.setattr(TableWriter, "write_rows", write_rows)
        callback()
        write_rows(*arguments)

    monkeypatch.setattr(TableWriter, "write_rows", write_after_callback)


def test_open_snapshot_respects_deletes_and_added_columns(tables):
    tables.append_rows("raw", build_rows((1, 1, "a"), (2, 1, "b")))
    tables.delete_rows("raw", "id = 1")
    tables.append_rows("raw", build_rows((3, 2, "c")).append_column("note", [["x"]]))
    rows = extract_rows(tables).sort_by("id")
    assert rows.select(["id", "note"]).to_pydict() == {"id": [2, 3], "note": [None, "x"]}
    assert rows.schema == SCHEMA.append(pa.field("note", pa.string()))


def test_open_snapshot_applies_delta_deletion_vectors(delta_tables):
    rows = build_rows((1, 1, "a"), (2, 1, "b"))
    write_deltalake(delta_tables.get_source("raw"), rows, configuration={"delta.enableDeletionVectors": "true"})
    delta_tables.delete_rows("raw", "id = 1")
    assert list_rows(extract_rows(delta_tables)) == [(2, 1, "b")]


def test_open_snapshot_follows_renamed_iceberg_column(iceberg_tables):
    iceberg_tables.append_rows("raw", build_rows((1, 1, "a")))
    with iceberg_tables.load_table("raw").update_schema() as update:
        update.rename_column("city", "town").delete_column("day")
    assert extract_rows(iceberg_tables).to_pylist() == [{"id": 1, "town": "a"}]


def test_open_snapshot_ignores_later_commits(tables):
    tables.append_rows("raw", build_rows((1, 1, "a")))
    with create_source(Spec(source=tables.get_source("raw"))).open_snapshot(None) as snapshot:
        tables.append_rows("raw", build_rows((2, 1, "b")))
        tables.delete_rows("raw", "id = 1")
        assert list_rows(pa.concat_tables(snapshot.batches)) == [(1, 1, "a")]


@pytest.mark.parametrize(
    "to_cell",
    [
        lambda day: date(2027, 1, day),
        lambda day: datetime(2027, 1, day, 23, 59, 59, 999_999),
        lambda day: datetime(2027, 1, day, tzinfo=UTC),
        lambda day: 2027_01_00 + day,
        lambda day: f"2027-01-{day:02}",
    ],
    ids=["date", "timestamp", "instant", "integer", "text"],
)
def test_open_snapshot_reads_only_files_of_partition(tables, to_cell):
    name = "Order's day"
    tables.append_rows("raw", pa.table({"id": [1, 3], name: [to_cell(1), to_cell(1)]}))
    other_files = tables.list_data_files("raw")
    tables.append_rows("raw", pa.table({"id": [2, 4, 5], name: [to_cell(2), to_cell(3), None]}))
    for path in other_files:
        path.unlink()
    assert extract_rows(tables, day=2, partition=name)["id"].to_pylist() == [2]


def test_open_snapshot_names_missing_table(tables):
    with (
        pytest.raises(InputError, match=r"There is no table .*raw"),
        create_source(Spec(source=tables.get_endpoint("raw"))).open_snapshot(None),
    ):
        pass


def test_open_table_names_missing_extra(delta_tables, monkeypatch):
    monkeypatch.delitem(sys.modules, "grimp_ops.connectors.lakehouse.delta", raising=False)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match="'delta' extra"):
        build_destination(delta_tables).check_target()


ROW_BY_ID = st.dictionaries(st.integers(1, 6), st.sampled_from(["a", "b'", None]), max_size=4)
OPERATIONS = st.lists(
    st.tuples(st.sampled_from(["partition", "merge", "replace"]), st.integers(1, 3), ROW_BY_ID), min_size=3, max_size=5
)


@settings(max_examples=4, phases=[Phase.generate])
@given(operations=OPERATIONS, is_partitioned=st.booleans())
def test_publish_table_matches_model_with_one_commit_each(tables_class, tmp_path_factory, operations, is_partitioned):
    tables, expected = tables_class(tmp_path_factory.mktemp("lake")), {9: (9, 3, "z")}
    if is_partitioned:
        tables.create_partitioned_table("clean", SCHEMA, "day")
    publish_rows(tables, build_rows(*expected.values()), **PARTITIONED)
    for strategy, day, city_by_id in operations:
        if strategy == "partition":  # the pipeline, not the destination, decides whether a key has moved
            city_by_id = {i: city for i, city in city_by_id.items() if expected.get(i, (i, day))[1] == day}
        rows, commit_count = {i: (i, day, city) for i, city in city_by_id.items()}, tables.count_commits("clean")
        spec_keys = PARTITIONED | (MERGE if strategy == "merge" else {})
        publish_rows(tables, build_rows(*rows.values()), None if strategy == "replace" else day, **spec_keys)
        is_kept = {"replace": [], "merge": [1, 2, 3], "partition": {1, 2, 3} - {day}}[strategy].__contains__
        expected = {i: row for i, row in expected.items() if is_kept(row[1])} | rows
        assert list_rows(tables.read_rows("clean")) == sorted(expected.values())
        assert sorted(tables.read_rows("clean_changes")["id"].to_pylist()) == sorted(expected)
        assert tables.count_commits("clean") - commit_count in ((1,) if rows else (0, 1))


def test_publish_table_leaves_files_of_other_partitions(tables):
    publish_rows(tables, build_rows((1, 1, "a")), day=1, **PARTITIONED)
    files = tables.list_data_files("clean")
    for city in "bc":
        publish_rows(tables, build_rows((2, 2, city)), day=2, **PARTITIONED)
    assert files < tables.list_data_files("clean")
    assert list_rows(tables.read_rows("clean")) == [(1, 1, "a"), (2, 2, "c")]


def test_find_keys_outside_returns_keys_of_other_partitions(tables):
    destination, keys = build_destination(tables, day=2, **PARTITIONED), pa.table({"id": ["3", "2", "1"]})
    assert len(destination.find_keys_outside(keys, {})) == 0
    publish_rows(tables, build_rows((1, 1, "a"), (2, 2, "b")), **PARTITIONED)
    assert destination.find_keys_outside(keys, {}).to_pylist() == [{"id": "1"}]


def test_publish_table_merges_text_keys_and_evolves_schema(tables):
    publish_rows(tables, pa.table({"id": ["a'", "b", "c"], "old": [1, 2, 3]}), **MERGE)
    receipt = publish_rows(tables, pa.table({"id": ["a'", "c", "d"], "new": [4, 5, 6]}), **MERGE)
    expected = {"id": ["a'", "b", "c", "d"], "old": [1, 2, 3, None], "new": [4, None, 5, 6]}
    assert tables.read_rows("clean").sort_by("id").to_pydict() == expected
    assert "'new' was added" in receipt.notes[0]


def test_publish_table_widens_integer_column(tables):
    publish_rows(tables, pa.table({"id": [1], "count": pa.array([1], pa.int32())}))
    publish_rows(tables, pa.table({"id": [1], "count": [2**40]}))
    assert tables.read_rows("clean")["count"].to_pylist() == [2**40]


def test_publish_table_keeps_values_of_every_type(tables):
    rows = pa.table(
        {
            "id": pa.array([1, 200], pa.uint8()),
            "big": pa.array([2**64 - 1, None], pa.uint64()),
            "ratio": pa.array([0.1, float("inf")], pa.float32()),
            "price": [Decimal("1.10"), None],
            "category": pa.array(["a", ""]).dictionary_encode(),
            "instant": pa.array([datetime(2027, 1, 1, tzinfo=UTC), None], pa.timestamp("ns", "Europe/Berlin")),
            "seconds": pa.array([datetime(2027, 1, 1), None], pa.timestamp("s")),
            "tags": [["a", None], []],
            "record": [{"a": 1}, {"a": None}],
            "bytes": [b"\xff", None],
            "no value.at all": [None, None],
        }
    )
    for _ in range(2):
        publish_rows(tables, rows.append_column("clock", [[time(1, 2), None]]))
    published = tables.read_rows("clean")
    assert published.drop_columns("clock").to_pylist() == rows.to_pylist()
    assert str(published["clock"][0]) == "01:02:00"


@pytest.mark.parametrize(
    ("stored", "values"),
    [
        ([1], [1.5]),
        ([1], ["007"]),
        (None, pa.array([1], pa.timestamp("ns"))),
        (None, [timedelta(1)]),
    ],
)
def test_check_table_refuses_value_that_would_change(tables, stored, values):
    if stored:
        publish_rows(tables, pa.table({"id": [1], "amount": stored}))
    with pytest.raises(InputError, match="column 'amount'"):
        build_destination(tables).check_table(Shards([pa.table({"id": [1], "amount": values})]), {})


def test_check_target_refuses_rows_of_other_program(tables):
    tables.append_rows("clean", build_rows((1, 1, "a")))
    with pytest.raises(InputError, match="not by grimp-ops"):
        publish_rows(tables, build_rows((2, 1, "b")))
    publish_rows(tables, build_rows((2, 1, "b")), publish={"allow_overwrite": True})
    publish_rows(tables, build_rows((3, 1, "c")))
    assert list_rows(tables.read_rows("clean")) == [(3, 1, "c")]


def test_check_target_refuses_directory_with_other_files(delta_tables, tmp_path):
    (tmp_path / "clean").mkdir()
    (tmp_path / "clean/orders.csv").touch()
    with pytest.raises(InputError, match="not a Delta table"):
        build_destination(delta_tables).check_target()


@pytest.mark.parametrize("name", ["clean", "clean_changes"])
def test_check_target_is_not_source_refuses_target_and_ledger(tables, name):
    tables.append_rows(name, build_rows((1, 1, "a")))
    with pytest.raises(InputError, match="is the source"):
        check_target_is_not_source(create_source(Spec(source=tables.get_source(name))), build_destination(tables))


@pytest.mark.parametrize("is_new", [True, False])
def test_publish_table_refuses_concurrent_write_of_other_program(tables, monkeypatch, is_new):
    if not is_new:
        publish_rows(tables, build_rows((1, 1, "a")))
    run_before_first_write(monkeypatch, lambda: tables.append_rows("clean", build_rows((2, 1, "theirs"))))
    with pytest.raises(InputError, match="not by grimp-ops"):
        publish_rows(tables, build_rows((3, 1, "ours")), publish={"allow_overwrite": True})
    assert list_rows(tables.read_rows("clean")) == [(1, 1, "a"), (2, 1, "theirs")][is_new:]


@pytest.mark.parametrize("is_new", [True, False])
def test_publish_table_retries_after_concurrent_partition(tables, monkeypatch, is_new):
    if not is_new:
        publish_rows(tables, build_rows((1, 1, "old")), day=1, **PARTITIONED)
    run_before_first_write(monkeypatch, lambda: publish_rows(tables, build_rows((2, 2, "b")), day=2, **PARTITIONED))
    publish_rows(tables, build_rows((1, 1, "a")), day=1, **PARTITIONED)
    assert list_rows(tables.read_rows("clean")) == [(1, 1, "a"), (2, 2, "b")]
    assert sorted(tables.read_rows("clean_changes")["id"].to_pylist()) == [1, 2]


def test_publish_table_completes_ledger_on_retry(tables):
    destination, request = build_destination(tables), build_request(build_rows((1, 1, "a")))
    outcomes = [OSError, None]

    def fail_second_claim():
        if error := outcomes.pop():
            raise error

    with pytest.raises(OSError):
        destination.publish_table(replace(request, claim_target=fail_second_claim))
    assert not destination.is_published(request, {})
    destination.publish_table(request)
    assert destination.is_published(request, {})
    assert (tables.count_commits("clean"), tables.count_commits("clean_changes")) == (1, 1)


def test_is_published_holds_until_partition_changes(tables):
    destination, request = build_destination(tables, day=1, **PARTITIONED), build_request(build_rows((1, 1, "a")))
    destination.publish_table(request)
    publish_rows(tables, build_rows((2, 2, "b")), day=2, **PARTITIONED)
    assert destination.is_published(request, {})
    assert destination.has_replaced_rows(request)
    assert not build_destination(tables, day=3, **PARTITIONED).has_replaced_rows(request)
    tables.delete_rows("clean", "id = 1")
    assert not destination.is_published(request, {})


def test_check_target_accepts_compacted_delta_table(delta_tables):
    for day in (1, 2):
        publish_rows(delta_tables, build_rows((day, day, "a")), day=day, **PARTITIONED)
    delta_tables.load_table("clean").optimize.compact()
    publish_rows(delta_tables, build_rows((1, 1, "b")), day=1, **PARTITIONED)
    assert list_rows(delta_tables.read_rows("clean")) == [(1, 1, "b"), (2, 2, "a")]


@pytest.mark.parametrize("spec_keys", [PARTITIONED, PARTITIONED | MERGE])
def test_publish_table_deletes_keys_in_any_partition(tables, spec_keys):
    publish_rows(tables, build_rows((1, 1, "Bonn"), (2, 1, "Kiel"), (3, 2, "Ulm")), **spec_keys)
    request, inserted_keys = build_request(build_rows((3, 2, "Hof"), (4, 2, "Jena"))), []
    request = replace(request, deleted_keys=pa.table({"id": [1]}), record_inserted_keys=inserted_keys.extend)
    build_destination(tables, 2, **spec_keys).publish_table(request)
    assert list_rows(tables.read_rows("clean")) == [(2, 1, "Kiel"), (3, 2, "Hof"), (4, 2, "Jena")]
    assert sorted(tables.read_rows("clean_changes")["id"].to_pylist()) == [2, 3, 4]
    assert inserted_keys == ([pa.table({"id": [4]})] if "publish" in spec_keys else [])
