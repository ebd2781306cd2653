"""Searches for shapes `result = sum of terms + constant * product of factors`, by greedy steps.

The constant is never fitted here. One row of a pair implies it, and the shape then predicts the other row's result.
Random pairs reveal one constant for the whole table, and pairs within groups reveal one for each group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray

MIN_PAIR_COUNT = 10  # heuristic: with fewer complete pairs, a shape is not evaluated
_MAX_STEP_COUNT = 10  # bounds the size of a shape
_RELATIVE_TOLERANCE = 4e-7  # of the result: twice the precision of a float32
# Heuristics.
_MIN_GAIN = 0.025  # nats for each pair; one of eight equal terms gains about 0.05
_LOSS_SCALE = 0.5  # median absolute residuals, below which the loss is quadratic
_MIN_RESULT_DISTANCE = 2  # tolerances, for a pair to be informative
_MIN_EXTENSION_COUNT = 6  # pairs that an added term or factor must explain


class Feature(NamedTuple):
    """A column or a simple expression of columns, which can be a term or a factor."""

    text: str
    column_names: tuple[str, ...]
    values: FloatArray


class Shape(NamedTuple):
    """Each entry is the index of a feature, with its sign as a term or its exponent as a factor."""

    terms: frozenset[tuple[int, int]] = frozenset()
    factors: frozenset[tuple[int, int]] = frozenset()

    def apply_move(self, is_factor: bool, index: int, sign: int) -> Shape:
        """Add the entry, or cancel its inverse."""
        entries = self[is_factor]
        entries = entries - {(index, -sign)} if (index, -sign) in entries else entries | {(index, sign)}
        return Shape(self.terms, entries) if is_factor else Shape(entries, self.factors)


class FeatureSet:
    def __init__(self, features: Sequence[Feature], row_count: int) -> None:
        self.features = list(features)
        self.values = np.array([feature.values for feature in features]).reshape(len(features), row_count)
        self.values_by_row = np.ascontiguousarray(self.values.T)
        self._masks: dict[str, BoolArray] = {}
        for index, feature in enumerate(features):
            for name in feature.column_names:
                self._masks.setdefault(name, np.zeros(len(features), bool))[index] = True

    def find_users(self, column_names: Sequence[str]) -> BoolArray:
        """Return which features read one of `column_names`."""
        masks = [self._masks[name] for name in column_names if name in self._masks]
        return np.any([np.zeros(len(self.features), bool), *masks], 0)


@dataclass(frozen=True)
class ShapeSearch:
    """The search for one result column. In all methods, `pairs` is 2 x pairs of row indexes."""

    result: Feature
    resolution: float
    is_integer: bool  # so a sum has no rounding error
    terms: FeatureSet
    factors: FeatureSet

    @np.errstate(all="ignore")
    def split_result(self, shape: Shape, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the result minus the terms, and the product of the factors. Their quotient is the constant."""
        remainder, product = self.result.values[rows], np.ones(rows.shape)
        for index, sign in sorted(shape.terms):
            remainder = remainder - sign * self.terms.values[index][rows]
        for index, exponent in sorted(shape.factors):
            product = (np.multiply if exponent > 0 else np.divide)(product, self.factors.values[index][rows])
        return remainder, product

    @np.errstate(all="ignore")
    def compute_residuals(self, shape: Shape, pairs: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the absolute error of each pair's prediction, or NaN, and the error that rounding can explain."""
        remainder, product = self.split_result(shape, pairs)
        ratio = product[0] / product[1]
        residuals = np.abs(remainder[0] - remainder[1] * ratio)
        rounding = self.resolution * (1 if not self.is_integer else 0.5 if shape.factors else 0)
        tolerances = (rounding + _RELATIVE_TOLERANCE * np.maximum(*np.abs(remainder))) * (1 + np.abs(ratio)) + 1e-9
        return np.where(np.isfinite(residuals) & (ratio != 0), residuals, np.nan), tolerances

    def match_pairs(self, shape: Shape, pairs: IntArray) -> tuple[BoolArray, BoolArray]:
        """Return the pairs that confirm `shape`, and those that contradict it. Close results confirm nothing."""
        residuals, tolerances = self.compute_residuals(shape, pairs)
        distances = np.abs(np.subtract(*self.result.values[pairs]))
        return (residuals <= tolerances) & (distances > _MIN_RESULT_DISTANCE * tolerances), residuals > tolerances

    def search_shapes(self, pairs: IntArray, start_count: int, excluded_names: Sequence[str]) -> Iterator[Shape]:
        """Yield the shapes at which a greedy descent ends, from each of the `start_count` best first moves."""
        moves = _MoveEvaluator(self, pairs, excluded_names)
        visited: set[Shape] = set()
        for shape in moves.rank_moves(Shape(), start_count):
            for _ in range(_MAX_STEP_COUNT):
                if shape in visited:
                    break
                visited.add(shape)
                if not (successors := moves.rank_moves(shape, 1)):
                    yield shape
                    break
                shape = successors[0]

    def refine_shape(self, shape: Shape, pairs: IntArray, max_pair_count: int, excluded_names: Sequence[str]) -> Shape:
        """Add what explains the exceptions, such as a fee that is mostly 0, and remove what explains nothing."""

        @cache
        def check_pairs(candidate: Shape) -> tuple[BoolArray, BoolArray]:
            """Return the pairs that violate `candidate`, and those that have all its columns."""
            residuals, tolerances = self.compute_residuals(candidate, pairs)
            return residuals > tolerances, np.isfinite(residuals)

        def count_explained(smaller: Shape, larger: Shape) -> int:
            is_violated, is_complete = check_pairs(larger)
            return int((check_pairs(smaller)[0] & is_complete).sum() - is_violated.sum())

        while (is_violated := check_pairs(shape)[0]).sum() >= _MIN_EXTENSION_COUNT:
            moves = _MoveEvaluator(self, pairs.take(np.flatnonzero(is_violated)[:max_pair_count], 1), excluded_names)
            for extended in moves.rank_moves(shape, 3, _MIN_EXTENSION_COUNT):
                if count_explained(shape, extended) >= _MIN_EXTENSION_COUNT:
                    shape = extended
                    break
            else:
                break
        for is_factor in (True, False):
            for index, sign in sorted(shape[is_factor]):
                if count_explained(reduced := shape.apply_move(is_factor, index, -sign), shape) <= 0:
                    shape = reduced
        return shape


class _MoveEvaluator:
    """Scores all the shapes that differ from a given one by one term or one factor."""

    @np.errstate(all="ignore")
    def __init__(self, search: ShapeSearch, pairs: IntArray, excluded_names: Sequence[str]) -> None:
        self._search, self._pairs, self._excluded_names = search, pairs, [*search.result.column_names, *excluded_names]
        # In a pair in which a feature is null, its move has no effect: the term is 0, and the factor's ratio is 1.
        first, second = search.terms.values_by_row.take(pairs, 0)
        self._second_terms = np.where(np.isfinite(first + second), second, 0)
        self._term_differences = first - second
        self._term_differences[~np.isfinite(self._term_differences)] = 0
        ratios = np.divide(*search.factors.values_by_row.take(pairs, 0)).astype(np.float32)
        ratios[(ratios == 0) | ~np.isfinite(ratios)] = 1  # a factor of 0 implies no constant
        self._ratio_changes = ratios - 1, 1 / ratios - 1
        self._is_excluded = np.concatenate(
            [features.find_users(self._excluded_names) for features in (search.terms,) * 2 + (search.factors,) * 2]
        )

    @np.errstate(all="ignore")
    def rank_moves(self, shape: Shape, count: int, min_pair_count: int = MIN_PAIR_COUNT) -> list[Shape]:
        """Return up to `count` shapes that reduce the Cauchy loss of the residuals, the best first."""
        search = self._search
        remainder, product = search.split_result(shape, self._pairs)
        ratio = np.where(product[0] == 0, np.nan, product[0] / product[1])
        prediction = remainder[1] * ratio
        residuals = remainder[0] - prediction
        complete = np.flatnonzero(np.isfinite(residuals))
        magnitudes = np.sort(np.abs(residuals[complete]))
        if len(magnitudes) < min_pair_count:
            return []
        scale = magnitudes[len(magnitudes) // 2]
        min_scale = search.resolution / 2 + _RELATIVE_TOLERANCE * np.fmin.reduce(np.abs(remainder[0]))
        if scale <= min_scale:
            scale = magnitudes[len(magnitudes) * 4 // 5]  # exact in half of the pairs, so a term may be mostly 0
            if scale <= min_scale:
                return []
        scale *= _LOSS_SCALE
        changes = self._term_differences.take(complete, 0)
        if shape.factors:
            changes += self._second_terms.take(complete, 0) * (1 - ratio[complete, None])
        # Differences are taken in float64. After that, float32 is precise enough and twice as fast.
        changes = (changes / scale).astype(np.float32)
        residuals, prediction = (
            (array[complete, None] / scale).astype(np.float32) for array in (residuals, prediction)
        )
        moves = changes, -changes, *(prediction * ratios.take(complete, 0) for ratios in self._ratio_changes)
        gains = np.concatenate([_compute_gains(residuals, move) for move in moves])
        gains[self._find_forbidden_moves(shape)] = 0
        term_count, factor_count = len(search.terms.features), len(search.factors.features)
        shapes = []
        for move in np.argsort(-gains, kind="stable")[:count].tolist():
            if gains[move] > _MIN_GAIN:
                is_factor = move >= 2 * term_count
                is_inverse, index = divmod(move - 2 * term_count * is_factor, factor_count if is_factor else term_count)
                shapes.append(shape.apply_move(is_factor, index, -1 if is_inverse else 1))
        return shapes

    def _find_forbidden_moves(self, shape: Shape) -> BoolArray:
        """A column is in at most one factor, and a term is added at most once."""
        terms, factors = self._search.terms, self._search.factors
        factor_names = [name for index, _ in shape.factors for name in factors.features[index].column_names]
        mask = self._is_excluded.copy()
        term_mask, factor_mask = (part.reshape(2, -1) for part in np.split(mask, [2 * len(terms.features)]))
        if factor_names:
            factor_mask |= factors.find_users(factor_names)
        for index, sign in shape.terms:
            term_mask[int(sign < 0), index] = True
        for index, exponent in shape.factors:
            factor_mask[int(exponent > 0), index] = False
        return mask


def _compute_gains(residuals: NDArray[np.float32], changes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the mean reduction of the Cauchy loss by each move. `changes` is pairs x moves, and is overwritten."""
    changes -= residuals
    changes *= changes
    changes += 1
    changes /= residuals * residuals + 1
    return np.einsum("ij->j", np.log(changes, out=changes)) / (-2 * len(residuals))
