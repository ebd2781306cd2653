"""The dbt `sources.yml` that declares the tables of a database target."""

import json
from collections.abc import Sequence
from typing import Any

import yaml

from grimp_ops.connectors.sql.target import CHANGE_LOG_SUFFIX, RUN_LOG_SUFFIX
from grimp_ops.errors import InputError
from grimp_ops.spec import Database, Spec
from grimp_ops.spec.endpoints import get_ledger_table_name, split_table_name

SOURCE_NAME = "grimp_ops"
# For a nightly run: a warning after one missed night, and an error after two.
_FRESHNESS = {"warn_after": {"count": 26, "period": "hour"}, "error_after": {"count": 50, "period": "hour"}}


def build_sources_yaml(specs: Sequence[Spec]) -> str:
    """Declare the target, the ledger and the history of each spec. A table's age is that of the last published run."""
    tables_by_schema: dict[str | None, list[dict[str, Any]]] = {}
    for spec in specs:
        if not (isinstance(spec.target, Database) and spec.target.table):
            raise InputError("--sources needs a spec whose 'target' is a database table.")
        if "{" in f"{spec.target.table}{spec.publish.ledger}":
            raise InputError("dbt would read '{' in the name of the target or the ledger as Jinja. Rename the table.")
        schema, name = split_table_name(spec.target.table)
        ledger_schema, ledger_name = get_ledger_table_name(spec.target, spec.publish.ledger)
        run_log_path = {"identifier": name + RUN_LOG_SUFFIX} | ({"schema": schema} if schema else {})
        arguments = ", ".join(f"{key}={json.dumps(part, ensure_ascii=False)}" for key, part in run_log_path.items())
        query = f"select max(finished_at) from {{{{ this.replace_path({arguments}) }}}} where status = 'published'"
        for table_schema, table_name, description in (
            (schema, name, "The cleaned rows."),
            (ledger_schema, ledger_name, f"The ledger: each changed or flagged cell of {name}."),
            (schema, name + RUN_LOG_SUFFIX, f"Each run that cleaned {name}, failed runs too."),
            (schema, name + CHANGE_LOG_SUFFIX, f"Each change to {name}, with its run."),
        ):
            config = {"freshness": _FRESHNESS, "loaded_at_query": query}
            table = {"name": table_name, "description": description, "config": config}
            tables_by_schema.setdefault(table_schema, []).append(table)
    sources = [
        {"name": SOURCE_NAME, "schema": schema or "{{ target.schema }}", "loader": "grimp-ops", "tables": tables}
        for schema, tables in tables_by_schema.items()
    ]
    return yaml.safe_dump({"sources": sources}, sort_keys=False, allow_unicode=True, width=2**30)
