"""The interface of `Embedder` and `Client`, which differ only in how they submit a request."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from latechunk.core.literals import ChunkSize, Dtype
from latechunk.core.requests import EmbeddingParams, EmbedResponse, ModelInfo, Section
from latechunk.frontend.flow_control import FlowLimits
from latechunk.frontend.outputs import (
    Embedding,
    OnError,
    OutputCollector,
    Result,
    WindowCollector,
    stack_vectors,
)
from latechunk.frontend.request_batcher import RequestBatcher
from latechunk.frontend.sections import DOCUMENTS_RULE, QUERIES_RULE, Document, validate_iterable
from latechunk.utils.array_types import Array


class EmbedKwargs(TypedDict, total=False):
    dimensions: int | None
    """One of `info.dimensions`. The default is the full embedding dimension."""
    window: int | None
    """The maximum tokens per forward pass. A longer document uses overlapping windows."""
    chunk_size: ChunkSize | None
    """For raw text: `sentence` (the default), `paragraph`, or the maximum tokens per chunk."""


class BaseEmbedder(ABC):
    """Embeds documents and queries. Instances are thread-safe."""

    @property
    @abstractmethod
    def info(self) -> ModelInfo:
        """The model's name, fingerprint, dimensions, window and device."""

    @abstractmethod
    def submit(self, sections: list[Section], params: EmbeddingParams) -> Future[EmbedResponse]:
        """Submit `sections` as one request with `params`.

        Cancelling the future drops the sequences that have not started.
        """

    @abstractmethod
    def get_flow_limits(self) -> FlowLimits:
        """Return the limits on requests to one replica."""

    def get_max_in_flight(self) -> int:
        """Return the number of in-flight requests that saturates the model."""
        return self.get_flow_limits().max_requests

    @abstractmethod
    def close(self) -> None:
        """Release the model or the connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close()

    def embed_documents(
        self,
        documents: Iterable[Document],
        *,
        dtype: Dtype = "float32",
        **kwargs: Unpack[EmbedKwargs],
    ) -> list[Embedding]:
        """Embed documents, and return one `Embedding` for each.

        Args:
            documents: Each is an iterable of chunks, or a raw text.
            dtype: `float32` (L2-normalized), `int8`, or `binary` (eight dimensions per byte).
            kwargs: `dimensions`, `window` and `chunk_size`.
        """
        return list(self.stream(documents, dtype=dtype, **kwargs))

    def embed_queries(
        self, queries: Iterable[str], *, dimensions: int | None = None, dtype: Dtype = "float32"
    ) -> Array:
        """Embed `queries`, one row each. `dimensions` and `dtype` are as for documents."""
        texts = validate_iterable(queries, QUERIES_RULE)
        batcher = self.create_batcher(OutputCollector("queries", dtype), dimensions=dimensions)
        return stack_vectors(list(iter_results(texts, batcher)), batcher.params.dimensions, dtype)

    @overload
    def stream(
        self,
        documents: Iterable[Document],
        *,
        dtype: Dtype = ...,
        on_error: Literal["raise"] = ...,
        **kwargs: Unpack[EmbedKwargs],
    ) -> Iterator[Embedding]: ...

    @overload
    def stream(
        self,
        documents: Iterable[Document],
        *,
        dtype: Dtype = ...,
        on_error: OnError,
        **kwargs: Unpack[EmbedKwargs],
    ) -> Iterator[Result]: ...

    def stream(
        self,
        documents: Iterable[Document],
        *,
        dtype: Dtype = "float32",
        on_error: OnError = "raise",
        **kwargs: Unpack[EmbedKwargs],
    ) -> Iterator[Result]:
        """Embed `documents` like `embed_documents`, but lazily, in order and in bounded memory.

        An invalid document raises after all preceding documents have been yielded. With
        `on_error="yield"`, its error is yielded at that position, and the stream continues.
        """
        inputs = validate_iterable(documents, DOCUMENTS_RULE)
        return iter_results(
            inputs, self.create_batcher(OutputCollector("documents", dtype, on_error), **kwargs)
        )

    def stream_document(
        self, document: Document, *, dtype: Dtype = "float32", **kwargs: Unpack[EmbedKwargs]
    ) -> Iterator[Embedding]:
        """Embed one `document` of any length, and yield one `Embedding` per window.

        Chunks are read lazily. The concatenated results equal that of `embed_documents`.
        """
        return iter_results(
            [document], self.create_batcher(WindowCollector("documents", dtype), **kwargs)
        )

    def create_batcher(
        self, collector: OutputCollector, **kwargs: Unpack[EmbedKwargs]
    ) -> RequestBatcher:
        """Create the batcher for one stream, with `collector` and the parameters in `kwargs`."""
        params = self.info.resolve_params(collector.task, **kwargs)
        return RequestBatcher(
            self.submit, self.get_max_in_flight, self.get_flow_limits(), params, collector
        )


def iter_results(inputs: Iterable[Any], batcher: RequestBatcher) -> Iterator[Any]:
    """Run `batcher` over `inputs` and yield its results, blocking on each response."""
    with closing(batcher.run(inputs)) as events:
        for event in events:
            if isinstance(event, Future):
                event.result()
            else:
                yield event
