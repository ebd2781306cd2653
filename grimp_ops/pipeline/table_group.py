"""Runs a spec with `tables`: each table is a one-table pipeline in its own store, and all share one run id."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from grimp_ops.connectors.base import (
    Destination,
    PublishReceipt,
    PublishRequest,
    check_source_location,
    check_target_is_not_source,
    create_destination,
    create_source,
)
from grimp_ops.connectors.transactions import Publication, check_together, publish_together
from grimp_ops.data.paths import redact_url
from grimp_ops.errors import GrimpError, InputError, ValidationFailed
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.pipeline.events import RunListener
from grimp_ops.pipeline.history import record_error
from grimp_ops.pipeline.links import LinkResolver
from grimp_ops.pipeline.results import RollbackResult, Run, StepResult
from grimp_ops.pipeline.rollback import restore_run
from grimp_ops.pipeline.runner import Runner
from grimp_ops.pipeline.steps import STEPS
from grimp_ops.pipeline.steps.base import TablePublisher
from grimp_ops.spec import Spec
from grimp_ops.state.run_history import RunHistory
from grimp_ops.storage.artifacts import ArtifactStore
from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.directories import list_directory, remove_path
from grimp_ops.storage.records import compute_digest

_REPORTS_DIRECTORY = "reports"


class TableGroupRunner:
    def __init__(self, run: Run, listener: RunListener | None = None) -> None:
        self._run, self._listener, self._specs = run, listener, run.spec.get_table_specs()
        self._cleaned_names = list(run.spec.get_cleaned_specs())
        self._runners: dict[str, Runner] = {}
        self._results: dict[str, dict[str, StepResult]] = {step: {} for step in STEPS}
        self._started_names: set[str] = set()  # the tables whose runner is in a step, and so records its failure

    def run_steps(self, steps: Sequence[str]) -> list[StepResult]:
        """Run `steps` for every table. If one table fails validation, no table is published."""
        try:
            call_with_error_translation(steps[0], self._run.spec, lambda: self._run_steps(steps))
        except GrimpError as error:
            self._record_stopped_tables(steps, error, self._started_names)
            error.report = self._write_report(str(error)) or error.report
            raise
        if failed_names := {name for results in self._results.values() for name, r in results.items() if not r.passed}:
            failure = ValidationFailed(f"Nothing is published, because tables.{min(failed_names)} failed its checks.")
            self._record_stopped_tables(steps, failure, failed_names)
        finished_steps = [step for step in steps if self._results[step]]
        report = self._write_report(None)
        return [self._combine_results(step).model_copy(update={"report": report}) for step in finished_steps]

    def _combine_results(self, step: str) -> StepResult:
        return _combine_results(
            {name: self._results[step][name] for name in self._specs if name in self._results[step]}
        )

    def _run_steps(self, steps: Sequence[str]) -> None:
        self._open_runs(steps[0])
        # Children are read first, so a parent that is inserted with its child meanwhile leaves no orphan.
        if "extract" in steps and not self._run_tables(
            _order_parents_first(self._run.spec, self._specs)[::-1], ["extract"]
        ):
            return
        self._resolve_links(steps[0])
        middle_steps = [step for step in steps if step not in ("extract", "publish")]
        if middle_steps and not self._run_tables(self._cleaned_names, middle_steps):
            return
        if "publish" in steps:
            self._publish_tables()

    def _open_runs(self, first_step: str) -> None:
        run = self._run
        if run.window and not run.spec.get_partition():
            raise InputError("A run of one partition needs 'partition: {column: ...}' in an entry of 'tables'.")
        if missing_names := [name for name, spec in self._specs.items() if spec.source is None]:
            raise InputError(f"The entry tables.{missing_names[0]} needs a 'source'.")
        if first_step == "extract":
            self._check_targets()
        for name in self._specs:
            with _name_table(name):
                check_source_location(self._specs[name].replace(name=run.spec.name, workdir=run.spec.workdir))
        ArtifactStore(run.spec).create_root()
        # A partitioned table is opened first, because only its runs can be found by their window.
        for name, spec in sorted(self._specs.items(), key=lambda item: item[1].partition is None):
            table_run = replace(run, spec=spec, window=run.window if spec.partition else None)
            with _name_table(name):
                self._runners[name] = Runner.open_run(table_run, first_step, self._listener)
            run = replace(run, run_id=self._runners[name].state.record.run_id)

    def _check_targets(self) -> None:
        """Each table's own run compares its target with its source only."""
        for name, spec in self._specs.items():
            if spec.target is not None:
                destination = create_destination(spec, self._run.window if spec.partition else None)
                for other in self._specs.values():
                    if other is not spec:
                        with _name_table(name):
                            check_target_is_not_source(create_source(other), destination)

    def _run_tables(self, names: Sequence[str], steps: Sequence[str]) -> bool:
        """Return whether all tables passed."""
        for name in names:
            with _name_table(name):
                self._run_table(name, steps)
        return all(result.passed for step in steps for result in self._results[step].values())

    def _run_table(self, name: str, steps: Sequence[str]) -> None:
        self._started_names.add(name)
        for result in self._runners[name].run_steps(steps):
            self._results[result.name][name] = result
        self._started_names.remove(name)

    def _record_stopped_tables(self, steps: Sequence[str], error: GrimpError, recorded_names: Collection[str]) -> None:
        """Give the history of each other table the reason why its run did not finish."""
        for name in self._cleaned_names:
            if name in self._runners and name not in (*recorded_names, *self._results["publish"]):
                step = next((step for step in steps if name not in self._results[step]), steps[-1])
                record_error(self._runners[name].create_context(), step, error)

    def _resolve_links(self, first_step: str) -> None:
        snapshots = {}
        for name, runner in self._runners.items():
            with _name_table(name):
                runner.require_accepted_batch("detect" if first_step == "extract" else first_step)
                snapshots[name] = runner.load_artifact("extract")
        resolver = LinkResolver(self._run.spec, snapshots)
        for name in self._cleaned_names:
            resolver.resolve_links(name, self._runners[name].state)
            self._runners[name].load_links()

    def _publish_tables(self) -> None:
        failed_names = []
        for name in self._cleaned_names:
            with _name_table(name):
                if not self._runners[name].load_artifact("validate").manifest.summary["passed"]:
                    failed_names.append(name)
        if failed_names:
            self._run_tables(failed_names, ["publish"])  # which writes nothing
            return

        def run_publish_step(name: str, publish_table: TablePublisher) -> None:
            self._runners[name].publish_table = publish_table
            self._run_table(name, ["publish"])

        _publish_nested(_order_parents_first(self._run.spec, self._cleaned_names), run_publish_step, self._run.dry_run)
        for name in self._specs.keys() - self._cleaned_names:
            self._runners[name].finish_evidence_run()

    def _write_report(self, error: str | None) -> str | None:
        from grimp_ops.report.table_group import TableSection, render_group_report

        if len(self._runners) < len(self._specs):
            return None
        with suppress(OSError):  # the targets may be published already, so the run must not fail
            sections = []
            for name in self._specs:
                path = self._runners[name].state.directory / "report.html"
                results = [results[name] for results in self._results.values() if name in results]
                summary = results[-1].model_dump() if results else {}
                page = path.read_text("utf-8") if path.exists() else None
                sections.append(TableSection(name, name in self._cleaned_names, summary, page))
            spec, state = self._run.spec, self._runners[self._cleaned_names[0]].state
            page = render_group_report(spec.name, state.record.run_id, spec.foreign_keys, sections, error)
            path = ArtifactStore(spec).root / _REPORTS_DIRECTORY / f"{state.directory.name}.html"
            write_bytes_atomically(path, page.encode())
            return redact_url(path)
        return None


def restore_tables(run: Run, rollback_id: str) -> RollbackResult:
    """Roll back all targets together. Children go first, because a merge deletes the keys that were inserted since."""
    specs, results = run.spec.get_cleaned_specs(), dict[str, RollbackResult]()

    def restore_table(name: str, publish_table: TablePublisher) -> None:
        table_run = replace(run, spec=specs[name], window=run.window if specs[name].partition else None)
        results[name] = restore_run(table_run, rollback_id, publish_table)

    _publish_nested(_order_parents_first(run.spec, specs)[::-1], restore_table)
    values = [results[name] for name in specs]
    return RollbackResult(
        run_id=rollback_id,
        restored_run_id=values[0].restored_run_id,
        partition=next((result.partition for result in values if result.partition), None),
        rows=sum(result.rows for result in values),
        target=", ".join(result.target for result in values if result.target),
        model_id=None,
        withdrawn_model_ids=[model_id for result in values for model_id in result.withdrawn_model_ids],
        withdrawn_model_partitions=sorted({name for result in values for name in result.withdrawn_model_partitions}),
        notes=[f"{name}: {note}" for name in specs for note in results[name].notes],
        tables=dict(zip(specs, values, strict=True)),
    )


def _order_parents_first(spec: Spec, names: Collection[str]) -> list[str]:
    """The targets may have foreign key constraints. A cycle keeps the order of `names`."""
    ordered, remaining = list[str](), list(names)
    while remaining:
        children = {key.table for key in spec.foreign_keys if key.parent in remaining and key.parent != key.table}
        ordered.append(next((name for name in remaining if name not in children), remaining[0]))
        remaining.remove(ordered[-1])
    return ordered


def _publish_nested(
    names: Sequence[str], run_table: Callable[[str, TablePublisher], None], is_dry_run: bool = False
) -> None:
    """Nest the calls of `run_table`: each checks its target before any writes, and ends after the commit."""
    pending, receipts = dict[str, Publication](), dict[str, PublishReceipt]()

    def publish_from(index: int) -> None:
        if index == len(names):
            write_tables = check_together if is_dry_run else publish_together
            receipts.update(zip(pending, write_tables(list(pending.values())), strict=True))
            return
        name = names[index]

        def publish_table(destination: Destination, request: PublishRequest) -> PublishReceipt:
            pending[name] = Publication(destination, request)
            publish_from(index + 1)
            return receipts[name]

        run_table(name, publish_table)
        if name not in pending:  # cached or skipped
            publish_from(index + 1)

    publish_from(0)


def remove_expired_reports(spec: Spec) -> None:
    """Remove the reports whose runs have been removed."""
    directory, store = (
        ArtifactStore(spec).root / _REPORTS_DIRECTORY,
        ArtifactStore(next(iter(spec.get_cleaned_specs().values()))),
    )
    files = set(list_directory(directory))
    for file in files - {f"{run.directory.name}.html" for run in RunHistory(store).list_runs()}:
        remove_path(directory / file)


@contextmanager
def _name_table(name: str) -> Iterator[None]:
    try:
        yield
    except GrimpError as error:
        error.args = (f"In tables.{name}: {error}",)
        raise


def _combine_results(results: Mapping[str, StepResult]) -> StepResult:
    """Return the totals of one step. Columns and checks are named `table.name`."""

    def qualify_names[T](get_field: Callable[[StepResult], Mapping[str, T]]) -> dict[str, T]:
        return {f"{table}.{name}": value for table, r in results.items() for name, value in get_field(r).items()}

    values, counts = list(results.values()), Counter[str]()
    for result in values:
        counts.update(result.counts)
    qualities = [result.quality for result in values if result.quality is not None]
    return StepResult(
        name=values[0].name,
        run_id=values[0].run_id,
        rows=sum(result.rows for result in values),
        column_types=qualify_names(lambda result: result.column_types),
        counts=dict(counts),
        by_column=qualify_names(lambda result: result.by_column),
        suggestions=qualify_names(lambda result: result.suggestions),
        quality=min(qualities, default=None),
        checks=[c | {"name": f"{table}.{c['name']}"} for table, result in results.items() for c in result.checks],
        passed=all(result.passed for result in values),
        notes=[f"{table}: {note}" for table, result in results.items() for note in result.notes],
        target=", ".join(result.target for result in values if result.target) or None,
        cached=all(result.cached for result in values),
        seconds=round(sum(result.seconds for result in values), 3),
        artifact=next((result.artifact for result in values if result.artifact), None),
        fingerprint=compute_digest([result.fingerprint for result in values]),
        digest=compute_digest([result.digest for result in values]),
        tables=dict(results),
    )
