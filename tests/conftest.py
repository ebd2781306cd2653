import pytest
from hypothesis import HealthCheck, settings

from tests.support.s3 import start_s3

pytest_plugins = ["tests.support.mariadb", "tests.support.postgres"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with start_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server
