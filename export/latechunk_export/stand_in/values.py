"""Random values for each kind of tensor, scaled so that every module affects the output."""

import math
import re
import zlib
from collections.abc import Iterator

import numpy as np

from latechunk.utils.array_types import FloatArray
from latechunk_export.checkpoint import Shape

_ROW_BLOCK_ELEMENTS = 1 << 22
_FP16_OVERFLOW_SCALE = 2.0**17
_PAIR_PERIOD = 16  # channels between outlier pairs; every row block starts at a multiple of it
_PAIR_SCALE = 512

_EMBEDDING = re.compile(r"embed_tokens|tok_embeddings")
_WRITES_RESIDUAL = re.compile(r"embed_tokens|embeddings\.norm|(o|out|down)_proj|\.Wo\.")
_DELTANET_CHANNEL_ROWS = re.compile(r"linear_attn\.(in_proj_qkv|in_proj_z|conv1d|norm)\.")
_ZERO_CENTERED_NORM = re.compile(r"language_model\..*(?<!linear_attn\.)norm\.weight")


def generate_tensor_blocks(
    name: str, shape: Shape, seed: int, outliers: bool, deltanet_outliers: bool
) -> Iterator[FloatArray]:
    """Yield the tensor `name` of `shape` in row blocks, which do not depend on the model's depth.

    `seed`, `outliers` and `deltanet_outliers` are as in `write_stand_in`.
    """
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    block_rows = _PAIR_PERIOD * max(_ROW_BLOCK_ELEMENTS // _PAIR_PERIOD // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], block_rows):
        values = rng.standard_normal((min(block_rows, shape[0] - start), *shape[1:]), np.float32)
        if name.endswith("A_log"):
            values -= 1
        elif name.endswith("dt_bias"):
            values -= 2
        elif len(shape) == 1:
            values /= 5
            values += 0 if _ZERO_CENTERED_NORM.fullmatch(name) or name.endswith(".bias") else 1
        elif not _EMBEDDING.search(name):
            values /= math.sqrt(shape[-1])
        if outliers:
            _add_fp16_outliers(name, values, start)
        if deltanet_outliers:
            _add_deltanet_outliers(name, values)
        yield values


def _add_fp16_outliers(name: str, values: FloatArray, first_row: int) -> None:
    """Scale activations beyond the float16 range, so that the next norm or matmul undoes it."""
    if _WRITES_RESIDUAL.search(name):
        values *= _FP16_OVERFLOW_SCALE
    if _EMBEDDING.search(name):
        values[:, 5::61] *= 8
    if "up_proj" in name:
        values[-first_row % 61 :: 61] *= _FP16_OVERFLOW_SCALE
    if "down_proj" in name:
        values[:, ::61] /= _FP16_OVERFLOW_SCALE


def _add_deltanet_outliers(name: str, values: FloatArray) -> None:
    """Make pairs of equal, large channels that `out_proj` subtracts from each other.

    They cancel in float and in bfloat16, but they set the int8 scales. Smoothing would undo an
    outlier channel that is merely offset by a small weight.
    """
    first, second = slice(0, -1, _PAIR_PERIOD), slice(1, None, _PAIR_PERIOD)
    if "linear_attn.norm." in name:
        values[first] *= _PAIR_SCALE
    if _DELTANET_CHANNEL_ROWS.search(name):
        values[second] = values[first]
    if "linear_attn.out_proj." in name:
        values[:, second] = -values[:, first]
