from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grimp_ops.data.shards import Shards
from grimp_ops.gate.judge import judge_profiles
from grimp_ops.gate.profiling import profile_window, split_window
from grimp_ops.gate.records import SECONDS_PER_DAY
from grimp_ops.spec import Spec, Window
from tests.support.batches import FAULTS, convert_to_cents, generate_batch
from tests.support.partitions import build_window, get_date, replace_column

SPEC = Spec(key="id", partition="day")


def profile_days(rows, day_index, day_count=1):
    return profile_window(Shards([rows]), SPEC, build_window(day_index, day_count), SECONDS_PER_DAY)


def build_history(day_count, generate=generate_batch):
    return profile_days(pa.concat_tables(map(generate, range(day_count))), 0, day_count)


def describe_violations(rows, day_index, history, day_count=1, **spec_keys):
    verdict = judge_profiles(profile_days(rows, day_index, day_count), history, SPEC.replace(**spec_keys))
    return " ".join(violation.detail for violation in verdict.violations)


def convert_to_text(table):
    return table.cast(pa.schema(dict.fromkeys(table.column_names, pa.string())))


@pytest.fixture(scope="module")
def history():
    return build_history(21)


@pytest.mark.parametrize("convert", [lambda table: table, convert_to_text], ids=["typed", "text"])
@pytest.mark.parametrize("day_count", [1, 21])
def test_judge_profiles_fails_each_fault_and_passes_normal_batch(day_count, convert):
    accepted = build_history(day_count, lambda index: convert(generate_batch(index)))
    rows = generate_batch(day_count)
    assert describe_violations(convert(rows), day_count, accepted) == ""
    for inject_fault, expected in FAULTS.values():
        assert expected in describe_violations(convert(inject_fault(rows)), day_count, accepted)


def test_judge_profiles_passes_growth_and_moderate_changes_only_with_short_history(history):
    new_cities = replace_column(generate_batch(21), "city", [["Lisbon", "Munich"] * 135])
    half_null = replace_column(generate_batch(21), "amount", pa.array([50.0, None, 9.5, None, 300.0, None] * 45))
    changes = {"at most": generate_batch(21, 9000), "at least": generate_batch(21, 90), "unseen": new_cities}
    for expected, rows in (changes | {"null in 50%": half_null}).items():
        assert describe_violations(rows, 21, history[-6:]) == ""
        assert expected in describe_violations(rows, 21, history)


def test_judge_profiles_fails_changed_distribution_type_and_format(history):
    rows = generate_batch(21)
    assert "distribution of the column 'city'" in describe_violations(
        replace_column(rows, "city", [["Boston"] * 270]), 21, history
    )
    retyped = replace_column(rows, "amount", rows["amount"].cast(pa.string()))
    assert "'amount' holds numbers as text, and earlier held numbers" in describe_violations(retyped, 21, history)

    def add_code(day_index, template):
        return generate_batch(day_index).append_column("code", [[template.format(day_index, i) for i in range(270)]])

    accepted = build_history(2, lambda index: add_code(index, "A{}-{}"))
    assert describe_violations(add_code(2, "A{}-{}"), 2, accepted) == ""
    assert "'code' have another format" in describe_violations(add_code(2, "{}:{}:x"), 2, accepted)


@pytest.mark.parametrize("day_count", [14, 28])
@pytest.mark.parametrize("weekend_row_count", [0, 60])
def test_judge_profiles_expects_row_count_of_weekday(day_count, weekend_row_count):
    def generate_by_weekday(day_index):
        return generate_batch(day_index, weekend_row_count if get_date(day_index).weekday() >= 5 else 400)

    profiles = build_history(day_count + 7, generate_by_weekday)
    for day_index in range(day_count, day_count + 7):
        accepted, is_weekend = profiles[:day_index], get_date(day_index).weekday() >= 5
        assert not judge_profiles([profiles[day_index]], accepted, SPEC).violations
        weekend_rows = generate_batch(day_index, weekend_row_count)
        assert bool(describe_violations(weekend_rows, day_index, accepted)) != is_weekend


def test_judge_profiles_widens_limits_for_variable_history(history):
    row_counts = np.random.default_rng(0).lognormal(np.log(270), 0.7, 21).astype(int)
    variable = build_history(21, lambda index: generate_batch(index, row_counts[index]))
    assert describe_violations(generate_batch(21, 90), 21, history)
    assert not describe_violations(generate_batch(21, 90), 21, variable)


@pytest.mark.parametrize("day_count", [7, 8, 13, 21])
def test_judge_profiles_passes_batches_after_accepted_change(history, day_count):
    def generate_changed(day_index):
        rows = convert_to_cents(generate_batch(day_index, 60)).drop_columns("state")
        return replace_column(rows, "city", [["Lisbon", "Munich", "Zagreb"] * 20])

    history = history[-day_count:]
    verdict = judge_profiles(profile_days(generate_changed(21), 21), history, SPEC)
    assert len(verdict.violations) == 4 and verdict.changed_columns == ["amount"]
    accepted = [*history, *verdict.profiles]
    for day_index in range(22, 33):
        verdict = judge_profiles(profile_days(generate_changed(day_index), day_index), accepted, SPEC)
        assert (verdict.violations, verdict.changed_columns) == ([], [])
        accepted += verdict.profiles
    assert "'amount' are 0.0" in describe_violations(generate_batch(33, 60), 33, accepted)


def test_judge_profiles_passes_normal_batches_after_accepted_anomaly(history):
    accepted = [*history, *profile_days(convert_to_cents(generate_batch(21, 40)), 21)]
    for day_index in range(22, 30):
        verdict = judge_profiles(profile_days(generate_batch(day_index), day_index), accepted, SPEC)
        assert (verdict.violations, verdict.changed_columns) == ([], ["amount"] if day_index == 22 else [])
        accepted += verdict.profiles
    assert describe_violations(generate_batch(30, 40), 30, accepted)


def test_judge_profiles_applies_fixed_limits(history):
    smaller, cents = generate_batch(21, 230), convert_to_cents(generate_batch(21))
    assert describe_violations(smaller, 21, history[:1], gates={"batch": {"max_row_drop": 0.1}})
    assert not describe_violations(generate_batch(21, 5), 21, history, gates={"batch": {"max_row_drop": 1}})
    assert not describe_violations(cents, 21, history, gates={"batch": {"max_scale_ratio": 200, "max_distance": 1}})
    assert not describe_violations(cents, 21, history, gates={"batch": {"ignore": "amount"}})
    assert not describe_violations(smaller.slice(0, 0), 21, history, publish={"allow_empty": True})


def test_judge_profiles_judges_each_partition_of_backfill(history):
    days = [generate_batch(21), convert_to_cents(generate_batch(22)), generate_batch(23)]
    verdict = judge_profiles(profile_days(pa.concat_tables(days), 21, 4), history, SPEC)
    assert [(item.partition, item.metric) for item in verdict.violations] == [
        (str(get_date(22)), "scale"),
        (str(get_date(24)), "row_count"),
    ]
    assert "no rows" in describe_violations(days[0].slice(0, 0), 21, history, day_count=7)
    days[1] = generate_batch(22)
    first_backfill = judge_profiles(profile_days(pa.concat_tables(days), 15, 15), [], SPEC)
    assert first_backfill.passed and [profile.row_count for profile in first_backfill.profiles] == [270] * 3


@settings(max_examples=5)
@given(st.lists(st.integers(0, 12_000), max_size=3), st.sampled_from([1, 2]))
def test_profile_window_does_not_depend_on_shards(boundaries, day_count):
    rows = pa.concat_tables(generate_batch(index, 6_000) for index in range(2))
    edges = [0, *sorted(boundaries), len(rows)]
    shards = Shards([rows[start:end] for start, end in pairwise(edges)])
    assert profile_window(shards, SPEC, build_window(0, day_count), SECONDS_PER_DAY) == profile_days(rows, 0, day_count)


def test_split_window_keeps_day_of_daylight_saving_change_whole():
    start = datetime.fromisoformat("2026-10-25T00:00+02:00")
    assert len(split_window(Window(start, start + timedelta(hours=25)), SECONDS_PER_DAY)) == 1
    assert len(split_window(Window(start, start + timedelta(hours=49)), SECONDS_PER_DAY)) == 2


@pytest.mark.parametrize("fault", ["cents", "nulls", "truncated", "swapped"])
def test_judge_profiles_fails_broken_days_of_first_backfill(fault):
    inject_fault, expected = FAULTS[fault]
    days = [inject_fault(generate_batch(index)) if index in (4, 5) else generate_batch(index) for index in range(8)]
    violations = judge_profiles(profile_days(pa.concat_tables(days), 0, 8), [], SPEC).violations
    assert {violation.partition for violation in violations} == {str(get_date(4)), str(get_date(5))}
    assert expected in violations[0].detail


@pytest.mark.parametrize("row_counts", [[1, 270, 90, 0, 900, 270, 2], [30, 2, 3, 38, 1, 5, 9]])
def test_judge_profiles_passes_first_backfill_with_empty_and_small_days(row_counts):
    days = [generate_batch(index, row_count) for index, row_count in enumerate(row_counts)]
    assert not describe_violations(pa.concat_tables(days), 0, [], 7)


@pytest.mark.parametrize(
    ("name", "first_index", "passes"), [("city", 6, True), ("city", 5, False), ("amount", 6, False)]
)
def test_judge_profiles_passes_first_backfill_whose_last_texts_are_pending(name, first_index, passes):
    days = [generate_batch(index) for index in range(8)]
    for index in (first_index, first_index + 1):
        days[index] = replace_column(days[index], name, pa.nulls(270, days[index][name].type))
    assert (not describe_violations(pa.concat_tables(days), 0, [], 8)) == passes
