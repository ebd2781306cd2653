"""Prints results to stdout, and progress and errors to stderr. Text from the user is never parsed as markup."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from grimp_ops.data.schemas import Action
from grimp_ops.data.suggestions import describe_suggestions
from grimp_ops.errors import GrimpError
from grimp_ops.pipeline import RunResult
from grimp_ops.pipeline.events import RunEvent, RunListener, StepFinished, StepProgressed

if TYPE_CHECKING:
    from grimp_ops.evaluate.holdout import Evaluation

_PIPE_WIDTH = 200  # characters; heuristic: no table wraps in redirected output


class _ProgressBarListener:
    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._task_ids: dict[str, TaskID] = {}

    def handle_event(self, event: RunEvent) -> None:
        if event.step not in self._task_ids:
            self._task_ids[event.step] = self._bars.add_task(event.step, total=None)
        if isinstance(event, StepProgressed):
            self._bars.update(self._task_ids[event.step], completed=event.completed_count, total=event.total_count)
        elif isinstance(event, StepFinished):
            self._bars.update(self._task_ids[event.step], completed=1, total=1)


class _ProgressLineListener:
    def handle_event(self, event: RunEvent) -> None:
        if isinstance(event, StepFinished):
            print(f"{event.step:<9} {event.duration_seconds:.1f} s", file=sys.stderr)


@contextmanager
def display_progress() -> Iterator[RunListener]:
    """Yield a listener that draws one bar for each step on a terminal, and otherwise prints one line."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _ProgressLineListener()
        return
    columns = TextColumn("{task.description:<9}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, redirect_stdout=False) as bars:
        yield _ProgressBarListener(bars)


def print_message(text: str = "", style: str = "") -> None:
    _create_console().print(Text(_escape_control_characters(text), style), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int = 1) -> None:
    """Align the first `text_column_count` columns left, and the others right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="left" if index < text_column_count else "right", overflow="fold")
    for row in rows:
        texts = (f"{cell:,}" if isinstance(cell, int) else _escape_control_characters(str(cell)) for cell in row)
        table.add_row(*map(Text, texts))
    _create_console().print(table)
    print_message()


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    return "-" if value is None else format(value, format_spec)


def print_error(error: Exception, as_json: bool) -> int:
    """Print `error`, and return its exit code."""
    if isinstance(error, GrimpError | ImportError):
        message = str(error)
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    else:
        message = f"Unexpected {type(error).__name__}. Its message may contain cells: set GRIMP_DEBUG=1 to see it."
    exit_code, report = getattr(error, "exit_code", GrimpError.exit_code), getattr(error, "report", None)
    print(f"Error: {_escape_control_characters(message)}", file=sys.stderr)
    if report:
        print(f"Report: {_escape_control_characters(report)}", file=sys.stderr)
    if as_json:
        result = getattr(error, "result", None)
        fields = result.model_dump(mode="json") if result else {"steps": [], "changes": None, "passed": False}
        print(json.dumps(fields | {"report": report, "error": message, "exit_code": exit_code}))
    return exit_code


def print_run_summary(result: RunResult) -> None:
    columns = [name for name in result.column_types if any(result.by_column.get(name, {}).values())]
    if columns:
        suggested = {name: sum(result.suggestions.get(name, {}).values()) for name in columns}
        rows = [(name, result.by_column[name], suggested[name]) for name in columns]
        print_table(
            ["column", *(action.replace("_", " ") for action in Action), "suggested"],
            [
                [name, *(counts.get(action, 0) for action in Action), suggested_count]
                for name, counts, suggested_count in (*rows, ("(all)", result.counts, sum(suggested.values())))
            ],
        )
    elif result.changes or any(table.changes for table in result.tables.values()):
        print_message("No missing values or errors were found.")
    for note in result.notes:
        print_message(note, "yellow")
    cached_steps = ", ".join(step.name for step in result.steps if step.cached)
    print_message(f"{result.rows:,} rows, run {result.run_id}." + (f" Cached: {cached_steps}." if cached_steps else ""))
    if result.checks:
        print_message(f"All {len(result.checks)} checks passed.", "green")
    for label, location in {"Table:": result.target, "Changes:": result.changes, "Report:": result.report}.items():
        if location:
            print_message(f"{label:<9}{location}")


def print_evaluation(result: Evaluation) -> None:
    print_message(f"Held out {result.hidden:,} observed cells in {result.sampled_rows:,} of {result.rows:,} rows.")
    print_message(f"{len(result.fds)} declared or discovered FDs hold.")
    print_message()
    _print_scores(result, "accuracy", "Categories: accuracy on the held-out cells")
    _print_scores(result, "nrmse", "Numbers and dates: RMSE / standard deviation (lower is better)")
    print_message("Value frequencies: a column with a high F+ and a low N+ is easier to impute", "bold")
    shapes = [*((column.name, column.shape) for column in result.columns), ("(mean)", result.shape)]
    print_table(
        ["column", "skew", "kurtosis", "F+", "N+"],
        [[name, *(format_number(value, ".2f") for _, value in shape)] for name, shape in shapes],
    )
    if result.errors_by_frequency:
        print_message("Error rate in categories, by the frequency of the true value", "bold")
        rows = [
            [
                f"{band.above:.0%} to {band.up_to:.0%}",
                band.cells,
                *map(format_number, (band.expected, *band.errors.values())),
            ]
            for band in result.errors_by_frequency
        ]
        print_table(["frequency", "hidden", "expected", *result.methods], rows)
    print_message(f"With this spec, a run would fill {result.filled:.0%} of such cells.", "bold")
    for line in describe_suggestions(result.suggestions):
        print_message(line)


def _print_scores(result: Evaluation, metric: str, title: str) -> None:
    rows: list[list[object]] = []
    for column in result.columns:
        if column.metric == metric:
            fractions = [
                format_number(value, ".0%") for value in (column.filled, column.filled_right, column.suggested)
            ]
            rows.append([column.name, column.hidden, *map(format_number, column.scores.values()), *fractions])
    if rows:
        print_message(title, "bold")
        total_row = ["(all)", "", *map(format_number, getattr(result, metric).values())]
        print_table(["column", "hidden", *result.methods, "filled", "right", "suggested"], [*rows, total_row])


def _escape_control_characters(text: str) -> str:
    """A column name may contain escape sequences, which a terminal would execute."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _create_console() -> Console:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # the stream's encoding may lack a column name's characters
    return Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
