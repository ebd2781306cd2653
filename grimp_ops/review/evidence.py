"""Finds the source rows that a person needs to judge a cell."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import decode_array, is_supported_type, to_mask
from grimp_ops.data.shards import Shards
from grimp_ops.decisions.cells import format_cells
from grimp_ops.spec import FD

MAX_EVIDENCE_ROW_COUNT = 5
MAX_TEXT_LENGTH = 500  # characters of a cell that is shown as context
_MAX_SEARCHED_SHARD_COUNT = 3  # bounds the time of one request, and the cached shards


class EvidenceFinder:
    def __init__(self, source: Shards, fds: Sequence[FD]) -> None:
        self._source, self._fds = source, fds
        self.column_names = [field.name for field in source.schema if is_supported_type(field.type)]
        self._read_shard = lru_cache(_MAX_SEARCHED_SHARD_COUNT)(
            lambda index: source.read_shard(index, self.column_names)
        )

    def describe_cell(self, row: int, column: str, proposal: str | None, evidence: str | None) -> dict[str, Any]:
        """Return the cell's row, and other rows that agree with it in `matched_names`.

        Those are the columns that the ledger's `evidence` names, or else the left side of an FD. Without either, the
        rows are those that hold `proposal`.
        """
        offsets = self._source.row_offsets
        own_index = int(np.searchsorted(offsets, row, "right")) - 1
        own_row = self._read_shard(own_index).slice(row - offsets[own_index], 1)
        named = (evidence or "").partition(" with this ")[2]
        candidates = [[name for name in self.column_names if f", {name}, " in f", {named.replace(' and ', ', ')}, "]]
        candidates += [list(fd.left) for fd in self._fds if fd.right == column]
        usable = (names for names in candidates if names and not any(own_row[name].null_count for name in names))
        matched_names = next(usable, [])
        indexes = sorted(range(len(self._source)), key=lambda index: abs(index - own_index))
        rows: list[dict[str, Any]] = []
        for index in indexes[:_MAX_SEARCHED_SHARD_COUNT] if matched_names or proposal is not None else ():
            shard = self._read_shard(index)
            masks = [
                to_mask(pc.equal(decode_array(shard[name]), decode_array(own_row[name])[0])) for name in matched_names
            ]
            matches = np.flatnonzero(np.logical_and.reduce([np.arange(len(shard)) != row - offsets[index], *masks]))
            texts = format_cells(shard[column].take(matches))
            is_usable = to_mask(texts.is_valid() if matched_names else pc.equal(texts, proposal))
            matches = matches[is_usable][: MAX_EVIDENCE_ROW_COUNT - len(rows)]
            rows += _format_rows(shard.take(matches), (matches + offsets[index]).tolist())
            if len(rows) == MAX_EVIDENCE_ROW_COUNT:
                break
        return {"own_row": _format_rows(own_row, [row])[0], "matched_names": matched_names, "evidence_rows": rows}


def _format_rows(table: pa.Table, rows: Sequence[int]) -> list[dict[str, Any]]:
    columns = [pc.utf8_slice_codeunits(format_cells(array), 0, MAX_TEXT_LENGTH).to_pylist() for array in table.columns]
    return [{"row": row, "values": values} for row, *values in zip(rows, *columns, strict=True)]
