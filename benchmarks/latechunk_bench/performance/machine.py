"""Inspect the benchmark's host: its hardware, package versions and server processes."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from latechunk.engines import cuda_device
from latechunk.utils.system import reset_peak_rss

_CPU_FEATURES = {
    "avx2",
    "avx512f",
    "avx512_vnni",
    "avx_vnni",
    "avx512_bf16",
    "amx_int8",
    "asimddp",
    "i8mm",
}
_PACKAGES = """latechunk onnxruntime numpy tokenizers torch transformers sentence-transformers
    onnxruntime-gpu triton fla-core flash-attn-3 vllm"""


def get_machine_info(threads: int, devices: Sequence[str]) -> dict[str, Any]:
    """Return the CPU, memory, package versions and the GPUs among `devices`, with `threads`."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu_info = {key.strip(): value.strip() for key, _, value in lines}
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cpu": cpu_info.get("model name", platform.machine()),
        "features": sorted(
            _CPU_FEATURES.intersection(cpu_info.get("flags", cpu_info.get("Features", "")).split())
        ),
        "gpus": [cuda_device.get_gpu_info(device).name for device in devices if device != "cpu"],
        "threads": threads,
        "memory_bytes": psutil.virtual_memory().total,
        "versions": versions,
    }


def find_server_pids(address: str) -> list[int]:
    """Return the PIDs of the server at `address`, if it is local and its memory is readable."""
    host, _, port = address.rpartition(":")
    with suppress(psutil.Error, OSError):
        for socket in psutil.net_connections() if host in ("localhost", "127.0.0.1") else ():
            is_listening = socket.status == psutil.CONN_LISTEN
            if is_listening and socket.pid and socket.laddr and str(socket.laddr.port) == port:
                reset_peak_rss(socket.pid)
                # The engine is a child of the Python backend's process.
                descendants = psutil.Process(socket.pid).children(recursive=True)
                return [socket.pid, *(process.pid for process in descendants)]
    return []
