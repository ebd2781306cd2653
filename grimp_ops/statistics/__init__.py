"""Counts and probability models that detection, the model and validation share."""
