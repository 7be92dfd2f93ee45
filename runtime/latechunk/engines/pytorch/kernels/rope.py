"""The optional per-head RMSNorm and RoPE of q and k, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from latechunk.engines.pytorch.batch_metadata import BatchMetadata
from latechunk.engines.pytorch.kernels.common import (
    count_blocks,
    get_launch_options,
    pad_size,
    wait_for_inputs,
)
from latechunk.engines.pytorch.operators import NormRope


@triton.jit
def _rotate_heads(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    norm_weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    row_count: tl.tensor,
    block: tl.tensor,
    epsilon: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """A tile has `BLOCK_HEADS` consecutive heads, which may belong to several tokens."""
    heads = (block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    rows, lanes = (heads // NUM_HEADS).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    mask = (rows < row_count) & (lanes < HEAD_DIM)
    rotary_mask = (rows < row_count) & (lanes < 2 * HALF)
    partners = (lanes + HALF) % (2 * HALF)
    x_ptr += rows * x_stride + heads % NUM_HEADS * HEAD_DIM
    x = tl.load(x_ptr + lanes, mask, 0.0).to(tl.float32)
    partner = tl.load(x_ptr + partners, rotary_mask, 0.0).to(tl.float32)
    angles = tl.load(positions_ptr + rows, rows < row_count, 0) * HALF + lanes % HALF
    cos = tl.load(cos_ptr + angles, rotary_mask, 1.0)
    sin = tl.load(sin_ptr + angles, rotary_mask, 0.0)
    if norm_weight_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + epsilon)[:, None]
        x *= inverse_rms * tl.load(norm_weight_ptr + lanes, lanes < HEAD_DIM, 0.0)
        partner *= inverse_rms * tl.load(norm_weight_ptr + partners)
    result = x * cos + partner * tl.where(lanes < HALF, -sin, sin)
    tl.store(output_ptr + heads.to(tl.int64) * HEAD_DIM + lanes, result, mask)


@triton.jit(do_not_specialize=["row_count"])
def _rope_kernel(
    inputs: tl.tuple,
    strides: tl.tuple,
    outputs: tl.tuple,
    tables: tl.tuple,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    row_count: tl.tensor,
    epsilon: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    q_block_count = tl.cdiv(row_count * NUM_HEADS, BLOCK_HEADS)
    for part in tl.static_range(2):
        if (tl.program_id(0) >= q_block_count) == (part == 1):
            _rotate_heads(
                inputs[part],
                strides[part],
                k_norm_ptr if part else q_norm_ptr,
                outputs[part],
                tables[2 * part],
                tables[2 * part + 1],
                positions_ptr,
                row_count,
                tl.program_id(0) - part * q_block_count,
                epsilon,
                NUM_KV_HEADS if part else NUM_HEADS,
                HEAD_DIM,
                HALF,
                BLOCK_DIM,
                BLOCK_HEADS,
            )


def run_rope(
    op: NormRope, q: Tensor, k: Tensor, batch: BatchMetadata, *, tile_size: int
) -> tuple[Tensor, ...]:
    inputs, block_dim = (q, k), pad_size(op.head_dim)
    outputs = tuple(x.new_empty(x.shape, dtype=op.dtype) for x in inputs)
    head_counts = [x.shape[1] // op.head_dim for x in inputs]
    block_heads = max(1, tile_size // block_dim)
    _rope_kernel[(sum(count_blocks(len(q) * count, block_heads) for count in head_counts),)](
        *(inputs, (q.stride(0), k.stride(0)), outputs, (*op.q_tables, *op.k_tables)),
        *(op.q_norm and op.q_norm.weight, op.k_norm and op.k_norm.weight, batch.positions, len(q)),
        op.q_norm.epsilon if op.q_norm else 0.0,
        *(*head_counts, op.head_dim, op.q_tables[0].shape[1], block_dim, block_heads),
        num_warps=4,
        **get_launch_options(q.device),
    )
    return outputs
