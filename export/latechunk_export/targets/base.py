"""The base classes of all lowerings."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import ClassVar, Concatenate

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from latechunk.core.batch import CHUNK_SPANS, INPUT_IDS, SEQUENCE_OFFSETS
from latechunk.core.vectors import Head
from latechunk.utils.array_types import FloatArray
from latechunk_export.checkpoint import Weight
from latechunk_export.graph.builder import GraphBuilder
from latechunk_export.graph.ops import Activation, Norm, Operators
from latechunk_export.graph.rope import RopeConfig
from latechunk_export.quantization.external_data import Int8Matrix, WeightFile

GPU_DTYPE = ir.DataType.BFLOAT16
"""Not float16: the 9B's activations have not been shown to stay within its range."""


def operator[L: Lowering, **P, R](
    scope: str,
) -> Callable[[Callable[Concatenate[L, P], R]], Callable[Concatenate[L, P], R]]:
    """Put `scope` into the ONNX name of each node that the decorated method adds."""

    def decorate(method: Callable[Concatenate[L, P], R]) -> Callable[Concatenate[L, P], R]:
        @wraps(method)
        def run_in_scope(self: L, /, *args: P.args, **kwargs: P.kwargs) -> R:
            outer_scope, self.graph.scope = self.graph.scope, f"{self.graph.scope}/{scope}"
            result = method(self, *args, **kwargs)
            self.graph.scope = outer_scope
            return result

        return run_in_scope

    return decorate


class Lowering(Operators):
    """Lowers the coarse operators into one ONNX graph.

    Args:
        shared_file: Stores the tensors that all stages share, such as RoPE tables.
        keep_fp32: The bundle's precision is `float`, so no value may be cast to 16 bits.
    """

    max_tokens: ClassVar[int] = sys.maxsize
    """The maximum token count of one forward pass."""

    weights: WeightFile
    """The calibrated weights of the stage that is being built."""
    output_file: WeightFile
    """Receives that stage's tensors, in the target's layout."""

    def __init__(self, shared_file: WeightFile, *, keep_fp32: bool = False) -> None:
        self.graph = g = GraphBuilder()
        self.input_ids = g.add_input(INPUT_IDS, ir.DataType.INT64, ["tokens"])
        self.cu_seqlens = g.add_input(SEQUENCE_OFFSETS, ir.DataType.INT64, ["sequences_plus_one"])
        self.chunk_spans = g.add_input(CHUNK_SPANS, ir.DataType.INT64, ["chunks", 2])
        self._compute_dtype = ir.DataType.FLOAT if keep_fp32 else GPU_DTYPE
        self._shared_file = shared_file

    @operator("embed")
    def embed(self, table: Weight) -> Value:
        g = self.graph
        if not self.weights.int8:
            return g("Gather", self.output_file.get_or_write_float(table), self.input_ids)
        values, scales = (
            g("Gather", tensor, self.input_ids)
            for tensor in self.output_file.get_or_write_int8_table(table)
        )
        return g("Flatten", g("Mul", g("Cast", values, to=ir.DataType.FLOAT), scales))

    @operator("head")
    def head(self, pooled: Value, head: Head) -> Value:
        g = self.graph
        if head == "tanh":
            bounded = g("Tanh", pooled)
        else:
            # ReduceMax needs cuDNN.
            abs_max, _ = g.add_node("TopK", g("Abs", pooled), [1], output_count=2)
            bounded = g("Div", pooled, g("Max", abs_max, 1e-12))
        return g("Cast", g("Round", g("Mul", bounded, 127.0)), to=ir.DataType.INT8)

    def _build_unfused_mlp(
        self, x: Value, norm: Norm, gate: Weight, up: Weight, down: Weight, activation: Activation
    ) -> Value:
        gates, ups = self.linear(x, gate, up, norm=norm)
        return self.linear(self.gate(ups, gates, activation), down)[0]

    def _get_int8_matrices(self, weights: Sequence[Weight]) -> list[Int8Matrix]:
        return [self.weights.matrices[weight.name] for weight in weights]

    def _get_mlp_matrices(self, gate: Weight, up: Weight, down: Weight) -> list[Int8Matrix]:
        """Fold the smoothing of `down` into the scales of `up`: the gating is linear in `up`."""
        gate_proj, up_proj, down_proj = self._get_int8_matrices([gate, up, down])
        return [gate_proj, replace(up_proj, scales=up_proj.scales / down_proj.smoothing), down_proj]

    def _apply_smoothing(self, x: Value, norm: Norm | None, matrix: Int8Matrix) -> Value:
        if norm is None:
            return self._scale_channels(x, 1 / matrix.smoothing)
        return self.norm(x, replace(norm, weight=norm.weight / matrix.smoothing))

    def _scale_channels(self, x: Value, factors: FloatArray) -> Value:
        return self.graph("Mul", x, factors)

    def _apply_norm(self, x: Value, norm: Norm, num_heads: int) -> Value:
        g, size = self.graph, len(norm.weight)
        op = {"layer": "LayerNormalization", "rms": "RMSNormalization"}[norm.kind]
        if num_heads == 1:
            return g(op, x, norm.weight, epsilon=norm.epsilon)
        normed = g(op, g("Reshape", x, [-1, size]), norm.weight, epsilon=norm.epsilon)
        return g("Reshape", normed, [-1, num_heads * size])

    def _get_rope_tables(self, rope: RopeConfig) -> list[Value]:
        def get_table(function: np.ufunc) -> Value:
            name = f"rotary.{function.__name__}.{rope.name}"
            return self.graph.to_value(
                self._shared_file.get_or_write_tensor(name, lambda: [rope.compute_table(function)])
            )

        return self.graph.get_or_build(
            ("tables", rope), lambda: [get_table(np.cos), get_table(np.sin)]
        )

    def _apply_rope(self, x: Value, positions: Value, rope: RopeConfig, num_heads: int) -> Value:
        g = self.graph

        def gather_cos_sin() -> list[Value]:
            position_ids = g("Unsqueeze", positions, [0])
            return [g("Gather", table, position_ids) for table in self._get_rope_tables(rope)]

        cos, sin = g.get_or_build(rope, gather_cos_sin)
        batched = g("Unsqueeze", x, [0])
        rotated = g(
            "RotaryEmbedding",
            batched,
            cos,
            sin,
            num_heads=num_heads,
            rotary_embedding_dim=rope.rotary_dim,
        )
        return g("Squeeze", rotated, [0])


class GpuLowering(Lowering):
    """The base of GPU targets, which have the memory to run an MLP without tiling."""

    @operator("mlp")
    def mlp(
        self, x: Value, norm: Norm, gate: Weight, up: Weight, down: Weight, activation: Activation
    ) -> Value:
        if not self.weights.is_quantized(gate, up, down):
            return self._build_unfused_mlp(x, norm, gate, up, down, activation)
        gate_proj, up_proj, down_proj = self._get_mlp_matrices(gate, up, down)
        gates, ups = self._build_int8_matmuls(
            self._apply_smoothing(x, norm, gate_proj), [gate_proj, up_proj]
        )
        return self._build_int8_matmuls(self.gate(ups, gates, activation), [down_proj])[0]

    @abstractmethod
    def _build_int8_matmuls(
        self, smoothed: Value, matrices: Sequence[Int8Matrix]
    ) -> list[Value]: ...


def create_l2_norm(size: int) -> Norm:
    """Return `x / sqrt(sum(x^2) + 1e-6)` over `size` channels as an RMSNorm, the fastest kernel."""
    return Norm("rms", np.full(size, size**-0.5, np.float32), 1e-6 / size)
