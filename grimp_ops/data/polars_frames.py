"""Conversion of Polars frames to Arrow tables, and back with the original dtypes."""

import polars as pl
import pyarrow as pa

from grimp_ops.data.schemas import check_column_names

_TEXT_DTYPES = (pl.Int128, pl.UInt128)  # Arrow lacks them, so they are cleaned as text
_CATEGORY_TYPE = pa.dictionary(pa.int32(), pa.large_string())  # wide enough for a repair to add a category


def from_polars(frame: pl.DataFrame) -> pa.Table:
    check_column_names(frame.columns)
    return pa.Table.from_arrays(list(map(_to_arrow, frame.iter_columns())), frame.columns)


def to_polars(table: pa.Table, original: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return `table` as a frame. If it has the shape of `original`, pass that to keep its dtypes."""
    if original is None:
        return pl.DataFrame(table)
    return pl.DataFrame({series.name: _from_arrow(table[series.name], series) for series in original.iter_columns()})


def _to_arrow(series: pl.Series) -> pa.Array:
    if series.dtype == pl.Object:  # Polars exports the addresses of the objects
        return pa.array([None if cell is None else str(cell) for cell in series], pa.large_string())
    if isinstance(series.dtype, _TEXT_DTYPES):
        series = series.cast(pl.String)
    array = series.to_arrow(compat_level=pl.CompatLevel.oldest())  # without view types
    return array.cast(_CATEGORY_TYPE) if pa.types.is_dictionary(array.type) else array


def _from_arrow(cells: pa.ChunkedArray, original: pl.Series) -> pl.Series:
    dtype = original.dtype
    if dtype.is_nested():  # never cleaned
        return original
    if dtype == pl.Object:
        # A changed cell reuses an object of `original` with the same text, if there is one.
        old_texts, objects = _to_arrow(original).to_pylist(), original.to_list()
        object_by_text = dict(zip(old_texts, objects, strict=True))
        rows = zip(cells.to_pylist(), old_texts, objects, strict=True)
        return pl.Series([cell if new == old else object_by_text.get(new, new) for new, old, cell in rows], dtype=dtype)
    series = pl.Series(cells.cast(pa.large_string()) if pa.types.is_dictionary(cells.type) else cells)
    if isinstance(dtype, pl.Enum):
        dtype = pl.Enum(pl.concat([dtype.categories, series.drop_nulls()]).unique(maintain_order=True))
    return series if dtype == pl.Null else series.cast(dtype)
