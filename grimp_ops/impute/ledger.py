"""Applies the write policy to a table, and records its decisions in the ledger."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    BoolArray,
    IntArray,
    compute_empty_row_mask,
    compute_null_mask,
    replace_cells,
    to_mask,
    to_text,
)
from grimp_ops.data.schemas import (
    CHANGING_ACTIONS,
    LEDGER_SCHEMA,
    ROW_LEVEL_REASONS,
    IssueHandling,
    get_ledger_key_name,
)
from grimp_ops.impute import policy
from grimp_ops.impute.constraints import RowConstraints
from grimp_ops.impute.records import find_non_records, find_unlabeled_totals
from grimp_ops.model.base import Prediction
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Kind, Spec
from grimp_ops.spec.tolerance import parse_tolerance

if TYPE_CHECKING:
    from grimp_ops.model import Model

_MAX_BATCH_CELL_COUNT = 1_000_000  # bounds the memory of one prediction
_CONFIDENCE_DECIMALS = 4


def impute_shard(
    source: pa.Table,
    masked: pa.Table,
    issues: pa.Table,
    first_row: int,
    model: Model,
    spec: Spec,
    revise_predictions: Callable[[dict[str, Prediction]], dict[str, Prediction]] | None = None,
) -> tuple[pa.Table, pa.Table]:
    """Return the cleaned rows of `source` and their ledger. Columns that `model` does not know pass through.

    `masked` is `source` with the cells of `issues` masked, and `first_row` is the table index of its first row.
    `masked` may also have context columns, and `revise_predictions` adds what their tables know.
    """
    columns = [
        column for column in model.columns if column.kind is not Kind.IGNORE and column.name in source.column_names
    ]
    issue_names = set(issues["column"].unique().to_pylist())
    names = {column.name for column in columns if policy.is_fillable(column, spec) or column.name in issue_names}
    tolerances = {name: parse_tolerance(spec.get_column_spec(name).tolerance) for name in names}
    predictions = model.predict_null_cells(masked, names, tolerances=tolerances)
    predictions = revise_predictions(predictions) if revise_predictions else predictions
    constraints = RowConstraints(masked, model, spec)
    predictions = constraints.constrain_predictions({n: policy.select_values(p, spec) for n, p in predictions.items()})
    is_nonempty_row, is_record = ~compute_empty_row_mask(source), ~find_non_records(source, columns, first_row)
    if spec.fill != "all":  # such a row may also be a record that lost its labels
        is_record &= ~find_unlabeled_totals(source, model)
    issues = issues.set_column(0, "row", pc.subtract(issues["row"], first_row))
    # A declared rule holds in every row, so its violations are nulled even outside the records.
    is_invalid = to_mask(pc.equal(issues["treatment"].combine_chunks(), IssueHandling.INVALID.value))
    issues = issues.filter(is_record[issues["row"].to_numpy()] | is_invalid)
    arrays = dict(zip(source.column_names, source.columns, strict=True))
    ledger_parts = [LEDGER_SCHEMA.empty_table()]
    for column in columns:
        name, array = column.name, arrays[column.name]
        column_issues = issues.filter(pc.field("column") == name).sort_by("row")
        is_null = compute_null_mask(array) & is_nonempty_row
        decided = _decide_cells(
            array, is_null, is_record, column_issues, predictions.get(name), column, constraints, spec
        )
        if entries := [_build_entries(name, array, rows, decisions) for rows, decisions in decided]:
            ledger_parts += entries
            changes = pa.concat_tables(entries).filter(pc.field("action").isin(list(CHANGING_ACTIONS)))
            arrays[name] = replace_cells(array, changes["row"].to_numpy(), changes["new_value"])
    ledger = pa.concat_tables(ledger_parts).sort_by("row").combine_chunks()
    for index, name in enumerate(spec.key, 1):
        field = source.schema.field(name).with_name(get_ledger_key_name(name))
        ledger = ledger.add_column(index, field, source[name].take(ledger["row"]))
    return pa.table(arrays, source.schema), ledger.set_column(0, "row", pc.add(ledger["row"], first_row))


def _decide_cells(
    array: pa.ChunkedArray,
    is_null: BoolArray,
    is_record: BoolArray,
    issues: pa.Table,
    prediction: Prediction | None,
    column: ColumnProfile,
    constraints: RowConstraints,
    spec: Spec,
) -> Iterator[tuple[IntArray, policy.Decisions]]:
    """Yield row indexes with their decisions, for the nulls and the `issues` of one column."""

    def select_prediction(rows: IntArray) -> Prediction | None:
        return prediction and prediction.select_cells(np.searchsorted(prediction.rows, rows))

    def decide_fills(rows: IntArray) -> policy.Decisions:
        selected = select_prediction(rows) if policy.is_fillable(column, spec) else None
        return policy.decide_fills(len(rows), selected, column, spec)

    def match_issues(field: str, *values: str) -> BoolArray:
        return to_mask(pc.is_in(issues[field].combine_chunks(), pa.array(values, pa.string())))

    if len(rows := np.flatnonzero(is_null & ~is_record)):
        yield rows, policy.decide_non_records(len(rows))
    issue_rows, is_unproposed = issues["row"].to_numpy(), is_null & is_record
    is_proposed = is_unproposed[issue_rows] & ~compute_null_mask(issues["proposal"]) & policy.is_fillable(column, spec)
    is_unproposed[issue_rows[is_proposed]] = False
    if len(rows := np.flatnonzero(is_unproposed)):
        yield rows, decide_fills(rows)
    if not len(issues):
        return
    if is_proposed.any():
        yield issue_rows[is_proposed], policy.decide_proposed_fills(issues.filter(is_proposed), spec)
    is_disguised = match_issues("treatment", IssueHandling.EMPTY) & ~is_null[issue_rows]
    if len(rows := issue_rows[is_disguised]):
        yield rows, policy.decide_disguised_nulls(issues.filter(is_disguised), decide_fills(rows))
    # The model was trained without the cells that a row-level detector reported, so it is no independent evidence.
    is_final = match_issues("reason", *ROW_LEVEL_REASONS) | match_issues("treatment", IssueHandling.FLAG)
    is_final |= ~is_record[issue_rows]
    for uses_model in (False, True):
        is_selected = ~is_disguised & ~is_null[issue_rows] & (is_final != uses_model)
        if len(rows := issue_rows[is_selected]):
            selected = select_prediction(rows) if uses_model else None
            old_texts, find_violations = (
                to_text(array.take(rows)),
                partial(constraints.find_violations, column.name, rows),
            )
            yield (
                rows,
                policy.decide_repairs(old_texts, issues.filter(is_selected), selected, column, spec, find_violations),
            )


def _build_entries(name: str, array: pa.ChunkedArray, rows: IntArray, decisions: policy.Decisions) -> pa.Table:
    fields = {"row": rows, "column": pa.repeat(name, len(rows)), "old_value": to_text(array.take(rows))}
    for field_name, values in vars(decisions).items():
        if isinstance(values, np.ndarray):
            values = values.round(_CONFIDENCE_DECIMALS) if field_name == "confidence" else values
            values = pa.array(values, from_pandas=True)
        fields[field_name] = pa.nulls(len(rows)) if values is None else values
    return pa.table(fields, LEDGER_SCHEMA)


def fill_all_cells(table: pa.Table, model: Model, spec: Spec) -> pa.Table:
    """Return `table` with a value in every fillable null that has a valid prediction. No ledger is built."""
    columns = {column.name: column for column in model.columns if policy.is_fillable(column, spec)}
    batch_row_count = _MAX_BATCH_CELL_COUNT // table.num_columns
    batches = []
    for start in range(0, max(len(table), 1), batch_row_count):
        batch = table.slice(start, batch_row_count)
        arrays = dict(zip(batch.column_names, batch.columns, strict=True))
        predictions = model.predict_null_cells(batch, columns, is_detailed=False)
        for name, prediction in RowConstraints(batch, model, spec).constrain_predictions(predictions).items():
            arrays[name] = replace_cells(arrays[name], prediction.rows, prediction.value)
        batches.append(pa.table(arrays, table.schema))
    return pa.concat_tables(batches)
