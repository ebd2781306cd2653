"""`undo`: restores the source's cells from a cleaned table and its ledger."""

from os import PathLike, fspath
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.connectors.files.formats import read_file
from grimp_ops.data.arrays import IntArray, compute_null_mask, factorize_array, from_text, replace_cells, to_text
from grimp_ops.data.memory_tables import (
    TableInput,
    build_table_type_error,
    convert_like,
    convert_to_arrow,
    is_memory_table,
)
from grimp_ops.data.paths import resolve_path
from grimp_ops.data.schemas import CHANGING_ACTIONS, LEDGER_SCHEMA, get_ledger_key_name
from grimp_ops.errors import InputError
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.spec import Spec

UNDO_SCHEMA = pa.schema([LEDGER_SCHEMA.field(name) for name in ("row", "column", "old_value", "new_value", "action")])


def undo(table: TableInput, changes: TableInput, file: dict[str, Any] | None = None) -> Any:
    """Return `table` with the old value of each cell that the ledger `changes`, or a part of it, lists as changed.

    Rows are located by the ledger's key columns, or by `row` if it has none. InputError is raised unless each cell
    holds the ledger's `new_value`. `file` is the spec's `file` section, for a `table` that is a path.
    """
    spec = Spec(file={"totals_row": "keep", **(file or {})})
    tables = (_read_table(source, name, spec) for name, source in (("table", table), ("changes", changes)))
    return call_with_error_translation("undo", spec, lambda: convert_like(_revert_changes(*tables), table))


def _read_table(table: Any, parameter_name: str, spec: Spec) -> pa.Table:
    if is_memory_table(table):
        return convert_to_arrow(table)
    if not isinstance(table, str | PathLike):
        raise build_table_type_error(table, parameter_name, " or a path")
    return pa.concat_tables(read_file(resolve_path(fspath(table), spec), spec.file).batches)


def _revert_changes(table: pa.Table, ledger: pa.Table) -> pa.Table:
    if missing_names := [name for name in UNDO_SCHEMA.names if name not in ledger.column_names]:
        raise InputError(f"The argument 'changes' is not a ledger: it lacks the column {missing_names[0]!r}.")
    ledger = ledger.filter(pc.is_in(to_text(ledger["action"]), pa.array(CHANGING_ACTIONS, pa.string())))
    changes = ledger.select(UNDO_SCHEMA.names).cast(UNDO_SCHEMA)
    changes = changes.append_column("index", pa.array(_locate_rows(table, ledger, changes["row"].to_numpy())))
    for name in changes["column"].unique().to_pylist():
        if name not in table.column_names:
            raise _build_mismatch_error(f"the table has no column {name!r}")
        column_changes = changes.filter(pc.field("column") == name)
        row_indexes, cells = column_changes["index"].to_numpy(), table[name]
        actual, expected = cells.take(row_indexes), from_text(column_changes["new_value"], cells.type)
        is_equal = np.asarray(pc.equal(to_text(actual), to_text(expected)).fill_null(False))
        if len(mismatches := row_indexes[~(is_equal | (compute_null_mask(actual) & compute_null_mask(expected)))]):
            raise _build_mismatch_error(f"row {mismatches[0]} of {name!r} does not hold the ledger's new_value")
        column_index = table.column_names.index(name)
        restored = replace_cells(cells, row_indexes, column_changes["old_value"])
        table = table.set_column(column_index, table.field(column_index), restored)
    return table


def _locate_rows(table: pa.Table, ledger: pa.Table, ledger_rows: IntArray) -> IntArray:
    """Return the index in `table` of each ledger row: `ledger_rows` if all keys match there, or else by key lookup."""
    name_by_field = {get_ledger_key_name(name): name for name in table.column_names}
    ledger_names = ledger.column_names
    for field_name in ledger_names[ledger_names.index("row") : ledger_names.index("column")]:
        if field_name not in LEDGER_SCHEMA.names and field_name not in name_by_field:
            raise _build_mismatch_error(f"the table lacks the key column {field_name!r}")
    key_codes = np.zeros(len(table) + len(ledger), np.int64)
    for field_name in filter(name_by_field.__contains__, ledger_names):
        keys = table[name_by_field[field_name]]
        ledger_keys = from_text(to_text(ledger[field_name]), keys.type)
        codes, distinct_keys = factorize_array(pa.concat_arrays([to_text(keys), to_text(ledger_keys)]))
        key_codes = pd.factorize(key_codes * (len(distinct_keys) + 1) + codes)[0]
    table_codes, ledger_codes = np.split(key_codes, [len(table)])
    is_in_range = (ledger_rows >= 0) & (ledger_rows < len(table))
    if is_in_range.all() and (table_codes[ledger_rows] == ledger_codes).all():
        return ledger_rows
    if name_by_field.keys().isdisjoint(ledger_names):
        raise _build_mismatch_error(f"the table has no row {ledger_rows[~is_in_range][0]}")
    match_counts = np.bincount(table_codes, minlength=len(key_codes))[ledger_codes]
    if len(unmatched_rows := ledger_rows[match_counts != 1]):
        raise _build_mismatch_error(f"the key of the ledger's row {unmatched_rows[0]} does not match exactly one row")
    order = np.argsort(table_codes)
    return order[np.searchsorted(table_codes[order], ledger_codes)]


def _build_mismatch_error(cause: str) -> InputError:
    return InputError(f"The ledger is not this table's, or the table was edited after cleaning: {cause}.")
