"""The implementation of `init`: a spec from a table or a dbt manifest, and optionally a suite and dbt sources."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from grimp_ops.cli import output
from grimp_ops.cli.handlers import extract_snapshot, report_step
from grimp_ops.cli.spec_template import build_spec_template, choose_key, format_comment
from grimp_ops.data.paths import create_temporary_directory
from grimp_ops.dbt.sources import build_sources_yaml
from grimp_ops.dbt.spec_builder import URL_VARIABLE, build_dbt_spec
from grimp_ops.detect.engine import detect_issues, fit_detectors
from grimp_ops.detect.state import DetectionState
from grimp_ops.errors import InputError
from grimp_ops.impute.null_meanings import find_null_meanings
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.spec import Spec
from grimp_ops.validate.suite_builder import build_suite

if TYPE_CHECKING:
    from grimp_ops.data.shards import Shards

_SUITE_SAMPLE_ROW_COUNT = 200_000  # bounds memory; its sampling error is far below the suite's tolerance


def print_table_spec(spec: Spec, suite_path: Path | None, sources_path: Path | None) -> None:
    """Print the spec that is inferred from the source of `spec`."""
    _check_new_files(suite_path, sources_path)
    if spec.tables and sources_path and not suite_path:  # such a spec is not inferred again
        _write_file(sources_path, build_sources_yaml(list(spec.get_cleaned_specs().values())))
        return
    sources_yaml = build_sources_yaml([spec]) if sources_path else ""
    with (
        output.display_progress() as listener,
        extract_snapshot(spec, listener) as table,
        create_temporary_directory() as directory,
    ):
        with report_step(listener, "detect"):
            call_with_error_translation("detect", spec, lambda: fit_detectors(table, spec, directory))
        state = DetectionState.load(directory)
        if suite_path:
            _write_file(
                suite_path, call_with_error_translation("detect", spec, lambda: _format_suite(table, state, spec))
            )
        findings = call_with_error_translation("detect", spec, lambda: find_null_meanings(table, state.columns))
        text = build_spec_template(state, spec.replace(expectations=suite_path) if suite_path else spec, findings)
    if sources_path:
        _write_file(sources_path, sources_yaml)
    _print_spec(text)


def print_database_spec(url: str, selectors: Sequence[str]) -> None:
    """Print a spec with the tables of a database, its declared foreign keys, and those that the values suggest."""
    from grimp_ops.cli.database_spec import build_database_spec

    names = [name for selector in selectors for name in selector.replace(",", " ").split()]
    _print_spec(call_with_error_translation("init", Spec(), lambda: build_database_spec(url, names)))


def print_dbt_spec(manifest_path: Path, selectors: Sequence[str], url: str | None, sources_path: Path | None) -> None:
    _check_new_files(sources_path)
    names = [name for selector in selectors for name in selector.replace(",", " ").split()]
    dbt_spec = build_dbt_spec(manifest_path, names, url)
    table_specs = [Spec(**keys) for keys in dbt_spec.keys.get("tables", {"": dbt_spec.keys}).values()]
    if sources_path:
        _write_file(sources_path, build_sources_yaml(table_specs))
    text = yaml.safe_dump(dbt_spec.keys, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    comments = ["From the tests and constraints of a dbt project. Review it before use.", *dbt_spec.notes]
    if URL_VARIABLE in text:
        comments.append(f"{URL_VARIABLE} is an environment variable with the database's SQLAlchemy URL.")
    _print_spec("\n".join([*map(format_comment, comments), text]))


def _format_suite(table: Shards, state: DetectionState, spec: Spec) -> str:
    sample = table.sample_rows(_SUITE_SAMPLE_ROW_COUNT)
    masked, _ = detect_issues(sample, 0, state, spec)
    suite = build_suite(spec.name, sample, masked, state.columns, spec.key or choose_key(state))
    return json.dumps(suite, indent=2, ensure_ascii=False) + "\n"


def _check_new_files(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if path.exists():
            raise InputError(f"{path} exists, and init replaces no file. Remove it, or choose another name.")


def _write_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _print_spec(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # a spec is UTF-8 under any console encoding
