"""Implementations by name. A lookup imports only the implementation that it returns."""

from collections.abc import Iterator, Mapping

from grimp_ops.lazy_imports import import_attribute


class Registry[Factory]:
    """Maps each name to a "module:attribute" import path, and iterates over the names in registration order."""

    def __init__(self, import_path_by_name: Mapping[str, str]) -> None:
        self._import_path_by_name = dict(import_path_by_name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._import_path_by_name)

    def register_factory(self, name: str, import_path: str) -> None:
        self._import_path_by_name[name] = import_path

    def load_factory(self, name: str) -> Factory:
        module_name, _, attribute_name = self._import_path_by_name[name].partition(":")
        factory: Factory = import_attribute(module_name, attribute_name)
        return factory
