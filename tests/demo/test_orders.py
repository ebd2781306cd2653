import pyarrow as pa
import pytest

from grimp_ops.demo import FDS, generate
from grimp_ops.spec import Spec


def test_generate_slices_concatenate_to_whole_table():
    whole = generate(1000, seed=3)
    slices = [generate(1000, seed=3, start=start, stop=start + 300) for start in range(0, 1000, 300)]
    assert pa.concat_tables(part.dirty for part in slices).equals(whole.dirty)
    assert not generate(1000, seed=4).dirty.equals(whole.dirty)


@pytest.mark.parametrize("fd", Spec(fds=FDS).fds, ids=str)
def test_generate_truth_satisfies_fds(fd):
    truth = generate(10_000_000, stop=20_000).truth.to_pandas()
    assert truth.groupby(list(fd.left))[fd.right].nunique().max() == 1


def test_generate_injects_errors_at_given_fractions():
    dirty, truth = (table.to_pandas() for table in generate(20_000, null_fraction=0.05, error_fraction=0.02))
    assert dirty["city"].isna().mean() == pytest.approx(0.05, abs=0.005)
    assert (dirty["city"].notna() & (dirty["city"] != truth["city"])).mean() == pytest.approx(0.02, abs=0.004)
    assert dirty["line_id"].is_unique
    assert truth["shipped_on"].isna().equals(truth["status"].isin(["open", "cancelled"]))


@pytest.mark.parametrize("row_count", [0, 1, 50])
def test_generate_without_errors_equals_truth(row_count):
    orders = generate(row_count, null_fraction=0, error_fraction=0)
    assert orders.dirty.equals(orders.truth)
    assert orders.dirty.shape == (row_count, 17)
