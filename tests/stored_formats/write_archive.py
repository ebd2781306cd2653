"""Write an archive of all that a release stores. Every later release must open it.

Run `python write_archive.py OUTPUT_STEM` once for each released format, with that release installed. Never
regenerate an archive. This script uses only documented names, so it runs with any release.
"""

import contextlib
import datetime as dt
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from grimp_ops import GrimpImputer

NIGHTLY_SPEC = """name: sales
source: {url: "sqlite:///shop.db", table: sales}
target: {url: "sqlite:///shop.db", table: clean_sales}
workdir: work
key: [id]
fds: ["zip -> city"]
partition: day
"""
FILE_SPEC = """name: sales_files
source: sales.parquet
target: out/{partition}.parquet
workdir: work
key: [id]
partition: day
"""


def generate_sales(row_count, day_count, zip_count):
    """Return sales with 5% nulls. `zip` determines `city`, and `product` determines `price`."""
    generator = np.random.default_rng(0)
    zip_index, product_index = generator.integers(0, zip_count, row_count), generator.integers(0, 6, row_count)
    quantity, price = generator.integers(1, 9, row_count), 2.5 + product_index * 1.25
    cities = np.array(["Ashford", "Bristol", "Carlisle", "Dundee", "Exeter"])
    sales = pd.DataFrame(
        {
            "id": range(row_count),
            "day": [str(dt.date(2027, 1, 1) + dt.timedelta(row * day_count // row_count)) for row in range(row_count)],
            "zip": [f"Z{index:03}" for index in zip_index],
            "city": cities[zip_index % len(cities)],
            "product": [f"P{index}" for index in product_index],
            "price": price,
            "quantity": quantity.astype(float),
            "amount": price * quantity,
            "weight": np.round(np.sin(quantity) * price + 20 + generator.normal(0, 0.3, row_count), 2),
            "coupon": np.where(product_index < 2, generator.choice(["spring", "summer"], row_count), None),
        }
    )
    for name in ("city", "price", "amount", "weight"):
        sales[name] = sales[name].mask(generator.random(row_count) < 0.05)
    sales.loc[7::400, "city"] = sales.loc[7::400, "city"].str.replace("r", "rr")
    return sales


def write_partition_history():
    """Publish five of six days to SQLite and to files. The sixth day remains for a later release."""
    sales = generate_sales(1440, day_count=6, zip_count=10)
    sales.to_parquet("sales.parquet")
    with contextlib.closing(sqlite3.connect("shop.db")) as connection:
        sales.to_sql("sales", connection, index=False)
    for name, spec in (("nightly.yaml", NIGHTLY_SPEC), ("files.yaml", FILE_SPEC)):
        Path(name).write_text(spec)
        for partition in ("2027-01-01/2027-01-05", "2027-01-05"):
            command = [sys.executable, "-m", "grimp_ops", "run", name, "--partition", partition, "--json"]
            Path(name).with_suffix(".json").write_bytes(subprocess.check_output(command))


def write_model(name, table, **options):
    """Save an imputer, with 25 rows and its answers for them."""
    imputer = GrimpImputer(key="id", **options).fit(table)
    imputer.save(f"models/{name}")
    rows = table[table.isna().any(axis=1)].head(25)
    rows.to_parquet(f"models/{name}.rows.parquet")
    imputer.transform(rows).to_parquet(f"models/{name}.answers.parquet")


def main(output_stem):
    with TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_partition_history()
        write_model("small", generate_sales(600, day_count=6, zip_count=10))
        write_model("large", generate_sales(13_000, day_count=60, zip_count=300), fds=["zip -> city"])
        paper_model = {"architecture": "paper", "epochs": 3}
        write_model("paper", generate_sales(300, day_count=3, zip_count=5).iloc[:, :6], model=paper_model)
        shutil.make_archive(output_stem, "zip", directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
