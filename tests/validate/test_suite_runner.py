# ruff: noqa: E501 (one case a line)
import json
import subprocess
import sys
import warnings
from datetime import date

import great_expectations as gx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from great_expectations.expectations.row_conditions import Column

from grimp_ops.data.arrays import to_text
from grimp_ops.data.shards import Shards
from grimp_ops.demo import generate
from grimp_ops.errors import InputError
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.profile.rules import compute_valid_mask
from grimp_ops.spec import Spec
from grimp_ops.validate import check_suite, describe_checks, suite_runner
from grimp_ops.validate.suite_file import Expectation
from grimp_ops.validate.suite_runner import count_rule_violations, run_expectations, run_suite
from tests.support.threads import run_concurrently

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # conditions as text are still in use
ROW_COUNT = 600
OPEN_CONDITION = {"row_condition": 'status == "open"', "condition_parser": "pandas"}
# Each case has its result for the whole table. For nearly all, a single shard would give another result.
CASES = [
    (True, "table_row_count_to_equal", {"value": ROW_COUNT}),
    (False, "table_row_count_to_be_between", {"max_value": 300}),
    (True, "table_row_count_to_be_between", {"min_value": 20, "max_value": 200, **OPEN_CONDITION}),
    (True, "table_column_count_to_equal", {"value": 19}),
    (False, "table_columns_to_match_ordered_list", {"column_list": ["line_id"]}),
    (True, "column_to_exist", {"column": "city", "column_index": 5}),
    (False, "column_values_to_not_be_null", {"column": "cty"}),
    (False, "column_mean_to_be_between", {"column": "cty", "min_value": 1}),
    (False, "column_mean_to_be_between", {"column": "city", "min_value": 1}),
    (True, "column_values_to_be_unique", {"column": "line_id"}),
    (False, "column_values_to_be_unique", {"column": "cycle"}),
    (True, "column_values_to_be_unique", {"column": "cycle", "mostly": 0.3}),
    (False, "compound_columns_to_be_unique", {"column_list": ["cycle", "gift"]}),
    (True, "compound_columns_to_be_unique", {"column_list": ["cycle", "line_id"]}),
    (True, "column_values_to_be_increasing", {"column": "ordered_at"}),
    (False, "column_values_to_be_increasing", {"column": "cycle", "strictly": True}),
    (True, "column_values_to_not_be_null", {"column": "late", "mostly": 0.9}),
    (False, "column_values_to_not_be_null", {"column": "late", "mostly": 0.91}),
    (True, "column_values_to_be_null", {"column": "shipped_on", **OPEN_CONDITION}),
    (True, "column_values_to_be_between", {"column": "late", "max_value": 500, "mostly": 0.9}),
    (True, "column_values_to_be_between", {"column": "shipped_on", "min_value": "2026-01-01"}),
    (True, "column_values_to_be_between", {"column": "ordered_at", "min_value": "2026-01-01T00:00:00"}),
    (True, "column_values_to_be_between", {"column": "customer_id", "min_value": 10_000}),
    (False, "column_values_to_be_in_set", {"column": "status", "value_set": ["open"], "result_format": "COMPLETE"}),
    (True, "column_values_to_match_regex", {"column": "zip", "regex": r"^\d{5}$"}),
    (True, "column_values_to_be_of_type", {"column": "line_id", "type_": "int64"}),
    (True, "column_pair_values_a_to_be_greater_than_b", {"column_A": "order_id", "column_B": "line_id", "ignore_row_if": "either_value_is_missing"}),
    (True, "column_min_to_be_between", {"column": "late", "max_value": 0.5}),
    (True, "column_max_to_be_between", {"column": "shipped_on", "min_value": "2026-03-20"}),
    (True, "column_sum_to_be_between", {"column": "late", "min_value": 145_800, "max_value": 145_800}),
    (True, "column_mean_to_be_between", {"column": "late", "min_value": 270, "max_value": 270}),
    (False, "column_mean_to_be_between", {"column": "amount", "max_value": 1, **OPEN_CONDITION}),
    (True, "column_median_to_be_between", {"column": "late", "min_value": 270, "max_value": 270}),
    (True, "column_stdev_to_be_between", {"column": "late", "min_value": 156, "max_value": 156.1}),
    (True, "column_unique_value_count_to_be_between", {"column": "cycle", "min_value": 400, "max_value": 400}),
    (False, "column_proportion_of_unique_values_to_be_between", {"column": "cycle", "min_value": 0.7}),
    (True, "column_proportion_of_non_null_values_to_be_between", {"column": "late", "min_value": 0.9}),
    (True, "column_distinct_values_to_contain_set", {"column": "cycle", "value_set": [0.5, 399.5]}),
    (False, "column_distinct_values_to_be_in_set", {"column": "status", "value_set": ["open"]}),
    (True, "column_most_common_value_to_be_in_set", {"column": "status", "value_set": ["shipped"]}),
    (True, "column_value_z_scores_to_be_less_than", {"column": "late", "threshold": 1.8, "double_sided": True}),
    (True, "column_quantile_values_to_be_between", {"column": "late", "quantile_ranges": {"quantiles": [0, 0.5, 0.9, 1], "value_ranges": [[0.5, 0.5], [270.5, 270.5], [485.5, 485.5], [539, None]]}}),
    (False, "column_quantile_values_to_be_between", {"column": "late", "quantile_ranges": {"quantiles": [0.25], "value_ranges": [[None, 100]]}}),
    (True, "column_quantile_values_to_be_between", {"column": "late", "allow_relative_error": "linear", "quantile_ranges": {"quantiles": [0.25], "value_ranges": [[135.25, 135.25]]}}),
    (False, "compound_columns_to_be_unique", {"column_list": ["late", "gift"]}),
    (False, "column_value_z_scores_to_be_less_than", {"column": "late", "threshold": 1, "double_sided": False}),
    (True, "column_values_to_be_of_type", {"column": "late", "type_": "float64"}),
]  # fmt: skip


def write_suite(directory, expectations, **suite_keys):
    path = directory / "suite.json"
    path.write_text(json.dumps({"name": "orders", "expectations": expectations, **suite_keys}))
    return Spec(expectations=path)


@pytest.fixture(scope="module", params=["typed", "text"])
def suite_results(request, tmp_path_factory):
    """The suite's checks in one frame and in four chunks, and the spec."""
    table = generate(ROW_COUNT, error_fraction=0).dirty
    table = table.append_column("cycle", pa.array([row % 400 + 0.5 for row in range(ROW_COUNT)]))
    table = table.append_column("late", pa.array([row + 0.5 if row < 540 else None for row in range(ROW_COUNT)]))
    if request.param == "text":
        table = pa.table({name: to_text(table[name]) for name in table.column_names})
    spec = write_suite(tmp_path_factory.mktemp("suite"), [build_entry(name, **kwargs) for _, name, kwargs in CASES])
    shards = Shards([table.slice(0, 400), table.slice(400, 0), table.slice(400, 150), table.slice(550)])
    columns = infer_profiles(table, spec)
    unsharded = run_suite(Shards([table]), columns, spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suite_runner, "MAX_FRAME_CELL_COUNT", 0)
        return unsharded, run_suite(shards, columns, spec), spec


def build_entry(name, **kwargs):
    return {"type": f"expect_{name}", "kwargs": kwargs}


@pytest.mark.parametrize("index", range(len(CASES)), ids=[name for _, name, _ in CASES])
def test_run_suite_result_is_independent_of_sharding(suite_results, index):
    unsharded, sharded, _ = suite_results
    assert unsharded[index].passed == CASES[index][0], unsharded[index].detail
    assert sharded[index] == unsharded[index]


def test_run_suite_returns_the_described_names_and_no_cell_values(suite_results):
    checks, _, spec = suite_results
    names = [check.name for check in checks]
    assert names == list(describe_checks(spec))[-len(CASES) :]
    assert len(set(names)) == len(names)
    assert not any(value in check.detail for check in checks for value in ("shipped", "cancelled", "Boston"))
    assert "Did you mean 'city'?" in checks[6].detail


@pytest.mark.parametrize("max_cell_count", [0, 100])
def test_run_suite_substitutes_the_parameters_of_a_saved_suite(tmp_path, monkeypatch, max_cell_count):
    monkeypatch.setattr(suite_runner, "MAX_FRAME_CELL_COUNT", max_cell_count)
    expectation = gx.expectations.ExpectColumnValuesToBeBetween(
        column="n", max_value={"$PARAMETER": "limit"}, row_condition=Column("kind") == "a"
    )
    saved = gx.ExpectationSuite("orders", [expectation], suite_parameters={"limit": 2}).to_json_dict()
    spec, table = write_suite(tmp_path, **saved), pa.table({"n": [1, 3, 9], "kind": ["a", "a", "b"]})
    assert [check.unexpected for check in run_suite(Shards([table]), infer_profiles(table, spec), spec)] == [1]


@pytest.mark.parametrize("max_cell_count", [0, 100])
def test_run_suite_parses_all_shards_of_a_column_to_one_type(tmp_path, monkeypatch, max_cell_count):
    monkeypatch.setattr(suite_runner, "MAX_FRAME_CELL_COUNT", max_cell_count)
    unique = [{"type": "expect_column_values_to_be_unique", "kwargs": {"column": name}} for name in ("zip", "n")]
    spec = write_suite(tmp_path, unique).replace(columns={"zip": {"kind": "code"}})
    first, second = (
        pa.table({"zip": ["12", "34"], "n": ["1", "2"]}),
        pa.table({"zip": ["012", "34"], "n": ["1.5", "2"]}),
    )
    checks = run_suite(Shards([first, second]), infer_profiles(first, spec), spec)
    assert [check.unexpected for check in checks] == [2, 2]


def test_run_suite_skips_the_blank_lines_of_a_text_file(tmp_path):
    expectations = [
        {"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "a"}},
        {"type": "expect_table_row_count_to_equal", "kwargs": {"value": 2}},
    ]
    spec = write_suite(tmp_path, expectations).replace(source="in.csv")
    table = pa.table({"a": ["x", None, None, None], "b": ["y", None, "z", None]})
    not_null_check, row_count_check = run_suite(
        Shards([table.slice(0, 2), table.slice(2)]), infer_profiles(table, spec), spec
    )
    assert (not_null_check.unexpected, row_count_check.passed) == (1, True)


def test_run_suite_passes_unparsed_text_to_format_expectations(tmp_path):
    format_arguments = {"column": "day", "strftime_format": "%d/%m/%Y"}
    spec = write_suite(
        tmp_path,
        [
            {
                "type": "expect_column_values_to_be_between",
                "kwargs": {"column": "day", "max_value": "2026-02-01"},
            },
            {"type": "expect_column_values_to_match_strftime_format", "kwargs": format_arguments},
        ],
    )
    table = pa.table({"day": ["25/01/2026", "26/02/2026"]})
    assert [check.unexpected for check in run_suite(Shards([table]), infer_profiles(table, spec), spec)] == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"expectation_type": "expect_column_to_exist"}, "not a Great Expectations 1.x suite"),
        ({"type": "expect_column_values_to_be_uniq"}, "Did you mean 'expect_column_values_to_be_unique'"),
        ({"type": "unexpected_rows_expectation"}, "only on a SQL database"),
        (
            {"type": "expect_column_to_exist", "kwargs": {"colum": "a"}},
            "expectation 1, expect_column_to_exist",
        ),
        ({"type": "expect_table_row_count_to_equal", "kwargs": {"value": {"$PARAMETER": "rows"}}}, "rows"),
    ],
)
def test_check_suite_rejects_an_invalid_expectation(tmp_path, entry, message):
    with pytest.raises(InputError, match=message):
        check_suite(write_suite(tmp_path, [entry]), check_arguments=True)


def test_check_suite_rejects_a_missing_or_malformed_file(tmp_path):
    spec = Spec(expectations=tmp_path / "suite.json")
    with pytest.raises(InputError, match="Cannot read the suite"):
        check_suite(spec)
    (tmp_path / "suite.json").write_text("{")
    with pytest.raises(InputError, match="not valid JSON"):
        check_suite(spec)


def test_check_suite_and_describe_checks_import_no_large_library(tmp_path):
    spec = write_suite(tmp_path, [{"type": "expect_column_to_exist", "kwargs": {"column": "a"}}])
    program = f"""
import sys
from grimp_ops import Spec, validate
spec = Spec(expectations={spec.expectations!r})
validate.check_suite(spec), validate.describe_checks(spec)
print({{"great_expectations", "pandas", "pyarrow"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_run_suite_equals_great_expectations_on_read_parquet(tmp_path):
    indexes = np.arange(40)
    has_null = indexes == 39
    columns = {"i": indexes, "flag": indexes % 4 == 0, "n": pa.array(indexes, mask=has_null)}
    table = pa.table(columns | {"s": pa.array([f"s{index}" for index in indexes], mask=has_null)})
    entries = [
        build_entry("column_values_to_be_in_type_list", column="i", type_list=["int64", "int32"]),
        build_entry("column_values_to_be_of_type", column="n", type_="int64"),
        build_entry("column_pair_values_to_be_equal", column_A="i", column_B="n", mostly=0.9),
        build_entry("column_values_to_not_be_null", column="s", row_condition="n != 3", condition_parser="pandas"),
        build_entry("column_mean_to_be_between", column="flag", min_value=0.2, max_value=0.3),
        build_entry("column_values_to_be_between", column="i", max_value=0, row_condition="i == i.min()", condition_parser="pandas"),
    ]  # fmt: skip
    pq.write_table(table, tmp_path / "table.parquet")
    asset = gx.get_context(mode="ephemeral").data_sources.add_pandas("source").add_dataframe_asset("asset")
    frame = pd.read_parquet(tmp_path / "table.parquet")
    batch = asset.add_batch_definition_whole_dataframe("batch").get_batch({"dataframe": frame})
    spec = write_suite(tmp_path, entries)
    expected = [batch.validate(expectation).success for expectation in gx.ExpectationSuite("s", entries).expectations]
    checks = run_suite(Shards([table[:7], table[7:]]), infer_profiles(table, spec), spec)
    assert [check.passed for check in checks] == expected == [True, False, True, False, True, True]


def test_run_suite_does_not_round_large_integers_beside_nulls(tmp_path):
    spec = write_suite(tmp_path, [build_entry("column_values_to_be_unique", column="id")])
    table = pa.table({"id": [2**60, 2**60 + 1, None]})
    assert run_suite(Shards([table]), infer_profiles(table, spec), spec)[0].passed


@pytest.mark.parametrize(
    ("values", "rules"),
    [
        (["5", "5.0", "7.5", "-1", "many", None], {"kind": "number", "min": 0, "max": 7}),
        (["5", "5.0", "7.5", "n/a"], {"allowed": [5, "n/a"]}),
        ([1.5, float("inf"), float("nan"), -2.0], {"max": 2}),
        ([1, 2, 3, None], {"allowed": []}),
        (["yes", "No", "maybe", "1"], {"kind": "boolean"}),
        ([date(2026, 1, 1), date(2026, 2, 1), None], {"min": date(2026, 1, 2)}),
        (["2026-01-01 23:59:00", "2026-01-02 00:00:00"], {"kind": "timestamp", "max": date(2026, 1, 1)}),
        (["Łódź", "a b", "ab\n", "ab"], {"pattern": r"\w+"}),
        (["ab", "AB", "abc", "c"], {"pattern": "(?i)ab|c"}),
        (["aa", "ab"], {"pattern": r"(?x) (a) \1  # a comment"}),
    ],
)
def test_count_rule_violations_agrees_with_the_detector(values, rules):
    cells = pa.chunked_array([pa.array(values).take(np.random.default_rng(0).integers(len(values), size=60))])
    spec = Spec(columns={"x": rules})
    (column,) = infer_profiles(pa.table({"x": cells}), spec)
    expected = (~compute_valid_mask(cells, column, spec.get_column_spec("x"))).sum()
    assert 0 < count_rule_violations(cells, column, spec.get_column_spec("x")) == expected < len(cells)


def test_run_expectations_preserves_warning_filters_across_threads():
    expectations = [Expectation(**build_entry("column_values_to_be_between", column="n", max_value=2))]

    def run_expectation():
        return run_expectations(expectations, pd.DataFrame({"n": [1, 2, 3]}))

    expected, filters = run_expectation(), list(warnings.filters)
    assert run_concurrently(run_expectation, 16) == [expected] * 16
    assert warnings.filters == filters
