"""Whole runs from one lakehouse table to another, locally and on S3."""

import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

from grimp_ops import GrimpError, Spec, undo
from grimp_ops.airflow import target_asset
from grimp_ops.pipeline import Run, roll_back, run_all
from tests.support.s3 import SECRET

CITIES = ["Ashford", "Elmhurst", "Oakdale"]


def build_rows(ids):
    """Every 50th row lacks its city."""
    cities = [CITIES[i % 3] if i % 50 else None for i in ids]
    return pa.table({"id": ids, "zip": [f"Z{i % 3}" for i in ids], "city": cities})


def build_spec(tables, **spec_keys):
    endpoints = {"source": tables.get_source("raw"), "target": tables.get_endpoint("clean")}
    return Spec(**endpoints | tables.spec_keys | spec_keys, key="id", fds="zip -> city", model={"epochs": 1})


@pytest.mark.parametrize("store", ["local", "s3"])
def test_run_all_publishes_cleaned_table_and_ledger(tables_class, tmp_path, request, store):
    tables = tables_class(tmp_path, request.getfixturevalue("s3") if store == "s3" else None)
    tables.append_rows("raw", build_rows(range(120)))
    spec = build_spec(tables)
    first_run = run_all(Run(spec))
    published, ledger = tables.read_rows("clean"), tables.read_rows("clean_changes")
    assert published["city"].to_pylist() == CITIES * 40
    assert undo(published, ledger).to_pylist() == build_rows(range(120)).to_pylist()
    assert all(step.cached for step in run_all(Run(spec)).steps[1:])
    assert tables.count_commits("clean") == tables.count_commits("raw") == 1
    stored_files = (path for path in Path(spec.workdir).rglob("*") if path.is_file())
    assert SECRET not in f"{first_run!r} {spec!r} {target_asset(spec)!r}"
    assert not any(SECRET.encode() in path.read_bytes() for path in stored_files)


@pytest.mark.parametrize("strategy", ["replace", "merge"])
def test_rollback_restores_rows_and_ledger(tables, strategy):
    tables.append_rows("raw", build_rows(range(120)))
    spec = build_spec(tables, publish={"strategy": strategy})
    run_all(Run(spec, "first"))
    expected = [tables.read_rows(name).sort_by("id") for name in ("clean", "clean_changes")]
    tables.append_rows("raw", build_rows(range(145, 155)))
    run_all(Run(spec, "second"))
    assert len(tables.read_rows("clean")) == 130
    roll_back(Run(spec, "first"))
    assert [tables.read_rows(name).sort_by("id") for name in ("clean", "clean_changes")] == expected


def test_run_all_adopts_hand_edit_only_on_request(delta_tables):
    delta_tables.append_rows("raw", build_rows(range(120)))
    spec = build_spec(delta_tables)
    run_all(Run(spec))
    delta_tables.load_table("clean").update(new_values={"city": "Birchwood"}, predicate="id = 50")
    with pytest.raises(GrimpError, match="--adopt-edits"):
        run_all(Run(spec))
    for publish in ({"hand_edits": "adopt"}, {}):
        run_all(Run(spec.replace(publish=publish)))
        assert delta_tables.read_rows("clean").sort_by("id")["city"][50].as_py() == "Birchwood"
    assert "decision" in delta_tables.read_rows("clean_changes")["reason"].to_pylist()


def test_load_resolves_relative_lakehouse_paths(tmp_path, monkeypatch):
    catalog = {"uri": "sqlite:///catalog.db", "warehouse": "lake", "token": "${TOKEN}", "s3.anonymous": True}
    keys = {"source": {"delta": "raw"}, "target": {"iceberg": "shop.clean", "catalog": catalog}}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(keys))
    monkeypatch.setenv("TOKEN", SECRET)
    spec = Spec.load(tmp_path / "spec.yaml")
    assert spec.source.delta == str(tmp_path / "raw")
    expected = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": str(tmp_path / "lake"), "token": SECRET}
    assert spec.target.build_properties() == expected | {"s3.anonymous": "true"}


@pytest.mark.parametrize("catalog", [{"type": SECRET}, {"uri": "sqlite:////missing/catalog.db", "token": SECRET}])
def test_run_all_reports_invalid_catalog_without_its_properties(tmp_path, catalog):
    with pytest.raises(GrimpError, match="'catalog'") as caught:
        run_all(Run(Spec(source={"iceberg": "shop.raw", "catalog": catalog}, workdir=tmp_path)))
    assert SECRET not in str(caught.value)


def test_import_loads_no_optional_library():
    modules = "grimp_ops.api, grimp_ops.cli.init, grimp_ops.connectors.lakehouse.connector"
    script = f"import sys, {modules}; print(*{{'polars', 'deltalake', 'pyiceberg', 'openlineage'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
