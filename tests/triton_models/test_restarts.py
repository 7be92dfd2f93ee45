"""Engine failures behind a real Triton."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import requests
from tritonclient.utils import InferenceServerException

from latechunk import Client, LatechunkError, Unavailable
from latechunk.errors import EngineRestarting
from latechunk.server.config import ServerConfig
from latechunk.server.repository import deploy_bundle
from support import (
    TEXTS,
    assert_embeddings_equal,
    assert_exited,
    list_shared_memory,
    read_metrics,
    read_metrics_page,
    send_raw_request,
    start_server,
    submit_texts,
    wait_until,
)

BACKLOG = [TEXTS["english"]] * 400

# The real engine, with faults that files in the directory argv[1] switch on.
FAULTY_ENGINE = """
import sys, time
from pathlib import Path
from latechunk import Unavailable
from latechunk_cli import main
from latechunk.server.backend.service import EmbeddingService

faults = Path(sys.argv[1])
initialize, check_health = EmbeddingService.__init__, EmbeddingService.check_health

def initialize_with_faults(*arguments):
    while (faults / "slow-load").exists():
        (faults / "loading").touch()
        time.sleep(0.05)
    if (faults / "failed-load").exists():
        raise MemoryError("injected")
    initialize(*arguments)

def check_health_with_faults(service):
    if (faults / "unhealthy").exists():
        raise Unavailable("injected device error")
    check_health(service)

EmbeddingService.__init__ = initialize_with_faults
EmbeddingService.check_health = check_health_with_faults
sys.exit(main(["engine", *sys.argv[2:]]))
"""


@pytest.fixture
def start_faulty_server(models, tmp_path):
    """Start a server on a repository in which `constants` replace those of supervisor.py."""

    def start_with_constants(max_restarts=None, **constants):
        repository, log = tmp_path / "repository", []
        deploy_bundle(models.get_bundle("modernbert-tiny", "int8"), repository)
        with (repository / "latechunk/1/supervisor.py").open("a") as module:
            module.writelines(f"{name} = {value}\n" for name, value in constants.items())
        server = start_server(
            repository,
            api_port=0,
            config=ServerConfig(max_restarts=max_restarts),
            log=log.append,
            engine_command=[sys.executable, "-c", FAULTY_ENGINE, str(tmp_path)],
        )
        return SimpleNamespace(server=stack.enter_context(server), log=log)

    with ExitStack() as stack:
        yield start_with_constants


def get_engine(server):
    [stub] = server.processes[0].children()
    [engine] = stub.children()
    return engine


def get_ready_status(server):
    return requests.get(f"http://127.0.0.1:{server.ports['api']}/ready").status_code


def wait_for_restarts(server, restart_count):
    sample = f'\nlatechunk_engine_restarts_total{{model="latechunk"}} {restart_count}\n'
    wait_until(lambda: sample in read_metrics_page(server) and get_ready_status(server) == 200)


def test_stream_survives_engine_kill_and_shutdown_leaks_nothing(models, start_faulty_server):
    documents = [[f"Document {index}."] for index in range(3000)]
    server = start_faulty_server().server
    processes = server.processes
    with Client(server.address) as client:
        stream = client.stream(documents)
        results = [next(stream) for _ in range(1000)]
        get_engine(server).kill()
        results += stream
    assert_embeddings_equal(
        results, models.get_embedder("modernbert-tiny", "int8").embed_documents(documents)
    )
    wait_for_restarts(server, 1)
    assert server.processes[:2] == processes[:2]

    processes, regions = processes + server.processes, list_shared_memory(processes[1])
    server.__exit__()
    assert_exited(processes)
    assert regions
    assert not any(region.exists() for region in regions)


def test_slow_restart_is_unavailable_but_not_a_failure(start_faulty_server, tmp_path, monkeypatch):
    monkeypatch.setattr("latechunk.server.launcher.launcher._MAX_FAILED_CHECKS", 2)
    server = start_faulty_server(HEARTBEAT_TIMEOUT_SECONDS=2).server
    with Client(server.address, retry_seconds=0) as client, ThreadPoolExecutor(1) as pool:
        watch_future = pool.submit(server.watch)
        try:
            pending = submit_texts(client, BACKLOG)
            wait_until(lambda: read_metrics(server)["tokens", "documents"] > 0)
            token_count = read_metrics(server)["tokens", "documents"]
            (tmp_path / "slow-load").touch()
            get_engine(server).kill()
            with pytest.raises(EngineRestarting, match=r"restarting: .* signal 9"):
                pending.result(timeout=30)

            wait_until((tmp_path / "loading").exists)
            time.sleep(3)  # longer than the heartbeat timeout, and than two health checks
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE\] restarting:"):
                send_raw_request(server, [b"Now?"], task="queries")
            assert get_ready_status(server) == 503
            assert read_metrics(server)["queued_tokens", "documents"] == 0

            (tmp_path / "slow-load").unlink()
            wait_for_restarts(server, 1)
            assert client.embed_queries(["Now?"]).any()
            assert read_metrics(server)["tokens", "documents"] >= token_count
            assert not watch_future.done()
        finally:
            server.processes[0].kill()  # ends `watch`


def test_restarts_back_off_until_the_limit(start_faulty_server, tmp_path):
    deployment = start_faulty_server(max_restarts=2)
    processes = deployment.server.processes
    (tmp_path / "failed-load").touch()
    get_engine(deployment.server).kill()
    with pytest.raises(Unavailable, match=r"MemoryError: injected; .*max_restarts=2"):
        deployment.server.watch()
    restarts = re.findall(r"restart (\d) of 2 in (\S+) s", "\n".join(deployment.log))
    assert restarts == [("1", "0.5"), ("2", "1")]
    assert_exited(processes)


def test_stable_engine_resets_restart_count(start_faulty_server):
    server = start_faulty_server(max_restarts=1, STABLE_UPTIME_SECONDS=0).server
    for restart_count in (1, 2):
        get_engine(server).kill()
        wait_for_restarts(server, restart_count)


def test_hung_engine_is_replaced(start_faulty_server):
    server = start_faulty_server(HEARTBEAT_TIMEOUT_SECONDS=2).server
    engine = get_engine(server)
    with Client(server.address, retry_seconds=0) as client:
        assert client.info.precision == "int8"
        engine.suspend()
        with pytest.raises(Unavailable, match="no heartbeat for 2 seconds"):
            submit_texts(client, BACKLOG).result(timeout=30)  # it exceeds the socket's buffer
    wait_for_restarts(server, 1)
    assert_exited([engine])


def test_unhealthy_engine_is_replaced(start_faulty_server, tmp_path):
    deployment = start_faulty_server()
    (tmp_path / "unhealthy").touch()
    wait_until(lambda: any("injected device error; restart 1" in line for line in deployment.log))
    (tmp_path / "unhealthy").unlink()
    wait_for_restarts(deployment.server, 1)


@pytest.mark.parametrize("cause", ["shutdown", "stub killed"])
def test_loading_engine_exits_with_its_proxy(start_faulty_server, tmp_path, cause):
    deployment = start_faulty_server()
    (tmp_path / "slow-load").touch()
    get_engine(deployment.server).kill()
    wait_until((tmp_path / "loading").exists)
    triton, stub, engine = deployment.server.processes
    if cause == "shutdown":
        triton.terminate()
        wait_until(lambda: any("successfully unloaded" in line for line in deployment.log))
    else:
        stub.kill()
    assert_exited([engine])
    triton.kill()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["/bin/sh", "-c", "exit 3"], "the engine exited with status 3"),
        ([sys.executable, "-m", "no_such_module"], "the engine exited with status 1"),
    ],
)
def test_first_start_failure_names_its_cause(models, command, message):
    with pytest.raises(LatechunkError, match=message):
        start_server(models.get_bundle("tiny", "int8"), engine_command=command).__enter__()


def test_engine_rejects_another_protocol_version(start_faulty_server):
    with pytest.raises(LatechunkError, match=r"protocol version 99.*latechunk deploy"):
        start_faulty_server(PROTOCOL_VERSION=99)
