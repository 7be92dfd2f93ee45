import asyncio
import itertools

import numpy as np
import pytest

from latechunk import AsyncClient, LatechunkError
from support import (
    EDGE_CASE_DOCUMENTS,
    TEXTS,
    assert_embeddings_equal,
    read_metrics,
    wait_until,
    wait_until_idle,
)


@pytest.fixture
def embedder(models):
    return models.get_embedder("tiny", "int8")


@pytest.fixture
def client_runner(models):
    async def call_with_client(use_client):
        async with AsyncClient(models.get_server("tiny", "int8").address) as client:
            return await use_client(client)

    return lambda use_client: asyncio.run(call_with_client(use_client))


async def collect_results(results):
    return [result async for result in results]


def test_async_client_matches_embedder_bitwise(client_runner, embedder):
    documents, text = [*EDGE_CASE_DOCUMENTS.values(), []], TEXTS["german"]

    async def use_client(client):
        return await asyncio.gather(
            client.embed_documents(documents, dtype="int8"),
            client.embed_queries(["Who pays?", ""], dimensions=1024),
            client.embed_queries([]),
            collect_results(client.stream_document(text, window=256)),
            client.info(),
        )

    embeddings, queries, empty_vectors, window_embeddings, info = client_runner(use_client)
    assert_embeddings_equal(embeddings, embedder.embed_documents(documents, dtype="int8"))
    np.testing.assert_array_equal(
        queries, embedder.embed_queries(["Who pays?", ""], dimensions=1024)
    )
    assert_embeddings_equal(window_embeddings, list(embedder.stream_document(text, window=256)))
    assert (empty_vectors.shape, info) == ((0, 2048), embedder.info)


def test_stream_reads_infinite_async_source_lazily(client_runner, embedder):
    counter = itertools.count()

    async def iter_documents():
        for number in counter:
            yield f"Document {number}."

    first = client_runner(lambda client: anext(client.stream(iter_documents())))
    assert_embeddings_equal([first], embedder.embed_documents(["Document 0."]))
    assert next(counter) < 300


def test_stream_reports_errors_in_input_order(client_runner):
    async def iter_documents():
        yield "Fine."
        yield "half \ud83d"
        raise OSError("read failed")

    async def use_client(client):
        stream = client.stream(iter_documents(), on_error="yield")
        assert (await anext(stream)).spans == [(0, 5)]
        assert str(await anext(stream)).startswith("document 1: ")
        with pytest.raises(OSError, match="read failed"):
            await anext(stream)
        with pytest.raises(LatechunkError, match="documents must be a list"):
            await client.embed_documents("one text")

    client_runner(use_client)


def test_cancelled_task_drops_queued_sequences(client_runner, models):
    server = models.get_server("tiny", "int8")
    wait_until_idle(server)
    initial_drop_count = read_metrics(server)["dropped", "documents"]

    async def use_client(client):
        task = asyncio.create_task(client.embed_documents([TEXTS["english"] * 20] * 2, window=8192))
        await asyncio.to_thread(
            wait_until, lambda: read_metrics(server)["queued_tokens", "documents"]
        )
        task.cancel()
        await asyncio.to_thread(
            wait_until, lambda: read_metrics(server)["dropped", "documents"] > initial_drop_count
        )

    client_runner(use_client)
