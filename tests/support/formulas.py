"""Generated tables that obey formulas."""

import numpy as np
import pandas as pd
import pyarrow as pa

from grimp_ops.graph.formula_table import build_formula_table
from grimp_ops.graph.node_ids import encode_cells
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.spec import Spec


def generate_inputs(row_count=1000, seed=0):
    """Return independent columns, and `list_price`, which `sku` determines."""
    random = np.random.default_rng(seed)
    sku = random.integers(0, row_count // 12, row_count)
    return pd.DataFrame(
        {
            "sku": [f"S{index}" for index in sku],
            "list_price": np.exp(np.random.default_rng(0).normal(3, 1, 10_000)).round(2)[sku],
            "region": random.choice(["North", "South", "East", "West"], row_count),
            "units": random.integers(1, 9, row_count),
            "price": np.exp(random.normal(3, 1.2, row_count)).round(2) + 1,
            "discount": random.choice([0, 0, 0.1, 0.15, 0.2], row_count),
            "rate": random.choice([0.05, 0.07, 0.2], row_count),
            "shipping": random.uniform(0, 15, row_count).round(2),
            "start": pd.Timestamp("2026-01-01") + pd.to_timedelta(random.integers(0, 400, row_count), "D"),
            "duration": random.integers(1, 60, row_count),
        }
    )


def encode_frame(frame, null_fraction=0.0):
    """Return the FormulaTable of `frame`, with `null_fraction` of its cells hidden."""
    table, random = pa.Table.from_pandas(frame), np.random.default_rng(1)
    columns = infer_profiles(table, Spec())
    node_ids = [encode_cells(table[c.name], c) * (random.random(len(frame)) >= null_fraction) for c in columns]
    return build_formula_table(columns, node_ids)
