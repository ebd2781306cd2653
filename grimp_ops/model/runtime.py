"""Isolation from the host program: the model neither depends on torch's global state nor changes it.

Nothing here imports `torch._dynamo`. That import takes a second, creates a cache directory, and loads
triton, which prints leak reports at exit.
"""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from threading import Lock
from types import ModuleType
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.optim.adamw import adamw

from grimp_ops.lazy_imports import disable_garbage_collection

_DYNAMO_MODULE = "torch._dynamo"
_ADAM_EPSILON = 1e-8  # torch's default

_process_lock = Lock()
_process_users: list[
    ExitStack
] = []  # one entry for each active `_configure_process`; the first restores the host's state


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Run with torch's default modes and one thread, so that results depend on neither caller nor core count."""
    with ExitStack() as stack:
        stack.enter_context(_configure_process())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_flush_denormal, False)
        configure_torch_thread()
        yield


def configure_torch_thread() -> None:
    """Make the calling thread run each operation alone, and without slow denormal numbers."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


@contextmanager
def _configure_process() -> Iterator[None]:
    """Use float32 and one BLAS thread, since idle ones spin. The last of concurrent threads restores both."""
    with _process_lock:
        _process_users.append(stack := ExitStack())
        if len(_process_users) == 1:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.enter_context(_find_blas_libraries().limit(limits=1))
            torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        with _process_lock:
            _process_users.pop().close()


@cache
def _find_blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def guard_torch_geometric_import() -> Iterator[None]:
    """Suppress the `torch.jit` warning of torch-geometric's import, and defer its import of `torch._dynamo`.

    torch-geometric imports that module without using it. A proxy takes its place until the block ends, so a
    later `torch.compile` loads the real module.
    """
    proxy = _DeferredModule(_DYNAMO_MODULE)
    sys.modules.setdefault(_DYNAMO_MODULE, proxy)
    try:
        with warnings.catch_warnings(), disable_garbage_collection():
            warnings.filterwarnings("ignore", message=r".*torch\.jit\.")
            yield
    finally:
        proxy.unregister_module()


class _DeferredModule(ModuleType):
    """An entry of `sys.modules` that imports the real module at the first use of an attribute."""

    def unregister_module(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, name: str) -> Any:
        if name == "__file__":  # `inspect` reads it from every entry of `sys.modules`
            raise AttributeError(name)
        self.unregister_module()
        return getattr(import_module(self.__name__), name)


class EagerAdamW(torch.optim.Optimizer):
    """Fused AdamW through torch's functional API. The methods of `torch.optim.AdamW` import `torch._dynamo`."""

    def __init__(self, parameter_groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(parameter_groups, {"lr": lr, "betas": betas, "weight_decay": 0.0})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self._get_state(parameter) for parameter in parameters]
            adamw(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                fused=True,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=_ADAM_EPSILON,
                maximize=False,
            )

    def _get_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        state: dict[str, torch.Tensor] = self.state[parameter]
        if not state:
            state["step"] = parameter.new_zeros(())
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        return state
