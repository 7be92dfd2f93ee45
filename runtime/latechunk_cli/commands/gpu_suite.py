"""`latechunk gpu-suite`."""

from pathlib import Path
from typing import Annotated

from latechunk.errors import LatechunkError
from latechunk.utils.options import VLLM_PYTHON, Option


def run_gpu_suite(
    *,
    output: Annotated[Path, Option("The results directory.", "DIRECTORY", short_flag="-o")],
    rehearse: Annotated[bool, Option("Run on the CPU with a tiny model.")] = False,
    vllm_python: Annotated[Path | None, VLLM_PYTHON] = None,
) -> int:
    """Test and benchmark the GPU engines at 9B parameters, against bf16 and FP8 baselines."""
    from latechunk.engines import cuda_device
    from latechunk_bench.gpu_suite.suite import FULL, REHEARSAL, Suite

    if vllm_python and not vllm_python.is_file():
        raise LatechunkError(f"--vllm-python: there is no Python at {vllm_python}")
    if not rehearse:
        cuda_device.validate_gpu(FULL.device, 0)
    suite = Suite(output, REHEARSAL if rehearse else FULL, vllm_python)
    return 0 if suite.run() else 1
