"""Candidate context columns from a table's own order: its serial key, and the rows before and after each row.

A row's own cell is never read. The neighbors are found by row index, so shard boundaries have no effect.
"""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from grimp_ops.data.arrays import IntArray, compute_null_mask, decode_array, is_text_type
from grimp_ops.data.shards import Shards
from grimp_ops.links.keys import take_rows
from grimp_ops.links.messages import ContextColumn, Message, build_number_column
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import Spec

_SERIAL_BYTE_COUNT = 6  # a float64 holds such an integer exactly
_MAX_NEIGHBOR_DISTANCE = 6  # rows; heuristic


def collect_order_context(
    shards: Shards,
    spec: Spec,
    profiles: Mapping[str, ColumnProfile],
    row_indexes: IntArray,
    labels: Collection[str] | None = None,
) -> Message:
    """Return the columns `labels`, by default all, for the ascending `row_indexes`. A partitioned table has none."""
    message = Message({}, {})
    label_by_name = {name: get_order_label(profile, spec) for name, profile in profiles.items()}
    names = [n for n, label in label_by_name.items() if label not in profiles and (labels is None or label in labels)]
    if spec.partition or not names:
        return message
    offsets = np.arange(-_MAX_NEIGHBOR_DISTANCE, _MAX_NEIGHBOR_DISTANCE + 1)
    read_indexes = np.unique((row_indexes[:, None] + offsets).clip(0, shards.num_rows - 1))
    rows = shards.take_rows(read_indexes, names)
    for name in names:
        label, profile, cells = label_by_name[name], profiles[name], decode_array(rows[name])
        if spec.key == (name,):  # the model ignores the key, but rows with close serial keys are often related
            if pa.types.is_integer(cells.type) or is_text_type(cells.type):
                serials = _convert_to_serial(cells.take(np.searchsorted(read_indexes, row_indexes)))
                message.arrays[label], message.columns[label] = serials, build_number_column(label)
        elif profile.is_continuous:
            numbers = profile.to_numbers(cells)
            neighbors, distances = _find_neighbors(read_indexes, np.isfinite(numbers), row_indexes)
            with np.errstate(invalid="ignore"):
                means = (np.where(neighbors >= 0, numbers[neighbors], 0) / distances).sum(0) / (1 / distances).sum(0)
            message.arrays[label], message.columns[label] = (
                pa.array(means, from_pandas=True),
                build_number_column(label),
            )
        else:
            neighbors, distances = _find_neighbors(read_indexes, ~compute_null_mask(cells), row_indexes)
            message.arrays[label] = take_rows(cells, np.where(distances[0] <= distances[1], *neighbors))
            message.columns[label] = ContextColumn(profile, filled_name=name)
    return message


def get_order_label(profile: ColumnProfile, spec: Spec) -> str:
    function = "serial" if spec.key == (profile.name,) else "interpolated" if profile.is_continuous else "adjacent"
    return f"{function}({profile.name})"


def _find_neighbors(read_indexes: IntArray, is_known: np.ndarray, row_indexes: IntArray) -> tuple[IntArray, np.ndarray]:
    """Return the nearest known cell before and after each row: its index in `read_indexes` or -1, and its distance."""
    known = np.flatnonzero(is_known)
    before = np.searchsorted(read_indexes[known], row_indexes) - 1
    after = np.searchsorted(read_indexes[known], row_indexes, "right")
    neighbors = np.append(known, -1)[np.stack([before, after])]
    distances = np.abs(read_indexes[neighbors] - row_indexes)
    is_near = (neighbors >= 0) & (distances <= _MAX_NEIGHBOR_DISTANCE)
    return np.where(is_near, neighbors, -1), np.where(is_near, distances, np.inf)


def _convert_to_serial(keys: pa.Array) -> pa.Array:
    """Return integers in the order of `keys`. Texts are ordered by their first bytes."""
    if not is_text_type(keys.type):
        return keys
    prefixes = (
        None if key is None else key.encode()[:_SERIAL_BYTE_COUNT].ljust(_SERIAL_BYTE_COUNT) for key in keys.to_pylist()
    )
    return pa.array([prefix and int.from_bytes(prefix) for prefix in prefixes], pa.int64())
