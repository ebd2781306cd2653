"""Validates a cleaned table. Great Expectations is imported only for declared column rules and for a suite."""

from grimp_ops.validate.checks import check_suite, describe_checks, validate_table
from grimp_ops.validate.results import CheckResult, ValidationResult

__all__ = ["CheckResult", "ValidationResult", "check_suite", "describe_checks", "validate_table"]
