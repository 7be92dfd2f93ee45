"""Map exceptions to the HTTP status and error body that each route's clients expect."""

import math
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from latechunk.errors import (
    ChunkLimitExceeded,
    LatechunkError,
    Overloaded,
    RateLimited,
    Unauthenticated,
    Unavailable,
)
from latechunk.server.http.paths import get_error_format
from latechunk.server.http.telemetry import get_request_record

_VENDOR_ERROR_CODES = {
    401: "invalid_api_key",
    404: "not_found",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "unavailable",
}
_TEI_ERROR_TYPES = {424: "Backend", 429: "Overloaded", 500: "Backend", 503: "Unhealthy"}


class EmptyInput(HTTPException):
    """A TEI request has no input, or an empty one."""


class TooManyPendingBodies(HTTPException, Overloaded):
    """FastAPI converts any exception but an `HTTPException` to 400 while it reads a body."""

    def __init__(self) -> None:
        super().__init__(503, "overloaded: too many large requests are pending")


def add_error_handlers(app: FastAPI) -> None:
    """Make `app` respond to every exception with `create_error_response`."""

    async def handle_error(request: Request, error: Exception) -> JSONResponse:
        return create_error_response(request.scope, error)

    for error_type in (LatechunkError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, handle_error)


def create_error_response(scope: Scope, error: Exception) -> JSONResponse:
    """Record that the request `scope` failed with `error`, and return its response."""
    get_request_record(scope).record_error(error)
    error_format = get_error_format(scope["path"])
    status = _get_status(error, is_tei=error_format != "vendor")
    message = _get_message(error).encode(errors="backslashreplace").decode()
    tei_type = "Empty" if isinstance(error, EmptyInput) else _TEI_ERROR_TYPES.get(status)
    tei_type = tei_type or "Validation"
    body: dict[str, Any]
    match error_format:
        case "tei":
            body = {"error": message, "error_type": tei_type}
        case "tei_openai":  # TEI's specification has `error_type`, and its router writes `type`
            body = {"message": message, "code": status, "type": tei_type, "error_type": tei_type}
        case "vendor":  # OpenAI's and Perplexity's clients read `error`, and Voyage's `detail`
            error_type = "invalid_request_error" if status < 500 else "server_error"
            code = _VENDOR_ERROR_CODES.get(status)
            details = {"message": message, "type": error_type, "param": None, "code": code}
            body = {"error": details, "detail": message}
    return JSONResponse(body, status, _get_headers(error, status))


def _get_status(error: Exception, *, is_tei: bool) -> int:
    match error:
        case Unauthenticated():  # also from the engine, if the key was revoked meanwhile
            return 401
        case RateLimited():
            return 429
        case Overloaded() if is_tei:
            return 429
        case HTTPException():
            return error.status_code
        case Unavailable():
            return 503
        case ChunkLimitExceeded():
            return 413
        case RequestValidationError() if error.errors()[0]["type"] == "json_invalid":
            return 400
        case RequestValidationError() | LatechunkError():
            return 422 if is_tei else 400
        case _:
            return 500


def _get_message(error: Exception) -> str:
    match error:
        case HTTPException():
            return error.detail
        case RequestValidationError():
            first_error = error.errors()[0]
            field = next((k for k in first_error["loc"][1:] if isinstance(k, str)), "the body")
            return f"{field[:200]}: {first_error['msg'].removeprefix('Value error, ')}"
        case LatechunkError():
            return str(error)
        case _:
            return "internal server error: see the server's log"


def _get_headers(error: Exception, status: int) -> dict[str, str]:
    if isinstance(error, RateLimited):
        return {"Retry-After": str(max(math.ceil(error.retry_after_seconds), 1))}
    if status in (429, 503):
        return {"Retry-After": "1"}
    if status == 401:
        return {"WWW-Authenticate": "Bearer"}
    return dict(error.headers or {}) if isinstance(error, HTTPException) else {}  # a 405's `Allow`
