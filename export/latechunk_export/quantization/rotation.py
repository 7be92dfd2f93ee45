"""Block Hadamard rotation (as in QuaRot), which spreads an outlier channel over its block."""

import math

import numpy as np

from latechunk.utils.array_types import FloatArray

_MAX_BLOCK_SIZE = 64


def create_hadamard_matrix(in_features: int) -> FloatArray:
    """Return the orthonormal matrix that rotates each block of a row of `in_features` channels."""
    matrix = np.ones((1, 1))
    while len(matrix) < math.gcd(in_features, _MAX_BLOCK_SIZE):
        matrix = np.kron([[1, 1], [1, -1]], matrix) / math.sqrt(2)
    return matrix.astype(np.float32)


def rotate_and_transpose(rows: FloatArray, hadamard: FloatArray) -> FloatArray:
    """Rotate each block of channels in `rows` by `hadamard`, and return the transpose."""
    blocks = rows.reshape(len(rows), -1, len(hadamard)).transpose(1, 2, 0)
    return np.ascontiguousarray(hadamard @ blocks).reshape(-1, len(rows))
