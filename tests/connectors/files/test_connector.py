"""File sources and targets, on disk and on S3."""

import csv
import gzip
import io
from datetime import date, timedelta

import pyarrow as pa
import pytest
from upath import UPath

import grimp_ops
from grimp_ops.connectors.base import create_source
from grimp_ops.errors import InputError, TransientError
from grimp_ops.pipeline import Run, run_all, run_step
from grimp_ops.spec import Spec

TOWNS = [("01067", "Dresden", 1204.5), ("50667", "Köln", 87.25), ("80331", "München", 9.0)]
NULL_COLUMN_BY_ROW = {4: 2, 11: 3, 18: 1, 25: 4}


def build_rows(format_fee, format_date, null_cells=()):
    rows = [["id", "zip", "city", "fee", "opened"]]
    for row in range(60):
        zip, city, fee = TOWNS[row % 3]
        rows.append([row, zip, city, format_fee(fee), format_date(date(2026, 1, 3) + timedelta(20 * (row % 3)))])
        if row in null_cells:
            rows[-1][null_cells[row]] = ""
    return rows


def format_csv(rows, title="", **options):
    text = io.StringIO(title, newline="")
    text.seek(len(title))
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def build_german_csv(null_cells=()):
    rows = build_rows(lambda fee: f"{fee:_.2f} €".replace(".", ",").replace("_", "."), "{:%d.%m.%Y}".format, null_cells)
    rows.insert(30, [""] * 5)
    return format_csv(rows, "Gebühren;;;;\r\n;;;;\r\n", delimiter=";").encode("cp1252")


def build_american_csv(null_cells=()):
    rows = build_rows("${:,.2f}".format, lambda day: f"{day.month}/{day.day}/{day.year}", null_cells)
    return format_csv(rows, delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16")


def build_plain_csv(null_cells=()):
    return format_csv(build_rows(str, str, null_cells), lineterminator="\n").encode()


@pytest.mark.parametrize(
    ("build_csv", "name"), [(build_plain_csv, "a.csv.gz"), (build_german_csv, "a.csv"), (build_american_csv, "a.txt")]
)
def test_run_all_fills_nulls_in_source_dialect(build_csv, name, tmp_path):
    compress_bytes, decompress_bytes = (gzip.compress, gzip.decompress) if name.endswith(".gz") else (bytes, bytes)
    source, target = tmp_path / name, tmp_path / f"cleaned-{name}"
    source.write_bytes(compress_bytes(build_csv(NULL_COLUMN_BY_ROW)))
    fds = ["zip -> city, fee, opened", "city -> zip"]
    run_all(
        Run(
            Spec(
                source=source,
                target=target,
                workdir=tmp_path / "work",
                key="id",
                fds=fds,
                file={"encoding": "cp1252"} if name == "a.csv" else {},
            )
        )
    )
    assert decompress_bytes(target.read_bytes()) == build_csv()


def test_open_snapshot_detects_concurrent_writer(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with (
        pytest.raises(TransientError, match="changed"),
        create_source(Spec(source=tmp_path / "a.csv")).open_snapshot(None),
    ):
        (tmp_path / "a.csv").write_text("a\n1\n2\n")


@pytest.fixture
def bucket(s3):
    bucket = UPath(s3.create_bucket(), **s3.storage_options)
    (bucket / "a.csv").write_bytes(b"x,k\n1,a\n")
    return bucket


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "parts", "parts/"])
def test_open_snapshot_reads_from_s3(name, bucket, s3, write_content):
    (bucket / "a.csv.gz").write_bytes(gzip.compress((bucket / "a.csv").read_bytes()))
    (bucket / "parts/k=a/0.parquet").write_bytes(write_content(pa.table({"x": ["1"]}), name="0.parquet"))
    (bucket / "parts/k=a_$folder$").write_bytes(b"")
    spec = Spec(source=f"s3://{bucket.path.strip('/')}/{name}", storage_options=s3.storage_options)
    with create_source(spec).open_snapshot(None) as snapshot:
        assert pa.concat_tables(snapshot.batches).to_pydict() == {"x": ["1"], "k": ["a"]}


@pytest.mark.parametrize(
    ("setting", "url", "message"),
    [
        ("target", "s3://{}/a.csv", "is the source"),
        ("target", "s3a://{}/a.csv", "is the source"),
        ("target", "s3://absent-bucket/out.csv", "bucket.*does not exist"),
        ("workdir", "s3://absent-bucket/work", "bucket.*does not exist"),
    ],
)
def test_extract_refuses_invalid_s3_location(setting, url, message, bucket, s3, tmp_path):
    spec = Spec(
        source=str(bucket / "a.csv"),
        storage_options=s3.storage_options | {"skip_instance_cache": True},
        **{"workdir": tmp_path, setting: url.format(bucket.path.strip("/"))},
    )
    with pytest.raises(InputError, match=message):
        run_step(Run(spec), "extract")


def test_undo_reads_file_with_declared_encoding(tmp_path):
    source, target, settings = tmp_path / "a.csv", tmp_path / "out.csv", {"encoding": "cp1252"}
    source.write_bytes(build_german_csv({4: 2}))
    result = run_all(Run(Spec(source=source, target=target, workdir=tmp_path, fds=["zip -> city"], file=settings)))
    assert result.counts["filled"] == 1
    assert grimp_ops.undo(target, result.changes, file=settings)["city"].isna().tolist()[3:6] == [False, True, False]
