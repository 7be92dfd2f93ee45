"""The int8 recipe for every target: SmoothQuant, a Hadamard rotation, then GPTQ.

A linear layer `x @ W.T` becomes `round(rotate(x / s)) @ round(rotate(W * s)).T`, with one scale per
token and one per output channel. The smoothing `s` migrates outlier channels into the weights, and
the rotation spreads the remainder over adjacent channels. `docs/architecture.md` has the evidence.
"""

import math
from collections.abc import Iterator

import numpy as np

from latechunk.utils.array_types import Array, FloatArray
from latechunk_export.quantization.gptq import MAX_PAIR_SUM, HessianAccumulator, round_with_gptq
from latechunk_export.quantization.rotation import create_hadamard_matrix, rotate_and_transpose
from latechunk_export.quantization.smoothing import compute_smoothing

_TABLE_GROUP_SIZE = 64
_TILE_ROWS = 64  # output channels per step, so that the intermediate arrays stay in cache


def quantize_linear(
    weight: FloatArray, hessian: HessianAccumulator
) -> tuple[FloatArray, Array, FloatArray]:
    """Quantize `weight`, given as `[out_features, in_features]`, for the inputs in `hessian`.

    Returns the smoothing factors, the int8 matrix as `[in_features, out_features]`, and one scale
    per output channel.
    """
    hadamard = create_hadamard_matrix(weight.shape[1])
    smoothing = compute_smoothing(weight, hessian.input_squares)
    values = np.empty(weight.shape[::-1], np.float32 if hessian.blocks else np.int8)
    scales = np.empty(len(weight), np.float32)
    for start in range(0, len(weight), _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        tile = rotate_and_transpose(weight[rows] * smoothing, hadamard)
        pair_sums = tile[0:-1:2] + tile[1::2]
        scales[rows] = np.maximum(
            _compute_abs_max(tile, 0) / 127, _compute_abs_max(pair_sums, 0) / (MAX_PAIR_SUM - 1)
        )
        tile /= scales[rows]
        values[:, rows] = tile if hessian.blocks else np.rint(tile, out=tile)
    for channels, block in zip(hessian.channel_slices, hessian.blocks, strict=True):
        smoothed = block / smoothing[channels] / smoothing[channels, None]
        rotated = rotate_and_transpose(rotate_and_transpose(smoothed, hadamard), hadamard)
        round_with_gptq(values[channels], rotated)
    return smoothing, values.astype(np.int8, copy=False), scales


def quantize_table(row_blocks: Iterator[FloatArray]) -> Iterator[tuple[Array, FloatArray]]:
    """Yield an embedding table's `row_blocks` as int8 groups, with one scale per group."""
    for rows in row_blocks:
        groups = rows.reshape(len(rows), -1, math.gcd(rows.shape[1], _TABLE_GROUP_SIZE))
        scales = _compute_abs_max(groups, 2)[..., None] / 127
        yield np.rint(groups / scales).astype(np.int8), scales


def _compute_abs_max(values: FloatArray, axis: int) -> FloatArray:
    return np.asarray(np.abs(values).max(axis, initial=1e-30), np.float32)
