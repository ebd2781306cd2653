import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grimp_ops.pipeline import Run, run_all
from grimp_ops.spec import Spec
from tests.support.reviews import MARKUP, SPEC_TEXT


@pytest.fixture(scope="session")
def first_review_directory(tmp_path_factory):
    """A finished run, in which 3 cells of `city` are repaired from Housten, and others are filled or repaired."""
    directory = tmp_path_factory.mktemp("review")
    cities = ["Houston", "Dallas", "Austin"] * 100
    cities[0] = cities[3] = cities[6] = "Housten"
    cities[1] = cities[4] = None
    cities[2] = MARKUP
    table = pa.table({"id": range(300), "zip": ["a77", "b75", "c78"] * 100, "city": cities, "age": [None, *range(299)]})
    pq.write_table(table, directory / "towns.parquet")
    (directory / "towns.yaml").write_text(SPEC_TEXT)
    run_all(Run(Spec.load(directory / "towns.yaml")))
    return directory


@pytest.fixture
def spec_path(first_review_directory, tmp_path):
    shutil.copytree(first_review_directory, tmp_path / "review")
    return tmp_path / "review/towns.yaml"
