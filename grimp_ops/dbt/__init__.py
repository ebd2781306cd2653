"""Specs from a dbt manifest, and dbt sources from a spec. dbt itself is not imported."""
