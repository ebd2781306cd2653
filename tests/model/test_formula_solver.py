import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from upath import UPath

import grimp_ops
from grimp_ops.graph.table_graph import TableGraph
from grimp_ops.model import Model, train_model
from grimp_ops.spec import Spec
from tests.support.formulas import generate_inputs
from tests.support.graphs import build_graph

FAST_MODEL = {"epochs": 2}


def generate_sales(row_count=1000, seed=0):
    inputs = generate_inputs(row_count, seed)
    sales = (inputs.list_price * inputs.units * (1 - inputs.discount)).round(2)
    return inputs[["sku", "units", "discount"]].assign(sales=sales)


def clean_hidden_cells(truth, rows_by_name, **settings):
    """Return the ledger rows of the hidden cells by column name, with their `error`."""
    frame = truth.assign(**{name: truth[name].mask(truth.index.isin(rows)) for name, rows in rows_by_name.items()})
    result = grimp_ops.clean(frame, model=FAST_MODEL, **settings)
    return {
        name: result.changes[result.changes["column"] == name]
        .set_index("row")
        .loc[list(rows)]
        .assign(error=(result.table[name] - truth[name]).abs())
        for name, rows in rows_by_name.items()
    }


@pytest.fixture(scope="module")
def invoice_entries():
    frame = generate_inputs()[["units", "price", "shipping", "start", "duration"]]
    frame = frame.eval("net = units * price").eval("tax = 0.05 * net").round({"net": 2, "tax": 2})
    frame["total"] = (frame.net + frame.tax + frame.shipping).round(2)
    frame["end"] = frame.start + pd.to_timedelta(frame.duration, "D")
    chained, ambiguous = range(0, 1000, 50), range(1, 1000, 100)
    rows_by_name = {name: sorted([*chained, *ambiguous]) for name in ("net", "total")}
    rows_by_name |= {"tax": chained, "price": ambiguous, "units": range(2, 1000, 50), "end": range(3, 1000, 50)}
    return clean_hidden_cells(frame, rows_by_name, null_means="missing")


def test_clean_chains_formulas(invoice_entries):
    for name in ("net", "tax", "total"):
        entries = invoice_entries[name].loc[list(range(0, 1000, 50))]
        assert (entries.error < 0.011).all()
        assert set(entries.reason) == {"determined"}


def test_clean_solves_for_input_and_date(invoice_entries):
    assert (invoice_entries["units"].error == 0).all()
    assert (invoice_entries["end"].error == pd.Timedelta(0)).all()
    assert set(invoice_entries["end"].evidence) == {"end = start + duration (in days)"}


def test_clean_only_suggests_ambiguous_solution(invoice_entries):
    entries = invoice_entries["net"].loc[list(range(1, 1000, 100))]
    assert set(entries.action) == {"left_empty"}
    assert set(entries.evidence) == {"tax = 0.05 * net"}
    assert (entries.confidence < 0.2).all()


def test_clean_states_exception_rate_as_confidence():
    random, frame = np.random.default_rng(0), generate_inputs()[["units", "price"]].eval("y = units * price")
    frame["y"] = (frame.y * np.where(random.random(1000) < 0.08, random.uniform(0.3, 0.9, 1000), 1)).round(2)
    entries = clean_hidden_cells(frame, {"y": range(0, 1000, 20)})["y"]
    assert set(entries.action) == {"left_empty"}
    assert entries.confidence.between(0.89, 0.94).all()


def test_clean_abstains_in_rows_marked_as_exceptions():
    frame = generate_inputs()[["units", "price"]].assign(status=np.where(np.arange(1000) % 15, "paid", "refunded"))
    frame["y"] = (frame.units * frame.price * np.where(frame.status == "paid", 1, np.linspace(0.1, 0.9, 1000))).round(2)
    entries = clean_hidden_cells(frame, {"y": range(0, 1000, 20)})["y"]
    assert (entries.action == "filled").tolist() == (frame.status[::20] == "paid").tolist()
    assert entries.error.max() < 0.011


def test_clean_fills_mostly_null_result_of_declared_formula():
    frame = generate_inputs().head(40)[["units", "price", "shipping"]].eval("y = units * units * price - shipping")
    entries = clean_hidden_cells(frame.round(2), {"y": range(6, 40)}, formulas=["y = units * units * price - shipping"])
    assert (entries["y"].error < 1e-9).all()


def test_clean_derives_last_unknown_from_estimates():
    frame = generate_inputs()[["units", "price", "shipping"]].eval("net = units * price").eval("total = net + shipping")
    frame = frame.round(2)
    frame.loc[::40, ["units", "net", "total"]] = np.nan
    result = grimp_ops.clean(frame, model=FAST_MODEL, fill="all")
    table = result.table
    assert np.allclose(table.total, table.units * table.price + table.shipping)
    assert np.allclose(table.net, table.units * table.price)
    assert (result.changes.confidence < 0.5).all()


def test_clean_abstains_where_formulas_conflict():
    frame = generate_inputs()[["units", "price", "shipping"]].eval("net = units * price").eval("total = net + shipping")
    frame.loc[0, "total"] += 7
    entries = clean_hidden_cells(frame.round(2), {"net": [0, 100]})["net"]
    assert entries.action.tolist() == ["left_empty", "filled"]


def test_load_adds_constants_of_later_rows(tmp_path):
    spec, directory = Spec(model=FAST_MODEL), UPath(tmp_path)
    model = train_model(build_graph(generate_sales(), spec), spec, directory / "model")
    later = pa.table({"sku": ["new"] * 3, "units": [1, 2, 7], "discount": [0, 0.1, 0.2], "sales": [12.34, 22.21, None]})
    model.write_counts(TableGraph.from_table(later, model.columns, []), directory / "counts")
    prediction = Model.load(directory / "model", [directory / "counts"]).predict_null_cells(later, ["sales"])["sales"]
    assert (prediction.value.to_pylist(), prediction.is_determined.tolist()) == (["69.1"], [True])
    assert prediction.evidence.to_pylist() == ["sales = constant(sku) * units * (1 - discount)"]


def test_predict_cells_leaves_own_constant_out():
    frame, spec = generate_sales(), Spec(model=FAST_MODEL)
    frame.loc[0, "sku"] = "unique"
    model, is_hidden = train_model(build_graph(frame, spec), spec), np.arange(1000) < 2
    prediction = model.predict_cells(pa.table(frame), {"sales": is_hidden})["sales"]
    assert (prediction.value_confidence > 0.95).tolist() == [False, True]


def test_transform_solves_group_formula_after_save(tmp_path):
    grimp_ops.GrimpImputer(model=FAST_MODEL).fit(generate_sales()).save(tmp_path)
    truth = generate_sales(seed=1).head(100)
    filled = grimp_ops.GrimpImputer.load(tmp_path).transform(truth.assign(sales=np.nan))
    assert (filled.sales - truth.sales).abs().max() < 0.011
