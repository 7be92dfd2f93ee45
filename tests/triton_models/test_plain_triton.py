"""A deployed repository under `tritonserver`, without latechunk's launcher."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from latechunk import Client
from latechunk.server.launcher.network import LOOPBACK, is_port_open, reserve_ports
from latechunk.server.launcher.triton_binary import find_triton
from latechunk.server.repository import deploy_bundle
from support import TEXTS, assert_embeddings_equal, assert_exited, submit_texts, wait_until


@pytest.fixture
def start_triton(models, tmp_path):
    """Start Triton with the directory `tmp_path / "bin"` as the only source of `latechunk`."""
    deploy_bundle(models.get_bundle("tiny", "int8"), tmp_path / "repository")
    binary = find_triton(tmp_path)
    environment = os.environ | binary.environment
    del environment["LATECHUNK_ENGINE_COMMAND"]
    triton_python_directory = environment["PATH"].split(os.pathsep)[0]
    environment["PATH"] = os.pathsep.join([triton_python_directory, os.defpath, f"{tmp_path}/bin"])
    port = reserve_ports(LOOPBACK, {"grpc": 0})["grpc"]
    arguments = [f"--model-repository={tmp_path}/repository", "--allow-metrics=false"]
    arguments += ["--allow-http=false", f"--grpc-address={LOOPBACK}", f"--grpc-port={port}"]
    arguments.append("--exit-timeout-secs=600")  # the default of 30 would make a drain a timed test

    def kill_group(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def start_process():
        log = stack.enter_context((tmp_path / "log").open("w"))
        process = subprocess.Popen(
            binary.command + arguments, env=environment, stderr=log, start_new_session=True
        )
        stack.callback(kill_group, process)
        return process, port

    with ExitStack() as stack:
        yield start_process


def test_plain_triton_serves_and_drains_on_ctrl_c(models, start_triton, tmp_path):
    script = tmp_path / "bin/latechunk"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m latechunk "$@"\n')
    script.chmod(0o755)
    triton, port = start_triton()
    wait_until(lambda: is_port_open(LOOPBACK, port))
    processes, texts = psutil.Process(triton.pid).children(recursive=True), [TEXTS["hindi"]]
    with Client(f"{LOOPBACK}:{port}", retry_seconds=0) as client:
        expected = models.get_embedder("tiny", "int8").embed_documents(texts)
        assert_embeddings_equal(client.embed_documents(texts), expected)
        pending = submit_texts(client, [TEXTS["english"]] * 10)
        wait_until(lambda: pending.done() or client.get_status().capacity.drain_seconds > 0)
        os.killpg(triton.pid, signal.SIGINT)
        assert [len(result.vectors) > 0 for result in pending.result()] == [True] * 10
    assert triton.wait(30) == 0
    assert_exited(processes)


def test_missing_engine_command_names_the_variable(start_triton, tmp_path):
    triton, _ = start_triton()
    assert triton.wait(30) != 0
    assert "Triton's PATH, or set LATECHUNK_ENGINE_COMMAND" in (tmp_path / "log").read_text()
