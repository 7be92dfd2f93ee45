"""Matmuls in fp32, or with int8 weights and activations."""

import numpy as np
from onnx_ir import Value

from latechunk.utils.array_types import FloatArray
from latechunk_export.graph.builder import MICROSOFT_DOMAIN, GraphBuilder, Operand
from latechunk_export.quantization.rotation import create_hadamard_matrix

_ZERO_POINT = np.uint8(128)  # x86 has a fast uint8 * int8 multiply, but no int8 * int8


def build_float_matmul(g: GraphBuilder, x: Value, weight: Operand) -> Value:
    return g("Gemm", x, weight, transB=1)


def quantize_tokens(g: GraphBuilder, smoothed: Value, in_features: int) -> tuple[Value, Value]:
    """Rotate and quantize `smoothed`. Return the uint8 values and a column of per-token scales."""
    rotation = create_hadamard_matrix(in_features)
    blocks = g("MatMul", g("Reshape", smoothed, [-1, len(rotation)]), rotation)
    rotated = g("Reshape", blocks, [-1, in_features])
    scale = g("Mul", g("ReduceMax", g("Abs", rotated), [1]), 1 / 127)
    # All values in one scope have the same row count: the batch's or a tile's.
    zero_points = g.get_or_build_local(
        "zero points", lambda: g("Expand", _ZERO_POINT, g("Shape", scale))
    )
    # One block per row is the only form of per-token quantization that uses all threads.
    return g("QuantizeLinear", rotated, scale, zero_points, axis=1, block_size=in_features), scale


def build_int8_matmul(
    g: GraphBuilder, quantized: Value, matrix: Operand, scales: FloatArray
) -> Value:
    """Multiply `quantized` by `matrix`, and apply the per-channel `scales`.

    The caller applies the per-token scales: the kernel accepts them, but then rounds a batch of one
    token differently.
    """
    return g(
        f"{MICROSOFT_DOMAIN}.MatMulIntegerToFloat", quantized, matrix, 1.0, scales, _ZERO_POINT
    )
