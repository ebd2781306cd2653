"""Model reuse across partitions, retraining, and the model registry."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grimp_ops.errors import GrimpError, InputError, ValidationFailed
from grimp_ops.pipeline import STEPS, Run, collect_garbage, run_step
from grimp_ops.pipeline.steps import training_data
from grimp_ops.state.model_registry import ModelRegistry, find_latest_model
from grimp_ops.storage.artifacts import ArtifactStore
from tests.support.partitions import (
    ROW_COUNT,
    build_sales_spec,
    build_window,
    count_model_cells,
    generate_sales,
    get_train_notes,
    replace_column,
    run_partition,
)
from tests.support.runs import write_suite


@pytest.fixture(scope="module")
def first_partition_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    assert "because there was none yet" in get_train_notes(
        build_sales_spec(directory), generate_sales(0), build_window(0)
    )
    return directory


@pytest.fixture
def spec(first_partition_directory, tmp_path):
    shutil.copytree(first_partition_directory, tmp_path, dirs_exist_ok=True)
    return build_sales_spec(tmp_path)


def list_records(spec):
    return ModelRegistry(ArtifactStore(spec)).list_records()


def find_current_model(spec):
    return find_latest_model(record for record in list_records(spec) if record.status != "rejected")


def read_cleaned_rows(results):
    return pq.read_table(Path(results["impute"].artifact, "cleaned"))


def test_train_fills_single_row_from_counts_of_earlier_partitions(spec):
    new_values = pa.table({"zip": ["Z900"] * 5, "city": ["Newtown"] * 5})
    second = generate_sales(1, 5)
    for name in new_values.column_names:
        second = replace_column(second, name, new_values[name])
    assert "Reused the model" in get_train_notes(spec, second, build_window(1))
    for day_index, code, city in ((2, "Z000", "AAAAton"), (3, "Z900", "Newtown")):
        row = replace_column(generate_sales(day_index, 1, null_fraction=1), "zip", [[code]])
        _, results = run_partition(spec, row, build_window(day_index), "impute")
        assert read_cleaned_rows(results)["city"].to_pylist() == [city]


def test_train_counts_observed_cells_once_across_overlapping_backfills(spec):
    partitions = [generate_sales(day_index) for day_index in range(4)]
    observed = [ROW_COUNT - table["city"].null_count for table in partitions]
    run_partition(spec, pa.concat_tables(partitions), build_window(1), "impute")
    for partition_window, day_count in (
        (build_window(1), 2),
        (build_window(2), 3),
        (build_window(1, 2), 3),
        (build_window(2, 2), 4),
    ):
        run, _ = run_partition(spec, None, partition_window)
        assert count_model_cells(run, "city") == sum(observed[:day_count])
    run, _ = run_partition(spec, generate_sales(3).slice(0, 100), build_window(1, 3))
    assert count_model_cells(run, "zip") == ROW_COUNT + 100


def test_train_is_cached_on_rerun_after_later_training(spec):
    _, first = run_partition(spec, generate_sales(1), build_window(1), "impute")
    assert "Trained" in get_train_notes(spec, generate_sales(2, region=1), build_window(2))
    _, rerun = run_partition(spec, generate_sales(1), build_window(1), "impute")
    assert rerun["impute"].artifact == first["impute"].artifact and rerun["train"].cached
    assert find_current_model(spec).model_id not in " ".join(first["train"].notes)


def test_train_keeps_planned_model_during_concurrent_training(spec):
    old_model_id = find_current_model(spec).model_id
    run, _ = run_partition(spec, generate_sales(1), build_window(1), "graph")
    assert "Trained" in get_train_notes(spec, generate_sales(2, region=1), build_window(2))
    assert f"Reused the model {old_model_id}" in run_step(run, "train").notes[0]


@pytest.mark.parametrize(
    ("retrain", "day_index", "rows", "reason"),
    [
        ({"max_age_days": 3}, 4, generate_sales(4), "4 days behind"),
        ({"max_growth": 1}, 1, generate_sales(1, 300), "300 rows were added"),
        ({}, 1, generate_sales(1, region=1), "unseen values"),
        ({}, 1, replace_column(generate_sales(1), "zip", generate_sales(2)["zip"]), "quality on the new rows"),
        ({}, 1, generate_sales(1).drop_columns("price"), "'price' was removed"),
        (
            {},
            1,
            replace_column(generate_sales(1), "price", [["cheap", "dear"] * (ROW_COUNT // 2)]),
            "'price' has another type",
        ),
        ({}, 0, generate_sales(0, 100), "replaces all the rows"),
    ],
    ids=["age", "growth", "unseen", "quality", "lost", "retyped", "replaced"],
)
def test_train_retrains_on_history_and_reports_reason(spec, retrain, day_index, rows, reason):
    if "price" not in rows.column_names:
        spec = spec.replace(fds=["zip -> city"])
    notes = get_train_notes(spec.replace(retrain=retrain), rows, build_window(day_index))
    assert reason in notes and f"on {len(rows) + (ROW_COUNT if day_index else 0)} rows" in notes


def test_train_keeps_pinned_model_and_rejects_incompatible_schema(spec):
    first = find_current_model(spec).model_id
    pinned = spec.replace(retrain={"pinned": True})
    assert f"{first}, since it is pinned" in get_train_notes(pinned, generate_sales(90, region=1), build_window(90))
    assert "Trained" in get_train_notes(spec, generate_sales(91), build_window(91))
    assert first in get_train_notes(spec.replace(retrain={"pinned": first}), generate_sales(92), build_window(92))
    with pytest.raises(InputError, match=f"no model 'm0' to pin.*{first}"):
        run_partition(spec.replace(retrain={"pinned": "m0"}), None, build_window(92))
    with pytest.raises(InputError, match="'price' has another type"):
        run_partition(
            pinned, replace_column(generate_sales(93), "price", [["x"] * ROW_COUNT]), build_window(93), "detect"
        )


def test_train_passes_new_column_through_with_note(spec):
    rows = generate_sales(1).append_column("coupon", [["a", None] * (ROW_COUNT // 2)])
    _, results = run_partition(spec, rows, build_window(1), "impute")
    assert "Reused" in results["train"].notes[0] and "'coupon' is new" in results["train"].notes[-1]
    assert read_cleaned_rows(results)["coupon"].equals(rows["coupon"])
    assert "on 720 rows" in get_train_notes(
        spec, generate_sales(50).append_column("coupon", rows["coupon"]), build_window(50)
    )


def test_train_ignores_rejected_partitions_and_dry_runs(spec, tmp_path):
    before = find_current_model(spec)
    assert "Trained" in get_train_notes(spec, generate_sales(1, region=1), build_window(1), dry_run=True)
    with pytest.raises(ValidationFailed):
        run_partition(
            spec.replace(expectations=write_suite(tmp_path, "price", max_value=1)),
            None,
            build_window(1),
            "validate",
        )
    rejected, earlier = list_records(spec)
    assert rejected.status == "rejected" and earlier == before
    assert f"Reused the model {before.model_id}" in get_train_notes(spec, generate_sales(2), build_window(2))


def test_train_bounds_history_and_keeps_model_after_garbage_collection(spec):
    spec = spec.replace(retrain={"history_partitions": 2})
    for day_index in range(1, 5):
        run, _ = run_partition(spec, generate_sales(day_index, 30), build_window(day_index), "publish")
    assert count_model_cells(run, "zip") == ROW_COUNT + 3 * 30
    assert collect_garbage(spec, keep_days=0).artifacts > 0
    assert len(list_records(spec)) == 2
    assert "Reused" in get_train_notes(spec, generate_sales(5, 30), build_window(5))
    notes = get_train_notes(spec, generate_sales(60, 30), build_window(60))
    assert "on 90 rows" in notes and "missing" not in notes
    assert "on 50 rows" in get_train_notes(
        spec.replace(retrain={"history_rows": 50}), generate_sales(99, 30), build_window(99)
    )


def test_train_replaces_corrupt_model_unless_pinned(spec):
    (ArtifactStore(spec).root / find_current_model(spec).model_artifact / "model/weights.safetensors").write_bytes(b"")
    with pytest.raises(GrimpError, match="corrupt or missing"):
        run_partition(spec.replace(retrain={"pinned": True}), generate_sales(1), build_window(1))
    assert "on 480 rows, because the last one is corrupt" in get_train_notes(spec, None, build_window(1))


def test_train_reuses_model_of_upstream_pipeline(tmp_path):
    weekly = build_sales_spec(tmp_path, name="weekly")
    daily = build_sales_spec(tmp_path, retrain={"use": "weekly"})
    with pytest.raises(InputError, match="Run it first"):
        run_partition(daily, generate_sales(0), build_window(0))
    for week in (0, 7):
        run_partition(weekly, pa.concat_tables(map(generate_sales, range(week, week + 2))), None)
        assert "0 of these" in get_train_notes(daily, None, build_window(week + 1))
        run, results = run_partition(daily, generate_sales(week + 2), build_window(week + 2), "impute")
        assert f"{find_current_model(weekly).model_id}, since it is the latest of 'weekly'" in results["train"].notes[0]
        assert count_model_cells(run, "zip") == 3 * ROW_COUNT and results["impute"].counts["filled"] > 20


def test_train_ignores_candidates_in_pipeline_with_target(spec, tmp_path):
    spec = spec.replace(target=tmp_path / "out/{partition}.parquet")
    run, results = run_partition(spec, generate_sales(1), build_window(1))
    assert f"on {ROW_COUNT} rows, because there was none yet" in results["train"].notes[0]
    run_step(run, "impute")
    run_step(run, "validate")
    assert [record.status for record in list_records(spec)] == ["accepted", "candidate"]
    assert "Reused" in get_train_notes(spec, generate_sales(2), build_window(2))


def test_runner_only_appends_to_registry(spec):
    def read_registry_files():
        return {path: path.read_bytes() for path in (ArtifactStore(spec).root / "registry").iterdir()}

    spec, files = spec.replace(retrain={"history_partitions": 1}), read_registry_files()
    for day_index in (1, 2):
        run_partition(spec, generate_sales(day_index, 30), build_window(day_index), "publish")
        files_before, files = files, read_registry_files()
        assert files_before.items() < files.items()
    run_partition(spec, None, build_window(2), "publish")
    assert read_registry_files() == files


@pytest.mark.parametrize(
    ("dry_steps", "expected_statuses"),
    [(STEPS, []), (["extract", "publish"], []), (["publish"], ["rejected"]), (["extract"], ["accepted"])],
)
def test_run_step_registers_partition_only_if_publish_is_not_dry(spec, dry_steps, expected_statuses):
    pq.write_table(generate_sales(1, 30), spec.source)
    for step in STEPS:
        run_step(Run(spec, "steps", build_window(1), dry_run=step in dry_steps), step)
    assert [record.status for record in list_records(spec)[:-1]] == expected_statuses


def test_run_step_keeps_records_of_published_run_after_dry_publish(spec):
    run, _ = run_partition(spec, generate_sales(1, 30), build_window(1), "publish")
    for _ in range(2):
        run_step(Run(spec, run.run_id, run.window, dry_run=True), "publish")
    assert list_records(spec)[0].status == "accepted"


def test_train_encodes_edges_only_without_graph_artifact_and_gives_equal_model(spec, tmp_path_factory, monkeypatch):
    def record_encoding(table, columns):
        encoded_row_counts.append(len(table))
        return encode_edges(table, columns)

    def read_retrained_weights(spec):
        _, results = run_partition(spec, generate_sales(50, 300), build_window(50))
        return Path(results["train"].artifact, "model/weights.safetensors").read_bytes()

    encoded_row_counts, encode_edges = [], training_data.encode_edges
    monkeypatch.setattr(training_data, "encode_edges", record_encoding)
    copy_directory = shutil.copytree(Path(spec.source).parent, tmp_path_factory.mktemp("copy") / "sales")
    shutil.rmtree(copy_directory / "work/sales.store/graph")
    weights = read_retrained_weights(spec)
    assert encoded_row_counts == []
    assert read_retrained_weights(build_sales_spec(copy_directory)) == weights
    assert encoded_row_counts == [ROW_COUNT]
