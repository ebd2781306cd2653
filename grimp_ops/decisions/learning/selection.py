"""Selects the rows whose labels teach most, as a greedy weighted cover of the groups that labels inform."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from grimp_ops.data.arrays import IntArray, is_text_type
from grimp_ops.data.schemas import DECISION_REASON, LEDGER_SCHEMA
from grimp_ops.decisions.learning import texts
from grimp_ops.decisions.learning.calibration import name_groups
from grimp_ops.decisions.learning.learner import SAMPLE_ROW_COUNT, read_entries
from grimp_ops.decisions.learning.rules import OPTIONAL_REASON
from grimp_ops.statistics.lexicon import has_misspelling

# Heuristics.
_WEIGHT_BY_LEVEL = {"column": 0.05, "value": 0.5, "edit": 1.0}  # the fraction of a group's errors that labels remove
_STRAY_VALUE_RISK = 0.5  # the probability that a rare non-word in a closed column is an error
_PUNCTUATION_RISK = 0.3  # the same for a cell with a run of punctuation
_NON_WORD_RISK = 0.05  # the same for a frequent non-word
_MISSPELLING_RISK = 0.3  # the same for a recurring value with a near miss of a common word
_OPTIONAL_RISK = 0.3  # the probability that the nulls of an optional column are lost values
_MAX_SPELLED_COUNT = 300  # values of a column; bounds the run time
_GAIN_DECAY = 0.3  # the gain of a group's next label, relative to that of the previous one
_STRAY_GAIN_DECAY = 0.7  # the stray values of all columns are one group, which needs several labels
_STRAY_GROUP = "stray"


def select_rows(table: pa.Table, ledger: pa.Table, key: Sequence[str], row_count: int) -> IntArray:
    """Return the indexes of at most `row_count` rows of the cleaned `table`, most useful first. None has a decision."""
    ledger = ledger.select(LEDGER_SCHEMA.names).cast(LEDGER_SCHEMA)
    rows = np.setdiff1d(np.arange(len(table)), ledger.filter(pc.field("reason") == DECISION_REASON)["row"])
    # The random order breaks ties, so that rows without any group are a random sample.
    rows = np.random.default_rng(0).permutation(rows)[: max(SAMPLE_ROW_COUNT, row_count)]
    entries = read_entries(ledger.filter(pc.field("row").isin(rows)))
    names = [field.name for field in table.schema if is_text_type(field.type) and field.name not in key]
    cells = texts.convert_to_texts(table.take(rows), names).set_axis(rows)
    members = pd.concat([*_list_ledger_groups(entries), *_list_text_groups(cells)])
    codes, groups = pd.factorize(members["group"])
    # A label also corrects its own cell, which does not count as learning.
    gains = members["risk"].groupby(codes).agg("sum") - members["risk"].groupby(codes).agg("mean")
    gains, decays = gains.to_numpy(copy=True), np.where(groups == _STRAY_GROUP, _STRAY_GAIN_DECAY, _GAIN_DECAY)
    indexes = pd.Index(rows).get_indexer(members.index)
    incidence = sparse.csr_array((np.ones(len(codes)), (indexes, codes)), (len(rows), len(groups))).sign()
    selected: list[int] = []
    for _ in range(min(row_count, len(rows))):
        scores = incidence @ gains
        scores[selected] = -np.inf
        selected.append(int(scores.argmax()))
        covered = incidence[selected[-1:]].indices
        gains[covered] *= decays[covered]
    return rows[selected]


def _list_ledger_groups(entries: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield `group` and `risk`, by row. The risk is the variance of the outcome, which a label can remove."""
    entries = entries[entries["value"].notna()].set_index("row")
    optional = entries[entries["reason"] == OPTIONAL_REASON]
    yield pd.DataFrame({"group": "optional " + optional["column"], "risk": _OPTIONAL_RISK * optional["confidence"]})
    entries = entries[~entries["is_frozen"]]
    groups, variances = name_groups(entries), 2 * entries["confidence"] * (1 - entries["confidence"])
    for level, weight in _WEIGHT_BY_LEVEL.items():
        yield pd.DataFrame({"group": groups[level], "risk": weight * variances}).dropna()


def _list_text_groups(cells: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield the same for patterns that remain in the cleaned table, and that a rule could repair."""
    for name, values in cells.items():
        counts = values.value_counts()
        strays = values[values.isin(texts.list_stray_values(counts))]
        yield pd.DataFrame({"group": _STRAY_GROUP, "risk": _STRAY_VALUE_RISK}, strays.index)
        recurring = counts.index[counts > texts.MAX_RARE_COUNT][:_MAX_SPELLED_COUNT]
        misspelled = values[values.isin(list(filter(has_misspelling, recurring)))]
        yield pd.DataFrame({"group": f"misspelling {name} " + misspelled, "risk": _MISSPELLING_RISK})
        non_words = filter(texts.is_non_word, counts.index[counts >= texts.MIN_FREQUENT_COUNT])
        frequent = values[values.isin(list(non_words))]
        risks = _NON_WORD_RISK * np.minimum(1, texts.MIN_FREQUENT_COUNT**2 / frequent.map(counts).astype(float))
        yield pd.DataFrame({"group": f"non-word {name} " + frequent, "risk": risks})
        runs = values.str.extract(r"([^\w\s]{2,})")[0].dropna()
        yield pd.DataFrame({"group": "punctuation " + runs, "risk": _PUNCTUATION_RISK})
