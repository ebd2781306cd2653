from dataclasses import replace

import numpy as np
import pandas as pd

from grimp_ops import GrimpImputer
from grimp_ops.model.experts import boosted_trees
from tests.support.shops import mask_cells


def test_boosted_trees_expert_fits_a_sharp_threshold_and_reloads(tmp_path, monkeypatch):
    monkeypatch.setattr(boosted_trees, "PARAMETERS", replace(boosted_trees.PARAMETERS, min_row_count=1000))
    truth = pd.DataFrame(np.random.default_rng(0).random((3000, 3)).round(3), columns=list("abc"))
    truth["fee"] = (10 * ((truth.a > 0.31) & (truth.b < 0.77)) + truth.c).round(2)
    incomplete, is_hidden = mask_cells(truth, 0.1, ["fee"])
    imputer = GrimpImputer().fit(incomplete)
    trees = imputer.model_.structure.experts[3][-1]
    assert trees.kind == "boosted_trees"
    assert trees.error < 0.3
    expected = imputer.transform(incomplete)
    imputer.save(tmp_path)
    assert GrimpImputer.load(tmp_path).transform(incomplete).equals(expected)
    assert (expected.fee - truth.fee)[is_hidden.fee].abs().median() < 0.2
