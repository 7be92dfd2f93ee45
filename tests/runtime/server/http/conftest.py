from contextlib import ExitStack

import pytest

from latechunk.bundle.loader import Bundle
from latechunk.server.auth import KeyStore
from latechunk.server.http.app import ModelEndpoint, create_app
from latechunk.server.http.options import HttpOptions
from latechunk.server.launcher.network import LOOPBACK, reserve_ports
from latechunk.server.launcher.uvicorn_thread import run_uvicorn


@pytest.fixture
def start_api(models):
    """Return a function that starts another API in front of the session's Triton servers."""

    def start(shapes_by_name, key_store=None, **options):
        endpoints = {
            name: ModelEndpoint(
                models.get_client(shape, "int8"),
                load_tokenizer=Bundle(models.get_bundle(shape, "int8")).load_tokenizer,
            )
            for name, shape in shapes_by_name.items()
        }
        app = create_app(endpoints, key_store or KeyStore(), HttpOptions(**options))
        port = reserve_ports(LOOPBACK, {"api": 0})["api"]
        stack.enter_context(run_uvicorn(app, (LOOPBACK, port), None, lambda: 0))
        return f"http://{LOOPBACK}:{port}"

    with ExitStack() as stack:
        yield start
