"""The Airflow provider. Names are imported on first use, because Airflow imports this package at startup."""

from importlib import import_module
from typing import TYPE_CHECKING

from grimp_ops.lazy_imports import build_lazy_getattr

try:
    import_module("airflow.sdk")
except ImportError as error:
    from grimp_ops.errors import build_missing_extra_error

    raise ModuleNotFoundError(build_missing_extra_error("airflow"), name="airflow") from error

if TYPE_CHECKING:
    from grimp_ops.airflow.operators import (
        DetectOperator,
        ExtractOperator,
        GraphOperator,
        ImputeOperator,
        PlanShardsOperator,
        PublishOperator,
        RunShardsOperator,
        TrainOperator,
        ValidateOperator,
        target_asset,
    )
    from grimp_ops.airflow.task_group import CleaningTaskGroup

__all__ = [
    "CleaningTaskGroup",
    "DetectOperator",
    "ExtractOperator",
    "GraphOperator",
    "ImputeOperator",
    "PlanShardsOperator",
    "PublishOperator",
    "RunShardsOperator",
    "TrainOperator",
    "ValidateOperator",
    "target_asset",
]
__getattr__ = build_lazy_getattr(__name__, dict.fromkeys(__all__, "operators") | {"CleaningTaskGroup": "task_group"})
