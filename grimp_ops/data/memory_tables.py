"""The tables that the Python functions accept: pandas and Polars frames, and Arrow tables.

Polars is imported only after the caller has imported it.
"""

import sys
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from grimp_ops.data.frames import from_frame, to_frame
from grimp_ops.errors import InputError

if TYPE_CHECKING:
    import polars as pl

type MemoryTable = pd.DataFrame | pl.DataFrame | pa.Table
type TableInput = MemoryTable | str | PathLike[str]


def is_polars_frame(value: object) -> bool:
    return "polars" in sys.modules and isinstance(value, sys.modules["polars"].DataFrame)


def is_memory_table(value: object) -> bool:
    return isinstance(value, pd.DataFrame | pa.Table) or is_polars_frame(value)


def build_table_type_error(value: object, parameter_name: str, other_types: str = "") -> InputError:
    """Return the error for an argument that is not a table. `other_types` continues the list of accepted types."""
    type_name = type(value).__name__
    hint = {"LazyFrame": " Call its collect() first.", "Series": " Call its to_frame() first."}.get(type_name, "")
    return InputError(
        f"The argument {parameter_name!r} must be a pandas or Polars DataFrame, a pyarrow Table{other_types}, "
        f"but its type is {type_name}.{hint}"
    )


def convert_to_arrow(table: MemoryTable) -> pa.Table:
    if isinstance(table, pa.Table):
        return table
    if isinstance(table, pd.DataFrame):
        return from_frame(table)
    from grimp_ops.data.polars_frames import from_polars

    return from_polars(table)


def convert_like(table: pa.Table, original: Any) -> Any:
    """Return `table` with the class and dtypes of `original`, of equal shape. For a path, return a pandas frame."""
    if isinstance(original, pa.Table):
        return table
    if isinstance(original, pd.DataFrame):
        return to_frame(table, original)
    if is_polars_frame(original):
        from grimp_ops.data.polars_frames import to_polars

        return to_polars(table, original)
    return table.to_pandas(types_mapper=_get_nullable_dtype, ignore_metadata=True)


def convert_to_class(table: pa.Table, example: Any) -> Any:
    """Return `table`, such as a ledger, in the class of `example`. For a path, return a pandas frame."""
    if is_polars_frame(example):
        from grimp_ops.data.polars_frames import to_polars

        return to_polars(table)
    return table if isinstance(example, pa.Table) else table.to_pandas()


def _get_nullable_dtype(data_type: pa.DataType) -> pd.ArrowDtype | None:
    """Return a dtype for integers and booleans, whose NumPy dtypes cannot hold a null."""
    return pd.ArrowDtype(data_type) if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type) else None
