"""The commands and their options. A command imports its handler when it runs, so that `--help` is fast."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Detect errors in a table, impute missing values, validate and publish.",
    epilog="Exit codes: 0 success, 1 validation failed, 2 invalid spec or input, 3 any other error.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, Argument(help="A CSV, TSV, Parquet or xlsx file, a directory of Parquet files, or a spec.")]
SpecFile = Annotated[Path, Argument(help="A YAML spec, such as `init` prints.")]
Key = Annotated[list[str] | None, Option(metavar="COLUMNS", help="The columns that identify a row.")]
FDs = Annotated[list[str] | None, Option(metavar="FD", help='A dependency such as "zip -> city, state". Repeatable.')]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The source's encoding, such as cp1252 (file.encoding).")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any key of the spec, such as file.separator=';'. Repeatable."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
AcceptBatch = Annotated[bool, Option("--accept-batch", help="The difference from the earlier batches is real.")]
AdoptEdits = Annotated[bool, Option("--adopt-edits", help="Keep hand edits in the target, as decisions.")]
DiscardEdits = Annotated[bool, Option("--discard-edits", help="Overwrite hand edits in the target.")]
Table = Annotated[str | None, Option(metavar="NAME", help="One entry of a spec with `tables`.")]
DryRun = Annotated[bool, Option("--dry-run", help="Run every step, but do not publish.")]


def main() -> None:
    # Full collections traverse torch's millions of objects, during the run and at exit. That slows a small run.
    gc.set_threshold(5000, 10, 1000)
    atexit.register(gc.freeze)
    app(prog_name="grimp-ops")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(version("grimp-ops"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command("demo")
def run_demo(
    output_directory: Annotated[Path, Option("--folder", help="The output directory.")] = Path("grimp-demo"),
    row_count: Annotated[int, Option("--rows", min=100, max=1_000_000, help="The number of rows.")] = 5000,
    as_json: AsJson = False,
) -> None:
    """Clean a generated orders table, and score the result."""
    with _exit_on_error(as_json):
        from grimp_ops.cli import handlers

        handlers.run_demo(output_directory, row_count, as_json)


@app.command("clean")
def clean_file(
    source: Source,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The CSV or Parquet file to write.")],
    key: Key = None,
    fd: FDs = None,
    fill: Annotated[
        Literal["confident", "estimates", "all"] | None,
        Option(help="`estimates` fills every missing cell, and `all` also the nulls that may be true."),
    ] = None,
    workdir: Annotated[str | None, Option(metavar="DIR", help="The artifact directory.  [default: .grimp]")] = None,
    encoding: Encoding = None,
    settings: Settings = None,
    dry_run: DryRun = False,
    adopt_edits: AdoptEdits = False,
    discard_edits: DiscardEdits = False,
    accept_batch: AcceptBatch = False,
    as_json: AsJson = False,
) -> None:
    """Clean a file without a spec."""
    with _exit_on_error(as_json):
        from grimp_ops.cli import handlers, options

        spec = options.build_spec(source, settings, encoding, key, fds=fd, target=output, fill=fill, workdir=workdir)
        spec = spec.apply_edit_flags(adopt_edits, discard_edits)
        handlers.run_pipeline(spec, dry_run=dry_run, accept_batch=accept_batch, as_json=as_json)


@app.command("init", context_settings={"allow_extra_args": True})
def print_spec(
    context: typer.Context,
    source: Annotated[
        str | None, Argument(help="A file, a directory of Parquet files, a Delta table, or a spec.")
    ] = None,
    key: Key = None,
    fd: FDs = None,
    encoding: Encoding = None,
    settings: Settings = None,
    suite: Annotated[Path | None, Option(metavar="FILE", help="Also write a Great Expectations suite.")] = None,
    dbt: Annotated[Path | None, Option(metavar="MANIFEST", help="Use a dbt manifest.json instead of SOURCE.")] = None,
    select: Annotated[
        list[str] | None, Option(metavar="NAME ...", help="The tables, or the dbt models or sources.")
    ] = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="A database to read the tables of, or that of the dbt project.")
    ] = None,
    sources: Annotated[Path | None, Option(metavar="FILE", help="Also write the target as dbt sources.")] = None,
) -> None:
    """Print a commented spec, inferred from a table or translated from dbt's tests."""
    with _exit_on_error():
        from grimp_ops.cli import init, options
        from grimp_ops.errors import InputError

        if dbt and (key or fd or encoding or settings or suite):
            raise InputError("--dbt cannot be combined with --key, --fd, --encoding, --set or --suite.")
        if dbt:  # the parser takes each name after the first of `--select a b` for an argument
            init.print_dbt_spec(dbt, [*(select or ()), *filter(None, [source]), *context.args], url, sources)
        elif url and (select or not source) and not (key or fd or encoding or settings or suite or sources):
            init.print_database_spec(url, [*(select or ()), *filter(None, [source]), *context.args])
        elif source is None or context.args or select or url:
            raise InputError("init takes one SOURCE, or --url with --select, or --dbt with --select and --url.")
        else:
            init.print_table_spec(options.build_spec(source, settings, encoding, key, fds=fd), suite, sources)


@app.command("run")
def run_spec(
    spec: SpecFile,
    step: Annotated[
        str | None, Option(metavar="NAME", help="Only extract, detect, graph, train, impute, validate or publish.")
    ] = None,
    run_id: Annotated[str | None, Option(metavar="ID", help="Steps with the same id share one snapshot.")] = None,
    partition: Annotated[str | None, Option(metavar="WINDOW", help="A day, a month, an hour, or START/END.")] = None,
    encoding: Encoding = None,
    settings: Settings = None,
    dry_run: DryRun = False,
    adopt_edits: AdoptEdits = False,
    discard_edits: DiscardEdits = False,
    accept_batch: AcceptBatch = False,
    as_json: AsJson = False,
) -> None:
    """Run a spec, or one of its steps."""
    with _exit_on_error(as_json):
        from grimp_ops.cli import handlers, options

        loaded_spec = options.apply_settings(spec, settings, encoding).apply_edit_flags(adopt_edits, discard_edits)
        handlers.run_pipeline(
            loaded_spec, step, partition, run_id=run_id, dry_run=dry_run, accept_batch=accept_batch, as_json=as_json
        )


@app.command("review")
def serve_review_page(
    spec: SpecFile,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1. 0 selects a free one.")] = 8765,
    table: Table = None,
    settings: Settings = None,
) -> None:
    """Serve a page to accept, reject or edit changes and suggestions."""
    with _exit_on_error():
        from grimp_ops.cli import options
        from grimp_ops.review.server import serve_review

        serve_review(
            options.load_table_spec(spec, settings, table),
            port,
            lambda url: typer.echo(f"Press Ctrl+C to stop. The review page is at {url}"),
        )


@app.command("evaluate")
def evaluate_imputation(
    source: Source,
    key: Key = None,
    fd: FDs = None,
    hide: Annotated[float, Option(min=0, max=0.9, help="The fraction of observed cells to hold out.")] = 0.1,
    max_row_count: Annotated[int, Option("--rows", min=1, help="Sample a larger table to this many rows.")] = 20_000,
    encoding: Encoding = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Hold out observed cells, and score their imputation."""
    with _exit_on_error(as_json):
        from grimp_ops.cli import handlers, options

        spec = options.build_spec(source, settings, encoding, key, fds=fd)
        handlers.run_evaluation(spec, max_row_count, hide, as_json)


@app.command("history")
def print_history(
    spec: SpecFile,
    limit: Annotated[int | None, Option(min=1, metavar="COUNT", help="Only this many of the newest runs.")] = None,
    table: Table = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """List the runs, failed ones too, newest first."""
    with _exit_on_error(as_json):
        from grimp_ops.cli import handlers, options

        loaded_spec = (
            options.load_table_spec(spec, settings, table) if table else options.apply_settings(spec, settings)
        )
        handlers.print_history(loaded_spec, limit, as_json)


@app.command("rollback")
def roll_back_run(
    spec: SpecFile,
    run_id: Annotated[str, Option("--to", metavar="RUN_ID", help="A published run, as `history` lists it.")],
    partition: Annotated[str | None, Option(metavar="WINDOW", help="Selects among several runs with that id.")] = None,
    table: Table = None,
    discard_edits: Annotated[bool, Option("--discard-edits", help="Overwrite hand edits in the target.")] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Restore the rows, the ledger and the model of an earlier run."""
    with _exit_on_error(as_json):
        from grimp_ops.cli import handlers, options
        from grimp_ops.pipeline import Run
        from grimp_ops.spec import Window

        window = None if partition is None else Window.parse(partition)
        settings = [*(settings or ()), *(["publish.hand_edits=discard"] if discard_edits else [])]
        loaded_spec = (
            options.load_table_spec(spec, settings, table) if table else options.apply_settings(spec, settings)
        )
        handlers.run_rollback(Run(loaded_spec, run_id, window), as_json)


@app.command("gc")
def collect_garbage(
    spec: SpecFile,
    keep_days: Annotated[float, Option(min=0, help="Keep the runs that were active within this many days.")] = 7,
    dry_run: Annotated[bool, Option("--dry-run", help="Report what would be removed, and remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove old runs and unreferenced artifacts."""
    with _exit_on_error(as_json):
        from grimp_ops.cli import handlers

        handlers.run_garbage_collection(spec, keep_days, dry_run, as_json)


@contextmanager
def _exit_on_error(as_json: bool = False) -> Iterator[None]:
    """Convert an exception to one message and an exit code, without a traceback or a cell value."""
    try:
        yield
    except BrokenPipeError:
        raise  # stdout was closed, and Typer exits silently
    except Exception as error:
        from grimp_ops.cli.output import print_error
        from grimp_ops.pipeline.error_translation import is_debugging

        if is_debugging():
            raise
        raise typer.Exit(print_error(error, as_json)) from None
