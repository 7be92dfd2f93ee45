"""`SlicedRequest`, without a server."""

from concurrent.futures import Future

import numpy as np
import pytest

from latechunk import LatechunkError
from latechunk.core.requests import EmbeddingParams, Section, SectionResult
from latechunk.core.vectors import normalize_vectors
from latechunk.errors import format_chunk_index
from latechunk.server.backend.slicing import SlicedRequest
from support import (
    TEXTS,
)


@pytest.mark.usefixtures("short_sections")
def test_sliced_raw_text_matches_embedder(models):
    embedder, text = models.get_embedder("modernbert-tiny", "int8"), TEXTS["english"]
    params = embedder.info.resolve_params("documents")
    request = SlicedRequest([Section([text], is_raw_text=True)], params)
    assert len(request.unsubmitted) > 2
    [result] = request.embed(lambda sections: embedder.submit(sections, params), 1)
    [expected] = embedder.embed_documents([text])
    np.testing.assert_array_equal(normalize_vectors(result.vectors), expected.vectors)


def test_sliced_request_stops_at_chunk_limit():
    submitted = []

    def submit_slice(sections):
        submitted.extend(sections)
        future = Future()
        future.set_result(
            [SectionResult(np.ones((4, 2)), np.ones(4), np.ones((1, 3))) for _ in sections]
        )
        return future

    params = EmbeddingParams("documents", 2, 128, 0, max_chunks=8)
    response = SlicedRequest([Section(["text"], True)] * 100, params).embed(submit_slice, 1)
    assert [isinstance(result, SectionResult) for result in response] == [True] * 2 + [False] * 98
    assert "at least 12 chunks, and the limit is 8" in str(response[2])
    assert len(submitted) == 3


def test_error_in_split_document_has_document_chunk_index():
    def submit_slice(sections):
        result = SectionResult(np.ones((1024, 2)), np.ones(1024), np.ones((1, 3)))
        future = Future()
        future.set_result([result, LatechunkError(f"NaN for {format_chunk_index(3)}")])
        return future

    request = SlicedRequest([Section(["a"] * 1030)], EmbeddingParams("documents", 2, 128, 0))
    assert list(map(str, request.embed(submit_slice, 10**6))) == ["NaN for chunk 1027"]
