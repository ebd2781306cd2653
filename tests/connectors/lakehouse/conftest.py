"""Each table format behind one test interface, which uses the format's own library."""

from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog import load_catalog

from tests.support.s3 import KEY, SECRET


class DeltaTables:
    def __init__(self, directory, s3=None):
        self.root = s3.create_bucket() if s3 else str(directory)
        self.spec_keys = {"workdir": directory / "work", "storage_options": s3.storage_options if s3 else {}}
        self._options = s3 and {
            "aws_access_key_id": KEY,
            "aws_secret_access_key": SECRET,
            "aws_endpoint_url": s3.endpoint,
            "aws_region": "us-east-1",
            "allow_http": "true",
        }

    def get_endpoint(self, name):
        return {"delta": f"{self.root}/{name}"}

    def get_source(self, name):
        return f"{self.root}/{name}"

    def load_table(self, name):
        return DeltaTable(f"{self.root}/{name}", storage_options=self._options)

    def append_rows(self, name, rows):
        write_deltalake(f"{self.root}/{name}", rows, mode="append", schema_mode="merge", storage_options=self._options)

    def create_partitioned_table(self, name, schema, column):
        DeltaTable.create(f"{self.root}/{name}", schema, partition_by=[column])

    def delete_rows(self, name, condition):
        self.load_table(name).delete(condition)

    def read_rows(self, name):
        table = self.load_table(name)
        return pa.table(table.scan()).cast(pa.schema(table.schema().to_arrow()))

    def count_commits(self, name):
        return self.load_table(name).version() + 1

    def list_data_files(self, name):
        return {Path(uri.removeprefix("file://")) for uri in self.load_table(name).file_uris()}


class IcebergTables:
    def __init__(self, directory, s3=None):
        self.spec_keys = {"workdir": directory / "work"}
        self.properties = {
            "name": "lake",
            "uri": f"sqlite:///{directory}/catalog.db",
            "warehouse": s3.create_bucket() if s3 else (directory / "warehouse").as_uri(),
        }
        if s3:  # without a region, pyiceberg would ask AWS for it
            self.properties |= {"s3.endpoint": s3.endpoint, "s3.region": "us-east-1"}
            self.properties |= {"s3.access-key-id": KEY, "s3.secret-access-key": SECRET}
        self.catalog = load_catalog(**self.properties)
        self.catalog.create_namespace("shop")

    def get_endpoint(self, name):
        return {"iceberg": f"shop.{name}", "catalog": self.properties}

    get_source = get_endpoint

    def load_table(self, name):
        return self.catalog.load_table(f"shop.{name}")

    def append_rows(self, name, rows):
        table = self.catalog.create_table_if_not_exists(f"shop.{name}", rows.schema)
        with table.update_schema() as update:
            update.union_by_name(rows.schema)
        table.append(rows)

    def create_partitioned_table(self, name, schema, column):
        with self.catalog.create_table(f"shop.{name}", schema).update_spec() as update:
            update.add_field(column, "month")

    def delete_rows(self, name, condition):
        self.load_table(name).delete(condition)

    def read_rows(self, name):
        return self.load_table(name).scan().to_arrow()

    def count_commits(self, name):
        return len(self.load_table(name).snapshots())

    def list_data_files(self, name):
        return {Path(task.file.file_path.removeprefix("file://")) for task in self.load_table(name).scan().plan_files()}


@pytest.fixture(scope="session", params=[DeltaTables, IcebergTables], ids=["delta", "iceberg"])
def tables_class(request):
    return request.param


@pytest.fixture
def tables(tables_class, tmp_path):
    return tables_class(tmp_path)


@pytest.fixture
def delta_tables(tmp_path):
    return DeltaTables(tmp_path)


@pytest.fixture
def iceberg_tables(tmp_path):
    return IcebergTables(tmp_path)
