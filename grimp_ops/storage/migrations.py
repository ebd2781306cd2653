"""The version of all stored formats. Data of an earlier version is migrated in memory, when it is read."""

from collections.abc import Callable, Mapping
from typing import Any

from grimp_ops.errors import GrimpError

FORMAT_VERSION = 2

type Fields = dict[str, Any]


def check_format_version(version: int, location: str) -> None:
    """Raise GrimpError if the data at `location` was written by a later release."""
    if version > FORMAT_VERSION:
        raise GrimpError(
            f"{location} has format version {version}, and this release of grimp-ops reads up to "
            f"version {FORMAT_VERSION}. Upgrade grimp-ops."
        )


def migrate_fields(fields: Fields, location: str, migrate_format1: Callable[[Fields], Fields]) -> Fields:
    """Return `fields` in the current format, without its `format_version` key."""
    fields = dict(fields)
    version = int(fields.pop("format_version"))
    check_format_version(version, location)
    return migrate_format1(fields) if version == 1 else fields


def rename_keys(fields: Mapping[str, Any], new_name_by_old_name: Mapping[str, str]) -> Fields:
    return {new_name_by_old_name.get(name, name): value for name, value in fields.items()}
