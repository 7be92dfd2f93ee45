"""Failover and discovery with real servers that die, leave and join during a stream."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from latechunk import Client, LatechunkError
from latechunk.client import load_balancer
from latechunk.server.config import ServerConfig
from support import (
    TEXTS,
    assert_embeddings_equal,
    read_metrics,
    start_server,
    submit_texts,
    wait_until,
)

DOCUMENTS = [[f"Document {n}."] for n in range(3000)]


@pytest.fixture
def server_factory(models):
    with ExitStack() as stack:
        bundle, config = models.get_bundle("modernbert-tiny", "int8"), ServerConfig(threads=1)
        yield lambda **options: stack.enter_context(start_server(bundle, config=config, **options))


@pytest.fixture(scope="module")
def expected(models):
    return models.get_embedder("modernbert-tiny", "int8").embed_documents(DOCUMENTS)


def take_results(stream, count):
    return [next(stream) for _ in range(count)]


def test_client_fails_over_when_replica_dies(models, server_factory, expected):
    killed_server, surviving_server = server_factory(), models.get_server("modernbert-tiny", "int8")
    with Client([killed_server.address, surviving_server.address]) as client:
        stream = client.stream(DOCUMENTS)
        results = take_results(stream, 1000)
        wait_until(lambda: read_metrics(killed_server)["requests", "documents"] > 0)
        results += take_results(stream, 300)
        killed_server.processes[0].kill()
        assert_embeddings_equal([*results, *stream], expected)


def test_stream_resumes_after_server_restart(server_factory, expected):
    server = server_factory()
    with Client(server.address) as client, ThreadPoolExecutor(1) as executor:
        stream = client.stream(DOCUMENTS)
        results = take_results(stream, 500)
        triton = server.processes[0]
        triton.kill()
        remaining_results = executor.submit(list, stream)
        triton.wait()
        server_factory(grpc_port=server.ports["grpc"])
        assert_embeddings_equal(results + remaining_results.result(), expected)


def test_stream_survives_dns_replica_replacement(server_factory, expected, monkeypatch):
    dns_records, resolve = ["127.0.0.1"], socket.getaddrinfo

    def resolve_fleet_name(host, *args, **options):
        hosts = dns_records if host == "fleet.test" else [host]
        return [entry for ip in hosts for entry in resolve(ip, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_fleet_name)
    monkeypatch.setattr(load_balancer, "RESOLVE_INTERVAL_SECONDS", 0.05)
    old_server = server_factory()
    with (
        Client(f"fleet.test:{old_server.ports['grpc']}") as client,
        ThreadPoolExecutor(1) as executor,
    ):
        stream = client.stream(DOCUMENTS)
        results = take_results(stream, 300)
        server_factory(host="127.0.0.2", grpc_port=old_server.ports["grpc"])
        dns_records.append("127.0.0.2")
        results += take_results(stream, 300)
        remaining_results = executor.submit(list, stream)
        old_server.__exit__()
        dns_records.pop(0)
        assert_embeddings_equal(results + remaining_results.result(), expected)
        wait_until(
            lambda: client.embed_queries(["who is left?"]).any() and client.get_max_in_flight() == 2
        )


def test_requests_go_to_least_loaded_replica(models, server_factory):
    servers = [server_factory(), models.get_server("modernbert-tiny", "int8")]
    with Client([server.address for server in servers]) as client:
        backlog = submit_texts(client, [TEXTS["english"]] * 400)
        for _ in range(10):  # a request queued behind the backlog would complete after it
            client.embed_documents(["Short."])
        assert backlog.cancel()


def test_shutdown_drains_admitted_requests(server_factory):
    server = server_factory()
    with Client(server.address, retry_seconds=0) as client:
        future = submit_texts(client, [TEXTS["english"]] * 10)
        wait_until(lambda: read_metrics(server)["tokenize_seconds", "documents"] > 0)
        server.__exit__()
        assert [len(result.vectors) > 0 for result in future.result()] == [True] * 10


def test_client_rejects_replicas_with_different_fingerprints(models):
    addresses = [models.get_server(shape, "int8").address for shape in ("tiny", "modernbert-tiny")]
    with pytest.raises(LatechunkError, match="different vector spaces"):
        Client(addresses).embed_queries(["which?"])


def test_client_accepts_replicas_with_different_precisions(models):
    addresses = [models.get_server("tiny", precision).address for precision in ("int8", "float")]
    assert Client(addresses).embed_queries(["either"]).shape == (1, 2048)
