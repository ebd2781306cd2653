"""Records: small JSON files that contain their format version and their own checksum."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_jsonable_python
from upath import UPath
from xxhash import xxh3_128

from grimp_ops.data.paths import redact_url
from grimp_ops.storage.atomic import write_bytes_atomically
from grimp_ops.storage.migrations import FORMAT_VERSION, Fields, check_format_version, migrate_fields, rename_keys

_READ_BLOCK_BYTES = 8 << 20


class Record(BaseModel):
    """Base class of stored records. Unknown keys are an error, so a renamed field cannot load as its default."""

    model_config = ConfigDict(extra="forbid", defer_build=True)
    renamed_format1_keys: ClassVar[Mapping[str, str]] = {}  # current key by format 1 key

    @classmethod
    def migrate_format1(cls, fields: Fields) -> Fields:
        """Return the `fields` of a format 1 record under their current names."""
        return rename_keys(fields, cls.renamed_format1_keys)


def compute_checksum(content: UPath | bytes | memoryview) -> str:
    """Return the XXH3 hash of a file or a buffer. It detects corruption, but is not cryptographic."""
    if isinstance(content, bytes | memoryview):
        return xxh3_128(content).hexdigest()
    state = xxh3_128()
    with content.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            state.update(block)
    return state.hexdigest()


def compute_digest(value: Any) -> str:
    """Return the checksum of `value` as JSON, independent of the order of its keys."""
    return compute_checksum(json.dumps(to_jsonable_python(value), sort_keys=True).encode())


def write_record(path: UPath, record: BaseModel) -> None:
    fields = {"format_version": FORMAT_VERSION, **record.model_dump(mode="json")}
    write_bytes_atomically(path, json.dumps(fields | {"checksum": compute_digest(fields)}, indent=1).encode())


def read_record[T: Record](path: UPath, record_type: type[T]) -> T | None:
    """Return the record at `path` in the current format, or None if it is missing or corrupt."""
    try:
        content = path.fs.cat_file(path.path)
    except FileNotFoundError, NotADirectoryError:
        return None
    return _parse_record(content, redact_url(path), record_type)


def read_records[T: Record](directory: UPath, names: Sequence[str], record_type: type[T]) -> dict[str, T]:
    """Return the valid records among `names`, by name. An object store fetches them concurrently."""
    paths = [f"{directory.path}/{name}" for name in names]
    offsets = [None] * len(paths)
    contents = directory.fs.cat_ranges(paths, offsets, offsets, on_error="return") if paths else []
    records, location = {}, redact_url(directory)
    for name, content in zip(names, contents, strict=True):
        if isinstance(content, FileNotFoundError | NotADirectoryError):
            continue
        if isinstance(content, Exception):
            raise content
        if record := _parse_record(content, f"{location}/{name}", record_type):
            records[name] = record
    return records


def _parse_record[T: Record](content: bytes, location: str, record_type: type[T]) -> T | None:
    try:
        fields = json.loads(content)
        version = int(fields["format_version"])
    except ValueError, KeyError, TypeError:
        return None
    check_format_version(version, location)  # first, because a later format may use another checksum
    if fields.pop("checksum", None) != compute_digest(fields):
        return None
    return record_type.model_validate(migrate_fields(fields, location, record_type.migrate_format1))
