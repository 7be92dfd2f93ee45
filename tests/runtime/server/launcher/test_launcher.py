import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from latechunk import Client, LatechunkError, Unavailable
from latechunk.bundle.manifest import Manifest
from latechunk.server.launcher.launcher import Server
from latechunk.server.launcher.network import is_port_open
from latechunk.server.launcher.preflight import list_warnings
from latechunk.server.repository import deploy_bundle
from support import TEXTS, assert_exited, list_shared_memory, start_server, submit_texts


@pytest.fixture
def bundle(models):
    return models.get_bundle("tiny", "int8")


@pytest.fixture
def serve_command(bundle):
    """`latechunk serve`, its readiness line, and the processes that it started."""
    ports = [f"--{name}-port=0" for name in ("grpc", "http", "metrics", "api")]
    command = [sys.executable, "-m", "latechunk", "serve", bundle, *ports]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as launcher:
        line = launcher.stdout.readline()
        yield launcher, line, psutil.Process(launcher.pid).children(recursive=True)
        launcher.terminate()


def test_serve_reports_readiness_and_exits_on_sigterm(serve_command):
    launcher, line, processes = serve_command
    address = re.search(r"\(int8\) is ready on cpu: gRPC at (\S+),", line)[1]
    assert Client(address).embed_queries(["up?"]).shape == (1, 2048)
    assert processes[0].name() == "tritonserver"
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(30) == 0
    assert_exited(processes)


def test_killed_launcher_leaks_no_process_or_shared_memory(serve_command):
    launcher, _, processes = serve_command
    [stub] = processes[0].children()
    regions = list_shared_memory(stub)
    stub.suspend()  # it cannot exit by itself, as when it waits for a lock that Triton held
    launcher.kill()
    assert_exited(processes)
    assert regions
    assert not any(region.exists() for region in regions)


def test_serve_reports_engine_restart(serve_command):
    launcher, line, processes = serve_command
    with Client(re.search(r"gRPC at (\S+),", line)[1]) as client:
        assert client.info.precision == "int8"
        processes[0].children()[0].children()[0].kill()
        assert client.embed_queries(["up?"]).any()
    launcher.terminate()
    assert launcher.wait(30) == 0
    assert "terminated by signal 9 (Killed); restart 1 of 5" in launcher.stderr.read()


def test_serve_exits_when_backend_stub_dies(serve_command):
    launcher, _, processes = serve_command
    processes[0].children()[0].kill()
    assert launcher.wait(30) == 1
    assert "Triton's Python backend died" in launcher.stderr.read()
    assert_exited(processes)


def test_hung_backend_stops_server_and_fails_pending_requests(bundle, monkeypatch):
    monkeypatch.setattr("latechunk.client.load_balancer._DESCRIBE_SECONDS", 1)
    monkeypatch.setattr("latechunk.server.launcher.launcher._MAX_FAILED_CHECKS", 2)
    with start_server(bundle) as server, Client(server.address, retry_seconds=0) as client:
        processes, request = server.processes, submit_texts(client, [TEXTS["english"]] * 200)
        processes[1].suspend()
        with pytest.raises(Unavailable):
            server.watch()
        with pytest.raises(Unavailable):
            request.result(timeout=30)
        assert_exited(processes)


def test_preflight_warns_about_small_shared_memory(bundle, monkeypatch):
    def list_shm_warnings(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        return [line for line in list_warnings(Manifest.read(bundle)) if "/dev/shm" in line]

    [line] = list_shm_warnings(64 * 2**20)
    assert re.search(r"has 67 MB free.*1,000 MB", line)
    assert list_shm_warnings(2**31) == []


def test_server_binds_loopback_and_locks_admin_apis(models):
    server = models.get_server("tiny", "int8")
    sockets = [s for s in server.processes[0].net_connections() if s.status == psutil.CONN_LISTEN]
    assert len({s.laddr.port for s in sockets} - {server.ports["grpc"]}) == 1  # Triton's metrics
    launcher_ports = server.ports["api"], server.ports["metrics"]
    sockets += [s for s in psutil.Process().net_connections() if s.laddr.port in launcher_ports]
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    with triton.InferenceServerClient(server.address) as client:
        for admin_method in (
            client.get_system_shared_memory_status,
            client.get_model_repository_index,
            client.get_trace_settings,
            client.get_log_settings,
        ):
            with pytest.raises(InferenceServerException, match="restricted"):
                admin_method()


def test_private_triton_rejects_non_loopback_host(bundle):
    with pytest.raises(LatechunkError, match=r"refusing to listen.*tritonserver image"):
        start_server(bundle, host="0.0.0.0").__enter__()


def test_port_in_use_fails_startup(bundle):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(LatechunkError, match=f"cannot use --grpc-port {port}"):
            Server(bundle, grpc_port=port, http_port=0, metrics_port=0).__enter__()


def test_corrupt_bundle_fails_startup_and_deploy(bundle, tmp_path):
    corrupt_bundle = shutil.copytree(bundle, tmp_path / "damaged")
    (corrupt_bundle / "weights/layer-00.int8.bin").write_bytes(b"")
    with pytest.raises(LatechunkError, match=r"layer-00\.int8\.bin is truncated"):
        start_server(corrupt_bundle).__enter__()
    with pytest.raises(LatechunkError, match="is truncated"):
        deploy_bundle(corrupt_bundle, tmp_path / "repository")


def test_backend_that_corrupts_tensors_fails_startup(bundle, tmp_path):
    deploy_bundle(bundle, tmp_path)
    (tmp_path / "latechunk/warmup/probe").write_bytes(b"l" * 10)  # as it arrives under numpy 2
    with pytest.raises(LatechunkError, match="corrupts arrays"):
        start_server(tmp_path).__enter__()


def test_backend_that_cannot_execute_fails_startup(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("latechunk.server.launcher.launcher._BACKEND_START_SECONDS", 3)
    deploy_bundle(bundle, tmp_path)
    stub = tmp_path / "latechunk/triton_python_backend_stub"  # Triton prefers it to its own
    stub.write_text("#!/bin/sh\necho libpython is missing >&2\nexit 127\n")
    stub.chmod(0o755)
    with pytest.raises(LatechunkError, match=r"(?s)has not run for 3 .*libpython is missing"):
        start_server(tmp_path).__enter__()


@pytest.fixture(scope="module")
def completed_run(models, tmp_path_factory):
    """Observations of a server that started with nothing on `PATH`, served and stopped."""
    bundle, log, forks = models.get_bundle("tiny", "int8"), [], []
    os.register_at_fork(before=lambda: forks.append(1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(tmp_path_factory.mktemp("empty")))
        with start_server(bundle, log=log.append) as server, Client(server.address) as client:
            fork_count = len(forks)
            open_ports = {
                name for name, port in server.ports.items() if is_port_open("127.0.0.1", port)
            }
            client.embed_documents(["A confidential lease."])
            with pytest.raises(LatechunkError):
                client.embed_queries(["confidential " * 9000])
    return SimpleNamespace(log=log, fork_count=fork_count, open_ports=open_ports)


def test_server_starts_with_no_system_program_on_path(completed_run):
    assert completed_run.open_ports == {"grpc", "metrics"}


def test_startup_does_not_fork(completed_run):
    """A fork crashes while another thread is in gRPC, such as a `Client`'s."""
    assert completed_run.fork_count == 0


def test_log_contains_no_input_text(completed_run):
    assert any("READY" in line for line in completed_run.log)
    assert not any("confidential" in line for line in completed_run.log)
