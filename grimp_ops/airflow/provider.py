"""The metadata for the `apache_airflow_provider` entry point."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "grimp-ops",
        "name": "grimp-ops",
        "description": "Detects errors, imputes missing values, validates and publishes a table.",
        "operators": [{"integration-name": "grimp-ops", "python-modules": ["grimp_ops.airflow.operators"]}],
        "extra-links": ["grimp_ops.airflow.links.ReportLink"],
    }
