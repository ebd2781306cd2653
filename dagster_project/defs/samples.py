"""Generated orders. Replace these assets with those that load your tables."""

from pathlib import Path

import dagster as dg

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
WAREHOUSE_PATH = DATA_DIRECTORY / "warehouse.duckdb"


@dg.asset(group_name="orders_file", kinds={"csv"})
def exported_orders() -> None:
    from grimp_ops.demo.samples import write_orders

    write_orders(DATA_DIRECTORY / "orders.csv")


@dg.asset(group_name="orders_nightly", kinds={"duckdb"}, pool="duckdb")
def raw_orders() -> None:
    from grimp_ops.demo.samples import load_orders

    load_orders(WAREHOUSE_PATH)


@dg.asset(group_name="shop", kinds={"parquet"})
def exported_shop() -> None:
    from grimp_ops.demo.shop import write_shop_files

    write_shop_files(DATA_DIRECTORY / "shop")
