"""The sections of the spec, except those for endpoints and partitions."""

import codecs
import re
from datetime import date, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from grimp_ops.errors import suggest_name
from grimp_ops.spec.tolerance import ToleranceText

PIPELINE_NAME_PATTERN = r"^\w[\w.-]*$"
_PAPER_ARCHITECTURE_KEYS = ("features", "vectors", "convolution", "head", "attention", "loss")


class Section(BaseModel):
    """An immutable mapping that rejects unknown keys. Its errors omit the input, which may hold a password."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}.{suggest_name(str(key), cls.model_fields)}")
        return data


def format_validation_error(error: ValidationError) -> str:
    """Return every failure in `error` as `key.path: message`, on one line."""
    failures = []
    for failure in error.errors():
        key_path = ".".join(str(part) for part in failure["loc"] if not str(part).startswith("<"))
        message = failure["msg"].removeprefix("Value error, ")
        failures.append(f"{key_path}: {message}" if key_path else message)
    return "; ".join(failures)


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | date) else value


ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar)]
NullMeaning = Literal["auto", "missing", "not_applicable"]
ScalarValue = bool | int | float | str | datetime | date
ScalarValues = Annotated[tuple[ScalarValue, ...], BeforeValidator(_wrap_scalar)]


class Kind(StrEnum):
    NUMBER = "number"
    DATE = "date"
    TIMESTAMP = "timestamp"
    BOOLEAN = "boolean"
    CATEGORY = "category"
    CODE = "code"  # a numeric identifier: filled with an observed value, never with an average
    TEXT = "text"  # mostly unique values, such as names
    IGNORE = "ignore"  # passed through unchanged, and not a model input


class ColumnSpec(Section):
    kind: Kind | None = None
    min: float | datetime | date | None = None
    max: float | datetime | date | None = None
    allowed: ScalarValues | None = None
    pattern: str | None = None
    null_values: ScalarValues = ()
    date_format: str | None = None
    fill: bool = True
    repair: bool = True  # False trusts the column: it is never repaired, and it is evidence against the others
    null_means: NullMeaning | None = None  # None: the table's setting
    tolerance: ToleranceText | None = None

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        bounds: list[Any] = [self.min, self.max]
        if self.min is not None and type(self.min) is type(self.max) and bounds != sorted(bounds):
            raise ValueError("min is greater than max")
        return self


class FD(Section):
    """A functional dependency: rows with equal values in the `left` columns have equal values in `right`."""

    left: ColumnNames
    right: str

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        if not self.left:
            raise ValueError(f"the FD '{self}' lacks a column name")
        if self.right in self.left:
            raise ValueError(f"the FD '{self}' has {self.right!r} on both sides")
        return self

    def __str__(self) -> str:
        return f"{', '.join(self.left)} -> {self.right}"


def expand_fds(declared: Any) -> Any:
    """Expand "a, b -> c, d" and {left: [a, b], right: [c, d]} into one FD for each right-side column."""
    declared = _wrap_scalar(declared)
    if not isinstance(declared, list | tuple):
        return declared
    fds = []
    for fd in declared:
        if isinstance(fd, str):
            sides = [[name.strip() for name in side.split(",")] for side in fd.split("->")]
            if len(sides) != 2:
                raise ValueError(f"the FD {fd!r} is not of the form 'zip -> city, state'")
            if not all(map(all, sides)):
                raise ValueError(f"the FD {fd!r} lacks a column name")
            fd = {"left": sides[0], "right": sides[1]}
        if isinstance(fd, dict) and isinstance(fd.get("right"), list | tuple):
            fds += [fd | {"right": right} for right in fd["right"]]
        else:
            fds.append(fd)
    return fds


class FileSpec(Section):
    separator: str | None = Field(default=None, pattern=r"^[\t !#-~]$")
    encoding: str | None = None
    quotes: bool = True  # False reads a quote as an ordinary character
    decimal: Literal[".", ","] | None = None
    header_row: PositiveInt | Literal["none"] | None = None  # 1-based; "none": no header; None: detected
    sheet: str | None = None
    ragged_rows: Literal["refuse", "pad"] = "refuse"
    totals_row: Literal["refuse", "drop", "keep"] = "refuse"
    repeated_names: Literal["refuse", "number"] = "refuse"

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None


class DetectSpec(Section):
    """One switch for each detector."""

    rules: bool = True
    disguised_nulls: bool = True
    formats: bool = True
    typos: bool = True
    fds: bool = True
    discover_fds: bool = True
    conditional_rules: bool = True
    orders: bool = True
    swaps: bool = True
    unlikely_values: bool = True
    formulas: bool = True
    outliers: bool = True
    source: str | None = None  # the column that identifies each row's data source; None: detected


class ModelSpec(Section):
    architecture: Literal["default", "paper"] = "default"
    seed: NonNegativeInt = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    epochs: PositiveInt | None = None
    features: Literal["random", "subword", "embdi"] = "subword"
    vectors: str | None = None
    convolution: Literal["sage", "gcn", "none"] = "sage"
    head: Literal["attention", "linear", "single"] = "attention"
    attention: Literal["diagonal", "target", "weak_diagonal", "weak_diagonal_fd"] = "weak_diagonal_fd"
    loss: Literal["cross_entropy", "focal"] = "cross_entropy"

    @model_validator(mode="after")
    def _check_architecture(self) -> Self:
        for name in _PAPER_ARCHITECTURE_KEYS:
            if self.architecture != "paper" and getattr(self, name) != ModelSpec.model_fields[name].default:
                raise ValueError(f"{name!r} is an option of 'architecture: paper'")
        return self


class ReportSpec(Section):
    cell_values: bool = True


class RetrainSpec(Section):
    """The conditions under which a partitioned pipeline retrains. None disables a limit."""

    pinned: bool | str = False  # True pins the current model; a model id pins that model
    use: str | None = None  # the name of another pipeline in this workdir, whose latest model is used
    max_age_days: PositiveFloat | None = 30
    max_quality_drop: float | None = Field(default=0.05, ge=0, le=1)
    max_unseen: float | None = Field(default=0.2, ge=0, le=1)
    max_growth: PositiveFloat | None = 10
    history_partitions: PositiveInt = 90
    history_rows: PositiveInt = 2_000_000

    @field_validator("use")
    @classmethod
    def _check_pipeline_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(PIPELINE_NAME_PATTERN, name):
            raise ValueError(f"{name!r} is not the name of a pipeline")
        return name


class BatchGateSpec(Section):
    """Fixed limits of the batch gate. Where one is None, the limit follows from the accepted batches."""

    max_row_drop: float | None = Field(default=None, ge=0, le=1)  # a fraction of the expected row count
    max_row_growth: float | None = Field(default=None, ge=0)  # likewise: 1 allows twice the expected row count
    max_null_increase: float | None = Field(default=None, ge=0, le=1)  # a difference of null fractions
    max_scale_ratio: float | None = Field(default=None, gt=1)  # of the geometric mean, in either direction
    max_distance: float | None = Field(default=None, ge=0, le=1)  # between distributions
    max_unseen: float | None = Field(default=None, ge=0, le=1)  # a fraction of the cells
    ignore: ColumnNames = ()


class GatesSpec(Section):
    max_changed: float = Field(default=0.25, ge=0, le=1)
    min_quality: float | None = Field(default=None, ge=0, le=1)
    batch: BatchGateSpec | None = BatchGateSpec()  # None if the gate is disabled

    @field_validator("batch", mode="before")
    @classmethod
    def _expand_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value
