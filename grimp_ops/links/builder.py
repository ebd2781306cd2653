"""Writes the link artifact of one table: its context columns, its proposals and the keys of its parents."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import IntArray, compute_null_mask
from grimp_ops.data.schemas import ISSUE_SCHEMA
from grimp_ops.data.shards import write_parquet
from grimp_ops.detect.issues import replace_field
from grimp_ops.errors import InputError, suggest_name
from grimp_ops.links.copies import UNDECIDED_PROBABILITY, Copy, find_copies
from grimp_ops.links.messages import Message, MessagePasser
from grimp_ops.links.orphans import OrphanFinder
from grimp_ops.links.records import CONTEXT_LABEL_FIELD, LinkDetails, get_parent_keys_file
from grimp_ops.links.row_order import collect_order_context
from grimp_ops.links.selection import select_context_columns
from grimp_ops.spec import FD, Kind
from grimp_ops.spec.foreign_keys import ForeignKey, list_constraint_names, rename_constraint
from grimp_ops.spec.formulas import Formula
from grimp_ops.storage.artifacts import ArtifactWriter

# Heuristics.
_MAX_SAMPLE_ROW_COUNT = 6_000
_MAX_COPY_COUNT = 2  # context columns for one column
_MIN_MAJORITY_CHILD_COUNT = 3  # fewer children do not make their parent's value suspect
_MAX_ROW_CONFLICT_COUNT = 1  # more copies that differ from one parent suggest that the foreign key is wrong


@np.errstate(over="ignore", invalid="ignore")  # a sum of huge numbers is infinite, which is no number to the model
def collect_context(
    passer: MessagePasser, name: str, rows: pa.Table, row_indexes: IntArray, labels: Sequence[str] | None = None
) -> Message:
    """Return the context columns `labels`, by default all candidates, of the `rows` of the table `name`."""
    context = passer.collect_messages(name, rows, row_indexes, labels=labels)
    for message in (
        passer.collect_remainders(name, rows, row_indexes, labels),
        collect_order_context(passer.tables[name], passer.specs[name], passer.get_profiles(name), row_indexes, labels),
    ):
        context.arrays.update(message.arrays)
        context.columns.update(message.columns)
    return context


class LinkBuilder:
    def __init__(self, passer: MessagePasser, name: str, constraints: Sequence[FD | Formula]) -> None:
        """Raise InputError if one of `constraints` names a column that no foreign key leads to."""
        self._passer, self._name = passer, name
        self._shards, self._spec = passer.tables[name], passer.specs[name]
        self._foreign_keys = [key for key in passer.foreign_keys if key.table == name]
        self._reference_names = list(dict.fromkeys(column for key in self._foreign_keys for column in key.columns))
        referenced = (column for key in passer.foreign_keys if key.parent == name for column in key.parent_columns)
        self._referenced_names = list(dict.fromkeys(referenced))
        self._profiles = passer.get_profiles(name)
        if ignored_names := [column for column in self._reference_names if column not in self._profiles]:
            raise InputError(f"The column {ignored_names[0]!r} is in a foreign key, so its kind cannot be 'ignore'.")
        row_count = self._shards.num_rows
        rows = np.sort(np.random.default_rng(0).choice(row_count, min(row_count, _MAX_SAMPLE_ROW_COUNT), replace=False))
        self._sample = self._shards.take_rows(rows)
        self._context = collect_context(passer, name, self._sample, rows)
        self._constraints = list(map(self._resolve_labels, constraints))

    def write_links(self, writer: ArtifactWriter, retained_fields: Sequence[pa.Field]) -> LinkDetails:
        """`retained_fields` are context columns that stored models may need. They are null if they no longer exist."""
        copies, weak_copies = self._find_copies()
        checked_labels = [label for constraint in self._constraints for label in list_constraint_names(constraint)]
        checked_labels += [copy.label for copy in copies]
        labels = [*checked_labels, *self._select_labels(), *(field.name for field in retained_fields)]
        labels = sorted(self._context.columns.keys() & labels)
        missing_fields = [f for f in retained_fields if f.name not in (*labels, *self._shards.schema.names)]
        parent_copies = [copy for copy in copies if copy.context.is_from_parent]
        for shard, row_indexes, context in self._read_shards(labels) if parent_copies else ():
            for copy in parent_copies:
                parent_count = self._passer.tables[copy.foreign_key.parent].num_rows
                parents = self._find_parents(copy, shard, row_indexes)
                copy.add_votes(shard[copy.profile.name], context.arrays[copy.label], parents, parent_count)
        finders = {}
        for index, key in enumerate(self._foreign_keys):
            parent, parent_keys = self._passer.tables[key.parent], self._passer.get_parent_keys(key)
            write_parquet(pa.table({"key": parent_keys}), writer.directory / get_parent_keys_file(index))
            attributes = {c.profile.name: c.context for c in reversed(parent_copies) if c.foreign_key == key}
            copied_names = {name: column.profile.name for name, column in attributes.items() if column.hop_count == 1}
            finders[key] = OrphanFinder(key, parent, parent_keys, copied_names)
        count_labels = [label for label in self._context.columns if label.startswith("count(")]
        read_labels = [*labels, *count_labels, *(copy.label for copy in weak_copies)]
        for index, (shard, row_indexes, context) in enumerate(self._read_shards(read_labels)):
            issues = [
                _add_label(found, None)
                for finder in finders.values()
                for found in finder.find_issues(shard, row_indexes)
            ]
            issues += self._propose_copies(copies, finders, shard, row_indexes, context)
            for copy in weak_copies:
                found = copy.propose_values(shard[copy.profile.name], context.arrays[copy.label], row_indexes[:0])
                issues.append(_add_label(found, copy.label))
            proposals = pa.concat_tables([_add_label(ISSUE_SCHEMA.empty_table(), None), *issues]).combine_chunks()
            tables = {"proposals": replace_field(proposals, "row", row_indexes[proposals["row"].to_numpy()])}
            arrays = {label: context.arrays[label] for label in labels}
            arrays |= {field.name: pa.nulls(len(shard), field.type) for field in missing_fields}
            writer.write_shard(index, **tables, **{"context": pa.table(arrays)} if arrays else {})
        kinds = {label: self._context.columns[label].profile.kind for label in labels}
        return LinkDetails(
            context_kinds=kinds | {field.name: Kind.IGNORE for field in missing_fields},
            key_names={label: self._list_key_names(label) for label in labels},
            estimate_labels=[label for label in labels if label not in checked_labels and self._is_estimate(label)],
            interpolated_labels=[label for label in labels if label.startswith("interpolated(")],
            child_labels=[label for label in labels if not self._context.columns[label].is_from_parent],
            trusted_labels=[label for label in labels if self._context.columns[label].is_trusted],
            copy_names=sorted({copy.profile.name for copy in copies}),
            declared_copy_names=sorted({copy.profile.name for copy in copies if copy.is_declared}),
            numeric_reference_names=[n for n in self._reference_names if self._profiles[n].kind is Kind.NUMBER],
            referenced_names=self._referenced_names,
            foreign_keys=self._foreign_keys,
            fds=[constraint for constraint in self._constraints if isinstance(constraint, FD)],
            formulas=[c for c in self._constraints if isinstance(c, Formula) and not self._is_copy(c)],
        )

    def _resolve_labels[T: FD | Formula](self, constraint: T) -> T:
        """Expand a name such as `customers.city` to its path over two hops, if there is only one."""
        known_names, new_names = [*self._shards.schema.names, *self._context.columns], {}
        for name in list_constraint_names(constraint):
            matches = [name] if name in known_names else [n for n in self._context.columns if n.endswith(f".{name}")]
            if len(matches) != 1:
                raise InputError(
                    f"{name!r} in '{constraint}' is not a column of {self._name!r}, nor one that exactly one path of "
                    f"up to two foreign keys leads to. A table with a 'partition' cannot be aggregated."
                    f"{suggest_name(name, matches or known_names)}"
                )
            new_names[name] = matches[0]
        return rename_constraint(constraint, new_names)

    def _list_writable_names(self) -> list[str]:
        names = (name for name in self._profiles if name not in self._referenced_names)
        return [name for name in names if not self._spec.is_protected_column(name)]

    def _list_key_names(self, label: str) -> list[str]:
        column = self._context.columns[label]
        return list(column.foreign_key.columns) if column.foreign_key and column.is_through_parent else []

    def _is_trusted_key(self, foreign_key: ForeignKey) -> bool:
        spec = self._spec
        return all(spec.is_protected_column(n) or not spec.get_column_spec(n).repair for n in foreign_key.columns)

    def _is_estimate(self, label: str) -> bool:
        column = self._context.columns.get(label)
        return column is not None and not column.is_exact and column.profile.kind is Kind.NUMBER

    def _is_copy(self, formula: Formula) -> bool:
        """Return whether `formula` has the form `a = b`, for any type. It is not if `b` may need rounding."""
        names = formula.column_names
        is_equality = len(names) == 2 and formula.polynomial == {(names[0],): 1.0, (names[1],): -1.0}
        return is_equality and not self._is_estimate(names[1])

    def _find_copies(self) -> tuple[list[Copy], list[Copy]]:
        """Return the best copies of each column, and the best weak ones."""
        equalities = [c for c in self._constraints if isinstance(c, Formula) and self._is_copy(c)]
        declared = {(formula.column_names[0], formula.column_names[1]) for formula in equalities}
        profiles = {n: self._profiles[n] for n in self._list_writable_names() if n not in self._reference_names}
        copies = list(find_copies(self._sample, profiles, self._context, declared))
        if unusable := declared - {(copy.profile.name, copy.label) for copy in copies}:
            name, label = min(unusable)
            raise InputError(f"{name!r} cannot be a copy of {label!r}: it is a key or ignored, or their types differ.")
        copies.sort(key=lambda copy: (not copy.is_declared, not copy.context.is_from_parent, -copy.reliability))

        def select_copies(ranked: Sequence[Copy]) -> list[Copy]:
            return [c for name in profiles for c in [c for c in ranked if c.profile.name == name][:_MAX_COPY_COUNT]]

        weak_copies = sorted((copy for copy in copies if copy.is_weak), key=lambda copy: -copy.reliability)
        return select_copies([copy for copy in copies if not copy.is_weak]), select_copies(weak_copies)

    def _select_labels(self) -> list[str]:
        null_counts = {name: compute_null_mask(self._sample[name]).sum() for name in self._list_writable_names()}
        target_names = sorted(filter(null_counts.get, null_counts), key=lambda name: -null_counts[name])
        profiles = {
            name: profile.model_copy(update={"kind": Kind.CODE}) if name in self._reference_names else profile
            for name, profile in self._profiles.items()
            if self._spec.key != (name,) or name in target_names
        }
        return select_context_columns(self._sample, profiles, self._context, target_names)

    def _read_shards(self, labels: Sequence[str]) -> Iterator[tuple[pa.Table, IntArray, Message]]:
        for shard, first_row in zip(self._shards, self._shards.row_offsets, strict=False):
            row_indexes = np.arange(first_row, first_row + len(shard))
            yield shard, row_indexes, collect_context(self._passer, self._name, shard, row_indexes, labels)

    def _find_parents(self, copy: Copy, shard: pa.Table, row_indexes: IntArray) -> IntArray:
        if not copy.context.is_from_parent:
            return np.full(len(shard), -1)
        return self._passer.find_senders(copy.foreign_key, shard, row_indexes)

    def _propose_copies(
        self,
        copies: Sequence[Copy],
        finders: Mapping[ForeignKey, OrphanFinder],
        shard: pa.Table,
        row_indexes: IntArray,
        context: Message,
    ) -> Iterator[pa.Table]:
        masks = [copy.compare_values(shard[copy.profile.name], context.arrays[copy.label]) for copy in copies]
        for copy in copies:
            own, key = shard[copy.profile.name], copy.foreign_key
            issues = copy.propose_values(own, context.arrays[copy.label], self._find_parents(copy, shard, row_indexes))
            (is_confirmed, is_key_confirmed), conflicts = np.zeros((2, len(shard)), bool), {}
            for other, (is_equal, is_different) in zip(copies, masks, strict=True):
                if other.profile == copy.profile and (other.is_declared or not copy.is_declared):
                    is_confirmed |= is_equal
                if other.foreign_key == key:
                    conflicts[other.profile.name] = is_different
                    is_key_confirmed |= is_equal
            if copy.label.startswith("majority(") and not copy.is_declared:
                child_counts = context.arrays[f"count({self._passer.get_label(key, key.table)})"].to_numpy()
                is_confirmed |= (child_counts < _MIN_MAJORITY_CHILD_COUNT) & ~compute_null_mask(own)
            issues = issues.filter(~is_confirmed[issues["row"].to_numpy()])
            rows = issues["row"].to_numpy()
            is_doubtful = np.sum(list(conflicts.values()), 0)[rows] > _MAX_ROW_CONFLICT_COUNT
            if copy.context.is_from_parent and not (copy.context.is_trusted or self._is_trusted_key(key)):
                # A copy that identifies another parent is as probably right as the foreign key.
                is_identifying = finders[key].match_identifying_copies(shard.take(rows), copy.profile.name)
                is_doubtful |= is_identifying & ~is_key_confirmed[rows]
            support = pc.if_else(is_doubtful, UNDECIDED_PROBABILITY, issues["support"])
            yield _add_label(replace_field(issues, "support", support.combine_chunks()), copy.label)


def _add_label(issues: pa.Table, label: str | None) -> pa.Table:
    return issues.append_column(CONTEXT_LABEL_FIELD, pa.repeat(pa.scalar(label, pa.string()), len(issues)))
