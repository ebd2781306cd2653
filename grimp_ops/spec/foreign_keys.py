"""Foreign keys, and the FDs and formulas that name columns of several tables."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, model_validator

from grimp_ops.spec.formulas import Formula, rename_columns
from grimp_ops.spec.sections import FD, ColumnNames, Section

_SIDE_PATTERN = r"\s*([^()]+?)\s*\((.+)\)\s*"
_AGGREGATE_PATTERN = r"(?:sum|mean|count)\(((?:[^()`]|\((?:[^()`]|\([^()`]*\))*\))+)\)"  # nested two deep


class ForeignKey(Section):
    """The values of `columns` in `table` are values of `parent_columns` in `parent`."""

    table: str
    columns: ColumnNames
    parent: str
    parent_columns: ColumnNames

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        if not (match := re.fullmatch(f"{_SIDE_PATTERN}->{_SIDE_PATTERN}", data)):
            raise ValueError(f"the foreign key {data!r} is not of the form 'orders(customer_id) -> customers(id)'")
        columns, parent_columns = ([name.strip() for name in match[index].split(",")] for index in (2, 4))
        return {"table": match[1], "columns": columns, "parent": match[3], "parent_columns": parent_columns}

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        if not len(self.columns) == len(set(self.columns)) == len(set(self.parent_columns)) == len(self.parent_columns):
            raise ValueError(f"the foreign key '{self}' needs equally many distinct columns on both sides")
        if not self.columns or (self.table, self.columns) == (self.parent, self.parent_columns):
            raise ValueError(f"the foreign key '{self}' refers to no other column")
        return self

    @property
    def parent_label(self) -> str:
        return f"{self.parent}({', '.join(self.parent_columns)})"

    def __str__(self) -> str:
        return f"{self.table}({', '.join(self.columns)}) -> {self.parent_label}"


ForeignKeys = Annotated[
    tuple[ForeignKey, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


def quote_aggregates(formulas: Any) -> Any:
    """Put each `sum(lines.amount)` in backticks, so that it parses as the name of a context column."""
    if isinstance(formulas, list | tuple):
        return list(map(quote_aggregates, formulas))
    if not isinstance(formulas, str):
        return formulas
    return re.sub(rf"`[^`]*`|\b{_AGGREGATE_PATTERN}", lambda match: f"`{match[0]}`" if match[1] else match[0], formulas)


def parse_sum_label(label: str) -> Formula | None:
    """Return the argument of a label such as `sum(lines.quantity * lines.price)`, unless it is one column."""
    if (match := re.fullmatch(_AGGREGATE_PATTERN, label)) and label.startswith("sum"):
        with suppress(ValueError):  # the label is then reported as an unknown column
            formula = Formula(text=f"`{label}` = {match[1]}")
            return None if formula.group_key or formula.column_names[1] == match[1].strip() else formula
    return None


def list_constraint_names(constraint: FD | Formula) -> tuple[str, ...]:
    """Return the dependent column of `constraint`, and then its other columns."""
    if isinstance(constraint, FD):
        return constraint.right, *constraint.left
    return *constraint.column_names, *constraint.group_key


def find_table_name(column_name: str, table_names: Collection[str]) -> str | None:
    """Return the table that qualifies `column_name`, as in `products.price` or `sum(lines.amount)`."""
    if formula := parse_sum_label(column_name):
        column_name = formula.column_names[1]
    aggregate = re.fullmatch(_AGGREGATE_PATTERN, column_name)
    text = f"{aggregate[1]}." if aggregate else column_name
    return max((name for name in table_names if text.startswith((f"{name}.", f"{name}["))), key=len, default=None)


def rename_constraint[T: FD | Formula](constraint: T, new_names: dict[str, str]) -> T:
    if isinstance(constraint, FD):
        right, *left = (new_names.get(name, name) for name in list_constraint_names(constraint))
        return cast("T", FD(left=tuple(left), right=right))
    return cast("T", Formula(text=rename_columns(constraint.text, new_names)))
