"""LangChain's `Embeddings`, with entry points that keep each chunk's source document."""

import asyncio
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.indexing import IndexingResult, RecordManager, aindex, index
from langchain_core.vectorstores import VectorStore

from latechunk.errors import LatechunkError
from latechunk.frontend.sections import validate_iterable
from latechunk.integrations.chunk_embedder import (
    ChunkEmbedder,
    Model,
    Vector,
    warn_missing_context,
)
from latechunk.integrations.langchain.indexing import IndexDestination
from latechunk.integrations.langchain.store_writer import (
    awrite_vectors,
    read_staged_vectors,
    validate_store,
    write_vectors,
)
from latechunk.integrations.sources import format_source, validate_source_keys

_ENTRY_POINT = "call embeddings.add_documents(store, chunks)"
# `CSVLoader` and `JSONLoader` give the unrelated records of a file the same `source`.
_RECORD_KEYS = ("row", "seq_num")


class LatechunkEmbeddings(Embeddings):
    """Embeds each chunk in the context of its source document.

    Only the methods that take `Document` objects can. `embed_documents` receives no source, so it
    embeds each text alone.

    Args:
        model: A `Client`, an `AsyncClient` or an `Embedder`, which the caller closes.
        dimensions: One of `info.dimensions`. The default is the full embedding dimension.
        window: The maximum tokens per forward pass. The default is the bundle's.
        source_keys: The metadata keys that identify a document. The default is `source`, with
            `row` and `seq_num` if a chunk has them.
    """

    def __init__(
        self,
        model: Model,
        *,
        dimensions: int | None = None,
        window: int | None = None,
        source_keys: str | Sequence[str] | None = None,
    ) -> None:
        self._embedder = ChunkEmbedder(model, dimensions, window)
        self._source_keys = validate_source_keys(source_keys)

    def embed_query(self, text: str) -> Vector:
        """Embed `text` with the model's query prefix."""
        return self._embedder.embed_query(text)

    async def aembed_query(self, text: str) -> Vector:
        """See `embed_query`."""
        return await self._embedder.aembed_query(text)

    def embed_documents(self, texts: list[str]) -> list[Vector]:
        """Embed each of `texts` alone. During `add_documents`, return the chunks' vectors."""
        if (vectors := read_staged_vectors(self, texts)) is not None:
            return vectors
        warn_missing_context(texts, _ENTRY_POINT)
        return self._embedder.embed_chunks(texts, None)

    async def aembed_documents(self, texts: list[str]) -> list[Vector]:
        """See `embed_documents`."""
        if (vectors := read_staged_vectors(self, texts)) is not None:
            return vectors
        warn_missing_context(texts, _ENTRY_POINT)
        return await self._embedder.aembed_chunks(texts, None)

    def embed_chunks(self, chunks: Iterable[Document]) -> list[Vector]:
        """Return a vector for each of `chunks`, which must include all chunks of each document."""
        chunks = _validate_chunks(chunks)
        return self._embedder.embed_chunks(_get_texts(chunks), self._resolve_sources(chunks))

    async def aembed_chunks(self, chunks: Iterable[Document]) -> list[Vector]:
        """See `embed_chunks`."""
        chunks = _validate_chunks(chunks)
        return await self._embedder.aembed_chunks(_get_texts(chunks), self._resolve_sources(chunks))

    def add_documents(
        self,
        store: VectorStore,
        chunks: Iterable[Document],
        *,
        ids: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Add `chunks` to `store` with the vectors of `embed_chunks`, and return their ids.

        `store.embeddings` must be this instance. `ids` and `kwargs` go to `store.add_documents`.
        """
        validate_store(store, self)
        chunks = _validate_chunks(chunks, ids)
        return write_vectors(store, chunks, self.embed_chunks(chunks), ids, **kwargs)

    async def aadd_documents(
        self,
        store: VectorStore,
        chunks: Iterable[Document],
        *,
        ids: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """See `add_documents`."""
        validate_store(store, self)
        chunks = _validate_chunks(chunks, ids)
        return await awrite_vectors(store, chunks, await self.aembed_chunks(chunks), ids, **kwargs)

    def index_documents(
        self,
        store: VectorStore,
        chunks: Iterable[Document],
        record_manager: RecordManager,
        **kwargs: Any,
    ) -> IndexingResult:
        """Run LangChain's `index` with `kwargs`, replacing all chunks of each changed document."""
        destination = self._create_destination(store, chunks)
        return index(
            destination.chunks, record_manager, destination, key_encoder=attrgetter("id"), **kwargs
        )

    async def aindex_documents(
        self,
        store: VectorStore,
        chunks: Iterable[Document],
        record_manager: RecordManager,
        **kwargs: Any,
    ) -> IndexingResult:
        """See `index_documents`."""
        destination = await asyncio.to_thread(self._create_destination, store, chunks)
        return await aindex(
            destination.chunks, record_manager, destination, key_encoder=attrgetter("id"), **kwargs
        )

    def _create_destination(
        self, store: VectorStore, chunks: Iterable[Document]
    ) -> IndexDestination:
        validate_store(store, self)
        chunks = _validate_chunks(chunks)
        cache_key, sources = self._embedder.compute_cache_key(), self._resolve_sources(chunks)
        return IndexDestination(store, self._embedder, cache_key, chunks, sources)

    def _resolve_sources(self, chunks: Sequence[Document]) -> list[str]:
        sources = []
        for chunk_index, chunk in enumerate(chunks):
            record_keys = (key for key in _RECORD_KEYS if chunk.metadata.get(key) is not None)
            keys = self._source_keys or ("source", *record_keys)
            sources.append(format_source(chunk.metadata, keys, chunk_index))
        return sources


def _validate_chunks(chunks: object, ids: Sequence[str] | None = None) -> list[Document]:
    documents: list[Document] = []
    for chunk in validate_iterable(chunks, "chunks must be a list of Document objects"):
        if not isinstance(chunk, Document):
            raise LatechunkError(
                f"chunk {len(documents)} must be a Document, not {type(chunk).__name__}"
            )
        documents.append(chunk)
    if ids is not None and len(ids) != len(documents):
        raise LatechunkError(f"ids has {len(ids):,} entries for {len(documents):,} chunks")
    return documents


def _get_texts(chunks: Sequence[Document]) -> list[str]:
    return [chunk.page_content for chunk in chunks]
