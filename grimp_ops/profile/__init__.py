"""The kind and format of each column, and the conversion between cells and numbers."""
