"""The batch gate: profiles a snapshot, and compares it with the accepted batches before any repair or training."""
