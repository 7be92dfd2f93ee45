"""Pack the source and the wheels that `gpu-suite` needs on a machine without a network.

    python scripts/pack_offline.py OUTPUT_DIRECTORY --installed freeze.txt --part-megabytes 60

Copy the parts to that machine, and run there:

    cat latechunk.tar.* | tar x && sh latechunk/run.sh gpu-suite -o results
"""

import argparse
import email
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_ROOT = Path(__file__).resolve().parent.parent
_GLIBC_MINORS = range(17, 40)  # pip matches a manylinux tag exactly

_RUN_SCRIPT = """#!/bin/sh
set -e
root=$(cd "$(dirname "$0")" && pwd)
if [ ! -d "$root/site" ] && [ -d "$root/wheels" ]; then
    python3 -m pip install --quiet --no-index --no-deps --target "$root/site" "$root"/wheels/*.whl
fi
export PYTHONPATH="$root/site:$root/runtime:$root/export:$root/benchmarks:$root/triton_models"
exec python3 -m latechunk "$@"
"""


def read_installed_versions(path: Path) -> dict[str, str]:
    """Read the output of `pip list --format=freeze`."""
    pins = (line.partition("==") for line in path.read_text(encoding="utf-8-sig").splitlines())
    return {
        canonicalize_name(name.strip()): version.strip() for name, _, version in pins if version
    }


def download_wheels(
    extras: Sequence[str],
    excluded: Sequence[str],
    installed: dict[str, str],
    python_version: str,
    directory: Path,
) -> None:
    """Download each requirement of `extras`, direct or not, that `installed` does not satisfy."""
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    environment = {
        "python_version": python_version,
        "python_full_version": f"{python_version}.0",
        "platform_machine": "x86_64",
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    pending = deque(map(Requirement, [*project["dependencies"], f"latechunk[{','.join(extras)}]"]))
    wheels: dict[str, Path] = {}
    visited: set[Requirement] = set()
    while pending:
        requirement = pending.popleft()
        name = canonicalize_name(requirement.name)
        if requirement in visited or (
            name in installed and requirement.specifier.contains(installed[name], True)
        ):
            continue
        if name in map(canonicalize_name, excluded):
            continue
        visited.add(requirement)
        if name == "latechunk":
            requirement_lines = [
                entry
                for extra in requirement.extras
                for entry in project["optional-dependencies"][extra]
            ]
        else:
            if name not in wheels:
                wheels[name] = _download_wheel(requirement, python_version, directory)
            requirement_lines = _read_requirements(wheels[name])
        for dependency in map(Requirement, requirement_lines):
            environments = (environment | {"extra": extra} for extra in ("", *requirement.extras))
            if not dependency.marker or any(map(dependency.marker.evaluate, environments)):
                pending.append(dependency)


def write_parts(archive: Path, output_directory: Path, part_bytes: int) -> list[Path]:
    paths = []
    with archive.open("rb") as file:
        for index, part in enumerate(iter(lambda: file.read(part_bytes), b"")):
            paths.append(output_directory / f"{archive.name}.{index:04}")
            paths[-1].write_bytes(part)
    return paths


def _download_wheel(requirement: Requirement, python_version: str, directory: Path) -> Path:
    existing_wheels = set(directory.glob("*.whl"))
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    subprocess.run(
        [
            *(
                sys.executable,
                "-m",
                "pip",
                "download",
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
            ),
            *(f"--platform={platform}_x86_64" for platform in platforms),
            *(f"--python-version={python_version}", f"--dest={directory}"),
            f"{requirement.name}{requirement.specifier}",
        ],
        check=True,
    )
    [wheel] = set(directory.glob("*.whl")) - existing_wheels
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
    return wheel


def _read_requirements(wheel: Path) -> list[str]:
    [metadata] = zipfile.Path(wheel).glob("*.dist-info/METADATA")
    return email.message_from_bytes(metadata.read_bytes()).get_all("Requires-Dist", [])


def _list_source_files() -> Iterator[str]:
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=_ROOT, text=True).split("\0")
    return (name for name in names if (_ROOT / name).is_file())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--installed",
        type=Path,
        required=True,
        help="the output of `pip list --format=freeze` on the target machine",
    )
    parser.add_argument(
        "--python-version", default="3.12", help="the target machine's (default: 3.12)"
    )
    parser.add_argument("--extras", nargs="*", default=["cpu", "w8a8", "server", "bench"])
    parser.add_argument(
        "--exclude", nargs="+", default=[], help="packages to omit, such as flash-attn-4"
    )
    parser.add_argument("--part-megabytes", type=float, default=60, help="(default: 60)")
    options = parser.parse_args()
    if options.part_megabytes < 0.1:
        parser.error(f"--part-megabytes={options.part_megabytes} must be at least 0.1")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    if any(options.output_directory.glob("latechunk.tar.*")):
        parser.error(f"{options.output_directory} contains the parts of an earlier archive")
    installed = read_installed_versions(options.installed)
    with tempfile.TemporaryDirectory() as name:
        wheels, script, archive = (
            Path(name, entry) for entry in ("wheels", "run.sh", "latechunk.tar")
        )
        download_wheels(options.extras, options.exclude, installed, options.python_version, wheels)
        script.write_text(_RUN_SCRIPT)
        with tarfile.open(archive, "w") as tar:
            for source in _list_source_files():
                tar.add(_ROOT / source, f"latechunk/{source}")
            for path in filter(Path.exists, (wheels, script)):
                tar.add(path, f"latechunk/{path.name}")
        parts = write_parts(archive, options.output_directory, int(options.part_megabytes * 1e6))
    print(*parts, sep="\n")


if __name__ == "__main__":
    main()
