"""Evaluates an expectation on a table that does not fit in memory.

An expectation on single rows runs on each shard, and the counts are added. For an aggregate, DuckDB computes the
statistic out of core, and Great Expectations judges a frame of a few rows that has the same statistic.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import compute_null_mask
from grimp_ops.data.shards import connect_duckdb
from grimp_ops.validate.gx_engine import ExpectationResult, run_expectations, select_domain_rows
from grimp_ops.validate.suite_file import Expectation, list_core_types


class Chunk(NamedTuple):
    """The same rows in both forms."""

    table: pa.Table
    frame: pd.DataFrame


type ChunkReader = Callable[[], Iterator[Chunk]]

_WHOLE_COLUMN_TYPE_SUBSTRINGS = ("kl_divergence", "outliers", "p_value", "phi_value")
_CONDITION_ARGUMENTS = ("row_condition", "condition_parser")
_BOUND_ARGUMENTS = ("min_value", "max_value", "strict_min", "strict_max")
_MAX_DISTINCT_VALUE_COUNT = 100_000  # that are kept beyond those of the expectation's own set
# In SQL, the table `cells` has the column `v0`. A bound applies to the result.
_AGGREGATE_BY_TYPE = {
    "expect_column_min_to_be_between": "min(v0)",
    "expect_column_max_to_be_between": "max(v0)",
    "expect_column_sum_to_be_between": "coalesce(fsum(v0::DOUBLE), 0)",
    "expect_column_mean_to_be_between": "favg(v0::DOUBLE)",
    "expect_column_stdev_to_be_between": "stddev_samp(v0::DOUBLE)",
    "expect_column_unique_value_count_to_be_between": "count(DISTINCT v0)",
    "expect_column_proportion_of_unique_values_to_be_between": "count(DISTINCT v0) / greatest(count(v0), 1)",
    "expect_column_proportion_of_non_null_values_to_be_between": "count(v0) / greatest(count(*), 1)",
    "expect_table_row_count_to_be_between": "count(*)",
    "expect_table_row_count_to_equal": "count(*)",
}
_NOT_EVALUATED = ExpectationResult(passed=False, is_evaluated=False)


def needs_whole_columns(expectation: Expectation) -> bool:
    is_custom = expectation.type not in list_core_types()
    return is_custom or any(substring in expectation.type for substring in _WHOLE_COLUMN_TYPE_SUBSTRINGS)


def evaluate_in_chunks(expectation: Expectation, read_chunks: ChunkReader) -> ExpectationResult:
    """Return the result that `expectation` has on the concatenation of the chunks."""
    kwargs = {name: value for name, value in expectation.kwargs.items() if name not in _CONDITION_ARGUMENTS}
    plain = Expectation(type=expectation.type, kwargs=kwargs)

    def read_selected_chunks() -> Iterator[Chunk]:
        for table, frame in read_chunks():
            selected = select_domain_rows(expectation, frame)
            if len(selected) < len(frame):
                table = table.take(selected.index.to_numpy()) if table.num_columns else table
            yield Chunk(table, selected)

    evaluate = next((function for parts, function in _EVALUATORS if any(p in plain.type for p in parts)), _sum_counts)
    try:
        return evaluate(plain, read_selected_chunks)
    except KeyError, TypeError, ValueError, NameError, duckdb.ProgrammingError, duckdb.DataError:
        return _NOT_EVALUATED  # a missing column, or one of the wrong type


def _judge_counts(expectation: Expectation, unexpected_count: int, tested_count: int) -> ExpectationResult:
    passed = not tested_count or (tested_count - unexpected_count) / tested_count >= expectation.kwargs.get("mostly", 1)
    return ExpectationResult(passed, unexpected_count=unexpected_count, tested_count=tested_count)


def _sum_counts(expectation: Expectation, read_chunks: ChunkReader) -> ExpectationResult:
    is_ordered = expectation.type.endswith(("increasing", "decreasing"))
    results, previous, repeated_count = list[ExpectationResult](), None, 0
    for _, frame in read_chunks():
        if is_ordered:  # the first value of a chunk is compared with the last one before it
            frame = frame.dropna(subset=expectation.column_names)
            repeated_count += 0 if previous is None else len(previous)
            frame = pd.concat([previous, frame], ignore_index=True)
            previous = frame.tail(1)
        if len(frame) or not results:
            results += run_expectations([expectation], frame)
    if not all(result.is_evaluated for result in results):
        return _NOT_EVALUATED
    if all(result.unexpected_count is None for result in results):  # an expectation on the column's type
        return ExpectationResult(all(result.passed for result in results))
    tested_count = sum(result.tested_count for result in results) - repeated_count
    return _judge_counts(expectation, sum(result.unexpected_count or 0 for result in results), tested_count)


def _query_cells(expectation: Expectation, read_chunks: ChunkReader, sql: str) -> pa.Table:
    """Run `sql` on the table `cells`, which has the expectation's columns as `v0`, `v1` and so on, without NaN."""

    def convert_chunk(chunk: Chunk) -> pa.Table:
        columns = [chunk.table[name] for name in expectation.column_names] or [pa.nulls(len(chunk.frame), pa.bool_())]
        columns = [pc.if_else(compute_null_mask(c), None, c) if pa.types.is_floating(c.type) else c for c in columns]
        return pa.table(columns, [f"v{index}" for index in range(len(columns))])

    schema = convert_chunk(next(read_chunks())).schema
    batches = (batch for chunk in read_chunks() for batch in convert_chunk(chunk).to_batches())
    with connect_duckdb() as database:
        database.register("cells", pa.RecordBatchReader.from_batches(schema, batches))
        return database.sql(sql).to_arrow_table()


def _judge_values(expectation: Expectation, values: pa.ChunkedArray, **kwargs: Any) -> ExpectationResult:
    frame = pd.DataFrame({"value": values.to_pandas()})
    arguments = expectation.kwargs | kwargs | {"column": "value"}
    return run_expectations([Expectation(type=expectation.type, kwargs=arguments)], frame)[0]


def _evaluate_aggregate(expectation: Expectation, read_chunks: ChunkReader) -> ExpectationResult:
    values = _query_cells(expectation, read_chunks, f"SELECT {_AGGREGATE_BY_TYPE[expectation.type]} FROM cells")[0]
    bounds = {name: value for name, value in expectation.kwargs.items() if name in _BOUND_ARGUMENTS}
    if "value" in expectation.kwargs:
        bounds = dict.fromkeys(("min_value", "max_value"), expectation.kwargs["value"])
    return _judge_values(Expectation(type="expect_column_min_to_be_between", kwargs=bounds), values)


def _evaluate_quantiles(expectation: Expectation, read_chunks: ChunkReader) -> ExpectationResult:
    """Each quantile depends only on the two values beside it in sorted order."""
    ranges = expectation.kwargs.get("quantile_ranges")
    count = sum(int(chunk.frame[expectation.kwargs["column"]].count()) for chunk in read_chunks())
    if not count:
        return run_expectations([expectation], next(read_chunks()).frame)[0]
    positions = [quantile * (count - 1) for quantile in (ranges["quantiles"] if ranges else [0.5])]
    ranks = {rank for position in positions for rank in (math.floor(position), math.ceil(position))}
    sql = f"""
        SELECT v0, row_number() OVER (ORDER BY v0) - 1 AS rank FROM cells WHERE v0 IS NOT NULL
        QUALIFY rank IN ({", ".join(map(str, ranks))}) ORDER BY rank"""
    values, ordered_ranks = _query_cells(expectation, read_chunks, sql)[0], sorted(ranks)
    if not ranges:
        return _judge_values(expectation, values)
    results = []
    for position, value_range in zip(positions, ranges["value_ranges"], strict=True):
        # A tie goes to the even rank, so the ranks keep their parity.
        lower, upper, parity = math.floor(position), math.ceil(position), math.floor(position) % 2
        neighbors = values.take([*[ordered_ranks.index(lower)] * (1 + parity), ordered_ranks.index(upper)])
        own_ranges = {"quantiles": [(position - lower + parity) / (1 + parity)], "value_ranges": [value_range]}
        results.append(_judge_values(expectation, neighbors, quantile_ranges=own_ranges))
    return ExpectationResult(all(result.passed for result in results), all(result.is_evaluated for result in results))


def _evaluate_uniqueness(expectation: Expectation, read_chunks: ChunkReader) -> ExpectationResult:
    names = [f"v{index}" for index in range(len(expectation.column_names))]
    policy = expectation.kwargs.get("ignore_row_if", "all_values_are_missing")
    operator = {"all_values_are_missing": " OR ", "any_value_is_missing": " AND "}.get(policy)
    condition = operator.join(f"{name} IS NOT NULL" for name in names) if operator else "true"
    sql = f"""
        SELECT coalesce(sum(n) FILTER (n > 1), 0)::BIGINT, coalesce(sum(n), 0)::BIGINT
        FROM (SELECT count(*) AS n FROM cells WHERE {condition} GROUP BY {", ".join(names)})"""
    return _judge_counts(expectation, *_query_cells(expectation, read_chunks, sql).to_pylist()[0].values())


def _evaluate_distinct_values(expectation: Expectation, read_chunks: ChunkReader) -> ExpectationResult:
    name, value_set = expectation.kwargs["column"], expectation.kwargs.get("value_set") or []
    distinct, limit = None, _MAX_DISTINCT_VALUE_COUNT + len(value_set)
    for _, frame in read_chunks():
        distinct = pd.concat([distinct, frame[[name]]]).drop_duplicates(ignore_index=True)
        if len(distinct) > limit:
            is_listed = distinct[name].isin(value_set) | distinct[name].astype(str).isin(list(map(str, value_set)))
            distinct = distinct[is_listed | (distinct.index < limit)]
    return run_expectations([expectation], distinct)[0]


def _evaluate_mode(expectation: Expectation, read_chunks: ChunkReader) -> ExpectationResult:
    sql = f"""
        SELECT v0, count(*) AS n FROM cells WHERE v0 IS NOT NULL GROUP BY v0
        ORDER BY n DESC, v0 LIMIT {_MAX_DISTINCT_VALUE_COUNT}"""
    counts = _query_cells(expectation, read_chunks, sql)
    return _judge_values(expectation, counts["v0"].filter(pc.equal(counts["n"], pc.max(counts["n"]))))


def _evaluate_z_scores(expectation: Expectation, read_chunks: ChunkReader) -> ExpectationResult:
    sql = "SELECT favg(v0::DOUBLE), stddev_samp(v0::DOUBLE), count(v0) FROM cells"
    mean, deviation, count = _query_cells(expectation, read_chunks, sql).to_pylist()[0].values()
    if not deviation:
        return _judge_counts(expectation, 0, count)
    kwargs, unexpected_count = expectation.kwargs, 0
    for _, frame in read_chunks():
        scores = (frame[kwargs["column"]] - mean) / deviation
        is_unexpected = (
            scores.abs() >= abs(kwargs["threshold"]) if kwargs["double_sided"] else scores >= kwargs["threshold"]
        )
        unexpected_count += int(is_unexpected.sum())
    return _judge_counts(expectation, unexpected_count, count)


# By substrings of the expectation's type.
_EVALUATORS = [
    (tuple(_AGGREGATE_BY_TYPE), _evaluate_aggregate),
    (("_median_", "_quantile_"), _evaluate_quantiles),
    (("expect_column_values_to_be_unique", "expect_compound_columns"), _evaluate_uniqueness),
    (("_distinct_values_",), _evaluate_distinct_values),
    (("_most_common_",), _evaluate_mode),
    (("_z_scores_",), _evaluate_z_scores),
]
