"""Find a `tritonserver` program, with the flags and the environment that it needs."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from latechunk.server.launcher.private_triton import (
    LIBPYTHON_PATH,
    STUB_PATH,
    TRITON_ROOT,
    ensure_private_triton,
)
from latechunk_proxy.channel import ENGINE_COMMAND_VARIABLE

# -P keeps the working directory off sys.path.
ENGINE_COMMAND = (sys.executable, "-P", "-m", "latechunk", "engine")


@dataclass(frozen=True)
class TritonBinary:
    command: list[str]
    environment: dict[str, str]
    loopback_only: bool
    """The wheel's Triton has known vulnerabilities, which are exploitable through its ports."""


def find_system_triton() -> str | None:
    """Return the `tritonserver` on `PATH`, unless it belongs to an nvidia-pytriton wheel."""
    path = shutil.which("tritonserver")
    return path if path and "pytriton" not in Path(path).resolve().parts else None


def find_triton(
    scratch_directory: Path, engine_command: Sequence[str] = ENGINE_COMMAND
) -> TritonBinary:
    """Return the Triton on `PATH`, as in NVIDIA's image, or else the private one.

    Args:
        scratch_directory: An empty directory that exists for as long as Triton runs.
        engine_command: What the proxy runs to start the engine process.
    """
    if path := find_system_triton():
        environment = {ENGINE_COMMAND_VARIABLE: shlex.join(engine_command)}
        return TritonBinary([path], environment, loopback_only=False)

    prefix = ensure_private_triton()
    backend_directory, library_directory = (
        scratch_directory / "backends" / "python",
        scratch_directory / "lib",
    )
    _link_files(
        backend_directory,
        [*(prefix / TRITON_ROOT / "backends/python").iterdir(), prefix / STUB_PATH],
    )
    _link_files(
        library_directory, [prefix / LIBPYTHON_PATH]
    )  # the others would shadow the system's
    # The backend embeds the first Python on PATH. The engine must see neither change.
    search_paths = {"PATH": prefix / "bin", "LD_LIBRARY_PATH": library_directory}
    environment = {name: _prepend_path(path, name) for name, path in search_paths.items()}
    environment["PATH"] += os.pathsep + os.defpath  # Triton starts the backend through bash
    original_paths = [f"{name}={os.environ[name]}" for name in search_paths if name in os.environ]
    environment[ENGINE_COMMAND_VARIABLE] = shlex.join(
        ["/usr/bin/env", *(f"-u{name}" for name in search_paths), *original_paths, *engine_command]
    )
    command = [
        str(prefix / TRITON_ROOT / "bin" / "tritonserver"),
        f"--backend-directory={backend_directory.parent}",
        "--allow-gpu-metrics=false",
    ]
    return TritonBinary(command, environment, loopback_only=True)


def _link_files(directory: Path, files: Sequence[Path]) -> None:
    directory.mkdir(parents=True)
    for file in files:
        (directory / file.name).symlink_to(file)


def _prepend_path(directory: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(directory), os.environ.get(variable)]))
