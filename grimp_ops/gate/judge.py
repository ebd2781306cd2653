"""The verdict on all partitions of a batch."""

from collections.abc import Sequence
from math import log

from grimp_ops.gate.checks import check_columns, check_row_count, find_violations
from grimp_ops.gate.limits import History
from grimp_ops.gate.records import BatchProfile, BatchVerdict, Metric, Violation
from grimp_ops.gate.store import HISTORY_PROFILE_COUNT, select_history_starts
from grimp_ops.spec import Spec
from grimp_ops.spec.sections import BatchGateSpec

_MARGIN_GROWTH = 0.1  # heuristic: per e-fold of the partition count, against more false alarms in a backfill
MIN_JUDGED_ROW_COUNT = 30  # heuristic: of a partition of a first run, whose columns are compared
_MIN_ROW_COUNT_HISTORY = 3  # heuristic: partitions of a first run, before its row counts are compared
_MAX_VIOLATION_COUNT = 40  # bounds the stored verdict and the report
_INCOMPARABLE_METRICS = (Metric.TYPE, Metric.SWAP, Metric.SCALE)  # earlier values would mislead after such a change


def judge_profiles(profiles: Sequence[BatchProfile], accepted: Sequence[BatchProfile], spec: Spec) -> BatchVerdict:
    """Compare each of `profiles`, oldest first, with the `accepted` profiles and with those before it that passed.

    `accepted` is in the order of acceptance. Without any, the partitions are only compared with each other.
    """
    assert spec.gates.batch
    if not any(profile.row_count for profile in (*profiles, *accepted)):
        return BatchVerdict()  # the history starts with the table's first rows
    if not any(profile.start < profiles[0].start for profile in accepted):
        profiles = _trim_empty_profiles(profiles, accepted)
    if not accepted:
        return BatchVerdict(profiles=list(profiles), violations=compare_partitions(profiles, spec))
    verdict, changed_names = BatchVerdict(profiles=list(profiles)), set()
    profile_by_start = {profile.start: profile for profile in accepted}
    current_names = next((profile.columns for profile in reversed(accepted) if profile.row_count), {})
    for profile in profiles:
        starts = select_history_starts(profile_by_start, profile.start, profile.duration_seconds)
        margin_factor = 1 + _MARGIN_GROWTH * log(len(profiles))
        history = History(profile, [profile_by_start[start] for start in starts], margin_factor)
        violations = [
            violation
            for violation in find_violations(history, spec.gates.batch, spec.publish.allow_empty)
            # A column whose removal was accepted is missing from a rerun of an older partition too.
            if violation.metric != Metric.MISSING_COLUMN or violation.column in current_names
        ]
        changed_names |= _list_incomparable_columns([*violations, *_compare_with_nearest(history)])
        if not violations:  # an accepted version stays, because late updates make a rerun unlike a first run
            profile_by_start.setdefault(profile.start, profile)
        verdict.violations = [*verdict.violations, *violations][:_MAX_VIOLATION_COUNT]
        verdict.history_count = max(verdict.history_count, len(history))
    verdict.changed_columns = sorted(changed_names)
    return verdict


def compare_partitions(profiles: Sequence[BatchProfile], spec: Spec) -> list[Violation]:
    """Return the gross faults among the partitions of a first run, each against those before it that passed.

    A long history has real anomalies, such as a holiday, so finer limits would fail nearly every first run. A small
    partition is judged only by its row count, and an empty one holds nothing to publish or to learn from.
    """
    assert spec.gates.batch
    limits, violations = BatchGateSpec(ignore=spec.gates.batch.ignore), list[Violation]()
    passed, passed_large = list[BatchProfile](), list[BatchProfile]()
    filled = [profile for profile in profiles if profile.row_count]
    for index, profile in enumerate(filled):
        found, is_large = list[Violation](), profile.row_count >= MIN_JUDGED_ROW_COUNT
        if len(passed) >= _MIN_ROW_COUNT_HISTORY and profile is not filled[-1]:  # the last partition may be incomplete
            found += check_row_count(History(profile, passed[-HISTORY_PROFILE_COUNT:], is_lenient=True), limits)
        if passed_large and is_large:
            found += check_columns(History(profile, passed_large[-HISTORY_PROFILE_COUNT:], is_lenient=True), limits)
            found = [violation for violation in found if not _is_pending(violation, passed_large[-1], filled[index:])]
        violations += found
        if not found:
            passed.append(profile)
            passed_large += [profile] * is_large
    return violations[:_MAX_VIOLATION_COUNT]


def _is_pending(violation: Violation, earlier: BatchProfile, remaining: Sequence[BatchProfile]) -> bool:
    """A date or a text that stays null until the last partition may be set later, as the date of shipping is."""
    if violation.metric != Metric.NULL_FRACTION or not (name := violation.column) or earlier.columns[name].is_quantity:
        return False
    return all(profile.columns[name].null_fraction > (violation.upper_limit or 0) for profile in remaining)


def _trim_empty_profiles(profiles: Sequence[BatchProfile], accepted: Sequence[BatchProfile]) -> Sequence[BatchProfile]:
    """A first backfill may begin before the table's first row, and end after its last."""
    filled_starts = {profile.start for profile in (*profiles, *accepted) if profile.row_count}
    indexes = [index for index, profile in enumerate(profiles) if profile.start in filled_starts]
    return profiles[indexes[0] : indexes[-1] + 1] if indexes else profiles


def _compare_with_nearest(history: History) -> list[Violation]:
    """Return the gross differences from the nearest batch. A batch that undoes an accepted change passes with them."""
    nonempty = history.filter_profiles(lambda profile: profile.row_count)
    if not len(nonempty):
        return []
    return find_violations(History(history.batch, [nonempty.nearest]), BatchGateSpec(), allow_empty=True)


def _list_incomparable_columns(violations: Sequence[Violation]) -> set[str]:
    return {item.column for item in violations if item.column and item.metric in _INCOMPARABLE_METRICS}
