"""Learns from decisions as labels, so that similar cells follow them, and selects the rows to label."""
