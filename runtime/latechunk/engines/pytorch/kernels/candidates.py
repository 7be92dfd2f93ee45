"""Which kernels and tile sizes are worth timing for an operator, a row count and a GPU."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import triton

from latechunk.engines.pytorch import operators as ops
from latechunk.engines.pytorch.kernels import libraries
from latechunk.engines.pytorch.kernels.attention import run_attention
from latechunk.engines.pytorch.kernels.convolution import MAX_TAP_COUNT, run_convolution
from latechunk.engines.pytorch.kernels.delta_gates import run_delta_gates
from latechunk.engines.pytorch.kernels.delta_rule import run_delta_rule
from latechunk.engines.pytorch.kernels.matmul import run_matmul, run_persistent_matmul
from latechunk.engines.pytorch.kernels.rope import run_rope
from latechunk.engines.pytorch.kernels.rowwise import run_rowwise
from latechunk.engines.pytorch.size_classes import MAX_GRAPH_ROWS

GLUON_TRITON_VERSIONS: tuple[str, ...] = ()
"""The Gluon kernel cannot be interpreted, and a fault in its barriers would hang the GPU. So it is
a candidate only under the Triton releases with which `tests/gpu` has passed on an sm_90 GPU."""

GLUON_VARIABLE = "LATECHUNK_GLUON"
"""Set to 1, it makes the Gluon kernel a candidate under any release, so that it can be tested."""


@dataclass(frozen=True)
class Kernel:
    name: str
    run: Callable[..., ops.Outputs]
    """Takes the operator, and then its inputs."""
    is_library: bool = False


def list_kernels(
    op: ops.Operator, inputs: list[Any], row_count: int, capability: tuple[int, int]
) -> list[Kernel]:
    major = capability[0]
    match op:
        case ops.ScaledMatmul():
            return _list_matmul_kernels(op, row_count, major)
        case ops.Rowwise():
            return _list_rowwise_kernels(op, inputs[0].shape[1], row_count, major)
        case ops.Attention():
            return _list_attention_kernels(op, row_count, major)
        case ops.GatedDeltaRule():
            return _list_delta_rule_kernels(row_count, major)
        case ops.CausalConvolution():
            if len(op.taps[0]) > MAX_TAP_COUNT:
                return []
            return [_configure(run_convolution, block_rows=min(32, max(1, row_count // 64)))]
        case ops.NormRope():
            return [_configure(run_rope, tile_size=size) for size in (1024, 2048)]
        case ops.DeltaGates():
            tile = (16, 16, 128) if row_count <= 512 else (64, 64, 32)
            return [_configure(run_delta_gates, tile=tile, warps=4, stages=4)]
    return []


def is_gluon_enabled() -> bool:
    release = ".".join(triton.__version__.split(".")[:2])
    return release in GLUON_TRITON_VERSIONS or os.environ.get(GLUON_VARIABLE) == "1"


def _configure(run: Callable[..., ops.Outputs], **options: Any) -> Kernel:
    settings = " ".join(f"{name}={value}".replace(", ", "x") for name, value in options.items())
    return Kernel(f"{run.__name__.removeprefix('run_')} {settings}", partial(run, **options))


def _list_matmul_kernels(op: ops.ScaledMatmul, row_count: int, major: int) -> list[Kernel]:
    tiles: list[tuple[tuple[int, int, int], int, int]]
    if row_count <= 32:
        tiles = [((max(16, row_count), 32, 256), 4, 6), ((max(16, row_count), 64, 256), 4, 4)]
    elif row_count <= 256:
        tiles = [((64, 32, 256), 4, 4), ((64, 64, 128), 4, 6), ((128, 128, 128), 8, 3)]
    else:
        tiles = [((64, 64, 128), 4, 6), ((128, 128, 128), 8, 3)]
    if row_count > 512 and major == 8 and op.bias is None:
        tiles.append(((128, 256, 64), 8, 3))
    kernels = [_configure(run_matmul, tile=t, warps=w, stages=s) for t, w, s in tiles]
    if row_count >= 128 and major >= 9 and all(size % 16 == 0 for size in op.weight.shape):
        block_n = 256 if major == 9 and op.bias is None else 128  # a wider bias would spill
        kernels.append(
            _configure(run_persistent_matmul, tile=(128, block_n, 128), warps=8, stages=4)
        )
        if major == 9 and is_gluon_enabled():
            from latechunk.engines.pytorch.kernels.matmul_hopper import run_hopper_matmul

            kernels.append(_configure(run_hopper_matmul, tile=(128, block_n), stages=4))
    return kernels


def _list_rowwise_kernels(op: ops.Rowwise, width: int, row_count: int, major: int) -> list[Kernel]:
    norm_size = len(op.norm.weight) if op.norm else width
    if norm_size != width and norm_size & (norm_size - 1):
        return []
    kernels = [_configure(run_rowwise, elements_per_thread=count) for count in (16, 32)]
    if row_count > MAX_GRAPH_ROWS and major == 9:
        kernels.append(_configure(run_rowwise, elements_per_thread=32, programs_per_sm=2, stages=3))
    return kernels


def _list_attention_kernels(op: ops.Attention, row_count: int, major: int) -> list[Kernel]:
    kernels = []
    if op.head_dim <= 128:
        kernels.append(_configure(run_attention, tile=(64, 64), warps=4, stages=2))
    elif major in (0, 9) and row_count <= MAX_GRAPH_ROWS:  # other GPUs would spill its accumulator
        kernels.append(_configure(run_attention, tile=(64, 32), warps=4, stages=2))
    if major >= 8:
        kernels.append(Kernel("FlashAttention 2", libraries.run_flash_attention_2, is_library=True))
    if major in (8, 9) and op.sliding_window is None and find_spec("fa3_fwd"):
        kernels.append(Kernel("FlashAttention 3", libraries.run_flash_attention_3, is_library=True))
    if major >= 10 and row_count > MAX_GRAPH_ROWS and find_spec("flash_attn"):
        kernels.append(Kernel("FlashAttention 4", libraries.run_flash_attention_4, is_library=True))
    return kernels


def _list_delta_rule_kernels(row_count: int, major: int) -> list[Kernel]:
    kernels = [_configure(run_delta_rule, block_v=32, warps=8, stages=2, prepare_warps=8)]
    if major == 9:
        kernels = [
            _configure(run_delta_rule, block_v=64, warps=4, stages=2),
            _configure(run_delta_rule, block_v=64, warps=4, stages=3, split_solve=True),
        ]
    if major >= 8 and row_count > MAX_GRAPH_ROWS and find_spec("fla"):
        kernels.append(Kernel("fla-core", libraries.run_fla_delta_rule, is_library=True))
    return kernels
