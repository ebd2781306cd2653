"""Detection in a small partition, with the evidence of earlier partitions."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grimp_ops import clean
from grimp_ops.pipeline.steps import detection_history
from tests.support.partitions import (
    build_sales_spec,
    build_window,
    generate_sales,
    get_date,
    replace_column,
    run_partition,
)

DAY_COUNT, ROWS_PER_DAY, ERROR_INTERVAL = 12, 200, 50
WORDS = np.array(["".join(letters) for letters in np.random.default_rng(0).choice(list("ABCDEFGHKLMNPRSTU"), (40, 7))])


def generate_addresses():
    """A day has about one row for each zip code. Every 50th state is wrong, which the city shows."""
    row_count, generator = DAY_COUNT * ROWS_PER_DAY, np.random.default_rng(1)
    zip_indexes, ids = generator.integers(0, 120, row_count), np.arange(row_count)
    state_indexes = zip_indexes + (ids % ERROR_INTERVAL == 0) * generator.integers(1, 40, row_count)
    columns = {"id": ids, "day": [get_date(index // ROWS_PER_DAY) for index in range(row_count)]}
    columns |= {"zip": [f"Z{index:03}" for index in zip_indexes], "city": [f"Town {i % 80}" for i in zip_indexes]}
    return pa.table(columns | {"state": WORDS[state_indexes % 40]})


def list_detected_rows(spec, day_index, rows=None):
    _, results = run_partition(spec, rows, build_window(day_index), "detect")
    issues, masked = (pq.read_table(Path(results["detect"].artifact, name)) for name in ("suspects", "masked"))
    indexes = [issue["row"] for issue in issues.to_pylist() if issue["column"] == "state" and issue["proposal"]]
    # A violation that no other evidence attributes to the state is flagged, and its cell is not masked.
    return [index for index in indexes if not masked["state"][index].is_valid]


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    spec = build_sales_spec(tmp_path_factory.mktemp("addresses"), fds=[], model={"epochs": 1})
    run_partition(spec, generate_addresses(), build_window(0, DAY_COUNT - 1))
    return spec


ERROR_ROWS = list(range(0, ROWS_PER_DAY, ERROR_INTERVAL))


def test_detect_finds_errors_of_small_partition_with_history(spec, tmp_path):
    assert list_detected_rows(spec, DAY_COUNT - 1) == ERROR_ROWS
    assert len(list_detected_rows(spec.replace(workdir=tmp_path), DAY_COUNT - 1)) < len(ERROR_ROWS)


def test_sample_history_rows_is_bounded_and_prefers_related_rows(spec, monkeypatch):
    def record_sample(*arguments):
        samples.append(sample_history_rows(*arguments))
        return samples[-1]

    samples, sample_history_rows = [], detection_history.sample_history_rows
    monkeypatch.setattr(detection_history, "sample_history_rows", record_sample)
    monkeypatch.setattr(detection_history, "_MIN_SAMPLE_ROW_COUNT", 300)
    rows = generate_addresses()[-10:]
    list_detected_rows(spec.replace(source=Path(spec.source).with_name("ten.parquet")), DAY_COUNT - 1, rows)
    (sample,) = samples
    assert len(sample) == 300
    assert min(map(sample["zip"].to_pylist().count, rows["zip"].to_pylist())) >= 5


def test_detect_keeps_issues_of_unchanged_rows_in_rerun(spec, monkeypatch):
    monkeypatch.setattr(detection_history, "sample_history_rows", lambda context, plan, batch: [])
    spec = spec.replace(source=Path(spec.source).with_name("updated.parquet"), shard_rows=70)
    rows = generate_addresses()[3 * ROWS_PER_DAY + 1 : 4 * ROWS_PER_DAY]  # the day's first row is deleted
    assert list_detected_rows(spec, 3, rows) == [row - 1 for row in ERROR_ROWS[1:]]
    assert list_detected_rows(spec.replace(detect={"fds": False, "discover_fds": False}), 3) == []


@pytest.mark.parametrize("fds", [[], ["product -> price"]])
def test_clean_keeps_new_price_and_does_not_fill_in_the_old_one(tmp_path, fds):
    rows = pa.concat_tables(generate_sales(index, 60 if index == 10 else 240, null_fraction=0) for index in range(11))
    changed = np.flatnonzero((rows["id"].to_numpy() >= 100_000) & (rows["price"].to_numpy() == 2.5))
    prices = rows["price"].to_numpy().copy()
    prices[changed] = 9.5
    rows = replace_column(rows, "price", pa.array(prices, mask=np.arange(len(rows)) == changed[-1]))
    settings = {"key": "id", "partition": "day", "fds": fds, "workdir": tmp_path, "model": {"epochs": 1}}
    clean(rows[:2400], window=build_window(0, 10), **settings)
    changes = clean(rows, window=build_window(10), gates={"batch": False}, **settings).changes
    assert changes.select(["action", "suggested_value"]).to_pylist() == [
        {"action": "left_empty", "suggested_value": "9.5"}
    ]
