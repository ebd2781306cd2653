"""A trained model, which predicts cells in any table that has its columns, and its saved form."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy
import torch
from upath import UPath

from grimp_ops.data.arrays import BoolArray, IntArray, compute_null_mask, to_text
from grimp_ops.data.threads import map_in_threads
from grimp_ops.errors import GrimpError, InputError
from grimp_ops.graph.node_ids import NO_NODE, NodeIds
from grimp_ops.graph.table_graph import TableGraph, convert_to_matrix, encode_edges
from grimp_ops.model.base import ColumnScore, Prediction, Predictor, Record, TrainingSummary
from grimp_ops.model.calibration import Calibration
from grimp_ops.model.experts.group_lookup import NeighborCountStore
from grimp_ops.model.formatting import PredictionFormatter
from grimp_ops.model.formula_completion import complete_formulas
from grimp_ops.model.inference import HOLDOUT_FRACTION, InferenceEngine, select_holdout_cells
from grimp_ops.model.migration import migrate_model, migrate_weight_names
from grimp_ops.model.missingness import MissingnessModel
from grimp_ops.model.networks.base import ModelStructure, Network, create_network, select_device
from grimp_ops.model.networks.features import TextLookup
from grimp_ops.model.runtime import isolate_torch_state
from grimp_ops.model.selection_bias import correct_prediction
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec.tolerance import Tolerance
from grimp_ops.statistics.column_orders import ColumnOrder, ColumnSign
from grimp_ops.storage.migrations import FORMAT_VERSION, migrate_fields

_MODEL_FILE, _WEIGHTS_FILE = "model.json", "weights.safetensors"
_WEIGHT_PREFIX = "network."
_NO_TOLERANCES: Mapping[str, Tolerance] = {}
_MIN_ROWS_PER_VALUE = 20  # heuristic: a column with fewer, such as an order number, always has new values


class ModelRecord(Record):
    """The content of `model.json`. Its arrays are in `weights.safetensors`, beside the network's weights."""

    structure: ModelStructure
    calibrations: list[Calibration]  # by column
    missingness: list[MissingnessModel]  # by column
    orders: tuple[ColumnOrder, ...] = ()  # format 1 has no orders and no signs
    signs: tuple[ColumnSign, ...] = ()
    null_slopes: tuple[float, ...] = ()  # by column, or empty; see `fit_null_slopes`


class Model(Predictor):
    def __init__(
        self, record: ModelRecord, network: Network, count_store: NeighborCountStore, summary: TrainingSummary
    ) -> None:
        self._record, self._network, self._count_store = record, network, count_store
        self.structure, self.orders, self.signs = record.structure, record.orders, record.signs
        self.summary = summary

    @property
    def columns(self) -> list[ColumnProfile]:
        return self.structure.columns

    def predict_null_cells(
        self,
        table: pa.Table,
        column_names: Collection[str],
        is_detailed: bool = True,
        tolerances: Mapping[str, Tolerance] = _NO_TOLERANCES,
    ) -> dict[str, Prediction]:
        """Predict the null cells of the columns `names`. See `predict_cells`."""
        masks = {
            column.name: compute_null_mask(table[column.name]) for column in self.columns if column.name in column_names
        }
        return self.predict_cells(table, masks, is_detailed=is_detailed, tolerances=tolerances)

    def predict_cells(
        self,
        table: pa.Table,
        cell_masks: Mapping[str, BoolArray],
        *,
        is_counted: bool = True,
        is_detailed: bool = True,
        tolerances: Mapping[str, Tolerance] = _NO_TOLERANCES,
    ) -> dict[str, Prediction]:
        """Hide the cells that `cell_masks` marks, and predict them. A column without training values has no entry.

        `is_counted` says that the model's counts include `table`, so a hidden value is subtracted from them.
        Without `is_detailed`, predictions are uncalibrated, and have no intervals, true nulls or evidence.
        They then take each cell for a real null, and are corrected for its column's selection bias.
        `tolerances` has, by column name, the distance within which a number or a date counts as right.
        """
        is_target = np.stack([cell_masks.get(column.name, np.zeros(len(table), bool)) for column in self.columns])
        rows = np.flatnonzero(is_target.any(0))
        table, is_target = table.select([column.name for column in self.columns]).take(rows), is_target[:, rows]
        truth = self._encode_table(table)
        matrix = truth * ~is_target
        counted = truth if is_counted else matrix
        with isolate_torch_state():
            get_texts = self._build_text_lookup(table, truth)
            raw_predictions = self._engine.predict_cells(matrix, is_target, counted, get_texts)

        def format_column(index: int) -> tuple[str, Prediction]:
            name, (cells, raw) = self.columns[index].name, raw_predictions[index]
            formatter = PredictionFormatter(self.structure, self._count_store, index, table.schema.field(name).type)
            if not is_detailed:
                if (slopes := self._record.null_slopes) and slopes[index]:
                    raw = correct_prediction(raw, self.structure.encoders[index], slopes[index])
                return name, formatter.format_values(cells, raw)
            tolerance = tolerances.get(name, Tolerance())
            prediction = formatter.format_prediction(cells, raw, self._record.calibrations[index], tolerance)
            return name, formatter.mark_true_nulls(prediction, raw, matrix[:, cells], self._record.missingness)

        predictions = dict(map_in_threads(format_column, raw_predictions, len(table)))
        predictions = complete_formulas(predictions, self._engine.formula_solver, matrix, counted, table.schema)
        return {name: replace(prediction, rows=rows[prediction.rows]) for name, prediction in predictions.items()}

    @isolate_torch_state()
    def score_holdout(self, table: pa.Table, is_counted: bool = False) -> list[ColumnScore]:
        """Hide some non-null cells of `table` and score their predictions, as in `summary.columns`.

        Pass true if the model's counts include `table`, so that a hidden value is subtracted from them.
        """
        truth = self._encode_table(table)
        is_holdout = select_holdout_cells(truth, HOLDOUT_FRACTION, self.structure.settings.seed)
        matrix, get_texts = truth * ~is_holdout, self._build_text_lookup(table, truth)
        predictions = self._engine.predict_cells(matrix, is_holdout, truth if is_counted else matrix, get_texts)
        return self._engine.score_columns(predictions, truth, scores_lookups=False)

    def compute_unseen_fraction(self, table: pa.Table) -> float:
        """Return the fraction of the cells of low-cardinality categorical columns whose value was never counted."""
        unseen_count = cell_count = 0
        for index, (ids, encoder) in enumerate(zip(self._encode_table(table), self.structure.encoders, strict=True)):
            if not encoder.scaler and 0 < encoder.distinct_count <= encoder.observed_count / _MIN_ROWS_PER_VALUE:
                texts = self._count_store.get_texts(index, ids[ids != NO_NODE])
                unseen_count, cell_count = unseen_count + texts.null_count, cell_count + len(texts)
        return unseen_count / max(cell_count, 1)

    def write_counts(self, graph: TableGraph, directory: UPath) -> None:
        """Write the counts of the rows of `graph` to `directory`, which `load` can add to the model's own."""
        NeighborCountStore.count_graph(
            graph, self.structure.encoders, self.structure.lookups, self.structure.formulas, directory
        )

    def save(self, directory: UPath) -> None:
        self._count_store.save_counts(directory)
        self.save_weights(directory)

    def save_weights(self, directory: UPath) -> None:
        """Write all files except the counts."""
        arrays: dict[str, np.ndarray] = {}
        fields = {"format_version": FORMAT_VERSION} | self._record.model_dump(mode="json", context=arrays)
        for name, tensor in self._network.state_dict().items():
            arrays[_WEIGHT_PREFIX + name] = tensor.cpu().contiguous().numpy()
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _WEIGHTS_FILE).write_bytes(safetensors.numpy.save(arrays))
        self.summary.save(directory)
        (directory / _MODEL_FILE).write_text(json.dumps(fields), encoding="utf-8")

    @classmethod
    @isolate_torch_state()
    def load(cls, directory: UPath, count_directories: Sequence[UPath] = (), in_memory: bool = False) -> Self:
        """Add the counts in `count_directories` to the model's own. They are read on demand, unless `in_memory`."""
        if not (directory / _MODEL_FILE).exists():
            raise InputError(f"There is no saved model in {directory}.")
        fields = json.loads((directory / _MODEL_FILE).read_bytes())
        try:
            fields = migrate_fields(fields, f"The model in {directory}", migrate_model)
        except GrimpError as error:  # the caller chose `directory`, so a later format is invalid input
            raise InputError(str(error)) from None
        arrays = safetensors.numpy.load((directory / _WEIGHTS_FILE).read_bytes())
        record = ModelRecord.model_validate(fields, context=arrays)
        weights = {
            name.removeprefix(_WEIGHT_PREFIX): torch.tensor(array)
            for name, array in arrays.items()
            if name.startswith(_WEIGHT_PREFIX)
        }
        network = create_network(record.structure)
        network.load_state_dict(migrate_weight_names(weights))
        # A model that was trained on a GPU must also run on a worker without one.
        network.to(select_device("cpu" if record.structure.settings.device == "cpu" else "auto"))
        store = NeighborCountStore.open_directories(
            [directory, *count_directories], len(record.structure.columns), record.structure.formulas
        )
        return cls(record, network, store.read_into_memory() if in_memory else store, TrainingSummary.load(directory))

    @cached_property
    def _engine(self) -> InferenceEngine:
        return InferenceEngine(self.structure, self._network, self._count_store)

    def _encode_table(self, table: pa.Table) -> NodeIds:
        return convert_to_matrix(encode_edges(table, self.columns)) * self.structure.is_trained[:, None]

    def _build_text_lookup(self, table: pa.Table, matrix: NodeIds) -> TextLookup:
        """Look texts up in `table`, which may have new values, and then in the count store."""

        @cache
        def index_first_rows(column_index: int) -> tuple[pd.Index, IntArray]:
            first_rows = np.flatnonzero(~pd.Index(matrix[column_index]).duplicated())
            return pd.Index(matrix[column_index][first_rows]), first_rows

        def get_texts(column_index: int, ids: NodeIds) -> pa.Array:
            table_ids, first_rows = index_first_rows(column_index)
            indexes = table_ids.get_indexer(ids)
            rows = pa.array(first_rows[indexes], mask=indexes < 0)
            texts, absent_ids = to_text(table[self.columns[column_index].name].take(rows)), ids * (indexes < 0)
            return (
                pc.coalesce(texts, self._count_store.get_texts(column_index, absent_ids)) if absent_ids.any() else texts
            )

        return get_texts
