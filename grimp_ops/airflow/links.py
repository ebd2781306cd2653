"""The link from a task instance's page to the run's report."""

from typing import Any
from urllib.parse import quote

from airflow.sdk import BaseOperatorLink, conf


class ReportLink(BaseOperatorLink):
    name = "Cleaning report"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        """Return the report's URL. Airflow calls this on the worker after the task, and stores it in XCom."""
        from grimp_ops.airflow.plugin import REPORTS_PATH

        if not (operator.store and operator.relative_report_path):
            return ""
        base_url = (conf.get("api", "base_url", fallback="") or "").rstrip("/")
        return base_url + quote(f"{REPORTS_PATH}/{ti_key.dag_id}/{ti_key.task_id}/{operator.relative_report_path}")
