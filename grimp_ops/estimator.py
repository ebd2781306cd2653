"""`GrimpImputer`: the model as a scikit-learn transformer."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import BaseModel
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from upath import UPath

from grimp_ops.data.arrays import compute_null_mask
from grimp_ops.data.memory_tables import (
    build_table_type_error,
    convert_like,
    convert_to_arrow,
    convert_to_class,
    is_polars_frame,
)
from grimp_ops.data.shards import Shards, read_parquet, write_parquet
from grimp_ops.errors import InputError, suggest_name
from grimp_ops.graph.table_graph import TableGraph
from grimp_ops.impute import fill_all_cells
from grimp_ops.model import Model, train_model
from grimp_ops.profile.inference import infer_profiles, sample_nonempty_rows
from grimp_ops.spec import Spec
from grimp_ops.storage.migrations import FORMAT_VERSION, migrate_fields, rename_keys

RECORD_FILE_NAME, SCHEMA_FILE_NAME = "imputer.json", "schema.parquet"


class ImputerRecord(BaseModel, extra="forbid"):
    """The content of `imputer.json`."""

    format_version: int = FORMAT_VERSION
    parameters: dict[str, Any]
    has_feature_names: bool


class GrimpImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fills every missing cell of a pandas or Polars frame or an array, and changes no other cell.

    The parameters are the spec's keys of the same names. The output for a row does not depend on the other rows
    that are passed to `transform`.
    """

    def __init__(
        self,
        fds: Sequence[Any] | str | None = None,
        *,
        key: Sequence[str] | str | None = None,
        columns: Mapping[str, Any] | None = None,
        model: Any = None,
        formulas: Sequence[str] | str | None = None,
    ) -> None:
        self.fds = fds
        self.key = key
        self.columns = columns
        self.model = model
        self.formulas = formulas

    def fit(self, X: Any, y: Any = None) -> Self:
        spec, table = self._build_spec(), convert_to_arrow(_convert_to_frame(X, min_array_row_count=1))
        spec.check_columns(table.column_names)
        columns = infer_profiles(sample_nonempty_rows(Shards([table])), spec)
        model = train_model(TableGraph.from_table(table, columns, spec.fds), spec, is_for_pipeline=False)
        has_feature_names = _is_frame(X) and all(isinstance(label, str) for label in X.columns)
        self._set_fitted_state(model, table.schema.remove_metadata(), has_feature_names)
        return self

    def transform(self, X: Any) -> Any:
        """Return `X` with its missing cells filled.

        A DataFrame's columns are matched by name. If they are the fitted columns in another order, the output has
        the order of `get_feature_names_out`, on which `set_output` and the next step of a pipeline rely.
        """
        check_is_fitted(self)
        frame, fitted_names = _convert_to_frame(X), self.schema_.names
        if not _is_frame(X):
            if frame.shape[1] != self.n_features_in_:
                raise InputError(
                    f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
            frame.columns = fitted_names
        table = convert_to_arrow(frame)
        names = table.column_names
        if missing_names := [name for name in fitted_names if name not in names]:
            suggestion = suggest_name(missing_names[0], names)
            raise InputError(f"The fitted column {missing_names[0]!r} is missing.{suggestion}")
        frame, table = self._cast_empty_columns(frame, table)
        filled = convert_like(fill_all_cells(table, self.model_, self._build_spec()), frame)
        if names != fitted_names and len(names) == len(fitted_names):
            filled = (filled if is_polars_frame(filled) else filled.iloc)[:, list(map(names.index, fitted_names))]
        return filled if _is_frame(X) else filled.to_numpy()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fitted model into the directory `folder`. The files hold cell values."""
        check_is_fitted(self)
        directory = UPath(folder)
        parameters = self._build_spec().model_dump(mode="json", include=set(self.get_params()), exclude_defaults=True)
        record = ImputerRecord(parameters=parameters, has_feature_names=hasattr(self, "feature_names_in_"))
        self.model_.save(directory)
        write_parquet(self.schema_.empty_table(), directory / SCHEMA_FILE_NAME)
        (directory / RECORD_FILE_NAME).write_text(record.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Read a fitted model from the directory `folder`."""
        directory = UPath(folder)
        model, record = Model.load(directory, in_memory=True), _read_record(directory / RECORD_FILE_NAME)
        imputer = cls(**record.parameters)
        imputer._set_fitted_state(model, read_parquet(directory / SCHEMA_FILE_NAME).schema, record.has_feature_names)
        return imputer

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _build_spec(self) -> Spec:
        parameters = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        return Spec(fill="all", **parameters)

    def _set_fitted_state(self, model: Model, schema: pa.Schema, has_feature_names: bool) -> None:
        self.model_, self.schema_, self.n_features_in_ = model, schema, len(schema)
        if has_feature_names:
            self.feature_names_in_ = np.array(schema.names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_

    def _cast_empty_columns(self, frame: Any, table: pa.Table) -> tuple[Any, pa.Table]:
        """Give each column without a value the type that it had in `fit`, since pandas cannot infer one."""
        frame = frame if is_polars_frame(frame) else frame.copy(deep=False)
        for index, field in enumerate(table.schema):
            fitted_type = self.schema_.field(field.name).type if field.name in self.schema_.names else field.type
            is_default_type = pa.types.is_null(field.type) or field.type == pa.float64()
            if is_default_type and fitted_type != field.type and compute_null_mask(table[index]).all():
                nulls = pa.nulls(len(table), fitted_type)
                table = table.set_column(index, field.name, nulls)
                if is_polars_frame(frame):
                    frame = frame.with_columns(convert_to_class(table.select([index]), frame))
                    continue
                is_integer = pa.types.is_integer(fitted_type)
                frame.isetitem(index, pd.array(nulls.to_pylist(), "Int64") if is_integer else nulls.to_pandas().array)
        return frame, table


def _read_record(path: UPath) -> ImputerRecord:
    fields = {"format_version": 1} | json.loads(path.read_bytes())  # format 1 has no version key
    fields = migrate_fields(fields, str(path), lambda fields: rename_keys(fields, {"named": "has_feature_names"}))
    return ImputerRecord.model_validate(fields)


def _is_frame(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) or is_polars_frame(X)


def _convert_to_frame(X: Any, min_array_row_count: int = 0) -> Any:
    """Validate an array with scikit-learn's messages. Its `check_array` would quote cell values in them."""
    if _is_frame(X):
        return X
    if issparse(X):
        raise InputError("GrimpImputer does not support sparse input. Convert X with X.toarray().")
    array = np.asarray(X)
    if array.ndim == 0:
        raise build_table_type_error(X, "X", " or a two-dimensional array")
    if array.ndim != 2:
        raise InputError("GrimpImputer takes a DataFrame or a two-dimensional array. Reshape your data.")
    if array.dtype.kind == "c":
        raise InputError("Complex data not supported.")
    if array.shape[0] < min_array_row_count or not array.shape[1]:
        axis_name = "sample" if array.shape[1] else "feature"
        raise InputError(f"Found array with 0 {axis_name}(s) (shape={array.shape}) while a minimum of 1 is required.")
    return pd.DataFrame(X if isinstance(X, list | tuple) else array)  # NumPy makes a list of mixed types text
