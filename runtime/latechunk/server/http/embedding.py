"""Embed the inputs of one HTTP request, whatever its route and schema.

Validation is the frontend's. Its `RequestBatcher` is bypassed: an HTTP
request is exactly one gRPC request, so it is admitted or rejected as a whole, and `max_chunks`
bounds its whole response.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from fastapi import HTTPException, Request, Response

from latechunk.client.client import Client
from latechunk.core.requests import EmbeddingParams, EmbedResponse, Section, SectionResult
from latechunk.errors import ChunkLimitExceeded, LatechunkError
from latechunk.frontend.outputs import add_input_index
from latechunk.frontend.request_batcher import split_input
from latechunk.server.http.telemetry import get_request_record

_MAX_INLINE_CHUNKS = 16  # a larger response is rendered off the event loop
_WATCH_DELAY_SECONDS = 0.05  # most queries complete earlier, and save the cost of a task


async def embed_inputs(
    client: Client,
    request: Request,
    inputs: Sequence[str | list[str]],
    params: EmbeddingParams,
    render: Callable[[EmbedResponse], bytes],
) -> Response:
    """Embed `inputs` through `client` with `params`, and return a JSON response.

    Args:
        request: Its body has been read. If its client disconnects, the gRPC request is cancelled.
        inputs: Queries, or documents as raw texts or lists of chunks.
        render: Serializes the engine's response. It may run on another thread.
    """
    sections, record = _create_sections(inputs, params), get_request_record(request)
    record.task = params.task
    results = await wait_for_result(client.submit(sections, params, record.context), request)
    chunk_count = 0
    for result in results:
        if isinstance(result, ChunkLimitExceeded):  # the whole request's error: no input index
            raise result
        if isinstance(result, SectionResult):
            chunk_count += len(result.chunk_lengths)

    def create_response() -> Response:
        return Response(render(results), media_type="application/json")

    if chunk_count <= _MAX_INLINE_CHUNKS:
        return create_response()
    return await asyncio.to_thread(create_response)


def _create_sections(inputs: Sequence[str | list[str]], params: EmbeddingParams) -> list[Section]:
    """Validate `inputs`, and return one section for each.

    The engine splits long documents. Splitting here with a small window could exceed
    `MAX_REQUEST_SECTIONS`.
    """
    for index, item in enumerate(inputs):
        for section in split_input(item, params):
            if isinstance(section, LatechunkError):
                raise add_input_index(section, params.task, index)
    return [
        Section([item], is_raw_text=True) if isinstance(item, str) else Section(item)
        for item in inputs
    ]


async def wait_for_result[T](future: Future[T], request: Request) -> T:
    """Return the result of `future`, or cancel it when the client of `request` disconnects."""
    result = asyncio.wrap_future(future)
    disconnect: asyncio.Future[Any] | None = None

    def watch_connection() -> None:
        nonlocal disconnect
        disconnect = asyncio.ensure_future(request.receive())  # the only message after the body
        disconnect.add_done_callback(lambda _: result.cancel())

    timer = asyncio.get_running_loop().call_later(_WATCH_DELAY_SECONDS, watch_connection)
    try:
        return await result
    except asyncio.CancelledError:
        if disconnect and disconnect.done():
            raise HTTPException(499, "the client disconnected") from None
        raise
    finally:
        timer.cancel()
        if disconnect:
            disconnect.cancel()
