"""Score queries against a slice of a corpus's chunks, so that ranking can run in blocks."""

import os
from collections.abc import Iterable
from typing import BinaryIO, Protocol

import numpy as np

from latechunk.core.literals import Dtype
from latechunk.core.vectors import convert_vectors, normalize_vectors
from latechunk.utils.array_types import Array, FloatArray


class Scorer(Protocol):
    def __call__(self, chunks: slice, queries: slice) -> FloatArray:
        """Return the scores of `queries` against `chunks`, with one row per query."""


class VectorFile:
    """Stores `blocks` of vectors in `file`. It uses `pread`: mapped pages would count as RSS."""

    def __init__(self, file: BinaryIO, blocks: Iterable[Array]) -> None:
        self._file = file
        for block in blocks:
            file.write(block.tobytes())
            self._dtype, self._embedding_dim = block.dtype, block.shape[1]
        file.flush()

    def __getitem__(self, rows: slice) -> Array:
        row_bytes = self._embedding_dim * self._dtype.itemsize
        data = os.pread(
            self._file.fileno(), (rows.stop - rows.start) * row_bytes, rows.start * row_bytes
        )
        return np.frombuffer(data, self._dtype).reshape(-1, self._embedding_dim)


def create_cosine_scorer(
    vectors: VectorFile, queries: Array, dimensions: int, dtype: Dtype
) -> Scorer:
    """Return a scorer that matches `latechunk search` on an index of `dimensions` and `dtype`.

    `vectors` are truncated and quantized, and `queries` stay in floating point.
    """
    query_vectors = normalize_vectors(queries[:, :dimensions])

    def compute_scores(chunks: slice, queries: slice) -> FloatArray:
        stored = vectors[chunks][:, :dimensions]
        if dtype != "float32":
            stored = convert_vectors(stored, dtype)
        if dtype == "binary":
            stored = np.unpackbits(stored, axis=1, count=dimensions).view(np.int8) * 2 - 1
        cosines: FloatArray = query_vectors[queries] @ normalize_vectors(stored).T
        return cosines

    return compute_scores


def create_bm25_scorer(texts: list[str], queries: list[str]) -> Scorer:
    """Return a scorer of the BM25 relevance of `texts` to `queries`."""
    import bm25s
    from scipy import sparse

    corpus = bm25s.tokenize(texts, show_progress=False)
    vocab_size = len(corpus.vocab)
    if not vocab_size:
        return lambda chunks, query_slice: np.zeros(
            (len(queries[query_slice]), len(texts[chunks])), np.float32
        )
    retriever = bm25s.BM25()
    retriever.index(corpus, create_empty_token=False, show_progress=False)
    csc_arrays = (retriever.scores[name] for name in ("data", "indices", "indptr"))
    weights = sparse.csc_array(tuple(csc_arrays), shape=(len(texts), vocab_size)).tocsr()
    counts = sparse.dok_array((len(queries), vocab_size), dtype=np.float32)
    for row, words in enumerate(bm25s.tokenize(queries, return_ids=False, show_progress=False)):
        for term in retriever.get_tokens_ids(words):
            counts[row, term] += 1
    query_counts = counts.tocsr()
    return lambda chunks, query_slice: (query_counts[query_slice] @ weights[chunks].T).toarray()
