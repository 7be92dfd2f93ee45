"""GPTQ: round weights with error compensation, from a block-diagonal input Hessian."""

import math

import numpy as np

from latechunk.utils.array_types import FloatArray

_HESSIAN_BLOCK_SIZE = 2048  # channels that compensate each other's errors; bounds time and memory
_UPDATE_BLOCK_SIZE = 64
_DAMPING = 0.03
_POOLED_TOKENS = 16
_POOLED_WEIGHT = 4

MAX_PAIR_SUM = 128
"""Without VNNI, x86 sums each pair of `uint8 * int8` products in 16 bits, with saturation. Two
adjacent weights whose sum is within this bound cannot saturate on any input."""


class HessianAccumulator:
    """Accumulates `x.T @ x` over the inputs of a linear layer, in diagonal blocks.

    Without `use_gptq` only the diagonal is accumulated, and weights are rounded to nearest.
    """

    def __init__(self, in_features: int, *, use_gptq: bool = True) -> None:
        starts = range(0, in_features, _HESSIAN_BLOCK_SIZE) if use_gptq else ()
        self.channel_slices = [slice(start, start + _HESSIAN_BLOCK_SIZE) for start in starts]
        self.input_squares = np.zeros(in_features, np.float32)
        self.blocks = [
            np.zeros((len(self.input_squares[channels]),) * 2, np.float32)
            for channels in self.channel_slices
        ]

    def add_batch(self, x: FloatArray) -> None:
        """Accumulate the activations `x` of one sequence, as `[tokens, in_features]`."""
        self.input_squares += np.einsum("tc,tc->c", x, x)
        # An error that adjacent tokens share survives pooling, so it has a higher weight.
        token_count = len(x) - len(x) % _POOLED_TOKENS
        pooled = x[:token_count].reshape(-1, _POOLED_TOKENS, x.shape[1]).mean(axis=1)
        rows = np.concatenate([x, pooled * math.sqrt(_POOLED_WEIGHT * _POOLED_TOKENS)])
        for channels, block in zip(self.channel_slices, self.blocks, strict=True):
            block += rows[:, channels].T @ rows[:, channels]


def round_with_gptq(weight: FloatArray, hessian: FloatArray) -> None:
    """Round `weight` in place, compensating each input channel for the errors before it.

    `weight` is `[in_features, out_features]`, divided by its scales. With `hessian = L @ L.T` the
    layer's squared error is `|L.T @ error|^2`. From the last channel to the first, each term of
    that sum depends on only one new rounding.
    """
    damped = hessian.astype(np.float64)
    damped[np.diag_indices_from(damped)] += _DAMPING * damped.diagonal().mean() + 1e-30
    lower = np.linalg.cholesky(damped)
    compensation = (lower / lower.diagonal()).T.astype(np.float32, order="C")
    errors = np.empty_like(weight)
    for start in reversed(range(0, len(weight), _UPDATE_BLOCK_SIZE)):
        stop = min(start + _UPDATE_BLOCK_SIZE, len(weight))
        targets = weight[start:stop] + compensation[start:stop, stop:] @ errors[stop:]
        for row in reversed(range(start, stop)):
            correction = compensation[row, row + 1 : stop] @ errors[row + 1 : stop]
            quantized = np.rint(targets[row - start] + correction).clip(-127, 127)
            if row % 2 == 0 and row + 1 < len(weight):
                adjacent = weight[row + 1]
                quantized = quantized.clip(-MAX_PAIR_SUM - adjacent, MAX_PAIR_SUM - adjacent)
            errors[row] = weight[row] - quantized
            weight[row] = quantized
