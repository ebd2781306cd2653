"""Decisions, in which people state the true values of cells, and hand edits in the target."""
