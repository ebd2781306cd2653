"""What a SQL statement reads, and whether it orders its rows, according to sqlglot."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import sqlglot
from sqlglot import Dialect, TokenType, exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.scope import Scope, traverse_scope
from sqlglot.tokens import Token

from grimp_ops.errors import InputError

_SQLGLOT_DIALECTS = {"postgresql": "postgres", "mariadb": "mysql", "mssql": "tsql"}  # by SQLAlchemy's name


class TableReference(NamedTuple):
    """A table name as it is written. An omitted part is ""."""

    catalog: str
    schema: str
    name: str


@dataclass
class References:
    """A superset of what a statement reads. In DuckDB, a table name may also be a file path."""

    tables: set[TableReference] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)


def find_references(sql: str, dialect_name: str) -> References:
    """Return the tables and functions that `sql` names. If it is not a query that sqlglot parses, return every name."""
    references = References()
    tokens = _tokenize_sql(sql, dialect_name)
    for token, next_token in pairwise(tokens):
        if next_token.token_type is TokenType.L_PAREN:
            references.functions.add(token.text.casefold())
    query = _parse_query(sql, tokens, dialect_name)
    if query is None:
        references.tables = _list_token_names(tokens)
        return references
    cte_ids = {
        id(table)
        for scope in traverse_scope(query)
        for table in scope.tables
        if not table.db and isinstance(scope.cte_sources.get(table.name), Scope)
        # Without RECURSIVE, a CTE's own name in its body means a table.
        if all(cte.alias != table.name for cte in _list_enclosing_ctes(table))
    }
    for table in query.find_all(exp.Table):
        if isinstance(table.this, exp.Func):  # such as read_csv('orders.csv') or query_table('orders')
            for literal in table.this.find_all(exp.Literal, exp.Identifier):
                references.tables.add(TableReference("", "", literal.name))
                with suppress(InputError):  # the text need not be SQL
                    references.tables |= _list_token_names(_tokenize_sql(literal.name, dialect_name))
        elif id(table) not in cte_ids:
            references.tables.add(TableReference(table.catalog, table.db, table.name))
    for membership in query.find_all(exp.In):  # SQLite's `id IN orders`
        if name := membership.args.get("field"):
            references.tables.add(TableReference("", name.text("table"), name.name))
    return references


def list_outer_clauses(query: str, dialect_name: str) -> set[TokenType]:
    """Return the types of the tokens of `query` that are outside all parentheses, such as ORDER_BY and LIMIT."""
    depth, token_types = 0, set()
    for token in _tokenize_sql(query, dialect_name):
        depth += (token.token_type is TokenType.L_PAREN) - (token.token_type is TokenType.R_PAREN)
        if depth == 0:
            token_types.add(token.token_type)
    return token_types


def _get_dialect(dialect_name: str) -> Dialect:
    return (Dialect.get(_SQLGLOT_DIALECTS.get(dialect_name, dialect_name)) or Dialect)()


def _tokenize_sql(sql: str, dialect_name: str) -> list[Token]:
    with suppress(SqlglotError):  # its message quotes the query's literals
        return sqlglot.tokenize(sql, _get_dialect(dialect_name))
    raise InputError("The source's query, or a view or function that it uses, has an unterminated quote or comment.")


def _parse_query(sql: str, tokens: list[Token], dialect_name: str) -> exp.Query | None:
    # sqlglot logs the text of any other statement that it does not support.
    if tokens and tokens[0].token_type in (TokenType.SELECT, TokenType.WITH, TokenType.FROM, TokenType.L_PAREN):
        with suppress(SqlglotError, RecursionError):
            statements = [s for s in _get_dialect(dialect_name).parser().parse(tokens, sql) if s]
            if len(statements) == 1 and isinstance(statements[0], exp.Query):
                traverse_scope(statements[0])
                return statements[0]
    return None


def extract_view_query(definition: str, dialect_name: str) -> str:
    """Return the query of a CREATE VIEW statement. Some databases give only the query, which is returned as it is."""
    tokens = _tokenize_sql(definition, dialect_name)
    if not tokens or tokens[0].token_type is not TokenType.CREATE:
        return definition
    return next((definition[token.end + 1 :] for token in tokens if token.token_type is TokenType.ALIAS), definition)


def _list_enclosing_ctes(node: exp.Expression) -> list[exp.CTE]:
    cte = node.find_ancestor(exp.CTE)
    return [cte, *_list_enclosing_ctes(cte)] if cte else []


def _list_token_names(tokens: list[Token]) -> set[TableReference]:
    """Return each token as a table name, with the qualifiers that precede it."""
    references, parts, follows_dot = set(), ["", ""], False
    for token in tokens:
        if token.token_type is not TokenType.DOT:
            parts = [*(parts if follows_dot else ["", ""]), token.text]
            references.add(TableReference(*parts[-3:]))
        follows_dot = token.token_type is TokenType.DOT
    return references
