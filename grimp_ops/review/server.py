"""The review page's HTTP interface. Every request needs the token, and must come from the page's own origin."""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hmac import compare_digest
from importlib.resources import files
from itertools import islice
from secrets import token_urlsafe
from threading import Lock
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from grimp_ops.decisions.service import ConflictError
from grimp_ops.errors import GrimpError, InputError
from grimp_ops.pipeline.error_translation import call_with_error_translation
from grimp_ops.review.session import DecisionRequest, ReviewSession
from grimp_ops.spec import Spec
from grimp_ops.state.run_history import RunHistory, RunState
from grimp_ops.storage.artifacts import ArtifactStore

HOST = "127.0.0.1"
_HOST_NAMES = (HOST, "localhost")  # any other name in the Host header indicates DNS rebinding
_MAX_LISTED_RUN_COUNT = 100
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Offset = Annotated[int, Query(ge=0, lt=2**62)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Id = Annotated[int, Query(ge=0, lt=2**64)]


class WithdrawalRequest(BaseModel):
    decided_at: str | None = None
    decision_id: str | None = None


class SessionCache:
    """Holds the session of the run that was requested last, and serializes its use."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._lock = spec, Lock()
        self._cached: tuple[tuple[str, str | None], ReviewSession] | None = None
        self._run_by_name: dict[str, RunState] = {}

    def list_runs(self) -> dict[str, RunState]:
        """Return the newest runs that have a ledger, by their directory name."""
        runs = RunHistory(ArtifactStore(self._spec)).list_runs()
        imputed = (run for run in runs if (record := run.read_step("impute")) and record.result)
        self._run_by_name = {run.directory.name: run for run in islice(imputed, _MAX_LISTED_RUN_COUNT)}
        return self._run_by_name

    def call_session[T](self, run_name: str, function: Callable[[ReviewSession], T]) -> T:
        with self._lock:
            return call_with_error_translation("review", self._spec, lambda: function(self._open_session(run_name)))

    def _open_session(self, run_name: str) -> ReviewSession:
        run = self._run_by_name.get(run_name) or self.list_runs().get(run_name)
        record = run.read_step("impute") if run else None
        if run is None or record is None:
            raise InputError("That run is no longer in the workdir. Reload the page.")
        if self._cached and self._cached[0] != (run_name, record.artifact):
            self._cached[1].groups.close()
            self._cached = None
        self._cached = self._cached or ((run_name, record.artifact), ReviewSession(self._spec, run))
        return self._cached[1]


def create_app(spec: Spec, token: str) -> FastAPI:
    app, sessions = FastAPI(openapi_url=None), SessionCache(spec)

    @app.middleware("http")
    async def authorize_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        own_origin = f"http://{request.headers.get('host')}"
        given_token = request.headers.get("x-review-token") or request.query_params.get("token", "")
        is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and request.url.path != "/"
        if (
            request.url.hostname not in _HOST_NAMES
            or request.headers.get("origin", own_origin) != own_origin
            or is_foreign
        ):
            response: Response = PlainTextResponse("Requests from other origins are refused.", 403)
        elif not compare_digest(given_token.encode(), token.encode()):
            response = PlainTextResponse("Open the URL that `grimp-ops review` printed: it contains the token.", 403)
        else:
            response = await call_next(request)
        response.headers.update(_RESPONSE_HEADERS)
        return response

    @app.exception_handler(GrimpError)
    def format_error(_: Request, error: GrimpError) -> Response:
        status = 409 if isinstance(error, ConflictError) else 400 if isinstance(error, InputError) else 500
        return JSONResponse({"error": str(error)}, status)

    @app.get("/")
    def get_page() -> Response:
        return HTMLResponse(files(__package__).joinpath("page.html").read_text("utf-8").replace("{token}", token))

    @app.get("/api/runs")
    def list_runs() -> dict[str, Any]:
        runs = [
            {"name": name, "run_id": run.record.run_id, "window": str(run.record.window or "")}
            for name, run in call_with_error_translation("review", spec, sessions.list_runs).items()
        ]
        return {"name": spec.name, "runs": runs}

    @app.get("/api/runs/{run}/groups")
    def list_groups(
        run: str, column: str | None = None, action: str | None = None, offset: Offset = 0, limit: Limit = 50
    ) -> dict[str, Any]:
        def describe_groups(session: ReviewSession) -> dict[str, Any]:
            session.refresh_decisions()
            return session.describe_run() | session.groups.list_groups(column, action, offset, limit)

        return sessions.call_session(run, describe_groups)

    @app.get("/api/runs/{run}/cells")
    def list_cells(run: str, group_id: Id, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
        return sessions.call_session(run, lambda session: session.groups.list_cells(group_id, offset, limit))

    @app.get("/api/runs/{run}/evidence")
    def get_evidence(run: str, group_id: Id, row: Offset) -> dict[str, Any]:
        return sessions.call_session(run, lambda session: session.describe_cell(group_id, row))

    @app.get("/api/runs/{run}/decisions")
    def list_decisions(run: str, offset: Offset = 0, limit: Limit = 50) -> list[dict[str, Any]]:
        return sessions.call_session(run, lambda session: session.list_decisions(offset, limit))

    @app.post("/api/runs/{run}/decisions")
    def add_decisions(run: str, request: DecisionRequest) -> dict[str, Any]:
        return sessions.call_session(run, lambda session: session.add_decisions(request))

    @app.post("/api/runs/{run}/withdrawals")
    def withdraw_decisions(run: str, request: WithdrawalRequest) -> int:
        return sessions.call_session(
            run, lambda session: session.withdraw_decisions(request.decided_at, request.decision_id)
        )

    app.mount("/static", StaticFiles(packages=[(str(__package__), "static")]))
    app.mount("/report", StaticFiles(packages=[("grimp_ops.report", "templates")]))  # for the report's style sheet
    return app


def serve_review(spec: Spec, port: int, print_url: Callable[[str], None]) -> None:
    """Serve the page until the process is interrupted. `port` 0 selects a free one."""
    token = token_urlsafe(24)
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {HOST}:{port}: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from None
    with listener, suppress(KeyboardInterrupt):
        print_url(f"http://{HOST}:{listener.getsockname()[1]}/?token={token}")
        # The access log is off, because a URL contains the token.
        uvicorn.Server(uvicorn.Config(create_app(spec, token), log_level="warning", access_log=False)).run([listener])
