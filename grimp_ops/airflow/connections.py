"""Converts Airflow connections to SQLAlchemy URLs and to fsspec storage options."""

from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.providers_manager_runtime import ProvidersManagerTaskRuntime

from grimp_ops.errors import InputError, TransientError
from grimp_ops.spec import Spec

_DIALECT_BY_CONNECTION_TYPE = {"postgres": "postgresql"}
_FILE_DIALECTS = ("sqlite", "duckdb")
_STATIC_AWS_EXTRAS = {"endpoint_url", "region_name", "aws_session_token"}


def get_database_url(conn_id: str) -> str:
    """Return the URL from the provider's hook. Without a hook, the connection type is the SQLAlchemy dialect."""
    from sqlalchemy import URL, make_url

    connection = _get_connection(conn_id)
    conn_type, extras = str(connection.conn_type), connection.extra_dejson
    if conn_type in ProvidersManagerTaskRuntime().hooks and conn_type != "generic":
        hook = connection.get_hook()
        if not hasattr(hook, "get_sqlalchemy_engine"):
            raise InputError(f"The connection {conn_id!r} has the type {conn_type!r}, which is not a database.")
        url = make_url(hook.get_uri())
        extras = {name: value for name, value in extras.items() if _is_driver_option(hook, name)}
    elif conn_type in _FILE_DIALECTS:
        # Airflow's convention puts the path in `host`. A connection written as a URI may put it in `schema`.
        url = URL.create(conn_type, database="/".join(filter(None, [connection.host, connection.schema])))
    else:
        url = URL.create(
            _DIALECT_BY_CONNECTION_TYPE.get(conn_type, conn_type),
            username=connection.login or None,
            password=connection.password or None,
            host=connection.host or None,
            port=connection.port,
            database=connection.schema or None,
        )
    query = {name: str(value) for name, value in extras.items() if value is not None} | dict(url.query)
    return url.set(query=query).render_as_string(hide_password=False)


def _is_driver_option(hook: Any, extra_name: str) -> bool:
    """Return whether the driver needs the extra `extra_name`, which `hook.get_uri()` may omit."""
    if hasattr(hook, "ignored_extra_options"):  # PostgresHook passes every other extra to the driver
        return extra_name not in hook.ignored_extra_options
    return extra_name.lower().startswith(("ssl", "tls"))  # omitting one could disable encryption


def apply_store_connection(spec: Spec, conn_id: str | None) -> Spec:
    """Return `spec` with the options of the connection `conn_id` added to its `storage_options`."""
    if not conn_id:
        return spec
    return spec.replace(storage_options=spec.storage_options | _get_storage_options(conn_id, spec))


def _get_storage_options(conn_id: str, spec: Spec) -> dict[str, Any]:
    from airflow.sdk.io import get_fs

    connection = _get_connection(conn_id)
    extras = connection.extra_dejson
    if connection.conn_type == "generic":
        return extras
    if connection.conn_type == "aws" and connection.login and extras.keys() <= _STATIC_AWS_EXTRAS:
        return {
            "key": connection.login,
            "secret": connection.password,
            "token": extras.get("aws_session_token"),
            "endpoint_url": extras.get("endpoint_url"),
            "client_kwargs": {"region_name": extras.get("region_name")},
        }
    locations = [location for location in (spec.workdir, spec.source, spec.target) if isinstance(location, str)]
    protocol = next((urlsplit(location).scheme for location in locations if "://" in location), "file")
    try:
        return get_fs(protocol, conn_id).storage_options
    except ValueError, ImportError:
        raise InputError(
            f"The connection {conn_id!r} needs the Airflow provider for {protocol}://. Install it, or use a "
            "connection of type 'generic' whose extra holds the fsspec options."
        ) from None


def _get_connection(conn_id: str) -> Connection:
    try:
        return Connection.get(conn_id)
    except AirflowNotFoundException:
        # Airflow raises the same error when its secrets backend is unavailable, so a retry may succeed.
        raise TransientError(f"The Airflow connection {conn_id!r} does not exist or cannot be read.") from None
