"""Discovers conditional rules, in which one value implies another: `has_child = N` implies `child_exemption = 0`.

Such a rule is an FD that holds only in some groups.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from grimp_ops.spec import FD
from grimp_ops.statistics.fd_discovery import encode_repeating_columns
from grimp_ops.statistics.grouping import convert_to_keys


@dataclass(frozen=True)
class ConditionParameters:
    """The `max_` counts bound the run time. The other values are heuristics."""

    min_row_count: int = 50  # with a value on either side
    min_chance_count: int = 40  # violations that independent columns would have
    max_violation_fraction: float = 0.1  # of the rows with the condition
    max_violation_ratio: float = 0.12  # of the violations to those of independent columns
    max_value_count: int = 400  # the most frequent values of all columns
    block_row_count: int = 1000  # so that the indicators of the values fit in the CPU cache
    max_rule_count: int = 30  # pairs of columns


PARAMETERS = ConditionParameters()


class ConditionalRule(NamedTuple):
    fd: FD
    conditions: tuple[str, ...]  # the keys of the left side for which `fd` holds
    violation_count: int
    chance_count: float  # the violations that independent columns would have


def discover_conditional_rules(
    sample: pa.Table, column_names: Sequence[str], known_fds: Collection[FD]
) -> list[ConditionalRule]:
    """Return the rules between columns that no FD of `known_fds` relates, the best supported first."""
    names, codes = encode_repeating_columns(sample, column_names)
    counts = [np.bincount(column[column >= 0]) for column in codes]
    frequent = [(-c[v], i, v) for i, c in enumerate(counts) for v in np.flatnonzero(c >= PARAMETERS.min_row_count)]
    if not frequent:
        return []
    negative_counts, columns, values = np.array(sorted(frequent)[: PARAMETERS.max_value_count]).T
    row_counts, joint_counts = np.zeros((len(values), len(codes))), np.zeros((len(values), len(values)))
    for block in np.array_split(codes, codes.shape[1] // PARAMETERS.block_row_count + 1, 1):
        indicators = (block[columns] == values.astype(block.dtype)[:, None]).astype(np.float32)
        row_counts += indicators @ (block >= 0).astype(np.float32).T
        joint_counts += indicators @ indicators.T
    row_counts = row_counts[:, columns]  # by condition and consequence
    violation_counts = row_counts - joint_counts
    chance_counts = row_counts * (1 + negative_counts / (codes >= 0).sum(1)[columns])
    is_rule = (chance_counts >= PARAMETERS.min_chance_count) & (columns[:, None] != columns)
    is_rule &= violation_counts <= PARAMETERS.max_violation_ratio * chance_counts
    is_rule &= violation_counts <= PARAMETERS.max_violation_fraction * row_counts
    related = {frozenset((*fd.left, fd.right)) for fd in known_fds}
    rules: dict[FD, ConditionalRule] = {}
    for condition, consequence in np.argwhere(is_rule):
        left, right = names[columns[condition]], names[columns[consequence]]
        if frozenset((left, right)) not in related:
            fd, row = FD(left=(left,), right=right), int((codes[columns[condition]] == values[condition]).argmax())
            _, conditions, violation_count, chance_count = rules.get(fd, ConditionalRule(fd, (), 0, 0))
            rules[fd] = ConditionalRule(
                fd,
                (*conditions, convert_to_keys(sample[left].slice(row, 1))[0].as_py()),
                violation_count + int(violation_counts[condition, consequence]),
                chance_count + float(chance_counts[condition, consequence]),
            )
    return sorted(rules.values(), key=lambda rule: -rule.chance_count)[: PARAMETERS.max_rule_count]
