"""The events that the OpenLineage provider writes to its file transport."""

import json

import pytest

from grimp_ops import Spec
from grimp_ops.airflow.lineage import list_dataset_names
from tests.support.dag_tester import start_dag_tester
from tests.support.specs import MARKER, ROW_COUNT, write_failing_suite, write_spec


@pytest.fixture(scope="module")
def collect_events(tmp_path_factory):
    """Runs the Dag of a spec, and returns the task events by task id and event type."""
    home = tmp_path_factory.mktemp("airflow")
    path = home / "events.jsonl"
    transport = json.dumps({"type": "file", "log_file_path": str(path), "append": True})
    with start_dag_tester(home, OPENLINEAGE__TRANSPORT=transport, OPENLINEAGE__EXECUTION_TIMEOUT="120") as tester:

        def collect_events(spec_path):
            path.write_text("")
            tester.run_dag(tester.write_dag(f"CleaningTaskGroup(group_id='clean', spec={str(spec_path)!r})"))
            assert MARKER not in path.read_text()
            events = map(json.loads, path.read_text().splitlines())
            return {(event["job"]["name"].rpartition(".")[2], event["eventType"]): event for event in events}

        yield collect_events


def list_names(datasets):
    return [(dataset["namespace"], dataset["name"]) for dataset in datasets]


def test_operators_report_datasets_and_failed_checks(collect_events, tmp_path):
    events = collect_events(write_spec(tmp_path, target={"delta": "lake/clean"}, model={"epochs": 1}))
    source, published = [("file", str(tmp_path / "orders.parquet"))], events["publish", "COMPLETE"]
    assert list_names(events["extract", "START"]["inputs"]) == list_names(published["inputs"]) == source
    assert list_names(published["outputs"]) == [
        ("file", str(tmp_path / f"lake/{n}")) for n in ("clean", "clean_changes")
    ]
    target = published["outputs"][0]
    assert target["outputFacets"]["outputStatistics"]["rowCount"] == ROW_COUNT
    assert {"name": "city", "type": "string"}.items() <= next(
        f for f in target["facets"]["schema"]["fields"] if f["name"] == "city"
    ).items()
    assert target["facets"]["columnLineage"]["fields"]["city"]["inputFields"][0]["name"] == source[0][1]
    assert events["validate", "COMPLETE"]["outputs"] == []

    events = collect_events(write_spec(tmp_path, expectations=write_failing_suite(tmp_path), model={"epochs": 1}))
    assertions = events["validate", "FAIL"]["inputs"][0]["inputFacets"]["dataQualityAssertions"]["assertions"]
    failures = [(item["assertion"], item["column"]) for item in assertions if not item["success"]]
    assert failures == [("expect_column_values_to_be_in_set", "status")]
    assert len(assertions) > len(failures)


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        ("s3://key:secret@bucket/clean/{partition}.parquet", [("s3://bucket", "clean")]),
        (
            {"url": "postgresql+psycopg://u:secret@db/shop", "table": "orders"},
            [("postgres://db:5432", "shop.public.orders")],
        ),
        ({"url": "mysql://u:secret@db:3307/shop", "table": "orders"}, [("mysql://db:3307", "shop.orders")]),
        ({"url": "/data/shop.duckdb", "table": "raw.orders"}, [("duckdb:///data/shop.duckdb", "shop.raw.orders")]),
        (
            {"url": "postgresql://db/shop", "query": "WITH o AS (SELECT * FROM raw.orders) SELECT * FROM o, zips"},
            [("postgres://db:5432", "shop.public.zips"), ("postgres://db:5432", "shop.raw.orders")],
        ),
        (
            {"iceberg": "shop.orders", "catalog": {"uri": "https://u:secret@lake/api"}},
            [("https://lake/api", "shop.orders")],
        ),
    ],
)
def test_list_dataset_names_follows_naming_conventions(endpoint, expected):
    assert list_dataset_names(Spec(source=endpoint).source) == expected
