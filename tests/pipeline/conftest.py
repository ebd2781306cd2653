from tests.support.runs import expected_files, first_run, warm_spec  # noqa: F401 (fixtures)
