"""Measure a GPU's peak matmul throughput and memory bandwidth with PyTorch's kernels."""

from collections.abc import Callable
from functools import partial

import torch

from latechunk_bench.timing import measure_min_seconds

_MATRIX_SIZE = 8192
_READ_BYTES = 1 << 31
_REPEATS = 20
_LAUNCHES_PER_REPEAT = 5


def measure_gpu_rates(device: str) -> dict[str, float]:
    """Return the peak rates of `device` in operations or bytes per second, or {} without CUDA.

    The `fp8` rate is for comparison only: the roofline does not use it.
    """
    if not torch.cuda.is_available():
        return {}
    with torch.cuda.device(device):
        rates = {
            name: count / _time_kernel(kernel)
            for name, (count, kernel) in _create_kernels(device).items()
        }
        torch.cuda.empty_cache()
    return rates


def _create_kernels(device: str) -> dict[str, tuple[int, Callable[[], object]]]:
    """Return each kernel by name, with its count of operations or bytes."""
    bf16_matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, device=device, dtype=torch.bfloat16)
    int8_matrix, op_count = (bf16_matrix * 30).clamp(-127, 127).to(torch.int8), 2 * _MATRIX_SIZE**3
    kernels: dict[str, tuple[int, Callable[[], object]]] = {
        "int8": (op_count, partial(torch._int_mm, int8_matrix, int8_matrix.T)),
        "float": (op_count, partial(torch.mm, bf16_matrix, bf16_matrix.T)),
        "read": (_READ_BYTES, torch.ones(_READ_BYTES // 4, device=device).sum),
    }
    if torch.cuda.get_device_capability(device) >= (8, 9):
        fp8_matrix, scale = bf16_matrix.to(torch.float8_e4m3fn), torch.ones((), device=device)
        matmul = partial(
            torch._scaled_mm, fp8_matrix, fp8_matrix.T, scale, scale, out_dtype=torch.bfloat16
        )
        kernels["fp8"] = op_count, matmul
    return kernels


def _time_kernel(kernel: Callable[[], object]) -> float:
    def launch_and_synchronize() -> None:
        for _ in range(_LAUNCHES_PER_REPEAT):
            kernel()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return measure_min_seconds(launch_and_synchronize, _REPEATS) / _LAUNCHES_PER_REPEAT
