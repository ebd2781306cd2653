"""Runs detection and repair on a small table, without a model."""

from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from upath import UPath

from grimp_ops.data.arrays import to_text
from grimp_ops.data.shards import Shards
from grimp_ops.detect.engine import detect_issues, fit_detectors
from grimp_ops.detect.state import DetectionState
from grimp_ops.impute.policy import decide_repairs
from grimp_ops.spec import Spec

TOWNS = ["Ashford", "Birmingham", "Carlisle", "Dundee", "Exeter", "Falmouth", "Glasgow", "Hereford"]


class DetectionResult(NamedTuple):
    state: DetectionState
    masked: pa.Table
    issues: pa.Table
    changes: dict  # maps (row, column name) to the new text, or to None for a nulled cell
    flagged: dict  # maps (row, column name) to the reason


def run_detection(data, shard_size=None, **settings):
    table, spec = pa.table(data), Spec(**settings)
    shard_size = shard_size or max(len(table), 1)
    shards = {start: table.slice(start, shard_size) for start in range(0, max(len(table), 1), shard_size)}
    with TemporaryDirectory() as directory:
        fit_detectors(Shards(list(shards.values())), spec, UPath(directory))
        state = DetectionState.load(UPath(directory))
        outputs = [detect_issues(shard, start, state, spec) for start, shard in shards.items()]
    masked, issues = (pa.concat_tables(tables) for tables in zip(*outputs, strict=True))
    changes, flagged = {}, {}
    for column in state.columns:
        column_issues = issues.filter(pc.field("column") == column.name)
        if not len(column_issues):
            continue
        decisions = decide_repairs(
            to_text(table[column.name].take(column_issues["row"])),
            column_issues,
            None,
            column,
            spec,
            find_violations=lambda texts: np.zeros(len(texts), bool),
        )
        actions, new_values = decisions.action.to_pylist(), decisions.new_value.to_pylist()
        for issue, action, new_value in zip(column_issues.to_pylist(), actions, new_values, strict=True):
            if issue["treatment"] == "flag" or (action == "flagged" and issue["treatment"] != "empty"):
                flagged[issue["row"], column.name] = issue["reason"]
            else:
                changes[issue["row"], column.name] = new_value
    return DetectionResult(state, masked, issues, changes, flagged)


def detect_column_changes(values, **settings):
    """Return the changes to a table with the one column `x`, by row."""
    return {row: new_value for (row, _), new_value in run_detection({"x": values}, **settings).changes.items()}


def replace_values(values, value_by_row):
    return [value_by_row.get(row, value) for row, value in enumerate(values)]


def repeat_values(values, row_count):
    return [values[row % len(values)] for row in range(row_count)]


def sample_values(values, row_count, seed=0, probabilities=None):
    return np.random.default_rng(seed).choice(values, row_count, p=probabilities).tolist()


def build_addresses(row_count, postcode_count):
    """Return columns with the FDs `zip -> town` and `town -> region`."""
    indexes = [row % postcode_count for row in range(row_count)]
    return {
        "zip": [f"Z{1000 + 37 * index}" for index in indexes],
        "town": [TOWNS[index % len(TOWNS)] for index in indexes],
        "region": [("North", "South", "West")[index % len(TOWNS) % 3] for index in indexes],
    }
