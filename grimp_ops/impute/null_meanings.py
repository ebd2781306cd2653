"""Finds what each column's nulls mean, without training a model, for `grimp-ops init`."""

from collections.abc import Sequence
from typing import NamedTuple

from grimp_ops.data.shards import Shards
from grimp_ops.graph.node_ids import NO_NODE
from grimp_ops.graph.table_graph import convert_to_matrix, encode_edges
from grimp_ops.model.encoding import DEFAULT_ENCODER_LIMITS, ColumnEncoder
from grimp_ops.model.missingness import describe_optional_column, fit_missingness
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec.sections import NullMeaning

_MAX_SAMPLE_CELL_COUNT = 2_000_000  # as for training
_MAX_UNEXPLAINED_RATIO = 0.02  # heuristic: of the null fraction in the rows that meet no rule to that in all rows


class NullFinding(NamedTuple):
    meaning: NullMeaning
    evidence: str  # has no cell value


def find_null_meanings(table: Shards, columns: Sequence[ColumnProfile]) -> dict[str, NullFinding]:
    """Return a finding for each of `columns` that has both nulls and values in a sample of `table`."""
    sample = table.sample_rows(_MAX_SAMPLE_CELL_COUNT // len(columns))
    matrix = convert_to_matrix(encode_edges(sample, columns))
    if not matrix.any():
        return {}
    matrix = matrix[:, matrix.any(0)]
    encoders = [ColumnEncoder.fit_column(*pair, DEFAULT_ENCODER_LIMITS) for pair in zip(matrix, columns, strict=True)]
    models, findings = fit_missingness(matrix, encoders, [False] * len(columns)), {}
    for index, (column, model) in enumerate(zip(columns, models, strict=True)):
        null_fraction = (matrix[index] == NO_NODE).mean()
        if not (sample[column.name].null_count and 0 < null_fraction < 1):
            continue
        description = describe_optional_column(index, column, encoders, models)
        if description and not model.one_to_one_indexes:
            findings[column.name] = NullFinding("not_applicable", description)
        elif model.rules:
            # Some nulls may still be lost values, unless observed values explain nearly all of them.
            is_explained = model.null_fraction < _MAX_UNEXPLAINED_RATIO * null_fraction
            evidence = f"whether it is empty depends on {columns[model.rules[0].column_index].name}"
            findings[column.name] = NullFinding("not_applicable" if is_explained else "auto", evidence)
        else:
            findings[column.name] = NullFinding("missing", f"{null_fraction:.1%} empty, with no pattern")
    return findings
