"""The LlamaIndex adapter: an embedding model that, as a transformation, embeds nodes in context."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

from latechunk.errors import LatechunkError, require_extra
from latechunk.integrations.chunk_embedder import (
    ChunkEmbedder,
    Model,
    Vector,
    warn_missing_context,
)
from latechunk.integrations.sources import format_source, validate_source_keys

with require_extra("llama-index"):
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.bridge.pydantic import ConfigDict, Field, PrivateAttr
    from llama_index.core.callbacks import CBEventType, EventPayload
    from llama_index.core.instrumentation import get_dispatcher  # type: ignore[attr-defined]
    from llama_index.core.instrumentation.events.embedding import (
        EmbeddingEndEvent,
        EmbeddingStartEvent,
    )
    from llama_index.core.schema import BaseNode, MetadataMode

_ENTRY_POINT = "pass the embedding model in transformations=[splitter, embed_model]"

_dispatcher = get_dispatcher(__name__)


class LatechunkEmbedding(BaseEmbedding):
    """As a transformation, embeds each node in the context of its source document.

    The `get_text_embedding` methods receive no source, so they embed each text alone.

    Args:
        model: A `Client`, an `AsyncClient` or an `Embedder`, which the caller closes.
        dimensions: One of `info.dimensions`. The default is the full embedding dimension.
        window: The maximum tokens per forward pass. The default is the bundle's.
        source_keys: The metadata keys that identify a document. The default is a node's
            `ref_doc_id`, or its `file_path` if it has a `page_label`.
        metadata_mode: The metadata to prepend to each node's text. The default is none.
        kwargs: The fields of `BaseEmbedding`.
    """

    model_config = ConfigDict(extra="forbid")

    source_keys: tuple[str, ...] | None = None
    metadata_mode: MetadataMode = MetadataMode.NONE
    model_name: str = "latechunk"
    # The maximum, because the model batches by tokens. It applies only to texts without a source.
    embed_batch_size: int = Field(default=2048, gt=0, le=2048)
    _embedder: ChunkEmbedder = PrivateAttr()

    def __init__(
        self,
        model: Model,
        *,
        dimensions: int | None = None,
        window: int | None = None,
        source_keys: str | Sequence[str] | None = None,
        metadata_mode: MetadataMode = MetadataMode.NONE,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"source_keys": validate_source_keys(source_keys), "metadata_mode": metadata_mode}
        super().__init__(**kwargs)
        self._embedder = ChunkEmbedder(model, dimensions, window)

    @classmethod
    def class_name(cls) -> str:
        return "LatechunkEmbedding"

    def to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Return the fields and the model's settings. `IngestionCache` hashes them into its key."""
        return super().to_dict(**kwargs) | {"cache_key": self._embedder.compute_cache_key()}

    def __getstate__(self) -> NoReturn:
        # The inherited method would delete the model from this instance, and log a warning.
        raise LatechunkError(
            "LatechunkEmbedding cannot be pickled: run the pipeline without num_workers, since the "
            "model already embeds documents concurrently"
        )

    def __call__(self, nodes: Sequence[BaseNode], **kwargs: Any) -> Sequence[BaseNode]:
        """Set the embedding of each of `nodes`, which must include all nodes of their documents.

        `embeddings_cache` is bypassed: its key is the text, which two documents can share.
        """
        sources = self._resolve_sources(nodes)
        if self.rate_limiter is not None:
            self.rate_limiter.acquire()
        with self._record_embedding(nodes) as (texts, vectors):
            vectors += self._embedder.embed_chunks(texts, sources)
        return nodes

    async def acall(self, nodes: Sequence[BaseNode], **kwargs: Any) -> Sequence[BaseNode]:
        """See `__call__`."""
        sources = self._resolve_sources(nodes)
        if self.rate_limiter is not None:
            await self.rate_limiter.async_acquire()
        with self._record_embedding(nodes) as (texts, vectors):
            vectors += await self._embedder.aembed_chunks(texts, sources)
        return nodes

    @contextmanager
    def _record_embedding(
        self, nodes: Sequence[BaseNode]
    ) -> Iterator[tuple[list[str], list[Vector]]]:
        """Yield the texts of `nodes` and a list for their vectors, then assign those vectors.

        Emits the callback and instrumentation events of `get_text_embedding_batch`.
        """
        texts = [node.get_content(self.metadata_mode) for node in nodes]
        vectors: list[Vector] = []
        payload = self.to_payload()
        _dispatcher.event(EmbeddingStartEvent(model_dict=payload))
        with self.callback_manager.event(
            CBEventType.EMBEDDING, payload={EventPayload.SERIALIZED: payload}
        ) as event:
            yield texts, vectors
            event.on_end(payload={EventPayload.CHUNKS: texts, EventPayload.EMBEDDINGS: vectors})
        # Validation would copy every float.
        _dispatcher.event(EmbeddingEndEvent.model_construct(chunks=texts, embeddings=vectors))
        for node, vector in zip(nodes, vectors, strict=True):
            node.embedding = vector

    def _resolve_sources(self, nodes: Sequence[BaseNode]) -> list[str]:
        parent_ids = {node.node_id: node.parent_node.node_id for node in nodes if node.parent_node}
        sources = []
        for index, node in enumerate(nodes):
            source = self._resolve_source(node, index)
            # Each level of a `HierarchicalNodeParser` is a whole copy of the document.
            depth = _count_ancestors(node.node_id, parent_ids)
            sources.append(f"{source}, depth={depth}" if depth else source)
        return sources

    def _resolve_source(self, node: BaseNode, index: int) -> str:
        if self.source_keys is not None:
            return format_source(node.metadata, self.source_keys, index)
        # `file_path` alone also matches the unrelated rows of a table, and `file_name` matches
        # files of other directories.
        if "page_label" in node.metadata and node.metadata.get("file_path"):
            return format_source(node.metadata, ["file_path"], index)
        return f"ref_doc_id={node.ref_doc_id!r}" if node.ref_doc_id else f"node {index}"

    def get_query_embedding(self, query: str) -> Vector:
        """Embed `query`, bypassing `embeddings_cache`, where an equal text has the same key."""
        vector: Vector = BaseEmbedding.get_query_embedding(self._copy_without_cache(), query)
        return vector

    async def aget_query_embedding(self, query: str) -> Vector:
        """See `get_query_embedding`."""
        vector: Vector = await BaseEmbedding.aget_query_embedding(self._copy_without_cache(), query)
        return vector

    def _copy_without_cache(self) -> Self:
        return self.model_copy(update={"embeddings_cache": None})

    def _get_query_embedding(self, query: str) -> Vector:
        return self._embedder.embed_query(query)

    async def _aget_query_embedding(self, query: str) -> Vector:
        return await self._embedder.aembed_query(query)

    def _get_text_embedding(self, text: str) -> Vector:
        return self._embedder.embed_chunks([text], None)[0]

    async def _aget_text_embedding(self, text: str) -> Vector:
        return (await self._embedder.aembed_chunks([text], None))[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[Vector]:
        warn_missing_context(texts, _ENTRY_POINT)
        return self._embedder.embed_chunks(texts, None)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[Vector]:
        warn_missing_context(texts, _ENTRY_POINT)
        return await self._embedder.aembed_chunks(texts, None)


def _count_ancestors(node_id: str, parent_ids: Mapping[str, str]) -> int:
    ancestors = set()
    while node_id in parent_ids and parent_ids[node_id] not in ancestors:
        node_id = parent_ids[node_id]
        ancestors.add(node_id)
    return len(ancestors)
