"""A run's ledger in DuckDB, grouped by pattern and ordered by the expected benefit of a review."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import pandas as pd
import pyarrow as pa

from grimp_ops.data.schemas import CHANGING_ACTIONS, DECISION_REASON
from grimp_ops.data.shards import Shards, connect_duckdb
from grimp_ops.decisions.cells import NULL_MARKER

# Heuristics. A cell's benefit is the probability that a review changes it, times one of these weights.
_WRITTEN_CELL_WEIGHT = 5  # a wrong value in the target is worse than a missing one
_LIKELY_NULL_WEIGHT = 0.1  # the confidence of such a suggestion assumes that the cell has a value

_ENTRY_SCHEMA = pa.schema(
    {"row": pa.int64(), "confidence": pa.float64()}
    | dict.fromkeys(
        ["column", "old_value", "new_value", "suggested_value", "action", "reason", "evidence"], pa.string()
    )
)
# A pattern is one old value with one proposal. The cells that share theirs with no other cell, and the nulls of a
# continuous column, are pooled by column, action and reason.
_CREATE_CELLS = f"""
    CREATE TABLE cells AS
    WITH proposals AS (
        SELECT row, "column", old_value, action, reason, evidence,
               CASE WHEN NOT isnan(confidence) THEN confidence END AS confidence,
               list_contains($changing_actions, action) AS is_written,
               CASE WHEN is_written THEN new_value ELSE suggested_value END AS proposal,
               is_written OR suggested_value IS NOT NULL AS has_proposal,
               (old_value IS NOT NULL OR NOT list_contains($continuous_names, "column")) AS has_pattern,
               hash("column", action, reason, old_value, proposal) AS pattern
        FROM entries WHERE reason IS DISTINCT FROM '{DECISION_REASON}'
    ), repeated AS (SELECT pattern FROM proposals WHERE has_pattern GROUP BY pattern HAVING count(*) > 1)
    SELECT * EXCLUDE (pattern, has_pattern),
           CASE WHEN pattern IN (FROM repeated) THEN pattern ELSE hash("column", action, reason) END AS group_id,
           coalesce(CASE WHEN is_written THEN {_WRITTEN_CELL_WEIGHT} * (1 - confidence)
                         WHEN reason IN ('true_null', 'optional_column') THEN {_LIKELY_NULL_WEIGHT} * confidence
                         WHEN has_proposal OR action = 'flagged' THEN confidence END, 0) AS benefit
    FROM proposals ORDER BY group_id"""
_EXCLUDE_DECIDED = f"""
    ANTI JOIN decided d ON d.row = c.row AND d."column" = c."column"
    ANTI JOIN (FROM decided WHERE row < 0) v
        ON v.source_value = coalesce(c.old_value, '{NULL_MARKER}') AND v."column" = c."column"
"""
# One key decides a whole pattern, so its benefits add up. Pooled cells are read one by one.
_SELECT_GROUPS = """
    SELECT group_id, any_value("column") AS "column", any_value(action) AS action, any_value(reason) AS reason,
           count(*) AS cell_count, count(*) FILTER (has_proposal) AS proposal_count, bool_or(is_written) AS is_written,
           avg(confidence) AS confidence, min(hash(old_value, proposal)) = max(hash(old_value, proposal)) AS is_uniform,
           arg_min_null(old_value, row) AS old_value, arg_min_null(proposal, row) AS proposal,
           round(CASE WHEN is_uniform THEN sum(benefit) ELSE max(benefit) END, 6) AS total_benefit
    FROM pending WHERE {condition} GROUP BY group_id"""
# Only the groups with a newly decided or a withdrawn cell are computed again.
_UPDATE_DECISIONS = f"""
    CREATE OR REPLACE TABLE new_decided AS
        SELECT DISTINCT row, "column", CASE WHEN row < 0 THEN source_value END AS source_value FROM active;
    CREATE OR REPLACE TABLE differences AS
        (FROM new_decided EXCEPT FROM decided) UNION (FROM decided EXCEPT FROM new_decided);
    CREATE OR REPLACE TABLE decided AS FROM new_decided;
    CREATE OR REPLACE TABLE stale AS
        SELECT group_id FROM cells SEMI JOIN differences USING (row, "column")
        UNION SELECT group_id FROM cells SEMI JOIN (FROM differences WHERE row < 0) USING ("column");
    DELETE FROM groups WHERE group_id IN (FROM stale);
    INSERT INTO groups {_SELECT_GROUPS.format(condition="group_id IN (FROM stale)")}"""
_FILTER_CONDITION = """coalesce("column" = $column, true) AND coalesce(action = $action, true)"""


class GroupIndex:
    """The undecided cells of one ledger. It is not thread-safe."""

    def __init__(self, ledger: Shards, continuous_names: Collection[str]) -> None:
        self._stack = ExitStack()
        self._connection = connection = self._stack.enter_context(connect_duckdb())
        connection.execute("SET enable_progress_bar = false")
        connection.from_arrow(_ENTRY_SCHEMA.empty_table()).create("entries")
        names = [name for name in _ENTRY_SCHEMA.names if name in ledger.schema.names]  # format 1 has no suggestions
        for index in range(len(ledger)):
            connection.register("shard", ledger.read_shard(index, names))
            connection.execute("INSERT INTO entries BY NAME FROM shard")
        connection.unregister("shard")
        parameters = {"changing_actions": list(map(str, CHANGING_ACTIONS)), "continuous_names": list(continuous_names)}
        connection.execute(_CREATE_CELLS, parameters)
        connection.execute(f"CREATE TABLE applied AS FROM entries WHERE reason = '{DECISION_REASON}'")
        connection.execute('CREATE TABLE decided (row BIGINT, "column" TEXT, source_value TEXT)')
        connection.execute(f"DROP TABLE entries; CREATE VIEW pending AS FROM cells c {_EXCLUDE_DECIDED}")
        connection.execute(f"CREATE TABLE groups AS {_SELECT_GROUPS.format(condition='true')}")

    def close(self) -> None:
        self._stack.close()

    def set_decisions(self, active: pd.DataFrame) -> None:
        """Hide the cells that the `active` decisions cover."""
        connection = self._connection
        connection.register("active", pa.table(active[["row", "column", "source_value"]].reset_index(drop=True)))
        connection.execute(_UPDATE_DECISIONS)
        connection.unregister("active")

    def list_groups(self, column: str | None, action: str | None, offset: int, limit: int) -> dict[str, Any]:
        """Return a page of the groups that match the filters, with their totals."""
        filters = {"column": column, "action": action}
        selection = f"FROM groups WHERE {_FILTER_CONDITION}"
        (totals,) = self._fetch_rows(
            f"SELECT count(*) AS group_count, coalesce(sum(cell_count), 0)::BIGINT AS cell_count {selection}", filters
        )
        groups = self._fetch_rows(
            f"SELECT * REPLACE (group_id::TEXT AS group_id) {selection} "
            "ORDER BY total_benefit DESC, cell_count DESC, group_id LIMIT $limit OFFSET $offset",
            filters | {"limit": limit, "offset": offset},
        )
        return totals | {"groups": groups}

    def count_cells(self, field_name: str) -> dict[str, int]:
        """Return the number of undecided cells for each value of `field_name`, "column" or "action"."""
        query = f'SELECT "{field_name}", sum(cell_count)::BIGINT FROM groups GROUP BY 1 ORDER BY 2 DESC, 1'
        return dict(self._connection.execute(query).fetchall())

    def list_cells(self, group_id: int, offset: int, limit: int) -> list[dict[str, Any]]:
        return self._fetch_rows(
            "SELECT * EXCLUDE (group_id, benefit) FROM pending WHERE group_id = $id::UBIGINT "
            "ORDER BY benefit DESC, row LIMIT $limit OFFSET $offset",
            {"id": group_id, "limit": limit, "offset": offset},
        )

    def find_cell(self, group_id: int, row: int) -> dict[str, Any] | None:
        query = "FROM cells WHERE group_id = $id::UBIGINT AND row = $row"
        return next(iter(self._fetch_rows(query, {"id": group_id, "row": row})), None)

    def select_cells(self, group_id: int, row: int | None, skipped_rows: Collection[int]) -> pa.Table:
        """Return the undecided cells of a group in table order, or only the one in `row`."""
        return self._connection.sql(
            'SELECT row, "column", old_value, proposal, has_proposal FROM pending WHERE group_id = $id::UBIGINT '
            "AND coalesce(row = $row, true) AND NOT list_contains($skipped::BIGINT[], row) ORDER BY row",
            params={"id": group_id, "row": row, "skipped": list(skipped_rows)},
        ).to_arrow_table()

    def count_withdrawn_cells(self) -> dict[str, int]:
        """Return, by column, the cells that the run took from decisions that are no longer active."""
        query = f'SELECT c."column", count(*) FROM applied c {_EXCLUDE_DECIDED} GROUP BY 1'
        return dict(self._connection.execute(query).fetchall())

    def _fetch_rows(self, query: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
        cursor = self._connection.execute(query, parameters)
        names = [description[0] for description in cursor.description]
        return [dict(zip(names, values, strict=True)) for values in cursor.fetchall()]
