"""Every candidate kernel, compiled for each supported GPU without one."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT

# The most that one thread block can have, from the CUDA programming guide.
SHARED_KIB = {(8, 0): 163, (8, 9): 99, (9, 0): 227, (10, 0): 227}


@pytest.mark.parametrize("capability", SHARED_KIB, ids="sm_{0[0]}{0[1]}".format)
def test_kernels_fit_shared_memory_do_not_spill_and_serve_every_length(capability):
    command = sys.executable, ROOT / "tests/compile_kernels.py", *map(str, capability)
    environment = os.environ | {"TRITON_INTERPRET": "0", "LATECHUNK_GLUON": "1"}
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert len(kernels) > 30
    assert any("hopper" in name for name in kernels) == (capability == (9, 0))
    assert {
        k: x["shared"] for k, x in kernels.items() if x["shared"] > 1024 * SHARED_KIB[capability]
    } == {}
    assert {k: x["stack"] for k, x in kernels.items() if x["stack"]} == {}
    assert [k for k, x in kernels.items() if len(set(x["hashes"])) > 1] == []
