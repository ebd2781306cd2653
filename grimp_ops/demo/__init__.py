"""A generated orders table with known errors, for the demo, the tests and the benchmarks."""

from grimp_ops.demo.orders import FDS, KEY, Orders, generate

__all__ = ["FDS", "KEY", "Orders", "generate"]
