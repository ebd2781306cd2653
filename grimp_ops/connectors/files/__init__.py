"""CSV, TSV, Parquet and xlsx files, on disk or at an fsspec URL."""
