"""Rows that are claims of several sources about the same items, and a vote that is weighted by source accuracy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from grimp_ops.data.arrays import FloatArray, IntArray, factorize_array, to_text
from grimp_ops.detect.base import DetectionContext
from grimp_ops.detect.state import MeasuredFD
from grimp_ops.errors import InputError, suggest_name
from grimp_ops.spec import FD, Kind
from grimp_ops.statistics.grouping import compute_group_softmax, find_group_argmax, join_keys, sum_by_group
from grimp_ops.statistics.text_model import describe_shapes


@dataclass(frozen=True)
class SourceParameters:
    """All values are heuristics."""

    source_count_range: tuple[int, int] = (3, 500)
    min_conflict_fraction: float = 0.03  # of the claims
    min_explained_variance: float = 0.1  # of the conflicts, by the source column
    min_distinct_claim_fraction: float = 0.8  # a source makes about one claim for each item
    min_discovered_count: int = 3  # right sides, unless the FDs or the source column are declared
    min_common_fraction: float = 0.1  # of a column's cells, for a format whose votes count in full
    min_conformity: float = 0.01
    iteration_count: int = 15
    min_weight: float = 0.02  # log odds


PARAMETERS = SourceParameters()


class Claims(NamedTuple):
    """One entry for each non-null cell on the right side of FDs with one left side."""

    rows: IntArray
    items: IntArray  # an item is one group of one FD
    statements: IntArray  # a statement is an item with one value
    fd_indexes: IntArray


class SourceAccuracies(NamedTuple):
    column_name: str
    sources: pa.Array
    accuracies: FloatArray  # by source: the fraction of its claims that win the vote

    @property
    def weights(self) -> FloatArray:
        return _convert_to_weights(self.accuracies)


def fit_sources(
    declared_fds: Sequence[FD],
    discovered_fds: Sequence[FD],
    get_keys: Callable[[str], pa.Array],
    context: DetectionContext,
) -> dict[FD, SourceAccuracies]:
    """Return the sources of each FD whose violations are conflicts between sources. `get_keys` reads the sample."""
    declared_name, column_names = context.spec.detect.source, context.schema.names
    if declared_name and declared_name not in column_names:
        raise InputError(
            f"Unknown column {declared_name!r} in detect.source.{suggest_name(declared_name, column_names)}"
        )

    def count_repeats(left: tuple[str, ...]) -> int:
        keys = join_keys([get_keys(name) for name in left]).drop_null()
        return len(keys) - len(keys.unique())

    # Errors and nulls in a reported column reduce its repeats, so the item's identifier is first.
    discovered_sides = sorted(dict.fromkeys(fd.left for fd in discovered_fds), key=count_repeats, reverse=True)
    declared_sides = [fd.left for fd in declared_fds]
    sources: dict[FD, SourceAccuracies] = {}
    for left in dict.fromkeys([*declared_sides, *discovered_sides]):
        is_declared = left in declared_sides
        fds = [fd for fd in (declared_fds if is_declared else discovered_fds) if fd.left == left]
        keys = {name: get_keys(name) for fd in fds for name in (*left, fd.right)}
        if any(fd.right in keys for fd in sources) or declared_name in keys:
            continue
        if not (is_declared or declared_name or len(fds) >= PARAMETERS.min_discovered_count):
            continue
        # The years of a panel also explain conflicts, but they are codes and not categories.
        names = [
            name
            for name in context.label_column_names
            if name not in keys and (is_declared or context.state.column_by_name[name].kind == Kind.CATEGORY)
        ]
        claims = _list_claims(keys, fds)
        if name := _find_source_column(claims, {n: get_keys(n) for n in ([declared_name] if declared_name else names)}):
            texts = [to_text(keys[fd.right]) for fd in fds]
            conformity = np.stack([compute_conformity(one, np.ones(len(one), int)) for one in texts])
            sources |= dict.fromkeys(fds, SourceAccuracies(name, *_fit_accuracies(claims, get_keys(name), conformity)))
    return sources


def list_reported_names(fds: Sequence[MeasuredFD]) -> set[str]:
    """Return the columns on which a vote of sources decides."""
    return {measured.fd.right for measured in fds if measured.source_column_name}


def compute_conformity(keys: pa.Array, row_counts: IntArray) -> FloatArray:
    """Return the factor of a vote for each of `keys`. It is low in a rare format, such as `9:05 (estimated)`."""
    shapes = factorize_array(describe_shapes(keys, has_magnitude=False))[0] + 1
    fractions = sum_by_group(shapes, row_counts)[shapes] / max(float(row_counts[shapes > 0].sum()), 1)
    return ((fractions / PARAMETERS.min_common_fraction) ** 2).clip(PARAMETERS.min_conformity, 1)


def normalize_votes(groups: IntArray, votes: FloatArray) -> FloatArray:
    """Return the softmax of `votes` in each group. Its temperature grows with the votes, as sources copy each other."""
    maxima = np.zeros(groups.max(initial=-1) + 1)
    np.maximum.at(maxima, groups, votes)
    return compute_group_softmax(groups, votes / np.sqrt(maxima[groups].clip(1)))


def _convert_to_weights(accuracies: FloatArray) -> FloatArray:
    return np.log(accuracies / (1 - accuracies)).clip(PARAMETERS.min_weight)


def _list_claims(keys: Mapping[str, pa.Array], fds: Sequence[FD]) -> Claims:
    groups, _ = factorize_array(join_keys([keys[name] for name in fds[0].left]))
    values = np.stack([factorize_array(keys[fd.right])[0] for fd in fds])
    fd_indexes, rows = np.nonzero((values >= 0) & (groups >= 0))
    items = pd.factorize(groups[rows] * len(fds) + fd_indexes)[0]
    statements = pd.factorize(items * (values.max(initial=0) + 1) + values[fd_indexes, rows])[0]
    return Claims(rows, items, statements, fd_indexes)


def _find_source_column(claims: Claims, candidates: Mapping[str, pa.Array]) -> str | None:
    """Return the name of the candidate column that best explains which claims conflict with their item's majority."""
    votes = np.bincount(claims.statements)[claims.statements]
    is_majority = votes == votes[find_group_argmax(claims.items, votes)][claims.items]
    if not len(votes) or (mean := is_majority.mean()) > 1 - PARAMETERS.min_conflict_fraction:
        return None
    min_count, max_count = PARAMETERS.source_count_range
    explained_variances = {}
    for name, keys in candidates.items():
        sources = factorize_array(keys)[0][claims.rows] + 1
        claim_counts = np.bincount(sources)
        source_count = np.count_nonzero(claim_counts)
        if not min_count <= source_count <= min(max_count, len(sources) / 10):
            continue
        accuracies = np.bincount(sources, is_majority) / claim_counts.clip(1)
        variance = claim_counts @ (accuracies - mean) ** 2 / (mean * (1 - mean))
        if (
            explained := (variance - 3 * source_count) / len(sources)
        ) >= PARAMETERS.min_explained_variance:  # penalized
            distinct_count = len(pd.unique(claims.items * len(claim_counts) + sources))
            if distinct_count >= PARAMETERS.min_distinct_claim_fraction * len(sources):
                explained_variances[name] = explained
    return max(explained_variances, key=explained_variances.__getitem__, default=None)


def _fit_accuracies(claims: Claims, source_keys: pa.Array, conformity: FloatArray) -> tuple[pa.Array, FloatArray]:
    """Return the distinct sources, and each one's accuracy against the weighted vote. `conformity` is FDs x rows."""
    codes, sources = factorize_array(source_keys)
    claims = Claims._make(field[codes[claims.rows] >= 0] for field in claims)
    claim_sources, weights = codes[claims.rows], np.ones(len(sources))
    claim_counts = np.bincount(claim_sources, minlength=len(sources))
    statement_items = np.zeros(claims.statements.max(initial=-1) + 1, int)
    statement_items[claims.statements] = claims.items
    for _ in range(PARAMETERS.iteration_count):
        votes = sum_by_group(claims.statements, weights[claim_sources] * conformity[claims.fd_indexes, claims.rows])
        is_true = normalize_votes(statement_items, votes)
        accuracies = (sum_by_group(claim_sources, is_true[claims.statements], len(sources)) + 1) / (claim_counts + 2)
        weights = _convert_to_weights(accuracies)
    return sources, accuracies.round(6)
