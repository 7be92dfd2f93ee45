"""Embed a flat list of chunks by source document, with a blocking and an asyncio interface."""

import asyncio
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

from latechunk.client.async_client import AsyncClient
from latechunk.client.client import Client
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder, EmbedKwargs
from latechunk.frontend.outputs import Embedding
from latechunk.frontend.sections import validate_iterable
from latechunk.integrations.sources import group_indices

Model = BaseEmbedder | AsyncClient
Vector = list[float]


class MissingContextWarning(UserWarning):
    """A framework passed several texts without their source, so each was embedded alone."""


class ChunkEmbedder:
    """The framework-independent part of an adapter. It does not own or close `model`."""

    def __init__(self, model: Model, dimensions: int | None, window: int | None) -> None:
        if not isinstance(model, Model):
            raise LatechunkError(
                f"model must be a Client, an AsyncClient or an Embedder, not {type(model).__name__}"
            )
        if isinstance(model, Client):
            model = AsyncClient.from_client(model)
        self._async_client = model if isinstance(model, AsyncClient) else None
        self._model = model.blocking_client if isinstance(model, AsyncClient) else model
        self._dimensions = dimensions
        self._kwargs = EmbedKwargs(dimensions=dimensions, window=window)

    def compute_cache_key(self) -> str:
        """Return a text that changes with any setting that changes a document's vectors."""
        info = self._model.info
        params = info.resolve_params("documents", **self._kwargs)
        return f"{info.fingerprint}:{info.pooling_version}:{params.dimensions}:{params.window}"

    def embed_query(self, query: str) -> Vector:
        """Embed `query` with the model's query prefix."""
        [vector] = self._model.embed_queries([query], dimensions=self._dimensions)
        return list(vector.tolist())

    async def aembed_query(self, query: str) -> Vector:
        """See `embed_query`."""
        if self._async_client is None:
            return await asyncio.to_thread(self.embed_query, query)
        [vector] = await self._async_client.embed_queries([query], dimensions=self._dimensions)
        return list(vector.tolist())

    def embed_chunks(self, texts: Sequence[str], sources: Sequence[str] | None) -> list[Vector]:
        """Return a vector for each of `texts`. Those with equal `sources` form one document.

        If `sources` is None, each text is a document.
        """
        return self._embed_batch(_ChunkBatch(texts, sources), threading.Event())

    async def aembed_chunks(
        self, texts: Sequence[str], sources: Sequence[str] | None
    ) -> list[Vector]:
        """See `embed_chunks`. Cancelling the task drops the documents not yet submitted."""
        batch = _ChunkBatch(texts, sources)
        if self._async_client is None:  # `Embedder` tokenizes on the calling thread
            cancelled = threading.Event()
            try:
                return await asyncio.to_thread(self._embed_batch, batch, cancelled)
            finally:
                cancelled.set()
        with batch.label_errors():
            async for embedding in self._async_client.stream(batch.documents, **self._kwargs):
                batch.add_embedding(embedding)
        return batch.vectors

    def _embed_batch(self, batch: "_ChunkBatch", cancelled: threading.Event) -> list[Vector]:
        documents = takewhile(lambda _: not cancelled.is_set(), batch.documents)
        with batch.label_errors():
            # Streaming overlaps the conversion to lists with the next documents' forward passes.
            for embedding in self._model.stream(documents, **self._kwargs):
                batch.add_embedding(embedding)
        return batch.vectors


def warn_missing_context(texts: Sequence[str], entry_point: str) -> None:
    """Warn that `texts`, if there are several, have no source. `entry_point` would keep it."""
    if len(texts) > 1:
        warnings.warn(
            "the texts have no source document, so each is embedded without context: for "
            f"contextual vectors, {entry_point}",
            MissingContextWarning,
            stacklevel=3,
        )


class _ChunkBatch:
    """Groups `texts` into documents, and scatters their embeddings back into input order."""

    def __init__(self, texts: Sequence[str], sources: Sequence[str] | None) -> None:
        texts = list(validate_iterable(texts, "texts must be a list of strings"))  # type: ignore[arg-type]
        if sources is None:
            sources = [f"text {index}" for index in range(len(texts))]
        groups = group_indices(sources)
        self._sources, self._index_groups = list(groups), iter(groups.values())
        self.documents = [[texts[index] for index in indices] for indices in groups.values()]
        self.vectors: list[Vector] = [[] for _ in texts]
        # A chunk without tokens gets a zero vector, whose cosine is NaN in a vector store and
        # corrupts LlamaIndex's top-k heap. It gets the vector of one space instead.
        if any(isinstance(text, str) and not any(map(str.isalnum, text)) for text in texts):
            self.documents.append([" "])
        self._zero_indices: list[int] = []

    def add_embedding(self, embedding: Embedding) -> None:
        """Store the `embedding` of the next of `documents`."""
        indices = next(self._index_groups, None)
        if indices is None:
            for index in self._zero_indices:
                self.vectors[index] = embedding.vectors[0].tolist()
            return
        for index, vector in zip(indices, embedding.vectors.tolist(), strict=True):
            self.vectors[index] = vector
            if not any(vector):
                self._zero_indices.append(index)

    @contextmanager
    def label_errors(self) -> Iterator[None]:
        """Name an invalid document by its source, because the caller never sees its index."""
        try:
            yield
        except LatechunkError as error:
            if error.input_index is None or error.input_index >= len(self._sources):
                raise
            raise LatechunkError(f"{self._sources[error.input_index]}: {error.reason}") from error
