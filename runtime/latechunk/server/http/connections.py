"""Bound the API's connections, in number and in the time that each may wait for its peer.

uvicorn does neither: its concurrency limit applies only after a request's headers have arrived.
"""

import asyncio
import math
import resource
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

IDLE_TIMEOUT_SECONDS = 75  # longer than a load balancer's, which would meet closed connections

_MAX_CONNECTIONS = 4096
_MIN_DOWNLOAD_BYTES_PER_SECOND = 100_000
_SWEEP_SECONDS = 1.0


def get_connection_limit() -> int:
    """Return the maximum connection count. The launcher needs descriptors to watch Triton."""
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(descriptor_limit // 2, _MAX_CONNECTIONS)


@dataclass
class _Connection:
    peer_socket: socket.socket
    deadline: float = math.inf
    """When it is closed if its peer stays idle. Infinite while a request is being processed."""

    def start_timeout(self, extra_seconds: float = 0) -> None:
        self.deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS + extra_seconds

    def shut_down(self) -> None:
        """The event loop then reads the end of the stream, and closes the descriptor."""
        with suppress(OSError):
            self.peer_socket.shutdown(socket.SHUT_RDWR)


class BoundedListener(socket.socket):
    """A listening socket for asyncio. At its limit, a new connection evicts an idle one."""

    def __init__(self, address: tuple[str, int], max_connections: int | None = None) -> None:
        super().__init__(fileno=socket.create_server(address).detach())
        self._max_connections = max_connections or get_connection_limit()
        self._connections: dict[tuple[str, int], _Connection] = {}
        self._must_yield = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._must_yield:  # end asyncio's accept loop, so that the evicted socket is closed
            self._must_yield = False
            raise BlockingIOError
        peer_socket, address = super().accept()
        # asyncio sets this only on a socket whose `proto` is explicit.
        peer_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if len(self._connections) >= self._max_connections:
            self._remove_closed_connections()
        if len(self._connections) >= self._max_connections and not self._evict_idle_connection():
            peer_socket.close()
            raise BlockingIOError
        self._connections[address] = connection = _Connection(peer_socket)
        connection.start_timeout()
        return peer_socket, address

    async def close_expired_connections(self) -> None:
        """Periodically close the connections that are past their deadline, until cancelled."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._remove_closed_connections()
            now = time.monotonic()
            for connection in self._connections.values():
                if connection.deadline < now:
                    connection.shut_down()

    def track_activity(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app`, so that a connection has no timeout while its request is being processed."""

        async def run_app(scope: Scope, receive: Receive, send: Send) -> None:
            if not (connection := self._connections.get(scope.get("client") or ("", 0))):
                await app(scope, receive, send)
                return
            connection.deadline, has_more_body = math.inf, True

            async def receive_message() -> Message:
                nonlocal has_more_body
                if not has_more_body:
                    return await receive()
                connection.start_timeout()
                message = await receive()
                connection.deadline, has_more_body = math.inf, message.get("more_body", False)
                return message

            async def send_message(message: Message) -> None:
                byte_count = len(message.get("body", b""))
                connection.start_timeout(byte_count / _MIN_DOWNLOAD_BYTES_PER_SECOND)
                await send(message)

            await app(scope, receive_message, send_message)

        return run_app

    def _evict_idle_connection(self) -> bool:
        """Close the idle connection with the earliest deadline. Return whether there was one."""
        address = min(self._connections, key=lambda key: self._connections[key].deadline)
        if self._connections[address].deadline == math.inf:
            return False
        self._connections.pop(address).shut_down()
        self._must_yield = True
        return True

    def _remove_closed_connections(self) -> None:
        self._connections = {
            address: connection
            for address, connection in self._connections.items()
            if connection.peer_socket.fileno() >= 0
        }
