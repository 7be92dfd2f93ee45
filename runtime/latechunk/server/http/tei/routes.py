"""TEI's routes, at the root for the default model and below `/models/NAME` for each model."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from latechunk.core.requests import CHARACTERS_PER_TOKEN
from latechunk.core.tokens import AnnotatedTokens
from latechunk.errors import LatechunkError
from latechunk.frontend.sections import create_query_section
from latechunk.server.http.connections import get_connection_limit
from latechunk.server.http.embedding import wait_for_result
from latechunk.server.http.paths import MODEL_PREFIX
from latechunk.server.http.registry import ModelRegistry, ModelSelection, check_model_health
from latechunk.server.http.schemas import MAX_INPUTS
from latechunk.server.http.served_model import ServedModel
from latechunk.server.http.tei import schemas
from latechunk.server.http.tei.embedding import embed_texts, render_arrays, render_openai_response
from latechunk.server.http.tei.prompts import Prompt
from latechunk.server.http.tei.tokenization import TokenizerQueue, iter_token_json
from latechunk.server.http.telemetry import get_request_record
from latechunk.version import __version__


async def _open_exit_stack() -> AsyncIterator[ExitStack]:
    """Yield a stack that FastAPI closes after it has sent the response."""
    with ExitStack() as stack:
        yield stack


class TeiRoutes:
    """Serves the models of `registry`. `default_prompt` applies to a request that names none."""

    def __init__(self, registry: ModelRegistry, default_prompt: Prompt) -> None:
        self._registry, self._default_prompt = registry, default_prompt
        self._tokenizer_queue = TokenizerQueue()

    def add_routes(self, router: APIRouter) -> None:
        embeddings, tokens = list[list[float]], list[list[schemas.SimpleToken]]
        routes: list[tuple[str, str, Callable[..., Any], Any]] = [
            ("POST", "/embed", self.embed_batch, embeddings),
            ("POST", "/embeddings", self.embed_openai_batch, schemas.OpenAICompatResponse),
            ("POST", "/tokenize", self.tokenize_batch, tokens),
            ("GET", "/info", self.get_info, schemas.Info),
            ("GET", "/health", self.check_health, None),
        ]
        for method, path, endpoint, response_model in routes:
            router.add_api_route(
                path,
                endpoint,
                methods=[method],
                name=f"tei_{path[1:]}",
                tags=["TEI"],
                response_model=response_model,
            )
        add_hidden_route = partial(router.add_api_route, include_in_schema=False)
        add_hidden_route("/", self.embed_batch, methods=["POST"])  # `InferenceClient` posts here
        for path in ("/", "/ping"):
            add_hidden_route(path, self.check_health, methods=["GET"])
        # `name` can match slashes, so a longer suffix precedes a shorter one.
        add_hidden_route(f"{MODEL_PREFIX}/v1/embeddings", self.embed_openai_batch, methods=["POST"])
        for method, path, endpoint, _ in routes:
            add_hidden_route(MODEL_PREFIX + path, endpoint, methods=[method])
        add_hidden_route(MODEL_PREFIX, self.embed_batch, methods=["POST"])

    async def embed_batch(self, body: schemas.EmbedRequest, request: Request) -> Response:
        """Return a vector for each input, without a prefix unless `prompt_name` selects one."""
        selection = self._select_model(request)
        return await embed_texts(
            selection.model,
            request,
            await self._decode_inputs(selection.model, request, body.inputs),
            self._resolve_prompt(selection, body.prompt_name),
            dimensions=body.dimensions,
            normalize=body.normalize,
            render=render_arrays,
        )

    async def embed_openai_batch(
        self, body: schemas.OpenAICompatRequest, request: Request
    ) -> Response:
        """Return the vectors of `/embed` in OpenAI's format."""
        selection = self._select_model(request, body.model)
        model_name, is_base64 = self._get_name(selection.model), body.encoding_format == "base64"
        return await embed_texts(
            selection.model,
            request,
            await self._decode_inputs(selection.model, request, body.input),
            self._resolve_prompt(selection, None),
            dimensions=body.dimensions,
            normalize=True,
            render=partial(render_openai_response, model_name, is_base64),
        )

    async def tokenize_batch(
        self,
        body: schemas.TokenizeRequest,
        request: Request,
        stack: Annotated[ExitStack, Depends(_open_exit_stack)],
    ) -> Response:
        """Return the tokens that `/embed` gives the model for each input."""
        selection = self._select_model(request)
        prompt = self._resolve_prompt(selection, body.prompt_name)
        texts = [prompt.text + text for text in body.inputs]
        for text in texts:
            create_query_section(text)  # rejects lone surrogates
        byte_count = sum(len(text.encode()) for text in texts)
        stack.enter_context(self._tokenizer_queue.reserve_capacity(byte_count, len(texts)))

        def annotate_texts() -> list[AnnotatedTokens]:
            annotate = selection.model.tokenizer.annotate_tokens
            return [annotate(text, prompt.prefix, body.add_special_tokens) for text in texts]

        tokens = await wait_for_result(self._tokenizer_queue.submit_call(annotate_texts), request)
        get_request_record(request).context.token_count = sum(len(item.ids) for item in tokens)
        return StreamingResponse(iter_token_json(tokens), media_type="application/json")

    async def get_info(self, request: Request) -> schemas.Info:
        """Describe the model and the server's limits."""
        model = self._select_model(request).model
        return schemas.Info(
            model_id=model.source_names[0],
            model_sha=model.revision,
            model_dtype="float32" if model.info.precision == "float" else model.info.precision,
            served_model_name=self._get_name(model),
            model_type={"embedding": {"pooling": "mean"}},
            max_concurrent_requests=get_connection_limit(),
            max_input_length=model.info.long_window,
            max_batch_tokens=model.capacity.batch_tokens,
            max_client_batch_size=MAX_INPUTS,
            auto_truncate=False,
            tokenization_workers=len(model.info.device.split(",")),
            version=__version__,
        )

    def check_health(self, request: Request) -> Response:
        """Check that every model responds, or below `/models/NAME` that this one does."""
        if (name := request.path_params.get("name")) is None:
            self._registry.check_health()
        elif selection := self._registry.find_model(name):
            check_model_health(selection.model)
        else:  # this route needs no key, so its error lists no names
            raise HTTPException(404, f"this server does not serve the model {name[:200]!r}")
        return Response()

    def _select_model(self, request: Request, body_name: str | None = None) -> ModelSelection:
        """Return the model in the path of `request`, or else `body_name`, or else the default.

        TEI ignores `body_name`, so an unknown one is an error only if it must select the model.
        """
        registry, path_name = self._registry, request.path_params.get("name")
        named = registry.find_model(body_name) if body_name else None
        if path_name is not None:
            selection = registry.select_model(path_name.removesuffix("/"))
            if named and named.model is not selection.model:
                raise LatechunkError(f"model={body_name} contradicts the path's {path_name}")
            if named and named.input_type:
                self._validate_input_type(selection, Prompt.from_name(named.input_type))
                selection = named
        else:
            has_choice = body_name and len(registry.models) > 1
            selection = named or registry.select_model(body_name if has_choice else None)
        get_request_record(request).model_name = selection.model.name
        return selection

    def _resolve_prompt(self, selection: ModelSelection, prompt_name: str | None) -> Prompt:
        name = selection.input_type if prompt_name is None else prompt_name
        if name is None:
            return self._default_prompt
        self._validate_input_type(selection, prompt := Prompt.from_name(name))
        return prompt

    @staticmethod
    def _validate_input_type(selection: ModelSelection, prompt: Prompt) -> None:
        if selection.input_type and prompt != Prompt.from_name(selection.input_type):
            raise LatechunkError(
                f"the requested prompt contradicts the path's suffix :{selection.input_type}"
            )

    def _get_name(self, model: ServedModel) -> str:
        return model.source_names[0] if len(self._registry.models) == 1 else model.name

    async def _decode_inputs(
        self, model: ServedModel, request: Request, inputs: Sequence[schemas.TextOrIds]
    ) -> list[str]:
        """Return `inputs` with each list of token ids replaced by its text."""

        def decode_inputs() -> list[str]:
            return [
                item if isinstance(item, str) else model.tokenizer.decode_ids(item)
                for item in inputs
            ]

        if not (id_count := sum(len(item) for item in inputs if isinstance(item, list))):
            return decode_inputs()
        with self._tokenizer_queue.reserve_capacity(CHARACTERS_PER_TOKEN * id_count, len(inputs)):
            return await wait_for_result(self._tokenizer_queue.submit_call(decode_inputs), request)
