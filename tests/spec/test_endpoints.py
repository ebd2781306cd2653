from pathlib import Path

import pytest

from grimp_ops.errors import InputError
from grimp_ops.spec import Database, Spec


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://etl:sEcReT@db:5432/shop",
        "postgresql://etl:a@sEcReT/x@db/shop",
        "postgresql://etl:12?sEcReT=b@db/shop",
        "postgresql://db/shop?password=a@sEcReT",
        "mssql+pyodbc:///?odbc_connect=PWD%3DsEcReT",
        "host=db password=sEcReT",
    ],
)
def test_spec_text_omits_password(url):
    spec = Spec(source={"url": url, "table": "orders"})
    assert "sEcReT" not in f"{spec!r} {spec.model_dump_json()} {spec.source.label}"


def test_build_connection_url_expands_and_escapes_variables(monkeypatch):
    database = Database(url="postgresql://etl:${PW}@${HOST}/shop", table="orders")
    monkeypatch.setenv("HOST", "db:5432")
    with pytest.raises(InputError, match="environment variable PW"):
        database.build_connection_url()
    monkeypatch.setenv("PW", "a@b/c")
    assert database.build_connection_url() == "postgresql://etl:a%40b%2Fc@db:5432/shop"


@pytest.mark.parametrize(
    ("url", "resolved"),
    [
        ("sqlite:///data/shop.db", "sqlite:////specs/data/shop.db"),
        ("duckdb:////srv/shop.duckdb", "duckdb:////srv/shop.duckdb"),
        ("shop.duckdb", "duckdb:////specs/shop.duckdb"),
        ("postgresql:///shop", "postgresql:///shop"),
    ],
)
def test_resolve_path_makes_database_file_absolute(url, resolved):
    assert Database(url=url, table="t").resolve_path(Path("/specs")).build_connection_url() == resolved


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({}, "either 'table' or 'query'"),
        ({"table": "t", "url": "a.duckdb", "connection": "c"}, "either 'url' or 'connection'"),
        ({"table": "a.b.c"}, "schema.table"),
    ],
)
def test_spec_rejects_invalid_database(source, cause):
    with pytest.raises(InputError, match=cause):
        Spec(source=source)
