"""Predicts a cell from the other rows with an equal group key, and stores the counts that this needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from upath import UPath

from grimp_ops.data.arrays import BoolArray
from grimp_ops.data.column_reads import load_small_columns
from grimp_ops.data.threads import map_in_threads
from grimp_ops.graph.formula_table import build_formula_table
from grimp_ops.graph.neighbor_counts import (
    GroupCounter,
    GroupKey,
    GroupKeyColumn,
    IdsByColumn,
    NeighborCountIndex,
    compute_group_ids,
    create_empty_counts,
)
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, combine_hashes
from grimp_ops.graph.table_graph import (
    EMPTY_VALUE_COUNTS,
    NodeCounts,
    TableGraph,
    ValueTextIndex,
    convert_to_matrix,
    get_column_path,
)
from grimp_ops.model.base import Record
from grimp_ops.model.encoding import ColumnEncoder
from grimp_ops.model.experts.base import (
    ColumnFD,
    EncodedRows,
    ExpertFeature,
    ExpertOutput,
    FitContext,
    compute_log_precision,
)
from grimp_ops.model.experts.selection import rank_group_keys
from grimp_ops.model.formula_solver import CalibratedFormula
from grimp_ops.model.migration import FORMAT1_NEIGHBOR_DIRECTORY
from grimp_ops.statistics.formulas import FittedFormula
from grimp_ops.statistics.group_constants import GroupConstants

_VALUE_DIRECTORY, _NEIGHBOR_DIRECTORY = "values", "neighbors"
_CONSTANT_DIRECTORY = "constants"
_MAX_COUNTING_THREAD_COUNT = 4  # each thread holds a shard's counts, or a partition of their sum


@dataclass(frozen=True)
class GroupLookupParameters:
    """Heuristic limits on the run time and on the size of a model."""

    max_expert_count: int = 8  # of all kinds, for each column
    large_entry_count: int = 150_000  # distinct pairs of group and value, from which a lookup is large
    max_large_count: int = 2  # large lookups for each column; an FD is always kept
    max_numbers_per_group: int = 50  # on average; a large lookup with more keeps only their mean
    max_unpruned_row_count: int = 2_000_000


PARAMETERS = GroupLookupParameters()


class GroupLookup(Record):
    """A column's lookups are its first experts, so a lookup's index is also its index in `NeighborStatistics`."""

    kind: Literal["group_lookup"] = "group_lookup"
    group_key: GroupKey
    predicts_values: bool  # and not only the mean of a numeric column
    is_homogeneous: bool = False  # a group's non-null cells agree, so its nulls predict whether a cell is null
    is_fd: bool = False
    overrides_missingness: bool = False  # the FD fills a cell even where a rule predicts a null
    is_pruned: bool = False  # only the groups of the table's null cells and of the training sample are counted

    @classmethod
    def build_fd_lookups(cls, fds: Sequence[ColumnFD], target_index: int) -> list[Self]:
        return [
            cls(
                group_key=tuple(GroupKeyColumn(index, 0.0) for index in fd.left_indexes),
                predicts_values=True,
                is_fd=True,
                overrides_missingness=fd.overrides_missingness,
            )
            for fd in fds
            if fd.right_index == target_index
        ]

    @classmethod
    def fit_experts(cls, context: FitContext) -> dict[int, list[Self]]:
        """Fill each column's remaining slots with its FDs, and then with its best group keys."""
        experts = {}
        for index, ranked_keys in enumerate(rank_group_keys(context)):
            lookup_by_key = {lookup.group_key: lookup for lookup in cls.build_fd_lookups(context.fds, index)}
            for key, score in ranked_keys.items():
                predicts_values, is_homogeneous = bool(score.predicts_values[index]), bool(score.is_homogeneous[index])
                lookup = cls(group_key=key, predicts_values=predicts_values, is_homogeneous=is_homogeneous)
                lookup_by_key.setdefault(key, lookup)
            slot_count = max(PARAMETERS.max_expert_count - len(context.earlier_experts[index]), 0)
            lookups = [lookup for key, lookup in lookup_by_key.items() if not context.is_excluded_key(key, index)]
            experts[index] = _limit_large_lookups(lookups[:slot_count], context, index)
        return experts

    @property
    def is_binned(self) -> bool:
        return any(part.bin_width for part in self.group_key)

    def predict_column(self, rows: EncodedRows, expert_index: int) -> ExpertOutput:
        neighbors = rows.neighbors
        support, purity = np.maximum(neighbors.support[expert_index], 1), neighbors.purity[expert_index]
        shrinkage = 1 - 1 / support
        features = {
            ExpertFeature.INVERSE_SQRT_SUPPORT: 1 / np.sqrt(support),
            ExpertFeature.PURITY: purity,
            ExpertFeature.CONFIDENCE: purity**2 * shrinkage,
            ExpertFeature.IS_AVAILABLE: neighbors.support[expert_index] > 0,
            ExpertFeature.TRUE_VALUE_PROBABILITY: neighbors.matching_count[expert_index] / support,
        }
        if rows.encoders[rows.target_index].scaler:
            features[ExpertFeature.LOG_PRECISION] = compute_log_precision(neighbors.std[expert_index]) * shrinkage
            features[ExpertFeature.MEAN] = neighbors.mean[expert_index]
        return ExpertOutput(features)

    def describe_evidence(self, column_names: Sequence[str]) -> str:
        return ", ".join(column_names[part.column_index] for part in self.group_key)


def compute_lookup_ids(lookups: Sequence[GroupLookup], matrix: IdsByColumn, row_count: int) -> NodeIds:
    """Return the group ids of the rows of `matrix`, with the shape lookups x rows."""
    return compute_group_ids([lookup.group_key for lookup in lookups], matrix, row_count)


def get_fd_mask(lookups: Sequence[GroupLookup]) -> BoolArray:
    return np.array([lookup.is_fd for lookup in lookups], bool)


def get_null_evidence_mask(lookups: Sequence[GroupLookup]) -> BoolArray:
    """Return which lookups are evidence about nulls. Discovery omits the FDs of a column whose nulls are clustered."""
    return np.array([lookup.is_fd or lookup.is_homogeneous for lookup in lookups], bool)


def _limit_large_lookups[Lookup: GroupLookup](lookups: list[Lookup], context: FitContext, target: int) -> list[Lookup]:
    """Keep only the best few of the lookups that have a group for every few rows, such as by order number."""
    sample, row_count = context.matrix, context.table_row_count
    if row_count <= PARAMETERS.large_entry_count:
        return lookups
    # Beside an FD, a further large lookup would serve only the few rows that lack its left side.
    kept, large_count = [], PARAMETERS.max_large_count * any(lookup.is_fd for lookup in lookups)
    for lookup in lookups:
        group_ids = combine_hashes([part.compute_ids(sample) for part in lookup.group_key])
        entry_count = _estimate_distinct_count(
            combine_hashes([group_ids, sample[target] * lookup.predicts_values]), row_count
        )
        if entry_count > PARAMETERS.large_entry_count and context.encoders[target].scaler and not lookup.is_fd:
            group_count = _estimate_distinct_count(group_ids, row_count)
            if entry_count > PARAMETERS.max_numbers_per_group * group_count:  # no number stands out in such a group
                lookup, entry_count = lookup.model_copy(update={"predicts_values": False}), group_count
        if entry_count <= PARAMETERS.large_entry_count:
            kept.append(lookup)
        elif large_count < PARAMETERS.max_large_count or lookup.is_fd:
            kept.append(lookup.model_copy(update={"is_pruned": row_count > PARAMETERS.max_unpruned_row_count}))
            large_count += 1
    return kept


def _estimate_distinct_count(sample: NodeIds, row_count: int) -> float:
    """Extrapolate the power law from half of `sample` to all of it, on to `row_count` rows."""
    full_count, half_count = (max(len(pd.unique(ids)), 1) for ids in (sample, sample[: len(sample) // 2]))
    return full_count * (row_count / max(len(sample), 1)) ** min(np.log2(full_count / half_count), 1)


class NeighborCountStore:
    """The part of the graph that a model keeps: each column's value nodes, the counts of its lookups, and
    by the index of a formula, the counts of its group constants.

    Small counts are indexed once. From large counts, each call reads only the requested nodes.
    """

    def __init__(
        self,
        value_counts: Sequence[NodeCounts],
        neighbor_counts: Sequence[NodeCounts],
        constant_counts: Mapping[int, NodeCounts],
    ) -> None:
        self._value_counts, self._neighbor_counts = list(value_counts), list(neighbor_counts)
        self._constant_counts = constant_counts
        self._constant_indexes: dict[int, GroupConstants] = {}
        self._count_indexes: dict[int, NeighborCountIndex] = {}
        self._text_indexes: dict[int, ValueTextIndex] = {}

    @classmethod
    def count_graph(
        cls,
        graph: TableGraph,
        encoders: Sequence[ColumnEncoder],
        lookups: Sequence[Sequence[GroupLookup]],
        formulas: Sequence[CalibratedFormula],
        directory: UPath | None,
        training_sample: NodeIds | None = None,
    ) -> Self:
        """Count all rows of `graph`, into `directory` if it is given. Pruning needs `training_sample`."""
        graph = replace(graph, edges=load_small_columns(graph.edges, [column.name for column in graph.columns]))

        def count_column(index: int) -> tuple[NodeCounts, NodeCounts]:
            # A column without classes, such as the key, is never predicted.
            values = graph.value_counts[index] if encoders[index].distinct_count else NodeCounts([EMPTY_VALUE_COUNTS])
            if directory is not None:
                values = values.save_counts(get_column_path(directory / _VALUE_DIRECTORY, index))
            tables = _count_shards(graph, index, encoders[index], lookups[index], training_sample)
            path = directory and get_column_path(directory / _NEIGHBOR_DIRECTORY, index)
            return values, NodeCounts.sum_tables(tables, path)

        value_counts, neighbor_counts = zip(
            *map_in_threads(count_column, range(len(encoders)), graph.edges.num_rows, _MAX_COUNTING_THREAD_COUNT),
            strict=True,
        )
        constant_counts = {
            index: NodeCounts.sum_tables(
                _count_constants(graph, formula), directory and get_column_path(directory / _CONSTANT_DIRECTORY, index)
            )
            for index, formula in _list_group_formulas(formulas)
        }
        return cls(value_counts, neighbor_counts, constant_counts)

    @classmethod
    def open_directories(
        cls, directories: Sequence[UPath], column_count: int, formulas: Sequence[CalibratedFormula]
    ) -> Self:
        """Open the sum of the counts in `directories`, each of which may be of any format."""

        def open_columns(paths: list[UPath]) -> list[NodeCounts]:
            return [NodeCounts([get_column_path(path, index) for path in paths]) for index in range(column_count)]

        def find_neighbor_directory(directory: UPath) -> UPath:
            is_current = get_column_path(directory / _NEIGHBOR_DIRECTORY, 0).exists()
            return directory / (_NEIGHBOR_DIRECTORY if is_current else FORMAT1_NEIGHBOR_DIRECTORY)

        value_counts = open_columns([directory / _VALUE_DIRECTORY for directory in directories])
        constant_counts = {
            index: NodeCounts([get_column_path(directory / _CONSTANT_DIRECTORY, index) for directory in directories])
            for index, _ in _list_group_formulas(formulas)
        }
        return cls(
            value_counts,
            open_columns([find_neighbor_directory(directory) for directory in directories]),
            constant_counts,
        )

    def read_into_memory(self) -> Self:
        """Return a store that does not depend on the files."""
        parts = self._value_counts, self._neighbor_counts
        value_counts, neighbor_counts = ([NodeCounts([counts.read_counts()]) for counts in part] for part in parts)
        constant_counts = {index: NodeCounts([counts.read_counts()]) for index, counts in self._constant_counts.items()}
        return type(self)(value_counts, neighbor_counts, constant_counts)

    def save_counts(self, directory: UPath) -> None:
        for name, columns in ((_VALUE_DIRECTORY, self._value_counts), (_NEIGHBOR_DIRECTORY, self._neighbor_counts)):
            for index, counts in enumerate(columns):
                counts.save_counts(get_column_path(directory / name, index))
        for index, counts in self._constant_counts.items():
            counts.save_counts(get_column_path(directory / _CONSTANT_DIRECTORY, index))

    def get_constants(self, formula_index: int, group_ids: NodeIds) -> GroupConstants:
        """Return a formula's constants for at least the groups `group_ids`."""
        if formula_index not in self._constant_indexes:
            counts = self._constant_counts[formula_index]
            if not counts.fits_in_memory:
                return GroupConstants(counts.read_counts(group_ids))
            self._constant_indexes[formula_index] = GroupConstants(counts.read_counts())
        return self._constant_indexes[formula_index]

    def get_count_index(self, column_index: int, group_ids: NodeIds, class_ids: NodeIds) -> NeighborCountIndex:
        """Return an index that has at least the groups `group_ids`."""
        if column_index not in self._count_indexes:
            counts = self._neighbor_counts[column_index]
            if not counts.fits_in_memory:
                return NeighborCountIndex(counts.read_counts(group_ids), class_ids)
            self._count_indexes[column_index] = NeighborCountIndex(counts.read_counts(), class_ids)
        return self._count_indexes[column_index]

    def get_texts(self, column_index: int, node_ids: NodeIds) -> pa.Array:
        """Return the text of each of `node_ids`, or null for a value that was never counted."""
        if column_index not in self._text_indexes:
            counts = self._value_counts[column_index]
            if not counts.fits_in_memory:
                return ValueTextIndex(counts.read_counts(node_ids)).get_texts(node_ids)
            self._text_indexes[column_index] = ValueTextIndex(counts.read_counts())
        return self._text_indexes[column_index].get_texts(node_ids)


def _list_group_formulas(formulas: Sequence[CalibratedFormula]) -> list[tuple[int, FittedFormula]]:
    return [(index, formula.fitted) for index, formula in enumerate(formulas) if formula.fitted.formula.group_key]


def _count_constants(graph: TableGraph, fitted: FittedFormula) -> Iterator[pa.Table]:
    columns = [column for column in graph.columns if column.name in (*fitted.column_names, *fitted.formula.group_key)]
    for shard_index in range(len(graph.edges)):
        edges = graph.edges.read_shard(shard_index, [column.name for column in columns])
        yield fitted.count_constants(build_formula_table(columns, convert_to_matrix(edges)))


def _count_shards(
    graph: TableGraph, target: int, encoder: ColumnEncoder, lookups: Sequence[GroupLookup], sample: NodeIds | None
) -> Iterator[pa.Table]:
    column_indexes = sorted({target, *(part.column_index for lookup in lookups for part in lookup.group_key)})

    def read_shards() -> Iterator[dict[int, NodeIds]]:
        for shard_index in range(len(graph.edges) if lookups else 0):
            edges = graph.edges.read_shard(shard_index, [graph.columns[index].name for index in column_indexes])
            yield dict(zip(column_indexes, convert_to_matrix(edges), strict=True))

    kept_groups_by_lookup: dict[int, pd.Index] = {}
    pruned_indexes = [index for index, lookup in enumerate(lookups) if lookup.is_pruned]
    if pruned_indexes and sample is not None:
        needed_ids = [compute_lookup_ids(lookups, sample, sample.shape[1])[pruned_indexes]]
        for shard in read_shards():
            null_rows = np.flatnonzero(shard[target] == NO_NODE)
            rows = {index: ids[null_rows] for index, ids in shard.items()}
            needed_ids.append(compute_lookup_ids(lookups, rows, len(null_rows))[pruned_indexes])
        for index, ids in zip(pruned_indexes, np.concatenate(needed_ids, 1), strict=True):
            kept_groups_by_lookup[index] = pd.Index(pd.unique(ids))
    yield create_empty_counts(has_moments=bool(encoder.scaler))
    for shard in read_shards():
        counter = GroupCounter(shard, shard[target], encoder.standardize_ids(shard[target]))
        for index, lookup in enumerate(lookups):
            counts = counter.count_groups(lookup.group_key, index, lookup.predicts_values)
            kept_groups = kept_groups_by_lookup.get(index)
            yield (
                counts
                if kept_groups is None
                else counts.filter(kept_groups.get_indexer(counts["node"].to_numpy()) >= 0)
            )
