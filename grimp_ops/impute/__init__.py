"""Imputation: the write policy decides on each null and each issue, and the ledger records every decision."""

from grimp_ops.impute.ledger import fill_all_cells, impute_shard

__all__ = ["fill_all_cells", "impute_shard"]
