"""Fits each part of a model on a graph: the structure, the counts, the network and the calibration."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa
import torch
from upath import UPath

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.data.threads import map_in_threads
from grimp_ops.graph.node_ids import NO_NODE, NodeIds, decode_numbers
from grimp_ops.graph.table_graph import TableGraph, convert_to_matrix
from grimp_ops.model.additive_effects import AdditiveEffects
from grimp_ops.model.base import TrainingSummary, compute_mean_quality
from grimp_ops.model.calibration import Calibration, estimate_exact_lookups, fit_calibrations
from grimp_ops.model.duplicates import merge_copied_rows
from grimp_ops.model.encoding import ColumnEncoder
from grimp_ops.model.experts.base import (
    EXPERT_REGISTRY,
    ColumnFD,
    EncodedRows,
    Expert,
    ExpertFeature,
    FitContext,
    run_experts,
)
from grimp_ops.model.experts.group_lookup import (
    GroupLookup,
    NeighborCountStore,
    compute_lookup_ids,
    get_fd_mask,
    get_null_evidence_mask,
)
from grimp_ops.model.formatting import compute_holdout_outcomes
from grimp_ops.model.formula_solver import calibrate_formulas
from grimp_ops.model.inference import HOLDOUT_FRACTION, InferenceEngine, RawPredictions, select_holdout_cells
from grimp_ops.model.message_passing import fit_convolution
from grimp_ops.model.missingness import MissingnessModel, fit_missingness, has_clustered_nulls
from grimp_ops.model.model import Model, ModelRecord
from grimp_ops.model.networks.base import (
    NETWORK_REGISTRY,
    ModelStructure,
    NetworkInputs,
    Targets,
    create_network,
    select_device,
)
from grimp_ops.model.networks.features import TextEncoder
from grimp_ops.model.networks.ridge import RidgeEnsemble
from grimp_ops.model.optimization import ProgressCallback, TrainingDataset, train_network
from grimp_ops.model.runtime import isolate_torch_state
from grimp_ops.model.selection_bias import fit_null_slopes
from grimp_ops.spec import FD, Spec
from grimp_ops.statistics.column_orders import discover_orders, discover_signs
from grimp_ops.statistics.fd_discovery import discover_fds

logger = logging.getLogger(__name__)

# These bound the memory and the time of training. Lookups count every row.
MAX_SAMPLE_CELL_COUNT = 2_000_000
MAX_SAMPLE_ROW_COUNT = 60_000


@isolate_torch_state()
def train_model(
    graph: TableGraph,
    spec: Spec,
    directory: UPath | None = None,
    *,
    checkpoint_directory: UPath | None = None,
    report_progress: ProgressCallback | None = None,
    is_for_pipeline: bool = True,
    context_sources: Mapping[str, Sequence[str]] | None = None,
    regressor_names: Collection[str] = (),
) -> Model:
    """Train on a bounded sample of `graph`, count all its rows, and save the model to `directory` if it is given.

    A model for a pipeline gets its FDs from the detect step, and is calibrated so that it can abstain. Any other
    model discovers FDs here, and always predicts a value. `context_sources` has the last columns of `graph`, which
    are only inputs, each with the foreign key columns that select its value. Of those, `regressor_names` are neither
    group keys nor conditions of nulls: a run of nulls has one interpolated value, which would seem to explain it.
    """
    settings, device = spec.model, select_device(spec.model.device)
    network_class = NETWORK_REGISTRY.load_factory(settings.architecture)
    sample_row_count = min(MAX_SAMPLE_ROW_COUNT, MAX_SAMPLE_CELL_COUNT // len(graph.columns))
    matrix = convert_to_matrix(graph.edges.sample_rows(sample_row_count, settings.seed))
    matrix[[spec.key == (column.name,) for column in graph.columns]] = NO_NODE
    matrix, copy_counts = matrix[:, matrix.any(0)], np.ones(1, np.int64)
    if is_for_pipeline:
        matrix, copy_counts = merge_copied_rows(matrix)
    if network_class.uses_experts and not is_for_pipeline:
        graph = replace(graph, fds=[*graph.fds, *_discover_sample_fds(graph, matrix, spec)])
    holdout_fraction = max(network_class.holdout_fraction, HOLDOUT_FRACTION * is_for_pipeline)
    is_holdout = select_holdout_cells(matrix, holdout_fraction, settings.seed)
    is_holdout[len(matrix) - len(context_sources or ()) :] = False
    structure = build_model_structure(
        graph, matrix, is_holdout, spec, is_for_pipeline, context_sources, regressor_names
    )
    sample = None if directory is None else matrix
    store = NeighborCountStore.count_graph(
        graph, structure.encoders, structure.lookups, structure.formulas, directory, sample
    )

    network = create_network(structure)
    dataset, is_clustered, exact_lookups = _build_dataset(
        structure, store, matrix, copy_counts, is_holdout, network.slot_count, spec.fds
    )
    network.prepare_training(dataset.inputs, dataset.is_holdout, store.get_texts)
    losses = []
    if matrix.any():
        schedule = network.create_schedule(matrix.shape[1], settings.epochs)
        logger.info("Training on %d rows for up to %d steps, on %s", matrix.shape[1], schedule.step_count, device)
        network, dataset = network.to(device), dataset.to(device)
        losses = train_network(network, dataset, schedule, settings.seed, checkpoint_directory, report_progress)
        # A neighbor's interpolated value is computed from this row's cell, so its message would return that cell.
        if network.uses_experts and not regressor_names:
            convolution = fit_convolution(structure, network, dataset, schedule, matrix)
            structure = structure.model_copy(update={"convolution": convolution})
    network.prepare_inference()
    del dataset

    calibrations, missingness, scores = [Calibration()] * len(matrix), [MissingnessModel()] * len(matrix), []
    if is_for_pipeline:
        engine = InferenceEngine(structure, network, store)
        predictions = engine.predict_cells(matrix * ~is_holdout, is_holdout, matrix, store.get_texts, copy_counts)
        calibrations = _calibrate_columns(predictions, matrix, structure, exact_lookups)
        is_condition = np.array([column.name not in regressor_names for column in graph.columns])
        missingness = fit_missingness(matrix * is_condition[:, None], structure.encoders, is_clustered)
        scores = engine.score_columns(predictions, matrix, scores_lookups=True)
    numbers = {c.name: decode_numbers(ids) for c, ids in zip(graph.columns, matrix, strict=True) if c.is_continuous}
    record = ModelRecord(
        structure=structure,
        calibrations=calibrations,
        missingness=missingness,
        orders=tuple(discover_orders(numbers, graph.columns)) if matrix.any() else (),
        signs=tuple(discover_signs(numbers, graph.columns)),
        # No holdout cell can test the correction, so a calibrated model has none.
        null_slopes=fit_null_slopes(matrix, structure.encoders) if network.uses_experts and not is_for_pipeline else (),
    )
    summary = TrainingSummary(quality=compute_mean_quality(scores), loss_history=losses, columns=scores)
    model = Model(record, network, store, summary)
    if directory is not None:
        model.save_weights(directory)
    return model


def _discover_sample_fds(graph: TableGraph, matrix: NodeIds, spec: Spec) -> list[FD]:
    """Discovery compares cells only for equality, so it runs on their node ids."""
    arrays = [pa.array(ids.view(np.int64), mask=ids == NO_NODE) for ids in matrix]
    sample = pa.table(arrays, [column.name for column in graph.columns])
    return discover_fds(sample, graph.columns, spec, graph.edges.num_rows)


def build_model_structure(
    graph: TableGraph,
    matrix: NodeIds,
    is_holdout: BoolArray,
    spec: Spec,
    enforces_fds: bool,
    context_sources: Mapping[str, Sequence[str]] | None = None,
    regressor_names: Collection[str] = (),
) -> ModelStructure:
    """Fit the encoders, experts and features on the sample `matrix`.

    With `enforces_fds`, a network without experts still gets a lookup for each FD, which decoding enforces.
    """
    settings, network_class = spec.model, NETWORK_REGISTRY.load_factory(spec.model.architecture)
    limits = network_class.encoder_limits
    encoders = [
        ColumnEncoder.fit_column(ids, column, limits) for ids, column in zip(matrix, graph.columns, strict=True)
    ]
    fds = list(_index_fds(graph, encoders, spec))
    names, context_sources = [column.name for column in graph.columns], context_sources or {}
    pairs = [(names.index(label), names.index(name)) for label, sources in context_sources.items() for name in sources]
    derived_pairs = tuple(pair for pair in pairs if encoders[pair[1]].distinct_count)  # the key is always hidden
    context_count = len(context_sources) * network_class.masks_targets_jointly
    experts: list[list[Expert]] = [[] for _ in encoders]
    text_encoders, ridge = [], None
    additive_effects: tuple[AdditiveEffects, ...] = ()
    if network_class.uses_experts:
        context = FitContext(
            matrix,
            is_holdout,
            encoders,
            fds,
            experts,
            graph.edges.num_rows,
            settings.seed,
            len(names) - context_count,
            {*derived_pairs, *product(map(names.index, regressor_names), range(len(names)))},
        )
        for name in EXPERT_REGISTRY:
            for index, fitted in EXPERT_REGISTRY.load_factory(name).fit_experts(context).items():
                experts[index] = sorted([*experts[index], *fitted], key=lambda e: not isinstance(e, GroupLookup))
        text_encoders = list(TextEncoder.fit_encoders(matrix, encoders, graph.read_texts, settings.seed))
        ridge = RidgeEnsemble.fit_ensemble(matrix * ~is_holdout, encoders)
        additive_effects = tuple(AdditiveEffects.fit_models(matrix * ~is_holdout, encoders))
    elif enforces_fds:
        experts = [[*GroupLookup.build_fd_lookups(fds, index)] for index in range(len(encoders))]
    return ModelStructure(
        settings=settings,
        columns=graph.columns,
        encoders=encoders,
        experts=experts,
        text_encoders=text_encoders,
        ridge=ridge,
        additive_effects=additive_effects,
        context_count=context_count,
        derived_pairs=derived_pairs,
        fds=[(fd.left_indexes, fd.right_index) for fd in fds],
        formulas=calibrate_formulas(graph, matrix, spec) if network_class.uses_experts or enforces_fds else (),
    )


def _index_fds(graph: TableGraph, encoders: Sequence[ColumnEncoder], spec: Spec) -> Iterator[ColumnFD]:
    index_by_name = {column.name: i for i, column in enumerate(graph.columns) if encoders[i].distinct_count}
    for fd in graph.fds:
        if index_by_name.keys() >= {*fd.left, fd.right}:
            left = tuple(sorted(index_by_name[name] for name in fd.left))
            # A discovered FD with several columns or a measurement on its left side is often a coincidence.
            is_reliable = fd in spec.fds or (len(left) == 1 and not encoders[left[0]].scaler)
            yield ColumnFD(left, index_by_name[fd.right], overrides_missingness=is_reliable)


def _build_dataset(
    structure: ModelStructure,
    store: NeighborCountStore,
    matrix: NodeIds,
    copy_counts: IntArray,
    is_holdout: BoolArray,
    slot_count: int,
    declared_fds: Sequence[FD],
) -> tuple[TrainingDataset, Sequence[bool], Sequence[FloatArray]]:
    """Return the dataset, and for each column the results of `has_clustered_nulls` and `estimate_exact_lookups`."""
    shape = structure.target_count, matrix.shape[1]
    expert_features = torch.empty((*shape, len(ExpertFeature), slot_count), dtype=torch.float16)
    targets = np.zeros((*shape, len(Targets._fields)), np.float32)

    names, declared = [c.name for c in structure.columns], {(frozenset(fd.left), fd.right) for fd in declared_fds}

    def encode_column(index: int) -> tuple[bool, FloatArray]:
        if index >= structure.target_count:
            return False, np.zeros(0)
        ids, encoder, lookups = matrix[index], structure.encoders[index], structure.lookups[index]
        z_scores, weights = encoder.standardize_ids(ids), (ids != NO_NODE) & ~is_holdout[index]
        numbers = np.zeros(len(ids)) if z_scores is None else z_scores
        targets[index] = np.column_stack([*encoder.encode_labels(ids), numbers, weights])
        group_ids = compute_lookup_ids(lookups, matrix, len(ids))
        count_index = store.get_count_index(index, group_ids, encoder.class_ids)
        neighbors = count_index.compute_statistics(group_ids, (group_ids != NO_NODE) * copy_counts, ids, z_scores)
        rows = EncodedRows(matrix, structure.encoders, index, neighbors, is_training_sample=True)
        features, _ = run_experts(structure.experts[index], rows, slot_count, np.float32)
        expert_features[index] = torch.from_numpy(features).half().movedim(-1, 0)
        is_evidence = get_null_evidence_mask(lookups)
        left_sides = (frozenset(names[part.column_index] for part in lookup.group_key) for lookup in lookups)
        is_declared = np.array([(left, names[index]) in declared for left in left_sides], bool) & get_fd_mask(lookups)
        probabilities = estimate_exact_lookups(neighbors, ids != NO_NODE, is_declared) * is_evidence
        return has_clustered_nulls(neighbors, is_evidence, ids == NO_NODE, copy_counts), probabilities

    is_clustered, exact_lookups = zip(*map_in_threads(encode_column, range(len(matrix)), matrix.shape[1]), strict=True)
    inputs = NetworkInputs.encode_rows(structure, matrix, matrix, store.get_texts)
    dataset = TrainingDataset(
        inputs, torch.from_numpy(targets), expert_features, torch.from_numpy(is_holdout[: shape[0]])
    )
    return dataset, is_clustered, exact_lookups


def _calibrate_columns(
    predictions: RawPredictions, truth: NodeIds, structure: ModelStructure, exact_lookups: Sequence[FloatArray]
) -> list[Calibration]:
    outcomes = {
        index: compute_holdout_outcomes(
            raw, truth[index, rows], structure.columns[index], structure.encoders[index].scaler
        )
        for index, (rows, raw) in predictions.items()
    }
    return fit_calibrations(outcomes, exact_lookups)
