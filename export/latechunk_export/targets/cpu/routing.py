"""Run the first stages in float for the sequences that contain a short chunk.

`calibration/attention_sinks.py` decides whether a model needs this. A sequence's route depends on
its own length and spans alone, so batch invariance holds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from latechunk_export.checkpoint import Weight
from latechunk_export.graph.builder import GraphBuilder
from latechunk_export.graph.ops import Norm
from latechunk_export.targets.base import Lowering, operator
from latechunk_export.targets.cpu.batch_metadata import BatchMetadata
from latechunk_export.targets.cpu.linear import build_float_matmul
from latechunk_export.targets.cpu.lowering import CpuLowering

_MIN_FLOAT16_MAGNITUDE = 2**-10  # 16 times the smallest normal float16

StageBuilder = Callable[[Lowering], Value]
"""Adds the routed stages to a lowering's graph, and returns their hidden states."""


@dataclass(frozen=True)
class FloatRouting:
    """Which sequences take the float path, and for how many stages."""

    stage_count: int
    """Counted from the embedding."""
    max_chunk_tokens: int
    """A sequence is routed if one of its spans has at most this many tokens."""
    max_sequence_tokens: int
    """Longer sequences are never routed."""

    def format_summary(self) -> str:
        return (
            f"The model has attention sinks inside chunks. Windows of up to "
            f"{self.max_sequence_tokens} tokens with a chunk of at most {self.max_chunk_tokens} "
            f"tokens will run the first {self.stage_count - 1} layers in float."
        )


class _SubBatchLowering(CpuLowering):
    """Adds nodes to the graph of `parent`, for the batch given by `input_ids` and `cu_seqlens`."""

    def __init__(self, parent: CpuLowering, input_ids: Value, cu_seqlens: Value) -> None:
        super().__init__(parent._shared_file)
        self.graph, self.input_ids, self.cu_seqlens = parent.graph, input_ids, cu_seqlens
        self.batch = BatchMetadata(self.graph, input_ids, cu_seqlens)


class _Float16Lowering(_SubBatchLowering):
    """Computes in float32 from float16 weights, which stay memory-mapped until they are used."""

    @operator("embed")
    def embed(self, table: Weight) -> Value:
        rows = self.graph("Gather", self._store_weight(table), self.input_ids)
        return self.graph("Cast", rows, to=ir.DataType.FLOAT)

    @operator("linear")
    def linear(
        self, x: Value, *weights: Weight, norm: Norm | None = None, keep_fp32: bool = False
    ) -> list[Value]:
        g = self.graph
        matrices = [g("Cast", self._store_weight(w), to=ir.DataType.FLOAT) for w in weights]
        # ONNX Runtime computes a node's newest input first. If that were the Cast, it would hold
        # every layer's float32 weights before the first matmul.
        x = self.norm(x, norm) if norm else g("Identity", x)
        return [build_float_matmul(g, x, matrix) for matrix in matrices]

    def _store_weight(self, weight: Weight) -> ir.ExternalTensor:
        """Store `weight` as float16, or as float32 if its values would overflow or be subnormal."""
        max_magnitude = max(np.abs(block).max() for block in weight.iter_row_blocks())
        fits_float16 = _MIN_FLOAT16_MAGNITUDE <= max_magnitude <= np.finfo(np.float16).max
        return self.output_file.get_or_write_float(
            weight, ir.DataType.FLOAT16 if fits_float16 else ir.DataType.FLOAT
        )


def build_routed_stages(
    ops: CpuLowering, routing: FloatRouting, build_int8: StageBuilder, build_float: StageBuilder
) -> Value:
    """Return each token's hidden state, from `build_float` if its sequence is routed."""
    g, batch = ops.graph, ops.batch
    g.scope = "routing/route"
    is_float = _select_sequences(g, batch, ops.chunk_spans, routing)
    is_float_token = g("Gather", is_float, batch.get_token_indices()[0])
    int8_ids = g("Compress", ops.input_ids, g("Not", is_float_token))
    int8_lengths = g("Compress", batch.get_lengths(), g("Not", is_float))
    int8_cu_seqlens = g("CumSum", g("Pad", int8_lengths, [1, 0]), 0)
    float_starts, float_ends = (
        g("Compress", x, is_float) for x in (batch.get_starts(), batch.get_ends())
    )

    def run_int8_sequences(_: Value) -> Value:
        lowering = _SubBatchLowering(ops, int8_ids, int8_cu_seqlens)
        lowering.cost = ops.cost
        with g.isolate_cache():
            return build_int8(lowering)

    def run_float_sequence(iteration: Value) -> Value:
        # One at a time: without prepacked weights, Gemm's summation order depends on the row count.
        index = g("Unsqueeze", iteration, [0])
        start, end = g("Gather", float_starts, index), g("Gather", float_ends, index)
        input_ids, cu_seqlens = (
            g("Slice", ops.input_ids, start, end),
            g("Pad", g("Sub", end, start), [1, 0]),
        )
        with g.isolate_cache():
            return build_float(_Float16Lowering(ops, input_ids, cu_seqlens))

    int8_token_count = g("Size", int8_ids)
    parts = g.append_loop(g("SequenceEmpty"), g("Min", int8_token_count, 1), run_int8_sequences)
    parts = g.append_loop(parts, g("Size", float_starts), run_float_sequence)
    # The parts hold the int8 tokens and then the float tokens, each in batch order.
    float_ranks = g("CumSum", g("Cast", is_float_token, to=ir.DataType.INT64), 0, exclusive=1)
    int8_rows = g("Sub", g("Range", 0, g("Size", ops.input_ids), 1), float_ranks)
    rows = g("Where", is_float_token, g("Add", int8_token_count, float_ranks), int8_rows)
    return g("Gather", g("ConcatFromSequence", parts, axis=0), rows)


def _select_sequences(
    g: GraphBuilder, batch: BatchMetadata, spans: Value, routing: FloatRouting
) -> Value:
    """Return a boolean for each sequence: whether it takes the float path."""
    starts = g("Gather", spans, 0, axis=1)
    span_lengths = g("Sub", g("Gather", spans, 1, axis=1), starts)
    is_short = g(
        "And",
        g("Greater", span_lengths, 0),
        g("LessOrEqual", span_lengths, routing.max_chunk_tokens),
    )
    sequence_indices = g("Gather", batch.get_token_indices()[0], g("Compress", starts, is_short))
    min_span_lengths = g(
        "ScatterElements",
        batch.get_lengths(),
        sequence_indices,
        g("Compress", span_lengths, is_short),
        reduction="min",
    )
    # A span over its whole sequence, such as a query's, includes the sinks wherever they are.
    has_short_chunk = g("Less", min_span_lengths, batch.get_lengths())
    return g(
        "And", has_short_chunk, g("LessOrEqual", batch.get_lengths(), routing.max_sequence_tokens)
    )
