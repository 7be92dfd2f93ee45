"""Run an ASGI application on a thread of the launcher."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from latechunk.errors import LatechunkError
from latechunk.server.http.connections import IDLE_TIMEOUT_SECONDS, BoundedListener
from latechunk.server.launcher.network import Certificate


@contextmanager
def run_uvicorn(
    app: ASGIApp,
    address: tuple[str, int],
    certificate: Certificate | None,
    get_drain_timeout: Callable[[], float],
    max_connections: int | None = None,
) -> Iterator[None]:
    """Serve `app` on `address` during the `with` block, over TLS if `certificate` is given.

    On exit, pending requests get `get_drain_timeout()` seconds to complete.
    """
    try:
        listener = BoundedListener(address, max_connections)
    except OSError as error:
        raise LatechunkError(f"cannot listen on port {address[1]}: {error}") from error
    config = uvicorn.Config(
        listener.track_activity(app),
        ws="none",
        log_config=None,  # its records propagate to the root logger
        log_level="warning",
        access_log=False,
        ssl_certfile=certificate.chain if certificate else None,
        ssl_keyfile=certificate.key if certificate else None,
        timeout_keep_alive=IDLE_TIMEOUT_SECONDS,
        proxy_headers=False,  # the listener identifies a connection by its real address
    )
    server = uvicorn.Server(config)

    async def serve_api() -> None:
        with listener:
            sweeper = asyncio.create_task(listener.close_expired_connections())
            await server.serve([listener])
            sweeper.cancel()

    # asyncio's own loop, even if uvloop is installed: only it calls `listener.accept`.
    thread = threading.Thread(
        target=lambda: asyncio.run(serve_api()), name="latechunk-api", daemon=True
    )
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise LatechunkError(f"the HTTP server could not start on port {address[1]}")
            time.sleep(0.01)
        yield
    finally:
        server.should_exit = True
        thread.join(get_drain_timeout())
