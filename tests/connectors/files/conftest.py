import io

import pyarrow as pa
import pytest
from upath import UPath

from grimp_ops.connectors.files.formats import read_file, write_file
from grimp_ops.data.shards import Shards
from grimp_ops.spec.sections import FileSpec


@pytest.fixture
def read_content(tmp_path):
    """Write `content`, if given, to `name` in `tmp_path`, and return the table and the metadata read from there."""

    def read_content(content=None, name="in.csv", **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        snapshot = read_file(UPath(tmp_path / name), FileSpec(**settings))
        return pa.concat_tables(snapshot.batches), snapshot.metadata

    return read_content


@pytest.fixture
def write_content():
    def write_content(table, metadata=None, name="out.csv"):
        file = io.BytesIO()
        write_file(Shards(table if isinstance(table, list) else [table]), file, name, metadata or {})
        return file.getvalue()

    return write_content
