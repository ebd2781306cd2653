"""The datasets and facets that the operators report to OpenLineage: names, types and counts, and no cell value.

Only the OpenLineage provider calls the methods that import this module.
"""

from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import sqlglot
from airflow.providers.openlineage.extractors import OperatorLineage
from openlineage.client.event_v2 import InputDataset, OutputDataset
from openlineage.client.facet_v2 import (
    column_lineage_dataset,
    data_quality_assertions_dataset,
    input_statistics_input_dataset,
    output_statistics_output_dataset,
    schema_dataset,
)
from sqlalchemy import make_url
from sqlglot.optimizer.scope import traverse_scope

from grimp_ops.data.paths import get_static_prefix, redact_url
from grimp_ops.pipeline import StepResult
from grimp_ops.spec import Database, Spec
from grimp_ops.spec.endpoints import DeltaEndpoint, IcebergEndpoint, get_ledger_table_name, split_table_name

# These follow OpenLineage's naming conventions, so that the names equal those from dbt and the SQL providers.
_SCHEME_BY_DIALECT = {"postgresql": "postgres", "mariadb": "mysql"}
_DEFAULT_PORT_BY_SCHEME = {"postgres": 5432, "mysql": 3306, "mssql": 1433, "redshift": 5439}
_DEFAULT_SCHEMA_BY_SCHEME = {"postgres": "public", "redshift": "public", "mssql": "dbo", "duckdb": "main"}


class DatasetName(NamedTuple):
    namespace: str
    name: str


def build_lineage(spec: Spec, result: StepResult | None, is_published: bool) -> OperatorLineage:
    """The source is the input, with the results of the checks. The target and its ledger are the outputs."""
    if spec.tables:
        parts = [
            build_lineage(table, result.tables.get(name) if result else None, is_published)
            for name, table in spec.get_table_specs().items()
        ]
        return OperatorLineage([d for part in parts for d in part.inputs], [d for part in parts for d in part.outputs])
    sources = list_dataset_names(spec.source)
    inputs = [InputDataset(*name, inputFacets=_build_input_facets(result)) for name in sources]
    is_table_source = len(sources) == 1 and not getattr(spec.source, "query", None)
    if is_table_source:
        inputs[0].facets = _build_schema_facets(result)
    if not is_published or spec.target is None:
        return OperatorLineage(inputs=inputs)
    outputs = [OutputDataset(*name) for name in (*list_dataset_names(spec.target), *_list_ledger_names(spec, result))]
    if result and outputs:
        outputs[0].facets = _build_schema_facets(result)
        if is_table_source:
            outputs[0].facets["columnLineage"] = _build_column_lineage(sources[0], result)
        statistics = output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet(rowCount=result.rows)
        outputs[0].outputFacets = {"outputStatistics": statistics}
    return OperatorLineage(inputs=inputs, outputs=outputs)


def list_dataset_names(endpoint: Any) -> list[DatasetName]:
    """Return the name of `endpoint`, or of each table that its query reads. A `connection` must be resolved."""
    if endpoint is None:
        return []
    if isinstance(endpoint, Database):
        return _list_table_names(endpoint, split_table_name(endpoint.table) if endpoint.table else None)
    if isinstance(endpoint, IcebergEndpoint):
        return [DatasetName(endpoint.address, endpoint.iceberg)]
    location = get_static_prefix(endpoint.delta if isinstance(endpoint, DeltaEndpoint) else endpoint)
    url = urlsplit(redact_url(location) if "://" in location else "")
    if url.scheme in ("", "file"):
        return [DatasetName("file", str(Path(url.path or location).expanduser().absolute()))]
    return [DatasetName(f"{url.scheme}://{url.netloc}", url.path.strip("/") or "/")]


def _list_ledger_names(spec: Spec, result: StepResult | None) -> list[DatasetName]:
    if isinstance(spec.target, Database):
        return _list_table_names(spec.target, get_ledger_table_name(spec.target, spec.publish.ledger))
    if isinstance(spec.target, DeltaEndpoint | IcebergEndpoint):
        return list_dataset_names(spec.target.get_ledger_endpoint(spec.publish.ledger))
    location = result.changes if result else None
    return list_dataset_names(location and (location.rpartition("/")[0] if "{" in str(spec.target) else location))


def _list_table_names(database: Database, table: tuple[str | None, str] | None) -> list[DatasetName]:
    url = make_url(database.build_connection_url())
    scheme = _SCHEME_BY_DIALECT.get(url.get_backend_name(), url.get_backend_name())
    catalog, _, default_schema = (url.database or "").partition("/")  # Snowflake's URL ends in database/schema
    port = url.port or _DEFAULT_PORT_BY_SCHEME.get(scheme)
    namespace = f"{scheme}://{url.host or 'localhost'}{f':{port}' if port else ''}"
    if scheme in ("duckdb", "sqlite"):
        path = Path(url.database or "").absolute()
        namespace, catalog, default_schema = f"{scheme}://{path}", path.stem if scheme == "duckdb" else "", ""
    elif scheme == "mysql":  # its schemas are its databases
        catalog, default_schema = "", catalog
    default_schema = default_schema or _DEFAULT_SCHEMA_BY_SCHEME.get(scheme, "")
    tables = [("", *table)] if table else _list_query_tables(database.query, scheme)
    names = (".".join(filter(None, (c or catalog, schema or default_schema, name))) for c, schema, name in tables)
    return [DatasetName(namespace, name) for name in sorted(set(names))]


def _list_query_tables(query: str | None, scheme: str) -> list[tuple[str, str | None, str]]:
    """The query itself is not reported, because its literals may be cell values."""
    try:
        scopes = traverse_scope(sqlglot.parse_one(query or "", dialect=sqlglot.Dialect.get(scheme)))
    except sqlglot.errors.SqlglotError:
        return []
    sources = (source for scope in scopes for source in scope.sources.values())
    return [(s.catalog, s.db, s.name) for s in sources if isinstance(s, sqlglot.exp.Table) and s.name]


def _build_schema_facets(result: StepResult | None) -> dict[str, Any]:
    if result is None or not result.column_types:
        return {}
    fields = [schema_dataset.SchemaDatasetFacetFields(name, type=text) for name, text in result.column_types.items()]
    return {"schema": schema_dataset.SchemaDatasetFacet(fields=fields)}


def _build_input_facets(result: StepResult | None) -> dict[str, Any]:
    if result is None:
        return {}
    facets: dict[str, Any] = {
        "inputStatistics": input_statistics_input_dataset.InputStatisticsInputDatasetFacet(rowCount=result.rows)
    }
    if result.checks:
        assertions = [
            data_quality_assertions_dataset.Assertion(
                assertion=check["name"].partition("__")[0],
                success=check["passed"],
                column=check.get("column"),
                name=check["name"],
                actual=None if check.get("unexpected") is None else f"{check['unexpected']} unexpected",
            )
            for check in result.checks
        ]
        facets["dataQualityAssertions"] = data_quality_assertions_dataset.DataQualityAssertionsDatasetFacet(assertions)
    return facets


def _build_column_lineage(source: DatasetName, result: StepResult) -> Any:
    fields = {
        name: column_lineage_dataset.Fields([column_lineage_dataset.InputField(*source, field=name)])
        for name in result.column_types
    }
    return column_lineage_dataset.ColumnLineageDatasetFacet(fields=fields)
