"""Estimates the constant of each group of rows, such as a product's price, from the intervals that its rows imply.

A row with a rounded result implies an interval and not one value. An interval is encoded in 64 bits, so the counts of
the pairs of group and interval can be added across shards and partitions.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from grimp_ops.data.arrays import FloatArray, IntArray
from grimp_ops.statistics.fd_counts import sum_counts

type Ids = NDArray[np.uint64]  # 0 is null

_MIN_RELATIVE_RADIUS = 1e-11  # keeps the lower bound of a code within 41 bits
_MIN_RADIUS = 1e-30
_MIN_GRID_STEP_COUNT = 8  # in an interval; rounding outward to this grid bounds the distinct codes of a group
_SPAN_BITS, _EXPONENT_BITS, _EXPONENT_BIAS = 5, 11, 1024
_MAX_INTERVAL_COUNT = 16  # that are compared in each group; the time is quadratic in it
_BATCH_SIZE = 8192  # cells; bounds the memory of the comparison


class ConstantEstimates(NamedTuple):
    """For each row, what the other rows of its group imply."""

    value: FloatArray  # NaN if no other row implies a constant
    radius: FloatArray  # half the width of the intersection of the agreeing intervals
    support: FloatArray  # the other rows
    agreement: FloatArray  # the fraction of them whose interval contains `value`


def encode_intervals(centers: FloatArray, radii: FloatArray) -> Ids:
    """Return a code for each interval, or 0 if it is not finite."""
    is_finite = np.isfinite(centers) & np.isfinite(radii)
    centers, radii = np.where(is_finite, centers, 0), np.where(is_finite, radii, 1)
    radii = np.maximum(radii, np.abs(centers) * _MIN_RELATIVE_RADIUS + _MIN_RADIUS)
    exponents = np.floor(np.log2(radii / (_MIN_GRID_STEP_COUNT / 2))).astype(np.int64)
    lows = np.floor(np.ldexp(centers - radii, -exponents)).astype(np.int64)
    spans = np.ceil(np.ldexp(centers + radii, -exponents)).astype(np.int64) - lows
    codes = (((lows << _EXPONENT_BITS) + exponents + _EXPONENT_BIAS) << _SPAN_BITS) + spans
    return (codes * is_finite).view(np.uint64)


def count_intervals(group_ids: Ids, codes: Ids) -> pa.Table:
    """Return the `count` of each pair of a group id, as `node`, and a code, as `value`."""
    is_counted = (group_ids != 0) & (codes != 0)
    fields = {"node": group_ids[is_counted], "value": codes[is_counted], "count": np.ones(is_counted.sum(), np.int64)}
    return sum_counts([pa.table(fields)], ["node", "value"])


class GroupConstants:
    """An index of the results of `count_intervals`. It keeps the narrowest and most frequent intervals of a group."""

    def __init__(self, counts: pa.Table) -> None:
        groups, group_ids = pd.factorize(counts["node"].to_numpy())
        codes, row_counts = counts["value"].to_numpy(), counts["count"].to_numpy()
        lows, highs = _decode_intervals(codes)
        order = np.lexsort((codes, (highs - lows) / row_counts, groups))
        self._group_ids = pd.Index(group_ids)
        # Each array has an extra last entry, which the index -1 reads.
        self._codes, self._row_counts = np.append(codes[order], np.uint64(0)), np.append(row_counts[order], 0)
        self._support = np.bincount(groups, row_counts, len(group_ids) + 1)
        self._sizes = np.bincount(groups, minlength=len(group_ids) + 1)
        self._starts = self._sizes.cumsum() - self._sizes

    def estimate_constants(self, group_ids: Ids, own_codes: Ids | None = None) -> ConstantEstimates:
        """`own_codes` has each row's interval in the counts, which is left out, or 0."""
        groups = self._group_ids.get_indexer(group_ids)
        own_codes = np.zeros(len(groups), np.uint64) if own_codes is None else own_codes
        code_indexes, distinct_codes = pd.factorize(own_codes)
        inverse, distinct = pd.factorize(code_indexes * len(self._sizes) + groups % len(self._sizes))
        code_indexes, groups = np.divmod(distinct, len(self._sizes))
        batches = [
            self._intersect_intervals(groups[part], distinct_codes[code_indexes[part]])
            for start in range(0, max(len(groups), 1), _BATCH_SIZE)
            for part in [slice(start, start + _BATCH_SIZE)]
        ]
        return ConstantEstimates(*np.concatenate(batches, 1)[:, inverse])

    @np.errstate(all="ignore")
    def _intersect_intervals(self, groups: IntArray, own_codes: Ids) -> FloatArray:
        """Return the fields of `ConstantEstimates` for the point that is in the most intervals."""
        ranks = np.arange(min(int(self._sizes[groups].max(initial=1)), _MAX_INTERVAL_COUNT))
        entries = np.where(ranks < self._sizes[groups, None], self._starts[groups, None] + ranks, -1)
        counts = (self._row_counts[entries] - (self._codes[entries] == own_codes[:, None])).clip(0)
        lows, highs = _decode_intervals(self._codes[entries])
        contains = (lows[:, None, :] <= lows[:, :, None]) & (lows[:, :, None] <= highs[:, None, :])
        overlaps = np.einsum("cpi,ci->cp", contains, counts) * (counts > 0)
        cells, best = np.arange(len(groups)), overlaps.argmax(1)
        low, high = lows[cells, best], np.where(contains[cells, best] & (counts > 0), highs, np.inf).min(1)
        value = np.where(counts.any(1), _find_shortest_decimals(low, high), np.nan)
        support = (self._support[groups] - (own_codes != 0)).clip(counts.sum(1))
        return np.stack([value, (high - low) / 2, support, overlaps[cells, best] / counts.sum(1).clip(1)])


def _decode_intervals(codes: Ids) -> tuple[FloatArray, FloatArray]:
    rest, spans = np.divmod(codes.view(np.int64), 1 << _SPAN_BITS)
    lows, exponents = np.divmod(rest, 1 << _EXPONENT_BITS)
    steps = np.ldexp(1.0, exponents - _EXPONENT_BIAS)
    return lows * steps, (lows + spans) * steps


def _find_shortest_decimals(lows: FloatArray, highs: FloatArray) -> FloatArray:
    """Return the number with the fewest digits in each interval. A grid wider than it has at most one point in it."""
    centers = (lows + highs) / 2
    scales = 10.0 ** np.floor(-np.log10((highs - lows).clip(np.abs(centers) * 1e-15 + _MIN_RADIUS)))
    coarse, fine = (np.rint(centers * scale) / scale for scale in (scales, scales * 10))
    return np.where((coarse >= lows) & (coarse <= highs), coarse, fine)
