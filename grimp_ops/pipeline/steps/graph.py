"""The `graph` step: encodes the edges of each shard, then counts the value nodes of the whole table."""

from typing import TYPE_CHECKING, Any

from grimp_ops.pipeline.steps.base import ShardedStep, ShardProcessor, StepContext, StepSummary
from grimp_ops.pipeline.steps.detect import load_detection_state
from grimp_ops.pipeline.steps.linked_rows import LinkedRows
from grimp_ops.storage.artifacts import Artifact, ArtifactWriter

if TYPE_CHECKING:
    from grimp_ops.graph.table_graph import TableGraph

_GRAPH_DIRECTORY = "graph"


class GraphStep(ShardedStep):
    def get_cache_settings(self, context: StepContext) -> dict[str, Any]:
        return {}

    def create_shard_processor(self, context: StepContext, writer: ArtifactWriter) -> ShardProcessor:
        from grimp_ops.graph.table_graph import encode_edges

        detect_artifact = context.get_input("detect")
        columns = LinkedRows(context).list_model_columns(load_detection_state(context).columns)
        return lambda index: {"edges": encode_edges(detect_artifact.read_shard("masked", index), columns)}

    def build_artifact(self, context: StepContext, writer: ArtifactWriter) -> StepSummary:
        from grimp_ops.graph.table_graph import TableGraph

        state, masked = load_detection_state(context), context.get_input("detect").open_shards("masked")
        TableGraph.build(
            masked,
            writer.open_shards("edges"),
            LinkedRows(context).list_model_columns(state.columns),
            state.holding_fds,
            writer.directory / _GRAPH_DIRECTORY,
            list(state.formulas) if context.spec.detect.formulas else None,
        )
        return StepSummary()


def load_graph(context: StepContext) -> TableGraph:
    return read_graph_artifact(context.get_input("graph"))


def read_graph_artifact(artifact: Artifact) -> TableGraph:
    from grimp_ops.graph.table_graph import TableGraph

    return TableGraph.load(artifact.get_verified_path(_GRAPH_DIRECTORY), artifact.open_shards("edges"))
