"""Small tables with known dependencies."""

import numpy as np
import pandas as pd


def build_parcels(rows=600, postcodes=60, seed=0):
    """`zip` determines `city`, `total` is a sum, `size` correlates with `net`, and `luck` is independent."""
    rng = np.random.default_rng(seed)
    zip_indexes = rng.permutation(rows) % postcodes
    net, tax = rng.uniform(5, 200, rows).round(2), rng.uniform(0, 40, rows).round(2)
    return pd.DataFrame(
        {
            "zip": [f"{index * 7919 % 100_000:05}" for index in zip_indexes],
            "city": [f"town {index * 31 % (postcodes // 2)}" for index in zip_indexes],
            "net": net,
            "tax": tax,
            "total": (net + tax).round(2),
            "size": np.where(net + rng.normal(0, 25, rows) > 100, "large", "small"),
            "luck": rng.choice(["red", "green", "blue"], rows),
        }
    )


def mask_cells(frame, rate, columns=None, seed=1):
    """Return `frame` with the fraction `rate` of the cells of `columns` set to null, and the mask of those cells."""
    mask = pd.DataFrame(np.random.default_rng(seed).random(frame.shape) < rate, frame.index, frame.columns)
    mask.loc[:, [name for name in frame if columns and name not in columns]] = False
    return frame.mask(mask), mask
