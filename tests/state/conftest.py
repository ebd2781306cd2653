from tests.support.runs import first_run, warm_spec  # noqa: F401 (fixtures)
