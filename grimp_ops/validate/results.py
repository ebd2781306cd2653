"""The results of validation, as stored in `verdict.json`. They hold counts and column names, never a cell value."""

from pydantic import BaseModel

MAX_FAILURES_IN_MESSAGE = 5  # checks; keeps an error message readable


class CheckResult(BaseModel, frozen=True, extra="forbid"):
    """The result of one check. The field names are also keys of `--json` output and of Dagster metadata."""

    name: str
    passed: bool
    built_in: bool  # false for an expectation of the user's suite
    column: str | None = None
    unexpected: int | None = None  # the number of cells or rows, for a check that counts them
    detail: str = ""


class ValidationResult(BaseModel, frozen=True, extra="forbid"):
    checks: list[CheckResult]

    @property
    def failed_checks(self) -> list[CheckResult]:
        return [check for check in self.checks if not check.passed]

    @property
    def passed(self) -> bool:
        return not self.failed_checks

    @property
    def message(self) -> str:
        if self.passed:
            return f"All {len(self.checks)} checks passed."
        details = " ".join(f"{check.name}: {check.detail}" for check in self.failed_checks[:MAX_FAILURES_IN_MESSAGE])
        return f"{len(self.failed_checks)} of {len(self.checks)} checks failed, so nothing is published. {details}"
