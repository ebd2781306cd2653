"""Matches decisions with the cells of a snapshot, and gives each decision a status."""

from collections.abc import Callable, Mapping
from enum import StrEnum

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from grimp_ops.data.arrays import decode_array, from_text, get_value_type, to_mask
from grimp_ops.data.shards import Shards, read_parquet
from grimp_ops.decisions.cells import KEY_SEPARATOR, NULL_MARKER, format_cells, join_keys
from grimp_ops.decisions.table import DecisionParser
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.rules import find_rule_violations
from grimp_ops.storage.atomic import lock_for_update

_MAX_LISTED_DECISIONS = 5  # keeps a note short
_IDENTITY_NAMES = ["key", "column", "value", "decided_at"]


class Status(StrEnum):
    ACTIVE = "active"
    UNMATCHED = "unmatched"  # no row has the key
    LAPSED = "lapsed"  # the source cell has changed
    SUPERSEDED = "superseded"  # by a later decision
    CONFLICTING = "conflicting"  # with a decision that is not known to be earlier or later


_NOTE_BY_STATUS = {
    Status.LAPSED: "lapsed, because the source cell has changed. Decide again, or delete them",
    Status.CONFLICTING: "contradict each other and are not applied. Delete the wrong ones, or set 'decided_at'",
    Status.UNMATCHED: "match no row of the source",
}


def locate_cells(decisions: pd.DataFrame, source: Shards, key: tuple[str, ...]) -> pd.DataFrame:
    """Return `decisions` with each cell's `row` (-1 if there is none) and `current_value` (NULL_MARKER for null)."""
    rows, values = np.full(len(decisions), -1), np.full(len(decisions), NULL_MARKER, object)
    keys, names = pa.array(decisions["key"]).cast(pa.string()), decisions["column"].to_numpy()
    first_parts = pc.list_element(pc.split_pattern(keys.drop_null(), KEY_SEPARATOR), 0) if key[1:] else keys.drop_null()
    for index in range(len(source)) if len(first_parts) else ():
        shard = source.read_shard(index, key)
        # The first key column selects candidates in its own type, which is cheaper than formatting every key.
        array = decode_array(shard[0])
        candidates = np.flatnonzero(to_mask(pc.is_in(array, from_text(first_parts, array.type))))
        shard_keys = join_keys([format_cells(part) for part in shard.take(candidates).columns])
        matches = pc.index_in(keys, shard_keys, skip_nulls=True).fill_null(-1).to_numpy()
        for name in pd.unique(names[matches >= 0]):
            is_selected = (matches >= 0) & (names == name)
            row_indexes = candidates[matches[is_selected]]
            cells = format_cells(source.read_shard(index, [name])[0].take(row_indexes))
            rows[is_selected] = row_indexes + source.row_offsets[index]
            values[is_selected] = cells.fill_null(NULL_MARKER).to_pylist()
    return decisions.assign(row=rows, current_value=pd.array(values, "str"))


def recall_source_values(decisions: pd.DataFrame, path: UPath, is_read_only: bool) -> pd.DataFrame:
    """Complete `source_value` with the value that the cell had when a run first saw the decision.

    `decisions` are located, and `path` stores those values. The entries of withdrawn decisions are dropped.
    """
    unrecorded = decisions[decisions["source_value"].isna()]
    if unrecorded.empty and not path.exists():
        return decisions
    ids = pd.util.hash_pandas_object(unrecorded[_IDENTITY_NAMES].astype("str"), index=False)

    def merge_values() -> tuple[pd.Series, bool]:
        stored = read_parquet(path).to_pydict() if path.exists() else {"id": [], "source_value": []}
        value_by_id = dict(zip(stored["id"], stored["source_value"], strict=True))
        recalled = pd.Series(list(map(value_by_id.get, ids.tolist())), ids.index, "str")
        values = recalled.fillna(unrecorded["current_value"].where(unrecorded["row"] >= 0)).dropna()
        return values, set(ids[values.index].tolist()) != value_by_id.keys()

    values, has_changed = merge_values()
    if has_changed and not is_read_only:
        with lock_for_update(path) as replace_file, replace_file() as file:
            values, _ = merge_values()  # another run may have written since
            pd.DataFrame({"id": ids[values.index], "source_value": values}).to_parquet(file, index=False)
    return decisions.assign(source_value=decisions["source_value"].fillna(values))


def assign_statuses(decisions: pd.DataFrame) -> pd.DataFrame:
    """Return the located `decisions` with a `status`. All active decisions on one cell or value agree."""
    is_by_cell, value = decisions["key"].notna(), decisions["value"].fillna(NULL_MARKER)
    # A decision also holds for a source that was corrected to the decided value.
    is_current = (decisions["current_value"] == decisions["source_value"]) | (decisions["current_value"] == value)
    status = pd.Series(Status.ACTIVE.value, decisions.index)
    status[is_by_cell & ~is_current] = Status.LAPSED.value
    status[is_by_cell & (decisions["row"] < 0)] = Status.UNMATCHED.value
    subjects = [decisions["column"], decisions["row"], decisions["source_value"].mask(is_by_cell, "")]
    subject_ids = decisions.groupby(subjects, dropna=False, sort=False).ngroup()
    is_active, times = status == Status.ACTIVE, decisions["decided_at"]
    is_ordered = ~subject_ids.isin(subject_ids[is_active & times.isna()])
    is_earlier = is_ordered & (times < times.where(is_active).groupby(subject_ids).transform("max"))
    is_renewed = (status == Status.LAPSED) & subject_ids.isin(subject_ids[is_active])
    status[(is_active & is_earlier) | is_renewed] = Status.SUPERSEDED.value
    is_active = status == Status.ACTIVE
    value_counts = value.where(is_active).groupby(subject_ids).transform("nunique")
    status[is_active & (value_counts > 1)] = Status.CONFLICTING.value
    return decisions.assign(status=status)


def check_decided_values(
    decisions: pd.DataFrame, parser: DecisionParser, load_profiles: Callable[[], Mapping[str, ColumnProfile]]
) -> None:
    """Raise InputError if one of the located `decisions` changes a protected column or violates a declared rule."""
    for name, group in decisions.groupby("column"):
        indexes = group.index.tolist()
        if parser.spec.is_protected_column(name):
            old_values = group["current_value"].where(group["key"].notna(), group["source_value"])
            is_change = (old_values != group["value"].fillna(NULL_MARKER)).to_numpy()
            parser.check_rows(
                is_change, f"changes {name!r}, but the key and the partition column are never changed", indexes
            )
        elif name in parser.spec.columns and (profile := load_profiles().get(name)):
            values = from_text(pa.array(group["value"]), get_value_type(parser.schema.field(name).type))
            for rule, mask in find_rule_violations(values, profile, parser.spec.columns[name]).items():
                parser.check_rows(mask, f"violates the rule 'columns.{name}.{rule}'. Change either one", indexes)


def build_notes(decisions: pd.DataFrame, label: str, is_whole_table: bool) -> list[str]:
    """Describe the decisions that are not applied. One partition lacks the rows of the others, which is normal."""
    notes = []
    for status, text in _NOTE_BY_STATUS.items():
        selected = decisions[decisions["status"] == status]
        if len(selected) and (is_whole_table or status is not Status.UNMATCHED):
            names = selected["column"].head(_MAX_LISTED_DECISIONS)
            listed = ", ".join(f"number {index + 1} ({name!r})" for index, name in names.items())
            ellipsis = ", ..." * (len(selected) > len(names))
            notes.append(f"{len(selected):,} decision(s) in {label} {text}: {listed}{ellipsis}.")
    return notes
