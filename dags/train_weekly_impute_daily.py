"""Trains on the whole table once a week, and cleans each day's orders with that model."""

from datetime import datetime
from pathlib import Path

from airflow.sdk import DAG, CronDataIntervalTimetable, get_current_context, task

from grimp_ops import Spec
from grimp_ops.airflow import CleaningTaskGroup

DATA_DIRECTORY = Path(__file__).parent / "data"
WAREHOUSE_PATH = DATA_DIRECTORY / "weekly.duckdb"

weekly_spec = Spec(
    name="orders_model",
    source={"url": str(WAREHOUSE_PATH), "table": "raw_orders"},
    workdir=DATA_DIRECTORY / "work",
    partition="ordered_at",
    key=["line_id"],
    fds=["zip -> city, state", "sku -> category, weight_class"],
    columns={"unit_price": {"min": 0, "null_values": [-999]}},
)
daily_spec = weekly_spec.replace(
    name="orders_daily",
    target={"url": str(WAREHOUSE_PATH), "table": "clean_orders"},
    retrain={"use": weekly_spec.name},
)

with DAG(
    "train_weekly_impute_daily",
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

        samples.load_orders(WAREHOUSE_PATH)

    @task.short_circuit(ignore_downstream_trigger_rules=False)
    def is_monday_or_first_run() -> bool:
        context = get_current_context()
        return context["dag_run"].run_after.weekday() == 0 or not context["prev_start_date_success"]

    training_group = CleaningTaskGroup(group_id="weekly", spec=weekly_spec, whole_table=True, until="train")
    cleaning_group = CleaningTaskGroup(
        group_id="daily", spec=daily_spec, step_args={"extract": {"trigger_rule": "none_failed"}}
    )
    load_orders() >> is_monday_or_first_run() >> training_group >> cleaning_group
