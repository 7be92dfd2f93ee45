"""Top-k selection and document scoring, shared by `Index.search` and `latechunk eval`."""

import numpy as np

from latechunk.utils.array_types import FloatArray, IndexArray

_MIN_PARTITION_SCORES = 256  # below this, a full sort is faster than partitioning first


def compute_document_scores(chunk_scores: FloatArray, ends: IndexArray) -> FloatArray:
    """Return the maximum chunk score of each document, or -inf for one without chunks.

    Args:
        chunk_scores: Has the chunks of consecutive documents along its last axis.
        ends: The index after each document's last chunk. The last is the number of chunks.
    """
    chunk_counts = np.diff(ends, prepend=0)
    has_chunks = chunk_counts > 0
    maxima: FloatArray = np.maximum.reduceat(chunk_scores, (ends - chunk_counts)[has_chunks], -1)
    if has_chunks.all():
        return maxima
    scores = np.full((*chunk_scores.shape[:-1], len(ends)), -np.inf, np.float32)
    scores[..., has_chunks] = maxima
    return scores


def select_top_k(scores: FloatArray, k: int) -> IndexArray:
    """Return the indexes of the `k` highest `scores`, best first. The lower index wins a tie."""
    if len(scores) <= max(k, _MIN_PARTITION_SCORES):
        return np.argsort(-scores, kind="stable")[:k]
    candidates = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return candidates[np.argsort(-scores[candidates], kind="stable")[:k]]
