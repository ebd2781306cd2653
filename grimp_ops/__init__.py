"""Find wrong cells, fill empty ones, validate and publish.

Public names load on first use, so that defining a pipeline imports neither torch nor pandas.
"""

from typing import TYPE_CHECKING

from grimp_ops.lazy_imports import build_lazy_getattr

if TYPE_CHECKING:
    from grimp_ops.api import clean, clean_tables, load_graph, select_review_rows
    from grimp_ops.errors import GrimpError, InputError, TransientError, ValidationFailed
    from grimp_ops.estimator import GrimpImputer
    from grimp_ops.reversal import undo
    from grimp_ops.spec import Spec

_MODULE_BY_NAME = {
    "GrimpError": "errors",
    "GrimpImputer": "estimator",
    "InputError": "errors",
    "Spec": "spec",
    "TransientError": "errors",
    "ValidationFailed": "errors",
    "clean": "api",
    "clean_tables": "api",
    "load_graph": "api",
    "select_review_rows": "api",
    "undo": "reversal",
}
__all__ = [
    "GrimpError",
    "GrimpImputer",
    "InputError",
    "Spec",
    "TransientError",
    "ValidationFailed",
    "clean",
    "clean_tables",
    "load_graph",
    "select_review_rows",
    "undo",
]
__getattr__ = build_lazy_getattr(__name__, _MODULE_BY_NAME)
