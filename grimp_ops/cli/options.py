"""Builds a spec from command-line options."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import yaml
from pydantic import BaseModel

from grimp_ops.errors import InputError
from grimp_ops.spec import Spec

_LITERALS = {"true": True, "false": False, "null": None}


def build_spec(
    source: str, settings: Sequence[str] | None, encoding: str | None, key: Sequence[str] | None, **options: Any
) -> Spec:
    """Return the spec for `source`, a table or a YAML spec, with the non-empty `options` as top-level keys."""
    if PurePath(source).suffix.lower() in (".yaml", ".yml"):
        spec = Spec.load(source)
    else:
        stem = PurePath(source.partition("?")[0]).name.partition(".")[0]
        spec = Spec(name=re.sub(r"\W", "_", stem) or "table", source=source)
    options["key"] = [name.strip() for names in key or () for name in names.split(",")]
    return apply_settings(spec.replace(**{name: value for name, value in options.items() if value}), settings, encoding)


def load_table_spec(spec: Path, settings: Sequence[str] | None, table: str | None) -> Spec:
    """Return the spec with `settings` applied, or its entry `table`."""
    return apply_settings(spec, settings).select_table(table, "--table")


def apply_settings(spec: Spec | Path, settings: Sequence[str] | None, encoding: str | None = None) -> Spec:
    """Return `spec` with each `KEY=VALUE` of `settings` applied, and then `encoding` as `file.encoding`."""
    values = dict(Spec.load(spec))
    for setting in [*(settings or ()), *([f"file.encoding={encoding}"] if encoding else [])]:
        name, separator, text = setting.partition("=")
        if not separator:
            raise InputError("--set takes KEY=VALUE, such as --set file.header_row=2.")
        path = name.strip().split(".")
        if path[0] == "columns" and len(path) > 3:  # a column name may contain dots
            path = ["columns", ".".join(path[1:-1]), path[-1]]
        values = _set_nested_value(values, path, _parse_value(path[-1], text))
    return Spec(**values)


def _set_nested_value(section: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    values = dict(section) if isinstance(section, dict | BaseModel) else {}
    return values | {path[0]: _set_nested_value(values.get(path[0]), path[1:], value)}


def _parse_value(name: str, text: str) -> Any:
    """Parse only lists and mappings as YAML, because it would misread `|`, `,` and `%d/%m/%Y`."""
    if text.startswith(("[", "{")) and name != "pattern":
        with suppress(yaml.YAMLError):
            return yaml.safe_load(text)
    return _LITERALS.get(text, text)
