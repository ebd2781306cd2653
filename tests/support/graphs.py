import pyarrow as pa

from grimp_ops import Spec
from grimp_ops.graph import TableGraph
from grimp_ops.profile.inference import infer_profiles


def build_graph(frame, spec=None):
    table, spec = pa.table(frame), spec or Spec()
    return TableGraph.from_table(table, infer_profiles(table, spec), spec.fds)
