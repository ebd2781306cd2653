import dagster as dg
import pyarrow.parquet as pq
import pytest

from grimp_ops import InputError, Spec
from grimp_ops.dagster import StoreResource, WarehouseResource, build_cleaning_assets
from grimp_ops.pipeline import STEPS
from grimp_ops.pipeline.steps import get_code_version
from grimp_ops.validate import describe_checks
from tests.support.specs import (
    EDITED_CITY,
    MARKER,
    ROW_COUNT,
    edit_target,
    generate_orders,
    load_orders,
    read_decided_values,
    read_published_files,
    write_failing_suite,
    write_spec,
    write_warehouse_spec,
)

DAILY_PARTITIONS = dg.DailyPartitionsDefinition(start_date="2026-01-01")
RETRY = dg.RetryPolicy(max_retries=1)


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        yield instance


@pytest.fixture
def materialize(instance, capfd):
    """Materializes assets, and asserts that no event or log contains `MARKER`."""

    def materialize_assets(assets, **arguments):
        result = dg.materialize(assets, instance=instance, raise_on_error=False, **arguments)
        output = "".join([*map(dg.serialize_value, instance.all_logs(result.run_id)), *capfd.readouterr()])
        assert "STEP_START" in output
        assert MARKER not in output
        return result

    return materialize_assets


def get_materializations(result):
    events = result.get_asset_materialization_events()
    return {event.asset_key.path[-1]: event.materialization for event in events}


def get_failure(result):
    (event,) = result.get_step_failure_events()
    return event.step_key, event.step_failure_data.user_failure_data.description


def list_retried_steps(result):
    return [event.step_key for event in result.all_events if event.is_step_up_for_retry]


def get_data_versions(result):
    return {step: event.tags["dagster/data_version"] for step, event in get_materializations(result).items()}


def build_range_tags(first_key, last_key):
    return {"dagster/asset_partition_range_start": first_key, "dagster/asset_partition_range_end": last_key}


def get_row_count(result, step):
    return get_materializations(result)[step].metadata["dagster/partition_row_count"].value


def count_orders(*days):
    return sum(str(timestamp.date()) in days for timestamp in generate_orders()["ordered_at"].to_pylist())


def build_partitioned_assets(directory, partitions_def, **arguments):
    spec = write_spec(directory, partition="ordered_at", target="out/{partition}.parquet")
    policy = dg.BackfillPolicy.single_run()
    return build_cleaning_assets(spec, partitions_def=partitions_def, backfill_policy=policy, **arguments)


def test_assets_report_versions_counts_schema_and_summary(tmp_path, materialize):
    spec = write_spec(tmp_path)
    assets = build_cleaning_assets(spec)
    first, second = materialize(assets), materialize(assets)

    assert [asset.key.path for asset in assets] == [["orders", step] for step in STEPS]
    table = pq.read_table(tmp_path / "out/clean.parquet")
    for step in STEPS:
        event = get_materializations(first)[step]
        assert event.tags["dagster/code_version"] == get_code_version(step)
        assert event.metadata["dagster/row_count"].value == ROW_COUNT
        assert [c.name for c in event.metadata["dagster/column_schema"].value.columns] == table.column_names
    metadata = get_materializations(first)["publish"].metadata
    actions = pq.read_table(metadata["changes"].value)["action"].to_pylist()
    assert metadata["filled"].value == actions.count("filled") > 0
    assert "| city |" in metadata["summary"].value
    assert get_data_versions(first) == get_data_versions(second)
    assert get_materializations(second)["train"].metadata["cached"].value
    checks = {check.check_name: check.passed for check in first.get_asset_check_evaluations()}
    assert checks == dict.fromkeys(["batch", *describe_checks(Spec.load(spec))], True)

    pq.write_table(table, tmp_path / "orders.parquet")
    assert get_data_versions(materialize(assets[:1]))["extract"] != get_data_versions(first)["extract"]


def test_failed_expectation_fails_check_and_blocks_publish(tmp_path, materialize):
    spec = write_spec(tmp_path, expectations=write_failing_suite(tmp_path))
    assets = build_cleaning_assets(spec, retry_policy=RETRY)
    result = materialize(assets)

    (failed,) = [check for check in result.get_asset_check_evaluations() if not check.passed]
    assert failed.check_name == "expect_column_values_to_be_in_set__status"
    assert failed.metadata["unexpected"].value > 0
    assert get_failure(result)[0] == "orders__validate"
    assert not list_retried_steps(result)

    publish_only = materialize(assets, selection="orders/publish")
    assert "nothing is published" in get_failure(publish_only)[1]
    assert not (tmp_path / "out").exists()


def test_convert_errors_disables_retries_for_input_error(tmp_path, materialize):
    result = materialize(build_cleaning_assets(write_spec(tmp_path, key=["status"]), retry_policy=RETRY))
    assert "status" in get_failure(result)[1]
    assert not list_retried_steps(result)


def test_convert_errors_allows_retries_for_unavailable_server(tmp_path, materialize, closed_port):
    assets = build_cleaning_assets(write_warehouse_spec(tmp_path), retry_policy=RETRY)
    warehouse = WarehouseResource(url=f"postgresql://user:{MARKER}@127.0.0.1:{closed_port}/db")
    assert list_retried_steps(materialize(assets, resources={"warehouse": warehouse})) == ["orders__extract"]


def test_dry_run_does_not_materialize_target(tmp_path, materialize):
    result = materialize(build_cleaning_assets(write_spec(tmp_path), dry_run=True))
    assert result.success
    assert list(get_materializations(result)) == list(STEPS[:-1])
    assert not (tmp_path / "out").exists()


def test_later_run_continues_snapshot_of_same_key_prefix(tmp_path, materialize):
    spec = Spec.load(write_spec(tmp_path))
    pq.write_table(pq.read_table(spec.source).slice(0, 100), tmp_path / "few.parquet")
    many = build_cleaning_assets(spec, key_prefix="many", until="detect")
    few = build_cleaning_assets(spec.replace(source=tmp_path / "few.parquet"), key_prefix="few", until="detect")
    assert materialize([many[0], few[0]]).success
    (tmp_path / "orders.parquet").unlink()

    for assets, rows in ((many, ROW_COUNT), (few, 100)):
        result = materialize(assets, selection=assets[1:])
        assert get_materializations(result)["detect"].metadata["dagster/row_count"].value == rows


def test_assets_clean_partitions_with_warehouse_and_store_resources(tmp_path, materialize, postgres, s3, monkeypatch):
    rows = load_orders(postgres)
    monkeypatch.setenv("WAREHOUSE_URL", postgres.url)
    monkeypatch.setenv("STORE_SECRET", s3.storage_options["secret"])
    options, bucket = s3.storage_options | {"secret": dg.EnvVar("STORE_SECRET")}, s3.create_bucket()
    resources = {
        "warehouse": WarehouseResource(url=dg.EnvVar("WAREHOUSE_URL")),
        "artifacts": StoreResource(workdir=bucket, storage_options=options),
    }
    assets = build_cleaning_assets(
        write_warehouse_spec(tmp_path),
        store="artifacts",
        partitions_def=DAILY_PARTITIONS,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    days = "SELECT ordered_at::date::text, count(*) FROM clean_orders GROUP BY 1"

    one = materialize(assets, resources=resources, partition_key="2026-01-01")
    assert dict(postgres.run_sql(days)) == {"2026-01-01": rows["2026-01-01"]}
    metadata = get_materializations(one)["publish"].metadata
    assert metadata["dagster/partition_row_count"].value == rows["2026-01-01"]
    assert metadata["artifact"].value.startswith(bucket)

    tags = build_range_tags("2026-01-02", "2026-01-03")
    assert materialize(assets, resources=resources, tags=tags).success
    assert dict(postgres.run_sql(days)) == rows
    assert not (tmp_path / "work").exists()


@pytest.mark.parametrize("spread", [0, 2])
def test_prepare_inputs_converts_between_range_and_single_partitions(tmp_path, materialize, spread):
    days = "2026-01-01", "2026-01-02"
    assets = build_partitioned_assets(tmp_path, DAILY_PARTITIONS, until="graph", spread=spread)
    assert materialize(assets, selection="orders/extract", tags=build_range_tags(*days)).success
    for day in days:
        result = materialize(assets, selection="orders/detect", partition_key=day)
        assert get_row_count(result, "detect") == count_orders(day)

    # Both windows have a snapshot now, so no step reads the source again.
    (tmp_path / "orders.parquet").unlink()
    result = materialize(assets, selection="orders/graph", tags=build_range_tags(*days))
    assert get_row_count(result, "graph") == count_orders(*days)
    result = materialize(assets, selection="orders/graph", partition_key=days[0])
    assert get_row_count(result, "graph") == count_orders(days[0])


def test_prepare_inputs_publishes_only_requested_partition(tmp_path, materialize):
    assets = build_partitioned_assets(tmp_path, DAILY_PARTITIONS)
    assert materialize(assets[:-1], tags=build_range_tags("2026-01-01", "2026-01-02")).success
    assert materialize(assets, selection="orders/publish", partition_key="2026-01-02").success

    (path,) = (tmp_path / "out").glob("*.parquet")
    assert (path.stem, pq.read_table(path).num_rows) == ("2026-01-02", count_orders("2026-01-02"))


def test_range_of_static_keys_must_be_contiguous(tmp_path, materialize):
    days = ["2026-01-01", "2026-01-02", "2026-01-04"]
    assets = build_partitioned_assets(tmp_path, dg.StaticPartitionsDefinition(days), until="extract")
    assert get_row_count(materialize(assets, tags=build_range_tags(*days[:2])), "extract") == count_orders(*days[:2])
    assert "not contiguous" in get_failure(materialize(assets, tags=build_range_tags(*days[1:])))[1]


def test_store_resource_resolves_nested_options_of_any_type(materialize, monkeypatch):
    monkeypatch.setenv("STORE_SECRET", MARKER)
    specs = []

    @dg.asset
    def read_options(store: StoreResource):
        specs.append(store.configure_spec(Spec()))

    options = {"use_ssl": False, "client_kwargs": {"max_attempts": 3, "token": dg.EnvVar("STORE_SECRET")}}
    assert materialize([read_options], resources={"store": StoreResource(storage_options=options)}).success
    assert specs[0].storage_options == {"use_ssl": False, "client_kwargs": {"max_attempts": 3, "token": MARKER}}


def test_wrong_password_fails_without_retry_or_disclosure(tmp_path, materialize, postgres):
    assets = build_cleaning_assets(write_warehouse_spec(tmp_path), retry_policy=RETRY)
    warehouse = WarehouseResource(url=postgres.build_url(postgres.user, MARKER))
    result = materialize(assets, resources={"warehouse": warehouse})
    assert "password" in get_failure(result)[1]
    assert not list_retried_steps(result)


@pytest.mark.parametrize("spread", [0, 4])
def test_build_cleaning_assets_passes_arguments_to_every_asset(tmp_path, spread):
    spec = Spec.load(write_spec(tmp_path, partition="ordered_at"))
    raw = dg.AssetSpec("raw")
    assets = build_cleaning_assets(
        spec,
        key_prefix=["shop", "clean"],
        deps=[raw],
        group_name="nightly",
        partitions_def=DAILY_PARTITIONS,
        retry_policy=RETRY,
        owners=["team:data"],
        step_args={"impute": {"pool": "big"}},
        spread=spread,
    )
    others = build_cleaning_assets(spec.replace(name="returns-v1.2"), spread=spread)
    dg.Definitions.validate_loadable(dg.Definitions(assets=[raw, *assets, *others]))

    upstream = raw.key
    for step, asset in zip(STEPS, assets, strict=True):
        (definition,) = asset.specs
        assert definition.key.path == ["shop", "clean", "orders", step]
        assert [dep.asset_key for dep in definition.deps] == [upstream]
        assert (definition.group_name, definition.partitions_def) == ("nightly", DAILY_PARTITIONS)
        assert (definition.code_version, definition.owners) == (get_code_version(step), ["team:data"])
        for op in asset.node_def.iterate_op_defs():
            assert (op.retry_policy, op.pool) == (RETRY, "big" if step == "impute" else None)
        upstream = definition.key


def test_build_cleaning_assets_rejects_invalid_arguments(tmp_path):
    spec = write_spec(tmp_path)
    with pytest.raises(InputError, match="Did you mean 'train'"):
        build_cleaning_assets(spec, step_args={"trian": {}})
    with pytest.raises(InputError, match="needs 'partition'"):
        build_cleaning_assets(spec, partitions_def=DAILY_PARTITIONS)


def test_spread_matches_single_process_and_skips_cached_shards(tmp_path, materialize):
    assert materialize(build_cleaning_assets(write_spec(tmp_path / "one"))).success
    assets = build_cleaning_assets(write_spec(tmp_path / "spread"), spread=2)
    first, second = materialize(assets), materialize(assets)

    assert read_published_files(tmp_path / "spread") == read_published_files(tmp_path / "one")
    mapped = [[e.step_key for e in r.get_step_success_events() if "[" in e.step_key] for r in (first, second)]
    assert (len(mapped[0]), mapped[1]) == (2 * 3, [])
    assert list(get_data_versions(second)) == list(STEPS)
    assert get_data_versions(second) == get_data_versions(first)


def test_run_tag_adopts_hand_edits(tmp_path, materialize):
    assets = build_cleaning_assets(write_spec(tmp_path))
    assert materialize(assets).success
    edit_target(tmp_path)
    assert materialize(assets, tags={"grimp_ops/hand_edits": "adopt"}).success
    assert read_decided_values(tmp_path) == [EDITED_CITY]
