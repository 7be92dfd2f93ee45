"""Each request's id, `Server-Timing` header, span and access line."""

import time
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latechunk.core.context import RequestContext
from latechunk.core.requests import Task
from latechunk.errors import LatechunkError
from latechunk.server.access_log import Status, classify_error, classify_http_code, log_access
from latechunk.server.http.paths import get_route_template, is_public
from latechunk.server.tracing import start_span

_SCOPE_KEY = "latechunk.record"
_CONTEXT_HEADERS = (b"x-request-id", b"traceparent", b"authorization")


@dataclass(slots=True)
class RequestRecord:
    """What the guard, the routes and the error handlers learn about a request."""

    context: RequestContext
    model_name: str | None = None
    task: Task | None = None
    error_status: Status | None = None
    http_code: int = 500

    def record_error(self, error: Exception) -> None:
        """Keep the cause, for which the HTTP status can be ambiguous, as TEI's 429 is."""
        if isinstance(error, LatechunkError):
            self.error_status = classify_error(error)


def get_request_record(request: Request | Scope) -> RequestRecord:
    record: RequestRecord = request[_SCOPE_KEY]
    return record


class TelemetryMiddleware:
    """Wraps the whole `app`, so that it also sees the response to an unexpected exception."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()
        scope[_SCOPE_KEY] = record = RequestRecord(context := _create_context(scope))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.http_code = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", context.request_id.encode()),
                    (b"server-timing", _format_timing(context, time.perf_counter() - start_time)),
                ]
            await send(message)

        route = get_route_template(scope["path"])
        is_quiet = is_public(scope["method"], scope["path"])  # probes would flood logs and traces
        try:
            if is_quiet:
                await self._app(scope, receive, send_with_headers)
            else:
                await self._trace_request(scope, receive, send_with_headers, route)
        finally:
            if not context.reached_engine and not (is_quiet and record.http_code < 400):
                log_access(
                    context,
                    model=record.model_name,
                    task=record.task,
                    status=record.error_status or classify_http_code(record.http_code),
                    seconds=time.perf_counter() - start_time,
                    route=route,
                    http_code=record.http_code,
                )

    async def _trace_request(
        self, scope: Scope, receive: Receive, send: Send, route: str | None
    ) -> None:
        """Run the request in a span with OpenTelemetry's conventional name and attributes."""
        record = get_request_record(scope)
        method = scope["method"] if scope["method"] in ("GET", "POST") else None
        name = " ".join(filter(None, (method or "HTTP", route)))
        with start_span(name, record.context) as attributes:
            try:
                await self._app(scope, receive, send)
            finally:
                attributes |= {
                    "http.request.method": method or "_OTHER",
                    "http.route": route,
                    "http.response.status_code": record.http_code,
                    "latechunk.model": record.model_name,
                    "error.type": str(record.http_code) if record.http_code >= 500 else None,
                }


def _create_context(scope: Scope) -> RequestContext:
    """`RequestContext` sanitizes and bounds the values. The first of a repeated header counts."""
    headers = dict(reversed(scope["headers"]))
    request_id, traceparent, authorization = (
        headers[name].decode("latin-1") if name in headers else None for name in _CONTEXT_HEADERS
    )
    return RequestContext(request_id or "", traceparent, authorization)


def _format_timing(context: RequestContext, total_seconds: float) -> bytes:
    total = b"total;dur=%.3f" % (1e3 * total_seconds)
    if not context.compute_seconds:
        return total
    return b"tokenize;dur=%.3f, queue;dur=%.3f, compute;dur=%.3f, %b" % (
        1e3 * context.tokenize_seconds,
        1e3 * context.queue_seconds,
        1e3 * context.compute_seconds,
        total,
    )
