"""Compiles every candidate kernel for a GPU that is not here, and prints its resources as JSON.

As a program, since the test process runs Triton's interpreter: MAJOR MINOR
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kernel_cases import CASES, QWEN_9B, CaseBuilder, list_all_kernels
from latechunk.engines.pytorch.kernels import common

# Row counts of 1, of a multiple of 16 and of neither are the values that Triton specializes on.
BATCHES = [[1], [32], [3, 70]]


def read_stack_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_kernels(capability):
    target, launch, compiled = (
        GPUTarget("cuda", 10 * capability[0] + capability[1], 32),
        JITFunction.run,
        [],
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    common.get_capability = lambda _: capability
    JITFunction.run = lambda *args, warmup, **options: compiled.append(
        launch(*args, warmup=True, **options)
    )
    torch.randn = lambda shape, generator, **options: torch.empty(shape, **options)  # never read
    results = {}
    for name in CASES:
        for lengths in BATCHES:
            op, inputs = getattr(
                CaseBuilder(QWEN_9B, lengths, "cpu", torch.bfloat16), f"build_{name}"
            )()
            for candidate in list_all_kernels(op, inputs, capability):
                compiled.clear()
                if not candidate.is_library:
                    candidate.run(op, *inputs)
                for kernel in compiled:
                    key = f"{name}: {candidate.name}: {kernel.name}"
                    if key not in results:
                        resources = {
                            "shared": kernel.metadata.shared,
                            "stack": read_stack_bytes(kernel),
                        }
                        results[key] = resources | {"hashes": []}
                    results[key]["hashes"].append(kernel.hash)
    return results


if __name__ == "__main__":
    print(json.dumps(compile_kernels((int(sys.argv[1]), int(sys.argv[2])))))
