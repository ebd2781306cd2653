"""Benchmarks. Run `python -m benchmarks` for the list."""
