"""Makes estimates obey formulas: where a formula has several unknowns, the last one follows from the others."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray, from_text, to_text
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, decode_numbers, encode_numbers
from grimp_ops.model.base import CANDIDATE_COUNT, Prediction
from grimp_ops.model.formula_solver import FormulaSolver, SolvedCells
from grimp_ops.profile.column import ColumnProfile

_MIN_PROBABLE_CONFIDENCE = 0.5  # heuristic: such a prediction is kept, and such a solution replaces any other


def complete_formulas(
    predictions: Mapping[str, Prediction], solver: FormulaSolver, matrix: NodeIds, counted: NodeIds, schema: pa.Schema
) -> dict[str, Prediction]:
    """Fix the most probable estimate of each row, solve for what it determines, and repeat.

    The `rows` of `predictions` index `matrix`, in which their cells are null.
    """
    names = [column.name for column in solver.columns]
    members = [[names.index(name) for name in f.fitted.column_names] for f in solver.formulas if f.fitted.holds]
    predicted = sorted({index for indexes in members for index in indexes if names[index] in predictions})
    rows = np.flatnonzero((matrix[predicted] == NO_NODE).sum(0) > 1)
    if not len(rows):
        return dict(predictions)
    known, counted = matrix[:, rows], counted[:, rows]
    estimates, (confidences, priorities) = np.zeros_like(known), np.zeros((2, *known.shape))
    cells_by_column: dict[int, tuple[IntArray, IntArray]] = {}  # indexes in its prediction, and in `rows`
    for index in predicted:
        prediction, column = predictions[names[index]], solver.columns[index]
        _, cells, row_indexes = np.intersect1d(prediction.rows, rows, assume_unique=True, return_indices=True)
        cells_by_column[index], selected = (cells, row_indexes), prediction.select_cells(cells)
        numbers = column.to_numbers(from_text(selected.value, _get_arrow_type(schema, column)))
        confidence = np.nan_to_num(selected.value_confidence)
        is_result = any(indexes[0] == index for indexes in members) & (confidence < _MIN_PROBABLE_CONFIDENCE)
        estimates[index, row_indexes] = encode_numbers(numbers)
        confidences[index, row_indexes] = confidence * ~(selected.is_true_null | selected.is_optional)
        priorities[index, row_indexes] = np.maximum(confidence, selected.confidence) - is_result
        known[index, row_indexes] = estimates[index, row_indexes] * (selected.is_determined & (confidence > 0))

    priorities += 2 * (solver.solve_cells(known, known, counted).radius > 0)  # only rounding leaves these uncertain
    derived = SolvedCells.create_empty(known.shape)
    certainty = np.where(known != matrix[:, rows], confidences, 1).prod(0)
    while (is_open := _find_open_cells(members, known) & (estimates != NO_NODE)).any():
        active = np.flatnonzero(is_open.any(0))
        chosen = np.where(is_open, priorities, -np.inf)[:, active].argmax(0), active
        known[chosen] = estimates[chosen]
        certainty[active] *= confidences[chosen]
        solved = solver.solve_cells(known[:, active], known[:, active], counted[:, active])
        is_new = (solved.probability >= _MIN_PROBABLE_CONFIDENCE) & is_open[:, active]
        is_new &= confidences[:, active] < _MIN_PROBABLE_CONFIDENCE
        column_indexes, row_indexes = np.nonzero(is_new)
        new_cells = column_indexes, active[row_indexes]
        known[new_cells] = derived.ids[new_cells] = solved.ids[is_new]
        derived.probability[new_cells] = solved.probability[is_new] * certainty[new_cells[1]]
        derived.formula_index[new_cells] = solved.formula_index[is_new]

    completed = dict(predictions)
    for index, (cells, row_indexes) in cells_by_column.items():
        if (is_derived := derived.ids[index, row_indexes] != NO_NODE).any():
            column, solved = solver.columns[index], derived.select_cells(index, row_indexes[is_derived])
            texts = to_text(column.from_numbers(decode_numbers(solved.ids), _get_arrow_type(schema, column)))
            evidence = pa.array([f"{formula.fitted}, with an estimated input" for formula in solver.formulas])
            completed[column.name] = _replace_values(
                predictions[column.name], cells[is_derived], solved, texts, evidence
            )
    return completed


def _find_open_cells(members: list[list[int]], known: NodeIds) -> BoolArray:
    """Return the null cells that share a formula with another null cell. `members` has each formula's columns."""
    is_open = np.zeros(known.shape, bool)
    for indexes in members:
        is_null = known[indexes] == NO_NODE
        is_open[indexes] |= is_null & (is_null.sum(0) > 1)
    return is_open


def _get_arrow_type(schema: pa.Schema, column: ColumnProfile) -> pa.DataType:
    data_type = schema.field(column.name).type
    return pa.string() if pa.types.is_null(data_type) else data_type


def _replace_values(
    prediction: Prediction, cells: IntArray, solved: SolvedCells, texts: pa.Array, evidence_by_formula: pa.Array
) -> Prediction:
    """Give `cells`, which ascend, the values `texts`. Each becomes its cell's only candidate."""
    mask = np.zeros(len(prediction.rows), bool)
    mask[cells] = True

    def replace_entries(array: FloatArray, entries: FloatArray) -> FloatArray:
        array = array.copy()
        array[cells] = entries
        return array

    value, numbers = pc.replace_with_mask(prediction.value, pa.array(mask), texts), decode_numbers(solved.ids)
    is_first = np.arange(CANDIDATE_COUNT) == 0
    candidates = pc.if_else(np.repeat(mask, CANDIDATE_COUNT), None, prediction.candidates.flatten())
    candidates = pc.replace_with_mask(candidates, pa.array((mask[:, None] & is_first).ravel()), texts)
    return replace(
        prediction,
        value=value,
        value_confidence=replace_entries(prediction.value_confidence, solved.probability.round(6)),
        candidates=pa.FixedSizeListArray.from_arrays(candidates, CANDIDATE_COUNT),
        probabilities=replace_entries(prediction.probabilities, solved.probability.round(6)[:, None] * is_first),
        lower=replace_entries(prediction.lower, np.minimum(prediction.lower[cells], numbers)),
        upper=replace_entries(prediction.upper, np.maximum(prediction.upper[cells], numbers)),
        evidence=pc.replace_with_mask(
            prediction.evidence, pa.array(mask), evidence_by_formula.take(solved.formula_index)
        ),
    )
