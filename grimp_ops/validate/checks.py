"""Lists the checks of a spec, and runs them. A pipeline definition imports this module, so it loads no Arrow."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from grimp_ops.lazy_imports import disable_garbage_collection
from grimp_ops.spec import FD, Spec
from grimp_ops.spec.sections import GatesSpec
from grimp_ops.validate.results import CheckResult, ValidationResult
from grimp_ops.validate.suite_file import build_suite_error, list_core_types, read_suite

if TYPE_CHECKING:
    from grimp_ops.data.shards import Shards
    from grimp_ops.profile.column import ColumnProfile

logger = logging.getLogger(__name__)

# Cells; heuristic. Unless gates.max_changed is below its default, a smaller table counts as having this many, so
# that one repair in three cells passes.
MIN_GATE_CELL_COUNT = 20
MAX_COLUMNS_IN_DETAIL = 3  # keeps a check's detail to one line
SQL_ONLY_TYPE_SUBSTRINGS = ("like_pattern", "query_results", "unexpected_rows", "other_table")
DESCRIPTION_BY_CHECK_NAME = {
    "same_rows": "The rows and the columns are the source's.",
    "same_keys": "No key has changed.",
    "other_cells_unchanged": "Every cell outside the ledger equals the source's.",
    "declared_rules_hold": "No cell violates a rule of the spec's columns.",
    "fds_not_worse": "No FD has more violations than in the source.",
    "share_changed": "At most gates.max_changed of the observed cells changed.",
    "model_quality": "The held-out quality is at least gates.min_quality.",
}
BATCH_CHECK_NAME = "batch"
_NAME_PREFIX = "source__"  # the same expectation may be in both suites


class CheckMetric(NamedTuple):
    """A built-in check passes when `value` is at most `limit`. An integer `value` is a count of cells or rows."""

    value: float
    detail: str
    limit: float = 0
    column_name: str | None = None

    def build_result(self, name: str) -> CheckResult:
        return CheckResult(
            name=name,
            passed=self.value <= self.limit,
            built_in=True,
            column=self.column_name,
            unexpected=self.value if isinstance(self.value, int) else None,
            detail=self.detail,
        )


def describe_checks(spec: Spec) -> dict[str, str]:
    """Return each check's description by its name. An orchestrator declares its checks from this, before any run."""
    suite = read_suite(spec)
    suite_descriptions = [f"The suite's {expectation.type}." for expectation in suite.expectations]
    return _describe_built_in_checks(spec) | dict(zip(suite.build_check_names(), suite_descriptions, strict=True))


def check_suite(spec: Spec, *, check_arguments: bool = False) -> None:
    """Raise InputError for a missing or invalid suite. `check_arguments` imports Great Expectations."""
    suite = read_suite(spec)
    for expectation in suite.expectations:
        if any(substring in expectation.type for substring in SQL_ONLY_TYPE_SUBSTRINGS):
            raise build_suite_error(spec, f"{expectation.type} runs only on a SQL database, not on the cleaned rows.")
    if any(check_arguments or expectation.type not in list_core_types() for expectation in suite.expectations):
        _import_suite_runner().resolve_expectations(suite, spec)


def validate_table(
    source: Shards,
    cleaned: Shards,
    ledger: Shards,
    columns: Sequence[ColumnProfile],
    fds: Sequence[FD],
    spec: Spec,
    quality: float | None,
) -> ValidationResult:
    """Run the built-in checks and the user's suite. A failed check is a result, not an exception.

    `source`, `cleaned` and `ledger` have the same shard boundaries. `fds` are those that hold in the source, and
    `quality` is the model's held-out quality.
    """
    metrics = {"same_rows": _compare_shapes(source, cleaned), "model_quality": _compare_quality(quality, spec.gates)}
    if not metrics["same_rows"].value:
        metrics |= _compute_cell_metrics(source, cleaned, ledger, columns, fds, spec)
    skipped = CheckMetric(1, "Not checked, because same_rows failed.")
    checks = [metrics.get(name, skipped).build_result(name) for name in _describe_built_in_checks(spec)]
    if spec.expectations:
        checks += _import_suite_runner().run_suite(cleaned, columns, spec)
    result = ValidationResult(checks=checks)
    for check in result.failed_checks:
        logger.info("Check %s failed: %s", check.name, check.detail)
    return result


def _describe_built_in_checks(spec: Spec) -> dict[str, str]:
    is_enabled = {"same_keys": bool(spec.key), "model_quality": spec.gates.min_quality is not None}
    return {name: description for name, description in DESCRIPTION_BY_CHECK_NAME.items() if is_enabled.get(name, True)}


def _import_suite_runner() -> ModuleType:
    with disable_garbage_collection():
        from grimp_ops.validate import suite_runner
    return suite_runner


def _compute_cell_metrics(
    source: Shards, cleaned: Shards, ledger: Shards, columns: Sequence[ColumnProfile], fds: Sequence[FD], spec: Spec
) -> dict[str, CheckMetric]:
    """Compute the metrics of all checks on cells, in one pass over the shards."""
    from grimp_ops.data.shards import connect_duckdb, iterate_in_threads
    from grimp_ops.validate.invariants import FDViolationCounter, read_shard_diff

    def count_cells(index: int) -> list[dict[str, int]]:
        diff, violations = read_shard_diff(source, cleaned, ledger, index), {}
        for column in columns:
            if len(cells := diff.select_cells_under_rules(column, spec)):
                rules = spec.get_column_spec(column.name)
                violations[column.name] = _import_suite_runner().count_rule_violations(cells, column, rules)
        fd_counter.add_shard(diff)
        return [
            {name: diff.count_changes(name) for name in spec.key},
            {name: diff.count_unlisted_changes(name) for name in source.schema.names},
            violations,
            {"overwritten": diff.overwritten_count, "observed": diff.observed_count},
        ]

    key_changes, unlisted_changes, rule_violations, cell_counts = totals = [Counter[str]() for _ in range(4)]
    with connect_duckdb() as connection:
        fd_counter = FDViolationCounter(fds, columns, spec, source.num_rows, connection)
        for shard_counts in iterate_in_threads(count_cells, range(len(source))):
            for total, counts in zip(totals, shard_counts, strict=True):
                total.update(counts)
        fd_metric = _summarize_fd_regressions(fd_counter.find_regressions(), len(fd_counter.checked_fds))
    return {
        "same_keys": _summarize_counts(key_changes, "key cells differ from the source's"),
        "other_cells_unchanged": _summarize_counts(unlisted_changes, "cells changed without a change in the ledger"),
        "declared_rules_hold": _summarize_counts(rule_violations, "cells violate a declared rule"),
        "fds_not_worse": fd_metric,
        "share_changed": _compare_changed_fraction(cell_counts["overwritten"], cell_counts["observed"], spec.gates),
    }


def _compare_shapes(source: Shards, cleaned: Shards) -> CheckMetric:
    if source.schema.names != cleaned.schema.names:
        return CheckMetric(1, "The column names, or their order, differ from the source's.")
    difference = max(abs(source.num_rows - cleaned.num_rows), int(source.row_offsets != cleaned.row_offsets))
    return CheckMetric(difference, f"The source has {source.num_rows:,} rows, and the output has {cleaned.num_rows:,}.")


def _summarize_counts(count_by_column: Counter[str], description: str) -> CheckMetric:
    largest_counts = (+count_by_column).most_common(MAX_COLUMNS_IN_DETAIL)
    if not largest_counts:
        return CheckMetric(0, f"No {description}.")
    total = count_by_column.total()
    breakdown = ", ".join(f"{count:,} in {name!r}" for name, count in largest_counts)
    return CheckMetric(total, f"{total:,} {description} ({breakdown}).", column_name=largest_counts[0][0])


def _summarize_fd_regressions(regressions: Sequence[tuple[FD, int]], fd_count: int) -> CheckMetric:
    if not regressions:
        return CheckMetric(0, f"Of {fd_count} FDs, none has more violations than in the source.")
    detail = " ".join(f"{count:,} more cells violate '{fd}' than in the source." for fd, count in regressions)
    return CheckMetric(sum(count for _, count in regressions), detail, column_name=regressions[0][0].right)


def _compare_changed_fraction(overwritten_count: int, observed_count: int, gates: GatesSpec) -> CheckMetric:
    is_strict = gates.max_changed < GatesSpec().max_changed
    cell_count = observed_count if is_strict else max(observed_count, MIN_GATE_CELL_COUNT)
    detail = (
        f"{overwritten_count:,} of {observed_count:,} observed cells changed "
        f"({overwritten_count / max(observed_count, 1):.2%}); gates.max_changed is {gates.max_changed:g}."
    )
    return CheckMetric(overwritten_count, detail, limit=gates.max_changed * cell_count)


def _compare_quality(quality: float | None, gates: GatesSpec) -> CheckMetric:
    if quality is None or math.isnan(quality):
        return CheckMetric(1, "The model has no held-out quality to compare with gates.min_quality.")
    min_quality = gates.min_quality or 0
    detail = f"The held-out quality is {quality:.3f}; gates.min_quality is {min_quality:g}."
    return CheckMetric(min_quality - quality, detail)


def describe_source_checks(spec: Spec) -> dict[str, str]:
    """Return the description of each check of the step `extract`, by its name."""
    suite = read_suite(_select_source_suite(spec))
    descriptions = {BATCH_CHECK_NAME: "The batch is like the accepted batches."} if spec.gates.batch else {}
    for name, expectation in zip(suite.build_check_names(), suite.expectations, strict=True):
        descriptions[_NAME_PREFIX + name] = f"The source suite's {expectation.type}."
    return descriptions


def check_source_suite(spec: Spec) -> None:
    """Raise InputError if `spec.source_expectations` is missing or invalid."""
    check_suite(_select_source_suite(spec))


def run_source_suite(source: Shards, spec: Spec) -> list[CheckResult]:
    """Run `spec.source_expectations` on the rows as they were read."""
    if spec.source_expectations is None:
        return []
    from grimp_ops.profile.inference import infer_profiles_leniently, sample_nonempty_rows

    columns = infer_profiles_leniently(sample_nonempty_rows(source), spec)
    results = _import_suite_runner().run_suite(source, columns, _select_source_suite(spec))
    return [result.model_copy(update={"name": _NAME_PREFIX + result.name}) for result in results]


def _select_source_suite(spec: Spec) -> Spec:
    return spec.model_copy(update={"expectations": spec.source_expectations})
