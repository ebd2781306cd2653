"""Loads the graph of a stored run as `HeteroData`. With `tables`, it is one graph across the foreign keys."""

from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

from grimp_ops.graph.table_graph import TableGraph
from grimp_ops.links.keys import find_parent_rows, format_keys, read_columns
from grimp_ops.model.hetero_data import convert_to_hetero_data, merge_hetero_data
from grimp_ops.pipeline.results import Run
from grimp_ops.pipeline.runner import load_run_context
from grimp_ops.pipeline.steps.base import StepContext
from grimp_ops.pipeline.steps.graph import load_graph
from grimp_ops.profile.inference import infer_profiles, sample_nonempty_rows
from grimp_ops.spec import Kind, Spec

if TYPE_CHECKING:
    from torch_geometric.data import HeteroData


def load_hetero_data(spec: Spec, run_id: str | None) -> HeteroData:
    graphs, tables, parent_rows, cleaned_names = {}, {}, {}, spec.get_cleaned_specs()
    for name, table_spec in spec.get_table_specs().items():
        context = load_run_context(Run(table_spec, run_id))
        run_id, tables[name] = context.run_id, context.get_input("extract").open_shards("table")
        if name in cleaned_names:
            graph = _load_own_graph(context)
        else:  # a table that is only evidence has no `graph` step
            columns = infer_profiles(sample_nonempty_rows(tables[name]), table_spec)
            graph = TableGraph.from_table(pa.concat_tables(tables[name]), columns, [])
        graphs[name] = convert_to_hetero_data(graph)
    for key in spec.foreign_keys:
        parent_keys = format_keys(read_columns(tables[key.parent], key.parent_columns), key.parent_columns)
        parent_rows[key] = find_parent_rows(read_columns(tables[key.table], key.columns), key, parent_keys)
    return merge_hetero_data(graphs, parent_rows) if spec.tables else graphs[spec.name]


def _load_own_graph(context: StepContext) -> TableGraph:
    """Leave out the context columns: through them, a cell whose edge is removed would stay in the graph."""
    graph, own_names = load_graph(context), context.column_types.keys()
    columns = [c if c.name in own_names else c.model_copy(update={"kind": Kind.IGNORE}) for c in graph.columns]
    return replace(graph, columns=columns, fds=[fd for fd in graph.fds if own_names >= {*fd.left, fd.right}])
