"""Finds the cached artifact of a step, or builds it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import UTC, datetime
from queue import SimpleQueue

import pyarrow as pa

from grimp_ops.data.shards import MAX_THREAD_COUNT
from grimp_ops.pipeline.events import StepProgressed
from grimp_ops.pipeline.steps import STEP_DEFINITIONS, STEP_REGISTRY, get_code_version
from grimp_ops.pipeline.steps.base import ShardedStep, ShardProcessor, Step, StepContext
from grimp_ops.state.run_history import RunState, StepRecord
from grimp_ops.storage.artifacts import Artifact, ArtifactStore, ArtifactWriter
from grimp_ops.storage.directories import remove_path
from grimp_ops.storage.records import compute_digest


class StepExecutor:
    """One step of one run. The methods take a context that holds the step's inputs."""

    def __init__(self, name: str, store: ArtifactStore, state: RunState) -> None:
        self._name, self._store, self._state = name, store, state
        self.step: Step = STEP_REGISTRY.load_factory(name)()

    def compute_fingerprint(self, context: StepContext) -> str:
        """Hash the code version, settings and inputs of the step."""
        digests = {name: context.get_input(name).digest for name in STEP_DEFINITIONS[self._name].input_names}
        return compute_digest(
            [self._name, get_code_version(self._name), self.step.get_cache_settings(context), digests]
        )

    def list_matching_artifacts(self, context: StepContext) -> list[Artifact]:
        """Return the artifacts with the current fingerprint of the step. The one that this run has used is first."""
        fingerprint = self.compute_fingerprint(context)
        prefix, record = f"{self._name}/{fingerprint}/", self._state.read_step(self._name)
        used_name = record.artifact if record and record.artifact and record.artifact.startswith(prefix) else None
        if self._name == "extract":  # the source may have changed since another run read it
            return list(filter(None, [self._store.open_artifact(used_name) if used_name else None]))
        self._state.acquire_lease(prefix)
        return sorted(
            self._store.list_attempts(self._name, fingerprint), key=lambda artifact: artifact.name != used_name
        )

    def find_cached_artifact(self, context: StepContext) -> Artifact | None:
        for artifact in self.list_matching_artifacts(context):
            if self._store.verify_artifact(artifact) and self.step.is_cache_valid(context, artifact):
                return artifact
        return None

    def build_artifact(self, context: StepContext) -> tuple[Artifact, bool]:
        """Return the artifact of the step, and whether it is an equal snapshot that was stored before."""
        if isinstance(self.step, ShardedStep):  # finished shards survive a failure, for the retry
            writer = self.prepare_writer(context)
            self.write_shards(context, writer, list_shard_indexes(context))
            artifact = writer.build_artifact(**self.step.build_artifact(context, writer).get_manifest_fields())
        else:
            if self._name == "extract":
                self._state.update_record(started_at=datetime.now(UTC))
            writer = self.create_writer(context)
            with writer.discard_on_failure():
                artifact = writer.build_artifact(**self.step.build_artifact(context, writer).get_manifest_fields())
                if self._name == "extract" and (snapshot := self._find_equal_snapshot(artifact)):
                    remove_path(writer.directory)
                    return snapshot, True
                self.step.check_new_artifact(context, artifact)
        self._store.commit_artifact(artifact)
        return artifact, False

    def _find_equal_snapshot(self, artifact: Artifact) -> Artifact | None:
        latest = next(self._store.list_attempts(artifact.step, artifact.fingerprint), None)
        if latest is None or latest.digest != artifact.digest:
            return None
        self._state.acquire_lease(latest.name)
        return self._store.open_verified_artifact(latest.name)  # garbage collection may have preceded the lease

    def create_writer(self, context: StepContext) -> ArtifactWriter:
        writer = self._store.create_writer(self._name, self.compute_fingerprint(context))
        self._state.acquire_lease(writer.name)
        return writer

    def find_prepared_writer(self, context: StepContext) -> ArtifactWriter | None:
        record = self._state.read_step(self._name)
        if not record or record.result or not record.artifact:
            return None
        writer = ArtifactWriter(self._store.root, record.artifact)
        is_current = writer.name.startswith(f"{self._name}/{self.compute_fingerprint(context)}/")
        return writer if is_current and writer.is_prepared() else None

    def prepare_writer(self, context: StepContext) -> ArtifactWriter:
        """Return the writer that all shard workers of the step share."""
        writer = self.find_prepared_writer(context)
        if writer is None:
            writer = self.create_writer(context)
            with writer.discard_on_failure():
                self._sharded_step.prepare_shards(context, writer)
                writer.mark_prepared()
                self._state.write_step(self._name, StepRecord(artifact=writer.name))
        return writer

    def write_shards(self, context: StepContext, writer: ArtifactWriter, indexes: Sequence[int]) -> None:
        missing_indexes = writer.find_missing_shards(indexes)
        thread_count = min(pa.cpu_count(), MAX_THREAD_COUNT)
        idle_processors: SimpleQueue[ShardProcessor] = SimpleQueue()
        for _ in missing_indexes[:thread_count]:
            idle_processors.put(self._sharded_step.create_shard_processor(context, writer))

        def write_shard(index: int) -> None:
            process_shard = idle_processors.get()
            try:
                writer.write_shard(index, **process_shard(index))
            finally:
                idle_processors.put(process_shard)

        pool = ThreadPoolExecutor(thread_count)
        try:
            futures = [pool.submit(write_shard, index) for index in missing_indexes]
            for completed_count, future in enumerate(as_completed(futures), 1):
                future.result()
                # The total includes one item for building the artifact.
                context.emit_event(StepProgressed(self._name, completed_count, len(futures) + 1))
        finally:
            pool.shutdown(cancel_futures=True)

    @property
    def _sharded_step(self) -> ShardedStep:
        assert isinstance(self.step, ShardedStep)
        return self.step


def list_shard_indexes(context: StepContext) -> range:
    return range(len(context.get_input("extract").details["first_rows"]))
