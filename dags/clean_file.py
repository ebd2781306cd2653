"""Cleans a CSV file of orders into Parquet. Trigger it manually."""

from pathlib import Path

from airflow.sdk import DAG, task

from grimp_ops.airflow import CleaningTaskGroup

DAG_DIRECTORY = Path(__file__).parent

with DAG("clean_file", schedule=None, doc_md=__doc__, tags=["grimp-ops"]) as dag:

    @task
    def export_orders() -> None:
        from grimp_ops.demo.samples import write_orders

        write_orders(DAG_DIRECTORY / "data/orders.csv")

    export_orders() >> CleaningTaskGroup(group_id="clean", spec=DAG_DIRECTORY / "specs/orders_file.yaml")
