"""Serves a run's report. It contains cell values, so it requires permission to edit the Dag."""

from typing import Annotated

from airflow.api_fastapi.core_api.security import requires_access_dag
from airflow.models.serialized_dag import SerializedDagModel
from fastapi import Depends, FastAPI, HTTPException, Path
from fastapi.responses import HTMLResponse

from grimp_ops.airflow.connections import apply_store_connection
from grimp_ops.errors import GrimpError
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.spec import Spec
from grimp_ops.storage.artifacts import ArtifactStore

# The sandbox isolates the page's script from the user's Airflow session.
_HEADERS = {"Content-Security-Policy": "sandbox allow-scripts", "Cache-Control": "no-store"}

app = FastAPI(openapi_url=None)


@app.get("/{dag_id}/{task_id}/{report:path}", dependencies=[Depends(requires_access_dag("PUT"))])
def read_report(dag_id: str, task_id: str, report: Annotated[str, Path(pattern=r"^\w[\w/-]*\.html$")]) -> HTMLResponse:
    # The workdir and the connection come from the serialized Dag, never from the request or an XCom.
    dag = SerializedDagModel.get_dag(dag_id)
    task = dag.task_dict.get(task_id) if dag else None
    store = getattr(task, "store", None)
    if not isinstance(store, dict):
        raise HTTPException(404, "This task has no reports.")
    spec = Spec(**store)

    def read_page() -> bytes:
        connected_spec = apply_store_connection(spec, getattr(task, "store_conn_id", None))
        return (ArtifactStore(connected_spec).root / report).read_bytes()

    try:
        return HTMLResponse(call_with_error_translation("report", spec, read_page), headers=_HEADERS)
    except GrimpError:
        reason = "It was deleted, or only the workers can access that workdir. The task log has its path."
        raise HTTPException(404, f"The API server cannot read the report in {spec.workdir}. {reason}") from None
