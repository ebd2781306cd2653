"""Rules that generalize labels: edits of a text, the nearest frequent value, and the value of an FD's group.

A rule is either valid or a coincidence. Its probability follows from the labels that it predicts and contradicts.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd
from rapidfuzz import process
from rapidfuzz.distance import OSA
from scipy import special

from grimp_ops.data.schemas import ROW_LEVEL_REASONS
from grimp_ops.decisions.cells import KEY_SEPARATOR
from grimp_ops.decisions.learning import texts
from grimp_ops.decisions.learning.calibration import (
    COINCIDENT_PRECISION,
    MAX_UNCONFIRMED_PROBABILITY,
    MIN_CONFIRMATION_COUNT,
    SUCCESS_LOG_RATIO,
    VALID_PRECISION,
)
from grimp_ops.storage.records import Record

if TYPE_CHECKING:
    from grimp_ops.detect.state import MeasuredFD

OPTIONAL_REASON = "optional_column"  # of the ledger
# Heuristics.
_PLAUSIBLE_PRIOR, _IMPLAUSIBLE_PRIOR = 0.25, 0.01  # the probability that a rule is valid, before any label
_MIN_RULE_PROBABILITY = 0.4  # a less probable rule is dropped
_SIMILARITY_WEIGHT = 12.0  # log odds of a frequent value for each unit of its edit similarity
_LENGTH_WEIGHT = 3.0  # log odds of a frequent value with the same length, which substitutions keep
_MAX_EDIT_COUNT = 200  # the most frequent ones; bounds the run time


class EditRule(Record):
    column: str
    edit: texts.Edit
    probability: float
    evidence: str
    needs_issue: ClassVar[bool] = False

    def propose_values(self, table: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"value": self.edit.apply(table[self.column]), "confidence": self.probability})


class LookupRule(Record):
    column: str
    key_names: list[str]
    values: dict[str, tuple[str, float]]  # by key: the value, and its probability
    evidence: str
    needs_issue: bool = False  # it applies only to cells that are in the ledger

    def propose_values(self, table: pd.DataFrame) -> pd.DataFrame:
        keys = _join_columns(table, self.key_names)
        keys = keys[keys.isin(list(self.values))]
        return (
            pd.DataFrame(self.values.values(), list(self.values), ["value", "confidence"])
            .loc[keys]
            .set_axis(keys.index)
        )


type Rule = EditRule | LookupRule


def estimate_probability(success_count: int, failure_count: int, prior: float) -> float:
    """Return the probability that a rule's next value is right."""
    log_odds = special.logit(prior) + success_count * SUCCESS_LOG_RATIO
    precision = (success_count + VALID_PRECISION) / (success_count + failure_count + 1)
    if precision < 1 - COINCIDENT_PRECISION:  # more failures than wrong labels explain
        log_odds += failure_count * math.log((1 - precision) / (1 - COINCIDENT_PRECISION))
    return float(special.expit(log_odds) * precision) if success_count > failure_count else 0.0


def fit_edit_rules(labels: pd.DataFrame, names: Sequence[str]) -> Iterator[EditRule]:
    """Yield the edits that corrections in the text columns `names` have made. An edit never changes a digit."""
    labels = labels[labels["column"].isin(names)].dropna(subset=["old_value", "true_value"])
    pairs = labels[["old_value", "true_value"]][labels["old_value"] != labels["true_value"]].itertuples(index=False)
    edits = pd.Series([edit for pair in pairs for edit in texts.list_edits(*pair) if edit.removed], dtype=object)
    for edit in edits.value_counts().index[:_MAX_EDIT_COUNT]:
        if re.search(r"\d", edit.removed + edit.inserted):
            continue
        edited = edit.apply(labels["old_value"])
        tested = labels.loc[edited.index]
        # A cell may have a second error, so an edit succeeds if it reduces the distance to the true value.
        old_distances, new_distances = (
            process.cpdist(side.tolist(), tested["true_value"].tolist(), scorer=OSA.distance)
            for side in (tested["old_value"], edited)
        )
        is_success = new_distances < old_distances
        is_stray = len(edit.removed) > 1 or edit.is_prefix or edit.is_suffix  # unlike the hyphen in a name
        is_plausible = is_stray if edit.is_punctuation else texts.is_non_word(edit.removed)
        prior = _PLAUSIBLE_PRIOR if is_plausible else _IMPLAUSIBLE_PRIOR
        is_shared = edit.is_punctuation and len(edit.removed.strip()) > 1  # an artifact of the export, in any column
        for name in names if is_shared else tested["column"].unique():
            is_own = (tested["column"] == name).to_numpy()
            is_counted = is_own | (is_shared and is_success[is_own].all())
            successes, failures = int(is_success[is_counted].sum()), int((~is_success[is_counted]).sum())
            probability = estimate_probability(successes, failures, prior)
            probability *= ((new_distances[is_counted] == 0).sum() + 1) / (successes + 1)
            if not is_plausible or failures or is_own.sum() < MIN_CONFIRMATION_COUNT:
                probability = min(probability, MAX_UNCONFIRMED_PROBABILITY)
            if probability >= _MIN_RULE_PROBABILITY:
                evidence = f"{successes} decision(s) make the same edit"
                yield EditRule(column=name, edit=edit, probability=probability, evidence=evidence)


def fit_valid_values(labels: pd.DataFrame) -> Iterator[LookupRule]:
    """Yield rules that keep a value which a detector suspected regardless of its row, and a person has confirmed."""
    labels = labels[labels["reason"].notna() & ~labels["reason"].isin(ROW_LEVEL_REASONS)]
    is_confirmed = labels["old_value"] == labels["true_value"]
    counts = is_confirmed.groupby([labels["column"], labels["old_value"]]).agg(["sum", "size"])
    for name, group in counts[counts["sum"] > 0].groupby("column"):
        values = {
            text: (text, estimate_probability(confirmed_count, count - confirmed_count, _PLAUSIBLE_PRIOR))
            for (_, text), confirmed_count, count in group.itertuples()
        }
        yield from _build_lookup(name, [name], values, "decisions confirm this value", needs_issue=True)


def fit_missing_probabilities(labels: pd.DataFrame) -> dict[str, float]:
    """Return, for each optional column whose labeled nulls mostly have a value, the probability that a null is lost."""
    has_value = labels["true_value"].notna()[labels["reason"] == OPTIONAL_REASON]
    probabilities = {
        name: min(estimate_probability(value_count, count - value_count, _PLAUSIBLE_PRIOR), MAX_UNCONFIRMED_PROBABILITY)
        for name, value_count, count in has_value.groupby(labels["column"]).agg(["sum", "size"]).itertuples()
    }
    return {name: probability for name, probability in probabilities.items() if probability >= _MIN_RULE_PROBABILITY}


def fit_nearest_values(labels: pd.DataFrame, sample: pd.DataFrame, names: Sequence[str]) -> Iterator[LookupRule]:
    """Yield rules that replace a stray value by the nearest frequent one, if labels show that detection missed some."""
    missed = labels[labels["value"].isna() & labels["old_value"].notna() & labels["column"].isin(names)]
    if (missed["old_value"] == missed["true_value"]).all():
        return
    nearest = {name: _find_nearest_values(sample[name].value_counts()) for name in names}
    cells = missed[["column", "old_value", "true_value"]].drop_duplicates().itertuples(index=False)
    outcomes = [(name, nearest[name][old][0] == true) for name, old, true in cells if old in nearest[name]]
    for name in names:
        own_outcomes = [is_success for other, is_success in outcomes if other == name]
        counted = [is_success for _, is_success in outcomes] if all(own_outcomes) else own_outcomes
        probability = estimate_probability(sum(counted), counted.count(False), _PLAUSIBLE_PRIOR)
        values = {text: (value, probability * support) for text, (value, support) in nearest[name].items()}
        yield from _build_lookup(name, [name], values, "decisions replace rare non-words by the nearest frequent value")


def fit_group_values(
    labels: pd.DataFrame, labeled_rows: pd.DataFrame, sample: pd.DataFrame, fds: Sequence[MeasuredFD]
) -> Iterator[LookupRule]:
    """Yield the values of FD groups: those of the source that labels show to be the best, then the labeled ones."""
    reported_names = {measured.fd.right for measured in fds if measured.source_column_name}
    corrections = labels[labels["old_value"].fillna("") != labels["true_value"].fillna("")]
    labels_by_fd = {}
    for measured in (one for one in fds if one.source_column_name or one.fd.right not in reported_names):
        moved_rows = corrections["row"][corrections["column"].isin(measured.fd.left)]
        selected = labels[(labels["column"] == measured.fd.right) & ~labels["row"].isin(moved_rows)]
        keys = _join_columns(labeled_rows, measured.fd.left).loc[selected["row"]].array
        labels_by_fd[measured.fd] = selected.assign(key=keys).dropna(subset=["key", "true_value"])
    for source_name in dict.fromkeys(measured.source_column_name for measured in fds):
        selected_fds = [one.fd for one in fds if one.source_column_name == source_name and one.fd in labels_by_fd]
        if source_name:
            for fd in selected_fds:
                yield from _fit_source_values(labels_by_fd[fd], sample, fd.left, fd.right, source_name)
        for fd in selected_fds:
            values = _find_labeled_values(
                labels_by_fd[fd], _join_columns(sample, fd.left), sample[fd.right], bool(source_name)
            )
            evidence = f"decided in another row with the same {', '.join(fd.left)}"
            yield from _build_lookup(fd.right, fd.left, values, evidence, needs_issue=not source_name)


def _find_labeled_values(
    labels: pd.DataFrame, keys: pd.Series, cells: pd.Series, has_sources: bool
) -> dict[str, tuple[str, float]]:
    """A majority outvotes a label, which is then an exception or a mistake, unless its sources may copy each other."""
    is_labeled = keys.isin(labels["key"])
    counts = cells[is_labeled].groupby(keys[is_labeled]).value_counts()
    values = {}
    for key, true_values in labels[labels["key"].isin(counts.index.get_level_values(0))].groupby("key")["true_value"]:
        if true_values.nunique() == 1:
            group_counts, value = counts.loc[key], true_values.iloc[0]
            rival_count = np.max(group_counts.drop(value, errors="ignore").to_numpy(), initial=0)
            if not has_sources and rival_count > group_counts.get(value, 0):
                continue
            prior = 1 - (rival_count + 1) / (group_counts.sum() + 2)
            values[key] = (
                value,
                estimate_probability(len(true_values), 0, prior if value in group_counts else prior / 2),
            )
    return values


def _fit_source_values(
    labels: pd.DataFrame, sample: pd.DataFrame, key_names: Sequence[str], name: str, source_name: str
) -> Iterator[LookupRule]:
    """Score each source on the labeled groups in which it disagrees with the cleaner."""
    claims = pd.DataFrame(
        {"key": _join_columns(sample, key_names), "source": sample[source_name], "claim": sample[name]}
    )
    claims = claims.dropna().drop_duplicates().drop_duplicates(["key", "source"], keep=False)
    tested = labels.drop_duplicates(["key", "true_value"]).merge(claims, on="key")
    tested = tested[tested["claim"] != tested["value"].fillna(tested["old_value"])]
    counts = (tested["claim"] == tested["true_value"]).groupby(tested["source"]).agg(["sum", "size"])
    probabilities = {
        source: estimate_probability(success_count, count - success_count, _IMPLAUSIBLE_PRIOR)
        for source, success_count, count in counts.itertuples()
    }
    claims = claims.assign(probability=claims["source"].map(probabilities).astype(float).fillna(0))
    best = claims[~claims["key"].isin(labels["key"])].sort_values("probability", kind="stable")
    values = {key: (claim, probability) for key, _, claim, probability in best.itertuples(index=False)}
    yield from _build_lookup(name, key_names, values, f"the value of the {source_name} that decisions agree with")


def _find_nearest_values(counts: pd.Series) -> dict[str, tuple[str, float]]:
    """Return each stray value's nearest frequent value, and its probability among the frequent values."""
    frequent = counts[counts >= texts.MIN_FREQUENT_COUNT]
    if frequent.empty or not (strays := texts.list_stray_values(counts)):
        return {}
    values = frequent.index.tolist()
    orientations = strays, [text[::-1] for text in strays]
    similarities = np.maximum(*(process.cdist(side, values, scorer=OSA.normalized_similarity) for side in orientations))
    has_same_length = np.equal.outer(list(map(len, strays)), list(map(len, values)))
    scores = np.log(frequent.to_numpy()) + _SIMILARITY_WEIGHT * similarities + _LENGTH_WEIGHT * has_same_length
    is_related, probabilities = has_same_length | (similarities >= texts.MIN_SIMILARITY), special.softmax(scores, 1)
    return {
        strays[index]: (values[best], float(probabilities[index, best]))
        for index, best in enumerate(scores.argmax(1))
        if is_related[index, best]
    }


def _build_lookup(
    name: str,
    key_names: Sequence[str],
    values: Mapping[str, tuple[str, float]],
    evidence: str,
    needs_issue: bool = False,
) -> Iterator[LookupRule]:
    """Yield a rule with the probable `values`, if there are any."""
    if kept := {
        key: (value, min(probability, MAX_UNCONFIRMED_PROBABILITY))
        for key, (value, probability) in values.items()
        if probability >= _MIN_RULE_PROBABILITY
    }:
        yield LookupRule(
            column=name, key_names=list(key_names), values=kept, evidence=evidence, needs_issue=needs_issue
        )


def _join_columns(table: pd.DataFrame, names: Sequence[str]) -> pd.Series:
    return sum((KEY_SEPARATOR + table[name] for name in names[1:]), table[names[0]])
