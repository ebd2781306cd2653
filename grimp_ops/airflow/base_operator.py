"""The base class of the operators. It builds a task's run from its arguments, its Dag run and its connections."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk.exceptions import AirflowFailException

from grimp_ops.airflow.connections import apply_store_connection, get_database_url
from grimp_ops.airflow.links import ReportLink
from grimp_ops.airflow.partitions import get_configured_partition
from grimp_ops.data.paths import redact_url
from grimp_ops.errors import GrimpError, TransientError
from grimp_ops.pipeline import Run
from grimp_ops.pipeline.orchestration import (
    SpecSource,
    resolve_connections,
)
from grimp_ops.spec import Spec
from grimp_ops.spec.partitions import Window

HAND_EDITS_CONF_KEY = "hand_edits"  # in a Dag run's conf: "adopt" or "discard"
RUN_XCOM_KEY = "run"
_SIGTERM_EXIT_CODE = 143


class CleaningOperator(BaseOperator):
    """Continues the run of the nearest upstream `ExtractOperator`, or else the latest run in the workdir.

    :param spec: a `Spec`, or the path of its YAML file.
    :param overrides: spec keys to replace.
    :param store_conn_id: the connection of the object store.
    :param run_id: the run to continue, instead of the upstream one.
    :param partition: a day, a month, an hour or `start/end`.
    :param dry_run: write neither the target nor the partition history. Pass it to every operator of the run.
    """

    template_fields: Sequence[str] = ("spec", "overrides", "store_conn_id", "run_id", "partition", "store")
    template_fields_renderers = {"overrides": "json", "store": "json"}  # noqa: RUF012 (Airflow declares the type)
    operator_extra_links: Sequence[ReportLink] = (ReportLink(),)
    ui_color = "#d8efe4"
    starts_run = False

    def __init__(
        self,
        *,
        spec: SpecSource,
        overrides: Mapping[str, Any] | None = None,
        store_conn_id: str | None = None,
        run_id: str | None = None,
        partition: str | None = None,
        dry_run: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.spec = os.fspath(spec) if isinstance(spec, os.PathLike) else spec
        self.overrides = overrides
        self.store_conn_id = store_conn_id
        self.run_id = run_id
        self.partition = partition
        self.is_dry_run = dry_run  # BaseOperator has a method named dry_run
        # `store` is a template field because the API server, which serves reports, sees only those fields.
        static_spec = self._load_static_spec("name", "workdir")
        self.store = None
        if static_spec and not _is_template(static_spec.workdir):
            self.store = {"name": static_spec.name, "workdir": redact_url(static_spec.workdir)}
        self.relative_report_path: str | None = None
        self._is_executing = self._is_killed = False

    def execute_run(self, run: Run, context: Context) -> Any:
        """Do this operator's part of `run`, and return the XCom value."""
        raise NotImplementedError

    def execute(self, context: Context) -> Any:
        run = None
        self._is_executing = True
        try:
            run = self._build_run(context)
            return self.execute_run(run, context)
        except GrimpError as error:
            if run:
                self._record_report(run, error.report)
            # A library may have converted the SystemExit of `on_kill` to its own error.
            if isinstance(error, TransientError) or self._is_killed:
                raise
            message = str(error)
        finally:
            self._is_executing = False
        raise AirflowFailException(message)  # skips the retries

    def on_kill(self) -> None:
        """Exit the process. Airflow calls this from its SIGTERM handler, and would otherwise continue the task."""
        if self._is_executing:
            self._is_killed = True
            raise SystemExit(_SIGTERM_EXIT_CODE)

    def _build_run(self, context: Context) -> Run:
        templates = _read_path_templates(self.spec)
        spec = load_spec(self.spec, self.render_template(templates, context) | dict(self.overrides or {}))
        spec = spec.replace_hand_edits((getattr(context.get("dag_run"), "conf", None) or {}).get(HAND_EDITS_CONF_KEY))
        run_id, window = self._identify_run(spec, context)
        spec = apply_store_connection(resolve_connections(spec, get_database_url), self.store_conn_id)
        return Run(spec, run_id, window, self.is_dry_run)

    def _identify_run(self, spec: Spec, context: Context) -> tuple[str | None, Window | None]:
        """Return the run id and the partition window."""
        extract_task = None if self.run_id else self._find_upstream_extract()
        if extract_task is None:
            return self.run_id, self._get_explicit_window(spec, context)
        run = XComArg(extract_task, RUN_XCOM_KEY).resolve(context)
        return run["run_id"], run["partition"] and Window.parse(run["partition"])

    def _get_explicit_window(self, spec: Spec, context: Context) -> Window | None:
        partition = (spec.get_partition() and get_configured_partition(context)) or self.partition
        return Window.parse(str(partition)) if partition else None

    def _find_upstream_extract(self) -> CleaningOperator | None:
        """Search breadth-first. Task ids break ties."""
        tasks: Iterable[Any] = self.upstream_list
        visited_ids: set[str] = set()
        while tasks:
            if extract_tasks := [task for task in tasks if isinstance(task, CleaningOperator) and task.starts_run]:
                return min(extract_tasks, key=lambda task: task.task_id)
            visited_ids.update(task.task_id for task in tasks)
            parent_by_id = {parent.task_id: parent for task in tasks for parent in task.upstream_list}
            tasks = [task for task_id, task in parent_by_id.items() if task_id not in visited_ids]
        return None

    def _load_static_spec(self, *keys: str) -> Spec | None:
        """Return the spec with `keys` taken from `overrides`, or None if it is unknown until the task runs."""
        if _is_template(self.spec) or _is_template(self.overrides):
            return None
        overrides = {key: value for key, value in (self.overrides or {}).items() if key in keys}
        if any(isinstance(value, XComArg) for value in overrides.values()):
            return None
        try:
            return load_spec(self.spec, overrides)
        except GrimpError:
            if any(map(_is_template, overrides.values())):
                return None
            raise

    def _record_report(self, run: Run, report_path: str | None) -> None:
        from grimp_ops.storage.artifacts import ArtifactStore

        if report_path:
            self.log.info("Report: %s", report_path)
            self.relative_report_path = report_path.removeprefix(redact_url(ArtifactStore(run.spec).root)).lstrip("/")


def load_spec(source: SpecSource, overrides: Mapping[str, Any]) -> Spec:
    """Load the spec, and apply `overrides`. For a YAML spec, their relative paths start at its directory."""
    spec = Spec.load(source).replace(**overrides)
    return spec if isinstance(source, Spec) else spec.resolve_paths(Path(source).absolute().parent)


def _read_path_templates(source: SpecSource) -> dict[str, str]:
    """Return the templated `source` and `target` unresolved, because either may render to an absolute path."""
    spec = Spec.load(source)
    values = dict(spec) if isinstance(source, Spec) else yaml.safe_load(Path(source).read_bytes())
    return {key: values[key] for key in ("source", "target") if _is_template(values.get(key))}


def _is_template(value: Any) -> bool:
    """Return whether Airflow resolves `value` only when the task runs."""
    return isinstance(value, XComArg) or (isinstance(value, str) and ("{{" in value or "{%" in value))
