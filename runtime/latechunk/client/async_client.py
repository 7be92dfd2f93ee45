"""`Client` for asyncio."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, Literal, Self, Unpack, overload

from latechunk.client.client import Client
from latechunk.core.literals import Dtype
from latechunk.core.requests import ModelInfo
from latechunk.frontend.base import EmbedKwargs
from latechunk.frontend.outputs import (
    Embedding,
    OnError,
    OutputCollector,
    Result,
    WindowCollector,
    stack_vectors,
)
from latechunk.frontend.request_batcher import PendingInput, iter_async_inputs
from latechunk.frontend.sections import DOCUMENTS_RULE, QUERIES_RULE, Document, validate_iterable
from latechunk.utils.array_types import Array

Documents = Iterable[Document] | AsyncIterable[Document]


class AsyncClient:
    """Has the arguments and methods of `Client`. Cancelling a task cancels its requests."""

    def __init__(
        self, address: str | Sequence[str] = "localhost:8001", **client_kwargs: Any
    ) -> None:
        self._client = Client(address, **client_kwargs)
        self._info: ModelInfo | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close all connections."""
        await asyncio.to_thread(self._client.close)

    async def info(self) -> ModelInfo:
        """Return the model's metadata, fetching it on first use."""
        self._info = self._info or await asyncio.to_thread(lambda: self._client.info)
        return self._info

    async def embed_documents(
        self, documents: Documents, *, dtype: Dtype = "float32", **kwargs: Unpack[EmbedKwargs]
    ) -> list[Embedding]:
        """Embed `documents`, which may be asynchronous. See `Client.embed_documents`."""
        return [document async for document in self.stream(documents, dtype=dtype, **kwargs)]

    async def embed_queries(
        self,
        queries: Iterable[str] | AsyncIterable[str],
        *,
        dimensions: int | None = None,
        dtype: Dtype = "float32",
    ) -> Array:
        """Embed `queries`, which may be asynchronous. See `Client.embed_queries`."""
        texts, collector = (
            _validate_inputs(queries, QUERIES_RULE),
            OutputCollector("queries", dtype),
        )
        embeddings = [
            embedding
            async for embedding in self._iter_results(texts, collector, {"dimensions": dimensions})
        ]
        return stack_vectors(embeddings, dimensions or (await self.info()).dimensions[-1], dtype)

    @overload
    def stream(
        self,
        documents: Documents,
        *,
        dtype: Dtype = ...,
        on_error: Literal["raise"] = ...,
        **kwargs: Unpack[EmbedKwargs],
    ) -> AsyncIterator[Embedding]: ...

    @overload
    def stream(
        self,
        documents: Documents,
        *,
        dtype: Dtype = ...,
        on_error: OnError,
        **kwargs: Unpack[EmbedKwargs],
    ) -> AsyncIterator[Result]: ...

    def stream(
        self,
        documents: Documents,
        *,
        dtype: Dtype = "float32",
        on_error: OnError = "raise",
        **kwargs: Unpack[EmbedKwargs],
    ) -> AsyncIterator[Result]:
        """Embed `documents` lazily and in order. See `Client.stream`."""
        collector = OutputCollector("documents", dtype, on_error)
        return self._iter_results(_validate_inputs(documents, DOCUMENTS_RULE), collector, kwargs)

    def stream_document(
        self, document: Document, *, dtype: Dtype = "float32", **kwargs: Unpack[EmbedKwargs]
    ) -> AsyncIterator[Embedding]:
        """Embed `document` one window at a time. See `Client.stream_document`."""
        return self._iter_results([document], WindowCollector("documents", dtype), kwargs)

    async def _iter_results(
        self, inputs: Iterable[Any], collector: OutputCollector, kwargs: EmbedKwargs
    ) -> AsyncIterator[Any]:
        await self.info()
        with closing(self._client.create_batcher(collector, **kwargs).run(inputs)) as events:
            for event in events:
                if isinstance(event, PendingInput):
                    await event.read()
                elif isinstance(event, Future):
                    await asyncio.wrap_future(event)
                else:
                    yield event


def _validate_inputs(inputs: object, requirement: str) -> Iterator[Any]:
    if isinstance(inputs, AsyncIterable):
        return iter_async_inputs(inputs)
    return validate_iterable(inputs, requirement)
