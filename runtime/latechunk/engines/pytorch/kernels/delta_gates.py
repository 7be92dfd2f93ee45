"""The delta rule's gates from the residual stream: RMSNorm, a thin GEMM, softplus and sigmoid."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latechunk.engines.pytorch.kernels.common import (
    apply_activation,
    count_blocks,
    get_launch_options,
    wait_for_inputs,
)
from latechunk.engines.pytorch.operators import DeltaGates


@triton.jit(do_not_specialize=["row_count"])
def _delta_gates_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    row_count: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptr += tl.minimum(rows, row_count - 1) * WIDTH
    weight_ptr += tl.minimum(columns, 2 * NUM_HEADS - 1)[:, None] * WIDTH
    logits = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for k in range(0, WIDTH, BLOCK_K):
        depths = k + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + depths, depths < WIDTH, 0.0).to(tl.float32)
        weight = tl.load(weight_ptr + depths, depths < WIDTH, 0.0)
        logits = tl.dot(x, weight.T, logits, input_precision="tf32")
        squares += x * x
    logits *= tl.rsqrt(tl.sum(squares, 1) / WIDTH + epsilon)[:, None]
    heads, valid = (columns % NUM_HEADS)[None, :], rows < row_count
    shifted = logits + tl.load(dt_bias_ptr + heads)
    small = tl.exp(-tl.abs(shifted))
    log1p = tl.where(small < 1e-2, small * (1 - small / 2), tl.log(1 + small))
    decay = -tl.exp(tl.load(a_log_ptr + heads)) * (tl.maximum(shifted, 0.0) + log1p)
    offsets, part = rows * NUM_HEADS + heads, (columns // NUM_HEADS)[None, :]
    tl.store(decay_ptr + offsets, decay, valid & (part == 0))
    tl.store(beta_ptr + offsets, apply_activation(logits, "sigmoid"), valid & (part == 1))


def run_delta_gates(
    op: DeltaGates, x: Tensor, *, tile: tuple[int, int, int], warps: int, stages: int
) -> tuple[Tensor, ...]:
    (row_count, width), num_heads = x.shape, len(op.a_log)
    decay, beta = (x.new_empty(row_count, num_heads, dtype=torch.float32) for _ in range(2))
    _delta_gates_kernel[count_blocks(row_count, tile[0]), count_blocks(2 * num_heads, tile[1])](
        *(x, op.weight, op.a_log, op.dt_bias, decay, beta, row_count, op.epsilon),
        *(width, num_heads, *tile),
        num_warps=warps,
        num_stages=stages,
        **get_launch_options(x.device),
    )
    return decay, beta
