"""Packed bidirectional grouped-query attention, full or within a sliding window."""

import math

import triton
import triton.language as tl
from torch import Tensor

from latechunk.engines.pytorch.batch_metadata import BatchMetadata
from latechunk.engines.pytorch.kernels.common import get_launch_options, pad_size, wait_for_inputs
from latechunk.engines.pytorch.operators import Attention


@triton.jit
def _attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    output_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    tile_ptr, head = tiles_ptr + 3 * tl.program_id(0), tl.program_id(1)
    first_row, start, end = tl.load(tile_ptr), tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
    if (first_row >= end) | ((first_row - start) % BLOCK_M != 0):  # another program has this tile
        return
    rows, lanes = (first_row + tl.arange(0, BLOCK_M))[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    row_mask = (rows < end) & (lanes < HEAD_DIM)
    q = tl.load(q_ptr + rows.to(tl.int64) * q_stride + head * HEAD_DIM + lanes, row_mask, 0.0)
    if SLIDING_WINDOW is not None:
        start = tl.maximum(start, first_row - SLIDING_WINDOW)
        end = tl.minimum(end, first_row + BLOCK_M + SLIDING_WINDOW)
    steps, columns = tl.arange(0, BLOCK_N), head // (NUM_HEADS // NUM_KV_HEADS) * HEAD_DIM + lanes
    accumulator = tl.zeros((BLOCK_M, BLOCK_DIM), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite: a window can mask a whole block
    for first_key in range(start, end, BLOCK_N):
        keys, base = first_key + steps, tl.cast(first_key, tl.int64)
        key_mask = (keys[:, None] < end) & (lanes < HEAD_DIM)
        k = tl.load(k_ptr + base * k_stride + (steps[:, None] * k_stride + columns), key_mask, 0.0)
        v = tl.load(v_ptr + base * v_stride + (steps[:, None] * v_stride + columns), key_mask, 0.0)
        visible = keys[None, :] < end
        if SLIDING_WINDOW is not None:
            visible &= tl.abs(rows - keys[None, :]) <= SLIDING_WINDOW
        scores = tl.where(visible, tl.dot(q, k.T), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, correction = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * correction + tl.sum(weights, 1), new_peak
        accumulator = tl.dot(weights.to(v.dtype), v, accumulator * correction[:, None])
    offsets = (rows.to(tl.int64) * NUM_HEADS + head) * HEAD_DIM + lanes
    tl.store(output_ptr + offsets, accumulator * (1 / tl.maximum(total, 1e-30))[:, None], row_mask)


def run_attention(
    op: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: BatchMetadata,
    *,
    tile: tuple[int, int],
    warps: int,
    stages: int,
) -> tuple[Tensor]:
    """`tile[0]` is a multiple of `TILE_ROWS`."""
    num_heads, num_kv_heads = (x.shape[1] // op.head_dim for x in (q, k))
    output = q.new_empty(q.shape)
    _attention_kernel[len(batch.tiles), num_heads](
        *(q, k, v, output, batch.tiles, q.stride(0), k.stride(0), v.stride(0)),
        op.head_dim**-0.5 * math.log2(math.e),
        *(num_heads, num_kv_heads, op.head_dim, op.sliding_window, pad_size(op.head_dim), *tile),
        num_warps=warps,
        num_stages=stages,
        **get_launch_options(q.device),
    )
    return (output,)
