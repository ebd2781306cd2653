from tests.support.warehouses import database, duck, sqlite  # noqa: F401 (fixtures)
