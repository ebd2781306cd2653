import numpy as np
import pyarrow as pa

from grimp_ops.pipeline.runner import load_run_context
from tests.support.partitions import build_sales_spec, build_window, generate_sales, run_partition


def generate_amounts(day_index, region):
    """Return rows whose `amount` is null in every tenth, without the price column, and the true amounts."""
    rows = generate_sales(day_index, region=region, null_fraction=0)
    units = np.random.default_rng(day_index + 100).integers(1, 40, len(rows))
    amounts = rows["price"].to_numpy() * units
    rows = rows.select(["id", "day", "product"]).append_column("units", [units])
    return rows.append_column("amount", pa.array(amounts, mask=np.arange(len(rows)) % 10 == 0)), amounts


def test_run_step_adds_constants_of_new_products_to_reused_model(tmp_path):
    retrain = {"max_unseen": None, "max_quality_drop": None, "max_growth": None}
    spec = build_sales_spec(tmp_path, fds=[], retrain=retrain, shard_rows=100)
    run_partition(spec, generate_amounts(0, region=0)[0], build_window(0))
    rows, amounts = generate_amounts(1, region=1)
    run, results = run_partition(spec, rows, build_window(1), until="impute")
    assert "Reused" in " ".join(results["train"].notes)
    cleaned = pa.concat_tables(load_run_context(run).get_input("impute").open_shards("cleaned"))
    assert cleaned["amount"].to_pylist() == amounts.tolist()
