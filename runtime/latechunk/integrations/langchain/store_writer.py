"""Write precomputed vectors to any LangChain vector store.

`VectorStore` has no method that accepts vectors: a store calls `embed_documents` with bare texts,
in batches and an order of its choice. The vectors are therefore staged in a context variable, by
text, during `add_documents`. Equal texts have different vectors in different documents, so they
are written in separate calls.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore

from latechunk.errors import LatechunkError
from latechunk.integrations.chunk_embedder import Vector
from latechunk.integrations.sources import group_indices

_ADVICE = "call embed_chunks, and write its vectors with the store's own client"


@dataclass
class _StagedVectors:
    store: VectorStore
    vectors: dict[str, Vector]
    read_texts: set[str] = field(default_factory=set)
    is_active: bool = True
    """False after the write. A task that the store started keeps its copy of the context."""


_staged_vectors: ContextVar[_StagedVectors | None] = ContextVar("staged_vectors", default=None)


def read_staged_vectors(embeddings: Embeddings, texts: Sequence[str]) -> list[Vector] | None:
    """Return the vectors of `texts`, or None outside a write to a store that uses `embeddings`."""
    staged = _staged_vectors.get()
    if staged is None or not staged.is_active or staged.store.embeddings is not embeddings:
        return None
    if any(text not in staged.vectors for text in texts):
        raise LatechunkError(
            f"{type(staged.store).__name__} embeds a text that is not a chunk's page_content: "
            + _ADVICE
        )
    staged.read_texts.update(texts)
    return [staged.vectors[text] for text in texts]


def validate_store(store: VectorStore, embeddings: Embeddings) -> None:
    """Raise unless `store` calls `embeddings` directly."""
    if store.embeddings is not embeddings:
        raise LatechunkError(
            f"store.embeddings must be this LatechunkEmbeddings instance, not a different "
            f"{type(store.embeddings).__name__}: a wrapper that caches by text would return "
            "vectors with another document's context"
        )


def write_vectors(
    store: VectorStore,
    chunks: Sequence[Document],
    vectors: Sequence[Vector],
    ids: Sequence[str] | None,
    **kwargs: Any,
) -> list[str]:
    """Add `chunks` to `store` with `vectors`, and return their ids in the order of `chunks`."""
    stored_ids: dict[int, str] = {}
    for indices in _partition_by_occurrence(chunks):
        with _stage_vectors(store, chunks, vectors, ids, indices) as (batch, id_kwargs):
            batch_ids = store.add_documents(batch, **id_kwargs, **kwargs)
        stored_ids.update(zip(indices, batch_ids or (), strict=False))
    return [stored_ids[index] for index in sorted(stored_ids)]


async def awrite_vectors(
    store: VectorStore,
    chunks: Sequence[Document],
    vectors: Sequence[Vector],
    ids: Sequence[str] | None,
    **kwargs: Any,
) -> list[str]:
    """See `write_vectors`."""
    stored_ids: dict[int, str] = {}
    for indices in _partition_by_occurrence(chunks):
        with _stage_vectors(store, chunks, vectors, ids, indices) as (batch, id_kwargs):
            batch_ids = await store.aadd_documents(batch, **id_kwargs, **kwargs)
        stored_ids.update(zip(indices, batch_ids or (), strict=False))
    return [stored_ids[index] for index in sorted(stored_ids)]


def _partition_by_occurrence(chunks: Sequence[Document]) -> list[list[int]]:
    """Partition the indices of `chunks` into the fewest batches that have no repeated text."""
    counts: Counter[str] = Counter()
    occurrences = []
    for chunk in chunks:
        occurrences.append(counts[chunk.page_content])
        counts[chunk.page_content] += 1
    return list(group_indices(occurrences).values())


@contextmanager
def _stage_vectors(
    store: VectorStore,
    chunks: Sequence[Document],
    vectors: Sequence[Vector],
    ids: Sequence[str] | None,
    indices: list[int],
) -> Iterator[tuple[list[Document], dict[str, Any]]]:
    """Stage the `vectors` at `indices`, and yield those `chunks` and their `ids` argument."""
    staged = _StagedVectors(store, {chunks[i].page_content: vectors[i] for i in indices})
    token = _staged_vectors.set(staged)
    try:
        id_kwargs = {} if ids is None else {"ids": [ids[index] for index in indices]}
        yield [chunks[index] for index in indices], id_kwargs
    finally:
        staged.is_active = False
        _staged_vectors.reset(token)
    if unread_count := len(staged.vectors) - len(staged.read_texts):
        raise LatechunkError(
            f"{type(store).__name__} did not call embed_documents for {unread_count:,} chunks in "
            f"the caller's context, so it may have stored vectors without context: {_ADVICE}"
        )
