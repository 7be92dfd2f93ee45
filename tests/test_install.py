"""Install the package with pip, in a new virtual environment outside the checkout."""

import re
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest

from support import ROOT, wait_until

pytestmark = pytest.mark.thorough


@pytest.fixture(autouse=True)
def isolated_imports(models, monkeypatch):
    """The checkout must not be importable, except by the server that the client tests call."""
    models.get_server("tiny", "float")
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run_command(*command, directory):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install_in_venv(requirement, directory, python=sys.executable):
    run_command(python, "-m", "venv", "venv", directory=directory)
    run_command(
        directory / "venv/bin/pip",
        "install",
        "--quiet",
        "--no-compile",
        requirement,
        directory=directory,
    )
    return directory / "venv/bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, directory=directory)
    return next(directory.glob("*.whl")).as_uri()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_export_serve_embed_and_search(wheel, tmp_path, source):
    url = wheel if source == "wheel" else f"git+file://localhost{ROOT}"
    executable = install_in_venv(f"latechunk[cpu,triton] @ {url}", tmp_path) / "latechunk"

    def run_latechunk(arguments):
        return run_command(executable, *arguments.split(), directory=tmp_path)

    run_latechunk("stand-in -o model")
    run_latechunk("export model -o bundle --min-cosine 0")
    (tmp_path / "a.csv").write_text("id,text\nkiln,It is fired on Fridays.\n")
    ports = [f"--{name}-port=0" for name in ("grpc", "http", "metrics", "api")]
    with (tmp_path / "log").open("w") as log:
        command = [executable, "serve", "bundle", *ports]
        server = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
    try:
        find_addresses = partial(re.findall, r"gRPC at (127.0.0.1:\d+)")
        wait_until(lambda: find_addresses((tmp_path / "log").read_text()))
        run_latechunk(
            f"embed a.csv -o index --server {find_addresses((tmp_path / 'log').read_text())[0]}"
        )
        assert run_latechunk("search index Fridays").startswith("1. kiln")
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(60)
    assert run_latechunk("search index Fridays --model bundle").startswith("1. kiln")


@pytest.mark.parametrize("python", [sys.executable, "python3.15"], ids=["current", "3.15"])
def test_client_install_has_no_engine_dependencies(wheel, models, tmp_path, python):
    if not shutil.which(python):
        pytest.skip(f"{python} is not on PATH")
    bin_directory = install_in_venv(f"latechunk @ {wheel}", tmp_path, python)
    packages = run_command(bin_directory / "pip", "list", directory=tmp_path)
    assert not re.search("onnxruntime|torch|transformers", packages)
    address = models.get_server("tiny", "float").address
    code = f"import latechunk; print(latechunk.Client({address!r}).embed_queries(['a']).shape)"
    assert run_command(bin_directory / "python", "-c", code, directory=tmp_path) == "(1, 2048)\n"
