"""Authentication and size limits, which apply before a request is parsed."""

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latechunk.errors import Unauthenticated
from latechunk.protocol import INVALID_KEY_MESSAGE
from latechunk.server.auth import KeyStore
from latechunk.server.http.errors import TooManyPendingBodies, create_error_response
from latechunk.server.http.paths import is_public
from latechunk.server.http.telemetry import get_request_record

MAX_BODY_BYTES = 8 * 2**20

_MAX_PENDING_BODY_BYTES = 32 * MAX_BODY_BYTES  # of all requests together
# Far above any valid request. A parsed value takes up to 25 times the bytes that encode it.
_MAX_JSON_FIELDS = 1024
_MAX_JSON_VALUES = 2**18


class RequestGuardMiddleware:
    """Checks the API key before the body is read, and the body's size before it is parsed."""

    def __init__(self, app: ASGIApp, key_store: KeyStore) -> None:
        self._app, self._key_store = app, key_store
        self._pending_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or is_public(scope["method"], scope["path"]):
            await self._app(scope, receive, send)
            return
        headers, body = Headers(scope=scope), bytearray()
        context = get_request_record(scope).context
        context.key_name = self._key_store.authenticate(context.authorization)
        if not context.key_name:
            response = create_error_response(scope, Unauthenticated(INVALID_KEY_MESSAGE))
            await response(scope, receive, send)
            return
        if scope["method"] == "POST" and not _is_json(headers.get("content-type", "")):
            if "origin" in headers:  # a web page may post other types without a CORS preflight
                message = "a request from a browser must have Content-Type: application/json"
                response = create_error_response(scope, HTTPException(400, message))
                await response(scope, receive, send)
                return
            # LiteLLM sends no type, and `curl -d` a form's.
            MutableHeaders(scope=scope)["content-type"] = "application/json"

        async def receive_checked() -> Message:
            message = await receive()
            if message["type"] != "http.request":
                return message
            body.extend(fragment := message.get("body", b""))
            self._pending_bytes += len(fragment)
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body exceeds the limit of {MAX_BODY_BYTES:,} bytes")
            # A body that arrives in one read, such as a query's, is never rejected for the others.
            if self._pending_bytes > _MAX_PENDING_BODY_BYTES and len(body) > len(fragment):
                raise TooManyPendingBodies
            if not message.get("more_body"):
                _validate_json_size(body)
            return message

        try:
            await self._app(scope, receive_checked, send)
        finally:
            self._pending_bytes -= len(body)


def _is_json(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower() == "application/json"


def _validate_json_size(body: bytearray) -> None:
    """Count the fields and values of `body` by its punctuation outside strings."""
    if len(body) <= _MAX_JSON_FIELDS:
        return
    unescaped = bytes(body).replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = b"".join(unescaped.split(b'"', 2 * _MAX_JSON_VALUES)[::2])
    if structure.count(b":") > _MAX_JSON_FIELDS:
        raise HTTPException(400, f"the body has more than {_MAX_JSON_FIELDS:,} fields")
    if structure.count(b",") + structure.count(b"[") > _MAX_JSON_VALUES:
        raise HTTPException(
            413, f"the body has more than {_MAX_JSON_VALUES:,} values: send texts, not token ids"
        )
