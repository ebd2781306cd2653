"""Translates the relations, tests and constraints of a dbt manifest to the keys of a spec."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from grimp_ops.dbt.manifest import Manifest, Node, read_manifest
from grimp_ops.errors import InputError

URL_VARIABLE = "${WAREHOUSE_URL}"  # a manifest holds no connection
_TARGET_SUFFIX = "_cleaned"
_FOLD_NAME_BY_ADAPTER = {"postgres": str.lower, "redshift": str.lower, "snowflake": str.upper}  # for unquoted names
# A test with other settings tolerates some violations, so it is no rule for every cell.
_STRICT_TEST_CONFIG = {"where": "none", "severity": "error", "error_if": "!=0"}


@dataclass
class DbtSpec:
    keys: dict[str, Any]
    notes: list[str]  # one for each test that is not translated


@dataclass
class _Declarations:
    """What dbt declares about one relation."""

    columns: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    primary_keys: list[list[str]] = field(default_factory=list)
    unique_keys: list[list[str]] = field(default_factory=list)
    references: list[tuple[str, Node, str]] = field(default_factory=list)  # a column, its parent, the parent's column

    def choose_key(self) -> list[str]:
        """Prefer a primary key, then the fewest columns, then the first column that dbt lists."""
        required = [name for name, rules in self.columns.items() if rules.get("null_means") == "missing"]
        keys = [key for key in self.unique_keys if set(key) <= set(required)]
        return next(iter(self.primary_keys or sorted(keys, key=lambda key: (len(key), required.index(key[0])))), [])


def build_dbt_spec(manifest_path: Path, selectors: Sequence[str], url: str | None = None) -> DbtSpec:
    """Return the spec of one relation, or a spec with `tables` for several."""
    manifest = read_manifest(manifest_path)
    relations = list({node.unique_id: node for node in map(manifest.find_relation, selectors)}.values())
    if not relations:
        raise InputError("--dbt needs --select with the name of a model or a source.")
    is_unique = len({node.name for node in relations}) == len(relations)
    name_by_id = {n.unique_id: re.sub(r"\W", "_", n.name if is_unique else n.selector) for n in relations}
    tables, foreign_keys, notes = {}, [], list[str]()
    for relation in relations:
        name, declarations = name_by_id[relation.unique_id], _collect_declarations(manifest, relation, notes)
        database_url = url or _find_duckdb_file(manifest, manifest_path, relation) or URL_VARIABLE
        keys = {
            "source": {"url": database_url, "table": _format_table_name(manifest, relation)},
            "target": {"url": database_url, "table": _format_table_name(manifest, relation, _TARGET_SUFFIX)},
            "key": declarations.choose_key(),
            "columns": {column: rules for column, rules in declarations.columns.items() if rules},
        }
        tables[name] = {key: value for key, value in keys.items() if value}
        for column, parent, parent_column in declarations.references:
            foreign_key = f"{name}({column}) -> {name_by_id.get(parent.unique_id, parent.name)}({parent_column})"
            if parent.unique_id in name_by_id and len(relations) > 1:
                foreign_keys.append(foreign_key)
            else:
                notes.append(f"The foreign key {foreign_key} needs a spec with several tables: add to --select.")
    if len(tables) == 1:
        return DbtSpec({"name": name} | tables[name], notes)
    keys = {"name": manifest.metadata.project_name or "dbt", "tables": tables}
    return DbtSpec(keys | ({"foreign_keys": list(dict.fromkeys(foreign_keys))} if foreign_keys else {}), notes)


def _collect_declarations(manifest: Manifest, relation: Node, notes: list[str]) -> _Declarations:
    declarations = _Declarations()
    constraints = [(constraint.type, constraint.columns) for constraint in relation.constraints]
    for name, column in relation.columns.items():
        declarations.columns[_resolve_column(manifest, relation, name) or name] = {}
        constraints += [(constraint.type, [name]) for constraint in column.constraints]
    for constraint_type, names in constraints:
        _add_constraint(declarations, constraint_type, [_resolve_column(manifest, relation, n) or n for n in names])
    for test in manifest.list_tests(relation):
        if cause := _add_test(declarations, manifest, relation, test):
            notes.append(f"The test {test.name} is left to dbt: {cause}.")
    return declarations


def _add_constraint(declarations: _Declarations, constraint_type: str, names: list[str]) -> None:
    if constraint_type == "primary_key":
        declarations.primary_keys.append(names)
    elif constraint_type in ("unique", "unique_combination_of_columns"):
        declarations.unique_keys.append(names)
    elif constraint_type == "not_null":
        for name in names:
            declarations.columns[name]["null_means"] = "missing"


def _add_test(declarations: _Declarations, manifest: Manifest, relation: Node, test: Node) -> str | None:
    """Add what `test` declares, or return the reason why it cannot be translated."""
    assert test.test_metadata
    test_type, arguments = test.test_metadata.name, test.test_metadata.kwargs
    for key, strict_value in _STRICT_TEST_CONFIG.items():
        if str(test.config.get(key, strict_value)).lower().replace(" ", "") != strict_value:
            return f"its '{key}' tolerates some violations"
    declared_names = arguments.get("combination_of_columns") or [arguments.get("column_name") or ""]
    names = [name for text in declared_names if (name := _resolve_column(manifest, relation, str(text)))]
    if len(names) < len(declared_names):
        return "it does not test a plain column"
    if test_type in ("unique", "not_null", "unique_combination_of_columns"):
        _add_constraint(declarations, test_type, names)
    elif test_type == "accepted_values":
        if (values := _parse_accepted_values(arguments)) is None:
            return "its values are SQL or Jinja expressions"
        declarations.columns[names[0]]["allowed"] = values
    elif test_type == "accepted_range" and arguments.get("inclusive", True):
        bounds = {key: arguments[f"{key}_value"] for key in ("min", "max") if arguments.get(f"{key}_value") is not None}
        if not all(isinstance(bound, int | float | date) for bound in bounds.values()):
            return "its bounds are SQL expressions"
        declarations.columns[names[0]] |= bounds
    elif test_type == "relationships":
        parent = manifest.get_node(next((i for i in test.parent_ids if i != relation.unique_id), relation.unique_id))
        if not (parent_column := _resolve_column(manifest, parent, str(arguments.get("field")))):
            return "its 'field' is not a plain column"
        declarations.references.append((names[0], parent, parent_column))
    else:
        return "the spec has no such rule"
    return None


def _parse_accepted_values(arguments: dict[str, Any]) -> list[Any] | None:
    """dbt puts each value into SQL, between single quotes unless `quote` is false."""
    values = arguments.get("values")
    if not isinstance(values, list) or any(re.search(r"\{[{%]", str(value)) for value in values):
        return None
    values = [value for value in values if value is not None]
    if arguments.get("quote", True):
        return [value.replace("''", "'") if isinstance(value, str) else value for value in values]
    texts = [value for value in values if isinstance(value, str)]
    return values if all(re.fullmatch(r"-?\d+(\.\d+)?", text) for text in texts) else None


def _resolve_column(manifest: Manifest, relation: Node, text: str) -> str | None:
    """Return the column's name in the database, or None if `text` is an expression."""
    if quoted := re.fullmatch(r'(["`])([^"`]+)\1', text):
        return quoted[2]
    if text in relation.columns and relation.columns[text].quote:
        return text
    return _fold_name(manifest, text) if re.fullmatch(r"[^\W\d]\w*", text) else None


def _fold_name(manifest: Manifest, name: str) -> str:
    return _FOLD_NAME_BY_ADAPTER.get(manifest.metadata.adapter_type or "", str)(name)


def _format_table_name(manifest: Manifest, relation: Node, suffix: str = "") -> str:
    parts = [str(relation.schema_name), f"{relation.identifier or relation.alias or relation.name}{suffix}"]
    return ".".join('"' + part.replace('"', '""') + '"' if re.search(r'[."]', part) else part for part in parts)


def _find_duckdb_file(manifest: Manifest, manifest_path: Path, relation: Node) -> str | None:
    """dbt-duckdb names a database after its file, which is usually in the project's directory."""
    path = manifest_path.absolute().parent.parent / f"{relation.database}.duckdb"
    return str(path) if manifest.metadata.adapter_type == "duckdb" and path.is_file() else None
