"""A build hook that enforces the upper bound of `requires-python`, which uv ignores."""

import platform
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PythonVersionCheck(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        required_version = Path(self.root, ".python-version").read_text().strip()
        if not platform.python_version().startswith(f"{required_version}."):
            raise SystemExit(f"grimp-ops needs Python {required_version}, and this is {platform.python_version()}.")
