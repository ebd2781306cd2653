from tests.support.specs import closed_port  # noqa: F401 (a fixture)
