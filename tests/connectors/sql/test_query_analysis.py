import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlglot import TokenType

from grimp_ops.connectors.sql.query_analysis import extract_view_query, find_references, list_outer_clauses


def list_table_names(sql, dialect="sqlite"):
    return {reference.name for reference in find_references(sql, dialect).tables}


@given(st.lists(st.sampled_from(["--", "/*", "*/", "''", '"', " from clean ", "\n", "(", ";"])).map("".join))
def test_find_references_ignores_string_literals(text):
    assert list_table_names(f"SELECT replace(code, '{text}', '-') FROM orders WHERE note <> '{text}'") == {"orders"}


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT (SELECT max(id) FROM clean) AS newest FROM raw", {"clean", "raw"}),
        ("WITH clean AS (SELECT * FROM raw) SELECT * FROM clean", {"raw"}),
        ("WITH clean AS (SELECT * FROM clean) SELECT * FROM clean", {"clean"}),
        ("SELECT * FROM (WITH clean AS (SELECT 1) SELECT * FROM clean), clean", {"clean"}),
        ("SELECT * FROM raw WHERE id IN clean", {"clean", "raw"}),
    ],
)
def test_find_references_resolves_subqueries_and_ctes(sql, expected):
    assert list_table_names(sql) == expected


def test_find_references_returns_every_name_of_unsupported_syntax(caplog):
    references = find_references("BEGIN RETURN QUERY SELECT * FROM mart.clean; END", "postgresql")
    assert ("", "mart", "clean") in references.tables
    assert "clean" in list_table_names("SELECT a b c d FROM clean", "unknown_dialect")
    assert not caplog.records


def test_extract_view_query_removes_the_create_clause():
    assert extract_view_query("CREATE VIEW v (a) AS SELECT 1 AS a", "sqlite").strip() == "SELECT 1 AS a"
    assert extract_view_query("SELECT 1 AS a", "postgresql") == "SELECT 1 AS a"


@pytest.mark.parametrize(
    ("sql", "is_ordered"),
    [
        ("SELECT * FROM raw ORDER BY abs(round(id))", True),
        ("SELECT 'order by' FROM raw -- order by id", False),
        ("SELECT rank() OVER (ORDER BY id) FROM raw", False),
    ],
)
def test_list_outer_clauses_finds_only_the_outer_order_by(sql, is_ordered):
    assert (TokenType.ORDER_BY in list_outer_clauses(sql, "mysql")) == is_ordered
