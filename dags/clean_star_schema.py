"""Cleans orders and customers together, with products as evidence. Trigger it manually."""

from pathlib import Path

from airflow.sdk import DAG, task

from grimp_ops.airflow import CleaningTaskGroup

DAG_DIRECTORY = Path(__file__).parent

with DAG("clean_star_schema", schedule=None, doc_md=__doc__, tags=["grimp-ops"]) as dag:

    @task
    def export_shop() -> None:
        from grimp_ops.demo.shop import write_shop_files

        write_shop_files(DAG_DIRECTORY / "data/shop")

    export_shop() >> CleaningTaskGroup(group_id="clean", spec=DAG_DIRECTORY / "specs/shop.yaml")
