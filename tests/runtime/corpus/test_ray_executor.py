"""`latechunk embed --ray`, on a real cluster of one node."""

import dataclasses
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from latechunk.corpus.storage.shard import get_file_id, list_shard_paths
from support import read_index_rows, wait_until, write_corpus


@pytest.fixture(autouse=True)
def offline_ray(tmp_path, monkeypatch):
    """Without this file Ray's head probes cloud metadata services, even with usage stats off."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only, on Linux too


def find_busy_workers(job):
    workers = []
    for process in psutil.Process(job.pid).children(recursive=True):
        with suppress(psutil.Error):
            workers += [process] * ("_Worker)).submit" in " ".join(process.cmdline()))
    return workers


def assert_cluster_is_private(job):
    """The head finds the bootstrap file that latechunk wrote, and Ray listens on loopback."""
    processes = psutil.Process(job.pid).children()
    [head] = [process for process in processes if "dashboard.py" in " ".join(process.cmdline())]
    head_home = Path(head.environ()["HOME"])
    assert head_home != Path.home()
    assert (head_home / "ray_bootstrap_config.yaml").is_file()
    listeners = [
        c for process in processes for c in process.net_connections() if c.status == "LISTEN"
    ]
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listeners} == {"127.0.0.1"}


def test_ray_job_writes_same_index_when_worker_dies(embed, build_embed_arguments, monkeypatch):
    write_corpus("a.jsonl", 100)
    embed("a.jsonl")
    write_corpus("a.jsonl", 1500, edition=1)
    with Path("a.jsonl").open("a") as file:
        file.write('{"id": "bad", "text": "\\ud83d"}')
    [shard] = list_shard_paths(Path("index"))
    initial_id = get_file_id(shard)
    arguments = build_embed_arguments("a.jsonl", "--ray", "local", "--threads", "1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    with subprocess.Popen([sys.executable, "-m", "latechunk", *arguments], **pipes) as job:
        wait_until(lambda: get_file_id(shard) != initial_id and find_busy_workers(job), timeout=120)
        assert_cluster_is_private(job)
        find_busy_workers(job)[0].kill()
        summary, errors = job.communicate(timeout=180)
    assert "a.jsonl, line 1501: the text is not valid Unicode" in errors
    assert "Embedded 1,434 documents" in summary
    assert job.returncode == embed("a.jsonl", output="clean") == 1
    assert read_index_rows() == read_index_rows("clean")


@pytest.mark.thorough
def test_gpu_job_runs_once_cluster_scales_from_zero(embed, monkeypatch):
    """The added node declares a GPU. Its worker loads the `cpu` bundle, so it needs none."""
    from ray.cluster_utils import Cluster  # Ray reads its environment on import

    from latechunk.corpus import ray_executor

    write_corpus("a.jsonl", 20)
    embed("a.jsonl", output="clean")

    def create_gpu_cluster(bundle, *arguments, original=ray_executor.RayExecutor):
        bundle.manifest = dataclasses.replace(bundle.manifest, target="cuda")
        return original(bundle, *arguments)

    def add_gpu_node(message):
        assert message.startswith("no node of the Ray cluster has 1 GPU: waiting")
        nodes.add_node(num_cpus=1, num_gpus=1, wait=False, **node_options)

    monkeypatch.setattr(ray_executor, "RayExecutor", create_gpu_cluster)
    monkeypatch.setattr("latechunk_cli.commands.embed.print_notice", add_gpu_node)
    node_options = {"node_ip_address": "127.0.0.1", "include_dashboard": False}
    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **node_options})
    try:
        assert embed("a.jsonl", "--ray", nodes.address) == 0
    finally:
        nodes.shutdown()
    assert read_index_rows() == read_index_rows("clean")
