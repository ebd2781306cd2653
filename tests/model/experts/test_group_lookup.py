from dataclasses import replace

import pyarrow as pa
import pytest
from upath import UPath

import grimp_ops
from grimp_ops import GrimpImputer, Spec
from grimp_ops.model import train_model, trainer
from grimp_ops.model.experts import group_lookup
from tests.support.graphs import build_graph
from tests.support.shops import build_parcels, mask_cells

INCOMPLETE, IS_HIDDEN = mask_cells(build_parcels(400, postcodes=20)[["zip", "city", "luck"]], 0.1, ["city"])


@pytest.mark.parametrize(("discover_fds", "expected_reason"), [(True, "determined"), (False, "predicted")])
def test_clean_reports_determined_only_with_a_known_fd(discover_fds, expected_reason):
    changes = grimp_ops.clean(INCOMPLETE, detect={"discover_fds": discover_fds}, fill="all").changes
    assert changes.reason.tolist() == [expected_reason] * IS_HIDDEN.city.sum()


def test_imputer_fit_discovers_fds():
    first_lookup = GrimpImputer().fit(INCOMPLETE).model_.structure.lookups[1][0]
    assert first_lookup.is_fd
    assert [part.column_index for part in first_lookup.group_key] == [0]


@pytest.mark.parametrize("is_pruned", [False, True])
def test_group_lookup_counts_rows_outside_the_training_sample(tmp_path, monkeypatch, is_pruned):
    monkeypatch.setattr(trainer, "MAX_SAMPLE_CELL_COUNT", 7 * 500)
    if is_pruned:
        parameters = replace(group_lookup.PARAMETERS, max_unpruned_row_count=1000, large_entry_count=500)
        monkeypatch.setattr(group_lookup, "PARAMETERS", parameters)
    truth = build_parcels(3000, postcodes=1000)
    incomplete = truth.assign(city=truth.city.mask(~truth.zip.duplicated() & (truth.index % 5 == 0)))
    model = train_model(build_graph(incomplete, Spec(fds=["zip -> city"])), Spec(), UPath(tmp_path))
    prediction = model.predict_null_cells(pa.table(incomplete), ["city"])["city"]
    assert prediction.value.to_pylist() == truth.city[prediction.rows].tolist()
    assert model.structure.lookups[1][0].is_pruned == is_pruned
