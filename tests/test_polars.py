from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from grimp_ops import GrimpImputer, InputError, Spec, clean, undo
from grimp_ops.data.memory_tables import convert_like, convert_to_arrow
from tests.support.specs import write_spec

ROW_COUNT = 120
SETTINGS = {"key": ["id"], "fds": ["zip -> city, region"], "model": {"epochs": 1}}
CITIES = ["Ashford", "Elmhurst", "Oakdale"]


def build_frame():
    """Return a frame with each Polars dtype, whose `city` and `region` are null in row 0."""
    cells_by_name = {
        "zip": (["A1", "B2", "C3"], pl.String),
        "city": (CITIES, pl.Enum(["Unused", *reversed(CITIES)])),
        "region": (["north", "south", "west"], pl.Categorical),
        "small": ([1, 2, 255], pl.UInt8),
        "wide": ([2**100, 1, -1], pl.Int128),
        "ratio": ([0.1, 0.2, 0.3], pl.Float32),
        "price": ([Decimal("1.10"), Decimal("2.25"), Decimal("3.00")], pl.Decimal(9, 2)),
        "day": ([date(2026, 1, day) for day in (1, 2, 3)], pl.Date),
        "instant": ([datetime(2026, 1, day, tzinfo=UTC) for day in (1, 2, 3)], pl.Datetime("ns", "Europe/Berlin")),
        "clock": ([time(hour) for hour in (1, 2, 3)], pl.Time),
        "wait": ([timedelta(seconds=seconds) for seconds in (1, 2, 3)], pl.Duration("ms")),
        "flag": ([True, False, True], pl.Boolean),
        "bytes": ([b"a", b"\xff", b""], pl.Binary),
        "tags": ([["a"], [], ["b", "c"]], pl.List(pl.Categorical)),
        "pair": ([[1, 2], [3, 4], [5, 6]], pl.Array(pl.Int16, 2)),
        "record": ([{"a": "x"}, {"a": "y"}, {"a": None}], pl.Struct({"a": pl.String})),
        "nothing": ([None] * 3, pl.Null),
    }
    columns = [pl.Series(name, cells * (ROW_COUNT // 3), dtype) for name, (cells, dtype) in cells_by_name.items()]
    frame = pl.DataFrame(columns).with_row_index("id")
    return frame.with_columns(pl.when(pl.col("id") > 0).then(pl.col("city", "region")).name.keep())


@pytest.fixture(scope="module")
def result():
    return clean(build_frame(), **SETTINGS)


def test_clean_keeps_polars_dtypes_and_unchanged_cells(result):
    frame = build_frame()
    assert result.table.schema == frame.schema
    assert result.table.select("city", "region").row(0) == ("Ashford", "north")
    assert_frame_equal(result.table[1:], frame[1:])
    assert result.changes.filter(action="filled")["column"].to_list() == ["city", "region"]


def test_undo_restores_polars_frame(result):
    assert_frame_equal(undo(result.table, result.changes), build_frame())


def test_transform_returns_polars_frame_in_fitted_order():
    frame = build_frame().select("zip", "city", "small")
    imputer = GrimpImputer(["zip -> city"], model={"epochs": 1}).fit(frame)
    assert imputer.feature_names_in_.tolist() == frame.columns
    filled = imputer.transform(frame.select("small", "city", "zip"))
    assert filled.schema == frame.schema
    assert filled.row(0) == ("A1", "Ashford", 1)
    untyped = imputer.transform(pl.DataFrame({"zip": ["B2"], "city": [None], "small": [None]}))
    assert untyped.row(0) == ("B2", "Elmhurst", 2)


def test_convert_like_extends_enum_and_keeps_objects():
    ids = [UUID(int=1), UUID(int=2), None]
    frame = pl.DataFrame([pl.Series("size", ["S", "M", "S"], pl.Enum(["S", "M"])), pl.Series("id", ids, pl.Object)])
    assert convert_to_arrow(frame)["id"].to_pylist() == [str(ids[0]), str(ids[1]), None]
    converted = convert_like(pa.table({"size": ["S", "M", "XL"], "id": [str(ids[i]) for i in (0, 1, 0)]}), frame)
    assert converted["size"].dtype == pl.Enum(["S", "M", "XL"])
    assert converted["id"].to_list() == [ids[0], ids[1], ids[0]]


@pytest.mark.parametrize("value", [5, None, [{"a": 1}], {"a": [1]}, pl.LazyFrame({"a": [1]}), pl.Series([1])])
def test_clean_and_undo_name_accepted_types(value):
    for call in (lambda: clean(value), lambda: undo(value, value)):
        with pytest.raises(InputError, match=rf"pandas or Polars DataFrame.*its type is {type(value).__name__}"):
            call()


def test_fit_asks_to_collect_lazy_frame():
    with pytest.raises(InputError, match="collect"):
        GrimpImputer().fit(pl.LazyFrame({"a": [1]}))


def test_clean_runs_one_partition_of_spec(tmp_path):
    path = write_spec(tmp_path, partition="ordered_at", target="out/{partition}.parquet", model={"epochs": 1})
    result = clean(Spec.load(path), window="2026-01-02")
    assert set(result.table["ordered_at"].dt.day) == {2}
    assert len(pl.read_parquet(tmp_path / "out/2026-01-02.parquet")) == len(result.table)


def test_clean_does_not_publish_frame_to_target_of_other_source(tmp_path):
    spec = Spec(source=tmp_path / "in.csv", target=tmp_path / "out.csv", workdir=tmp_path / "work", **SETTINGS)
    result = clean(build_frame().select("id", "zip", "city", "region"), spec)
    assert result.changes["id"].to_list() == [0, 0]
    assert list(tmp_path.iterdir()) == []


def test_repr_html_shows_counts_and_escapes_names(result):
    result.summary.by_column["<b>"] = {"flagged": 7}
    html = result._repr_html_()
    assert f"{ROW_COUNT} rows" in html
    assert all(text in html for text in ("<th>city</th>", "<th>filled</th>", "<th>&lt;b&gt;</th>", "<td>7</td>"))
    assert "Ashford" not in html
