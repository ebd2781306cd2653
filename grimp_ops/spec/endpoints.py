"""Sources and targets, and the `publish` section."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import quote

from pydantic import BeforeValidator, Discriminator, Field, SecretStr, Tag, field_validator, model_validator

from grimp_ops.errors import InputError
from grimp_ops.spec.sections import Section

DELTA_LOG_DIRECTORY = "_delta_log"

_DEFAULT_DATABASE_FILE = "warehouse.duckdb"
_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)\}")
_EMBEDDED_URL_PATTERN = re.compile(r"((?:sqlite|duckdb)(?:\+\w+)?:///)(.+)")
_SERVER_URL_PATTERN = re.compile(r"(\w+)(?:\+\w+)?://(?:[^?]*@)?([\w.:/${}\[\]-]*)(?:\?\w+=[^@]*)?")
_IDENTIFIER_PATTERN = r'"(?:[^"]|"")+"|[^."]+'
LEDGER_SUFFIX = "_changes"


class Database(Section):
    """A table or a query. `url` is SQLAlchemy's or a DuckDB file's path, and may hold `${VARIABLES}`."""

    connector_name: ClassVar[str] = "sql"

    url: SecretStr | None = None
    connection: str | None = None
    table: str | None = None
    query: str | None = None

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        if bool(self.table) == bool(self.query):
            raise ValueError("give either 'table' or 'query'")
        if self.url and self.connection:
            raise ValueError("give either 'url' or 'connection'")
        if self.table:
            split_table_name(self.table)
        return self

    @property
    def address(self) -> str:
        """The URL without user, password or options, which is safe to log and to fingerprint."""
        if self.connection:
            return f"connection://{self.connection}"
        return _get_address(self._get_unexpanded_url())

    @property
    def label(self) -> str:
        return f"{self.table or 'a query'} in {self.address}"

    def replace_url(self, url: str) -> Database:
        """Return the same table or query at `url`, which replaces `connection` too."""
        return Database(url=SecretStr(url), table=self.table, query=self.query)

    def resolve_path(self, base_directory: Path) -> Database:
        """Return a copy whose SQLite or DuckDB file is resolved against `base_directory`."""
        url = self._get_unexpanded_url()
        resolved_url = _resolve_embedded_url(url, base_directory)
        return self if self.connection or resolved_url == url else self.replace_url(resolved_url)

    def build_connection_url(self) -> str:
        """Return the URL with its environment variables expanded. It may hold a password, so never log it."""
        if self.connection:
            raise InputError(
                f"The connection {self.connection!r} is known only to Airflow or Dagster. Give 'url' instead."
            )
        return _expand_variables(self._get_unexpanded_url(), "The database's url")

    def _get_unexpanded_url(self) -> str:
        url = self.url.get_secret_value() if self.url else _DEFAULT_DATABASE_FILE
        return f"duckdb:///{url}" if "://" not in url and url.endswith((".duckdb", ".ddb")) else url


Location = Annotated[str, BeforeValidator(lambda path: str(path) if isinstance(path, os.PathLike) else path)]


class DeltaEndpoint(Section):
    """A Delta Lake table at a path or a URL."""

    connector_name: ClassVar[str] = "delta"
    missing_table_hint: ClassVar[str] = f" A Delta table is a directory that contains {DELTA_LOG_DIRECTORY}."

    delta: Location

    @property
    def label(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.delta).rstrip("/") if "://" in self.delta else self.delta

    def resolve_path(self, base_directory: Path) -> DeltaEndpoint:
        return self if "://" in self.delta else DeltaEndpoint(delta=str(base_directory / Path(self.delta).expanduser()))

    def get_ledger_endpoint(self, name: str | None) -> DeltaEndpoint:
        """Return the table `name` in the same directory, by default this table's name with `_changes`."""
        directory, separator, own_name = self.delta.rstrip("/").rpartition("/")
        return DeltaEndpoint(delta=directory + separator + (name or f"{own_name}_changes"))


class IcebergEndpoint(Section):
    """An Iceberg table. `catalog` has pyiceberg's catalog properties and `name`, and may hold `${VARIABLES}`."""

    connector_name: ClassVar[str] = "iceberg"
    missing_table_hint: ClassVar[str] = " If its catalog is not named 'default', give that 'name' in 'catalog'."

    iceberg: str
    catalog: dict[str, SecretStr] = Field({})

    @field_validator("iceberg")
    @classmethod
    def _check_table_name(cls, name: str) -> str:
        if not re.fullmatch(r"[^.]+(\.[^.]+)+", name):
            raise ValueError(f"{name!r} is not of the form 'namespace.table'")
        return name

    @field_validator("catalog", mode="before")
    @classmethod
    def _convert_to_text(cls, catalog: Any) -> Any:
        if not isinstance(catalog, dict):
            return catalog
        catalog = {key: str(value).lower() if isinstance(value, bool) else value for key, value in catalog.items()}
        return {key: str(v) if isinstance(v, int | float | os.PathLike) else v for key, v in catalog.items()}

    @property
    def address(self) -> str:
        """The catalog's URI without credentials, or else its name."""
        if "uri" in self.catalog:
            return _get_address(self.catalog["uri"].get_secret_value())
        return self.catalog["name"].get_secret_value() if "name" in self.catalog else "default"

    @property
    def label(self) -> str:
        return f"{self.iceberg} in {self.address}"

    def resolve_path(self, base_directory: Path) -> IcebergEndpoint:
        """Return a copy whose SQLite catalog and its warehouse directory are resolved against `base_directory`."""
        catalog = {key: value.get_secret_value() for key, value in self.catalog.items()}
        if _EMBEDDED_URL_PATTERN.fullmatch(catalog.get("uri", "")):
            catalog["uri"] = _resolve_embedded_url(catalog["uri"], base_directory)
            if not re.search(r"^\w+:|\$", catalog.get("warehouse", "$")):
                catalog["warehouse"] = str(base_directory / Path(catalog["warehouse"]).expanduser())
        return self.model_validate({"iceberg": self.iceberg, "catalog": catalog})

    def get_ledger_endpoint(self, name: str | None) -> IcebergEndpoint:
        """Return the table `name`, by default in this namespace, or else this table's name with `_changes`."""
        if name and "." not in name:
            name = f"{self.iceberg.rpartition('.')[0]}.{name}"
        return self.model_copy(update={"iceberg": name or f"{self.iceberg}_changes"})

    def build_properties(self) -> dict[str, str]:
        """Return `catalog` with its environment variables expanded. It may hold a password, so never log it."""
        return {k: _expand_variables(v.get_secret_value(), f"The catalog's {k}") for k, v in self.catalog.items()}


def _get_endpoint_tag(value: Any) -> str:
    if isinstance(value, dict):
        return next((f"<{key}>" for key in ("delta", "iceberg") if key in value), "<sql>")
    return f"<{getattr(value, 'connector_name', 'file')}>" if isinstance(value, Section) else "<file>"


LakehouseEndpoint = DeltaEndpoint | IcebergEndpoint
Endpoint = Annotated[
    Annotated[Location, Tag("<file>")]
    | Annotated[Database, Tag("<sql>")]
    | Annotated[DeltaEndpoint, Tag("<delta>")]
    | Annotated[IcebergEndpoint, Tag("<iceberg>")],
    Discriminator(_get_endpoint_tag),
]


def _get_address(url: str) -> str:
    if _EMBEDDED_URL_PATTERN.fullmatch(url) or _VARIABLE_PATTERN.fullmatch(url):
        return url.partition("?")[0]
    server = _SERVER_URL_PATTERN.fullmatch(url)
    return f"{server[1]}://{server[2]}" if server else "database"


def _resolve_embedded_url(url: str, base_directory: Path) -> str:
    embedded = _EMBEDDED_URL_PATTERN.fullmatch(url)
    if not embedded or embedded[2].startswith(("$", ":memory:", "file:")):
        return url
    return f"{embedded[1]}{base_directory / Path(embedded[2]).expanduser()}"


def _expand_variables(text: str, description: str) -> str:
    """Replace each `${VARIABLE}`, with percent-encoding in the credentials and the query string of a URL."""

    def expand_variable(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise InputError(f"{description} needs the environment variable {variable[1]}.")
        value, prefix = os.environ[variable[1]], text[: variable.start()]
        needs_escape = "?" in prefix or ("://" in prefix and "@" in text[variable.end() :])
        return quote(value, safe="") if needs_escape else value

    return _VARIABLE_PATTERN.sub(expand_variable, text)


def split_table_name(table: str) -> tuple[str | None, str]:
    """Split `schema.name` into its parts. A part that contains a dot or a quote must be in double quotes."""
    match = re.fullmatch(rf"(?:({_IDENTIFIER_PATTERN})\.)?({_IDENTIFIER_PATTERN})", table)
    if not match:
        raise ValueError(f"{table!r} is not of the form 'table' or 'schema.table'")
    schema, name = (p[1:-1].replace('""', '"') if p and p[0] == '"' else p for p in match.groups())
    return schema, name


class PublishSpec(Section):
    strategy: Literal["replace", "merge"] = "replace"
    ledger: str | None = None  # the ledger table; None: the target's name with the suffix `_changes`
    allow_empty: bool = False  # an empty extract may empty the target or its partition
    hand_edits: Literal["stop", "adopt", "discard"] = "stop"  # for edited cells of a target that has a key
    allow_overwrite: bool = False  # the target may hold rows that another program wrote

    @field_validator("ledger")
    @classmethod
    def _check_ledger_name(cls, ledger: str | None) -> str | None:
        if ledger is not None:
            split_table_name(ledger)
        return ledger


def get_ledger_table_name(target: Database, ledger: str | None) -> tuple[str | None, str]:
    """Return the schema and the name. `ledger` is the spec's `publish.ledger`."""
    schema, name = split_table_name(str(target.table))
    ledger_schema, ledger_name = split_table_name(ledger) if ledger else (None, name + LEDGER_SUFFIX)
    return ledger_schema or schema, ledger_name
