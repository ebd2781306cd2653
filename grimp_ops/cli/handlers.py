"""The implementation of each command."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from grimp_ops.cli import output
from grimp_ops.connectors.history import HistoryEntry
from grimp_ops.data.paths import create_temporary_directory
from grimp_ops.errors import GrimpError, ValidationFailed
from grimp_ops.pipeline import (
    RollbackResult,
    Run,
    RunResult,
    StepResult,
    collect_garbage,
    list_history,
    roll_back,
    run_all,
    run_step,
)
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.pipeline.events import RunListener, StepFinished, StepStarted
from grimp_ops.spec import Spec
from grimp_ops.spec.partitions import Window
from grimp_ops.storage.artifacts import ArtifactStore

if TYPE_CHECKING:
    from grimp_ops.data.shards import Shards

_HISTORY_HEADER = ("finished (UTC)", "run", "partition", "status", "model", "rows", "filled", "repaired", "nulled")
_TEXT_COLUMN_COUNT = 5


def run_pipeline(
    spec: Spec, step: str | None = None, partition: str | None = None, *, as_json: bool, **run_options: Any
) -> None:
    """Run `step`, or all steps, and print the result. `run_options` are fields of `Run`."""
    window = None if partition is None else Window.parse(partition)
    result = _execute_run(Run(spec, window=window, **run_options), step, as_json)
    if as_json:
        print(result.model_dump_json())
    else:
        output.print_run_summary(result)


def run_demo(output_directory: Path, row_count: int, as_json: bool) -> None:
    import pyarrow.parquet as pq

    from grimp_ops.demo.samples import list_example_changes, score_demo_output, write_demo_files

    spec_path = write_demo_files(output_directory, row_count)
    result = _execute_run(Run(Spec.load(spec_path)), None, as_json)
    scores = score_demo_output(output_directory)
    if as_json:
        scores_json = {group: counts._asdict() for group, counts in scores.items()}
        print(json.dumps(result.model_dump(mode="json") | {"scores": scores_json}))
        return
    output.print_message(f"Cleaned {row_count:,} generated order lines with missing values, typos and other errors.")
    output.print_message()
    header = ["row", "column", "old value", "new value", "evidence"]
    output.print_table(header, list_example_changes(pq.read_table(result.changes)), text_column_count=len(header))
    output.print_run_summary(result)
    output.print_message()
    output.print_message("Comparison with the ground truth, which the run did not read:", "bold")
    rows = [
        [group, total, written, f"{correct:,} ({output.format_number(correct / written if written else None, '.1%')})"]
        for group, (total, written, correct) in scores.items()
    ]
    output.print_table(["cells", "total", "written", "correct"], rows)
    output.print_message(
        f"Next: edit {spec_path} and `grimp-ops run` it, or `grimp-ops clean your.csv -o cleaned.csv`."
    )
    output.print_message(
        f"To accept, reject or edit these changes in a browser: grimp-ops review {shlex.quote(str(spec_path))}"
    )


def run_evaluation(spec: Spec, max_row_count: int, holdout_fraction: float, as_json: bool) -> None:
    with (
        output.display_progress() as listener,
        extract_snapshot(spec, listener) as table,
        report_step(listener, "evaluate"),
    ):
        from grimp_ops.evaluate.holdout import evaluate_table

        evaluation = call_with_error_translation(
            "evaluate", spec, lambda: evaluate_table(table, spec, max_row_count, holdout_fraction)
        )
    if as_json:
        print(evaluation.model_dump_json())
    else:
        output.print_evaluation(evaluation)


def run_garbage_collection(spec_path: Path, keep_days: float, dry_run: bool, as_json: bool) -> None:
    result = collect_garbage(Spec.load(spec_path), keep_days, dry_run)
    summary = (
        f"{'Would remove' if dry_run else 'Removed'} {result.runs:,} runs and {result.artifacts:,} artifacts "
        f"({result.bytes / 1e6:,.1f} MB), keeping {result.kept:,} artifacts."
    )
    print(result.model_dump_json() if as_json else summary)


def _execute_run(run: Run, step: str | None, as_json: bool) -> RunResult:
    try:
        with output.display_progress() as listener:
            return run_all(run, listener) if step is None else RunResult.from_steps([run_step(run, step, listener)])
    except ValidationFailed as error:
        if isinstance(error.result, StepResult):
            error.result = RunResult.from_steps([error.result])
        for check in error.result.checks:
            if not (check["passed"] or as_json):
                output.print_message(f"Failed: {check['name']}. {check['detail']}", "red")
        raise


@contextmanager
def extract_snapshot(spec: Spec, listener: RunListener) -> Iterator[Shards]:
    """Yield the source's rows, which the step `extract` has read into a temporary workdir."""
    spec.require_one_table("This command")
    with create_temporary_directory() as workdir:
        extract_spec = spec.replace(workdir=workdir, target=None, partition=None, expectations=None)
        extract_spec = extract_spec.replace(source_expectations=None, gates={"batch": False})
        try:
            result = run_step(Run(extract_spec), "extract", listener)
        except GrimpError as error:
            error.report = None  # it is deleted with the workdir
            raise
        yield next(ArtifactStore(extract_spec).list_attempts("extract", result.fingerprint)).open_shards("table")


@contextmanager
def report_step(listener: RunListener, step: str) -> Iterator[None]:
    start_time = perf_counter()
    listener.handle_event(StepStarted(step))
    yield
    listener.handle_event(StepFinished(step, perf_counter() - start_time))


def print_history(spec: Spec, limit: int | None, as_json: bool) -> None:
    entries_by_table = {name: list_history(table)[:limit] for name, table in spec.get_cleaned_specs().items()}
    if as_json:
        runs = [
            entry.model_dump(mode="json") | ({"table": name} if spec.tables else {})
            for name, entries in entries_by_table.items()
            for entry in entries
        ]
        print(json.dumps({"runs": runs}))
        return
    for name, entries in entries_by_table.items():
        if spec.tables:
            output.print_message(name, "bold")
        _print_entries(entries)


def _print_entries(entries: list[HistoryEntry]) -> None:
    if not entries:
        output.print_message("There are no runs yet.")
        return
    rows = []
    for entry in entries:
        status = f"rollback to {entry.restored_run_id}" if entry.restored_run_id else entry.status
        counts = entry.row_count, entry.filled_count, entry.repaired_count, entry.nulled_count
        cells = f"{entry.finished_at:%Y-%m-%d %H:%M:%S}", entry.run_id, entry.partition_name or "all", status
        rows.append(["-" if cell is None else cell for cell in (*cells, entry.model_id, *counts)])
    output.print_table(_HISTORY_HEADER, rows, _TEXT_COLUMN_COUNT)
    for entry in entries:
        if entry.error:
            output.print_message(f"{entry.run_id}, step {entry.failed_step}: {entry.error}", "red")


def run_rollback(run: Run, as_json: bool) -> None:
    result = roll_back(run)
    if as_json:
        print(result.model_dump_json())
        return
    for name, table_result in result.tables.items():
        output.print_message(name, "bold")
        _print_rollback(table_result)
    if not result.tables:
        _print_rollback(result)


def _print_rollback(result: RollbackResult) -> None:
    scope = f"the partition {result.partition}" if result.partition else "the whole table"
    output.print_message(f"Restored {scope} as of the run {result.restored_run_id}: {result.rows:,} rows.", "green")
    if result.model_id:
        output.print_message(f"The current model is {result.model_id}.")
    if result.withdrawn_model_ids:
        output.print_message(f"Withdrawn: {', '.join(result.withdrawn_model_ids)}.")
    if partitions := result.withdrawn_model_partitions:
        output.print_message(
            f"A withdrawn model cleaned these partitions, which stay as they are: {', '.join(partitions)}.", "yellow"
        )
    for note in result.notes:
        output.print_message(note, "yellow")
