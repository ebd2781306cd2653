"""Conversion of DataFrames to Arrow tables, and back with the original index, labels and dtypes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from grimp_ops.data.arrays import replace_view_type
from grimp_ops.data.schemas import check_column_names


def from_frame(frame: pd.DataFrame) -> pa.Table:
    """Convert `frame` without its index. Labels become strings, and NaN becomes null."""
    names = [str(label) for label in frame.columns]
    check_column_names(names)
    return pa.Table.from_arrays([_to_arrow(series) for _, series in frame.items()], names)


def to_frame(table: pa.Table, original: pd.DataFrame) -> pd.DataFrame:
    """Return `table` as a DataFrame with the index, labels and dtypes of `original`, which has the same shape."""
    columns = [_from_arrow(table[str(label)], series) for label, series in original.reset_index(drop=True).items()]
    frame = pd.DataFrame(dict(enumerate(columns)), index=pd.RangeIndex(len(original)))
    frame.index, frame.columns, frame.attrs = original.index, original.columns, original.attrs
    return frame


def _to_arrow(series: pd.Series) -> pa.Array | pa.ChunkedArray:
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes = series.cat.codes.to_numpy(np.int32)  # wide enough for a repair to add a category
        categories = _to_arrow(series.cat.categories.to_series())
        if isinstance(categories, pa.ChunkedArray):
            categories = categories.combine_chunks()
        if isinstance(categories.type, pa.BaseExtensionType):  # the intervals of `pd.cut`, or periods
            categories = pa.array(series.cat.categories.astype(str), pa.string())
        indices = pa.array(codes, mask=codes < 0)
        return pa.DictionaryArray.from_arrays(indices, categories, ordered=bool(series.cat.ordered))
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    try:
        array = pa.array(series, from_pandas=True)
        return array.cast(replace_view_type(array.type))
    except pa.ArrowException, OverflowError, TypeError, UnicodeError:
        # Objects of mixed types, or of a type that Arrow lacks, are represented as text.
        texts = [str(cell).encode(errors="backslashreplace").decode() for cell in series]
        return pa.array(texts, pa.string(), mask=series.isna().to_numpy())


def _from_arrow(new: pa.ChunkedArray, original: pd.Series) -> pd.Series:
    dtype = original.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return pd.Series(pd.arrays.ArrowExtensionArray(new.cast(dtype.pyarrow_dtype)))
    if isinstance(dtype, pd.CategoricalDtype):
        return _to_categorical(new, original)
    if isinstance(dtype, pd.SparseDtype):
        return _from_arrow(new, original.sparse.to_dense()).astype(dtype)
    if isinstance(dtype, np.dtype) and dtype.kind in "Oc":
        return _to_objects(new, original)
    if hasattr(dtype, "__from_arrow__"):
        return pd.Series(dtype.__from_arrow__(new))
    if new.null_count and dtype.kind in "iub":  # these NumPy dtypes have no null: use the nullable dtype
        return _from_arrow(new, original.convert_dtypes())
    return pd.Series(new.to_numpy(), dtype=dtype)


def _to_categorical(new: pa.ChunkedArray, original: pd.Series) -> pd.Series:
    categories = _to_arrow(original).dictionary
    values = new.cast(categories.type).combine_chunks()
    distinct = values.drop_null().unique()
    new_categories = distinct.filter(pc.invert(pc.is_in(distinct, categories)))
    codes = pc.index_in(values, pa.concat_arrays([categories, new_categories])).fill_null(-1).to_numpy()
    dtype = original.cat.add_categories(new_categories.to_pylist()).dtype if len(new_categories) else original.dtype
    return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))


def _to_objects(new: pa.ChunkedArray, original: pd.Series) -> pd.Series:
    """Keep the objects of unchanged cells. A changed cell reuses an equal object of `original`, if there is one."""
    old = pa.chunked_array([_to_arrow(original)])
    if new.equals(old) or pa.types.is_nested(old.type):
        return original
    objects = original.to_numpy(object, copy=True)
    if pa.types.is_null(old.type):
        old = old.cast(new.type)
    is_unchanged = pc.coalesce(pc.equal(old, new), pc.and_(old.is_null(), new.is_null()))
    changed_indexes = np.flatnonzero(~is_unchanged.to_numpy())
    values = new.take(changed_indexes)
    equal_indexes = pc.index_in(values, old.combine_chunks(), skip_nulls=True).fill_null(-1).to_numpy()
    cells = np.fromiter(values.to_pylist(), object, len(values))
    objects[changed_indexes] = np.where(equal_indexes < 0, cells, objects[equal_indexes])
    return pd.Series(objects, dtype=original.dtype)
