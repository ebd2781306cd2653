"""Cleans yesterday's orders in the warehouse, every night."""

import dagster as dg

from dagster_project.defs.samples import DATA_DIRECTORY, WAREHOUSE_PATH
from grimp_ops import Spec
from grimp_ops.dagster import WarehouseResource, build_cleaning_assets

SPEC = Spec(
    name="orders_nightly",
    source={"connection": "warehouse", "table": "raw_orders"},
    target={"connection": "warehouse", "table": "clean_orders"},
    workdir=DATA_DIRECTORY / "work",
    partition="ordered_at",
    key=["line_id"],
    fds=["zip -> city, state", "sku -> category, weight_class"],
    columns={"unit_price": {"min": 0, "null_values": [-999]}},
)


@dg.definitions
def build_nightly_definitions() -> dg.Definitions:
    daily_partitions = dg.DailyPartitionsDefinition(start_date="2026-01-01")
    job = dg.define_asset_job("clean_orders_nightly", selection=dg.AssetSelection.groups(SPEC.name))
    return dg.Definitions(
        assets=build_cleaning_assets(
            SPEC,
            deps=["raw_orders"],
            partitions_def=daily_partitions,
            retry_policy=dg.RetryPolicy(max_retries=2, delay=30),
            step_args={"extract": {"pool": "duckdb"}, "publish": {"pool": "duckdb"}},
        ),
        jobs=[job],
        schedules=[dg.build_schedule_from_partitioned_job(job, hour_of_day=2)],
        # For a server: WarehouseResource(url=dg.EnvVar("WAREHOUSE_URL"))
        resources={"warehouse": WarehouseResource(url=f"duckdb:///{WAREHOUSE_PATH}")},
    )
