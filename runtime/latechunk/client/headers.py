"""The gRPC metadata that differs between the requests of one client."""

import re
import sys

from latechunk import protocol
from latechunk.core.context import RequestContext, format_traceparent

_AUTHORIZATION_PATTERN = re.compile(r"[ -~]{0,4200}")  # what gRPC accepts, and any key fits


def create_headers(context: RequestContext | None) -> dict[str, str]:
    """Return the headers for `context`, or without one, for the application's current span."""
    headers = {}
    if traceparent := context.traceparent if context else _get_current_traceparent():
        headers[protocol.TRACEPARENT_HEADER] = traceparent
    if context:
        # A proxy from an earlier release forwards headers, but not Triton's request id.
        headers[protocol.REQUEST_ID_HEADER] = context.request_id
        if (authorization := context.authorization) is not None:
            is_valid = _AUTHORIZATION_PATTERN.fullmatch(authorization)
            headers[protocol.API_KEY_HEADER] = authorization if is_valid else "invalid"
    return headers


def _get_current_traceparent() -> str | None:
    """An application that has a span has imported OpenTelemetry, so this never imports it."""
    get_current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if get_current_span and (ids := get_current_span().get_span_context()).is_valid:
        return format_traceparent(ids.trace_id, ids.span_id, ids.trace_flags)
    return None
