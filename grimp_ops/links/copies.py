"""Finds the columns that copy a context column, and proposes that column's value for their nulls and mismatches."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_null_mask,
    get_value_type,
    is_numeric_type,
    is_text_type,
    to_mask,
    to_text,
)
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.detect.issues import build_issue_table
from grimp_ops.detect.trusted_copies import DECLARED_TRUST, DISCOVERED_TRUST, MAX_MISMATCH_RATIO, MIN_EQUAL_FRACTION
from grimp_ops.links.keys import format_values
from grimp_ops.links.messages import ContextColumn, Message
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind
from grimp_ops.spec.foreign_keys import ForeignKey
from grimp_ops.statistics.edit_model import compute_log_likelihood_ratio
from grimp_ops.statistics.grouping import take_or_zero

UNDECIDED_PROBABILITY = 0.5  # nothing tells which side of a conflict is wrong

# Heuristics.
_MIN_COMPARED_COUNT = 8  # rows with both values
_MIN_WEAK_EQUAL_COUNT = 8  # rows beyond those that agree by chance
_MIN_WEAK_CHANCE_RATIO = 1.5  # of the rows that agree to those that agree by chance
_ADJACENT_DISCOUNT = 1 / 3  # the model reads the serial key too, so where it disagrees it is mostly right
_MIN_TYPO_LOG_RATIO = 5.0  # nats by which a typo explains a mismatch better than an unrelated value does
_MIN_SIBLING_COUNT = 2  # children that together contradict their parent


@dataclass
class Copy:
    """The column `profile` equals the context column `label` in nearly all rows, or often if `is_weak`."""

    profile: ColumnProfile
    label: str
    context: ContextColumn
    is_declared: bool
    equal_count: int = 0
    compared_count: int = 0
    is_weak: bool = False  # it proposes values only for nulls, where the model has none that is more probable
    # By parent row, the children that have its value and those that have another.
    votes: FloatArray = field(default_factory=lambda: np.zeros((2, 0)))

    @property
    def foreign_key(self) -> ForeignKey:
        assert self.context.foreign_key
        return self.context.foreign_key

    @property
    def reliability(self) -> float:
        """The probability that the context has a row's true value."""
        fraction = (self.equal_count + 0.5) / (self.compared_count + 1)
        holds = self.equal_count >= MIN_EQUAL_FRACTION * self.compared_count
        return max(fraction, DECLARED_TRUST) if self.is_declared and holds else fraction

    def compare_values(self, own: pa.ChunkedArray, other: pa.Array) -> tuple[BoolArray, BoolArray]:
        """Return which cells of `own` equal those of `other`, and which differ. A null does neither."""
        left, right = _convert_pair(own, self.profile, other, self.context.profile)
        is_equal = to_mask(pc.equal(left, right))
        return is_equal, ~is_equal & ~compute_null_mask(own) & ~compute_null_mask(right)

    def add_votes(self, own: pa.ChunkedArray, other: pa.Array, parents: IntArray, parent_count: int) -> None:
        masks = self.compare_values(own, other)
        votes = np.array([np.bincount(parents[mask & (parents >= 0)], minlength=parent_count) for mask in masks], float)
        self.votes = votes + self.votes if self.votes.size else votes

    def propose_values(self, own: pa.ChunkedArray, other: pa.Array, parents: IntArray) -> pa.Table:
        """Return an issue for each null or differing cell whose context has a value that the column can hold."""
        is_null, (_, is_different) = compute_null_mask(own), self.compare_values(own, other)
        rows = np.flatnonzero((is_null & ~compute_null_mask(other)) | (is_different & (not self.is_weak)))
        proposals = self._format_values(other.take(rows), get_value_type(own.type))
        rows, proposals = rows[~compute_null_mask(proposals)], proposals.drop_null()
        evidence = f"equals {self.label} in {self.equal_count:,} of {self.compared_count:,} compared rows"
        if self.is_weak:
            probability = self.reliability * (1 if self.context.foreign_key else _ADJACENT_DISCOUNT)
            name, reason = self.profile.name, IssueReason.RELATED_TABLE
            return build_issue_table(rows, name, IssueHandling.FLAG, reason, 1.0, evidence, proposals, probability)
        agreeing, differing = (take_or_zero(votes, parents[rows]) for votes in self.votes)
        is_contradicted = (differing >= _MIN_SIBLING_COUNT) & (agreeing == 0) & (not self.context.is_trusted)
        if not self.context.is_from_parent:  # a child may be the wrong side
            trust = np.full(len(rows), UNDECIDED_PROBABILITY)
        elif (self.is_declared or self.context.is_trusted) and self.reliability >= MIN_EQUAL_FRACTION:
            trust = np.full(len(rows), DECLARED_TRUST)
        else:  # another value may be real, as a discount is, unless it is a typo of a value that siblings confirm
            trust = np.full(len(rows), DISCOVERED_TRUST)
            indexes = np.flatnonzero(
                (agreeing > 0) & is_different[rows] & (self.profile.kind in (Kind.CATEGORY, Kind.TEXT))
            )
            pairs = zip(proposals.take(indexes).to_pylist(), to_text(own.take(rows[indexes])).to_pylist(), strict=True)
            ratios = np.array([compute_log_likelihood_ratio(*pair) for pair in pairs])
            trust[indexes[ratios >= _MIN_TYPO_LOG_RATIO]] = DECLARED_TRUST
        support = np.where(trust == DECLARED_TRUST, max(self.reliability, DECLARED_TRUST), self.reliability)
        return build_issue_table(
            rows,
            self.profile.name,
            IssueHandling.SUSPECT,
            IssueReason.RELATED_TABLE,
            np.where(is_null[rows], 1.0, trust),
            evidence,
            proposals,
            np.where(is_contradicted, UNDECIDED_PROBABILITY, support),
        )

    def _format_values(self, values: pa.Array, data_type: pa.DataType) -> pa.Array:
        if not _is_compared_as_numbers(data_type, self.profile, values.type, self.context.profile):
            return to_text(values)
        profile, numbers = _as_continuous(self.profile), _as_continuous(self.context.profile).to_numbers(values)
        converted = profile.from_numbers(numbers, data_type, seen=True)
        return pc.if_else(profile.to_numbers(converted) == numbers, to_text(converted), None)


def find_copies(
    sample: pa.Table, profiles: Mapping[str, ColumnProfile], context: Message, declared: Collection[tuple[str, str]]
) -> Iterator[Copy]:
    """Yield the copies among the columns `profiles`. `declared` has pairs of a column name and a context label."""
    shuffled_rows = np.random.default_rng(0).permutation(len(sample))
    converted: dict[tuple[str, bool], pa.Array] = {}

    def convert_column(name: str, array: pa.Array, profile: ColumnProfile, as_numbers: bool) -> pa.Array:
        if (name, as_numbers) not in converted:
            converted[name, as_numbers] = _convert_values(array, profile, as_numbers)
        return converted[name, as_numbers]

    for name, profile in profiles.items():
        own_type = get_value_type(sample[name].type)
        for label, column in context.columns.items():
            other, is_declared = context.arrays[label], (name, label) in declared
            as_numbers = _is_compared_as_numbers(own_type, profile, other.type, column.profile)
            is_comparable = (
                as_numbers or own_type == other.type or (is_text_type(own_type) and is_text_type(other.type))
            )
            if not (is_comparable and (column.is_exact or is_declared) and column.filled_name in (None, name)):
                continue
            left = convert_column(name, sample[name], profile, as_numbers)
            right = convert_column(label, other, column.profile, as_numbers)
            is_equal = pc.equal(left, right)
            copy = Copy(profile, label, column, is_declared, is_equal.true_count, len(is_equal) - is_equal.null_count)
            if is_declared:
                yield copy
            elif copy.compared_count >= _MIN_COMPARED_COUNT and copy.equal_count:
                chance = pc.mean(pc.equal(left.take(shuffled_rows), right)).as_py() or 0.0
                holds = copy.reliability >= MIN_EQUAL_FRACTION and 1 - copy.reliability < MAX_MISMATCH_RATIO * (
                    1 - chance
                )
                is_frequent = (
                    copy.reliability >= _MIN_WEAK_CHANCE_RATIO * chance
                    and copy.equal_count - chance * copy.compared_count >= _MIN_WEAK_EQUAL_COUNT
                )
                copy.is_weak = column.filled_name is not None or not holds
                # An estimate of a number is better than a value that is often wrong.
                if holds or (is_frequent and not profile.is_continuous):
                    yield copy


def _as_continuous(profile: ColumnProfile) -> ColumnProfile:
    return profile if profile.is_continuous else profile.model_copy(update={"kind": Kind.NUMBER})


def _is_compared_as_numbers(
    own_type: pa.DataType, own: ColumnProfile, other_type: pa.DataType, other: ColumnProfile
) -> bool:
    if own_type == other_type and not is_text_type(own_type):
        return False
    if own.is_continuous and other.is_continuous:
        return own.is_temporal == other.is_temporal
    return is_numeric_type(own_type) and is_numeric_type(other_type)


def _convert_values(array: pa.Array | pa.ChunkedArray, profile: ColumnProfile, as_numbers: bool) -> pa.Array:
    return pa.array(_as_continuous(profile).to_numbers(array), from_pandas=True) if as_numbers else format_values(array)


def _convert_pair(
    own: pa.ChunkedArray, own_profile: ColumnProfile, other: pa.Array, other_profile: ColumnProfile
) -> tuple[pa.Array, pa.Array]:
    as_numbers = _is_compared_as_numbers(get_value_type(own.type), own_profile, other.type, other_profile)
    return _convert_values(own, own_profile, as_numbers), _convert_values(other, other_profile, as_numbers)
