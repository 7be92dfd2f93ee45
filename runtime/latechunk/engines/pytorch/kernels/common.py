"""Device functions and launch options that several kernels share."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Programmatic dependent launch: the next kernel starts up while this one runs.

    Every program calls this before it accesses an activation, and before any early return.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        result = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "silu":
        result = tl.fdiv(x, 1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "sigmoid")
        result = tl.fdiv(1.0, 1 + tl.exp(-x))
    return result


@cache
def get_capability(device: torch.device) -> tuple[int, int]:
    """Return the compute capability, which is (0, 0) in Triton's interpreter."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


@cache
def get_sm_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 2
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def get_launch_options(device: torch.device) -> dict[str, Any]:
    supported = get_capability(device) >= (9, 0)
    return {"PDL": supported, "launch_pdl": supported, "enable_fp_fusion": True}


def pad_size(size: int) -> int:
    """Return the block size that holds `size` elements and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def count_blocks(size: int, block_size: int) -> int:
    """`triton.cdiv` costs microseconds on the host."""
    return -(-size // block_size)
