"""Contextual embeddings: one pass over a document, one vector for each of its chunks."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from latechunk.errors import (
    DeadlineExceeded,
    LatechunkError,
    Overloaded,
    RateLimited,
    Unauthenticated,
    Unavailable,
    require_extra,
)
from latechunk.version import __version__ as __version__

# onnxruntime reads this once, when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# httpcore2 2.19 passes the Hub client's timeouts to epoll, which overflows at 2**31 milliseconds.
for _variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_variable, "").isdecimal():
        os.environ[_variable] = str(min(int(os.environ[_variable]), 2**31 // 1000))

if TYPE_CHECKING:
    from latechunk.client.async_client import AsyncClient
    from latechunk.client.client import Client
    from latechunk.client.connection import Tls
    from latechunk.corpus.search import Index
    from latechunk.embedder.embedder import Embedder
    from latechunk.frontend.outputs import Embedding

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineExceeded",
    "Embedder",
    "Embedding",
    "Index",
    "LatechunkError",
    "Overloaded",
    "RateLimited",
    "Tls",
    "Unauthenticated",
    "Unavailable",
]

_LAZY_MODULES = {
    "AsyncClient": "client.async_client",
    "Client": "client.client",
    "Embedder": "embedder.embedder",
    "Embedding": "frontend.outputs",
    "Index": "corpus.search",
    "Tls": "client.connection",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'latechunk' has no attribute {name!r}")
    with require_extra("cpu"):
        return getattr(importlib.import_module(f"latechunk.{_LAZY_MODULES[name]}"), name)
