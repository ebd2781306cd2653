"""State that persists between runs."""
