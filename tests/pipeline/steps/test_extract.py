"""Invalid and unusual input, which the first steps report before any training."""

from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grimp_ops.errors import InputError
from grimp_ops.pipeline import Run, run_all, run_step
from grimp_ops.pipeline.steps import extract
from grimp_ops.spec import Spec
from grimp_ops.spec.partitions import Window

TABLE = pa.table({"id": ["a", "b", "c"], "town": ["Oslo", "Bern", None]})


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(TABLE, "in.parquet")
    pq.write_table(TABLE, "out.parquet")


def read_user_files():
    return {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and ".grimp" not in p.parts}


def get_error_message(window=None, **keys):
    """Return the message, after asserting that nothing was trained or overwritten."""
    before = read_user_files()
    with pytest.raises(InputError) as error:
        run_all(Run(Spec(**{"source": "in.parquet", "target": "out.parquet"} | keys), window=window))
    assert read_user_files() == before
    assert not list(Path().glob(".grimp/*/train"))
    return str(error.value)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"source": "absent.csv"}, "absent.csv"),
        ({"source": None}, "needs a 'source'"),
        ({"source": "postgresql://user:secret@127.0.0.1/db"}, "A database is written as"),
        ({"fds": ["id -> twon"]}, "Did you mean 'town'"),
        ({"key": "ID"}, "Did you mean 'id'"),
        ({"expectations": "absent.json"}, "absent.json"),
        ({"target": "out.docx"}, "docx"),
        ({"target": "in.parquet/out.csv", "source": "out.parquet"}, "is not a directory"),
        ({"target": "out-{partition}.csv"}, "needs a partition"),
    ],
)
def test_extract_refuses_invalid_spec(keys, expected):
    assert expected in get_error_message(**keys)


@pytest.mark.parametrize(
    "target", ["in.parquet", "sub/../in.parquet", "soft.parquet", "hard.parquet", "here/in.parquet"]
)
def test_extract_refuses_source_as_target_under_any_name(target):
    Path("sub").mkdir()
    Path("soft.parquet").symlink_to("in.parquet")
    Path("hard.parquet").hardlink_to("in.parquet")
    Path("here").symlink_to(".")
    assert "is the source" in get_error_message(target=target)


def test_extract_refuses_source_as_ledger():
    pq.write_table(TABLE, "out.changes.parquet")
    assert "ledger" in get_error_message(source="out.changes.parquet")


def test_extract_refuses_writes_into_source_directory_or_its_links():
    Path("parts").mkdir()
    Path("parts/0.parquet").symlink_to("../out.parquet")
    assert "inside" in get_error_message(source="parts", target="parts/new/out.parquet")
    assert "inside" in get_error_message(source="parts", target="out.parquet")
    assert "inside the source directory" in get_error_message(
        source="parts", target="other.parquet", workdir="parts/work"
    )


def test_extract_refuses_directory_as_target():
    Path("taken.csv").mkdir()
    assert "is a directory" in get_error_message(target="taken.csv")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["secret1", None, "secret2", None], "null in 2 row(s): 1, 3"),
        ([1.0, 2.0, float("nan"), 3.0], "null in 1 row(s): 2"),
        (["secret1", "secret2", "secret3", "secret1"], "rows 0 and 3"),
        ([1, 2, 2, 3], "rows 1 and 2"),
    ],
)
def test_check_key_names_rows_across_shards_and_no_value(ids, expected):
    pq.write_table(pa.table({"id": ids, "n": [1, 2, 3, 4]}), "in.parquet")
    message = get_error_message(key="id", shard_rows=2)
    assert expected in message and "secret" not in message
    assert not list(Path().rglob("manifest.json"))


def test_check_key_compares_composite_key_and_skips_null_rows():
    pq.write_table(pa.table({"a": [1, None, 1, None], "position": ["x", None, "y", None]}), "in.parquet")
    assert run_step(Run(Spec(source="in.parquet", key=["a", "position"])), "extract").rows == 4
    assert "rows 0 and 2" in get_error_message(key="a")


def test_extract_requires_partition_placeholder_in_target():
    assert "{partition}" in get_error_message(window=Window.parse("2026-01-01"), partition="town")


def test_publish_writes_partition_directory_that_reads_as_one_table():
    table = TABLE.append_column("day", pa.array([date(2026, 1, day) for day in (1, 1, 2)]))
    pq.write_table(table, "in.parquet")
    spec = Spec(source="in.parquet", target="days/{partition}.parquet", partition="day")
    for day in ("2026-01-01", "2026-01-02"):
        result = run_all(Run(spec, window=Window.parse(day)))
    assert pq.read_table("days") == table
    assert result.changes.endswith("days/_changes/2026-01-02.parquet")


def test_publish_refuses_empty_source_unless_allowed():
    pq.write_table(TABLE.slice(0, 0), "in.parquet")
    spec = Spec(source="in.parquet", target="out.parquet")
    with pytest.raises(InputError, match="allow_empty"):
        run_all(Run(spec))
    assert pq.read_table("out.parquet") == TABLE
    run_all(Run(spec.replace(publish={"allow_empty": True})))
    assert pq.read_table("out.parquet") == TABLE.slice(0, 0)


def test_extract_notes_all_null_column():
    pq.write_table(TABLE.append_column("void", pa.nulls(3, pa.string())), "in.parquet")
    (note,) = run_step(Run(Spec(source="in.parquet")), "extract").notes
    assert "'void'" in note


def test_detect_notes_declared_fd_that_does_not_hold():
    rows = range(300)
    pq.write_table(pa.table({"a": [f"a{n % 5}" for n in rows], "b": [f"b{n % 7}" for n in rows]}), "in.parquet")
    run = Run(Spec(source="in.parquet", fds=["a -> b"]))
    run_step(run, "extract")
    (note,) = run_step(run, "detect").notes
    assert "'a -> b' does not hold" in note


def test_split_into_shards_limits_bytes(monkeypatch):
    monkeypatch.setattr(extract, "_MAX_SHARD_BYTES", 1000)
    table = pa.table({"text": ["x" * 96] * 25 + ["y" * 5000]})
    shards = list(extract.split_into_shards([table[:25], table[25:]], max_row_count=100))
    assert pa.concat_tables(shards) == table
    assert max(map(len, shards)) == 10
