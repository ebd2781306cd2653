"""The review of one run: its undecided cells, the pipeline's decisions, and their effect on the next run."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from grimp_ops.data.arrays import to_mask
from grimp_ops.data.shards import Shards
from grimp_ops.decisions.application import select_decided_cells
from grimp_ops.decisions.cells import KEY_SEPARATOR, NULL_MARKER, format_cells
from grimp_ops.decisions.resolution import Status
from grimp_ops.decisions.service import ConflictError, DecisionService
from grimp_ops.detect.state import DetectionState
from grimp_ops.errors import InputError
from grimp_ops.pipeline.steps.detect import STATE_DIRECTORY_NAME
from grimp_ops.review.evidence import EvidenceFinder
from grimp_ops.review.groups import GroupIndex
from grimp_ops.spec import Spec
from grimp_ops.state.run_history import RunState
from grimp_ops.storage.artifacts import Artifact, ArtifactStore

_MAX_CACHED_COLUMN_COUNT = 48  # each of one shard, so a few megabytes
_IDENTITY_NAMES = ["key", "column", "value", "source_value", "decided_at"]


class DecisionRequest(BaseModel):
    """A verdict on the undecided cells of a group, or on its cell in `row`."""

    group_id: int
    verdict: Literal["accept", "reject", "edit"]
    row: int | None = None
    skipped_rows: list[int] = []
    value: str | None = None  # of an edit; None is a true null
    is_by_value: bool = False  # covers every cell with the same old value, in later runs too
    author: str | None = None


class _CachedShards(Shards):
    """Keeps the columns that were read last, because each verdict reads the same few again."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards.parts)
        self._read_column = lru_cache(_MAX_CACHED_COLUMN_COUNT)(lambda index, name: shards.read_shard(index, [name])[0])

    def read_shard(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        names = self.schema.names if columns is None else list(columns)
        return pa.table([self._read_column(index, name) for name in names], names)


class ReviewSession:
    """It is not thread-safe."""

    def __init__(self, spec: Spec, run: RunState) -> None:
        self._spec = spec
        extract, detect, impute = (_open_artifact(spec, run, step) for step in ("extract", "detect", "impute"))
        self._source, self._cleaned = map(_CachedShards, (extract.open_shards("table"), impute.open_shards("cleaned")))
        spec.check_columns(self._source.schema.names)
        state = DetectionState.load(detect.get_verified_path(STATE_DIRECTORY_NAME))
        self._service = DecisionService(spec, self._source, lambda: state.column_by_name)
        self._evidence = EvidenceFinder(extract.open_shards("table"), state.holding_fds)
        self.groups = GroupIndex(impute.open_shards("ledger"), [c.name for c in state.columns if c.is_continuous])
        self._rows: pa.Table | None = None
        self._load_decisions(None)

    def refresh_decisions(self) -> None:
        """Read the store, which other people may have changed."""
        rows = self._service.store.read_rows()
        if rows != self._rows:
            self._load_decisions(rows)

    def describe_run(self) -> dict[str, Any]:
        return {
            "key": self._spec.key,
            "column_names": self._evidence.column_names,
            "store": self._service.store.label,
            "count_by_column": self.groups.count_cells("column"),
            "count_by_action": self.groups.count_cells("action"),
            "decision_count": len(self._decisions),
            "inactive_count": int(self._decisions["status"].isin([Status.LAPSED, Status.CONFLICTING]).sum()),
            "effect": self._effect,
        }

    def describe_cell(self, group_id: int, row: int) -> dict[str, Any]:
        cell = self.groups.find_cell(group_id, row)
        if cell is None:
            raise InputError("This run has no such cell. Reload the page.")
        return self._evidence.describe_cell(row, cell["column"], cell["proposal"], cell["evidence"])

    def add_decisions(self, request: DecisionRequest) -> dict[str, Any]:
        cells = self.groups.select_cells(request.group_id, request.row, request.skipped_rows)
        if not len(cells):
            raise ConflictError("Someone else has just decided on this. Nothing was saved.")
        if request.verdict == "accept" and not len(cells := cells.filter(cells["has_proposal"])):
            raise InputError("There is no suggestion to accept. Enter a value, or keep the source's.")
        edited = pa.repeat(pa.scalar(request.value, pa.string()), len(cells))
        old_values = format_cells(self._source.take_rows(cells["row"].to_numpy(), [cells["column"][0].as_py()])[0])
        values = {"accept": cells["proposal"], "reject": old_values, "edit": edited}[request.verdict]
        decided = pa.table(
            {"row": cells["row"], "column": cells["column"], "value": values, "source_value": old_values}
        )
        if request.is_by_value or not self._spec.key:
            decided = self._convert_to_values(decided)
        return {"decided_at": self._service.add_decisions(decided, request.author), "cell_count": len(cells)}

    def list_decisions(self, offset: int, limit: int) -> list[dict[str, Any]]:
        """Return the decisions that need attention, and then the others, newest first."""
        decisions = self._decisions[::-1]
        order = np.argsort(~decisions["status"].isin([Status.LAPSED, Status.CONFLICTING]).to_numpy(), kind="stable")
        page = decisions.iloc[order[offset : offset + limit]]
        page = page.assign(
            key=page["key"].str.replace(KEY_SEPARATOR, ", "),
            source_value=page["source_value"].mask(page["source_value"] == NULL_MARKER),
            decision_id=self._compute_ids(page),
        )
        return pa.table(page.reset_index(drop=True)).to_pylist()

    def withdraw_decisions(self, decided_at: str | None, decision_id: str | None) -> int:
        """Withdraw the decisions of one request, or one listed decision."""

        def select_indexes(stored: pd.DataFrame) -> pd.Index:
            if decided_at:
                return stored.index[stored["decided_at"] == pd.to_datetime(decided_at, utc=True, errors="coerce")]
            return stored.index[self._compute_ids(stored) == decision_id]

        return self._service.withdraw_decisions(select_indexes)

    @staticmethod
    def _compute_ids(decisions: pd.DataFrame) -> pd.Series:
        """Return ids that do not depend on the position in the store, which other people's edits shift."""
        names = decisions[_IDENTITY_NAMES].assign(source_value=decisions["source_value"].where(decisions["key"].isna()))
        return pd.util.hash_pandas_object(names.astype("str"), index=False).astype("str")

    def _convert_to_values(self, decided: pa.Table) -> pa.Table:
        if decided["source_value"].null_count:
            raise InputError("An empty cell can be decided only by its row, which needs a 'key' in the spec.")
        distinct = decided.group_by(["column", "source_value", "value"]).aggregate([])
        if len(distinct) > len(distinct["source_value"].unique()):
            raise InputError("These cells have one old value and several new ones, so decide on them one by one.")
        return distinct.append_column("row", pa.nulls(len(distinct), pa.int64()))

    def _load_decisions(self, rows: pa.Table | None) -> None:
        decisions = self._service.resolve_rows(rows)
        self.groups.set_decisions(decisions[decisions["status"] == Status.ACTIVE])
        self._rows, self._decisions = rows, decisions
        self._effect = self._compute_effect()

    def _compute_effect(self) -> dict[str, Any]:
        """Count, by column, the cells whose decided value differs from this run's output."""
        try:
            active = self._service.select_active(self._decisions, is_whole_table=False)
        except InputError as error:  # the page must open, so that the decision can be withdrawn
            return {"changed": {}, "withdrawn": {}, "error": str(error)}
        changed: Counter[str] = Counter()
        for name, decisions in active.by_column.items():
            shard_indexes = np.unique(np.searchsorted(self._source.row_offsets, decisions.rows, "right") - 1).tolist()
            for index in range(len(self._source)) if decisions.source_values else shard_indexes:
                old_values, first_row = (
                    format_cells(self._source.read_shard(index, [name])[0]),
                    self._source.row_offsets[index],
                )
                rows, values = select_decided_cells(old_values, np.arange(len(old_values)), first_row, decisions)
                cleaned = format_cells(self._cleaned.read_shard(index, [name])[0].take(rows))
                changed[name] += int(
                    to_mask(pc.not_equal(cleaned.fill_null(NULL_MARKER), values.fill_null(NULL_MARKER))).sum()
                )
        return {"changed": +changed, "withdrawn": self.groups.count_withdrawn_cells(), "error": None}


def _open_artifact(spec: Spec, run: RunState, step: str) -> Artifact:
    record = run.read_step(step)
    artifact = ArtifactStore(spec).open_artifact(record.artifact) if record and record.artifact else None
    if artifact is None:
        raise InputError(f"The run {run.record.run_id!r} has no artifact of {step!r} any more. Run the pipeline again.")
    return artifact
