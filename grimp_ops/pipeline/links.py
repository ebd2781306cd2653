"""Finds or builds the link artifact of each table, which the steps from `detect` on read beside its snapshot.

Later fingerprints hold the digest of its content. So a table stays cached when a related table changes in a way
that does not affect it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from grimp_ops.data.shards import read_parquet, write_parquet
from grimp_ops.errors import InputError
from grimp_ops.links.records import CONTEXT_TABLE
from grimp_ops.pipeline.steps import LINK_ARTIFACT
from grimp_ops.spec import Spec
from grimp_ops.spec.foreign_keys import list_constraint_names
from grimp_ops.state.model_registry import is_retraining_disabled
from grimp_ops.state.run_history import RunState, StepRecord
from grimp_ops.storage.artifacts import Artifact, ArtifactStore
from grimp_ops.storage.directories import list_directory
from grimp_ops.storage.records import compute_digest

if TYPE_CHECKING:
    from grimp_ops.links.messages import MessagePasser

_CODE_VERSION = 2
_RETAINED_COLUMNS_DIRECTORY = "context_columns"  # an empty Parquet file for each column


class LinkResolver:
    def __init__(self, spec: Spec, snapshots: Mapping[str, Artifact]) -> None:
        self._spec, self._snapshots, self._entries = spec, snapshots, spec.split_tables()
        self._passer: MessagePasser | None = None

    def resolve_links(self, name: str, state: RunState) -> None:
        """Record the link artifact of the table `name` in its run. Raise InputError for an invalid foreign key."""
        table_spec, store = self._entries[name].spec, ArtifactStore(self._entries[name].spec)
        directory = store.root / _RETAINED_COLUMNS_DIRECTORY
        inputs = {
            table: [
                self._snapshots[table].digest,
                entry.spec.model_dump(mode="json", include={"key", "columns", "file"}),
                entry.spec.partition and entry.spec.partition.column,
                list(map(str, [*entry.constraints, *entry.spec.formulas])),
            ]
            for table, entry in self._entries.items()
            if table == name or not entry.spec.partition  # a partitioned table sends no evidence
        }
        settings = [_CODE_VERSION, inputs, list(map(str, self._spec.foreign_keys))]
        # The columns that were retained since do not change the artifact that this run has begun to use.
        prefix, record = f"{LINK_ARTIFACT}/{compute_digest(settings)[:16]}", state.read_step(LINK_ARTIFACT)
        if (
            record
            and record.artifact
            and record.artifact.startswith(prefix)
            and store.open_verified_artifact(record.artifact)
        ):
            return
        files = list_directory(directory)
        fingerprint = f"{prefix.partition('/')[2]}-{compute_digest(files)[:8]}"
        state.acquire_lease(f"{LINK_ARTIFACT}/{fingerprint}/")
        artifact = next(filter(store.verify_artifact, store.list_attempts(LINK_ARTIFACT, fingerprint)), None)
        if artifact is None:
            from grimp_ops.links.builder import LinkBuilder

            passer, writer = self._get_passer(), store.create_writer(LINK_ARTIFACT, fingerprint)
            retained_fields = [read_parquet(directory / file).field(0) for file in files if file.endswith(".parquet")]
            with writer.discard_on_failure():
                try:
                    details = LinkBuilder(passer, name, self._entries[name].constraints).write_links(
                        writer, retained_fields
                    )
                except InputError as error:
                    raise InputError(f"In tables.{name}: {error}") from None
                artifact = writer.build_artifact(details=details.model_dump(mode="json"))
            store.commit_artifact(artifact)
            passer.clear_messages()
        if (table_spec.partition or is_retraining_disabled(table_spec.retrain)) and artifact.list_files(CONTEXT_TABLE):
            # A later run may reuse this run's model, which needs these columns.
            columns = artifact.open_shards(CONTEXT_TABLE).schema.empty_table()
            for label in columns.column_names:
                if (file := f"{compute_digest(label)}.parquet") not in files:
                    write_parquet(columns.select([label]), directory / file)
        state.write_step(LINK_ARTIFACT, StepRecord(artifact=artifact.name))

    def _get_passer(self) -> MessagePasser:
        from grimp_ops.links.keys import check_foreign_key
        from grimp_ops.links.messages import MessagePasser

        if self._passer is None:
            tables = {name: snapshot.open_shards("table") for name, snapshot in self._snapshots.items()}
            for foreign_key in self._spec.foreign_keys:
                check_foreign_key(foreign_key, tables)
            specs = {name: entry.spec for name, entry in self._entries.items()}
            labels = [
                n for entry in self._entries.values() for c in entry.constraints for n in list_constraint_names(c)
            ]
            self._passer = MessagePasser(tables, specs, self._spec.foreign_keys, labels)
        return self._passer
