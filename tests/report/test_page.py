from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.report import ReportInput, render_report
from grimp_ops.report.summaries import Bar, LedgerSummary, compare_distributions
from grimp_ops.report.totals import compute_shard_totals
from grimp_ops.spec import Kind, Spec


def build_fill_ledger(rows, names):
    columns = {"row": rows, "column": pa.array(names).take(rows % len(names)), "new_value": rows.astype(str)}
    columns |= {"action": pa.repeat("filled", len(rows)), "reason": pa.repeat("predicted", len(rows))}
    return pa.table([columns.get(name, pa.nulls(len(rows))) for name in LEDGER_SCHEMA.names], LEDGER_SCHEMA.names).cast(
        LEDGER_SCHEMA
    )


def test_render_report_omits_cell_values_on_request(report_input):
    assert "4242" in render_report(report_input)
    page = render_report(replace(report_input, cell_values=False))
    assert "4242" not in page and "4,242" not in page
    assert "repaired" in page and "histogram" in page


def test_render_report_bounds_the_page_size():
    names = [f"column {number}" for number in range(2000)]
    page = render_report(
        ReportInput(
            columns=[ColumnProfile(name=name, kind=Kind.NUMBER) for name in names],
            source=Shards([pa.table({name: np.arange(50) for name in names})]),
            ledger=Shards([build_fill_ledger(rows, names) for rows in np.split(np.arange(400_000), 4)]),
        )
    )
    assert "400,000" in page
    assert len(page.encode()) < 700_000


def test_ledger_summary_samples_a_rare_repair_independently_of_sharding():
    repair = pa.Table.from_pylist([{"row": 50_000, "column": "a", "action": "repaired"}], LEDGER_SCHEMA)
    ledger = pa.concat_tables([build_fill_ledger(np.arange(50_000), ["a", "b"]), repair])
    unsharded, sharded = (
        LedgerSummary(Shards(shards), 2) for shards in ([ledger], [ledger[:7], ledger[:0], ledger[7:]])
    )
    assert (sharded.reason_counts["b", "filled"].total(), sharded.count_cells("repaired")) == (25_000, 1)
    assert sharded.sample_rows(9) == unsharded.sample_rows(9)
    assert "repaired" in [example["action"] for example in sharded.sample_rows(3)]


def test_compare_distributions_returns_fractions():
    labels = compare_distributions(
        ColumnProfile(name="x", kind=Kind.CATEGORY), pa.array(["a", "a", "a", "b", None]), pa.array(["b"])
    )
    assert labels.bars == [Bar("b", 0.25, 1), Bar("a", 0.75, 0)]
    counts = compare_distributions(
        ColumnProfile(name="x", kind=Kind.NUMBER, decimals=0), pa.array([1, 1, 2, 3]), pa.array(["3"])
    )
    assert [(bar.observed, bar.filled) for bar in counts.bars] == [(0.5, 0), (0.25, 0), (0.25, 1)]


@pytest.mark.parametrize(
    ("observed", "fill"),
    [
        ([-1e308, 1e308, float("inf"), float("nan")], "1e308"),
        ([5, 5], "5"),
        (["31.12.9999", "01.01.0001"], "31.12.9999"),
    ],
)
def test_compare_distributions_accepts_extreme_values(observed, fill):
    table = pa.table({"x": observed})
    bars = compare_distributions(infer_profiles(table, Spec())[0], table["x"], pa.array([fill])).bars
    assert sum(bar.observed for bar in bars) == sum(bar.filled for bar in bars) == 1


def test_render_report_shows_totals_and_row_context_only_with_cell_values(report_input):
    source = pa.concat_tables(report_input.source)
    cleaned = source.set_column(2, "amount", pa.array([4242.5, 4242.25, 1000.5, None]))
    columns = [column.model_copy(update={"kind": Kind.NUMBER}) for column in report_input.columns[2:]]
    shards = [compute_shard_totals(source[part], cleaned[part], columns, ()) for part in (slice(1), slice(1, 4))]
    report_input = replace(report_input, columns=columns, totals=Shards(shards))
    for text in ("8,484.75", "9,485.25", "+1,000.50", "+11.79%", "<small>amount</small> 4242.25"):
        assert text in render_report(report_input)
        assert text not in render_report(replace(report_input, cell_values=False))
