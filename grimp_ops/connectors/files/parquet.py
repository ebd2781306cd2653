"""Reads a Parquet file or a directory of them, and writes a Parquet file."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from grimp_ops.data.arrays import replace_view_type
from grimp_ops.data.paths import is_local_path
from grimp_ops.data.schemas import check_column_names
from grimp_ops.data.shards import Shards, iterate_in_threads, open_binary
from grimp_ops.errors import InputError

type PartitionValues = dict[str, str | None]

_READ_BATCH_CELLS = 1_000_000  # bounds memory; heuristic
_ROW_GROUP_CELLS = 4_000_000  # bounds memory; heuristic
_READ_BUFFER_BYTES = 1 << 20  # for each column; heuristic
_TABLE_FORMAT_PATH = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json(\.gz)?$)")
# Spark's rule for files that are not data, and the directory markers of S3 consoles and EMR.
_IGNORED_PATH = re.compile(r"(^|/)(\.|_[^/=]*(/|$))|(/|_\$folder\$)$")


def read_parquet_dataset(path: UPath) -> Iterator[pa.Table]:
    """Yield at least one table. Files are read in name order, and a directory `year=2027` adds a string column."""
    values_by_file = _list_data_files(path) if path.is_dir() else {path: {}}
    schema, int96_unit = _read_common_schema(values_by_file)
    yield schema.empty_table()
    for file_path, partition_values in values_by_file.items():
        with _open_parquet(file_path, int96_unit) as file:
            for batch in file.iter_batches(_READ_BATCH_CELLS // len(schema), use_threads=is_local_path(file_path)):
                batch.validate(full=True)
                columns = [_cast_column(batch, field, partition_values, file_path) for field in schema]
                yield pa.Table.from_arrays(columns, schema=schema)


def write_parquet_file(shards: Shards, file: IO[bytes]) -> None:
    row_count = _ROW_GROUP_CELLS // len(shards.schema)
    pending = shards.schema.empty_table()
    with pq.ParquetWriter(file, shards.schema) as writer:
        for table in iterate_in_threads(shards.read_shard, range(len(shards))):
            pending = pa.concat_tables([pending, table])
            while pending.num_rows >= row_count:
                writer.write_table(pending.slice(0, row_count).combine_chunks(), row_count)
                pending = pending.slice(row_count)
        if pending.num_rows:
            writer.write_table(pending.combine_chunks(), row_count)


def _list_data_files(directory: UPath) -> dict[UPath, PartitionValues]:
    import pyarrow.dataset as ds  # imports pandas

    prefix_length = len(posixpath.join(directory.path, ""))
    if is_local_path(directory):  # fsspec does not follow links to directories
        paths = [
            path.as_posix() for path in Path(directory.path).rglob("*", recurse_symlinks=True) if not path.is_dir()
        ]
    else:
        paths = directory.fs.find(directory.path)
    names = sorted(path[prefix_length:] for path in paths)
    if any(map(_TABLE_FORMAT_PATH.search, names)):
        raise InputError(
            "It holds a Delta, Iceberg or Hudi table, whose files include deleted rows. Name a Delta table by its own "
            "directory, and an Iceberg table as {iceberg: NAMESPACE.TABLE, catalog: {...}}. Export a Hudi table first."
        )
    values_by_file = {}
    for name in (name for name in names if name and not _IGNORED_PATH.search(name)):
        # Inferred types would read zip=0123 as 123.
        schema = pa.schema(dict.fromkeys(map(unquote, re.findall(r"([^/=]+)=[^/]*/", name)), pa.string()))
        values = ds.get_partition_keys(ds.HivePartitioning(schema).parse(name))
        values_by_file[directory / name] = {key: values.get(key) for key in schema.names}
    if not values_by_file:
        raise InputError("The directory contains no Parquet file.")
    return values_by_file


def _read_common_schema(values_by_file: dict[UPath, PartitionValues], int96_unit: str = "ns") -> tuple[pa.Schema, str]:
    """Return the schema that all files widen to, and the unit in which their INT96 timestamps are exact."""
    schemas: list[pa.Schema] = []
    for path, partition_values in values_by_file.items():
        with _open_parquet(path, int96_unit) as file:
            schema = file.schema_arrow
            int96_paths = [f"{column.path}." for column in file.schema if column.physical_type == "INT96"]
        check_column_names(schema.names)
        for name in (name for name in schema.names if any(other.startswith(f"{name}.") for other in int96_paths)):
            if _is_int96_exact(path, name, int96_unit):
                continue
            if int96_unit == "ns":
                return _read_common_schema(values_by_file, "us")
            raise InputError(
                f"The INT96 column {name!r} has nanoseconds, and the table has dates outside the years 1677 to 2262. "
                "No timestamp type holds both."
            )
        fields = [field.with_type(replace_view_type(field.type)) for field in schema]
        fields += [pa.field(name, pa.string()) for name in partition_values if name not in schema.names]
        schema = pa.schema(fields, schema.metadata)
        schemas = [_unify_schemas(schemas[0], schema, path) if schemas else schema]
    return schemas[0], int96_unit


def _is_int96_exact(path: UPath, column_name: str, unit: str) -> bool:
    """Arrow silently overflows INT96 timestamps when it reads nanoseconds, and truncates them otherwise."""
    with _open_parquet(path, "ns") as nanosecond_file, _open_parquet(path, "us") as microsecond_file:
        readers = (file.iter_batches(columns=[column_name]) for file in (nanosecond_file, microsecond_file))
        for batches in zip(*readers, strict=True):
            nanoseconds, microseconds = (_collect_timestamps(batch.columns) for batch in batches)
            is_exact = nanoseconds // 1000 == microseconds if unit == "ns" else nanoseconds == microseconds * 1000
            if not is_exact.all():
                return False
    return True


def _collect_timestamps(arrays: Sequence[pa.Array]) -> np.ndarray:
    parts = [np.empty(0, np.int64)]
    for array in arrays:
        if pa.types.is_timestamp(array.type):
            parts.append(array.drop_null().cast(pa.int64()).to_numpy())
        elif pa.types.is_nested(array.type):
            parts.append(_collect_timestamps(array.flatten() if pa.types.is_struct(array.type) else [array.values]))
    return np.concatenate(parts)


def _unify_schemas(schema: pa.Schema, other: pa.Schema, path: UPath) -> pa.Schema:
    if names := sorted(set(schema.names) ^ set(other.names)):
        raise InputError(f"{path.name!r} and the files before it differ: not all have the column {names[0]!r}.")
    for index, field in enumerate(schema):
        try:
            both = [pa.schema([field]), pa.schema([other.field(field.name)])]
            schema = schema.set(index, pa.unify_schemas(both, promote_options="permissive").field(0))
        except pa.ArrowException:
            raise InputError(
                f"The column {field.name!r} is {other.field(field.name).type} in {path.name!r}, "
                f"and {field.type} in the files before it."
            ) from None
    return schema


def _cast_column(batch: pa.RecordBatch, field: pa.Field, partition_values: PartitionValues, path: UPath) -> pa.Array:
    if field.name not in batch.schema.names:
        return pa.repeat(pa.scalar(partition_values[field.name], pa.string()), batch.num_rows).cast(field.type)
    try:
        return batch[field.name].cast(field.type)
    except pa.ArrowException:
        raise InputError(
            f"The column {field.name!r} of {path.name!r} does not fit {field.type}, its type in other files."
        ) from None


@contextmanager
def _open_parquet(path: UPath, int96_unit: str) -> Iterator[pq.ParquetFile]:
    options = {"buffer_size": _READ_BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with open_binary(path) as file:
        try:
            yield pq.ParquetFile(file, coerce_int96_timestamp_unit=int96_unit, **options)
        except (pa.ArrowException, OSError) as error:
            # Arrow reports corruption as a plain OSError. A failing disk or store sets errno or uses a subclass.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise InputError(f"{path.name!r} is damaged, or is not a Parquet file.") from None
