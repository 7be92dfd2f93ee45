"""The `cuda-w8a8` target: one node per coarse operator, for the PyTorch engine to execute.

`latechunk.engines.pytorch.ops` defines each node of the `latechunk` domain.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from latechunk.core.vectors import Head
from latechunk.utils.array_types import FloatArray
from latechunk_export.checkpoint import Weight
from latechunk_export.graph.builder import LATECHUNK_DOMAIN, Operand
from latechunk_export.graph.ops import Activation, Heads, Norm
from latechunk_export.graph.rope import RopeConfig
from latechunk_export.quantization.external_data import Int8Matrix
from latechunk_export.quantization.rotation import create_hadamard_matrix
from latechunk_export.targets.base import GpuLowering, create_l2_norm, operator


class W8a8Lowering(GpuLowering):
    @operator("embed")
    def embed(self, table: Weight) -> Value:
        if self.weights.int8:
            return self._add_node(
                "Embed", self.input_ids, *self.output_file.get_or_write_int8_table(table)
            )
        return self._add_node("Embed", self.input_ids, self.output_file.get_or_write_float(table))

    @operator("add")
    def add(self, left: Value, right: Value) -> Value:
        return self._add_node("Add", left, right)

    @operator("embed_positions")
    def embed_positions(self, table: FloatArray) -> Value:
        return self._add_node("EmbedPositions", self._get_positions(), table)

    @operator("bias")
    def bias(self, x: Value, row: FloatArray) -> Value:
        return self._add_node("Add", x, row)

    @operator("activate")
    def activate(self, x: Value, activation: Activation) -> Value:
        return self._add_node("Activate", x, attributes={"activation": activation})

    @operator("gate")
    def gate(self, x: Value, gate: Value, activation: Activation) -> Value:
        return self._add_node("Gate", x, gate, attributes={"activation": activation})

    @operator("norm")
    def norm(self, x: Value, norm: Norm, num_heads: int = 1) -> Value:
        return self._add_node(
            "Norm", x, norm.weight, attributes={"kind": norm.kind, "epsilon": norm.epsilon}
        )

    @operator("linear")
    def linear(
        self, x: Value, *weights: Weight, norm: Norm | None = None, keep_fp32: bool = False
    ) -> list[Value]:
        if self.weights.is_quantized(*weights):
            matrices = self._get_int8_matrices(weights)
            return self._build_int8_matmuls(self._apply_smoothing(x, norm, matrices[0]), matrices)
        dtype = ir.DataType.FLOAT if keep_fp32 else self._compute_dtype
        x = self.norm(x, norm) if norm else x
        return [
            self._add_node("Linear", x, self.output_file.get_or_write_float(weight, dtype))
            for weight in weights
        ]

    @operator("rotary")
    def rotary(self, x: Value, rope: RopeConfig, num_heads: int) -> Value:
        return self._add_node(
            "Rotary",
            x,
            self._get_positions(),
            *self._get_rope_tables(rope),
            attributes={"heads": num_heads},
        )

    @operator("attention")
    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        heads: Heads,
        sliding_window: int | None = None,
    ) -> Value:
        qkv = map(self._cast_to_compute_dtype, (query, key, value))
        return self._add_node(
            "Attention",
            *qkv,
            self.cu_seqlens,
            attributes={"size": heads.head_dim, "reach": sliding_window},
        )

    @operator("causal_convolution")
    def causal_convolution(self, x: Value, kernel: FloatArray) -> Value:
        return self._add_node(
            "CausalConvolution", x, self._get_positions(), kernel[:, 0, ::-1].T.copy()
        )

    @operator("gated_delta_rule")
    def gated_delta_rule(
        self,
        query: Value,
        key: Value,
        value: Value,
        *,
        decay: Value,
        beta: Value,
        a_log: FloatArray,
        dt_bias: FloatArray,
        heads: Heads,
    ) -> Value:
        query, key = (self.norm(x, create_l2_norm(heads.head_dim)) for x in (query, key))
        qkv = [self._cast_to_compute_dtype(x) for x in (query, key, value)]
        gates = self.graph.add_node(
            f"{LATECHUNK_DOMAIN}.DeltaGates", decay, beta, a_log, dt_bias, output_count=2
        )
        return self._add_node(
            "GatedDeltaRule", *qkv, *gates, self.cu_seqlens, attributes={"size": heads.head_dim}
        )

    @operator("pool")
    def pool(self, x: Value) -> Value:
        return self._add_node("Pool", x, self.chunk_spans)

    @operator("head")
    def head(self, pooled: Value, head: Head) -> Value:
        return self._add_node("Head", pooled, attributes={"head": head})

    def _scale_channels(self, x: Value, factors: FloatArray) -> Value:
        return self._add_node("Scale", x, factors)

    def _build_int8_matmuls(self, smoothed: Value, matrices: Sequence[Int8Matrix]) -> list[Value]:
        """Fuse all `matrices`, which share the input `smoothed`, into one matmul."""
        name = matrices[0].name
        return self.graph.add_node(
            f"{LATECHUNK_DOMAIN}.Int8Linear",
            smoothed,
            create_hadamard_matrix(len(matrices[0].smoothing)).astype(self._compute_dtype.numpy()),
            self.output_file.get_or_write_tensor(
                name, lambda: (matrix.read() for matrix in matrices)
            ),
            self.output_file.get_or_write_tensor(
                f"{name}.scales", lambda: (matrix.scales for matrix in matrices)
            ),
            output_count=len(matrices),
            **{"widths": [len(matrix.scales) for matrix in matrices]},
        )

    def _get_positions(self) -> Value:
        return self.graph.get_or_build(
            "positions", lambda: self._add_node("Positions", self.cu_seqlens)
        )

    def _cast_to_compute_dtype(self, x: Value) -> Value:
        return x if self._compute_dtype == ir.DataType.FLOAT else self._add_node("ToBfloat16", x)

    def _add_node(
        self, op: str, *operands: Operand, attributes: dict[str, Any] | None = None
    ) -> Value:
        return self.graph(f"{LATECHUNK_DOMAIN}.{op}", *operands, **(attributes or {}))
