"""Results as Markdown."""

import math
from collections.abc import Iterable, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print `rows` as they are produced. Floats get three decimals, and None and NaN are blank."""
    if title:
        print(f"### {title}\n")
    _print_row(header)
    _print_row(["---"] * len(header))
    for row in rows:
        _print_row(row)
    print(flush=True)


def _print_row(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(_format_cell, cells))} |", flush=True)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.3f}"
    if type(cell) is int:
        return f"{cell:,}"
    return "" if cell is None else str(cell).replace("|", "\\|")
