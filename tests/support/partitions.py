"""A small sales table with daily partitions."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from grimp_ops.pipeline import STEPS, Run, run_step
from grimp_ops.pipeline.runner import load_run_context
from grimp_ops.spec import Spec, Window

ROW_COUNT = 240


def get_date(day_index):
    return date(2027, 1, 1) + timedelta(days=day_index)


def build_window(day_index, day_count=1):
    return Window(get_date(day_index), get_date(day_index + day_count))


def generate_sales(day_index, row_count=ROW_COUNT, region=0, null_fraction=0.1):
    """The zip code determines the city, and the product its price. No value of these occurs in two regions."""
    generator = np.random.default_rng(day_index)
    zip_index, product = (
        generator.integers(0, 10, row_count) + 10 * region,
        generator.integers(0, 6, row_count) + 6 * region,
    )
    null_masks = np.random.default_rng([day_index, 1]).random((2, row_count)) < null_fraction
    return pa.table(
        {
            "id": day_index * 10_000 + np.arange(row_count),
            "day": pa.array([get_date(day_index)] * row_count, pa.date32()),
            "zip": pa.array([f"Z{p:03}" for p in zip_index], pa.string()),
            "city": pa.array(
                [f"{'ABCDEFGHIJKLMNOPQRSTUVWXYZ'[p // 2] * 4}ton" for p in zip_index], pa.string(), mask=null_masks[0]
            ),
            "product": pa.array([f"P{p:02}" for p in product], pa.string()),
            "price": pa.array(2.5 + product * 1.25, mask=null_masks[1]),
        }
    )


def replace_column(table, name, cells):
    return table.set_column(table.schema.get_field_index(name), name, cells)


def build_sales_spec(directory, **spec_keys):
    locations = {"source": Path(directory, "sales.parquet"), "workdir": Path(directory, "work")}
    settings = {"name": "sales", "key": "id", "partition": "day", "fds": ["zip -> city", "product -> price"]}
    settings["gates"] = {"batch": False}  # most tests vary the size and the values of their partitions
    return Spec(**locations | settings | {"model": {"epochs": 2}} | spec_keys)


def run_partition(spec, rows, partition_window, until="train", **options):
    """Write `rows` as the source, and run the steps up to `until`. Return the run and its results by step."""
    if rows is not None:
        pq.write_table(rows, spec.source)
    extract_result = run_step(Run(spec, window=partition_window, **options), "extract")
    run = Run(spec, extract_result.run_id, partition_window, **options)
    return run, {"extract": extract_result} | {step: run_step(run, step) for step in STEPS[1 : STEPS.index(until) + 1]}


def get_train_notes(*arguments, **options):
    return " ".join(run_partition(*arguments, **options)[1]["train"].notes)


def count_model_cells(run, column):
    """Return the number of cells of the category `column` in the counts of the model of `run`."""
    context = load_run_context(run)
    artifact = context.get_input("train")
    directories = [context.store.root / (artifact.details["model_artifact"] or artifact.name) / "model"]
    directories += [
        context.store.root / name / "counts" for name in (*artifact.details["count_artifacts"], artifact.name)
    ]
    index = list(context.column_types).index(column)
    files = filter(Path.exists, (Path(directory.path, "values", f"{index:04}.parquet") for directory in directories))
    return sum(pc.sum(pq.read_table(file)["count"]).as_py() or 0 for file in files)
