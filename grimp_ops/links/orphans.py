"""Reports foreign key values without a parent row, and proposes a parent where the evidence names exactly one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import BoolArray, IntArray, compute_null_mask, get_value_type, is_text_type, to_mask, to_text
from grimp_ops.data.schemas import IssueHandling, IssueReason
from grimp_ops.data.shards import Shards
from grimp_ops.detect.issues import build_issue_table
from grimp_ops.links.keys import find_parent_rows, format_keys, format_values, read_columns, take_rows
from grimp_ops.spec.foreign_keys import ForeignKey
from grimp_ops.statistics.grouping import find_indexes, join_keys

_VARIANT_SUPPORT = 0.98  # heuristic: the probability that a key which differs only in case or padding is meant
_MIN_IDENTIFYING_FRACTION = 0.5  # heuristic: of the parents, which share their value of an attribute with no other


class _ParentIndex(NamedTuple):
    """Finds the only parent row with a given text."""

    texts: pa.Array  # by parent row; null unless the text is unique
    unique_fraction: float  # estimates the probability that a parent which is missing has none of `texts`

    @classmethod
    def from_texts(cls, texts: pa.Array) -> _ParentIndex:
        counts = pc.value_counts(texts.drop_null())
        unique = counts.field("values").filter(pc.equal(counts.field("counts"), 1))
        return cls(pc.if_else(pc.is_in(texts, unique), texts, None), len(unique) / (len(texts) - texts.null_count + 1))

    def find_rows(self, texts: pa.Array) -> IntArray:
        return np.where(compute_null_mask(texts), -1, find_indexes(texts, self.texts))


class OrphanFinder:
    def __init__(
        self, foreign_key: ForeignKey, parent: Shards, parent_keys: pa.Array, copied_names: Mapping[str, str]
    ) -> None:
        """`copied_names` maps each column that is a copy of a parent's attribute to that attribute."""
        self._key, self._parent_keys, self._copied_names = foreign_key, parent_keys, copied_names
        self._parent = read_columns(parent, list(dict.fromkeys([*foreign_key.parent_columns, *copied_names.values()])))
        self._variant_index = _ParentIndex.from_texts(_normalize_keys(self._parent, foreign_key.parent_columns))
        self._attribute_indexes: dict[tuple[str, ...], _ParentIndex] = {}

    def find_issues(self, shard: pa.Table, row_indexes: IntArray) -> Iterator[pa.Table]:
        """Yield an issue for each cell of an orphan key, and for each null whose parent is identified."""
        key = self._key
        rows = np.flatnonzero(find_parent_rows(shard, key, self._parent_keys) < 0)
        unlinked = shard.select(list(dict.fromkeys([*key.columns, *self._copied_names]))).take(rows)
        is_orphan = ~compute_null_mask(format_keys(unlinked, key.columns))
        parents = self._variant_index.find_rows(_normalize_keys(unlinked, key.columns))
        support, causes = np.full(len(rows), _VARIANT_SUPPORT), np.full(len(rows), "its spelling", object)
        # Rows are grouped by the copies that they have, since a null must not prevent a match on the others.
        names = list(self._copied_names)
        has_value = np.array([~compute_null_mask(unlinked[name]) for name in names]).reshape(len(names), len(rows)).T
        for pattern in np.unique(has_value[has_value.any(1)], axis=0) if has_value.any() else ():
            present = tuple(name for name, is_present in zip(names, pattern, strict=True) if is_present)
            index = self._get_attribute_index(present)
            indexes = np.flatnonzero((has_value == pattern).all(1) & (parents < 0))
            parents[indexes] = index.find_rows(format_keys(unlinked.take(indexes), present))
            support[indexes], causes[indexes] = index.unique_fraction, ", ".join(present)
        if key.table == key.parent:
            parents[parents == row_indexes[rows]] = -1
        matches = [f"{cause} matches only one row of {key.parent}" for cause in causes]
        absence = f"no row of {key.parent_label} has this key"
        evidence = np.array(
            [
                match if not is_absent else f"{absence}; {match}" if parent >= 0 else absence
                for match, is_absent, parent in zip(matches, is_orphan, parents, strict=True)
            ],
            object,
        )
        for name, parent_name in zip(key.columns, key.parent_columns, strict=True):
            values = take_rows(format_values(self._parent[parent_name]), parents)
            is_kept = to_mask(pc.equal(values, format_values(unlinked[name])))
            is_selected = (is_orphan & ~is_kept) | (compute_null_mask(unlinked[name]) & (parents >= 0))
            proposals = _convert_keys(values, get_value_type(shard[name].type)).filter(is_selected)
            yield build_issue_table(
                rows[is_selected],
                name,
                IssueHandling.SUSPECT,
                IssueReason.ORPHAN,
                1.0,
                evidence[is_selected],
                proposals,
                support[is_selected],
            )

    def match_identifying_copies(self, rows: pa.Table, name: str) -> BoolArray:
        """Return which cells of the column `name` copy an attribute whose value identifies one parent."""
        if (
            name not in self._copied_names
            or (index := self._get_attribute_index((name,))).unique_fraction < _MIN_IDENTIFYING_FRACTION
        ):
            return np.zeros(len(rows), bool)
        return index.find_rows(format_keys(rows, [name])) >= 0

    def _get_attribute_index(self, names: tuple[str, ...]) -> _ParentIndex:
        if names not in self._attribute_indexes:
            texts = format_keys(self._parent, [self._copied_names[name] for name in names])
            self._attribute_indexes[names] = _ParentIndex.from_texts(texts)
        return self._attribute_indexes[names]


def _normalize_keys(table: pa.Table, names: tuple[str, ...]) -> pa.Array:
    """Remove case, surrounding whitespace and leading zeros."""
    texts = (pc.utf8_lower(pc.utf8_trim_whitespace(format_values(table[name]))) for name in names)
    return join_keys([pc.replace_substring_regex(text, r"^0+(\d+)$", r"\1") for text in texts])


def _convert_keys(texts: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Return `texts` as the canonical texts of `data_type`, or nulls if that type is too narrow for them."""
    try:
        return texts if is_text_type(data_type) else to_text(texts.cast(data_type))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return pa.nulls(len(texts), pa.string())
