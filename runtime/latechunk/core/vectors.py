"""Convert graph outputs to the requested dtype, and compare vectors."""

from typing import Literal

import numpy as np

from latechunk.core.literals import Dtype
from latechunk.utils.array_types import Array, FloatArray

Head = Literal["tanh", "linear"]
"""`tanh`: the model's vector is `round(127 tanh(y))`. `linear`: it is `y` itself."""


def apply_head(pooled: FloatArray, head: Head) -> Array:
    """Apply `head` to `pooled` values that were averaged outside the graph."""
    return np.rint(127 * np.tanh(pooled)).astype(np.int8) if head == "tanh" else pooled


def convert_vectors(vectors: Array, dtype: Dtype) -> Array:
    """Convert the model's native `vectors`, already truncated, to `dtype`. Zero rows stay zero."""
    if dtype == "binary":
        return np.packbits(vectors > 0, axis=1)
    if dtype == "float32":
        return normalize_vectors(vectors)
    if vectors.dtype == np.int8:
        return vectors.copy()
    max_abs = np.abs(vectors).max(axis=1, keepdims=True)
    return np.asarray(np.rint(vectors / np.maximum(max_abs, np.float32(1e-12)) * 127), np.int8)


def create_empty_vectors(dimensions: int, dtype: Dtype) -> Array:
    """Return an array of zero rows, as `convert_vectors` gives for `dimensions` and `dtype`."""
    return convert_vectors(np.empty((0, dimensions), np.float32), dtype)


def normalize_vectors(vectors: Array) -> FloatArray:
    """L2-normalize the rows of `vectors` in float32. Zero rows stay zero."""
    normalized = vectors.astype(np.float32)
    normalized /= np.maximum(np.linalg.norm(normalized, axis=1, keepdims=True), np.float32(1e-12))
    return normalized


def compute_cosines(left: Array, right: Array) -> Array:
    """Return the row-wise cosines of `left` and `right` in float64. Two zero rows give 1."""
    left, right = left.astype(np.float64), right.astype(np.float64)
    norm_products = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    cosines = (left * right).sum(axis=1) / np.maximum(norm_products, 1e-300)
    result: Array = np.where((left == right).all(axis=1), 1.0, cosines)
    return result
