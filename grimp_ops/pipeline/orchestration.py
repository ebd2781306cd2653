"""Logic that Airflow and Dagster share: step selection, named connections, partition keys and result summaries."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from pydantic import TypeAdapter, ValidationError

from grimp_ops.errors import InputError
from grimp_ops.pipeline.results import StepResult
from grimp_ops.pipeline.steps import STEPS, check_step_name
from grimp_ops.spec import Database, Spec
from grimp_ops.spec.partitions import Window

type SpecSource = Spec | str | os.PathLike[str]

STEP_DESCRIPTIONS = {
    "extract": "Snapshots the source, and compares it with the accepted batches.",
    "detect": "Profiles the columns, measures the FDs and detects errors.",
    "graph": "Builds the graph of rows and values.",
    "train": "Trains the model, or reuses one.",
    "impute": "Fills and repairs cells, and writes the ledger.",
    "validate": "Runs the built-in checks and the suite.",
    "publish": "Writes the target and its ledger, if every check passed.",
}
_MAX_SUMMARY_COLUMN_COUNT = 20  # heuristic: keeps the summary small enough for XCom and event logs


def select_steps(last_step: str, configured_steps: Iterable[str]) -> tuple[str, ...]:
    """Return the steps through `last_step`. Raise `InputError` if any argument is not a step name."""
    for step in (last_step, *configured_steps):
        check_step_name(step)
    return STEPS[: STEPS.index(last_step) + 1]


def get_connection_ids(spec: Spec) -> dict[str, str]:
    """Return the `connection` of "source", "target" and "decisions", for those that have one."""
    if spec.tables:
        specs = spec.get_table_specs().items()
        return {f"{name}.{key}": value for name, table in specs for key, value in get_connection_ids(table).items()}
    endpoints = {"source": spec.source, "target": spec.target, "decisions": spec.decisions}
    return {
        key: value.connection for key, value in endpoints.items() if isinstance(value, Database) and value.connection
    }


def resolve_connections(spec: Spec, get_url: Callable[[str], str]) -> Spec:
    """Return `spec` with each `connection` replaced by the URL that `get_url` returns for it."""
    if spec.tables:
        tables = {}
        for name, table in spec.get_table_specs().items():
            resolved = resolve_connections(table, get_url)
            tables[name] = spec.tables[name] | {key: getattr(resolved, key) for key in get_connection_ids(table)}
        return spec.replace(tables=tables)
    connection_ids = get_connection_ids(spec)
    return spec.replace(**{key: getattr(spec, key).replace_url(get_url(name)) for key, name in connection_ids.items()})


def merge_partition_keys(keys: Collection[str], hint: str) -> Window:
    """Return the window that consists of the partitions `keys`. If they are not contiguous, the error adds `hint`."""
    windows = sorted(set(map(Window.parse, keys)), key=lambda window: window.start.replace(tzinfo=None))
    if any(earlier.end != later.start for earlier, later in pairwise(windows)):
        raise InputError(f"The partitions of this run are not contiguous: {', '.join(sorted(keys))}. {hint}")
    return Window(windows[0].start, windows[-1].end)


def parse_accept_batch(value: object) -> bool:
    """Parse a boolean that a template, a run's configuration or a tag may hold as text."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise InputError(f"'accept_batch' must be true or false, not {value!r}.") from None


def format_log_summary(result: StepResult) -> str:
    return " ".join([f"{result.name}: {_format_counts(result)}", *result.notes])


def format_markdown_summary(result: StepResult) -> str:
    paragraphs = [_format_counts(result), *map(_escape_markdown, result.notes)]
    if result.quality is not None:
        paragraphs.append(f"The model's held-out quality is {result.quality:.3f}.")
    if result.checks:
        failed_checks = [check for check in result.checks if not check["passed"]]
        paragraphs.append(f"{len(result.checks) - len(failed_checks)} of {len(result.checks)} checks passed.")
        for check in failed_checks:
            paragraphs.append(f"- **{_escape_markdown(check['name'])}**: {_escape_markdown(check['detail'])}")
    return "\n\n".join(paragraphs + _format_column_table(result.by_column))


def _format_counts(result: StepResult) -> str:
    counts = ", ".join(f"{count:,} {_format_label(name)}" for name, count in result.counts.items() if count)
    return f"{result.rows:,} rows; {counts}." if counts else f"{result.rows:,} rows."


def _format_column_table(by_column: dict[str, dict[str, int]]) -> list[str]:
    """Return the paragraphs that list the columns with the highest counts."""
    totals = {column: sum(counts.values()) for column, counts in by_column.items()}
    columns = sorted(filter(totals.get, totals), key=lambda column: -totals[column])
    if not columns:
        return []
    actions = sorted({action for column in columns for action, count in by_column[column].items() if count})
    rows = [["column", *map(_format_label, actions)], ["---", *["---:"] * len(actions)]]
    for column in columns[:_MAX_SUMMARY_COLUMN_COUNT]:
        rows.append([_escape_markdown(column), *(f"{by_column[column].get(action, 0):,}" for action in actions)])
    omitted_count = len(columns) - _MAX_SUMMARY_COLUMN_COUNT
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return [table, f"The report has {omitted_count:,} more columns."] if omitted_count > 0 else [table]


def _format_label(name: str) -> str:
    return "FDs" if name == "fds" else name.replace("_", " ")


def _escape_markdown(text: str) -> str:
    """Escape Markdown and HTML syntax, because `text` may contain a column name from the source."""
    return re.sub(r"[\\`*_\[\]<>|!#&~$:]", r"\\\g<0>", " ".join(text.split()))
