"""The spec. It imports no large library, so an orchestrator can load it while parsing its definitions."""

from grimp_ops.spec.endpoints import Database
from grimp_ops.spec.partitions import PartitionSpec, Window
from grimp_ops.spec.root import Spec
from grimp_ops.spec.sections import FD, ColumnSpec, Kind, ModelSpec

__all__ = ["FD", "ColumnSpec", "Database", "Kind", "ModelSpec", "PartitionSpec", "Spec", "Window"]
