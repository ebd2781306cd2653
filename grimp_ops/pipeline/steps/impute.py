"""The `impute` step: cleans each shard, and writes the ledger."""

import json
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from grimp_ops.data.schemas import Action
from grimp_ops.data.suggestions import LedgerGroup, count_ledger_groups, count_suggestions, describe_suggestions
from grimp_ops.decisions.application import apply_decisions
from grimp_ops.pipeline.steps.base import ShardedStep, ShardProcessor, StepContext, StepSummary, get_spec_settings
from grimp_ops.pipeline.steps.detect import load_detection_state
from grimp_ops.pipeline.steps.linked_rows import LinkedRows
from grimp_ops.pipeline.steps.train import load_model
from grimp_ops.storage.artifacts import ArtifactWriter
from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.directories import remove_path

if TYPE_CHECKING:
    from grimp_ops.decisions.learning.learner import LearnedState
    from grimp_ops.links.application import LinkedShard
    from grimp_ops.model import Model

LEDGER_FILE = "changes.parquet"
DETECTOR_STATES_FILE = "post_training.json"
LEARNED_STATE_FILE = "learned.json"
_DRAFTS_DIRECTORY = "drafts"  # its files are hidden, and so are no part of the artifact
_DRAFT_TABLE_NAMES = ("masked", "cleaned", "ledger")


class ImputeStep(ShardedStep):
    def __init__(self) -> None:
        self._loaded_model: Model | None = None  # passed from the preparation to the first shard processor

    def get_cache_settings(self, context: StepContext) -> dict[str, Any]:
        keys = ("key", "fds", "fill", "min_confidence", "null_means", "columns", "partition", "detect")
        links = {"links": context.links.digest} if context.links else {}
        return context.decisions.cache_settings | get_spec_settings(context, *keys) | links

    def prepare_shards(self, context: StepContext, writer: ArtifactWriter) -> None:
        from grimp_ops.detect.engine import fit_post_training_detectors

        masked = context.get_input("detect").open_shards("masked")
        self._loaded_model = model = load_model(context)
        states = fit_post_training_detectors(masked, load_detection_state(context), LinkedRows(context).spec, model)
        writer.directory.mkdir(parents=True, exist_ok=True)
        (writer.directory / DETECTOR_STATES_FILE).write_text(json.dumps(states), encoding="utf-8")
        if context.decisions.has_labels:
            from grimp_ops.decisions.learning.learner import fit_learned_state

            cleaner, source = _ShardCleaner(context, writer, model), context.get_input("extract").open_shards("table")
            learned = fit_learned_state(
                source,
                cleaner.write_draft,
                context.decisions,
                cleaner.columns,
                cleaner.state.fds,
            )
            (writer.directory / LEARNED_STATE_FILE).write_text(learned.model_dump_json(), encoding="utf-8")

    def create_shard_processor(self, context: StepContext, writer: ArtifactWriter) -> ShardProcessor:
        from grimp_ops.report.totals import compute_shard_totals

        cleaner, learned = _ShardCleaner(context, writer, self._loaded_model or load_model(context)), None
        self._loaded_model = None
        if context.decisions.has_labels:
            from grimp_ops.decisions.learning.learner import LearnedState

            learned = LearnedState.model_validate_json((writer.directory / LEARNED_STATE_FILE).read_bytes())

        def process_shard(index: int) -> dict[str, pa.Table]:
            source, cleaned, ledger = cleaner.clean_shard(index, learned)
            first_row = cleaner.first_rows[index]
            cleaned, ledger = apply_decisions(source, cleaned, ledger, first_row, context.decisions, context.spec.key)
            totals = compute_shard_totals(source, cleaned, cleaner.columns, context.spec.key)
            return {"cleaned": cleaned, "ledger": ledger, "totals": totals}

        return process_shard

    def build_artifact(self, context: StepContext, writer: ArtifactWriter) -> StepSummary:
        """Concatenate the ledger shards into one file, and count the actions."""
        remove_path(writer.directory / _DRAFTS_DIRECTORY)
        ledger = writer.open_shards("ledger")
        group_counts = Counter[LedgerGroup]()
        with (
            (writer.directory / LEDGER_FILE).open("wb") as file,
            pq.ParquetWriter(file, ledger.schema) as parquet_writer,
        ):
            for shard, counts in ledger.map_shards(lambda shard: (shard, count_ledger_groups(shard))):
                parquet_writer.write_table(shard)
                group_counts.update(counts)
        counts_by_column: dict[str, Counter[str]] = defaultdict(Counter)
        for group, count in group_counts.items():
            counts_by_column[group.column][group.action] += count
        names = [name for name in context.column_types if name in counts_by_column]
        suggestions = count_suggestions(group_counts)
        return StepSummary(
            suggestions=suggestions,
            notes=describe_suggestions(suggestions),
            counts=_order_by_action(sum(counts_by_column.values(), Counter())),
            by_column={name: _order_by_action(counts_by_column[name]) for name in names},
        )


class _ShardCleaner:
    """Cleans a shard as far as the decided cells. The states of the detectors must be in `writer`."""

    def __init__(self, context: StepContext, writer: ArtifactWriter, model: Model) -> None:
        self._drafts_directory, self._has_drafts = writer.directory / _DRAFTS_DIRECTORY, context.decisions.has_labels
        self._rows, self._model, self._issues = LinkedRows(context), model, context.get_input("detect")
        self._spec, self._own_names = context.spec, list(context.column_types)
        self.first_rows = context.get_input("extract").details["first_rows"]
        self.columns = [column for column in self._model.columns if column.name in self._own_names]
        self.state = load_detection_state(context)
        self.state.record.detector_states.update(json.loads((writer.directory / DETECTOR_STATES_FILE).read_bytes()))

    def write_draft(self, index: int) -> pa.Table:
        """Store a shard's result without any decision, so that it is imputed only once, and return its ledger."""
        source = self._rows.read_shard(index)
        tables = self._impute_shard(index, source, self._rows.load_linked_shard(index, source))
        for table, path in zip(tables, self._list_draft_paths(index), strict=True):
            write_bytes_atomically(path, _serialize_table(table))
        return tables[-1]

    def _list_draft_paths(self, index: int) -> list[UPath]:
        return [self._drafts_directory / f".{name}-{index}.arrow" for name in _DRAFT_TABLE_NAMES]

    def _impute_shard(self, index: int, source: pa.Table, linked: LinkedShard | None) -> list[pa.Table]:
        """Return the tables `_DRAFT_TABLE_NAMES`."""
        from grimp_ops.detect.engine import revise_issues
        from grimp_ops.impute import impute_shard

        spec, model, state, first_row = self._rows.spec, self._model, self.state, self.first_rows[index]
        issues = self._issues.read_shard("suspects", index)
        masked, issues = revise_issues(source, issues, first_row, state, spec, model)
        if linked:
            masked, issues = linked.revise_issues(masked, issues, state.column_by_name)
            source = source.select(self._own_names)
        revise_predictions = linked.revise_predictions if linked else None
        return [masked, *impute_shard(source, masked, issues, first_row, model, spec, revise_predictions)]

    def clean_shard(self, index: int, learned: LearnedState | None) -> tuple[pa.Table, pa.Table, pa.Table]:
        """Return the source's rows, the cleaned rows and the ledger."""
        rows, model, first_row = self._rows, self._model, self.first_rows[index]
        source, draft_paths = rows.read_shard(index), self._list_draft_paths(index)
        linked = rows.load_linked_shard(index, source)
        if self._has_drafts and all(path.exists() for path in draft_paths):
            masked, cleaned, ledger = (pa.ipc.open_stream(path.read_bytes()).read_all() for path in draft_paths)
        else:
            masked, cleaned, ledger = self._impute_shard(index, source, linked)
        source = source.select(self._own_names) if linked else source
        if learned:
            from grimp_ops.decisions.learning.learner import apply_learned_state
            from grimp_ops.impute.constraints import RowConstraints

            find_violations = RowConstraints(masked, model, rows.spec).find_violations
            cleaned, ledger = apply_learned_state(
                source, cleaned, ledger, first_row, learned, self.columns, self._spec, find_violations
            )
        if linked:
            cleaned, ledger = linked.guard_foreign_keys(cleaned, ledger)
        return source, cleaned, ledger


def _order_by_action(counts: Counter[str]) -> dict[str, int]:
    return {action.value: counts[action.value] for action in Action}


def _serialize_table(table: pa.Table) -> memoryview:
    with pa.ipc.new_stream(buffer := pa.BufferOutputStream(), table.schema) as stream:
        stream.write_table(table)
    return memoryview(buffer.getvalue())
