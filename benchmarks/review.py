"""The review page's response times. A run on generated orders is repeated until its ledger has --entries rows."""

import argparse
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fastapi.testclient import TestClient

from benchmarks.markdown import print_table
from grimp_ops.demo import FDS, KEY, generate
from grimp_ops.pipeline import Run, run_all
from grimp_ops.pipeline.runner import load_run_context
from grimp_ops.review.server import HOST, create_app
from grimp_ops.spec import Spec
from grimp_ops.state.run_history import RunHistory

_BASE_ROW_COUNT = 5000


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks review", description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000, help="the least number of ledger rows")
    with TemporaryDirectory() as directory:
        source = Path(directory, "orders.parquet")
        pq.write_table(generate(_BASE_ROW_COUNT).dirty, source)
        spec = Spec(source=source, workdir=directory, key=KEY, fds=FDS, model={"epochs": 2})
        run_all(Run(spec))
        row_count, entry_count = _repeat_run(spec, parser.parse_args(argv).entries)
        title = f"{entry_count:,} ledger rows of {row_count:,} table rows"
        print_table(["request", "s", "CPU s"], _time_requests(spec), title)


def _repeat_run(spec: Spec, min_entry_count: int) -> tuple[int, int]:
    """Replace the run's rows and ledger by repetitions with distinct keys, and return the length of each."""
    context = load_run_context(Run(spec))
    state = RunHistory(context.store).list_runs()[0]
    names_by_step = {"extract": ["table"], "impute": ["cleaned", "ledger"]}
    entry_count = context.get_input("impute").open_shards("ledger").num_rows
    repeat_count = spec.shard_rows // _BASE_ROW_COUNT
    shard_count = math.ceil(min_entry_count / (entry_count * repeat_count))
    artifacts = {step: context.get_input(step) for step in names_by_step}
    for step, names in names_by_step.items():
        writer = context.store.create_writer(step, "repeated")
        tables = {name: artifacts[step].read_shard(name, 0) for name in names}
        for index in range(shard_count):
            offsets = (index * repeat_count + np.arange(repeat_count)) * _BASE_ROW_COUNT
            writer.write_shard(index, **{name: _repeat_table(table, offsets) for name, table in tables.items()})
        context.store.commit_artifact(writer.build_artifact())
        state.write_step(step, state.read_step(step).model_copy(update={"artifact": writer.name}))
    return shard_count * repeat_count * _BASE_ROW_COUNT, shard_count * repeat_count * entry_count


def _repeat_table(table: pa.Table, offsets: np.ndarray) -> pa.Table:
    repeated = pa.concat_tables([table] * len(offsets))
    for name in {"row", *KEY} & set(table.column_names):
        values = (offsets[:, None] + table[name].to_numpy()).ravel()
        repeated = repeated.set_column(table.column_names.index(name), name, pa.array(values))
    return repeated


def _time_requests(spec: Spec) -> list[list[object]]:
    client = TestClient(create_app(spec, "token"), f"http://{HOST}", headers={"X-Review-Token": "token"})
    prefix, rows = f"/api/runs/{client.get('/api/runs').json()['runs'][0]['name']}", []

    def time_request(label: str, path: str, body: dict[str, Any] | None = None, **query: Any) -> Any:
        """After a change the page lists the groups again, so that is included."""
        start_time, start_cpu_time = perf_counter(), process_time()
        response = client.request("POST" if body else "GET", f"{prefix}/{path}", params=query, json=body)
        if body:
            client.get(f"{prefix}/groups").raise_for_status()
        rows.append([label, f"{perf_counter() - start_time:.2f}", f"{process_time() - start_cpu_time:.2f}"])
        return response.raise_for_status().json()

    groups = time_request("open the page", "groups")["groups"]
    time_request("filter by column", "groups", column="city")
    group = max((group for group in groups if group["proposal_count"]), key=lambda group: group["cell_count"])
    selection = {"group_id": group["group_id"]}
    row = time_request("list a group's cells", "cells", **selection)[0]["row"]
    time_request("a cell's row and evidence", "evidence", row=row, **selection)
    time_request("reject one cell", "decisions", selection | {"verdict": "reject", "row": row})
    label = f"accept a group of {group['proposal_count']:,} cells"
    saved = time_request(label, "decisions", selection | {"verdict": "accept"})
    other = next(other for other in groups if other is not group)
    row = client.get(f"{prefix}/cells", params={"group_id": other["group_id"]}).json()[0]["row"]
    time_request("reject one more cell", "decisions", {"group_id": other["group_id"], "verdict": "reject", "row": row})
    time_request("undo the group", "withdrawals", {"decided_at": saved["decided_at"]})
    return rows
