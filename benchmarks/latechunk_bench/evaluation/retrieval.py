"""Score a model on a dataset under each condition, and in sweeps of one parameter at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import Annotated

import numpy as np

from latechunk.core.literals import ChunkSize, Dtype
from latechunk.core.vectors import normalize_vectors
from latechunk.utils.array_types import Array
from latechunk.utils.serialization import Key
from latechunk_bench.evaluation.dataset import Dataset
from latechunk_bench.evaluation.embedding_cache import EmbeddedDocument, EmbeddingCache
from latechunk_bench.evaluation.metrics import Chunking, Scores, compute_metrics
from latechunk_bench.evaluation.scorers import VectorFile, create_bm25_scorer, create_cosine_scorer

_BITS_PER_ELEMENT: dict[Dtype, int] = {"float32": 32, "int8": 8, "binary": 1}


@dataclass(frozen=True)
class RunConfig:
    """The embedding and storage parameters of one evaluation run."""

    condition: Annotated[str, Key("condition")]
    window: Annotated[int, Key("window")]
    chunk_size: Annotated[ChunkSize, Key("chunk_size")]
    dimensions: Annotated[int, Key("dimensions")]
    dtype: Annotated[Dtype, Key("dtype")]

    @property
    def vector_bytes(self) -> int:
        return -(-self.dimensions * _BITS_PER_ELEMENT[self.dtype] // 8)

    def format_summary(self) -> str:
        return (
            f"Window {self.window:,}, chunk size {self.chunk_size}, {self.dimensions} {self.dtype}"
        )


@dataclass(frozen=True)
class EvaluationRun:
    """The per-query scores of one configuration in a sweep."""

    sweep: str
    config: RunConfig
    chunk_count: int
    scores: Scores

    def compute_mean(self, metric: str) -> float:
        """Return the mean of `metric` over the queries that it applies to, or NaN."""
        return float(np.nanmean(self.scores[metric])) if metric in self.scores else np.nan


@dataclass(frozen=True)
class SweepConfig:
    """The conditions to evaluate, and the values of each parameter to sweep."""

    conditions: Sequence[str]
    storage: bool
    chunk_sizes: Sequence[ChunkSize]
    windows: Sequence[int]

    def iter_configs(
        self, base: RunConfig, dimensions: Sequence[int]
    ) -> Iterator[tuple[str, RunConfig]]:
        """Yield each sweep's name with each variation of `base`. `dimensions` is for storage."""
        for condition in self.conditions:
            yield "conditions", replace(base, condition=condition)
        for embedding_dim in dimensions if self.storage else ():
            yield from (
                ("storage", replace(base, dimensions=embedding_dim, dtype=dtype))
                for dtype in _BITS_PER_ELEMENT
            )
        for condition in (name for name in self.conditions if name != "whole"):
            for size in self.chunk_sizes:
                yield "chunk size", replace(base, condition=condition, chunk_size=size)
        yield from (("window", replace(base, window=window)) for window in self.windows)


class RetrievalEvaluator:
    """Scores `dataset` at `cutoffs`, with vectors from `document_cache` and `query_cache`."""

    def __init__(
        self,
        dataset: Dataset,
        document_cache: EmbeddingCache,
        query_cache: EmbeddingCache,
        cutoffs: Sequence[int],
    ) -> None:
        self._dataset, self._document_cache, self._cutoffs = dataset, document_cache, cutoffs
        self._query_texts = [query.query for query in dataset.queries]
        self._query_vectors = query_cache.embed_queries(self._query_texts)

    def run(self, sweep: str, config: RunConfig) -> EvaluationRun:
        """Evaluate `config`, and label the result with the name `sweep`."""
        chunking, blocks = self._embed_dataset(config)
        with TemporaryFile() as file:
            if config.condition == "bm25":
                scorer = create_bm25_scorer(list(chunking.iter_texts()), self._query_texts)
            else:
                vectors = VectorFile(file, blocks)
                scorer = create_cosine_scorer(
                    vectors, self._query_vectors, config.dimensions, config.dtype
                )
            is_whole = config.condition == "whole"
            scores = compute_metrics(chunking, scorer, self._cutoffs, documents_only=is_whole)
        return EvaluationRun(sweep, config, int(chunking.starts[-1]), scores)

    def _embed_dataset(self, config: RunConfig) -> tuple[Chunking, Iterable[Array]]:
        dataset, document_cache, window = self._dataset, self._document_cache, config.window

        def embed_documents() -> Iterator[EmbeddedDocument]:
            if config.condition == "whole":
                indices = range(len(dataset.contents))
                return document_cache.embed_without_context(
                    lambda: map(dataset.get_text, indices), "whole", window
                )
            # The model does the chunking, so the other conditions reuse these boundaries.
            return document_cache.embed_documents(
                lambda: dataset.contents, "contextual", window, config.chunk_size
            )

        chunking = Chunking(dataset, [document.ends for document in embed_documents()])
        if config.condition not in ("independent", "blended"):
            return chunking, (document.vectors for document in embed_documents())
        embedded_chunks = document_cache.embed_without_context(
            chunking.iter_texts, "independent", window
        )
        independent = (chunk.vectors for chunk in embedded_chunks)
        if config.condition == "independent":
            return chunking, independent
        contextual = (row[None] for document in embed_documents() for row in document.vectors)
        pairs = zip(contextual, independent, strict=True)
        return chunking, (
            normalize_vectors(left) + normalize_vectors(right) for left, right in pairs
        )
