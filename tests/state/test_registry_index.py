from datetime import UTC, datetime, timedelta
from uuid import uuid4

from hypothesis import given, settings
from hypothesis import strategies as st

from grimp_ops.spec import Spec
from grimp_ops.state.model_registry import (
    ModelRegistry,
    PartitionRecord,
    PartitionStatus,
    find_latest_model,
    select_history,
    select_usable_records,
)
from grimp_ops.storage.artifacts import ArtifactStore
from grimp_ops.storage.directories import remove_path

START = datetime(2027, 1, 1, tzinfo=UTC)


def build_record(index, day, status, model_index):
    return PartitionRecord(
        **dict.fromkeys(("run_id", "detect_artifact", "graph_artifact", "train_artifact", "model_artifact"), "any"),
        **dict.fromkeys(("row_count", "counted_row_count", "quality"), 1),
        record_id=uuid4().hex,
        status=status,
        input_digest=f"{index:012x}",
        recorded_at=START + timedelta(hours=index),
        partition_column="day",
        window=None if day is None else (day, day + 1),
        intervals=[],
        retyped_columns=[],
        model_id=f"m{model_index}",
        model_created_at=START + timedelta(minutes=model_index),
    )


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.none() | st.integers(-2, 9), st.sampled_from(PartitionStatus), st.integers(0, 3)), max_size=40
    )
)
def test_list_current_records_is_bounded_and_gives_same_plan(runs):
    spec = Spec(workdir=f"memory://{uuid4().hex}", retrain={"history_partitions": 3, "pinned": "m0"})
    registry = ModelRegistry(store := ArtifactStore(spec))
    for index, run in enumerate(runs):
        registry.append_record(build_record(index, *run))
    listings = registry.list_records(), registry.list_current_records(spec.retrain, f"{0:012x}")
    remove_path(store.root)

    def summarize_plan(records):
        latest = find_latest_model(records)
        is_pinned_found = any(record.model_id == "m0" for record in records)
        is_first_found = any(record.recorded_at == START for record in records)
        return select_history(records, spec.retrain), latest and latest.model_id, is_pinned_found, is_first_found

    assert len(listings[1]) <= 2 * (3 + 4)
    for include_candidates in (False, True):
        full, current = (select_usable_records(records, include_candidates=include_candidates) for records in listings)
        assert summarize_plan(current) == summarize_plan(full)
