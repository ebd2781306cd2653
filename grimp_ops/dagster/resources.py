"""Resources for the database and the artifact store, which differ between deployments and hold secrets."""

import os
from typing import Any

import dagster as dg
from pydantic import Field

from grimp_ops.errors import InputError
from grimp_ops.spec import Spec

_SECRET_FIELD_SCHEMA: dict[str, Any] = {"dagster__is_secret": True}


class WarehouseResource(dg.ConfigurableResource):
    """A database. Its resource key must equal the `connection` of the spec's source or target."""

    url: str = Field(
        description="A SQLAlchemy URL. Use EnvVar, so that Dagster does not store it.",
        repr=False,
        json_schema_extra=_SECRET_FIELD_SCHEMA,
    )


class StoreResource(dg.ConfigurableResource):
    """The artifact store. Pass its resource key as `store`."""

    workdir: str | None = Field(None, description="A directory or an fsspec URL, which replaces the spec's.")
    storage_options: dict[str, Any] = Field(
        {}, description="fsspec options. Use EnvVar for secrets.", repr=False, json_schema_extra=_SECRET_FIELD_SCHEMA
    )

    def configure_spec(self, spec: Spec) -> Spec:
        options = {name: _resolve_variables(value) for name, value in self.storage_options.items()}
        return spec.replace(workdir=self.workdir or spec.workdir, storage_options=spec.storage_options | options)


def _resolve_variables(value: Any) -> Any:
    """Replace each `{"env": NAME}` in `value`: Dagster leaves an `EnvVar` in that form in an untyped field."""
    match value:
        case {"env": str(name), **other_items} if not other_items:
            if name not in os.environ:
                raise InputError(f"'storage_options' needs the environment variable {name}, which is not set.")
            return os.environ[name]
        case dict():
            return {key: _resolve_variables(item) for key, item in value.items()}
        case list():
            return [_resolve_variables(item) for item in value]
    return value
