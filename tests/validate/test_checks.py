import math
import subprocess
import sys

import pyarrow as pa
import pytest

from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.spec import Spec
from grimp_ops.validate import describe_checks, validate_table

SOURCE = {
    "id": list(range(12)),
    "zip": ["A1"] * 4 + ["B2"] * 4 + ["C3", "C3", None, "D4"],
    "city": ["Ash", "Ash", "Ash", None, "Elm", "Elm", "Elm", "Elm", "Oak", None, "Fir", "Yew"],
    "amount": [1.5, 2.5, math.nan, None, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, 9.5, 10.5],
    "tags": [[1.0, math.nan]] * 12,
}
FD_SETTINGS = {"fds": ["zip -> city"]}


def validate_edits(edits=(), *, source=SOURCE, unlisted=(), quality=None, discovered=(), shard_rows=5, **settings):
    """Edits are (row, column, new value, action[, reason]); `unlisted` ones stay out of the ledger."""
    spec, source_table = Spec(**settings), pa.table(source)
    cells = {name: list(values) for name, values in source.items()}
    for row, name, value, *_ in (*edits, *unlisted):
        cells[name][row] = value
    cleaned_table = pa.table(cells, schema=source_table.schema)
    entries = [{"row": edit[0], "column": edit[1], "action": edit[3], "reason": (*edit, "typo")[4]} for edit in edits]
    starts = range(0, source_table.num_rows, shard_rows)
    ledger = [[entry for entry in entries if start <= entry["row"] < start + shard_rows] for start in starts]
    result = validate_table(
        Shards([source_table.slice(start, shard_rows) for start in starts]),
        Shards([cleaned_table.slice(start, shard_rows) for start in starts]),
        Shards([pa.Table.from_pylist(shard, LEDGER_SCHEMA) for shard in ledger]),
        infer_profiles(source_table, spec),
        [*spec.fds, *Spec(fds=discovered).fds],
        spec,
        quality,
    )
    assert [check.name for check in result.checks] == list(describe_checks(spec))
    return result


def list_failed_checks(*edits, **settings):
    return [check.name for check in validate_edits(edits, **settings).failed_checks]


def test_validate_table_passes_a_correct_run():
    result = validate_edits(
        [(3, "city", "Ash", "filled")], key="id", quality=0.9, gates={"min_quality": 0.8}, **FD_SETTINGS
    )
    assert result.passed
    assert len(result.checks) == 7


@pytest.mark.parametrize("corrupt_table", [lambda table: table.slice(1), lambda table: table.drop_columns("city")])
def test_same_rows_fails_for_lost_rows_or_columns(corrupt_table):
    table = pa.table(SOURCE)
    shards = Shards([table]), Shards([corrupt_table(table)]), Shards([LEDGER_SCHEMA.empty_table()])
    assert validate_table(*shards, infer_profiles(table, Spec()), [], Spec(), None).failed_checks[0].name == "same_rows"


def test_same_keys_fails_even_for_a_change_in_the_ledger():
    assert list_failed_checks((7, "id", 99, "repaired"), key="id") == ["same_keys"]


@pytest.mark.parametrize(
    "edit",
    [(6, "city", "Secret"), (6, "city", None), (3, "city", "Ash"), (2, "amount", None), (11, "tags", [])],
)
def test_other_cells_unchanged_fails_for_a_change_outside_the_ledger(edit):
    result = validate_edits(unlisted=[edit])
    assert [(check.name, check.column, check.unexpected) for check in result.failed_checks] == [
        ("other_cells_unchanged", edit[1], 1)
    ]
    assert "Secret" not in result.model_dump_json() + result.message


def test_other_cells_unchanged_fails_for_a_changed_flagged_cell():
    assert list_failed_checks((6, "city", "Ash", "flagged")) == ["other_cells_unchanged"]


def test_declared_rules_hold_fails_for_a_violation():
    rules = {"amount": {"max": 10}}
    assert list_failed_checks(columns=rules) == ["declared_rules_hold"]
    assert list_failed_checks((11, "amount", None, "nulled"), columns=rules) == []


def test_declared_rules_hold_exempts_unrepairable_cells_but_not_written_cells():
    rules = {"amount": {"max": 10}}
    assert list_failed_checks(columns={"id": {"max": 5}}, key="id") == []
    assert list_failed_checks(columns=rules, detect={"rules": False}) == []
    assert list_failed_checks((11, "amount", 10.5, "flagged"), columns={"amount": {"max": 10, "fill": False}}) == []
    assert list_failed_checks((3, "amount", 11.5, "filled"), columns=rules, detect={"rules": False}) == [
        "declared_rules_hold"
    ]


@pytest.mark.parametrize("shard_rows", [1, 3, 12])
def test_fds_not_worse_fails_for_a_violating_fill_at_any_shard_size(shard_rows):
    assert list_failed_checks((3, "city", "Elm", "filled"), shard_rows=shard_rows, **FD_SETTINGS) == ["fds_not_worse"]


def test_fds_not_worse_skips_rows_with_a_filled_left_side():
    assert list_failed_checks((10, "zip", "A1", "filled"), **FD_SETTINGS) == []


def test_fds_not_worse_needs_two_reference_rows():
    assert list_failed_checks((9, "city", "Elm", "filled"), **FD_SETTINGS) == []


def test_fds_not_worse_subtracts_removed_violations():
    source = SOURCE | {"city": [*SOURCE["city"][:7], "Elk", *SOURCE["city"][8:]]}
    assert (
        list_failed_checks((3, "city", "Elm", "filled"), (7, "city", "Elm", "repaired"), source=source, **FD_SETTINGS)
        == []
    )


def test_fds_not_worse_tolerates_few_violations_of_a_discovered_fd():
    source = {"zip": ["A1"] * 12, "city": ["Ash"] * 6 + [None] * 6}
    fills = [(row, "city", "Elm", "filled") for row in range(6, 12)]
    assert list_failed_checks(fills[0], source=source, discovered=FD_SETTINGS["fds"]) == []
    assert list_failed_checks(*fills, source=source, discovered=FD_SETTINGS["fds"]) == ["fds_not_worse"]


def test_fds_not_worse_compares_numeric_text_by_value():
    source = {"sku": ["a", "a", "a", "b"], "price": ["5", "5", None, "2.5"]}
    assert list_failed_checks((2, "price", "5.0", "filled"), source=source, fds="sku -> price") == []


def test_fds_not_worse_ignores_float_rounding_errors():
    source = {"sku": ["a", "a", "a", "b"], "price": [0.1 + 0.2, 0.1 + 0.2, None, 2.5]}
    assert list_failed_checks((2, "price", 0.3, "filled"), source=source, fds="sku -> price") == []
    assert list_failed_checks((2, "price", 0.4, "filled"), source=source, fds="sku -> price") == ["fds_not_worse"]


def test_share_changed_counts_only_overwritten_observed_cells():
    source = {"word": ["x"] * 40 + [None] * 40}
    assert list_failed_checks(*[(row, "word", "y", "repaired") for row in range(10)], source=source) == []
    assert list_failed_checks(*[(row, "word", None, "nulled") for row in range(11)], source=source) == ["share_changed"]
    assert list_failed_checks(*[(row, "word", "y", "filled") for row in range(40, 80)], source=source) == []
    assert (
        list_failed_checks(*[(row, "word", None, "nulled", "disguised_null") for row in range(30)], source=source) == []
    )


def test_share_changed_fails_on_a_tiny_table_only_below_the_default():
    source, repair = {"word": ["x", "x", "y"]}, (2, "word", "x", "repaired")
    assert list_failed_checks(repair, source=source) == []
    assert list_failed_checks(repair, source=source, gates={"max_changed": 0.1}) == ["share_changed"]


@pytest.mark.parametrize("quality", [0.5, None])
def test_model_quality_fails_below_min_quality(quality):
    assert list_failed_checks(quality=quality, gates={"min_quality": 0.6}) == ["model_quality"]


def test_declared_rules_hold_exempts_the_partition_column():
    settings = {"columns": {"id": {"max": 5}}, "partition": {"column": "id"}}
    assert list_failed_checks(**settings) == []
    assert list_failed_checks((0, "id", 99, "repaired"), **settings) == ["declared_rules_hold"]


def test_declared_rules_hold_counts_each_cell_once_across_shards():
    (check,) = validate_edits(columns={"city": {"allowed": ["Ash", "Oak"], "pattern": "[AE].."}}).failed_checks
    assert (check.name, check.column, check.unexpected) == ("declared_rules_hold", "city", 7)
    assert "Elm" not in check.detail


def test_validate_table_imports_great_expectations_only_for_a_rule():
    program = """
import sys
from tests.validate.test_checks import validate_edits
for rules in ({"fill": False, "kind": "number"}, {"max": 10}):
    validate_edits(columns={"amount": rules}, key="id", fds="zip -> city")
    print("great_expectations" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "True"]
