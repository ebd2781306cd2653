"""Immutable artifacts, atomic writes, versioned records and their migrations."""
