"""The rounding allowance of a discovered formula goes to the column that was computed."""

import numpy as np
import pyarrow as pa

from grimp_ops import Spec
from grimp_ops.graph.formula_table import build_formula_table
from grimp_ops.graph.table_graph import convert_to_matrix, encode_edges
from grimp_ops.model.formula_solver import CalibratedFormula
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.statistics.formula_discovery import find_formulas


def test_calibrate_formula_gives_no_allowance_to_ambiguous_input():
    rng = np.random.default_rng(6)
    net, rate = rng.integers(1000, 90_000, 600) / 100, rng.integers(300, 450, 600) / 1000
    source = pa.table({"net": net, "rate": rate, "tax": (net * rate).round(2)})
    columns = infer_profiles(source, Spec())
    table = build_formula_table(columns, convert_to_matrix(encode_edges(source, columns)))
    (fitted,) = find_formulas(table, ())
    formula = CalibratedFormula.calibrate_formula(fitted, table)
    assert formula.solve_column("tax", table, None)[1].min() > 0.95
    assert formula.solve_column("net", table, None)[1].max() < 0.6
