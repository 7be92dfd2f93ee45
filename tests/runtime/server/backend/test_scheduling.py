"""Priorities, backpressure and metrics, on a real Triton. Tests assert order, never speed."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from tritonclient.utils import InferenceServerException

from latechunk import Client, DeadlineExceeded, LatechunkError, Unavailable
from latechunk.server.backend.metrics import COUNTERS
from latechunk.server.config import ServerConfig
from latechunk_cli import main
from support import (
    TEXTS,
    assert_embeddings_equal,
    read_metrics,
    read_metrics_page,
    send_raw_request,
    start_server,
    submit_texts,
    wait_until,
    wait_until_idle,
)

BACKLOG = [TEXTS["english"]] * 200  # far longer than any test waits for


@pytest.fixture
def server(models):
    return models.get_server("tiny", "int8")


@pytest.fixture
def client(models):
    return models.get_client("tiny", "int8")


@pytest.fixture
def backlog(server, client):
    wait_until_idle(server)
    future = submit_texts(client, BACKLOG)
    wait_until(lambda: read_metrics(server)["queued_tokens", "documents"] > 0)
    yield future
    future.cancel()
    wait_until_idle(server)


@pytest.fixture(scope="module")
def small_queue_server(models):
    with start_server(
        models.get_bundle("tiny", "int8"), config=ServerConfig(queue_seconds=0.01)
    ) as server:
        yield server


def wait_for_metrics(server):
    """Return the metrics, once they include every completed request."""
    for _ in range(2):  # the first marker can be read while an update is partly published
        before = read_metrics(server)["failures", "queries"]
        with pytest.raises(InferenceServerException):
            send_raw_request(server, [b"mark"], task="queries", dimensions=1)
        wait_until(lambda before=before: read_metrics(server)["failures", "queries"] > before)
    return read_metrics(server)


def test_query_has_priority_over_backlog(client, backlog):
    for _ in range(3):
        assert client.embed_queries(["Who pays?"]).shape == (1, 2048)
    assert not backlog.done()


def test_concurrent_requests_of_unequal_size_share_batch(server, client, backlog):
    before, texts = wait_for_metrics(server), ["word " * n for n in range(1, 25)]
    with ThreadPoolExecutor(len(texts)) as pool:
        list(
            pool.map(lambda text: send_raw_request(server, [text.encode()], task="queries"), texts)
        )
    after = wait_for_metrics(server)
    sequences, batches = (
        after[n, "queries"] - before[n, "queries"] for n in ("sequences", "batches")
    )
    assert sequences == len(texts) > batches


@pytest.mark.parametrize("cause", ["cancelled", "client timeout", "Triton timeout"])
def test_cancelled_request_is_dropped(server, client, cause):
    wait_until_idle(server)
    before = wait_for_metrics(server)
    if cause == "cancelled":
        future = submit_texts(client, BACKLOG)
        wait_until(lambda: read_metrics(server)["queued_tokens", "documents"] > 0)
        assert future.cancel()
    elif cause == "client timeout":
        with (
            Client(server.address, timeout=0.5) as short_timeout_client,
            pytest.raises(DeadlineExceeded),
        ):
            submit_texts(short_timeout_client, BACKLOG).result()
    else:
        with pytest.raises(InferenceServerException, match=r"CANCELLED.*timeout exceeded"):
            send_raw_request(
                server, [text.encode() for text in BACKLOG], task="documents", timeout=500_000
            )
    client.embed_documents(["This waits for all that is still to run."])
    after = wait_for_metrics(server)
    computed_count, dropped_count = (
        after[n, "documents"] - before[n, "documents"] for n in ("sequences", "dropped")
    )
    assert computed_count + dropped_count == len(BACKLOG) + 1
    assert dropped_count > computed_count


def test_full_document_queue_rejects_as_unavailable_and_admits_queries(small_queue_server):
    with Client(small_queue_server.address, retry_seconds=0) as client:
        backlog = submit_texts(client, BACKLOG)
        wait_until(lambda: read_metrics(small_queue_server)["queued_seconds", "documents"] > 0)
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*overloaded: .* queued"):
            send_raw_request(small_queue_server, [b"No room."], task="documents")
        with Client(small_queue_server.address, retry_seconds=0.3) as other_client:
            with pytest.raises(Unavailable, match="overloaded"):
                other_client.embed_documents(["No room."])
            assert other_client.embed_queries(["Room?"]).shape == (1, 2048)
        wait_until(
            lambda: 3 <= read_metrics(small_queue_server)["refusals", "documents"] < 20
        )  # it backs off
        assert not backlog.done()


def test_retrying_clients_are_all_admitted(models, small_queue_server):
    documents = [TEXTS["english"][:n] for n in range(1000, 5000, 250)]
    with Client(small_queue_server.address) as client, ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda text: client.embed_documents([text])[0], documents))
    assert_embeddings_equal(results, models.get_embedder("tiny", "int8").embed_documents(documents))


def test_client_retries_while_earlier_request_is_in_flight(small_queue_server):
    wait_until_idle(small_queue_server)
    with Client(small_queue_server.address, retry_seconds=0.05) as client:
        first = submit_texts(client, BACKLOG[:4])
        wait_until(lambda: first.done() or client.get_status().capacity.drain_seconds > 0)
        assert len(submit_texts(client, ["Behind it."]).result()) == 1
        assert len(first.result()) == 4


def test_invalid_query_fails_only_its_input(server):
    result = send_raw_request(server, [b"Fine.", b"the " * 9000, b"Also fine."], task="queries")
    assert [bool(error) for error in result.as_numpy("errors")] == [False, True, False]
    assert len(result.as_numpy("vectors_int8")) == 2


def test_metrics_count_completed_request(server, client):
    wait_until_idle(server)
    before = wait_for_metrics(server)
    [document] = client.embed_documents([TEXTS["spanish"][:900]])
    after = wait_for_metrics(server)
    deltas = {name: after[name, "documents"] - before[name, "documents"] for name in COUNTERS}
    assert (deltas["tokens"], deltas["chunks"]) == (document.tokens, len(document.spans))
    assert (deltas["requests"], deltas["batches"], deltas["refusals"]) == (1, 1, 0)
    assert deltas["batch_fill"] == pytest.approx(document.tokens / 1024, abs=0.01)
    assert min(deltas[f"{stage}_seconds"] for stage in ("queue", "tokenize", "compute")) > 0


def test_latency_histogram_is_cumulative(server, client):
    client.embed_queries(["Who pays?"])
    request_count = wait_for_metrics(server)["requests", "queries"]
    pattern = (
        r'^latechunk_request_seconds_bucket{le="(\S+)",model="latechunk",task="queries"} (\S+)$'
    )
    samples = re.findall(pattern, read_metrics_page(server), re.M)
    counts = [count for _, count in sorted((float(le), float(n)) for le, n in samples)]
    assert counts == sorted(counts)
    assert counts[-1] == request_count > 0


def test_timeouts_and_drain_time_follow_queue_depth(client, backlog):
    capacity = client.get_status().capacity
    assert capacity.drain_seconds > 0
    assert (
        capacity.compute_timeout("documents", 10**6)
        > capacity.compute_timeout("documents", 10)
        > 60
    )
    assert capacity.compute_timeout("queries", 10) < capacity.compute_timeout("documents", 10)


def test_repository_config_applies_unless_overridden(models, tmp_path):
    flags = ["--devices", "cpu", "cpu", "--queries-only", "--token-budget", "300"]
    assert (
        main(["deploy", str(models.get_bundle("tiny", "int8")), "-o", str(tmp_path), *flags]) == 0
    )
    with start_server(tmp_path, config=ServerConfig(token_budget=200)) as server:
        client = Client(server.address)
        assert (client.info.device, client.get_status().capacity.batch_tokens) == ("cpu, cpu", 400)
        queries = ["word " * n for n in [900, *range(40)]]
        assert (
            client.embed_queries(queries)
            == models.get_embedder("tiny", "int8").embed_queries(queries)
        ).all()
        with pytest.raises(LatechunkError, match="takes only queries"):
            client.embed_documents(["A document."])


def test_streams_share_full_queue(models, small_queue_server):
    """Together they take several times `retry_seconds`, during which the queue stays full."""
    wait_until_idle(small_queue_server)
    documents = [TEXTS["english"][:1500]] * 4

    def embed_stream(_):
        with Client(small_queue_server.address) as client:
            return [next(client.stream([document])) for document in documents]

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(8) as pool:
        patch.setattr("latechunk.client.retry._DEFAULT_RETRY_SECONDS", 0.3)
        results = list(pool.map(embed_stream, range(8)))
    expected = models.get_embedder("tiny", "int8").embed_documents(documents)
    for actual in results:
        assert_embeddings_equal(actual, expected)
