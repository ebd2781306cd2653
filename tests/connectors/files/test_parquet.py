import io
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grimp_ops.connectors.files import parquet
from grimp_ops.data.arrays import to_text
from grimp_ops.errors import InputError

TABLE = pa.table(
    {
        "small": pa.array([1, None, 3, 4], pa.int8()),
        "at": pa.array([datetime(2027, 1, 1)] * 4, pa.timestamp("ns", "Asia/Tokyo")),
        "money": pa.array([Decimal("1.5")] * 4, pa.decimal128(38, 14)),
        "label": pa.array(["a", "b", None, "a"]).dictionary_encode(),
        "a.b": [[1], None, [], [2]],
    }
)


def test_write_parquet_file_keeps_types_and_ignores_shard_boundaries(read_content, write_content, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP_CELLS", 15)
    content = write_content(TABLE, name="out.parquet")
    assert write_content([TABLE.slice(0, 1), TABLE.slice(1)], name="out.parquet") == content
    table = read_content(content, "in.parquet")[0]
    assert (table.schema, table.to_pylist()) == (TABLE.schema, TABLE.to_pylist())
    assert pq.read_metadata(io.BytesIO(content)).num_row_groups == 2


def test_read_parquet_dataset_converts_string_views(read_content, write_content):
    table = read_content(
        write_content(pa.table({"x": pa.array(["a", "b"], pa.string_view())}), name="o.parquet"), "in.parquet"
    )[0]
    assert table.take([1]).to_pydict() == {"x": ["b"]}


def test_read_parquet_dataset_keeps_schema_without_rows(read_content, write_content):
    assert read_content(write_content(TABLE.slice(0, 0), name="out.parquet"), "in.parquet")[0].schema == TABLE.schema


def test_read_parquet_dataset_distinguishes_nan_from_null(read_content, write_content):
    table = pa.table({"x": [float("nan"), None, float("inf"), 1e308]})
    actual = read_content(write_content(table, name="out.parquet"), "in.parquet")[0]
    assert to_text(actual["x"]).to_pylist() == ["nan", None, "inf", "1e+308"]


def write_files(directory, parts):
    for name, columns in parts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), directory / name)


def test_read_parquet_dataset_adds_partition_columns_in_file_order(tmp_path, read_content):
    parts = {
        "zip=0123/b.parquet": {"y": ["b"], "x": [2]},
        "zip=0123/a.parquet": {"x": pa.array([1], pa.int32()), "y": [None]},
        "zip=__HIVE_DEFAULT_PARTITION__/a.parquet": {"x": [3], "y": ["c"]},
        "_temporary/c.parquet": {"x": [9], "y": ["z"]},
    }
    write_files(tmp_path / "parts", parts)
    (tmp_path / "parts/_SUCCESS").touch()
    assert read_content(name="parts")[0].to_pydict() == {
        "x": [1, 2, 3],
        "y": [None, "b", "c"],
        "zip": ["0123", "0123", None],
    }


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"a.parquet": {"x": [1]}, "b.parquet": {"x": ["1"]}}, "'x' is string in 'b.parquet'"),
        ({"a.parquet": {"x": [1]}, "b.parquet": {"x": [1], "y": [1]}}, "not all have the column 'y'"),
        (
            {"a.parquet": {"x": [2**53 + 1]}, "b.parquet": {"x": [0.5]}},
            "'x' of 'a.parquet' does not fit double",
        ),
        ({"a.parquet": {"x": [1]}, "_delta_log/0.parquet": {"x": [1]}}, "Delta"),
        ({"a.parquet": {"x": [1]}, ".hoodie/0": {"x": [1]}}, "Hudi"),
        ({"a.parquet": {"x": [1]}, "metadata/v1.metadata.json": {"x": [1]}}, "Iceberg"),
        ({"_temporary/a.parquet": {"x": [1]}}, "no Parquet file"),
    ],
)
def test_read_parquet_dataset_refuses_inconsistent_directory(parts, cause, tmp_path, read_content):
    write_files(tmp_path / "parts", parts)
    with pytest.raises(InputError, match=cause):
        read_content(name="parts")


def test_read_parquet_dataset_refuses_damaged_file(read_content, write_content):
    content = write_content(TABLE, name="out.parquet")
    for damaged in (b"", content[:-20], content[:4] + b"\xff" * 40 + content[44:]):
        with pytest.raises(InputError, match="damaged"):
            read_content(damaged, "in.parquet")


def test_read_parquet_dataset_skips_no_data_file(tmp_path, read_content):
    names = ["parts/_k=a%2Fb/a.parq", "parts/_k=a%2Fb/b.parquet.snappy", "linked/c"]
    write_files(tmp_path, {name: {"x": [index]} for index, name in enumerate(names)})
    (tmp_path / "parts/_k=c").symlink_to(tmp_path / "linked")
    (tmp_path / "parts/_k=c_$folder$").touch()
    assert read_content(name="parts")[0].to_pydict() == {"x": [0, 1, 2], "_k": ["a/b", "a/b", "c"]}
    (tmp_path / "parts/more.csv").write_text("x\n3\n")
    with pytest.raises(InputError, match=r"'more\.csv' is damaged, or is not a Parquet file"):
        read_content(name="parts")


def test_read_parquet_dataset_keeps_int96_timestamps_exact(tmp_path, read_content):
    def round_trip_int96(**columns):
        pq.write_table(pa.table(columns), tmp_path / "a.pq", use_deprecated_int96_timestamps=True, store_schema=False)
        return read_content(name="a.pq")[0]

    extremes = [datetime(9999, 12, 31), None, datetime(1, 1, 1), datetime(1969, 1, 1, microsecond=1)]
    nanoseconds = pa.array([1, None, -1, 10**18 + 1], pa.timestamp("ns"))
    assert round_trip_int96(at=extremes)["at"].to_pylist() == extremes
    assert round_trip_int96(at=[[{"end": extremes[0]}]])["at"].to_pylist() == [[{"end": extremes[0]}]]
    assert round_trip_int96(at=nanoseconds)["at"].combine_chunks() == nanoseconds
    with pytest.raises(InputError, match="INT96 column 'precise'"):
        round_trip_int96(at=extremes, precise=nanoseconds)
