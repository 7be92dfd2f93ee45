"""Assemble the HTTP API from its routes, middleware and error handlers."""

from collections.abc import Mapping

from fastapi import Depends
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp, Receive, Scope, Send

from latechunk.server.auth import KeyStore
from latechunk.server.http.errors import add_error_handlers
from latechunk.server.http.middleware import RequestGuardMiddleware
from latechunk.server.http.options import HttpOptions
from latechunk.server.http.paths import DOCS_ASSETS_PATH
from latechunk.server.http.registry import ModelRegistry
from latechunk.server.http.routes import add_vendor_routes
from latechunk.server.http.served_model import ModelEndpoint, ServedModel
from latechunk.server.http.tei.prompts import Prompt
from latechunk.server.http.tei.routes import TeiRoutes
from latechunk.server.http.telemetry import TelemetryMiddleware
from latechunk.version import __version__

__all__ = ["ModelEndpoint", "create_app"]


def create_app(
    models: Mapping[str, ModelEndpoint], key_store: KeyStore, options: HttpOptions
) -> ASGIApp:
    """Create the ASGI application.

    Args:
        models: By repository name.
        key_store: Checks each request's API key.
        options: The API's own settings.
    """
    served_models = [ServedModel(name, endpoint) for name, endpoint in models.items()]
    registry = ModelRegistry(served_models, options.default_model)
    app = FastAPIOffline(
        title="latechunk",
        version=__version__,
        redoc_url=None,
        static_url=DOCS_ASSETS_PATH,
        swagger_ui_parameters={"validatorUrl": None},  # its default is a public host
        # The middleware checks the key. This dependency only adds its input field to /docs.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if key_store.is_enabled else [],
        # FastAPI's own telemetry exports URLs and exception messages, which can quote a request.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(RequestGuardMiddleware, key_store=key_store)
    add_error_handlers(app)
    add_vendor_routes(app.router, registry)
    TeiRoutes(registry, Prompt.from_options(options)).add_routes(app.router)
    traced_app = TelemetryMiddleware(app)
    return _route_v1_embeddings_to_tei(traced_app) if options.tei_v1_embeddings else traced_app


def _route_v1_embeddings_to_tei(app: ASGIApp) -> ASGIApp:
    async def run_app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == "/v1/embeddings":
            scope["path"] = "/embeddings"
        await app(scope, receive, send)

    return run_app
