"""Install the Triton of the nvidia-pytriton wheel, with a Python of its own.

The wheel's backend needs numpy 1, which has no build for the project's Python. Only the proxy runs
on this one. `private_triton.toml` pins every file that is downloaded.
"""

import asyncio
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from platformdirs import user_data_path

from latechunk.errors import LatechunkError, require_extra
from latechunk.utils.progress import track_progress

TRITON_ROOT = "lib/python3.12/site-packages/pytriton/tritonserver"
STUB_PATH = f"{TRITON_ROOT}/python_backend_stubs/3.12/triton_python_backend_stub"
LIBPYTHON_PATH = "lib/libpython3.12.so.1.0"

_DIRECTORY_NAME = "triton-2.51"  # rename it when an installation must be replaced
_COMPLETION_MARKER = "installed"
_MIN_GLIBC = (2, 35)


@dataclass(frozen=True)
class Package:
    source: str
    """A conda package's path in conda-forge, or a wheel's file name."""
    sha256: str
    path: Path
    """The download destination."""

    def is_downloaded(self) -> bool:
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256


def is_private_triton_installed() -> bool:
    """Return whether this user has a complete installation."""
    return (_get_prefix() / _COMPLETION_MARKER).exists()


def ensure_private_triton() -> Path:
    """Return the installation's directory. The first call for a user installs it."""
    prefix = _get_prefix()
    if is_private_triton_installed():
        return prefix
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (prefix.parent / "triton.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("Waiting for another process that is installing Triton.", file=sys.stderr)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_private_triton_installed():
                with require_extra("triton"):
                    _install_triton(prefix)
                os.sync()  # the marker must not reach the disk before the files
                (prefix / _COMPLETION_MARKER).touch()
    except OSError as error:
        raise LatechunkError(
            f"cannot install Triton in {prefix}: {error}. XDG_DATA_HOME selects another directory."
        ) from error
    return prefix


def read_packages(download_directory: Path) -> tuple[list[Package], list[Package]]:
    """Return the pinned conda packages and wheels for this machine, in `download_directory`."""
    lock = tomllib.loads(resources.files(__package__).joinpath("private_triton.toml").read_text())
    machine, (libc, libc_version) = platform.machine(), platform.libc_ver()
    has_glibc = libc == "glibc" and tuple(map(int, libc_version.split("."))) >= _MIN_GLIBC
    if machine not in lock or not has_glibc:
        raise LatechunkError(
            f"the Triton from PyPI needs Linux on {' or '.join(lock)} with glibc 2.35 or later, "
            f"and this is {sys.platform} on {machine} with libc {libc_version or 'unknown'}. "
            "Use NVIDIA's Triton image."
        )
    conda_packages, wheels = (
        [
            Package(source, sha256, download_directory / Path(source).name)
            for source, sha256 in lock[machine][package_type].items()
        ]
        for package_type in ("conda", "wheels")
    )
    return conda_packages, wheels


def _get_prefix() -> Path:
    return user_data_path("latechunk") / _DIRECTORY_NAME


def _install_triton(prefix: Path) -> None:
    import rattler

    download_directory = prefix.with_name("triton-downloads")
    conda_packages, wheels = read_packages(download_directory)
    channel_url = rattler.Channel("conda-forge").base_url
    print(
        f"Installing Triton 2.51 in {prefix}, once. It downloads about 120 MB: Python 3.12 from "
        "conda-forge, and nvidia-pytriton and numpy 1 from PyPI.",
        file=sys.stderr,
    )
    shutil.rmtree(prefix, ignore_errors=True)  # an interrupted installation
    download_directory.mkdir(exist_ok=True)
    try:
        asyncio.run(_download_conda_packages(conda_packages, channel_url))
        asyncio.run(_install_conda_packages(conda_packages, prefix))
        _install_wheels(wheels, prefix, download_directory)
    except Exception as error:  # rattler's exceptions have no common base class
        missing = [channel_url + p.source for p in conda_packages if not p.is_downloaded()]
        missing += [f"{p.source}, from PyPI" for p in wheels if not p.is_downloaded()]
        advice = f"\nWithout a network, put these files in {download_directory}, and run again:"
        details = "\n  ".join([advice, *missing]) if missing else ""
        raise LatechunkError(f"cannot install Triton: {error}{details}") from error


async def _download_conda_packages(packages: list[Package], channel_url: str) -> None:
    from rattler import Client
    from rattler.package_streaming import download_to_path

    client = Client.default_client()
    missing = [package for package in packages if not package.is_downloaded()]
    for package in track_progress(
        missing, "Downloading Python 3.12", unit="package", enabled=bool(missing)
    ):
        await download_to_path(client, channel_url + package.source, package.path)
        if not package.is_downloaded():
            raise LatechunkError(f"{package.source} does not have sha256={package.sha256}")


async def _install_conda_packages(packages: list[Package], prefix: Path) -> None:
    import rattler

    records = [await rattler.RepoDataRecord.from_package_archive(p.path) for p in packages]
    with tempfile.TemporaryDirectory(dir=prefix.parent) as cache_directory:
        await rattler.install(
            records, prefix, Path(cache_directory), execute_link_scripts=False, show_progress=False
        )


def _install_wheels(wheels: list[Package], prefix: Path, download_directory: Path) -> None:
    """pip downloads them, so that its configured index, proxy and certificates apply."""
    requirements = prefix / "requirements.txt"
    requirements.write_text(
        "".join(
            "{}=={} --hash=sha256:{}\n".format(*wheel.source.split("-")[:2], wheel.sha256)
            for wheel in wheels
        )
    )
    options = ["--no-deps", "--only-binary=:all:", "--require-hashes", f"-r{requirements}"]
    _run_module(prefix, "ensurepip")
    if not all(wheel.is_downloaded() for wheel in wheels):
        print("Downloading nvidia-pytriton and numpy.", file=sys.stderr)
        _run_module(prefix, "pip", "download", *options, f"--dest={download_directory}")
    local_options = ["--isolated", "--no-index", f"--find-links={download_directory.as_uri()}"]
    _run_module(prefix, "pip", "install", "--no-compile", *local_options, *options)


def _run_module(prefix: Path, module: str, *arguments: str) -> None:
    command = [str(prefix / "bin" / "python3"), "-I", "-m", module, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise LatechunkError(
            f"{module} exited with status {result.returncode}: {result.stderr.strip()[-1000:]}"
        )
