"""SQL databases as sources and destinations."""
