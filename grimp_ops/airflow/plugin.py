"""Mounts the report server in Airflow's API server, because task links must be HTTP URLs."""

from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin

REPORTS_PATH = "/grimp-ops/reports"


async def _serve_reports(*asgi_arguments: Any) -> None:
    # Every task loads the plugins, but only the API server needs this slow import.
    from grimp_ops.airflow.report_server import app

    await app(*asgi_arguments)


class ReportPlugin(AirflowPlugin):
    name = "grimp_ops"
    fastapi_apps = [{"name": "Reports", "app": _serve_reports, "url_prefix": REPORTS_PATH}]  # noqa: RUF012
