"""scripts/install.py on a copy of itself, with a `python3.14` that records its commands."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT

# pip fails while the file "fail" exists.
FAKE_PYTHON = """#!/bin/sh
echo "$*" >> commands
case "$2" in
venv) rm -rf "$4"; mkdir -p "$4/bin"; touch "$4/pyvenv.cfg"; cp "$0" "$4/bin/python" ;;
pip) test ! -e fail ;;
esac
"""


@pytest.fixture
def installer(tmp_path):
    """Run the script, and return its exit status and the environment commands that it ran."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in (".python-version", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / f"python{(ROOT / '.python-version').read_text().strip()}"
    python.write_text(FAKE_PYTHON)
    python.chmod(0o755)

    def run_script(*extras, venv=".venv"):
        (tmp_path / "commands").write_text("")
        command = [sys.executable, "scripts/install.py", venv, *extras]
        environment = os.environ | {"PATH": f"{tmp_path}:{os.defpath}"}
        status = subprocess.run(command, cwd=tmp_path, env=environment).returncode
        lines = (tmp_path / "commands").read_text().splitlines()
        commands = [line.split() for line in lines if line.startswith("-m")]
        return status, [command[-1] if command[1] == "pip" else "venv" for command in commands]

    return run_script


def test_complete_environment_is_reused_and_extended(installer, tmp_path):
    assert installer("cpu") == (0, ["venv", ".[cpu]"])
    assert installer("cpu") == (0, [])
    assert installer("dev") == (0, [".[cpu,dev]"])
    (tmp_path / "pyproject.toml").write_text("changed")
    assert installer("cpu") == (0, [".[cpu,dev]"])


def test_failed_installation_is_repaired_by_retry(installer, tmp_path):
    installer("cpu")
    (tmp_path / "fail").touch()
    assert installer("dev") == (1, [".[cpu,dev]"])
    (tmp_path / "fail").unlink()
    assert installer("cpu") == (0, ["venv", ".[cpu]"])


def test_environment_with_missing_python_is_replaced(installer, tmp_path):
    installer("cpu")
    (tmp_path / ".venv/bin/python").unlink()
    assert installer("cpu") == (0, ["venv", ".[cpu]"])


def test_unrelated_directory_is_not_cleared(installer):
    assert installer("cpu", venv="scripts") == (1, [])
