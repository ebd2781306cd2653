"""Renders a run as one self-contained HTML page."""

from grimp_ops.report.page import ReportInput, StepStatus, render_report

__all__ = ["ReportInput", "StepStatus", "render_report"]
