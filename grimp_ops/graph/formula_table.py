"""Converts node ids to the form that formulas read."""

from collections.abc import Iterable, Sequence

from grimp_ops.graph.node_ids import NodeIds, decode_numbers
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.statistics.formulas import FormulaTable


def build_formula_table(columns: Sequence[ColumnProfile], node_ids: Iterable[NodeIds]) -> FormulaTable:
    """`node_ids` has an array for each of `columns`."""
    ids_by_name = {column.name: ids for column, ids in zip(columns, node_ids, strict=True)}
    numbers = {column.name: decode_numbers(ids_by_name[column.name]) for column in columns if column.is_continuous}
    return FormulaTable({column.name: column for column in columns}, numbers, ids_by_name)
