"""What a table takes from the related tables in one run. It holds names, and no cell value."""

from pydantic import Field

from grimp_ops.spec import FD, Kind, Spec
from grimp_ops.spec.foreign_keys import ForeignKey
from grimp_ops.spec.formulas import Formula
from grimp_ops.storage.records import Record

CONTEXT_TABLE = "context"
PROPOSALS_TABLE = "proposals"
CONTEXT_LABEL_FIELD = "context_label"  # of a proposal: the context column that has its value, or null


class LinkDetails(Record):
    """The `details` in the manifest of a link artifact."""

    context_kinds: dict[str, Kind] = Field(default={})  # by label, in column order
    key_names: dict[str, list[str]] = Field(default={})  # by label: the foreign key columns that select its value
    estimate_labels: list[str] = Field(default=[])  # the numbers that only the model reads, and no detector
    interpolated_labels: list[str] = Field(default=[])  # the estimates from a column's neighboring rows
    child_labels: list[str] = Field(default=[])  # the context columns that aggregate children
    trusted_labels: list[str] = Field(default=[])  # those of a parent's columns with `repair: false`
    copy_names: list[str] = Field(default=[])  # the columns that copy a context column
    declared_copy_names: list[str] = Field(default=[])
    numeric_reference_names: list[str] = Field(default=[])  # foreign key columns that look like quantities
    referenced_names: list[str] = Field(default=[])  # the columns that foreign keys refer to
    foreign_keys: list[ForeignKey] = Field(default=[])  # from this table
    fds: list[FD] = Field(default=[])  # those that span tables, with context labels
    formulas: list[Formula] = Field(default=[])

    def extend_spec(self, spec: Spec) -> Spec:
        """Return the spec of the table with its context columns, which are read-only."""
        changes: dict[str, dict[str, object]] = {name: {"kind": Kind.CODE} for name in self.numeric_reference_names}
        for name in self.referenced_names:
            changes[name] = changes.get(name, {}) | {"fill": False}
        changes |= {label: {"kind": kind, "fill": False, "repair": False} for label, kind in self.context_kinds.items()}
        changes |= {label: changes[label] | {"kind": Kind.IGNORE} for label in self.estimate_labels}
        columns = {name: spec.get_column_spec(name).model_copy(update=fields) for name, fields in changes.items()}
        return spec.replace(
            columns=spec.columns | columns, fds=[*spec.fds, *self.fds], formulas=[*spec.formulas, *self.formulas]
        )


def get_parent_keys_file(foreign_key_index: int) -> str:
    return f"parent_keys/{foreign_key_index}.parquet"
