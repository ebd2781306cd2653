"""Recalibrates the cleaner's confidence: a hierarchical logistic regression, with the old log odds as its offset."""

import numpy as np
import pandas as pd
from pydantic import Field
from scipy import optimize, sparse, special

from grimp_ops.data.arrays import FloatArray
from grimp_ops.decisions.learning.texts import list_edits, match_texts
from grimp_ops.storage.records import Record

# Heuristics. The prior standard deviation of a group's effect, in log odds: the narrower the group, the more alike
# its cells are. "evidence" is the evidence without its numbers, which names the FD or the formula.
_DEVIATION_BY_LEVEL = {"reason": 0.3, "column": 0.4, "evidence": 0.4, "value": 0.7, "edit": 2.5}
_PROBABILITY_RANGE = (0.001, 0.999)
MAX_UNCONFIRMED_PROBABILITY = 0.9  # below the default `min_confidence`, so that a wrong label yields only suggestions
MIN_CONFIRMATION_COUNT = 3  # labels that agree, with none against, from which an edit may exceed that probability
VALID_PRECISION, COINCIDENT_PRECISION = 0.98, 0.15  # the probability that a valid pattern, or another, predicts a label
SUCCESS_LOG_RATIO = np.log(VALID_PRECISION / COINCIDENT_PRECISION)
_SEPARATOR = "\x1f"


class Calibration(Record):
    effects: dict[str, float] = Field(default={})  # by group, in log odds
    confirmation_counts: dict[str, int] = Field(default={})  # by confirmed edit

    def adjust_confidence(self, cells: pd.DataFrame) -> FloatArray:
        """Return the posterior confidence of `cells`, which have a `value`."""
        groups, prior = name_groups(cells), cells["confidence"].to_numpy(float)
        shifts = sum(groups[level].map(self.effects).astype(float).fillna(0).to_numpy() for level in groups)
        posterior = special.expit(_compute_log_odds(prior) + shifts)
        raised = np.maximum(prior, posterior.clip(max=MAX_UNCONFIRMED_PROBABILITY))
        adjusted = np.select([shifts < 0, shifts > 0], [np.minimum(prior, posterior), raised], prior)
        counts = groups["edit"].map(self.confirmation_counts).to_numpy(float)  # NaN, which `fmax` ignores, for others
        return np.fmax(adjusted, VALID_PRECISION * special.expit(_compute_log_odds(prior) + counts * SUCCESS_LOG_RATIO))


def fit_calibration(labels: pd.DataFrame) -> Calibration:
    """Fit the effects to the `labels` for which the cleaner had a `value`."""
    labels = labels[labels["value"].notna() & ~labels["is_frozen"]]
    if labels.empty:
        return Calibration()
    groups, is_right = name_groups(labels), match_texts(labels["value"], labels["true_value"])
    memberships = groups.reset_index(drop=True).stack().dropna()
    # A single exception says little about a broad group, and must not withdraw unrelated repairs.
    is_edit = memberships.index.get_level_values(1) == "edit"
    memberships = memberships[is_edit | (memberships.map(memberships.value_counts()) >= MIN_CONFIRMATION_COUNT)]
    if memberships.empty:
        return Calibration()
    codes, names = pd.factorize(memberships)
    deviations = np.array([_DEVIATION_BY_LEVEL[name.partition(_SEPARATOR)[0]] for name in names])
    design = sparse.csr_array(
        (deviations[codes], (memberships.index.get_level_values(0), codes)), (len(labels), len(names))
    )
    offsets = _compute_log_odds(labels["confidence"].to_numpy(float))
    # Equal labels may come from one verdict on a group, so they are not independent.
    weights = labels.groupby(["column", "old_value", "value"], dropna=False)["row"].transform("size").to_numpy() ** -0.5

    def compute_loss(scores: FloatArray) -> tuple[float, FloatArray]:
        log_odds = offsets + design @ scores
        loss = weights @ (np.logaddexp(0, log_odds) - is_right * log_odds) + scores @ scores / 2
        return loss, design.T @ (weights * (special.expit(log_odds) - is_right)) + scores

    effects = optimize.minimize(compute_loss, np.zeros(len(names)), jac=True, method="L-BFGS-B").x * deviations
    outcomes = pd.Series(is_right, labels.index).groupby(groups["edit"]).agg(["all", "size"])
    counts = outcomes["size"][outcomes["all"] & (outcomes["size"] >= MIN_CONFIRMATION_COUNT)]
    return Calibration(effects=dict(zip(names, effects.round(4), strict=True)), confirmation_counts=counts.to_dict())


def name_groups(cells: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's group at each level. It has no "edit" unless its `value` resembles its `old_value`."""
    pairs = list(zip(cells["old_value"].fillna(""), cells["value"], strict=True))
    edits = {pair: [edit[:2] for edit in list_edits(*pair)] for pair in set(pairs)}
    parts_by_level = {
        "reason": [cells["reason"]],
        "column": [cells["column"], cells["reason"]],
        "evidence": [cells["column"], cells["evidence"].str.replace(r"[\d.,]+", "", regex=True)],
        "value": [cells["column"], cells["value"]],
        "edit": [cells["column"], pd.Series([repr(edits[p]) if edits[p] else None for p in pairs], cells.index, "str")],
    }
    groups = {}
    for level, parts in parts_by_level.items():
        groups[level] = sum((_SEPARATOR + part for part in parts), pd.Series(level, cells.index, "str"))
    return pd.DataFrame(groups)


def _compute_log_odds(probabilities: FloatArray) -> FloatArray:
    return special.logit(probabilities.clip(*_PROBABILITY_RANGE))
