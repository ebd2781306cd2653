# Each target installs what it needs. `python3`, of any version, only installs uv; uv gets Python 3.14.
BIN := .venv/bin
UV := $(or $(shell command -v uv),.tools/uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv --constraint constraints.txt --editable
SERVERS := $(CURDIR)/.tools/servers
WITH_SERVERS := PATH="$$PATH:$(SERVERS)/bin:$(CURDIR)/.tools/dbt/bin"
# uv installs no bytecode. Without a cache, each process that a test starts would compile torch and Airflow again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint servers celery-trial constraints

demo: .venv/base.installed
	$(BIN)/grimp-ops demo

# The files run in alphabetical order, in which the slow ones come first.
test: .venv/extras.installed servers
	$(WITH_SERVERS) OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -ra

lint: .venv/extras.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

servers: .venv/extras.installed .tools/dbt/installed
	$(BIN)/python scripts/install_servers.py "$(SERVERS)"

celery-trial: .venv/extras.installed servers
	$(WITH_SERVERS) $(BIN)/pytest -s -ra tests/airflow/celery_trial.py

constraints: | $(UV)
	$(UV) pip compile --quiet --upgrade --all-extras --no-annotate --custom-compile-command "make constraints" \
		--output-file constraints.txt pyproject.toml

.tools/uv/bin/uv:
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

.tools/dbt/installed: tests/dbt/requirements.txt tests/dbt/excludes.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .tools/dbt
	$(UV) pip install --quiet --python .tools/dbt --requirements tests/dbt/requirements.txt --excludes tests/dbt/excludes.txt
	touch $@

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/base.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) .
	touch $@

.venv/extras.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) ".[airflow,dagster,delta,iceberg,openlineage,polars,postgres,s3,bench,dev]"
	touch $@ .venv/base.installed
