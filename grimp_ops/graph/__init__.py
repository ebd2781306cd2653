"""The table as a graph: a node for each row and each value, and an edge for each non-null cell."""

from grimp_ops.graph.table_graph import TableGraph, encode_edges

__all__ = ["TableGraph", "encode_edges"]
