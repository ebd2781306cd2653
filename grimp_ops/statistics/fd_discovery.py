"""Discovers approximate FDs with one or two columns on the left side, in a sample that may contain errors.

Screening compares random pairs of rows with an equal left side on all columns at once. The candidates that pass
are then measured on the whole sample.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import log

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, compute_null_mask, decode_array, factorize_array
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import FD, Kind, Spec
from grimp_ops.statistics.fd_counts import Agreement, has_scattered_violations, measure_agreement
from grimp_ops.statistics.grouping import convert_to_keys, join_keys

type Codes = NDArray[np.int32]  # the index of each cell's distinct value, or -1 for an empty cell
type LeftSide = tuple[int, ...]  # column indexes


@dataclass(frozen=True)
class DiscoveryParameters:
    """Limits on counts bound the run time. The other values are heuristics, tuned on the benchmark tables."""

    min_strength: float = 0.8  # mu+
    min_noisy_strength: float = 0.15  # mu+ of a candidate whose violations may all be errors
    max_noisy_baseline: float = 0.25  # of its right side: among few values, errors look like a correlation
    max_noisy_left_count: int = 12
    screening_margin: float = 0.1  # mu+ below min_strength that passes screening
    exact_screening_strength: float = 0.97  # mu+ from which a column is no second column of a left side
    exact_strength: float = 0.995  # mu+ from which left sides of two columns are not measured
    min_support_fraction: float = 0.02  # of the rows; a nearly unique column determines every column
    significance_level: float = 0.02  # before the Bonferroni correction
    min_expected_mismatches: int = 4  # row pairs that would differ in independent columns
    min_explained_violations: int = 8  # rows, for a second column on the left side
    min_violation_reduction: int = 3  # factor, for a second column on the left side
    clustered_null_fraction: float = 0.3  # of the nulls, in groups with significantly many nulls
    max_cell_count: int = 2_000_000
    max_comparison_count: int = 150_000_000  # row pairs x left sides x right sides
    row_pair_count_range: tuple[int, int] = (100, 1500)
    max_composite_width: int = 150  # columns; in a wider table, left sides have one column
    max_candidate_count: int = 5  # for each right side and size of left side
    large_row_count: int = 500_000  # rows from which one FD for each right side is kept, not two
    max_large_scan_count: int = 6  # distinct left sides in a large table
    max_fd_count: int = 120


PARAMETERS = DiscoveryParameters()


def discover_fds(sample: pa.Table, columns: Sequence[ColumnProfile], spec: Spec, row_count: int) -> list[FD]:
    """Return the FDs of `sample` that `spec` does not declare, or none if `detect.discover_fds` is false.

    `sample` has representative rows of a table of `row_count` rows. An FD that would fill meaningful nulls is omitted.
    """
    if not spec.detect.discover_fds:
        return []
    column_by_name = {column.name: column for column in columns if column.kind != Kind.IGNORE}
    declared_fds = [fd for fd in spec.fds if {*fd.left, fd.right} <= column_by_name.keys()]
    is_large = row_count >= PARAMETERS.large_row_count

    def is_useful(fd: FD) -> bool:
        if any(fd.right == other.right and (is_large or set(other.left) <= set(fd.left)) for other in declared_fds):
            return False
        is_null = compute_null_mask(sample[fd.right])
        if has_measurement_key(fd, column_by_name):
            return not (is_large or is_null.any())
        return not (is_null.any() and _has_meaningful_nulls(sample, fd, is_null))

    fds = search_fds(sample, list(column_by_name), 1 if is_large else 2)
    # If the date explains the violations of an FD, its values change over time, and it holds between the changes.
    date_name = spec.partition and spec.partition.column
    dated_fds = [fd for fd in fds if len(fd.left) > 1 and date_name in fd.left]
    fds += [FD(left=tuple(name for name in fd.left if name != date_name), right=fd.right) for fd in dated_fds]
    fds = list(filter(is_useful, dict.fromkeys(fds)))
    if is_large:
        scanned_left_sides = dict(Counter(fd.left for fd in fds).most_common(PARAMETERS.max_large_scan_count))
        fds = [fd for fd in fds if fd.left in scanned_left_sides]
    return fds[: PARAMETERS.max_fd_count]


def has_measurement_key(fd: FD, column_by_name: Mapping[str, ColumnProfile]) -> bool:
    """Return whether the left side has a measurement or a timestamp, so that its groups are mostly duplicate rows."""
    return any(
        column.is_continuous and (len(fd.left) > 1 or column.decimals or column.kind == Kind.TIMESTAMP)
        for column in (column_by_name[name] for name in fd.left)
    )


def search_fds(sample: pa.Table, column_names: Sequence[str], max_per_column: int) -> list[FD]:
    """Return at most `max_per_column` significant FDs for each right side, the best supported first."""
    names, codes = encode_repeating_columns(sample, column_names)
    if len(names) < 2:
        return []
    strengths, lefts, seconds, rights = np.concatenate(list(_screen_candidates(codes)), 1)
    order = np.lexsort((seconds, lefts, strengths))[::-1]
    left_sides, rights = np.stack([lefts, seconds], 1).astype(int)[order], rights[order]
    return [
        FD(left=tuple(names[index] for index in left), right=names[right])
        for right in range(len(names))
        for left in _select_left_sides(codes, right, left_sides[rights == right])[:max_per_column]
    ]


def discover_noisy_fds(sample: pa.Table, columns: Sequence[ColumnProfile]) -> dict[FD, bool]:
    """Return the weak FDs with one column on the left side, and whether each one's violations look like random errors.

    Most are only correlations. The others are FDs with many errors, or with conflicts between sources.
    """
    column_by_name = {column.name: column for column in columns if column.kind != Kind.IGNORE}
    names, codes = encode_repeating_columns(sample, list(column_by_name))
    baseline = np.array([_compute_match_probability(column) for column in codes]).clip(max=1 - 1e-9)
    random, rights_by_left = np.random.default_rng(0), {}
    order, pair_count = random.permutation(codes.shape[1]), _choose_pair_count(len(names))
    for left, name in enumerate(names):
        if column_by_name[name].is_continuous:
            continue
        first, second = (codes[:, rows] for rows in _sample_row_pairs(codes[left], order, pair_count, random))
        is_comparable = (first >= 0) & (second >= 0)
        strengths = _estimate_strength(((first == second) & is_comparable).sum(1), is_comparable.sum(1), baseline)
        is_candidate = (strengths >= PARAMETERS.min_noisy_strength) & (baseline <= PARAMETERS.max_noisy_baseline)
        rights_by_left[left] = [right for right in np.flatnonzero(is_candidate).tolist() if right != left]
    fds = {}
    for left in sorted(rights_by_left, key=lambda i: -len(rights_by_left[i]))[: PARAMETERS.max_noisy_left_count]:
        for right in rights_by_left[left]:
            pairs = _count_pairs(codes, (left,), right)
            if _is_significant(measure_agreement(*pairs), codes, 1):
                fds[FD(left=(names[left],), right=names[right])] = has_scattered_violations(*pairs)
    return fds


def encode_repeating_columns(sample: pa.Table, column_names: Sequence[str]) -> tuple[list[str], Codes]:
    """Return the columns that have repeated values, and their codes in a bounded number of rows."""
    sample = sample.slice(0, max(PARAMETERS.max_cell_count // max(len(column_names), 1), 1000))
    codes_by_name = {name: _encode_column(sample[name]) for name in column_names}
    names = [name for name in column_names if _has_repeated_values(codes_by_name[name])]
    return names, np.array([codes_by_name[name] for name in names], np.int32).reshape(len(names), len(sample))


def _choose_pair_count(column_count: int) -> int:
    return int(np.clip(PARAMETERS.max_comparison_count // max(column_count, 1) ** 2, *PARAMETERS.row_pair_count_range))


def _is_significant(agreement: Agreement, codes: Codes, left_size: int) -> bool:
    return (
        agreement.negative_log_p_bound >= log(len(codes) ** (left_size + 1) / PARAMETERS.significance_level)
        and agreement.supporting_row_count >= PARAMETERS.min_support_fraction * codes.shape[1]
    )


def _has_meaningful_nulls(sample: pa.Table, fd: FD, is_null: BoolArray) -> bool:
    """Return whether most rows are null, or the nulls cluster in groups. Missing values are spread evenly."""
    if is_null.sum() > len(is_null) / 2:
        return True
    groups = factorize_array(join_keys([convert_to_keys(sample[name]) for name in fd.left]))[0]
    sizes, null_counts = (np.bincount(groups + 1, weights)[1:] for weights in (np.ones(len(is_null)), is_null))
    sizes, null_counts = sizes[null_counts < sizes], null_counts[null_counts < sizes]
    expected = sizes * null_counts.sum() / max(sizes.sum(), 1)
    is_clustered = null_counts > expected + 4 * np.sqrt(expected) + 2  # four Poisson standard deviations
    return bool(null_counts[is_clustered].sum() > PARAMETERS.clustered_null_fraction * null_counts.sum())


def _encode_column(array: pa.ChunkedArray) -> Codes:
    if pa.types.is_null(array.type):
        return np.full(len(array), -1, np.int32)
    codes = factorize_array(decode_array(array))[0].astype(np.int32)
    return np.where(compute_null_mask(array), np.int32(-1), codes) if pa.types.is_floating(array.type) else codes


def _has_repeated_values(codes: Codes) -> bool:
    distinct_count, cell_count = codes.max(initial=-1) + 1, (codes >= 0).sum()
    min_repeat_count = max(3, PARAMETERS.min_support_fraction * len(codes))
    return bool(distinct_count > 1 and cell_count - distinct_count >= min_repeat_count)


def _screen_candidates(codes: Codes) -> Iterator[FloatArray]:
    """Yield four rows: the candidates' estimated strength, first left column, second one or -1, and right column."""
    column_count, row_count = codes.shape
    threshold = PARAMETERS.min_strength - PARAMETERS.screening_margin
    pair_count = _choose_pair_count(column_count)
    random = np.random.default_rng(0)
    order = random.permutation(row_count)
    codes_by_row = np.ascontiguousarray(codes.T)
    baseline = np.array([_compute_match_probability(column) for column in codes]).clip(max=1 - 1e-9)
    for left in range(column_count):
        first, second = _sample_row_pairs(codes[left], order, pair_count, random)
        first, second = codes_by_row.take(first, 0), codes_by_row.take(second, 0)
        is_comparable = (first | second) >= 0
        masks = np.array([(first == second) & is_comparable, is_comparable], np.float32)
        match_counts, pair_counts = (np.ones(len(first), np.float32) @ masks).astype(int)
        single = _estimate_strength(match_counts, pair_counts, baseline)
        single[left] = -1
        rights = np.flatnonzero(single >= threshold)
        yield np.array(np.broadcast_arrays(single[rights], left, -1, rights))
        if column_count > PARAMETERS.max_composite_width:
            continue
        # Restrict the same row pairs to those that also agree on a second column.
        is_independent = (single < PARAMETERS.exact_screening_strength) & (np.arange(column_count) != left)
        seconds = np.flatnonzero((baseline >= baseline[left]) & is_independent)
        match_counts, pair_counts = masks[0].T[seconds] @ masks
        joint = _estimate_strength(match_counts, pair_counts, baseline)
        joint[:, left] = joint[np.arange(len(seconds)), seconds] = -1
        indexes, rights = np.nonzero((joint >= threshold) & (1 - joint < (1 - single) / 2))
        others = seconds[indexes]
        yield np.array([joint[indexes, rights], np.minimum(left, others), np.maximum(left, others), rights])


def _compute_match_probability(codes: Codes) -> float:
    counts = np.bincount(codes[codes >= 0])
    return float((counts * (counts - 1.0)).sum() / (counts.sum() * (counts.sum() - 1.0)))


def _sample_row_pairs(
    codes: Codes, order: IntArray, max_count: int, random: np.random.Generator
) -> tuple[IntArray, IntArray]:
    """Return the row indexes of at most `max_count` random pairs with equal `codes`."""
    keys = codes[order]
    rows = order[np.argsort(keys.astype(np.int16) if keys.max() < 2**15 else keys, kind="stable")]
    keys = codes[rows]
    matches = np.flatnonzero((keys[1:] == keys[:-1]) & (keys[1:] >= 0))
    matches = matches if len(matches) <= max_count else random.choice(matches, max_count, replace=False)
    return rows[matches], rows[matches + 1]


def _estimate_strength(match_counts: NDArray, pair_counts: NDArray, baseline: NDArray) -> NDArray:
    """Return an estimate of mu+, or -1 where there are too few row pairs."""
    expected_mismatches = pair_counts * (1 - baseline)
    strength = 1 - (pair_counts - match_counts + 0.1) / np.maximum(expected_mismatches, 1)
    return np.where(expected_mismatches >= PARAMETERS.min_expected_mismatches, strength, -1.0)


def _select_left_sides(codes: Codes, right: int, candidates: IntArray) -> list[LeftSide]:
    """Each row of `candidates` has a left side's first column, and its second one or -1."""
    measure_left_side = cache(lambda left: measure_agreement(*_count_pairs(codes, left, right)))

    def measure_significant(size: int) -> dict[LeftSide, Agreement]:
        rows = candidates[(candidates >= 0).sum(1) == size][: size * PARAMETERS.max_candidate_count, :size]
        left_sides = list(dict.fromkeys(map(tuple, rows.tolist())))
        return {
            left: agreement
            for left in left_sides[: PARAMETERS.max_candidate_count]
            if (agreement := measure_left_side(left)).strength >= PARAMETERS.min_strength
            and _is_significant(agreement, codes, size)
        }

    singles = measure_significant(1)
    has_exact_fd = any(agreement.strength >= PARAMETERS.exact_strength for agreement in singles.values())
    composites = {
        left: agreement
        for left, agreement in ({} if has_exact_fd else measure_significant(2)).items()
        if all(_explains_violations(agreement, measure_left_side((index,))) for index in left)
    }
    superseded = {(index,) for left in composites for index in left}
    costs = {
        left: (1 - agreement.strength + 0.01) * len(left) / agreement.supporting_row_count
        for left, agreement in (singles | composites).items()
        if left not in superseded
    }
    return sorted(costs, key=costs.__getitem__)


def _explains_violations(composite: Agreement, single: Agreement) -> bool:
    """Return whether a second column explains most violations of the `single` FD, which then are not errors."""
    expected_violations = (1 - single.within_group) * composite.supporting_row_count
    is_reduced = 1 - composite.strength < (1 - single.strength) / PARAMETERS.min_violation_reduction
    return expected_violations >= PARAMETERS.min_explained_violations and is_reduced


def _count_pairs(codes: Codes, left: LeftSide, right: int) -> tuple[IntArray, IntArray, IntArray]:
    """Return the group, the value and the row count of each pair."""
    pair_codes, is_complete = codes[left[0]].astype(np.int64), codes[left[0]] >= 0
    for column in (codes[index] for index in (*left[1:], right)):
        value_count = int(column.max()) + 1
        pair_codes = pair_codes * value_count + column
        is_complete &= column >= 0
    pair_codes = pair_codes.compress(is_complete)
    if pair_codes.max(initial=0) < len(pair_codes):
        row_counts = np.bincount(pair_codes)
        pair_codes, row_counts = np.flatnonzero(row_counts), row_counts[row_counts > 0]
    else:
        pair_codes, row_counts = np.unique(pair_codes, return_counts=True)
    groups, values = np.divmod(pair_codes, value_count)
    return np.cumsum(np.diff(groups, prepend=groups[:1]) > 0), values, row_counts
