import pyarrow.parquet as pq

from grimp_ops.pipeline import Run, run_all
from grimp_ops.spec import Spec
from tests.support.specs import generate_orders, write_spec


def test_extract_operator_passes_batch_failure_to_callback_until_batch_is_accepted(tmp_path, dags):
    spec, message_path = write_spec(tmp_path), tmp_path / "message.txt"
    run_all(Run(Spec.load(spec)))
    pq.write_table(generate_orders().slice(0, 3), tmp_path / "orders.parquet")
    body = f"""
        import pathlib
        def write_message(context): pathlib.Path({str(message_path)!r}).write_text(str(context["exception"]))
        arguments = dict(on_failure_callback=write_message, retries=1)
        CleaningTaskGroup(spec={str(spec)!r}, until="detect", default_args=arguments)
    """
    dag_file = dags.write_dag(body)
    result = dags.run_dag(dag_file)
    assert result.states == {"clean.extract": "failed", "clean.detect": "upstream_failed"}
    assert result.tries["clean.extract"] == 1
    assert "batch: There are 3 rows, and about 600 are expected" in message_path.read_text()
    assert result.xcoms["clean.extract", "_link_ReportLink"].endswith("report.html")
    assert dags.run_dag(dag_file, run_conf={"accept_batch": True}).state == "success"
