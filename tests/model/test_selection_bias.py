import numpy as np
import pandas as pd
import pytest

from grimp_ops import GrimpImputer

ROW_COUNT = 3000


def build_salaries():
    """Return a table whose columns are noisy views of one latent variable."""
    rng = np.random.default_rng(0)
    views = rng.normal(size=ROW_COUNT) + rng.normal(size=(6, ROW_COUNT))
    table = pd.DataFrame(views[:5].T.round(2), columns=["salary", "age", "tenure", "rent", "savings"])
    return table.assign(grade=np.where(views[5] > 0.6, "senior", "junior"))


TRUTH = build_salaries()


def fit_with_nulls(column_name, null_probabilities):
    is_hidden = np.random.default_rng(1).random(ROW_COUNT) < null_probabilities
    incomplete = TRUTH.assign(**{column_name: TRUTH[column_name].mask(is_hidden)})
    return GrimpImputer().fit(incomplete), incomplete, is_hidden


def transform_without_correction(imputer, table):
    imputer.model_._record = imputer.model_._record.model_copy(update={"null_slopes": ()})
    return imputer.transform(table)


@pytest.mark.parametrize("ascending", [True, False])
def test_transform_halves_the_bias_of_numbers_that_are_missing_by_their_value(ascending, tmp_path):
    imputer, incomplete, is_hidden = fit_with_nulls("salary", 0.6 * TRUTH.salary.rank(ascending=ascending, pct=True))
    imputer.save(tmp_path)
    corrected, uncorrected = imputer.transform(incomplete), transform_without_correction(imputer, incomplete)
    bias, uncorrected_bias = ((filled.salary - TRUTH.salary)[is_hidden].mean() for filled in (corrected, uncorrected))
    assert abs(bias) < abs(uncorrected_bias) / 2
    assert GrimpImputer.load(tmp_path).transform(incomplete).equals(corrected)


def test_transform_favors_a_category_that_is_missing_more_often():
    imputer, incomplete, is_hidden = fit_with_nulls("grade", np.where(TRUTH.grade == "senior", 0.5, 0.1))
    fills = imputer.transform(incomplete), transform_without_correction(imputer, incomplete)
    accuracy, uncorrected_accuracy = ((filled.grade == TRUTH.grade)[is_hidden].mean() for filled in fills)
    assert accuracy > uncorrected_accuracy + 0.05


@pytest.mark.parametrize("null_probabilities", [0.3, 0.6 * TRUTH.age.rank(pct=True)], ids=["random", "other_column"])
def test_fit_null_slopes_finds_none_for_nulls_with_another_cause(null_probabilities):
    imputer, _, _ = fit_with_nulls("salary", null_probabilities)
    assert imputer.model_._record.null_slopes == ()
