"""Top-k selection and document scores, against their plain definitions."""

import numpy as np
import pytest

from latechunk.corpus.ranking import compute_document_scores, select_top_k


@pytest.mark.parametrize("score_count", [0, 5, 256, 257, 5000])
@pytest.mark.parametrize("k", [1, 10, 300])
def test_select_top_k_breaks_ties_by_index(score_count, k):
    scores = np.random.default_rng(0).choice(np.float32([-np.inf, *range(40)]), score_count)
    expected = sorted(range(score_count), key=lambda index: (-scores[index], index))[:k]
    assert select_top_k(scores, k).tolist() == expected


@pytest.mark.parametrize("chunk_counts", [[], [0], [2, 1, 3], [0, 2, 0, 0, 3, 0]])
def test_document_score_is_maximum_of_its_chunks(chunk_counts):
    ends = np.cumsum(chunk_counts, dtype=np.int64)
    scores = np.random.default_rng(0).standard_normal((2, sum(chunk_counts)), np.float32)
    spans = list(zip(ends - chunk_counts, ends, strict=True))
    expected = [[max(row[start:end], default=-np.inf) for start, end in spans] for row in scores]
    assert compute_document_scores(scores, ends).tolist() == expected
    assert compute_document_scores(scores[0], ends).tolist() == expected[0]
