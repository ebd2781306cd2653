"""The model registry: which model cleaned each partition, and which partitions later training may read.

The registry is an append-only log under `registry/`. Each version of a record is a new file,
`<id>-<version>_<summary>.json`, so concurrent runs need no lock. Only the runner and rollback append, and only garbage
collection deletes.
"""

import json
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from math import inf
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Self
from uuid import uuid4

from pydantic import Field

from grimp_ops.errors import GrimpError
from grimp_ops.spec import Spec
from grimp_ops.spec.sections import RetrainSpec
from grimp_ops.storage.artifacts import Artifact, ArtifactStore, ArtifactWriter
from grimp_ops.storage.directories import list_directory, remove_path
from grimp_ops.storage.migrations import Fields, migrate_fields
from grimp_ops.storage.records import Record, read_records, write_record

logger = logging.getLogger(__name__)

type TimeInterval = tuple[float, float]  # as in `profile.partition_bounds`, which a cached run does not import
type ColumnProfileFields = dict[str, Any]  # a column profile as JSON, for the same reason

_REGISTRY_DIRECTORY = "registry"
_FORMAT1_DIRECTORY = "nights"
_METADATA_FILE = "card.json"
_DIGEST_LENGTH = 12  # hexadecimal digits


class PartitionStatus(StrEnum):
    CANDIDATE = "candidate"  # trained, and not validated yet
    ACCEPTED = "accepted"
    REJECTED = "rejected"


class PartitionRecord(Record):
    """One snapshot that reached `train`: a partition, or the whole table."""

    record_id: str
    version: int = 0
    status: PartitionStatus
    input_digest: str  # of the snapshot and the settings; a rerun finds the record by it
    run_id: str
    recorded_at: datetime
    partition_column: str | None
    window: TimeInterval | None  # None for the whole table
    intervals: list[TimeInterval]  # where the snapshot has rows
    row_count: int
    retyped_columns: list[str]  # their values in earlier partitions are not comparable
    detect_artifact: str  # the masked rows, so that training never reads an imputed value
    extract_artifact: str | None = None  # the source's rows, for later detection; None in format 1
    detect_settings_digest: str | None = None  # a rerun keeps the issues only under the same settings
    graph_artifact: str | None  # None in format 1
    train_artifact: str  # the counts of this partition, if `counted_row_count` is not 0
    counted_row_count: int
    quality: float | None  # of a reused model on these rows
    model_artifact: str
    model_id: str
    model_created_at: datetime
    is_model_withdrawn: bool = False  # by a rollback; the rows remain in the history
    renamed_format1_keys: ClassVar = {
        "inputs": "input_digest",
        "column": "partition_column",
        "spans": "intervals",
        "rows": "row_count",
        "retyped": "retyped_columns",
        "detect": "detect_artifact",
        "train": "train_artifact",
        "counted": "counted_row_count",
        "model": "model_artifact",
        "model_since": "model_created_at",
    }

    @classmethod
    def migrate_format1(cls, fields: Fields) -> Fields:
        # Format 1 deleted the record of a partition that failed validation.
        added = {"record_id": fields["inputs"], "status": PartitionStatus.ACCEPTED, "graph_artifact": None}
        return super().migrate_format1(fields) | added

    def overlaps(self, interval: TimeInterval) -> bool:
        return any(start < interval[1] and interval[0] < end for start, end in self.intervals)

    def is_replaced_by(self, window: TimeInterval | None) -> bool:
        """Return whether a run of `window` (None for the whole table) replaces all rows of this record."""
        return window is None or (self.window is not None and contains_intervals(window, [self.window]))


class SchemaChange(Record):
    """The column names by which a snapshot differs from the training data of a model."""

    added: list[str] = Field(default=[])
    removed: list[str] = Field(default=[])
    retyped: list[str] = Field(default=[])
    changed: list[str] = Field(default=[])  # the batch gate found another scale or meaning, which was accepted

    @property
    def incomparable(self) -> list[str]:
        """The columns whose earlier values are of no use."""
        return [*self.retyped, *self.changed]


class ModelPlan(Record):
    """The model and history that a run uses. It is resolved once, because concurrent runs extend the registry."""

    input_digest: str
    window: TimeInterval | None = None
    model_artifact: str | None = None
    model_created_at: datetime | None = None
    upstream_model_artifact: str | None = None  # in the store of the pipeline that `retrain.use` names
    partitions: list[PartitionRecord] = Field(default=[])  # newest first, without those that the run replaces
    overlapping_partitions: list[PartitionRecord] = Field(default=[])  # earlier runs of rows in the window
    column_profiles: list[ColumnProfileFields] = Field(default=[])  # of the model; detection must keep them
    schema_change: SchemaChange = SchemaChange()


class ModelMetadata(Record):
    """What the retraining policy needs to know about a model. Reading it does not import torch."""

    model_id: str
    settings_digest: str
    partition_column: str | None
    intervals: list[TimeInterval]  # where its training rows are
    row_count: int
    quality: float
    column_profiles: list[ColumnProfileFields]  # of the columns that it predicts
    column_types: dict[str, str]
    follows_quality_drop: bool  # it was trained because the quality of its predecessor dropped
    renamed_format1_keys: ClassVar = {
        "id": "model_id",
        "settings": "settings_digest",
        "column": "partition_column",
        "spans": "intervals",
        "rows": "row_count",
        "columns": "column_profiles",
        "types": "column_types",
        "follows_drop": "follows_quality_drop",
    }

    @classmethod
    def load_from_artifact(cls, artifact: Artifact) -> Self:
        # The manifest verifies this file. In format 1 it had neither a version nor a checksum of its own.
        fields = {"format_version": 1} | json.loads(artifact.get_verified_path(_METADATA_FILE).read_bytes())
        fields.pop("checksum", None)
        return cls.model_validate(migrate_fields(fields, f"{artifact.name}/{_METADATA_FILE}", cls.migrate_format1))

    def save_to_artifact(self, writer: ArtifactWriter) -> None:
        write_record(writer.directory / _METADATA_FILE, self)


class ModelRegistry:
    def __init__(self, store: ArtifactStore) -> None:
        self._directory = store.root / _REGISTRY_DIRECTORY
        self._format1_directory = store.root / _FORMAT1_DIRECTORY

    def list_records(self) -> list[PartitionRecord]:
        """Return the latest version of every record, newest record first."""
        return self._read_records(self._list_latest_files())

    def list_current_records(self, retrain: RetrainSpec, input_digest: str = "") -> list[PartitionRecord]:
        """Like `list_records`, but only the bounded number of records that a run of `input_digest` can use."""
        statuses = PartitionStatus.ACCEPTED, PartitionStatus.CANDIDATE
        model_id = retrain.pinned if isinstance(retrain.pinned, str) else None
        names = self._list_latest_files()
        return self._read_records(
            select_current_files(names, statuses, retrain.history_partitions, input_digest, model_id)
        )

    def _list_latest_files(self) -> list[str]:
        return list({name.partition("-")[0]: name for name in list_directory(self._directory)}.values())

    def _read_records(self, names: Sequence[str]) -> list[PartitionRecord]:
        records = [
            *read_records(self._format1_directory, list_directory(self._format1_directory), PartitionRecord).values(),
            *read_records(self._directory, names, PartitionRecord).values(),
        ]
        record_by_id = {record.record_id: record for record in records}
        return sorted(record_by_id.values(), key=lambda record: record.recorded_at, reverse=True)

    def append_record(self, record: PartitionRecord) -> None:
        times = (
            record.recorded_at.timestamp(),
            -inf if record.is_model_withdrawn else record.model_created_at.timestamp(),
        )
        start, end = record.window or (-inf, -inf)
        summary = RecordSummary(record.status, start, end, *times, record.model_id, record.input_digest)
        write_record(self._directory / f"{record.record_id}-{record.version:04}{summary.format_suffix()}.json", record)
        logger.info("Registered the rows of run %r as %s, with model %s", record.run_id, record.status, record.model_id)

    def append_status(self, record: PartitionRecord, status: PartitionStatus) -> None:
        self.append_record(record.model_copy(update={"status": status, "version": record.version + 1}))

    def restore_record(self, restored: PartitionRecord) -> set[str]:
        """Make the rows and the model of `restored` the newest, and return the ids of all withdrawn models."""
        withdrawn_ids = set()
        for record in self.list_records():
            is_newer = record.is_model_withdrawn or record.model_created_at > restored.model_created_at
            is_withdrawn = is_newer and record.model_id != restored.model_id
            withdrawn_ids |= {record.model_id} if is_withdrawn else set()
            if is_withdrawn != record.is_model_withdrawn:
                changes = {"is_model_withdrawn": is_withdrawn, "version": record.version + 1}
                self.append_record(record.model_copy(update=changes))
        fields = {"record_id": uuid4().hex, "version": 0, "status": PartitionStatus.ACCEPTED}
        self.append_record(
            restored.model_copy(update=fields | {"recorded_at": datetime.now(UTC), "is_model_withdrawn": False})
        )
        return withdrawn_ids

    def delete_records(self, record_ids: Collection[str]) -> None:
        # In ascending order of version, so that an interruption never exposes an earlier status.
        for directory in (self._format1_directory, self._directory):
            for name in list_directory(directory):
                if name.removesuffix(".json").partition("-")[0] in record_ids:
                    remove_path(directory / name)


def select_usable_records(records: Iterable[PartitionRecord], *, include_candidates: bool) -> list[PartitionRecord]:
    statuses = {PartitionStatus.ACCEPTED, *([PartitionStatus.CANDIDATE] if include_candidates else [])}
    return [record for record in records if record.status in statuses]


def select_history(records: Sequence[PartitionRecord], limits: RetrainSpec) -> list[PartitionRecord]:
    """Return the `records` (newest first) that no newer one replaces, for the latest windows within `limits`."""

    def get_window_end(index: int) -> float:
        # A whole table is older than every partition that it has not replaced, whatever dates it contains.
        window = records[index].window
        return window[1] if window else -inf

    selected_indexes: list[int] = []
    row_count = 0
    for index in sorted(range(len(records)), key=get_window_end, reverse=True):
        if len(selected_indexes) >= limits.history_partitions or row_count >= limits.history_rows:
            break
        if not any(records[index].is_replaced_by(newer.window) for newer in records[:index]):
            selected_indexes.append(index)
            row_count += records[index].row_count
    return [records[index] for index in sorted(selected_indexes)]


def find_latest_model(records: Iterable[PartitionRecord]) -> PartitionRecord | None:
    return max((r for r in records if not r.is_model_withdrawn), key=lambda r: r.model_created_at, default=None)


def contains_intervals(window: TimeInterval, intervals: Iterable[TimeInterval]) -> bool:
    return all(window[0] <= start and end <= window[1] for start, end in intervals)


def is_same_type_family(first_type: str, second_type: str) -> bool:
    """Return whether two Arrow type names differ only in width, precision or scale."""
    return re.sub(r"\d+|large_", "", first_type) == re.sub(r"\d+|large_", "", second_type)


def derive_model_id(artifact_name: str) -> str:
    # The leading letter keeps YAML from parsing a pinned id as a number.
    return f"m{artifact_name.split('/')[1][:10]}"


def is_retraining_disabled(retrain: RetrainSpec) -> bool:
    return bool(retrain.pinned or retrain.use)


def open_upstream_store(spec: Spec) -> ArtifactStore:
    return ArtifactStore(spec.replace(name=spec.retrain.use))


def open_planned_model(plan: ModelPlan, store: ArtifactStore, spec: Spec) -> Artifact | None:
    """Return the artifact with the model of `plan`, or None if a new model must be trained."""
    artifact = store.open_verified_artifact(plan.model_artifact)
    if artifact is None and plan.upstream_model_artifact:
        artifact = open_upstream_store(spec).open_verified_artifact(plan.upstream_model_artifact)
    name = plan.upstream_model_artifact or plan.model_artifact
    if artifact is None and name and is_retraining_disabled(spec.retrain):
        raise GrimpError(
            f"The model in {name} is corrupt or missing, and 'retrain' disables training in this pipeline. "
            "Unpin it, or run the pipeline that trains it."
        )
    return artifact


class RecordSummary(NamedTuple):
    """The fields after `<id>-<version>` in a file name. They select the few records that a run must read."""

    status: str
    window_start: float  # both bounds are -inf for the whole table
    window_end: float
    recorded_at: float  # POSIX seconds, as is `model_created_at`
    model_created_at: float  # -inf if the model is withdrawn
    model_id: str
    input_digest: str

    def format_suffix(self) -> str:
        return "".join(f"_{field}" for field in self._replace(input_digest=self.input_digest[:_DIGEST_LENGTH]))

    @classmethod
    def parse_file_name(cls, name: str) -> Self | None:
        try:
            _, status, start, end, recorded_at, created_at, model_id, digest = name.removesuffix(".json").split("_")
            return cls(status, float(start), float(end), float(recorded_at), float(created_at), model_id, digest)
        except ValueError:
            return None


def select_current_files(
    names: Iterable[str], statuses: Sequence[str], window_count: int, input_digest: str, model_id: str | None
) -> list[str]:
    """Return those of `names` that a run can depend on. Their number does not grow with the number of runs.

    For each of `statuses`, these are the newest record of the latest `window_count` windows, of the whole table, of
    the latest model, of the model `model_id`, and of the snapshot `input_digest`.
    """
    name_by_summary, selected_names = {}, []
    for name in names:
        if summary := RecordSummary.parse_file_name(name):
            name_by_summary[summary] = name
        else:
            selected_names.append(name)
    for status in statuses:
        summaries = sorted((item for item in name_by_summary if item.status == status), key=attrgetter("recorded_at"))
        newest_by_window = {(item.window_end, item.window_start): item for item in summaries}
        windows = sorted(newest_by_window)
        selected = [newest_by_window[window] for window in windows[-window_count:]]
        selected += [newest_by_window[window] for window in windows[:1] if window[0] == -inf]
        selected += sorted(summaries, key=attrgetter("model_created_at"))[-1:]
        selected += [item for item in summaries if item.model_id == model_id][-1:]
        selected += [item for item in summaries if item.input_digest == input_digest[:_DIGEST_LENGTH]][-1:]
        selected_names += [name_by_summary[item] for item in selected]
    return sorted(set(selected_names))
