"""The API's connection limit and timeouts."""

import asyncio
import socket
from contextlib import ExitStack

import pytest
import requests

from latechunk import Client
from latechunk.server.http import connections
from latechunk.server.launcher.network import LOOPBACK, reserve_ports
from latechunk.server.launcher.uvicorn_thread import run_uvicorn
from support import launch_server

HEADERS = b"POST / HTTP/1.1\r\nhost: here\r\ncontent-length: 2\r\n\r\n"


async def respond_slowly(scope, receive, send):
    if scope["type"] == "http":
        while (await receive()).get("more_body"):
            pass
        await asyncio.sleep(0.8)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.05)
    address = LOOPBACK, reserve_ports(LOOPBACK, {"api": 0})["api"]
    with run_uvicorn(respond_slowly, address, None, lambda: 5):
        yield address


@pytest.mark.parametrize("sent_bytes", [b"", HEADERS[:20], HEADERS + b"a"])
def test_stalled_connection_is_closed(address, sent_bytes):
    with socket.create_connection(address, timeout=30) as connection:
        connection.sendall(sent_bytes)
        assert connection.recv(100) == b""


def test_request_in_progress_has_no_timeout(address):
    assert requests.post(f"http://{address[0]}:{address[1]}", b"ab").status_code == 204


def test_server_responds_with_more_idle_connections_than_descriptors(models):
    prefix = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh"]
    with launch_server(models.get_bundle("tiny", "int8"), prefix) as server, ExitStack() as stack:
        address = LOOPBACK, server.ports["api"]
        idle_connections = [
            stack.enter_context(socket.create_connection(address, 30)) for _ in range(300)
        ]
        body = {"model": "tiny", "input": "Who pays?"}
        url = f"http://{LOOPBACK}:{address[1]}/v1/embeddings"
        assert requests.post(url, json=body, timeout=30).ok
        assert idle_connections[0].recv(1) == b""
        grpc_address = LOOPBACK, int(server.address.partition(":")[2])
        idle_connections += [
            stack.enter_context(socket.create_connection(grpc_address)) for _ in range(300)
        ]
        with Client(server.address) as client:
            assert client.embed_queries(["Who pays?"]).any()
        assert server.process.poll() is None
