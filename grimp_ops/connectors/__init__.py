"""Sources and destinations: files and databases as Arrow tables."""
