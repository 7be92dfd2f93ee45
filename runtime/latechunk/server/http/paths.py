"""Classify a request's path before it is routed."""

import re
from typing import Literal

MODEL_PREFIX = "/models/{name:path}"
"""TEI's routes also exist below this path, where `name` selects a model."""
DOCS_ASSETS_PATH = "/docs/assets"

ErrorFormat = Literal["vendor", "tei", "tei_openai"]

_TEI_ROUTES = {"/", "/embed", "/embeddings", "/tokenize", "/info", "/health", "/ping"}
_VENDOR_ROUTES = {"/v1/contextualizedembeddings", "/v1/embeddings", "/v1/models", "/ready"}
_PUBLIC_PATH = re.compile(
    rf"/(ready|ping|(models/.+/)?health|docs|openapi\.json)?|{DOCS_ASSETS_PATH}/[\w.-]+"
)


def get_error_format(path: str) -> ErrorFormat:
    """Return the format of the error body that the clients of `path` parse."""
    if path not in _TEI_ROUTES and not path.startswith("/models/"):
        return "vendor"
    return "tei_openai" if path.endswith("/embeddings") else "tei"


def is_public(method: str, path: str) -> bool:
    """Return whether the request is a health check or for the docs, and needs no API key."""
    return method in ("GET", "HEAD") and bool(_PUBLIC_PATH.fullmatch(path))


def get_route_template(path: str) -> str | None:
    """Return the route of `path` without any caller's text, or None if it has no route."""
    if path in _VENDOR_ROUTES or path in _TEI_ROUTES:
        return path
    if path.startswith("/v1/models/"):
        return "/v1/models/{name}"
    if path.startswith("/models/"):
        suffix = path[path.rindex("/") :]
        return "/models/{name}" + (suffix if suffix in _TEI_ROUTES else "")
    return None
