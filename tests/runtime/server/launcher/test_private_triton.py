"""The private Triton's installation, with every download routed to a local server."""

import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from latechunk import LatechunkError
from latechunk.server.launcher.private_triton import (
    TRITON_ROOT,
    ensure_private_triton,
    read_packages,
)
from latechunk.server.launcher.triton_binary import find_system_triton
from support import start_server

COMMAND = [sys.executable, "-m", "latechunk", "install-triton"]


@pytest.fixture(scope="module")
def user_prefix():
    return ensure_private_triton()


@pytest.fixture
def offline_network(user_prefix, tmp_path, monkeypatch):
    """An empty data directory, behind an HTTP proxy that rejects every connection."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            requested_paths.append(self.path)
            self.send_error(403)

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"not the pinned content")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
        yield SimpleNamespace(
            url=url, requested_paths=requested_paths, directory=tmp_path / "latechunk"
        )
        server.shutdown()


def test_offline_error_lists_every_missing_file(offline_network):
    with pytest.raises(LatechunkError, match="Without a network") as error:
        ensure_private_triton()
    conda_packages, wheels = read_packages(offline_network.directory / "triton-downloads")
    for package in conda_packages + wheels:
        assert package.source in str(error.value)
        assert str(package.path.parent) in str(error.value)
    assert offline_network.requested_paths


def test_download_with_wrong_hash_is_rejected(offline_network, monkeypatch):
    monkeypatch.setattr("rattler.Channel", lambda _: SimpleNamespace(base_url=offline_network.url))
    with pytest.raises(LatechunkError, match="does not have sha256="):
        ensure_private_triton()
    assert not (offline_network.directory / "triton-2.51").exists()


def test_concurrent_offline_installs_run_once_and_result_is_relocatable(
    offline_network, user_prefix, models, tmp_path, monkeypatch
):
    prefix = offline_network.directory / "triton-2.51"
    shutil.copytree(user_prefix.with_name("triton-downloads"), prefix.with_name("triton-downloads"))
    (prefix / "conda-meta").mkdir(parents=True)
    (prefix / "conda-meta/interrupted.json").write_text("{")
    processes = [subprocess.Popen(COMMAND, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    output = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0], output
    assert output.count("Installing Triton") == 1

    moved_directory = tmp_path / "moved/latechunk"
    moved_directory.mkdir(parents=True)
    prefix.rename(moved_directory / prefix.name)
    monkeypatch.setenv("XDG_DATA_HOME", str(moved_directory.parent))
    monkeypatch.setitem(sys.modules, "rattler", None)
    with start_server(models.get_bundle("tiny", "int8")) as server:
        assert server.processes[0].exe().startswith(str(moved_directory))
    assert offline_network.requested_paths == []


def test_unsupported_platform_error_names_requirement(offline_network, monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.31"))
    with pytest.raises(LatechunkError, match=r"glibc 2\.35 or later.*libc 2\.31"):
        ensure_private_triton()


def test_find_system_triton_ignores_wheel(user_prefix, monkeypatch):
    monkeypatch.setenv("PATH", str(user_prefix / TRITON_ROOT / "bin"))
    assert shutil.which("tritonserver")
    assert find_system_triton() is None


def test_engine_inherits_no_private_search_path(models):
    environment = models.get_server("tiny", "int8").processes[2].environ()
    for name in ("PATH", "LD_LIBRARY_PATH"):
        assert environment.get(name) == os.environ.get(name)
