"""Passes values along foreign keys, over up to two hops, into the candidate context columns of a table.

A path never returns to the table that it started from, and a row that refers to itself sends no message. A remainder
sums only a row's siblings. So no context cell depends on a cell of its own row. Parents are held in memory, and other
tables are read by shard.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import FloatArray, IntArray, compute_null_mask, decode_array, to_mask
from grimp_ops.data.shards import Shards
from grimp_ops.links.keys import find_parent_rows, format_keys, read_columns, take_rows
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.inference import infer_profiles, sample_nonempty_rows
from grimp_ops.spec import Kind, Spec
from grimp_ops.spec.foreign_keys import ForeignKey, parse_sum_label
from grimp_ops.spec.formulas import Formula, quote_name

_HOP_COUNT = 2
_MEAN_DECIMALS = 6
_MAX_FACTOR_COUNT = 6  # heuristic: in a table with more numbers, the sums of products are not searched


class ContextColumn(NamedTuple):
    profile: ColumnProfile
    foreign_key: ForeignKey | None = None  # of the first hop; None within the table
    is_from_parent: bool = False  # over every hop
    is_through_parent: bool = False  # on the first hop
    hop_count: int = 0
    is_exact: bool = True  # a value or an exact total, which a column may be a copy of
    is_trusted: bool = False  # by `repair: false` in its own table
    filled_name: str | None = None  # the column whose other rows it comes from; it only fills that column's nulls


def build_number_column(
    label: str, foreign_key: ForeignKey | None = None, decimals: int | None = None
) -> ContextColumn:
    """Return a computed column. It is an estimate unless `decimals` is given."""
    profile = ColumnProfile(name=label, kind=Kind.NUMBER, decimals=decimals)
    return ContextColumn(profile, foreign_key, hop_count=int(foreign_key is not None), is_exact=decimals is not None)


class Message(NamedTuple):
    """Columns for the rows of one table."""

    arrays: dict[str, pa.Array]
    columns: dict[str, ContextColumn]


class MessagePasser:
    def __init__(
        self,
        tables: Mapping[str, Shards],
        specs: Mapping[str, Spec],
        foreign_keys: Sequence[ForeignKey],
        declared_labels: Collection[str] = (),
    ) -> None:
        """`declared_labels` are the names in the spec's formulas. Some may be sums of expressions."""
        self._declared_sums = {label: formula for label in declared_labels if (formula := parse_sum_label(label))}
        self.tables, self.specs, self.foreign_keys = tables, specs, foreign_keys
        self.get_profiles = cache(self._infer_profiles)
        self.get_parent_keys = cache(self._read_parent_keys)
        self._get_parent_message = cache(self._build_parent_message)
        self._get_child_message = cache(self._aggregate_children)
        self._get_sibling_sums = cache(self._sum_siblings)

    def list_senders(self, name: str) -> list[ForeignKey]:
        """A partition holds only some children of a parent row, so a partitioned table sends nothing."""
        return [key for key in self.foreign_keys if key.parent == name and not self.specs[key.table].partition]

    def clear_messages(self) -> None:
        self._get_parent_message.cache_clear()
        self._get_child_message.cache_clear()
        self._get_sibling_sums.cache_clear()

    def collect_messages(
        self,
        name: str,
        rows: pa.Table,
        row_indexes: IntArray,
        path: tuple[str, ...] = (),
        labels: Collection[str] | None = None,
    ) -> Message:
        """Return the context columns `labels`, by default all, of the `rows` at `row_indexes` in the table `name`.

        `path` has the tables that the message continues to.
        """
        collected, next_path, own_names = Message({}, {}), (*path, name), set(rows.column_names)

        def add_message(message: Message, indexes: IntArray) -> None:
            for label, array in message.arrays.items():
                if label not in own_names and (labels is None or label in labels):
                    collected.arrays[label], collected.columns[label] = (
                        take_rows(array, indexes),
                        message.columns[label],
                    )

        if len(path) < _HOP_COUNT:
            for key in self.foreign_keys:
                if key.table == name and key.parent not in path:
                    add_message(self._get_parent_message(key, next_path), self.find_senders(key, rows, row_indexes))
            for key in self.list_senders(name):
                if key.table not in path:
                    add_message(self._get_child_message(key, next_path), row_indexes)
        return collected

    def collect_remainders(
        self, name: str, rows: pa.Table, row_indexes: IntArray, labels: Collection[str] | None = None
    ) -> Message:
        """Return each number of a parent, minus the sum of each number over the row's siblings if all have it."""
        message = Message({}, {})
        for key in self.foreign_keys:
            if key.table != name or key.parent == name or self.specs[name].partition:
                continue
            totals, parents = self._get_parent_message(key, (name,)), self.find_senders(key, rows, row_indexes)
            total_labels = [label for label, c in totals.columns.items() if c.hop_count == 1 and _is_number(c)]
            for total_label, profile in product(total_labels, self._list_number_profiles(name)):
                label = f"{total_label} - sum(other {profile.name})"
                if labels is None or label in labels:
                    total = totals.columns[total_label].profile.to_numbers(
                        take_rows(totals.arrays[total_label], parents)
                    )
                    sums, null_counts = self._get_sibling_sums(key)[profile.name][:, parents]
                    own, decimals = profile.to_numbers(rows[profile.name]), _count_decimals([profile])
                    remainders = np.where(null_counts == np.isnan(own), total - sums + np.nan_to_num(own), np.nan)
                    message.arrays[label] = pa.array(remainders.round(decimals) + 0.0, from_pandas=True)
                    message.columns[label] = build_number_column(label, key, decimals)._replace(
                        filled_name=profile.name
                    )
        return message

    def _list_number_profiles(self, name: str) -> list[ColumnProfile]:
        return [profile for profile in self.get_profiles(name).values() if profile.kind is Kind.NUMBER]

    def _sum_siblings(self, foreign_key: ForeignKey) -> dict[str, FloatArray]:
        """Return the sum and the null count of each number by parent row, and last for the rows without a parent."""
        profiles, parent_keys = self._list_number_profiles(foreign_key.table), self.get_parent_keys(foreign_key)
        sums = {profile.name: np.zeros((2, len(parent_keys) + 1)) for profile in profiles}
        for shard in self.tables[foreign_key.table]:
            parents = find_parent_rows(shard, foreign_key, parent_keys)
            for profile in profiles:
                numbers = profile.to_numbers(shard[profile.name])
                np.add.at(sums[profile.name][0], parents, np.nan_to_num(numbers))
                np.add.at(sums[profile.name][1], parents, 1.0 * np.isnan(numbers))
        return sums

    def find_senders(self, foreign_key: ForeignKey, rows: pa.Table, row_indexes: IntArray) -> IntArray:
        """Return the parent row of each of `rows`, or -1. A row is not its own parent."""
        parents = find_parent_rows(rows, foreign_key, self.get_parent_keys(foreign_key))
        return np.where(parents == row_indexes, -1, parents) if foreign_key.table == foreign_key.parent else parents

    def _infer_profiles(self, name: str) -> dict[str, ColumnProfile]:
        profiles = infer_profiles(sample_nonempty_rows(self.tables[name]), self.specs[name])
        return {profile.name: profile for profile in profiles if profile.kind is not Kind.IGNORE}

    def _read_parent_keys(self, foreign_key: ForeignKey) -> pa.Array:
        names = foreign_key.parent_columns
        return format_keys(read_columns(self.tables[foreign_key.parent], names), names)

    def get_label(self, foreign_key: ForeignKey, table_name: str) -> str:
        """Return `table_name`, with the foreign key's columns if the table name alone is ambiguous."""
        pair = {foreign_key.table, foreign_key.parent}
        is_unique = len(pair) == 2 and sum({key.table, key.parent} == pair for key in self.foreign_keys) == 1
        return table_name if is_unique else f"{table_name}[{', '.join(foreign_key.columns)}]"

    def _read_shards(self, name: str, path: tuple[str, ...]) -> Iterator[tuple[pa.Table, IntArray, Message]]:
        """Yield each shard of the table `name`, its row indexes, and its own columns with their context."""
        shards, spec = self.tables[name], self.specs[name]
        references = {column for key in self.foreign_keys if key.table == name for column in key.columns}
        columns = {
            label: ContextColumn(
                profile.model_copy(update={"kind": Kind.CODE}) if label in references else profile,
                is_trusted=not spec.get_column_spec(label).repair,
            )
            for label, profile in self.get_profiles(name).items()
            if spec.key != (label,)
        }
        for shard, first_row in zip(shards, shards.row_offsets, strict=False):
            row_indexes = np.arange(first_row, first_row + len(shard))
            context = Message({}, {}) if name in path else self.collect_messages(name, shard, row_indexes, path)
            arrays = {label: decode_array(shard[label]) for label in columns}
            yield shard, row_indexes, Message(context.arrays | arrays, context.columns | columns)

    def _build_parent_message(self, foreign_key: ForeignKey, path: tuple[str, ...]) -> Message:
        parts = [message for *_, message in self._read_shards(foreign_key.parent, path)]
        message, prefix = Message({}, {}), self.get_label(foreign_key, foreign_key.parent)
        for name, column in parts[0].columns.items():
            if name not in foreign_key.parent_columns:
                label = f"{prefix}.{name}"
                message.arrays[label] = pa.concat_arrays([part.arrays[name] for part in parts])
                message.columns[label] = column._replace(
                    foreign_key=foreign_key,
                    is_from_parent=column.is_from_parent or not column.hop_count,
                    is_through_parent=True,
                    hop_count=column.hop_count + 1,
                )
        return message

    def _aggregate_children(self, foreign_key: ForeignKey, path: tuple[str, ...]) -> Message:
        parent_count, prefix = self.tables[foreign_key.parent].num_rows, self.get_label(foreign_key, foreign_key.table)
        child_counts, aggregates, totals = np.zeros(parent_count), dict[str, _Aggregate](), dict[str, FloatArray]()
        decimals_by_label: dict[str, int | None] = {}
        for shard, row_indexes, part in self._read_shards(foreign_key.table, path):
            parents = self.find_senders(foreign_key, shard, row_indexes)
            rows = np.flatnonzero(parents >= 0)
            child_counts += np.bincount(parents[rows], minlength=parent_count)
            for name, column in part.columns.items():
                if name not in foreign_key.columns:
                    if name not in aggregates:
                        aggregates[name] = _Aggregate(column, part.arrays[name].type, parent_count)
                    aggregates[name].add_values(part.arrays[name].take(rows), parents[rows])
            for label, terms, decimals_by_label[label] in self._compute_terms(part, prefix) if len(path) == 1 else ():
                np.add.at(totals.setdefault(label, np.zeros(parent_count)), parents[rows], terms[rows])
        message = Message({}, {})

        def add_numbers(label: str, numbers: FloatArray, decimals: int | None = None) -> None:
            message.arrays[label] = pa.array(
                numbers.round(_MEAN_DECIMALS if decimals is None else decimals), from_pandas=True
            )
            message.columns[label] = build_number_column(label, foreign_key, decimals)

        add_numbers(f"count({prefix})", child_counts, 0)
        # A sum with an unknown term is unknown, and a parent without children may just lack its rows.
        for label, sums in totals.items():
            add_numbers(label, np.where(child_counts > 0, sums, np.nan), decimals_by_label[label])
        for name, aggregate in aggregates.items():
            column, argument = aggregate.column, f"({prefix}.{name})"
            message.arrays[f"majority{argument}"] = aggregate.get_majority_values()
            message.columns[f"majority{argument}"] = ContextColumn(
                column.profile, foreign_key, hop_count=1, is_exact=column.is_exact
            )
            if column.profile.is_continuous:
                means = aggregate.sums / np.where(aggregate.number_counts, aggregate.number_counts, np.nan)
                add_numbers(f"mean{argument}", means)
                if column.profile.kind is Kind.NUMBER:
                    is_known = (aggregate.number_counts == child_counts) & (child_counts > 0)
                    decimals = _count_decimals([column.profile]) if column.is_exact else None
                    add_numbers(f"sum{argument}", np.where(is_known, aggregate.sums, np.nan), decimals)
                    add_numbers(f"estimated_sum{argument}", means * child_counts)
        return message

    def _compute_terms(self, part: Message, prefix: str) -> Iterator[tuple[str, FloatArray, int | None]]:
        """Yield the label, each row's term and the decimals of each declared sum, and of each sum of a product."""
        numbers = {n: c.profile.to_numbers(part.arrays[n]) for n, c in part.columns.items() if _is_number(c)}
        own_names = [name for name in numbers if not part.columns[name].hop_count]
        for pair in combinations(own_names, 2) if len(own_names) <= _MAX_FACTOR_COUNT else ():
            label = f"sum({' * '.join(quote_name(f'{prefix}.{name}') for name in pair)})"
            if label not in self._declared_sums:
                yield (
                    label,
                    numbers[pair[0]] * numbers[pair[1]],
                    _count_decimals([part.columns[n].profile for n in pair]),
                )
        numbers |= {f"{prefix}.{name}": values for name, values in numbers.items()}
        for label, formula in self._declared_sums.items():
            names = formula.column_names[1:]
            if numbers.keys() >= set(names) and any(name.startswith(f"{prefix}.") for name in names):
                yield label, _evaluate_formula(formula, numbers), None


def _is_number(column: ContextColumn) -> bool:
    return column.profile.kind is Kind.NUMBER


def _count_decimals(factors: Sequence[ColumnProfile]) -> int:
    return sum(_MEAN_DECIMALS if factor.decimals is None else factor.decimals for factor in factors)


def _evaluate_formula(formula: Formula, numbers: Mapping[str, FloatArray]) -> FloatArray:
    """Return the result of `formula`, or NaN where it divides by zero."""
    sides = np.zeros((2, len(numbers[formula.column_names[1]])))  # the terms without the result, and those with it
    for monomial, coefficient in formula.polynomial.items():
        factors = [numbers[name] for name in monomial if name != formula.result]
        sides[int(formula.result in monomial)] += coefficient * np.prod(factors, 0)
    return -sides[0] / np.where(sides[1], sides[1], np.nan)


class _Aggregate:
    """The running aggregates of one column of a child table, by parent row. Rows are added in table order."""

    def __init__(self, column: ContextColumn, data_type: pa.DataType, parent_count: int) -> None:
        self.column = column
        self.sums, self.number_counts = np.zeros((2, parent_count))
        self._first_values = pa.nulls(parent_count, data_type)
        self._margins = np.zeros(parent_count)  # children with the first value, minus children with another

    def add_values(self, values: pa.Array, parents: IntArray) -> None:
        rows = np.flatnonzero(~compute_null_mask(values))
        if not len(rows):
            return
        values, parents, first_rows = values.take(rows), parents[rows], np.full(len(self.sums), -1)
        first_rows[parents[::-1]] = np.arange(len(rows))[::-1]
        self._first_values = pc.coalesce(self._first_values, take_rows(values, first_rows))
        is_equal = to_mask(pc.equal(values, self._first_values.take(parents)))
        self._margins += np.bincount(parents, 2.0 * is_equal - 1, len(self.sums))
        if self.column.profile.is_continuous:
            numbers = self.column.profile.to_numbers(values)
            is_number = ~np.isnan(numbers)
            np.add.at(self.sums, parents[is_number], numbers[is_number])
            self.number_counts += np.bincount(parents[is_number], minlength=len(self.sums))

    def get_majority_values(self) -> pa.Array:
        """Return the value of each parent's first child, if most of its children have that value."""
        return take_rows(self._first_values, np.where(self._margins > 0, np.arange(len(self.sums)), -1))
