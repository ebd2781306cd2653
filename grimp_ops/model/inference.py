"""Runs a trained network and its experts on rows, and scores the results."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import islice

import numpy as np
import torch

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.data.threads import map_in_threads
from grimp_ops.graph.neighbor_counts import compute_group_ids
from grimp_ops.graph.node_ids import NO_NODE, NodeIds
from grimp_ops.model.base import ColumnScore
from grimp_ops.model.decoding import Neighborhood, RawPrediction, apply_solutions, decode_column
from grimp_ops.model.encoding import ColumnEncoder
from grimp_ops.model.experts.base import EncodedRows, run_experts
from grimp_ops.model.experts.group_lookup import NeighborCountStore, get_null_evidence_mask
from grimp_ops.model.formula_solver import FormulaSolver
from grimp_ops.model.networks.base import ModelStructure, Network, NetworkInputs, NetworkOutputs
from grimp_ops.model.networks.features import TextLookup

type RawPredictions = Mapping[
    int, tuple[IntArray, RawPrediction]
]  # by column index: row indexes, and their predictions

HOLDOUT_FRACTION = 0.1  # of the non-null cells

# Limits on memory and time.
_BATCH_SIZE = 1024  # rows
_ENCODING_BATCH_SIZE = 8192  # rows
_MAX_HOLDOUT_COUNT = 2000  # cells of each column
_SCORED_LOOKUP_COUNT = 2  # for each column; lookups are ordered by gain
# Heuristics.
_MIN_COUNT_FOR_HOLDOUT = 5  # non-null cells of a column
_MIN_PROPAGATED_PROBABILITY = 0.95  # for a value to become an input for the row's other cells
_MIN_PROPAGATED_COUNT_RATIO = 0.8  # of a column's non-null cells to the median column's; fewer suggest true nulls
_MIN_REPORTED_WEIGHT = 0.01  # of the attention


def select_holdout_cells(matrix: NodeIds, fraction: float, seed: int) -> BoolArray:
    fraction = min(fraction, _MAX_HOLDOUT_COUNT / max(matrix.shape[1], 1))
    is_known = matrix != NO_NODE
    is_sampled = np.random.default_rng([seed, 1]).random(matrix.shape) < fraction
    return is_sampled & is_known & (is_known.sum(1) >= _MIN_COUNT_FOR_HOLDOUT)[:, None]


class InferenceEngine:
    """In all methods, `counted` is `matrix` with the values of the hidden cells that the count store includes."""

    def __init__(self, structure: ModelStructure, network: Network, count_store: NeighborCountStore) -> None:
        self._structure, self._count_store = structure, count_store
        # In float64, the batch size affects only digits that are rounded off.
        self._network = deepcopy(network).double().requires_grad_(False).eval()
        self.formula_solver = FormulaSolver(structure.formulas, structure.columns, count_store.get_constants)
        self._device = network.class_log_prior.device
        observed_counts = np.array([encoder.observed_count for encoder in structure.encoders])
        self._is_propagated = observed_counts >= _MIN_PROPAGATED_COUNT_RATIO * np.median(observed_counts)
        self._is_propagated &= [get_null_evidence_mask(lookups).any() for lookups in structure.lookups]

    def predict_cells(
        self,
        matrix: NodeIds,
        is_target: BoolArray,
        counted: NodeIds,
        get_texts: TextLookup,
        copy_counts: IntArray | int = 1,
    ) -> RawPredictions:
        """Predict the cells where `is_target` is true. They must be NO_NODE in `matrix`.

        `copy_counts` is how often the count store includes each row of `counted`.
        """
        is_target = is_target & self._structure.is_trained[:, None]
        is_target[self._structure.target_count :] = False
        rows, row_count = np.flatnonzero(is_target.any(0)), matrix.shape[1]
        matrix, is_target, counted = matrix[:, rows], is_target[:, rows], counted[:, rows]
        for derived_index, source_index in self._structure.derived_pairs:
            matrix[derived_index, matrix[source_index] == NO_NODE] = NO_NODE
        copies = np.broadcast_to(copy_counts, row_count)[rows]
        # A confident value is evidence for the row's other cells, so the row is also encoded with it.
        closure, indexes = matrix.copy(), np.flatnonzero(self._is_propagated & (matrix == NO_NODE).any(1)).tolist()
        filled = map_in_threads(lambda i: self._fill_confident_cells(i, matrix, counted, copies), indexes, len(rows))
        for index, ids in zip(indexes, filled, strict=True):
            closure[index] = ids
        solved = self.formula_solver.solve_cells(matrix, closure, counted)
        closure = np.where(solved.probability > _MIN_PROPAGATED_PROBABILITY, solved.ids, closure)
        is_propagated = closure != matrix
        repeated_rows = np.flatnonzero(is_propagated.any(0) & (is_target & ~is_propagated).any(0))
        closure_indexes = np.arange(len(rows))
        closure_indexes[repeated_rows] = len(rows) + np.arange(len(repeated_rows))
        extended = np.concatenate([matrix, closure[:, repeated_rows]], 1)
        extended_counted = np.concatenate([counted, counted[:, repeated_rows]], 1)
        states = self._compute_states(extended, extended_counted, get_texts)
        ridge, encoders = self._structure.ridge, self._structure.encoders
        ridge_features = ridge.encode_rows(extended, encoders) if ridge else np.zeros(0)

        def predict_column(index: int) -> tuple[IntArray, RawPrediction]:
            cells = np.flatnonzero(is_target[index])
            selection = np.where(is_propagated[index, cells], cells, closure_indexes[cells])
            selected = extended[:, selection]
            neighborhood = self._find_neighbors(index, selected, extended_counted[:, selection], copies[cells])
            encoded = EncodedRows(selected, encoders, index, neighborhood.statistics, is_training_sample=False)
            features, expert_outputs = run_experts(self._structure.experts[index], encoded, self._network.slot_count)
            outputs = self._run_heads(index, states, selection, features)
            blended = None
            if ridge and not encoders[index].scaler:
                blended = ridge.predict_probabilities(ridge_features[selection], index)
            decoded = decode_column(self._structure, index, selected, neighborhood, outputs, expert_outputs, blended)
            if (scaler := encoders[index].scaler) and solved.ids[index].any():
                decoded = apply_solutions(decoded, solved.select_cells(index, cells), scaler)
            return rows[cells], decoded

        column_indexes = np.flatnonzero(is_target.any(1)).tolist()
        return dict(zip(column_indexes, map_in_threads(predict_column, column_indexes, len(rows)), strict=True))

    def score_columns(self, predictions: RawPredictions, truth: NodeIds, scores_lookups: bool) -> list[ColumnScore]:
        """Score `predictions` against `truth`. With `scores_lookups`, the count store must include `truth`."""
        scores, visible = [], truth.copy()
        for index, (rows, _) in predictions.items():
            visible[index, rows] = NO_NODE
        for index, (rows, prediction) in predictions.items():
            encoder, true_ids = self._structure.encoders[index], truth[index, rows]
            lookup_scores = self._score_lookups(index, visible[:, rows], truth[:, rows]) if scores_lookups else ()
            names = ["the whole row", *self._structure.describe_experts(index)]
            weights: dict[str, float] = defaultdict(float)
            for name, weight in zip(names, prediction.attention_weights.mean(0), strict=False):
                weights[name] += weight
            scores.append(
                ColumnScore(
                    name=self._structure.columns[index].name,
                    metric="nrmse" if encoder.scaler else "accuracy",
                    score=_compute_score(
                        encoder, true_ids, prediction.value, encoder.standardize_ids(prediction.value)
                    ),
                    baseline=_compute_score(encoder, true_ids, encoder.mode_id, np.zeros(1)),
                    lookup=(min if encoder.scaler else max)(islice(lookup_scores, _SCORED_LOOKUP_COUNT), default=None),
                    holdout_count=len(rows),
                    attention_weights={name: round(w, 3) for name, w in weights.items() if w >= _MIN_REPORTED_WEIGHT},
                )
            )
        return scores

    def _score_lookups(self, column_index: int, matrix: NodeIds, counted: NodeIds) -> Iterator[float]:
        """Yield the score of each lookup by one column's values, used alone as a GROUP BY."""
        encoder = self._structure.encoders[column_index]
        neighborhood = self._find_neighbors(column_index, matrix, counted)
        for index, lookup in enumerate(self._structure.lookups[column_index]):
            if len(lookup.group_key) == 1 and not lookup.is_binned:
                weights = np.zeros(neighborhood.statistics.support.shape)
                weights[index] = 1
                prior = np.tile(1e-9 * (encoder.class_ids == encoder.mode_id), (matrix.shape[1], 1))
                values, _ = neighborhood.rank_values(weights, prior, 1)
                yield _compute_score(encoder, counted[column_index], values[:, 0], neighborhood.statistics.mean[index])

    def _find_neighbors(
        self,
        column_index: int,
        matrix: NodeIds,
        counted: NodeIds,
        copy_counts: IntArray | int = 1,
        is_enabled: BoolArray | None = None,
    ) -> Neighborhood:
        """Use all lookups of the column, or those where `is_enabled` is true."""
        lookups, row_count, own_ids = self._structure.lookups[column_index], matrix.shape[1], counted[column_index]
        keys = [lookup.group_key if is_enabled is None or is_enabled[i] else () for i, lookup in enumerate(lookups)]
        group_ids = compute_group_ids(keys, matrix, row_count)
        is_self_counted = np.zeros(group_ids.shape, bool)
        if own_ids.any():
            is_self_counted = group_ids == compute_group_ids(keys, counted, row_count)
        encoder = self._structure.encoders[column_index]
        count_index = self._count_store.get_count_index(column_index, group_ids, encoder.class_ids)
        z_scores = encoder.standardize_ids(own_ids)
        statistics = count_index.compute_statistics(group_ids, is_self_counted * copy_counts, own_ids, z_scores)
        return Neighborhood(count_index, statistics, own_ids)

    def _fill_confident_cells(
        self, column_index: int, matrix: NodeIds, counted: NodeIds, copy_counts: IntArray
    ) -> NodeIds:
        """Return the column, with each null cell filled on which its FD groups and its homogeneous groups agree."""
        is_reliable = get_null_evidence_mask(self._structure.lookups[column_index])
        cells = np.flatnonzero(matrix[column_index] == NO_NODE)
        neighborhood = self._find_neighbors(
            column_index, matrix[:, cells], counted[:, cells], copy_counts[cells], is_reliable
        )
        weights = is_reliable[:, None] * (neighborhood.statistics.support > 0)
        values, probabilities = neighborhood.rank_values(weights / weights.sum(0).clip(1), np.zeros((len(cells), 0)), 1)
        ids = matrix[column_index].copy()
        ids[cells] = values[:, 0] * (probabilities[:, 0] > _MIN_PROPAGATED_PROBABILITY)
        return ids

    def _compute_states(self, matrix: NodeIds, counted: NodeIds, get_texts: TextLookup) -> torch.Tensor:
        def encode_rows(ids: NodeIds, original: NodeIds) -> torch.Tensor:
            inputs = NetworkInputs.encode_rows(self._structure, ids, original, get_texts)
            batches = inputs.to(self._device).split_rows(_BATCH_SIZE)
            return torch.cat([self._network.compute_states(batch, batch.tokens > 0).float() for batch in batches])

        @torch.inference_mode()
        def encode_part(start: int) -> torch.Tensor:
            ids, original = (array[:, start : start + _ENCODING_BATCH_SIZE] for array in (matrix, counted))
            states = encode_rows(ids, original)
            if convolution := self._structure.convolution:
                updates = convolution.compute_updates(
                    ids, original, lambda rows: encode_rows(original[:, rows], original[:, rows]).cpu().numpy()
                )
                states += torch.from_numpy(updates).to(self._device)
            return states

        row_count = matrix.shape[1]
        return torch.cat(map_in_threads(encode_part, range(0, max(row_count, 1), _ENCODING_BATCH_SIZE), row_count))

    @torch.inference_mode()
    def _run_heads(
        self, column_index: int, states: torch.Tensor, rows: IntArray, features: FloatArray
    ) -> NetworkOutputs:
        batches = []
        for start in range(0, len(rows), _BATCH_SIZE):
            part = slice(start, start + _BATCH_SIZE)
            batch_states = states[torch.from_numpy(rows[part]).to(self._device)].double()
            batch_features = torch.from_numpy(features[None, ..., part]).to(self._device)
            batches.append(self._network.predict_column(batch_states, column_index, batch_features))
        if len(batches) == 1:
            return batches[0]
        return NetworkOutputs(*(torch.cat(tensors, -1) for tensors in zip(*batches, strict=True)))


def _compute_score(encoder: ColumnEncoder, true_ids: NodeIds, ids: NodeIds, z_scores: FloatArray | None) -> float:
    """Return the NRMSE of `z_scores` for a numeric column, and otherwise the accuracy of `ids`."""
    if encoder.scaler and z_scores is not None:
        return round(float(np.sqrt(np.mean((encoder.scaler.standardize_ids(true_ids) - z_scores) ** 2))), 6)
    return round(float(np.mean(ids == true_ids)), 6)
