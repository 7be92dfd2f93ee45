"""Index tensors that a graph derives from its packed inputs."""

from collections.abc import Callable

import numpy as np
from onnx_ir import Value

from latechunk_export.graph.builder import GraphBuilder


class BatchMetadata:
    def __init__(self, graph: GraphBuilder, input_ids: Value, cu_seqlens: Value) -> None:
        self._g = graph
        self.input_ids, self.cu_seqlens = input_ids, cu_seqlens

    def get_starts(self) -> Value:
        return self._g.get_or_build("starts", lambda: self._g("Slice", self.cu_seqlens, [0], [-1]))

    def get_ends(self) -> Value:
        return self._g.get_or_build("ends", lambda: self._g("Slice", self.cu_seqlens, [1], [2**62]))

    def get_lengths(self) -> Value:
        return self._g.get_or_build(
            "lengths", lambda: self._g("Sub", self.get_ends(), self.get_starts())
        )

    def get_token_indices(self) -> tuple[Value, Value]:
        """Return each token's sequence index, and its position in that sequence."""
        return self._g.get_or_build("tokens", lambda: enumerate_groups(self._g, self.get_lengths()))

    def get_lagged_indices(self, lag: int) -> Value:
        """Return the index `lag` tokens before each token, or -1 before its sequence's start."""
        g = self._g

        def build_indices() -> Value:
            rows = g("Range", -lag, g("Sub", g("Size", self.input_ids), lag), 1)
            return g("Where", g("Less", self.get_token_indices()[1], lag), -1, rows)

        return g.get_or_build(("lagged", lag), build_indices)

    def map_sequences(self, kernel: Callable[..., Value], *values: Value) -> Value:
        """Apply `kernel` to `values` per sequence. It takes and returns `[1, tokens, channels]`."""
        g, starts, ends = self._g, self.get_starts(), self.get_ends()
        batched = [g("Unsqueeze", value, [0]) for value in values]

        def build_body(iteration: Value) -> Value:
            index = g("Unsqueeze", iteration, [0])
            start, end = g("Gather", starts, index), g("Gather", ends, index)
            return kernel(*(g("Slice", value, start, end, [1]) for value in batched))

        sequence_count = g.get_or_build("sequences", lambda: g("Size", starts))
        return g("Squeeze", g.concat_loop(sequence_count, build_body, axis=1), [0])


def enumerate_groups(g: GraphBuilder, sizes: Value) -> tuple[Value, Value]:
    """Return each item's group index and index within the group, for positive group `sizes`."""
    group_starts = g("CumSum", sizes, 0, exclusive=1)
    items = g("Range", 0, g("ReduceSum", sizes, keepdims=0), 1)
    ones = g("Expand", np.int64(1), g("Shape", sizes))
    start_flags = g("ScatterElements", g("Mul", items, 0), group_starts, ones)
    groups = g("Sub", g("CumSum", start_flags, 0), 1)
    return groups, g("Sub", items, g("Gather", group_starts, groups))
