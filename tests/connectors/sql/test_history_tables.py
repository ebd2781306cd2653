from dataclasses import replace
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.connectors.history import HistoryEntry, RunStatus
from grimp_ops.data.shards import Shards
from tests.support.warehouses import build_publication

TIME = datetime(2027, 1, 2, 3, 4, 5, 678, tzinfo=UTC)


def build_entry(run_id, status, **fields):
    return HistoryEntry(run_id=run_id, status=status, started_at=TIME, finished_at=TIME, entry_id=run_id, **fields)


def test_read_history_returns_each_appended_entry_once(database):
    rows = pa.table({"run_id": [7, 8], "city": ["Bonn", "Kiel"]})  # the key has the name of a history column
    destination, request = build_publication(database, rows, key="run_id")
    ledger = [
        shard.set_column(
            shard.column_names.index("action"), "action", pc.if_else(pc.equal(shard["row"], 0), "filled", "flagged")
        )
        for shard in request.ledger
    ]
    published = build_entry("first", RunStatus.PUBLISHED, passed=True, row_count=2)
    failed = build_entry("second", RunStatus.FAILED, error="It's 100% 'broken'.")
    destination.publish_table(replace(request, ledger=Shards(ledger), history_entry=published))
    assert destination.append_history([published, failed])
    assert sorted(destination.read_history(), key=lambda entry: entry.run_id) == [published, failed]
    assert database.run_sql("SELECT run_id, key_run_id, action FROM clean_grimp_diff") == [("first", 7, "filled")]
