"""The int8 GEMM for sm_90 in Gluon: one warp loads, and two warp groups multiply.

Triton's own pipeliner waits for each int8 wgmma. Here one stays in flight, and the warp groups do
not synchronize with each other, so one multiplies while the other runs its epilogue.
"""

from functools import cache

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from latechunk.engines.pytorch.kernels.common import (
    count_blocks,
    get_launch_options,
    get_sm_count,
    wait_for_inputs,
)
from latechunk.engines.pytorch.kernels.matmul import apply_epilogue, get_tile_origin
from latechunk.engines.pytorch.operators import ScaledMatmul

_BLOCK_K = gl.constexpr(128)

# Triton 3.6 has the second name of each.
_synchronize_warps = getattr(gl, "barrier", None) or gl.thread_barrier
_start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def _load_tiles(
    descriptors: gl.tuple, buffers: gl.tuple, barriers: gl.tuple, sizes: gl.tuple
) -> None:
    x_desc, weight_desc = descriptors
    x_buffers, weight_buffers = buffers
    full, empty = barriers
    M, N, K = sizes
    stages: gl.constexpr = weight_buffers.shape[0]
    half_m: gl.constexpr = x_buffers.shape[1]
    block_n: gl.constexpr = weight_buffers.shape[1]
    step = 0
    tile_count = gl.cdiv(M, 2 * half_m) * gl.cdiv(N, block_n)
    for tile in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        m, n = get_tile_origin(tile, M, N, 2 * half_m, block_n, 16)
        for k in range(0, K, _BLOCK_K):
            slot = step % stages
            mbarrier.wait(empty.index(slot), (step // stages & 1) ^ 1)
            loaded = full.index(slot)
            mbarrier.expect(loaded, (2 * half_m + block_n) * _BLOCK_K)
            _start_load(weight_desc, [n, k], loaded, weight_buffers.index(slot))
            for half in gl.static_range(2):
                x_buffer = x_buffers.index(2 * slot + half)
                _start_load(x_desc, [m + half * half_m, k], loaded, x_buffer)
            step += 1


@gluon.jit
def _store_tile(
    output_desc: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    values: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
) -> None:
    tma.store_wait(0)
    _synchronize_warps()
    buffer.store(values)
    hopper.fence_async_shared()
    _synchronize_warps()
    _start_store(output_desc, [m, n], buffer)


@gluon.jit
def _multiply_tiles(
    output_desc: tma.tensor_descriptor,
    output_buffer: gl.shared_memory_descriptor,
    pointers: gl.tuple,
    buffers: gl.tuple,
    barriers: gl.tuple,
    sizes: gl.tuple,
    HALF: gl.constexpr,
    BIASED: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    token_scales_ptr, channel_scales_ptr, bias_ptr = pointers
    x_buffers, weight_buffers = buffers
    full, empty = barriers
    M, N, K = sizes
    stages: gl.constexpr = weight_buffers.shape[0]
    half_m: gl.constexpr = x_buffers.shape[1]
    block_n: gl.constexpr = weight_buffers.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    step = 0
    tile_count = gl.cdiv(M, 2 * half_m) * gl.cdiv(N, block_n)
    for tile in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        m, n = get_tile_origin(tile, M, N, 2 * half_m, block_n, 16)
        m += HALF * half_m
        rows = m + gl.arange(0, half_m, gl.SliceLayout(1, layout))
        columns = n + gl.arange(0, block_n, gl.SliceLayout(0, layout))
        token_scales = gl.load(token_scales_ptr + rows, rows < M, 0.0)
        channel_scales = gl.load(channel_scales_ptr + columns, columns < N, 0.0)
        accumulator = hopper.warpgroup_mma_init(gl.zeros((half_m, block_n), gl.int32, layout))
        for k in range(0, K, _BLOCK_K):
            slot = step % stages
            mbarrier.wait(full.index(slot), step // stages & 1)
            x, weight = x_buffers.index(2 * slot + HALF), weight_buffers.index(slot).permute((1, 0))
            accumulator = hopper.warpgroup_mma(x, weight, accumulator, is_async=True)
            accumulator = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (accumulator,)))
            _synchronize_warps()  # all four warps have read the previous slot
            mbarrier.arrive(empty.index((step + stages - 1) % stages), pred=k > 0)
            step += 1
        product = hopper.warpgroup_mma_wait(0, (accumulator,))
        _synchronize_warps()
        mbarrier.arrive(empty.index((step + stages - 1) % stages))
        result = product.to(gl.float32) * token_scales[:, None] * channel_scales[None, :]
        result = apply_epilogue(result, bias_ptr if BIASED else None, columns, N, ACTIVATION, GATED)
        result = result.to(gl.bfloat16)
        if GATED:
            _store_tile(output_desc, output_buffer, result, m, n // 2)
        else:
            left, right = result.reshape(half_m, 2, block_n // 2).permute(0, 2, 1).split()
            _store_tile(output_desc, output_buffer, left, m, n)
            _store_tile(output_desc, output_buffer, right, m, n + block_n // 2)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M"])
def _hopper_matmul_kernel(
    x_desc: tma.tensor_descriptor,
    weight_desc: tma.tensor_descriptor,
    output_desc: tma.tensor_descriptor,
    token_scales_ptr: gl.tensor,
    channel_scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    BIASED: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    half_m: gl.constexpr = x_desc.block_type.shape[0]
    block_n: gl.constexpr = weight_desc.block_type.shape[0]
    buffers = (
        gl.allocate_shared_memory(gl.int8, [2 * STAGES, half_m, _BLOCK_K], x_desc.layout),
        gl.allocate_shared_memory(gl.int8, [STAGES, block_n, _BLOCK_K], weight_desc.layout),
    )
    upper = gl.allocate_shared_memory(gl.bfloat16, [half_m, block_n // 2], output_desc.layout)
    lower = gl.allocate_shared_memory(gl.bfloat16, [half_m, block_n // 2], output_desc.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=2)
    wait_for_inputs(PDL)
    pointers, barriers, sizes = (
        (token_scales_ptr, channel_scales_ptr, bias_ptr),
        (full, empty),
        (M, N, K),
    )
    gl.warp_specialize(
        [
            (
                _multiply_tiles,
                (
                    output_desc,
                    upper,
                    pointers,
                    buffers,
                    barriers,
                    sizes,
                    0,
                    BIASED,
                    ACTIVATION,
                    GATED,
                ),
            ),
            (
                _multiply_tiles,
                (
                    output_desc,
                    lower,
                    pointers,
                    buffers,
                    barriers,
                    sizes,
                    1,
                    BIASED,
                    ACTIVATION,
                    GATED,
                ),
            ),
            (_load_tiles, ((x_desc, weight_desc), buffers, barriers, sizes)),
        ],
        [4, 1],
        [232, 40],
    )


@cache
def _get_shared_layout(rows: int, columns: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], dtype)


def _create_descriptor(
    tensor: Tensor, rows: int, columns: int, dtype: gl.dtype
) -> TensorDescriptor:
    layout = _get_shared_layout(rows, columns, dtype)
    return TensorDescriptor.from_tensor(tensor, [rows, columns], layout)


def run_hopper_matmul(
    op: ScaledMatmul,
    x: Tensor,
    token_scales: Tensor,
    *,
    tile: tuple[int, int],
    stages: int,
) -> tuple[Tensor]:
    (M, K), N, output = x.shape, len(op.weight), op.allocate_output(x)
    block_m, block_n = tile
    tile_count = count_blocks(M, block_m) * count_blocks(N, block_n)
    biased = op.bias is not None  # a partition cannot take None in a tuple
    _hopper_matmul_kernel[(min(tile_count, get_sm_count(x.device)),)](
        _create_descriptor(x, block_m // 2, _BLOCK_K.value, gl.int8),
        _create_descriptor(op.weight, block_n, _BLOCK_K.value, gl.int8),
        _create_descriptor(output, block_m // 2, block_n // 2, gl.bfloat16),
        *(token_scales, op.channel_scales, op.bias if biased else op.channel_scales, M, N, K),
        *(biased, op.activation, op.gated, stages),
        num_warps=4,
        **get_launch_options(x.device),
    )
    return (output,)
