"""Runs the user's suite and the declared column rules."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import time
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from great_expectations.exceptions import ExpectationNotFoundError, GreatExpectationsError

from grimp_ops.data.arrays import (
    compute_empty_row_mask,
    compute_null_mask,
    decode_array,
    get_value_type,
    is_text_type,
    to_text,
)
from grimp_ops.data.shards import Shards, iterate_in_threads
from grimp_ops.errors import suggest_name
from grimp_ops.profile.column import ColumnProfile, parse_text_columns
from grimp_ops.profile.rules import convert_bound, match_values, to_comparable_numbers
from grimp_ops.spec import ColumnSpec, Kind, Spec
from grimp_ops.validate.gx_engine import ExpectationResult, build_configuration, run_expectations
from grimp_ops.validate.large_tables import Chunk, evaluate_in_chunks, needs_whole_columns
from grimp_ops.validate.results import CheckResult
from grimp_ops.validate.suite_file import Expectation, Suite, build_suite_error, list_core_types, read_suite

TEXT_TYPE_SUBSTRINGS = ("regex", "strftime", "lengths", "parseable", "json")  # expectations on unparsed text
HEADER_TYPE_PREFIXES = ("expect_table_column", "expect_column_to_exist")  # expectations that read no cell
MAX_FRAME_CELL_COUNT = 2_000_000  # bounds the memory; an expectation that reads more is evaluated in chunks
MAX_EXACT_FLOAT_INTEGER = 2**53  # a float64 has 53 bits of mantissa


class FrameRequest(NamedTuple):
    """The part of the cleaned table that an expectation reads. Expectations with equal requests share a frame."""

    column_names: tuple[str, ...]
    unparsed_names: tuple[str, ...] = ()
    is_header_only: bool = False


def resolve_expectations(suite: Suite, spec: Spec) -> list[Expectation]:
    """Return the expectations with `suite_parameters` substituted. Raise InputError for an invalid one."""
    expectations = []
    for index, expectation in enumerate(suite.expectations):
        configuration = build_configuration(expectation, index)
        try:
            configuration.process_suite_parameters(suite.suite_parameters or {})
            configuration.to_domain_obj()
        except ExpectationNotFoundError:
            suggestion = suggest_name(expectation.type, list_core_types())
            raise build_suite_error(spec, f"there is no expectation {expectation.type!r}.{suggestion}") from None
        except (GreatExpectationsError, ValueError, TypeError) as error:
            cause = " ".join(str(error).split())
            raise build_suite_error(spec, f"expectation {index + 1}, {expectation.type}: {cause}") from None
        expectations.append(Expectation(type=expectation.type, kwargs=configuration.kwargs))
    return expectations


def run_suite(cleaned: Shards, columns: Sequence[ColumnProfile], spec: Spec) -> list[CheckResult]:
    """Return the result that each expectation has on all rows. It does not depend on the shard boundaries."""
    suite, schema = read_suite(spec), cleaned.schema
    expectations, reader = resolve_expectations(suite, spec), _ChunkReader(cleaned, columns, spec)
    indexes_by_request = defaultdict(list)
    for index, expectation in enumerate(expectations):
        indexes_by_request[_build_frame_request(expectation, schema.names)].append(index)
    results: dict[int, ExpectationResult] = {}
    for request, indexes in indexes_by_request.items():
        if not request.is_header_only and cleaned.num_rows * len(request.column_names) > MAX_FRAME_CELL_COUNT:
            for index in (index for index in indexes if not needs_whole_columns(expectations[index])):
                results[index] = evaluate_in_chunks(expectations[index], partial(reader.read_chunks, request))
        if indexes := [index for index in indexes if index not in results]:
            group_results = run_expectations([expectations[index] for index in indexes], reader.read_frame(request))
            results.update(zip(indexes, group_results, strict=True))
    return [
        CheckResult(
            name=name,
            passed=results[index].passed,
            built_in=False,
            column=next(iter(expectation.column_names), None),
            unexpected=results[index].unexpected_count,
            detail=_describe_result(expectation, results[index], schema.names, reader.row_count),
        )
        for index, (name, expectation) in enumerate(zip(suite.build_check_names(), expectations, strict=True))
    ]


def count_rule_violations(cells: pa.ChunkedArray, column: ColumnProfile, rules: ColumnSpec) -> int:
    """Return how many of `cells` fail an expectation built from `rules`. A null fails none."""
    values, cell_counts = pc.value_counts(decode_array(cells).filter(~compute_null_mask(cells))).flatten()
    if not len(values):
        return 0
    frame = pd.DataFrame({"text": to_text(values).to_pandas(), "number": to_comparable_numbers(values, column)})
    is_violation = np.zeros(len(values), bool)
    for result in run_expectations(list(_build_rule_expectations(values, column, rules)), frame, "COMPLETE"):
        is_violation[list(result.unexpected_indexes) if result.is_evaluated else slice(None)] = True
    return int(cell_counts.to_numpy()[is_violation].sum())


def _build_rule_expectations(values: pa.Array, column: ColumnProfile, rules: ColumnSpec) -> Iterator[Expectation]:
    """Yield an expectation for each rule, on a frame that holds `values` in the columns `text` and `number`."""

    def build_expectation(suffix: str, **kwargs: Any) -> Expectation:
        return Expectation(type=f"expect_column_values_to_{suffix}", kwargs=kwargs)

    def build_set_expectation(allowed: Sequence[Any]) -> Expectation:
        # A declared number, date or boolean allows each of its text forms: 5 allows "5.0", and true allows "yes".
        typed_values = [value for value in allowed if not isinstance(value, str)]
        text_forms = to_text(values).filter(match_values(values, column, typed_values)).to_pylist()
        texts = [value for value in allowed if isinstance(value, str)]
        return build_expectation("be_in_set", column="text", value_set=texts + text_forms)

    if rules.kind is Kind.BOOLEAN:
        yield build_set_expectation((True, False))
    elif rules.kind is not None and column.is_continuous and is_text_type(values.type):
        yield build_expectation("not_be_null", column="number")
    if rules.min is not None:
        yield build_expectation("be_between", column="number", min_value=convert_bound(rules.min, column, time.min))
    if rules.max is not None:
        yield build_expectation("be_between", column="number", max_value=convert_bound(rules.max, column, time.max))
    if rules.allowed is not None:
        yield build_set_expectation(rules.allowed)
    if rules.pattern is not None:
        yield build_expectation("match_regex", column="text", regex=_anchor_pattern(rules.pattern))


def _anchor_pattern(pattern: str) -> str:
    r"""Return a regular expression that a search finds exactly where `re.fullmatch(pattern)` matches.

    The lookahead makes pandas use `re`, as the detector does, and not Arrow's RE2, whose `\w` matches only ASCII.
    """
    body = re.sub(r"\A(\(\?[aimsux]+\))+", "", pattern)  # global flags must stay at the start
    comment_end = "\n" if re.compile(pattern).flags & re.VERBOSE else ""
    return rf"{pattern.removesuffix(body)}\A(?=(?:{body}{comment_end})\Z)"


def _build_frame_request(expectation: Expectation, all_names: Sequence[str]) -> FrameRequest:
    if expectation.type not in list_core_types():  # a custom class may read any column
        names = tuple(all_names)
    elif expectation.type.startswith(HEADER_TYPE_PREFIXES):
        return FrameRequest(tuple(all_names), is_header_only=True)
    else:
        condition_texts = list(_iterate_strings(expectation.kwargs.get("row_condition")))
        names = tuple(
            name
            for name in all_names
            if name in expectation.column_names or any(name in text for text in condition_texts)
        )
    is_on_text = any(substring in expectation.type for substring in TEXT_TYPE_SUBSTRINGS)
    return FrameRequest(names, tuple(expectation.column_names) if is_on_text else ())


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield each string in the JSON `value`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


class _ChunkReader:
    """Reads the cleaned rows with text columns parsed to their kinds. A column has one type in all chunks."""

    def __init__(self, cleaned: Shards, columns: Sequence[ColumnProfile], spec: Spec) -> None:
        self._cleaned, self._columns, self._indexes = cleaned, columns, range(len(cleaned))
        self._blank_rows = [np.empty(0, np.int64)] * len(cleaned)  # the blank lines of a text file
        if isinstance(spec.source, str) and len(cleaned.schema) > 1 and all(map(is_text_type, cleaned.schema.types)):
            masks = iterate_in_threads(lambda index: compute_empty_row_mask(cleaned.read_shard(index)), self._indexes)
            self._blank_rows = list(map(np.flatnonzero, masks))
        self.row_count = cleaned.num_rows - sum(map(len, self._blank_rows))
        self._get_type_samples = cache(self._collect_type_samples)

    def read_frame(self, request: FrameRequest) -> pd.DataFrame:
        if request.is_header_only or not request.column_names:
            return pd.DataFrame(
                columns=request.column_names, index=range(0 if request.is_header_only else self.row_count)
            )
        return self._convert_table(pa.concat_tables(self._read_tables(request)), request)

    def read_chunks(self, request: FrameRequest) -> Iterator[Chunk]:
        return (Chunk(table, self._convert_table(table, request)) for table in self._read_tables(request))

    def _read_tables(self, request: FrameRequest) -> Iterator[pa.Table]:
        types = {
            name: self._get_type_samples(name, name not in request.unparsed_names).type for name in request.column_names
        }

        def read_table(index: int) -> pa.Table:
            arrays = (self._read_cells(index, name, not is_text_type(type_)) for name, type_ in types.items())
            return pa.table([a.cast(t, safe=False) for a, t in zip(arrays, types.values(), strict=True)], list(types))

        return iterate_in_threads(read_table, self._indexes)

    def _read_cells(self, index: int, name: str, is_parsed: bool) -> pa.ChunkedArray:
        """Decode a dictionary, and make decimals floats."""
        table, blank_rows = self._cleaned.read_shard(index, [name]), self._blank_rows[index]
        cells = (parse_text_columns(table, self._columns) if is_parsed else table)[0]
        cells = cells.cast(get_value_type(cells.type))
        if pa.types.is_decimal(cells.type):
            cells = to_text(cells).cast(pa.float64())  # a direct cast can miss the nearest float
        return cells.take(np.delete(np.arange(len(cells)), blank_rows)) if len(blank_rows) else cells

    def _collect_type_samples(self, name: str, is_parsed: bool) -> pa.Array:
        """Return a few cells that determine the dtype of the whole column: a null, and the extremes of integers."""

        def select_samples(index: int) -> pa.Array:
            cells = self._read_cells(index, name, is_parsed)
            extremes = pc.min_max(cells).as_py().values() if pa.types.is_integer(cells.type) else ()
            return pa.array([*filter(None, extremes), *[None] * bool(cells.null_count)], cells.type)

        arrays = list(iterate_in_threads(select_samples, self._indexes))
        if len(types := {array.type for array in arrays}) == 1:
            return pa.concat_arrays(arrays)
        return pa.array([], next(filter(is_text_type, types), pa.float64()))

    def _convert_table(self, table: pa.Table, request: FrameRequest) -> pd.DataFrame:
        """Convert as `pandas.read_parquet` does, but round no integer."""
        series_by_name = {}
        for name, cells in zip(table.column_names, table.columns, strict=True):
            samples = self._get_type_samples(name, name not in request.unparsed_names)
            has_large_integers = any(abs(value or 0) > MAX_EXACT_FLOAT_INTEGER for value in samples.to_pylist())
            series = pa.chunked_array([*cells.chunks, samples]).to_pandas(integer_object_nulls=has_large_integers)
            series_by_name[name] = series.iloc[: len(cells)]
        return pd.DataFrame(series_by_name, copy=False)


def _describe_result(
    expectation: Expectation, result: ExpectationResult, all_names: Sequence[str], row_count: int
) -> str:
    """Return a check's detail. It omits the observed value, because a minimum or a mode is a cell value."""
    if missing_names := [name for name in expectation.column_names if name not in all_names]:
        return f"The table has no column {missing_names[0]!r}.{suggest_name(missing_names[0], all_names)}"
    if not result.is_evaluated:
        return "Great Expectations could not evaluate the expectation: check its arguments against the column's kind."
    if result.unexpected_count is not None and result.tested_count:
        return f"{result.unexpected_count:,} of {result.tested_count:,} values are unexpected."
    if expectation.type.startswith("expect_table_"):
        return f"The table has {row_count:,} rows and {len(all_names):,} columns."
    return f"The column {'meets' if result.passed else 'does not meet'} the expectation."
