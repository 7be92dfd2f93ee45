"""The gated delta rule, in two kernels that never write the recurrent state to memory.

Within a tile of tokens, with G the cumulative log decay and D[i, j] = exp(G[i] - G[j]):

    solve   = inverse(I + strict_tril(beta[:, None] * D * (k @ k.T))) * beta[None, :]
    scores  = tril(D * (q @ k.T))
    updates = solve @ (v - exp(G) * (k @ S))
    output  = exp(G) * (q @ S) + scores @ updates
    S       = exp(G[-1]) * S + k.T @ (exp(G[-1] - G) * updates)

`solve` and `scores` do not depend on the state S, so all tiles compute them in parallel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latechunk.engines.pytorch.batch_metadata import TILE_ROWS, BatchMetadata
from latechunk.engines.pytorch.kernels.common import (
    count_blocks,
    get_launch_options,
    pad_size,
    wait_for_inputs,
)
from latechunk.engines.pytorch.operators import GatedDeltaRule


@triton.jit
def _invert_unit_lower(strict: tl.tensor) -> tl.tensor:
    """Return inverse(I + strict) by doubling the inverted diagonal blocks.

    Unlike a Neumann series, this is stable for correlated keys. No entry exceeds 1, so float16
    gives three more bits than bfloat16.
    """
    size: tl.constexpr = strict.shape[0]
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    strict = strict.to(tl.float16)
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -strict, 0.0)).to(tl.float16)
    for level in tl.static_range(1, 6):
        if 1 << level < size:
            off_diagonal = tl.where((i ^ j) >> level == 1, strict, 0.0).to(tl.float16)
            partial = tl.dot(inverse, off_diagonal).to(tl.float16)
            inverse -= tl.dot(partial, inverse).to(tl.float16)
    return inverse


@triton.jit
def _prepare_tiles_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    solve_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    cumulative_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    tile, head = tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    first_row, end = tl.load(tiles_ptr + 3 * tile), tl.load(tiles_ptr + 3 * tile + 2)
    if first_row >= end:
        return
    lanes, depths = tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_K)[None, :]
    valid, i, j = first_row + lanes < end, lanes[:, None], lanes[None, :]
    first_gate, gates = first_row.to(tl.int64) * VALUE_HEADS + head, lanes * VALUE_HEADS
    first_key = (first_row.to(tl.int64) * KEY_HEADS + head // (VALUE_HEADS // KEY_HEADS)) * KEY_DIM
    keys, key_mask = i * (KEY_HEADS * KEY_DIM) + depths, valid[:, None] & (depths < KEY_DIM)
    q = tl.load(q_ptr + first_key + keys, key_mask, 0.0)
    k = tl.load(k_ptr + first_key + keys, key_mask, 0.0)
    cumulative = tl.cumsum(tl.load(decay_ptr + first_gate + gates, valid, 0.0), 0)
    beta = tl.load(beta_ptr + first_gate + gates, valid, 0.0)
    tl.store(cumulative_ptr + first_gate + gates, cumulative, valid)
    decays = tl.exp(tl.minimum(cumulative[:, None] - cumulative[None, :], 0.0))
    offsets = gates[:, None] * BLOCK_T + j
    scores = tl.where(i >= j, decays * tl.dot(q, k.T), 0.0)
    tl.store(scores_ptr + first_gate * BLOCK_T + offsets, scores, valid[:, None])
    inverse = _invert_unit_lower(tl.where(i > j, beta[:, None] * decays * tl.dot(k, k.T), 0.0))
    tl.store(solve_ptr + first_gate * BLOCK_T + offsets, inverse * beta[None, :], valid[:, None])


@triton.jit
def _scan_tiles_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    solve_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    cumulative_ptr: tl.tensor,
    output_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    STAGES: tl.constexpr,
    SPLIT_SOLVE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """All is transposed, so the state is each matmul's left operand and stays in registers."""
    wait_for_inputs(PDL)
    blocks_per_head: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    sequence = tl.program_id(0) // (VALUE_HEADS * blocks_per_head)
    head = tl.program_id(0) // blocks_per_head % VALUE_HEADS
    start, end = tl.load(cu_seqlens_ptr + sequence), tl.load(cu_seqlens_ptr + sequence + 1)
    lanes, depths = tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_K)[None, :]
    channels = (tl.program_id(0) % blocks_per_head * BLOCK_V + tl.arange(0, BLOCK_V))[None, :]
    keys = (lanes[:, None] * KEY_HEADS + head // (VALUE_HEADS // KEY_HEADS)) * KEY_DIM + depths
    gates = lanes * VALUE_HEADS + head
    values = gates[:, None] * VALUE_DIM + channels
    pairs = gates[:, None] * BLOCK_T + lanes[None, :]
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    for first_row in tl.range(start, end, BLOCK_T, num_stages=STAGES):
        valid = first_row + lanes < end
        key_mask = valid[:, None] & (depths < KEY_DIM)
        value_mask = valid[:, None] & (channels < VALUE_DIM)
        first_key = tl.cast(first_row, tl.int64) * (KEY_HEADS * KEY_DIM)
        first_gate = tl.cast(first_row, tl.int64) * VALUE_HEADS
        k = tl.load(k_ptr + first_key + keys, key_mask, 0.0)
        q = tl.load(q_ptr + first_key + keys, key_mask, 0.0)
        v = tl.load(v_ptr + first_gate * VALUE_DIM + values, value_mask, 0.0).T
        solve = tl.load(solve_ptr + first_gate * BLOCK_T + pairs, valid[:, None], 0.0)
        scores = tl.load(scores_ptr + first_gate * BLOCK_T + pairs, valid[:, None], 0.0)
        cumulative = tl.load(cumulative_ptr + first_gate + gates, valid, 0.0)[None, :]
        total = tl.min(cumulative, 1)[:, None]  # log decays are negative, so this is the last one
        retained, rounded_state = tl.exp(cumulative), state.to(dtype)
        predicted, output = tl.dot(rounded_state, k.T), tl.dot(rounded_state, q.T)
        if SPLIT_SOLVE:  # one more matmul, but `v` waits in shared memory and not in registers
            updates = tl.dot((-retained * predicted).to(dtype), solve.T, tl.dot(v, solve.T))
        else:
            updates = tl.dot((v - retained * predicted).to(dtype), solve.T)
        decayed_updates = (updates * tl.exp(total - cumulative)).to(dtype)
        state = tl.dot(decayed_updates, k, state * tl.exp(total))
        output = tl.dot(updates.to(dtype), scores.T, output * retained) * KEY_DIM**-0.5
        tl.store(output_ptr + first_gate * VALUE_DIM + values, output.to(dtype).T, value_mask)


def run_delta_rule(
    op: GatedDeltaRule,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    batch: BatchMetadata,
    *,
    block_v: int,
    warps: int,
    stages: int,
    prepare_warps: int = 4,
    split_solve: bool = False,
) -> tuple[Tensor]:
    """All inputs are contiguous."""
    row_count, value_heads = decay.shape
    heads = q.shape[1] // op.key_dim, value_heads
    value_dim, block_k = v.shape[1] // value_heads, pad_size(op.key_dim)
    block_v = min(block_v, pad_size(value_dim))
    solve, scores = (q.new_empty(row_count, value_heads, TILE_ROWS) for _ in range(2))
    cumulative, output = torch.empty_like(decay), torch.empty_like(v)
    options = get_launch_options(q.device)
    _prepare_tiles_kernel[(len(batch.tiles) * value_heads,)](
        *(q, k, decay, beta, solve, scores, cumulative, batch.tiles),
        *(*heads, op.key_dim, block_k, TILE_ROWS),
        num_warps=prepare_warps,
        **options,
    )
    sequence_count = len(batch.cu_seqlens) - 1
    _scan_tiles_kernel[(sequence_count * value_heads * count_blocks(value_dim, block_v),)](
        *(q, k, v, solve, scores, cumulative, output, batch.cu_seqlens),
        *(*heads, op.key_dim, value_dim, block_k, block_v, TILE_ROWS, stages, split_solve),
        num_warps=warps,
        **options,
    )
    return (output,)
