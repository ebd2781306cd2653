"""The stored state of the fitted detectors, which suffices to detect the issues of any one shard."""

import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, JsonValue, TypeAdapter
from upath import UPath

from grimp_ops.data.schemas import IssueReason
from grimp_ops.data.shards import read_parquet, write_parquet
from grimp_ops.data.threads import map_in_threads
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import FD
from grimp_ops.spec.formulas import quote_name
from grimp_ops.statistics.formulas import FittedFormula
from grimp_ops.storage.migrations import FORMAT_VERSION, Fields, migrate_fields, rename_keys

STATE_FILE_NAME = "findings.json"
# Format 1 has one record of `habits` for each column. These are its keys, by the detector that now stores them.
_FORMAT1_COLUMN_KEYS = {
    "disguised_nulls": {"null_words": "tokens", "null_numbers": "sentinels"},
    "outliers": {"span": "inlier_range", "fences": "fences"},
    "formats": {
        "own_words": "frequent_tokens",
        "percent": "percent_scale",
        "unit": "unit",
        "date_formats": "date_formats",
    },
}
_FORMAT1_FD_KEYS = {"declared": "is_declared", "source": "source_column_name"}
_FORMAT1_FD_KEYS |= {"violations": "violation_count", "exceptions": "exception_count"}
_FORMAT1_PAIR_COLUMNS = {"rows": "row_count", "wrong": "error_probability"}
_FORMAT1_PAIR_COLUMNS |= {"rival": "replacement_index", "sure": "replacement_probability"}
_FORMAT1_RELATIVE_ERROR = 1e-7

_get_type_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Record(BaseModel, frozen=True, extra="forbid"):
    """The base class of stored detector state. Field names are stored keys."""


class MeasuredFD(Record, frozen=True):
    fd: FD
    is_declared: bool
    holds: bool
    strength: float  # mu+
    violation_count: int  # rows outside their group's majority
    exception_count: int = 0  # violations that are probably valid, or undecided
    source_column_name: str | None = None  # the column by whose values the rows are weighted
    source_accuracies: dict[str, float] = {}  # by value of that column
    trust: float = 1.0  # the probability that the FD is a constraint, which multiplies the confidence of its issues
    error_rate: float = 0.0  # the fraction of the rows in groups of several rows that have an error
    error_odds: dict[str, float] = {}  # by column name: the prior odds that a violation is an error in that column
    conditions: tuple[str, ...] = ()  # of a conditional rule: the only values of the left side for which it holds
    is_noisy: bool = False  # it holds only by a vote, so the model and validation do not use it unless it is declared


class MeasuredFormula(FittedFormula, frozen=True):
    """A formula with a model of its violations. Field names are stored keys."""

    exception_prior: float = 0.0  # the probability that a violation is valid
    error_priors: tuple[float, ...] = ()  # by `column_names`: the probability that it is an error in that column
    frequent_differences: tuple[float, ...] = ()  # valid deviations, such as a fee
    frequent_ratios: tuple[float, ...] = ()  # valid deviations, such as a discount
    resolutions: tuple[float, ...] = ()  # by `column_names`: the step of nearly all values
    has_rounded_inputs: bool = False  # their rounding explains most violations, which are then valid


class DetectionRecord(Record, frozen=True):
    row_count: int
    columns: list[ColumnProfile]
    unique_column_names: list[str]  # key candidates, which are unique in the sample
    detector_states: dict[str, JsonValue] = {}  # by name in DETECTOR_REGISTRY


class DetectionState:
    """A DetectionRecord with the detectors' Parquet tables, which are read on first use."""

    def __init__(self, record: DetectionRecord, read_table: Callable[[str], pa.Table] | None = None) -> None:
        self.record, self.columns = record, record.columns
        self.column_by_name = {column.name: column for column in record.columns}
        self._read_table = read_table
        self._tables: dict[str, pa.Table] = {}
        self._cache: dict[tuple[str, str], Any] = {}

    @classmethod
    def load(cls, directory: UPath) -> Self:
        fields = json.loads((directory / STATE_FILE_NAME).read_bytes())
        fields = rename_keys(fields, {"version": "format_version"})  # Format 1 has the shorter key.
        read_table = _read_format1_table if fields["format_version"] == 1 else _read_table
        record = DetectionRecord.model_validate(migrate_fields(fields, str(directory), _migrate_format1))
        return cls(record, partial(read_table, directory))

    def save(self, directory: UPath) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        tables = {directory / f"{name}.parquet": table.combine_chunks() for name, table in self._tables.items()}
        map_in_threads(lambda path: write_parquet(tables[path], path), tables, self.record.row_count)
        fields = {"format_version": FORMAT_VERSION} | self.record.model_dump(mode="json")
        (directory / STATE_FILE_NAME).write_text(json.dumps(fields, indent=1), encoding="utf-8")

    @property
    def dependencies(self) -> list[MeasuredFD]:
        """The FDs and the conditional rules."""
        return self.get_detector_state("fds", list[MeasuredFD])

    @property
    def fds(self) -> list[MeasuredFD]:
        return [measured for measured in self.dependencies if not measured.conditions]

    @property
    def holding_fds(self) -> list[FD]:
        return [one.fd for one in self.fds if one.holds and (one.is_declared or not one.is_noisy)]

    @property
    def formulas(self) -> list[MeasuredFormula]:
        return self.get_detector_state("formulas", list[MeasuredFormula])

    def set_detector_state[State](self, name: str, state_type: type[State], state: State) -> None:
        self.record.detector_states[name] = _get_type_adapter(state_type).dump_python(state, mode="json")

    def get_detector_state[State](self, name: str, state_type: type[State]) -> State:
        stored = self.record.detector_states[name]
        return self.get_or_create(("state", name), lambda: _get_type_adapter(state_type).validate_python(stored))

    def set_table(self, name: str, table: pa.Table) -> None:
        self._tables[name] = table

    def get_table(self, name: str) -> pa.Table:
        if name not in self._tables and self._read_table:
            self._tables[name] = self._read_table(name)
        return self._tables[name]

    def get_or_create[Value](self, key: tuple[str, str], create_value: Callable[[], Value]) -> Value:
        """Cache a value that is derived from this state, for all shards."""
        if key not in self._cache:
            self._cache[key] = create_value()
        return self._cache[key]


def _read_table(directory: UPath, name: str) -> pa.Table:
    return read_parquet(directory / f"{name}.parquet")


def _migrate_format1(fields: Fields) -> Fields:
    by_column = fields.pop("habits")
    states: Fields = {
        detector_name: {name: {new: stored[old] for old, new in keys.items()} for name, stored in by_column.items()}
        for detector_name, keys in _FORMAT1_COLUMN_KEYS.items()
    }
    states |= {"rules": None, "typos": None, "variants": [name for name in by_column if by_column[name]["trimmed"]]}
    states["fds"] = [rename_keys(fd, _FORMAT1_FD_KEYS) for fd in fields.pop("fds")]
    states["formulas"] = [_migrate_formula(formula) for formula in fields.pop("formulas")]
    return rename_keys(fields, {"rows": "row_count", "unique": "unique_column_names"}) | {"detector_states": states}


def _migrate_formula(fields: Fields) -> Fields:
    """Convert a sum or a product of format 1."""
    terms = f" {fields['operator']} ".join(map(quote_name, fields["terms"]))
    return {
        "formula": f"{quote_name(fields['result'])} = {terms}",
        "strength": fields["strength"],
        "radius": fields["tolerance"],
        "relative_error": _FORMAT1_RELATIVE_ERROR,
        "error_priors": fields["blame"],
        "frequent_differences": fields["usual_gaps"],
        "frequent_ratios": fields["usual_ratios"],
    }


def _read_format1_table(directory: UPath, name: str) -> pa.Table:
    if reason := {"variants": IssueReason.VARIANT, "typos": IssueReason.TYPO}.get(name):
        return _read_table(directory, "lexicon").filter(pc.field("reason") == reason)
    return _read_table(directory, name).rename_columns(_FORMAT1_PAIR_COLUMNS)
