"""The causal convolution with SiLU of q, k and v, and the per-head norm of q and k."""

import triton
import triton.language as tl
from torch import Tensor

from latechunk.engines.pytorch.batch_metadata import BatchMetadata
from latechunk.engines.pytorch.kernels.common import (
    apply_activation,
    count_blocks,
    get_launch_options,
    pad_size,
    wait_for_inputs,
)
from latechunk.engines.pytorch.operators import CausalConvolution

MAX_TAP_COUNT = 4


@triton.jit
def _convolve_heads(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    taps_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    block: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TAP_COUNT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Walk down the rows with the last three in registers, so that each is read once."""
    lanes = tl.arange(0, BLOCK_DIM)[None, :]
    columns = (block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None] * HEAD_DIM + lanes
    mask = (lanes < HEAD_DIM) & (columns < WIDTH)
    tap_0 = tl.load(taps_ptr + columns, mask, 0.0)
    tap_1 = tl.load(taps_ptr + WIDTH + columns, mask, 0.0) if TAP_COUNT > 1 else 0.0
    tap_2 = tl.load(taps_ptr + 2 * WIDTH + columns, mask, 0.0) if TAP_COUNT > 2 else 0.0
    tap_3 = tl.load(taps_ptr + 3 * WIDTH + columns, mask, 0.0) if TAP_COUNT > 3 else 0.0
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + columns % HEAD_DIM, mask, 0.0)
    first_ptr = x_ptr + start * x_stride + columns
    position = tl.load(positions_ptr + start) + tl.zeros_like(columns)
    lag_1 = tl.load(first_ptr - x_stride, mask & (position >= 1), 0.0).to(tl.float32)
    lag_2 = tl.load(first_ptr - 2 * x_stride, mask & (position >= 2), 0.0).to(tl.float32)
    lag_3 = tl.load(first_ptr - 3 * x_stride, mask & (position >= 3), 0.0).to(tl.float32)
    for row in tl.range(start, end, num_stages=STAGES):
        x = tl.load(x_ptr + row * x_stride + columns, mask, 0.0).to(tl.float32)
        if tl.load(positions_ptr + row) == 0:
            lag_1, lag_2, lag_3 = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
        y = apply_activation(x * tap_0 + lag_1 * tap_1 + lag_2 * tap_2 + lag_3 * tap_3, "silu")
        lag_1, lag_2, lag_3 = x, lag_1, lag_2
        if norm_weight_ptr is not None:
            y *= tl.rsqrt(tl.sum(y * y, 1) / HEAD_DIM + epsilon)[:, None] * norm_weight
        tl.store(output_ptr + row * WIDTH + columns, y, mask)


@triton.jit(do_not_specialize=["row_count", "block_rows"])
def _convolution_kernel(
    inputs: tl.tuple,
    strides: tl.tuple,
    taps: tl.tuple,
    outputs: tl.tuple,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    row_count: tl.tensor,
    block_rows: tl.tensor,
    epsilon: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_BLOCKS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TAP_COUNT: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    block = tl.program_id(0) % BLOCK_COUNT
    start = (tl.program_id(0) // BLOCK_COUNT * block_rows).to(tl.int64)
    for part in tl.static_range(3):
        if tl.minimum(block // KEY_BLOCKS, 2) == part:
            _convolve_heads(
                inputs[part],
                strides[part],
                taps[part],
                q_norm_ptr if part == 0 else k_norm_ptr if part == 1 else None,
                outputs[part],
                positions_ptr,
                start,
                tl.minimum(start + block_rows, row_count),
                block - part * KEY_BLOCKS,
                epsilon,
                VALUE_WIDTH if part == 2 else KEY_WIDTH,
                HEAD_DIM,
                BLOCK_HEADS,
                BLOCK_DIM,
                TAP_COUNT,
                STAGES,
            )


def run_convolution(
    op: CausalConvolution,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: BatchMetadata,
    *,
    block_rows: int,
    warps: int = 4,
    stages: int = 4,
) -> tuple[Tensor, ...]:
    inputs, head_dim = (q, k, v), len(op.q_norm.weight)
    outputs = tuple(x.new_empty(x.shape, dtype=op.dtype) for x in inputs)
    block_heads = max(1, 256 * warps // pad_size(head_dim))  # 16 bytes for each thread
    blocks = [count_blocks(x.shape[1], block_heads * head_dim) for x in inputs]
    _convolution_kernel[(count_blocks(len(q), block_rows) * sum(blocks),)](
        *(inputs, tuple(x.stride(0) for x in inputs), op.taps, outputs),
        *(op.q_norm.weight, op.k_norm.weight, batch.positions, len(q), block_rows),
        *(op.q_norm.epsilon, q.shape[1], v.shape[1], blocks[0], sum(blocks)),
        *(head_dim, block_heads, pad_size(head_dim), len(op.taps[0]), stages),
        num_warps=warps,
        **get_launch_options(q.device),
    )
    return outputs
