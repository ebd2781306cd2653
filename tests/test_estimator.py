import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from grimp_ops import GrimpError, GrimpImputer, InputError
from tests.support.shops import build_parcels, mask_cells

TRUTH = build_parcels()
INCOMPLETE, MISSING_MASK = mask_cells(TRUTH, 0.1)


@pytest.fixture(scope="module")
def imputer():
    return GrimpImputer().fit(INCOMPLETE)


def test_transform_fills_every_missing_cell_and_changes_no_other(imputer):
    filled = imputer.transform(INCOMPLETE)
    assert filled.notna().all().all()
    pd.testing.assert_frame_equal(filled.mask(MISSING_MASK), INCOMPLETE)


def test_fit_discovers_an_fd_and_a_formula(imputer):
    filled = imputer.transform(INCOMPLETE)
    by_zip = MISSING_MASK.city & ~MISSING_MASK.zip
    by_sum = MISSING_MASK.tax & ~MISSING_MASK.net & ~MISSING_MASK.total
    assert filled.city[by_zip].equals(TRUTH.city[by_zip])
    assert filled.tax[by_sum].equals(TRUTH.tax[by_sum])
    assert set(filled.zip) <= set(TRUTH.zip)


def test_fit_depends_on_the_seed_and_preserves_torch_state(imputer):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    pd.testing.assert_frame_equal(
        clone(imputer).fit_transform(INCOMPLETE), imputer.transform(INCOMPLETE), check_exact=True
    )
    assert not GrimpImputer(model={"seed": 1}).fit_transform(INCOMPLETE).equals(imputer.transform(INCOMPLETE))
    assert torch.equal(state, torch.get_rng_state())
    assert threads == torch.get_num_threads()


def test_transform_output_for_a_row_is_independent_of_the_batch():
    truth = build_parcels().assign(net=lambda frame: frame.net * np.pi)  # no decimal places to round to
    incomplete = mask_cells(truth, 0.25)[0]
    imputer = GrimpImputer().fit(incomplete[:400])
    batch_output = imputer.transform(incomplete)
    single_row_output = pd.concat([imputer.transform(incomplete[i : i + 1]) for i in range(385, 415)])
    pd.testing.assert_frame_equal(single_row_output, batch_output[385:415], check_exact=True)


def test_transform_keeps_an_unseen_category_and_fills_its_row(imputer):
    row = TRUTH[:1].assign(luck="violet", size="huge", city=None)
    assert imputer.transform(row).iloc[0].to_dict() == row.iloc[0].to_dict() | {"city": TRUTH.city[0]}


@pytest.mark.parametrize("null_value", [None, np.nan])
def test_transform_fills_an_all_null_column_that_was_complete_in_fit(null_value):
    new_rows = build_parcels(50, seed=5)
    filled = GrimpImputer().fit(TRUTH).transform(new_rows.assign(city=null_value, total=null_value))
    assert filled.city.tolist() == new_rows.city.tolist()
    assert filled.total.tolist() == new_rows.total.tolist()


def test_load_gives_equal_output_in_a_new_process(imputer, tmp_path):
    imputer.save(tmp_path / "model")
    INCOMPLETE.to_parquet(tmp_path / "in.parquet")
    program = (
        "import pandas, grimp_ops; "
        "grimp_ops.GrimpImputer.load('model').transform(pandas.read_parquet('in.parquet')).to_parquet('out.parquet')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "out.parquet"), imputer.transform(INCOMPLETE), check_exact=True
    )


def test_save_overwrites_the_directory_of_a_loaded_model(imputer, tmp_path):
    imputer.save(tmp_path)
    GrimpImputer.load(tmp_path).save(tmp_path)
    assert GrimpImputer.load(tmp_path).transform(INCOMPLETE).equals(imputer.transform(INCOMPLETE))


def test_load_rejects_a_newer_format(imputer, tmp_path):
    imputer.save(tmp_path)
    stored = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(stored | {"format_version": 99}))
    with pytest.raises(GrimpError, match="format version 99"):
        GrimpImputer.load(tmp_path)


def test_pickle_round_trip_gives_equal_output(imputer):
    assert pickle.loads(pickle.dumps(imputer)).transform(INCOMPLETE).equals(imputer.transform(INCOMPLETE))


def test_fit_works_in_a_pipeline_on_arrays():
    features = INCOMPLETE[["net", "tax", "total"]].to_numpy()
    pipeline = clone(make_pipeline(GrimpImputer(), LinearRegression())).set_output(transform="pandas")
    assert pipeline.fit(features, TRUTH.total).score(features, TRUTH.total) > 0.95
    assert list(pipeline[0].transform(features)) == ["x0", "x1", "x2"]


def test_transform_preserves_the_index_and_dtypes():
    frame = pd.DataFrame(
        {
            "count": pd.array([0, 0, 1, 50, None] * 8, "Int16"),
            "arrow": pd.array([1, None, 3, 4, 5] * 8, "int64[pyarrow]"),
            "flag": pd.array([True, False, None, True, True] * 8, "boolean"),
            "kind": pd.Categorical(["a", "b", "a", None, "c"] * 8),
            "single": np.array([0.1, 0.2, np.nan, 0.4, 0.5] * 8, np.float32),
            "at": pd.date_range("2026-03-28", periods=40, freq="h", tz="Europe/Oslo", unit="ms").where(
                np.arange(40) != 7
            ),
        }
    ).set_axis([f"r{i // 2}" for i in range(40)])
    filled = GrimpImputer().fit_transform(frame)
    assert filled.notna().all().all()
    assert filled["count"].between(0, 50).all()
    pd.testing.assert_frame_equal(filled.mask(frame.isna().to_numpy()), frame)


@pytest.mark.parametrize("row_count", [0, 1, 2])
def test_fit_transform_accepts_tiny_frames(row_count):
    frame = pd.DataFrame({"a": ["X", None], "b": [1.5, np.nan], "none": [None, None]})[:row_count]
    filled = GrimpImputer().fit_transform(frame)
    assert (filled.a.tolist(), filled.b.tolist()) == (["X"] * row_count, [1.5] * row_count)
    assert filled["none"].isna().all()


def test_transform_obeys_declared_rules_and_keys():
    incomplete = INCOMPLETE.assign(id=np.where(np.arange(len(INCOMPLETE)) == 3, np.nan, np.arange(len(INCOMPLETE))))
    rules = {"luck": {"allowed": ["red"]}, "size": {"fill": False}, "net": {"min": 150}}
    filled = GrimpImputer(key="id", columns=rules).fit_transform(incomplete)
    assert set(filled.luck[MISSING_MASK.luck]) == {"red"}
    assert filled.net[MISSING_MASK.net].min() >= 150
    assert filled[["id", "size"]].equals(incomplete[["id", "size"]])


def test_fit_and_transform_name_the_cause_of_invalid_input(imputer):
    with pytest.raises(NotFittedError):
        GrimpImputer().transform(INCOMPLETE)
    with pytest.raises(InputError, match="Did you mean 'city'"):
        GrimpImputer(fds=["zip -> cty"]).fit(INCOMPLETE)
    with pytest.raises(InputError, match="'city' is missing"):
        imputer.transform(INCOMPLETE.drop(columns="city"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_fit_rejects_cuda_without_a_device():
    with pytest.raises(InputError, match="no CUDA device"):
        GrimpImputer(model={"device": "cuda"}).fit(INCOMPLETE)


def test_transform_extrapolates_a_formula(imputer):
    row = TRUTH[:1].assign(net=900.0, tax=45.5, total=np.nan)
    assert imputer.transform(row).total[0] == 945.5


def test_transform_extrapolates_dates():
    def build_orders(start):
        ordered = pd.Timestamp(start) + pd.to_timedelta(np.arange(600) * 73, "min")
        lag = pd.to_timedelta(np.random.default_rng(0).integers(20, 28, 600), "h")
        return pd.DataFrame({"ordered": ordered, "shipped": ordered + lag})

    new_rows = build_orders("2026-03-01")
    filled = (
        GrimpImputer()
        .fit(build_orders("2026-01-01"))
        .transform(new_rows.assign(shipped=new_rows.shipped.mask(new_rows.index % 2 == 0)))
    )
    assert (filled.shipped - new_rows.shipped).abs().max() < pd.Timedelta(hours=8)


def test_transform_output_is_independent_of_the_chunk_size(imputer, monkeypatch):
    frame = INCOMPLETE.astype({"city": "category"})
    expected = imputer.transform(frame)
    monkeypatch.setattr("grimp_ops.impute.ledger._MAX_BATCH_CELL_COUNT", 1500)
    pd.testing.assert_frame_equal(imputer.transform(frame), expected, check_exact=True)


def test_check_estimator_passes():
    check_estimator(GrimpImputer(model={"epochs": 1}), on_skip=None)


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_transform_returns_reordered_columns_in_the_fitted_order(imputer, output):
    configured = pickle.loads(pickle.dumps(imputer)).set_output(transform=output)
    pd.testing.assert_frame_equal(configured.transform(INCOMPLETE.iloc[:, ::-1]), imputer.transform(INCOMPLETE))


def test_fit_on_an_array_deletes_the_feature_names_of_an_earlier_fit():
    imputer = GrimpImputer().fit(TRUTH[:2]).fit([[1.5, "a"], [None, "a"]])
    assert list(imputer.get_feature_names_out()) == ["x0", "x1"]
    assert imputer.transform([[None, "a"]]).tolist() == [[1.5, "a"]]


def test_load_migrates_a_format_1_record(imputer, tmp_path):
    imputer.save(tmp_path)
    (tmp_path / "imputer.json").write_text(json.dumps({"parameters": {"key": ["zip"]}, "named": True}))
    loaded = GrimpImputer.load(tmp_path)
    assert (loaded.key, list(loaded.feature_names_in_)) == (["zip"], list(TRUTH))
