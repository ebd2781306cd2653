"""The model's results, and the types that its modules share. This module does not import torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Protocol, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo
from upath import UPath

from grimp_ops.data.arrays import BoolArray, FloatArray, IntArray
from grimp_ops.model.migration import migrate_summary
from grimp_ops.storage.migrations import FORMAT_VERSION, migrate_fields

CANDIDATE_COUNT = 5  # values in the distribution of a prediction
INTERVAL_COVERAGE = 0.9  # the probability that a prediction interval contains the true value

_SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class Prediction:
    """The predictions for some cells of one column. Values are text, in the column's format."""

    rows: IntArray  # indexes in the table that was passed
    value: pa.Array  # the best fill; for a number, the one with the least expected error
    value_confidence: FloatArray  # the calibrated probability that `value` is right, or NaN if it is unknown
    candidates: pa.Array  # lists of CANDIDATE_COUNT values, the most probable first, padded with null
    probabilities: FloatArray  # cells x CANDIDATE_COUNT: the calibrated probability that a candidate is exactly right
    lower: FloatArray  # the prediction interval of a number or a date, or NaN
    upper: FloatArray
    is_determined: BoolArray  # an FD or an exact formula gives the value
    is_true_null: BoolArray  # the rest of the row predicts that the cell is null
    is_optional: BoolArray  # the column looks optional, so the null may be the true value
    evidence: pa.Array  # for the value
    null_evidence: pa.Array  # for `is_true_null` or `is_optional`

    @property
    def confidence(self) -> FloatArray:
        return self.probabilities[:, 0]

    def select_cells(self, cell_indexes: IntArray) -> Self:
        arrays = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(a.take(cell_indexes) if isinstance(a, pa.Array) else a[cell_indexes] for a in arrays))


class Predictor(Protocol):
    def predict_cells(self, table: pa.Table, cell_masks: Mapping[str, BoolArray]) -> dict[str, Prediction]:
        """Hide the cells that `cell_masks` marks, by column name, and predict them from the other cells."""


class Record(BaseModel):
    """A part of a saved model. Field names are stored keys, so a rename needs an entry in `migration.py`."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


def _export_array(array: np.ndarray, info: SerializationInfo) -> str:
    array_by_name: Any = info.context
    name = f"array.{len(array_by_name)}"
    array_by_name[name] = np.ascontiguousarray(array)
    return name


def _import_array(value: np.ndarray | str, info: ValidationInfo) -> np.ndarray:
    array_by_name: Any = info.context
    return array_by_name[value] if isinstance(value, str) else value


# A record's JSON holds the name of the array. The array itself is in the dictionary that is pydantic's context.
StoredArray = Annotated[np.ndarray, PlainValidator(_import_array), PlainSerializer(_export_array)]


class ColumnScore(Record):
    """The quality of the predictions for a column's holdout cells."""

    name: str
    metric: Literal["accuracy", "nrmse"]
    score: float
    baseline: float  # the score of the mode or the mean
    lookup: float | None  # the score of the best GROUP BY on one column
    holdout_count: int
    attention_weights: dict[str, float]  # the mean attention weight of each source of evidence

    @property
    def quality(self) -> float:
        return self.score if self.metric == "accuracy" else max(1 - self.score, 0)


class TrainingSummary(Record):
    """The content of `summary.json`."""

    quality: float = 0
    loss_history: list[float] = []
    columns: list[ColumnScore] = []

    def save(self, directory: UPath) -> None:
        content = {"format_version": FORMAT_VERSION} | self.model_dump(mode="json", by_alias=True)
        (directory / _SUMMARY_FILE).write_text(json.dumps(content), encoding="utf-8")

    @classmethod
    def load(cls, directory: UPath) -> Self:
        content = {"format_version": 1} | json.loads((directory / _SUMMARY_FILE).read_bytes())
        return cls.model_validate(migrate_fields(content, _SUMMARY_FILE, migrate_summary))


def compute_mean_quality(scores: list[ColumnScore]) -> float:
    """Return the mean over columns of the accuracy, or of one minus the NRMSE. The result is from 0 to 1."""
    return sum(score.quality for score in scores) / max(len(scores), 1)
