"""scripts/pack_offline.py, with a directory of small wheels as pip's only index."""

import os
import subprocess
import sys
import zipfile

from support import ROOT

SCRIPT = ROOT / "scripts/pack_offline.py"


def write_wheel(directory, name, version, *requirements):
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", "\nRequires-Dist: ".join([*metadata, *requirements]))
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{info}/RECORD", "")


def test_archive_contains_source_and_only_missing_wheels_and_runs(tmp_path):
    requirements = "direct; extra == 'grpc'", "present>=2", "unused; extra == 'http'"
    write_wheel(tmp_path, "tritonclient", "2.99", *requirements)
    write_wheel(tmp_path, "direct", "1", "outdated>=3", "large", "other; python_version > '3.12'")
    write_wheel(tmp_path, "outdated", "3")
    (tmp_path / "freeze.txt").write_text("cyclopts==5.99\nnumpy==2.99\nPresent==2\noutdated==2\n")
    environment = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    options = "--installed=freeze.txt", "--exclude=Large", "--part-megabytes=0.5", "--extras"
    subprocess.run(
        [sys.executable, SCRIPT, "parts", *options], cwd=tmp_path, env=environment, check=True
    )
    sizes = [path.stat().st_size for path in sorted((tmp_path / "parts").iterdir())]
    assert set(sizes[:-1]) == {500_000}

    environment["PATH"] = f"{sys.prefix}/bin:{environment['PATH']}"
    command = "cat latechunk.tar.* | tar x && sh latechunk/run.sh gpu-suite --help"
    output = subprocess.check_output(
        command, shell=True, cwd=tmp_path / "parts", env=environment, text=True
    )
    assert "--vllm-python" in output
    installed = sorted(
        path.stem for path in (tmp_path / "parts/latechunk/site").glob("*.dist-info")
    )
    assert installed == ["direct-1", "outdated-3", "tritonclient-2.99"]
