"""int8 GEMM with the scales, the bias and the activation or GLU in its epilogue."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from latechunk.engines.pytorch.kernels.common import (
    apply_activation,
    count_blocks,
    get_launch_options,
    get_sm_count,
    wait_for_inputs,
)
from latechunk.engines.pytorch.operators import GLU_GROUP, ScaledMatmul

_GLU_GROUP = tl.constexpr(GLU_GROUP)


@triton.jit
def get_tile_origin(
    tile: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Order tiles in groups of `GROUP_M` row blocks, so concurrent programs share L2 lines."""
    group_tiles = GROUP_M * ((N + BLOCK_N - 1) // BLOCK_N)
    first_block = tile // group_tiles * GROUP_M
    block_count = tl.minimum((M + BLOCK_M - 1) // BLOCK_M - first_block, GROUP_M)
    index = tile % group_tiles
    return (first_block + index % block_count) * BLOCK_M, index // block_count * BLOCK_N


@triton.jit
def apply_epilogue(
    result: tl.tensor,
    bias_ptr: tl.tensor,
    columns: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    if bias_ptr is not None:
        result += tl.load(bias_ptr + columns, columns < N, 0.0)[None, :]
    if GATED:
        row_count: tl.constexpr = result.shape[0]
        width: tl.constexpr = result.shape[1] // 2
        groups = result.reshape(row_count, width // _GLU_GROUP, 2, _GLU_GROUP)
        gate, up = groups.permute(0, 1, 3, 2).split()
        result = (apply_activation(gate, ACTIVATION) * up).reshape(row_count, width)
    elif ACTIVATION is not None:
        result = apply_activation(result, ACTIVATION)
    return result


@triton.jit(do_not_specialize=["M"])
def _matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    token_scales_ptr: tl.tensor,
    channel_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m, n = get_tile_origin(tl.program_id(0), M, N, BLOCK_M, BLOCK_N, 8)
    rows, columns, depths = (
        m + tl.arange(0, BLOCK_M),
        n + tl.arange(0, BLOCK_N),
        tl.arange(0, BLOCK_K),
    )
    # Out-of-range rows repeat the last one, which keeps masks out of the main loop.
    x_ptr += tl.minimum(rows, M - 1).to(tl.int64)[:, None] * K
    weight_ptr += tl.minimum(columns, N - 1).to(tl.int64)[:, None] * K
    channel_scales = tl.load(channel_scales_ptr + columns, columns < N, 0.0)
    wait_for_inputs(PDL)
    token_scales = tl.load(token_scales_ptr + rows, rows < M, 0.0)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for k in range(0, K, BLOCK_K):
        offsets = k + depths[None, :]
        if EVEN_K:
            x, weight = tl.load(x_ptr + offsets), tl.load(weight_ptr + offsets)
        else:
            x = tl.load(x_ptr + offsets, offsets < K, 0)
            weight = tl.load(weight_ptr + offsets, offsets < K, 0)
        accumulator = tl.dot(x, weight.T, accumulator, out_dtype=tl.int32)
    result = accumulator.to(tl.float32) * token_scales[:, None] * channel_scales[None, :]
    result = apply_epilogue(result, bias_ptr, columns, N, ACTIVATION, GATED)
    if GATED:
        columns, N = n // 2 + tl.arange(0, BLOCK_N // 2), N // 2
        columns = tl.max_contiguous(tl.multiple_of(columns, BLOCK_N // 2), BLOCK_N // 2)
    pointers = output_ptr + rows.to(tl.int64)[:, None] * N + columns[None, :]
    tl.store(pointers, result, (rows[:, None] < M) & (columns[None, :] < N))


def run_matmul(
    op: ScaledMatmul,
    x: Tensor,
    token_scales: Tensor,
    *,
    tile: tuple[int, int, int],
    warps: int,
    stages: int,
) -> tuple[Tensor]:
    """One program for each tile, with pointer loads. It runs on every GPU and at every width."""
    (M, K), N, output = x.shape, len(op.weight), op.allocate_output(x)
    _matmul_kernel[(count_blocks(M, tile[0]) * count_blocks(N, tile[1]),)](
        *(x, op.weight, output, token_scales, op.channel_scales, op.bias, M, N, K),
        *(op.activation, op.gated, *tile, K % tile[2] == 0),
        num_warps=warps,
        num_stages=stages,
        **get_launch_options(x.device),
    )
    return (output,)


@triton.jit(do_not_specialize=["M"])
def _persistent_matmul_kernel(
    x_desc: tl.tensor_descriptor,
    weight_desc: tl.tensor_descriptor,
    output_desc: tl.tensor_descriptor,
    token_scales_ptr: tl.tensor,
    channel_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    tile_count = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    # A second counter lets the next tile's loads start before this tile's epilogue.
    output_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        m, n = get_tile_origin(tile, M, N, BLOCK_M, BLOCK_N, 16)
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for k in range(tl.cdiv(K, BLOCK_K)):
            x, weight = x_desc.load([m, k * BLOCK_K]), weight_desc.load([n, k * BLOCK_K])
            accumulator = tl.dot(x, weight.T, accumulator, out_dtype=tl.int32)
        output_tile += tl.num_programs(0)
        m, n = get_tile_origin(output_tile, M, N, BLOCK_M, BLOCK_N, 16)
        rows, columns = m + tl.arange(0, BLOCK_M), n + tl.arange(0, BLOCK_N)
        result = accumulator.to(tl.float32)
        result *= tl.load(token_scales_ptr + rows, rows < M, 0.0)[:, None]
        result *= tl.load(channel_scales_ptr + columns, columns < N, 0.0)[None, :]
        result = apply_epilogue(result, bias_ptr, columns, N, ACTIVATION, GATED)
        result = result.to(output_desc.dtype)
        if GATED:
            output_desc.store([m, n // 2], result)
        else:  # two half stores leave shared memory for one more stage
            left, right = result.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            output_desc.store([m, n], left)
            output_desc.store([m, n + BLOCK_N // 2], right)


def run_persistent_matmul(
    op: ScaledMatmul,
    x: Tensor,
    token_scales: Tensor,
    *,
    tile: tuple[int, int, int],
    warps: int,
    stages: int,
) -> tuple[Tensor]:
    """One program for each SM, with TMA loads. Rows must be multiples of 16 bytes."""
    (M, K), N, output = x.shape, len(op.weight), op.allocate_output(x)
    block_m, block_n, block_k = tile
    tile_count = count_blocks(M, block_m) * count_blocks(N, block_n)
    _persistent_matmul_kernel[(min(tile_count, get_sm_count(x.device)),)](
        TensorDescriptor.from_tensor(x, [block_m, block_k]),
        TensorDescriptor.from_tensor(op.weight, [block_n, block_k]),
        TensorDescriptor.from_tensor(output, [block_m, block_n // 2]),
        *(token_scales, op.channel_scales, op.bias, M, N, K, op.activation, op.gated, *tile),
        num_warps=warps,
        num_stages=stages,
        **get_launch_options(x.device),
    )
    return (output,)
