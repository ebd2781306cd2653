"""The Python functions `clean`, `clean_tables`, `select_review_rows` and `load_graph`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
from upath import UPath

from grimp_ops.data.memory_tables import (
    TableInput,
    build_table_type_error,
    convert_like,
    convert_to_arrow,
    convert_to_class,
    is_memory_table,
)
from grimp_ops.data.paths import resolve_path
from grimp_ops.data.schemas import LEDGER_SCHEMA, set_field_kind
from grimp_ops.data.shards import write_parquet
from grimp_ops.decisions.base import REQUIRED_NAMES
from grimp_ops.decisions.table import mark_null_source_values
from grimp_ops.errors import GrimpError, InputError, ValidationFailed, suggest_name
from grimp_ops.pipeline import Run, RunResult, run_all
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.pipeline.runner import load_run_context
from grimp_ops.spec import Kind, Spec, Window
from grimp_ops.spec.sections import Section
from grimp_ops.storage.artifacts import ArtifactStore
from grimp_ops.storage.directories import remove_path

if TYPE_CHECKING:
    from torch_geometric.data import HeteroData

type SourceInput = TableInput | dict[str, Any] | Spec


@dataclass(frozen=True)
class CleaningResult:
    """The cleaned table and its ledger: Arrow tables or Polars frames if the source was one, else pandas frames."""

    table: Any
    changes: Any
    report: str | None  # an HTML page
    summary: RunResult
    key: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"CleaningResult(rows={self.summary.rows}, counts={self.summary.counts})"

    def _repr_html_(self) -> str:
        from grimp_ops.report.notebook import render_notebook_summary

        summary = self.summary
        return render_notebook_summary(summary.rows, summary.by_column, summary.checks, summary.notes)


def clean(
    frame_or_path: SourceInput,
    spec: Spec | str | PathLike[str] | None = None,
    *,
    window: Window | str | None = None,
    adopt_edits: bool = False,
    discard_edits: bool = False,
    accept_batch: bool = False,
    **settings: Any,
) -> CleaningResult:
    """Clean a pandas or Polars frame, an Arrow table, a file, a database table, or the source of a `Spec`.

    `spec` has the settings, and `settings` replace any of its keys. `window` is one partition, such as "2027-01-31".
    `decisions` may also be a DataFrame. `adopt_edits` keeps hand edits in the target, and `discard_edits` drops them.
    No file is written unless `target` or `workdir` is given. A failed validation raises `ValidationFailed`, whose
    `result` is the value that would have been returned. If the source failed its checks, that is the uncleaned table.
    `accept_batch` declares that the difference from the earlier batches in `workdir` is a real change.
    """
    if "source" in settings:
        raise InputError("The source is the first argument of clean, so 'source' cannot be given too.")
    temporary_directory = UPath(f"memory://grimp-{uuid4().hex}")
    staged_path = temporary_directory / "source.parquet"
    is_in_memory = is_memory_table(frame_or_path)
    settings = _get_spec_keys(str(staged_path) if is_in_memory else frame_or_path, spec) | settings
    decisions, decisions_path = settings.get("decisions"), temporary_directory / "decisions.parquet"
    if has_decision_table := is_memory_table(decisions):
        settings["decisions"] = str(decisions_path)
    spec = Spec(**{"workdir": str(temporary_directory)} | settings)
    spec = spec.require_one_table("`clean`", " Use `clean_tables` or `grimp-ops run`.").apply_edit_flags(
        adopt_edits, discard_edits
    )
    if has_decision_table and spec.publish.hand_edits == "adopt":
        raise InputError("Adopted edits must be stored, so 'decisions' must be a file or a database table.")
    window = window if isinstance(window, Window | None) else Window.parse(str(window))
    return _clean_sources(
        Run(spec, window=window, accept_batch=accept_batch),
        {spec.name: frame_or_path},
        {spec.name: decisions} if has_decision_table else {},
        temporary_directory,
    )


def clean_tables(
    tables: Mapping[str, TableInput | dict[str, Any]],
    spec: Spec | str | PathLike[str] | None = None,
    *,
    keys: Mapping[str, Sequence[str] | str] | None = None,
    accept_batch: bool = False,
    **settings: Any,
) -> dict[str, CleaningResult]:
    """Clean `tables` together, with evidence across `foreign_keys`, and return the result of each by name.

    `keys` has the key columns by table name. `settings` are keys of the spec, which apply to every table. The entries
    of `spec` have the settings of single tables, except for their sources and targets. `columns` and `decisions` may
    also be mappings by table name. No target is written. Failures are as in `clean`.
    """
    if not (isinstance(tables, Mapping) and tables and all(isinstance(name, str) for name in tables)):
        raise InputError("The argument 'tables' must be a non-empty mapping from names to tables.")
    temporary_directory = UPath(f"memory://grimp-{uuid4().hex}")
    base_keys = {} if spec is None else {k: v for k, v in Spec.load(spec) if k != "workdir"}
    settings = {"workdir": str(temporary_directory)} | base_keys | settings
    entries = {name: dict(entry) | {"target": None} for name, entry in settings.pop("tables", {}).items()}
    by_table = {"key": keys or {}}
    for key in ("columns", "decisions"):
        if isinstance(value := settings.get(key), Mapping) and value and value.keys() <= tables.keys():
            by_table[key] = settings.pop(key)
    if not isinstance(by_table["key"], Mapping):
        raise InputError("The argument 'keys' must be a mapping from table names to key columns.")
    if unknown_names := [name for name in (*by_table["key"], *entries) if name not in tables]:
        raise InputError(f"Unknown table {unknown_names[0]!r}.{suggest_name(str(unknown_names[0]), tables)}")
    paths = {name: temporary_directory / f"source{index}.parquet" for index, name in enumerate(tables)}
    decision_tables = {}
    for name, table in tables.items():
        if not (is_memory_table(table) or isinstance(table, str | PathLike | Section) or _is_endpoint_mapping(table)):
            raise build_table_type_error(table, f"tables[{name}]", ", a path, or a mapping with 'table' or 'query'")
        entry = entries.get(name, {}) | {key: values[name] for key, values in by_table.items() if name in values}
        if is_memory_table(entry.get("decisions")):
            decision_tables[name], entry["decisions"] = entry["decisions"], f"{paths[name]}.decisions.parquet"
        entries[name] = entry | {"source": str(paths[name]) if is_memory_table(table) else table}
    run = Run(Spec(**settings, tables=entries), accept_batch=accept_batch)
    return _clean_sources(run, tables, decision_tables, temporary_directory)


def select_review_rows(result: CleaningResult, row_count: int = 20) -> pd.DataFrame:
    """Return the key columns of the `row_count` rows whose decisions teach most, the most useful first.

    The frame's index is each row's index in `result.table`. Rows that have a decision are not selected.
    """
    from grimp_ops.decisions.learning.selection import select_rows

    if not isinstance(result, CleaningResult):
        raise InputError(f"The argument 'result' must be a result of clean, but its type is {type(result).__name__}.")
    if isinstance(row_count, bool) or not isinstance(row_count, int | np.integer) or row_count < 0:
        raise InputError(f"The argument 'row_count' must be a non-negative integer, not {row_count!r}.")
    if not result.key:
        raise InputError("A decision names its row by key, so select_review_rows needs a result of clean with 'key'.")
    table = convert_to_arrow(result.table)
    rows = select_rows(table, convert_to_arrow(result.changes), result.key, row_count)
    if isinstance(result.table, pd.DataFrame):
        return result.table.iloc[rows, list(map(table.column_names.index, result.key))].set_axis(rows)
    return table.select(result.key).take(rows).to_pandas().set_axis(rows)


def load_graph(spec: Spec | str | PathLike[str], run_id: str | None = None) -> HeteroData:
    """Load the output of the `graph` step of the run `run_id`, by default the latest run, into memory."""
    from grimp_ops.pipeline.graph_export import load_hetero_data

    return load_hetero_data(Spec.load(spec), run_id)


def _clean_sources(
    run: Run, sources: Mapping[str, Any], decision_tables: Mapping[str, Any], temporary_directory: UPath
) -> Any:
    """Stage the in-memory `sources` and `decision_tables` at the paths that the spec has for them, and clean them.

    Return the result of each table by name, or the only result if the spec has no `tables`.
    """
    spec, specs, schemas = run.spec, run.spec.get_table_specs(), dict[str, pa.Schema]()
    has_workdir = spec.workdir != str(temporary_directory)

    def stage_tables() -> None:
        for name, source in sources.items():
            if is_memory_table(source):
                schemas[name] = _stage_table(convert_to_arrow(source), UPath(str(specs[name].source)))
        for name, decisions in decision_tables.items():
            _stage_decisions(decisions, specs[name])

    def load_results(summary: RunResult) -> CleaningResult | dict[str, CleaningResult]:
        results = {}
        for name, source in sources.items():
            own = summary.tables.get(name, summary).model_copy(update={"report": summary.report})
            results[name] = _load_result(specs[name], own, source, schemas.get(name), has_workdir)
        return results if spec.tables else results[spec.name]

    try:
        call_with_error_translation("extract", spec, stage_tables)
        return call_with_error_translation("clean", spec, partial(load_results, run_all(run)))
    except GrimpError as error:
        if isinstance(error, ValidationFailed) and error.result:
            error.result = call_with_error_translation("clean", spec, partial(load_results, error.result))
        if not has_workdir:
            error.report = None
        raise
    finally:
        remove_path(temporary_directory)


def _get_spec_keys(source: Any, spec: Spec | str | PathLike[str] | None) -> dict[str, Any]:
    """Return `source` and the keys of `spec`. A spec's target and workdir are not used for another source."""
    if isinstance(source, Spec) or (isinstance(source, str | PathLike) and fspath(source).endswith((".yaml", ".yml"))):
        if spec is not None:
            raise InputError("The first argument of clean is a spec, so 'spec' cannot be given too.")
        spec = Spec.load(source).require_one_table("`clean`", " Use `clean_tables` or `grimp-ops run`.")
        source = spec.source
    elif not (isinstance(source, str | PathLike | Section) or _is_endpoint_mapping(source)):
        raise build_table_type_error(source, "frame_or_path", ", a path, a mapping with 'table' or 'query', or a Spec")
    if not isinstance(spec, Spec | str | PathLike | None):
        raise InputError(f"The argument 'spec' must be a Spec or its path, but its type is {type(spec).__name__}.")
    keys = {} if spec is None else dict(Spec.load(spec))
    if keys.get("source") not in (None, source):
        del keys["target"], keys["workdir"]
    elif keys.get("workdir") == Spec.model_fields["workdir"].default:
        del keys["workdir"]
    return keys | {"source": source}


def _is_endpoint_mapping(value: object) -> bool:
    """A mapping with lists or arrays holds columns, not the keys of a source."""
    return isinstance(value, dict) and not any(isinstance(v, list | np.ndarray | pd.Series) for v in value.values())


def _load_result(
    spec: Spec, summary: RunResult, source: Any, source_schema: pa.Schema | None, has_workdir: bool
) -> CleaningResult:
    table, ledger = _read_cleaned_tables(spec, summary)
    return CleaningResult(
        table=convert_like(_restore_types(table, source_schema) if source_schema else table, source),
        changes=convert_to_class(ledger, source),
        report=summary.report and resolve_path(summary.report, spec).read_text("utf-8"),
        summary=summary if has_workdir else _remove_workdir_paths(summary),
        key=tuple(spec.key),
    )


def _read_cleaned_tables(spec: Spec, summary: RunResult) -> list[pa.Table]:
    """Return the cleaned table and its ledger. A run that stopped at `extract` has changed no cell."""
    if summary.steps[-1].name == "extract":
        snapshot = next(ArtifactStore(spec).list_attempts("extract", summary.steps[-1].fingerprint))
        return [pa.concat_tables(snapshot.open_shards("table")), LEDGER_SCHEMA.empty_table()]
    imputed = load_run_context(Run(spec, summary.run_id)).get_input("impute")
    return [pa.concat_tables(imputed.open_shards(name)) for name in ("cleaned", "ledger")]


def _stage_table(table: pa.Table, path: UPath) -> pa.Schema:
    """Write `table` to `path`, and return its schema."""
    # Parquet does not record that a numeric column was categorical, so a fill could fall between its categories.
    fields = [
        set_field_kind(item, Kind.CATEGORY) if pa.types.is_dictionary(item.type) else item for item in table.schema
    ]
    write_parquet(pa.table(table.columns, schema=pa.schema(fields)), path)
    return table.schema


def _stage_decisions(decisions: Any, spec: Spec) -> None:
    """A null `source_value` stands for a null cell here, so that a ledger's `old_value` can be passed."""
    table = convert_to_arrow(decisions) if decisions.shape[1] else pa.table(dict.fromkeys(REQUIRED_NAMES, pa.nulls(0)))
    write_parquet(mark_null_source_values(table, spec.key), UPath(str(spec.decisions)))


def _restore_types(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast to the types of `schema` that Parquet lacks, such as timestamps in seconds."""
    columns = [
        cells.cast(data_type.value_type).dictionary_encode().cast(data_type)
        if pa.types.is_dictionary(data_type) and cells.type != data_type
        else cells.cast(data_type)
        for cells, data_type in zip(table.columns, schema.types, strict=True)
    ]
    return pa.table(columns, schema=schema)


def _remove_workdir_paths(summary: RunResult) -> RunResult:
    removed = {"artifact": None, "report": None}
    return RunResult.from_steps(
        [step.model_copy(update=removed if step.target else removed | {"changes": None}) for step in summary.steps]
    )
