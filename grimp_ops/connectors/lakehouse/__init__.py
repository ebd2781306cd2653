"""Delta Lake and Iceberg tables as sources and destinations."""
