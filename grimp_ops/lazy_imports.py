"""Imports on first use, so that a pipeline definition or a cached run loads no large library."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any


def build_lazy_getattr(package: str, module_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package`. The modules in `module_by_name` are relative to `package`."""

    def load_attribute(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_attribute(f"{package}.{module_by_name[name]}", name)

    return load_attribute


def import_attribute(module_name: str, attribute_name: str) -> Any:
    with disable_garbage_collection():
        return getattr(import_module(module_name), attribute_name)


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Speed up the import of a large library, which allocates millions of objects and frees none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
