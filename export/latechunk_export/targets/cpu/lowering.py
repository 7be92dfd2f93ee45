"""The CPU lowering of the coarse operators, whose contracts are in `graph/ops.py`."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from latechunk.bundle.cost_model import CostModel
from latechunk.utils.array_types import FloatArray
from latechunk_export.checkpoint import Weight
from latechunk_export.graph.builder import MICROSOFT_DOMAIN
from latechunk_export.graph.ops import Activation, Heads, Norm
from latechunk_export.graph.rope import RopeConfig
from latechunk_export.quantization.external_data import WeightFile
from latechunk_export.targets.base import Lowering, create_l2_norm, operator
from latechunk_export.targets.cpu.attention import (
    build_full_attention,
    build_sliding_window_attention,
)
from latechunk_export.targets.cpu.batch_metadata import BatchMetadata
from latechunk_export.targets.cpu.linear import (
    build_float_matmul,
    build_int8_matmul,
    quantize_tokens,
)

_MIN_TILED_INTERMEDIATE_SIZE = 2048
_MLP_TILE_ROWS = 1024


class CpuLowering(Lowering):
    """With `observe`, records the input of each float matmul for calibration."""

    def __init__(
        self, shared_file: WeightFile, *, keep_fp32: bool = False, observe: bool = False
    ) -> None:
        super().__init__(shared_file, keep_fp32=keep_fp32)
        self.batch = BatchMetadata(self.graph, self.input_ids, self.cu_seqlens)
        self.observed: list[tuple[Value, Sequence[Weight]]] = []
        self.cost = CostModel(0, [])
        self._observe = observe

    @operator("add")
    def add(self, left: Value, right: Value) -> Value:
        return self.graph("Add", left, right)

    @operator("embed_positions")
    def embed_positions(self, table: FloatArray) -> Value:
        return self.graph("Gather", table, self.batch.get_token_indices()[1])

    @operator("bias")
    def bias(self, x: Value, row: FloatArray) -> Value:
        return self.graph("Add", x, row)

    @operator("activate")
    def activate(self, x: Value, activation: Activation) -> Value:
        return self._apply_activation(x, activation)

    @operator("gate")
    def gate(self, x: Value, gate: Value, activation: Activation) -> Value:
        return self.graph("Mul", x, self._apply_activation(gate, activation))

    @operator("norm")
    def norm(self, x: Value, norm: Norm, num_heads: int = 1) -> Value:
        return self._apply_norm(x, norm, num_heads)

    @operator("linear")
    def linear(
        self, x: Value, *weights: Weight, norm: Norm | None = None, keep_fp32: bool = False
    ) -> list[Value]:
        g = self.graph
        if not keep_fp32:
            self.cost.linear_weight_count += sum(math.prod(weight.shape) for weight in weights)
        if not self.weights.is_quantized(*weights):
            x = self.norm(x, norm) if norm else x
            if self._observe and not keep_fp32:
                self.observed.append((x, weights))
            return [
                build_float_matmul(g, x, self.weights.get_or_write_float(weight))
                for weight in weights
            ]
        matrices = self._get_int8_matrices(weights)
        quantized, scale = quantize_tokens(
            g, self._apply_smoothing(x, norm, matrices[0]), weights[0].shape[1]
        )
        return [
            g("Mul", build_int8_matmul(g, quantized, matrix.values, matrix.scales), scale)
            for matrix in matrices
        ]

    @operator("mlp")
    def mlp(
        self, x: Value, norm: Norm, gate: Weight, up: Weight, down: Weight, activation: Activation
    ) -> Value:
        g = self.graph

        def apply_unfused(x: Value) -> Value:
            return self._build_unfused_mlp(x, norm, gate, up, down, activation)

        def apply_int8(x: Value) -> Value:
            self.cost.linear_weight_count += sum(
                math.prod(weight.shape) for weight in (gate, up, down)
            )
            gate_proj, up_proj, down_proj = self._get_mlp_matrices(gate, up, down)
            quantized, scale = quantize_tokens(
                g, self._apply_smoothing(x, norm, gate_proj), gate.shape[1]
            )
            gates = g(
                "Mul", build_int8_matmul(g, quantized, gate_proj.values, gate_proj.scales), scale
            )
            # The output is linear in `up`, so its per-token scales are applied last.
            ups = build_int8_matmul(g, quantized, up_proj.values, up_proj.scales)
            quantized, down_scale = quantize_tokens(
                g, self.gate(ups, gates, activation), down.shape[1]
            )
            output = build_int8_matmul(g, quantized, down_proj.values, down_proj.scales)
            return g("Mul", output, g("Mul", scale, down_scale))

        compute = apply_int8 if self.weights.is_quantized(gate, up, down) else apply_unfused
        # Tiling slows a small MLP down, and hides its activations from calibration.
        if self._observe or gate.shape[0] < _MIN_TILED_INTERMEDIATE_SIZE:
            return compute(x)
        return g.map_row_tiles(_MLP_TILE_ROWS, compute, x)

    @operator("rotary")
    def rotary(self, x: Value, rope: RopeConfig, num_heads: int) -> Value:
        return self._apply_rope(x, self.batch.get_token_indices()[1], rope, num_heads)

    @operator("attention")
    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        heads: Heads,
        sliding_window: int | None = None,
    ) -> Value:
        self.cost.attention_layers.append((heads.num_heads * heads.head_dim, sliding_window))
        if sliding_window is None:
            return build_full_attention(self.graph, self.batch, query, key, value, heads)
        return build_sliding_window_attention(
            self.graph, self.batch, query, key, value, heads, sliding_window
        )

    @operator("causal_convolution")
    def causal_convolution(self, x: Value, kernel: FloatArray) -> Value:
        """Sum shifted rows, which is five times as fast as the convolution kernels."""
        g, taps = self.graph, kernel[:, 0, ::-1].T
        padded = g("Pad", x, [0, 0, 1, 0])
        output = g("Mul", x, taps[0])
        for lag in range(1, len(taps)):
            lagged = g("Gather", padded, self.batch.get_lagged_indices(lag))
            output = g("Add", output, g("Mul", lagged, taps[lag]))
        return self._apply_activation(output, "silu")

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
        g, l2_norm = self.graph, create_l2_norm(heads.head_dim)

        def apply_delta_rule(q: Value, k: Value, v: Value, a: Value, b: Value) -> Value:
            gates = g.add_node(
                f"{MICROSOFT_DOMAIN}.LinearAttentionGate",
                a,
                dt_bias,
                -np.exp(a_log),
                b,
                output_count=2,
            )
            return g.add_node(
                f"{MICROSOFT_DOMAIN}.LinearAttention",
                *(q, k, v, None, *gates),
                q_num_heads=heads.num_heads,
                kv_num_heads=heads.num_kv_heads,
                update_rule="gated_delta",
                output_count=2,
            )[0]

        query = self.norm(query, l2_norm, heads.num_heads)
        key = self.norm(key, l2_norm, heads.num_heads)
        return self.batch.map_sequences(apply_delta_rule, query, key, value, decay, beta)

    @operator("pool")
    def pool(self, x: Value) -> Value:
        """Sum each chunk separately: a cumulative sum would break batch invariance."""
        g, chunk_spans = self.graph, self.chunk_spans
        starts, ends = g("Gather", chunk_spans, [0], axis=1), g("Gather", chunk_spans, [1], axis=1)

        def sum_chunk(iteration: Value) -> Value:
            rows = g("Slice", x, g("Gather", starts, iteration), g("Gather", ends, iteration))
            return g("ReduceSum", rows, [0], keepdims=0)

        token_counts = g("Cast", g("Max", g("Sub", ends, starts), 1), to=ir.DataType.FLOAT)
        return g("Div", g.stack_loop(g("Size", starts), sum_chunk), token_counts)

    def _apply_activation(self, x: Value, activation: Activation) -> Value:
        if activation == "silu":
            return self.graph(f"{MICROSOFT_DOMAIN}.QuickGelu", x, alpha=1.0)
        return self.graph({"gelu": "Gelu", "sigmoid": "Sigmoid"}[activation], x)
