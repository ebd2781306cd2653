"""A Delta Lake table, through deltalake."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, SessionConfig, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError, DeltaError, DeltaProtocolError, TableNotFoundError

from grimp_ops.connectors.base import DatasetId, identify_changed_paths, identify_path
from grimp_ops.connectors.lakehouse.base import (
    OWNER_MARKER,
    RECEIPT_PROPERTY,
    ColumnRange,
    Commit,
    CommitConflictError,
    RowFilter,
)
from grimp_ops.data.paths import is_local_path, redact_url, resolve_path
from grimp_ops.errors import InputError
from grimp_ops.spec import Spec
from grimp_ops.spec.endpoints import DELTA_LOG_DIRECTORY, DeltaEndpoint
from grimp_ops.storage.atomic import check_bucket_exists

# One partition keeps the order of the rows, and makes it independent of the number of cores.
_SESSION_CONFIG = SessionConfig().with_target_partitions(1).with_batch_size(65_536)
# Prefixes of the operations that change no row. Any other operation is assumed to change rows.
_METADATA_OPERATIONS = (
    *("OPTIMIZE", "REORG", "VACUUM", "SET TBLPROPERTIES", "UNSET TBLPROPERTIES", "UPGRADE PROTOCOL", "COMPUTE STATS"),
    *("ADD ", "DROP CONSTRAINT", "CHANGE COLUMN", "UPDATE FIELD METADATA", "UPDATE TABLE METADATA", "CLUSTER BY"),
)
_OPTION_BY_S3FS_OPTION = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "aws_access_key_id": "aws_access_key_id",
    "aws_secret_access_key": "aws_secret_access_key",
    "aws_session_token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "profile": "aws_profile",
    "anon": "aws_skip_signature",
}


class DeltaSnapshot:
    def __init__(self, endpoint: DeltaEndpoint, spec: Spec) -> None:
        self._path = path = resolve_path(endpoint.delta, spec)
        self._options = {} if is_local_path(path) else convert_storage_options(path.protocol, path.storage_options)
        self._table: DeltaTable | None = None
        self.schema: pa.Schema | None = None
        if (path / DELTA_LOG_DIRECTORY).is_dir():  # deltalake would create a missing directory
            try:
                self._table = DeltaTable(str(path), storage_options=self._options)
                self.schema = pa.schema(self._table.schema().to_arrow())
            except TableNotFoundError:
                pass  # the log is empty
            except DeltaProtocolError as error:
                raise InputError(f"deltalake cannot read {redact_url(path)}: {error}") from None

    def list_datasets(self, is_written: bool) -> set[DatasetId]:
        return identify_changed_paths(self._path) if is_written else {identify_path(self._path)}

    def check_writable(self) -> None:
        path = self._path
        check_bucket_exists(path)
        if self._table is None and path.exists():
            # A first write that failed leaves data files without a log.
            names = [child.name for child in path.iterdir()] if path.is_dir() else [""]
            if not all(name.startswith(("part-", DELTA_LOG_DIRECTORY)) for name in names):
                raise InputError(f"The target {redact_url(path)} exists, and is not a Delta table. Choose another.")

    def has_owner_marker(self) -> bool:
        return self._table is not None and self._table.transaction_version(OWNER_MARKER) is not None

    def list_commits(self) -> Iterator[Commit]:
        for commit in self._table.history() if self._table else ():
            if not commit.get("operation", "").startswith(_METADATA_OPERATIONS):
                yield Commit(commit["version"], commit.get(RECEIPT_PROPERTY))

    def get_storage_type(self, data_type: pa.DataType) -> pa.DataType:
        return {pa.time64("us"): pa.string(), pa.uuid(): pa.binary()}.get(data_type, data_type)

    def supports_widening(self, is_whole_table: bool) -> bool:
        return is_whole_table  # deltalake changes a type only by replacing the schema and every file

    def read_batches(self, row_filter: RowFilter, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        if self._table is None or self.schema is None:
            return
        schema = pa.schema(map(self.schema.field, names or self.schema.names))
        stream = self._table.scan(list(names) if names else None, _format_predicate(row_filter), _SESSION_CONFIG)
        for batch in pa.RecordBatchReader.from_stream(stream):
            yield pa.Table.from_batches([batch]).select(schema.names).cast(schema)

    def overwrite_rows(
        self, row_filter: RowFilter, batches: Iterable[pa.Table], schema: pa.Schema, receipt: str
    ) -> None:
        errors: list[Exception] = []

        def read_record_batches() -> Iterator[pa.RecordBatch]:
            try:
                for batch in batches:
                    yield from batch.to_batches()
            except Exception as error:  # deltalake would replace it with an exception of its own
                errors.append(error)
                raise

        options: dict[str, Any] = {"mode": "error"}
        if self._table and self.schema:
            is_append = row_filter is not None and not row_filter
            options = (
                {"mode": "append"} if is_append else {"mode": "overwrite", "predicate": _format_predicate(row_filter)}
            )
            if schema.types != self.schema.types:
                is_extended = schema.types[: len(self.schema)] == self.schema.types
                options["schema_mode"] = "merge" if is_extended else "overwrite"
        # Without retries, deltalake commits only on top of the version that was opened.
        properties = CommitProperties({RECEIPT_PROPERTY: receipt}, 0, [Transaction(OWNER_MARKER, 0)])
        try:
            write_deltalake(
                self._table or str(self._path),
                pa.RecordBatchReader.from_batches(schema, read_record_batches()),
                storage_options=self._options,
                commit_properties=properties,
                session_config=_SESSION_CONFIG,
                **options,
            )
        except Exception as error:
            if errors:
                raise errors[0] from None
            if isinstance(error, DeltaError) and self._has_newer_version():
                raise CommitConflictError from None
            if isinstance(error, CommitFailedError | DeltaProtocolError):  # these messages hold no cell value
                raise InputError(f"deltalake cannot write {redact_url(self._path)}: {error}") from None
            raise

    def _has_newer_version(self) -> bool:
        try:
            version = DeltaTable(str(self._path), storage_options=self._options).version()
        except TableNotFoundError:
            return False
        return self._table is None or version > self._table.version()


def convert_storage_options(protocol: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Return fsspec's `options` in deltalake's terms. Only S3 has different names for them."""
    if protocol not in ("s3", "s3a"):
        return {name: value for name, value in options.items() if isinstance(value, str)}
    options = {**options, **(options.get("client_kwargs") or {})}
    converted = {new: str(options[old]) for old, new in _OPTION_BY_S3FS_OPTION.items() if options.get(old)}
    return converted | ({"allow_http": "true"} if converted.get("aws_endpoint_url", "").startswith("http:") else {})


def _format_predicate(row_filter: RowFilter) -> str | None:
    return None if row_filter is None else " OR ".join(map(_format_range, row_filter)) or "false"


def _format_range(column_range: ColumnRange) -> str:
    name, start, end, includes_end = column_range
    column = '"' + name.replace('"', '""') + '"'
    return f"({column} >= {_format_literal(start)} AND {column} {'<=' if includes_end else '<'} {_format_literal(end)})"


def _format_literal(value: int | str | date) -> str:
    return str(value) if isinstance(value, int) else "'" + str(value).replace("'", "''") + "'"
