import dagster as dg

from grimp_ops import Spec
from grimp_ops.dagster import WarehouseResource, build_cleaning_assets
from grimp_ops.demo.shop import FOREIGN_KEYS, KEYS, write_shop_files


def test_build_cleaning_assets_materializes_asset_for_each_target(tmp_path):
    write_shop_files(tmp_path, 200)
    tables = {name: {"source": tmp_path / f"{name}.parquet", "key": key} for name, key in KEYS.items()}
    for name in ("orders", "products"):
        tables[name]["target"] = {"connection": "warehouse", "table": name}
    spec = Spec(name="shop", workdir=tmp_path / "work", tables=tables, foreign_keys=FOREIGN_KEYS, model={"epochs": 1})
    resources = {"warehouse": WarehouseResource(url=f"duckdb:///{tmp_path}/warehouse.duckdb")}
    result = dg.materialize(build_cleaning_assets(spec), resources=resources)
    row_counts = {
        event.asset_key.path[-1]: event.materialization.metadata["dagster/row_count"].value
        for event in result.get_asset_materialization_events()
        if "tables" in event.asset_key.path
    }
    assert row_counts == {"orders": 200, "products": 60}
    assert "orders_same_keys" in {check.check_name for check in result.get_asset_check_evaluations()}
