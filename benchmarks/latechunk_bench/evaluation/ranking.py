"""Rank all chunks and documents for a batch of queries, one block of chunks at a time."""

from typing import NamedTuple

import numpy as np

from latechunk.corpus.ranking import compute_document_scores, select_top_k
from latechunk.utils.array_types import FloatArray, IndexArray
from latechunk_bench.evaluation.scorers import Scorer

_BLOCK_SCORES = 2**23
_BLOCK_CHUNKS = 8192


class Ranking(NamedTuple):
    """One row of indexes per query, best first, padded with -1. The lower index wins a tie."""

    chunks: IndexArray
    documents: IndexArray


def rank_top_k(scorer: Scorer, query_count: int, starts: IndexArray, k: int) -> Ranking:
    """Return the top `k` chunks and documents of each query, in the order of `Index.search`.

    `starts` holds the index of each document's first chunk, followed by the number of chunks.
    """
    nonempty = np.flatnonzero(np.diff(starts))
    firsts, ends = starts[nonempty], starts[nonempty + 1]
    chunks, documents = _TopKAccumulator(query_count, k), _TopKAccumulator(query_count, k)
    block_size = min(max(_BLOCK_SCORES // query_count, 1), _BLOCK_CHUNKS)
    # The running maximum of the document that continues from the previous block.
    carry = np.full(query_count, -np.inf, np.float32)
    for start in range(0, starts[-1], block_size):
        stop = min(start + block_size, starts[-1])
        scores = scorer(slice(start, stop), slice(None))
        chunks.add_candidates(scores, np.arange(start, stop))

        in_block = slice(np.searchsorted(ends, start, "right"), np.searchsorted(firsts, stop))
        maxima = compute_document_scores(scores, np.minimum(ends[in_block], stop) - start)
        maxima[:, 0] = np.maximum(maxima[:, 0], carry)
        is_complete = ends[in_block] <= stop
        carry = np.full_like(carry, -np.inf) if is_complete[-1] else maxima[:, -1]
        documents.add_candidates(maxima[:, is_complete], nonempty[in_block][is_complete])
    return Ranking(chunks.indexes, documents.indexes)


class _TopKAccumulator:
    def __init__(self, query_count: int, k: int) -> None:
        self.indexes = np.full((query_count, k), -1, np.int64)
        self._scores = np.full((query_count, k), -np.inf, np.float32)

    def add_candidates(self, scores: FloatArray, indexes: IndexArray) -> None:
        """Merge one block of `scores`. Its `indexes` must exceed all that were added before."""
        k = self.indexes.shape[1]
        is_candidate = scores > self._scores[:, -1:]
        for query in np.flatnonzero(is_candidate.any(axis=1)):
            columns = np.flatnonzero(is_candidate[query])
            merged = np.concatenate([self._scores[query], scores[query, columns]])
            order = select_top_k(merged, k)
            self._scores[query] = merged[order]
            self.indexes[query] = np.concatenate([self.indexes[query], indexes[columns]])[order]
