"""Cleans yesterday's orders in the warehouse, every night.

For another day, backfill it, or trigger a run with the configuration `{"partition": "2027-01-01"}`.
"""

from datetime import datetime
from pathlib import Path

from airflow.sdk import DAG, CronDataIntervalTimetable, task

from grimp_ops.airflow import CleaningTaskGroup

DAG_DIRECTORY = Path(__file__).parent

with DAG(
    "clean_warehouse_nightly",
    schedule=CronDataIntervalTimetable("@daily", timezone="UTC"),
    start_date=datetime(2026, 1, 1),
    max_active_runs=1,  # a DuckDB file has one writer
    default_args={"retries": 2},
    doc_md=__doc__,
    tags=["grimp-ops"],
) as dag:

    @task
    def load_orders() -> None:
        from grimp_ops.demo import samples

        samples.load_orders(DAG_DIRECTORY / "data/nightly.duckdb")

    load_orders() >> CleaningTaskGroup(group_id="clean", spec=DAG_DIRECTORY / "specs/orders_nightly.yaml")
