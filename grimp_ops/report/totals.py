"""The sums of the numeric columns before and after cleaning. Each shard's sums are computed while it is cleaned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.shards import Shards
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind

_TOTALS_SCHEMA = pa.schema({"column": pa.string(), "before": pa.float64(), "after": pa.float64()})
_MAX_DECIMALS = 4
_MAX_FIXED_POINT_MAGNITUDE = 1e15  # a float64 has no fractional digits above it


@dataclass(frozen=True)
class ColumnTotal:
    name: str
    before: float
    after: float
    decimals: int

    @property
    def difference(self) -> float:
        return round(self.after - self.before, self.decimals) + 0.0

    def format_number(self, number: float, sign: str = "-") -> str:
        return (
            f"{number:{sign},.{self.decimals}f}" if abs(number) < _MAX_FIXED_POINT_MAGNITUDE else f"{number:{sign}.4g}"
        )


def compute_shard_totals(
    source: pa.Table, cleaned: pa.Table, columns: Sequence[ColumnProfile], key: Sequence[str]
) -> pa.Table:
    """Sum the cells that are numbers in their column's format."""
    rows = []
    for column in (column for column in columns if column.kind is Kind.NUMBER and column.name not in key):
        old_cells, new_cells = source[column.name], cleaned[column.name]
        with np.errstate(over="ignore", invalid="ignore"):
            before = np.nansum(column.to_numbers(old_cells))
            after = before if new_cells.equals(old_cells) else np.nansum(column.to_numbers(new_cells))
        rows.append({"column": column.name, "before": before, "after": after})
    return pa.Table.from_pylist(rows, _TOTALS_SCHEMA)


def sum_totals(shard_totals: Shards | None, columns: Sequence[ColumnProfile]) -> list[ColumnTotal]:
    """Return the table's totals, those that changed first."""
    table, totals = pa.concat_tables([_TOTALS_SCHEMA.empty_table(), *(shard_totals or ())]), []
    for column in (column for column in columns if column.kind is Kind.NUMBER):
        rows = table.filter(pc.field("column") == column.name)
        before, after = (sum(rows[name].to_pylist()) for name in ("before", "after"))
        if len(rows) and math.isfinite(after - before):
            decimals = _MAX_DECIMALS if column.decimals is None else min(max(column.decimals, 0), _MAX_DECIMALS)
            totals.append(ColumnTotal(column.name, before, after, decimals))
    return sorted(totals, key=lambda total: not total.difference)
