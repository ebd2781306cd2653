"""The spec that `init --url` prints for the tables of a database."""

import re
from collections.abc import Sequence

import yaml

from grimp_ops.cli.spec_template import format_comment
from grimp_ops.connectors.sql.catalog import read_catalog
from grimp_ops.dbt.spec_builder import URL_VARIABLE


def build_database_spec(url: str, names: Sequence[str]) -> str:
    catalog, comments = read_catalog(url, names), ["Review it before use. A table without a target is only evidence."]
    if re.search(r"://[^/]*:(?!\$\{\w+\}@).*@|\?", url):  # it may hold a password
        url = URL_VARIABLE
        comments.append(f"{URL_VARIABLE} is an environment variable with the database's SQLAlchemy URL.")
    comments += [f"Not declared, but suggested by the values: {key}" for key in catalog.proposed_foreign_keys]
    tables = {
        name: {
            "source": {"url": url, "table": _format_table_name(*table)},
            "target": {"url": url, "table": _format_table_name(table.schema, f"{table.name}_clean")},
            "key": catalog.keys[name],
        }
        for name, table in catalog.tables.items()
    }
    foreign_keys = list(map(str, [*catalog.declared_foreign_keys, *catalog.proposed_foreign_keys]))
    text = yaml.safe_dump({"tables": tables}, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    return "\n".join([*map(format_comment, comments), text + yaml.safe_dump({"foreign_keys": foreign_keys}, width=120)])


def _format_table_name(*parts: str) -> str:
    return ".".join(part if re.fullmatch(r"\w+", part) else '"' + part.replace('"', '""') + '"' for part in parts)
