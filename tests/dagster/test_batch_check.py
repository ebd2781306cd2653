import json

import dagster as dg
import pyarrow.parquet as pq

from grimp_ops.dagster import build_cleaning_assets
from tests.support.specs import MARKER, generate_orders, write_spec


def test_extract_fails_batch_check_until_batch_is_accepted(tmp_path):
    def materialize_assets(**arguments):
        result = dg.materialize(assets, raise_on_error=False, **arguments)
        checks = [check for check in result.get_asset_check_evaluations() if check.asset_key.path[-1] == "extract"]
        return result, {check.check_name: check for check in checks}

    expectation = {"type": "expect_column_to_exist", "kwargs": {"column": "line_id"}}
    (tmp_path / "suite.json").write_text(json.dumps({"expectations": [expectation]}))
    assets = build_cleaning_assets(write_spec(tmp_path, source_expectations="suite.json"))
    assert materialize_assets()[0].success
    pq.write_table(generate_orders().drop_columns("status"), tmp_path / "orders.parquet")

    result, checks = materialize_assets()
    assert [event.step_key for event in result.get_step_failure_events()] == ["orders__extract"]
    assert not checks["batch"].passed and checks["batch"].metadata["column"].value == "status"
    assert MARKER not in checks["batch"].description and checks["source__expect_column_to_exist__line_id"].passed
    assert "status" in pq.read_schema(tmp_path / "out/clean.parquet").names

    config = {"ops": {"orders__extract": {"config": {"accept_batch": True}}}}
    for arguments in ({"tags": {"accept_batch": "true"}}, {"run_config": config}):
        result, checks = materialize_assets(selection="orders/extract", **arguments)
        assert result.success and "accepted as a real change" in checks["batch"].description
