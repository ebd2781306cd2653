"""Compares the cleaned table with the source and the ledger, one shard at a time, in Arrow."""

import math
from collections.abc import Sequence
from functools import cache
from threading import Lock
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from grimp_ops.data.arrays import BoolArray, decode_array, is_text_type
from grimp_ops.data.schemas import CHANGING_ACTIONS, DECISION_REASON, Action, IssueReason
from grimp_ops.data.shards import Shards
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, combine_node_ids, encode_cells, encode_numbers
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import FD, Kind, Spec

# Fraction of the written cells; heuristic. An FD that is approximate or undeclared does not prove a fill wrong.
MAX_NEW_VIOLATION_FRACTION = 0.2
MAX_DISCOVERED_FD_ROW_COUNT = 200_000  # a time budget: above it, a discovered FD is checked on a sample of its groups
MAX_INSERTED_ROW_COUNT = 200_000  # of several FDs in one statement, which saves time in a small table
MIN_REFERENCE_ROW_COUNT = 2  # per group: a single row may itself be wrong
COMPARED_MANTISSA_BITS = 40  # of the 53 in a float64; the rest may hold rounding errors
COUNT_NAMES = ("reference", "written", "removed")  # rows outside the ledger, values written, values overwritten


class ShardDiff:
    """One shard before and after cleaning, with its ledger. `first_row` is the shard's offset in the table."""

    def __init__(self, source: pa.Table, cleaned: pa.Table, ledger: pa.Table, first_row: int) -> None:
        self.source, self.cleaned = source, cleaned
        rows, action_indexes = ledger["row"].to_numpy() - first_row, _find_indexes(ledger["action"], list(Action))
        column_indexes = _find_indexes(ledger["column"], source.column_names)
        order = np.argsort(column_indexes, kind="stable")
        selections = np.split(order, np.searchsorted(column_indexes[order], np.arange(1, source.num_columns)))
        is_decided = pc.equal(ledger["reason"], DECISION_REASON).fill_null(False).to_numpy()
        self._entries_by_column = {
            name: (rows[selection], action_indexes[selection], is_decided[selection])
            for name, selection in zip(source.column_names, selections, strict=True)
        }
        # A disguised null is not an observed value, so replacing it overwrites nothing.
        is_disguised_null = pc.equal(ledger["reason"], IssueReason.DISGUISED_NULL.value).fill_null(False).to_numpy()
        is_overwritten = _match_actions(action_indexes, (Action.REPAIRED, Action.NULLED)) & ~is_disguised_null
        self.overwritten_count = int((is_overwritten & ~is_decided).sum())
        self.observed_count = sum(len(cells) - cells.null_count for cells in source.columns)

    def build_ledger_mask(self, column_name: str, actions: Sequence[Action] = tuple(Action)) -> BoolArray:
        """Return which cells of `column_name` the ledger lists with one of `actions`."""
        rows, action_indexes, _ = self._entries_by_column[column_name]
        mask = np.zeros(self.source.num_rows, bool)
        mask[rows[_match_actions(action_indexes, actions)]] = True
        return mask

    def build_decided_mask(self, column_name: str) -> BoolArray:
        """Return which cells of `column_name` a person has decided. No gate judges them."""
        rows, _, is_decided = self._entries_by_column[column_name]
        return np.bincount(rows[is_decided], minlength=self.source.num_rows) > 0

    def count_changes(self, column_name: str) -> int:
        return _count_differences(self.source[column_name], self.cleaned[column_name])

    def count_unlisted_changes(self, column_name: str) -> int:
        is_changed = self.build_ledger_mask(column_name, CHANGING_ACTIONS)
        return _count_differences(self.source[column_name], self.cleaned[column_name], ignored_mask=is_changed)

    def select_cells_under_rules(self, column: ColumnProfile, spec: Spec) -> pa.ChunkedArray:
        """Return the cleaned cells that must obey the declared rules. Those that the run may not repair are exempt."""
        rules, cells = spec.get_column_spec(column.name), self.cleaned[column.name]
        is_kind_a_rule = rules.kind is Kind.BOOLEAN or (
            rules.kind and column.is_continuous and is_text_type(cells.type)
        )
        has_value_rule = any(rule is not None for rule in (rules.min, rules.max, rules.allowed, rules.pattern))
        if column.kind is Kind.IGNORE or not (is_kind_a_rule or has_value_rule):
            return cells.slice(0, 0)
        if spec.is_protected_column(column.name) or not spec.detect.rules:
            return cells.filter(self.build_ledger_mask(column.name, CHANGING_ACTIONS))
        return cells if rules.fill else cells.filter(~self.build_ledger_mask(column.name, [Action.FLAGGED]))


def read_shard_diff(source: Shards, cleaned: Shards, ledger: Shards, index: int) -> ShardDiff:
    ledger_shard = ledger.read_shard(index, ("row", "column", "action", "reason"))
    return ShardDiff(source.read_shard(index), cleaned.read_shard(index), ledger_shard, source.row_offsets[index])


def _count_differences(source: pa.ChunkedArray, cleaned: pa.ChunkedArray, ignored_mask: BoolArray | None = None) -> int:
    if source.type != cleaned.type:
        return len(source)
    old, new = _convert_to_comparable(source), _convert_to_comparable(cleaned)
    if ignored_mask is not None and ignored_mask.any():
        old, new = old.filter(~ignored_mask), new.filter(~ignored_mask)
    if old.equals(new):
        return 0
    try:
        return pc.sum(pc.not_equal(old, new).fill_null(pc.xor(old.is_null(), new.is_null()))).as_py()
    except pa.ArrowNotImplementedError:  # lists and structs, for which a NaN also makes `equals` false
        return sum(repr(left) != repr(right) for left, right in zip(old.to_pylist(), new.to_pylist(), strict=True))


def _convert_to_comparable(cells: pa.ChunkedArray) -> pa.Array:
    """Decode a dictionary, and view floats as their bits, so that NaN equals NaN."""
    array = decode_array(cells)
    return array.view(f"int{array.type.bit_width}") if pa.types.is_floating(array.type) else array


def _find_indexes(texts: pa.ChunkedArray, known_texts: Sequence[str]) -> NDArray[np.int16]:
    return pc.index_in(texts, pa.array(known_texts, pa.string())).cast(pa.int16()).to_numpy()


def _match_actions(action_indexes: NDArray[np.int16], actions: Sequence[Action]) -> BoolArray:
    return np.array([action in actions for action in Action])[action_indexes]


class FDRegression(NamedTuple):
    fd: FD
    violation_count: int  # the violations that the run wrote, minus those that it removed


class FDViolationCounter:
    """Counts the FD violations that a run added, independently of the detector's counts.

    A reference row has none of the FD's cells in the ledger. A right-side value is a violation when its group has
    `MIN_REFERENCE_ROW_COUNT` reference rows and none of them has that value. A row whose left side is in the ledger
    is skipped: the correct postcode for a row whose city was already an exception adds no violation.
    """

    def __init__(
        self,
        fds: Sequence[FD],
        columns: Sequence[ColumnProfile],
        spec: Spec,
        row_count: int,
        connection: duckdb.DuckDBPyConnection,
    ) -> None:
        self._column_by_name = {column.name: column for column in columns}
        self._declared_fds, self._row_count, self._connection = spec.fds, row_count, connection
        # `fill: all` requests estimates, and an estimate of a number need not match its group exactly.
        self.checked_fds = [
            fd
            for fd in fds
            if fd in spec.fds or (spec.fill == "confident" and not self._column_by_name[fd.right].is_continuous)
        ]
        self._lock = Lock()  # of the connection
        connection.execute(
            "CREATE TABLE counts (fd INT, left_id UBIGINT, right_id UBIGINT, reference INT, written INT, removed INT)"
        )

    def add_shard(self, diff: ShardDiff) -> None:
        """Several threads may call this at once."""
        compute_source_ids = cache(lambda name, compute_ids: compute_ids(diff.source[name], self._column_by_name[name]))
        build_ledger_mask, tables = cache(diff.build_ledger_mask), list[pa.Table]()
        for fd_index, fd in enumerate(self.checked_fds):
            left_ids = combine_node_ids([compute_source_ids(name, encode_cells) for name in fd.left])
            is_checked = (left_ids != NO_NODE) & ~np.logical_or.reduce([build_ledger_mask(name) for name in fd.left])
            if fd not in self._declared_fds and self._row_count > MAX_DISCOVERED_FD_ROW_COUNT:
                is_checked &= left_ids < int(2**64 * MAX_DISCOVERED_FD_ROW_COUNT / self._row_count)
            reference_rows = np.flatnonzero(is_checked & ~build_ledger_mask(fd.right))
            is_checked &= ~diff.build_decided_mask(fd.right)
            changed_rows = np.flatnonzero(is_checked & build_ledger_mask(fd.right, CHANGING_ACTIONS))
            right_column = self._column_by_name[fd.right]
            compute_ids = _compute_rounded_ids if right_column.kind is Kind.NUMBER else encode_cells
            old_ids = compute_source_ids(fd.right, compute_ids)
            new_ids = compute_ids(diff.cleaned[fd.right].take(changed_rows), right_column)
            row_counts = [len(reference_rows), len(changed_rows), len(changed_rows)]
            cells = pa.table(
                {
                    "left_id": left_ids[np.concatenate([reference_rows, changed_rows, changed_rows])],
                    "right_id": np.concatenate([old_ids[reference_rows], new_ids, old_ids[changed_rows]]),
                    **dict(zip(COUNT_NAMES, np.repeat(np.eye(3, dtype=np.int8), row_counts, axis=1), strict=True)),
                }
            )
            tables.append(cells.append_column("fd", pa.array(np.full(len(cells), fd_index, np.int32))))
            if sum(map(len, tables)) >= MAX_INSERTED_ROW_COUNT or fd_index == len(self.checked_fds) - 1:
                self._insert_counts(pa.concat_tables(tables))
                tables.clear()

    def _insert_counts(self, cells: pa.Table) -> None:
        with self._lock:
            self._connection.register("cells", cells)
            self._connection.execute(f"""
                INSERT INTO counts SELECT fd, left_id, right_id, sum(reference), sum(written), sum(removed)
                FROM cells WHERE right_id != {NO_NODE} GROUP BY fd, left_id, right_id""")

    def find_regressions(self) -> list[FDRegression]:
        query = f"""
            SELECT fd, sum(written), coalesce(sum(added), 0), bool_and(is_exact)
            FROM (
                SELECT fd, sum(written) AS written,
                       sum(written - removed) FILTER (reference = 0) AS added,
                       count(*) FILTER (reference > 0) = 1 AS is_exact
                FROM (
                    SELECT fd, left_id, sum(reference) AS reference, sum(written) AS written, sum(removed) AS removed
                    FROM counts WHERE fd IN (SELECT fd FROM counts WHERE written > 0) GROUP BY fd, left_id, right_id
                ) GROUP BY fd, left_id HAVING sum(reference) >= {MIN_REFERENCE_ROW_COUNT}
            ) GROUP BY fd ORDER BY fd"""
        regressions = []
        for fd_index, written_count, added_count, is_exact in self._connection.execute(query).fetchall():
            fd = self.checked_fds[fd_index]
            is_strict = is_exact and fd in self._declared_fds
            if added_count > (0 if is_strict else math.ceil(MAX_NEW_VIOLATION_FRACTION * written_count)):
                regressions.append(FDRegression(fd, added_count))
        return regressions


def _compute_rounded_ids(cells: pa.ChunkedArray, column: ColumnProfile) -> NodeIds:
    """Return ids at the column's precision, so that a fill of 0.3 equals a stored 0.30000000000000004."""
    numbers = column.from_numbers(column.to_numbers(cells), pa.float64()).to_numpy(zero_copy_only=False)
    mantissas, exponents = np.frexp(numbers)
    rounded_mantissas = np.rint(np.ldexp(mantissas, COMPARED_MANTISSA_BITS))
    return encode_numbers(np.ldexp(rounded_mantissas, exponents - COMPARED_MANTISSA_BITS))
