"""The `grimp-ops` command."""

from grimp_ops.cli.commands import main

__all__ = ["main"]
