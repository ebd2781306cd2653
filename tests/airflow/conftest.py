import pytest

from tests.support.dag_tester import start_dag_tester
from tests.support.specs import closed_port  # noqa: F401 (a fixture)


@pytest.fixture(scope="session")
def dags(tmp_path_factory):
    with start_dag_tester(tmp_path_factory.mktemp("airflow")) as tester:
        yield tester
