"""Arrow arrays, sharded tables, data frames, table schemas and paths."""
