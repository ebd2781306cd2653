import shutil
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from grimp_ops.spec import Spec
from grimp_ops.state.model_registry import (
    ModelMetadata,
    ModelRegistry,
    PartitionRecord,
    PartitionStatus,
    select_history,
)
from grimp_ops.state.run_history import RunHistory
from grimp_ops.storage.artifacts import ArtifactStore

WINDOWS = st.none() | st.tuples(st.integers(0, 9), st.integers(1, 3)).map(lambda pair: (pair[0], sum(pair)))


@given(st.lists(WINDOWS, max_size=12), st.integers(1, 12))
def test_select_history_returns_latest_windows_that_are_not_replaced(windows, limit):
    def get_days(record):
        return set(range(*record.window or (-1, 20)))

    records = [PartitionRecord.model_construct(record_id=i, window=w, row_count=1) for i, w in enumerate(windows)]
    current = [r for i, r in enumerate(records) if not any(get_days(r) <= get_days(newer) for newer in records[:i])]
    history = select_history(records, Spec(retrain={"history_partitions": limit}).retrain)
    assert history == [record for record in current if record in history]
    assert len(history) == min(limit, len(current))
    for omitted in (record for record in current if record not in history and record.window):
        assert all(record.window[1] >= omitted.window[1] for record in history)


def test_registry_migrates_appends_to_and_deletes_format1_records(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored_formats/format1_history.zip", tmp_path)
    store = ArtifactStore(Spec.load(tmp_path / "nightly.yaml"))
    registry, runs = ModelRegistry(store), RunHistory(store).list_runs()
    newest, *older = registry.list_records()
    assert older and {record.status for record in (newest, *older)} == {PartitionStatus.ACCEPTED}
    assert newest.run_id == runs[0].record.run_id and runs[0].record.is_finished
    assert runs[0].record.started_at < newest.recorded_at < runs[0].record.updated_at
    metadata = ModelMetadata.load_from_artifact(store.open_verified_artifact(newest.model_artifact))
    assert metadata.model_id == newest.model_id and metadata.column_profiles

    registry.append_status(newest, PartitionStatus.REJECTED)
    assert [record.status for record in registry.list_records()] == ["rejected", *["accepted"] * len(older)]
    registry.delete_records({newest.record_id})
    assert registry.list_records() == older
