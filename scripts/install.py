"""Create or repair a development environment: python3 scripts/install.py VENV EXTRA...

It runs on any Python from 3.11. If the version in `.python-version` is not on PATH, it installs
conda-forge's build in `.python/`.
"""

import argparse
import asyncio
import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
CONDA_PREFIX = ROOT / ".python"

_STATE_FILE = "latechunk-install.json"


def install_environment(venv: Path, extras: set[str]) -> None:
    """Install the project with `extras` in `venv`, unless it is there already.

    The state file exists only while the environment is complete. Without it the environment is
    created again, because pip does not notice a package that it installed in part.
    """
    state_path, python = venv / _STATE_FILE, venv / "bin" / "python"
    identity = [str(venv), str(ROOT), PYTHON_VERSION]  # a virtual environment cannot be moved
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    state = json.loads(state_path.read_bytes()) if state_path.exists() else {}
    is_reusable = python.exists() and state.get("identity") == identity
    if is_reusable and state["digest"] == digest and extras <= set(state["extras"]):
        return
    state_path.unlink(missing_ok=True)
    if is_reusable:
        extras |= set(state["extras"])
    else:
        create_venv(venv)
    requirement = f".[{','.join(sorted(extras))}]"
    download_size = "3 GB, mostly PyTorch" if {"w8a8", "bench"} & extras else "200 MB"
    print(f"Installing {requirement} in {venv}. pip downloads about {download_size}.", flush=True)
    run_command(python, "-m", "pip", "install", "--quiet", "--editable", requirement)
    staged_path = state_path.with_suffix(".partial")
    state = {"identity": identity, "digest": digest, "extras": sorted(extras)}
    staged_path.write_text(json.dumps(state))
    staged_path.rename(state_path)


def create_venv(venv: Path) -> None:
    is_venv = venv == ROOT / ".venv" or (venv / "pyvenv.cfg").exists()
    if venv.exists() and not is_venv and any(venv.iterdir()):
        sys.exit(f"VENV={venv} is neither empty nor a virtual environment, so it is not replaced.")
    run_command(find_python(), "-m", "venv", "--clear", venv)


def find_python() -> str | Path:
    # The name alone proves little: it can be an inactive pyenv shim, or lack Debian's venv package.
    if python := shutil.which(f"python{PYTHON_VERSION}"):
        probe = subprocess.run([python, "-c", "import ensurepip"], cwd=ROOT, capture_output=True)
        if probe.returncode == 0:
            return python
    marker = CONDA_PREFIX / f"installed-{PYTHON_VERSION}"
    if not marker.exists():
        print(
            f"latechunk needs Python {PYTHON_VERSION}. Installing it in {CONDA_PREFIX}: this "
            "downloads about 80 MB, py-rattler from PyPI and Python from conda-forge.",
            flush=True,
        )
        shutil.rmtree(CONDA_PREFIX, ignore_errors=True)
        with tempfile.TemporaryDirectory() as directory:
            run_command(sys.executable, "-m", "venv", directory)
            installer = Path(directory, "bin", "python")
            run_command(installer, "-m", "pip", "install", "--quiet", "py-rattler>=0.30.2,<0.31")
            code = "import install; install.install_conda_python()"
            run_command(installer, "-B", "-c", code, directory=Path(__file__).parent)
        marker.touch()
    return CONDA_PREFIX / "bin" / f"python{PYTHON_VERSION}"


def install_conda_python() -> None:
    import rattler

    async def solve_and_install() -> None:
        abi = f"python_abi * *_cp{PYTHON_VERSION.replace('.', '')}"  # not the free-threaded build
        records = await rattler.solve(
            ["conda-forge"],
            [f"python {PYTHON_VERSION}.*", abi],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, CONDA_PREFIX, execute_link_scripts=False)

    try:
        asyncio.run(solve_and_install())
    except KeyboardInterrupt:  # the parent process reports it
        sys.exit(1)


def run_command(*command: str | Path, directory: Path = ROOT) -> None:
    if status := subprocess.run(command, cwd=directory).returncode:
        sys.exit(
            f"`{' '.join(map(str, command))}` exited with status {status}. When the cause is "
            "fixed, run the same make command again."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    parser.add_argument("extras", nargs="+")
    arguments = parser.parse_args()
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # `make --jobs` can run two installations
        try:
            install_environment(arguments.venv.resolve(), set(arguments.extras))
        except KeyboardInterrupt:
            sys.exit("Interrupted. Run the same make command again.")


if __name__ == "__main__":
    main()
