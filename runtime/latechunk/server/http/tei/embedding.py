"""Compute TEI's vector for each text: one prompt, mean pooling, and optional normalization."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import orjson
from fastapi import HTTPException, Request, Response

from latechunk.core.requests import EmbedResponse, SectionResult, validate_range
from latechunk.core.vectors import normalize_vectors
from latechunk.frontend.outputs import add_input_index
from latechunk.server.http.embedding import embed_inputs
from latechunk.server.http.responses import create_usage, create_vector_item, encode_rows
from latechunk.server.http.served_model import ServedModel
from latechunk.server.http.tei.prompts import Prompt
from latechunk.utils.array_types import FloatArray


@dataclass(frozen=True)
class TextVectors:
    vectors: FloatArray
    token_count: int


async def embed_texts(
    model: ServedModel,
    request: Request,
    texts: Sequence[str],
    prompt: Prompt,
    *,
    dimensions: int | None,
    normalize: bool,
    render: Callable[[TextVectors], bytes],
) -> Response:
    """Embed each of `texts` with `prompt`, and respond with the output of `render`.

    As in TEI, `dimensions` need not be one that `model` was trained for.
    """
    info = model.info
    if dimensions is None:
        dimensions = info.dimensions[-1]
    dimensions = validate_range("dimensions", dimensions, 1, info.dimensions[-1])
    texts = [prompt.text + text for text in texts]
    task = prompt.select_task(model, texts)
    trained_dimensions = next(size for size in info.dimensions if size >= dimensions)
    params = info.resolve_params(task, trained_dimensions, info.long_window)
    if (task, prompt.prefix) != ("queries", "query"):
        params = replace(params, prefix=prompt.prefix)

    headers = {}

    def render_results(response: EmbedResponse) -> bytes:
        results = []
        for index, result in enumerate(response):
            if not isinstance(result, SectionResult):
                # The engine rejects a valid text only for its length, and only as a query.
                status = 422 if model.default_input_type == "query" else 424
                raise HTTPException(status, str(add_input_index(result, task, index)))
            results.append(result)
        vectors = np.concatenate([result.vectors[:, :dimensions] for result in results])
        vectors = normalize_vectors(vectors) if normalize else vectors.astype(np.float32)
        token_count = sum(int(result.window_stats[:, 1].sum()) for result in results)
        headers["x-compute-tokens"] = str(token_count)
        return render(TextVectors(vectors, token_count))

    inputs = texts if task == "queries" else [[text] for text in texts]
    response = await embed_inputs(model.client, request, inputs, params, render_results)
    response.headers.update(headers)
    return response


def render_arrays(output: TextVectors) -> bytes:
    """Serialize `output` as TEI's `EmbedResponse`."""
    return orjson.dumps(output.vectors, option=orjson.OPT_SERIALIZE_NUMPY)


def render_openai_response(model_name: str, is_base64: bool, output: TextVectors) -> bytes:
    """Serialize `output` as TEI's `OpenAICompatResponse`."""
    data = [
        create_vector_item(index, row)
        for index, row in enumerate(encode_rows(output.vectors, is_base64))
    ]
    usage = create_usage(output.token_count)
    body = {"object": "list", "data": data, "model": model_name, "usage": usage}
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
