"""The routes of OpenAI's, Perplexity's and Voyage's APIs, and the readiness probe."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from latechunk.server.http.embedding import embed_inputs
from latechunk.server.http.registry import ModelRegistry
from latechunk.server.http.responses import EmbeddingResponse, VectorEncoding, render_response
from latechunk.server.http.schemas import EmbeddingRequest
from latechunk.server.http.telemetry import get_request_record


def add_vendor_routes(router: APIRouter, registry: ModelRegistry) -> None:
    """Add the routes that serve the models of `registry` to `router`."""

    async def embed_body(
        body: EmbeddingRequest, request: Request, *, is_perplexity: bool, is_nested: bool
    ) -> Response:
        model, implied_type = registry.select_model(body.model)
        get_request_record(request).model_name = model.name
        body.resolve_input_type(implied_type, model.default_input_type)
        params = body.resolve_params(model.info, is_nested=is_nested)
        encoding = VectorEncoding.from_request(body, is_perplexity=is_perplexity)
        metadata = {**model.identity, "window": params.window, "input_type": body.input_type}
        render = partial(render_response, body, encoding, metadata, is_nested=is_nested)
        return await embed_inputs(model.client, request, body.get_inputs(), params, render)

    # A route's `name` determines its OpenAPI operation id, which generated clients depend on.
    @router.post(
        "/v1/contextualizedembeddings",
        name="contextualized_embeddings",
        response_model=EmbeddingResponse,
    )
    async def create_contextualized_embeddings(
        body: EmbeddingRequest, request: Request
    ) -> Response:
        """Return a vector for each chunk of each document, as Perplexity and Voyage do."""
        return await embed_body(body, request, is_perplexity=body.inputs is None, is_nested=True)

    @router.post("/v1/embeddings", name="embeddings", response_model=EmbeddingResponse)
    async def create_embeddings(body: EmbeddingRequest, request: Request) -> Response:
        """Return a vector for each text, or for each chunk of documents given as chunks."""
        is_perplexity = "perplexity/" in request.headers.get("user-agent", "").lower()
        is_nested = body.is_nested or body.enable_auto_chunking
        return await embed_body(body, request, is_perplexity=is_perplexity, is_nested=is_nested)

    @router.get("/v1/models", name="models")
    async def list_models() -> dict[str, Any]:
        """List the model names that this server accepts."""
        return {"object": "list", "data": registry.list_cards()}

    @router.get("/v1/models/{name:path}", name="model")
    async def get_model(name: str) -> dict[str, Any]:
        """Return the metadata of the model `name`."""
        return registry.create_card(name)

    @router.get("/ready", name="ready")
    def check_readiness() -> dict[str, bool]:
        """Check that every model responds. A server with a full queue is ready."""
        registry.check_health()
        return {"ready": True}
