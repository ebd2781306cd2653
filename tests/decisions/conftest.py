from tests.support.runs import first_run, warm_spec  # noqa: F401 (fixtures)
from tests.support.warehouses import database, duck, sqlite  # noqa: F401 (fixtures)
