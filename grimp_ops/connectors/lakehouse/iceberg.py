"""An Iceberg table, through pyiceberg."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, count
from urllib.parse import urlsplit

import pyarrow as pa
from pyiceberg import expressions
from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.exceptions import (
    CommitFailedException,
    NoSuchNamespaceError,
    NoSuchTableError,
    NotInstalledError,
    TableAlreadyExistsError,
    UnauthorizedError,
)
from pyiceberg.io.pyarrow import ArrowScan, _dataframe_to_data_files, schema_to_pyarrow
from pyiceberg.table import DataScan, FileScanTask, Table, TableProperties, Transaction
from pyiceberg.table.snapshots import Operation, ancestors_of

from grimp_ops.connectors.base import DatasetId, identify_changed_paths, identify_path
from grimp_ops.connectors.lakehouse.base import (
    OWNER_MARKER,
    RECEIPT_PROPERTY,
    ColumnRange,
    Commit,
    CommitConflictError,
    RowFilter,
    build_filter_expression,
)
from grimp_ops.data.paths import resolve_path
from grimp_ops.errors import GrimpError, InputError, TransientError
from grimp_ops.spec import Spec
from grimp_ops.spec.endpoints import IcebergEndpoint


class IcebergSnapshot:
    def __init__(self, endpoint: IcebergEndpoint, spec: Spec) -> None:
        self._endpoint, self._spec = endpoint, spec
        self._catalog, self._table = _load_table(endpoint)
        self.schema: pa.Schema | None = None
        if self._table:
            schema = schema_to_pyarrow(self._table.schema(), include_field_ids=False)
            self.schema = pa.schema(field.with_type(_replace_large_type(field.type)) for field in schema)

    def list_datasets(self, is_written: bool) -> set[DatasetId]:
        datasets = {DatasetId(f"iceberg {self._endpoint.address}", self._endpoint.iceberg)}
        if self._table:
            datasets.add(DatasetId("iceberg", str(self._table.metadata.table_uuid)))
        location = self._table.location() if self._table else self._catalog.properties.get("warehouse", "")
        if urlsplit(location).scheme == "file" or location.startswith("/"):
            path = resolve_path(location, self._spec)
            if is_written or self._table:
                datasets |= identify_changed_paths(path) if is_written else {identify_path(path)}
        return datasets

    def check_writable(self) -> None:
        if self._table is None and self._catalog.properties.get("uri", "").startswith("sqlite"):
            namespace = Catalog.namespace_from(self._endpoint.iceberg)
            has_namespace = self._catalog.namespace_exists(namespace)
            has_location = has_namespace and "location" in self._catalog.load_namespace_properties(namespace)
            if not (has_location or "warehouse" in self._catalog.properties):
                raise InputError(f"The catalog needs the property 'warehouse' to create {self._endpoint.label}.")

    def has_owner_marker(self) -> bool:
        return self._table is not None and OWNER_MARKER in self._table.properties

    def list_commits(self) -> Iterator[Commit]:
        for snapshot in ancestors_of(self._table.current_snapshot(), self._table.metadata) if self._table else ():
            summary = snapshot.summary
            if summary is None or summary.operation != Operation.REPLACE:
                yield Commit(snapshot.snapshot_id, None if summary is None else summary[RECEIPT_PROPERTY])

    def get_storage_type(self, data_type: pa.DataType) -> pa.DataType:
        return pa.int32() if data_type in (pa.int8(), pa.int16()) else data_type

    def supports_widening(self, is_whole_table: bool) -> bool:
        return True

    def read_batches(self, row_filter: RowFilter, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        if self._table:
            scan = self._table.scan(_build_expression(row_filter), tuple(names or ["*"]))
            yield from self._read_files(scan, self._plan_files(scan), names)

    def overwrite_rows(
        self, row_filter: RowFilter, batches: Iterable[pa.Table], schema: pa.Schema, receipt: str
    ) -> None:
        """Write one snapshot. `Table.overwrite` would write two, and cannot stream into a partitioned table."""
        tasks, io = [], None
        if self._table and self.schema:
            tasks, io = self._plan_files(self._table.scan(_build_expression(row_filter))), self._table.io
            if row_filter:  # copy-on-write: the other rows of the replaced files are written again
                is_kept = ~build_filter_expression(row_filter, self.schema)
                old_batches = self._read_files(self._table.scan(), tasks)
                batches = chain((batch.filter(is_kept) for batch in old_batches), batches)
        try:
            with self._begin_transaction(schema) as transaction:
                io, file_numbers = io or transaction._table.io, count()
                if not self.has_owner_marker():
                    transaction.set_properties({OWNER_MARKER: "true"})
                with transaction.update_snapshot({RECEIPT_PROPERTY: receipt}).overwrite() as update:
                    for task in tasks:
                        update.delete_data_file(task.file)
                    for batch in filter(len, batches):
                        metadata, write_id = transaction.table_metadata, update.commit_uuid
                        for data_file in _dataframe_to_data_files(metadata, batch, io, write_id, file_numbers):
                            update.append_data_file(data_file)
        except CommitFailedException, TableAlreadyExistsError:
            raise CommitConflictError from None

    def _begin_transaction(self, schema: pa.Schema) -> Transaction:
        # Without retries, pyiceberg commits only on top of the version that was opened. The setting is not stored.
        no_retries = {TableProperties.COMMIT_NUM_RETRIES: "0"}
        if self._table is None:
            self._catalog.create_namespace_if_not_exists(Catalog.namespace_from(self._endpoint.iceberg))
            transaction: Transaction = self._catalog.create_table_transaction(self._endpoint.iceberg, schema)
        else:
            transaction = self._table.transaction()
        table = transaction._table
        table.metadata = table.metadata.model_copy(update={"properties": table.metadata.properties | no_retries})
        if self.schema and schema.types != self.schema.types:
            with transaction.update_schema() as update:
                update.union_by_name(schema)
        return transaction

    def _plan_files(self, scan: DataScan) -> list[FileScanTask]:
        try:
            return list(scan.plan_files())
        except (ValueError, NotImplementedError) as error:
            if "equality deletes" not in str(error):
                raise
            raise InputError(
                f"{self._endpoint.label} has equality deletes, which pyiceberg cannot apply. Compact the table first."
            ) from None

    def _read_files(
        self, scan: DataScan, tasks: Iterable[FileScanTask], names: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Read one file at a time, because `to_arrow_batch_reader` loads all files ahead of its consumer."""
        assert self.schema
        schema = pa.schema(map(self.schema.field, names or self.schema.names))
        reader = ArrowScan(scan.table_metadata, scan.io, scan.projection(), scan.row_filter)
        for task in tasks:
            for batch in reader.to_record_batches([task]):
                yield pa.Table.from_batches([batch]).select(schema.names).cast(schema)


def _load_table(endpoint: IcebergEndpoint) -> tuple[Catalog, Table | None]:
    """The errors omit pyiceberg's message, which may quote the catalog's properties."""
    properties = endpoint.build_properties()
    try:
        catalog = load_catalog(**properties)
        try:
            return catalog, catalog.load_table(endpoint.iceberg)
        except NoSuchTableError, NoSuchNamespaceError:
            return catalog, None
    except NotInstalledError as error:
        raise InputError(f"The catalog of {endpoint.label} needs a library. {error}") from None
    except ValueError:
        raise InputError(
            f"The 'catalog' of {endpoint.label} is not a valid set of pyiceberg properties. Check 'type' and 'uri'."
        ) from None
    except Exception as error:
        error_type = GrimpError if isinstance(error, UnauthorizedError | PermissionError) else TransientError
        raise error_type(f"Cannot load {endpoint.label}: {type(error).__name__}. Check its 'catalog'.") from None


def _replace_large_type(data_type: pa.DataType) -> pa.DataType:
    return {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(data_type, data_type)


def _build_expression(row_filter: RowFilter) -> expressions.BooleanExpression:
    if row_filter is None:
        return expressions.AlwaysTrue()
    no_rows: expressions.BooleanExpression = expressions.AlwaysFalse()
    return reduce(expressions.Or, map(_build_range_expression, row_filter), no_rows)


def _build_range_expression(column_range: ColumnRange) -> expressions.BooleanExpression:
    name, start, end, includes_end = column_range
    compare_end = expressions.LessThanOrEqual if includes_end else expressions.LessThan
    # mypy reads the signatures of pyiceberg's pydantic fields, not those of its constructors.
    return expressions.And(expressions.GreaterThanOrEqual(name, start), compare_end(name, end))  # type: ignore[call-arg, arg-type]
