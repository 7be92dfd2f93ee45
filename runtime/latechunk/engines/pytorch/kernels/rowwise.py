"""The residual add, the norm, the gate, the Hadamard rotation and the quantizer, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latechunk.engines.pytorch.kernels.common import (
    apply_activation,
    count_blocks,
    get_launch_options,
    get_sm_count,
    wait_for_inputs,
)
from latechunk.engines.pytorch.operators import ROTATION_SIZE, Rowwise

_ROTATION_SIZE = tl.constexpr(ROTATION_SIZE)
_MIN_TILE_SIZE = 4096


@triton.jit
def _normalize(
    x: tl.tensor,
    mask: tl.tensor,
    epsilon: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Normalize each run of `BLOCK_SIZE` elements, of which `SIZE` are not masked."""
    heads = x.reshape(x.numel // BLOCK_SIZE, BLOCK_SIZE)
    if KIND == "layer":
        heads -= tl.sum(heads, 1)[:, None] / SIZE
        heads = tl.where(mask.reshape(heads.shape), heads, 0.0)
    heads *= tl.rsqrt(tl.sum(heads * heads, 1) / SIZE + epsilon)[:, None]
    return heads.reshape(x.shape)


@triton.jit(do_not_specialize=["row_count"])
def _rowwise_kernel(
    x_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    normalized_ptr: tl.tensor,
    output_ptr: tl.tensor,
    token_scales_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    row_count: tl.tensor,
    x_stride: tl.tensor,
    addend_stride: tl.tensor,
    gate_stride: tl.tensor,
    epsilon: tl.tensor,
    NORM: tl.constexpr,
    NORM_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # A tile has a row for each rotation block, so that the rotation is one `tl.dot`.
    blocks_per_row: tl.constexpr = BLOCK_WIDTH // _ROTATION_SIZE
    blocks = tl.arange(0, BLOCK_ROWS * blocks_per_row)[:, None]
    lanes = tl.arange(0, _ROTATION_SIZE)
    columns = blocks % blocks_per_row * _ROTATION_SIZE + lanes[None, :]
    in_row = columns < WIDTH
    if rotation_ptr is not None:
        rotation = tl.load(rotation_ptr + lanes[:, None] * _ROTATION_SIZE + lanes[None, :])
    wait_for_inputs(PDL)
    step = tl.num_programs(0) * BLOCK_ROWS
    for first_row in tl.range(tl.program_id(0) * BLOCK_ROWS, row_count, step, num_stages=STAGES):
        rows = (first_row + blocks // blocks_per_row).to(tl.int64)
        mask, offsets = in_row & (rows < row_count), rows * WIDTH + columns
        x = tl.load(x_ptr + rows * x_stride + columns, mask, 0.0).to(tl.float32)
        if gate_ptr is not None:
            gate = tl.load(gate_ptr + rows * gate_stride + columns, mask, 0.0).to(tl.float32)
        if addend_ptr is not None:
            x += tl.load(addend_ptr + rows * addend_stride + columns, mask, 0.0).to(tl.float32)
        if sum_ptr is not None:
            tl.store(sum_ptr + offsets, x, mask)
        if NORM is not None:
            x = _normalize(
                x, mask, epsilon, NORM, NORM_SIZE, BLOCK_WIDTH if NORM_SIZE == WIDTH else NORM_SIZE
            )
            weight_columns = columns if NORM_SIZE == WIDTH else columns % NORM_SIZE
            x *= tl.load(norm_weight_ptr + weight_columns, in_row, 0.0)
        if bias_ptr is not None:
            x += tl.load(bias_ptr + columns, in_row, 0.0)
        if normalized_ptr is not None:
            tl.store(normalized_ptr + offsets, x, mask)
        if gate_ptr is not None:
            x *= apply_activation(gate, ACTIVATION)
        elif ACTIVATION is not None:
            x = tl.where(mask, apply_activation(x, ACTIVATION), 0.0)
        if scale_ptr is not None:
            x *= tl.load(scale_ptr + columns, in_row, 0.0)
        if rotation_ptr is None:
            tl.store(output_ptr + offsets, x, mask)
        else:
            rotated = tl.dot(x.to(rotation.dtype), rotation).reshape(BLOCK_ROWS, BLOCK_WIDTH)
            # The maximum would drop a NaN, and the cast to int8 would hide it.
            magnitudes = tl.where(rotated == rotated, tl.abs(rotated), float("inf"))
            peak = tl.maximum(tl.max(magnitudes, 1), 1e-30)
            # Adding 1.5 * 2^23 rounds to nearest even, and leaves the integer in the low byte.
            shifted = rotated * (127 / peak)[:, None] + 12582912.0
            quantized = shifted.to(tl.int32, bitcast=True).to(tl.int8)
            tl.store(output_ptr + offsets, quantized.reshape(x.shape), mask)
            scale_rows = first_row + tl.arange(0, BLOCK_ROWS)
            tl.store(token_scales_ptr + scale_rows, peak / 127, scale_rows < row_count)


def run_rowwise(
    op: Rowwise,
    x: Tensor,
    addend: Tensor | None,
    gate: Tensor | None,
    *,
    elements_per_thread: int,
    programs_per_sm: int = 0,
    stages: int = 1,
) -> tuple[Tensor | None, ...]:
    """With `programs_per_sm`, the programs are persistent and prefetch `stages` - 1 tiles."""
    row_count, width = x.shape
    block_width = max(ROTATION_SIZE, 1 << (width - 1).bit_length())
    block_rows = max(1, _MIN_TILE_SIZE // block_width)
    total, normalized = (
        x.new_empty(x.shape, dtype=torch.float32) if stored else None
        for stored in (op.stores_sum, op.stores_normalized)
    )
    output = x.new_empty(x.shape, dtype=op.dtype)
    token_scales = None if op.rotation is None else x.new_empty(row_count, dtype=torch.float32)
    program_count = count_blocks(row_count, block_rows)
    if programs_per_sm:
        program_count = min(program_count, programs_per_sm * get_sm_count(x.device))
    norm = op.norm
    _rowwise_kernel[(program_count,)](
        *(x, addend, gate, total, normalized, output, token_scales),
        *(norm and norm.weight, op.bias, op.scale, op.rotation, row_count),
        *(0 if tensor is None else tensor.stride(0) for tensor in (x, addend, gate)),
        *((norm.epsilon, norm.kind, len(norm.weight)) if norm else (0.0, None, width)),
        *(op.activation, width, block_rows, block_width, stages),
        num_warps=min(32, max(4, block_rows * block_width // (32 * elements_per_thread))),
        **get_launch_options(x.device),
    )
    return total, normalized, output, token_scales
