"""The destination and the record ids for LangChain's `index`, which batches and skips chunks."""

import hashlib
import json
import uuid
from collections.abc import Sequence
from typing import Any, NoReturn

from langchain_core.documents import Document
from langchain_core.vectorstores import VectorStore

from latechunk.integrations.chunk_embedder import ChunkEmbedder, Vector
from latechunk.integrations.langchain.store_writer import awrite_vectors, write_vectors
from latechunk.integrations.sources import group_indices


class IndexDestination(VectorStore):
    """A write-only proxy of `store` that embeds the whole document of each chunk that it receives.

    `chunks` holds copies whose ids hash the whole document and `cache_key`. An edit therefore
    replaces every vector that had the old text as context, and an unchanged document is skipped.
    """

    def __init__(
        self,
        store: VectorStore,
        embedder: ChunkEmbedder,
        cache_key: str,
        chunks: Sequence[Document],
        sources: Sequence[str],
    ) -> None:
        self._store, self._embedder, self._sources = store, embedder, sources
        self._groups = group_indices(sources)
        self.chunks = list(chunks)
        for source, indices in self._groups.items():
            digest = _hash_json([cache_key, source, [chunks[i].page_content for i in indices]])
            for position, index in enumerate(indices):
                chunk_digest = _hash_json([digest, position, chunks[index].metadata])
                chunk_id = str(uuid.UUID(chunk_digest[:32]))  # Qdrant and Weaviate require UUIDs
                self.chunks[index] = chunks[index].model_copy(update={"id": chunk_id})
        self._indices = {chunk.id: index for index, chunk in enumerate(self.chunks)}
        self._unwritten_vectors: dict[int, Vector] = {}

    def add_documents(self, documents: list[Document], **kwargs: Any) -> list[str]:
        indices, texts, sources = self._select_unembedded(documents)
        vectors = self._pop_vectors(documents, indices, self._embedder.embed_chunks(texts, sources))
        return write_vectors(self._store, documents, vectors, **kwargs)

    async def aadd_documents(self, documents: list[Document], **kwargs: Any) -> list[str]:
        indices, texts, sources = self._select_unembedded(documents)
        new_vectors = await self._embedder.aembed_chunks(texts, sources)
        vectors = self._pop_vectors(documents, indices, new_vectors)
        return await awrite_vectors(self._store, documents, vectors, **kwargs)

    def delete(self, ids: list[str] | None = None, **kwargs: Any) -> bool | None:
        return self._store.delete(ids, **kwargs)

    async def adelete(self, ids: list[str] | None = None, **kwargs: Any) -> bool | None:
        return await self._store.adelete(ids, **kwargs)

    def similarity_search(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("IndexDestination is write-only")

    @classmethod
    def from_texts(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("IndexDestination wraps an existing store")

    def _select_unembedded(self, batch: list[Document]) -> tuple[list[int], list[str], list[str]]:
        """Return the indices, texts and sources of every document that `batch` has no vector of."""
        batch_indices = (self._indices[chunk.id] for chunk in batch)
        sources = dict.fromkeys(
            self._sources[index] for index in batch_indices if index not in self._unwritten_vectors
        )
        indices = [index for source in sources for index in self._groups[source]]
        texts = [self.chunks[index].page_content for index in indices]
        return indices, texts, [self._sources[index] for index in indices]

    def _pop_vectors(
        self, batch: list[Document], indices: list[int], vectors: list[Vector]
    ) -> list[Vector]:
        """Add `vectors` at `indices`, then remove and return those of `batch`."""
        self._unwritten_vectors.update(zip(indices, vectors, strict=True))
        return [self._unwritten_vectors.pop(self._indices[chunk.id]) for chunk in batch]


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
