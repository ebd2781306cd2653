"""Selects the adapter of a database URL, opens it, and translates its errors."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from grimp_ops.connectors.sql.adapter import SqlAdapter
from grimp_ops.errors import InputError, TransientError, build_missing_extra_error
from grimp_ops.registry import Registry
from grimp_ops.spec import Database

_FILE_BACKENDS = ("duckdb", "sqlite")


# The keys are SQLAlchemy's backend names. Any other backend uses "generic".
SQL_ADAPTER_REGISTRY = Registry[type[SqlAdapter]](
    {
        "postgresql": "grimp_ops.connectors.sql.postgres:PostgresAdapter",
        "postgres": "grimp_ops.connectors.sql.postgres:PostgresAdapter",
        "duckdb": "grimp_ops.connectors.sql.duckdb:DuckDBAdapter",
        "sqlite": "grimp_ops.connectors.sql.sqlite:SQLiteAdapter",
        "mysql": "grimp_ops.connectors.sql.mysql:MySQLAdapter",
        "mariadb": "grimp_ops.connectors.sql.mysql:MySQLAdapter",
        "generic": "grimp_ops.connectors.sql.generic:GenericAdapter",
    }
)


@contextmanager
def open_adapter(database: Database, is_writable: bool = False, operation: str = "read") -> Iterator[SqlAdapter]:
    """Connect to `database`, and translate driver errors into errors that contain no cell value and no password.

    Unless `is_writable`, the transaction is read-only and sees one snapshot. `operation` is for error messages.
    """
    url, path = _parse_url(database), get_database_path(database)
    if path and is_writable:
        path.parent.mkdir(parents=True, exist_ok=True)
    backend = url.get_backend_name()
    try:
        adapter_class = SQL_ADAPTER_REGISTRY.load_factory(backend if backend in SQL_ADAPTER_REGISTRY else "generic")
    except ImportError as error:
        if error.name == "psycopg":
            raise build_missing_extra_error("postgres") from None
        raise
    try:
        adapter = adapter_class(url, is_writable)
        try:
            yield adapter
        finally:
            with suppress(Exception):  # a server that disconnected has rolled back the transaction
                adapter.close()
        return
    except Exception as error:
        info = adapter_class.describe_error(error)
        if info is None:
            raise
    cause = info.message.replace(str(url.password), "***") if url.password else info.message
    error_class = TransientError if info.is_transient else InputError
    failure = error_class(f"Cannot {operation} {database.label}: {cause.rstrip('.')}.")
    try:
        raise failure
    finally:
        failure.__context__ = None  # the driver's error, which orchestrators would log


def get_database_path(database: Database) -> Path | None:
    """Return the path of a SQLite or DuckDB file, and None for a server."""
    url = _parse_url(database)
    if url.get_backend_name() not in _FILE_BACKENDS:
        return None
    if url.database in (None, "", ":memory:"):
        raise InputError("A database in memory is lost after each step. Name a file in 'url'.")
    return Path(str(url.database)).absolute()


def _parse_url(database: Database) -> URL:
    text, url = database.build_connection_url(), None
    with suppress(ArgumentError, ValueError):
        url = make_url(text)
    # An unescaped @ or / in a password moves the rest of it into parts that messages show.
    if url is None or (url.get_backend_name() not in _FILE_BACKENDS and "@" in f"{url.host}{url.database}"):
        raise InputError(
            "The database's url is not of the form dialect://user:password@host:port/database. "
            "Write the password as ${VARIABLE}, and any character in it is safe."
        )
    return url
