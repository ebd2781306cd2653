"""The Detector protocol, its registry, and the inputs of a detector."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import (
    ArrowArray,
    BoolArray,
    FloatArray,
    ValueCounts,
    decode_array,
    factorize_array,
    from_text,
    get_value_type,
    is_text_type,
    replace_cells,
    to_text,
)
from grimp_ops.data.schemas import ROW_LEVEL_REASONS, IssueHandling, IssueReason
from grimp_ops.data.shards import Shards
from grimp_ops.detect.issues import (
    MIN_CONFIDENT_PROBABILITY,
    apply_confident_repairs,
    broadcast_issues,
    build_row_mask,
    compute_repair_probability,
    concatenate_issues,
    has_handling,
    has_reason,
    merge_issues,
    replace_field,
)
from grimp_ops.detect.state import DetectionState
from grimp_ops.model.base import Predictor
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.rules import compute_valid_mask, match_values
from grimp_ops.registry import Registry
from grimp_ops.spec import Kind, Spec
from grimp_ops.statistics.table_counts import TableCounter

MAX_LABEL_COLUMN_COUNT = 100  # bounds the time of the searches for an explanatory column


class Detector[State, Batch](Protocol):
    """Is fitted once to the whole table, then reports the issues of each batch. It reads its own switch in the spec.

    The stages "rule" and "cell" receive a ColumnBatch, and the later stages receive a RowBatch. The stage
    "post_training" runs in the step `impute`, with `context.predictor`. Outside the stage "rule", the column's
    declared rules override the detector's issues. Pydantic stores a `state_type` as JSON.
    """

    stage: Literal["rule", "cell", "row", "post_training"]
    state_type: type[State]

    def fit_state(self, table: FitTable, context: DetectionContext) -> State: ...

    def detect_issues(self, batch: Batch, state: State, context: DetectionContext) -> Iterable[pa.Table]: ...


# In execution order, within each stage. A detector may read the state of the detectors before it.
DETECTOR_REGISTRY = Registry[type[Detector]](
    {
        "rules": "grimp_ops.detect.rules:RuleDetector",
        "disguised_nulls": "grimp_ops.detect.disguised_nulls:DisguisedNullDetector",
        "outliers": "grimp_ops.detect.outliers:OutlierDetector",
        "scale_errors": "grimp_ops.detect.scale_errors:ScaleErrorDetector",
        "formats": "grimp_ops.detect.formats:FormatDetector",
        "variants": "grimp_ops.detect.variants:VariantDetector",
        "typos": "grimp_ops.detect.typos:TypoDetector",
        "junk_tokens": "grimp_ops.detect.junk_tokens:JunkTokenDetector",
        "fds": "grimp_ops.detect.fd_violations:FDViolationDetector",
        "formulas": "grimp_ops.detect.formulas:FormulaDetector",
        "changed_values": "grimp_ops.detect.changed_values:ChangedValueDetector",
        "trusted_copies": "grimp_ops.detect.trusted_copies:TrustedCopyDetector",
        "swaps": "grimp_ops.detect.swaps:SwapDetector",
        "orders": "grimp_ops.detect.orders:OrderDetector",
        "unlikely_values": "grimp_ops.detect.error_model:ErrorModelDetector",
        "sequences": "grimp_ops.detect.sequences:SequenceDetector",
    }
)


@dataclass
class ColumnBatch:
    """Cells of one column. The issue of a cell must depend on its value alone, because texts are deduplicated."""

    column: ColumnProfile
    array: pa.Array

    @cached_property
    def numbers(self) -> FloatArray:
        return self.column.to_numbers(self.array)


@dataclass
class RowBatch:
    shard: pa.Table
    issues: dict[str, pa.Table]  # of the earlier detectors, by column name; a detector may rescore them
    first_row: int  # the index in the table of the shard's first row

    def repair_column(self, column_name: str) -> pa.Array:
        return apply_confident_repairs(self.shard[column_name], self.issues[column_name])

    def mask_errors(self, *, keeps_uncertain: bool = False) -> pa.Table:
        """Return `shard` with null in each cell that may be changed.

        With `keeps_uncertain`, a conflict with the row stays unless it is confident: a model that is trained without
        the exceptions to a dependency would be certain of that dependency.
        """
        schema, columns = self.shard.schema, self.shard.columns
        for index, name in enumerate(schema.names):
            issues = self.issues[name]
            is_kept = has_handling(issues, IssueHandling.FLAG)
            if keeps_uncertain:
                is_uncertain = issues["confidence"].to_numpy() < MIN_CONFIDENT_PROBABILITY
                is_kept = is_kept | (is_uncertain & has_reason(issues, *ROW_LEVEL_REASONS))
            rows = issues["row"].to_numpy()[~is_kept]
            if len(rows):
                columns[index] = replace_cells(columns[index], rows, pa.nulls(len(rows), pa.string()))
        fields = [schema_field.with_nullable(True) for schema_field in schema]
        return pa.table(columns, schema=pa.schema(fields, schema.metadata))


@dataclass
class FitTable:
    """The table to fit. After the stage "cell", `sample` has the confident repairs of `sample_issues` applied."""

    shards: Shards
    sample: pa.Table
    counter: TableCounter  # of `shards`
    sample_issues: pa.Table = field(default_factory=lambda: concatenate_issues([]))
    observed_sample: pa.Table = field(default_factory=lambda: pa.table({}))  # `sample` without the repairs
    _batches: dict[str, ColumnBatch] = field(default_factory=dict)
    _value_counts: dict[str, ValueCounts] = field(default_factory=dict)

    def get_sample_batch(self, column: ColumnProfile, spec: Spec) -> ColumnBatch:
        """Return the sample of `column`, without its declared `null_values`."""
        if column.name not in self._batches:
            array = decode_array(self.sample[column.name])
            if null_values := spec.get_column_spec(column.name).null_values:
                array = array.filter(~match_values(array, column, null_values))
            self._batches[column.name] = ColumnBatch(column, array)
        return self._batches[column.name]

    def count_unresolved_values(
        self, column: ColumnProfile, context: DetectionContext
    ) -> tuple[ValueCounts, BoolArray]:
        """Return the values of a text column that no earlier detector nulls or repairs, and which are errors."""
        if column.name not in self._value_counts:
            counter = (
                TableCounter(Shards([self.sample.select([column.name])])) if column.kind == Kind.TEXT else self.counter
            )
            self._value_counts[column.name] = counter.count_text_values(column.name)
        values = self._value_counts[column.name]
        issues = context.detect_cell_issues(column.name, values.texts)
        is_error = ~has_handling(issues, IssueHandling.FLAG)
        is_resolved = has_handling(issues, IssueHandling.EMPTY) | (is_error & (compute_repair_probability(issues) > 0))
        is_kept = ~build_row_mask(issues, is_resolved, len(values))
        return values.filter_values(is_kept), build_row_mask(issues, is_error, len(values))[is_kept]


class DetectionContext:
    """The spec, the table's schema, and the detectors with the state that has been fitted so far."""

    def __init__(
        self, spec: Spec, schema: pa.Schema, state: DetectionState, predictor: Predictor | None = None
    ) -> None:
        self.spec, self.schema, self.state, self.predictor = spec, schema, state, predictor
        self.detectors = {name: DETECTOR_REGISTRY.load_factory(name)() for name in DETECTOR_REGISTRY}

    @property
    def label_column_names(self) -> list[str]:
        """The discrete columns, which may explain a pattern in another column."""
        kinds = (Kind.CATEGORY, Kind.CODE, Kind.BOOLEAN)
        return [column.name for column in self.state.columns if column.kind in kinds][:MAX_LABEL_COLUMN_COUNT]

    @property
    def checked_text_columns(self) -> list[ColumnProfile]:
        return [c for c in self.state.columns if self.is_checked(c) and is_text_type(self.schema.field(c.name).type)]

    def is_checked(self, column: ColumnProfile) -> bool:
        return column.kind != Kind.IGNORE and not self.spec.is_protected_column(column.name)

    def is_trusted(self, column_name: str) -> bool:
        """Return whether a conflict between this column and another is never attributed to this one."""
        return self.spec.is_protected_column(column_name) or not self.spec.get_column_spec(column_name).repair

    def run_detector(self, name: str, batch: ColumnBatch | RowBatch) -> list[pa.Table]:
        """Return the detector's non-empty issue tables, or none if it has not been fitted."""
        if name not in self.state.record.detector_states:
            return []
        detector = self.detectors[name]
        state = self.state.get_detector_state(name, detector.state_type)
        return [issues for issues in detector.detect_issues(batch, state, self) if len(issues)]

    def detect_cell_issues(self, column_name: str, array: ArrowArray) -> pa.Table:
        """Run the stages "rule" and "cell", and return at most one issue for each cell of `array`, in row order."""
        column, allowed = self.state.column_by_name[column_name], self.spec.get_column_spec(column_name).allowed
        if not self.is_checked(column):
            return concatenate_issues([])
        codes, distinct = factorize_array(to_text(array)) if is_text_type(array.type) else (None, decode_array(array))
        batch, tables = ColumnBatch(column, distinct), []
        for name, detector in self.detectors.items():
            for issues in self.run_detector(name, batch) if detector.stage in ("rule", "cell") else ():
                if detector.stage == "cell" and allowed is not None:
                    issues = issues.filter(~match_values(distinct.take(issues["row"].to_numpy()), column, allowed))
                tables.append(self.drop_invalid_proposals(column_name, issues) if detector.stage == "cell" else issues)
        return merge_issues(tables) if codes is None else broadcast_issues(merge_issues(tables), codes)

    def repair_keys(self, column_name: str, keys: pa.Array) -> pa.Array:
        """Apply the confident cell repairs to `keys`, the canonical texts of cells."""
        return apply_confident_repairs(keys, self.detect_cell_issues(column_name, self._parse_texts(column_name, keys)))

    def match_valid_texts(self, column_name: str, texts: ArrowArray) -> BoolArray:
        column = self.state.column_by_name[column_name]
        return compute_valid_mask(self._parse_texts(column_name, texts), column, self.spec.get_column_spec(column_name))

    def drop_invalid_proposals(self, column_name: str, issues: pa.Table) -> pa.Table:
        """Null the proposals that violate a declared rule, and the estimates in a column with `fill: false`."""
        proposals = issues["proposal"].combine_chunks()
        if proposals.null_count == len(proposals):
            return issues
        is_kept = self.match_valid_texts(column_name, proposals)
        if not self.spec.get_column_spec(column_name).fill:
            is_kept &= has_reason(issues, IssueReason.FORMAT, IssueReason.VARIANT)
        return replace_field(issues, "proposal", pc.if_else(is_kept, proposals, None))

    def store_corrections(self, table_name: str, tables: Iterable[pa.Table]) -> None:
        """Store tables from `build_corrections`, for `look_up_corrections`."""
        empty = build_corrections(concatenate_issues([]), pa.array([], pa.string()))
        self.state.set_table(table_name, pa.concat_tables([empty, *tables]))

    def look_up_corrections(self, table_name: str, batch: ColumnBatch) -> Iterable[pa.Table]:
        table, name = self.state.get_table(table_name), batch.column.name
        corrections = self.state.get_or_create(
            (table_name, name), lambda: table.filter(pc.equal(table["column"], name))
        )
        if len(corrections):
            rows = pc.index_in(corrections["value"], batch.array).combine_chunks()
            yield corrections.set_column(0, "row", rows.cast(pa.int64())).filter(rows.is_valid())

    def _parse_texts(self, column_name: str, texts: ArrowArray) -> pa.Array:
        return from_text(texts, get_value_type(self.schema.field(column_name).type))


def build_corrections(value_issues: pa.Table, texts: pa.Array) -> pa.Table:
    """Replace the column `row`, an index into `texts`, by the column `value`."""
    return value_issues.set_column(0, "value", texts.take(value_issues["row"].combine_chunks()))
