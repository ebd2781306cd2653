"""The imputation model. `Model` and `train_model` are imported on first use, because they import torch."""

from typing import TYPE_CHECKING

from grimp_ops.lazy_imports import build_lazy_getattr

if TYPE_CHECKING:
    from grimp_ops.model.model import Model
    from grimp_ops.model.trainer import train_model

__all__ = ["Model", "train_model"]
__getattr__ = build_lazy_getattr(__name__, {"Model": "model", "train_model": "trainer"})
