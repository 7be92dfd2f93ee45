"""The access line: one for each request, from the engine, or from the API if it ended there."""

import logging
from collections.abc import Iterable
from concurrent.futures import CancelledError
from itertools import groupby
from typing import Literal, get_args

from latechunk.core.context import RequestContext
from latechunk.core.requests import Task
from latechunk.errors import LatechunkError, Overloaded, RateLimited, Unauthenticated, Unavailable
from latechunk.utils.logs import EventBatch, log_event

Status = Literal[
    "ok",
    "partial",
    "invalid",
    "unauthenticated",
    "rate_limited",
    "overloaded",
    "unavailable",
    "cancelled",
    "internal",
]
STATUSES: tuple[Status, ...] = get_args(Status)

CompletedRequest = tuple[RequestContext, Task | None, Status, float, float]
"""It ends with the request's duration in seconds, and the Unix time of its response."""

_FIELD_NAMES = (
    "request_id",
    "key",
    "model",
    "task",
    "status",
    "tokens",
    "queue_ms",
    "tokenize_ms",
    "compute_ms",
    "total_ms",
    "trace_id",
)
_STATUS_BY_ERROR: dict[type, Status] = {
    CancelledError: "cancelled",
    Unauthenticated: "unauthenticated",
    RateLimited: "rate_limited",
    Overloaded: "overloaded",
    Unavailable: "unavailable",
    LatechunkError: "invalid",
}
_STATUS_BY_HTTP_CODE: dict[int, Status] = {
    401: "unauthenticated",
    429: "rate_limited",
    499: "cancelled",
    503: "unavailable",
}

_logger = logging.getLogger("latechunk.access")
_logger.addHandler(logging.NullHandler())  # silent unless the application configures logging


def classify_error(error: BaseException) -> Status:
    """Return the status of a request that failed with `error`."""
    statuses = (_STATUS_BY_ERROR.get(error_type) for error_type in type(error).__mro__)
    return next(filter(None, statuses), "internal")


def classify_http_code(code: int) -> Status:
    """Return the status of a request whose HTTP response has `code`."""
    default: Status = "ok" if code < 400 else "invalid" if code < 500 else "internal"
    return _STATUS_BY_HTTP_CODE.get(code, default)


def log_access(
    context: RequestContext,
    *,
    model: str | None,
    task: str | None,
    status: Status,
    seconds: float,
    route: str | None = None,
    http_code: int | None = None,
) -> None:
    """Write the access line of a request that took `seconds`. A rejection is a warning.

    `model`, `task` and `route` must be values that the server knows, never a caller's text.
    """
    values = _list_values(context, model, task, status, seconds)
    fields = {
        name: round(value, 3) if isinstance(value, float) else value
        for name, value in zip(_FIELD_NAMES, values, strict=True)
    }
    log_event(_logger, _get_level(status), "request", **fields, route=route, http_code=http_code)


def log_access_batch(requests: Iterable[CompletedRequest], model: str) -> None:
    """Write the access line of each of `requests` to `model`."""
    for level, group in groupby(requests, lambda request: _get_level(request[2])):
        if _logger.isEnabledFor(level):
            rows = [
                (unix_time, _list_values(context, model, task, status, seconds))
                for context, task, status, seconds, unix_time in group
            ]
            _logger.log(level, EventBatch("request", _FIELD_NAMES, rows))


def _get_level(status: Status) -> int:
    return logging.INFO if status in ("ok", "cancelled") else logging.WARNING


def _list_values(
    context: RequestContext, model: str | None, task: str | None, status: Status, seconds: float
) -> tuple[str | float | None, ...]:
    """Return the values of `_FIELD_NAMES`."""
    return (
        context.request_id,
        context.key_name,
        model,
        task,
        status,
        context.token_count,
        context.queue_seconds * 1e3,
        context.tokenize_seconds * 1e3,
        context.compute_seconds * 1e3,
        seconds * 1e3,
        context.trace_id,
    )
