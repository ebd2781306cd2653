"""Invariants of every run, over generated tables of every supported type and over extreme values."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from math import inf, isfinite, nan

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import grimp_ops
from grimp_ops.data.schemas import CHANGING_ACTIONS

BASE_TIMESTAMP = datetime(2026, 3, 28, 12)

# For each type, a function from a small integer to a value.
TYPES = {
    "int8": (pa.int8(), lambda n: 127 - n),
    "uint64": (pa.uint64(), lambda n: 2**64 - 1 - n),
    "int64": (pa.int64(), lambda n: n * 100),
    "float32": (pa.float32(), lambda n: n / 10),
    "float64": (pa.float64(), lambda n: n / 3),
    "decimal": (pa.decimal128(38, 14), lambda n: Decimal(n) / 8),
    "bool": (pa.bool_(), lambda n: n % 2 == 0),
    "date": (pa.date32(), lambda n: date(2026, 1, 1) + timedelta(n)),
    "seconds": (pa.timestamp("s"), lambda n: BASE_TIMESTAMP + timedelta(hours=n)),
    "zoned": (pa.timestamp("ns", "Europe/Berlin"), lambda n: BASE_TIMESTAMP + timedelta(hours=n, microseconds=n)),
    "time": (pa.time64("us"), lambda n: time(n)),
    "duration": (pa.duration("ms"), lambda n: timedelta(seconds=n)),
    "string": (pa.string(), lambda n: f'Zürich, "{n}"\n'),
    "large_string": (pa.large_string(), lambda n: f"0{n}100"),
    "number_as_text": (pa.string(), lambda n: f"{n}.50"),
    "date_as_text": (pa.string(), lambda n: f"{13 + n}/01/2026"),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), lambda n: f"kind {n}"),
    "binary": (pa.binary(), lambda n: bytes([n, 255])),
    "list": (pa.list_(pa.int32()), lambda n: [n] * n),
    "struct": (pa.struct({"n": pa.int64()}), lambda n: {"n": n}),
    "null": (pa.null(), lambda n: None),
}
RULES = {"amount": {"min": 10, "max": 60}, "status": {"allowed": ["open", "closed"]}}


def generate_table(names, row_count, null_fraction, seed):
    """Return columns that depend on one latent variable, with noise and nulls, and two that violate their rules."""
    generator = np.random.default_rng(seed)
    latent_values = generator.integers(8, size=row_count)

    def generate_column(arrow_type, make_value):
        numbers = np.where(generator.random(row_count) < 0.03, generator.integers(12, size=row_count), latent_values)
        return pa.array(
            [None if generator.random() < null_fraction else make_value(int(n)) for n in numbers], arrow_type
        )

    columns_with_rules = {
        "amount": generate_column(pa.int32(), lambda n: 10 + 7 * n),
        "status": generate_column(pa.string(), lambda n: ["open", "closed", "opne"][n // 4]),
    }
    return pa.table(
        {"id": np.arange(row_count), **columns_with_rules, **{name: generate_column(*TYPES[name]) for name in names}}
    )


def format_cells(table):
    """Return the `repr` of each cell, so that NaN equals NaN and differs from null."""
    return {(r, name): repr(v) for name in table.column_names for r, v in enumerate(table[name].to_pylist())}


def check_invariants(source, **spec_keys):
    """Return the values that the run wrote, by column."""
    result = grimp_ops.clean(source, gates={"max_changed": 1}, model={"epochs": 1}, **spec_keys)
    changes = [change for change in result.changes.to_pylist() if change["action"] in CHANGING_ACTIONS]
    before, after = format_cells(source), format_cells(result.table)
    assert result.table.schema == source.schema
    assert {cell for cell in before if before[cell] != after[cell]} == {(c["row"], c["column"]) for c in changes}
    assert format_cells(grimp_ops.undo(result.table, result.changes)) == before
    written = {name: [] for name in source.column_names}
    for change in changes:
        if change["action"] != "nulled":
            written[change["column"]].append(result.table[change["column"]][change["row"]].as_py())
    return written


@settings(max_examples=12, phases=[Phase.explicit, Phase.generate])
@example(names=list(TYPES), row_count=150, null_fraction=0.1, seed=0, fill="all")
@example(names=list(TYPES), row_count=0, null_fraction=0.1, seed=0, fill="all")
@given(
    names=st.lists(st.sampled_from(list(TYPES)), unique=True, max_size=6),
    row_count=st.sampled_from([120, 40, 5, 1]),
    null_fraction=st.sampled_from([0.1, 0.5, 0.95, 0]),
    seed=st.integers(0, 999),
    fill=st.sampled_from(["all", "confident"]),
)
def test_clean_changes_only_ledger_cells_and_writes_valid_values(names, row_count, null_fraction, seed, fill):
    source = generate_table(names, row_count, null_fraction, seed)
    written = check_invariants(source, key="id", columns=RULES, fill=fill, shard_rows=64)
    assert not written["id"]
    assert all(10 <= amount <= 60 for amount in written["amount"])
    assert set(written["status"]) <= {"open", "closed"}
    for name in {"uint64", "string", "large_string", "dictionary"} & set(names):
        assert set(written[name]) <= set(source[name].to_pylist()) - {None}
    for name in {"binary", "list", "struct", "null"} & set(names):
        assert not written[name]
    if "number_as_text" in names:
        assert all(text == f"{float(text):.2f}" for text in written["number_as_text"])
    if "date_as_text" in names:
        assert all(datetime.strptime(text, "%d/%m/%Y") for text in written["date_as_text"])
    if fill == "all" and row_count >= 120 and null_fraction == 0.1:
        assert written["amount"] and written["status"]


EXTREMES = {
    "infinities": [inf, -inf, 1.5, 2.5, None],
    "nan_beside_null": [nan, None, 1.5, 2.5, -0.0],
    "huge": [1e308, -1e308, 1.7e308, 5e-324, None],
    "one_huge": [1e308, None, *np.arange(58) / 7],
    "as_text": ["1e308", "inf", "NaN", "1e999", None, *map(str, range(25))],
    "nul_bytes": ["a\0b", "a\0c", "a", "\0", None],
    "whole_limits": [2**63 - 1, -(2**63), 0, 1, None],
}


@pytest.mark.parametrize("fill", ["confident", "all"])
def test_clean_preserves_extreme_values_and_never_imputes_them(fill):
    columns = {name: values * (60 // len(values)) for name, values in EXTREMES.items()}
    columns["long"] = ["x" * 10_000_000, None, *["short", "other"] * 29]
    written = check_invariants(pa.table(columns), fill=fill)
    assert all(isfinite(n) for name in ("infinities", "nan_beside_null", "huge", "one_huge") for n in written[name])
    assert all(isfinite(float(text)) for text in written["as_text"])
    assert set(written["nul_bytes"]) <= set(EXTREMES["nul_bytes"])


@pytest.mark.parametrize("cell", ["1e308", "inf", "a\0b", "x" * 10_000_000], ids=lambda cell: repr(cell[:6]))
def test_clean_preserves_extreme_csv_cell(cell, tmp_path):
    text = "n,town\n" + "".join(f"{cell if n == 30 else n},Town {n % 3}\n" for n in range(40))
    (tmp_path / "in.csv").write_text(text)
    grimp_ops.clean(tmp_path / "in.csv", target=tmp_path / "out.csv", model={"epochs": 1})
    assert (tmp_path / "out.csv").read_text() == text
