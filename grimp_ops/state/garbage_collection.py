"""Removal of expired runs, registry records and artifacts. It is safe while other runs are active."""

import logging
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from upath import UPath

from grimp_ops.decisions.published_rows import list_replaced_copies
from grimp_ops.errors import InputError
from grimp_ops.gate.store import BatchProfileStore
from grimp_ops.spec import Spec
from grimp_ops.state.model_registry import (
    ModelRegistry,
    PartitionRecord,
    find_latest_model,
    select_history,
    select_usable_records,
)
from grimp_ops.state.run_history import RunHistory, RunState
from grimp_ops.storage.artifacts import ArtifactStore
from grimp_ops.storage.directories import list_directory, list_file_sizes, remove_path

logger = logging.getLogger(__name__)

# Heuristic: an unfinished run may be active or waiting for a retry, however low `keep_days` is.
MIN_UNFINISHED_RUN_RETENTION = timedelta(days=2)


class GarbageCollector:
    def __init__(self, spec: Spec, keep_days: float) -> None:
        if not keep_days >= 0:
            raise InputError(f"The number of days to keep cannot be negative, and is {keep_days}.")
        self._spec = spec
        self._store = ArtifactStore(spec)
        self._registry = ModelRegistry(self._store)
        self._retention = timedelta(days=min(keep_days, timedelta.max.days))
        self._now = datetime.now(UTC)

    def remove_expired_data(self, steps: Iterable[str], dry_run: bool) -> dict[str, int]:
        """Return the counts of removed `runs`, `artifacts` and `bytes`, and of `kept` artifacts."""
        store = self._store
        # Listed before the leases are read, because a run acquires a lease before it creates a directory.
        names = [
            f"{step}/{fingerprint}/{attempt}"
            for step in steps
            for fingerprint in list_directory(store.root / step)
            for attempt in list_directory(store.root / step / fingerprint)
        ]
        referenced = self._find_referenced_artifacts(names)
        unreferenced = {name: store.open_artifact(name) for name in names if name not in referenced}
        size_by_name = {name: _compute_size(store.root / name) for name in unreferenced}
        if not dry_run:
            self._registry.delete_records(self._split_records()[1])
            BatchProfileStore(store).delete_replaced_profiles(self._retention)
            # A run acquires a lease and then reads the manifest. This deletes the manifest and then reads the
            # leases. So either the run finds no artifact, or its lease is visible here.
            for name in unreferenced:
                store.delete_manifest(name)
            for name in self._find_referenced_artifacts(names) & unreferenced.keys():
                if artifact := unreferenced.pop(name):
                    store.commit_artifact(artifact)
        run_directories = [run.directory for run in self._split_runs()[1]]
        directories = run_directories + self._list_replaced_copies()
        byte_count = sum(size_by_name[name] for name in unreferenced) + sum(map(_compute_size, directories))
        if not dry_run:
            for directory in [*(store.root / name for name in unreferenced), *directories]:
                remove_path(directory)
            logger.info("Removed %d runs and %d artifacts", len(run_directories), len(unreferenced))
        kept_count = len(names) - len(unreferenced)
        return {"runs": len(run_directories), "artifacts": len(unreferenced), "bytes": byte_count, "kept": kept_count}

    def _list_replaced_copies(self) -> list[UPath]:
        """A merge leaves the rows of earlier publications. A copy is saved before its run has published."""
        is_unfinished = any(not run.record.is_finished for run in self._split_runs()[0])
        if self._spec.publish.strategy == "merge":
            return []
        age = max(self._retention, MIN_UNFINISHED_RUN_RETENTION if is_unfinished else timedelta(0))
        return list_replaced_copies(self._store, self._now.timestamp() - age.total_seconds())

    def _split_runs(self) -> tuple[list[RunState], list[RunState]]:
        """Return the retained and the expired runs. The newest and the newest finished run are the next run's cache."""
        runs = RunHistory(self._store).list_runs()
        newest = runs[:1] + [run for run in runs if run.record.is_finished][:1]
        retained: list[RunState] = []
        expired: list[RunState] = []
        for run in runs:
            retention = max(self._retention, timedelta(0) if run.record.is_finished else MIN_UNFINISHED_RUN_RETENTION)
            is_expired = run not in newest and self._now - run.record.updated_at > retention
            (expired if is_expired else retained).append(run)
        return retained, expired

    def _split_records(self) -> tuple[list[PartitionRecord], set[str]]:
        """Return the retained registry records, and the ids of the expired ones."""
        records, retrain = self._registry.list_records(), self._spec.retrain
        required: list[PartitionRecord] = []
        for include_candidates in (False, True):
            usable = select_usable_records(records, include_candidates=include_candidates)
            required += [*select_history(usable, retrain), *usable[:1], *filter(None, [find_latest_model(usable)])]
            required += [record for record in usable if record.model_id == retrain.pinned][:1]
        # A rollback to a retained run needs the record of its rows and its model.
        train_artifacts = {run.read_publication().get("train") for run in self._split_runs()[0]}
        required += {r.train_artifact: r for r in reversed(records) if r.train_artifact in train_artifacts}.values()
        expired_ids = {record.record_id for record in records if self._now - record.recorded_at > self._retention}
        expired_ids -= {record.record_id for record in required}
        return [record for record in records if record.record_id not in expired_ids], expired_ids

    def _find_referenced_artifacts(self, names: list[str]) -> set[str]:
        runs = self._split_runs()[0]
        prefixes = tuple(lease.prefix for run in runs for lease in run.list_leases())
        plans = [plan for run in runs if not run.record.is_finished for plan in run.list_plans()]
        references = [plan.model_artifact for plan in plans]
        for record in [*self._split_records()[0], *(record for plan in plans for record in plan.partitions)]:
            references += [record.model_artifact, record.train_artifact]
            if record.partition_column:  # only such rows are read again as history
                references += [record.extract_artifact, record.detect_artifact, record.graph_artifact]
        return {name for name in names if name.startswith(prefixes)} | set(filter(None, references))


def _compute_size(directory: UPath) -> int:
    return sum(list_file_sizes(directory).values())
