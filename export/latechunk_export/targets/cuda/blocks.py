"""Sliding-window attention and pooling, on fixed-size blocks of the packed tokens.

Every shape depends only on the token count, so the host never synchronizes with the device.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from latechunk_export.graph.builder import GraphBuilder

_BLOCK_SIZE = 128
_MASK_VALUE = -60_000  # representable in float16


def build_sliding_window_attention(
    g: GraphBuilder,
    sequence_indices: Value,
    qkv: list[Value],
    *,
    num_heads: int,
    sliding_window: int,
    dtype: ir.DataType,
) -> Value:
    """Attend from each block of queries to the keys within `sliding_window`.

    `sequence_indices` has each token's sequence, and `dtype` is that of `qkv`.
    """
    rows, keys, mask = g.get_or_build(
        ("sliding window", sliding_window),
        lambda: _build_window_indices(g, sequence_indices, sliding_window, dtype),
    )
    q, k, v = (g("Gather", x, index) for x, index in zip(qkv, (rows, keys, keys), strict=True))
    attention_output = g("Attention", q, k, v, mask, q_num_heads=num_heads, kv_num_heads=num_heads)
    return g("Slice", g("Flatten", attention_output, axis=2), [0], g("Shape", sequence_indices))


def build_mean_pooling(g: GraphBuilder, x: Value, chunk_spans: Value) -> Value:
    """Mean-pool `x` over `chunk_spans` by prefix sums: a chunks-by-tokens matrix is quadratic.

    The sums restart in each block and are carried across blocks in fp64, so they lose no precision.
    """
    rows = _clamp_indices(g, _build_block_indices(g, x, extra_rows=1), x)
    blocks = g("Gather", x, rows)
    lower_triangle = np.tri(_BLOCK_SIZE, k=-1, dtype=np.float32)
    local_prefix_sums = g("Flatten", g("MatMul", lower_triangle, blocks), axis=2)
    block_sums = g("MatMul", np.ones((1, _BLOCK_SIZE), np.float32), blocks)
    block_prefix_sums = g(
        "CumSum", g("Cast", g("Flatten", block_sums), to=ir.DataType.DOUBLE), 0, exclusive=1
    )
    starts, ends = (g("Gather", chunk_spans, column, axis=1) for column in (0, 1))
    block_differences = g(
        "Sub",
        *(
            g("Gather", block_prefix_sums, g("Div", boundary, _BLOCK_SIZE))
            for boundary in (ends, starts)
        ),
    )
    local_differences = g(
        "Sub", g("Gather", local_prefix_sums, ends), g("Gather", local_prefix_sums, starts)
    )
    token_counts = g("Max", g("Cast", g("Sub", ends, starts), to=ir.DataType.FLOAT), 1.0)
    sums = g("Add", g("Cast", block_differences, to=ir.DataType.FLOAT), local_differences)
    return g("Div", sums, g("Unsqueeze", token_counts, [1]))


def _build_window_indices(
    g: GraphBuilder, sequence_indices: Value, sliding_window: int, dtype: ir.DataType
) -> list[Value]:
    """Return each block's query indices and key indices, and their attention mask."""
    margin = -(-sliding_window // 8) * 8  # the fused kernel requires aligned mask rows
    offsets = np.arange(-margin, _BLOCK_SIZE + margin)
    rows = _build_block_indices(g, sequence_indices, extra_rows=0)
    unclamped_keys = g("Add", g("Gather", rows, [0], axis=1), offsets)
    rows = _clamp_indices(g, rows, sequence_indices)
    keys = _clamp_indices(g, unclamped_keys, sequence_indices)
    key_sequences = g(
        "Where", g("Equal", keys, unclamped_keys), g("Gather", sequence_indices, keys), -1
    )
    is_same_sequence = g(
        "Equal",
        g("Unsqueeze", g("Gather", sequence_indices, rows), [1, 3]),
        g("Unsqueeze", key_sequences, [1, 2]),
    )
    is_in_window = np.abs(np.arange(_BLOCK_SIZE)[:, None] - offsets) <= sliding_window
    window_mask = np.where(is_in_window, 0, _MASK_VALUE).astype(dtype.numpy())
    return [
        rows,
        keys,
        g("Where", is_same_sequence, window_mask, np.array(_MASK_VALUE, dtype.numpy())),
    ]


def _build_block_indices(g: GraphBuilder, x: Value, extra_rows: int) -> Value:
    """Return row indices of shape `[blocks, block_size]` that cover `x` and `extra_rows` more."""
    end = g("Add", g("Squeeze", g("Shape", x, end=1)), extra_rows)
    return g("Add", g("Unsqueeze", g("Range", 0, end, _BLOCK_SIZE), [1]), np.arange(_BLOCK_SIZE))


def _clamp_indices(g: GraphBuilder, rows: Value, x: Value) -> Value:
    return g("Max", g("Min", rows, g("Sub", g("Shape", x, end=1), 1)), 0)
