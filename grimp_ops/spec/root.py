"""The root of the spec: one validated model for YAML and for Python, and its split into one-table specs."""

import os
import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from pydantic import BeforeValidator, Field, PositiveInt, ValidationError

from grimp_ops.errors import InputError, suggest_name
from grimp_ops.spec.endpoints import Database, Endpoint, LakehouseEndpoint, Location, PublishSpec
from grimp_ops.spec.foreign_keys import (
    ForeignKeys,
    find_table_name,
    list_constraint_names,
    quote_aggregates,
    rename_constraint,
)
from grimp_ops.spec.formulas import Formula, Formulas
from grimp_ops.spec.partitions import PartitionSpec
from grimp_ops.spec.sections import (
    FD,
    PIPELINE_NAME_PATTERN,
    ColumnNames,
    ColumnSpec,
    DetectSpec,
    FileSpec,
    GatesSpec,
    ModelSpec,
    NullMeaning,
    ReportSpec,
    RetrainSpec,
    Section,
    expand_fds,
    format_validation_error,
)

_PATH_KEYS = ("source", "target", "workdir", "expectations", "source_expectations", "decisions")

_ROOT_KEYS = ("name", "workdir", "tables", "foreign_keys")
_MERGED_SECTIONS = ("file", "detect", "model", "gates", "publish", "retrain", "report")


class Spec(Section):
    name: str = Field("table", pattern=PIPELINE_NAME_PATTERN)
    source: Endpoint | None = None
    target: Endpoint | None = None
    workdir: Location = ".grimp"
    decisions: Endpoint | None = None  # None: beside the target
    storage_options: dict[str, Any] = Field({}, repr=False)
    key: ColumnNames = ()
    fds: Annotated[tuple[FD, ...], BeforeValidator(expand_fds)] = ()
    formulas: Formulas = ()
    fill: Literal["confident", "estimates", "all"] = "confident"
    min_confidence: float = Field(0.95, ge=0, le=1)
    null_means: NullMeaning = "auto"
    expectations: Location | None = None
    source_expectations: Location | None = None
    columns: dict[str, ColumnSpec] = Field({})
    shard_rows: PositiveInt = 250_000
    file: FileSpec = FileSpec()
    detect: DetectSpec = DetectSpec()
    model: ModelSpec = ModelSpec()
    gates: GatesSpec = GatesSpec()
    publish: PublishSpec = PublishSpec()
    partition: PartitionSpec | None = None
    retrain: RetrainSpec = RetrainSpec()
    report: ReportSpec = ReportSpec()
    tables: dict[str, dict[str, Any]] = Field({}, repr=False)  # the keys of each entry, which may hold a password
    foreign_keys: ForeignKeys = ()

    def __init__(self, **keys: Any) -> None:
        try:
            super().__init__(**(_quote_table_formulas(keys) if keys.get("tables") else keys))
        except ValidationError as error:
            raise InputError(f"The spec is wrong: {format_validation_error(error)}") from None
        if self.tables:
            self.split_tables()
        elif self.foreign_keys:
            raise InputError("The spec is wrong: 'foreign_keys' needs 'tables'.")

    @classmethod
    def load(cls, spec: Spec | str | os.PathLike[str]) -> Spec:
        """Read a YAML file, resolving paths against its directory. A `Spec` is returned unchanged."""
        if isinstance(spec, Spec):
            return spec
        path = Path(spec).absolute()
        keys = {"name": "".join(c if c.isalnum() else "_" for c in path.stem)} | _read_yaml(path)
        return cls(**keys).resolve_paths(path.parent)

    def replace(self, **keys: Any) -> Spec:
        return Spec(**(dict(self) | keys))

    def split_tables(self) -> dict[str, TableEntry]:
        return _split_spec(self)

    def get_table_specs(self) -> dict[str, Spec]:
        """Return the one-table spec of each entry of `tables`. A one-table spec is its own only entry."""
        return {name: entry.spec for name, entry in self.split_tables().items()} if self.tables else {self.name: self}

    def get_cleaned_specs(self) -> dict[str, Spec]:
        """Return the entries that have a target, or all entries if none has one. The others are only evidence."""
        specs = self.get_table_specs()
        return {name: spec for name, spec in specs.items() if spec.target is not None} or specs

    def get_partition(self) -> PartitionSpec | None:
        """Return the first entry's `partition`, which gives a scheduled run its window."""
        return next((spec.partition for spec in self.get_table_specs().values() if spec.partition), None)

    def select_table(self, name: str | None, parameter: str) -> Spec:
        """Return the one-table spec of the entry `name`. `parameter` tells in an error how to give that name."""
        specs = self.get_table_specs()
        if name is None and not self.tables:
            return self
        if name is None or name not in specs:
            raise InputError(f"Give one of the spec's tables in {parameter}: {', '.join(specs)}.")
        return specs[name]

    def require_one_table(self, feature: str, hint: str = "") -> Spec:
        if self.tables:
            raise InputError(f"{feature} does not support a spec with 'tables'.{hint}")
        return self

    def replace_hand_edits(self, mode: str | None) -> Spec:
        """Return a copy whose `publish.hand_edits` is `mode`. None keeps the setting."""
        if not mode:
            return self
        tables = {
            name: keys | {"publish": dict(keys["publish"]) | {"hand_edits": mode}} if "publish" in keys else keys
            for name, keys in self.tables.items()
        }
        return self.replace(publish=dict(self.publish) | {"hand_edits": mode}, tables=tables)

    def apply_edit_flags(self, adopt_edits: bool, discard_edits: bool) -> Spec:
        if adopt_edits and discard_edits:
            raise InputError("Hand edits can be adopted or discarded, but not both.")
        return self.replace_hand_edits("adopt" if adopt_edits else "discard" if discard_edits else None)

    def get_column_spec(self, name: str) -> ColumnSpec:
        return self.columns.get(name) or ColumnSpec()

    def get_null_meaning(self, name: str) -> NullMeaning:
        return self.get_column_spec(name).null_means or self.null_means

    def is_protected_column(self, name: str) -> bool:
        """Return whether column `name` identifies a row or its partition, and so is never changed."""
        return name in self.key or (self.partition is not None and name == self.partition.column)

    def check_columns(self, column_names: Sequence[str]) -> None:
        """Raise InputError if the spec refers to a column that is not in `column_names`."""
        references = [("key", name) for name in self.key] + [("columns", name) for name in self.columns]
        references += [(f"the FD '{fd}'", name) for fd in self.fds for name in (*fd.left, fd.right)]
        references += [(f"the formula '{f}'", name) for f in self.formulas for name in (*f.column_names, *f.group_key)]
        references += [("partition", self.partition.column)] if self.partition else []
        for section, name in references:
            if name not in column_names:
                raise InputError(f"Unknown column {name!r} in {section}.{suggest_name(name, column_names)}")

    def check_protected_columns(self, column_names: Sequence[str]) -> None:
        """Like `check_columns`, but only for the key and the partition column, which are needed to read a source."""
        Spec(key=self.key, partition=self.partition).check_columns(column_names)

    def resolve_paths(self, base_directory: Path) -> Spec:
        """Return a copy whose relative paths are resolved against `base_directory`."""

        def resolve_location(location: Any) -> Any:
            if isinstance(location, Database | LakehouseEndpoint):
                return location.resolve_path(base_directory)
            is_path = isinstance(location, str) and "://" not in location
            return str(base_directory / Path(location).expanduser()) if is_path else location

        paths = {key: resolve_location(getattr(self, key)) for key in _PATH_KEYS}
        if self.tables:
            specs = {name: spec.resolve_paths(base_directory) for name, spec in self.get_table_specs().items()}
            paths["tables"] = {
                name: keys | {key: getattr(specs[name], key) for key in (*_PATH_KEYS, "model") if key in keys}
                for name, keys in self.tables.items()
            }
        model = self.model.model_copy(update={"vectors": resolve_location(self.model.vectors)})
        return self.replace(**paths, model=model)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        keys = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the spec {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        # PyYAML's own message quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        position = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(f"The spec {path} is not valid YAML{position}.") from None
    if not isinstance(keys, dict):
        raise InputError(f"The spec {path} must be a mapping, with keys such as 'source' and 'target'.")
    return {str(key): value for key, value in keys.items()}


class TableEntry(NamedTuple):
    spec: Spec  # a one-table spec
    constraints: list[FD | Formula]  # those that name a column of another table


def _quote_table_formulas(keys: dict[str, Any]) -> dict[str, Any]:
    """Return the `keys` of a spec or of an entry, with the aggregates in its formulas quoted."""
    return keys | {"formulas": quote_aggregates(keys["formulas"])} if "formulas" in keys else keys


def _split_spec(spec: Spec) -> dict[str, TableEntry]:
    """Return the entry of each table. Raise InputError if an entry or a foreign key is invalid."""
    if spec.source is not None or spec.target is not None:
        raise InputError("The spec is wrong: with 'tables', 'source' and 'target' belong in each entry.")
    entries = {}
    for name in spec.tables:
        try:
            entries[name] = _build_entry(spec, name)
        except InputError as error:
            raise InputError(f"In tables.{name}: {error}") from None
    for foreign_key in spec.foreign_keys:
        for name in (foreign_key.table, foreign_key.parent):
            if name not in entries:
                hint = suggest_name(name, entries)
                raise InputError(f"Unknown table {name!r} in the foreign key '{foreign_key}'.{hint}")
        if entries[foreign_key.parent].spec.partition:
            raise InputError(
                f"The parent of the foreign key '{foreign_key}' has a 'partition', which is not supported: rows of "
                f"its other partitions would count as missing. Set 'partition: null' in tables.{foreign_key.parent}."
            )
    for key in ("target", "decisions"):
        endpoints = [endpoint for entry in entries.values() if (endpoint := getattr(entry.spec, key)) is not None]
        if any(endpoint in endpoints[:index] for index, endpoint in enumerate(endpoints)):
            raise InputError(f"The spec is wrong: two tables have the same {key!r}. Give each entry its own.")
    return entries


def _build_entry(spec: Spec, name: str) -> TableEntry:
    own_keys = _quote_table_formulas(spec.tables[name])
    if root_keys := [key for key in _ROOT_KEYS if key in own_keys]:
        raise InputError(f"{root_keys[0]!r} is a top-level key only.")
    keys = {key: value for key, value in spec if key not in _ROOT_KEYS} | own_keys
    for key in _MERGED_SECTIONS:
        if isinstance(own_section := own_keys.get(key), dict | Section):
            keys[key] = dict(getattr(spec, key)) | dict(own_section)
    table_spec = Spec(**keys, name=_get_store_name(name), workdir=f"{spec.workdir}/{spec.name}.store")
    if table_spec.retrain.use:
        raise InputError("'retrain.use' is not supported in a spec with 'tables'.")
    local: dict[type, list[Any]] = {FD: [], Formula: []}
    spanning: list[FD | Formula] = []
    declared: list[Any] = [*table_spec.fds, *table_spec.formulas]
    shared: list[FD | Formula] = [*spec.fds, *spec.formulas]
    declared += [c for c in shared if _find_owner(c, spec) == name and c not in declared]
    for constraint in declared:
        if (owner := _find_owner(constraint, spec)) not in (None, name):
            if constraint in shared:
                continue
            raise InputError(f"'{constraint}' determines a column of {owner!r}, so it belongs at the top level.")
        names = list_constraint_names(constraint)
        constraint = rename_constraint(constraint, {other: other.removeprefix(f"{name}.") for other in names})
        is_spanning = any(find_table_name(other, spec.tables) for other in list_constraint_names(constraint))
        (spanning if is_spanning else local[type(constraint)]).append(constraint)
    return TableEntry(table_spec.replace(fds=local[FD], formulas=local[Formula]), spanning)


def _find_owner(constraint: FD | Formula, spec: Spec) -> str | None:
    return find_table_name(list_constraint_names(constraint)[0], spec.tables)


def _get_store_name(table_name: str) -> str:
    if re.fullmatch(PIPELINE_NAME_PATTERN, table_name):
        return table_name
    return f"{re.sub(r'\W', '_', table_name)}_{sha256(table_name.encode()).hexdigest()[:8]}"
