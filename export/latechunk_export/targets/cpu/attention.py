"""Bidirectional attention, full or sliding-window, without a tokens-by-tokens matrix."""

from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from latechunk_export.graph.builder import MICROSOFT_DOMAIN, GraphBuilder
from latechunk_export.graph.ops import Heads
from latechunk_export.targets.cpu.batch_metadata import BatchMetadata, enumerate_groups

_BLOCK_SIZE = 32
_BLOCKS_PER_TILE = 8  # a tile's keys and scores fit in the CPU cache


def build_full_attention(
    g: GraphBuilder, batch: BatchMetadata, q: Value, k: Value, v: Value, heads: Heads
) -> Value:
    """Attend within each sequence of `batch` in turn: `MultiHeadAttention` tiles only unmasked."""
    group_size, kv_dim = heads.num_heads // heads.num_kv_heads, heads.num_kv_heads * heads.head_dim

    def attend(q: Value, k: Value, v: Value) -> Value:
        return g(f"{MICROSOFT_DOMAIN}.MultiHeadAttention", q, k, v, num_heads=heads.num_kv_heads)

    def transpose_heads(x: Value, outer: int, inner: int, output_dim: int) -> Value:
        split = g("Reshape", x, [-1, outer, inner, heads.head_dim])
        return g("Reshape", g("Transpose", split, perm=[0, 2, 1, 3]), [1, -1, output_dim])

    def attend_grouped(q: Value, k: Value, v: Value) -> Value:
        # The query heads that share keys become extra query rows, so keys are not repeated.
        attention_output = attend(transpose_heads(q, heads.num_kv_heads, group_size, kv_dim), k, v)
        return transpose_heads(
            attention_output, group_size, heads.num_kv_heads, group_size * kv_dim
        )

    return batch.map_sequences(attend if group_size == 1 else attend_grouped, q, k, v)


class _WindowIndices(NamedTuple):
    """Gather indices into a matrix with one row per token and head."""

    queries: Value  # [blocks, heads, block]
    keys: Value  # [blocks, heads, block + 2 * sliding_window]
    mask: Value  # [blocks, 1, block, block + 2 * sliding_window]
    tile_starts: Value  # [tiles, 2]: a tile's first block, and its first key
    tile_ends: Value
    output_rows: Value  # [tokens, heads], into the blocks' outputs


def build_sliding_window_attention(
    g: GraphBuilder,
    batch: BatchMetadata,
    q: Value,
    k: Value,
    v: Value,
    heads: Heads,
    sliding_window: int,
) -> Value:
    """Attend from each block of queries to the keys within `sliding_window`, tile by tile."""
    indices = g.get_or_build(
        ("sliding window", heads, sliding_window),
        lambda: _build_window_indices(g, batch, heads, sliding_window),
    )
    q, k, v = (g("Reshape", x, [-1, heads.head_dim]) for x in (q, k, v))

    def attend(tile: Value) -> Value:
        start, end = g("Gather", indices.tile_starts, tile), g("Gather", indices.tile_ends, tile)
        queries = g("Slice", indices.queries, start, g("Max", end, [0, _BLOCK_SIZE]), [0, 2])
        keys = g("Slice", indices.keys, start, end, [0, 2])
        mask = g("Slice", indices.mask, start, end, [0, 3])
        return g(
            "Attention", g("Gather", q, queries), g("Gather", k, keys), g("Gather", v, keys), mask
        )

    tile_count = g.get_or_build(
        "tile count", lambda: g("Squeeze", g("Shape", indices.tile_starts, end=1))
    )
    attention_output = g("Reshape", g.concat_loop(tile_count, attend), [-1, heads.head_dim])
    return g("Flatten", g("Gather", attention_output, indices.output_rows))


def _build_window_indices(
    g: GraphBuilder, batch: BatchMetadata, heads: Heads, sliding_window: int
) -> _WindowIndices:
    """Index blocks and tiles from their sequence's start, which keeps batch invariance."""
    key_count, lengths = _BLOCK_SIZE + 2 * sliding_window, batch.get_lengths()
    block_counts = _ceil_divide(g, lengths, _BLOCK_SIZE)
    first_blocks = g("CumSum", block_counts, 0, exclusive=1)
    sequence_indices, block_indices = enumerate_groups(g, block_counts)

    def gather_per_block(values: Value) -> Value:
        return g("Reshape", g("Gather", values, sequence_indices), [-1, 1, 1])

    sequence_start = gather_per_block(batch.get_starts())
    sequence_end = gather_per_block(batch.get_ends())
    block_start = g(
        "Add", sequence_start, g("Reshape", g("Mul", block_indices, _BLOCK_SIZE), [-1, 1, 1])
    )
    # Rows past a sequence's end repeat its last token, and their results are never read.
    queries = g("Min", g("Add", block_start, np.arange(_BLOCK_SIZE)), g("Sub", sequence_end, 1))
    first_key = g(
        "Max",
        g("Min", g("Sub", block_start, sliding_window), g("Sub", sequence_end, key_count)),
        sequence_start,
    )
    keys = g("Add", first_key, np.arange(key_count))
    distance = g("Abs", g("Sub", g("Unsqueeze", queries, [3]), g("Unsqueeze", keys, [2])))
    mask = g("Where", g("Greater", distance, sliding_window), -1e30, 0.0)

    # A sequence can have fewer than `key_count` keys, and its tile reads only those.
    tile_sequences, tile_indices = enumerate_groups(
        g, _ceil_divide(g, block_counts, _BLOCKS_PER_TILE)
    )
    start = g(
        "Add", g("Gather", first_blocks, tile_sequences), g("Mul", tile_indices, _BLOCKS_PER_TILE)
    )
    end_block = g("Gather", g("Add", first_blocks, block_counts), tile_sequences)
    stop = g("Min", g("Add", start, _BLOCKS_PER_TILE), end_block)

    def stack_columns(left: Value, right: Value) -> Value:
        return g("Concat", g("Unsqueeze", left, [1]), g("Unsqueeze", right, [1]), axis=1)

    def expand_to_heads(tokens: Value, num_heads: int) -> Value:
        return g("Add", g("Mul", tokens, num_heads), np.arange(num_heads)[:, None])

    sequence, position = batch.get_token_indices()
    block = g("Add", g("Gather", first_blocks, sequence), g("Div", position, _BLOCK_SIZE))
    row = g("Add", g("Mul", block, heads.num_heads * _BLOCK_SIZE), g("Mod", position, _BLOCK_SIZE))
    return _WindowIndices(
        expand_to_heads(queries, heads.num_heads),
        expand_to_heads(keys, heads.num_kv_heads),
        mask,
        tile_starts=stack_columns(start, g("Mul", start, 0)),
        tile_ends=stack_columns(stop, g("Gather", lengths, tile_sequences)),
        output_rows=g("Add", g("Unsqueeze", row, [1]), np.arange(heads.num_heads) * _BLOCK_SIZE),
    )


def _ceil_divide(g: GraphBuilder, values: Value, divisor: int) -> Value:
    return g("Div", g("Add", values, divisor - 1), divisor)
