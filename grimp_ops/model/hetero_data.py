"""Exports a `TableGraph` as PyTorch Geometric's `HeteroData`."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch

from grimp_ops.data.arrays import IntArray
from grimp_ops.graph.node_ids import NodeIds, combine_node_ids, decode_numbers
from grimp_ops.graph.table_graph import TableGraph, convert_to_matrix
from grimp_ops.model.runtime import guard_torch_geometric_import
from grimp_ops.spec import Kind
from grimp_ops.spec.foreign_keys import ForeignKey

with guard_torch_geometric_import():
    from torch_geometric.data import HeteroData


def convert_to_hetero_data(graph: TableGraph) -> HeteroData:
    """The node types are `row`, `value:<column>`, and `fd:<columns>` for each left side of several columns."""
    names = [column.name for column in graph.columns]
    ids_by_name = dict(zip(names, convert_to_matrix(pa.concat_tables(graph.edges)), strict=True))
    data = HeteroData()
    data["row"].num_nodes = graph.edges.num_rows
    for index, column in enumerate(graph.columns):
        if column.kind is Kind.IGNORE:
            continue
        node_type = f"value:{column.name}"
        node_ids = _add_node_type(data, ids_by_name[column.name], column.name, node_type)
        if column.is_continuous:
            data[node_type].value = torch.from_numpy(decode_numbers(node_ids))
        else:
            data[node_type].value = graph.read_texts(index, node_ids).to_pylist()
    for left in dict.fromkeys(fd.left for fd in graph.fds if len(fd.left) > 1):
        relation = ", ".join(left)
        _add_node_type(data, combine_node_ids([ids_by_name[name] for name in left]), relation, f"fd:{relation}")
    return data


def merge_hetero_data(graphs: Mapping[str, HeteroData], parent_rows: Mapping[ForeignKey, IntArray]) -> HeteroData:
    """Return one graph. A table's rows have its name as their node type, and its other node types get that prefix.

    `parent_rows` has the index of each child row's parent, or -1. Each foreign key is an edge type, with its reverse.
    """
    data = HeteroData()
    for name, graph in graphs.items():
        new_types = {node_type: name if node_type == "row" else f"{name}:{node_type}" for node_type in graph.node_types}
        for node_type, new_type in new_types.items():
            data[new_type].update(graph[node_type].to_dict())
        for source, relation, target in graph.edge_types:
            data[new_types[source], relation, new_types[target]].edge_index = graph[source, relation, target].edge_index
    for key, parents in parent_rows.items():
        rows, relation = np.flatnonzero(parents >= 0), ", ".join(key.columns)
        edge_index = torch.from_numpy(np.stack([rows, parents[rows]]))
        data[key.table, relation, key.parent].edge_index = edge_index
        data[key.parent, f"rev_{relation}", key.table].edge_index = edge_index.flip(0)
    return data


def _add_node_type(data: HeteroData, ids: NodeIds, relation: str, node_type: str) -> NodeIds:
    """Add the distinct `ids` as nodes, with edges to and from their rows, and return them."""
    rows = np.flatnonzero(ids)
    node_ids, node_indexes = np.unique(ids[rows], return_inverse=True)
    edge_index = torch.from_numpy(np.stack([rows, node_indexes]))
    data[node_type].num_nodes = len(node_ids)
    data["row", relation, node_type].edge_index = edge_index
    data[node_type, f"rev_{relation}", "row"].edge_index = edge_index.flip(0)
    return node_ids
