"""The `Expert` protocol and its registry."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, ValidationInfo

from grimp_ops.data.arrays import BoolArray, FloatArray
from grimp_ops.errors import GrimpError
from grimp_ops.graph.neighbor_counts import GroupKey, NeighborStatistics
from grimp_ops.graph.node_ids import NodeIds
from grimp_ops.model.encoding import ColumnEncoder, NumericScaler
from grimp_ops.registry import Registry

# Experts are fitted in this order, and each sees the earlier ones. Group lookups fill the remaining slots.
EXPERT_REGISTRY: Registry[type[Expert]] = Registry(
    {
        "linear": "grimp_ops.model.experts.linear:LinearExpert",
        "boosted_trees": "grimp_ops.model.experts.boosted_trees:BoostedTreesExpert",
        "group_lookup": "grimp_ops.model.experts.group_lookup:GroupLookup",
    }
)
GOLDEN_RATIO_FRACTION = 0.6180339887  # its multiples modulo 1 are evenly distributed


class ExpertFeature(IntEnum):
    """What the attention reads about one expert and one cell. The gates read the first GATE_FEATURE_COUNT."""

    INVERSE_SQRT_SUPPORT = 0
    PURITY = 1
    CONFIDENCE = 2
    LOG_PRECISION = 3
    IS_AVAILABLE = 4
    TRUE_VALUE_PROBABILITY = 5  # a label: only the loss reads it
    MEAN = 6  # standardized


GATE_FEATURE_COUNT = 5


@dataclass(frozen=True)
class ColumnFD:
    """A declared or discovered FD, by column index."""

    left_indexes: tuple[int, ...]
    right_index: int
    overrides_missingness: bool


@dataclass(frozen=True)
class FitContext:
    matrix: NodeIds  # columns x rows: the training sample
    is_holdout: BoolArray  # columns x rows
    encoders: Sequence[ColumnEncoder]
    fds: Sequence[ColumnFD]
    earlier_experts: Sequence[Sequence[Expert]]  # by column
    table_row_count: int
    seed: int
    target_count: int  # the later columns are context columns, which get no experts
    excluded_pairs: Collection[tuple[int, int]]  # a column, and a target that it must not be a group key for

    def is_excluded_key(self, key: GroupKey, target_index: int) -> bool:
        return any((part.column_index, target_index) in self.excluded_pairs for part in key)


@dataclass(frozen=True)
class EncodedRows:
    """The rows in which one column is predicted. An expert must not read the row `target_index` of `matrix`."""

    matrix: NodeIds  # columns x rows
    encoders: Sequence[ColumnEncoder]
    target_index: int
    neighbors: NeighborStatistics
    is_training_sample: bool  # `matrix` is `FitContext.matrix`, so an expert must skip the rows that it memorized


@dataclass(frozen=True)
class ExpertOutput:
    features: Mapping[ExpertFeature, NDArray]  # one entry for each row; an absent feature is zero
    formula: tuple[FloatArray, FloatArray] | None = (
        None  # z-scores that are also valid outside the training range, and errors
    )


class Expert(Protocol):
    """Implementations are subclasses of `Record`, which is how a saved model stores them."""

    @property
    def kind(self) -> str:
        """The name in EXPERT_REGISTRY. Declare it as a field with a default."""

    @classmethod
    def fit_experts(cls, context: FitContext) -> Mapping[int, Sequence[Self]]:
        """Return experts by the index of their target column."""

    def predict_column(self, rows: EncodedRows, expert_index: int) -> ExpertOutput:
        """`expert_index` is this expert's index among the experts of its column."""

    def describe_evidence(self, column_names: Sequence[str]) -> str:
        """Return the phrase for this expert in the ledger and in the report."""


def _import_expert(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, dict):
        return value
    if value["kind"] not in EXPERT_REGISTRY:
        raise GrimpError(f"The model has an expert of the kind {value['kind']!r}, which is not registered.")
    return TypeAdapter(EXPERT_REGISTRY.load_factory(value["kind"])).validate_python(value, context=info.context)


def _export_expert(expert: Any, info: SerializationInfo) -> Any:
    return expert.model_dump(mode="json", context=info.context)


StoredExpert = Annotated[Expert, PlainValidator(_import_expert), PlainSerializer(_export_expert)]


def build_estimate_features(
    z_scores: FloatArray, errors: FloatArray, scaler: NumericScaler
) -> dict[ExpertFeature, NDArray]:
    """Return the features of a numeric estimate. `errors` is standardized, and infinite where there is no estimate."""
    return {
        ExpertFeature.LOG_PRECISION: compute_log_precision(errors),
        ExpertFeature.IS_AVAILABLE: np.isfinite(errors),
        ExpertFeature.MEAN: scaler.clip_z_scores(z_scores) * np.isfinite(errors),
    }


def compute_log_precision(errors: FloatArray) -> FloatArray:
    """Map standardized errors from infinity to zero onto the range from -0.2 to 1.5."""
    return -np.log(np.minimum(errors, 2) + 0.01) / 3


def run_experts(
    experts: Sequence[Expert], rows: EncodedRows, slot_count: int, dtype: type = np.float64
) -> tuple[NDArray, list[ExpertOutput]]:
    """Return the experts' features with the shape features x `slot_count` x rows, and their outputs."""
    outputs = [expert.predict_column(rows, index) for index, expert in enumerate(experts)]
    features: NDArray = np.zeros((len(ExpertFeature), slot_count, rows.matrix.shape[1]), dtype)
    for expert_index, output in enumerate(outputs):
        for feature, values in output.features.items():
            features[feature, expert_index] = values
    return features, outputs
