"""Distributes independent work on the columns of one table over threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

_MIN_PARALLEL_ROW_COUNT = 5000  # heuristic: with fewer rows, NumPy seldom releases the GIL
_MAX_THREAD_COUNT = 8  # heuristic: more threads mostly wait for the GIL


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], row_count: int, max_thread_count: int = _MAX_THREAD_COUNT
) -> list[Result]:
    """Call `function` for each of `items`, in a thread pool if each call processes a large `row_count`."""
    if row_count < _MIN_PARALLEL_ROW_COUNT:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(pa.cpu_count(), max_thread_count)) as pool:
        return list(pool.map(function, items))
