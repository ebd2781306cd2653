"""A generated star schema: order lines with their customers and products."""

from pathlib import Path

import numpy as np
import pandas as pd

KEYS = {"orders": ["line_id"], "customers": ["id"], "products": ["id"]}
FOREIGN_KEYS = ["orders(customer_id) -> customers(id)", "orders(product_id) -> products(id)"]

_CUSTOMER_COUNT, _PRODUCT_COUNT = 100, 60
_DAY_COUNT = 59  # January and February


def generate_shop(row_count: int, seed: int = 0) -> dict[str, pd.DataFrame]:
    """Return tables without errors. An order line copies its customer's email and its product's price."""
    generator = np.random.default_rng(seed)
    customers = pd.DataFrame({"id": np.arange(_CUSTOMER_COUNT) + 1})
    customers["email"] = [f"{number:06x}@example.com" for number in generator.choice(2**24, len(customers), False)]
    customers["segment"] = generator.choice(["retail", "trade", "public"], len(customers))
    products = pd.DataFrame({"id": np.arange(_PRODUCT_COUNT) + 1})
    products["list_price"] = generator.integers(500, 9000, len(products)) / 100
    buyers, items = (table.iloc[generator.integers(len(table), size=row_count)] for table in (customers, products))
    days = np.datetime64("2027-01-01") + (np.arange(row_count) * _DAY_COUNT // row_count).astype("m8[D]")
    orders = {
        "line_id": np.arange(row_count) + 1,
        "ordered_at": days.astype(str),
        "customer_id": buyers["id"].to_numpy(),
        "email": buyers["email"].to_numpy(),
        "product_id": items["id"].to_numpy(),
        "unit_price": items["list_price"].to_numpy(),
        "quantity": generator.integers(1, 6, row_count),
    }
    return {"orders": pd.DataFrame(orders), "customers": customers, "products": products}


def write_shop_files(output_directory: Path, row_count: int = 1000) -> None:
    """Write a Parquet file for each table, with some missing prices and orphan keys."""
    tables = generate_shop(row_count)
    tables["orders"].loc[::25, "unit_price"] = np.nan
    tables["orders"].loc[10::100, "customer_id"] += _CUSTOMER_COUNT
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.to_parquet(output_directory / f"{name}.parquet", index=False)
